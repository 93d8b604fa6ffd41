"""Convolutions in a row as one kernel, with nothing between them leaving the cache.

    for each image, and each band of the last stage's rows:           # the grid's rows
        copy the input rows that the band needs into the first stage's lines, with their padding
        for each stage:
            compute the rows that the next stage needs and does not have yet, into that stage's lines

Where only the first stage mixes channels, units of channels are the grid's columns. A "chunked" pipeline then
goes through the whole image for one unit at a time, which keeps its weights and lines in L1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.dense import DenseStage
from weldnn.backends.cpu.schedules.depthwise import DepthwiseStage
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.stages import Reuse, Stage
from weldnn.backends.cpu.schedules.tiles import each_batch
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr, clamp, constant, maximum, minimum
from weldnn.expr.node import memoised
from weldnn.graph import Node, typical
from weldnn.ops.convolution import Convolution, is_depthwise

# A band has about this many pixels, so that each visit to a panel of weights serves several tiles.
_BAND_PIXELS = 48


def refusal(node: Node) -> str | None:
    """Why a layer that has a microkernel is still no stage."""
    if not isinstance(node.op, Convolution) or len(node.op.window.size) != 2:
        return "it is not a 2-D convolution"
    if node.inputs[1].value is None:
        return "its weights are given at run time"
    if is_depthwise(node) and not (
        node.inputs[0].dtype.is_float or isinstance(node.op.window.padding[1][0], int)
    ):
        return "its padding depends on a free dimension"
    if max(node.op.window.spans) > 512 or node.op.window.size[1] > (64 if is_depthwise(node) else 512):
        return "its window is too large for a line buffer"
    return None


def can_follow(first: Layer, second: Layer) -> bool:
    """Whether `first` can write the lines of `second`, and nothing else needs its result."""
    if refusal(first.node) or refusal(second.node):
        return False
    if not first.group.feeds_only(second.group):
        return False
    if is_depthwise(second.node):
        return first.convolution.groups == 1 and first.channels == second.channels
    # Two dense layers in a row each have enough arithmetic to hide their memory traffic.
    return is_depthwise(first.node)


def candidates(chain: Sequence[Layer]) -> Iterator[Pipeline]:
    plain = Pipeline(chain, is_chunked=False)
    yield plain
    first = plain.stages[0]
    # A dense first stage would copy all its input again for each unit, unless it reads it as it lies.
    if plain.units > 1 and plain.stages[-1].is_channelwise and (first.is_channelwise or first.reads_memory):
        yield Pipeline(chain, is_chunked=True)


@memoised
def _stage(layer: Layer, is_first: bool, multiple: int) -> Stage:
    """Candidates share their stages, which only the chosen one changes."""
    return DepthwiseStage(layer) if is_depthwise(layer.node) else DenseStage(layer, is_first, multiple)


class Pipeline:
    def __init__(self, layers: Sequence[Layer], is_chunked: bool) -> None:
        self.isa, self.is_chunked = layers[0].isa, is_chunked
        self.stages: list[Stage] = []
        for number, layer in reversed(list(enumerate(layers))):
            multiple = self.stages[0].interleave if self.stages else 1
            self.stages.insert(0, _stage(layer, number == 0, multiple))
        first, *others = self.stages
        self.is_staged = not first.reads_memory
        vectors = math.ceil(self.stages[-1].channels / self.isa.lanes)
        # In vectors of channels.
        self.unit = min(4, math.ceil(vectors / 2)) if first.is_channelwise else first.vectors
        has_units = (first.is_channelwise or first.op.groups == 1) and all(
            each.is_channelwise for each in others
        )
        self.units = math.ceil(vectors / self.unit) if has_units else 1
        self.weight_bytes = sum(stage.weight_bytes for stage in self.stages)
        self.band = self._choose_band()
        self.workload = self._workload()

    def _rows(self, band: int) -> list[int]:
        """The rows that one band needs of each stage's input, then its own."""
        rows = [band]
        for stage in reversed(self.stages):
            height = stage.layer.source.shape[1]
            needed = int(stage.input_rows(rows[0]))
            rows.insert(0, min(needed, height) if isinstance(height, int) else needed)
        return rows

    def _line_vectors(self, stage: Stage) -> int:
        return self.unit if self.is_chunked else math.ceil(stage.channels / self.isa.lanes)

    def _line_bytes(self, band: int) -> float:
        total = 0.0
        for stage, rows in list(zip(self.stages, self._rows(band)))[0 if self.is_staged else 1 :]:
            _, _, width, channels = stage.layer.source.shape
            held = self._line_vectors(stage) * self.isa.lanes if stage.is_channelwise else typical(channels)
            total += rows * typical(width) * held * stage.layer.dot.activation.size
        return total

    def _choose_band(self) -> int:
        last, processor = self.stages[-1], self.isa.processor
        height = typical(last.height)
        band = min(math.ceil(_BAND_PIXELS / typical(last.width)), height)
        if not self.is_chunked and self.weight_bytes > processor.l2_bytes / 3:
            # Each band fetches the weights again.
            while band < height and self._line_bytes(band + 1) < processor.l2_bytes / 2:
                band += 1
        return math.ceil(height / math.ceil(height / band))

    def _cycles(self, rows: int) -> float:
        counts = self._rows(rows)
        staging = counts[0] * self.stages[0].staging_cycles if self.is_staged else 0
        return staging + sum(stage.row_cycles * count for stage, count in zip(self.stages, counts[1:]))

    def _workload(self) -> Workload:
        processor, first, last = self.isa.processor, self.stages[0], self.stages[-1]
        images, rows = first.layer.source.shape[0], typical(last.height)
        read, written = costs.tensor_bytes([first.layer.source]), costs.tensor_bytes(last.group.outputs)
        memory = costs.traffic(self.isa, read + written)
        passes, bands = self.units if self.is_chunked else 1, math.ceil(rows / self.band)
        if self.is_chunked:
            # Each unit passes over the images again, and uses only a part of each stretch that it fetches.
            memory = costs.scaled(memory, 1.5)
            if not first.is_channelwise and typical(read) / typical(images) > processor.l2_bytes / 2:
                memory += costs.scaled(read, passes * costs.L3_CYCLES)
        image_cycles = self._cycles(rows)
        working_set = self._line_bytes(self.band) + (0 if self.is_chunked else self.weight_bytes)
        if working_set > 0.6 * processor.l2_bytes:
            image_cycles += (bands - 1) * working_set * costs.L3_CYCLES
        elif working_set > processor.l1_bytes:
            image_cycles += bands * passes * working_set * costs.L2_CYCLES
        # A part that starts in mid-image computes again the rows that the windows above it also need.
        overlap = self._cycles(1) - self._cycles(rows) / rows
        is_shared = not first.is_channelwise and self.is_staged
        staging = costs.scaled(images * first.layer.source.shape[1], first.staging_cycles) if is_shared else 0
        return Workload(
            rows=images * last.height,
            columns=self.units,
            cycles=costs.scaled(images * last.height * last.width, image_cycles / rows / typical(last.width))
            + memory,
            row_cut_cycles=int(self.weight_bytes * costs.WEIGHT_CYCLES + max(overlap, 0) / 2),
            column_cut_cycles=staging + costs.scaled(read + written // 2, costs.REMOTE_CYCLES),
        )

    def kernel(self) -> ScheduledKernel:
        stages = self.stages
        for number, (stage, rows) in enumerate(zip(stages, self._rows(self.band))):
            if number or self.is_staged:
                stage.lines = stage.make_lines(rows, self._line_vectors(stage))
            if number:
                stages[number - 1].sink = stage.group.accessors.views[stage.layer.source] = stage.own_lines
        schedule = " + ".join(stage.name for stage in stages)
        return ScheduledKernel(schedule, [stage.group for stage in stages], self.workload, self._emit)

    def _emit(self, writer: KernelWriter, rows: Span, units: Span) -> None:
        last = self.stages[-1]
        for stage in self.stages:
            if stage.lines is not None:
                stage.lines.write_padding(writer)
        with each_batch(writer, last.layer.node.output.shape[0], last.height, rows) as (batch, own_rows):
            if self.is_chunked:
                with writer.loop(units[1], units[0]) as unit:
                    self._emit_bands(writer, batch, own_rows, (unit, unit + 1))
            else:
                self._emit_bands(writer, batch, own_rows, units)

    def _emit_bands(self, writer: KernelWriter, batch: Expr, rows: Span, units: Span) -> None:
        """Entry 0 of these lists is for the copy of the first input, and entry n + 1 for stage n."""
        heights = [stage.layer.source.shape[1] for stage in self.stages]

        def needed(rows: Span) -> list[Span]:
            spans = [rows]
            for stage, height in zip(self.stages[::-1], heights[::-1]):
                low, high = (
                    stage.input_row(spans[0][0], 0),
                    stage.input_row(spans[0][1] - 1, stage.window.size[0] - 1),
                )
                spans.insert(0, (clamp(low, 0, height), clamp(high + 1, 0, height)))
            return spans

        whole = needed(rows)
        # For each entry, the first row that no earlier band has left in the lines.
        done = [writer.new_local(start) for start, _ in whole]
        is_one_band = (rows[1] - rows[0] <= self.band) == 1
        with writer.loop(rows[1], rows[0], self.band) as top:
            for entry, (low, high) in enumerate(needed((top, minimum(top + self.band, rows[1])))):
                if entry == 0 and not self.is_staged:
                    continue
                if entry < len(self.stages) and not is_one_band:
                    low = maximum(low, writer.bind(writer.get(done[entry]), (0, high.high)))
                    writer.assign(done[entry], high)
                reused = whole[entry] if self.is_chunked else (low, high)
                writer.subroutine(
                    "stage", functools.partial(self._emit_entry, entry), batch, low, high, *units, *reused
                )

    def _emit_entry(self, entry: int, writer: KernelWriter, batch: Expr, *bounds: Expr) -> None:
        stage = self.stages[max(entry - 1, 0)]
        rows, units, reused = (bounds[0], bounds[1]), bounds[2:4], bounds[4:]
        vectors = units[0] * self.unit, units[1] * self.unit
        if self.units == 1:
            vectors = constant(0), constant(math.ceil(stage.channels / self.isa.lanes))
        if entry == 0:
            stage.emit_staging(writer, batch, rows, vectors)
            return
        # Later bands find small weights still in the cache.
        has_few_bands = 2 * self.band >= typical(self.stages[-1].height)
        is_cold = has_few_bands or self.weight_bytes > self.isa.processor.l2_bytes / 3
        usual_rows = (
            typical(stage.height) if self.is_chunked else self._rows(self.band)[entry] if is_cold else 0
        )
        stage.emit(writer, batch, rows, vectors, Reuse(reused[0], reused[1], usual_rows))

"""Consecutive convolutions fused depth-first: each stage passes rows to the next through a line buffer.

    for each image, and each band of the last stage's rows:           # threads split these
        copy the input rows that the band needs into the first line buffer, unless they are read in place
        for each stage:
            compute the rows that the next stage needs and does not have yet, into that stage's line buffer

Where only the first stage mixes channels, threads can also split "units" of a few vectors of channels. A
"chunked" pipeline goes through the whole image for one unit at a time, to keep its weights and lines in L1.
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
from weldnn.backends.cpu.schedules.pooling import PoolLayer, PoolStage
from weldnn.backends.cpu.schedules.stages import Stage, WeightReuse
from weldnn.backends.cpu.schedules.tiles import each_batch
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, clamp, constant, maximum, minimum
from weldnn.expr.node import memoised
from weldnn.graph import Node, typical
from weldnn.ops.convolution import Convolution, is_depthwise

# A band has about this many pixels, so that each visit to a panel of weights serves several tiles.
_BAND_PIXELS = 48
# A chunked pipeline uses only a part of each stretch of memory that it fetches, which costs this factor.
_CHUNKED_TRAFFIC = 1.5
# Line buffers and weights count as staying in L2 up to this share of it.
_L2_SHARE = 0.6


def refusal(node: Node) -> str | None:
    """Why a layer that has a microkernel is still no stage."""
    if not isinstance(node.op, Convolution) or len(node.op.window.size) != 2:
        return "it is not a 2-D convolution"
    if node.inputs[1].value is None and not is_depthwise(node):
        return "its weights are given at run time"
    if is_depthwise(node) and not (
        node.inputs[0].dtype.is_float or isinstance(node.op.window.padding[1][0], int)
    ):
        return "its padding depends on a free dimension"
    if max(node.op.window.spans) > 512:
        return "its window is too large for a line buffer"
    return None


def can_follow(first: Layer, second: Layer) -> bool:
    """Whether `first` can write the lines of `second`, and nothing else needs its result."""
    if refusal(first.node) or not first.group.feeds_only(second.group):
        return False
    if isinstance(second, PoolLayer):
        return True
    if refusal(second.node):
        return False
    if is_depthwise(second.node):
        return first.convolution.groups == 1 and first.channels == second.channels
    # Two dense layers in a row each have enough arithmetic to hide their memory traffic.
    return is_depthwise(first.node)


def candidates(chain: Sequence[Layer]) -> Iterator[Pipeline]:
    plain = Pipeline(chain, is_chunked=False)
    yield plain
    first = plain.stages[0]
    # A dense first stage would copy all its input again for each unit, unless it reads it in place.
    if plain.units > 1 and plain.stages[-1].is_channelwise and (first.is_channelwise or first.reads_in_place):
        yield Pipeline(chain, is_chunked=True)


@memoised
def _stage(layer: Layer, is_first: bool, alignment: int) -> Stage:
    """Candidates can share stages, since only the chosen one changes them, in `Pipeline.kernel`."""
    if isinstance(layer, PoolLayer):
        return PoolStage(layer)
    return DepthwiseStage(layer) if is_depthwise(layer.node) else DenseStage(layer, is_first, alignment)


class Pipeline:
    def __init__(self, layers: Sequence[Layer], is_chunked: bool) -> None:
        self.isa, self.is_chunked = layers[0].isa, is_chunked
        self.stages: list[Stage] = []
        for number, layer in reversed(list(enumerate(layers))):
            alignment = self.stages[0].interleave if self.stages else 1
            self.stages.insert(0, _stage(layer, number == 0, alignment))
        first, *others = self.stages
        self.copies_input = not first.reads_in_place
        vectors = math.ceil(self.stages[-1].channels / self.isa.lanes)
        self.unit_vectors = min(4, math.ceil(vectors / 2)) if first.is_channelwise else first.vectors
        has_units = all(each.is_channelwise for each in others)
        has_units = has_units and (first.is_channelwise or first.op.groups == 1)
        self.units = math.ceil(vectors / self.unit_vectors) if has_units else 1
        self.weight_bytes = sum(stage.weight_bytes for stage in self.stages)
        self.band = self._choose_band()
        self.workload = self._workload()

    def _row_counts(self, band: int) -> list[int]:
        """For a band of this height: how many rows it needs of each stage's input, and then `band` itself."""
        rows = [band]
        for stage in reversed(self.stages):
            height = stage.layer.source.shape[1]
            needed = int(stage.input_rows(rows[0]))
            rows.insert(0, min(needed, height) if isinstance(height, int) else needed)
        return rows

    def _line_vectors(self, stage: Stage) -> int:
        return self.unit_vectors if self.is_chunked else math.ceil(stage.channels / self.isa.lanes)

    def _line_bytes(self, band: int) -> float:
        total = 0.0
        for stage, rows in list(zip(self.stages, self._row_counts(band)))[0 if self.copies_input else 1 :]:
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
        counts = self._row_counts(rows)
        staging = counts[0] * self.stages[0].staging_cycles if self.copies_input else 0
        return staging + sum(stage.row_cycles * count for stage, count in zip(self.stages, counts[1:]))

    def _workload(self) -> Workload:
        processor, first, last = self.isa.processor, self.stages[0], self.stages[-1]
        images, rows = first.layer.source.shape[0], typical(last.height)
        read, written = costs.tensor_bytes([first.layer.source]), costs.tensor_bytes(last.group.outputs)
        memory = costs.traffic(self.isa, read + written)
        passes, bands = self.units if self.is_chunked else 1, math.ceil(rows / self.band)
        if self.is_chunked:
            memory = costs.scaled(memory, _CHUNKED_TRAFFIC)
            if not first.is_channelwise and typical(read) / typical(images) > processor.l2_bytes / 2:
                memory += costs.scaled(read, passes * processor.tuning.l3_cycles_per_byte)
        image_cycles = self._cycles(rows)
        working_set = self._line_bytes(self.band) + (0 if self.is_chunked else self.weight_bytes)
        if working_set > _L2_SHARE * processor.l2_bytes:
            image_cycles += (bands - 1) * working_set * processor.tuning.l3_cycles_per_byte
        elif working_set > processor.l1_bytes:
            image_cycles += bands * passes * working_set * processor.tuning.l2_cycles_per_byte
        # A thread that starts in mid-image recomputes the halo that the rows above it also need.
        halo = self._cycles(1) - self._cycles(rows) / rows
        # Threads that split the channels of a dense first stage each copy all of its input.
        staging: Dim = 0
        if self.copies_input and not first.is_channelwise:
            staging = costs.scaled(images * first.layer.source.shape[1], first.staging_cycles)
        pixel_cycles = image_cycles / rows / typical(last.width)
        return Workload(
            rows=images * last.height,
            columns=self.units,
            cycles=costs.scaled(images * last.height * last.width, pixel_cycles) + memory,
            row_cut_cycles=int(
                self.weight_bytes * processor.tuning.weight_cycles_per_byte + max(halo, 0) / 2
            ),
            column_cut_cycles=staging
            + costs.scaled(read + written // 2, processor.tuning.remote_cycles_per_byte),
            fetch_cycles=costs.fetching(self.isa, self.weight_bytes),
        )

    def kernel(self) -> ScheduledKernel:
        stages = self.stages
        for number, (stage, rows) in enumerate(zip(stages, self._row_counts(self.band))):
            if number > 0 or self.copies_input:
                stage.lines = stage.make_lines(rows, self._line_vectors(stage))
            if number > 0:
                stages[number - 1].sink = stage.group.accessors.views[stage.layer.source] = stage.input_lines
        schedule = " + ".join(stage.name for stage in stages)
        return ScheduledKernel(schedule, [stage.group for stage in stages], self.workload, self._emit)

    def _emit(self, writer: KernelWriter, rows: Span, units: Span) -> None:
        last = self.stages[-1]
        for stage in self.stages:
            stage.prepare(writer)
        with each_batch(writer, last.layer.node.output.shape[0], last.height, rows) as (batch, own_rows):
            if self.is_chunked:
                with writer.loop(units[1], units[0]) as unit:
                    self._emit_bands(writer, batch, own_rows, (unit, unit + 1))
            else:
                self._emit_bands(writer, batch, own_rows, units)

    def _emit_bands(self, writer: KernelWriter, batch: Expr, rows: Span, units: Span) -> None:
        """Step 0 copies the input, and step n + 1 is stage n. So step n fills the line buffer of stage n."""

        def rows_by_step(output_rows: Span) -> list[Span]:
            spans = [output_rows]
            for stage in reversed(self.stages):
                (start, stop), height = spans[0], stage.layer.source.shape[1]
                low, high = stage.input_row(start, 0), stage.input_row(stop - 1, stage.window.size[0] - 1)
                spans.insert(0, (clamp(low, 0, height), clamp(high + 1, 0, height)))
            return spans

        whole = rows_by_step(rows)
        # For each step, the first row that no earlier band has left in the line buffer.
        next_rows = [writer.new_local(start) for start, _ in whole]
        # `== 1` asks whether a symbolic condition is known to hold while compiling.
        is_one_band = (rows[1] - rows[0] <= self.band) == 1
        with writer.loop(rows[1], rows[0], self.band) as top:
            for step, (start, stop) in enumerate(rows_by_step((top, minimum(top + self.band, rows[1])))):
                if step == 0 and not self.copies_input:
                    continue
                if step < len(self.stages) and not is_one_band:
                    start = maximum(start, writer.bind(writer.get(next_rows[step]), (0, stop.high)))
                    writer.assign(next_rows[step], stop)
                reused = whole[step] if self.is_chunked else (start, stop)
                emit_step = functools.partial(self._emit_step, step)
                writer.subroutine("stage", emit_step, batch, start, stop, *units, *reused)

    def _emit_step(self, step: int, writer: KernelWriter, batch: Expr, *bounds: Expr) -> None:
        stage = self.stages[max(step - 1, 0)]
        rows, units, reused = (bounds[0], bounds[1]), bounds[2:4], bounds[4:]
        vectors = units[0] * self.unit_vectors, units[1] * self.unit_vectors
        if self.units == 1:
            vectors = constant(0), constant(math.ceil(stage.channels / self.isa.lanes))
        if step == 0:
            stage.emit_staging(writer, batch, rows, vectors)
            return
        # Later bands find small weights still in the cache.
        has_few_bands = 2 * self.band >= typical(self.stages[-1].height)
        is_cold = has_few_bands or self.weight_bytes > self.isa.processor.l2_bytes / 3
        usual_rows = self._row_counts(self.band)[step] if is_cold else 0
        if self.is_chunked:
            usual_rows = typical(stage.height)
        stage.emit(writer, batch, rows, vectors, WeightReuse(reused[0], reused[1], usual_rows))

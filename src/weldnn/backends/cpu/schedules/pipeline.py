"""Convolutions in a row as one kernel: each stage hands a band of rows to the next through a line buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import Kernel, Span, share
from weldnn.backends.cpu.schedules.dense import DenseStage
from weldnn.backends.cpu.schedules.depthwise import DepthwiseStage
from weldnn.backends.cpu.schedules.products import Product, is_depthwise
from weldnn.backends.cpu.schedules.stages import Stage
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, as_expr, clamp, constant, maximum, minimum
from weldnn.graph import Node, ceil_divide, typical
from weldnn.ops.convolution import Convolution

# A band has about this many pixels, so that each visit to a panel of weights serves several tiles.
_BAND_PIXELS = 48


def refusal(node: Node) -> str | None:
    """Why a node whose sum the dot step can compute is still no stage."""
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


def can_follow(first: Product, second: Product) -> bool:
    """Whether `first` can write the lines of `second`, and nothing else needs its result."""
    if refusal(first.node) or refusal(second.node):
        return False
    if not first.group.feeds_only(second.group):
        return False
    if is_depthwise(second.node):
        return first.convolution.groups == 1 and first.channels == second.channels
    # Two dense layers in a row each have enough arithmetic to hide their memory traffic.
    return is_depthwise(first.node)


class Pipeline:
    """Threads share rows, each computing again the few that its neighbour's windows also need; or they share
    channels, if only the first stage mixes them.
    """

    def __init__(self, products: Sequence[Product], threads: int, by_channels: bool) -> None:
        self.isa, self.threads, self.by_channels = products[0].isa, threads, by_channels
        self.stages: list[Stage] = []
        for number in reversed(range(len(products))):
            product, multiple = products[number], self.stages[0].interleave if self.stages else 1
            stage = (
                DepthwiseStage(product)
                if is_depthwise(product.node)
                else DenseStage(product, number == 0, multiple)
            )
            self.stages.insert(0, stage)
        first, last = self.stages[0], self.stages[-1]
        self.is_staged = not first.reads_memory
        self.all_vectors = math.ceil(last.channels / self.isa.lanes)
        self.unit = min(4, math.ceil(self.all_vectors / threads)) if first.is_channelwise else first.vectors
        # Going through the image one unit of channels at a time keeps weights and lines in the first cache.
        self.is_chunked = by_channels and last.is_channelwise and (first.is_channelwise or not self.is_staged)
        self.weight_bytes = sum(stage.weight_bytes for stage in self.stages)
        self.band = self._choose_band()
        self.cost = self._cost()

    @staticmethod
    def can_share_channels(products: Sequence[Product]) -> bool:
        first, *others = products
        mixes_all = first.convolution.groups == 1
        return (mixes_all or is_depthwise(first.node)) and all(is_depthwise(other.node) for other in others)

    def _rows(self, band: int) -> list[int]:
        """The rows that one band needs of each stage's input, then its own."""
        rows = [band]
        for stage in reversed(self.stages):
            height = stage.product.source.shape[1]
            needed = int(stage.input_rows(rows[0]))
            rows.insert(0, min(needed, height) if isinstance(height, int) else needed)
        return rows

    def _line_vectors(self, stage: Stage) -> int:
        return self.unit if self.is_chunked else math.ceil(stage.channels / self.isa.lanes)

    def _line_bytes(self, band: int) -> float:
        total = 0.0
        for stage, rows in list(zip(self.stages, self._rows(band)))[not self.is_staged :]:
            _, _, width, channels = stage.product.source.shape
            held = self._line_vectors(stage) * self.isa.lanes if stage.is_channelwise else typical(channels)
            total += rows * typical(width) * held * stage.product.dot.activation.size
        return total

    def _choose_band(self) -> int:
        last, target = self.stages[-1], self.isa.target
        height = math.ceil(typical(last.height) / (1 if self.by_channels else self.threads))
        band = min(math.ceil(_BAND_PIXELS / typical(last.width)), height)
        if not self.is_chunked and self.weight_bytes > target.second_cache / 3:
            # Each band fetches the weights again.
            while band < height and self._line_bytes(band + 1) < target.second_cache / 2:
                band += 1
        return math.ceil(height / math.ceil(height / band))

    def _cycles(self, rows: int) -> float:
        counts = self._rows(rows)
        staging = counts[0] * self.stages[0].staging_cycles * self.is_staged
        return staging + sum(stage.row_cycles * count for stage, count in zip(self.stages, counts[1:]))

    def _cost(self) -> float:
        """The cycles of the slowest thread."""
        isa, threads, first, last = self.isa, self.threads, self.stages[0], self.stages[-1]
        images, rows = typical(first.product.source.shape[0]), typical(last.height)
        read, written = costs.tensor_bytes([first.product.source]), costs.tensor_bytes(last.group.outputs)
        passes, portion = 1, 1.0
        if self.by_channels:
            units = math.ceil(math.ceil(self.all_vectors / self.unit) / threads)
            passes, portion = units if self.is_chunked else 1, min(units * self.unit / self.all_vectors, 1)
            # Each chunk passes over the images again, and other threads wrote most of the input.
            memory = costs.traffic(isa, read + written) * portion * (1.5 if self.is_chunked else 1)
            if self.is_chunked and not first.is_channelwise and read / images > isa.target.second_cache / 2:
                memory += passes * read * costs.FAR
            memory += (read + written * portion) * (1 - portion) * costs.REMOTE
        else:
            mine = math.ceil(images * rows / threads)
            images = math.ceil(mine / rows)
            rows = math.ceil(mine / images)
            memory = costs.traffic(isa, (read + written) / threads)
        weights, bands = self.weight_bytes * portion, images * math.ceil(rows / self.band)
        working_set = self._line_bytes(self.band) + (0 if self.is_chunked else weights)
        if working_set > 0.6 * isa.target.second_cache:
            memory += (bands - 1) * working_set * costs.FAR
        elif working_set > isa.target.first_cache:
            memory += bands * passes * working_set * costs.NEAR
        return images * self._cycles(rows) * portion + memory + weights * costs.WEIGHTS + costs.start(threads)

    def kernel(self) -> Kernel:
        stages, last = self.stages, self.stages[-1]
        for number, (stage, rows) in enumerate(zip(stages, self._rows(self.band))):
            if number or self.is_staged:
                stage.lines = stage.make_lines(rows, self._line_vectors(stage))
            if number:
                stages[number - 1].sink = stage.group.accessors.views[stage.product.source] = stage.own_lines
        pixels = last.product.node.output.shape[0] * last.height * last.width
        cycles = pixels * math.ceil(self._cycles(typical(last.height)) / typical(last.height * last.width))
        schedule = " + ".join(stage.name for stage in stages)
        return Kernel(schedule, [stage.group for stage in stages], cycles, self._emit, self.threads > 1)

    def _emit(self, writer: KernelWriter, part: Expr, parts: Expr) -> None:
        last = self.stages[-1]
        batches, height = last.product.node.output.shape[0], as_expr(last.height)
        for stage in self.stages:
            if stage.lines is not None:
                stage.lines.write_padding(writer)
        if not self.by_channels:
            start, stop = share(writer, batches * height, part, parts)
            with writer.loop(minimum(ceil_divide(stop, height), batches), start // height) as batch:
                rows = clamp(start - batch * height, 0, height), clamp(stop - batch * height, 0, height)
                self._emit_bands(writer, batch, rows, None)
            return
        start, stop = share(writer, math.ceil(self.all_vectors / self.unit), part, parts)
        with writer.loop(batches) as batch:
            if self.is_chunked:
                with writer.loop(stop, start) as chunk:
                    self._emit_bands(writer, batch, (constant(0), height), (chunk, chunk + 1))
            else:
                with writer.when(start < stop):
                    self._emit_bands(writer, batch, (constant(0), height), (start, stop))

    def _emit_bands(self, writer: KernelWriter, batch: Expr, rows: Span, units: Span | None) -> None:
        """Entry 0 of these lists is for the staging of the first input, and entry n + 1 for stage n."""
        heights = [stage.product.source.shape[1] for stage in self.stages]
        starts = [rows[0]]
        for stage, height in zip(self.stages[::-1], heights[::-1]):
            starts.insert(0, clamp(stage.input_row(starts[0], 0), 0, height))
        done = [writer.new_local(start) for start in starts]
        with writer.loop(rows[1], rows[0], self.band) as top:
            needs = [(top, minimum(top + self.band, rows[1]))]
            for stage, height in zip(self.stages[::-1], heights[::-1]):
                low, high = (
                    stage.input_row(needs[0][0], 0),
                    stage.input_row(needs[0][1] - 1, stage.window.size[0] - 1) + 1,
                )
                needs.insert(0, (clamp(low, 0, height), clamp(high, 0, height)))
            for entry in range(not self.is_staged, len(needs)):
                low, high = needs[entry]
                if entry < len(self.stages) and not (self.band >= rows[1] - rows[0]) == 1:  # noqa: SIM201
                    low = maximum(low, writer.bind(writer.get(done[entry]), (0, high.high)))
                    writer.put(done[entry], writer(high))
                writer.subroutine(
                    "stage", functools.partial(self._emit_entry, entry), batch, low, high, *(units or ())
                )

    def _emit_entry(
        self, entry: int, writer: KernelWriter, batch: Expr, low: Expr, high: Expr, *units: Expr
    ) -> None:
        stage = self.stages[max(entry - 1, 0)]
        vectors: Sequence[Dim] = [at * self.unit for at in units] or (
            0,
            math.ceil(stage.channels / self.isa.lanes),
        )
        span = as_expr(vectors[0]), as_expr(vectors[1])
        if entry == 0:
            stage.emit_staging(writer, batch, (low, high), span)
        elif self.is_chunked:
            stage.emit(writer, batch, (low, high), span, constant(0), typical(stage.height))
        else:
            # Later bands find small weights still in the cache.
            is_cold = (
                self.band * self.threads >= typical(self.stages[-1].height)
                or self.weight_bytes > self.isa.target.second_cache / 3
            )
            stage.emit(writer, batch, (low, high), span, low, self._rows(self.band)[entry] * is_cold)

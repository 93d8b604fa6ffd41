"""A matmul or a dense convolution on the matrix unit. A "strip" is two tiles of rows, one above the other.

for each block of strips that fits the cache:                 # threads split these
    copy the block's input, unless it can be read in place
    for each panel of output channels:                        # and these
        for each strip:
            for each pair of vectors of channels:
                sum over the whole depth in four tiles, and store those
            run the epilogue of the strip before, while the unit is still at work
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence

from weldnn.backends.cpu.isa.amx import MOST_ROWS, ROW_BYTES
from weldnn.backends.cpu.isa.microkernel import CACHE_LINE, Prefetch
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.amx.rows import MatrixRows, rows_of
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import Panels, Prefetcher
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, write_results
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import INT32, Dim, Expr, lane, load, minimum
from weldnn.expr.arithmetic import Storage
from weldnn.graph import ceil_divide, flatten, typical
from weldnn.plan.memory import Buffer, Role

# The tiles of sums, by half of the strip and by vector. Then those of the activations, and of the weights.
_SUMS, _ACTIVATIONS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
# The vectors of channels that a panel may have. Wide ones write whole rows, and narrow ones split finely.
_PANEL_VECTORS = (8, 4, 2)
# Cycles for each row of a tile that is loaded, and for each vector of sums on its way through memory.
_LOAD_CYCLES, _SUM_CYCLES = 1.5, 7
# Cycles for each row in each panel, to find its pixel and to start on its cache lines.
_ROW_CYCLES = 4
# Configuring the tiles and letting them go again.
_SETUP_CYCLES = 500


def candidates(layer: Layer) -> list[TileMatmul]:
    needed = max(typical(layer.channels) / layer.isa.lanes, 2)
    return [TileMatmul(layer, vectors) for vectors in _PANEL_VECTORS if vectors < 2 * needed]


class TileMatmul:
    def __init__(self, layer: Layer, vectors: int) -> None:
        assert layer.isa.matrix_unit
        self.layer, self.unit, self.vectors = layer, layer.isa.matrix_unit, vectors
        self.rows = rows = rows_of(layer)
        self.panels = panels = Panels(layer, rows.segments, rows.length, rows.count)
        # A tile of weights holds this many steps of the dot-product instruction. No segment needs padding.
        self.tile_steps = max(n for n in range(1, MOST_ROWS + 1) if panels.segment_steps % n == 0)
        # The rows of a tile. A multiplication takes a cycle for each, so they are spread evenly.
        self.height = MOST_ROWS
        if isinstance(rows.count, int):
            self.height = math.ceil(rows.count / math.ceil(rows.count / (2 * MOST_ROWS)) / 2)
            if isinstance(rows, MatrixRows) and rows.count >= 2 * self.height:
                rows.read_in_place()
        self.strip = 2 * self.height
        self.strips = ceil_divide(rows.count, self.strip)
        self.width = self.vectors * layer.isa.lanes
        self.block = self._choose_block()
        rows.reserve(self.block * self.strip)
        self.sums = Buffer(layer.dot.accumulator, 2 * self.strip * self.width, Role.SCRATCH)
        self.row_sums = Buffer(INT32, self.block * self.strip * layer.isa.lanes, Role.SCRATCH)
        self.workload = self._workload()

    def _choose_block(self) -> int:
        """The strips in a block: a third of L1 if the weights stay there too, or else a third of L2."""
        isa, rows = self.layer.isa, self.rows
        is_small = self.panels.bytes < isa.processor.l1_bytes / 2 and rows.halo == 0
        strip_bytes = self.strip * max(rows.copied, rows.stride) * self.layer.dot.activation.size
        return costs.block_length(isa, is_small, strip_bytes, least=4, tiles=self.strips)

    def _workload(self) -> Workload:
        layer, rows, panels, tuning = self.layer, self.rows, self.panels, self.layer.isa.tuning
        vectors, size = panels.vectors + layer.needs_row_sums, layer.dot.activation.size
        loads = _LOAD_CYCLES * (math.ceil(vectors / 2) * self.strip + vectors * self.tile_steps)
        step_cycles = max(loads, vectors * self.strip)
        strip_cycles = step_cycles * panels.steps / self.tile_steps + _SUM_CYCLES * vectors * self.strip
        columns = math.ceil(panels.vectors / self.vectors)
        strip_cycles += _ROW_CYCLES * columns * self.strip
        copy_rate = costs.LANE_BYTES_PER_CYCLE * layer.isa.lanes
        staging = rows.count * rows.copied * size // copy_rate
        halo = rows.halo * size // copy_rate
        read = costs.tensor_bytes([layer.source])
        memory = costs.traffic(layer.isa, read + costs.tensor_bytes(layer.group.outputs))
        return Workload(
            rows=self.strips,
            columns=columns,
            cycles=self.strips * math.ceil(strip_cycles)
            + staging
            + self.strips // self.block * halo
            + memory,
            row_cut_cycles=int(panels.bytes * tuning.weight_cycles_per_byte) + _SETUP_CYCLES + halo,
            column_cut_cycles=staging + costs.scaled(read, tuning.remote_cycles_per_byte / 2),
            fetch_cycles=costs.fetching(layer.isa, panels.bytes),
        )

    def kernel(self) -> ScheduledKernel:
        return ScheduledKernel("amx", [self.layer.group], self.workload, self._emit)

    def _emit(self, writer: KernelWriter, strips: Span, panels: Span) -> None:
        step_bytes = self.layer.dot.depth * self.layer.dot.activation.size
        sums, activations = (self.height, ROW_BYTES), (self.height, self.tile_steps * step_bytes)
        shapes = [*[sums] * 4, *[activations] * 2, *[(self.tile_steps, ROW_BYTES)] * 2]
        with self.unit.configured(writer, shapes), writer.loop(strips[1], strips[0], self.block) as first:
            end = minimum(first + self.block, strips[1])
            if self.rows.copied:
                stop = minimum(end * self.strip, self.rows.count)
                writer.subroutine("stage", self.rows.stage, first * self.strip, stop)
            writer.subroutine("block", self._emit_block, first, end, *panels)

    def _top(self, strip: Expr) -> Expr:
        """A strip's first row. An input that is read in place has none to spare, so the last moves back."""
        top = strip * self.strip
        return top if self.rows.copied else minimum(top, self.rows.count - self.strip)

    def _emit_block(self, writer: KernelWriter, first: Expr, end: Expr, *span: Expr) -> None:
        layer, panels, lanes = self.layer, self.panels, writer.isa.lanes
        if layer.needs_row_sums:
            with writer.loop(end, first) as strip:
                self._multiply(writer, first, strip, panels.ones, [0], 0, None)
                self._store(writer, self.row_sums, (strip - first) * self.strip * lanes, lanes, 1)
        steps, panel_size = panels.steps // self.tile_steps, self.vectors * panels.vector_size
        pairs, usual = math.ceil(self.vectors / 2), min(self.block, typical(self.strips))
        prefetcher = Prefetcher(
            writer, layer, panels.dtype, panel_size, steps, (end - first) * pairs, usual * pairs
        )

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            def multiply(strip: Expr) -> None:
                for vector in range(0, len(counts), 2):
                    own = range(vector, min(vector + 2, len(counts)))
                    starts = [panel * panel_size + at * panels.vector_size for at in own]
                    ahead = prefetcher.for_tile(
                        (panel + 1) * panel_size, (strip - first) * pairs + vector // 2
                    )
                    self._multiply(writer, first, strip, panels.weights, starts, panels.segment_steps, ahead)
                    self._store(
                        writer, self.sums, self._sums_of(strip) + vector * lanes, self.width, len(own)
                    )

            with writer.loop(end + 1, first) as strip:
                with writer.when(strip < end):
                    multiply(strip)
                with writer.when(strip > first):
                    before = writer.bind(writer(strip - 1), (0, max(end.high - 1, 0)))
                    self._emit_epilogue(writer, first, before, channel, counts)

        for_channels(writer, layer.channels, self.vectors, emit_panel, (span[0], span[1]))

    def _sums_of(self, strip: Expr) -> Expr:
        return strip % 2 * self.strip * self.width

    def _multiply(
        self,
        writer: KernelWriter,
        first: Expr,
        strip: Expr,
        weights: Storage,
        starts: Sequence[Dim],
        segment_stride: int,
        prefetch: Prefetch | None,
    ) -> None:
        """Leave a strip's sums in the tiles, for the vectors of weights at `starts`.

        The weights of one segment lie `segment_stride` steps after those of the last.
        """
        unit, rows, dot, step_size = self.unit, self.rows, self.layer.dot, self.layer.microkernel.step_size
        trips = self.panels.segment_steps // self.tile_steps
        for half, vector in itertools.product(range(2), range(len(starts))):
            unit.zero(writer, _SUMS[half][vector])
        with contextlib.ExitStack() as loops:
            segment = [loops.enter_context(writer.loop(extent)) for extent in rows.segments]
            number = flatten(segment, rows.segments)
            offset = writer.opaque(rows.offset(first * self.strip, self._top(strip), *segment))
            trip = loops.enter_context(writer.loop(trips))
            step = trip * self.tile_steps
            for half, vector in itertools.product(range(2), range(len(starts))):
                if vector == 0:
                    start = writer.address(
                        rows.storage, offset + half * self.height * rows.stride + step * dot.depth
                    )
                    unit.load(writer, _ACTIVATIONS[half], start, rows.stride * dot.activation.size)
                if half == 0:
                    start = writer.address(
                        weights, (number * segment_stride + step) * step_size + starts[vector]
                    )
                    unit.load(writer, _WEIGHTS[vector], start, ROW_BYTES)
                unit.multiply(
                    writer, dot.activation, _SUMS[half][vector], _ACTIVATIONS[half], _WEIGHTS[vector]
                )
            if prefetch:
                ahead = prefetch.start + (number * trips + trip) * prefetch.stride
                for line in range(math.ceil(prefetch.lines)):
                    writer.prefetch(weights, ahead + line * CACHE_LINE // dot.weight.size)

    def _store(self, writer: KernelWriter, buffer: Buffer, start: Expr, pitch: int, vectors: int) -> None:
        for half, vector in itertools.product(range(2), range(vectors)):
            address = writer.address(buffer, start + half * self.height * pitch + vector * writer.isa.lanes)
            self.unit.store(writer, _SUMS[half][vector], address, pitch * buffer.dtype.size)

    def _emit_epilogue(
        self, writer: KernelWriter, first: Expr, strip: Expr, channel: Expr, counts: list[Dim]
    ) -> None:
        layer, lanes, top = self.layer, writer.isa.lanes, self._top(strip)
        start, stop = strip * self.strip, minimum((strip + 1) * self.strip, self.rows.count)
        sums = writer.opaque(self._sums_of(strip) - top * self.width)
        with self.rows.pixels(writer, start, stop) as (row, (*others, x)):
            values = []
            for at in (vector * lanes + lane(lanes) for vector in range(len(counts))):
                total = load(self.sums, sums + row * self.width + at) + layer.initial(channel + at)
                if layer.needs_row_sums:
                    row_sum = load(self.row_sums, ((strip - first) * self.strip + row - top) * lanes)
                    total -= row_sum * self.panels.residual(channel + at)
                values.append(layer.finish(layer.bind(writer, writer(total)), channel + at))
            write_results(
                writer,
                Pixels(x, x, 1),
                channel,
                counts,
                [values],
                lambda x, channels, value: layer.group.stores((*others, x, channels), value),
            )

"""The schedule for matmuls and lone pointwise convolutions, whose pixels are the rows of a matrix.

for each matrix of the batch, and each block of its rows that fits the cache:     # threads split these
    copy the block through the work fused before the layer, unless it can be read in place
    for each panel of output channels:                                            # and these
        pack the panel, if the weights are not constant
        for each register tile of rows:
            accumulate over the whole depth, then run the epilogue and store
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, Weights
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.dense import InPlace, in_place_input
from weldnn.backends.cpu.schedules.folded_panels import cheapest_panels
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import Panels, choose_tile
from weldnn.backends.cpu.schedules.tiles import Pixels, each_batch, for_channels, for_pixels, write_results
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.expr import (
    BFLOAT16,
    INT32,
    Dim,
    Expr,
    as_dim,
    cast,
    constant,
    element_count,
    guard,
    lane,
    load,
    maximum,
    minimum,
    placeholder,
    positions,
    reduce,
    walk,
)
from weldnn.graph import Index, Node, Shape, ceil_divide, round_up, typical, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul, half_type
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

# An integer division by a constant, and by a free size.
_CONSTANT_DIVISION_CYCLES, _DIVISION_CYCLES = 2, 10
# Each block packs large run-time weights again, so it has this many tiles even if they leave the cache.
_TILES_FOR_A_PACKING = 24
# With this many vectors of nine-bit weights, each row is summed once for all the panels.
_VECTORS_TO_SHARE_SUMS = 6


def refusal(node: Node) -> str | None:
    """Why a layer that has a microkernel is still no matmul."""
    if isinstance(node.op, Convolution) and not (node.op.window.is_pointwise and node.op.groups == 1):
        return "its window is larger than a pixel"
    return None if isinstance(node.op, Convolution | MatMul) else "it is a pool"


def candidates(chain: Sequence[Layer]) -> list[BlockedMatmul]:
    return [BlockedMatmul(chain[0])] if len(chain) == 1 else []


def _panels(layer: Layer, rows: Dim) -> Panels:
    """Weights that 16 bits hold stay so narrow, if they overflow L1 and there may be few rows."""
    isa = layer.isa
    # A matmul's free rows may be one token as well as many. An image is seldom a few pixels.
    may_be_few = typical(rows) <= costs.FEW_ROWS or (
        isinstance(layer.op, MatMul) and not isinstance(rows, int)
    )
    if (
        may_be_few
        and layer.microkernel is isa.float_kernel
        and 4 * layer.matrix.size > isa.processor.l1_bytes
    ):
        dtype = half_type(layer.weights)
        if dtype and (dtype is BFLOAT16 or dtype.name in isa.native):
            from weldnn.backends.cpu.schedules.half_panels import HalfPanels

            return HalfPanels(layer, rows, dtype)
    if layer.needs_row_sums and int(layer.channels) >= _VECTORS_TO_SHARE_SUMS * isa.lanes:
        return Panels(layer, (), int(layer.depth), rows, is_given_sums=True)
    return cheapest_panels(layer, (), int(layer.depth), rows)


class BlockedMatmul:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        isa, dot = layer.isa, layer.dot
        self.batch_shape, self.row_shape, self.depth, self.columns = self._matrices()
        self.rows = element_count(self.row_shape)
        self.steps = as_dim(layer.microkernel.steps(self.depth))
        self.panels = _panels(layer, self.rows) if layer.has_constant_weights else None
        if self.panels:
            self.tile = self.panels.tile
        else:
            self.tile = choose_tile(layer.microkernel, self.rows, self.columns, self.steps)
        self.tile_count = ceil_divide(self.rows, self.tile.pixels)
        self.panel_count = ceil_divide(self.columns, self.tile.vectors * isa.lanes)
        self.in_place = self._in_place_input()
        self.pitch = costs.padded_pitch(round_up(self.depth, dot.depth), dot.activation)
        self.weight_bytes = (
            self.depth * self.columns * (self.panels.dtype if self.panels else dot.weight).size
        )
        self.block = self._choose_block()
        self.workload = self._workload()
        # One spare tile, since a partial last tile may be shifted back to overlap the block before.
        self.staged = Buffer(dot.activation, (self.block + 1) * self.tile.pixels * self.pitch, Role.SCRATCH)
        self.row_sums = Buffer(INT32, (self.block + 1) * self.tile.pixels, Role.SCRATCH)
        panel_size = self.steps * self.tile.vectors * layer.microkernel.step_size
        self.panel = Buffer(dot.weight, panel_size, Role.SCRATCH)

    @property
    def name(self) -> str:
        return "pointwise" if isinstance(self.layer.op, Convolution) else "matmul"

    def _matrices(self) -> tuple[Shape, Shape, Dim, Dim]:
        """The axes that count matrices, those that count the rows of each, its depth and its columns."""
        layer, shape = self.layer, self.layer.node.output.shape
        if isinstance(layer.op, MatMul) and layer.weights.rank > 2 and not layer.has_constant_weights:
            return shape[:-2], shape[-2:-1], layer.depth, layer.channels
        return (), shape[:-1], layer.depth, layer.channels

    def _in_place_input(self) -> InPlace | None:
        return in_place_input(self.layer, self.depth)

    def _output_channel(self, batch: Index, column: Expr) -> Expr:
        return column

    def _choose_block(self) -> int:
        """The tiles in a block: a third of L1 if the weights stay there too, or else a third of L2."""
        isa = self.layer.isa
        is_small = typical(self.weight_bytes) < isa.processor.l1_bytes / 2
        tile_bytes = typical(self.depth) * self.layer.dot.activation.size * self.tile.pixels
        least = 2 if is_small else 8 if self.panels else _TILES_FOR_A_PACKING
        return costs.block_length(isa, is_small, tile_bytes, least, self.tile_count)

    def _workload(self) -> Workload:
        layer, batches = self.layer, element_count(self.batch_shape)
        read = batches * self.rows * self.depth * layer.dot.activation.size
        staging = 0 if self.in_place else read // (costs.LANE_BYTES_PER_CYCLE * layer.isa.lanes)
        cycles_per_byte = (
            layer.isa.tuning.weight_cycles_per_byte if self.panels else layer.isa.tuning.l3_cycles_per_byte
        )
        weights = costs.scaled(self.weight_bytes, cycles_per_byte)
        arithmetic = batches * costs.scaled(self.rows, self.tile.cycles + self._division_cycles())
        memory = costs.traffic(layer.isa, read + costs.tensor_bytes(layer.group.outputs))
        return Workload(
            rows=batches * self.tile_count,
            columns=self.panel_count,
            cycles=arithmetic + staging + memory + (batches - 1) * weights,
            row_cut_cycles=weights,
            column_cut_cycles=staging + costs.scaled(read, layer.isa.tuning.remote_cycles_per_byte / 2),
            fetch_cycles=costs.fetching(layer.isa, self.weight_bytes) if self.panels else 0,
        )

    def kernel(self) -> ScheduledKernel:
        return ScheduledKernel(self.name, [self.layer.group], self.workload, self._emit)

    def _emit(self, writer: KernelWriter, tiles: Span, panels: Span) -> None:
        batches = element_count(self.batch_shape)
        with each_batch(writer, batches, self.tile_count, tiles) as (batch, own_tiles):
            self.emit_matrix(writer, batch, own_tiles, panels)

    def emit_matrix(
        self, writer: KernelWriter, batch: Expr, tiles: Span | None = None, panels: Span | None = None
    ) -> None:
        """One matrix of the batch, or some of its tiles of rows and panels of columns."""
        (start, stop), own_panels = tiles or (0, self.tile_count), panels or (0, self.panel_count)
        with writer.loop(stop, start, self.block) as first:
            end = minimum(first + self.block, stop)
            writer.subroutine("block", self._emit_block, batch, first, end, *own_panels)

    def _source_index(self, batch: Index, row: Expr) -> Index:
        index = (*batch, *unflatten(row, self.row_shape))
        shape = self.layer.source.shape[:-1]
        return tuple(
            constant(0) if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :])
        )

    def _stores(self, batch: Index, row: Expr, channels: Expr, value: Expr) -> list[Store]:
        return self.layer.group.stores((*batch, *unflatten(row, self.row_shape), channels), value)

    def _division_cycles(self) -> int:
        """The cost of splitting a row's number into coordinates, where a load or a store needs those."""
        layer = self.layer
        *batch, row, column = positions((*self.batch_shape, self.rows, self.columns))
        stores = self._stores(tuple(batch), row, column, placeholder(layer.node.output.dtype.computed))
        read = layer.group.accessors.read(layer.source, (*self._source_index(tuple(batch), row), column))
        nodes = walk(read, *(part for store in stores for part in store[1:]))
        divisors = [n.args[1] for n in nodes if n.op in ("floor_divide", "modulo") and row in n.variables]
        return sum(_CONSTANT_DIVISION_CYCLES if each.is_constant else _DIVISION_CYCLES for each in divisors)

    def _emit_staging(self, writer: KernelWriter, batch: Index, top: Expr, rows: Expr) -> None:
        row, inner = axes = positions((rows, self.depth))
        value = self.layer.group.accessors.read(
            self.layer.source, (*self._source_index(batch, top + row), inner)
        )
        emit_nest(
            writer, Nest(axes, [Store(self.staged, row * self.pitch + inner, self.layer.convert(value))])
        )

    def _emit_block(self, writer: KernelWriter, number: Expr, first: Expr, end: Expr, *span: Expr) -> None:
        """The tiles from `first` to below `end` of matrix `number`, for the panels in `span`."""
        size = self.tile.pixels
        batch, pitch = unflatten(number, self.batch_shape), self.pitch
        top = writer.opaque(maximum(minimum(first * size, self.rows - size), 0))
        count = writer.opaque(minimum(end * size, self.rows) - top)
        if self.in_place is None:
            self._emit_staging(writer, batch, top, count)
        source = self.staged if self.in_place is None else self.in_place.storage

        def offset(row: Expr) -> Expr:
            return (
                self.in_place.offset(*self._source_index(batch, row))
                if self.in_place
                else (row - top) * pitch
            )

        def offsets(pixels: Pixels) -> list[Expr]:
            return list(map(offset, pixels.positions))

        if has_sums := self.panels is not None and self.panels.is_given_sums:
            (row,) = axes = positions((count,))
            total = reduce(
                "sum", (self.depth,), lambda inner: cast(load(source, offset(top + row) + inner), INT32)
            )
            emit_nest(writer, Nest(axes, [Store(self.row_sums, row, total)]))
        if self.panels:
            usual_tiles = min(self.block, typical(self.tile_count))
            prefetcher = self.panels.prefetcher(writer, end - first, usual_tiles)

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            initial = [] if self.panels else self._pack_panel(writer, batch, channel, counts)

            def emit_tile(pixels: Pixels) -> None:
                starts, shape = functools.partial(offsets, pixels), (pixels.count, len(counts))
                if self.panels:
                    place, number = (0, channel), pixels.number - first
                    sums = [load(self.row_sums, row - top) for row in pixels.positions if has_sums]
                    values = self.panels.multiply(
                        writer, source, starts, shape, place, prefetcher, number, sums
                    )
                else:
                    activations = Activations(source, starts, (), self.steps)
                    values = self._multiply_packed_panel(
                        writer, activations, [initial] * pixels.count, self._output_channel(batch, channel)
                    )
                write_results(writer, pixels, channel, counts, values, functools.partial(self._stores, batch))

            for_pixels(writer, self.rows, size, emit_tile, span=(first, end))

        for_channels(writer, self.columns, self.tile.vectors, emit_panel, (span[0], span[1]))

    def _packed_panel(self, vectors: int) -> Weights:
        step_size = self.layer.microkernel.step_size
        return Weights(self.panel, 0, step_size, vectors * step_size)

    def _multiply_packed_panel(
        self, writer: KernelWriter, activations: Activations, initial: Accumulators, channel: Expr
    ) -> list[list[Expr]]:
        layer, lanes, vectors = self.layer, writer.isa.lanes, len(initial[0])
        channels = [channel + at * lanes + lane(lanes) for at in range(vectors)]
        return [
            [layer.finish(layer.bind(writer, accumulator), at) for accumulator, at in zip(row, channels)]
            for row in layer.microkernel.multiply(writer, initial, activations, self._packed_panel(vectors))
        ]

    def _pack_panel(
        self, writer: KernelWriter, batch: Index, channel: Expr, counts: list[Dim]
    ) -> list[Value]:
        """As [step, channel, position in the step], so that a free depth needs no stride in a register.

        Gives where the accumulators of each vector of channels start.
        """
        layer, dot, vectors = self.layer, self.layer.dot, len(counts)
        op, weights = layer.op, layer.group.accessors.operand(layer.weights)
        width, plane_steps = vectors * writer.isa.lanes, ceil_divide(self.depth, dot.depth)
        step, column = axes = positions((plane_steps, sum(counts)))
        stores = []
        for within in range(dot.depth):
            inner, at = step * dot.depth + within, self._output_channel(batch, channel + column)
            if isinstance(op, MatMul):
                value = weights.broadcast((*batch, inner, at))
            else:
                value = weights[at, *unflatten(inner, layer.weights.shape[1:])]
            for plane, part in enumerate(layer.weight_planes(value, at)):
                place = ((plane * plane_steps + step) * width + column) * dot.depth + within
                stores.append(Store(self.panel, place, guard(inner < self.depth, part, 0)))
        emit_nest(writer, Nest(axes, stores))
        if layer.long_sums and layer.zero_point:
            panel = self._packed_panel(vectors)
            return layer.long_sums.zero_point_terms(writer, layer.zero_point, vectors, self.steps, panel)
        return [writer(constant(0, dot.accumulator))] * vectors

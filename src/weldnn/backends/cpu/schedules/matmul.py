"""The schedule for matrix products and lone pointwise convolutions, whose pixels are the rows of a matrix."""

from __future__ import annotations

import functools
import math

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import Kernel, Span, share
from weldnn.backends.cpu.schedules.dense import direct_source
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.panels import Panels, accumulate, choose_tile
from weldnn.backends.cpu.schedules.products import Product
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    Dim,
    Expr,
    as_expr,
    constant,
    element_count,
    guard,
    lane,
    maximum,
    minimum,
    placeholder,
    positions,
    walk,
)
from weldnn.graph import Index, Node, ceil_divide, round_up, typical, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul, centred
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role


def refusal(node: Node) -> str | None:
    """Why a node whose sum the dot step can compute is still no matrix product."""
    if isinstance(node.op, Convolution) and not (node.op.window.is_pointwise and node.op.groups == 1):
        return "its window is larger than a pixel"
    return None


class MatrixProduct:
    """Blocks of rows that fit the cache meet one panel of the weights after another.

    Weights that are not constant are packed a panel at a time, for each matrix of the batch.
    """

    def __init__(self, product: Product, threads: int) -> None:
        self.product, self.threads = product, threads
        isa, shape = product.isa, product.node.output.shape
        self.weights = product.node.inputs[1]
        is_batched = isinstance(product.node.op, MatMul) and self.weights.rank > 2
        self.batch_shape, self.row_shape = (shape[:-2], shape[-2:-1]) if is_batched else ((), shape[:-1])
        self.rows, self.depth = element_count(self.row_shape), product.source.shape[-1]
        self.usual_rows = typical(self.rows)
        self.steps = product.steps(self.depth)
        self.panels = None
        if product.is_packed:
            self.panels = Panels(
                product,
                (),
                int(self.weights.shape[-1 if isinstance(product.node.op, Convolution) else 0]),
                self.rows,
            )
        self.tile = (
            self.panels.tile
            if self.panels
            else choose_tile(isa, product.dot, self.rows, product.channels, self.steps)
        )
        self.tile_count = ceil_divide(self.rows, self.tile.pixels)
        self.panel_count = ceil_divide(product.channels, self.tile.vectors * isa.lanes)
        self.row_cycles = self.tile.cycles + self._division_cycles()
        self.direct = direct_source(product, self.depth)
        self.pitch = costs.uncrowded(self.steps * product.dot.depth, product.dot.activation)
        row_bytes = typical(self.depth) * product.dot.activation.size
        self.weight_bytes = typical(self.depth * product.channels) * product.dot.weight.size
        read, written = self.usual_rows * row_bytes, costs.tensor_bytes(product.group.outputs)
        # Small weights stay cached for many small blocks; large ones should be fetched for few large blocks.
        is_small = self.weight_bytes < isa.target.first_cache / 2
        room = (isa.target.first_cache if is_small else isa.target.second_cache) / 3
        self.block = max(int(room / row_bytes / self.tile.pixels), 2 if is_small else 8)
        if isinstance(self.rows, int):
            tiles = int(self.tile_count)
            self.block = math.ceil(tiles / math.ceil(tiles / self.block))
        staging = 0 if self.direct else read / isa.lanes / 3
        self.cost = (
            self.row_cycles * self.usual_rows + staging + self.weight_bytes * costs.WEIGHTS
        ) / threads
        self.cost += costs.traffic(isa, (read + written) / threads) + costs.start(threads)
        # The last tile may reach back into the block before.
        self.staged = Buffer(
            product.dot.activation,
            (self.block + 1) * self.tile.pixels * self.pitch,
            Role.SCRATCH,
        )
        self.panel = Buffer(
            product.dot.weight, self.steps * product.dot.depth * self.tile.vectors * isa.lanes, Role.SCRATCH
        )

    def kernel(self) -> Kernel:
        cycles = element_count(self.batch_shape) * (
            self.rows * math.ceil(self.row_cycles) + int(self.weight_bytes * costs.FAR)
        )
        name = "pointwise" if isinstance(self.product.node.op, Convolution) else "matmul"
        return Kernel(name, [self.product.group], cycles, self._emit, self.threads > 1)

    def _emit(self, writer: KernelWriter, part: Expr, parts: Expr) -> None:
        counts = [
            as_expr(count) for count in (element_count(self.batch_shape), self.tile_count, self.panel_count)
        ]
        # Threads share matrices if there are enough. Else sharing panels spares each from reading all
        # weights, but makes it read all rows, half of them from another core.
        by_batches = counts[0] >= parts
        few_rows = self.rows * 2 < as_expr(self.product.channels)
        is_even = (round_up(counts[2], self.threads) * 4 <= counts[2] * 5) | (counts[1] < self.threads)
        by_panels = ~by_batches & (few_rows & is_even | (counts[1] < self.threads))
        choices = by_batches, ~by_batches & ~by_panels, by_panels
        spans = [share(writer, count, part, parts, is_shared) for count, is_shared in zip(counts, choices)]
        with writer.loop(spans[0][1], spans[0][0]) as batch:
            self.emit_matrix(writer, batch, spans[1], spans[2])

    def emit_matrix(
        self, writer: KernelWriter, batch: Expr, tiles: Span | None = None, panels: Span | None = None
    ) -> None:
        """One matrix of the batch, or some of its tiles of rows and panels of columns."""
        start, stop = tiles or (0, self.tile_count)
        with writer.loop(stop, start, self.block) as first:
            last = minimum(first + self.block, stop)
            writer.subroutine(
                "block", self._emit_block, batch, first, last, *(panels or (0, self.panel_count))
            )

    def _source_index(self, batch: Index, row: Expr) -> Index:
        index = (*batch, *unflatten(row, self.row_shape))
        shape = self.product.source.shape[:-1]
        return tuple(
            constant(0) if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :])
        )

    def _stores(self, batch: Index, row: Expr, channels: Expr, value: Expr) -> list[Store]:
        return self.product.group.stores((*batch, *unflatten(row, self.row_shape), channels), value)

    def _division_cycles(self) -> int:
        """What it costs to find a pixel from its row, where an accessor needs more than the row's number."""
        product = self.product
        *batch, row, column = positions((*self.batch_shape, self.rows, product.channels))
        stores = self._stores(tuple(batch), row, column, placeholder(product.node.output.dtype.computed))
        read = product.group.accessors.read(product.source, (*self._source_index(tuple(batch), row), column))
        nodes = walk(read, *(part for store in stores for part in store[1:]))
        divisions = [
            node for node in nodes if node.op in ("floor_divide", "modulo") and row in node.variables
        ]
        return sum(2 if node.args[1].is_constant else 10 for node in divisions)

    def _emit_block(self, writer: KernelWriter, number: Expr, first: Expr, last: Expr, *span: Expr) -> None:
        product, size = self.product, self.tile.pixels
        batch, pitch = unflatten(number, self.batch_shape), self.pitch
        top = writer.opaque(maximum(minimum(first * size, self.rows - size), 0))
        if self.direct is None:
            row, inner = axes = positions((writer.opaque(minimum(last * size, self.rows) - top), self.depth))
            value = product.group.accessors.read(
                product.source, (*self._source_index(batch, top + row), inner)
            )
            emit_nest(writer, Nest(axes, [Store(self.staged, row * pitch + inner, product.convert(value))]))

        def offsets(pixels: Pixels) -> list[Expr]:
            if self.direct is None:
                return [(row - top) * pitch for row in pixels.positions]
            return [self.direct[1](*self._source_index(batch, row)) for row in pixels.positions]

        source = self.staged if self.direct is None else self.direct[0]
        visits = min(self.block, math.ceil(self.usual_rows / size))

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(pixels: Pixels) -> None:
                starts, shape = functools.partial(offsets, pixels), (pixels.count, len(counts))
                if self.panels:
                    values = self.panels.multiply(
                        writer, source, starts, shape, panel, channel, (pixels.number - first, visits)
                    )
                else:
                    zeros = [[writer(constant(0, product.dot.total))] * shape[1]] * shape[0]
                    totals = accumulate(
                        writer, product.dot, zeros, source, starts, (), self.steps, self.panel, 0
                    )
                    lanes = writer.isa.lanes
                    values = [
                        [
                            product.finish(writer.bind(total), channel + at * lanes + lane(lanes))
                            for at, total in enumerate(row)
                        ]
                        for row in totals
                    ]

                write_results(writer, pixels, channel, counts, values, functools.partial(self._stores, batch))

            if not self.panels:
                self._pack_panel(writer, batch, channel, counts)
            for_pixels(writer, self.rows, size, emit_tile, span=(first, last))

        for_channels(writer, product.channels, self.tile.vectors, emit_panel, (span[0], span[1]))

    def _pack_panel(self, writer: KernelWriter, batch: Index, channel: Expr, counts: list[Dim]) -> None:
        product, dot = self.product, self.product.dot
        op, weights = product.op, product.group.accessors.operand(self.weights)
        width = len(counts) * writer.isa.lanes
        step, column = axes = positions((self.steps, sum(counts)))
        stores = []
        for within in range(dot.depth):
            inner, at = step * dot.depth + within, channel + column
            value = (
                weights.broadcast((*batch, inner, at))
                if isinstance(op, MatMul)
                else weights[at, *[0] * (self.weights.rank - 2), inner]
            )
            value = guard(inner < self.depth, centred(value, op.weight_zero_points, at, dot.weight), 0)
            stores.append(Store(self.panel, (step * width + column) * dot.depth + within, value))
        emit_nest(writer, Nest(axes, stores))

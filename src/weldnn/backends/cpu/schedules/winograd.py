"""Winograd's schedule for float 3x3 convolutions: up to four times fewer products, for larger weights.

A square of the input is transformed, each of its points is one matrix product over the channels, and the
results are transformed back into a smaller square of the output.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import Kernel, share
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.panels import accumulate, choose_tile, pack_panels, prefetch_plan
from weldnn.backends.cpu.schedules.products import Product
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.writer import KernelWriter, Packed
from weldnn.expr import (
    FLOAT32,
    INDEX,
    Dim,
    Expr,
    absolute,
    as_expr,
    cast,
    clamp,
    constant,
    element_count,
    guard,
    lane,
    load,
    maximum,
    minimum,
    multiply_add,
    positions,
    reduce,
    table,
)
from weldnn.graph import Node, ceil_divide, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role, typical

# For each size of output square, the polynomials are evaluated at 0, at plus and minus these, and at
# infinity. Points on both sides of 1 keep the rounding error near that of a direct sum.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}


def refusal(node: Node) -> str | None:
    op = node.op
    if not isinstance(op, Convolution) or (op.window.size, op.window.strides, op.window.dilations) != (
        (3, 3),
        (1, 1),
        (1, 1),
    ):
        return "it is not a 3x3 convolution with unit steps"
    weights = node.inputs[1].value
    if op.groups > 1 or weights is None or node.inputs[0].dtype is not FLOAT32:
        return "it has groups, weights given at run time, or data that is not float32"
    return None if weights.shape[-1] >= 8 else "it has too few channels to pay for the transforms"


@functools.cache
def _matrices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """What transforms a row of the input, and what a row of the weights."""
    points = [0.0, *(sign * point for point in POINTS[size] for sign in (1, -1))]
    others = [
        np.polynomial.polynomial.polyfromroots(points[:at] + points[at + 1 :]) for at in range(len(points))
    ]
    data = [*(np.append(row, 0) for row in others), np.polynomial.polynomial.polyfromroots(points)]
    scales = [np.polynomial.polynomial.polyval(point, row) for point, row in zip(points, others)]
    return np.array(data), np.array(
        [*([1 / scale, point / scale, point**2 / scale] for point, scale in zip(points, scales)), [0, 0, 1]]
    )


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(
        ((float(factor), value) for factor, value in zip(factors, values) if abs(factor) > 1e-9),
        key=lambda term: term[0] != 1,
    )
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else multiply_add(value, factor, total)
    return total


def _transform_input(size: int, values: Sequence[Expr]) -> list[Expr]:
    """The rows of opposite points differ only in the sign of every other term, so they share both halves."""
    matrix = _matrices(size)[0]
    results = [_combination(matrix[0], values)]
    for row in matrix[1:-1:2]:
        even, odd = (_combination(row[start::2], values[start::2]) for start in (0, 1))
        results += [even + odd, even - odd]
    return [*results, _combination(matrix[-1], values)]


def _transform_output(size: int, values: Sequence[Expr]) -> list[Expr]:
    pairs = list(zip(values[1:-1:2], values[2:-1:2]))
    sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combination(
            [power == 0, power == size - 1, *(point**power for point in POINTS[size])],
            [values[0], values[-1], *(differences if power % 2 else sums)],
        )
        for power in range(size)
    ]


class Winograd:
    def __init__(self, product: Product, threads: int, size: int) -> None:
        self.product, self.threads, self.size, self.span = product, threads, size, size + 2
        isa, points = product.isa, self.span**2
        batches, self.height, self.width, _ = product.node.output.shape
        self.depth, self.channels = int(product.node.inputs[1].shape[-1]), int(product.channels)
        self.grid = (batches, ceil_divide(self.height, size), ceil_divide(self.width, size))
        self.squares = element_count(self.grid)
        usual = typical(self.squares)
        self.tile = choose_tile(isa, isa.float_dot, self.squares, self.channels, self.depth)
        self.panel_width = self.tile.vectors * isa.lanes
        self.panels = math.ceil(self.channels / self.panel_width)
        self.weight_bytes = points * self.depth * self.panels * self.panel_width * 4
        # Each block of squares fetches all weights, so it has at least a few tiles however large they are.
        fitting = isa.target.second_cache // 4 // (points * self.depth * 4 * self.tile.pixels)
        self.block = min(
            max(fitting, math.ceil(16 / self.tile.pixels)),
            math.ceil(typical(self.squares) / self.tile.pixels),
        )
        # The last tile may reach back into the block before. An odd count of lines spreads points over the
        # cache.
        self.row_pitch = int(costs.uncrowded(self.depth, FLOAT32))
        room = (self.block + 1) * self.tile.pixels
        self.input_pitch, self.result_pitch = (
            math.ceil(room * width / 32) * 32 + 16 for width in (self.row_pitch, self.panel_width)
        )
        self.inputs = Buffer(FLOAT32, points * self.input_pitch, Role.SCRATCH)
        self.results = Buffer(FLOAT32, points * self.result_pitch, Role.SCRATCH)
        self.halfway = Buffer(FLOAT32, points * max(self.depth, self.panel_width), Role.SCRATCH)
        transforms = (
            points * (5 * math.ceil(self.depth / isa.lanes) + 4 * math.ceil(self.channels / isa.lanes)) + 100
        )
        self.square_cycles = points * self.tile.cycles + transforms
        arithmetic, fetching = self.square_cycles * usual, self.weight_bytes * costs.STREAMED
        self.cost = (max(arithmetic, fetching) + min(arithmetic, fetching) / 4) / threads + costs.start(
            threads
        )
        self.cost += costs.traffic(
            isa, costs.tensor_bytes([product.source, *product.group.outputs]) / threads
        )

    def kernel(self) -> Kernel:
        name = f"winograd {self.size}x{self.size}"
        return Kernel(
            name,
            [self.product.group],
            self.squares * math.ceil(self.square_cycles),
            self._emit,
            self.threads > 1,
        )

    @functools.cached_property
    def _packed(self) -> Packed:
        """[panel, point, channel of the input, channel of the panel]"""
        isa, matrix = self.product.isa, _matrices(self.size)[1]
        weights = self.product.weights.reshape(self.channels, 9, self.depth).astype(np.float32, copy=False)
        transformed = np.kron(matrix, matrix).astype(np.float32) @ weights
        return Packed(pack_panels(transformed, isa.float_dot, isa.lanes, self.tile.vectors))

    def _emit(self, writer: KernelWriter, part: Expr, parts: Expr) -> None:
        tiles = as_expr(ceil_divide(self.squares, self.tile.pixels))
        # With few squares, each thread transforms them all and fetches only its share of the weights.
        by_panels = (tiles < self.threads * self.block) & (self.panels >= self.threads)
        spans = (
            share(writer, tiles, part, parts, ~by_panels),
            share(writer, self.panels, part, parts, by_panels),
        )
        with writer.loop(spans[0][1], spans[0][0], self.block) as first:
            last = minimum(first + self.block, spans[0][1])
            top = maximum(minimum(first * self.tile.pixels, self.squares - self.tile.pixels), 0)
            stop = minimum(last * self.tile.pixels, self.squares)
            writer.subroutine("winograd_input", self._emit_inputs, top, stop)
            with writer.loop(spans[1][1], spans[1][0]) as panel:
                writer.subroutine("winograd_product", self._emit_products, top, first, last, panel)
                writer.subroutine(
                    "winograd_output", self._emit_outputs, top, first * self.tile.pixels, stop, panel
                )

    def _emit_inputs(self, writer: KernelWriter, top: Expr, stop: Expr) -> None:
        product, span, depth = self.product, self.span, self.depth
        _, height, width, _ = product.source.shape
        (above, _), (left, _) = product.convolution.window.padding
        with writer.loop(stop, top) as square:
            batch, down, across = map(writer.opaque, unflatten(square, self.grid))
            at, channel = axes = positions((span, depth))
            x, values = across * self.size + at - left, []
            for y in (down * self.size + row - above for row in range(span)):
                inside = cast((y >= 0) & (y < height) & (x >= 0) & (x < width), FLOAT32)
                index = batch, clamp(y, 0, height - 1), clamp(x, 0, width - 1), channel
                values.append(product.group.accessors.read(product.source, index) * inside)
            columns = enumerate(_transform_input(self.size, values))
            emit_nest(
                writer,
                Nest(
                    axes,
                    [
                        Store(self.halfway, (row * span + at) * depth + channel, value)
                        for row, value in columns
                    ],
                ),
            )
            rows = _transform_input(
                self.size,
                [load(self.halfway, (at * span + column) * depth + channel) for column in range(span)],
            )
            place = at * span * self.input_pitch + (square - top) * self.row_pitch + channel
            emit_nest(
                writer,
                Nest(
                    axes,
                    [
                        Store(self.inputs, place + column * self.input_pitch, value)
                        for column, value in enumerate(rows)
                    ],
                ),
            )

    def _emit_products(self, writer: KernelWriter, top: Expr, first: Expr, last: Expr, number: Expr) -> None:
        isa, points = writer.isa, self.span**2

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            size = self.depth * len(counts) * isa.lanes

            def emit_tile(point: Expr, pixels: Pixels) -> None:
                start = panel * (points * self.depth * self.panel_width) + point * size
                visit = pixels.number - first, self.block
                # Small panels are fetched further ahead, since a tile is over before memory answers.
                ahead = prefetch_plan(
                    isa, start + max(size, 2048), size, self.depth, self.weight_bytes, visit
                )
                zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * pixels.count
                offsets = [
                    point * self.input_pitch + (square - top) * self.row_pitch for square in pixels.positions
                ]
                totals = accumulate(
                    writer,
                    isa.float_dot,
                    zeros,
                    self.inputs,
                    lambda: offsets,
                    (),
                    self.depth,
                    self._packed,
                    start,
                    ahead,
                )
                for square, row in zip(pixels.positions, totals):
                    for vector, total in enumerate(row):
                        place = (
                            point * self.result_pitch + (square - top) * self.panel_width + vector * isa.lanes
                        )
                        writer.write(writer.address(self.results, place), total)

            with writer.loop(points) as point:
                for_pixels(
                    writer,
                    self.squares,
                    self.tile.pixels,
                    functools.partial(emit_tile, point),
                    span=(first, last),
                )

        for_channels(writer, self.channels, self.tile.vectors, emit_panel, (number, number + 1))

    def _emit_outputs(self, writer: KernelWriter, top: Expr, start: Expr, stop: Expr, panel: Expr) -> None:
        product, size, span, pitch, lanes = (
            self.product,
            self.size,
            self.span,
            self.panel_width,
            writer.isa.lanes,
        )
        vectors = panel * self.tile.vectors, (panel + 1) * self.tile.vectors
        with writer.loop(stop, start) as square:
            batch, down, across = map(writer.opaque, unflatten(square, self.grid))
            at, within = axes = positions((span, pitch))
            place = at * self.result_pitch + (square - top) * pitch + within
            columns = _transform_output(
                size, [load(self.results, place + row * span * self.result_pitch) for row in range(span)]
            )
            emit_nest(
                writer,
                Nest(
                    axes,
                    [
                        Store(self.halfway, (row * span + at) * pitch + within, value)
                        for row, value in enumerate(columns)
                    ],
                ),
            )
            pixels = Pixels(square, across * size, size, None if self.width % size == 0 else self.width)

            def emit_row(row: Expr, _: Expr, channel: Expr, counts: list[Dim]) -> None:
                channels, y = channel + lane(lanes), down * size + row
                places = [(row * span + column - panel) * pitch + channels for column in range(span)]
                totals = _transform_output(size, [load(self.halfway, place) for place in places])
                bias = load(product.initial, channels) if product.initial else 0.0
                values = [[product.finish(total + bias, channels)] for total in totals]
                write_results(
                    writer,
                    pixels,
                    channel,
                    counts,
                    values,
                    lambda x, at, value: product.group.stores((batch, y, x, at), value),
                )

            with writer.loop(minimum(self.height - down * size, size)) as row:
                for_channels(writer, self.channels, 1, functools.partial(emit_row, row), vectors)
            # Every pixel of the input reaches one of these points, in every channel.
            telling = [row * span + column for row in (0, 1, span - 1) for column in (0, 1, span - 1)]
            probe = sum(
                load(self.results, point * self.result_pitch + (square - top) * pitch) for point in telling
            )
            with writer.when(~(absolute(as_expr(probe)) < math.inf)):
                writer.subroutine("winograd_direct", self._emit_directly, batch, down, across, panel)

    def _emit_directly(
        self, writer: KernelWriter, batch: Expr, down: Expr, across: Expr, number: Expr
    ) -> None:
        """The transforms spread a NaN or an infinity over a whole square, which is then summed plainly."""
        product, size, span = self.product, self.size, self.span
        source, matrix = product.group.accessors.operand(product.source), _matrices(size)[1]
        # Each tap of the weights, from two points of their transform.
        points = (0, 0, 1, 2, span - 1, span - 1)
        factors = (1 / matrix[0, 0], 0, 0.5 / matrix[1, 1], -0.5 / matrix[1, 1], 1, 0)

        def emit_panel(panel: Expr, first: Expr, counts: list[Dim]) -> None:
            rows, columns = (
                minimum(self.height - down * size, size),
                minimum(self.width - across * size, size),
            )
            row, column, within = axes = positions((rows, columns, sum(counts)))
            pixel, channel = (down * size + row, across * size + column), first + within

            def weight(inner: Expr, high: Expr, wide: Expr) -> Expr:
                point = table(points, INDEX, high) * span + table(points, INDEX, wide)
                place = (point * self.depth + inner) * (len(counts) * writer.isa.lanes) + within
                value = load(self._packed, panel * (span**2 * self.depth * self.panel_width) + place)
                return value * (table(factors, FLOAT32, high) * table(factors, FLOAT32, wide))

            def term(high: Expr, wide: Expr, inner: Expr) -> Expr:
                at, inside = product.convolution.window.source(pixel, (high, wide), source.shape[1:3])
                parts = (weight(inner, 2 * high + a, 2 * wide + b) for a in (0, 1) for b in (0, 1))
                return guard(inside, source[batch, *at, inner], 0.0) * sum(parts)

            total = reduce("sum", (3, 3, self.depth), term) + (
                load(product.initial, channel) if product.initial else 0.0
            )
            emit_nest(
                writer,
                Nest(axes, product.group.stores((batch, *pixel, channel), product.finish(total, channel))),
            )

        for_channels(writer, self.channels, self.tile.vectors, emit_panel, (number, number + 1))

"""Winograd's schedule for float 3x3 convolutions: up to four times fewer products, for larger weights.

for each block of squares of the output:                          # the grid's rows
    transform each square's input, which is two pixels wider, into as many "points"
    for each panel of output channels:                            # the grid's columns
        for each point: multiply the squares' channels by that point's transformed weights
        for each square:
            transform its points back into pixels
            sum it directly instead, if the transforms cannot have been accurate
            run the epilogue and store
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Activations, Weights
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import Prefetcher, choose_tile, packed_weights
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    FLOAT32,
    Dim,
    Expr,
    absolute,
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
    select,
)
from weldnn.graph import Node, ceil_divide, typical, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

# For each size of output square, the polynomials are evaluated at 0, at plus and minus these, and at
# infinity. Points on both sides of 1 keep the rounding error near that of a direct sum.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
# The transforms give each pixel of a square an error of up to 1e-6 of the square's largest pixel. Where
# that is over this many times the smallest, the square is summed directly instead.
_WIDEST_RANGE = 32.0
# Cycles to transform one vector of one point, on the way in and on the way out, and to find a square.
_INPUT_CYCLES, _OUTPUT_CYCLES, _SQUARE_CYCLES = 5, 4, 100
# How many weights ahead prefetching runs, at least.
_PREFETCH_LEAD = 2048


def refusal(node: Node) -> str | None:
    op = node.op
    if not isinstance(op, Convolution) or (op.window.size, op.window.strides, op.window.dilations) != (
        (3, 3),
        (1, 1),
        (1, 1),
    ):
        return "it is not a 3x3 convolution with unit steps"
    if op.is_direct:
        return "the model may rely on its sums being exact"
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


def candidates(chain: Sequence[Layer]) -> list[Winograd]:
    is_float = len(chain) == 1 and chain[0].microkernel is chain[0].isa.float_kernel
    return [Winograd(chain[0], size) for size in POINTS] if is_float else []


def _transformed_weights(direct: Packed, size: int, vector_size: int) -> Iterator[np.ndarray]:
    """From packed strips of [tap, input channel, lane] to [point, vector, input channel, lane]."""
    strips = np.concatenate([piece.reshape(-1, 9, vector_size) for piece in direct.pieces()])
    taps = strips.transpose(1, 0, 2).reshape(9, -1)
    matrix = _matrices(size)[1]
    return (point @ taps for point in np.kron(matrix, matrix).astype(np.float32))


class Winograd:
    def __init__(self, layer: Layer, size: int) -> None:
        self.layer, self.size, self.span = layer, size, size + 2
        isa, points = layer.isa, self.span**2
        batches, self.height, self.width, _ = layer.node.output.shape
        self.depth, self.channels = int(layer.depth), int(layer.channels)
        self.grid = (batches, ceil_divide(self.height, size), ceil_divide(self.width, size))
        self.squares = element_count(self.grid)
        self.tile = choose_tile(layer.microkernel, self.squares, self.channels, self.depth)
        self.panel_width = self.tile.vectors * isa.lanes
        self.vectors, self.vector_size = math.ceil(self.channels / isa.lanes), self.depth * isa.lanes
        self.weight_bytes = points * self.vectors * self.vector_size * 4
        # Each block of squares fetches all weights, so it has at least a few tiles however large they are.
        fitting = isa.processor.l2_bytes // 4 // (points * self.depth * 4 * self.tile.pixels)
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
        self.sums = Buffer(FLOAT32, size * size * self.panel_width, Role.SCRATCH)
        self.workload = self._workload()

    def _workload(self) -> Workload:
        isa, points = self.layer.isa, self.span**2
        inward = points * _INPUT_CYCLES * math.ceil(self.depth / isa.lanes) + _SQUARE_CYCLES
        square_cycles = points * (self.tile.cycles + _OUTPUT_CYCLES * self.vectors) + inward
        # Fetching the weights and the arithmetic mostly hide each other.
        arithmetic, fetching = (
            square_cycles * typical(self.squares),
            self.weight_bytes * costs.STREAMED_CYCLES,
        )
        stalls = max(fetching - arithmetic, 0) + min(arithmetic, fetching) / 4
        read = costs.tensor_bytes([self.layer.source])
        memory = costs.traffic(isa, read + costs.tensor_bytes(self.layer.group.outputs))
        return Workload(
            rows=ceil_divide(self.squares, self.tile.pixels),
            columns=math.ceil(self.vectors / self.tile.vectors),
            cycles=self.squares * math.ceil(square_cycles) + memory,
            row_cut_cycles=int(stalls),
            column_cut_cycles=self.squares * inward + costs.scaled(read, costs.REMOTE_CYCLES / 2),
        )

    def kernel(self) -> ScheduledKernel:
        return ScheduledKernel(
            f"winograd {self.size}x{self.size}", [self.layer.group], self.workload, self._emit
        )

    @functools.cached_property
    def _packed_direct(self) -> Packed:
        return packed_weights(self.layer, segments=3)

    @functools.cached_property
    def _packed(self) -> Packed:
        pieces = functools.partial(_transformed_weights, self._packed_direct, self.size, self.vector_size)
        return Packed(FLOAT32, self.weight_bytes // 4, pieces)

    def _emit(self, writer: KernelWriter, tiles: Span, panels: Span) -> None:
        with writer.loop(tiles[1], tiles[0], self.block) as first:
            last = minimum(first + self.block, tiles[1])
            top = maximum(minimum(first * self.tile.pixels, self.squares - self.tile.pixels), 0)
            stop = minimum(last * self.tile.pixels, self.squares)
            writer.subroutine("winograd_input", self._emit_inputs, top, stop)
            with writer.loop(panels[1], panels[0]) as panel:
                writer.subroutine("winograd_product", self._emit_products, top, first, last, panel)
                writer.subroutine(
                    "winograd_output", self._emit_outputs, top, first * self.tile.pixels, stop, panel
                )

    def _emit_inputs(self, writer: KernelWriter, top: Expr, stop: Expr) -> None:
        layer, span, depth = self.layer, self.span, self.depth
        _, height, width, _ = layer.source.shape
        (above, _), (left, _) = layer.convolution.window.padding
        with writer.loop(stop, top) as square:
            batch, down, across = map(writer.opaque, unflatten(square, self.grid))
            at, channel = axes = positions((span, depth))
            x, values = across * self.size + at - left, []
            for y in (down * self.size + row - above for row in range(span)):
                inside = cast((y >= 0) & (y < height) & (x >= 0) & (x < width), FLOAT32)
                index = batch, clamp(y, 0, height - 1), clamp(x, 0, width - 1), channel
                values.append(layer.group.accessors.read(layer.source, index) * inside)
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
        isa, kernel, points = writer.isa, self.layer.microkernel, self.span**2
        size, point_size = self.tile.vectors * self.vector_size, self.vectors * self.vector_size
        prefetcher = Prefetcher(writer, self.layer, size, self.depth, last - first, self.block)
        # Small panels are fetched several points ahead, since a tile is over before memory answers.
        lead = math.ceil(_PREFETCH_LEAD / size)

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(point: Expr, pixels: Pixels) -> None:
                later = point + lead
                ahead = (
                    select(later < points, later * point_size, (later - points) * point_size + size)
                    + panel * size
                )
                weights = Weights(
                    self._packed,
                    point * point_size + panel * size,
                    self.vector_size,
                    kernel.step_size,
                    prefetch=prefetcher.share(ahead, pixels.number - first),
                )
                zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * pixels.count
                offsets = [
                    point * self.input_pitch + (square - top) * self.row_pitch for square in pixels.positions
                ]
                activations = Activations(self.inputs, lambda: offsets, (), self.depth)
                accumulators = kernel.multiply(writer, zeros, activations, weights)
                for square, row in zip(pixels.positions, accumulators):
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
        layer, size, span, pitch, lanes = (
            self.layer,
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
            extent = minimum(self.height - down * size, size), minimum(self.width - across * size, size)
            with writer.when(~self._emit_sums(writer, panel, extent)):
                writer.subroutine("winograd_direct", self._emit_directly, batch, down, across, panel)
            pixels = Pixels(square, across * size, size, None if self.width % size == 0 else self.width)

            def emit_row(row: Expr, _: Expr, channel: Expr, counts: list[Dim]) -> None:
                channels, y = channel + lane(lanes), down * size + row
                places = [(row * size + column - panel) * pitch + channels for column in range(size)]
                values = [[layer.finish(load(self.sums, place), channels)] for place in places]
                write_results(
                    writer,
                    pixels,
                    channel,
                    counts,
                    values,
                    lambda x, at, value: layer.group.stores((batch, y, x, at), value),
                )

            with writer.loop(extent[0]) as row:
                for_channels(writer, self.channels, 1, functools.partial(emit_row, row), vectors)

    def _emit_sums(self, writer: KernelWriter, panel: Expr, extent: tuple[Expr, Expr]) -> Expr:
        """Finish a square's transform into `sums`, and tell whether its real rows and columns are accurate.

        They are not beside a NaN, an infinity or a huge value, which the transforms spread over the square,
        nor at the edge of a region of zeros. Both show in the pixels' magnitudes, summed over the panel.
        """
        size, span, pitch, lanes = self.size, self.span, self.panel_width, writer.isa.lanes
        # Where every channel has a bias, no result is an exact zero, and noise counts against the bias too.
        has_biases = self.layer.starts is not None and self.layer.starts.all()
        smallest, largest = (writer.new_local(constant(start, FLOAT32), size) for start in (math.inf, 0))
        with writer.loop(size) as row:
            magnitudes = [writer.new_local(constant(0, FLOAT32), lanes) for _ in range(size)]

            def emit_vector(_: Expr, channel: Expr, counts: list[Dim]) -> None:
                channels = channel + lane(lanes)
                within = channels - panel * pitch
                points = [load(self.halfway, (row * span + at) * pitch + within) for at in range(span)]
                for column, total in enumerate(_transform_output(size, points)):
                    biased = total + self.layer.initial(channels)
                    writer.store(self.sums, (row * size + column) * pitch + within, biased)
                    term = select(lane(lanes) < counts[0], absolute(biased if has_biases else total), 0.0)
                    writer.put(magnitudes[column], writer(writer.value_of(magnitudes[column]) + term))

            vectors = panel * self.tile.vectors, (panel + 1) * self.tile.vectors
            for_channels(writer, self.channels, 1, emit_vector, vectors)
            found = writer.bind(writer.sum_each([writer.get(local) for local in magnitudes]))
            real = select((lane(size) < extent[1]) & (row < extent[0]), found, math.inf)
            for local, extreme, value in ((smallest, minimum, real), (largest, maximum, found)):
                writer.put(local, writer(extreme(writer.value_of(local), value)))
        low, high = (
            writer.bind(writer.combine_lanes(kind, writer.get(local)))
            for kind, local in (("minimum", smallest), ("maximum", largest))
        )
        return (high <= low * _WIDEST_RANGE) & (high < math.inf)

    def _emit_directly(
        self, writer: KernelWriter, batch: Expr, down: Expr, across: Expr, panel: Expr
    ) -> None:
        """Fill `sums` for one square and panel with the plain sums of products."""
        layer, size, span, depth, isa = self.layer, self.size, self.span, self.depth, writer.isa
        source = layer.group.accessors.operand(layer.source)
        row, column, inner = axes = positions((span, span, depth))
        pixel, inside = layer.convolution.window.source(
            (down * size + row, across * size + column), (0, 0), source.shape[1:3]
        )
        # A square at the border reaches further than any window does.
        inside &= (pixel[0] < source.shape[1]) & (pixel[1] < source.shape[2])
        value = guard(inside, source[batch, *pixel, inner], 0.0)
        emit_nest(writer, Nest(axes, [Store(self.halfway, (row * span + column) * depth + inner, value)]))
        # Two rows at a time give enough sums to hide the latency, and fit the registers of any processor.
        places = [(row, column) for row in range(2) for column in range(size)]
        stop = minimum((panel + 1) * self.tile.vectors, math.ceil(self.channels / isa.lanes))
        with writer.loop(stop, panel * self.tile.vectors) as vector, writer.loop(size, 0, 2) as top:
            channels = vector * isa.lanes + lane(isa.lanes)
            accumulators = layer.microkernel.multiply(
                writer,
                [[writer(layer.initial(channels))]] * len(places),
                Activations(
                    self.halfway,
                    lambda tap: [((top + y + tap) * span + x) * depth for y, x in places],
                    (3,),
                    3 * depth,
                ),
                Weights(self._packed_direct, vector * 9 * self.vector_size, 0, isa.lanes),
            )
            for (y, x), (total,) in zip(places, accumulators):
                place = ((top + y) * size + x - panel) * self.panel_width + channels
                writer.store_value(self.sums, place, total)

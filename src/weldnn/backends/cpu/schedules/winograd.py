"""Winograd's algorithm for float convolutions: fewer multiplications, but larger weights.

A "square" is Winograd's tile of output pixels, since "tile" here means a register tile of squares. With a
dilation, a square's pixels lie that far apart, and squares interleave. A 3x3 window is transformed along both
axes. Any other is transformed along its rows alone, so its squares are one pixel high: each row of the window
is cut into pieces of three taps, and all the pieces are summed as if they were more input channels.

    for each block of squares:                                        # threads split these
        for each square: inputs[point] = B^T d B, for the patch d under it, which is two pixels wider
        for each panel of output channels:                            # and these
            for each point: products[point] = inputs[point] @ (G g G^T)[point]       # one matmul each
            for each square:
                pixels = A^T products A, or a direct convolution if that may have been inaccurate
                run the epilogue and store
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Activations, Weights
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import Prefetcher, choose_tile, packed_weights
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.schedules.winograd_transforms import (
    POINTS,
    matrices,
    transform_input,
    transform_output,
)
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    FLOAT32,
    Dim,
    Expr,
    absolute,
    all_of,
    cast,
    clamp,
    constant,
    element_count,
    guard,
    lane,
    load,
    maximum,
    minimum,
    positions,
    select,
)
from weldnn.graph import Index, Node, ceil_divide, typical, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

# The transforms give each pixel of a square an error of up to 1e-6 of the square's largest pixel. Where
# that is over this many times the smallest, the square is summed directly instead.
_WIDEST_RANGE = 32.0
# Cycles to transform one vector of one point, on the way in and on the way out, and to find a square.
_INPUT_CYCLES, _OUTPUT_CYCLES, _SQUARE_CYCLES = 5, 4, 100
# The share of the shorter of arithmetic and fetching weights that the longer does not hide.
_UNHIDDEN_SHARE = 0.25
# How many weights ahead prefetching runs, at least.
_PREFETCH_LEAD = 2048
# Each block fetches all the weights, so it has this many squares even if their points then leave the cache.
_LEAST_SQUARES, _LEAST_FLAT_SQUARES = 16, 32


def refusal(node: Node) -> str | None:
    op = node.op
    if not isinstance(op, Convolution) or len(op.window.size) != 2 or op.window.size[1] < 3:
        return "it is no convolution with three taps in a row"
    if op.window.strides != (1, 1):
        return "it has a stride"
    if op.is_direct:
        return "the model may rely on its sums being exact"
    weights = node.inputs[1].value
    if op.groups > 1 or weights is None or not node.inputs[0].dtype.is_float:
        return "it has groups, weights given at run time, or data that is not float"
    return None if weights.shape[-1] >= 8 else "it has too few channels to pay for the transforms"


def candidates(chain: Sequence[Layer]) -> list[Winograd]:
    if len(chain) > 1:
        return []
    # The transforms need float32, also where a direct sum could take a narrower instruction.
    layer, kernel = chain[0], chain[0].isa.float_kernel
    layer = layer if layer.microkernel is kernel else Layer(layer.group, layer.isa, kernel)
    if layer.convolution.window.size == (3, 3):
        return [Winograd(layer, size, size) for size in POINTS]
    return [Winograd(layer, 1, max(POINTS))]


def _transformed_weights(
    direct: Packed, window: tuple[int, ...], height: int, size: int, tap_size: int
) -> Iterator[np.ndarray]:
    """From packed strips of [tap, input channel, lane] to [point, vector, piece, input channel, lane]."""
    strips = np.concatenate([piece.reshape(-1, *window, tap_size) for piece in direct.pieces()])
    matrix = matrices(size)[1]
    if height > 1:
        matrix = np.kron(matrix, matrix)
    else:
        strips = np.pad(strips, ((0, 0), (0, 0), (0, -window[1] % 3), (0, 0)))
    taps = strips.reshape(-1, matrix.shape[1], tap_size).transpose(1, 0, 2).reshape(matrix.shape[1], -1)
    return (point @ taps for point in matrix.astype(np.float32))


def _store_strided(
    writer: KernelWriter, axes: Index, buffer: Buffer, start: Expr, stride: int, values: Sequence[Expr]
) -> None:
    """Emit a loop nest over `axes` that stores the values `stride` elements apart."""
    emit_nest(writer, Nest(axes, [Store(buffer, start + n * stride, x) for n, x in enumerate(values)]))


def _odd_cache_lines(floats: int) -> int:
    """Round a pitch up to an odd number of 16-float cache lines, so that points fall into different sets."""
    return math.ceil(floats / 32) * 32 + 16


class Winograd:
    def __init__(self, layer: Layer, rows: int, size: int) -> None:
        # The height and the width of a square of output, and the points in a row of its transform.
        self.layer, self.rows, self.size, self.span = layer, rows, size, size + 2
        self.points = points = self.span**2 if rows > 1 else self.span
        self.window = layer.convolution.window.size
        self.pieces = (1, 1) if rows > 1 else (self.window[0], math.ceil(self.window[1] / 3))
        isa = layer.isa
        batches, self.height, self.width, _ = layer.node.output.shape
        self.depth, self.channels = int(layer.depth), int(layer.channels)
        self.length = math.prod(self.pieces) * self.depth
        self.dilations = layer.convolution.window.dilations
        self.steps = (self.dilations[0] if rows > 1 else 1, self.dilations[1])
        sides = zip((self.height, self.width), (rows, size), self.steps)
        self.grid = (batches, *(ceil_divide(side, count * step) * step for side, count, step in sides))
        self.squares = element_count(self.grid)
        self.tile = choose_tile(layer.microkernel, self.squares, self.channels, self.length)
        self.panel_width = self.tile.vectors * isa.lanes
        self.vectors, self.vector_size = math.ceil(self.channels / isa.lanes), self.length * isa.lanes
        self.weight_bytes = points * self.vectors * self.vector_size * 4
        fitting = isa.processor.l2_bytes // 4 // (points * self.length * 4 * self.tile.pixels)
        least, most = (
            math.ceil((_LEAST_SQUARES if rows > 1 else _LEAST_FLAT_SQUARES) / self.tile.pixels),
            math.ceil(typical(self.squares) / self.tile.pixels),
        )
        self.block = min(max(fitting, least), most)
        # One spare tile, since a partial last tile may be shifted back to overlap the block before.
        room = (self.block + 1) * self.tile.pixels
        # `inputs` and `products` are [point, square, channel].
        self.row_pitch = int(costs.padded_pitch(self.length, FLOAT32))
        self.input_pitch = _odd_cache_lines(room * self.row_pitch)
        self.product_pitch = _odd_cache_lines(room * self.panel_width)
        self.inputs = Buffer(FLOAT32, points * self.input_pitch, Role.SCRATCH)
        self.products = Buffer(FLOAT32, points * self.product_pitch, Role.SCRATCH)
        # One square: between the two passes of a transform, and as its finished accumulators.
        self.patch = rows + self.window[0] - 1, size + self.window[1] - 1
        temporary = max(math.prod(self.patch) * self.depth, points * self.panel_width)
        self.temporary = Buffer(FLOAT32, temporary, Role.SCRATCH)
        self.outputs = Buffer(FLOAT32, rows * size * self.panel_width, Role.SCRATCH)
        self.workload = self._workload()

    def _workload(self) -> Workload:
        isa, points = self.layer.isa, self.points
        input_cycles = points * _INPUT_CYCLES * math.ceil(self.depth / isa.lanes) * math.prod(self.pieces)
        input_cycles += _SQUARE_CYCLES
        square_cycles = points * (self.tile.cycles + _OUTPUT_CYCLES * self.vectors) + input_cycles
        arithmetic = square_cycles * typical(self.squares)
        fetching = self.weight_bytes * isa.tuning.dram_cycles_per_byte
        # A lone tile has no time to prefetch in.
        unhidden = _UNHIDDEN_SHARE if self.block > 1 else 1
        read = costs.tensor_bytes([self.layer.source])
        memory = costs.traffic(isa, read + costs.tensor_bytes(self.layer.group.outputs))
        return Workload(
            rows=ceil_divide(self.squares, self.tile.pixels),
            columns=math.ceil(self.vectors / self.tile.vectors),
            cycles=self.squares * math.ceil(square_cycles) + memory,
            row_cut_cycles=int(min(arithmetic, fetching) * unhidden),
            column_cut_cycles=self.squares * input_cycles
            + costs.scaled(read, isa.tuning.remote_cycles_per_byte / 2),
            fetch_cycles=int(fetching),
        )

    def kernel(self) -> ScheduledKernel:
        name = f"winograd {self.rows}x{self.size}"
        return ScheduledKernel(name, [self.layer.group], self.workload, self._emit)

    @functools.cached_property
    def _packed_direct(self) -> Packed:
        return packed_weights(self.layer, segments=self.window[0])

    @functools.cached_property
    def _packed(self) -> Packed:
        pieces = functools.partial(
            _transformed_weights,
            self._packed_direct,
            self.window,
            self.rows,
            self.size,
            self.depth * self.layer.isa.lanes,
        )
        return Packed(FLOAT32, self.weight_bytes // 4, pieces)

    def _emit(self, writer: KernelWriter, tiles: Span, panels: Span) -> None:
        """A block is the tiles `first` to `end`, or squares `start` to `stop`. Its buffers begin at `top`."""
        with writer.loop(tiles[1], tiles[0], self.block) as first:
            end = minimum(first + self.block, tiles[1])
            start, stop = first * self.tile.pixels, minimum(end * self.tile.pixels, self.squares)
            top = maximum(minimum(start, self.squares - self.tile.pixels), 0)
            emit_inputs = self._emit_inputs if self.rows > 1 else self._emit_row_inputs
            writer.subroutine("winograd_input", emit_inputs, top, stop)
            with writer.loop(panels[1], panels[0]) as panel:
                writer.subroutine("winograd_product", self._emit_products, top, first, end, panel)
                writer.subroutine("winograd_output", self._emit_outputs, top, start, stop, panel)

    def _corner(self, writer: KernelWriter, square: Expr) -> tuple[Expr, Expr, Expr]:
        """A square's image, and the row and the column of its first pixel."""
        batch, *places = map(writer.opaque, unflatten(square, self.grid))
        axes = zip(places, self.steps, (self.rows, self.size))
        y, x = (place // step * step * count + place % step for place, step, count in axes)
        return batch, y, x

    def _read(self, batch: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        """An element of the padded input."""
        layer, window = self.layer, self.layer.convolution.window
        _, height, width, _ = layer.source.shape
        y, x = y - window.padding[0][0], x - window.padding[1][0]
        # Wide padding gives results even for an empty image, which has no pixel to clamp to.
        axes = zip((height, width), window.padding, window.spans)
        has_pixels = all_of((length > 0) | (sum(pair) < span) for length, pair, span in axes)
        inside = cast((y >= 0) & (y < height) & (x >= 0) & (x < width), FLOAT32)
        index = batch, clamp(y, 0, height - 1), clamp(x, 0, width - 1), channel
        return guard(has_pixels, layer.convert(layer.group.accessors.read(layer.source, index)), 0.0) * inside

    def _emit_row_inputs(self, writer: KernelWriter, top: Expr, stop: Expr) -> None:
        whole, rest = divmod(self.window[1], 3)
        with writer.loop(stop, top) as square:
            batch, down, across = self._corner(writer, square)

            def emit_piece(row: Expr, piece: Dim, taps: int) -> None:
                (channel,) = axes = positions((self.depth,))
                y, left = down + row * self.dilations[0], across + 3 * piece * self.dilations[1]
                # Pixels that only a short piece's missing taps would meet must not add their noise.
                values = [
                    self._read(batch, y, left + at * self.dilations[1], channel)
                    for at in range(self.size + taps - 1)
                ]
                values += [constant(0, FLOAT32)] * (3 - taps)
                start = (
                    (square - top) * self.row_pitch + (row * self.pieces[1] + piece) * self.depth + channel
                )
                _store_strided(
                    writer, axes, self.inputs, start, self.input_pitch, transform_input(self.size, values)
                )

            with writer.loop(self.window[0]) as row:
                with writer.loop(whole) as piece:
                    emit_piece(row, piece, 3)
                if rest:
                    emit_piece(row, whole, rest)

    def _emit_inputs(self, writer: KernelWriter, top: Expr, stop: Expr) -> None:
        size, span, depth, pitch = self.size, self.span, self.depth, self.input_pitch
        with writer.loop(stop, top) as square:
            batch, down, across = self._corner(writer, square)
            # The first pass transforms column `at` of the patch, and the second row `at` of that result.
            at, channel = axes = positions((span, depth))
            x = across + at * self.steps[1]
            column = [self._read(batch, down + row * self.steps[0], x, channel) for row in range(span)]
            column = transform_input(size, column)
            _store_strided(writer, axes, self.temporary, at * depth + channel, span * depth, column)
            row = [load(self.temporary, (at * span + x) * depth + channel) for x in range(span)]
            start = at * span * pitch + (square - top) * self.row_pitch + channel
            _store_strided(writer, axes, self.inputs, start, pitch, transform_input(size, row))

    def _emit_products(self, writer: KernelWriter, top: Expr, first: Expr, end: Expr, number: Expr) -> None:
        isa, kernel, points = writer.isa, self.layer.microkernel, self.points
        panel_size, point_size = self.tile.vectors * self.vector_size, self.vectors * self.vector_size
        prefetcher = Prefetcher(writer, self.layer, FLOAT32, panel_size, self.length, end - first, self.block)
        # Small panels are fetched several points ahead, since a tile is over before memory answers.
        lead = math.ceil(_PREFETCH_LEAD / panel_size)

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(point: Expr, pixels: Pixels) -> None:
                # Past the last point, prefetching goes on with the next panel's first.
                later = point + lead
                ahead = select(later < points, later * point_size, (later - points) * point_size + panel_size)
                prefetch = prefetcher.for_tile(ahead + panel * panel_size, pixels.number - first)
                start = point * point_size + panel * panel_size
                weights = Weights(self._packed, start, self.vector_size, kernel.step_size, prefetch=prefetch)
                zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * pixels.count
                squares = [square - top for square in pixels.positions]
                offsets = [point * self.input_pitch + square * self.row_pitch for square in squares]
                activations = Activations(self.inputs, lambda: offsets, (), self.length)
                for square, row in zip(squares, kernel.multiply(writer, zeros, activations, weights)):
                    place = point * self.product_pitch + square * self.panel_width
                    for vector, accumulator in enumerate(row):
                        writer.write(writer.address(self.products, place + vector * isa.lanes), accumulator)

            with writer.loop(points) as point:
                body = functools.partial(emit_tile, point)
                for_pixels(writer, self.squares, self.tile.pixels, body, span=(first, end))

        for_channels(writer, self.channels, self.tile.vectors, emit_panel, (number, number + 1))

    def _emit_outputs(self, writer: KernelWriter, top: Expr, start: Expr, stop: Expr, panel: Expr) -> None:
        layer, size, pitch = self.layer, self.size, self.panel_width
        vectors = panel * self.tile.vectors, (panel + 1) * self.tile.vectors
        with writer.loop(stop, start) as square:
            batch, down, across = self._corner(writer, square)
            rest = zip((self.height - down, self.width - across), self.steps, (self.rows, size))
            extent = [clamp((length + step - 1) // step, 0, count) for length, step, count in rest]
            points = self._transform_columns(writer, (square - top) * pitch)
            is_accurate = self._finish_transform(writer, points, panel, extent)
            with writer.when(~is_accurate):
                writer.subroutine("winograd_direct", self._emit_directly, batch, down, across, panel)
            pixels = Pixels(
                square, constant(0), size, None if self.width % (size * self.steps[1]) == 0 else extent[1]
            )

            def emit_row(row: Expr, _: Expr, channel: Expr, counts: list[Dim]) -> None:
                def stores_at(x: Expr, channels: Expr, value: Expr) -> list[Store]:
                    return layer.group.stores(
                        (batch, down + row * self.steps[0], across + x * self.steps[1], channels), value
                    )

                channels = channel + lane(writer.isa.lanes)
                places = [(row * size + x) * pitch + channels - panel * pitch for x in range(size)]
                values = [[layer.finish(load(self.outputs, place), channels)] for place in places]
                write_results(writer, pixels, channel, counts, values, stores_at)

            with writer.loop(extent[0]) as row:
                for_channels(writer, self.channels, 1, functools.partial(emit_row, row), vectors)

    def _transform_columns(self, writer: KernelWriter, start: Expr) -> Callable[[Expr, Expr], Expr]:
        """Of the square whose products begin at `start`.

        Gives a reader of a point's channels in the panel.
        """
        span, pitch = self.span, self.panel_width

        def product(point: Expr, within: Expr) -> Expr:
            return load(self.products, start + point * self.product_pitch + within)

        if self.rows == 1:
            return product
        at, within = axes = positions((span, pitch))
        column = transform_output(self.rows, [product(row * span + at, within) for row in range(span)])
        _store_strided(writer, axes, self.temporary, at * pitch + within, span * pitch, column)
        return lambda point, within: load(self.temporary, point * pitch + within)

    def _finish_transform(
        self, writer: KernelWriter, read: Callable[[Expr, Expr], Expr], panel: Expr, extent: Sequence[Expr]
    ) -> Expr:
        """Transform a square's rows into `outputs`. Gives whether the pixels within `extent` are accurate.

        The transforms spread a NaN, an infinity or a huge value over the square, and put noise into exact
        zeros. Both faults show in the range of the pixels' magnitudes, each summed over the panel.
        """
        size, span, pitch, lanes = self.size, self.span, self.panel_width, writer.isa.lanes
        # Where every channel has a bias, no result is an exact zero, and noise counts against the bias too.
        has_biases = self.layer.initial_values is not None and self.layer.initial_values.all()
        smallest, largest = (writer.new_local(constant(start, FLOAT32), size) for start in (math.inf, 0))
        with writer.loop(self.rows) as row:
            magnitudes = [writer.new_local(constant(0, FLOAT32), lanes) for _ in range(size)]

            def emit_vector(_: Expr, channel: Expr, counts: list[Dim]) -> None:
                channels = channel + lane(lanes)
                within = channels - panel * pitch
                points = [read(row * span + at, within) for at in range(span)]
                for column, unbiased in enumerate(transform_output(size, points)):
                    biased = unbiased + self.layer.initial(channels)
                    writer.store(self.outputs, (row * size + column) * pitch + within, biased)
                    term = select(lane(lanes) < counts[0], absolute(biased if has_biases else unbiased), 0.0)
                    writer.assign(magnitudes[column], writer.value_of(magnitudes[column]) + term)

            vectors = panel * self.tile.vectors, (panel + 1) * self.tile.vectors
            for_channels(writer, self.channels, 1, emit_vector, vectors)
            by_pixel = writer.bind(writer.combine_each("add", [writer.get(local) for local in magnitudes]))
            inside = select((lane(size) < extent[1]) & (row < extent[0]), by_pixel, math.inf)
            writer.assign(smallest, minimum(writer.value_of(smallest), inside))
            writer.assign(largest, maximum(writer.value_of(largest), by_pixel))
        low = writer.bind(writer.combine_lanes("minimum", writer.get(smallest)))
        high = writer.bind(writer.combine_lanes("maximum", writer.get(largest)))
        return (high <= low * _WIDEST_RANGE) & (high < math.inf)

    def _emit_directly(
        self, writer: KernelWriter, batch: Expr, down: Expr, across: Expr, panel: Expr
    ) -> None:
        """Fill `outputs` for one square and panel by direct convolution."""
        layer, size, span, depth, isa = self.layer, self.size, self.patch[1], self.depth, writer.isa
        source = layer.group.accessors.operand(layer.source)
        row, column, inner = axes = positions((*self.patch, depth))
        position = down + row * self.dilations[0], across + column * self.dilations[1]
        pixel, inside = layer.convolution.window.source(position, (0, 0), source.shape[1:3])
        # A square at the border reaches further than any window does.
        inside &= (pixel[0] < source.shape[1]) & (pixel[1] < source.shape[2])
        value = guard(inside, source[batch, *pixel, inner], 0.0)
        emit_nest(writer, Nest(axes, [Store(self.temporary, (row * span + column) * depth + inner, value)]))
        # Two rows at a time give enough accumulators to hide latency, and fit any register file.
        places = [(row, column) for row in range(min(self.rows, 2)) for column in range(size)]
        stop = minimum((panel + 1) * self.tile.vectors, math.ceil(self.channels / isa.lanes))
        with writer.loop(stop, panel * self.tile.vectors) as vector, writer.loop(self.rows, 0, 2) as top:
            channels = vector * isa.lanes + lane(isa.lanes)

            def offsets(tap: Expr) -> list[Expr]:
                return [((top + y + tap) * span + x) * depth for y, x in places]

            initial = [[writer(layer.initial(channels))]] * len(places)
            activations = Activations(self.temporary, offsets, self.window[:1], self.window[1] * depth)
            weights = Weights(self._packed_direct, vector * layer.taps * depth * isa.lanes, 0, isa.lanes)
            accumulators = layer.microkernel.multiply(writer, initial, activations, weights)
            for (y, x), (accumulator,) in zip(places, accumulators):
                place = ((top + y) * size + x) * self.panel_width + channels - panel * self.panel_width
                writer.store_value(self.outputs, place, accumulator)

"""The pipeline stage for a depthwise convolution.

    for each vector of channels:
        load its weights into registers, if they fit
        for each row, and each tile of pixels in it:
            for each row of the window: accumulators += that row of the line buffer * that row's weights
            run the epilogue, and store into the next stage's line buffer or the output

A dot-product instruction sums neighbouring elements within a 32-bit lane, while a depthwise layer must keep
its channels apart. So integer lines hold a "word" of neighbouring pixels in each channel's lane. One
instruction then covers the taps that fall on one word, with the weights shifted to match and zeros elsewhere.
A row of an 8-bit 3x3 window takes one or two instructions in place of three.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Accumulators
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.costs import ROW_COPY_CYCLES
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines
from weldnn.backends.cpu.schedules.stages import Stage, WeightReuse
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_tile
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import suffix
from weldnn.expr import (
    INDEX,
    INT8,
    INT32,
    Dim,
    Expr,
    cast,
    clamp,
    constant,
    lane,
    load,
    minimum,
    positions,
    select,
    variable,
)
from weldnn.graph import flatten, typical
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

# A larger window loops over its rows, to bound the size of the code.
_UNROLLED_TAPS = 9
# A wider row is summed in pieces of this many taps, whose weights fit the registers. Words divide it.
_PIECE_TAPS = 16
# To start a row, for one vector of channels.
_ROW_CYCLES = 10
# For the bias, and the epilogue's constants.
_SPARE_REGISTERS = 4
# In pixels: latency makes any tile cost as much as the first, and the code for a tail counts as the second.
_LATENCY_PIXELS, _TAIL_PIXELS = 8, 3


class _Dot(NamedTuple):
    """One dot-product instruction, into the accumulator of `pixel`, on the word at input pixel `word`."""

    word: int
    pixel: int
    # The tap that multiplies each pixel of the word, or None for a weight of zero.
    taps: tuple[int | None, ...]


class DepthwiseStage(Stage):
    is_channelwise = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        isa, dot = layer.isa, layer.dot
        self.name = "depthwise {}x{}".format(*self.window.size)
        self.interleave = dot.depth
        self.multiplier = self.channels // self.op.groups
        # Tiles start on a word, so that each pixel of a tile always meets the same pattern of taps.
        self.alignment = dot.depth // math.gcd(dot.depth, self.window.strides[1])
        # How many pixels into its word a tile's first tap lies.
        self.lead = 0 if dot.depth == 1 else -int(self.window.padding[1][0]) % dot.depth
        self.tile_width = self._choose_tile_width()
        self.piece_taps = min(self.window.size[1], _PIECE_TAPS)
        self.pieces = math.ceil(self.window.size[1] / self.piece_taps)
        pixels, rows = max(self.tile_width, self.alignment), self.window.size[0] * self.pieces
        dots = self._dots(pixels)
        self.patterns = list(dict.fromkeys(each.taps for each in dots))
        # A weight that needs nine bits is split into a sum of two int8 "planes", or of three if it is 255.
        self.planes = 1 if not layer.needs_row_sums else 2 if layer.weight_range[1] <= 2 * INT8.high else 3
        if layer.long_sums:
            self.planes = layer.long_sums.planes
        self.is_unrolled = layer.taps <= _UNROLLED_TAPS
        self.weight_registers = rows * len(self.patterns) * self.planes
        vectors = math.ceil(self.channels / isa.lanes)
        dot_cycles = (
            len(dots) / pixels * rows * self.planes * dot.instructions / layer.microkernel.dots_per_cycle
        )
        self.row_cycles = vectors * (
            typical(self.width) * (dot_cycles + isa.tuning.finish_cycles) + _ROW_CYCLES
        )
        self.staging_cycles = (
            vectors * typical(layer.source.shape[2]) * isa.tuning.finish_cycles + ROW_COPY_CYCLES
        )
        self.weight_bytes = vectors * self.weight_registers * isa.lanes * 4

    def _choose_tile_width(self) -> int:
        isa, width = self.layer.isa, self.width
        # Each pixel takes one accumulator. 7 and 14 divide the widths of most image networks.
        most = 14 if isa.registers >= 32 and isa.lanes > 4 else 8 if self.alignment > 1 else 7
        if not isinstance(width, int):
            return 8 if most >= 8 else 4

        def cost(size: int) -> int:
            tail = _TAIL_PIXELS if width % size else 0
            return math.ceil(width / size) * max(size, _LATENCY_PIXELS) + tail

        sizes = [size for size in range(4, most + 1) if size % self.alignment == 0]
        return width if width <= most else min(sizes, key=cost)

    def _dots(self, count: int) -> list[_Dot]:
        """The instructions for a piece of a window's row and a tile of `count` pixels, word by word."""
        depth, window = self.interleave, self.window
        can_shift = depth == 4 and self.layer.isa.has_funnel_shift
        dots = []
        for pixel in range(count):
            first = self.lead + pixel * window.strides[1]
            tap_at = {first + tap * window.dilations[1]: tap for tap in range(self.piece_taps)}
            words = sorted({place - place % depth for place in tap_at})
            half_word = first - first % 2
            if can_shift and len(words) == 2 and max(tap_at) < half_word + depth:
                # One funnel shift makes a word that straddles both, and saves two pixels an instruction each.
                words = [half_word]
            dots += [_Dot(word, pixel, tuple(map(tap_at.get, range(word, word + depth)))) for word in words]
        return sorted(dots, key=lambda dot: (dot.word, dot.pixel))

    def _loads_first(self, dots: list[_Dot], pixels: int) -> bool:
        """Whether to load a whole row before any product, which spares a slow core in order many stalls."""
        isa = self.layer.isa
        weights = self.weight_registers // (1 if self.is_unrolled else self.window.size[0] * self.pieces)
        fits = weights + pixels + len({dot.word for dot in dots}) + _SPARE_REGISTERS <= isa.registers
        return fits and isa.tuning.is_in_order and isa.tuning.latency_cycles > 4

    @functools.cached_property
    def _packed(self) -> Packed | Buffer:
        """The weights as [vector, row and piece, pattern, plane, lane, pixel of the word]."""
        dot, lanes = self.layer.dot, self.layer.isa.lanes
        if not self.layer.has_constant_weights:
            return Buffer(dot.weight, self.weight_bytes // dot.weight.size, Role.SCRATCH)
        weights = self.layer.centred_weights().reshape(-1, *self.window.size)
        weights = np.pad(weights, ((0, 0), (0, 0), (0, -self.window.size[1] % self.piece_taps)))
        weights = weights.reshape(self.channels, -1, self.piece_taps)
        # Each piece gets a last tap of zero, which the index -1 picks below.
        rest = np.pad(weights, ((0, -self.channels % lanes), (0, 0), (0, 1)))
        planes = self.layer.long_sums.split(rest.astype(np.int32)) if self.layer.long_sums else [rest]
        while len(planes) < self.planes:
            part = np.clip(planes[-1], -128, 127)
            planes[-1:] = part, planes[-1] - part
        picks = [[-1 if tap is None else tap for tap in taps] for taps in self.patterns]
        picked = np.stack(planes)[..., picks]
        by_vector = picked.reshape(self.planes, -1, lanes, *picked.shape[2:])
        return Packed.of(by_vector.transpose(1, 3, 4, 0, 2, 5).astype(dot.weight.numpy))

    def prepare(self, writer: KernelWriter) -> None:
        super().prepare(writer)
        if not self.layer.has_constant_weights:
            writer.subroutine("pack", self._emit_packing)

    def _emit_packing(self, writer: KernelWriter) -> None:
        """Lay out weights that are given at run time as `_packed` says."""
        layer, lanes, buffer = self.layer, writer.isa.lanes, self._packed
        assert isinstance(buffer, Buffer)
        weights, (height, width) = self.group.accessors.operand(layer.weights), self.window.size
        extents = math.ceil(self.channels / lanes), height, self.pieces, len(self.patterns)
        *place, pattern, own_lane = axes = positions((*extents, lanes))
        channel, stores = minimum(place[0] * lanes + own_lane, self.channels - 1), []
        for within, taps in enumerate(zip(*self.patterns)):
            # A missing tap lies past the end of the row.
            table = Packed.of(np.array([width if tap is None else tap for tap in taps], np.int32))
            tap = place[2] * self.piece_taps + cast(load(table, pattern), INDEX)
            weight = weights[channel, place[1], clamp(tap, 0, width - 1), 0]
            for plane, part in enumerate(layer.weight_planes(weight, channel)):
                vector = flatten((*place, pattern), extents) * self.planes + plane
                offset = (vector * lanes + own_lane) * self.interleave + within
                stores.append(Store(buffer, offset, select(tap < width, part, 0)))
        emit_nest(writer, Nest(axes, stores))

    def make_lines(self, rows: int, vectors: int) -> Lines:
        return Lines(self.layer, self.window, rows, self.layer.isa.lanes, vectors, self.interleave)

    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        lines, read = self.input_lines, self.group.accessors.read

        def copy(y: Expr, pixels: Pixels) -> None:
            def stores_at(x: Expr, channel: Expr, *_: int) -> list[Store]:
                value = read(self.layer.source, (batch, y, x, channel // self.multiplier))
                return [Store(lines.buffer, lines.offset((batch, y, x, channel)), value)]

            def copy_vector(_: Expr, channel: Expr, counts: list[Dim]) -> None:
                write_tile(writer, pixels, channel, counts, stores_at, lines)

            for_channels(writer, self.channels, 1, copy_vector, vectors)

        with writer.loop(rows[1], rows[0]) as y:
            index = batch, y, variable(lines.width), variable(self.channels)
            writer.hoist([lines.offset(index), read(self.layer.source, index)])
            for_pixels(writer, lines.width, 4, functools.partial(copy, y), self.interleave)

    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: WeightReuse) -> None:
        window_rows, width = range(self.window.size[0]), self.tile_width

        def emit_vector(vector: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(y: Expr, pixels: Pixels) -> None:
                values = self._multiply(writer, y, pixels, vector)
                self.write(writer, batch, y, pixels, channel, counts, values)

            # The writer reuses what it has emitted, so loading the weights here hoists them out of the loops.
            if self.is_unrolled and self.weight_registers + width + _SPARE_REGISTERS <= writer.isa.registers:
                for row in window_rows:
                    self._load_weights(writer, vector, constant(row), range(self.planes))
            with self.row_loop(writer, batch, rows) as y:
                if self.is_unrolled:
                    writer.hoist(self.line(y, row) for row in window_rows)
                for_pixels(writer, self.width, width, functools.partial(emit_tile, y), self.alignment)

        for_channels(writer, self.channels, 1, emit_vector, vectors)

    def _load_weights(
        self, writer: KernelWriter, vector: Expr, piece: Expr, planes: Sequence[Dim]
    ) -> list[list[Value]]:
        """For each pattern, these planes of its weights. The pieces are counted through all the rows."""
        size, count = writer.isa.lanes * self.interleave, len(self.patterns) * self.planes
        first = (vector * self.window.size[0] * self.pieces + piece) * count
        return [
            [writer(load(self._packed, (first + at + plane) * size + lane(size))) for plane in planes]
            for at in range(0, count, self.planes)
        ]

    def _multiply(self, writer: KernelWriter, y: Expr, pixels: Pixels, vector: Expr) -> list[list[Expr]]:
        layer, lanes, (height, width) = self.layer, writer.isa.lanes, self.window.size
        channels = vector * lanes + lane(lanes)
        initial = layer.initial(channels)
        sum_rows = functools.partial(self._sum_rows, writer, y, pixels, vector)
        if layer.long_sums is None:
            sums = sum_rows(initial, range(self.planes), 0, height)
        else:
            rows = min(layer.long_sums.most_terms // width, height)

            def sum_stretch(plane: Expr, stretch: Expr) -> Accumulators:
                return sum_rows(
                    constant(0, INT32), [plane], stretch * rows, minimum((stretch + 1) * rows, height)
                )

            starts = [[writer(initial)]] * pixels.count
            sums = layer.long_sums.add_up(writer, starts, (math.ceil(height / rows),), sum_stretch)
        return [[layer.finish(layer.bind(writer, value), channels)] for (value,) in sums]

    def _sum_rows(
        self,
        writer: KernelWriter,
        y: Expr,
        pixels: Pixels,
        vector: Expr,
        initial: Expr,
        planes: Sequence[Dim],
        top: Dim,
        bottom: Dim,
    ) -> Accumulators:
        """The products of these planes and rows of the window, in the instruction's own accumulators."""
        layer, lines, lanes, depth = self.layer, self.input_lines, writer.isa.lanes, self.interleave
        variables = [writer.new_local(initial, lanes) for _ in range(pixels.count)]
        left = pixels.start * self.window.strides[1] - self.window.padding[1][0] - self.lead
        column = lines.column(left, vector * lanes)

        def add_piece(row: Expr, piece: Dim, count: int) -> None:
            start = self.line(y, row) + column + piece * self.piece_taps * self.window.dilations[1] * lanes
            weights = self._load_weights(writer, vector, row * self.pieces + piece, planes)
            accumulators = [writer.get(local) for local in variables]

            @functools.cache
            def word(at: int) -> Value:
                if at % depth == 0:
                    return writer(load(lines.buffer, start + at * lanes + lane(lanes * depth)))
                high, low = (writer.reinterpret(word(at + side), INT32) for side in (2, -2))
                shift = writer.splat(writer.literal(16, INT32), lanes)
                both = writer.intrinsic(f"fshr.{suffix(low)}", INT32, lanes, high, low, shift)
                return writer.reinterpret(both, layer.dot.activation)

            dots = [dot for dot in self._dots(pixels.count) if set(dot.taps) & set(range(count))]
            if self._loads_first(dots, pixels.count):
                writer.fence(accumulators, writer.isa.register_class)
                for dot in dots:
                    word(dot.word)
                accumulators = list(map(writer.held_back, accumulators))
            for at, pixel, taps in dots:
                for plane in weights[self.patterns.index(taps)]:
                    accumulators[pixel] = layer.dot.emit(writer, accumulators[pixel], word(at), plane)
            for local, accumulator in zip(variables, accumulators):
                writer.put(local, accumulator)

        def add_row(row: Expr) -> None:
            whole, rest = divmod(self.window.size[1], self.piece_taps)
            with writer.loop(whole) as piece:
                add_piece(row, piece, self.piece_taps)
            if rest:
                add_piece(row, whole, rest)

        if self.is_unrolled:
            for number in range(self.window.size[0]):
                add_row(constant(number))
        else:
            with writer.loop(bottom, top) as row:
                add_row(row)
        return [[writer.get(local)] for local in variables]

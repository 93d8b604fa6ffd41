"""The pipeline stage for a depthwise convolution.

    for each vector of channels:
        load its weights into registers, if they fit
        for each row, and each tile of pixels in it:
            for each row of the window: add the products of the lines with that row's weights
            run the epilogue, and store into the next stage's lines or into memory

A dot-product instruction sums neighbouring elements within a 32-bit lane, while a depthwise layer must keep
its channels apart. So integer lines hold a "word" of neighbouring pixels in each channel's lane. One
instruction then covers the taps that fall on one word, with the weights shifted to match and zeros elsewhere.
A row of an 8-bit 3x3 window takes one or two instructions in place of three.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines
from weldnn.backends.cpu.schedules.stages import Reuse, Stage
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_tile
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import suffix
from weldnn.expr import INT32, Dim, Expr, constant, lane, load, variable
from weldnn.graph import typical
from weldnn.plan.groups import Store

# A larger window loops over its rows, to bound the size of the code.
_UNROLLED_TAPS = 9


class _Step(NamedTuple):
    """Output `pixel` gains the word at `word` pixels into the tile, times the taps that lie on its pixels."""

    word: int
    pixel: int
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
        self.multiple = dot.depth // math.gcd(dot.depth, self.window.strides[1])
        self.lead = 0 if dot.depth == 1 else -int(self.window.padding[1][0]) % dot.depth
        self.size = self._choose_size()
        steps = self._steps(max(self.size, self.multiple))
        self.patterns = list(dict.fromkeys(step.taps for step in steps))
        # Weights that need 9 bits are the sum of two or three that need 8.
        self.planes = 1 if not layer.sums_activations else 2 if layer.weight_range[1] <= 254 else 3
        vectors = math.ceil(self.channels / isa.lanes)
        dots = (
            len(steps) / max(self.size, self.multiple) * self.window.size[0] * self.planes * dot.instructions
        )
        self.row_cycles = vectors * (typical(self.width) * (dots / 2 + 1.2) + 10)
        self.staging_cycles = vectors * typical(layer.source.shape[2]) * 1.2 + 20
        self.weight_bytes = vectors * self.window.size[0] * len(self.patterns) * self.planes * isa.lanes * 4

    def _choose_size(self) -> int:
        most = (
            14
            if self.layer.isa.registers >= 32 and self.layer.isa.lanes > 4
            else 8
            if self.multiple > 1
            else 7
        )
        if not isinstance(self.width, int):
            return 8 if most >= 8 else 4
        if self.width <= most:
            return self.width
        sizes = [size for size in range(4, most + 1) if size % self.multiple == 0]
        # Latency makes a tile cost as much as eight pixels, and a tail is more code.
        return min(
            sizes,
            key=lambda size: (
                math.ceil(self.width / size) * max(size, 8) + 3 * bool(self.width % size),
                size,
            ),
        )

    def _steps(self, count: int) -> list[_Step]:
        depth, window = self.interleave, self.window
        steps = []
        for pixel in range(count):
            places = [
                self.lead + pixel * window.strides[1] + tap * window.dilations[1]
                for tap in range(window.size[1])
            ]
            words = sorted({place - place % depth for place in places})
            halfway = places[0] - places[0] % 2
            if (
                depth == 4
                and len(words) == 2
                and places[-1] < halfway + 4
                and self.layer.isa.has_funnel_shift
            ):
                # One shift makes a word that serves two pixels, in place of two more dot products.
                words = [halfway]
            for word in words:
                taps = tuple(
                    places.index(place) if place in places else None for place in range(word, word + depth)
                )
                steps.append(_Step(word, pixel, taps))
        return sorted(steps, key=lambda step: step[:2])

    @functools.cached_property
    def _packed(self) -> Packed:
        """[vector, row, pattern, plane, lane, pixel of the word]"""
        dot, lanes = self.layer.dot, self.layer.isa.lanes
        rest = np.pad(
            self.layer.centred_weights().reshape(-1, *self.window.size),
            ((0, -self.channels % lanes), (0, 0), (0, 1)),
        )
        planes = []
        for _ in range(self.planes - 1):
            planes.append(np.clip(rest, -128, 127))
            rest = rest - planes[-1]
        picks = [[-1 if tap is None else tap for tap in taps] for taps in self.patterns]
        picked = np.stack([*planes, rest])[..., picks]
        return Packed.of(
            picked.reshape(self.planes, -1, lanes, *picked.shape[2:])
            .transpose(1, 3, 4, 0, 2, 5)
            .astype(dot.weight.numpy)
        )

    def make_lines(self, rows: int, vectors: int) -> Lines:
        return Lines(self.layer, self.window, rows, self.layer.isa.lanes, vectors, self.interleave)

    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        lines, read = self.own_lines, self.group.accessors.read

        def copy(y: Expr, pixels: Pixels) -> None:
            def stores_at(x: Expr, channel: Expr, *_: int) -> list[Store]:
                value = read(self.layer.source, (batch, y, x, channel // self.multiplier))
                return [Store(lines.buffer, lines.offset((batch, y, x, channel)), value)]

            for_channels(
                writer,
                self.channels,
                1,
                lambda _, at, counts: write_tile(writer, pixels, at, counts, stores_at, lines),
                vectors,
            )

        with writer.loop(rows[1], rows[0]) as y:
            x, channel = variable(lines.width), variable(self.channels)
            writer.hoist(
                [lines.offset((batch, y, x, channel)), read(self.layer.source, (batch, y, x, channel))]
            )
            for_pixels(writer, lines.width, 4, functools.partial(copy, y), self.interleave)

    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: Reuse) -> None:
        is_unrolled = math.prod(self.window.size) <= _UNROLLED_TAPS

        def emit_vector(vector: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(y: Expr, pixels: Pixels) -> None:
                self.write(
                    writer, batch, y, pixels, channel, counts, self._multiply(writer, y, pixels, vector)
                )

            if self.window.size[0] * len(self.patterns) * self.planes + self.size + 4 <= writer.isa.registers:
                for row in range(self.window.size[0] * is_unrolled):
                    self._weights(writer, vector, constant(row))
            with self.row_loop(writer, batch, rows) as y:
                if is_unrolled:
                    writer.hoist(self.line(y, row) for row in range(self.window.size[0]))
                for_pixels(writer, self.width, self.size, functools.partial(emit_tile, y), self.multiple)

        for_channels(writer, self.channels, 1, emit_vector, vectors)

    def _weights(self, writer: KernelWriter, vector: Expr, row: Expr) -> list[Value]:
        size, count = writer.isa.lanes * self.interleave, len(self.patterns) * self.planes
        first = (vector * self.window.size[0] + row) * count
        return [writer(load(self._packed, (first + at) * size + lane(size))) for at in range(count)]

    def _multiply(self, writer: KernelWriter, y: Expr, pixels: Pixels, vector: Expr) -> list[list[Expr]]:
        layer, lines, lanes, depth = self.layer, self.own_lines, writer.isa.lanes, self.interleave
        channels = vector * lanes + lane(lanes)
        initial = layer.initial(channels)
        variables = [writer.new_local(initial, lanes) for _ in range(pixels.count)]
        column = lines.column(
            pixels.start * self.window.strides[1] - self.window.padding[1][0] - self.lead, vector * lanes
        )

        def add_row(row: Expr) -> None:
            start, weights = self.line(y, row) + column, self._weights(writer, vector, row)
            accumulators = [writer.get(local) for local in variables]

            @functools.cache
            def word(at: int) -> Value:
                if at % depth == 0:
                    return writer(load(lines.buffer, start + at * lanes + lane(lanes * depth)))
                high, low = (writer.reinterpret(word(at + side), INT32) for side in (2, -2))
                both = writer.intrinsic(
                    f"fshr.{suffix(low)}",
                    INT32,
                    lanes,
                    high,
                    low,
                    writer.splat(writer.literal(16, INT32), lanes),
                )
                return writer.reinterpret(both, layer.dot.activation)

            for step in self._steps(pixels.count):
                first = self.patterns.index(step.taps) * self.planes
                for plane in weights[first : first + self.planes]:
                    accumulators[step.pixel] = layer.dot.emit(
                        writer, accumulators[step.pixel], word(step.word), plane
                    )
            for local, total in zip(variables, accumulators):
                writer.put(local, total)

        if math.prod(self.window.size) <= _UNROLLED_TAPS:
            for number in range(self.window.size[0]):
                add_row(constant(number))
        else:
            with writer.loop(self.window.size[0]) as row:
                add_row(row)
        return [[layer.finish(writer.value_of(local), channels)] for local in variables]

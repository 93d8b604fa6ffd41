"""The pipeline stage for a convolution over all the channels of a group.

for each group, and each panel of its output channels:
    for each row, and each tile of pixels in it:
        multiply in registers: each row of the window is one contiguous segment of the padded input
        run the epilogue, and store into the next stage's line buffer or the output
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.folded_panels import cheapest_panels
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines, PlainLines
from weldnn.backends.cpu.schedules.stages import Stage, WeightReuse
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, positions, substitute
from weldnn.expr.arithmetic import Storage
from weldnn.graph import ceil_divide, typical
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Role


class InPlace(NamedTuple):
    """An input that the microkernel reads without a copy. `offset(*pixel)` finds a pixel's first channel."""

    storage: Storage
    offset: Callable[..., Expr]


def in_place_input(layer: Layer, length: Dim, stride: int = 1) -> InPlace | None:
    """None if the input needs converting, has strided channels, or has pixels that would alias in L1."""
    *axes, channel = index = positions(layer.source.shape)
    value = layer.convert(layer.group.accessors.read(layer.source, index))
    if value.op != "load" or channel in (value.args[0] - channel).variables:
        return None
    # A last step that is not full reads past the segment, and only the caller's arrays have no room for that.
    if length % layer.dot.depth != 0 and getattr(value.data, "role", None) is Role.ARGUMENT:
        return None
    if axes and typical(layer.channels) >= 8 * layer.isa.lanes:
        step = substitute(value.args[0], {axes[-1]: axes[-1] + stride}) - value.args[0]
        if costs.aliases_in_l1(step * value.dtype.size):
            return None
    return InPlace(value.data, lambda *pixel: substitute(value.args[0] - channel, dict(zip(axes, pixel))))


class DenseStage(Stage):
    is_channelwise = False

    def __init__(self, layer: Layer, is_first: bool, alignment: int) -> None:
        """Tiles start on a multiple of `alignment` pixels, which is the next stage's `interleave`."""
        super().__init__(layer)
        self.name = "pointwise" if self.window.size == (1, 1) else "direct"
        self.alignment, self.depth = alignment, int(layer.depth)
        self.input_channels = self.depth * self.op.groups
        (rows, columns), stride = self.window.size, self.window.strides[1]
        step = self.input_channels * stride
        self.pitch = self.input_channels + int(costs.padded_pitch(step, layer.dot.activation)) - step
        # If the taps of a window's row are contiguous in the input, they are one segment of the reduction.
        joins_taps = self.window.dilations[1] == 1 and self.pitch == self.depth
        segments, length = ((rows, 1), columns * self.depth) if joins_taps else ((rows, columns), self.depth)
        is_unpadded = all(widths == (0, 0) for widths in self.window.padding)
        self.in_place = in_place_input(layer, length, stride) if is_first and is_unpadded else None
        if self.in_place and columns > 1 and joins_taps:
            batch, y, x = positions(layer.source.shape[:-1])
            if self.in_place.offset(batch, y, x + 1) - self.in_place.offset(batch, y, x) != self.pitch:
                self.in_place = None
        self.panels = cheapest_panels(layer, segments, length, self.width, self.op.groups, alignment)
        self.vectors = self.panels.tile.vectors
        self.row_cycles = self.panels.tile.cycles * self.op.groups * typical(self.width)
        row_bytes = typical(layer.source.shape[2] * self.input_channels) * layer.dot.activation.size
        self.staging_cycles = row_bytes / layer.isa.lanes / costs.LANE_BYTES_PER_CYCLE + costs.ROW_COPY_CYCLES
        self.weight_bytes = self.panels.bytes

    @property
    def reads_in_place(self) -> bool:
        return self.in_place is not None

    def make_lines(self, rows: int, vectors: int) -> Lines:
        return PlainLines(self.layer, self.window, rows, self.pitch)

    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        lines = self.input_lines
        axes = positions((lines.width, self.input_channels))
        with writer.loop(rows[1], rows[0]) as y:
            value = self.layer.convert(self.group.accessors.read(self.layer.source, (batch, y, *axes)))
            emit_nest(writer, Nest(axes, [Store(lines.buffer, lines.offset((batch, y, *axes)), value)]))

    def _offsets(
        self, batch: Expr, y: Expr, pixels: Pixels, group: Expr, row: Expr, column: Expr
    ) -> list[Expr]:
        window, source_row = self.window, self.input_row(y, row)
        columns = [
            x * window.strides[1] + column * window.dilations[1] - window.padding[1][0]
            for x in pixels.positions
        ]
        if self.lines is not None:
            return [self.line(y, row) + self.lines.column(x, group * self.depth) for x in columns]
        assert self.in_place is not None
        return [self.in_place.offset(batch, source_row, x) + group * self.depth for x in columns]

    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: WeightReuse) -> None:
        panels, tile = self.panels, self.panels.tile
        source = self.in_place.storage if self.in_place else self.input_lines.buffer
        row_tiles = math.ceil(typical(self.width) / tile.pixels)
        tiles = (reuse.stop - reuse.start) * row_tiles
        prefetcher = panels.prefetcher(writer, tiles, reuse.usual_rows * row_tiles)

        def emit_panel(group: Expr, panel: Expr, start: Expr, counts: list[Dim]) -> None:
            channel = group * panels.channels + start

            def emit_tile(y: Expr, pixels: Pixels) -> None:
                offsets = functools.partial(self._offsets, batch, y, pixels, group)
                number, shape = (y - reuse.start) * row_tiles + pixels.number, (pixels.count, len(counts))
                values = panels.multiply(writer, source, offsets, shape, (group, start), prefetcher, number)
                self.write(writer, batch, y, pixels, channel, counts, values)

            with self.row_loop(writer, batch, rows) as y:
                for_pixels(writer, self.width, tile.pixels, functools.partial(emit_tile, y), self.alignment)

        own_panels = vectors[0] // tile.vectors, ceil_divide(vectors[1], tile.vectors)
        span = own_panels if self.op.groups == 1 else None
        with writer.loop(self.op.groups) as group:
            for_channels(writer, panels.channels, tile.vectors, functools.partial(emit_panel, group), span)

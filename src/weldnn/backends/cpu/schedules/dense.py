"""The pipeline stage for a convolution over all the channels of a group.

for each group, and each panel of its output channels:
    for each row, and each tile of pixels in it:
        multiply in registers: each row of the window is one contiguous segment of the padded input
        length the epilogue, and store into the next stage's lines or into memory
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines, PlainLines
from weldnn.backends.cpu.schedules.panels import Panels
from weldnn.backends.cpu.schedules.stages import Reuse, Stage
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, positions, substitute
from weldnn.expr.arithmetic import Storage
from weldnn.graph import ceil_divide, typical
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Role


def direct_source(layer: Layer, length: Dim, stride: int = 1) -> tuple[Storage, Callable[..., Expr]] | None:
    """The input's memory and the offset of a pixel in it, if the dot product can read it as it lies."""
    *axes, channel = index = positions(layer.source.shape)
    value = layer.convert(layer.group.accessors.read(layer.source, index))
    if value.op != "load" or channel in (value.args[0] - channel).variables:
        return None
    # A last step that is not full reads past the segment, and only the caller's arrays have no room for that.
    if length % layer.dot.depth != 0 and getattr(value.data, "role", None) is Role.ARGUMENT:
        return None
    if axes and typical(layer.channels) >= 8 * layer.isa.lanes:
        step = substitute(value.args[0], {axes[-1]: axes[-1] + stride}) - value.args[0]
        if costs.crowds_cache(step * value.dtype.size):
            return None
    return value.data, lambda *pixel: substitute(value.args[0] - channel, dict(zip(axes, pixel)))


class DenseStage(Stage):
    is_channelwise = False

    def __init__(self, layer: Layer, is_first: bool, multiple: int) -> None:
        super().__init__(layer)
        self.name = "pointwise" if self.window.size == (1, 1) else "direct"
        self.multiple = multiple
        input_width = layer.source.shape[2]
        self.depth = int(layer.node.inputs[1].shape[-1])
        self.input_channels = self.depth * self.op.groups
        stride = self.window.strides[1]
        self.pitch = (
            self.input_channels
            + int(costs.uncrowded(self.input_channels * stride, layer.dot.activation))
            - self.input_channels * stride
        )
        rows, columns = self.window.size
        self.joins_taps = self.window.dilations[1] == 1 and self.pitch == self.depth
        self.direct = None
        if is_first and all(widths == (0, 0) for widths in self.window.padding):
            self.direct = direct_source(layer, self.depth * (columns if self.joins_taps else 1), stride)
        if self.direct and columns > 1 and self.joins_taps:
            pixel = positions(layer.source.shape[:-1])
            if self.direct[1](*pixel[:2], pixel[2] + 1) - self.direct[1](*pixel) != self.pitch:
                self.direct = None
        segments, length = (
            ((rows, 1), columns * self.depth) if self.joins_taps else ((rows, columns), self.depth)
        )
        self.panels = Panels(layer, segments, length, self.width, self.op.groups, multiple)
        self.vectors = self.panels.tile.vectors
        self.row_cycles = self.panels.tile.cycles * self.op.groups * typical(self.width)
        self.staging_cycles = (
            typical(input_width * self.input_channels) * layer.dot.activation.size / layer.isa.lanes / 3 + 20
        )
        self.weight_bytes = self.panels.bytes

    @property
    def reads_memory(self) -> bool:
        return self.direct is not None

    def make_lines(self, rows: int, vectors: int) -> Lines:
        return PlainLines(self.layer, self.window, rows, self.pitch)

    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        lines = self.own_lines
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
        assert self.direct is not None
        return [self.direct[1](batch, source_row, x) + group * self.depth for x in columns]

    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: Reuse) -> None:
        panels, tile = self.panels, self.panels.tile
        source = self.direct[0] if self.direct else self.own_lines.buffer
        across = math.ceil(typical(self.width) / tile.pixels)
        prefetcher = panels.prefetcher(writer, (reuse.stop - reuse.start) * across, reuse.usual_rows * across)

        def emit_panel(group: Expr, panel: Expr, start: Expr, counts: list[Dim]) -> None:
            channel = group * panels.channels + start

            def emit_tile(y: Expr, pixels: Pixels) -> None:
                offsets = functools.partial(self._offsets, batch, y, pixels, group)
                prefetch = functools.partial(
                    prefetcher.share, tile=(y - reuse.start) * across + pixels.number
                )
                values = panels.multiply(
                    writer, source, offsets, (pixels.count, len(counts)), (group, start), prefetch
                )
                self.write(writer, batch, y, pixels, channel, counts, values)

            with self.row_loop(writer, batch, rows) as y:
                for_pixels(writer, self.width, tile.pixels, functools.partial(emit_tile, y), self.multiple)

        span = (
            (vectors[0] // tile.vectors, ceil_divide(vectors[1], tile.vectors))
            if self.op.groups == 1
            else None
        )
        with writer.loop(self.op.groups) as group:
            for_channels(writer, panels.channels, tile.vectors, functools.partial(emit_panel, group), span)

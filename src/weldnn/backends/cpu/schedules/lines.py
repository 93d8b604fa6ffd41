"""The line buffer: the few input rows that a layer's window needs, already padded and kept in cache."""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, as_dim, as_expr, lane, select
from weldnn.graph import round_up
from weldnn.ops.window import Window
from weldnn.plan.memory import Buffer, Role


class Lines:
    """A ring buffer of `rows` rows, and one more that is all padding.

    A row has `blocks` strips of `block` channels. Within a strip, `interleave` neighbouring pixels lie side
    by side for each channel, so that one dot-product instruction covers several taps of a depthwise window.
    """

    def __init__(
        self, layer: Layer, window: Window, rows: int, block: int, blocks: int = 1, interleave: int = 1
    ) -> None:
        self.convert, self.padding = layer.convert, layer.padding
        _, self.height, self.width, _ = layer.source.shape
        self.rows, self.block, self.blocks, self.interleave = rows, block, blocks, interleave
        self.is_padded_vertically = window.padding[0] != (0, 0)
        before, after = window.padding[1]
        self.left = round_up(before, interleave)
        self._right = as_dim(round_up(self.width + after, interleave) - round_up(self.width, interleave))
        self._strip = (self.left + round_up(self.width, interleave) + self._right) * block
        self.row_size = self._strip * blocks
        slots = rows + 1 if self.is_padded_vertically else rows
        # The last tile of a row of free width may read a little past it.
        slack = interleave * (window.strides[1] + 1) * block
        self.buffer = Buffer(layer.dot.activation, self.row_size * slots + slack, Role.SCRATCH)

    def column(self, x: Dim, channel: Dim) -> Expr:
        """The offset within a row. `x` is negative in the left padding."""
        place, channel = as_expr(x + self.left), as_expr(channel)
        strip, within = channel // self.block % self.blocks, channel % self.block
        word = place // self.interleave * self.block + within
        return word * self.interleave + place % self.interleave + strip * self._strip

    def _slot(self, y: Expr) -> Expr:
        return y if self.rows == self.height else y % self.rows

    def offset(self, index: Sequence[Dim]) -> Expr:
        """Where a producer stores an element."""
        _, y, x, channel = index
        return self._slot(as_expr(y)) * self.row_size + self.column(x, channel)

    def row(self, top: Expr, step: Dim) -> Expr:
        """Where the row `step` below a window's `top` starts. It may lie in the padding above or below.

        Only `top` is divided, so that a loop over the window's rows needs no division.
        """
        slot = self._slot(top) + step
        if self.rows != self.height:
            slot = select(slot < self.rows, slot, slot - self.rows)
        if self.is_padded_vertically:
            slot = select((top + step >= 0) & (top + step < self.height), slot, self.rows)
        return slot * self.row_size

    def write_padding(self, writer: KernelWriter) -> None:
        lanes = writer.isa.lanes * 4 // self.buffer.dtype.size

        def fill(start: Dim, count: Dim) -> None:
            def store_vector(at: Expr, active: Dim) -> None:
                with writer.first_lanes(active, lanes):
                    writer.store(self.buffer, at + start + lane(lanes), self.padding)

            writer.vector_loop(count, lanes, store_vector)

        if self.is_padded_vertically:
            fill(self.rows * self.row_size, self.row_size)
        if (self.left, self._right) != (0, 0):
            with writer.loop(self.rows * self.blocks) as strip:
                fill(strip * self._strip, self.left * self.block)
                fill((strip + 1) * self._strip - self._right * self.block, self._right * self.block)


class PlainLines(Lines):
    """Whole pixels one after another, so that a row of a dense window is contiguous."""

    def column(self, x: Dim, channel: Dim) -> Expr:
        return as_expr((x + self.left) * self.block + channel)

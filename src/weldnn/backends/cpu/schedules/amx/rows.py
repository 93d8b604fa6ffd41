"""A layer's input as the matrix unit needs it: rows at a constant distance, one for each output pixel."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator

from weldnn.backends.cpu.isa.microkernel import CACHE_LINE
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.dense import in_place_input
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, as_dim, clamp, constant, element_count, maximum, minimum, positions, select
from weldnn.expr.arithmetic import Storage
from weldnn.graph import Index, ceil_divide, round_up, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role


class Rows(abc.ABC):
    """`count` rows, `stride` elements apart. Each has a grid of `segments` of `length` activations."""

    count: Dim
    stride: int
    segments: tuple[int, ...]
    length: int
    # The elements that are copied for each row, and those that a block of rows needs beyond its last.
    copied: int
    halo: Dim = 0
    storage: Storage

    @abc.abstractmethod
    def reserve(self, rows: int) -> None:
        """Make the `storage` for a block of so many rows."""

    @abc.abstractmethod
    def stage(self, writer: KernelWriter, start: Expr, stop: Expr) -> None:
        """Copy what a block of rows needs, through the work that is fused before the layer."""

    @abc.abstractmethod
    def offset(self, start: Expr, row: Expr, *segment: Expr) -> Expr:
        """Where a segment of a row lies, in the block that begins with the row `start`."""

    @abc.abstractmethod
    def pixels(
        self, writer: KernelWriter, start: Expr, stop: Expr
    ) -> contextlib.AbstractContextManager[tuple[Expr, Index]]:
        """A loop over those of the rows that have an output pixel. Gives each row and that pixel."""


class MatrixRows(Rows):
    """For a matmul, or a convolution whose window is one pixel."""

    def __init__(self, layer: Layer) -> None:
        self._layer, self._shape = layer, layer.node.output.shape[:-1]
        self.count, self.segments, self.length = element_count(self._shape), (), int(layer.depth)
        dtype, line = layer.dot.activation, CACHE_LINE // layer.dot.activation.size
        # A row that crosses a cache line takes twice as long to load.
        self.stride = self.copied = int(costs.padded_pitch(round_up(self.length, line), dtype))
        self._first_offset: Expr | None = None

    def read_in_place(self) -> None:
        """Use the input as it lies, if its rows are aligned and evenly spaced. No other rows may be read."""
        (row,) = positions((self.count,))
        if self.length * self._layer.dot.activation.size % CACHE_LINE:
            return
        if found := in_place_input(self._layer, self.length):
            first = found.offset(*self._source_pixel(row)) - row * self.length
            if first.is_constant:
                self.storage, self._first_offset, self.stride, self.copied = (
                    found.storage,
                    first,
                    self.length,
                    0,
                )

    def _source_pixel(self, row: Expr) -> Index:
        layer, pixel = self._layer, unflatten(row, self._shape)
        if isinstance(layer.op, Convolution):
            return pixel[0], *(at * stride for at, stride in zip(pixel[1:], layer.op.window.strides))
        return pixel[len(pixel) + 1 - layer.source.rank :]

    def reserve(self, rows: int) -> None:
        if self.copied:
            self.storage = Buffer(self._layer.dot.activation, rows * self.stride, Role.SCRATCH)

    def stage(self, writer: KernelWriter, start: Expr, stop: Expr) -> None:
        assert isinstance(self.storage, Buffer)
        layer = self._layer
        row, inner = axes = positions((writer.opaque(stop - start), self.length))
        value = layer.group.accessors.read(layer.source, (*self._source_pixel(start + row), inner))
        emit_nest(writer, Nest(axes, [Store(self.storage, row * self.stride + inner, layer.convert(value))]))

    def offset(self, start: Expr, row: Expr, *segment: Expr) -> Expr:
        first = -start * self.stride if self._first_offset is None else self._first_offset
        return first + row * self.stride

    @contextlib.contextmanager
    def pixels(self, writer: KernelWriter, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Index]]:
        with writer.loop(stop, start) as row:
            yield row, unflatten(row, self._shape)


class ImageRows(Rows):
    """For a 2-D convolution. The padded images are laid end to end, as one line of pixels.

    Each tap of the window is then a constant distance along that line. The rows whose windows wrap around the
    end of an image's row are computed too, and thrown away. The padding after one image row serves as that
    before the next, and likewise between images. With a vertical stride of 2 there are two such lines, one of
    the even image rows and one of the odd.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer, self._window = layer, layer.convolution.window
        window, self._depth = self._window, int(layer.depth)
        batches, *outputs, _ = layer.node.output.shape
        # In output pixels, with those that are thrown away.
        self._height, self._width = (
            as_dim(maximum(output, ceil_divide(size + maximum(*padding), stride)))
            for output, size, padding, stride in zip(
                outputs, layer.source.shape[1:3], window.padding, window.strides
            )
        )
        self.count = as_dim(((batches - 1) * self._height + outputs[0] - 1) * self._width + outputs[1])
        # The taps of a window's row are one segment if they are contiguous.
        joined = window.size[1] if window.dilations[1] == 1 else 1
        self.segments, self.length = (window.size[0], window.size[1] // joined), joined * self._depth
        self.stride = window.strides[1] * self._depth
        self._lines = min(window.strides[0], window.spans[0])
        self._row_pixels = self._width * window.strides[1]
        self._halo_pixels = (window.spans[0] - 1) // window.strides[0] * self._row_pixels + window.spans[1]
        self.copied, self.halo = self._lines * self.stride, self._lines * self._halo_pixels * self._depth

    def reserve(self, rows: int) -> None:
        self._line_size = round_up(rows * self.stride + self._halo_pixels * self._depth, CACHE_LINE)
        self.storage = Buffer(self._layer.dot.activation, self._lines * self._line_size, Role.SCRATCH)

    def stage(self, writer: KernelWriter, start: Expr, stop: Expr) -> None:
        layer, window, depth, buffer = self._layer, self._window, self._depth, self.storage
        assert isinstance(buffer, Buffer)
        batches, height, width, _ = layer.source.shape
        (above, _), (left, _) = window.padding
        first, end = start * window.strides[1], (stop - 1) * window.strides[1] + self._halo_pixels
        with (
            writer.loop(self._lines) as line,
            _image_rows(writer, first, end, self._row_pixels) as (number, low, high),
        ):
            batch = writer.opaque(number // self._height)
            y = (number - batch * self._height) * window.strides[0] + line - above
            is_inside = (batch < batches) & (y >= 0) & (y < height)
            real_low = writer.opaque(select(is_inside, clamp(left, low, high), high))
            real_high = writer.opaque(clamp(left + width, real_low, high))
            origin = writer.opaque(line * self._line_size + (number * self._row_pixels - first) * depth)
            for begin, finish in ((low, real_low), (real_high, high)):
                (at,) = axes = positions((writer.opaque(maximum(finish - begin, 0)) * depth,))
                emit_nest(writer, Nest(axes, [Store(buffer, origin + begin * depth + at, layer.padding)]))
            x, channel = axes = positions((writer.opaque(maximum(real_high - real_low, 0)), depth))
            pixel = (
                writer.opaque(clamp(at, 0, size - 1))
                for at, size in ((batch, batches), (y, height), (real_low - left, width))
            )
            batch, y, first_x = pixel
            value = layer.convert(layer.group.accessors.read(layer.source, (batch, y, first_x + x, channel)))
            emit_nest(writer, Nest(axes, [Store(buffer, origin + (real_low + x) * depth + channel, value)]))

    def offset(self, start: Expr, row: Expr, *segment: Expr) -> Expr:
        down, across = (tap * dilation for tap, dilation in zip(segment, self._window.dilations))
        stride = self._window.strides[0]
        pixel = down // stride * self._row_pixels + across
        return down % stride * self._line_size + (row - start) * self.stride + pixel * self._depth

    @contextlib.contextmanager
    def pixels(self, writer: KernelWriter, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Index]]:
        batches, height, width, _ = self._layer.node.output.shape
        with _image_rows(writer, start, stop, self._width) as (number, low, high):
            batch = (
                constant(0) if batches == 1 else writer.opaque(minimum(number // self._height, batches - 1))
            )
            y = writer.opaque(maximum(number - batch * self._height, 0))
            with writer.when(y < height), writer.loop(minimum(high, width), low) as x:
                yield number * self._width + x, (batch, minimum(y, height - 1), x)


@contextlib.contextmanager
def _image_rows(
    writer: KernelWriter, start: Expr, stop: Expr, width: Dim
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A loop over the image rows that a stretch of a line meets. Gives each one's number and columns."""
    with writer.loop(ceil_divide(stop, width), start // width) as number:
        low, high = (writer.opaque(clamp(end - number * width, 0, width)) for end in (start, stop))
        yield number, low, high


def rows_of(layer: Layer) -> Rows:
    window = layer.op.window if isinstance(layer.op, Convolution) else None
    return ImageRows(layer) if window and (layer.taps > 1 or window.is_padded) else MatrixRows(layer)

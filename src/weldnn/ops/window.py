"""The sliding window that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.errors import InvalidModelError
from weldnn.expr import Dim, Expr, all_of, as_dim, maximum
from weldnn.graph import Graph, Shape, Tensor, ceil_divide, require
from weldnn.ops.movement import Pad


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `padding` is (before, after)."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[Dim, Dim], ...]

    def __post_init__(self) -> None:
        for name in ("size", "strides", "dilations", "padding"):
            values, count = list(getattr(self, name)), len(self.size)
            if len(values) != count:
                raise InvalidModelError(f"{name} is {values}, wanted {count} entries")
            if name != "padding" and not all(0 < value < 2**31 for value in values):
                raise InvalidModelError(f"{name} is {values}, wanted positive")

    @staticmethod
    def same(
        extent: Shape,
        size: tuple[int, ...],
        strides: tuple[int, ...],
        dilations: tuple[int, ...],
        lower: bool = False,
    ) -> Window:
        """Gives ceil(extent / stride) outputs. The odd pixel goes after, or before if `lower`."""
        padding = []
        for length, span, stride in zip(extent, Window.valid(size, strides, dilations).spans, strides):
            total = (ceil_divide(length, stride) - 1) * stride + span - length
            # Only a window narrower than its stride can give a negative total. Elsewhere the maximum is left
            # out, as it would keep a free output size from simplifying.
            total = maximum(total, 0) if span < stride else total
            halves = as_dim(total // 2), as_dim(total - total // 2)
            padding.append(halves[::-1] if lower else halves)
        return Window(size, strides, dilations, tuple(padding))

    @staticmethod
    def valid(size: tuple[int, ...], strides: tuple[int, ...], dilations: tuple[int, ...]) -> Window:
        return Window(size, strides, dilations, ((0, 0),) * len(size))

    @property
    def spans(self) -> tuple[int, ...]:
        """How many input pixels lie from the first tap to the last."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations))

    @property
    def is_padded(self) -> bool:
        return any(widths != (0, 0) for widths in self.padding)

    @property
    def is_pointwise(self) -> bool:
        return set(self.size + self.strides) <= {1} and not self.is_padded

    def output_shape(self, extent: Shape) -> Shape:
        count, spans, shape = len(self.size), self.spans, []
        require(len(extent) == count, f"the input has {len(extent)} spatial axes, wanted {count}")
        negative = f"padding is {list(self.padding)}, wanted no negative width"
        too_wide = f"the window spans {list(spans)}, wanted at most the padded input {list(extent)}"
        for length, span, stride, (before, after) in zip(extent, spans, self.strides, self.padding):
            require((before >= 0) & (after >= 0), negative)
            require(length + before + after >= span, too_wide)
            shape.append(as_dim((length + before + after - span) // stride + 1))
        return tuple(shape)

    def source(self, position: Sequence[Expr], tap: Sequence[Dim], extent: Shape) -> tuple[list[Expr], Expr]:
        """The input pixel under a tap, and whether it lies inside the input."""
        axes = zip(position, tap, self.strides, self.dilations, self.padding)
        pixel = [at * stride + step * dilation - before for at, step, stride, dilation, (before, _) in axes]
        tests = [at >= 0 for at, (before, _) in zip(pixel, self.padding) if before != 0]
        tests += [at < length for at, length, widths in zip(pixel, extent, self.padding) if widths[1] != 0]
        return pixel, all_of(tests)


def pad_ahead(graph: Graph, source: Tensor, window: Window, *value: Tensor) -> tuple[Tensor, Window]:
    """The image with the window's padding written out, as `value` or zeros, and the window without it."""
    padded = graph.add(Pad(((0, 0), *window.padding, (0, 0))), source, *value)
    return padded, Window.valid(window.size, window.strides, window.dilations)

"""The builder's layers that know which axes are spatial: pooling, resizing and block rearrangements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from weldnn.builder import arguments
from weldnn.builder.arguments import Padding, PerAxis, Widths, refuse
from weldnn.builder.core import NetworkBase, Size, layer
from weldnn.builder.values import Quantization, Value
from weldnn.graph import Tensor
from weldnn.ops import resize, spatial
from weldnn.ops.movement import reshape
from weldnn.ops.pooling import Pool
from weldnn.ops.reduction import Reduce


class ImageLayers(NetworkBase):
    @layer
    def max_pool(
        self,
        x: Value,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        ceil: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        """The largest value in each window, over any count of spatial axes. The stride defaults to `size`.

        With `ceil`, a last window may hang over the end of the input.
        """
        return self._pool("maximum", x, size, stride, padding, dilation, ceil, False, quantization)

    @layer
    def average_pool(
        self,
        x: Value,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        ceil: bool = False,
        count_padding: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        """The mean of each window. Padding counts as zeros only if `count_padding`. See `max_pool`."""
        return self._pool("average", x, size, stride, padding, dilation, ceil, count_padding, quantization)

    @layer
    def l2_pool(
        self,
        x: Value,
        size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        ceil: bool = False,
        count_padding: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        """The root of the mean square of each window. See `average_pool`."""
        kind = "root_mean_square"
        return self._pool(kind, x, size, stride, padding, dilation, ceil, count_padding, quantization)

    @layer
    def global_average_pool(
        self, x: Value, *, keep_axes: bool = False, quantization: Quantization | None = None
    ) -> Value:
        """The mean of each channel: [N, C], or with spatial axes of size 1 if `keep_axes`."""
        return self._global_pool("mean", x, keep_axes, quantization)

    @layer
    def global_max_pool(
        self, x: Value, *, keep_axes: bool = False, quantization: Quantization | None = None
    ) -> Value:
        """The largest value of each channel: [N, C], or with spatial axes of size 1 if `keep_axes`."""
        return self._global_pool("maximum", x, keep_axes, quantization)

    @layer
    def resize(
        self,
        x: Value,
        size: Sequence[Size] | None = None,
        *,
        scale: float | Sequence[float] | None = None,
        mode: Literal["nearest", "linear", "cubic"] = "linear",
        coordinates: Literal[
            "half_pixel",
            "align_corners",
            "asymmetric",
            "pytorch_half_pixel",
            "half_pixel_symmetric",
            "tf_half_pixel_for_nn",
        ] = "half_pixel",
        rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_ceil",
        antialias: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        """Give the spatial axes a new `size`, or `scale` times their size, rounded down.

        `coordinates` and, for "nearest", `rounding` mean what they do in ONNX's Resize.
        `antialias` widens the filter on axes that shrink.
        """
        x = self._value("x", x)
        image = self._image(x)
        count, scales = image.rank - 2, None
        if (size is None) == (scale is None):
            refuse("(size, scale)", (size, scale), "exactly one of them")
        if size is None:
            factors = arguments.each("scale", scale, count)
            scales = tuple(arguments.number("scale", factor) for factor in factors)
            size = [resize.scaled_size(length, factor) for length, factor in zip(image.shape[1:], scales)]
        sizes = self._sizes("size", size, count)
        axes = tuple(range(1, count + 1))
        op = resize.Resize(axes, sizes, mode, coordinates, rounding, scales, bool(antialias))
        return self._kept_image(self._graph.add(op, image), x, quantization)

    @layer
    def space_to_depth(self, x: Value, block: int, *, channel_major: bool = False) -> Value:
        """Move squares of `block` by `block` into the channels: the inverse of `depth_to_space`."""
        x, block = self._value("x", x), arguments.integer("block", block, 1)
        moved = spatial.space_to_depth(self._graph, self._image(x, 2), block, channel_major)
        return self._kept_image(moved, x)

    @layer
    def depth_to_space(self, x: Value, block: int, *, channel_major: bool = False) -> Value:
        """Spread channels over squares of pixels.

        The channels are read as [block, block, depth], or as [depth, block, block] if `channel_major`, which
        is PyTorch's pixel shuffle.
        """
        x, block = self._value("x", x), arguments.integer("block", block, 1)
        moved = spatial.depth_to_space(self._graph, self._image(x, 2), block, channel_major)
        return self._kept_image(moved, x)

    @layer
    def space_to_batch(self, x: Value, block: PerAxis, padding: Widths = 0) -> Value:
        """Pad the spatial axes with zeros, then make an image of each position within a block."""
        x = self._value("x", x)
        image = self._image(x)
        blocks = arguments.per_axis("block", block, image.rank - 2)
        widths = arguments.widths("padding", padding, len(blocks))
        return self._kept_image(spatial.space_to_batch(self._graph, image, blocks, widths), x)

    @layer
    def batch_to_space(self, x: Value, block: PerAxis, crops: Widths = 0) -> Value:
        """The inverse of `space_to_batch`, with `crops` cut from the spatial axes of the result."""
        x = self._value("x", x)
        image = self._image(x)
        blocks = arguments.per_axis("block", block, image.rank - 2)
        widths = arguments.widths("crops", crops, len(blocks))
        return self._kept_image(spatial.batch_to_space(self._graph, image, blocks, widths), x)

    def _kept_image(self, image: Tensor, x: Value, quantization: Quantization | None = None) -> Value:
        return self._kept(self._laid_out(image), [x], quantization)

    def _pool(
        self,
        kind: str,
        x: Value,
        size: PerAxis,
        stride: PerAxis | None,
        padding: Padding,
        dilation: PerAxis,
        ceil: bool,
        count_padding: bool,
        quantization: Quantization | None,
    ) -> Value:
        x = self._value("x", x)
        image, stride = self._image(x), size if stride is None else stride
        window = arguments.window(image.shape[1:-1], size, stride, dilation, padding)
        pooled = self._graph.add(Pool(kind, window, bool(ceil), bool(count_padding)), image)
        return self._kept_image(pooled, x, quantization)

    def _global_pool(self, kind: str, x: Value, keep_axes: bool, quantization: Quantization | None) -> Value:
        x = self._value("x", x)
        image = self._image(x)
        pooled = self._graph.add(Reduce(kind, tuple(range(1, image.rank - 1))), image)
        if keep_axes:
            return self._kept_image(pooled, x, quantization)
        return self._kept(reshape(self._graph, pooled, (image.shape[0], image.shape[-1])), [x], quantization)

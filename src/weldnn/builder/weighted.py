"""The builder's layers with weights: convolutions and matmuls."""

from __future__ import annotations

import dataclasses

import numpy as np

from weldnn.builder import arguments
from weldnn.builder.arguments import Activation, Layout, Padding, PerAxis, refuse
from weldnn.builder.core import NetworkBase, layer
from weldnn.builder.values import Data, Quantization, Value
from weldnn.expr import FLOAT32, INT32, INT64
from weldnn.graph import Tensor, require, same_size
from weldnn.interface import QuantizationInfo
from weldnn.ops.convolution import Convolution, TransposedConvolution, outputs_first
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import reshape, transpose


class WeightedLayers(NetworkBase):
    @layer
    def conv2d(
        self,
        x: Value,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: Activation = None,
        weight_layout: Layout | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        """Convolution. The weights are [O, H, W, C / groups] in NHWC and [O, C / groups, H, W] in NCHW.

        `weight_layout` gives their layout where it is not the network's. The bias is [O]. Both may be
        constants or come from an input. With a quantised `x`, an integer bias counts steps of the input's
        scale times the weights', and a float bias is rounded to those steps.
        """
        kernel = self._filters(weights, 2, weight_layout)
        return self._convolve(x, kernel, bias, stride, padding, dilation, groups, activation, quantization)

    @layer
    def conv(
        self,
        x: Value,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: Activation = None,
        weight_layout: Layout | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        """`conv2d` over any count of spatial axes: one for sound, three for volumes."""
        kernel = self._filters(weights, max(self._value("x", x).tensor.rank - 2, 1), weight_layout)
        return self._convolve(x, kernel, bias, stride, padding, dilation, groups, activation, quantization)

    @layer
    def depthwise_conv2d(
        self,
        x: Value,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        activation: Activation = None,
        weight_layout: Layout | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        """Convolve each of the C channels alone, M times: output channel c * M + m reads channel c.

        The weights are [1, H, W, C * M] in NHWC and [C * M, 1, H, W] in NCHW. The rest is as for `conv2d`.
        """
        channels = int(self._image(self._value("x", x), 2).shape[-1])
        given = self._weights(weights, 4)
        is_last = self._is_channels_last(weight_layout)
        kernel = self._permuted(given, (3, 1, 2, 0) if is_last else (0, 2, 3, 1))
        form = f"[1, H, W, {channels} * M]" if is_last else f"[{channels} * M, 1, H, W]"
        require(
            kernel.shape[-1] == 1 and channels > 0 and kernel.shape[0] % channels == 0,
            f"the weights have shape {list(given.shape)}, wanted {form}",
        )
        return self._convolve(x, kernel, bias, stride, padding, dilation, channels, activation, quantization)

    @layer
    def conv2d_transpose(
        self,
        x: Value,
        weights: Data,
        bias: Data | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: Activation = None,
        weight_layout: Layout | None = None,
        quantization: Quantization | None = None,
    ) -> Value:
        """Transposed convolution.

        The weights are [O, H, W, C / groups] in NHWC and [C, O / groups, H, W] in NCHW.
        `padding` is cut from the full result, and "same" leaves `stride` times the input's size.
        `output_padding` adds rows and columns at the end. The rest is as for `conv2d`.
        """
        x, kernel = self._value("x", x), self._weights(weights, 4)
        image, groups = self._image(x, 2), arguments.integer("groups", groups, 1)
        if not self._is_channels_last(weight_layout):
            kernel = self._outputs_first(kernel, groups)
        window = arguments.window((1, 1), kernel.shape[1:3], stride, dilation, "valid")
        # "Same" is the padding of a convolution whose input is a whole number of strides.
        crops = arguments.window(window.strides, window.size, stride, dilation, padding).padding
        extra = arguments.per_axis("output_padding", output_padding, 2, 0)
        if isinstance(padding, str) and padding == "same":
            gaps = (max(step - span, 0) for step, span in zip(window.strides, window.spans))
            extra = tuple(more + gap for more, gap in zip(extra, gaps))
        crops = tuple((before, after - more) for (before, after), more in zip(crops, extra))
        op = TransposedConvolution(dataclasses.replace(window, padding=crops), groups)
        sums = self._graph.add(op, image, *self._operands(x, kernel, bias, 0))
        return self._result(self._laid_out(sums), [x], quantization, activation)

    @layer
    def fully_connected(
        self,
        x: Value,
        weights: Data,
        bias: Data | None = None,
        *,
        activation: Activation = None,
        quantization: Quantization | None = None,
    ) -> Value:
        """x [..., I] times the transpose of the weights [O, I], plus a bias [O] like that of `conv2d`."""
        x, matrix = self._value("x", x), self._permuted(self._weights(weights, 2), (1, 0))
        shapes = f"x has shape {list(x.shape)} and the weights {list(matrix.shape[::-1])}"
        message = f"{shapes}, wanted equal last sizes"
        require(x.tensor.rank > 0, message)
        same_size(x.shape[-1], matrix.shape[0], message)
        rows = reshape(self._graph, self._real(x), (1, *x.shape) if x.tensor.rank == 1 else x.shape)
        sums = self._graph.add(MatMul(), rows, *self._operands(x, matrix, bias, 1))
        sums = reshape(self._graph, sums, (*x.shape[:-1], matrix.shape[1]))
        return self._result(sums, [x], quantization, activation)

    @layer
    def matmul(self, x: Data, y: Data, *, quantization: Quantization | None = None) -> Value:
        """[..., M, K] times [..., K, N]. The leading axes broadcast."""
        x, y = self._values(x=x, y=y)
        return self._result(self._add(MatMul(), x, y), [x], quantization)

    def _is_channels_last(self, weight_layout: Layout | None) -> bool:
        return arguments.choice("weight_layout", weight_layout or self._layout, arguments.LAYOUTS) == "NHWC"

    def _weights(self, weights: Data, rank: int) -> Value:
        value = self._value("weights", weights)
        require(value.tensor.rank == rank, f"the weights have shape {list(value.shape)}, wanted rank {rank}")
        return value

    def _filters(self, weights: Data, spatial_axes: int, weight_layout: Layout | None) -> Value:
        value = self._weights(weights, spatial_axes + 2)
        if self._is_channels_last(weight_layout):
            return value
        return self._permuted(value, (0, *range(2, spatial_axes + 2), 1))

    def _permuted(self, value: Value, order: tuple[int, ...]) -> Value:
        """Transposes what is stored, so that quantised weights stay integer constants."""
        quantization = value.quantization
        if quantization and len(quantization.scales) > 1:
            quantization = dataclasses.replace(quantization, axis=order.index(quantization.axis % len(order)))
        return self._wrap(transpose(self._graph, value.tensor, order), quantization)

    def _outputs_first(self, weights: Value, groups: int) -> Value:
        """[C, O / groups, H, W] as [O, H, W, C / groups]."""
        if groups == 1:
            return self._permuted(weights, (1, 2, 3, 0))
        channels = int(weights.shape[0])
        message = f"groups is {groups}, wanted a divisor of the {channels} input channels"
        require(channels % groups == 0, message)
        quantization = weights.quantization
        if quantization and len(quantization.scales) > 1:
            axis = quantization.axis
            require(axis % 4 == 1, f"the weights' scales lie on axis {axis}, wanted axis 1")
            quantization = QuantizationInfo(quantization.scales * groups, quantization.zero_points * groups)
        return self._wrap(outputs_first(self._graph, weights.tensor, groups), quantization)

    def _convolve(
        self,
        x: Value,
        kernel: Value,
        bias: Data | None,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        groups: int,
        activation: Activation,
        quantization: Quantization | None,
    ) -> Value:
        x = self._value("x", x)
        image = self._image(x, kernel.tensor.rank - 2)
        window = arguments.window(image.shape[1:-1], kernel.shape[1:-1], stride, dilation, padding)
        op = Convolution(window, arguments.integer("groups", groups, 1))
        sums = self._graph.add(op, image, *self._operands(x, kernel, bias, 0))
        return self._result(self._laid_out(sums), [x], quantization, activation)

    def _operands(self, x: Value, weights: Value, bias: Data | None, output_axis: int) -> list[Tensor]:
        """The real weights, whose output channels lie on `output_axis`, and the real bias if there is one."""
        if x.quantization and not weights.quantization:
            refuse("weights", weights, "a value with a quantisation, as the input is quantised")
        if bias is None:
            return [self._real(weights)]
        offsets = self._value("bias", bias, x if x.tensor.dtype.is_float else None)
        wanted = weights.shape[output_axis]
        require(offsets.shape == (wanted,), f"the bias has shape {list(offsets.shape)}, wanted [{wanted}]")
        if x.quantization and weights.quantization and not offsets.quantization:
            scales = weights.quantization.scales
            require(
                len(x.quantization.scales) == 1
                and (len(scales) == 1 or weights.quantization.axis % weights.tensor.rank == output_axis),
                "the bias has no quantisation, wanted one, as the scales are not on the output channels",
            )
            steps = np.float32(x.quantization.scales[0]) * np.array(scales, np.float32)
            offsets = self._bias_in_steps(offsets, steps, wide=x.tensor.dtype.size > 1)
        return [self._real(weights), self._real(offsets)]

    def _bias_in_steps(self, bias: Value, steps: np.ndarray, wide: bool) -> Value:
        """The bias, quantised with the accumulator's scales: in int64 if `wide`, or else in int32."""
        quantization = Quantization(steps).normalized()
        dtype, array = INT64 if wide else INT32, bias.tensor.value
        if array is not None:
            whole = np.rint(array.astype(np.float64) / steps) if bias.tensor.dtype.is_float else array
            return self._wrap(self._constant("the bias in steps", whole, dtype), quantization)
        if bias.tensor.dtype is FLOAT32:
            return self._stored(bias.tensor, quantization, INT32)
        message = f"the bias has type {bias.tensor.dtype}, wanted {dtype} or float32"
        require(bias.tensor.dtype is dtype, message)
        return self._wrap(bias.tensor, quantization)

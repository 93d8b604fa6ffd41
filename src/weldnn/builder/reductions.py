"""The builder's layers that combine the elements along axes: reductions, softmax and normalisations."""

from __future__ import annotations

from typing import Protocol

from weldnn.builder import arguments
from weldnn.builder.arguments import PerAxis
from weldnn.builder.core import NetworkBase, layer, named_layer
from weldnn.builder.values import Data, Quantization, Value
from weldnn.graph import Tensor
from weldnn.ops import normalization
from weldnn.ops.movement import drop_axes
from weldnn.ops.reduction import ArgReduce, CumulativeSum, Reduce, Softmax


class Reduction(Protocol):
    def __call__(
        self,
        x: Data,
        axes: PerAxis | None = None,
        *,
        keep_axes: bool = False,
        quantization: Quantization | None = None,
    ) -> Value: ...


def _reduction(name: str, kind: str, summary: str) -> Reduction:
    def method(
        self: ReductionLayers,
        x: Data,
        axes: PerAxis | None = None,
        *,
        keep_axes: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        x = self._value("x", x)
        chosen = arguments.axes(axes, x.tensor.rank)
        real = self._add(Reduce(kind, chosen), x)
        finish = self._result if kind in ("sum", "product") else self._kept
        return finish(real if keep_axes else drop_axes(self._graph, real, chosen), [x], quantization)

    return named_layer(method, name, f"{summary} `axes` are all by default, and stay as 1 if `keep_axes`.")


class ReductionLayers(NetworkBase):
    sum = _reduction("sum", "sum", "The sum over `axes`.")
    product = _reduction("product", "product", "The product over `axes`.")
    mean = _reduction("mean", "mean", "The mean over `axes`.")
    max = _reduction("max", "maximum", "The largest value over `axes`, which on bool is whether any holds.")
    min = _reduction("min", "minimum", "The smallest value over `axes`, which on bool is whether all hold.")

    @layer
    def argmax(self, x: Data, axis: int = -1, *, keep_axes: bool = False) -> Value:
        """The int64 position of the largest value on `axis`, the first among equals."""
        return self._position("maximum", x, axis, keep_axes)

    @layer
    def argmin(self, x: Data, axis: int = -1, *, keep_axes: bool = False) -> Value:
        """The int64 position of the smallest value on `axis`, the first among equals."""
        return self._position("minimum", x, axis, keep_axes)

    @layer
    def cumulative_sum(
        self,
        x: Data,
        axis: int = -1,
        *,
        exclusive: bool = False,
        reverse: bool = False,
        quantization: Quantization | None = None,
    ) -> Value:
        """The running sum along `axis`: without each element if `exclusive`, from the end if `reverse`."""
        x = self._value("x", x)
        op = CumulativeSum(arguments.axis(axis, x.tensor.rank), bool(exclusive), bool(reverse))
        return self._result(self._add(op, x), [x], quantization)

    @layer
    def softmax(
        self, x: Data, axis: int = -1, *, beta: float = 1.0, quantization: Quantization | None = None
    ) -> Value:
        """exp(beta * x) over its sum along `axis`."""
        x = self._value("x", x)
        op = Softmax(arguments.axis(axis, x.tensor.rank), arguments.number("beta", beta))
        return self._result(self._add(op, x), [x], quantization)

    @layer
    def log_softmax(self, x: Data, axis: int = -1, *, quantization: Quantization | None = None) -> Value:
        """The logarithm of `softmax`, without its underflow."""
        x = self._value("x", x)
        op = Softmax(arguments.axis(axis, x.tensor.rank), logarithm=True)
        return self._result(self._add(op, x), [x], quantization)

    @layer
    def batch_norm(
        self,
        x: Value,
        scale: Data | None,
        bias: Data | None,
        mean: Data,
        variance: Data,
        *,
        epsilon: float = 1e-5,
        quantization: Quantization | None = None,
    ) -> Value:
        """(x - mean) / sqrt(variance + epsilon) * scale + bias, with one of each for each channel."""
        x = self._value("x", x)
        statistics = self._real(self._value("mean", mean)), self._real(self._value("variance", variance))
        source, factor, offset, epsilon = self._normalizing(x, scale, bias, epsilon)
        real = normalization.batch_norm(
            self._graph, source, factor, offset, *statistics, epsilon, self._channel_axis
        )
        return self._result(real, [x], quantization)

    @layer
    def instance_norm(
        self,
        x: Value,
        scale: Data | None = None,
        bias: Data | None = None,
        *,
        epsilon: float = 1e-5,
        quantization: Quantization | None = None,
    ) -> Value:
        """`batch_norm` by the mean and variance of each channel of each image."""
        x = self._value("x", x)
        operands = self._normalizing(x, scale, bias, epsilon)
        real = normalization.instance_norm(self._graph, *operands, self._channel_axis)
        return self._result(real, [x], quantization)

    @layer
    def group_norm(
        self,
        x: Value,
        groups: int,
        scale: Data | None = None,
        bias: Data | None = None,
        *,
        epsilon: float = 1e-5,
        quantization: Quantization | None = None,
    ) -> Value:
        """`instance_norm` with neighbouring channels sharing their mean and variance, in `groups` groups."""
        x, groups = self._value("x", x), arguments.integer("groups", groups, 1)
        operands = self._normalizing(x, scale, bias, epsilon)
        real = normalization.group_norm(self._graph, *operands, self._channel_axis, groups)
        return self._result(real, [x], quantization)

    @layer
    def layer_norm(
        self,
        x: Value,
        scale: Data | None = None,
        bias: Data | None = None,
        *,
        axes: PerAxis = -1,
        epsilon: float = 1e-5,
        quantization: Quantization | None = None,
    ) -> Value:
        """Normalise by the mean and variance over `axes`. `scale` and `bias` broadcast against x."""
        x = self._value("x", x)
        operands = self._normalizing(x, scale, bias, epsilon)
        real = normalization.layer_norm(self._graph, *operands, arguments.axes(axes, x.tensor.rank))
        return self._result(real, [x], quantization)

    @layer
    def rms_norm(
        self,
        x: Value,
        scale: Data | None = None,
        *,
        axes: PerAxis = -1,
        epsilon: float = 1e-5,
        quantization: Quantization | None = None,
    ) -> Value:
        """x / sqrt(mean(x * x) + epsilon) * scale, with the mean over `axes`."""
        x = self._value("x", x)
        operands = self._normalizing(x, scale, None, epsilon)
        chosen = arguments.axes(axes, x.tensor.rank)
        real = normalization.layer_norm(self._graph, *operands, chosen, centre=False)
        return self._result(real, [x], quantization)

    @layer
    def l2_normalize(
        self,
        x: Value,
        axes: PerAxis = -1,
        *,
        epsilon: float = 1e-12,
        quantization: Quantization | None = None,
    ) -> Value:
        """Divide by the Euclidean length over `axes`, or by `epsilon` if that is larger."""
        x, epsilon = self._value("x", x), arguments.number("epsilon", epsilon, 0)
        chosen = arguments.axes(axes, x.tensor.rank)
        real = normalization.lp_norm(self._graph, self._real(x), chosen, 2, epsilon)
        return self._result(real, [x], quantization)

    @layer
    def local_response_norm(
        self,
        x: Value,
        radius: int,
        *,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        quantization: Quantization | None = None,
    ) -> Value:
        """x / (bias + alpha * s) ** beta, where s sums the squares of the channels within `radius`."""
        x, radius = self._value("x", x), arguments.integer("radius", radius, 0)
        image = self._image(x)
        numbers = [arguments.number(*named) for named in (("bias", bias), ("alpha", alpha), ("beta", beta))]
        op = normalization.LocalResponseNorm(image.rank - 1, radius, radius, *numbers)
        return self._result(self._laid_out(self._graph.add(op, image)), [x], quantization)

    def _normalizing(
        self, x: Value, scale: Data | None, bias: Data | None, epsilon: float
    ) -> tuple[Tensor, Tensor | None, Tensor | None, float]:
        factor = None if scale is None else self._real(self._value("scale", scale))
        offset = None if bias is None else self._real(self._value("bias", bias))
        return self._real(x), factor, offset, arguments.number("epsilon", epsilon, 0)

    def _position(self, kind: str, x: Data, axis: int, keep_axes: bool) -> Value:
        x = self._value("x", x)
        axis = arguments.axis(axis, x.tensor.rank)
        found = self._add(ArgReduce(kind, axis), x)
        return self._wrap(found if keep_axes else drop_axes(self._graph, found, (axis,)))

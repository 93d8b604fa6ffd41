"""Rewrites a convolution or matmul of dequantised values as an exact sum of integers.

    conv(dequantize(x, sx), dequantize(w, sw), bias)   ->   conv(x, w, round(bias / (sx * sw))) * (sx * sw)

The zero points become fields of the operator. If a `Quantize` follows, `folding` requantises the integer
accumulators; otherwise `float_result` here scales them to floats. A layer that could overflow stays in float.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import FLOAT32, INT64, DType, element_count
from weldnn.graph import Graph, Node, Tensor
from weldnn.graph.blocks import blocks
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast, apply, as_type
from weldnn.ops.matmul import MatMul, sum_type
from weldnn.passes.quantization.encodings import QuantizedTensor, activation, quantized_source
from weldnn.passes.rewriting import rule

# A float bias is rounded to the accumulator's scale only if that is at most this part of the result's scale.
_COARSEST_BIAS_STEP = 1 / 16


@dataclass(frozen=True)
class IntegerLayer:
    """A layer that can run on integers. Its weights are quantised per tensor or per output channel."""

    node: Node
    source: QuantizedTensor
    weights: QuantizedTensor

    @staticmethod
    def of(node: Node) -> IntegerLayer | None:
        source, weights = activation(node.inputs[0]), quantized_source(node.inputs[1])
        if source is None or weights is None or weights.tensor.dtype.size > 2:
            return None
        rank = 1 if isinstance(node.op, MatMul) else weights.tensor.rank
        parameters = weights.scales, weights.zero_points
        # Each must be a scalar, or vary only along the output channels.
        if any(array.ndim and (array.ndim != rank or array.size != len(array)) for array in parameters):
            return None
        flat = (array.reshape(-1) if array.ndim else array for array in parameters)
        layer = IntegerLayer(node, source, QuantizedTensor(weights.tensor, *flat))
        return None if layer.can_overflow() else layer

    @property
    def accumulator_scale(self) -> np.ndarray:
        """The real value of an accumulator of 1."""
        return np.asarray(self.source.scales * self.weights.scales)

    @property
    def dtype(self) -> DType:
        return sum_type(self.source.tensor, self.weights.tensor, None)

    @functools.cached_property
    def max_magnitude(self) -> int:
        """A bound on |accumulator| without the bias, from the types alone."""
        shape = self.weights.tensor.shape
        length = element_count(shape[-2:-1] if isinstance(self.node.op, MatMul) else shape[1:])
        # A free length could be anything. Sums of real data over one stay far below the limit of their type.
        if not isinstance(length, int):
            return self.dtype.high
        return length * self.source.max_magnitude * self.weights.max_magnitude

    def max_magnitude_with(self, bias: Sequence[Tensor]) -> int:
        largest = (t.dtype.high if t.value is None else int(abs(t.value.astype(float)).max()) for t in bias)
        return min(self.max_magnitude + sum(largest), INT64.high)

    @functools.cached_property
    def sum_range(self) -> tuple[Any, Any]:
        """The least and the largest sum that any input can give, before the bias: by channel, if known."""
        weights, dtype = self.weights.tensor.value, self.source.tensor.dtype
        if weights is None:
            return -self.max_magnitude, self.max_magnitude
        if isinstance(self.node.op, MatMul):
            weights = np.moveaxis(weights, -1, 0)
        zero_points = np.broadcast_to(self.weights.zero_points.astype(np.int32), len(weights))
        # The sums of each channel's weights of each sign.
        positive, negative = np.zeros((2, len(weights)), np.int64)
        for channels, *rest in blocks(weights.shape):
            block = weights[channels, *rest]
            centred = block.reshape(len(block), -1) - zero_points[channels, None]
            positive[channels] += centred.clip(min=0).sum(1)
            negative[channels] += centred.clip(max=0).sum(1)
        low, high = dtype.low - self.source.zero_point, dtype.high - self.source.zero_point
        return positive * low + negative * high, positive * high + negative * low

    def can_overflow(self, bias: Sequence[Tensor] = ()) -> bool:
        """Whether some input overflows an accumulator, given the actual weights and this bias."""
        if self.max_magnitude_with(bias) <= self.dtype.high:
            return False
        offset = bias[0].value if bias else 0
        return offset is None or any(np.abs(end + offset).max() > self.dtype.high for end in self.sum_range)

    def with_smaller_bias(
        self, graph: Graph, bias: list[Tensor], step: float
    ) -> tuple[IntegerLayer, list[Tensor]]:
        """The layer and a bias that cannot overflow, if results change by only a fraction of `step`.

        Quantisers push the bias of a channel with tiny weights up to the limit of int32. A slightly smaller
        bias at a slightly larger scale has the same value, and the tiny products hardly change.
        """
        if not self.can_overflow(bias) or (values := bias[0].value) is None:
            return self, bias
        (low, high), limit = self.sum_range, self.dtype.high
        smaller = np.clip(values, -limit - low, limit - high)
        growth = np.where(smaller == values, 1, values / smaller)
        change = (growth - 1) * np.maximum(-low, high) * abs(self.accumulator_scale)
        if not np.all(change < step * _COARSEST_BIAS_STEP / 2):
            return self, bias
        weights = self.weights._replace(scales=(self.weights.scales * growth).astype(np.float32))
        return dataclasses.replace(self, weights=weights), [graph.constant(smaller, self.dtype)]

    def integer_bias(self, graph: Graph, step: float) -> list[Tensor] | None:
        """Any bias at the accumulator's scale, or None if rounding it would show in results `step` apart."""
        if len(self.node.inputs) < 3:
            return []
        bias = self.node.inputs[2]
        values, stored, scale = bias.value, quantized_source(bias), self.accumulator_scale
        if stored and not stored.zero_points.any() and np.all(abs(stored.scales - scale) <= 1e-6 * scale):
            if stored.tensor.value is not None:
                return [graph.constant(stored.tensor.value, self.dtype)]
            return [stored.tensor] if stored.tensor.dtype is self.dtype else None
        if stored and stored.tensor.value is not None:
            values = (stored.tensor.value.astype(np.float64) - stored.zero_points) * stored.scales
        if values is None or not np.all(abs(scale) < step * _COARSEST_BIAS_STEP):
            return None
        steps = np.rint(values.astype(np.float64) / scale)
        fits = np.all(abs(steps) < self.dtype.high - self.max_magnitude)
        return [graph.constant(steps, self.dtype)] if fits else None

    def sums(self, graph: Graph, bias: list[Tensor]) -> Tensor:
        """Add the integer operator. A bias that could overflow is added after it, in int64."""
        op = dataclasses.replace(
            self.node.op,  # type: ignore[call-arg]
            input_zero_point=self.source.zero_point,
            weight_zero_points=tuple(self.weights.zero_points.reshape(-1).tolist()),
        )
        with graph.adding_for(*self.node.origins):
            if not bias or not self.can_overflow(bias):
                return graph.add(op, self.source.tensor, self.weights.tensor, *bias)
            sums = graph.add(op, self.source.tensor, self.weights.tensor)
            return apply(graph, "add", as_type(graph, sums, INT64), as_type(graph, bias[0], INT64))


@rule(Convolution, MatMul)
def float_result(graph: Graph, op: Convolution | MatMul, node: Node) -> Tensor | None:
    if (layer := IntegerLayer.of(node)) is None:
        return None
    bias = layer.integer_bias(graph, step=0.0)
    sums = graph.add(Cast(FLOAT32), layer.sums(graph, bias or []))
    result = apply(graph, "multiply", sums, graph.constant(layer.accumulator_scale))
    return apply(graph, "add", result, graph.add(Cast(FLOAT32), node.inputs[2])) if bias is None else result

"""Builds the operators that requantise integer results, with multipliers that are computed here, on the host.

    quantize(sums * s, r)                                 ->   Requantize(sums, s / r)
    quantize(dequantize(a, sa) + dequantize(b, sb), r)    ->   QuantizedAdd(a, b, sa / r, sb / r)

`folding` finds these patterns. `fixed_point` has the same methods for the other `rounding`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from weldnn.expr import FLOAT32, INT32, Dim, as_expr
from weldnn.graph import Graph, Tensor
from weldnn.ops.integer import DivideByCount, QuantizedAdd, QuantizedMultiply
from weldnn.ops.movement import reshape
from weldnn.ops.quantization import Requantize
from weldnn.passes.quantization.contractions import IntegerLayer
from weldnn.passes.quantization.encodings import OutputEncoding, QuantizedTensor


class FloatScaling:
    """Multipliers in float32, with ties to even. Each method adds nodes that give a result as `target`."""

    # Whether a bias near the limit of int32 may be rescaled, so that the accumulator cannot overflow.
    rescales_bias = True

    def __init__(self, graph: Graph, target: OutputEncoding) -> None:
        self.graph = graph
        self.target = target

    @staticmethod
    def steps(real: Any, scale: np.float32) -> Any:
        """What quantising gives, before the zero point and the clamp."""
        return np.rint(np.float32(real) * (np.float32(1) / scale))

    def _scaled(self, tensor: Tensor, multipliers: Any, bound: int, *sources: QuantizedTensor) -> Tensor:
        op = Requantize(**self.target.fields(*sources, largest=abs(multipliers) * float(bound)))
        return self.graph.add(op, tensor, self.graph.constant(multipliers, FLOAT32))

    def quantize(self, real: Tensor) -> Tensor | None:
        """A replacement for a `Quantize` of floats, or None if that operator already rounds rightly."""
        return None

    def requantize(self, source: QuantizedTensor) -> Tensor:
        return self._scaled(source.tensor, source.scales / self.target.scale, source.max_magnitude, source)

    def contraction(self, layer: IntegerLayer, sums: Tensor, bound: int) -> Tensor:
        return self._scaled(sums, layer.accumulator_scale / self.target.scale, bound)

    def add(self, left: QuantizedTensor, right: QuantizedTensor, subtract: bool) -> Tensor:
        first, second = left.scales / self.target.scale, right.scales / self.target.scale
        largest = first * left.max_magnitude + second * right.max_magnitude
        op = QuantizedAdd(**self.target.fields(left, right, largest=largest))
        multipliers = map(self.graph.constant, (first, -second if subtract else second))
        return self.graph.add(op, left.tensor, right.tensor, *multipliers)

    def multiply(self, left: QuantizedTensor, right: QuantizedTensor) -> Tensor:
        multiplier = left.scales * right.scales / self.target.scale
        largest = multiplier * left.max_magnitude * right.max_magnitude
        op = QuantizedMultiply(**self.target.fields(left, right, largest=largest))
        return self.graph.add(op, left.tensor, right.tensor, self.graph.constant(multiplier))

    def reduction(self, source: QuantizedTensor, sums: Tensor, count: Dim, is_mean: bool) -> Tensor:
        """The sum or the mean of `count` elements, from their sum less the zero points."""
        if is_mean:
            return self._mean(source, sums, reshape(self.graph, self.graph.literal([count], INT32), ()))
        bound = source.max_magnitude * as_expr(count).high
        return self._scaled(sums, source.scales / self.target.scale, bound)

    def average(self, source: QuantizedTensor, sums: Tensor, counts: Tensor) -> Tensor:
        """The average pool, from each window's sum less the zero points."""
        return self._mean(source, sums, counts)

    def _mean(self, source: QuantizedTensor, sums: Tensor, counts: Tensor) -> Tensor:
        graph, ratio = self.graph, float(source.scales) / float(self.target.scale)
        # Known counts go through the same formula, so that pinning a shape changes no result.
        multipliers = graph.add(DivideByCount(), graph.constant(ratio, FLOAT32), counts)
        op = Requantize(**self.target.fields(largest=ratio * source.max_magnitude))
        return graph.add(op, sums, multipliers)

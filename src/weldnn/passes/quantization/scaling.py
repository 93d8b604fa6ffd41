"""How integer results are scaled to their target: the constants of each `rounding`, computed on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from weldnn.expr import FLOAT32, INT32, INT64, Dim, as_expr
from weldnn.graph import Graph, Tensor
from weldnn.ops.elementwise import as_type, clip
from weldnn.ops.fixed_point import (
    FixedPointAdd,
    FixedPointAverage,
    FixedPointMultiply,
    FixedPointRequantize,
    QuantizeByThresholds,
    fixed_multiplier,
    round_away,
)
from weldnn.ops.integer import DivideByCount, QuantizedAdd, QuantizedMultiply
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import reshape
from weldnn.ops.quantization import Requantize
from weldnn.passes.quantization.contractions import Product
from weldnn.passes.quantization.encoded import Encoded, Target


class FloatScaling:
    """Multipliers in float32, with ties to even."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.target = target

    @staticmethod
    def steps(real: Any, scale: np.float32) -> Any:
        """What quantising gives, before the zero point and the clamp."""
        return np.rint(np.float32(real) * (np.float32(1) / scale))

    def _scaled(self, tensor: Tensor, multipliers: Any, reach: int, *sources: Encoded) -> Tensor:
        op = Requantize(**self.target.fields(*sources, largest=abs(multipliers) * float(reach)))
        return self.graph.add(op, tensor, self.graph.constant(multipliers, FLOAT32))

    def quantize(self, real: Tensor) -> Tensor | None:
        """What stands for a `Quantize` of real values, if that is not right as it is."""
        return None

    def requantize(self, source: Encoded) -> Tensor:
        return self._scaled(source.tensor, source.scales / self.target.scale, source.reach, source)

    def product(self, product: Product, sums: Tensor, reach: int) -> Tensor:
        return self._scaled(sums, product.unit / self.target.scale, reach)

    def add(self, left: Encoded, right: Encoded, subtract: bool) -> Tensor:
        first, second = left.scales / self.target.scale, right.scales / self.target.scale
        op = QuantizedAdd(
            **self.target.fields(left, right, largest=first * left.reach + second * right.reach)
        )
        multipliers = map(self.graph.constant, (first, -second if subtract else second))
        return self.graph.add(op, left.tensor, right.tensor, *multipliers)

    def multiply(self, left: Encoded, right: Encoded) -> Tensor:
        multiplier = left.scales * right.scales / self.target.scale
        op = QuantizedMultiply(
            **self.target.fields(left, right, largest=multiplier * left.reach * right.reach)
        )
        return self.graph.add(op, left.tensor, right.tensor, self.graph.constant(multiplier))

    def total(self, source: Encoded, sums: Tensor, count: Dim, is_mean: bool) -> Tensor:
        """The sum or the mean of `count` elements, from the sum of their steps."""
        if is_mean:
            return self._mean(source, sums, reshape(self.graph, self.graph.literal([count], INT32), ()))
        return self._scaled(sums, source.scales / self.target.scale, source.reach * as_expr(count).high)

    def average(self, source: Encoded, sums: Tensor, counts: Tensor) -> Tensor:
        """The average pool, from the sum of each window's steps."""
        return self._mean(source, sums, counts)

    def _mean(self, source: Encoded, sums: Tensor, counts: Tensor) -> Tensor:
        graph, ratio = self.graph, float(source.scales) / float(self.target.scale)
        # Known counts go through the same formula, so that pinning a shape changes no result.
        multipliers = graph.add(DivideByCount(), graph.constant(ratio, FLOAT32), counts)
        return graph.add(Requantize(**self.target.fields(largest=ratio * source.reach)), sums, multipliers)


class FixedPointScaling(FloatScaling):
    """Integer multipliers and shifts, found and applied as LiteRT's reference kernels do."""

    @staticmethod
    def steps(real: Any, scale: np.float32) -> Any:
        return round_away(np.float32(real) / scale)

    def _constants(self, *pairs: tuple[Any, Any]) -> list[Tensor]:
        return [self.graph.constant(value, INT64) for pair in pairs for value in pair]

    def _shifted(self, tensor: Tensor, pair: tuple[Any, Any], rounding: str, *sources: Encoded) -> Tensor:
        op = FixedPointRequantize(**self.target.fields(*sources), rounding=rounding)
        return self.graph.add(op, tensor, *self._constants(pair))

    def quantize(self, real: Tensor) -> Tensor:
        target = self.target
        wanted = np.arange(target.low, target.high) + 1 - target.zero_point
        # Start a few floats below each half step, and walk up to the first that rounds to the next step.
        thresholds = ((wanted - 0.5 - np.abs(wanted) * 2.0**-21) * float(target.scale)).astype(np.float32)
        while (short := self.steps(thresholds, target.scale) < wanted).any():
            thresholds[short] = np.nextafter(thresholds[short], np.float32(np.inf))
        op = QuantizeByThresholds(**target.fields(), inverse_scale=1 / float(target.scale))
        return self.graph.add(op, real, self.graph.constant(thresholds))

    def requantize(self, source: Encoded) -> Tensor:
        return self._shifted(
            source.tensor, fixed_multiplier(float(source.scales) / float(self.target.scale)), "twice", source
        )

    def product(self, product: Product, sums: Tensor, reach: int) -> Tensor:
        real = (
            float(product.source.scales)
            * product.weights.scales.astype(np.float64)
            / float(self.target.scale)
        )
        if sums.dtype is not product.dtype:
            # LiteRT's own sum may wrap here, and the fixed-point product has no room for more bits.
            sums = as_type(self.graph, clip(self.graph, sums, INT32.low, INT32.high), INT32)
        if isinstance(product.node.op, MatMul):
            reach = min(reach, product.dtype.high)
            return self._shifted(
                sums, fixed_multiplier(real, 61 - min(max(reach.bit_length(), 9), 46)), "away"
            )
        multiplier, shift = fixed_multiplier(real)
        if sums.dtype is INT64:
            # Wide sums take only the leading 16 bits of the multiplier.
            narrow = np.minimum(multiplier + 2**15 >> 16, 2**15 - 1), np.maximum(shift - 16, 0)
            return self._shifted(sums, narrow, "up")
        return self._shifted(sums, (multiplier, shift), "twice")

    def add(self, left: Encoded, right: Encoded, subtract: bool) -> Tensor:
        # Both sides first go to a common unit, this many bits finer than the coarser of theirs.
        bits = 20 if max(left.tensor.dtype.size, right.tensor.dtype.size) == 1 else 15
        unit = 2 * float(max(left.scales, right.scales))
        pairs = [fixed_multiplier(float(side.scales) / unit) for side in (left, right)]
        pairs = [(multiplier << bits, shift) for multiplier, shift in pairs]
        pairs.append(fixed_multiplier(unit / (2**bits * float(self.target.scale))))
        op = FixedPointAdd(**self.target.fields(left, right), subtract=subtract)
        return self.graph.add(op, left.tensor, right.tensor, *self._constants(*pairs))

    def multiply(self, left: Encoded, right: Encoded) -> Tensor:
        pair = fixed_multiplier(float(left.scales) * float(right.scales) / float(self.target.scale))
        op = FixedPointMultiply(**self.target.fields(left, right))
        return self.graph.add(op, left.tensor, right.tensor, *self._constants(pair))

    def total(self, source: Encoded, sums: Tensor, count: Dim, is_mean: bool) -> Tensor:
        multiplier, shift = map(int, fixed_multiplier(float(source.scales) / float(self.target.scale)))
        if is_mean:
            count = int(count)
            bits = min(count.bit_length() - 1, 62 - shift)
            multiplier, shift = (multiplier << bits) // count, shift + bits
        return self._shifted(sums, (multiplier, shift), "twice")

    def average(self, source: Encoded, sums: Tensor, counts: Tensor) -> Tensor:
        if source.scales != self.target.scale:
            return super().average(source, sums, counts)
        return self.graph.add(
            FixedPointAverage(**self.target.fields(), origin=source.zero_point), sums, counts
        )


SCALINGS = {"float": FloatScaling, "fixed_point": FixedPointScaling}

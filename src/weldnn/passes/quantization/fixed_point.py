"""The methods of `scaling` for `rounding="fixed_point"`, which matches LiteRT's reference kernels.

Each float multiplier becomes an integer multiplier m and a right shift n, with m / 2**n = s / r:

    quantize(sums * s, r)   ->   FixedPointRequantize(sums, m, n)
"""

from __future__ import annotations

from typing import Any

import numpy as np

from weldnn.expr import INT32, INT64, Dim
from weldnn.graph import Tensor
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
from weldnn.ops.matmul import MatMul
from weldnn.passes.quantization.contractions import IntegerLayer
from weldnn.passes.quantization.encodings import QuantizedTensor
from weldnn.passes.quantization.scaling import FloatScaling


class FixedPointScaling(FloatScaling):
    rescales_bias = False

    @staticmethod
    def steps(real: Any, scale: np.float32) -> Any:
        return round_away(np.float32(real) / scale)

    def _constants(self, *pairs: tuple[Any, Any]) -> list[Tensor]:
        return [self.graph.constant(value, INT64) for pair in pairs for value in pair]

    def _rescaled(
        self, tensor: Tensor, pair: tuple[Any, Any], rounding: str, *sources: QuantizedTensor
    ) -> Tensor:
        op = FixedPointRequantize(**self.target.fields(*sources), rounding=rounding)
        return self.graph.add(op, tensor, *self._constants(pair))

    def quantize(self, real: Tensor) -> Tensor:
        target = self.target
        wanted = np.arange(target.low, target.high) + 1 - target.zero_point
        # Start a few floats below each half step, and walk up to the first that rounds to the next step.
        thresholds = ((wanted - 0.5 - np.abs(wanted) * 2.0**-21) * float(target.scale)).astype(np.float32)
        while (too_low := self.steps(thresholds, target.scale) < wanted).any():
            thresholds[too_low] = np.nextafter(thresholds[too_low], np.float32(np.inf))
        op = QuantizeByThresholds(**target.fields(), inverse_scale=1 / float(target.scale))
        return self.graph.add(op, real, self.graph.constant(thresholds))

    def requantize(self, source: QuantizedTensor) -> Tensor:
        pair = fixed_multiplier(float(source.scales) / float(self.target.scale))
        return self._rescaled(source.tensor, pair, "twice", source)

    def contraction(self, layer: IntegerLayer, sums: Tensor, bound: int) -> Tensor:
        real = float(layer.source.scales) * layer.weights.scales.astype(np.float64) / float(self.target.scale)
        if sums.dtype is not layer.dtype:
            # LiteRT's own sum may wrap here, and the fixed-point product has no room for more bits.
            sums = as_type(self.graph, clip(self.graph, sums, INT32.low, INT32.high), INT32)
        if isinstance(layer.node.op, MatMul):
            # LiteRT multiplies in float64 here, so the multiplier gets all the bits that int64 has left.
            bits = 61 - min(max(min(bound, layer.dtype.high).bit_length(), 9), 46)
            return self._rescaled(sums, fixed_multiplier(real, bits), "away")
        multiplier, shift = fixed_multiplier(real)
        if sums.dtype is INT64:
            # Wide sums take only the leading 16 bits of the multiplier.
            narrow = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), np.maximum(shift - 16, 0)
            return self._rescaled(sums, narrow, "up")
        return self._rescaled(sums, (multiplier, shift), "twice")

    def add(self, left: QuantizedTensor, right: QuantizedTensor, subtract: bool) -> Tensor:
        # Both sides first go to a common scale, this many bits finer than the coarser of theirs.
        bits = 20 if max(left.tensor.dtype.size, right.tensor.dtype.size) == 1 else 15
        unit = 2 * float(max(left.scales, right.scales))
        pairs = [fixed_multiplier(float(side.scales) / unit) for side in (left, right)]
        pairs = [(multiplier << bits, shift) for multiplier, shift in pairs]
        pairs.append(fixed_multiplier(unit / (2**bits * float(self.target.scale))))
        op = FixedPointAdd(**self.target.fields(left, right), subtract=subtract)
        return self.graph.add(op, left.tensor, right.tensor, *self._constants(*pairs))

    def multiply(self, left: QuantizedTensor, right: QuantizedTensor) -> Tensor:
        pair = fixed_multiplier(float(left.scales) * float(right.scales) / float(self.target.scale))
        op = FixedPointMultiply(**self.target.fields(left, right))
        return self.graph.add(op, left.tensor, right.tensor, *self._constants(pair))

    def reduction(self, source: QuantizedTensor, sums: Tensor, count: Dim, is_mean: bool) -> Tensor:
        multiplier, shift = map(int, fixed_multiplier(float(source.scales) / float(self.target.scale)))
        if is_mean:
            count = int(count)
            bits = min(count.bit_length() - 1, 62 - shift)
            multiplier, shift = (multiplier << bits) // count, shift + bits
        return self._rescaled(sums, (multiplier, shift), "twice")

    def average(self, source: QuantizedTensor, sums: Tensor, counts: Tensor) -> Tensor:
        if source.scales != self.target.scale:
            return super().average(source, sums, counts)
        op = FixedPointAverage(**self.target.fields(), origin=source.zero_point)
        return self.graph.add(op, sums, counts)

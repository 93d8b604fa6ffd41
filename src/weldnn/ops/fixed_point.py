"""The operators of `rounding="fixed_point"`, which give the same bits as LiteRT's reference kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import INDEX, INT32, INT64, Expr, absolute, cast, constant, load, maximum, select
from weldnn.graph import Index, Operand, Pattern, Tensor, TensorType
from weldnn.ops.elementwise import Pointwise
from weldnn.ops.quantization import Saturating, saturate


def round_away(value: Any) -> Any:
    return np.copysign(np.floor(np.abs(np.float64(value)) + 0.5), value)


def fixed_multiplier(real: Any, bits: int = 31) -> tuple[np.ndarray, np.ndarray]:
    """Multipliers of this many bits and right shifts, with real = multiplier / 2**shift."""
    fraction, exponent = np.frexp(np.float64(real))
    multiplier = round_away(np.ldexp(fraction, bits)).astype(np.int64)
    carry = (abs(multiplier) >> bits).astype(np.int64)
    multiplier, shift = multiplier >> carry, bits - exponent - carry
    # Past these shifts every result is 0, or saturates.
    return np.where(shift > 62, 0, multiplier), np.clip(shift, 0, 62)


def _shift_ties_up(value: Expr, bits: Expr | int) -> Expr:
    return value + (constant(1, INT64) << bits >> 1) >> bits


def _shift_ties_away(value: Expr, bits: Expr) -> Expr:
    return _shift_ties_up(value - cast((value < 0) & (bits > 0), INT64), bits)


def rescale(value: Expr, multiplier: Expr, shift: Expr, rounding: str = "twice") -> Expr:
    """value * multiplier / 2**shift, in int64."""
    product = cast(value, INT64) * multiplier
    if rounding == "twice":
        excess = maximum(shift - 31, 0)
        return _shift_ties_away(_shift_ties_up(product, shift - excess), excess)
    return _shift_ties_away(product, shift) if rounding == "away" else _shift_ties_up(product, shift)


@dataclass(frozen=True, kw_only=True)
class FixedPointRequantize(Saturating, Pointwise):
    """Inputs: integers, then int64 multipliers and right shifts, which broadcast.

    `rounding` says where ties go: "up", "away" from zero, or "twice", which is up for the first 31 bits of
    the shift and away from zero for the rest.
    """

    rounding: str

    def formula(self, *values: Expr) -> Expr:
        (accumulator,) = self.centred(*values)
        return self.clamped(rescale(accumulator, values[1], values[2], self.rounding))


@dataclass(frozen=True, kw_only=True)
class FixedPointAdd(Saturating, Pointwise):
    """Inputs: two quantised tensors, then a multiplier and a shift for each, and for their sum."""

    subtract: bool

    def formula(self, *values: Expr) -> Expr:
        left, right = self.centred(*values)
        left, right = rescale(left, values[2], values[3]), rescale(right, values[4], values[5])
        return self.clamped(rescale(left - right if self.subtract else left + right, values[6], values[7]))


class FixedPointMultiply(Saturating, Pointwise):
    """Inputs: two quantised tensors, a multiplier and a shift."""

    def formula(self, *values: Expr) -> Expr:
        left, right = self.centred(*values)
        return self.clamped(rescale(left * right, values[2], values[3]))


@dataclass(frozen=True, kw_only=True)
class FixedPointAverage(Saturating, Pointwise):
    """Inputs: sums of values less their zero point `origin`, and counts. Ties go away from a stored 0."""

    origin: int

    def formula(self, *values: Expr) -> Expr:
        count = values[1]
        stored = values[0] + count * self.origin
        size = (absolute(stored) + (count >> 1)) // count
        return self.clamped(select(stored < 0, -size, size) - self.origin)


@dataclass(frozen=True, kw_only=True)
class QuantizeByThresholds(Saturating):
    """Inputs: floats, and for each result from `low` to `high`, the least float that gives more.

    LiteRT divides by the scale, but devices divide differently. So a multiplication by the inverse finds
    the nearest threshold, and a comparison with it gives the result of the exact division.
    """

    pattern = Pattern.ELEMENTWISE
    can_narrow_range = False
    inverse_scale: float

    def infer(self, source: Tensor, thresholds: Tensor) -> TensorType:
        return TensorType(source.shape, self.dtype)

    def compute(self, index: Index, source: Operand, thresholds: Operand) -> Expr:
        real = source[index]
        below = saturate(real * self.inverse_scale - 0.5, self.zero_point, self.low, self.high - 1)
        return below + cast(real >= load(thresholds.tensor, cast(below - self.low, INDEX)), INT32)

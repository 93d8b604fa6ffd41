"""Correctly rounded float32 division and square root, for devices whose own are a few ulp off.

OpenCL allows that, and then `floor(82 / 41)` may be 1. The device's result serves as an estimate of the
24-bit mantissa. What the estimate leaves over is small, so 32-bit integers that wrap give it exactly, and it
says how far to move. Zeros, denormals, infinities and NaN keep the device's own result.
"""

from __future__ import annotations

from weldnn.expr import FLOAT32, INT32, Expr, bitcast, cast, round_to_integer, select
from weldnn.expr.arithmetic import apply

_FRACTION_BITS, _BIAS = 23, 127
# The mantissa's leading one, which a float does not store.
_ONE = 1 << _FRACTION_BITS


def _exponent_and_mantissa(value: Expr) -> tuple[Expr, Expr]:
    bits = bitcast(value, INT32)
    return bits >> _FRACTION_BITS & 0xFF, bits & _ONE - 1 | _ONE


def _is_normal(exponent: Expr) -> Expr:
    return (exponent > 0) & (exponent < 0xFF)


def _magnitude_bits(exponent: Expr, mantissa: Expr) -> Expr:
    """The leading one adds 1 to the exponent, or 2 if the mantissa was rounded up to 2**24."""
    return (exponent - 1 << _FRACTION_BITS) + mantissa


def _quick_divide(dividend: Expr, divisor: Expr) -> Expr:
    return apply("quick_divide", FLOAT32, dividend, divisor)


def divide(dividend: Expr, divisor: Expr) -> Expr:
    (top_exponent, top), (bottom_exponent, bottom) = map(_exponent_and_mantissa, (dividend, divisor))
    # Doubling a smaller dividend puts the ratio of the mantissas in [1, 2).
    doublings = cast(top < bottom, INT32)
    top <<= doublings
    exponent = top_exponent - bottom_exponent - doublings + _BIAS
    reciprocal = _quick_divide(cast(1.0, FLOAT32), cast(bottom, FLOAT32))

    def remainder(mantissa: Expr) -> Expr:
        return (top << _FRACTION_BITS) - mantissa * bottom

    mantissa = round_to_integer(cast(top, FLOAT32) * reciprocal * float(_ONE))
    mantissa += round_to_integer(cast(remainder(mantissa), FLOAT32) * reciprocal)
    # It is now at most 1 off. A quotient of floats never lies exactly between two.
    twice = remainder(mantissa) * 2
    mantissa += cast(twice > bottom, INT32) - cast(twice < -bottom, INT32)
    sign = (bitcast(dividend, INT32) ^ bitcast(divisor, INT32)) & INT32.low
    rounded = bitcast(_magnitude_bits(exponent, mantissa) | sign, FLOAT32)
    is_ordinary = _is_normal(top_exponent) & _is_normal(bottom_exponent) & _is_normal(exponent)
    return select(is_ordinary, rounded, _quick_divide(dividend, divisor))


def sqrt(value: Expr) -> Expr:
    exponent, square = _exponent_and_mantissa(value)
    # An odd power of two moves into the mantissa, which then stands for a number in [1, 4).
    square <<= exponent + 1 & 1

    def remainder(mantissa: Expr) -> Expr:
        return (square << _FRACTION_BITS) - mantissa * mantissa

    estimate = apply("quick_sqrt", FLOAT32, cast(square, FLOAT32) * float(_ONE))
    mantissa = round_to_integer(estimate)
    mantissa += round_to_integer(_quick_divide(cast(remainder(mantissa), FLOAT32), estimate * 2.0))
    # The squares of the two nearest ties differ from the mantissa's by 1/4 + mantissa and 1/4 - mantissa.
    left_over = remainder(mantissa)
    mantissa += cast(left_over > mantissa, INT32) - cast(left_over <= -mantissa, INT32)
    rounded = bitcast(_magnitude_bits(exponent + _BIAS >> 1, mantissa), FLOAT32)
    return select(_is_normal(exponent) & (value > 0.0), rounded, apply("quick_sqrt", FLOAT32, value))

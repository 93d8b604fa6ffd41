"""The exponential, the logarithm and powers, expanded into float32 primitives.

The results hold whether or not `multiply_add` rounds between its two steps. The work on a float's fields and
the special cases serve float64 too.
"""

from __future__ import annotations

import math

from weldnn.expr.approximation import bits_of, copy_sign, fit, horner, rounder_of
from weldnn.expr.arithmetic import absolute, bitcast, cast, clamp, equal, floor, multiply_add, select
from weldnn.expr.dtypes import FLOAT32, INT32, DType
from weldnn.expr.node import Expr, constant

_ROUNDER = rounder_of(FLOAT32)
# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH


def _exp_rest(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _exp_near_zero(rest: Expr, unit: float, shifted: Expr, zero_at: int) -> Expr:
    """exp(rest * unit) * 2**n, where `shifted` is `_ROUNDER + n - zero_at`.

    Its low bits become the exponent field of a factor, which is 0 when they are 0 and infinite at 255.
    """
    series = enumerate([1.0, *fit(_exp_rest, -0.35, 0.35, 4)])
    coefficients = [2.0 ** (127 + zero_at) * factor * unit**power for power, factor in series]
    return horner(rest, coefficients) * bitcast(bitcast(shifted, INT32) << 23, FLOAT32)


def exp2(exponent: Expr, zero_at: int) -> Expr:
    """2 ** exponent, or 0 if the exponent rounds to `zero_at`. It must not round to less."""
    rounder = _ROUNDER - zero_at
    shifted = exponent + rounder
    return _exp_near_zero(exponent - (shifted - rounder), math.log(2), shifted, zero_at)


def expand_exp(value: Expr) -> Expr:
    # At these bounds the power of two becomes 0 and infinity.
    value, zero_at = clamp(value, -87.5, 89.5), -126
    shifted = multiply_add(value, 1 / math.log(2), _ROUNDER - zero_at)
    exponent = shifted - (_ROUNDER - zero_at)
    rest = multiply_add(exponent, -_LOG_2_LOW, multiply_add(exponent, -_LOG_2_HIGH, value))
    return _exp_near_zero(rest, 1, shifted, zero_at)


def expand_gradual_exp(value: Expr) -> Expr:
    """The smallest results are computed e**32 times too large, and one multiplication then underflows."""
    is_small = value < -64.0
    result = expand_exp(select(is_small, value + 32.0, value))
    return select(is_small, result * math.exp(-32), result)


def fraction_and_exponent(value: Expr) -> tuple[Expr, Expr]:
    """Floats such that a positive value is fraction * 2**exponent, with the fraction within sqrt(2) of 1.

    A denormal is read from its bits, so it counts even on a device that takes it for zero.
    """
    dtype, point = value.dtype, value.dtype.fraction_bits
    is_denormal = bits_of(value) < 1 << point
    bits = bits_of(select(is_denormal, cast(bits_of(value), dtype), value))
    exponent = bits - bits_of(constant(math.sqrt(0.5), dtype)) >> point
    fraction = bitcast(bits - (exponent << point), dtype)
    exponent = select(is_denormal, exponent - (dtype.largest_exponent - 1 + point), exponent)
    return fraction, cast(cast(exponent, INT32), dtype)


def _is_positive_and_finite(value: Expr) -> Expr:
    bits = bits_of(value)
    return (bits > 0) & (bits < bits_of(constant(math.inf, value.dtype)))


def with_special_logs(value: Expr, result: Expr) -> Expr:
    """A logarithm in any base, given its `result` for a value that is positive and finite."""
    bits = bits_of(value)
    special = select(equal(bits << 1, 0), -math.inf, select(bits > 0, value, math.nan))
    return select(_is_positive_and_finite(value), result, special)


def _log_rest(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def expand_log(value: Expr) -> Expr:
    fraction, exponent = fraction_and_exponent(value)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    result = ratio * horner(ratio * ratio, fit(_log_rest, 0.0, 0.03, 3))
    result = multiply_add(exponent, _LOG_2_HIGH, multiply_add(exponent, _LOG_2_LOW, result))
    return with_special_logs(value, result)


# A power is 2 ** (y * log2(x)), and an error in that product is multiplied by up to 128 on its way to the
# result. So these steps carry a number as the sum of two floats: a `high` part of 12 bits, whose product with
# another is exact, and a small `low` part.


def _high_part(value: Expr) -> Expr:
    return bitcast(bitcast(value, INT32) & -(1 << 12), FLOAT32)


def _log2_tail(square: float) -> float:
    """What follows the first term in the series of log2((1 + r) / (1 - r)), over r**3."""
    return (_log_rest(square) - 2) / square / math.log(2)


def _split_log2(size: Expr) -> tuple[Expr, Expr]:
    """The high and low parts of log2 of a positive, finite value."""
    fraction, exponent = fraction_and_exponent(size)
    above, below = fraction - 1.0, fraction + 1.0
    inverse = 1.0 / below
    ratio_high, below_high = _high_part(above * inverse), _high_part(below)
    below_low = fraction - (below_high - 1.0)
    ratio_low = (above - ratio_high * below_high - ratio_high * below_low) * inverse
    ratio = ratio_high + ratio_low
    square = ratio * ratio
    slope = 2 / math.log(2)
    slope_high = round(slope * 1024) / 1024
    leading = ratio_high * slope_high
    rest = multiply_add(
        ratio * square,
        horner(square, fit(_log2_tail, 0.0, 0.03, 3)),
        multiply_add(ratio_low, slope, ratio_high * (slope - slope_high)),
    )
    high = _high_part(exponent + leading + rest)
    return high, exponent - high + leading + rest


def _exp2_tail(x: float) -> float:
    """What follows the first two terms in the series of 2**x, over x**2."""
    return (math.expm1(x * math.log(2)) - x * math.log(2)) / x**2


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    return bitcast(exponent + dtype.largest_exponent << dtype.fraction_bits, dtype)


def times_power_of_two(value: Expr, exponent: Expr) -> Expr:
    """In two halves, since the whole power of two may be out of range. `exponent` is an integer."""
    half = exponent >> 1
    return value * _power_of_two(half, value.dtype) * _power_of_two(exponent - half, value.dtype)


def _split_exp2(high: Expr, low: Expr) -> Expr:
    """2 ** (high + low), for a sum within ±200. Only the last addition rounds by as much as half a bit."""
    # A multiple of 2**-11 has so few bits that the first two terms of the series add up exactly.
    coarse = high + low + _ROUNDER / 2**11 - _ROUNDER / 2**11
    shifted = coarse + _ROUNDER
    rest_high, rest_low = coarse - (shifted - _ROUNDER), high - coarse + low
    rest = rest_high + rest_low
    tail = multiply_add(
        rest * rest,
        horner(rest, fit(_exp2_tail, -0.501, 0.501, 5)),
        multiply_add(rest_low, math.log(2), rest_high * _LOG_2_LOW),
    )
    result = multiply_add(rest_high, _LOG_2_HIGH, 1.0) + tail
    return times_power_of_two(result, bits_of(shifted) - bits_of(constant(_ROUNDER, FLOAT32)))


def _is_whole(value: Expr) -> Expr:
    return equal(floor(value), value)


def expand_power(base: Expr, exponent: Expr) -> Expr:
    """C's `pow`, exact wherever float32 holds the result."""
    log_high, log_low = _split_log2(absolute(base))
    exponent_high = _high_part(exponent)
    result = _split_exp2(
        exponent_high * log_high, multiply_add(exponent - exponent_high, log_high, exponent * log_low)
    )
    return with_special_powers(base, exponent, log_high, result)


def with_special_powers(base: Expr, exponent: Expr, log2: Expr, result: Expr) -> Expr:
    """C's `pow`, from a rough `log2` of |base| and the `result` for |base|, both right in ordinary cases."""
    size = absolute(base)
    # Far out of range, the result is 0, infinity or NaN.
    estimate = exponent * with_special_logs(size, log2)
    is_in_range = absolute(estimate) < 1.5 * (base.dtype.largest_exponent + 1)
    result = select(is_in_range, result, select(estimate < 0.0, 0.0, absolute(estimate) * math.inf))
    result = select(equal(size, 1.0) & (equal(exponent, exponent) | (base > 0.0)), 1.0, result)
    signed = select(_is_whole(exponent * 0.5), result, copy_sign(result, base))
    real = select((bits_of(base) < 0) & _is_positive_and_finite(size), math.nan, result)
    return select(equal(exponent, 0.0), 1.0, select(_is_whole(exponent), signed, real))

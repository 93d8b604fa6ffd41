"""The elementary functions in float64, each within a few units in the last place.

They use Taylor series, whose coefficients are exact, where float32 uses shorter fitted polynomials. The
results hold whether or not `multiply_add` rounds between its two steps.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from numpy.polynomial.polynomial import polyval

from weldnn.expr import exponentials, trigonometry
from weldnn.expr.approximation import bits_of, copy_sign, fit, float_parts, horner, rounder_of
from weldnn.expr.arithmetic import absolute, apply, bitcast, cast, clamp, minimum, multiply_add, select, table
from weldnn.expr.dtypes import FLOAT64, INDEX, INT32, INT64
from weldnn.expr.node import Expr, constant

_ROUNDER = rounder_of(FLOAT64)
_LOG_2 = Fraction(decimal.Context(prec=40).ln(2))
# ln 2 in two parts. The first has 40 bits, so its product with an exponent is exact.
_LOG_2_HIGH = round(_LOG_2 * 2**40) / 2**40
_LOG_2_LOW = float(_LOG_2 - Fraction(_LOG_2_HIGH))


class _Pair(NamedTuple):
    """A number with about twice the digits of a float64, as the sum of one and a much smaller one."""

    high: Expr
    low: Expr

    @staticmethod
    def of(number: Fraction) -> _Pair:
        return _Pair(constant(number, FLOAT64), constant(number - Fraction(float(number)), FLOAT64))

    def plus(self, smaller: _Pair) -> _Pair:
        total = _sum(self.high, smaller.high)
        return _sum(total.high, total.low + self.low + smaller.low)

    def times(self, other: _Pair) -> _Pair:
        high, low = _product(self.high, other.high)
        return _Pair(high, multiply_add(self.high, other.low, multiply_add(self.low, other.high, low)))


def _sum(larger: Expr, smaller: Expr) -> _Pair:
    """The rounded sum, and what rounding lost. `larger` may also be zero."""
    total = larger + smaller
    return _Pair(total, larger - total + smaller)


def _product(left: Expr, right: Expr) -> _Pair:
    """The rounded product, and what rounding lost, from halves whose products need no rounding (Dekker)."""
    left_high, right_high = (bitcast(bits_of(value) & -(1 << 27), FLOAT64) for value in (left, right))
    left_low, right_low, product = left - left_high, right - right_high, left * right
    lost = left_high * right_high - product + left_high * right_low + left_low * right_high
    return _Pair(product, lost + left_low * right_low)


def _exp_of_pair(value: _Pair) -> Expr:
    """For a value within ±1400. Only the last addition rounds by as much as half a bit."""
    shifted = multiply_add(value.high, 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest_high = multiply_add(exponent, -_LOG_2_HIGH, value.high)
    rest_low = multiply_add(exponent, -_LOG_2_LOW, value.low)
    rest = rest_high + rest_low
    series = horner(rest, [1 / math.factorial(power) for power in range(2, 14)])
    leading = _sum(constant(1, FLOAT64), rest_high)
    result = leading.high + multiply_add(rest * rest, series, leading.low + rest_low)
    return exponentials.times_power_of_two(result, bits_of(shifted) - bits_of(constant(_ROUNDER, FLOAT64)))


def _exp(value: Expr) -> Expr:
    # At these bounds the result is 0 and infinity.
    return _exp_of_pair(_Pair(clamp(value, -746.0, 710.0), constant(0, FLOAT64)))


def _atanh_series(square: Expr, first: int) -> Expr:
    """The terms of atanh(r) / r from the `first` on, over that one's power of r. `square` is below 0.03."""
    return horner(square, [1 / (2 * term + 1) for term in range(first, first + 10)])


def _log(value: Expr) -> Expr:
    fraction, exponent = exponentials.fraction_and_exponent(value)
    above = fraction - 1.0
    ratio = above / (fraction + 1.0)
    square = ratio * ratio
    # The logarithm is 2 * atanh(ratio). Its first term is written as above - ratio * above, to lead exactly.
    rest = ratio * multiply_add(square * 2.0, _atanh_series(square, 1), -above)
    result = multiply_add(exponent, _LOG_2_HIGH, above + multiply_add(exponent, _LOG_2_LOW, rest))
    return exponentials.with_special_logs(value, result)


def _log_as_pair(size: Expr) -> _Pair:
    """To about 68 bits, for a positive, finite value."""
    fraction, exponent = exponentials.fraction_and_exponent(size)
    above, below = fraction - 1.0, _sum(constant(1, FLOAT64), fraction)
    estimate = above / below.high
    covered = _product(estimate, below.high)
    ratio = _Pair(estimate, (above - covered.high - covered.low - estimate * below.low) / below.high)
    square = ratio.times(ratio)
    series = _Pair(_atanh_series(square.high, 3), constant(0, FLOAT64))
    for divisor in (5, 3, 1):
        series = _Pair.of(Fraction(1, divisor)).plus(series.times(square))
    atanh = series.times(ratio)
    return _Pair(exponent * _LOG_2_HIGH, exponent * _LOG_2_LOW).plus(_Pair(atanh.high * 2.0, atanh.low * 2.0))


def _power(base: Expr, exponent: Expr) -> Expr:
    """exp(y * log(x)), in pairs, since an error in that product grows up to 745 times on its way out."""
    logarithm = _log_as_pair(absolute(base))
    result = _exp_of_pair(logarithm.times(_Pair(exponent, constant(0, FLOAT64))))
    return exponentials.with_special_powers(base, exponent, logarithm.high * (1 / math.log(2)), result)


# The reduction of a large angle multiplies long integers, in limbs so short that an int64 holds their sums.
_LIMB_BITS = 27
_LIMB_MASK = (1 << _LIMB_BITS) - 1
# Five limbs of the product are exact: room for 53 bits after the 64 zeros that the rest may start with.
_LIMBS = 7


@functools.cache
def _limbs_of_a_turn() -> list[int]:
    """For each exponent field, the first limb of the fraction of a turn that the float's last bit is worth.

    The entry `_LIMB_BITS` places further on is the next limb.
    """
    count = 2048 + _LIMBS * _LIMB_BITS
    most = math.floor(2 ** (count - 1075 + _LIMB_BITS) / (2 * trigonometry.exact_pi()))
    return [most >> count - exponent & _LIMB_MASK for exponent in range(count)]


def _reduce_angle(angle: Expr, phase: Expr) -> Expr:
    """Payne and Hanek's reduction: the angle's digits times the fraction of a turn that each is worth."""
    digits, exponent = float_parts(angle)
    digits = select(angle < 0.0, -digits, digits)
    place = cast(exponent, INDEX)
    worth = [cast(table(_limbs_of_a_turn(), INT32, place + _LIMB_BITS * at), INT64) for at in range(_LIMBS)]
    column, limbs = constant(0, INT64), list[Expr]()
    for at in reversed(range(_LIMBS - 1)):
        column = (
            (column >> _LIMB_BITS)
            + (digits & _LIMB_MASK) * worth[at]
            + (digits >> _LIMB_BITS) * worth[at + 1]
        )
        limbs.insert(0, cast(cast(column & _LIMB_MASK, INT32), FLOAT64))
    half_turn = 1 << _LIMB_BITS - 1
    # With a quarter turn more, the bit for half a turn gives the sign, and those below it the angle.
    leading = cast(column, INT32) + cast(phase * float(half_turn), INT32) + half_turn // 2
    turns = cast((leading & half_turn - 1) - half_turn // 2, FLOAT64)
    for at, limb in enumerate(limbs[1:], 1):
        turns = multiply_add(limb, 2.0 ** (-_LIMB_BITS * at), turns)
    rest = turns * (math.pi / half_turn)
    # The difference is 0, or NaN for an infinite angle.
    return select((leading & half_turn) > 0, -rest, rest) + (angle - angle)


def _sine(angle: Expr, phase: float) -> Expr:
    reduced = trigonometry.reduced_angle(angle, phase)
    square = reduced * reduced
    series = horner(square, [(-1) ** term / math.factorial(2 * term + 1) for term in range(1, 11)])
    return copy_sign(minimum(absolute(multiply_add(reduced * square, series, reduced)), 1.0), reduced)


def _atan(value: Expr) -> Expr:
    """The nearest multiple of 45 degrees, plus a series in the tangent of what is left."""
    size = absolute(value)
    is_steep, is_flat = size > math.sqrt(2) + 1, size < math.sqrt(2) - 1
    rise = select(is_steep, -1.0, select(is_flat, size, size - 1.0))
    ratio = rise / select(is_steep, size, select(is_flat, 1.0, size + 1.0))
    square = ratio * ratio
    series = horner(square, [(-1) ** term / (2 * term + 1) for term in range(1, 21)])
    start = select(is_steep, math.pi / 2, select(is_flat, 0.0, constant(math.pi / 4, FLOAT64)))
    return copy_sign(start + multiply_add(ratio * square, series, ratio), value)


def _scaled_erfc(place: float) -> float:
    """erfc(x) * exp(x**2), where a `place` from -1 to 1 stands for an x from 1 to 6."""
    x = (26 + 10 * place) / (11 - 5 * place)
    return math.erfc(x) * math.exp(x * x)


@functools.cache
def _scaled_erfc_polynomial() -> list[float]:
    """A fit has rounding noise of its own in the last four bits, which a fit of its error takes out."""
    rough = fit(_scaled_erfc, -1.0, 1.0, 15)
    errors = fit(lambda place: _scaled_erfc(place) - float(polyval(place, rough)), -1.0, 1.0, 15)
    return [first + second for first, second in zip(rough, errors)]


def erf(value: Expr) -> Expr:
    # From 6 on, the result rounds to 1.
    size = minimum(absolute(value), 6.0)
    square = size * size
    series = [(-1) ** n * 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    near_zero = multiply_add(size, horner(square, [series[0] - 1, *series[1:]]), size)
    scaled = horner((size * 11.0 - 26.0) / (size * 5.0 + 10.0), _scaled_erfc_polynomial())
    return copy_sign(select(size < 1.0, near_zero, 1.0 - apply("exp", FLOAT64, -square) * scaled), value)


# Those of `functions.EXPANSIONS` that are written for float32 alone.
EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "gradual_exp": _exp,
    "log": _log,
    "power": _power,
    "sin": lambda value: _sine(value, 0.0),
    "cos": lambda value: _sine(value, 0.5),
    "reduce_angle": _reduce_angle,
    "atan": _atan,
}

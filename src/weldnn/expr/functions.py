"""Elementary functions, and their expansions into primitives for devices that have no maths library."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from weldnn.expr.arithmetic import (
    absolute,
    apply,
    bitcast,
    cast,
    clamp,
    equal,
    floor,
    maximum,
    minimum,
    multiply_add,
    round_even,
    select,
    sqrt,
)
from weldnn.expr.dtypes import FLOAT32, INT32
from weldnn.expr.node import Expr, constant

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LOG_2_HIGH = 355 / 512
_LOG_2_LOW = math.log(2) - _LOG_2_HIGH
# Adding this rounds to a whole number n and leaves n + 126 in the low bits: the exponent field of 2**(n - 1).
_ROUNDER = 1.5 * 2**23 + 126


def exp(value: Expr) -> Expr:
    return apply("exp", FLOAT32, value)


def log(value: Expr) -> Expr:
    return apply("log", FLOAT32, value)


def tanh(value: Expr) -> Expr:
    return apply("tanh", FLOAT32, value)


def sin(value: Expr) -> Expr:
    return apply("sin", FLOAT32, value)


def cos(value: Expr) -> Expr:
    return apply("cos", FLOAT32, value)


def atan(value: Expr) -> Expr:
    return apply("atan", FLOAT32, value)


def log1p(value: Expr) -> Expr:
    """log(1 + x), without losing a small x in the sum."""
    series = value * _horner(value, [1.0, -1 / 2, 1 / 3, -1 / 4, 1 / 5])
    return select(absolute(value) < 0.05, series, log(value + 1.0))


def expm1(value: Expr) -> Expr:
    """exp(x) - 1, without losing a small x in the difference."""
    series = value * _horner(value, [1.0, 1 / 2, 1 / 6, 1 / 24])
    return select(absolute(value) < 0.05, series, exp(value) - 1.0)


def sigmoid(value: Expr) -> Expr:
    return 1.0 / (exp(-value) + 1.0)


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent == 0.5:
        return sqrt(base)
    if exponent.is_constant and exponent.low in (-2, -1, 1, 2, 3, 4):
        result = functools.reduce(Expr.__mul__, [base] * int(abs(exponent.low)))
        return result if exponent.low > 0 else 1.0 / result
    return apply("power", FLOAT32, base, exponent)


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude`, which is not negative, with the sign of `sign`."""
    return bitcast(bitcast(magnitude, INT32) | bitcast(sign, INT32) & INT32.low, FLOAT32)


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A polynomial through the Chebyshev points, which is within a bit of the best one."""
    fitted = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(value) for value in fitted.convert(kind=Polynomial).coef]


def _horner(value: Expr, coefficients: list[float]) -> Expr:
    result = constant(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, value, coefficient)
    return result


def _exp_rest(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _exp_near_zero(rest: Expr, unit: float, shifted: Expr) -> Expr:
    """exp(rest * unit) times the power of two in `shifted`, which is `_ROUNDER` plus its exponent."""
    coefficients = [
        2 * factor * unit**power for power, factor in enumerate([1.0, *_fit(_exp_rest, -0.35, 0.35, 4)])
    ]
    return _horner(rest, coefficients) * bitcast(bitcast(shifted, INT32) << 23, FLOAT32)


def _exp(value: Expr) -> Expr:
    # At these bounds the power of two becomes 0 and infinity.
    value = clamp(value, -87.5, 89.5)
    shifted = multiply_add(value, 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    return _exp_near_zero(
        multiply_add(exponent, -_LOG_2_LOW, multiply_add(exponent, -_LOG_2_HIGH, value)), 1, shifted
    )


@functools.cache
def _normal_tail() -> list[float]:
    """log2 of the normal distribution's tail from 0 to 6, fitted most closely where the tail is largest."""
    points = np.linspace(0, 6, 200)
    tails = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in points])
    return [
        float(value) for value in Polynomial.fit(points, np.log2(tails), 7, w=tails + 1e-7).convert().coef
    ]


def gelu(value: Expr) -> Expr:
    """x times the normal distribution function, in half the instructions of going through `erf`."""
    size = minimum(absolute(value), 6.0)
    exponent = _horner(size, _normal_tail())
    shifted = exponent + _ROUNDER
    tail = _exp_near_zero(exponent - (shifted - _ROUNDER), math.log(2), shifted)
    return maximum(value, 0.0) - size * tail


def _log_rest(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def _log(value: Expr) -> Expr:
    bits = bitcast(value, INT32)
    exponent = bits - bitcast(constant(math.sqrt(0.5), FLOAT32), INT32) >> 23
    fraction = bitcast(bits - (exponent << 23), FLOAT32)
    ratio = (fraction - 1.0) / (fraction + 1.0)
    result = ratio * _horner(ratio * ratio, _fit(_log_rest, 0.0, 0.03, 3))
    scale = cast(exponent, FLOAT32)
    result = multiply_add(scale, _LOG_2_HIGH, multiply_add(scale, _LOG_2_LOW, result))
    special = select(equal(value, 0.0), -math.inf, select(value > 0.0, value, math.nan))
    return select((value > 0.0) & (value < math.inf), result, special)


def _tanh_rest(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def _tanh(value: Expr) -> Expr:
    size = absolute(value)
    near_zero = size * _horner(size * size, _fit(_tanh_rest, 0.0, 0.25, 4))
    return copy_sign(absolute(select(size < 0.5, near_zero, 1.0 - 2.0 / (exp(size * 2.0) + 1.0))), value)


def _erf_rest(x: float) -> float:
    return math.log2(math.erfc(x)) / x


def _erf_small(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def erf(value: Expr) -> Expr:
    size = minimum(absolute(value), 4.0)
    near_zero = size * _horner(size * size, _fit(_erf_small, 0.0, 0.0625, 2))
    far = 1.0 - exp(size * _horner(size, [c * math.log(2) for c in _fit(_erf_rest, 0.25, 4.0, 8)]))
    return copy_sign(select(size < 0.25, near_zero, far), value)


def _sin_rest(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _sine(value: Expr, phase: float) -> Expr:
    """sin(value + phase * pi), with pi taken off in four short parts, each product exact up to about 1e4."""
    turns = round_even(value * (1 / math.pi) + phase)
    rest, remaining = value, math.pi
    for bits in (8, 19, 30, 60):
        part = math.ldexp(math.floor(math.ldexp(remaining, bits)), -bits)
        rest, remaining = multiply_add(turns - phase, -part, rest), remaining - part
    result = clamp(rest * _horner(rest * rest, _fit(_sin_rest, 0.0, 2.6, 5)), -1.0, 1.0)
    return select(_is_odd(turns), -result, result)


def _is_odd(whole: Expr) -> Expr:
    return ~equal(floor(whole * 0.5) * 2.0, whole)


def _atan_rest(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan(value: Expr) -> Expr:
    size = absolute(value)
    ratio = select(size > 1.0, 1.0 / size, size)
    angle = ratio * _horner(ratio * ratio, _fit(_atan_rest, 0.0, 1.0, 9))
    return copy_sign(select(size > 1.0, math.pi / 2 - angle, angle), value)


def _power(base: Expr, exponent: Expr) -> Expr:
    size = select(equal(absolute(base), 1.0), 1.0, exp(exponent * log(absolute(base))))
    whole = select(_is_odd(exponent), copy_sign(size, base), size)
    fractional = select((base < 0.0) & (base > -math.inf), math.nan, size)
    return select(equal(exponent, 0.0), 1.0, select(equal(floor(exponent), exponent), whole, fractional))


def _round(value: Expr) -> Expr:
    size = absolute(value)
    return select(size < 8388608.0, copy_sign(size + 8388608.0 - 8388608.0, value), value)


def _floor(value: Expr) -> Expr:
    nearest = round_even(value)
    return select(value < nearest, nearest - 1.0, nearest)


# A writer that has no instruction for one of these renders the expansion in its place.
EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sin": lambda value: _sine(value, 0.0),
    "cos": lambda value: _sine(value, 0.5),
    "atan": _atan,
    "power": _power,
    "round": _round,
    "floor": _floor,
    "round_to_integer": lambda value: cast(round_even(value), INT32),
}

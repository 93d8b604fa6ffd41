"""What the elementary functions are built from: fitted polynomials, and the fields of a float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from weldnn.expr.arithmetic import bitcast, cast, maximum, multiply_add
from weldnn.expr.dtypes import FLOAT32, INT32, INT64
from weldnn.expr.node import Expr, constant

# Adding this to a float below 2**22 rounds it to a whole number, which then lies in the sum's lowest bits.
ROUNDER = 1.5 * 2**23
# Floats below this are denormal.
SMALLEST_NORMAL = 2.0**-126


@functools.cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A polynomial through the Chebyshev points, which is within a bit of the best one."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(value) for value in fitted.convert(kind=np.polynomial.Polynomial).coef]


def horner(value: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, lowest power first."""
    result = constant(coefficients[-1], FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, value, coefficient)
    return result


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude`, which is not negative, with the sign of `sign`."""
    return bitcast(bitcast(magnitude, INT32) | bitcast(sign, INT32) & INT32.low, FLOAT32)


def float_parts(value: Expr) -> tuple[Expr, Expr]:
    """An int64 and an int32 such that |value| = digits * 2 ** (exponent - 150)."""
    bits = bitcast(value, INT32) & INT32.high
    exponent = maximum(bits >> 23, 1)
    return cast(bits - (exponent - 1 << 23), INT64), exponent

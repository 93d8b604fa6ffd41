"""What the elementary functions are built from: fitted polynomials, and the fields of a float."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from weldnn.expr.arithmetic import bitcast, cast, maximum, multiply_add
from weldnn.expr.dtypes import FLOAT32, INT64, DType
from weldnn.expr.node import Expr, constant

# A float32 below this is denormal.
SMALLEST_NORMAL = FLOAT32.smallest_normal


def rounder_of(dtype: DType) -> float:
    """Adding this rounds a much smaller float to a whole number, which lies in the sum's lowest bits."""
    return 1.5 * 2**dtype.fraction_bits


@functools.cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """A polynomial through the Chebyshev points, which is within a bit of the best one."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(value) for value in fitted.convert(kind=np.polynomial.Polynomial).coef]


def horner(value: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, lowest power first."""
    result = constant(coefficients[-1], value.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, value, coefficient)
    return result


def bits_of(value: Expr) -> Expr:
    """A float's bits as a signed integer, which is negative if the sign bit is set."""
    return bitcast(value, value.dtype.signed)


def copy_sign(magnitude: Expr, sign: Expr) -> Expr:
    """`magnitude`, which is not negative, with the sign of `sign`."""
    return bitcast(bits_of(magnitude) | bits_of(sign) & sign.dtype.signed.low, magnitude.dtype)


def float_parts(value: Expr) -> tuple[Expr, Expr]:
    """The digits as an int64, and the exponent field, which counts as 1 for a denormal.

    |value| is digits * 2 ** (exponent - 150) for a float32, and 1075 takes the place of 150 for a float64.
    """
    bits, point = bits_of(value) & value.dtype.signed.high, value.dtype.fraction_bits
    exponent = maximum(bits >> point, 1)
    return cast(bits - (exponent - 1 << point), INT64), exponent

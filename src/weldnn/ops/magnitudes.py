"""Sums of squares and variances that are right over the whole range of a float type.

Each is first computed by its plain formula. In the rare case where that overflowed, underflowed or cancelled,
it is computed again from values times a `scale`, which is a power of two and otherwise 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from weldnn.expr import (
    FLOAT32,
    FLOAT64,
    DType,
    Expr,
    absolute,
    constant,
    multiply_add,
    rarely_each,
    select,
    sqrt,
)

# Takes a function of one element, and gives its sum or its mean over a set of elements.
Summation: TypeAlias = Callable[[Callable[[Expr], Expr]], Expr]

# Above the first a sum is about to overflow. Below the second, terms that underflowed may have counted.
_LARGE_SUM = {FLOAT32: 2.0**100, FLOAT64: 2.0**996}
_SMALL_SUM = {FLOAT32: 2.0**-90, FLOAT64: 2.0**-957}
# With these, 2**29 squares of the largest float have a finite sum, and the smallest has a normal square.
_SHRINK = {FLOAT32: 2.0**-80, FLOAT64: 2.0**-528}
_GROW = {FLOAT32: 2.0**90, FLOAT64: 2.0**570}
# In standard deviations. The rounding error of a larger mean would show in the normalised values.
_LARGEST_MEAN = 32.0


def _is_large(total: Expr) -> Expr:
    # A sum that overflowed in both directions is NaN.
    return ~(total < _LARGE_SUM[total.dtype])


def _is_small(total: Expr, least: float) -> Expr | bool:
    """Whether underflow may have spoiled a sum, and the epsilon `least` is too small to hide that."""
    return least < _SMALL_SUM[total.dtype] and total < _SMALL_SUM[total.dtype]


def _scale(is_large: Expr, is_small: Expr | bool, dtype: DType) -> Expr:
    return select(is_large, _SHRINK[dtype], select(is_small, _GROW[dtype], constant(1, dtype)))


def scaled_sum(
    total: Summation, finish: Callable[[Expr, Expr], Sequence[Expr]], power: int = 2, least: float = 0.0
) -> list[Expr]:
    """`finish(scale, sum)` for the sum of |x * scale| ** power, where the power is 1 or 2.

    `least` is the epsilon that will be added to the sum. A sum far below that need not be accurate.
    """

    def term(value: Expr) -> Expr:
        return value * value if power == 2 else absolute(value)

    plain = total(term)
    is_large, is_small = _is_large(plain), _is_small(plain, least)
    scale = _scale(is_large, is_small, plain.dtype)
    rare = finish(scale, total(lambda value: term(value * scale)))
    return rarely_each(is_large | is_small, rare, finish(constant(1, plain.dtype), plain))


def root_of_squares(total: Summation) -> Expr:
    """The square root of the total of squares."""
    return scaled_sum(total, lambda scale, squares: [sqrt(squares) / scale])[0]


def scaled_epsilon(epsilon: float, scale: Expr) -> Expr:
    """`epsilon * scale**2`, except that a positive epsilon never underflows to 0."""
    dtype = scale.dtype
    shrunk = max(epsilon * _SHRINK[dtype] * _SHRINK[dtype], dtype.smallest_normal) if epsilon > 0 else 0.0
    grown = epsilon * _GROW[dtype] * _GROW[dtype]
    return select(scale < 1.0, shrunk, select(scale > 1.0, grown, constant(epsilon, dtype)))


def inverse_deviation(variance: Expr, epsilon: float, scale: Expr) -> Expr:
    """1 / sqrt(variance + epsilon), given the variance of values times `scale`."""
    return 1.0 / sqrt(variance + scaled_epsilon(epsilon, scale))


class Standardizer(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon), as (x * scale + shift) * factor + offset."""

    scale: Expr
    shift: Expr
    factor: Expr
    offset: Expr

    def __call__(self, value: Expr) -> Expr:
        return multiply_add(multiply_add(value, self.scale, self.shift), self.factor, self.offset)


def standardizer(
    average: Summation, mean: Expr, variance: Expr, epsilon: float, sample: Expr
) -> Standardizer:
    """`mean` and `variance` come from their plain formulas. `sample` is any one of the elements."""
    spread = variance + epsilon
    # Elements of an ordinary size that vary so little are all equal, and growing them could overflow.
    is_large, is_small = _is_large(spread), (absolute(mean) < 1.0) & _is_small(spread, epsilon)
    is_rare = is_large | is_small | (mean * mean > spread * _LARGEST_MEAN**2)
    scale, one = _scale(is_large, is_small, mean.dtype), constant(1, mean.dtype)
    # The mean becomes the sum of two floats: an estimate, and the mean of what is left after it.
    estimate = select(absolute(mean) < math.inf, mean, sample) * scale
    correction = average(lambda value: value * scale - estimate)

    def square(value: Expr) -> Expr:
        deviation = value * scale - estimate - correction
        return deviation * deviation

    factor = inverse_deviation(average(square), epsilon, scale)
    # As much of the correction as fits goes into the shift, so that equal elements give exactly 0.
    centre = estimate + correction
    rare = scale, -centre, factor, (centre - estimate - correction) * factor
    usual = one, -mean, inverse_deviation(variance, epsilon, one), constant(0, mean.dtype)
    return Standardizer(*rarely_each(is_rare, rare, usual))

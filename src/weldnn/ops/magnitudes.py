"""Sums of squares and variances that are right over the whole float32 range.

Each is first computed by its plain formula. In the rare case where that overflowed, underflowed or cancelled,
it is computed again from values times a `scale`, which is a power of two and otherwise 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from weldnn.expr import (
    FLOAT32,
    SMALLEST_NORMAL,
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
_LARGE_SUM, _SMALL_SUM = 2.0**100, 2.0**-90
# With these, 2**29 squares of the largest float have a finite sum, and the smallest has a normal square.
_SHRINK, _GROW = 2.0**-80, 2.0**90
# In standard deviations. The rounding error of a larger mean would show in the normalised values.
_LARGEST_MEAN = 32.0
_ONE = constant(1, FLOAT32)


def _is_large(total: Expr) -> Expr:
    # A sum that overflowed in both directions is NaN.
    return ~(total < _LARGE_SUM)


def _is_small(total: Expr, least: float) -> Expr | bool:
    """Whether underflow may have spoiled a sum, and the epsilon `least` is too small to hide that."""
    return least < _SMALL_SUM and total < _SMALL_SUM


def _scale(is_large: Expr, is_small: Expr | bool) -> Expr:
    return select(is_large, _SHRINK, select(is_small, _GROW, 1.0))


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
    scale = _scale(is_large, is_small)
    rare = finish(scale, total(lambda value: term(value * scale)))
    return rarely_each(is_large | is_small, rare, finish(_ONE, plain))


def root_of_squares(total: Summation) -> Expr:
    """The square root of the total of squares."""
    return scaled_sum(total, lambda scale, squares: [sqrt(squares) / scale])[0]


def scaled_epsilon(epsilon: float, scale: Expr) -> Expr:
    """`epsilon * scale**2`, except that a positive epsilon never underflows to 0."""
    shrunk = max(epsilon * _SHRINK**2, SMALLEST_NORMAL) if epsilon > 0 else 0.0
    return select(scale < 1.0, shrunk, select(scale > 1.0, epsilon * _GROW**2, float(epsilon)))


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
    scale = _scale(is_large, is_small)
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
    usual = _ONE, -mean, inverse_deviation(variance, epsilon, _ONE), constant(0, FLOAT32)
    return Standardizer(*rarely_each(is_rare, rare, usual))

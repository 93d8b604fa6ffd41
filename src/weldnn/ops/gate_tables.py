"""The 16-bit sigmoid and tanh of integer LSTMs, as tables over every int16.

The format defines them by gemmlowp's fixed-point routines, which are several steps off the true functions. A
recurrence would add those differences up, so the tables repeat the routines step by step. Below, Qn is
a 16-bit number with n bits before the point.
"""

from __future__ import annotations

import functools
import math

import numpy as np

_ONE = 32767


def _fixed(real: float, whole_bits: int = 0) -> int:
    return round(real * 2 ** (15 - whole_bits))


def _saturated(value: np.ndarray) -> np.ndarray:
    return np.clip(value, -_ONE - 1, _ONE)


def _product(left: np.ndarray | int, right: np.ndarray | int) -> np.ndarray:
    """Qm times Qn, as Q(m + n)."""
    return _saturated(np.multiply(left, right) + (1 << 14) >> 15)


def _halved(value: np.ndarray, times: int) -> np.ndarray:
    return value + (1 << times - 1) - (value < 0) >> times


def _exp_of_negative(size: np.ndarray, whole_bits: int) -> np.ndarray:
    """exp(-size) as Q0: a series for the last quarter, times a constant for each bit above it."""
    fraction_bits = 15 - whole_bits
    quarter = 1 << fraction_bits - 2
    last = (-size & quarter - 1) - quarter
    x = _saturated(last << whole_bits) + _fixed(1 / 8)
    square = _product(x, x)
    higher = _halved(_product(square, square), 2) + _product(square, x)
    series = x + _halved(_product(higher, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = _saturated(centre + _product(centre, series))
    for bit in range(-2, whole_bits):
        is_set = last + size >> fraction_bits + bit & 1
        result = np.where(is_set, _product(result, _fixed(math.exp(-(2.0**bit)))), result)
    return result


def _two_over_one_plus(value: np.ndarray) -> np.ndarray:
    """2 / (1 + value) from Q0 to Q2, by three steps of Newton's method."""
    half = value + _ONE + 1 >> 1
    estimate = _fixed(48 / 17, 2) + _product(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + _saturated(_product(estimate, _fixed(1, 2) - _product(half, estimate)) << 2)
    return estimate


def _every_int16() -> np.ndarray:
    return np.arange(-_ONE - 1, _ONE + 1, dtype=np.int32)


@functools.cache
def sigmoid_table() -> np.ndarray:
    """From Q3 to Q0. The first entry is for the lowest input."""
    value = _every_int16()
    upper = _saturated(_two_over_one_plus(_exp_of_negative(np.abs(value), 3)) << 1)
    return np.select([value > 0, value < 0], [upper, _ONE - upper], _fixed(1 / 2)).astype(np.int16)


@functools.cache
def tanh_table(whole_bits: int) -> np.ndarray:
    """From Q`whole_bits` to Q0. The first entry is for the lowest input."""
    value = _every_int16()
    # One more bit before the point doubles the argument.
    size = _saturated(_two_over_one_plus(_exp_of_negative(np.abs(value), whole_bits + 1)) - _fixed(1, 2) << 2)
    return (np.sign(value) * size).astype(np.int16)

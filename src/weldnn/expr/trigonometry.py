"""The sine, the cosine and the arctangent, expanded into float32 primitives."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from weldnn.expr.approximation import bits_of, copy_sign, fit, float_parts, horner, rounder_of
from weldnn.expr.arithmetic import absolute, apply, bitcast, cast, clamp, multiply_add, rarely, select, table
from weldnn.expr.dtypes import FLOAT32, INDEX, INT64, DType
from weldnn.expr.node import Expr, constant

# Up to here, the number of half turns has 16 bits at most.
_LARGEST_SHORT_ANGLE = 1e5


@functools.cache
def exact_pi() -> Fraction:
    """Pi to 1,300 bits, which finds the largest float64's place in its last turn, by Euler's series."""
    unit = 1 << 1320
    term, total, count = 2 * unit, 0, 0
    while term:
        total, count = total + term, count + 1
        term = term * count // (2 * count + 1)
    return Fraction(total, unit)


@functools.cache
def _parts_of_pi(dtype: DType) -> list[float]:
    """Floats that add up to pi. All but the last are so short that their products with 16 bits are exact."""
    parts, remaining = [], exact_pi()
    for _ in range(4 if dtype is FLOAT32 else 3):
        unit = Fraction(2) ** (math.frexp(remaining)[1] - (dtype.fraction_bits + 1 - 16))
        parts.append(float(remaining // unit * unit))
        remaining %= unit
    return [*parts, float(remaining)]


def _reduce_short_angle(angle: Expr, phase: float) -> Expr:
    """Cody and Waite's reduction: whole half turns come off, one part of pi at a time."""
    dtype, rounder = angle.dtype, rounder_of(angle.dtype)
    shifted = (
        multiply_add(angle, 1 / math.pi, phase) + rounder
        if phase
        else multiply_add(angle, 1 / math.pi, rounder)
    )
    half_turns = shifted - rounder - phase
    for part in _parts_of_pi(dtype):
        angle = multiply_add(half_turns, -part, angle)
    # An odd number of half turns flips the sign.
    return bitcast(bits_of(angle) ^ bits_of(shifted) << dtype.bits - 1, dtype)


@functools.cache
def _turns_of_a_digit() -> tuple[list[int], list[int]]:
    """For each exponent of a float32, the fraction of a turn that its last bit is worth.

    The first list has 64 bits of each, as an int64, and the second the next 32.
    """
    most = math.floor(2 ** (255 - 150 + 96) / (2 * exact_pi()))
    fractions = [most >> 255 - exponent for exponent in range(256)]
    return [constant(bits >> 32, INT64).low for bits in fractions], [bits % 2**32 for bits in fractions]


def expand_reduce_angle(angle: Expr, phase: Expr) -> Expr:
    """Payne and Hanek's reduction, for an angle of any size.

    The angle becomes an int64 in which a turn is 2**64, so whole turns vanish as the product wraps around.
    """
    digits, exponent = float_parts(angle)
    high, low = (table(entries, INT64, cast(exponent, INDEX)) for entries in _turns_of_a_digit())
    turn = digits * high + (digits * low >> 32)
    turn = select(angle < 0.0, -turn, turn) + cast(phase * 2.0**63, INT64)
    rest = cast(turn << 1, FLOAT32) * (math.pi / 2**64)
    # The difference is 0, or NaN for an infinite angle.
    return select(turn + 2**62 < 0, -rest, rest) + (angle - angle)


def _sin_rest(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def reduced_angle(angle: Expr, phase: float) -> Expr:
    """An angle within about a quarter turn of zero that has the same sine as angle + phase * pi."""
    return rarely(
        absolute(angle) > _LARGEST_SHORT_ANGLE,
        apply("reduce_angle", angle.dtype, angle, constant(phase, angle.dtype)),
        _reduce_short_angle(angle, phase),
    )


def expand_sine(angle: Expr, phase: float) -> Expr:
    """sin(angle + phase * pi)."""
    reduced = reduced_angle(angle, phase)
    return clamp(reduced * horner(reduced * reduced, fit(_sin_rest, 0.0, 2.6, 5)), -1.0, 1.0)


def _atan_rest(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def expand_atan(value: Expr) -> Expr:
    size = absolute(value)
    ratio = select(size > 1.0, 1.0 / size, size)
    angle = ratio * horner(ratio * ratio, fit(_atan_rest, 0.0, 1.0, 9))
    return copy_sign(select(size > 1.0, math.pi / 2 - angle, angle), value)

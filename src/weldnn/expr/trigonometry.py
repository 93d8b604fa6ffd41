"""The sine, the cosine and the arctangent, expanded into primitives."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from weldnn.expr.approximation import ROUNDER, copy_sign, fit, float_parts, horner
from weldnn.expr.arithmetic import absolute, apply, bitcast, cast, clamp, multiply_add, rarely, select, table
from weldnn.expr.dtypes import FLOAT32, INDEX, INT32, INT64
from weldnn.expr.node import Expr, constant

# To 230 bits: the largest float32 is about 2**125 turns, and its place in the last one is wanted to 2**-64.
_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923078164")
# Up to here, the number of half turns has 16 bits at most.
_LARGEST_SHORT_ANGLE = 1e5


@functools.cache
def _parts_of_pi() -> list[float]:
    """Floats that add up to pi. All but the last have 8 bits, so that products with 16 bits are exact."""
    parts, remaining = [], _PI
    for _ in range(4):
        unit = Fraction(2) ** (math.frexp(remaining)[1] - 8)
        parts.append(float(remaining // unit * unit))
        remaining %= unit
    return [*parts, float(remaining)]


def _reduce_short_angle(angle: Expr, phase: float) -> Expr:
    """Cody and Waite's reduction: whole half turns come off, one part of pi at a time."""
    shifted = (
        multiply_add(angle, 1 / math.pi, phase) + ROUNDER
        if phase
        else multiply_add(angle, 1 / math.pi, ROUNDER)
    )
    half_turns = shifted - ROUNDER - phase
    for part in _parts_of_pi():
        angle = multiply_add(half_turns, -part, angle)
    # An odd number of half turns flips the sign.
    return bitcast(bitcast(angle, INT32) ^ bitcast(shifted, INT32) << 31, FLOAT32)


@functools.cache
def _turns_of_a_digit() -> tuple[list[int], list[int]]:
    """For each exponent of a float32, the fraction of a turn that its last bit is worth.

    The first list has 64 bits of each, as an int64, and the second the next 32.
    """
    most = math.floor(2 ** (255 - 150 + 96) / (2 * _PI))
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


def expand_sine(angle: Expr, phase: float) -> Expr:
    """sin(angle + phase * pi), from an angle within about a quarter turn of zero that has the same sine."""
    reduced = rarely(
        absolute(angle) > _LARGEST_SHORT_ANGLE,
        apply("reduce_angle", FLOAT32, angle, constant(phase, FLOAT32)),
        _reduce_short_angle(angle, phase),
    )
    return clamp(reduced * horner(reduced * reduced, fit(_sin_rest, 0.0, 2.6, 5)), -1.0, 1.0)


def _atan_rest(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def expand_atan(value: Expr) -> Expr:
    size = absolute(value)
    ratio = select(size > 1.0, 1.0 / size, size)
    angle = ratio * horner(ratio * ratio, fit(_atan_rest, 0.0, 1.0, 9))
    return copy_sign(select(size > 1.0, math.pi / 2 - angle, angle), value)

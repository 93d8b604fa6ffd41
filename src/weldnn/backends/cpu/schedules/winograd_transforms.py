"""The transforms of Winograd's F(2, 3) and F(4, 3) along one axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from weldnn.expr import Expr, multiply_add

# For each size of output square, the polynomials are evaluated at 0, at plus and minus these, and at
# infinity. Points on both sides of 1 keep the rounding error near that of a direct sum.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}


@functools.cache
def matrices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """B^T, which transforms the input, and G, which transforms the weights, by Lagrange interpolation."""
    polynomial = np.polynomial.polynomial
    points = [0.0, *(sign * point for point in POINTS[size] for sign in (1, -1))]
    # For each point, the polynomial that is zero at all the others.
    bases = [polynomial.polyfromroots(points[:at] + points[at + 1 :]) for at in range(len(points))]
    inputs = [*(np.append(basis, 0) for basis in bases), polynomial.polyfromroots(points)]
    weights = [np.array([1, x, x**2]) / polynomial.polyval(x, basis) for x, basis in zip(points, bases)]
    return np.array(inputs), np.array([*weights, [0, 0, 1]])


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """A linear combination. Factors of 1 come first, so that the first term needs no multiplication."""
    terms = [(float(factor), value) for factor, value in zip(factors, values) if abs(factor) > 1e-9]
    terms.sort(key=lambda term: term[0] != 1)
    result = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        result = result + value if factor == 1 else multiply_add(value, factor, result)
    return result


def transform_input(size: int, values: Sequence[Expr]) -> list[Expr]:
    """B^T times a column. The rows for the points p and -p share their even and their odd terms."""
    matrix = matrices(size)[0]
    results = [_combination(matrix[0], values)]
    for row in matrix[1:-1:2]:
        even, odd = (_combination(row[start::2], values[start::2]) for start in (0, 1))
        results += [even + odd, even - odd]
    return [*results, _combination(matrix[-1], values)]


def transform_output(size: int, values: Sequence[Expr]) -> list[Expr]:
    """A^T times a column. The point 0 adds only to the first pixel, and infinity only to the last."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2]))
    sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
    pixels = []
    for power in range(size):
        factors = [1 if power == 0 else 0, 1 if power == size - 1 else 0, *(x**power for x in POINTS[size])]
        pixels.append(_combination(factors, [values[0], values[-1], *(differences if power % 2 else sums)]))
    return pixels

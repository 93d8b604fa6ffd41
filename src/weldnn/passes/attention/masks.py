"""Turns what a mask says about positions into an attention's limits, so that its kernel skips hidden keys.

A mask's element is traced as an expression in the query and the key. Its comparisons of the two cut the
scores into bands of diagonals. Outer bands that the mask hides become `before` and `after`. In the band that
is left, a mask that changes nothing goes, and one that is the same for all queries shrinks to one row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from weldnn import expr
from weldnn.expr import (
    BOOL,
    INDEX,
    INT32,
    Dim,
    Expr,
    as_dim,
    as_expr,
    constant,
    is_dimension,
    transform,
    walk,
)
from weldnn.graph import Graph, Index, Operand, Operator, Pattern, Shape, Tensor, TensorType, replaced
from weldnn.ops.attention import Attention
from weldnn.passes.attention.tracing import traced

# Beside a key without a bias, one with a bias below this has a weight of exactly zero.
_HIDING_BIAS = -1e30
_MASK_PATTERNS = (Pattern.ELEMENTWISE, Pattern.RESHAPE, Pattern.MOVEMENT, Pattern.SAMPLING)

Masks = Sequence[tuple[str, Tensor]]


@dataclass(frozen=True)
class MaskByKey(Operator):
    """A mask [B, H, S, T] as [B, H, 1, T]: each key has its element for the first query that sees it.

    The first query sees the keys up to `last_key`, and each later one sees one more.
    """

    pattern = Pattern.MOVEMENT
    last_key: Dim

    def infer(self, mask: Tensor) -> TensorType:
        return TensorType(replaced(mask.shape, 2, 1), mask.dtype)

    def compute(self, index: Index, mask: Operand) -> Expr:
        count = mask.shape[2]
        query = expr.maximum(expr.minimum(index[3] - self.last_key, count - 1), 0)
        return expr.guard(count > 0, mask[replaced(index, 2, query)], constant(0, mask.dtype.computed))


class Limits(NamedTuple):
    """What masks come to."""

    # Query i sees key j if low < j - i <= high. None is no limit.
    low: Expr | None
    high: Expr | None
    masks: Masks

    def applied(self, graph: Graph, op: Attention) -> tuple[Attention, Masks]:
        """The operator with these limits, and all its further inputs."""
        if self.high is not None:
            start = self.high
            op = replace(op, after=0, before=None if self.low is None else int(self.high - self.low - 1))
        elif self.low is not None:
            start, op = self.low + 1, replace(op, before=0)
        else:
            return op, self.masks
        return op, self.masks if start == 0 else [*self.masks, ("starts", graph.literal([as_dim(start)]))]


def limits_of(graph: Graph, masks: Masks, scores: Shape) -> Limits:
    """`masks` are an attention's "keep" and "bias" inputs, each of rank 4."""
    if all(tensor.shape[2] == 1 for _, tensor in masks) or 1 in scores[2:]:
        return Limits(None, None, masks)
    index = expr.positions(scores)
    query, key = index[2:]
    elements = [traced(tensor, index, _MASK_PATTERNS) for _, tensor in masks]
    tests = {node: found for node in walk(*elements) if (found := _diagonal_test(node, key - query))}
    borders = _ordered({border for border, _ in tests.values()})
    if not borders:
        tests = {}

    def in_band(band: int) -> list[Expr]:
        known = {
            node: (band <= borders.index(border)) == holds_below
            for node, (border, holds_below) in tests.items()
        }
        return [_with_truths(each, known) for each in elements]

    bands = [in_band(band) for band in range(len(borders) + 1)]
    names = [name for name, _ in masks]
    low, high, inside = None, None, elements if borders else bands[0]
    # One band must be all that is seen: the middle one of three, or else either.
    for seen in ([], [0, 1], [1])[len(borders)]:
        own_low, own_high = [None, *borders, None][seen : seen + 2]
        is_plain = all(map(_is_neutral, names, bands[seen])) and _sees_a_key(own_low, own_high, scores)
        if all(_hides(names, band, is_plain) for band in bands if band is not bands[seen]):
            low, high, inside = own_low, own_high, bands[seen]
            break
    rest = []
    for (name, tensor), element in zip(masks, inside):
        if tensor.shape[2] != 1 != tensor.shape[3] and query not in element.variables:
            tensor = graph.add(MaskByKey(scores[3] if high is None else as_dim(high)), tensor)
        if not _is_neutral(name, element):
            rest.append((name, tensor))
    return Limits(low, high, rest)


def _with_truths(element: Expr, truths: dict[Expr, bool]) -> Expr:
    return transform(element, lambda node: constant(truths[node], BOOL) if node in truths else node)


def _as_index(value: Expr) -> Expr | None:
    """Arithmetic on positions, which a graph does in int32 or int64, in a form that can be compared."""
    if value.dtype is INDEX:
        return value
    if not value.dtype.is_signed or value.dtype.is_float or value.dtype.size < 4:
        return None
    if value.is_constant:
        return constant(value.low) if abs(value.low) <= INT32.high // 2 else None
    if value.op not in ("cast", "add", "subtract", "multiply"):
        return None
    parts = [part for part in map(_as_index, value.args) if part is not None]
    if len(parts) < len(value.args):
        return None
    return parts[0] if value.op == "cast" else Expr.binary(value.op, *parts)


def _diagonal_test(node: Expr, diagonal: Expr) -> tuple[Expr, bool] | None:
    """For a comparison that asks whether `diagonal` is at most a border: that, and its answer if so."""
    if node.op not in ("less", "less_equal") or not diagonal.variables <= node.variables:
        return None
    left, right = map(_as_index, node.args)
    if left is None or right is None:
        return None
    # The comparison is excess <= 0.
    excess = left - right + (1 if node.op == "less" else 0)
    if is_dimension(border := diagonal - excess):
        return border, True
    return (border, False) if is_dimension(border := diagonal + excess - 1) else None


def _ordered(borders: set[Expr]) -> list[Expr]:
    """One border, or two that lie a known distance apart. Empty for anything else."""
    if len(borders) != 2:
        return list(borders) if len(borders) == 1 else []
    first, second = borders
    if not (distance := second - first).is_constant:
        return []
    return [first, second] if distance.low > 0 else [second, first]


def _is_neutral(name: str, element: Expr) -> bool:
    return element == (1 if name == "keep" else 0)


def _sees_a_key(low: Expr | None, high: Expr | None, scores: Shape) -> bool:
    """Whether every query does, at any size."""
    first_does = high is None or (high >= 0) == 1
    return first_does and (low is None or (as_expr(scores[2]) + low < scores[3]) == 1)


def _hides(names: list[str], band: list[Expr], is_rest_plain: bool) -> bool:
    """Whether the keys of a band have no weight.

    A finite bias hides them only from a query that has other keys. Were those hidden too, it would take all.
    """
    biases = [element for name, element in zip(names, band) if name == "bias"]
    if any(bias == -math.inf for bias in biases):
        return True
    return (
        is_rest_plain
        and all(bias.is_constant for bias in biases)
        and sum(bias.low for bias in biases) < _HIDING_BIAS
    )

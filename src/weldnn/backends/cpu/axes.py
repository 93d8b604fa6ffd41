"""Choosing the axis that runs along the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.expr import Dim, Expr, constant, lane, polynomial, substitute, variable, walk
from weldnn.expr.node import memoised
from weldnn.graph import typical

# Lanes that lie within this many vectors are loaded whole and shuffled, and not gathered.
WIDEST_PATTERN = 8
_ELEMENTARY = ("exp", "gradual_exp", "log", "tanh", "sin", "cos", "atan", "power")
# Costs in instructions: one of those functions, and any other arithmetic.
_ELEMENTARY_COST, _ARITHMETIC_COST = 12, 0.5
# A shuffled load, each lane of a gather, starting a loop, and a horizontal reduction.
_SHUFFLE_COST, _GATHER_LANE_COST, _LOOP_START_COST, _HORIZONTAL_COST = 4, 2, 2, 12


@memoised
def split_lanes(offset: Expr) -> tuple[Expr, Expr]:
    """The part of an index that all lanes share, and the rest."""
    if offset.op != "sum":
        return (offset, constant(0)) if offset.lanes == 1 else (constant(0), offset)
    start, terms = polynomial.split(offset)
    shared = polynomial.join(start, {term: factor for term, factor in terms.items() if term.lanes == 1})
    return shared, polynomial.join(0, {term: factor for term, factor in terms.items() if term.lanes > 1})


def extent_of(axis: Expr) -> Dim:
    extent: Expr = axis.data.extent
    return int(extent) if extent.is_constant else extent


def merge_axes(axes: Sequence[Expr], roots: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Join neighbouring axes wherever the expressions use them only as one flat position."""
    merged, result = [axis for axis in axes if not axis.is_constant], list(roots)
    for at in reversed(range(len(merged) - 1)):
        outer, inner = merged[at : at + 2]
        both = variable(extent_of(outer) * extent_of(inner))
        parts = {outer: both // extent_of(inner), inner: both % extent_of(inner)}
        uses = (node for node in walk(*result) if node.op == "sum" and not node.variables.isdisjoint(parts))
        if any(set(parts.values()) & set(walk(substitute(node, parts))) for node in uses):
            continue
        trial = [substitute(root, parts) for root in result]
        if set(parts.values()).isdisjoint(walk(*trial)):
            merged[at : at + 2], result = [both], trial
    return merged, result


@memoised
def _access_cost(offset: Expr, axis: Expr, lanes: int) -> float:
    varying = split_lanes(substitute(offset, {axis: variable(2**20) * lanes + lane(lanes)}))[1]
    if varying.lanes == 1 or varying is lane(lanes):
        return 1
    is_shuffle = len(varying.variables) == 1 and varying.high - varying.low < WIDEST_PATTERN * lanes
    return _SHUFFLE_COST if is_shuffle else _GATHER_LANE_COST * lanes


def element_cost(roots: Sequence[Expr], offsets: Sequence[Expr], axis: Expr | None, lanes: int) -> float:
    """Instructions per element, reductions aside, if `axis` is vectorised. `offsets` are those of stores."""
    total, seen, stack = 0.0, set(), list(roots)
    while stack:
        node = stack.pop()
        is_invariant = axis is not None and axis not in node.variables
        if node in seen or not node.args or node.op == "reduce" or is_invariant:
            continue
        seen.add(node)
        if node.op == "load":
            total += 1 if axis is None else _access_cost(node.args[0], axis, lanes)
        else:
            total += _ELEMENTARY_COST if node.op in _ELEMENTARY else _ARITHMETIC_COST
            stack += node.usual_args
    if axis is None:
        return total + len(offsets) + 1
    size = typical(extent_of(axis))
    stores = sum(_access_cost(offset, axis, lanes) for offset in offsets)
    # A shorter axis wastes lanes, and a short loop costs as much to start as to run.
    return ((total + stores + 1) * math.ceil(size / lanes) + _LOOP_START_COST) / max(size, 1)


def nest_cost(
    axes: Sequence[Expr], roots: Sequence[Expr], offsets: Sequence[Expr], axis: Expr | None, lanes: int
) -> float:
    """`element_cost`, plus each element's share of the reductions."""
    total = element_cost(roots, offsets, axis, lanes)
    for node in walk(*roots, usual=True):
        if node.op == "reduce":
            body, *inner = node.args
            terms = math.prod(typical(extent_of(each)) for each in inner)
            sharers = math.prod(typical(extent_of(each)) for each in axes if each not in node.variables)
            if axis in node.variables:
                cost = terms * element_cost([body], [], axis, lanes)
            else:
                # With no vector outside it, a reduction may take the lanes for itself.
                vectorised = [terms * element_cost([body], [], x, lanes) + _HORIZONTAL_COST for x in inner]
                cost = min([*vectorised, terms * element_cost([body], [], None, lanes)])
            total += cost / max(sharers, 1)
    return total


def best_vector_axis(
    axes: Sequence[Expr], roots: Sequence[Expr], lanes: int, offsets: Sequence[Expr] = ()
) -> Expr | None:
    """The axis that is cheapest along the lanes, the last among equals, or None if scalars are cheaper."""
    candidates: list[Expr | None] = [*reversed(axes), None]
    return min(candidates, key=lambda axis: nest_cost(axes, roots, offsets, axis, lanes))

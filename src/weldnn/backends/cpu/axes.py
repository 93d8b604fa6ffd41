"""Choosing the axis that runs along the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.expr import Dim, Expr, constant, lane, polynomial, substitute, variable, walk
from weldnn.plan.memory import typical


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


def _access_cost(offset: Expr, axis: Expr, lanes: int) -> float:
    varying = split_lanes(substitute(offset, {axis: variable(2**20) * lanes + lane(lanes)}))[1]
    if varying.lanes == 1 or varying is lane(lanes):
        return 1
    return 4 if len(varying.variables) == 1 and varying.high - varying.low < 4 * lanes else 2 * lanes


def element_cost(roots: Sequence[Expr], offsets: Sequence[Expr], axis: Expr | None, lanes: int) -> float:
    """Roughly the instructions for each element, with `axis` along the lanes. `offsets` are those of stores."""

    def cost(nodes: Sequence[Expr]) -> float:
        total, seen, stack = 0.0, set(), list(nodes)
        while stack:
            node = stack.pop()
            if node in seen or not node.args or (axis is not None and axis not in node.variables):
                continue
            seen.add(node)
            if node.op == "reduce":
                terms = math.prod(typical(extent_of(inner)) for inner in node.args[1:])
                # With no vector outside it, a reduction takes the lanes for itself.
                total += min(
                    terms * cost(node.args[:1]) + 1,
                    *(
                        terms * element_cost(node.args[:1], [], inner, lanes) + 12
                        for inner in node.args[1:]
                        if axis is None
                    ),
                    math.inf,
                )
            elif node.op == "load":
                total += 1 if axis is None else _access_cost(node.args[0], axis, lanes)
            else:
                total += 12 if node.op in ("exp", "log", "tanh", "sin", "cos", "atan", "power") else 0.5
                stack += node.args
        return total

    if axis is None:
        return cost(roots) + len(offsets)
    size = typical(extent_of(axis))
    stores = sum(_access_cost(offset, axis, lanes) for offset in offsets)
    # A shorter axis wastes lanes, and a short loop costs as much to start as to run.
    return ((cost(roots) + stores + 1) * math.ceil(size / lanes) + 2) / max(size, 1)


def best_vector_axis(
    axes: Sequence[Expr], roots: Sequence[Expr], lanes: int, offsets: Sequence[Expr] = ()
) -> Expr | None:
    """The axis that is cheapest along the lanes, the last among equals, or None if scalars are cheaper."""
    candidates: list[Expr | None] = [*reversed(axes), None]
    return min(candidates, key=lambda axis: element_cost(roots, offsets, axis, lanes))

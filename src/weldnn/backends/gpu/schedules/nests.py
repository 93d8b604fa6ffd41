"""What the generic schedules need to know of a group's loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from weldnn.codegen.wide import WideWriter
from weldnn.expr import Dim, Expr, as_dim, element_count, substitute, walk
from weldnn.graph import Shape, typical, unflatten
from weldnn.plan.groups import Nest, Store

# A reduction of no more terms than this is cheaper to repeat for each element than to share.
_SHORT_REDUCTION = 8


def loop_axes(nest: Nest) -> list[Expr]:
    """Without those of size 1, which are the constant 0."""
    return [axis for axis in nest.axes if not axis.is_constant]


def extents_of(axes: Sequence[Expr]) -> Shape:
    return tuple(as_dim(axis.data.extent) for axis in axes)


def position_count(axes: Sequence[Expr]) -> Dim:
    return element_count(extents_of(axes))


def term_count(reduction: Expr) -> Dim:
    return position_count(reduction.args[1:])


def stores_at(stores: Sequence[Store], at: Mapping[Expr, Dim]) -> list[Store]:
    return [Store(buffer, substitute(offset, at), substitute(value, at)) for buffer, offset, value in stores]


def position_at(axes: Sequence[Expr], offset: Expr) -> dict[Expr, Expr]:
    """The position at a row-major offset."""
    return dict(zip(axes, unflatten(offset, extents_of(axes))))


def define_position(writer: WideWriter, axes: Sequence[Expr], offset: Expr) -> None:
    for axis, position in position_at(axes, offset).items():
        writer.define(axis, writer(position))


def loads_per_element(nest: Nest) -> int:
    """A rough count, in which each term of a reduction is one load."""
    nodes = list(walk(*(store.value for store in nest.stores), usual=True))
    terms = sum(typical(term_count(node)) for node in nodes if node.op == "reduce")
    return terms + sum(node.op == "load" for node in nodes)


def shared_reductions(nest: Nest) -> list[Expr]:
    """The long reductions that can be computed once for a whole row of elements, inner ones first.

    The reduction that depends on the fewest of the nest's axes defines the rows, one for each position.
    """
    nodes = walk(*(store.value for store in nest.stores))
    summed = {axis for node in nodes if node.op == "reduce" for axis in node.args[1:]}
    found: dict[Expr, frozenset[Expr]] = {}
    seen: set[Expr] = set()

    def visit(node: Expr) -> None:
        if node not in seen:
            seen.add(node)
            for arg in node.args[:1] if node.op == "guard" else node.args:
                visit(arg)
            is_long = node.op == "reduce" and typical(term_count(node)) > _SHORT_REDUCTION
            if is_long and node.variables.isdisjoint(summed):
                found[node] = node.variables.intersection(nest.axes)

    for store in nest.stores:
        visit(store.value)
    row = min(found.values(), key=len, default=frozenset())
    return [node for node, axes in found.items() if axes <= row]


def rare_conditions(nest: Nest) -> dict[Expr, Expr]:
    """The reductions that only the rare branch of an `expr.rarely` needs, each with its condition."""
    values = [store.value for store in nest.stores]
    usual = set(walk(*values, usual=True))
    return {
        part: node.args[0]
        for node in walk(*values)
        if node.op == "rarely"
        for part in walk(*node.args[1::2])
        if part.op == "reduce" and part not in usual and node.args[0].variables <= part.variables
    }


def split_axes(nest: Nest) -> tuple[list[Expr], list[Expr]]:
    """The axes that tell rows apart, and those within a row."""
    used = {axis for node in shared_reductions(nest) for axis in node.variables}
    axes = loop_axes(nest)
    return [axis for axis in axes if axis in used], [axis for axis in axes if axis not in used]

"""Recognises a list that a loop fills, one row in each trip.

Converters write such a list as a carried tensor, all of which each trip copies to set one row. As one of the
loop's stacked results it takes linear time, and keeps its fixed shape.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from weldnn.expr import Dim, Expr, as_expr, transform, variable
from weldnn.graph import Graph, Tensor
from weldnn.graph.symbols import symbols_in
from weldnn.ops.control import Measure
from weldnn.ops.indexing import ScatterND, UpdateSlice
from weldnn.ops.movement import Concat, Reshape, Slice


class Row(NamedTuple):
    """What each trip writes, and the sizes that the body measured only to place it."""

    value: Tensor
    sizes: list[Expr]


def written_row(
    body: Graph, before: Tensor, after: Tensor, length: Dim, trips_ahead: Callable[[Tensor], int | None]
) -> Row | None:
    """The row, if `after` is `before` with a new row at the trip's number, and neither has another use.

    The list has `length` rows. `trips_ahead(tensor)` is n for a tensor that is the trip's number plus n.
    """
    node = after.producer
    if node is None or not before.rank or body.use_count(after) > 1:
        return None
    if (
        isinstance(node.op, UpdateSlice | ScatterND)
        and body.use_count(before) == 1
        and node.inputs[0] is before
    ):
        value, index = node.inputs[1:3] if isinstance(node.op, UpdateSlice) else node.inputs[:0:-1]
        is_row = value.type.size * length == before.type.size and index.type.size == 1
        if isinstance(node.op, UpdateSlice):
            is_row = is_row and value.shape[1:] == before.shape[1:]
        replaces = not getattr(node.op, "combine", None)
        return Row(value, []) if is_row and replaces and trips_ahead(_element(index, 0)) == 0 else None
    if node.op != Concat(0) or len(node.inputs) != 3 or body.use_count(before) != 2:
        return None
    head, value, tail = node.inputs
    trip, sizes = variable(length), {as_expr(before.shape[0]): as_expr(length)}
    measured = [size for size in symbols_in([head.op, tail.op]) if size in body.measured]
    for size in measured:
        measure = body.measured[size].producer
        if measure is None or not isinstance(measure.op, Measure):
            return None
        ahead = trips_ahead(_element(measure.inputs[0], measure.op.position))
        if ahead is None:
            return None
        sizes[size] = trip + ahead + measure.op.offset

    def has_rows(part: Tensor, start: Dim, stop: Dim) -> bool:
        if (
            not isinstance(part.op, Slice)
            or part.producer not in before.consumers
            or body.use_count(part) > 1
        ):
            return False
        given = (part.op.starts[0], part.op.starts[0] + part.shape[0])
        span = tuple(transform(as_expr(each), lambda size: sizes.get(size, size)) for each in given)
        return span == (start, stop) and set(part.op.steps) == {1} and part.shape[1:] == before.shape[1:]

    is_row = value.shape[0] == 1 and has_rows(head, 0, trip) and has_rows(tail, trip + 1, length)
    return Row(value, [*measured, *symbols_in(before.shape[0])]) if is_row else None


def _element(tensor: Tensor, position: int) -> Tensor:
    """The tensor that an element of a short vector comes from."""
    node = tensor.producer
    if node is None or not all(each.rank <= 1 and isinstance(each.type.size, int) for each in node.inputs):
        return tensor
    if isinstance(node.op, Slice) and tensor.rank == 1 and isinstance(node.op.starts[0], int):
        return _element(node.inputs[0], node.op.starts[0] + position * node.op.steps[0])
    for part in node.inputs if isinstance(node.op, Concat | Reshape) else ():
        if position < part.type.size:
            return _element(part, position)
        position -= int(part.type.size)
    return tensor

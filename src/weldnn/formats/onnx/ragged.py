"""Reads, splits and joins `Packed` sequences, whose elements may differ in shape. Each takes linear time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from weldnn import limits
from weldnn.expr import INT64, Dim, element_count
from weldnn.formats.onnx import structures
from weldnn.formats.onnx.branches import for_each_option, measured, require_of_data
from weldnn.formats.onnx.scope import OnnxScope
from weldnn.formats.onnx.values import Alternatives, AnyValue, Packed
from weldnn.graph import Graph, Shape, Tensor, normal_axis, replaced, same_size
from weldnn.ops.elementwise import Where, apply, as_type
from weldnn.ops.indexing import ScatterElements, ScatterND, counting, gather
from weldnn.ops.movement import Broadcast, insert_axis, reshape, slice_axis
from weldnn.ops.reduction import CumulativeSum, Reduce


def _entry(graph: Graph, vector: Tensor, place: Dim) -> Tensor:
    return slice_axis(graph, vector, 0, place, 1)


def offset(scope: OnnxScope, sequence: Packed, place: Dim) -> Dim:
    """Where an element starts in the data."""
    if place in (0, sequence.length):
        return 0 if place == 0 else sequence.data.shape[0]
    return measured(scope, _entry(scope.graph, sequence.starts, place))


def _with_shape_at(
    scope: OnnxScope,
    sequence: Packed,
    position: Tensor,
    use: Callable[[OnnxScope, Packed, Tensor, Shape], Tensor],
) -> AnyValue:
    """What `use` makes of the sequence, the position and that element's shape, whichever rank it has."""
    graph = scope.graph
    row = gather(graph, sequence.shapes, position, 0, from_end=True)
    rank = graph.add(Reduce("sum", (0,)), as_type(graph, apply(graph, "greater_equal", row, 0), INT64))
    by_rank = Alternatives.of(
        [reshape(graph, apply(graph, "equal", rank, len(shape)), ()) for shape in sequence.known_shapes],
        [dataclasses.replace(sequence, known_shapes=(shape,)) for shape in sequence.known_shapes],
    )

    def with_rank(inner: OnnxScope, sequence: Packed, position: Tensor, row: Tensor) -> list[Tensor]:
        shape = tuple(
            measured(inner, _entry(inner.graph, row, axis)) if size is None else size
            for axis, size in enumerate(sequence.known_shapes[0])
        )
        return [use(inner, sequence, position, shape)]

    return for_each_option(scope, with_rank, by_rank, position, row)[0]


def element(scope: OnnxScope, sequence: Packed, position: Tensor) -> AnyValue:
    def take(inner: OnnxScope, sequence: Packed, position: Tensor, shape: Shape) -> Tensor:
        graph = inner.graph
        starts = slice_axis(graph, sequence.starts, 0, 0, sequence.length)
        start = measured(inner, gather(graph, starts, position, 0, from_end=True))
        return reshape(graph, slice_axis(graph, sequence.data, 0, start, element_count(shape)), shape)

    return _with_shape_at(scope, sequence, position, take)


def _packed_rows(graph: Graph, lengths: Tensor, outer: Dim, total: Dim) -> Tensor:
    """Where each row of a tensor [outer, total, row] lies once its parts [outer, length, row] are packed."""
    starts, places = structures.running_totals(graph, lengths), counting(graph, total)
    # The part that a place on the axis belongs to is the count of parts that have ended by then.
    ends = slice_axis(graph, starts, 0, 1, lengths.shape[0])
    ones = graph.add(Broadcast(ends.shape), graph.constant(1, INT64))
    marks = graph.add(
        ScatterElements(0, combine="add"), structures.placeholder(graph, (total + 1,), INT64), ends, ones
    )
    parts = graph.add(CumulativeSum(0), slice_axis(graph, marks, 0, 0, total))
    start, length = (gather(graph, each, parts, 0) for each in (starts, lengths))
    # outer * start + above * length + (place - start)
    above = apply(graph, "multiply", insert_axis(graph, counting(graph, outer), 1), length)
    return apply(graph, "add", apply(graph, "multiply_add", start, graph.literal([outer - 1]), places), above)


def _is_axis(graph: Graph, axis: int) -> Tensor:
    """For each column of `Packed.shapes`."""
    return graph.constant([column == axis for column in range(limits.RANK)])


def split(scope: OnnxScope, source: Tensor, axis: int, lengths: Tensor) -> Packed:
    graph, total = scope.graph, source.shape[axis]
    require_of_data(scope, apply(graph, "greater_equal", lengths, 0), "a part has a negative length")
    given = measured(scope, graph.add(Reduce("sum", (0,)), lengths))
    same_size(given, total, f"the lengths of the parts do not add up to {total}")
    outer, row = element_count(source.shape[:axis]), element_count(source.shape[axis + 1 :])
    if outer != 1:
        places = insert_axis(graph, _packed_rows(graph, lengths, outer, total), 2)
        room = structures.placeholder(graph, (outer * total, row), source.dtype)
        data = graph.add(ScatterND(), room, places, reshape(graph, source, (outer, total, row)))
    else:
        data = source
    shapes = graph.add(
        Where(),
        _is_axis(graph, axis),
        insert_axis(graph, lengths, 1),
        structures.shape_row(graph, source.shape),
    )
    known = tuple(None if other == axis else size for other, size in enumerate(source.shape))
    return structures.packed(graph, reshape(graph, data, (source.type.size,)), shapes, (known,))


def concatenated(scope: OnnxScope, sequence: Packed, axis: int, new_axis: bool) -> AnyValue:
    def join(inner: OnnxScope, sequence: Packed, _: Tensor, shape: Shape) -> Tensor:
        graph, along = inner.graph, normal_axis(axis, len(shape) + (1 if new_axis else 0))
        fits = apply(graph, "equal", sequence.shapes, structures.shape_row(graph, shape))
        # An element of another rank may differ on this axis alone, by having -1 there.
        may_differ = apply(
            graph, "and", _is_axis(graph, along), apply(graph, "greater_equal", sequence.shapes, 0)
        )
        message = "the elements of a sequence differ in shape, so they cannot be concatenated"
        require_of_data(inner, fits if new_axis else apply(graph, "or", fits, may_differ), message)
        if new_axis:
            return structures.moved_rows(
                graph, reshape(graph, sequence.data, (sequence.length, *shape)), along
            )
        lengths = gather(graph, sequence.shapes, graph.constant(along, INT64), 1)
        total = measured(inner, graph.add(Reduce("sum", (0,)), lengths))
        outer, row, data = element_count(shape[:along]), element_count(shape[along + 1 :]), sequence.data
        if outer != 1:
            data = gather(
                graph,
                reshape(graph, data, (outer * total, row)),
                _packed_rows(graph, lengths, outer, total),
                0,
            )
        return reshape(graph, data, replaced(shape, along, total))

    return _with_shape_at(scope, sequence, scope.graph.constant(0, INT64), join)

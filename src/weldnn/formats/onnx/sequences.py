"""Sequences and optionals. `values.py` has the tensors that they are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weldnn import limits
from weldnn.errors import InvalidModelError
from weldnn.expr import FLOAT32, INT64, Dim, as_dim, minimum, select
from weldnn.formats.onnx import ragged, structures
from weldnn.formats.onnx.branches import as_tensor, for_each_option, measured
from weldnn.formats.onnx.loops import convert_loop
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.scope import OnnxScope
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.formats.onnx.tensors import element_type
from weldnn.formats.onnx.values import Absent, AnyValue, Listed, Packed, Stacked, TensorSequence
from weldnn.graph import Graph, Tensor, ceil_divide, normal_axis, require, same_size
from weldnn.graph.copying import is_known
from weldnn.ops.indexing import counting, gather
from weldnn.ops.movement import (
    Broadcast,
    Concat,
    reshape,
    slice_axis,
    split,
    stack,
    transpose,
    unstack,
)

# A split into more parts than this is kept in one tensor, as if its length were not known.
_MOST_LISTED_PARTS = 256
_LONGEST = limits.TENSOR_ELEMENTS // 2


def _sequence(node: OnnxNode) -> TensorSequence:
    value = node.any_value(0)
    if not isinstance(value, TensorSequence):
        raise InvalidModelError("input 0 is no sequence")
    return value


def _check_type(sequence: TensorSequence, element: Tensor) -> None:
    require(element.dtype is sequence.dtype, f"a sequence of {sequence.dtype} cannot hold {element.type}")


def _position(scope: OnnxScope, position: Tensor, length: Dim, count: Dim) -> Dim:
    """One of `count` places in a sequence, counted from the front."""
    place = measured(scope, position, -_LONGEST)
    shown = f"position {place}" if isinstance(place, int) else "the position"
    require((place >= -length) & (place < count), f"{shown} is outside a sequence of length {length}")
    return as_dim(select(place < 0, place + length, place))


def _in_one_tensor(graph: Graph, sequence: TensorSequence, form: structures.Form) -> Stacked | Packed:
    return (
        Stacked(structures.rows_of(graph, sequence, form))
        if form.is_stacked
        else structures.as_packed(graph, sequence)
    )


def _element(scope: OnnxScope, sequence: TensorSequence, position: Tensor) -> AnyValue:
    require(sequence.length > 0, "an element is taken from an empty sequence")
    if isinstance(sequence, Listed) and position.value is not None:
        return sequence.elements[int(_position(scope, position, sequence.length, sequence.length))]
    whole = _in_one_tensor(scope.graph, sequence, structures.sequence_form(structures.form_of(sequence)))
    if isinstance(whole, Stacked):
        return gather(scope.graph, whole.rows, position, 0, from_end=True)
    return ragged.element(scope, whole, position)


def _spliced(
    scope: OnnxScope, sequence: TensorSequence, start: Dim, removed: int, *added: Tensor
) -> TensorSequence:
    """With the `added` elements in place of `removed` ones from `start` on."""
    graph, new = scope.graph, Listed(sequence.dtype, added)
    if isinstance(sequence, Listed) and isinstance(start, int):
        return Listed(
            sequence.dtype, (*sequence.elements[:start], *added, *sequence.elements[start + removed :])
        )

    def splice(source: Tensor, begin: Dim, end: Dim, part: Tensor) -> Tensor:
        front = source if begin == source.shape[0] else slice_axis(graph, source, 0, 0, begin)
        return structures.joined(
            graph, [front, part, slice_axis(graph, source, 0, end, source.shape[0] - end)]
        )

    form = structures.sequence_form(structures.form_of(sequence), structures.form_of(new))
    if form.is_stacked:
        old_rows, new_rows = (structures.rows_of(graph, each, form) for each in (sequence, new))
        return Stacked(splice(old_rows, start, start + removed, new_rows))
    old, more = (structures.as_packed(graph, each) for each in (sequence, new))
    begin = ragged.offset(scope, old, start)
    end = ragged.offset(scope, old, start + removed) if removed else begin
    data, shapes = (
        splice(old.data, begin, end, more.data),
        splice(old.shapes, start, start + removed, more.shapes),
    )
    return structures.packed(graph, data, shapes, form.shapes)


@converts("SequenceEmpty")
def empty_sequence(node: OnnxNode) -> Listed:
    return Listed(element_type(node.integer("dtype")) if "dtype" in node.attributes else FLOAT32)


@converts("SequenceConstruct")
def construct(node: OnnxNode) -> Listed:
    sequence = Listed(node[0].dtype, tuple(node.inputs))
    for element in sequence.elements:
        _check_type(sequence, element)
    return sequence


@converts("SequenceLength")
def length(node: OnnxNode) -> Tensor:
    return node.as_scalar(node.graph.literal([_sequence(node).length]))


@converts("SequenceAt")
def element_at(node: OnnxNode) -> AnyValue:
    return _element(node.scope, _sequence(node), node.as_scalar(node[1]))


@converts("SequenceInsert")
def insert(node: OnnxNode) -> TensorSequence:
    sequence, position = _sequence(node), node.optional(2)
    _check_type(sequence, node[1])
    count = sequence.length
    start = _position(node.scope, position, count, count + 1) if position else count
    return _spliced(node.scope, sequence, start, 0, node[1])


@converts("SequenceErase")
def erase(node: OnnxNode) -> TensorSequence:
    sequence, position = _sequence(node), node.optional(1) or node.graph.constant(-1, INT64)
    require(sequence.length > 0, "an element is erased from an empty sequence")
    return _spliced(
        node.scope, sequence, _position(node.scope, position, sequence.length, sequence.length), 1
    )


def _equal_parts(graph: Graph, source: Tensor, axis: int, count: Dim, part: Sequence[Dim]) -> TensorSequence:
    """`part` holds the length of each on the axis, or nothing if they are to lose that axis."""
    rows = reshape(graph, source, (*source.shape[:axis], count, *part, *source.shape[axis + 1 :]))
    if isinstance(count, int) and count <= _MOST_LISTED_PARTS:
        return Listed(source.dtype, tuple(unstack(graph, rows, axis)))
    return Stacked(transpose(graph, rows, (axis, *range(axis), *range(axis + 1, rows.rank))))


@converts("SplitToSequence")
def split_to_sequence(node: OnnxNode) -> TensorSequence:
    graph, source, axis, lengths = node.graph, node[0], node.axis(0), node.optional(1)
    total, keeps_axis = source.shape[axis], node.flag("keepdims", True)
    if lengths is None:
        return _equal_parts(graph, source, axis, total, [1] if keeps_axis else [])
    require(lengths.rank < 2, f"the lengths are {lengths.type}, wanted a number or a list")
    if lengths.rank == 0:
        part = node.size(lengths)
        require(part > 0, f"the parts have length {part}, wanted 1 or more")
        count = ceil_divide(total, part)
        if count * part == total:
            return _equal_parts(graph, source, axis, count, [part] if keeps_axis or part != 1 else [])
        if isinstance(count, int) and count <= _MOST_LISTED_PARTS:
            lengths = graph.literal([as_dim(minimum(part, total - place * part)) for place in range(count)])
        else:
            step, whole = (graph.literal([size]) for size in (part, total))
            left = node.apply("subtract", whole, node.apply("multiply", counting(graph, count), step))
            lengths = node.apply("minimum", left, step)
    elif lengths.producer and isinstance(lengths.op, Broadcast) and lengths.producer.inputs[0].rank == 0:
        # PyTorch's repeat_interleave splits by a vector of ones, and relies on the parts' size being known.
        return _equal_parts(graph, source, axis, lengths.shape[0], [node.size(lengths.producer.inputs[0])])
    (count,) = lengths.shape
    if isinstance(count, int) and count <= (_MOST_LISTED_PARTS if is_known(lengths) else limits.RANK):
        return Listed(source.dtype, tuple(split(graph, source, axis, node.sizes(lengths))))
    return ragged.split(node.scope, source, axis, node.cast(lengths, INT64))


@converts("ConcatFromSequence")
def concatenate(node: OnnxNode) -> AnyValue:
    graph, sequence, axis, new_axis = node.graph, _sequence(node), node.integer("axis"), node.flag("new_axis")
    require(sequence.length > 0, "an empty sequence cannot be concatenated")
    if isinstance(sequence, Listed):
        parts = list(sequence.elements)
        return (
            stack(graph, parts, axis)
            if new_axis
            else node.add(Concat(normal_axis(axis, parts[0].rank)), *parts)
        )
    whole = _in_one_tensor(graph, sequence, structures.form_of(sequence))
    if isinstance(whole, Packed):
        return ragged.concatenated(node.scope, whole, axis, new_axis)
    if new_axis:
        return structures.moved_rows(graph, whole.rows, normal_axis(axis, whole.rows.rank))
    return structures.joined_rows(graph, whole.rows, normal_axis(axis, whole.rows.rank - 1))


@converts("SequenceMap")
def map_elements(node: OnnxNode) -> list[AnyValue]:
    proto, count = node.attribute("body", AttributeProto.GRAPH), _sequence(node).length
    sources = [node.any_value(position) for position in range(len(node.values))]
    for source in sources:
        if isinstance(source, TensorSequence):
            same_size(count, source.length, "the sequences differ in length")

    def append(scope: OnnxScope, sequence: TensorSequence, value: AnyValue) -> list[AnyValue]:
        element = as_tensor(value, "a result of the body")
        _check_type(sequence, element)
        return [_spliced(scope, sequence, sequence.length, 0, element)]

    def body(scope: OnnxScope, inputs: list[Any]) -> list[AnyValue]:
        trip, condition, *values = inputs
        elements = [
            _element(scope, value, trip) if isinstance(value, TensorSequence) else value
            for value in values[len(empties) :]
        ]
        results = zip(values, scope.inline(proto, elements))
        return [condition, *(for_each_option(scope, append, *pair)[0] for pair in results)]

    empties = [Listed(element_type(info.type.tensor_type.elem_type)) for info in proto.output]
    if count == 0:
        return list(empties)
    trips = node.as_scalar(node.graph.literal([count]))
    return convert_loop(node.scope, body, len(proto.node), trips, node.graph.constant(True), empties, sources)


@converts("Optional")
def optional(node: OnnxNode) -> AnyValue:
    # Nothing can be done with an empty optional that would need its type.
    declared = node.attribute("type", AttributeProto.TYPE_PROTO, None)
    return Absent() if node.value(0) is None and declared is not None else node.any_value(0)


@converts("OptionalHasElement")
def has_element(node: OnnxNode) -> Tensor:
    return node.graph.constant(not isinstance(node.value(0), Absent | None))


@converts("OptionalGetElement")
def get_element(node: OnnxNode) -> AnyValue:
    require(not isinstance(node.value(0), Absent), "the optional is empty")
    return node.any_value(0)

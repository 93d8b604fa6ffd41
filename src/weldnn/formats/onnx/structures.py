"""How a value crosses the border of a subgraph, where only plain tensors of fixed rank can pass.

Both branches of an `If` must give the same list of tensors, and each trip of a loop must give the list that
it took. So each side describes its value as a `Structure`, `merged` finds one that can hold both, `flattened`
lays a value out in it, and `rebuilt` reads it back on the other side.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from weldnn import limits
from weldnn.expr import BOOL, INT64, DType, Expr, as_expr, walk
from weldnn.formats.onnx.values import (
    Absent,
    Alternatives,
    AnyValue,
    Listed,
    Packed,
    PartialShape,
    Stacked,
    TensorSequence,
)
from weldnn.graph import Graph, Shape, Tensor, replaced, require
from weldnn.ops.elementwise import apply
from weldnn.ops.movement import Broadcast, Concat, Pad, insert_axis, reshape, transpose
from weldnn.ops.reduction import CumulativeSum, Reduce


class Kind(enum.Enum):
    ABSENT = "no shape"
    TENSOR = "its shape"
    LIST = "the shape of each element"
    SEQUENCE = "a shape for each rank that its elements may have"


@dataclass(frozen=True)
class Form:
    """What is known of a value without alternatives. The value of its `kind` says what `shapes` holds."""

    kind: Kind
    dtype: DType = BOOL
    shapes: tuple[PartialShape, ...] = ()

    @property
    def key(self) -> int | Kind:
        """Values with the same key fit one form. Others become alternatives."""
        if self.kind is Kind.TENSOR:
            return len(self.shapes[0])
        return Kind.SEQUENCE if self.kind is Kind.LIST else self.kind

    @property
    def is_stacked(self) -> bool:
        return self.kind is Kind.SEQUENCE and len(self.shapes) == 1 and None not in self.shapes[0]


# A form for each alternative, by its key.
Structure: TypeAlias = "dict[int | Kind, Form]"


def without(local: Collection[Expr], shape: PartialShape) -> PartialShape:
    """The shape as seen from outside a subgraph, inside which alone the `local` free dimensions exist."""
    return tuple(
        None if size is None or any(part in local for part in walk(as_expr(size))) else size for size in shape
    )


def form_of(value: AnyValue, local: Collection[Expr] = ()) -> Form:
    shapes: Iterable[PartialShape]
    match value:
        case Tensor():
            kind, shapes = Kind.TENSOR, [value.shape]
        case Listed():
            kind, shapes = Kind.LIST, [element.shape for element in value.elements]
        case Stacked():
            kind, shapes = Kind.SEQUENCE, [value.rows.shape[1:]]
        case Packed():
            kind, shapes = Kind.SEQUENCE, value.known_shapes
        case _:
            return Form(Kind.ABSENT)
    return Form(kind, value.dtype, tuple(without(local, shape) for shape in shapes))


def options_of(value: AnyValue) -> Sequence[AnyValue]:
    return value.options if isinstance(value, Alternatives) else [value]


def flagged_options(graph: Graph, value: AnyValue) -> Iterator[tuple[Tensor, AnyValue]]:
    return zip(value.flags if isinstance(value, Alternatives) else [graph.constant(True)], options_of(value))


def structure_of(value: AnyValue, local: Collection[Expr] = ()) -> Structure:
    return {form.key: form for form in (form_of(option, local) for option in options_of(value))}


def _common_shape(*shapes: PartialShape) -> PartialShape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))


def sequence_form(*forms: Form) -> Form:
    """For a sequence of any length, whose elements are like those of these sequences."""
    shapes = [shape for form in forms for shape in form.shapes]
    by_rank = ([shape for shape in shapes if len(shape) == rank] for rank in sorted({*map(len, shapes)}))
    return Form(Kind.SEQUENCE, forms[0].dtype, tuple(_common_shape(*alike) for alike in by_rank))


def _merged_form(first: Form, second: Form) -> Form:
    if first.kind is second.kind and [*map(len, first.shapes)] == [*map(len, second.shapes)]:
        return Form(first.kind, first.dtype, tuple(map(_common_shape, first.shapes, second.shapes)))
    return sequence_form(first, second)


def merged(first: Structure, second: Structure) -> Structure:
    """A structure that can hold the values of both."""
    types = {form.dtype: None for form in (*first.values(), *second.values()) if form.kind is not Kind.ABSENT}
    require(len(types) < 2, f"a result has type {' or '.join(map(str, types))}, wanted one element type")
    return first | second | {key: _merged_form(first[key], second[key]) for key in first if key in second}


def tensor_types(structure: Structure) -> list[tuple[PartialShape, DType]]:
    """Of the tensors that hold a value: the flag of each form if there are several, then each form's own."""
    types: list[tuple[PartialShape, DType]] = [((), BOOL)] * len(structure) if len(structure) > 1 else []
    for form in structure.values():
        if form.is_stacked:
            types.append(((None, *form.shapes[0]), form.dtype))
        elif form.kind is Kind.SEQUENCE:
            types += [((None,), form.dtype), ((None, limits.RANK), INT64)]
        else:
            types += [(shape, form.dtype) for shape in form.shapes]
    return types


def flattened(graph: Graph, value: AnyValue, structure: Structure) -> list[Tensor | None]:
    """The tensors of `tensor_types`, with None for those of a form that the value does not have.

    No two of the value's options may have the same key.
    """
    given = {form_of(option).key: (flag, option) for flag, option in flagged_options(graph, value)}
    tensors: list[Tensor | None] = []
    if len(structure) > 1:
        tensors += [given[key][0] if key in given else graph.constant(False) for key in structure]
    for key, form in structure.items():
        match given[key][1] if key in given else None:
            case None:
                tensors += [None] * len(tensor_types({key: form}))
            case Tensor() as tensor:
                tensors.append(tensor)
            case Listed(elements=elements) if form.kind is Kind.LIST:
                tensors += elements
            case TensorSequence() as sequence if form.is_stacked:
                tensors.append(rows_of(graph, sequence, form))
            case TensorSequence() as sequence:
                parts = as_packed(graph, sequence)
                tensors += [parts.data, parts.shapes]
    return tensors


def placeholder(graph: Graph, shape: PartialShape, dtype: DType) -> Tensor:
    """Zeros. They keep the sizes that are known, so that those stay known after the branch or loop."""
    return graph.add(Broadcast(_at_smallest(shape)), graph.constant(0, dtype))


def _at_smallest(shape: PartialShape) -> Shape:
    return tuple(0 if size is None else size for size in shape)


def rebuilt(graph: Graph, tensors: Iterator[Tensor], structure: Structure) -> AnyValue:
    """The inverse of `flattened`. It takes as many of the tensors as it needs."""
    flags = [next(tensors) for _ in structure] if len(structure) > 1 else []
    options: list[AnyValue] = []
    for form in structure.values():
        if form.kind is Kind.TENSOR:
            options.append(next(tensors))
        elif form.kind is Kind.LIST:
            options.append(Listed(form.dtype, tuple(next(tensors) for _ in form.shapes)))
        elif form.is_stacked:
            options.append(Stacked(next(tensors)))
        elif form.kind is Kind.SEQUENCE:
            options.append(packed(graph, next(tensors), next(tensors), form.shapes))
        else:
            options.append(Absent())
    return Alternatives.of(flags, options) if flags else options[0]


def joined(graph: Graph, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = [part for part in parts if part.shape[axis] != 0] or parts
    return parts[0] if len(parts) == 1 else graph.add(Concat(axis), *parts)


def moved_rows(graph: Graph, rows: Tensor, axis: int) -> Tensor:
    """With the first axis at this place."""
    return transpose(graph, rows, (*range(1, axis + 1), 0, *range(axis + 1, rows.rank)))


def joined_rows(graph: Graph, rows: Tensor, axis: int) -> Tensor:
    """The rows concatenated on one of their own axes."""
    count, *shape = rows.shape
    return reshape(graph, moved_rows(graph, rows, axis), replaced(shape, axis, count * shape[axis]))


def rows_of(graph: Graph, sequence: TensorSequence, form: Form) -> Tensor:
    """The elements as the rows of one tensor, for a sequence that fits a form which `is_stacked`."""
    shape = _at_smallest(form.shapes[0])
    if isinstance(sequence, Listed):
        rows = [insert_axis(graph, element, 0) for element in sequence.elements]
        return joined(graph, [placeholder(graph, (0, *shape), form.dtype), *rows])
    if isinstance(sequence, Stacked):
        return sequence.rows
    return reshape(graph, as_packed(graph, sequence).data, (sequence.length, *shape))


def shape_row(graph: Graph, shape: Shape) -> Tensor:
    """A row for `Packed.shapes`, as a matrix."""
    return insert_axis(graph, graph.literal([*shape, *[-1] * (limits.RANK - len(shape))]), 0)


def running_totals(graph: Graph, counts: Tensor) -> Tensor:
    """0, and then the sum of the vector up to and with each element."""
    return graph.add(CumulativeSum(0), graph.add(Pad(((1, 0),)), counts))


def packed(graph: Graph, data: Tensor, shapes: Tensor, known_shapes: tuple[PartialShape, ...]) -> Packed:
    counts = graph.add(Reduce("product", (1,)), apply(graph, "absolute", shapes))
    return Packed(data, shapes, running_totals(graph, reshape(graph, counts, shapes.shape[:1])), known_shapes)


def as_packed(graph: Graph, sequence: TensorSequence) -> Packed:
    if isinstance(sequence, Packed):
        return sequence
    if isinstance(sequence, Listed):
        parts = sequence.elements
        rows = [
            placeholder(graph, (0, limits.RANK), INT64),
            *(shape_row(graph, part.shape) for part in parts),
        ]
    else:
        assert isinstance(sequence, Stacked)
        parts = (sequence.rows,)
        rows = [graph.add(Broadcast((sequence.length, 1)), shape_row(graph, sequence.rows.shape[1:]))]
    vectors = [reshape(graph, part, (part.type.size,)) for part in parts]
    data = joined(graph, [placeholder(graph, (0,), sequence.dtype), *vectors])
    return packed(graph, data, joined(graph, rows), sequence_form(form_of(sequence)).shapes)

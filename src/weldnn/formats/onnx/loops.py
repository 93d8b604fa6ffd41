"""Turns a loop's body into a subgraph, or into a copy for each trip."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from weldnn.errors import InvalidModelError
from weldnn.expr import BOOL, INT8, INT64, as_expr
from weldnn.formats.onnx import branches, structures
from weldnn.formats.onnx.scope import GENERATOR, OnnxScope
from weldnn.formats.onnx.subgraphs import Subgraph
from weldnn.formats.onnx.values import Alternatives, AnyValue
from weldnn.formats.request import SHORT_LOOP_TRIPS
from weldnn.graph import Graph, Tensor, known_sizes, replaced
from weldnn.graph.symbols import symbols_in
from weldnn.ops.elementwise import apply
from weldnn.ops.loops import add_loop
from weldnn.ops.movement import Concat, stack

# Unrolling lets the trips fuse with each other, but each adds to the time that compiling takes.
MOST_UNROLLED_TRIPS = 32
_MOST_UNROLLED_NODES = 1000

# Adds one trip to a scope. It takes the trip's number, the condition, the carried values and the operands.
# It gives the next condition, the carried values, and then the tensors to stack.
Body: TypeAlias = Callable[[OnnxScope, list[Any]], list[Any]]


def convert_loop(
    scope: OnnxScope,
    body: Body,
    node_count: int,
    trips: Tensor,
    condition: Tensor,
    carried: Sequence[AnyValue],
    operands: Sequence[AnyValue] = (),
) -> list[Any]:
    """The last carried values, and then the stacked results. `node_count` is the size of the body."""
    if GENERATOR in scope.names:
        from weldnn.formats.onnx.random import drawing_anew

        body = drawing_anew(body)
    most = SHORT_LOOP_TRIPS if scope.model.keeps_loops else MOST_UNROLLED_TRIPS
    most = min(most, _MOST_UNROLLED_NODES // (node_count + 1))
    if trips.value is not None and trips.value <= most:
        results = _unrolled(scope, body, int(trips.value), condition, carried, operands)
        if results:
            return results
    return _rolled(scope, body, trips, condition, carried, operands)


def _unrolled(
    scope: OnnxScope,
    body: Body,
    trips: int,
    condition: Tensor,
    carried: Sequence[AnyValue],
    operands: Sequence[AnyValue],
) -> list[Any]:
    """The loop's results. There are none if data decides its end or a row's rank, or if it never runs."""
    rows = []
    for trip in range(trips):
        if condition.value is None:
            return []
        if not condition.value:
            break
        condition, *results = body(scope, [scope.graph.constant(trip, INT64), condition, *carried, *operands])
        carried = results[: len(carried)]
        rows.append([branches.merged(scope, result) for result in results[len(carried) :]])
        if not all(isinstance(row, Tensor) for row in rows[-1]):
            return []
    return [*carried, *(stack(scope.graph, list(parts), 0) for parts in zip(*rows))] if rows else []


@dataclass(eq=False)
class _Carried:
    """One tensor that passes from trip to trip. Only the first lies outside the body."""

    first: Tensor
    before: Tensor
    after: Tensor

    @property
    def axis(self) -> int:
        """Where a trip appends to the tensor, if it does."""
        return self.after.op.axis


def _rolled(
    scope: OnnxScope,
    body: Body,
    trips: Tensor,
    condition: Tensor,
    firsts: Sequence[AnyValue],
    operands: Sequence[AnyValue],
) -> list[Any]:
    graph, count = scope.graph, len(firsts)
    firsts = [branches.merged(scope, value) for value in firsts]
    wanted = [structures.structure_of(value) for value in firsts]
    # What a trip changes of a value, be it a size, the rank or a length, is left open in the next attempt.
    while True:
        inner = Subgraph(scope)
        with inner.building():
            counters = [inner.parameter((), INT64), inner.parameter((), BOOL)]
            inputs = [
                inner.parameter(*kind) for structure in wanted for kind in structures.tensor_types(structure)
            ]
            values = _rebuilt(inner.graph, inputs, wanted)
            goes_on, *results = body(inner.scope, [*counters, *values, *map(inner.captured, operands)])
            results = [branches.merged(inner.scope, result) for result in results]
        found = [structures.structure_of(result, inner.local_sizes) for result in results]
        tried, wanted = wanted, list(map(structures.merged, wanted, found))
        if tried == wanted:
            break
    with inner.building():
        outputs, rows = (
            _flattened(inner.graph, results[:count], wanted),
            _flattened(inner.graph, results[count:], found[count:]),
        )
    carried = list(map(_Carried, _flattened(graph, firsts, wanted), inputs, outputs))
    lasts, stacks = _add_operator(inner, [trips, condition], counters, goes_on, carried, rows)
    values = _rebuilt(graph, lasts, wanted)
    if condition.value and as_expr((known_sizes(trips) or [0])[0]).low > 0:
        values = [_only(value, structure) for value, structure in zip(values, found)]
    return values + _stacked_results(scope, stacks, found[count:])


def _flattened(
    graph: Graph, values: Sequence[AnyValue], each: Sequence[structures.Structure]
) -> list[Tensor]:
    return [
        tensor or structures.placeholder(graph, *kind)
        for value, structure in zip(values, each)
        for tensor, kind in zip(
            structures.flattened(graph, value, structure), structures.tensor_types(structure)
        )
    ]


def _rebuilt(graph: Graph, tensors: Sequence[Tensor], each: Sequence[structures.Structure]) -> list[AnyValue]:
    remaining = iter(tensors)
    return [structures.rebuilt(graph, remaining, structure) for structure in each]


def _only(value: AnyValue, structure: structures.Structure) -> AnyValue:
    """After at least one trip, a carried value has one of the forms that a trip gives it."""
    if not isinstance(value, Alternatives):
        return value
    pairs = zip(value.flags, value.options)
    return Alternatives.of(*zip(*(pair for pair in pairs if structures.form_of(pair[1]).key in structure)))


def _stacked_results(
    scope: OnnxScope, stacks: Sequence[Tensor], each: Sequence[structures.Structure]
) -> list[AnyValue]:
    if any(form.kind is not structures.Kind.TENSOR for structure in each for form in structure.values()):
        raise InvalidModelError("the body gives a sequence or an optional to stack, wanted a tensor")
    values = _rebuilt(scope.graph, stacks, each)
    for place, value in enumerate(values):
        if isinstance(value, Alternatives):
            flags = [branches.all_true(scope.graph, flag) for flag in value.flags]
            holds = functools.reduce(functools.partial(apply, scope.graph, "or"), flags)
            branches.require_of_data(
                scope, holds, "a loop collects results whose rank changes from trip to trip"
            )
            values[place] = Alternatives.of(flags, value.options)
    return values


def _add_operator(
    inner: Subgraph,
    bounds: Sequence[Tensor],
    counters: Sequence[Tensor],
    goes_on: Tensor,
    carried: Sequence[_Carried],
    rows: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor]]:
    """The last value of each carried tensor, and each of `rows` stacked over the trips.

    Carrying a tensor that each trip only appends to would copy it on each trip, which takes quadratic time.
    So its new parts are stacked like rows, and are appended all at once after the loop.
    """
    graph = inner.outer.graph
    inner.give([goes_on, *(each.after for each in carried), *rows])
    inner.graph.prune()
    new_parts = {each: part for each in carried if (part := _appended_part(inner, each))}
    kept = [each for each in carried if each not in new_parts]

    def finish() -> list[Tensor]:
        operands = inner.give([goes_on, *(each.after for each in kept), *rows, *new_parts.values()])
        inner.finish([*counters, *(each.before for each in kept)], operands)
        return operands

    operands = finish()
    if new_parts:
        used = symbols_in(inner.graph)
        kept += [_length_of(inner, each) for each in new_parts if each.before.shape[each.axis] in used]
        finish()
    results = iter(
        add_loop(graph, inner.graph, len(kept), *bounds, *(each.first for each in kept), *operands)
    )
    lasts, stacks = {each: next(results) for each in kept}, [next(results) for _ in rows]
    for each, parts in zip(new_parts, results):
        lasts[each] = structures.joined(
            graph, [each.first, structures.joined_rows(graph, parts, each.axis)], each.axis
        )
    return [lasts[each] for each in carried], stacks


def _appended_part(inner: Subgraph, carried: _Carried) -> Tensor | None:
    """What a trip appends, if that has the same shape on each trip and nothing reads the whole."""
    tensor, parts = carried.after, list[Tensor]()
    while inner.graph.use_count(tensor) == 1:
        if tensor is carried.before and parts:
            shapes = [replaced(tensor.shape, carried.axis, 0), *(part.shape for part in parts)]
            if any(None in structures.without(inner.local_sizes, shape) for shape in shapes):
                return None
            return structures.joined(inner.graph, parts, carried.axis)
        if not (tensor.producer and isinstance(tensor.op, Concat) and tensor.op == carried.after.op):
            break
        tensor, *parts = *tensor.producer.inputs, *parts
    return None


def _length_of(inner: Subgraph, carried: _Carried) -> _Carried:
    """An empty tensor, which tells each trip how long the one that is no longer carried would be."""
    first, before, after = (
        (each.shape[carried.axis], 0) for each in (carried.first, carried.before, carried.after)
    )
    return _Carried(
        structures.placeholder(inner.outer.graph, first, INT8),
        inner.parameter(before, INT8),
        structures.placeholder(inner.graph, after, INT8),
    )

"""Adds a loop to a graph in its simplest form.

Exporters carry weights through every trip unchanged, and end a loop of known length by a test on a counter.
Here such values become constants or plain operands, and such a test becomes a count of trips. That must
happen as the loop is added, since the count is the length of the results that later nodes read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weldnn.expr import BOOL, INDEX, INT32, INT64, Dim, Expr, as_dim, cast, is_dimension, maximum, select
from weldnn.expr.arithmetic import binary
from weldnn.graph import Graph, Literal, Tensor, known_sizes, require
from weldnn.graph.copying import Copier, is_known
from weldnn.graph.symbols import node_symbols, symbols_in
from weldnn.ops.control import Loop, Measure
from weldnn.ops.elementwise import Cast, Elementwise, apply, as_type
from weldnn.ops.movement import Reshape, reshape
from weldnn.ops.row_lists import Row, written_row

# Counters that an exporter compares as floats are exact up to this.
_EXACT_IN_FLOAT = 2**24


def add_loop(
    graph: Graph, body: Graph, carried: int, trips: Tensor, condition: Tensor, *operands: Tensor
) -> list[Tensor]:
    """The results of `Loop(body, carried)` of these inputs."""
    trips = as_type(graph, trips, INT64) if trips.dtype.is_integer else trips
    with graph.adding_for(*graph.origins):
        Loop(body, carried).infer(trips, condition, *operands)
    trip, going, *inputs = body.inputs.values()
    goes_on, *results = body.outputs.values()
    moving = [place for place in range(carried) if results[place] is not inputs[place]]
    fixed = {inputs[place]: operand for place, operand in enumerate(operands) if place not in moving}
    known = counters(graph, body, carried, operands)
    count = _count(graph, goes_on, known, fixed)
    if count is not None:
        trips, condition = _counted(graph, trips, condition, count)
    rows: dict[int, Row] = {}
    if (count or goes_on is going) and condition.value is not None and condition.value.all():
        rows = _rows(body, {place: operands[place] for place in moving}, known_sizes(trips), known)
        moving = [place for place in moving if place not in rows]
    needless = {size for row in rows.values() for size in row.sizes}

    simpler = Graph()
    simpler.assumptions |= {
        test: text for test, text in body.assumptions.items() if needless.isdisjoint(symbols_in(test))
    }
    passed = [inputs[place] for place in moving] + [
        own for own, outer in fixed.items() if not is_known(outer)
    ]
    copy = Copier(simpler).with_inputs([trip, going, *passed])
    # A body runs only while its condition is true.
    copy.tensors[going] = reshape(simpler, simpler.constant(True), going.shape)
    copy.tensors |= {own: copy(outer) for own, outer in fixed.items() if is_known(outer)}
    kept = [going if count else goes_on, *(results[place] for place in moving), *results[carried:]]
    measured = [tensor for size, tensor in body.measured.items() if size not in needless]
    copy.finish([*kept, *(row.value for row in rows.values())], measured)
    given = [operands[inputs.index(tensor)] for tensor in passed]
    found = graph.add_all(Loop(simpler, len(moving)), trips, condition, *given)
    stacked, lists = found[len(moving) : len(kept) - 1], found[len(kept) - 1 :]
    last = dict(zip(moving, found)) | {
        at: reshape(graph, t, operands[at].shape) for at, t in zip(rows, lists)
    }
    return [*(last.get(place, operands[place]) for place in range(carried)), *stacked]


def _rows(
    body: Graph, firsts: Mapping[int, Tensor], trips: list[Dim] | None, known: Mapping[Tensor, Counter]
) -> dict[int, Row]:
    """For each carried value that the loop fills wholly, by its place: what a trip writes into it."""
    inputs, results = list(body.inputs.values())[2:], list(body.outputs.values())[1:]
    nodes = body.prune()

    def trips_ahead(tensor: Tensor) -> int | None:
        counter = as_counter(tensor, known)
        if counter is None or counter.start.value is None or counter.step != 1:
            return None
        return counter.offset + int(counter.start.value.item())

    rows = {}
    for place, first in firsts.items():
        if trips and first.shape[:1] == (trips[0],):
            row = written_row(body, inputs[place], results[place], trips[0], trips_ahead)
            own = {results[place].producer, *inputs[place].consumers}
            others = [node for node in nodes if node not in own and not isinstance(node.op, Measure)]
            if row and not set(row.sizes).intersection(node_symbols(others)).difference(first.shape):
                rows[place] = row._replace(sizes=[size for size in row.sizes if size not in first.shape])
    return rows


class Counter(NamedTuple):
    """An integer that is `start` + `offset` + `step` * the trip's number. `start` lies outside the loop."""

    start: Tensor
    offset: int
    step: int


def counters(graph: Graph, body: Graph, carried: int, operands: Sequence[Tensor]) -> dict[Tensor, Counter]:
    """The body's inputs that count its trips."""
    (trip, _, *inputs), (_, *results) = body.inputs.values(), body.outputs.values()
    found = {trip: Counter(graph.constant(0, INT64), 0, 1)}
    for before, after, start in zip(inputs[:carried], results, operands):
        if before.dtype in (INT32, INT64) and before.type.size == 1:
            following = as_counter(after, {before: Counter(start, 0, 0)})
            if following and following.offset > 0:
                found[before] = Counter(start, 0, following.offset)
    return found


def as_counter(tensor: Tensor, known: Mapping[Tensor, Counter]) -> Counter | None:
    """One of the `known` counters, perhaps reshaped, cast or with a constant added."""
    op, inputs = tensor.op, tensor.producer.inputs if tensor.producer else []
    if isinstance(op, Reshape) or (isinstance(op, Cast) and tensor.dtype in (INT32, INT64)):
        return as_counter(inputs[0], known)
    if op == Elementwise("add") and tensor.type.size == 1:
        for one, other in (inputs, inputs[::-1]):
            if other.value is not None and (counter := as_counter(one, known)):
                return counter._replace(offset=counter.offset + int(other.value.item()))
    return known.get(tensor)


def _count(
    graph: Graph, test: Tensor, known: Mapping[Tensor, Counter], fixed: Mapping[Tensor, Tensor]
) -> Tensor | None:
    """The number of the trip after which `test` first fails, plus one, if counters decide that."""
    op, inputs = test.op, test.producer.inputs if test.producer else []
    if isinstance(op, Reshape):
        return _count(graph, inputs[0], known, fixed)
    if op == Elementwise("and"):
        parts = [_count(graph, part, known, fixed) for part in inputs]
        return None if None in parts else apply(graph, "minimum", *filter(None, parts))
    if not isinstance(op, Elementwise) or op.function not in (
        "less",
        "less_equal",
        "greater",
        "greater_equal",
    ):
        return None
    low, high = inputs if op.function.startswith("less") else inputs[::-1]
    is_float = low.dtype.is_float
    if is_float and low.dtype.size >= 4 and low.producer and isinstance(low.op, Cast):
        low = low.producer.inputs[0]
    counter, limit = as_counter(low, known), _outside(graph, high, fixed)
    if counter is None or limit is None:
        return None
    if is_float:
        if not is_known(limit) or not is_known(counter.start):
            return None
        size = _as_size(limit.op.values[0] if limit.producer else limit.value.item())  # type: ignore[union-attr]
        if size is None or (size <= _EXACT_IN_FLOAT) == 0:
            return None
        require(size <= _EXACT_IN_FLOAT, "a loop counts further than a float32 can")
        limit = graph.literal([size])
    limit, start = (reshape(graph, as_type(graph, each, INT64), ()) for each in (limit, counter.start))
    room = apply(graph, "subtract", limit, start)
    last = counter.offset + (0 if op.function.endswith("equal") else 1)
    return apply(
        graph, "add", apply(graph, "floor_divide", apply(graph, "subtract", room, last), counter.step), 2
    )


def _outside(graph: Graph, tensor: Tensor, fixed: Mapping[Tensor, Tensor]) -> Tensor | None:
    """The same value in the graph around the loop, if it is the same in every trip."""
    if tensor.producer and isinstance(tensor.op, Reshape | Cast):
        source = _outside(graph, tensor.producer.inputs[0], fixed)
        return source and graph.add(tensor.op, source)
    return Copier(graph)(tensor) if is_known(tensor) else fixed.get(tensor)


def _as_size(value: Expr | float) -> Dim | None:
    """A float that is a whole number, or a free dimension, as an integer."""
    if not isinstance(value, Expr):
        return int(value) if float(value).is_integer() else None
    if value.is_constant:
        return _as_size(value.low)
    size = cast(value.args[0], INDEX) if value.op == "cast" and not value.args[0].dtype.is_float else None
    return size if size is not None and is_dimension(size) else None


def _counted(graph: Graph, trips: Tensor, condition: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """The trip count and the first condition that make the body's test needless."""
    length, first = known_sizes(count), condition.op.values[0] if isinstance(condition.op, Literal) else None
    if first is not None and first.op in ("less", "less_equal") and first.args[0].dtype.is_float:
        sides = [size for size in map(_as_size, first.args) if size is not None]
        first = binary(first.op, *sides) if len(sides) == 2 else None
    if length and first is not None and is_dimension(first):
        # Usually the first condition is the same test, before any trip.
        size = maximum(length[0], 0) if first is (length[0] > 0) else select(first, maximum(length[0], 1), 0)
        count, condition = (
            graph.literal([as_dim(size)]),
            reshape(graph, graph.constant(True, BOOL), condition.shape),
        )
    else:
        count = apply(graph, "maximum", count, 1)
    return apply(graph, "minimum", reshape(graph, trips, ()), reshape(graph, count, ())), condition

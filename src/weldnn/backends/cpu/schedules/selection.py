"""Top-k and non-maximum suppression, each with a binary heap in the thread's own memory.

top-k, for each row:                            # threads share these
    make a heap of the first k elements, with the worst at its root
    for each later element that beats the root: replace the root
    empty the heap into the result, from the back

suppression, for each image and class:          # threads share these
    make a heap of the boxes that score above the floor, with the best at its root
    while too few are kept: take the best, and keep it unless it overlaps a kept one
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.scanning import each_hit, element, measuring_kernel
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    FLOAT32,
    INDEX,
    INT32,
    INT64,
    Dim,
    DType,
    Expr,
    as_dim,
    as_expr,
    bitcast,
    cast,
    clamp,
    constant,
    element_count,
    equal,
    exp,
    load,
    maximum,
    minimum,
    reduce,
    select,
)
from weldnn.graph import known_sizes, replaced, unflatten
from weldnn.ops.selection import NonMaxSuppression, TopK
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer, Role

# For each element that is looked at, and for each that passes through the heap.
_SCAN_CYCLES, _HEAP_CYCLES = 1, 200
_COUNT = (0, 2**31)


def _sort_key(value: Expr) -> Expr:
    """A signed integer in the same order. NaN ranks above infinity, and -0 equals 0."""
    dtype = INT32 if value.dtype.size < 8 else INT64
    if value.dtype.is_float:
        bits, infinity = bitcast(value, dtype), bitcast(constant(value.dtype.high, value.dtype), dtype)
        magnitude = minimum(bits & dtype.high, infinity + 1)
        return select((bits < 0) & (magnitude <= infinity), -magnitude, magnitude)
    return bitcast(value, dtype) ^ dtype.low if value.dtype.high > dtype.high else cast(value, dtype)


def _current(writer: KernelWriter, buffer: Buffer, offset: Dim) -> Expr:
    """What a buffer holds at this point. The writer would reuse an earlier `load` of the same offset."""
    return writer.bind(writer.load(buffer, as_expr(offset)))


class _Entry(NamedTuple):
    key: Expr
    position: Expr

    def beats(self, other: _Entry) -> Expr:
        """Among equal keys the first position wins."""
        return (self.key > other.key) | (equal(self.key, other.key) & (self.position < other.position))

    def or_else(self, condition: Expr, other: _Entry) -> _Entry:
        return _Entry(*(select(condition, one, another) for one, another in zip(self, other)))


class _Heap:
    def __init__(self, writer: KernelWriter, dtype: DType, capacity: Dim, has_best_at_root: bool) -> None:
        self._writer, self._has_best_at_root = writer, has_best_at_root
        self._buffers = [Buffer(each, capacity, Role.SCRATCH) for each in (dtype, INDEX)]

    def __getitem__(self, place: Dim) -> _Entry:
        return _Entry(*(_current(self._writer, buffer, place) for buffer in self._buffers))

    def __setitem__(self, place: Dim, entry: _Entry) -> None:
        for buffer, value in zip(self._buffers, entry):
            self._writer.store(buffer, as_expr(place), value)

    def _lies_above(self, one: _Entry, other: _Entry) -> Expr:
        return one.beats(other) if self._has_best_at_root else other.beats(one)

    def arrange(self, size: Dim) -> None:
        """Make a heap of entries that were stored in any order."""
        with self._writer.loop(size // 2) as step:
            self.sift(size // 2 - 1 - step, size, self[size // 2 - 1 - step])

    def sift(self, place: Dim, size: Dim, entry: _Entry) -> None:
        """Replace the entry at `place`, and move the new one down as far as it belongs."""
        writer, last = self._writer, maximum(size - 1, 0)
        hole = writer.new_local(as_expr(place))
        with writer.repeat() as again:
            parent = writer.bind(writer.get(hole), _COUNT)
            places = [minimum(2 * parent + side, last) for side in (1, 2)]
            left, right = (self[each] for each in places)
            takes_right = self._lies_above(right, left)
            child = right.or_else(takes_right, left)
            sinks = (2 * parent + 1 < size) & self._lies_above(child, entry)
            self[parent] = child.or_else(sinks, entry)
            writer.assign(hole, select(takes_right, places[1], places[0]))
            again.append(writer(sinks))


def top_k(group: Group) -> Iterator[ScheduledKernel]:
    node, accessors = group.anchor, group.accessors
    op, source = node.op, node.inputs[0]
    assert isinstance(op, TopK)
    length, count = source.shape[op.axis], node.output.shape[op.axis]
    rows = replaced(source.shape, op.axis, 1)

    def emit(writer: KernelWriter, span: Span, _: Span) -> None:
        with writer.when(count > 0), writer.loop(span[1], span[0]) as row:
            index = unflatten(row, rows)

            def value(position: Expr) -> Expr:
                return accessors.operand(source)[replaced(index, op.axis, position)]

            def entry(position: Expr) -> _Entry:
                key = _sort_key(value(position))
                return _Entry(key if op.largest else ~key, position)

            heap = _Heap(writer, entry(row).key.dtype, count, has_best_at_root=False)
            with writer.loop(count) as position:
                heap[position] = entry(position)
            heap.arrange(count)
            each_hit(
                writer,
                length - count,
                lambda later: entry(count + later).key > heap[0].key,
                lambda later: heap.sift(0, count, entry(count + later)),
            )
            with writer.loop(count) as step:
                place, position = count - 1 - step, heap[0].position
                for tensor, result in zip(node.outputs, (value(position), position)):
                    writer.store(*accessors.store(tensor, replaced(index, op.axis, place), result))
                heap.sift(0, place, heap[place])

    if op.owns(count):
        yield measuring_kernel(group, element(group, 1))
    cycles = element_count(rows) * (length * _SCAN_CYCLES + count * _HEAP_CYCLES)
    yield ScheduledKernel("top-k", [group], Workload(element_count(rows), 1, cycles), emit)


def suppression(group: Group) -> Iterator[ScheduledKernel]:
    is_padded = not isinstance(group.anchor.op, NonMaxSuppression)
    return _padded_suppression(group) if is_padded else _listed_suppression(group)


def _suppress(
    writer: KernelWriter,
    group: Group,
    corners: Callable[[Expr], Sequence[Expr]],
    score: Callable[[Expr], Expr],
    keep: Callable[[Expr, Expr, Expr], None],
) -> Expr:
    """What `ops.selection.suppress` does.

    Calls `keep(rank, box, score)`, and gives the count that is kept.
    """
    node = group.anchor
    boxes = node.inputs[1].shape[-1]
    limit = writer.opaque(cast(clamp(cast(element(group, 2), INT64), 0, INT32.high), INDEX))
    most_overlap, floor, *sigma = (
        writer.bind(writer(element(group, at))) for at in range(3, len(node.inputs))
    )
    heap = _Heap(writer, INT32, boxes, has_best_at_root=True)
    kept = [Buffer(FLOAT32, boxes, Role.SCRATCH) for _ in range(4)]
    # Soft suppression lowers a box's score only when the box comes up, by the boxes kept since it last did.
    scores, compared = Buffer(FLOAT32, boxes, Role.SCRATCH), Buffer(INDEX, boxes, Role.SCRATCH)
    waiting_count, kept_count = (writer.new_local(constant(0)) for _ in range(2))

    def add(box: Expr) -> None:
        place = writer.bind(writer.get(waiting_count), _COUNT)
        heap[place] = _Entry(_sort_key(score(box)), box)
        writer.store(scores, box, score(box))
        writer.store(compared, box, constant(0))
        writer.assign(waiting_count, place + 1)

    def take_best(waiting: Expr, rank: Expr) -> None:
        box = heap[0].position
        first, second = corners(box)[:2], corners(box)[2:]
        own = [writer.bind(writer(edge(a, b))) for edge in (minimum, maximum) for a, b in zip(first, second)]
        start, before = writer.bind(writer.load(compared, box), _COUNT), _current(writer, scores, box)

        def overlap(other: Expr) -> Expr:
            return _intersection_over_union(own, [load(buffer, start + other) for buffer in kept])

        def is_too_close(other: Expr) -> Expr:
            is_listed = isinstance(node.op, NonMaxSuppression)
            return cast(overlap(other) > most_overlap if is_listed else overlap(other) >= most_overlap, INT32)

        others, after = [writer.opaque(maximum(rank - start, 0))], before
        if sigma:
            squares = reduce("sum", others, lambda other: overlap(other) * overlap(other))
            after = select(sigma[0] > 0, before * exp(-0.5 / sigma[0] * squares), before)
        stays = writer.bind(writer((reduce("maximum", others, is_too_close) < 1) & (after > floor)))
        after = writer.bind(writer(after))
        waits = stays & ~equal(after, before)
        with writer.when(stays & ~waits):
            keep(rank, box, after)
            for buffer, edge in zip(kept, own):
                writer.store(buffer, rank, edge)
            writer.assign(kept_count, rank + 1)
        writer.store(scores, box, after)
        writer.store(compared, box, rank)
        remaining = writer.opaque(select(waits, waiting, waiting - 1))
        heap.sift(0, remaining, _Entry(_sort_key(after), box).or_else(waits, heap[waiting - 1]))
        writer.assign(waiting_count, remaining)

    each_hit(writer, boxes, lambda box: score(box) > floor, add)
    heap.arrange(writer.bind(writer.get(waiting_count), _COUNT))
    with writer.repeat() as again:
        waiting, rank = (writer.bind(writer.get(each), _COUNT) for each in (waiting_count, kept_count))
        again.append(writer(goes_on := (waiting > 0) & (rank < limit)))
        with writer.when(goes_on):
            take_best(waiting, rank)
    return writer.bind(writer.get(kept_count), _COUNT)


def _intersection_over_union(one: Sequence[Expr], other: Sequence[Expr]) -> Expr:
    """Of two boxes, each given by its low corner and then its high one."""
    height, width = (
        maximum(minimum(one[axis + 2], other[axis + 2]) - maximum(one[axis], other[axis]), 0.0)
        for axis in range(2)
    )
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other))
    shared = height * width
    return select(shared > 0, shared / (first + second - shared), 0.0)


def _listed_suppression(group: Group) -> Iterator[ScheduledKernel]:
    """Each class lists its boxes by itself. Once they are counted, a last kernel joins the lists."""
    node, accessors = group.anchor, group.accessors
    boxes, scores = map(accessors.operand, node.inputs[:2])
    *lists, length = scores.shape
    count = element_count(tuple(lists))
    room = as_dim(clamp((known_sizes(node.inputs[2]) or [length])[0], 0, length))
    chosen, counts = Buffer(INT32, count * room), Buffer(INDEX, count)

    def suppress(writer: KernelWriter, span: Span, _: Span) -> None:
        with writer.loop(span[1], span[0]) as row:
            image, category = unflatten(row, tuple(lists))

            def corners(box: Expr) -> Sequence[Expr]:
                values = [boxes[image, box, at] for at in range(4)]
                if not getattr(node.op, "centred"):  # noqa: B009
                    return values
                halves = [maximum(size, 0.0) / 2.0 for size in values[2:]]
                return [centre + half * side for side in (-1.0, 1.0) for centre, half in zip(values, halves)]

            def keep(rank: Expr, box: Expr, _: Expr) -> None:
                writer.store(chosen, row * room + rank, cast(box, INT32))

            writer.store(
                counts, row, _suppress(writer, group, corners, lambda box: scores[image, category, box], keep)
            )

    def join(writer: KernelWriter, *grid: object) -> None:
        written = writer.new_local(constant(0))
        with writer.loop(count) as row, writer.loop(writer.bind(writer.load(counts, row), _COUNT)) as rank:
            place = writer.value_of(written)
            for column, value in enumerate((*unflatten(row, tuple(lists)), load(chosen, row * room + rank))):
                writer.store(*accessors.store(node.output, (place, column), value))
            writer.assign(written, place + 1)

    cycles = count * (length * _SCAN_CYCLES + minimum(length, 32) * _HEAP_CYCLES)
    yield ScheduledKernel("suppression", [group], Workload(count, 1, cycles), suppress)
    yield measuring_kernel(group, reduce("sum", [count], lambda row: cast(load(counts, row), INT64)))
    yield ScheduledKernel("join lists", [group], Workload(1, 1, 0), join)


def _padded_suppression(group: Group) -> Iterator[ScheduledKernel]:
    node, accessors = group.anchor, group.accessors
    boxes, scores = map(accessors.operand, node.inputs[:2])
    (size,) = node.output.shape

    def emit(writer: KernelWriter, *grid: object) -> None:
        def keep(rank: Expr, *values: Expr) -> None:
            for tensor, value in zip(node.outputs, values):
                writer.store(*accessors.store(tensor, (rank,), value))

        count = _suppress(
            writer, group, lambda box: [boxes[box, at] for at in range(4)], scores.__getitem__, keep
        )
        with writer.loop(size, count) as rank:
            keep(rank, constant(0), constant(0))
        writer.store(*accessors.store(node.outputs[2], (), count))

    if getattr(node.op, "owns")(size):  # noqa: B009
        yield measuring_kernel(group, element(group, 2))
    yield ScheduledKernel("suppression", [group], Workload(1, 1, 0), emit)

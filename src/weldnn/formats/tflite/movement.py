"""Shapes, and operators that only move elements. They work on the stored values, whatever those stand for."""

from __future__ import annotations

import numpy as np

from weldnn.expr import Dim, as_dim, as_expr, clamp, equal, maximum, select
from weldnn.formats.tflite.operation import LOWEST_OFFSET, Operation, converts
from weldnn.formats.tflite.tensors import element_type
from weldnn.graph import (
    Shape,
    Tensor,
    broadcast_shapes,
    can_decide,
    ceil_divide,
    decide,
    known_sizes,
    normal_axis,
    require,
)
from weldnn.ops.broadcasting import expand, fitted_shapes
from weldnn.ops.indexing import Gather, Range, UpdateSlice
from weldnn.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Slice,
    Tile,
    drop_axes,
    insert_axis,
    reshape,
    resolved_shape,
    reverse_axis,
    split,
    stack,
    transpose,
    unstack,
)


def _pair_axis(operation: Operation, position: int = 0) -> tuple[int, ...]:
    """The last axis of a complex input, for its real and imaginary parts. The file does not count it."""
    return (2,) if operation.input(position).type == "complex64" else ()


def _shape(operation: Operation, position: int = 0) -> Shape:
    shape = operation.stored(position).shape
    return shape[: len(shape) - len(_pair_axis(operation, position))]


def _reshaped(operation: Operation, shape: Shape) -> Tensor:
    return reshape(operation.graph, operation.stored(0), shape + _pair_axis(operation))


@converts("RESHAPE", takes_complex=True)
def _reshape(operation: Operation) -> Tensor:
    # Converters write the shape both as an option and as an input. The input wins.
    shape = operation.option_integers("new_shape")
    if operation.has(1) and operation.stored(1).rank == 1:
        return reshape(
            operation.graph,
            operation.stored(0),
            resolved_shape(operation.stored(0), operation.sizes(1, minimum=-1) + _pair_axis(operation)),
        )
    # Old converters wrote the shape of a scalar as [0].
    return _reshaped(operation, () if shape == (0,) else shape)


@converts("SQUEEZE", takes_complex=True)
def _squeeze(operation: Operation) -> Tensor:
    shape = _shape(operation)
    axes = {normal_axis(axis, len(shape)) for axis in operation.option_integers("squeeze_dims")}
    axes = axes or {axis for axis, size in enumerate(shape) if can_decide(size) and decide(equal(size, 1))}
    return drop_axes(operation.graph, operation.stored(0), axes)


@converts("EXPAND_DIMS", takes_complex=True)
def _expand_dims(operation: Operation) -> Tensor:
    axis = normal_axis(operation.integer(1), len(_shape(operation)) + 1)
    return insert_axis(operation.graph, operation.stored(0), axis)


@converts("TRANSPOSE", takes_complex=True)
def _transpose(operation: Operation) -> Tensor:
    source, rank = operation.stored(0), len(_shape(operation))
    permutation = tuple(normal_axis(axis, rank) for axis in operation.integers(1, rank))
    return transpose(operation.graph, source, permutation + tuple(range(rank, source.rank)))


@converts("CONCATENATION", takes_complex=True)
def _concatenation(operation: Operation) -> Tensor:
    axis = normal_axis(operation.option("axis"), len(_shape(operation)))
    if operation.activation():
        return operation.activated(
            operation.graph.add(Concat(axis), *map(operation.real, operation.positions))
        )
    return operation.graph.add(Concat(axis), *map(operation.stored_like_output, operation.positions))


@converts("PACK", takes_complex=True)
def _pack(operation: Operation) -> Tensor:
    operation.check_option("values_count", len(operation.positions))
    axis = normal_axis(operation.option("axis"), len(_shape(operation)) + 1)
    return stack(operation.graph, list(map(operation.stored_like_output, operation.positions)), axis)


@converts("UNPACK", takes_complex=True)
def _unpack(operation: Operation) -> list[Tensor]:
    shape, count = _shape(operation), len(operation.record.outputs)
    axis = normal_axis(operation.option("axis"), len(shape))
    operation.check_option("num", count)
    require(int(shape[axis]) == count, f"there are {count} outputs, wanted {shape[axis]}")
    return unstack(operation.graph, operation.stored(0), axis)


@converts("SPLIT", takes_complex=True)
def _split(operation: Operation) -> list[Tensor]:
    shape, count = _shape(operation, 1), len(operation.record.outputs)
    axis = normal_axis(operation.integer(0), len(shape))
    operation.check_option("num_splits", count)
    require(count > 0, "there are no outputs")
    return split(operation.graph, operation.stored(1), axis, (shape[axis] // count,) * count)


@converts("SPLIT_V", takes_complex=True)
def _split_v(operation: Operation) -> list[Tensor]:
    shape, sizes = _shape(operation), operation.sizes(1, len(operation.record.outputs))
    axis = normal_axis(operation.integer(2), len(shape))
    operation.check_option("num_splits", len(sizes))
    rest = shape[axis] - sum(size for size in sizes if size != -1)
    sizes = tuple(rest if size == -1 else size for size in sizes)
    return split(operation.graph, operation.stored(0), axis, sizes)


def _sliced(operation: Operation, starts: Shape, counts: Shape, steps: tuple[int, ...]) -> Tensor:
    pair = _pair_axis(operation)
    op = Slice(starts + (0,) * len(pair), counts + pair, steps + (1,) * len(pair))
    return operation.graph.add(op, operation.stored(0))


@converts("SLICE", takes_complex=True)
def _slice(operation: Operation) -> Tensor:
    shape = _shape(operation)
    counts = operation.sizes(2, len(shape))
    if known_sizes(operation.stored(1)) is None and -1 not in counts:
        # The start comes from data but the size is fixed, so a gather saves measuring on the host.
        graph, result = operation.graph, operation.stored(0)
        for axis, start in enumerate(_starts(operation, 1)):
            if counts[axis] != shape[axis]:
                places = graph.add(Range(counts[axis]), start, graph.constant(1, start.dtype))
                result = graph.add(Gather(axis), result, places)
        return result
    starts = operation.sizes(1, len(shape))
    counts = tuple(
        size - start if count == -1 else count for size, start, count in zip(shape, starts, counts)
    )
    return _sliced(operation, starts, counts, (1,) * len(shape))


def _starts(operation: Operation, position: int) -> list[Tensor]:
    starts, rank = operation.stored(position), len(_shape(operation))
    valid = starts.shape == (rank,) and starts.dtype.is_integer
    require(valid, f"input {position} is {starts.type}, wanted {rank} integers")
    return unstack(operation.graph, starts, 0)


@converts("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(operation: Operation) -> Tensor:
    return operation.graph.add(
        UpdateSlice(), operation.stored(0), operation.stored(1), *_starts(operation, 2)
    )


def _from_front(position: Dim, size: Dim) -> Dim:
    return as_dim(select(as_expr(position) < 0, position + size, position))


def _span(size: Dim, begin: Dim | None, end: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the count of a slice, by Python's rules."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start = first if begin is None else as_dim(clamp(_from_front(begin, size), low, high))
    stop = last if end is None else as_dim(clamp(_from_front(end, size), low, high))
    return start, as_dim(maximum(ceil_divide(stop - start if step > 0 else start - stop, abs(step)), 0))


@converts("STRIDED_SLICE", takes_complex=True)
def _strided_slice(operation: Operation) -> Tensor:
    shape, begins = _shape(operation), operation.sizes(1, minimum=LOWEST_OFFSET)
    ends, strides = operation.sizes(2, len(begins), LOWEST_OFFSET), operation.integers(3, len(begins))
    require(0 not in strides, f"strides are {list(strides)}, wanted no zero")
    whole_begin, whole_end, ellipsis, new, shrunk = (
        {entry for entry in range(len(begins)) if operation.option(name + "_mask") >> entry & 1}
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    skipped = len(shape) - (len(begins) - len(ellipsis | new))
    require(len(ellipsis) <= 1 and skipped >= 0, f"the slice does not fit an input of rank {len(shape)}")
    ends_are_lengths = operation.option("offset")
    starts: list[Dim] = [0] * len(shape)
    counts, steps = list(shape), [1] * len(shape)
    result: list[Dim] = []
    axis = 0
    for entry, (begin, end, step) in enumerate(zip(begins, ends, strides)):
        if entry in ellipsis:
            result += shape[axis : axis + skipped]
            axis += skipped
            continue
        if entry in new:
            result.append(1)
            continue
        if entry in shrunk:
            starts[axis], counts[axis] = 0 if entry in whole_begin else _from_front(begin, shape[axis]), 1
        else:
            starts[axis], counts[axis] = _span(
                shape[axis],
                None if entry in whole_begin else begin,
                None if entry in whole_end or ends_are_lengths else end,
                step,
            )
            if ends_are_lengths and entry not in whole_end:
                # A length has the sign of its step.
                wanted = ceil_divide(end if step > 0 else -end, abs(step))
                counts[axis] = as_dim(clamp(as_expr(wanted), 0, counts[axis]))
            steps[axis] = step
            result.append(counts[axis])
        axis += 1
    part = _sliced(operation, tuple(starts), tuple(counts), tuple(steps))
    return reshape(operation.graph, part, (*result, *shape[axis:], *_pair_axis(operation)))


@converts("REVERSE_V2", takes_complex=True)
def _reverse(operation: Operation) -> Tensor:
    result, shape = operation.stored(0), _shape(operation)
    for axis in sorted({normal_axis(axis, len(shape)) for axis in operation.integers(1)}):
        result = reverse_axis(operation.graph, result, axis)
    return result


@converts("PAD", "PADV2", takes_complex=True)
def _pad(operation: Operation) -> Tensor:
    widths = operation.pairs(1, len(_shape(operation))) + ((0, 0),) * len(_pair_axis(operation))
    value = operation.stored_like_output(2) if operation.has(2) else operation.zero()
    return operation.graph.add(Pad(widths), operation.stored(0), value)


@converts("MIRROR_PAD")
def _mirror_pad(operation: Operation) -> Tensor:
    source, mode = operation.stored(0), operation.option("mode").lower()
    return operation.graph.add(Pad(operation.pairs(1, source.rank), mode), source)


@converts("TILE", takes_complex=True)
def _tile(operation: Operation) -> Tensor:
    repeats = operation.sizes(1, len(_shape(operation))) + (1,) * len(_pair_axis(operation))
    return operation.graph.add(Tile(repeats), operation.stored(0))


@converts("BROADCAST_TO", takes_complex=True)
def _broadcast_to(operation: Operation) -> Tensor:
    return expand(operation.graph, operation.stored(0), operation.sizes(1) + _pair_axis(operation))


@converts("BROADCAST_ARGS")
def _broadcast_args(operation: Operation) -> Tensor:
    shape = broadcast_shapes(*fitted_shapes(operation.graph, [operation.sizes(0), operation.sizes(1)]))
    return operation.graph.literal(shape, element_type(operation.output()))


@converts("FILL")
def _fill(operation: Operation) -> Tensor:
    value = reshape(operation.graph, operation.stored(1), ())
    return operation.graph.add(Broadcast(operation.sizes(0)), value)


@converts("ZEROS_LIKE")
def _zeros_like(operation: Operation) -> Tensor:
    return operation.graph.add(Broadcast(operation.stored(0).shape), operation.zero())


@converts("SHAPE", takes_complex=True)
def _shape_of(operation: Operation) -> Tensor:
    operation.check_option("out_type", operation.output().type.upper())
    return operation.graph.literal(_shape(operation), element_type(operation.output()))


@converts("RANK", takes_complex=True)
def _rank(operation: Operation) -> Tensor:
    return operation.graph.constant(np.int32(len(_shape(operation))))

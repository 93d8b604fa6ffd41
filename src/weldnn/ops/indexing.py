"""Operators that find elements by indices in the data, and those that make indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn import expr, limits
from weldnn.errors import InputError
from weldnn.expr import INDEX, INT8, INT32, INT64, Dim, DType, Expr, cast, checked, element_count, select
from weldnn.graph import (
    Assign,
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Procedure,
    Repeat,
    Shape,
    Step,
    Tensor,
    TensorType,
    normal_axis,
    replaced,
    require,
    same_shape,
    same_size,
    unflatten,
)
from weldnn.ops.control import DataSized, data_size
from weldnn.ops.elementwise import FUNCTIONS, Cast, Elementwise, Where, apply
from weldnn.ops.movement import Selector, copy_step, insert_axis, reshape, slice_axis, transpose


def _position(index: Expr, size: Dim, from_end: bool) -> Expr:
    """An index from the data as a position on an axis. With `from_end`, -1 is the last element."""
    index = cast(index, INT64)
    return checked(select(index < 0, index + cast(size, INT64), index) if from_end else index, size)


def _check_indices(indices: Tensor, sizes: Shape) -> None:
    require(indices.dtype.is_integer, f"the indices have type {indices.dtype}, wanted integers")
    # A kernel reads position 0 for an index out of range before it reports the error, so that must exist.
    require((element_count(sizes) > 0) | (indices.type.size <= 0), "there are indices into an empty axis")


def _check_constants(indices: np.ndarray, size: Dim, from_end: bool) -> tuple[int, int]:
    low, high = int(indices.min()), int(indices.max())
    message = f"the indices run from {low} to {high}, wanted them within an axis of size {size}"
    require((low >= (-size if from_end else 0)) & (high < size), message)
    return low, high


def _batch_shape(source: Tensor, indices: Tensor, count: int) -> Shape:
    message = f"{source.type} and its indices {indices.type} do not share {count} batch axes"
    require(0 <= count <= min(source.rank, indices.rank), message)
    return tuple(same_size(source.shape[axis], indices.shape[axis], message) for axis in range(count))


def _slice_shape(source: Tensor, indices: Tensor, batch_axes: int) -> Shape:
    """The shape of what one row of N-dimensional indices picks out."""
    message = f"the indices have shape {list(indices.shape)}, wanted rows that fit {list(source.shape)}"
    require(indices.rank > batch_axes and batch_axes + int(indices.shape[-1]) <= source.rank, message)
    stop = batch_axes + int(indices.shape[-1])
    _check_indices(indices, source.shape[batch_axes:stop])
    return source.shape[stop:]


def _row_positions(indices: Operand, row: Index, sizes: Shape, from_end: bool) -> list[Expr]:
    return [_position(indices[*row, axis], sizes[axis], from_end) for axis in range(int(indices.shape[-1]))]


def _check_elements(source: Tensor, indices: Tensor, axis: int) -> None:
    message = f"the indices have shape {list(indices.shape)}, wanted one that fits in {list(source.shape)}"
    require(0 <= axis < source.rank == indices.rank, message)
    for size, count in zip(replaced(source.shape, axis, 0), replaced(indices.shape, axis, 0)):
        require(count <= size, message)
    _check_indices(indices, (source.shape[axis],))


class _Gathering(Selector):
    pattern = Pattern.SAMPLING

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[:1]


@dataclass(frozen=True)
class Gather(_Gathering):
    """Inputs: data and indices, whose axes replace `axis`, but for the `batch_axes` that both start with."""

    axis: int
    batch_axes: int = 0
    from_end: bool = False

    @property
    def per_axis_fields(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return None if self.batch_axes else ()

    def infer(self, source: Tensor, indices: Tensor) -> TensorType:
        batch = _batch_shape(source, indices, self.batch_axes)
        message = f"axis is {self.axis}, wanted {len(batch)} to {source.rank - 1}"
        require(len(batch) <= self.axis < source.rank, message)
        _check_indices(indices, (source.shape[self.axis],))
        if indices.value is not None and indices.value.size:
            _check_constants(indices.value, source.shape[self.axis], self.from_end)
        before, after = source.shape[len(batch) : self.axis], source.shape[self.axis + 1 :]
        return TensorType((*batch, *before, *indices.shape[len(batch) :], *after), source.dtype)

    def compute(self, index: Index, source: Operand, indices: Operand) -> Expr:
        stop = self.axis + len(indices.shape) - self.batch_axes
        chosen = indices[index[: self.batch_axes] + index[self.axis : stop]]
        size, constants = source.shape[self.axis], indices.tensor.value
        # Constants were checked once, in `infer`.
        if constants is not None and constants.min(initial=0) >= 0:
            position = expr.clamp(cast(chosen, INDEX), 0, size - 1)
        else:
            position = _position(chosen, size, self.from_end)
        return source[*index[: self.axis], position, *index[stop:]]


@dataclass(frozen=True)
class GatherND(_Gathering):
    """Inputs: data and indices. Each row of the indices is a position on the axes after `batch_axes`."""

    batch_axes: int = 0
    from_end: bool = False

    def infer(self, source: Tensor, indices: Tensor) -> TensorType:
        batch = _batch_shape(source, indices, self.batch_axes)
        picked = _slice_shape(source, indices, self.batch_axes)
        return TensorType((*batch, *indices.shape[len(batch) : -1], *picked), source.dtype)

    def compute(self, index: Index, source: Operand, indices: Operand) -> Expr:
        stop = len(indices.shape) - 1
        chosen = _row_positions(indices, index[:stop], source.shape[self.batch_axes :], self.from_end)
        return source[*index[: self.batch_axes], *chosen, *index[stop:]]


@dataclass(frozen=True)
class GatherElements(_Gathering):
    """Inputs: data, and indices of the output's shape, each of which replaces the position on `axis`."""

    axis: int
    from_end: bool = False

    def infer(self, source: Tensor, indices: Tensor) -> TensorType:
        _check_elements(source, indices, self.axis)
        return TensorType(indices.shape, source.dtype)

    def compute(self, index: Index, source: Operand, indices: Operand) -> Expr:
        chosen = _position(indices[index], source.shape[self.axis], self.from_end)
        return source[replaced(index, self.axis, chosen)]


class UpdateSlice(Operator):
    """Inputs: data, an update, and its start on each axis, which moves back as far as the update needs."""

    pattern = Pattern.SAMPLING
    is_update = True

    def infer(self, source: Tensor, update: Tensor, *starts: Tensor) -> TensorType:
        message = f"the update is {update.type}, wanted one that fits in {source.type}"
        require(source.rank == update.rank == len(starts) and source.dtype is update.dtype, message)
        for size, count, start in zip(source.shape, update.shape, starts):
            require(count <= size, message)
            require(start.dtype.is_integer and start.type.size == 1, f"a start is {start.type}")
        return source.type

    def compute(self, index: Index, source: Operand, update: Operand, *starts: Operand) -> Expr:
        places = [position - start for position, start in zip(index, self._corner(source, update, starts))]
        is_inside = (test for at, count in zip(places, update.shape) for test in (at >= 0, at < count))
        return expr.guard(expr.all_of(is_inside), update[places], source[index])

    def steps(
        self, outputs: Sequence[Operand], source: Operand, update: Operand, *starts: Operand
    ) -> Sequence[Step]:
        axes = expr.positions(update.shape)
        index = [position + start for position, start in zip(axes, self._corner(source, update, starts))]
        return [copy_step(outputs[0], source), Assign(outputs[0], axes, index, update[axes])]

    @staticmethod
    def _corner(source: Operand, update: Operand, starts: Sequence[Operand]) -> list[Dim]:
        """Where the update's first element goes."""
        corner: list[Dim] = []
        for size, count, start in zip(source.shape, update.shape, starts):
            given = cast(expr.clamp(cast(start[[0] * len(start.shape)], INT64), 0, INT32.high), INDEX)
            corner.append(0 if size == count else expr.minimum(given, size - count))
        return corner


@dataclass(frozen=True, kw_only=True)
class _Scatter(Procedure):
    """Inputs: data, indices and updates. The output is the data with the updates written in, in order.

    `combine` names the elementwise function of the old value and the update; without it the update replaces.
    """

    is_update = True
    combine: str | None = None
    from_end: bool = False

    def result_type(self, source: Tensor, updates: Tensor, wanted: Shape) -> tuple[TensorType, ...]:
        message = f"the updates are {updates.type}, wanted {source.dtype}{list(wanted)}"
        require(updates.dtype is source.dtype, message)
        same_shape(updates.shape, wanted, message)
        if self.combine:
            Elementwise(self.combine).result_type(source.dtype, updates.dtype)
        return (source.type,)

    def scattered(
        self, result: Operand, source: Operand, counter: Expr, axes: Index, place: Shape, update: Expr
    ) -> Sequence[Step]:
        """Updates that may hit the same element differ in `counter`, whose loop applies them in order."""
        if self.combine:
            update = FUNCTIONS[self.combine].formula(result[place], update)
        return [copy_step(result, source), Repeat(counter, [Assign(result, axes, place, update)])]


class ScatterND(_Scatter):
    """The inverse of `GatherND`."""

    def infer(self, source: Tensor, indices: Tensor, updates: Tensor) -> tuple[TensorType, ...]:
        return self.result_type(source, updates, indices.shape[:-1] + _slice_shape(source, indices, 0))

    def steps(
        self, outputs: Sequence[Operand], source: Operand, indices: Operand, updates: Operand
    ) -> Sequence[Step]:
        counter = expr.variable(element_count(indices.shape[:-1]))
        row = unflatten(counter, indices.shape[:-1])
        axes = expr.positions(updates.shape[len(row) :])
        place = (*_row_positions(indices, row, source.shape, self.from_end), *axes)
        return self.scattered(outputs[0], source, counter, axes, place, updates[row + axes])


@dataclass(frozen=True)
class ScatterElements(_Scatter):
    """The inverse of `GatherElements`."""

    axis: int

    def infer(self, source: Tensor, indices: Tensor, updates: Tensor) -> tuple[TensorType, ...]:
        _check_elements(source, indices, self.axis)
        return self.result_type(source, updates, indices.shape)

    def steps(
        self, outputs: Sequence[Operand], source: Operand, indices: Operand, updates: Operand
    ) -> Sequence[Step]:
        counter = expr.variable(indices.shape[self.axis])
        axes = expr.positions(replaced(indices.shape, self.axis, 1))
        here = replaced(axes, self.axis, counter)
        place = replaced(axes, self.axis, _position(indices[here], source.shape[self.axis], self.from_end))
        return self.scattered(outputs[0], source, counter, axes, place, updates[here])


@dataclass(frozen=True)
class Range(Operator):
    """Inputs: a start and a step, one number each. Gives `count` values."""

    pattern = Pattern.SAMPLING
    coordinate_inputs = slice(None)
    count: Dim

    def infer(self, start: Tensor, step: Tensor) -> TensorType:
        valid = start.type.size == step.type.size == 1 and start.dtype is step.dtype is not expr.BOOL
        require(valid, f"a range starts at {start.type} and steps by {step.type}, wanted two like numbers")
        return TensorType((self.count,), start.dtype)

    def compute(self, index: Index, start: Operand, step: Operand) -> Expr:
        first, stride = (operand[[0] * len(operand.shape)] for operand in (start, step))
        return cast(index[0], first.dtype) * stride + first


def range_length(start: float, limit: float, step: float) -> int | None:
    """How many values a range of floats has, or None if it has no end within our limit.

    The quotient is taken in float64: from 0 to 1 in steps of float32(0.04) there are 26 values, not 25.
    """
    steps = (limit - start) / step if step else math.nan
    return math.ceil(max(steps, 0)) if steps <= limits.TENSOR_ELEMENTS else None


class MeasureRange(DataSized):
    """Inputs: a start, a limit and a step. Gives an empty tensor whose second size is `range_length`."""

    bad_size = "a range is too long, or has a step of 0"

    def infer(self, *bounds: Tensor) -> TensorType:
        return TensorType((0, data_size(self.size_name)), INT8)

    def run(self, *bounds: np.ndarray) -> Sequence[np.ndarray]:
        start, limit, step = (bound.item() for bound in bounds)
        length = range_length(start, limit, step)
        if length is None:
            raise InputError(self.bad_size)
        return [np.empty((0, length), np.int8)]


@dataclass(frozen=True)
class Triangle(Operator):
    """Inputs: matrices, and the last diagonal to keep, counted up from the main one. The rest is zero."""

    pattern = Pattern.SAMPLING
    upper: bool

    def infer(self, source: Tensor, diagonal: Tensor) -> TensorType:
        require(source.rank >= 2, f"the input has shape {list(source.shape)}, wanted rank 2 or more")
        valid = diagonal.type.size == 1 and diagonal.dtype.is_integer
        require(valid, f"the diagonal is {diagonal.type}, wanted one integer")
        return source.type

    def compute(self, index: Index, source: Operand, diagonal: Operand) -> Expr:
        offset, cut = cast(index[-1] - index[-2], INT64), cast(diagonal[[0] * len(diagonal.shape)], INT64)
        return select(offset >= cut if self.upper else offset <= cut, source[index], 0)


def gather(
    graph: Graph, source: Tensor, indices: Tensor, axis: int, batch_axes: int = 0, from_end: bool = False
) -> Tensor:
    """`Gather`, or a slice where the indices are constant and evenly spaced. `axis` may be negative."""
    axis = normal_axis(axis, source.rank)
    if indices.value is not None and indices.value.size and indices.dtype.is_integer and not batch_axes:
        values, size = indices.value.ravel().astype(np.int64), source.shape[axis]
        low, high = _check_constants(indices.value, size, from_end)
        steps = np.diff(values) if values.size > 1 else np.ones(1, int)
        if steps[0] and np.all(steps == steps[0]) and (low >= 0 or high < 0):
            start = int(values[0]) + (size if low < 0 else 0)
            part = slice_axis(graph, source, axis, start, values.size, int(steps[0]))
            return reshape(graph, part, (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :]))
    return graph.add(Gather(axis, batch_axes, from_end), source, indices)


def counting(graph: Graph, count: Dim, dtype: DType = INT64) -> Tensor:
    """0, 1, ... `count` - 1."""
    return graph.add(Range(count), graph.constant(0, dtype), graph.constant(1, dtype))


def one_hot(
    graph: Graph, indices: Tensor, depth: Dim, on: Tensor, off: Tensor, axis: int = -1, from_end: bool = False
) -> Tensor:
    """A new `axis` of size `depth` that holds `on` at each index. An index out of range gives all `off`."""
    axis = normal_axis(axis, indices.rank + 1)
    column = insert_axis(graph, graph.add(Cast(INT64), indices), axis)
    classes = reshape(graph, counting(graph, depth), (depth, *[1] * (indices.rank - axis)))
    chosen = apply(graph, "equal", column, classes)
    if from_end:
        behind = apply(graph, "subtract", classes, graph.literal([depth]))
        chosen = apply(graph, "or", chosen, apply(graph, "equal", column, behind))
    return graph.add(Where(), chosen, reshape(graph, on, ()), reshape(graph, off, ()))


def reverse_sequences(
    graph: Graph, source: Tensor, lengths: Tensor, batch_axis: int, time_axis: int
) -> Tensor:
    """Each sequence of a batch with its first `lengths` steps reversed, and the rest as they are."""
    others = [axis for axis in range(source.rank) if axis not in (batch_axis, time_axis)]
    message = f"the axes are {batch_axis} and {time_axis}, wanted two of the {source.rank} that the input has"
    require(len(others) == source.rank - 2, message)
    order = (batch_axis, time_axis, *others)
    steps = counting(graph, source.shape[time_axis])
    last = apply(graph, "subtract", reshape(graph, graph.add(Cast(INT64), lengths), (-1, 1)), 1)
    mirrored = apply(graph, "subtract", last, steps)
    places = graph.add(Where(), apply(graph, "less", mirrored, 0), steps, mirrored)
    result = gather(graph, transpose(graph, source, order), places, 1, 1)
    return transpose(graph, result, tuple(map(order.index, range(source.rank))))

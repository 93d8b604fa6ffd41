"""Operators that only move elements. They fuse into their consumers as index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import (
    INDEX,
    Dim,
    Expr,
    absolute,
    all_of,
    as_dim,
    as_expr,
    cast,
    clamp,
    element_count,
    equal,
    guard,
    maximum,
    positions,
    select,
    symbols_of,
)
from weldnn.graph import (
    Assign,
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Shape,
    Tensor,
    TensorType,
    broadcast_shapes,
    can_decide,
    decide,
    normal_axis,
    replaced,
    require,
    reshape_index,
    same_size,
)


class Selector(Operator):
    """Base of the operators that can give copies of input elements, with no arithmetic.

    Dequantising, or any other rising function, gives the same result before such an operator as after it.
    """

    pattern = Pattern.MOVEMENT

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The leading inputs that the result's elements come from. Empty if this operator does arithmetic."""
        return inputs


class Resampling(Selector):
    """Base of `Resize`, by which the passes know it without importing it."""

    @property
    def interpolates(self) -> bool:
        """Whether each result is a weighted mean of input pixels, with no fill value."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(Selector):
    """Every size is given. `reshape` below also takes -1."""

    pattern = Pattern.RESHAPE
    shape: Shape

    def infer(self, source: Tensor) -> TensorType:
        result = TensorType(self.shape, source.dtype)
        same_size(source.type.size, result.size, f"cannot reshape {list(source.shape)} to {list(self.shape)}")
        return result

    def compute(self, index: Index, source: Operand) -> Expr:
        return source[reshape_index(index, self.shape, source.shape)]

    def numpy_view(self, source: np.ndarray) -> np.ndarray | None:
        return source.reshape(self.shape) if _is_static(self.shape) else None


@dataclass(frozen=True)
class Transpose(Selector):
    """Axis i of the output is axis `permutation[i]` of the input."""

    permutation: tuple[int, ...]

    def infer(self, source: Tensor) -> TensorType:
        message = f"the permutation is {list(self.permutation)}, wanted each of {source.rank} axes once"
        require(sorted(self.permutation) == list(range(source.rank)), message)
        return TensorType(tuple(source.shape[axis] for axis in self.permutation), source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        return source[[index[self.permutation.index(axis)] for axis in range(len(index))]]

    def numpy_view(self, source: np.ndarray) -> np.ndarray:
        return source.transpose(self.permutation)


@dataclass(frozen=True)
class Slice(Selector):
    """On each axis, `shape` elements from `starts`, `steps` apart. A step may be negative."""

    per_axis_fields = ("starts", "shape", "steps")
    starts: Shape
    shape: Shape
    steps: tuple[int, ...]

    def infer(self, source: Tensor) -> TensorType:
        wanted = f"a slice of {list(self.shape)} from {list(self.starts)}"
        message = f"{wanted} does not fit in {list(source.shape)}"
        require(len(self.starts) == len(self.shape) == len(self.steps) == source.rank, message)
        for start, count, step, size in zip(self.starts, self.shape, self.steps, source.shape):
            last = start + (count - 1) * step
            require(all_of([start >= 0, start < size, last >= 0, last < size]) | (count <= 0), message)
        return TensorType(self.shape, source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        return source[[at * step + start for at, step, start in zip(index, self.steps, self.starts)]]

    def numpy_view(self, source: Any) -> np.ndarray | None:
        if not _is_static((*self.starts, *self.shape)):
            return None
        rest = source[*(slice(start, None, step) for start, step in zip(self.starts, self.steps)), ...]
        return rest[*map(slice, self.shape), ...]


@dataclass(frozen=True)
class Concat(Selector):
    per_axis_fields = ()
    axis: int

    def infer(self, *parts: Tensor) -> TensorType:
        require(len(parts) > 0, "concat has no inputs, wanted at least one")
        require(0 <= self.axis < parts[0].rank, f"axis is {self.axis}, wanted 0 to {parts[0].rank - 1}")
        shape = parts[0].shape
        for part in parts[1:]:
            message = f"cannot join {parts[0].type} and {part.type} on axis {self.axis}"
            require(part.rank == len(shape) and part.dtype is parts[0].dtype, message)
            shape = tuple(
                size + other if axis == self.axis else same_size(size, other, message)
                for axis, (size, other) in enumerate(zip(shape, part.shape))
            )
        return TensorType(shape, parts[0].dtype)

    def compute(self, index: Index, *parts: Operand) -> Expr:
        # A binary search for the part keeps the expression shallow for any count of inputs.
        position = index[self.axis]
        if len(parts) == 1:
            return parts[0][index]
        front, back = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        border: Dim = sum(part.shape[self.axis] for part in front)
        shifted = (*index[: self.axis], position - border, *index[self.axis + 1 :])
        return guard(position < border, self.compute(index, *front), self.compute(shifted, *back))


@dataclass(frozen=True)
class Pad(Selector):
    """`widths` has (before, after) for each axis; a negative width crops.

    The modes are NumPy's: constant, reflect, symmetric, edge and wrap. A second input gives the constant.
    """

    per_axis_fields = ("widths",)
    widths: tuple[tuple[Dim, Dim], ...]
    mode: str = "constant"

    def infer(self, source: Tensor, value: Tensor | None = None) -> TensorType:
        modes = ("constant", "reflect", "symmetric", "edge", "wrap")
        require(self.mode in modes, f"the padding mode is {self.mode!r}, wanted one of {', '.join(modes)}")
        require(len(self.widths) == source.rank, f"padding has {len(self.widths)} axes, wanted {source.rank}")
        if value is not None:
            message = f"the padding value is {value.type}, wanted one {source.dtype}"
            require(value.type.size == 1 and value.dtype is source.dtype, message)
        for size, widths in zip(source.shape, self.widths):
            if self.mode != "constant" and widths != (0, 0):
                require(size > 0, f"cannot pad an empty axis of {list(source.shape)} with its own elements")
        shape = tuple(before + size + after for size, (before, after) in zip(source.shape, self.widths))
        return TensorType(shape, source.dtype)

    def compute(self, index: Index, source: Operand, value: Operand | None = None) -> Expr:
        inner = [position - before for position, (before, _) in zip(index, self.widths)]
        if self.mode == "constant":
            padded = [axis for axis, widths in enumerate(self.widths) if widths != (0, 0)]
            inside = all_of((inner[axis] >= 0) & (inner[axis] < source.shape[axis]) for axis in padded)
            return guard(inside, source[inner], value[[0] * len(value.shape)] if value else 0)
        axes = zip(inner, source.shape, self.widths)
        return source[[at if widths == (0, 0) else self._inside(at, size) for at, size, widths in axes]]

    def _inside(self, position: Expr, size: Dim) -> Expr:
        """The position on the axis whose element the padding repeats at `position`."""
        if self.mode == "edge" or size == 1:
            return clamp(position, 0, size - 1)
        if self.mode == "wrap":
            return position % size
        if self.mode == "reflect":
            return size - 1 - absolute(position % maximum(2 * size - 2, 1) - (size - 1))
        turn = position % (2 * size)
        return select(turn < size, turn, 2 * size - 1 - turn)


@dataclass(frozen=True)
class Broadcast(Selector):
    """The input, broadcast against `shape`."""

    per_axis_fields = ("shape",)
    shape: Shape

    def infer(self, source: Tensor) -> TensorType:
        return TensorType(broadcast_shapes(source.shape, self.shape), source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        return source.broadcast(index)


@dataclass(frozen=True)
class Tile(Selector):
    per_axis_fields = ("repeats",)
    repeats: Shape

    def infer(self, source: Tensor) -> TensorType:
        count = len(self.repeats)
        require(count == source.rank, f"there are {count} repeats, wanted {source.rank}")
        return TensorType(tuple(map(math.prod, zip(source.shape, self.repeats))), source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        axes = zip(index, source.shape, self.repeats)
        return source[[at if count == 1 else at % size for at, size, count in axes]]


def _is_static(sizes: Shape) -> bool:
    return all(isinstance(as_dim(size), int) for size in sizes)


def reshape(graph: Graph, source: Tensor, shape: Shape) -> Tensor:
    """A reshape in which one size may be -1."""
    shape = tuple(map(as_dim, shape))
    if -1 in shape:
        axis = shape.index(-1)
        known = element_count(replaced(shape, axis, 1))
        require(shape.count(-1) == 1 and known != 0, f"cannot reshape {list(source.shape)} to {list(shape)}")
        shape = replaced(shape, axis, as_dim(source.type.size // known))
    return source if shape == source.shape else graph.add(Reshape(shape), source)


def is_derived_from(source: Tensor, size: Dim) -> bool:
    """Whether a size from data is arithmetic on those of `source`, as the count of detections may be.

    A reshape takes such a size at its word. To allow for a -1 or a 0 with another meaning would hide all its
    sizes from the layers that follow.
    """
    return {*symbols_of(size)} <= {*symbols_of(*source.shape)}


def resolved_shape(source: Tensor, shape: Shape) -> Shape:
    """A shape for `reshape`, from one whose free sizes may turn out to be -1."""
    sizes = [-1 if can_decide(size) and decide(equal(size, -1), usual=False) else size for size in shape]
    open_sizes = {
        axis: size
        for axis, size in enumerate(sizes)
        if isinstance(size, Expr) and size.low < 0 and not (can_decide(size) or is_derived_from(source, size))
    }
    rests = sizes.count(-1) + sum(cast(size < 0, INDEX) for size in open_sizes.values())
    require(rests <= 1, f"cannot reshape {list(source.shape)} to a shape with more than one -1")
    given = element_count(
        tuple(absolute(as_expr(size)) if at in open_sizes else size for at, size in enumerate(sizes))
    )
    for axis, size in open_sizes.items():
        sizes[axis] = maximum(size if -1 in sizes else select(size < 0, source.type.size // given, size), 0)
    return tuple(map(as_dim, sizes))


def transpose(graph: Graph, source: Tensor, permutation: tuple[int, ...]) -> Tensor:
    return source if permutation == tuple(range(source.rank)) else graph.add(Transpose(permutation), source)


def slice_axis(graph: Graph, source: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    axis = normal_axis(axis, source.rank)
    steps = tuple(step if other == axis else 1 for other in range(source.rank))
    starts = replaced((0,) * source.rank, axis, start)
    return graph.add(Slice(starts, replaced(source.shape, axis, count), steps), source)


def split(graph: Graph, source: Tensor, axis: int, sizes: Shape) -> list[Tensor]:
    total = source.shape[normal_axis(axis, source.rank)]
    same_size(as_dim(sum(sizes)), total, f"the parts have sizes {list(sizes)}, wanted a total of {total}")
    return [slice_axis(graph, source, axis, sum(sizes[:part]), size) for part, size in enumerate(sizes)]


def stack(graph: Graph, parts: list[Tensor], axis: int) -> Tensor:
    require(len(parts) > 0, "stack has no inputs, wanted at least one")
    axis = normal_axis(axis, parts[0].rank + 1)
    for part in parts:
        require(part.rank == parts[0].rank, f"cannot stack {parts[0].type} and {part.type}")
    return graph.add(Concat(axis), *(insert_axis(graph, part, axis) for part in parts))


def unstack(graph: Graph, source: Tensor, axis: int) -> list[Tensor]:
    axis = normal_axis(axis, source.rank)
    parts = split(graph, source, axis, (1,) * int(source.shape[axis]))
    return [drop_axes(graph, part, (axis,)) for part in parts]


def insert_axis(graph: Graph, source: Tensor, axis: int) -> Tensor:
    """A new axis of size 1, counted from the front."""
    return reshape(graph, source, (*source.shape[:axis], 1, *source.shape[axis:]))


def drop_axes(graph: Graph, source: Tensor, axes: Collection[int]) -> Tensor:
    """Without these axes of size 1, counted from the front."""
    return reshape(graph, source, tuple(size for axis, size in enumerate(source.shape) if axis not in axes))


def reverse_axis(graph: Graph, source: Tensor, axis: int) -> Tensor:
    length = source.shape[normal_axis(axis, source.rank)]
    return slice_axis(graph, source, axis, length - 1, length, -1)


def channels_last(graph: Graph, source: Tensor) -> Tensor:
    """[N, C, *spatial] as [N, *spatial, C]."""
    return transpose(graph, source, (0, *range(2, source.rank), 1))


def channels_first_order(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def channels_first(graph: Graph, source: Tensor) -> Tensor:
    return transpose(graph, source, channels_first_order(source.rank))


def copy_step(target: Operand, source: Operand) -> Assign:
    """The step of a procedure that fills `target` from `source`."""
    whole = positions(target.shape)
    return Assign(target, whole, whole, source[whole])

"""Shapes whose sizes may be free, and the assumptions that make them fit."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from weldnn.errors import InvalidModelError
from weldnn.expr import BOOL, Dim, Expr, as_dim, as_expr, constant, element_count, equal, walk
from weldnn.graph.cases import note_condition

Shape: TypeAlias = "tuple[Dim, ...]"
Index: TypeAlias = "tuple[Expr, ...]"

_assumptions: contextvars.ContextVar[dict[Expr, str]] = contextvars.ContextVar("assumptions")


@contextlib.contextmanager
def collecting(assumptions: dict[Expr, str]) -> Iterator[None]:
    """Inside, `require` adds the conditions that it cannot decide to `assumptions`."""
    token = _assumptions.set(assumptions)
    try:
        yield
    finally:
        _assumptions.reset(token)


def require(condition: Expr | bool, message: str) -> None:
    """Refuse the model if `condition` is false. If free dimensions decide it, it is checked at run time."""
    if condition is True:
        return
    condition = as_expr(condition, BOOL)
    if condition == 0:
        raise InvalidModelError(message)
    if not condition.is_constant:
        _assumptions.get({}).setdefault(condition, message)
        note_condition(condition)


def same_size(left: Dim, right: Dim, message: str) -> Dim:
    """Require two sizes to be equal, and give the simpler."""
    if left == right:
        return left
    require(equal(left, right), message)
    return min(left, right, key=lambda size: -1 if isinstance(size, int) else sum(1 for _ in walk(size)))


def same_shape(shape: Shape, wanted: Shape, message: str) -> None:
    require(len(shape) == len(wanted), message)
    for size, other in zip(shape, wanted):
        same_size(size, other, message)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. Free sizes must be equal: `ops/broadcasting.py` deals with those that may be 1."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                message = f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
                result[axis] = same_size(result[axis], size, message)
    return tuple(result)


def normal_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    require(-rank <= axis < rank, f"axis is {axis}, wanted {-rank} to {rank - 1}")
    return int(axis) % rank


def dense_strides(shape: Shape) -> Shape:
    return tuple(element_count(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Dim], shape: Shape) -> Expr:
    """The row-major offset of a position."""
    offset = constant(0)
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Dim, shape: Shape) -> Index:
    """The position at a row-major offset."""
    rest, index = as_expr(offset), []
    for axis in reversed(range(len(shape))):
        is_outermost = all(size == 1 for size in shape[:axis])
        index.append(constant(0) if shape[axis] == 1 else rest if is_outermost else rest % shape[axis])
        rest //= shape[axis]
    return tuple(reversed(index))


def reshape_index(index: Index, shape: Shape, other: Shape) -> Index:
    """The position in `other` of the element at `index` in `shape`.

    Groups of axes with equal element counts convert on their own, so that unchanged axes need no division.
    """
    result: list[Expr] = []
    start = other_start = 0
    for stop in range(1, len(shape)):
        count = element_count(shape[start:stop])
        for other_stop in range(other_start + 1, len(other)):
            if count != 1 and element_count(other[other_start:other_stop]) == count:
                offset = flatten(index[start:stop], shape[start:stop])
                result += unflatten(offset, other[other_start:other_stop])
                start, other_start = stop, other_stop
                break
    return (*result, *unflatten(flatten(index[start:], shape[start:]), other[other_start:]))


def ceil_divide(size: Dim, step: Dim) -> Dim:
    return as_dim((size + step - 1) // step)


def round_up(size: Dim, step: Dim) -> Dim:
    return as_dim(ceil_divide(size, step) * step)


def replaced(index: Sequence[Dim], axis: int, position: Dim) -> tuple[Dim, ...]:
    """An index or a shape with another value on one axis."""
    return (*index[:axis], position, *index[axis + 1 :])

"""Slices of one shape, read or written at starts that the data gives, as in XLA's gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import INDEX, INT64, Expr, cast, clamp
from weldnn.graph import (
    Assign,
    Index,
    Operand,
    Pattern,
    Procedure,
    Repeat,
    Shape,
    Step,
    Tensor,
    TensorType,
    require,
    same_size,
)
from weldnn.ops.elementwise import FUNCTIONS, Elementwise
from weldnn.ops.movement import Selector, copy_step


def _check(source: Tensor, starts: Tensor, axes: tuple[int, ...], shape: Shape) -> None:
    message = f"the indices are {starts.type}, wanted rows of {len(axes)} integers"
    require(starts.dtype.is_integer and starts.rank == 2, message)
    same_size(starts.shape[1], len(axes), message)
    valid = len(set(axes) & set(range(source.rank))) == len(axes)
    require(valid, f"the indices are for the axes {list(axes)}, wanted distinct ones of {source.type}")
    message = f"a slice has shape {list(shape)}, wanted one that fits in {list(source.shape)}"
    require(len(shape) == source.rank, message)
    for count, size in zip(shape, source.shape):
        require(count <= size, message)


def _start(starts: Operand, row: Expr, column: int, lowest: expr.Dim, highest: expr.Dim) -> Expr:
    """An index from the data, clamped before it takes part in index arithmetic, which must not overflow."""
    value = clamp(cast(starts[row, column], INT64), cast(lowest, INT64), cast(highest, INT64))
    return clamp(cast(value, INDEX), lowest, highest)


@dataclass(frozen=True)
class GatherSlices(Selector):
    """Inputs: data, and starts [N, len(axes)]. Gives [N, *shape].

    A slice starts at 0 on the other axes. One that would leave the data is moved inside.
    """

    pattern = Pattern.SAMPLING
    axes: tuple[int, ...]
    shape: Shape

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[:1]

    def infer(self, source: Tensor, starts: Tensor) -> TensorType:
        _check(source, starts, self.axes, self.shape)
        return TensorType((starts.shape[0], *self.shape), source.dtype)

    def compute(self, index: Index, source: Operand, starts: Operand) -> Expr:
        row, *place = index
        for column, axis in enumerate(self.axes):
            place[axis] += _start(starts, row, column, 0, source.shape[axis] - self.shape[axis])
        return source[place]


@dataclass(frozen=True)
class ScatterSlices(Procedure):
    """Inputs: data, starts [N, len(axes)] and updates [N, *shape]. Gives the data with the updates, in order.

    Elements that fall outside the data are dropped. `combine` names the elementwise function of the old value
    and the update; without it the update replaces.
    """

    is_update = True
    axes: tuple[int, ...]
    combine: str | None = None

    def infer(self, source: Tensor, starts: Tensor, updates: Tensor) -> tuple[TensorType, ...]:
        _check(source, starts, self.axes, updates.shape[1:])
        message = f"the updates are {updates.type}, wanted {starts.shape[0]} slices of {source.dtype}"
        require(updates.rank > 0 and updates.dtype is source.dtype, message)
        same_size(updates.shape[0], starts.shape[0], message)
        if self.combine:
            Elementwise(self.combine).result_type(source.dtype, updates.dtype)
        return (source.type,)

    def steps(
        self, outputs: Sequence[Operand], source: Operand, starts: Operand, updates: Operand
    ) -> Sequence[Step]:
        (result,), (count, *shape) = outputs, updates.shape
        row, offsets = expr.variable(count), expr.positions(tuple(shape))
        place, taken, tests = list(offsets), list(offsets), []
        for column, axis in enumerate(self.axes):
            # The elements written are those of the slice moved inside the data, so they are distinct and in
            # bounds. Any that the slice itself does not cover keep their values.
            size, length = source.shape[axis], shape[axis]
            start = _start(starts, row, column, -length, size)
            place[axis] += clamp(start, 0, size - length)
            offset = place[axis] - start
            taken[axis] = clamp(offset, 0, length - 1)
            tests.append(expr.equal(offset, taken[axis]))
        old, new = result[place], updates[row, *taken]
        if self.combine:
            new = FUNCTIONS[self.combine].formula(old, new)
        update = Assign(result, offsets, place, expr.select(expr.all_of(tests), new, old))
        return [copy_step(result, source), Repeat(row, [update])]

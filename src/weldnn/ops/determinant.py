"""The determinant, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from collections.abc import Sequence

from weldnn import expr
from weldnn.expr import INDEX, INT32, Expr, cast, equal, select
from weldnn.graph import (
    Assign,
    Operand,
    Procedure,
    Repeat,
    Step,
    Tensor,
    TensorType,
    flatten,
    require,
    same_size,
)


class Determinant(Procedure):
    """Input: matrices [..., n, n]. The other outputs are working memory: two copies of the matrices, which
    the steps read and write in turn, and each matrix's pivot row.
    """

    def infer(self, source: Tensor) -> tuple[TensorType, ...]:
        message = f"the input is {source.type}, wanted square matrices of floats"
        require(source.rank >= 2 and source.dtype.is_float, message)
        same_size(source.shape[-2], source.shape[-1], message)
        batch = source.shape[:-2]
        copies = (2, expr.element_count(batch), *source.shape[-2:])
        return TensorType(batch, source.dtype), TensorType(copies, source.dtype), TensorType(batch, INT32)

    def steps(self, outputs: Sequence[Operand], source: Operand) -> Sequence[Step]:
        result, copies, pivots = outputs
        size, step = source.shape[-1], expr.variable(source.shape[-1])
        *batch, row, column = axes = expr.positions(source.shape)
        matrix = flatten(batch, result.shape)

        def entry(row: Expr, column: Expr) -> Expr:
            return copies[step % 2, matrix, row, column]

        def magnitude(row: Expr) -> Expr:
            return select(row >= step, expr.absolute(entry(row, step)), -1.0)

        # A NaN equals nothing. The diagonal is then the pivot, and the NaN spreads to the result.
        largest = expr.reduce("maximum", (size,), magnitude)
        chosen = expr.reduce(
            "maximum", (size,), lambda row: cast(select(equal(magnitude(row), largest), row, step), INT32)
        )
        pivot_row = expr.clamp(cast(pivots[batch], INDEX), 0, size - 1)
        pivot = entry(pivot_row, step)
        # The pivot's row changes places with row `step`. Rows up to that one are never read again.
        swapped = select(equal(row, pivot_row), step, row)
        multiple = select(equal(pivot, 0.0), 0.0, entry(swapped, step) / pivot)
        reduced = entry(swapped, column) - multiple * entry(pivot_row, column)
        eliminate = [
            Assign(pivots, tuple(batch), batch, chosen),
            Assign(
                result, tuple(batch), batch, result[batch] * select(equal(pivot_row, step), pivot, -pivot)
            ),
            Assign(copies, axes, ((step + 1) % 2, matrix, row, column), reduced),
        ]
        return [
            Assign(result, tuple(batch), batch, expr.constant(1, source.dtype.computed)),
            Assign(copies, axes, (0, matrix, row, column), source[axes]),
            Repeat(step, eliminate),
        ]

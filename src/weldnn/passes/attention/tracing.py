"""An element of a tensor as one expression, which shows what it depends on."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from weldnn.expr import Expr, cast, constant, select
from weldnn.graph import Index, Operand, Operator, Pattern, Tensor
from weldnn.passes.rewriting import compact

# More than any exporter writes for a mask. Past these, a tensor counts as data.
_MOST_NODES = 64


def traced(tensor: Tensor, index: Index, patterns: Collection[Pattern]) -> Expr:
    """The element that broadcasts to `index`, through the operators before it that have these patterns."""
    elements: dict[tuple[Tensor, Index], Expr] = {}
    visits = itertools.count()

    def operand(tensor: Tensor) -> Operand:
        return Operand(tensor, lambda index: element(tensor, index))

    def element(tensor: Tensor, index: Index) -> Expr:
        if (tensor, index) not in elements:
            node, op = tensor.producer, tensor.op
            if node and isinstance(op, Operator) and op.pattern in patterns and next(visits) < _MOST_NODES:
                value: Expr | None = cast(op.compute(index, *map(operand, node.inputs)), tensor.dtype)
            else:
                value = None if tensor.value is None else _band(tensor, tensor.value, index)
            elements[tensor, index] = Operand(tensor)[index] if value is None else value
        return elements[tensor, index]

    return operand(tensor).broadcast(index)


def _band(tensor: Tensor, value: np.ndarray, index: Index) -> Expr | None:
    """The element of a constant that has one value, or one for each of up to three bands of diagonals."""
    value = compact(value)
    if value.ndim == 0:
        return constant(value.item(), tensor.dtype)
    if value.ndim != 2 or min(value.shape) < 2:
        return None
    # From the lowest diagonal to the highest.
    diagonals = np.concatenate([value[:0:-1, 0], value[0]])
    ends = np.flatnonzero(diagonals[1:] != diagonals[:-1])
    if len(ends) > 2 or not np.array_equal(value[1:, 1:], value[:-1, :-1]):
        return None
    result = constant(diagonals[-1].item(), tensor.dtype)
    for end in ends[::-1].tolist():
        is_within = index[-1] - index[-2] <= end - (len(value) - 1)
        result = select(is_within, constant(diagonals[end].item(), tensor.dtype), result)
    return result

"""The NumPy evaluator: each variable is an axis, and an expression is computed for all positions at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from weldnn.errors import InputError
from weldnn.expr import polynomial
from weldnn.expr.arithmetic import REDUCERS, Table, neutral
from weldnn.expr.node import Dim, Expr
from weldnn.expr.primitives import PRIMITIVES, convert

# A reduction whose operands would be larger goes one position of its outer axis at a time.
_LARGEST_OPERAND = 1 << 24


class Evaluator:
    """Evaluates in one scope.

    `read` gives the flat array behind a load; `sizes` the free dimensions by name.
    """

    def __init__(self, read: Callable[[Any], np.ndarray], sizes: Mapping[str, int] | None = None) -> None:
        self._read = read
        self._sizes = sizes or {}
        self._values: dict[Expr, Any] = {}
        # The axis of each variable that spans one, counted from the last.
        self._axes: dict[Expr, int] = {}
        self._own: frozenset[Expr] = frozenset()
        self._parent: Evaluator | None = None
        self._mask: Any = True

    def _child(self, own: frozenset[Expr]) -> Evaluator:
        child = Evaluator(self._read, self._sizes)
        child._axes, child._own, child._parent, child._mask = dict(self._axes), own, self, self._mask
        return child

    def spanning(self, variables: Sequence[Expr]) -> Evaluator:
        """A scope with a new leading axis for each variable."""
        child = self._child(frozenset(variables))
        for variable in reversed(variables):
            depth = child._axes[variable] = max(child._axes.values(), default=-1) + 1
            child._values[variable] = np.arange(self.size(variable.data.extent)).reshape((-1,) + (1,) * depth)
        return child

    def fixing(self, variable: Expr, position: int) -> Evaluator:
        """A scope in which a variable has one value."""
        child = self._child(frozenset((variable,)))
        child._values[variable] = np.int64(position)
        return child

    def size(self, size: Dim) -> int:
        return size if isinstance(size, int) else int(self(size))

    def grid(self, value: Expr, index: Sequence[Expr]) -> np.ndarray:
        """`value` at every position of `index`, which comes from `positions`. The result may be a view."""
        variables = [axis for axis in index if not axis.is_constant]
        extents = [self.size(axis.data.extent) for axis in variables]
        with np.errstate(all="ignore"):
            result = self.spanning(variables)(value) if all(extents) else np.empty(extents, value.dtype.numpy)
        shape = [1 if axis.is_constant else self.size(axis.data.extent) for axis in index]
        return np.broadcast_to(result, extents).reshape(shape)

    def __call__(self, node: Expr) -> Any:
        result = self._values.get(node)
        if result is None:
            masked = self._parent is not None and self._mask is not self._parent._mask
            if (
                self._parent is not None
                and node.variables.isdisjoint(self._own)
                and not (masked and node.args)
            ):
                return self._parent(node)
            result = self._values[node] = self._compute(node)
        return result

    def _compute(self, node: Expr) -> Any:
        match node.op:
            case "constant":
                return node.dtype.numpy.type(node.low)
            case "symbol":
                return np.int64(self._sizes[node.data.name])
            case "load":
                return self._load(
                    node.data.value if isinstance(node.data, Table) else self._read(node.data), node.args[0]
                )
            case "reduce":
                return self._reduce(node.data, node.args[0], node.args[1:])
            case "rarely":
                condition, rare, usual = self(node.args[0]), *node.args[1 + 2 * node.data :][:2]
                return np.where(condition, self(rare if np.any(condition) else usual), self(usual))
            case "guard":
                condition = self(node.args[0])
                return np.where(
                    condition, self._under(condition)(node.args[1]), self._under(~condition)(node.args[2])
                )
        args = [self(arg) for arg in node.args]
        match node.op:
            case "sum":
                terms = sorted((arg * factor for arg, factor in zip(args, node.data[1])), key=np.size)
                return sum(terms, np.int64(node.data[0]))
            case "product":
                return functools.reduce(np.multiply, args)
            case "cast":
                return convert(args[0], node.dtype)
            case "bitcast":
                return np.asarray(args[0]).view(node.dtype.numpy)
            case "checked":
                valid = (args[0] >= 0) & (args[0] < args[1])
                if np.any(~valid & self._mask):
                    raise InputError(f"an index in the data is out of range for an axis of size {args[1]}")
                return np.where(valid, args[0], 0)
        return PRIMITIVES[node.op](*args)

    def _under(self, condition: Any) -> Evaluator:
        child = self._child(frozenset())
        child._mask = condition & self._mask
        return child

    def _load(self, array: np.ndarray, offset: Expr) -> Any:
        if not array.size:
            return array.dtype.type(0)
        start, terms = polynomial.split(offset)
        if (
            terms
            and offset.low >= 0
            and offset.high < array.size
            and all(term in self._axes for term in terms)
        ):
            # A view, so that moving weights around costs no index array.
            rank = max(self._axes[term] for term in terms) + 1
            shape, strides = [1] * rank, [0] * rank
            for term, factor in terms.items():
                shape[-1 - self._axes[term]] = len(self(term))
                strides[-1 - self._axes[term]] = factor * array.itemsize
            raw = array[start:].view(f"u{array.itemsize}")
            return np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False).view(array.dtype)
        # Positions that a guard rules out may lie anywhere.
        return array.take(self(offset), mode="clip")

    def _reduce(self, kind: str, body: Expr, axes: Sequence[Expr]) -> Any:
        combine: Any = PRIMITIVES[REDUCERS[kind]]
        extents = [self.size(axis.data.extent) for axis in axes]
        if not all(extents):
            return self(neutral(kind, body.dtype))
        if not axes:
            return self(body)
        scope = self.spanning(axes)
        wide = np.float64 if body.dtype.is_float and kind == "sum" else body.dtype.numpy
        is_contraction = (
            kind == "sum" and body.op == "multiply" and (body.dtype.is_float or body.dtype.size == 4)
        )
        operands = body.args if is_contraction else (body,)
        if max(map(scope._volume, operands)) > _LARGEST_OPERAND:
            parts = (self.fixing(axes[0], at)._reduce(kind, body, axes[1:]) for at in range(extents[0]))
            return functools.reduce(combine, (np.asarray(part, wide) for part in parts)).astype(
                body.dtype.numpy
            )
        rank = scope._axes[axes[0]] + 1
        arrays = [np.array(scope(operand), ndmin=rank, copy=None) for operand in operands]
        arrays = [np.broadcast_to(array, (*extents, *array.shape[len(axes) :])) for array in arrays]
        if is_contraction:
            return _contract(arrays, len(axes), body)
        return combine.reduce(arrays[0], tuple(range(len(axes))), dtype=wide).astype(body.dtype.numpy)

    def _volume(self, value: Expr) -> int:
        return math.prod(len(self(variable)) for variable in value.variables if variable in self._axes)


def _contract(arrays: list[np.ndarray], count: int, product: Expr) -> np.ndarray:
    """Sum a product over the leading axes: by BLAS in float64, unless integers could lose bits there."""
    exact = (
        product.dtype.is_float or max(-product.low, product.high) * math.prod(arrays[0].shape[:count]) < 2**31
    )
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    arguments: list[Any] = []
    for array in arrays:
        kept = [axis for axis, size in enumerate(array.shape) if size != 1]
        arguments += [array.squeeze().astype(np.float64 if exact else np.int64), kept]
    result = np.einsum(
        *arguments, [axis for axis in range(count, len(shape)) if shape[axis] != 1], optimize=True
    )
    return np.asarray(result).astype(product.dtype.numpy).reshape(shape[count:])

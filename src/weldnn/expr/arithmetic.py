"""Constructors of expressions. Each simplifies, and none changes how a float is rounded."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from weldnn.expr import polynomial
from weldnn.expr.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT32, INT64, DType
from weldnn.expr.node import (
    Dim,
    Expr,
    Scalar,
    as_expr,
    constant,
    index_constant,
    is_dimension,
    make,
    memoised,
    positions,
)
from weldnn.expr.primitives import PRIMITIVES, convert

_COMPARISONS = ("less", "less_equal", "equal")
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "floor_divide": 1, "or": 0, "xor": 0}
_NEUTRAL |= {"shift_left": 0, "shift_right": 0}
_COMMUTATIVE = ("add", "multiply", "and", "or", "xor", "minimum", "maximum", "equal")
_MONOTONIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}
_INDEX_RULES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": polynomial.add,
    "subtract": polynomial.subtract,
    "multiply": polynomial.multiply,
    "floor_divide": polynomial.floor_divide,
    "modulo": polynomial.modulo,
}


class Storage(Protocol):
    """Anything that holds elements in a row: a tensor, or memory that a kernel owns."""

    @property
    def dtype(self) -> DType: ...


def _pair(left: Scalar, right: Scalar) -> tuple[Expr, Expr]:
    """Python numbers take the type of the other side. Two expressions must agree."""
    dtype = left.dtype if isinstance(left, Expr) else right.dtype if isinstance(right, Expr) else None
    dtype = dtype or (FLOAT32 if isinstance(left, float) or isinstance(right, float) else INDEX)
    if not dtype.is_float and (isinstance(left, float) or isinstance(right, float)):
        raise TypeError(f"a float cannot combine with {dtype}: cast first")
    left, right = as_expr(left, dtype), as_expr(right, dtype)
    if left.dtype is not right.dtype:
        raise TypeError(f"{left.dtype} cannot combine with {right.dtype}: cast first")
    return left, right


def apply(op: str, dtype: DType, *args: Expr, bounds: tuple[Any, Any] | None = None) -> Expr:
    """A primitive, folded when its arguments are constants."""
    if args[0].op == "constant" and op in PRIMITIVES and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[op](*(arg.dtype.numpy.type(arg.low) for arg in args)), dtype)
    return make(op, dtype, args, None, bounds)


def _as_dimension(value: Expr) -> Expr | None:
    if value.op == "cast" and value.dtype in (INT32, INT64) and value.args[0].dtype in (INDEX, BOOL):
        return cast(value.args[0], INDEX) if is_dimension(value.args[0]) else None
    return constant(value.low) if value.is_constant and value.dtype in (INT32, INT64) else None


def binary(op: str, first: Scalar, second: Scalar) -> Expr:
    if type(first) is Expr:
        if type(second) is int and first.dtype is INDEX:
            return _combined(op, first, index_constant(second))
        if type(second) is Expr and first.dtype is second.dtype:
            return _combined(op, first, second)
    return _combined(op, *_pair(first, second))


Expr.binary = binary


# The elements of a tile repeat most of each other's arithmetic.
@memoised
def _combined(op: str, left: Expr, right: Expr) -> Expr:
    dtype = left.dtype
    if dtype is INDEX and op in _INDEX_RULES:
        return _INDEX_RULES[op](left, right)
    if left.is_constant and op in _COMMUTATIVE:
        left, right = right, left
    if dtype.is_float:
        if op == "floor_divide":
            return floor(left / right)
        if right == _NEUTRAL.get(op):
            return left
        return apply(op, BOOL if op in _COMPARISONS else dtype, left, right)
    if "cast" in (left.op, right.op) and (op in _INDEX_RULES or op in _MONOTONIC or op in _COMPARISONS):
        # Exporters compute shapes in int64 tensors; as indices they reach a form that can be compared.
        sizes = [size for size in (_as_dimension(left), _as_dimension(right)) if size is not None]
        if len(sizes) == 2:
            return cast(binary(op, *sizes), BOOL if op in _COMPARISONS else dtype)
    return _compare(op, left, right) if op in _COMPARISONS else _integer_binary(op, left, right)


def _is_below(left: Expr, right: Expr, or_equal: bool = False) -> bool:
    if left.dtype is INDEX:
        return polynomial.is_below(left, right + 1 if or_equal else right)
    return bool(left.high < right.low + or_equal) or (or_equal and left is right)


def _compare(op: str, left: Expr, right: Expr) -> Expr:
    if op == "equal":
        if left is right or _is_below(left, right) or _is_below(right, left):
            return constant(left is right, BOOL)
    elif _is_below(left, right, op == "less_equal"):
        return constant(True, BOOL)
    elif _is_below(right, left, op == "less"):
        return constant(False, BOOL)
    return apply(op, BOOL, left, right)


def _integer_binary(op: str, left: Expr, right: Expr) -> Expr:
    dtype = left.dtype
    if right == _NEUTRAL.get(op) or (op == "and" and dtype is BOOL and right == 1):
        return left
    if (op in ("multiply", "and") and right == 0) or (op == "or" and dtype is BOOL and right == 1):
        return right
    if op in ("minimum", "maximum"):
        for small, large in ((left, right), (right, left)):
            if _is_below(small, large, or_equal=True):
                return small if op == "minimum" else large
    if right.is_constant and op == "subtract":
        return left + constant(-right.low, dtype)
    if right.is_constant and op in ("add", "xor") and left.op == op and left.args[1].is_constant:
        return binary(op, left.args[0], binary(op, left.args[1], right))
    bounds = None
    if op in _MONOTONIC:
        corners = [_MONOTONIC[op](a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        bounds = min(corners), max(corners)
    elif op == "shift_right" and right.is_constant and right.low >= 0:
        bounds = left.low >> right.low, left.high >> right.low
    elif op == "and" and right.low >= 0:
        bounds = 0, right.high
    return apply(op, dtype, left, right, bounds=bounds)


def minimum(left: Scalar, right: Scalar) -> Expr:
    """The smaller value, or NaN if either is NaN."""
    return binary("minimum", left, right)


def maximum(left: Scalar, right: Scalar) -> Expr:
    """The larger value, or NaN if either is NaN."""
    return binary("maximum", left, right)


def clamp(value: Scalar, low: Scalar, high: Scalar) -> Expr:
    return minimum(maximum(value, low), high)


def equal(left: Scalar, right: Scalar) -> Expr:
    return binary("equal", left, right)


def all_of(conditions: Iterable[Expr | bool]) -> Expr:
    result = constant(True, BOOL)
    for condition in conditions:
        result &= condition
    return result


def _choose(op: str, condition: Expr | bool, chosen: Scalar, otherwise: Scalar) -> Expr:
    condition = as_expr(condition, BOOL)
    chosen, otherwise = _pair(chosen, otherwise)
    if condition.is_constant or (chosen is otherwise and op == "select"):
        return chosen if condition.low else otherwise
    if chosen.dtype in (INT32, INT64) and is_dimension(condition):
        # As in `_combined`. Indices have 32 bits on some devices.
        sizes = [size for size in map(_as_dimension, (chosen, otherwise)) if size is not None]
        if len(sizes) == 2 and not any(size.is_constant and abs(size.low) > INT32.high for size in sizes):
            return cast(_choose(op, condition, *sizes), chosen.dtype)
    bounds = (
        None if chosen.dtype.is_float else (min(chosen.low, otherwise.low), max(chosen.high, otherwise.high))
    )
    return make(op, chosen.dtype, (condition, chosen, otherwise), None, bounds)


def select(condition: Expr | bool, chosen: Scalar, otherwise: Scalar) -> Expr:
    """One of two values. Both are computed, so the loads in both must be in bounds."""
    return _choose("select", condition, chosen, otherwise)


def guard(condition: Expr | bool, chosen: Scalar, otherwise: Scalar) -> Expr:
    """Like `select`, but each side touches memory only where it is chosen."""
    return _choose("guard", condition, chosen, otherwise)


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    """Like `select`, for a condition that seldom holds: kernels branch around the work of `rare`."""
    return rarely_each(condition, [rare], [usual])[0]


def rarely_each(condition: Expr, rare: Sequence[Expr], usual: Sequence[Expr]) -> list[Expr]:
    """Several of `rarely` in one branch.

    Each result has all their arguments: the condition, then each rare value before its usual one.
    """
    if condition.is_constant:
        return list(rare if condition.low else usual)
    args = (condition, *(value for pair in zip(rare, usual, strict=True) for value in pair))
    return [make("rarely", value.dtype, args, place) for place, value in enumerate(usual)]


def is_widening(source: DType, target: DType) -> bool:
    """Whether a cast goes from one float type to a wider one, and so keeps every value."""
    return source.is_float and target.is_float and source.size < target.size


def cast(value: Scalar, dtype: DType) -> Expr:
    value = as_expr(value, dtype)
    source = value.dtype
    if source is dtype:
        return value
    if source is FLOAT64 and dtype.is_float and dtype.size == 2:
        return cast(_rounded_to_odd(value), dtype)
    if value.is_constant:
        with np.errstate(all="ignore"):
            return constant(convert(source.numpy.type(value.low), dtype), dtype)
    if dtype is BOOL:
        return ~equal(cast(value, source.computed), 0)
    if value.op == "cast" and not source.is_float and not value.args[0].dtype.is_float:
        inner = value.args[0]
        if (source.low <= inner.low and inner.high <= source.high) or _as_dimension(value) is not None:
            return cast(inner, dtype)
    if value.op == "cast" and value.args[0].dtype is dtype and is_widening(dtype, source):
        return value.args[0]
    if FLOAT32 not in (source, dtype) and any(each.is_float and each.size == 2 for each in (source, dtype)):
        return cast(cast(value, FLOAT32), dtype)
    if dtype.is_float and dtype.size == 2:
        value = _rounded_only_after(value, dtype)
    if dtype.is_float and source.size < 4 and not source.is_float:
        # Every device converts from 32 bits, and the integer simplifier sees through this step.
        value = cast(value, INT32)
    bounds = None if source.is_float or dtype.is_float else (value.low, value.high)
    return make("cast", dtype, (value,), None, bounds)


def _rounded_only_after(value: Expr, dtype: DType) -> Expr:
    """A clamp that is about to be rounded to `dtype`, without any such rounding before it, which is idle."""
    if value.op in ("minimum", "maximum") and value.args[1].is_constant:
        return binary(value.op, _rounded_only_after(value.args[0], dtype), value.args[1])
    is_rounded = value.op == "cast" and value.args[0].op == "cast" and value.args[0].dtype is dtype
    return value.args[0].args[0] if is_rounded else value


def _rounded_to_odd(value: Expr) -> Expr:
    """A float64 cut off to float32, with the last bit set if any were lost.

    Rounding that to fewer bits gives what rounding once does. The nearest float32 might be a false tie.
    """
    nearest = cast(value, FLOAT32)
    widened = cast(nearest, FLOAT64)
    bits = bitcast(nearest, INT32) - cast(absolute(widened) > absolute(value), INT32)
    return bitcast(bits | cast(~equal(widened, value), INT32), FLOAT32)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same size."""
    if value.is_constant:
        return constant(np.array(value.low, value.dtype.numpy).view(dtype.numpy)[()], dtype)
    return value if value.dtype is dtype else make("bitcast", dtype, (value,))


def multiply_add(left: Expr, right: Scalar, addend: Scalar) -> Expr:
    """`left * right + addend`, the only place where a device may skip the rounding between the two."""
    if not left.dtype.is_float:
        return left * right + addend
    return apply("multiply_add", left.dtype, *_pair(left, right), _pair(left, addend)[1])


def absolute(value: Expr) -> Expr:
    return apply("absolute", value.dtype, value) if value.dtype.is_float else select(value < 0, -value, value)


def sqrt(value: Expr) -> Expr:
    return apply("sqrt", value.dtype, value)


def floor(value: Expr) -> Expr:
    return apply("floor", value.dtype, value)


def round_even(value: Expr) -> Expr:
    return apply("round", value.dtype, value)


def round_to_integer(value: Expr) -> Expr:
    """The nearest int32, ties to even. The result is unspecified when the value is NaN or does not fit."""
    if value.dtype is FLOAT64:
        return cast(round_even(value), INT32)
    return apply("round_to_integer", INT32, value)


def load(storage: Storage, offset: Dim) -> Expr:
    return make("load", storage.dtype, (as_expr(offset),), storage)


@dataclass(frozen=True)
class Table:
    """Constants that belong to an expression. Like a constant tensor, it has a `dtype` and a `value`."""

    entries: tuple[float, ...]
    dtype: DType

    @functools.cached_property
    def value(self) -> np.ndarray:
        return np.array(self.entries, self.dtype.numpy)


def table(entries: Iterable[Any], dtype: DType, position: Dim) -> Expr:
    """The entry at `position` of a small table, for an operator's attributes or values computed on the
    host.
    """
    storage, position = Table(tuple(entries), dtype), as_expr(position)
    if position.is_constant and 0 <= position.low < len(storage.entries):
        return constant(storage.entries[position.low], dtype)
    return load(storage, position)


def checked(index: Expr, extent: Dim) -> Expr:
    """An index that comes from data.

    Outside [0, extent) it reads as 0 and the run ends in an `InputError`.
    """
    size = as_expr(extent)
    if index.low >= 0 and index.high < size.low:
        return cast(index, INDEX)
    # The test is made in 64 bits, as indices are narrower on some devices.
    return make("checked", INDEX, (cast(index, INT64), size), None, (0, max(size.high - 1, 0)))


REDUCERS = {"sum": "add", "product": "multiply", "maximum": "maximum", "minimum": "minimum"}


def neutral(kind: str, dtype: DType) -> Expr:
    """The result of a reduction over nothing."""
    return constant({"sum": 0, "product": 1, "maximum": dtype.low, "minimum": dtype.high}[kind], dtype)


def reduce(kind: str, extents: Iterable[Dim], body: Callable[..., Expr]) -> Expr:
    """Combine `body(*position)` over a box, in any order. `kind` is a key of `REDUCERS`.

    Kernels compute a reduction once for all the outputs that share it, so softmax stays linear.
    """
    shape = tuple(extents)
    position = positions(shape)
    value = body(*position)
    if 0 in shape:
        return neutral(kind, value.dtype)
    return reduction(kind, value, tuple(axis for axis in position if not axis.is_constant))


def reduction(kind: str, value: Expr, axes: tuple[Expr, ...]) -> Expr:
    return make("reduce", value.dtype, (value, *axes), kind) if axes else value

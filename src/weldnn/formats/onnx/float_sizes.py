"""Turns sizes that an exporter computed in floats, such as int(height * 0.5), into integer arithmetic.

Only integer arithmetic on free dimensions can be a dimension itself.
"""

from __future__ import annotations

from weldnn.expr import INDEX, Dim, Expr, as_dim, cast, constant, is_dimension, select, transform
from weldnn.expr.arithmetic import binary
from weldnn.graph import Graph, Literal, Tensor

# Float arithmetic on sizes has few steps, and constants like 0.25. Anything else is left as it is.
_MOST_STEPS = 16
_LARGEST_DENOMINATOR = 64
_LARGEST_NUMBER = 2**40


def as_integer_arithmetic(graph: Graph, tensor: Tensor) -> Tensor:
    """The result of a cast, without the floats behind it where that changes no value."""
    if not isinstance(tensor.op, Literal) or not tensor.dtype.is_integer:
        return tensor
    values = tuple(transform(value, _without_floats) for value in tensor.op.values)
    return graph.add(Literal(tensor.type, values))


def scaled_length(length: Dim, scale: Expr) -> Dim | None:
    """`length` times a float that is a quotient of sizes, if that is a whole number for any sizes."""
    if scale.op != "divide" or not all(parts := [_fraction(arg, _MOST_STEPS) for arg in scale.args]):
        return None
    (dividend, dividend_unit), (divisor, divisor_unit) = filter(None, parts)
    numerator, denominator = length * dividend * divisor_unit, divisor * dividend_unit
    result = numerator // denominator
    return as_dim(result) if result * denominator is numerator and is_dimension(result) else None


def _without_floats(value: Expr) -> Expr:
    if value.op == "cast" and value.dtype.is_integer and (parts := _fraction(value.args[0], _MOST_STEPS)):
        numerator, denominator = parts
        return cast(
            select(numerator < 0, -(-numerator // denominator), numerator // denominator), value.dtype
        )
    return value


def _fraction(value: Expr, depth: int) -> tuple[Expr, int] | None:
    """A float as (numerator, positive denominator), if no rounding can have moved it past an integer."""
    if not value.dtype.is_float or value.dtype.size < 4 or not depth:
        return None
    if value.is_constant:
        numerator, denominator = value.low.as_integer_ratio() if abs(value.low) < _LARGEST_NUMBER else (0, 0)
        return (constant(numerator), denominator) if 0 < denominator <= _LARGEST_DENOMINATOR else None
    if value.op == "cast":
        return None if value.args[0].dtype.is_float else (cast(value.args[0], INDEX), 1)
    if value.op in ("minimum", "maximum") and value.args[1].is_constant:
        # A clip without a bound on one side has the largest float there.
        bound = value.args[1].low
        if (bound if value.op == "minimum" else -bound) >= _LARGEST_NUMBER:
            return _fraction(value.args[0], depth)
    parts = [part for part in (_fraction(arg, depth - 1) for arg in value.args) if part]
    if len(parts) != len(value.args):
        return None
    (left, left_divisor), (right, right_divisor) = parts[0], parts[-1]
    if value.op == "floor":
        return left // left_divisor, 1
    # A quotient by anything but a power of two was rounded, which further sums and products could show.
    is_exact = (left_divisor * right_divisor).bit_count() == 1 or (
        value.op == "multiply" and right == -right_divisor
    )
    if value.op in ("minimum", "maximum") or (value.op in ("add", "subtract") and is_exact):
        return binary(value.op, left * right_divisor, right * left_divisor), left_divisor * right_divisor
    if value.op == "multiply" and is_exact:
        return left * right, left_divisor * right_divisor
    if value.op == "divide" and is_exact and right.is_constant and right.low > 0:
        return left * right_divisor, left_divisor * right.low
    return None

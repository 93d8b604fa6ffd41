"""Powers whose base and exponent differ in type. Float32 would lose the low bits of an integer in either."""

from __future__ import annotations

import numpy as np

from weldnn import expr
from weldnn.expr import BOOL, FLOAT32, FLOAT64, INT64, DType, Expr, cast, clamp, equal, float_type, select
from weldnn.graph import Graph, Tensor, require
from weldnn.ops.elementwise import Pointwise, apply, as_type, integer_power

# Float32 holds every integer up to this. Those beyond it that it holds are all even.
_LARGEST_EXACT = 2.0**24
# An int64 above 1 can be a perfect square this many times over, as 2**32 is.
_MOST_ROOTS = 5


class MixedPower(Pointwise):
    """Inputs: a base and an exponent, not both floats. The result has the base's type."""

    def result_type(self, *dtypes: DType) -> DType:
        require(BOOL not in dtypes, f"the power has inputs of types {list(dtypes)}, wanted numbers")
        return dtypes[0]

    def formula(self, *values: Expr) -> Expr:
        base, exponent = values
        if base.dtype.is_float:
            size = expr.power(expr.absolute(base), cast(exponent, base.dtype))
            return select(equal(exponent & 1, 1), expr.copy_sign(expr.absolute(size), base), size)
        if exponent.dtype.is_float:
            return _integer_to_float_power(cast(base, INT64), exponent)
        return integer_power(cast(base, INT64), cast(exponent, INT64))


def _integer_root(value: Expr) -> Expr:
    """The square root of an int64 that is not negative, rounded down."""
    estimate = expr.sqrt(cast(value, FLOAT32))
    root = cast(estimate, INT64)
    # The float estimate has 24 correct bits and the root up to 32. One Newton step supplies the rest.
    step = cast(value - root * root, FLOAT32) / expr.maximum(estimate * 2.0, 1.0)
    root += cast(expr.round_even(step), INT64)
    return root - cast(value - root * root < 0, INT64)


def _integer_to_float_power(base: Expr, exponent: Expr) -> Expr:
    """Rounded towards zero. It is exact where it is whole, and for square roots."""
    # A fractional power is whole only if the base is a perfect square. Its root takes twice the exponent.
    for _ in range(_MOST_ROOTS):
        root = _integer_root(base)
        is_root = equal(exponent, 0.5)
        is_fractional = ~equal(expr.floor(exponent), exponent)
        takes_root = is_fractional & (base >= 0) & (is_root | equal(root * root, base))
        base, exponent = select(takes_root, root, base), select(takes_root, exponent * 2.0, exponent)
    return select(
        equal(expr.floor(exponent), exponent),
        integer_power(base, cast(clamp(exponent, -_LARGEST_EXACT, _LARGEST_EXACT), INT64)),
        cast(expr.power(cast(base, exponent.dtype), exponent), INT64),
    )


def power(graph: Graph, base: Tensor, exponent: Tensor) -> Tensor:
    """The power of numbers of any two types, in the type of `base`."""
    if exponent.dtype is FLOAT64 and exponent.value is not None:
        # An exponent such as 2 or 0.5 is no reason to compute in float64, which some backends lack.
        narrow = as_type(graph, exponent, float_type(base.dtype))
        exponent = narrow if np.all(narrow.value == exponent.value) else exponent
    if base.dtype is exponent.dtype:
        return apply(graph, "power", base, exponent)
    is_small = exponent.value is not None and np.all(np.abs(exponent.value.astype(float)) <= _LARGEST_EXACT)
    if base.dtype.is_float and (exponent.dtype.is_float or is_small):
        real = FLOAT64 if exponent.dtype is FLOAT64 else base.dtype.computed
        result = apply(graph, "power", as_type(graph, base, real), as_type(graph, exponent, real))
        return as_type(graph, result, base.dtype)
    return graph.add(MixedPower(), base, exponent)

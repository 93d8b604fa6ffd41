"""What each primitive means, as NumPy. Constant folding and the evaluator share these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from weldnn.expr.dtypes import BOOL, DType


def _round_to_integer(value: Any) -> Any:
    return np.rint(value).astype(np.int32)


def _multiply_add(left: Any, right: Any, addend: Any) -> Any:
    return (np.multiply(left, right, dtype=np.float64) + addend).astype(left.dtype)


def _power(base: Any, exponent: Any) -> Any:
    # NumPy's float32 power misses some exact results, and it takes the square root for an exponent of 0.5.
    return np.float_power(base, exponent).astype(base.dtype)


def convert(value: Any, dtype: DType) -> Any:
    """Floats truncate towards zero and integers wrap. A float out of range gives an unspecified integer."""
    return value != 0 if dtype is BOOL else np.asarray(value).astype(dtype.numpy, copy=False)


# Integer division by zero gives 0, and so does its remainder.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor_divide": np.floor_divide,
    "modulo": np.mod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "select": np.where,
    "multiply_add": _multiply_add,
    "absolute": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "round": np.rint,
    "round_to_integer": _round_to_integer,
    "exp": np.exp,
    "gradual_exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "power": _power,
}

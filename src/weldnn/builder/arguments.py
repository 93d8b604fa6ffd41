"""Checks of the builder's arguments. Each refusal gives the value seen and the value wanted."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from weldnn.errors import InvalidModelError
from weldnn.expr import DType
from weldnn.graph import Shape, normal_axis
from weldnn.interface import numpy_type
from weldnn.ops.window import Window

Layout: TypeAlias = Literal["NHWC", "NCHW"]
# One number for every axis, or one for each.
PerAxis: TypeAlias = "int | Sequence[int]"
# One width for every side, or for each axis a width or a pair (before, after).
Widths: TypeAlias = "int | Sequence[int | Sequence[int]]"
Padding: TypeAlias = "Literal['valid', 'same'] | Widths"
Activation: TypeAlias = "Literal['relu', 'relu6', 'relu_n1_to_1'] | tuple[float, float] | None"

LAYOUTS = ("NHWC", "NCHW")
_ACTIVATIONS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0), "relu_n1_to_1": (-1.0, 1.0)}


def refuse(name: str, value: Any, wanted: str) -> NoReturn:
    raise InvalidModelError(f"{name} is {' '.join(reprlib.repr(value).split())}, wanted {wanted}")


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def sequence(name: str, values: Any, count: int | None = None) -> list[Any]:
    if not is_sequence(values) or count not in (None, len(values)):
        refuse(name, values, "a list" if count is None else f"{count} entries")
    return list(values)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if not isinstance(value, numbers.Integral) or (minimum is not None and int(value) < minimum):
        refuse(name, value, "an integer" + ("" if minimum is None else f" of at least {minimum}"))
    return int(value)


def number(name: str, value: Any, minimum: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= minimum:
        refuse(name, value, "a number" + (f" of at least {minimum}" if minimum > -math.inf else ""))
    return float(value)


def each(name: str, value: Any, count: int) -> list[Any]:
    """`count` entries, from as many or from one that stands for all."""
    return sequence(name, value, count) if is_sequence(value) else [value] * count


def per_axis(name: str, value: Any, count: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, minimum) for entry in each(name, value, count))


def widths(name: str, value: Any, count: int) -> tuple[tuple[int, int], ...]:
    pairs = (per_axis(name, entry, 2, 0) for entry in each(name, value, count))
    return tuple((before, after) for before, after in pairs)


def axis(value: Any, rank: int) -> int:
    return normal_axis(integer("axis", value), rank)


def axes(value: Any, rank: int) -> tuple[int, ...]:
    """Axes counted from the front, in rising order. None means all."""
    if value is None:
        return tuple(range(rank))
    result = sorted(axis(entry, rank) for entry in (value if is_sequence(value) else [value]))
    if len(set(result)) < len(result):
        refuse("axes", value, "each axis at most once")
    return tuple(result)


def element_type(value: DTypeLike) -> DType:
    """The type of this name. Python's `float` and float64 mean float32."""
    try:
        dtype = numpy_type(value) if isinstance(value, str) else np.dtype(value)
    except TypeError:
        refuse("dtype", value, "a NumPy type such as 'float32' or 'int8'")
    return DType.of(np.float32 if dtype.name == "float64" else dtype)


def bounds(activation: Any) -> tuple[float, float]:
    """The range to which a fused activation clips."""
    if not is_sequence(activation):
        return _ACTIVATIONS[choice("activation", activation, _ACTIVATIONS)]
    low, high = (number("a bound", bound) for bound in sequence("activation", activation, 2))
    if low > high:
        refuse("the range", (low, high), "the lower bound first")
    return low, high


def window(extent: Shape, size: Any, stride: Any, dilation: Any, padding: Any) -> Window:
    count = len(extent)
    steps = (
        per_axis("size", size, count),
        per_axis("stride", stride, count),
        per_axis("dilation", dilation, count),
    )
    if not isinstance(padding, str):
        return Window(*steps, widths("padding", padding, count))
    is_same = choice("padding", padding, ("valid", "same")) == "same"
    return Window.same(extent, *steps) if is_same else Window.valid(*steps)

"""Element types."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from weldnn.errors import UnsupportedModelError


class DType:
    """An element type. There is one object for each, so compare with `is`."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.bits = 8 * self.size
        self.is_float = "float" in name
        self.is_integer = "in" in name
        self.is_signed = name.startswith("in")
        self.low: Any = -math.inf if self.is_float else -(1 << self.bits - 1) * self.is_signed
        self.high: Any = (
            math.inf if self.is_float else 1 if name == "bool" else self.low + (1 << self.bits) - 1
        )

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype:
        if self is BFLOAT16:
            # Loading this takes longer than compiling a small model.
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype("int64" if self is INDEX else self.name)

    @property
    def computed(self) -> DType:
        """The type that arithmetic uses: the 16-bit floats are for storage only."""
        return float_type(self) if self.is_float else self

    @property
    def signed(self) -> DType:
        """The signed integer type of the same size, for work on a float's bits."""
        return BY_NAME[f"int{self.bits}"]

    @property
    def fraction_bits(self) -> int:
        """How many bits follow the point in the floats that this type computes in."""
        return 52 if self is FLOAT64 else 23

    @property
    def largest_exponent(self) -> int:
        """Of the floats that this type computes in. It is also the bias of their exponent field."""
        return 1023 if self is FLOAT64 else 127

    @property
    def smallest_normal(self) -> float:
        """Floats below this are denormal in the type that this one computes in."""
        return 2.0 ** (1 - self.largest_exponent)

    @staticmethod
    def of(numpy_type: Any) -> DType:
        name = np.dtype(numpy_type).name
        if name not in BY_NAME:
            raise UnsupportedModelError(f"element type {name} is not supported")
        return BY_NAME[name]


BOOL = DType("bool", 1)
INT8 = DType("int8", 1)
UINT8 = DType("uint8", 1)
INT16 = DType("int16", 2)
UINT16 = DType("uint16", 2)
INT32 = DType("int32", 4)
UINT32 = DType("uint32", 4)
INT64 = DType("int64", 8)
UINT64 = DType("uint64", 8)
FLOAT16 = DType("float16", 2)
BFLOAT16 = DType("bfloat16", 2)
FLOAT32 = DType("float32", 4)
FLOAT64 = DType("float64", 8)
# Sizes and positions. They never overflow, which is what lets the simplifier treat them as polynomials.
INDEX = DType("index", 8)

_INTEGERS = INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *_INTEGERS, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)}


def float_type(*dtypes: DType) -> DType:
    """The type for float arithmetic on values of these types: float32, unless one is float64 or uint64.

    Other integers stay clear of float64, which would keep their nodes from a GPU.
    """
    return FLOAT64 if FLOAT64 in dtypes or UINT64 in dtypes else FLOAT32


def integer_type(dtype: DType) -> DType:
    """The 64-bit type that holds every value of an integer type."""
    return UINT64 if dtype is UINT64 else INT64

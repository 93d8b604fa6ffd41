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
        return FLOAT32 if self.is_float else self

    @staticmethod
    def of(numpy_type: Any) -> DType:
        name = np.dtype(numpy_type).name
        if name not in _BY_NAME:
            raise UnsupportedModelError(f"element type {name} is not supported")
        return _BY_NAME[name]


BOOL = DType("bool", 1)
INT8 = DType("int8", 1)
UINT8 = DType("uint8", 1)
INT16 = DType("int16", 2)
UINT16 = DType("uint16", 2)
INT32 = DType("int32", 4)
UINT32 = DType("uint32", 4)
INT64 = DType("int64", 8)
FLOAT16 = DType("float16", 2)
BFLOAT16 = DType("bfloat16", 2)
FLOAT32 = DType("float32", 4)
# Sizes and positions. They never overflow, which is what lets the simplifier treat them as polynomials.
INDEX = DType("index", 8)

_BY_NAME = {
    dtype.name: dtype
    for dtype in (BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, FLOAT16, BFLOAT16, FLOAT32)
}

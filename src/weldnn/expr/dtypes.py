"""Element types."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from weldnn.errors import UnsupportedModelError


class DType:
    """An element type. There is one object for each, so compare with `is`."""

    def __init__(self, name: str, numpy_type: Any) -> None:
        self.name = name
        self.numpy = np.dtype(numpy_type)
        self.size: int = self.numpy.itemsize
        self.bits = 8 * self.size
        self.is_float = "float" in name
        self.is_integer = self.numpy.kind in "iu"
        self.is_signed = self.numpy.kind == "i"
        self.low: Any = -math.inf if self.is_float else -(1 << self.bits - 1) * self.is_signed
        self.high: Any = (
            math.inf if self.is_float else 1 if name == "bool" else self.low + (1 << self.bits) - 1
        )

    def __repr__(self) -> str:
        return self.name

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


BOOL = DType("bool", np.bool_)
INT8 = DType("int8", np.int8)
UINT8 = DType("uint8", np.uint8)
INT16 = DType("int16", np.int16)
UINT16 = DType("uint16", np.uint16)
INT32 = DType("int32", np.int32)
UINT32 = DType("uint32", np.uint32)
INT64 = DType("int64", np.int64)
FLOAT16 = DType("float16", np.float16)
BFLOAT16 = DType("bfloat16", ml_dtypes.bfloat16)
FLOAT32 = DType("float32", np.float32)
# Sizes and positions. They never overflow, which is what lets the simplifier treat them as polynomials.
INDEX = DType("index", np.int64)

_BY_NAME = {
    dtype.name: dtype
    for dtype in (BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, FLOAT16, BFLOAT16, FLOAT32)
}

"""What a `Dequantize` reads and what a `Quantize` writes, where their parameters are constants."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import FLOAT32, DType
from weldnn.graph import Node, Tensor
from weldnn.ops.quantization import Dequantize
from weldnn.passes.rewriting import compact, operands

# Within these bounds, products and ratios of three scales stay finite in float32.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-42, 2.0**42


@dataclass(frozen=True)
class Encoded:
    """real = (tensor - zero_points) * scales. Both arrays are as small as broadcasting allows."""

    tensor: Tensor
    scales: np.ndarray
    zero_points: np.ndarray

    @property
    def is_uniform(self) -> bool:
        return self.scales.ndim == self.zero_points.ndim == 0

    @property
    def zero_point(self) -> int:
        return int(self.zero_points)

    @property
    def reach(self) -> int:
        """The most steps that an element can lie from its zero point."""
        dtype = self.tensor.dtype
        return max(dtype.high - int(self.zero_points.min()), int(self.zero_points.max()) - dtype.low)


def encoded(real: Tensor) -> Encoded | None:
    """The integers behind a float32 tensor."""
    if not isinstance(real.op, Dequantize) or real.dtype is not FLOAT32:
        return None
    tensor, scales, zero_points = operands(real)
    if scales.value is None or zero_points.value is None or tensor.shape != real.shape or 0 in real.shape:
        return None
    return Encoded(tensor, compact(scales.value), compact(zero_points.value))


def activation(real: Tensor) -> Encoded | None:
    """The 8-bit or 16-bit integers behind a tensor, if they have one zero point and one positive scale."""
    source = encoded(real)
    if source and source.is_uniform and source.tensor.dtype.size <= 2:
        return source if _SMALLEST_SCALE < source.scales < _LARGEST_SCALE else None
    return None


@dataclass(frozen=True)
class Target:
    """The encoding of a result, and the range that an activation function keeps it in."""

    dtype: DType
    scale: np.float32
    zero_point: int
    low: int
    high: int

    @staticmethod
    def of(quantize: Node) -> Target | None:
        real, scales, zero_points = quantize.inputs
        dtype = zero_points.dtype
        if scales.value is None or zero_points.value is None or real.shape != quantize.output.shape:
            return None
        scale, zero_point = compact(scales.value), compact(zero_points.value)
        if scale.ndim or zero_point.ndim or dtype.size > 2 or not _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            return None
        return Target(dtype, np.float32(scale), int(zero_point), dtype.low, dtype.high)

    def fields(self, *sources: Encoded, largest: Any = np.inf) -> dict[str, Any]:
        """The fields of a `Saturating` operator on these sources, which gives at most `largest` steps."""
        return {
            "dtype": self.dtype,
            "zero_point": self.zero_point,
            "low": self.low,
            "high": self.high,
            "bounded": bool(np.max(largest) < 2.0**30),
            "input_zero_points": tuple(source.zero_point for source in sources) or (0,),
        }

"""What a `Dequantize` reads and what a `Quantize` writes, where their parameters are constants."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from weldnn.expr import FLOAT32, DType
from weldnn.graph import Node, Tensor
from weldnn.ops.quantization import Dequantize
from weldnn.passes.rewriting import compact, operands

# Within these bounds, products and ratios of three scales stay finite in float32.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-42, 2.0**42


class QuantizedTensor(NamedTuple):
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
    def max_magnitude(self) -> int:
        """The largest |element - zero point| that the type allows."""
        dtype = self.tensor.dtype
        return max(dtype.high - int(self.zero_points.min()), int(self.zero_points.max()) - dtype.low)


def quantized_source(real: Tensor) -> QuantizedTensor | None:
    """What a float32 tensor is dequantised from, if it is, with constant scales and zero points."""
    if not isinstance(real.op, Dequantize) or real.dtype is not FLOAT32:
        return None
    tensor, scales, zero_points = operands(real)
    if scales.value is None or zero_points.value is None or tensor.shape != real.shape or 0 in real.shape:
        return None
    return QuantizedTensor(tensor, compact(scales.value), compact(zero_points.value))


def activation(real: Tensor) -> QuantizedTensor | None:
    """`quantized_source`, if that is quantised per tensor, to 8 or 16 bits, with a usable scale."""
    source = quantized_source(real)
    if source and source.is_uniform and source.tensor.dtype.size <= 2:
        return source if _SMALLEST_SCALE < source.scales < _LARGEST_SCALE else None
    return None


class OutputEncoding(NamedTuple):
    """How a layer's result is quantised. A fused ReLU narrows the range from `low` to `high`."""

    dtype: DType
    scale: np.float32
    zero_point: int
    low: int
    high: int

    @staticmethod
    def of(quantize: Node) -> OutputEncoding | None:
        real, scales, zero_points = quantize.inputs
        dtype = zero_points.dtype
        if scales.value is None or zero_points.value is None or real.shape != quantize.output.shape:
            return None
        scale, zero_point = compact(scales.value), compact(zero_points.value)
        if scale.ndim or zero_point.ndim or dtype.size > 2 or not _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            return None
        return OutputEncoding(dtype, np.float32(scale), int(zero_point), dtype.low, dtype.high)

    def fields(self, *sources: QuantizedTensor, largest: Any = np.inf) -> dict[str, Any]:
        """The fields of a `Saturating` operator on these sources. `largest` bounds its unclamped result."""
        return {
            "dtype": self.dtype,
            "zero_point": self.zero_point,
            "low": self.low,
            "high": self.high,
            "bounded": bool(np.max(largest) < 2.0**30),
            "input_zero_points": tuple(source.zero_point for source in sources) or (0,),
        }

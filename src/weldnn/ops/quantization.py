"""Between real values and integers.

Readers and the builder write every quantised layer as `Dequantize`, the float operator and `Quantize`.
A pass then folds those into the integer operators, whose results are the same bits on every backend.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from weldnn.expr import (
    FLOAT32,
    INDEX,
    INT32,
    DType,
    Expr,
    cast,
    clamp,
    load,
    maximum,
    minimum,
    round_to_integer,
    select,
)
from weldnn.graph import Graph, Index, Operand, Operator, Pattern, Tensor, TensorType, normal_axis, require
from weldnn.interface import QuantizationInfo
from weldnn.ops.elementwise import Pointwise, apply
from weldnn.ops.reduction import Reduce


def saturate(value: Expr, zero_point: Expr | int, low: int, high: int, bounded: bool = False) -> Expr:
    """Round with ties to even, add the zero point and clamp. `bounded` promises that `value` fits int32."""
    if not bounded:
        # Clamp to what int32 holds. In this order NaN becomes the lower bound, on every device.
        value = select(value > -(2.0**30), value, -(2.0**30))
        value = select(value < 2.0**30, value, 2.0**30)
    return clamp(round_to_integer(value) + zero_point, low, high)


class Dequantize(Pointwise):
    """Inputs: integers, scale and zero point, which broadcast. The result has the type of the scale."""

    folds_when_added = False

    def result_type(self, *dtypes: DType) -> DType:
        stored, scale, zero_point = dtypes
        message = f"cannot dequantise {stored} with a {scale} scale and a {zero_point} zero point"
        require(stored.is_integer and scale.computed is FLOAT32 and zero_point is stored, message)
        return scale

    def formula(self, *values: Expr) -> Expr:
        stored, scale, zero_point = values
        wide = stored.dtype if stored.dtype.size >= 4 else INT32
        return cast(cast(stored, wide) - cast(zero_point, wide), FLOAT32) * scale


class Quantize(Pointwise):
    """Inputs: floats, scale and zero point, which broadcast. The result has the type of the zero point."""

    def result_type(self, *dtypes: DType) -> DType:
        real, scale, zero_point = dtypes
        message = f"cannot quantise {real} with a {scale} scale and a {zero_point} zero point"
        require(real.computed is scale.computed is FLOAT32, message)
        require(zero_point.is_integer and zero_point.size <= 4, message)
        return zero_point

    def formula(self, *values: Expr) -> Expr:
        real, scale, zero_point = values
        # A constant scale is inverted on the host, as devices divide differently.
        steps = real * (1.0 / scale) if scale.is_constant else real / scale
        return saturate(steps, cast(zero_point, INT32), zero_point.dtype.low, zero_point.dtype.high)


def _less_zero_point(value: Expr, zero_point: int) -> Expr:
    """Where `saturate` has just added the same zero point, neither step is needed: only its limits move."""
    inner, limits = value, []
    while inner.op in ("minimum", "maximum") and inner.args[1].is_constant:
        limits.append(inner)
        inner = inner.args[0]
    if inner.op != "add" or inner.args[1] != zero_point or inner.args[0].op != "round_to_integer":
        return value - zero_point
    result = inner.args[0]
    for limit in reversed(limits):
        result = (minimum if limit.op == "minimum" else maximum)(result, limit.args[1] - zero_point)
    return result


@dataclass(frozen=True)
class Saturating(Operator):
    """Base of the operators that end by requantising: they add `zero_point` and clamp to [`low`, `high`].

    `bounded` says that no value reaches 2**30 before that, which saves two instructions a vector.
    `input_zero_points` belong to the leading inputs. They are taken off first, in integers, so that a result
    is the same whether its inputs are stored signed or unsigned.
    """

    # Whether `low` and `high` may be changed without changing the other inputs.
    can_narrow_range = True
    dtype: DType
    zero_point: int
    low: int
    high: int
    bounded: bool = False
    input_zero_points: tuple[int, ...] = (0,)

    def result_type(self, *dtypes: DType) -> DType:
        stored = dtypes[: len(self.input_zero_points)]
        require(all(each.is_integer for each in stored), f"{self.name} has inputs {dtypes}, wanted integers")
        return self.dtype

    def centred(self, *values: Expr) -> list[Expr]:
        return [
            _less_zero_point(value if value.dtype.size >= 4 else cast(value, INT32), zero_point)
            for value, zero_point in zip(values, self.input_zero_points)
        ]

    def rounded(self, steps: Expr) -> Expr:
        return saturate(steps, self.zero_point, self.low, self.high, self.bounded)

    def clamped(self, steps: Expr) -> Expr:
        return clamp(steps + self.zero_point, self.low, self.high)


class Requantize(Saturating, Pointwise):
    """Inputs: integers and float32 multipliers, which broadcast. Gives their rounded product."""

    def formula(self, *values: Expr) -> Expr:
        (accumulator,) = self.centred(*values)
        return self.rounded(cast(accumulator, FLOAT32) * values[1])


class Lookup(Operator):
    """Inputs: 8-bit or 16-bit data, and a constant table with an entry for each value, lowest first."""

    pattern = Pattern.ELEMENTWISE

    def infer(self, source: Tensor, entries: Tensor) -> TensorType:
        dtype = source.dtype
        valid = dtype.is_integer and dtype.size <= 2 and entries.shape == (2**dtype.bits,)
        require(valid and entries.value is not None, f"cannot look {source.type} up in {entries.type}")
        return TensorType(source.shape, entries.dtype)

    def compute(self, index: Index, source: Operand, entries: Operand) -> Expr:
        return load(entries.tensor, cast(cast(source[index], INT32) - source.dtype.low, INDEX))


def quantization_constants(
    graph: Graph, tensor: Tensor, quantization: QuantizationInfo, dtype: DType
) -> tuple[Tensor, Tensor]:
    """The scales, and the zero points as `dtype`, shaped to broadcast against `tensor`."""
    scales, zero_points = np.array(quantization.scales, np.float32), np.array(quantization.zero_points)
    count, axis, shape = scales.size, quantization.axis, []
    valid = count > 0 and bool(np.all(np.isfinite(scales) & (scales > 0)))
    require(valid, f"scales are {list(quantization.scales[:8])}, wanted positive finite numbers")
    message = f"zero points are {zero_points[:8].tolist()}, wanted one for each scale, each within {dtype}"
    require(zero_points.size in (1, count), message)
    require(dtype.low <= zero_points.min() <= zero_points.max() <= dtype.high, message)
    if count > 1:
        shape = [-1] + [1] * (tensor.rank - 1 - normal_axis(axis, tensor.rank))
        size = tensor.shape[axis]
        require(size == count, f"there are {count} scales, wanted 1 or {size} for axis {axis}")
    zero_points = np.broadcast_to(zero_points, count)
    return graph.constant(scales.reshape(shape)), graph.constant(zero_points.reshape(shape), dtype)


def dequantize(graph: Graph, source: Tensor, quantization: QuantizationInfo) -> Tensor:
    return graph.add(Dequantize(), source, *quantization_constants(graph, source, quantization, source.dtype))


def quantize(graph: Graph, source: Tensor, quantization: QuantizationInfo, dtype: DType) -> Tensor:
    return graph.add(Quantize(), source, *quantization_constants(graph, source, quantization, dtype))


def range_with_zero(graph: Graph, source: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The bounds that dynamic quantisation covers: those of the values over `axes`, and of zero."""
    low, high = (graph.add(Reduce(kind, axes), source) for kind in ("minimum", "maximum"))
    return apply(graph, "minimum", low, 0), apply(graph, "maximum", high, 0)

"""The operators that quantised layers become, besides convolution, matmul and `Requantize`.

Each gives the same bits on every device. So sums are of integers, and floats meet only plain addition and
multiplication: no `multiply_add`, division or `exp`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from weldnn.expr import FLOAT32, INDEX, INT8, INT32, UINT8, DType, Expr, bitcast, cast, clamp, constant, load
from weldnn.graph import Graph, Index, Operand, Operator, Shape, Tensor, TensorType, require
from weldnn.ops.elementwise import Pointwise, clip
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Saturating
from weldnn.ops.reduction import Reduce, check_axes, count_over, reduce_axes


def reciprocal(value: Expr) -> Expr:
    """1 / value for a positive float, to within two units in the last place, by Newton's method."""
    # Negating the bits negates the exponent, which is within an eighth of the answer.
    estimate = bitcast(0x7EF311C7 - bitcast(value, INT32), FLOAT32)
    for _ in range(3):
        estimate += estimate * (1.0 - value * estimate)
    return estimate


def _logarithm(value: Expr) -> Expr:
    """log(value) for a positive float: its exponent, plus the series of 2 * atanh((x - 1) / (x + 1))."""
    bits = bitcast(value, INT32)
    exponent = (bits >> 23) - 127
    fraction = bitcast(bits - (exponent << 23), FLOAT32)
    ratio = (fraction - 1.0) * reciprocal(fraction + 1.0)
    series = constant(0, FLOAT32)
    for power in range(11, 0, -2):
        series = series * (ratio * ratio) + 2 / power
    return cast(exponent, FLOAT32) * math.log(2) + series * ratio


class FlipSign(Pointwise):
    """int8 to uint8 by adding 128, or back."""

    def result_type(self, *dtypes: DType) -> DType:
        require(dtypes[0] in (INT8, UINT8), f"cannot flip the sign of {dtypes[0]}, wanted an 8-bit integer")
        return UINT8 if dtypes[0] is INT8 else INT8

    def formula(self, *values: Expr) -> Expr:
        return values[0] ^ 128


class QuantizedAdd(Saturating, Pointwise):
    """Inputs: two quantised tensors, then a float32 multiplier for each. A negative multiplier subtracts."""

    def formula(self, *values: Expr) -> Expr:
        left, right = (cast(value, FLOAT32) for value in self.centred(*values))
        return self.rounded(left * values[2] + right * values[3])


class QuantizedMultiply(Saturating, Pointwise):
    """Inputs: two quantised tensors and a float32 multiplier."""

    def formula(self, *values: Expr) -> Expr:
        # The product of two bytes is exact in float32, where it is cheaper than in int32.
        left, right = (cast(value, FLOAT32) for value in self.centred(*values))
        return self.rounded(left * right * values[2])


@dataclass(frozen=True)
class QuantizedSum(Operator):
    """The sum over `axes` of each integer less `zero_point`, as `dtype`. Reduced axes stay, with size 1."""

    reads_once = True
    axes: tuple[int, ...]
    zero_point: int
    dtype: DType = INT32

    def infer(self, source: Tensor) -> TensorType:
        return TensorType(Reduce("sum", self.axes).infer(source).shape, self.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        count = count_over(source.shape, self.axes)
        total = reduce_axes("sum", source, index, self.axes, lambda value: cast(value, self.dtype))
        return total - cast(count, self.dtype) * self.zero_point


@dataclass(frozen=True)
class PoolCounts(Operator):
    """How many pixels `pool` averages at each output position of an image, as int32 [*spatial, 1]."""

    pool: Pool
    extent: Shape

    def infer(self) -> TensorType:
        return TensorType((*self.pool.covering.output_shape(self.extent), 1), INT32)

    def compute(self, index: Index) -> Expr:
        return self.pool.divisor(index[:-1], self.extent)


class DivideByCount(Pointwise):
    """Inputs: a float32 and a positive integer."""

    def result_type(self, *dtypes: DType) -> DType:
        return FLOAT32

    def formula(self, *values: Expr) -> Expr:
        return values[0] * reciprocal(cast(values[1], FLOAT32))


@dataclass(frozen=True, kw_only=True)
class QuantizedSoftmax(Saturating):
    """Inputs: quantised data, and a table whose entry d is `unit` * exp(-d * `step`), as an integer.

    `step` is the input's scale times beta. The table's type holds the sum of a row.
    """

    axis: int
    step: float
    unit: int
    inverse_scale: float
    logarithm: bool = False

    def infer(self, source: Tensor, powers: Tensor) -> TensorType:
        check_axes((self.axis,), source)
        return TensorType(source.shape, self.result_type(source.dtype))

    def compute(self, index: Index, source: Operand, powers: Operand) -> Expr:
        peak = reduce_axes("maximum", source, index, (self.axis,), lambda value: cast(value, INT32))

        def distance(value: Expr) -> Expr:
            return clamp(peak - cast(value, INT32), 0, powers.shape[0] - 1)

        def power(value: Expr) -> Expr:
            return load(powers.tensor, cast(distance(value), INDEX))

        total = cast(reduce_axes("sum", source, index, (self.axis,), power), FLOAT32)
        if self.logarithm:
            real = cast(distance(source[index]), FLOAT32) * -self.step - _logarithm(total * (1 / self.unit))
            return self.rounded(real * self.inverse_scale)
        return self.rounded(cast(power(source[index]), FLOAT32) * (reciprocal(total) * self.inverse_scale))


def flip_and_clip(graph: Graph, source: Tensor, dtype: DType, low: int, high: int) -> Tensor:
    """The same quantised values in `dtype`, which may have the other sign, clipped to [`low`, `high`]."""
    result = source if source.dtype is dtype else graph.add(FlipSign(), source)
    return result if (low, high) == (dtype.low, dtype.high) else clip(graph, result, low, high)

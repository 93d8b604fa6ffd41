"""Matrix multiplication. Integer inputs give exact integer sums, which `Requantize` then scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.expr import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, Dim, DType, Expr, cast, reduce, table
from weldnn.graph import (
    Graph,
    HostOperator,
    Index,
    Operand,
    Operator,
    Tensor,
    TensorType,
    broadcast_shapes,
    require,
    same_size,
)
from weldnn.graph.blocks import all_elements
from weldnn.ops.broadcasting import fitted


def sum_type(
    source: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    channels: Dim | None = None,
    zero_points: tuple[int, ...] = (0,),
) -> DType:
    """The accumulator's type, which is also that of the bias. 16-bit integers add up in int64."""
    dtype, kind = source.dtype, weights.dtype
    if dtype.is_float:
        message = f"the weights have type {kind}, wanted a float like the input's {dtype}"
        require(kind.computed is dtype.computed, message)
    else:
        message = f"the input has type {dtype} and the weights {kind}, wanted floats or integers"
        require(dtype.is_integer and kind.is_integer, message)
        dtype = INT64 if max(dtype.size, kind.size) in (2, 8) else INT32
    if bias is not None:
        fits = bias.dtype.computed is dtype.computed if dtype.is_float else bias.dtype is dtype
        require(fits, f"the bias has type {bias.dtype}, wanted {dtype}")
        if channels is not None:
            require(bias.shape == (channels,), f"the bias has shape {list(bias.shape)}, wanted [{channels}]")
    if channels is not None and (count := len(zero_points)) != 1:
        require(count == channels, f"there are {count} zero points, wanted 1 or {channels}")
    return dtype


def half_type(weights: Tensor) -> DType | None:
    """The 16-bit type that holds these constant floats exactly, as it does if they were cast from it."""
    values = weights.value
    if values is None or weights.dtype is not FLOAT32:
        return weights.dtype if weights.dtype in (FLOAT16, BFLOAT16) else None

    def fits_bfloat16(part: np.ndarray) -> np.ndarray:
        return part.view(np.uint32) & 0xFFFF == 0

    def fits_float16(part: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return part.astype(np.float16) == part

    for dtype, fits in ((BFLOAT16, fits_bfloat16), (FLOAT16, fits_float16)):
        # The first few show most weights to be wider.
        if fits(values.flat[:64]).all() and all_elements(values, fits):
            return dtype
    return None


def centred(value: Expr, zero_points: tuple[int, ...], channel: Expr, dtype: DType) -> Expr:
    """`value` as `dtype`, less the zero point of its channel."""
    is_uniform = len(set(zero_points)) == 1
    return cast(value, dtype) - (zero_points[0] if is_uniform else table(zero_points, dtype, channel))


@dataclass(frozen=True)
class MatMul(Operator):
    """Inputs: left [..., M, K], right [..., K, N], and optionally a bias [N]. Leading axes broadcast.

    `weight_zero_points` has one value, or one for each of the N columns.
    """

    input_zero_point: int = 0
    weight_zero_points: tuple[int, ...] = (0,)

    def fitted_inputs(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [*fitted(graph, inputs[:2], own_axes=2), *inputs[2:]]

    def infer(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> TensorType:
        message = f"cannot multiply {list(left.shape)} by {list(right.shape)}"
        require(left.rank >= 2 and right.rank >= 2, message + ": wanted rank 2 or more")
        same_size(left.shape[-1], right.shape[-2], message + ": wanted equal inner sizes")
        dtype = sum_type(left, right, bias, right.shape[-1], self.weight_zero_points)
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return TensorType((*batch, left.shape[-2], right.shape[-1]), dtype)

    def compute(self, index: Index, left: Operand, right: Operand, bias: Operand | None = None) -> Expr:
        *batch, row, column = index
        dtype = sum_type(left.tensor, right.tensor, None).computed

        def product(inner: Expr) -> Expr:
            value = centred(left.broadcast((*batch, row, inner)), (self.input_zero_point,), column, dtype)
            weight = right.broadcast((*batch, inner, column))
            return value * centred(weight, self.weight_zero_points, column, dtype)

        accumulator = reduce("sum", left.shape[-1:], product)
        return accumulator + bias[column] if bias else accumulator


@dataclass(frozen=True)
class ScaledIntegerSum(HostOperator):
    """The sum of 64-bit integers, each times its factor, rounded towards zero. Later inputs broadcast.

    float32 would lose the low digits of the integers, and the host has float64 whatever the backend is.
    """

    factors: tuple[float, ...]

    def infer(self, *terms: Tensor) -> TensorType:
        return TensorType(terms[0].shape, terms[0].dtype)

    def run(self, *terms: np.ndarray) -> Sequence[np.ndarray]:
        with np.errstate(all="ignore"):
            total = sum(term * np.float64(factor) for term, factor in zip(terms, self.factors))
            return [np.asarray(total).astype(terms[0].dtype)]

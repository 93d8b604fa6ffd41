"""Hybrid layers: int8 weights and float data, which is quantised by its own range at each run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from weldnn.expr import FLOAT32, INT8, INT32, UINT8
from weldnn.formats.tflite.operation import Operation
from weldnn.graph import Graph, Tensor, require
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast, Elementwise
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Pad
from weldnn.ops.quantization import Quantize
from weldnn.ops.reduction import Reduce
from weldnn.ops.window import Window

# Keeps the scale of an input of zeros, and its inverse, finite.
_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class HybridWeights:
    values: Tensor
    # One, or one for each output channel.
    scales: np.ndarray


def hybrid_weights(operation: Operation, order: tuple[int, ...], channel_axis: int) -> HybridWeights | None:
    """The weights of a hybrid layer, with their axes in `order`. None for any other layer."""
    weights, quantization = operation.stored(1), operation.quantization(1)
    if operation.stored(0).dtype is not FLOAT32 or weights.dtype not in (INT8, UINT8):
        return None
    if weights.value is None or quantization is None or any(quantization.zero_points):
        return None
    # Converters once declared these signed bytes as uint8.
    values = operation.transposed(operation.graph.constant(weights.value.view(np.int8)), order)
    scales = np.asarray(quantization.constants(operation.graph, weights.rank, INT8)[0].value).reshape(-1)
    is_by_channel = quantization.axis == order[channel_axis] and scales.size == values.shape[channel_axis]
    return HybridWeights(values, scales) if scales.size == 1 or is_by_channel else None


def hybrid_matmul(operation: Operation, source: Tensor, weights: HybridWeights, bias: list[Tensor]) -> Tensor:
    graph, is_asymmetric = operation.graph, operation.option("AsymmetricQuantizeInputs")
    scale, zero_point = _range_of(graph, source, (source.rank - 1,), is_asymmetric)
    sums = graph.add(MatMul(), graph.add(Quantize(), source, scale, zero_point), weights.values)
    totals = np.sum(np.asarray(weights.values.value), axis=-2, keepdims=True, dtype=np.int32)
    return _real(graph, sums, totals, scale, zero_point, weights.scales, bias)


def hybrid_convolution(
    operation: Operation, op: Convolution, weights: HybridWeights, bias: list[Tensor]
) -> Tensor:
    graph, source = operation.graph, operation.stored(0)
    is_asymmetric = operation.name != "CONV_2D" or weights.scales.size > 1
    scale, zero_point = _range_of(graph, source, tuple(range(1, source.rank)), is_asymmetric)
    if is_asymmetric and any(widths != (0, 0) for widths in op.window.padding):
        # Zeros become the zero point, which is not known until the run.
        source = graph.add(Pad(((0, 0), *op.window.padding, (0, 0))), source)
        op = replace(op, window=Window.valid(op.window.size, op.window.strides, op.window.dilations))
    sums = graph.add(op, graph.add(Quantize(), source, scale, zero_point), weights.values)
    totals = np.sum(np.asarray(weights.values.value), axis=tuple(range(1, source.rank)), dtype=np.int32)
    return _real(graph, sums, totals, scale, zero_point, weights.scales, bias)


def _apply(graph: Graph, function: str, *inputs: Tensor | float) -> Tensor:
    tensors = (value if isinstance(value, Tensor) else graph.constant(value, FLOAT32) for value in inputs)
    return graph.add(Elementwise(function), *tensors)


def _range_of(
    graph: Graph, source: Tensor, axes: tuple[int, ...], is_asymmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that fit the values over `axes`, and zero, into int8."""

    def scale_for(width: Tensor, steps: int) -> Tensor:
        return _apply(graph, "maximum", _apply(graph, "divide", width, steps), _SMALLEST_SCALE)

    if not is_asymmetric:
        peak = graph.add(Reduce("maximum", axes), _apply(graph, "absolute", source))
        return scale_for(peak, INT8.high), graph.constant(0, INT8)
    low, high = (
        _apply(graph, kind, graph.add(Reduce(kind, axes), source), 0) for kind in ("minimum", "maximum")
    )
    scale = scale_for(_apply(graph, "subtract", high, low), INT8.high - INT8.low)
    return scale, graph.add(Quantize(), _apply(graph, "negative", low), scale, graph.constant(INT8.low, INT8))


def _real(
    graph: Graph,
    sums: Tensor,
    totals: np.ndarray,
    scale: Tensor,
    zero_point: Tensor,
    weight_scales: np.ndarray,
    bias: list[Tensor],
) -> Tensor:
    """The result, from sums that still hold the zero point times the `totals` of each channel's weights."""
    if zero_point.value is None or zero_point.value.any():
        excess = _apply(graph, "multiply", graph.add(Cast(INT32), zero_point), graph.constant(totals))
        sums = _apply(graph, "subtract", sums, excess)
    result = _apply(graph, "multiply", graph.add(Cast(FLOAT32), sums), scale)
    for part in bias:
        require(
            part.shape == sums.shape[-1:], f"the bias has shape {list(part.shape)}, wanted [{sums.shape[-1]}]"
        )
    return _apply(graph, "multiply_add" if bias else "multiply", result, graph.constant(weight_scales), *bias)

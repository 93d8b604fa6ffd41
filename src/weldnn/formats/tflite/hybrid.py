"""Hybrid layers: int8 weights and float data, which is quantised by its own range at each run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from weldnn.expr import FLOAT32, INT8, INT32, UINT8
from weldnn.formats.tflite.operation import Operation
from weldnn.graph import Graph, Tensor, require
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast, apply
from weldnn.ops.matmul import MatMul
from weldnn.ops.quantization import Dequantize, Quantize, quantization_constants, range_with_zero
from weldnn.ops.window import pad_ahead

# Keeps the scale of an input of zeros, and its inverse, finite.
_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class HybridWeights:
    values: Tensor
    # One, or one for each output channel.
    scales: np.ndarray


def stored_weights(operation: Operation, position: int) -> Tensor:
    """The weights of an operator that works on floats, as stored.

    Before the format had int8, converters declared symmetric signed bytes as uint8. LiteRT reads them signed.
    """
    weights, quantization = operation.stored(position), operation.quantization(position)
    if weights.dtype is not UINT8 or quantization is None or any(quantization.zero_points):
        return weights
    if weights.value is None:
        return operation.graph.add(Cast(INT8), weights)
    return operation.graph.constant(weights.value.view(np.int8))


def float_weights(operation: Operation, position: int, order: tuple[int, ...] | None = None) -> Tensor:
    """Weights, hybrid or not, for a layer that runs in floats."""
    return operation.real(position, order, stored_weights(operation, position))


def layer_weights(operation: Operation, order: tuple[int, ...]) -> Tensor:
    """Input 1 as real numbers, with its axes in `order`, whether the layer's data is float or quantised."""
    is_float = operation.stored(0).dtype.is_float
    return float_weights(operation, 1, order) if is_float else operation.real(1, order)


def fake_quantized_rows(operation: Operation, source: Tensor) -> Tensor:
    """`source` quantised row by row and dequantised again, which rounds it as a hybrid layer does."""
    graph, is_asymmetric = operation.graph, operation.option("asymmetric_quantize_inputs")
    parameters = _dynamic_parameters(graph, source, (source.rank - 1,), is_asymmetric)
    return graph.add(Dequantize(), graph.add(Quantize(), source, *parameters), *parameters)


def hybrid_weights(operation: Operation, order: tuple[int, ...], channel_axis: int) -> HybridWeights | None:
    """The weights of a hybrid layer, with their axes in `order`. None for any other layer."""
    if operation.stored(0).dtype is not FLOAT32:
        return None
    weights, quantization = stored_weights(operation, 1), operation.quantization(1)
    if (
        not quantization
        or any(quantization.zero_points)
        or weights.value is None
        or weights.dtype is not INT8
    ):
        return None
    values = operation.transposed(weights, order)
    scales = np.asarray(quantization_constants(operation.graph, weights, quantization, INT8)[0].value).ravel()
    is_by_channel = quantization.axis == order[channel_axis] and scales.size == values.shape[channel_axis]
    return HybridWeights(values, scales) if scales.size == 1 or is_by_channel else None


def hybrid_matmul(operation: Operation, source: Tensor, weights: HybridWeights, bias: list[Tensor]) -> Tensor:
    graph, is_asymmetric = operation.graph, operation.option("asymmetric_quantize_inputs")
    scale, zero_point = _dynamic_parameters(graph, source, (source.rank - 1,), is_asymmetric)
    accumulators = graph.add(MatMul(), graph.add(Quantize(), source, scale, zero_point), weights.values)
    weight_sums = np.sum(np.asarray(weights.values.value), axis=-2, keepdims=True, dtype=np.int32)
    return _dequantized(graph, accumulators, weight_sums, scale, zero_point, weights.scales, bias)


def packed_matmul(graph: Graph, source: Tensor, weights: Tensor, bias: list[Tensor]) -> Tensor:
    """For the result of a `BlockDequantize`. The input is rounded by block, which is finer than by row."""
    from weldnn.ops.weight_only import WeightOnlyMatMul

    assert weights.producer is not None
    form = weights.op.format
    return graph.add(WeightOnlyMatMul(form, form.activation_block), source, *weights.producer.inputs, *bias)


def hybrid_convolution(
    operation: Operation, op: Convolution, weights: HybridWeights, bias: list[Tensor]
) -> Tensor:
    graph, source = operation.graph, operation.stored(0)
    is_asymmetric = operation.name != "CONV_2D" or weights.scales.size > 1
    scale, zero_point = _dynamic_parameters(graph, source, tuple(range(1, source.rank)), is_asymmetric)
    if is_asymmetric and op.window.is_padded:
        # Padding must read as the zero point, which is not known until the run, so pad the floats first.
        source, window = pad_ahead(graph, source, op.window)
        op = replace(op, window=window)
    accumulators = graph.add(op, graph.add(Quantize(), source, scale, zero_point), weights.values)
    weight_sums = np.sum(np.asarray(weights.values.value), axis=tuple(range(1, source.rank)), dtype=np.int32)
    return _dequantized(graph, accumulators, weight_sums, scale, zero_point, weights.scales, bias)


def _dynamic_parameters(
    graph: Graph, source: Tensor, axes: tuple[int, ...], is_asymmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that fit the values over `axes`, and zero, into int8."""

    def scale_for(width: Tensor, steps: int) -> Tensor:
        return apply(graph, "maximum", apply(graph, "divide", width, steps), _SMALLEST_SCALE)

    low, high = range_with_zero(graph, source, axes)
    if not is_asymmetric:
        magnitude = apply(graph, "maximum", high, apply(graph, "negative", low))
        return scale_for(magnitude, INT8.high), graph.constant(0, INT8)
    scale = scale_for(apply(graph, "subtract", high, low), INT8.high - INT8.low)
    return scale, graph.add(Quantize(), apply(graph, "negative", low), scale, graph.constant(INT8.low, INT8))


def _dequantized(
    graph: Graph,
    accumulators: Tensor,
    weight_sums: ArrayLike,
    scale: Tensor,
    zero_point: Tensor,
    weight_scales: np.ndarray,
    bias: list[Tensor],
) -> Tensor:
    """The float result. The accumulators still hold the zero point times each channel's sum of weights."""
    if zero_point.value is None or zero_point.value.any():
        excess = apply(graph, "multiply", graph.add(Cast(INT32), zero_point), graph.constant(weight_sums))
        accumulators = apply(graph, "subtract", accumulators, excess)
    result = apply(graph, "multiply", graph.add(Cast(FLOAT32), accumulators), scale)
    for part in bias:
        require(
            part.shape == accumulators.shape[-1:],
            f"the bias has shape {list(part.shape)}, wanted [{accumulators.shape[-1]}]",
        )
    return apply(graph, "multiply_add" if bias else "multiply", result, graph.constant(weight_scales), *bias)

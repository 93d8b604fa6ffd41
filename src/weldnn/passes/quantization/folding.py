"""Folds QDQ layers (`Dequantize`, a float operator, `Quantize`) into integer operators.

First a `Dequantize` sinks below the operators that only move values, and a `Quantize` rises above them, so
that each layer lies directly between the two:

    transpose(dequantize(x))   ->   dequantize(transpose(x))
    quantize(concat(a, b))     ->   concat(quantize(a), quantize(b))

Then each `Quantize` absorbs the layer before it, and a ReLU between them becomes the range of its clamp:

    quantize(relu(conv(dequantize(x), dequantize(w))))   ->   Requantize(conv(x, w), low=zero_point)

Other elementwise work becomes table lookups. What is still left runs in float32. In these files, `real`
is a float tensor, and `steps` are real values divided by a scale.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from weldnn.expr import FLOAT32, INT32, INT64, as_expr
from weldnn.graph import BaseOperator, Graph, Node, Pattern, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast, Elementwise, apply
from weldnn.ops.integer import PoolCounts, QuantizedSoftmax, QuantizedSum, flip_and_clip
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Resampling, Reshape, Selector, Slice, Transpose
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Dequantize, Quantize, Saturating
from weldnn.ops.reduction import Reduce, Softmax, VectorNorm, count_over
from weldnn.passes.quantization import contractions
from weldnn.passes.quantization.contractions import IntegerLayer
from weldnn.passes.quantization.encodings import OutputEncoding, QuantizedTensor, activation, quantized_source
from weldnn.passes.quantization.lookups import tabulate
from weldnn.passes.quantization.scaling import FloatScaling
from weldnn.passes.rewriting import (
    arguments,
    compact,
    folded,
    has_one_use,
    has_operator,
    is_function,
    is_too_large_to_copy,
    operands,
    origins,
    rewrite,
    rule,
    selected_inputs,
    with_inputs,
)

# In elements. Up to this length, a softmax row sums in int32 with at least 20 bits for each exponential.
_LONGEST_INT32_ROW = 2047


def fold_layers(graph: Graph, rounding: str, keeps_packed: bool) -> None:
    fold_layer = _fold_layer.given(scaling=_scaling_for(rounding))
    rewrite(graph, _move_weights, _sink_dequantize, fold_layer, _raise_quantize)
    rewrite(graph, contractions.float_result, _invert_divisor, _plain_norm, _sum_of_squares)
    if has_operator(
        graph, Dequantize, lambda node: node.inputs[0].value is not None and node.output.rank > 1
    ):
        from weldnn.passes.quantization.weight_only import keep_narrow

        keep_narrow(graph, keeps_packed)
    rewrite(graph, _fold_leftovers)


def fold_elementwise(graph: Graph, rounding: str) -> None:
    if has_operator(graph, Quantize | Dequantize | Saturating):
        tabulate(graph)
        rewrite(graph, _quantize_reals.given(scaling=_scaling_for(rounding)))


def _scaling_for(rounding: str) -> type[FloatScaling]:
    if rounding == "float":
        return FloatScaling
    from weldnn.passes.quantization.fixed_point import FixedPointScaling

    return FixedPointScaling


@rule(Reshape, Transpose, Slice)
def _move_weights(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    """Sinks the `Dequantize` of weights, whose scales for each channel must be moved in the same way."""
    real = node.inputs[0]
    weights = quantized_source(real)
    if weights is None or (weights.tensor.value is None and weights.is_uniform):
        return None
    if not all(isinstance(size, int) for size in (*real.shape, *node.output.shape)):
        return None
    # Reshaping scales for each block of weights would write out one for each weight.
    if is_too_large_to_copy(real) and isinstance(op, Reshape) and weights.scales.squeeze().ndim > 1:
        return None
    parameters, shape = [], tuple(map(int, real.shape))
    for array in weights.scales, weights.zero_points:
        if (moved := op.numpy_view(np.broadcast_to(array, shape))) is None:
            return None
        parameters.append(graph.constant(compact(moved) if array.ndim else array))
    value = weights.tensor.value
    stored = graph.add(op, weights.tensor) if value is None else graph.constant(op.numpy_view(value))
    return graph.add(Dequantize(), stored, *parameters)


@rule(Selector)
def _sink_dequantize(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    inputs = selected_inputs(graph, node)
    first = next(filter(None, map(activation, inputs)), None)
    if first is None:
        return None
    stored = [_stored_like(graph, tensor, first) for tensor in inputs]
    if None in stored:
        return None
    result = with_inputs(graph, node, list(filter(None, stored)))
    return graph.add(Dequantize(), result, graph.constant(first.scales), graph.constant(first.zero_points))


def _stored_like(graph: Graph, real: Tensor, like: QuantizedTensor) -> Tensor | None:
    """A float tensor as integers with the scale and zero point of `like`, if those hold it exactly."""
    dtype = like.tensor.dtype
    if real.value is not None:
        steps = np.clip(np.rint(real.value / like.scales) + like.zero_point, dtype.low, dtype.high)
        exact = np.all((steps - like.zero_point) * like.scales == real.value)
        return graph.constant(steps, dtype) if exact else None
    source = activation(real)
    if source is None or source.tensor.dtype is not dtype:
        return None
    return source.tensor if (source.scales, source.zero_point) == (like.scales, like.zero_point) else None


def _before_clip(real: Tensor) -> Tensor:
    return (arguments(real, "clip") or [real])[0]


@rule(Quantize)
def _raise_quantize(graph: Graph, op: Quantize, node: Node) -> Tensor | None:
    real, scale, zero_point = node.inputs
    moved = _before_clip(real)
    mover = moved.producer
    if mover is None or not isinstance(mover.op, Selector):
        return None
    # Before a slice, a gather or a reduction there would be more elements to quantise.
    if isinstance(mover.op, Slice | Reduce) or mover.op.pattern is Pattern.SAMPLING:
        return None
    inputs = selected_inputs(graph, mover)
    target = OutputEncoding.of(node)
    if not inputs or not target or not has_one_use(graph, real) or not has_one_use(graph, moved):
        return None
    scale, zero_point = graph.constant(target.scale), graph.constant(target.zero_point, target.dtype)
    clipped = (tensor if moved is real else graph.add(real.op, tensor) for tensor in inputs)
    return with_inputs(graph, mover, [graph.add(op, tensor, scale, zero_point) for tensor in clipped])


@rule(Quantize)
def _fold_layer(graph: Graph, op: Quantize, node: Node, scaling: type[FloatScaling]) -> Tensor | None:
    target, real = OutputEncoding.of(node), _before_clip(node.inputs[0])
    if target is None or real.producer is None:
        return None
    if real is not node.inputs[0]:
        steps = scaling.steps(node.inputs[0].op.parameters, target.scale)
        if np.isnan(steps).any():
            return None
        low, high = map(int, np.clip(steps + target.zero_point, target.low, target.high))
        target = target._replace(low=min(low, high), high=high)
    with graph.adding_for(*origins(real)):
        return _layer(scaling(graph, target), real)


def _layer(scaling: FloatScaling, real: Tensor) -> Tensor | None:
    """The quantised form of a tensor, if integer operators can give it."""
    assert real.producer is not None
    if isinstance(real.op, Convolution | MatMul):
        return _contraction(scaling, real.producer)
    if source := activation(real):
        return _requantized(scaling, source)
    sources = [source for tensor in operands(real) if (source := activation(tensor))]
    if not sources or len(sources) != len(operands(real)):
        return None
    match real.op:
        case Elementwise("add" | "subtract" as function):
            return scaling.add(sources[0], sources[1], function == "subtract")
        case Elementwise("multiply"):
            return scaling.multiply(*sources)
        case Elementwise("square"):
            return scaling.multiply(sources[0], sources[0])
        case Reduce("sum" | "mean"):
            return _reduction(scaling, real.op, sources[0])
        case Pool("average"):
            return _average(scaling, real.op, sources[0])
        case Softmax() if real.op.beta > 0:
            return _softmax(scaling.graph, scaling.target, real.op, sources[0])
        case Resampling(interpolates=True, pattern=Pattern.SAMPLING):
            # That is a linear resize without antialiasing, which can blend the stored values.
            if sources[0].scales == scaling.target.scale:
                resized = scaling.graph.add(real.op, sources[0].tensor)
                return _requantized(scaling, sources[0]._replace(tensor=resized))
    return None


def _contraction(scaling: FloatScaling, node: Node) -> Tensor | None:
    layer, graph, step = IntegerLayer.of(node), scaling.graph, scaling.target.scale
    if layer is None or not np.all(np.isfinite(layer.accumulator_scale / step)):
        return None
    bias = layer.integer_bias(graph, float(step))
    if bias is None:
        return None
    if scaling.rescales_bias:
        layer, bias = layer.with_smaller_bias(graph, bias, float(step))
    return scaling.contraction(layer, layer.sums(graph, bias), layer.max_magnitude_with(bias))


def _requantized(scaling: FloatScaling, source: QuantizedTensor) -> Tensor:
    graph, target, tensor = scaling.graph, scaling.target, source.tensor
    # With equal scales, and zero points equally far into their types' ranges, at most the sign bit flips.
    same_offset = source.zero_point - tensor.dtype.low == target.zero_point - target.dtype.low
    same_width = tensor.dtype is target.dtype or tensor.dtype.size == target.dtype.size == 1
    if source.scales != target.scale or not same_offset or not same_width:
        return scaling.requantize(source)
    return flip_and_clip(graph, tensor, target.dtype, target.low, target.high)


def _reduction(scaling: FloatScaling, op: Reduce, source: QuantizedTensor) -> Tensor:
    count = count_over(source.tensor.shape, op.axes)
    fits_int32 = as_expr(count).high * 2**source.tensor.dtype.bits <= INT32.high
    summing = QuantizedSum(op.axes, source.zero_point, INT32 if fits_int32 else INT64)
    sums = scaling.graph.add(summing, source.tensor)
    return scaling.reduction(source, sums, count, op.kind == "mean")


def _average(scaling: FloatScaling, op: Pool, source: QuantizedTensor) -> Tensor | None:
    graph, extent = scaling.graph, source.tensor.shape[1:-1]
    if math.prod(op.window.size) * source.max_magnitude > INT32.high:
        return None
    sums = graph.add(dataclasses.replace(op, kind="sum", zero_point=source.zero_point), source.tensor)
    if not op.ceil and (op.count_padding or not op.window.is_padded):
        return scaling.average(source, sums, graph.constant(math.prod(op.window.size), INT32))
    counts = graph.add(PoolCounts(op, extent))
    assert counts.producer is not None
    return scaling.average(source, sums, folded(graph, counts.producer) or counts)


def _softmax(graph: Graph, target: OutputEncoding, op: Softmax, source: QuantizedTensor) -> Tensor:
    length, dtype = as_expr(source.tensor.shape[op.axis]).high, source.tensor.dtype
    fits_int32 = length <= _LONGEST_INT32_ROW and target.dtype.size == 1
    # The table has exp(-distance from the row's maximum) in fixed point, where `unit` stands for 1.
    unit = 1 << (31 - length.bit_length() if fits_int32 else 31)
    step, inverse_scale = float(source.scales) * op.beta, 1 / float(target.scale)
    powers = np.rint(np.exp(np.arange(2**dtype.bits) * -step) * unit)
    largest = inverse_scale * (step * len(powers) + math.log(length) if op.logarithm else 1)
    fields = target.fields(source, largest=largest)
    layer = QuantizedSoftmax(
        **fields, axis=op.axis, step=step, unit=unit, inverse_scale=inverse_scale, logarithm=op.logarithm
    )
    return graph.add(layer, source.tensor, graph.constant(powers, INT32 if fits_int32 else INT64))


@rule(Elementwise)
def _invert_divisor(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """Devices divide differently, so a quantised value's divisor is inverted on the host or by table."""
    dividend, divisor = node.inputs[0], node.inputs[-1]
    if op.function != "divide" or not activation(dividend):
        return None
    users = node.output.consumers
    is_requantized = any(isinstance(user.op, Quantize) or is_function(user.output, "clip") for user in users)
    if not is_requantized or (divisor.value is None and not activation(divisor)):
        return None
    return apply(graph, "multiply", dividend, apply(graph, "reciprocal", divisor))


@rule(VectorNorm)
def _plain_norm(graph: Graph, op: VectorNorm, node: Node) -> Tensor | None:
    """A norm of quantised values is written out, so that its sum can be taken in integers."""
    return op.as_arithmetic(graph, *node.inputs) if activation(*node.inputs) else None


@rule(Reduce)
def _sum_of_squares(graph: Graph, op: Reduce, node: Node) -> Tensor | None:
    """The sum in an L2 norm is taken in integers, where its order does not matter."""
    squared = arguments(node.inputs[0], "square")
    if op.kind != "sum" or not squared or (source := activation(*squared)) is None:
        return None
    count = as_expr(count_over(source.tensor.shape, op.axes)).high
    dtype = INT32 if count * source.max_magnitude**2 <= INT32.high else INT64
    steps = apply(graph, "subtract", graph.add(Cast(dtype), source.tensor), source.zero_point)
    sums = graph.add(Cast(FLOAT32), graph.add(op, apply(graph, "square", steps)))
    return apply(graph, "multiply", sums, graph.constant(source.scales**2))


@rule(BaseOperator)
def _fold_leftovers(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    """The quantised constants that no integer operator took become floats. Packed tables stay packed."""
    return None if op.name == "BlockDequantize" else folded(graph, node)


@rule(Quantize)
def _quantize_reals(graph: Graph, op: Quantize, node: Node, scaling: type[FloatScaling]) -> Tensor | None:
    real, scale, zero_point = node.inputs
    if target := OutputEncoding.of(node):
        return scaling(graph, target).quantize(real)
    if scale.value is None or scale.value.size == 1 or real.dtype is not FLOAT32:
        return None
    # One scale for each channel is inverted on the host too.
    steps = apply(graph, "multiply", real, graph.constant(1 / scale.value, FLOAT32))
    return graph.add(op, steps, graph.constant(1, FLOAT32), zero_point)

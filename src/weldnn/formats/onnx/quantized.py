"""Quantisation: the QDQ form, the operators on quantised tensors, and dynamic quantisation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from weldnn.expr import FLOAT32, INT8, INT32, UINT8, DType, element_count
from weldnn.formats.onnx import convolution, matmul
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.reduction import softmax_from
from weldnn.formats.onnx.standard import TensorProto
from weldnn.formats.onnx.tensors import NARROW_INTEGERS, element_type
from weldnn.formats.shape_inputs import known_value
from weldnn.graph import Tensor, ceil_divide, normal_axis, replaced, require, same_shape, same_size
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Where
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Concat, Reshape, slice_axis
from weldnn.ops.quantization import Dequantize, Quantize, range_with_zero
from weldnn.ops.reduction import Reduce
from weldnn.ops.window import pad_ahead


def _stored(node: OnnxNode, position: int) -> Tensor | None:
    """An input of integers. Constants narrower than a byte are widened to one."""
    value = node.value(position)
    if isinstance(value, np.ndarray) and value.dtype.name in NARROW_INTEGERS:
        return node.graph.constant(value.astype(NARROW_INTEGERS[value.dtype.name][1].numpy))
    return node.optional(position)


def _broadcastable(node: OnnxNode, parameter: Tensor, source: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `source`."""
    if parameter.producer and isinstance(parameter.op, Broadcast) and parameter.producer.inputs[0].rank == 0:
        # The standard wants a zero point for each scale, even if they are all the same.
        return parameter.producer.inputs[0]
    if parameter.type.size == 1:
        # A scale that was computed with the source's rank fuses better in that shape.
        before = (
            parameter.producer.inputs[0] if parameter.producer and isinstance(parameter.op, Reshape) else None
        )
        return before if before and before.rank == source.rank else node.as_scalar(parameter)
    axis = normal_axis(axis, source.rank)
    length = source.shape[axis]
    message = f"the scales or zero points {parameter.type} do not fit axis {axis} of {source.type}"
    if block > 0:
        same_shape(parameter.shape, replaced(source.shape, axis, ceil_divide(length, block)), message)
        front, back = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
        repeated = node.add(Broadcast((*front, block, *back)), node.reshape(parameter, (*front, 1, *back)))
        repeated = node.reshape(repeated, replaced(parameter.shape, axis, front[-1] * block))
        return slice_axis(node.graph, repeated, axis, 0, length)
    if parameter.rank == source.rank > 1:
        # The matmul operators take them with the rank of their operand.
        return parameter
    require(parameter.rank == 1, message)
    length = same_size(parameter.shape[0], length, message)
    return node.reshape(parameter, (length, *[1] * (source.rank - 1 - axis)))


def _parameters(
    node: OnnxNode,
    source: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: DType,
    axis: int,
    block: int = 0,
) -> list[Tensor]:
    """The scale and the zero point, which is 0 by default, shaped to broadcast against `source`."""
    if scale.value is not None:
        require(bool(np.all(np.isfinite(scale.value))), "a scale is not finite")
    pair = scale, zero_point or node.graph.constant(0, dtype)
    return [_broadcastable(node, parameter, source, axis, block) for parameter in pair]


def _dequantized(node: OnnxNode, position: int, axis: int = 0, block: int = 0) -> Tensor:
    """The input at `position`, dequantised by the scale and zero point that follow it."""
    source, scale = _stored(node, position) or node[position], node.widened(node[position + 1])
    parameters = _parameters(node, source, scale, _stored(node, position + 2), source.dtype, axis, block)
    return node.add(Dequantize(), source, *parameters)


def _quantized(node: OnnxNode, source: Tensor, position: int, dtype: DType, axis: int = 0) -> Tensor:
    """`source`, quantised by the scale at `position` and the zero point after it, or else to `dtype`."""
    scale = node.cast(node[position], FLOAT32)
    parameters = _parameters(node, source, scale, node.optional(position + 1), dtype, axis)
    return node.add(Quantize(), source, *parameters)


def _dequantized_bias(node: OnnxNode, position: int, input_scale: int, weight_scale: int) -> Tensor | None:
    bias = node.optional(position)
    if bias is None:
        return None
    of_input, of_weights = node.widened(node[input_scale]), node.widened(node[weight_scale])
    scale = node.apply("multiply", node.as_scalar(of_input), of_weights)
    if scale.type.size != 1:
        # One bias for all the columns still takes the scale of each.
        scale = node.reshape(scale, (-1,))
        bias = bias if bias.shape[-1:] == scale.shape else node.add(Broadcast(scale.shape), bias)
    return node.add(Dequantize(), bias, *_parameters(node, bias, scale, None, bias.dtype, -1))


def _block_size(node: OnnxNode) -> int:
    block = node.integer("block_size", 0)
    require(block >= 0, f"block_size is {block}, wanted a positive number")
    return block


def _division_type(node: OnnxNode) -> DType:
    """The type in which a quantisation divides by its scale, and so to which it rounds the quotient."""
    if node.kind != "QuantizeLinear" or node.opset < 23:
        return FLOAT32
    code = node.enumerated("precision", 0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return element_type(code) if code else node[1].dtype if node[1].dtype.is_float else FLOAT32


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(node: OnnxNode) -> Tensor:
    code, given = node.integer("output_dtype", 0), node.optional(2)
    dtype = element_type(code) if code else given.dtype if given else UINT8
    require(given is None or given.dtype is dtype, f"output_dtype is {dtype}, unlike the zero point")
    source = node[0] if node[0].dtype.is_float else node.cast(node[0], FLOAT32)
    scale, zero_point = _parameters(
        node, source, node.cast(node[1], FLOAT32), given, dtype, node.integer("axis", 1), _block_size(node)
    )
    precision = _division_type(node)
    if precision is not FLOAT32:
        source = node.apply("divide", node.cast(source, precision), node.cast(scale, precision))
        scale = node.graph.constant(1, FLOAT32)
    return node.add(Quantize(), source, scale, zero_point)


def _packed_weights(node: OnnxNode, axis: int, block: int) -> Tensor | None:
    """The real values of constants that are quantised in blocks, or of a matrix narrower than bytes."""
    value = node.value(0)
    is_narrow = isinstance(value, np.ndarray) and value.dtype.name in NARROW_INTEGERS
    has_blocks = block > 0 and node[1].type.size != 1
    if not (has_blocks or is_narrow):
        return None
    from weldnn.ops.weight_only import packed, packed_by_channel

    source = _stored(node, 0) or node[0]
    given = _stored(node, 2) or node.graph.constant(0, source.dtype)
    stored, scales, zero_points = source.value, node[1].value, given.value
    if stored is None or scales is None or zero_points is None or not stored.size:
        return None
    if source.dtype not in (INT8, UINT8) or given.dtype is not source.dtype or not node[1].dtype.is_float:
        return None
    require(bool(np.all(np.isfinite(scales))), "a scale is not finite")
    bits = NARROW_INTEGERS[value.dtype.name][0] if isinstance(value, np.ndarray) else 8
    if has_blocks:
        return packed(node.graph, stored, scales, zero_points, bits, normal_axis(axis, source.rank), block)
    if source.rank != 2 or scales.ndim > 1:
        return None
    return packed_by_channel(node.graph, stored, scales, zero_points, bits, normal_axis(axis, 2))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(node: OnnxNode) -> Tensor:
    code, axis, block = node.integer("output_dtype", 0), node.integer("axis", 1), _block_size(node)
    # Packed weights come in the type of their scales, which must not round those of a wider result.
    may_pack = not code or element_type(code) is node[1].dtype or node[1].dtype is FLOAT32
    real = (_packed_weights(node, axis, block) if may_pack else None) or _dequantized(node, 0, axis, block)
    dtype = element_type(code) if code else node[1].dtype
    require(dtype.is_float, f"the result has type {dtype}, wanted a float")
    return node.cast(real, dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: OnnxNode) -> list[Tensor]:
    source = node[0]
    low, high = map(node.as_scalar, range_with_zero(node.graph, source, tuple(range(source.rank))))
    scale = node.apply("divide", node.apply("subtract", high, low), 255.0)
    # All zeros would give a scale of zero to divide by.
    scale = node.add(Where(), node.apply("equal", scale, 0.0), node.graph.constant(1, FLOAT32), scale)
    zero_point = node.add(Quantize(), node.apply("negative", low), scale, node.graph.constant(0, UINT8))
    return [node.add(Quantize(), source, scale, zero_point), scale, zero_point]


@converts("QLinearConv", "com.microsoft.QLinearConv")
def quantized_convolution(node: OnnxNode) -> Tensor:
    is_last = node.flag("channels_last")
    source = node.channels_first(_dequantized(node, 0, -1)) if is_last else _dequantized(node, 0, 1)
    result = convolution.convolve(node, source, _dequantized(node, 3), _dequantized_bias(node, 8, 1, 4))
    result = _quantized(node, result, 6, node[0].dtype, 1)
    return node.channels_last(result) if is_last else result


@converts("com.microsoft.NhwcMaxPool")
def quantized_max_pool(node: OnnxNode) -> Tensor:
    source, layer = convolution.pool_over(node, node[0], "maximum")
    return node.add(layer, source)


@converts("QLinearMatMul")
def quantized_matmul(node: OnnxNode) -> Tensor:
    result = matmul.multiply_matrices(node, _dequantized(node, 0, -2), _dequantized(node, 3, -1))
    return _quantized(node, result, 6, node[0].dtype, -2)


@converts("com.microsoft.QGemm")
def quantized_gemm(node: OnnxNode) -> Tensor:
    weights = _dequantized(node, 3, 0 if node.integer("transB", 0) else 1)
    # The bias joins the integer sum, so alpha scales it too.
    result = matmul.general_matmul(
        node, _dequantized(node, 0), weights, _dequantized_bias(node, 6, 1, 4), node.number("alpha", 1.0)
    )
    return _quantized(node, result, 7, node[0].dtype) if node.optional(7) else result


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_arithmetic(node: OnnxNode) -> Tensor:
    function = "add" if node.kind == "com.microsoft.QLinearAdd" else "multiply"
    return _quantized(
        node, node.apply(function, _dequantized(node, 0), _dequantized(node, 3)), 6, node[0].dtype
    )


@converts("com.microsoft.QLinearGlobalAveragePool", "com.microsoft.QLinearAveragePool")
def quantized_pool(node: OnnxNode) -> Tensor:
    is_last = node.flag("channels_last")
    source = _dequantized(node, 0) if is_last else node.channels_last(_dequantized(node, 0))
    if node.kind == "com.microsoft.QLinearGlobalAveragePool":
        result = node.add(Reduce("mean", tuple(range(1, source.rank - 1))), source)
    else:
        source, layer = convolution.pool_over(node, source, "average")
        # Unlike ONNX Runtime's pool of floats, this one then divides by the size of the whole window.
        result = node.add(convolution.with_overhang_as_padding(layer), source)
    return _quantized(node, result if is_last else node.channels_first(result), 3, node[0].dtype)


@converts("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(node: OnnxNode) -> Tensor:
    return _quantized(node, node.apply("sigmoid", _dequantized(node, 0)), 3, node[0].dtype)


@converts("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(node: OnnxNode) -> Tensor:
    result = node.apply("leaky_relu", _dequantized(node, 0), parameters=(node.number("alpha", 0.01),))
    return _quantized(node, result, 3, node[0].dtype)


@converts("com.microsoft.QLinearSoftmax")
def quantized_softmax(node: OnnxNode) -> Tensor:
    result = softmax_from(node, _dequantized(node, 0), node.integer("axis", -1), node.integer("opset"))
    return _quantized(node, result, 3, node[0].dtype)


@converts("com.microsoft.QLinearWhere")
def quantized_where(node: OnnxNode) -> Tensor:
    result = node.add(Where(), node[0], _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, result, 7, node[1].dtype)


@converts("com.microsoft.QLinearConcat")
def quantized_concat(node: OnnxNode) -> Tensor:
    parts = [_dequantized(node, position) for position in range(2, max(len(node.values), 3), 3)]
    axis = normal_axis(node.integer("axis"), parts[0].rank)
    return _quantized(node, node.add(Concat(axis), *parts), 0, node[2].dtype)


@dataclasses.dataclass(frozen=True)
class _IntegerOperand:
    """An 8-bit operand of a matmul or a convolution.

    A constant zero point is `fixed`, and becomes an attribute of the operator. One that is known only at run
    time is `varying`, an int32 tensor, and its term is subtracted from the operator's result.
    """

    data: Tensor
    fixed: tuple[int, ...] = (0,)
    varying: Tensor | None = None

    @staticmethod
    def of(
        node: OnnxNode, data: Tensor, zero_point: Tensor | None, axis: int, per_channel: bool
    ) -> _IntegerOperand:
        require(data.dtype in (INT8, UINT8), f"an input has type {data.dtype}, wanted 8-bit integers")
        if zero_point is None:
            return _IntegerOperand(data)
        require(
            zero_point.dtype is data.dtype, f"{data.dtype} data has a zero point of type {zero_point.dtype}"
        )
        value = known_value(zero_point)
        if value is not None and value.size and np.all(value == value.flat[0]):
            return _IntegerOperand(data, (int(value.flat[0]),))
        shaped = _broadcastable(node, zero_point, data, axis)
        if value is not None and per_channel and value.ndim == 1:
            return _IntegerOperand(data, tuple(value.tolist()))
        return _IntegerOperand(data, varying=node.cast(shaped, INT32))

    def sum(self, node: OnnxNode, axes: tuple[int, ...], channel_axis: int) -> Tensor:
        """The sum over `axes` of the data less its fixed zero points."""
        fixed = _broadcastable(node, node.graph.constant(self.fixed, INT32), self.data, channel_axis)
        return node.add(Reduce("sum", axes), node.apply("subtract", node.cast(self.data, INT32), fixed))


def _minus_zero_point_term(
    node: OnnxNode, product: Tensor, zero_point: Tensor | None, other_sum: Callable[[], Tensor]
) -> Tensor:
    """sum((a - z) * b) is sum(a * b) - z * sum(b), so the multiplication stays on 8-bit data."""
    if zero_point is None:
        return product
    return node.apply("subtract", product, node.apply("multiply", zero_point, other_sum()))


def integer_matmul(
    node: OnnxNode, left: Tensor, right: Tensor, left_zero: Tensor | None, right_zero: Tensor | None
) -> Tensor:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        rows = _IntegerOperand.of(node, left, left_zero, -2, per_channel=False)
        columns = _IntegerOperand.of(node, right, right_zero, -1, per_channel=True)
        product = node.add(MatMul(rows.fixed[0], columns.fixed), left, right)

        def row_sums() -> Tensor:
            depth = node.as_scalar(node.graph.literal(left.shape[-1:], INT32))
            return _minus_zero_point_term(
                node, rows.sum(node, (left.rank - 1,), -2), rows.varying, lambda: depth
            )

        product = _minus_zero_point_term(
            node, product, rows.varying, lambda: columns.sum(node, (right.rank - 2,), -1)
        )
        return _minus_zero_point_term(node, product, columns.varying, row_sums)

    return matmul.as_matrices(node, left, right, multiply)


@converts("MatMulInteger")
def matmul_integer(node: OnnxNode) -> Tensor:
    return integer_matmul(node, node[0], node[1], node.optional(2), node.optional(3))


@converts("ConvInteger")
def integer_convolution(node: OnnxNode) -> Tensor:
    source, weights, zero_point = node.channels_last(node[0]), node.channels_last(node[1]), node.optional(2)
    window = convolution.filter_window(node, source, weights)
    image = _IntegerOperand.of(node, source, zero_point and node.as_scalar(zero_point), -1, False)
    filters = _IntegerOperand.of(node, weights, node.optional(3), 0, True)
    if zero_point and image.varying and window.is_padded:
        # Padding reads as the zero point, and the convolution does not know this one.
        source, window = pad_ahead(node.graph, source, window, node.as_scalar(zero_point))
    layer = Convolution(window, node.integer("group", 1), image.fixed[0])
    product = node.add(dataclasses.replace(layer, weight_zero_points=filters.fixed), source, weights)

    def window_sums() -> Tensor:
        ones = node.add(Broadcast(weights.shape), node.graph.constant(1, weights.dtype))
        taps = node.graph.constant(element_count(weights.shape[1:]), INT32)
        return _minus_zero_point_term(node, node.add(layer, source, ones), image.varying, lambda: taps)

    axes = tuple(range(1, weights.rank))
    product = _minus_zero_point_term(
        node, product, image.varying, lambda: node.reshape(filters.sum(node, axes, 0), (-1,))
    )
    varying = filters.varying and node.reshape(filters.varying, (-1,))
    return node.channels_first(_minus_zero_point_term(node, product, varying, window_sums))

"""Quantisation: the QDQ form, the operators on quantised tensors, and dynamic quantisation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from weldnn.expr import FLOAT32, INT8, INT32, UINT8, DType, element_count
from weldnn.formats.onnx import convolution, matmul
from weldnn.formats.onnx.node import Node, converts
from weldnn.formats.onnx.reduction import softmax_from
from weldnn.formats.onnx.standard import TensorProto
from weldnn.formats.onnx.tensors import element_type
from weldnn.formats.shape_inputs import known_value
from weldnn.graph import Tensor, ceil_divide, normal_axis, replaced, require, same_shape, same_size
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Where
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Concat, slice_axis
from weldnn.ops.quantization import Dequantize, Quantize, range_with_zero
from weldnn.ops.reduction import Reduce
from weldnn.ops.window import pad_ahead

_NARROW_TYPES = {"int4": INT8, "int2": INT8, "uint4": UINT8, "uint2": UINT8}


def _stored(node: Node, position: int) -> Tensor | None:
    """An input of integers. Constants narrower than a byte are widened to one."""
    value = node.value(position)
    if isinstance(value, np.ndarray) and value.dtype.name in _NARROW_TYPES:
        return node.graph.constant(value.astype(_NARROW_TYPES[value.dtype.name].numpy))
    return node.optional(position)


def _spread(node: Node, parameter: Tensor, source: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `source`."""
    if parameter.type.size == 1:
        return node.single(parameter)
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
        # The matrix products take them already shaped.
        return parameter
    require(parameter.rank == 1, message)
    return node.reshape(
        parameter, (same_size(parameter.shape[0], length, message), *[1] * (source.rank - 1 - axis))
    )


def _parameters(
    node: Node,
    source: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: DType,
    axis: int,
    block: int = 0,
) -> list[Tensor]:
    if scale.value is not None:
        require(bool(np.all(np.isfinite(scale.value))), "a scale is not finite")
    pair = scale, zero_point or node.graph.constant(0, dtype)
    return [_spread(node, parameter, source, axis, block) for parameter in pair]


def _real(node: Node, position: int, axis: int = 0, block: int = 0) -> Tensor:
    """The input at `position`, dequantised by the scale and zero point that follow it."""
    source, scale = _stored(node, position) or node[position], node.widened(node[position + 1])
    return node.add(
        Dequantize(),
        source,
        *_parameters(node, source, scale, _stored(node, position + 2), source.dtype, axis, block),
    )


def _quantized(node: Node, source: Tensor, position: int, dtype: DType, axis: int = 0) -> Tensor:
    """`source`, quantised by the scale at `position` and the zero point after it, or else to `dtype`."""
    scale = node.cast(node[position], FLOAT32)
    return node.add(
        Quantize(), source, *_parameters(node, source, scale, node.optional(position + 1), dtype, axis)
    )


def _real_bias(node: Node, position: int, input_scale: int, weight_scale: int) -> Tensor | None:
    bias = node.optional(position)
    if bias is None:
        return None
    scale = node.apply(
        "multiply", node.single(node.widened(node[input_scale])), node.widened(node[weight_scale])
    )
    if scale.type.size != 1:
        # One bias for all the columns still takes the scale of each.
        scale = node.reshape(scale, (-1,))
        bias = bias if bias.shape[-1:] == scale.shape else node.add(Broadcast(scale.shape), bias)
    return node.add(Dequantize(), bias, *_parameters(node, bias, scale, None, bias.dtype, -1))


def _block_size(node: Node) -> int:
    block = node.integer("block_size", 0)
    require(block >= 0, f"block_size is {block}, wanted a positive number")
    return block


def _division_type(node: Node) -> DType:
    """The type in which a quantisation divides by its scale, and so to which it rounds the quotient."""
    if node.kind != "QuantizeLinear" or node.opset < 23:
        return FLOAT32
    code = node.code("precision", 0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return element_type(code) if code else node[1].dtype if node[1].dtype.is_float else FLOAT32


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(node: Node) -> Tensor:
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


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(node: Node) -> Tensor:
    code, real = node.integer("output_dtype", 0), _real(node, 0, node.integer("axis", 1), _block_size(node))
    dtype = element_type(code) if code else node[1].dtype
    require(dtype.is_float, f"the result has type {dtype}, wanted a float")
    return node.cast(real, dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Tensor]:
    source = node[0]
    low, high = map(node.single, range_with_zero(node.graph, source, tuple(range(source.rank))))
    scale = node.apply("divide", node.apply("subtract", high, low), 255.0)
    # All zeros would give a scale of zero to divide by.
    scale = node.add(Where(), node.apply("equal", scale, 0.0), node.graph.constant(1, FLOAT32), scale)
    zero_point = node.add(Quantize(), node.apply("negative", low), scale, node.graph.constant(0, UINT8))
    return [node.add(Quantize(), source, scale, zero_point), scale, zero_point]


@converts("QLinearConv")
def quantized_convolution(node: Node) -> Tensor:
    result = convolution.convolve(node, _real(node, 0, 1), _real(node, 3), _real_bias(node, 8, 1, 4))
    return _quantized(node, result, 6, node[0].dtype, 1)


@converts("QLinearMatMul")
def quantized_matmul(node: Node) -> Tensor:
    result = matmul.matrix_product(node, _real(node, 0, -2), _real(node, 3, -1))
    return _quantized(node, result, 6, node[0].dtype, -2)


@converts("com.microsoft.QGemm")
def quantized_gemm(node: Node) -> Tensor:
    weights = _real(node, 3, 0 if node.integer("transB", 0) else 1)
    # The bias joins the integer sum, so alpha scales it too.
    result = matmul.general_product(
        node, _real(node, 0), weights, _real_bias(node, 6, 1, 4), node.number("alpha", 1.0)
    )
    return _quantized(node, result, 7, node[0].dtype) if node.optional(7) else result


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def quantized_arithmetic(node: Node) -> Tensor:
    function = "add" if node.kind.endswith("Add") else "multiply"
    return _quantized(node, node.apply(function, _real(node, 0), _real(node, 3)), 6, node[0].dtype)


@converts("com.microsoft.QLinearGlobalAveragePool", "com.microsoft.QLinearAveragePool")
def quantized_pool(node: Node) -> Tensor:
    is_last = node.flag("channels_last")
    source = _real(node, 0) if is_last else node.channels_last(_real(node, 0))
    if "Global" in node.kind:
        result = node.add(Reduce("mean", tuple(range(1, source.rank - 1))), source)
    else:
        source, layer = convolution.pool_over(node, source, "average")
        # Unlike ONNX Runtime's pool of floats, this one then divides by the size of the whole window.
        result = node.add(convolution.counting_overhang(layer), source)
    return _quantized(node, result if is_last else node.channels_first(result), 3, node[0].dtype)


@converts("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(node: Node) -> Tensor:
    return _quantized(node, node.apply("sigmoid", _real(node, 0)), 3, node[0].dtype)


@converts("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(node: Node) -> Tensor:
    result = node.apply("leaky_relu", _real(node, 0), parameters=(node.number("alpha", 0.01),))
    return _quantized(node, result, 3, node[0].dtype)


@converts("com.microsoft.QLinearSoftmax")
def quantized_softmax(node: Node) -> Tensor:
    result = softmax_from(node, _real(node, 0), node.integer("axis", -1), node.integer("opset"))
    return _quantized(node, result, 3, node[0].dtype)


@converts("com.microsoft.QLinearConcat")
def quantized_concat(node: Node) -> Tensor:
    parts = [_real(node, position) for position in range(2, max(len(node.values), 3), 3)]
    return _quantized(
        node, node.add(Concat(normal_axis(node.integer("axis"), parts[0].rank)), *parts), 0, node[2].dtype
    )


@dataclasses.dataclass(frozen=True)
class _Operand:
    """8-bit data. Its zero point is `fixed`, for the operator's attribute, or else `varying`, as int32."""

    data: Tensor
    fixed: tuple[int, ...] = (0,)
    varying: Tensor | None = None

    @staticmethod
    def of(node: Node, data: Tensor, zero_point: Tensor | None, axis: int, per_channel: bool) -> _Operand:
        require(data.dtype in (INT8, UINT8), f"an input has type {data.dtype}, wanted 8-bit integers")
        if zero_point is None:
            return _Operand(data)
        require(
            zero_point.dtype is data.dtype, f"{data.dtype} data has a zero point of type {zero_point.dtype}"
        )
        value = known_value(zero_point)
        if value is not None and value.size and np.all(value == value.flat[0]):
            return _Operand(data, (int(value.flat[0]),))
        shaped = _spread(node, zero_point, data, axis)
        if value is not None and per_channel and value.ndim == 1:
            return _Operand(data, tuple(value.tolist()))
        return _Operand(data, varying=node.cast(shaped, INT32))

    def total(self, node: Node, axes: tuple[int, ...], channel_axis: int) -> Tensor:
        """The sum over `axes` of the data less its fixed zero points."""
        fixed = _spread(node, node.graph.constant(self.fixed, INT32), self.data, channel_axis)
        return node.add(Reduce("sum", axes), node.apply("subtract", node.cast(self.data, INT32), fixed))


def _corrected(
    node: Node, product: Tensor, zero_point: Tensor | None, other_total: Callable[[], Tensor]
) -> Tensor:
    """sum((a - z) * b) is sum(a * b) - z * sum(b), so the product stays on 8-bit data."""
    if zero_point is None:
        return product
    return node.apply("subtract", product, node.apply("multiply", zero_point, other_total()))


def integer_product(
    node: Node, left: Tensor, right: Tensor, left_zero: Tensor | None, right_zero: Tensor | None
) -> Tensor:
    def multiply(left: Tensor, right: Tensor) -> Tensor:
        rows = _Operand.of(node, left, left_zero, -2, per_channel=False)
        columns = _Operand.of(node, right, right_zero, -1, per_channel=True)
        product = node.add(MatMul(rows.fixed[0], columns.fixed), left, right)

        def row_totals() -> Tensor:
            depth = node.single(node.graph.literal(left.shape[-1:], INT32))
            return _corrected(node, rows.total(node, (left.rank - 1,), -2), rows.varying, lambda: depth)

        product = _corrected(node, product, rows.varying, lambda: columns.total(node, (right.rank - 2,), -1))
        return _corrected(node, product, columns.varying, row_totals)

    return matmul.as_matrices(node, left, right, multiply)


@converts("MatMulInteger")
def integer_matmul(node: Node) -> Tensor:
    return integer_product(node, node[0], node[1], node.optional(2), node.optional(3))


@converts("ConvInteger")
def integer_convolution(node: Node) -> Tensor:
    source, weights, zero_point = node.channels_last(node[0]), node.channels_last(node[1]), node.optional(2)
    window = convolution.filter_window(node, source, weights)
    image = _Operand.of(node, source, zero_point and node.single(zero_point), -1, False)
    filters = _Operand.of(node, weights, node.optional(3), 0, True)
    if zero_point and image.varying and window.is_padded:
        # Padding reads as the zero point, and the convolution does not know this one.
        source, window = pad_ahead(node.graph, source, window, node.single(zero_point))
    layer = Convolution(window, node.integer("group", 1), image.fixed[0])
    product = node.add(dataclasses.replace(layer, weight_zero_points=filters.fixed), source, weights)

    def window_totals() -> Tensor:
        ones = node.add(Broadcast(weights.shape), node.graph.constant(1, weights.dtype))
        taps = node.graph.constant(element_count(weights.shape[1:]), INT32)
        return _corrected(node, node.add(layer, source, ones), image.varying, lambda: taps)

    axes = tuple(range(1, weights.rank))
    product = _corrected(
        node, product, image.varying, lambda: node.reshape(filters.total(node, axes, 0), (-1,))
    )
    varying = filters.varying and node.reshape(filters.varying, (-1,))
    return node.channels_first(_corrected(node, product, varying, window_totals))

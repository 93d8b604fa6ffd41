"""The fused operators that ONNX Runtime's optimiser and dynamic quantiser write, taken apart again."""

from __future__ import annotations

import dataclasses

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32
from weldnn.formats.onnx import matmul, quantized, recurrent
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, require
from weldnn.ops.normalization import layer_norm
from weldnn.ops.quantization import Dequantize


def _add_optional(node: OnnxNode, source: Tensor, position: int) -> Tensor:
    """The sum with an optional input, in the type that arithmetic uses."""
    source, addend = node.widened(source), node.optional(position)
    return node.apply("add", source, node.widened(addend)) if addend else source


@converts("com.microsoft.Gelu")
def gelu(node: OnnxNode) -> Tensor:
    return node.apply("gelu", node[0])


@converts("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def biased_gelu(node: OnnxNode) -> Tensor:
    result = node.apply(
        "gelu_tanh" if node.kind == "com.microsoft.FastGelu" else "gelu", _add_optional(node, node[0], 1)
    )
    return node.cast(result, node[0].dtype)


@converts("com.microsoft.QuickGelu")
def quick_gelu(node: OnnxNode) -> Tensor:
    source = node.widened(node[0])
    gate = node.apply("sigmoid", node.apply("multiply", source, node.number("alpha", 1.702)))
    return node.cast(node.apply("multiply", source, gate), node[0].dtype)


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(node: OnnxNode) -> list[Tensor | None]:
    summed = node.apply("add", _add_optional(node, node[0], 4), node.widened(node[1]))
    epsilon = node.number("epsilon", 1e-12)
    result = layer_norm(node.graph, summed, node[2], node.optional(3), epsilon, (summed.rank - 1,))
    # Outputs 1 and 2 are statistics for training.
    return [node.cast(result, node[0].dtype), None, None, node.cast(summed, node[0].dtype)]


@converts("com.microsoft.FusedMatMul")
def fused_matmul(node: OnnxNode) -> Tensor:
    if node.flag("transBatchA") or node.flag("transBatchB"):
        raise UnsupportedModelError("transposed batch axes")
    left, right = (matmul.transposed_if(node, name, node[at]) for at, name in enumerate(("transA", "transB")))
    return matmul.scaled_matmul(node, left, right, node.number("alpha", 1.0))


def _scaled(node: OnnxNode, product: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    if node[0].rank == 1 and right_scale.rank > 1:
        # The product of a vector has no axis for the rows.
        right_scale = node.reshape(right_scale, (*right_scale.shape[:-2], right_scale.shape[-1]))
    return node.apply(
        "multiply", node.cast(product, FLOAT32), node.apply("multiply", left_scale, right_scale)
    )


@converts("com.microsoft.MatMulIntegerToFloat")
def scaled_integer_matmul(node: OnnxNode) -> Tensor:
    product = quantized.integer_matmul(node, node[0], node[1], node.optional(4), node.optional(5))
    result = _scaled(node, product, node.widened(node[2]), node.widened(node[3]))
    return node.cast(_add_optional(node, result, 6), node[2].dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: OnnxNode) -> Tensor:
    rows, scale, zero_point = quantized.dynamic_quantize(node)
    product = quantized.integer_matmul(node, rows, node[1], zero_point, node.optional(3))
    return _add_optional(node, _scaled(node, product, scale, node[2]), 4)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(node: OnnxNode) -> list[Tensor]:
    """The weights are stored transposed, in 8 bits. The layer runs in floats."""
    weights = []
    for stored, position in ((node[1], 8), (node[2], 10)):
        require(stored.rank == 3, f"the weights have shape {list(stored.shape)}, wanted rank 3")
        parameters = (node.reshape(node[at], (stored.shape[0], -1, 1)) for at in (position, position + 1))
        weights.append(node.add(Dequantize(), node.transpose(stored, (0, 2, 1)), *parameters))
    values = [node[0], *weights, *node.values[3:8]]
    return recurrent.recurrent_layer(dataclasses.replace(node, kind="LSTM", values=values))

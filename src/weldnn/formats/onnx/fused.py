"""The fused operators that ONNX Runtime's optimiser and dynamic quantiser write, taken apart again."""

from __future__ import annotations

import dataclasses

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32
from weldnn.formats.onnx import linear, quantized, signals
from weldnn.formats.onnx.node import Node, converts
from weldnn.graph import Tensor, require
from weldnn.ops.normalization import layer_norm
from weldnn.ops.quantization import Dequantize


def _plus(node: Node, source: Tensor, position: int) -> Tensor:
    return node.apply("add", source, node[position]) if node.optional(position) else source


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: Node) -> Tensor:
    return node.apply("gelu_tanh" if "Fast" in node.kind else "gelu", _plus(node, node[0], 1))


@converts("com.microsoft.QuickGelu")
def quick_gelu(node: Node) -> Tensor:
    gate = node.apply("sigmoid", node.apply("multiply", node[0], node.number("alpha", 1.702)))
    return node.apply("multiply", node[0], gate)


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(node: Node) -> list[Tensor]:
    if node.wants(1) or node.wants(2):
        raise UnsupportedModelError("the statistics for training")
    total = node.apply("add", _plus(node, node[0], 4), node[1])
    epsilon = node.number("epsilon", 1e-12)
    return [
        layer_norm(node.graph, total, node[2], node.optional(3), epsilon, (total.rank - 1,)),
        *[total] * 3,
    ]


@converts("com.microsoft.FusedMatMul")
def fused_matmul(node: Node) -> Tensor:
    if node.flag("transBatchA") or node.flag("transBatchB"):
        raise UnsupportedModelError("transposed batch axes")
    left, right = (linear.transposed_if(node, name, node[at]) for at, name in enumerate(("transA", "transB")))
    return node.apply("multiply", linear.matrix_product(node, left, right), node.number("alpha", 1.0))


def _scaled(node: Node, product: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    return node.apply(
        "multiply", node.cast(product, FLOAT32), node.apply("multiply", left_scale, right_scale)
    )


@converts("com.microsoft.MatMulIntegerToFloat")
def scaled_integer_matmul(node: Node) -> Tensor:
    product = quantized.integer_product(node, node[0], node[1], node.optional(4), node.optional(5))
    result = _scaled(node, product, node.widened(node[2]), node.widened(node[3]))
    return _plus(node, node.cast(result, node[2].dtype), 6)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: Node) -> Tensor:
    rows, scale, zero_point = quantized.dynamic_quantize(node)
    product = quantized.integer_product(node, rows, node[1], zero_point, node.optional(3))
    return _plus(node, _scaled(node, product, scale, node[2]), 4)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(node: Node) -> list[Tensor]:
    """The weights are stored transposed, in 8 bits. The layer runs in floats."""
    weights = []
    for stored, position in ((node[1], 8), (node[2], 10)):
        require(stored.rank == 3, f"the weights have shape {list(stored.shape)}, wanted rank 3")
        parameters = (node.reshape(node[at], (stored.shape[0], -1, 1)) for at in (position, position + 1))
        weights.append(node.add(Dequantize(), node.transpose(stored, (0, 2, 1)), *parameters))
    values = [node[0], *weights, *node.values[3:8]]
    return signals.recurrent_layer(dataclasses.replace(node, kind="LSTM", values=values))

"""The fused operators that ONNX Runtime's optimiser and dynamic quantiser write, taken apart again."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from weldnn.expr import FLOAT32
from weldnn.formats.onnx import convolution, elementwise, matmul, quantized, recurrent, withdrawn
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.normalization import norm_statistics
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.graph import Tensor, require
from weldnn.ops.normalization import layer_norm
from weldnn.ops.quantization import Dequantize

# For each: the elementwise function, and how many parameters the node gives it.
_CONVOLUTION_ACTIVATIONS = {
    "Relu": ("clip", 0),
    "Clip": ("clip", 2),
    "HardSigmoid": ("hard_sigmoid", 2),
    "HardSwish": ("hard_swish", 0),
    "LeakyRelu": ("leaky_relu", 1),
    "Sigmoid": ("sigmoid", 0),
    "Tanh": ("tanh", 0),
}
_GEMM_ACTIVATIONS: dict[str, Callable[[OnnxNode], Tensor]] = {
    **dict.fromkeys(elementwise.ACTIVATIONS, elementwise.activation),
    **dict.fromkeys(("Sigmoid", "Softplus", "Softsign", "Tanh"), elementwise.function),
    "Relu": elementwise.relu,
    "Selu": elementwise.selu,
    "ScaledTanh": withdrawn.scaled_tanh,
    "ParametricSoftplus": withdrawn.parametric_softplus,
}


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


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_norm(node: OnnxNode) -> list[Tensor | None]:
    # The simplified form is an RMS norm, and has no input for a shift after it.
    centres = node.kind == "com.microsoft.SkipLayerNormalization"
    summed = node.apply("add", _add_optional(node, node[0], 4 if centres else 3), node.widened(node[1]))
    shift, epsilon = node.optional(3) if centres else None, node.number("epsilon", 1e-12)
    result = layer_norm(node.graph, summed, node[2], shift, epsilon, (summed.rank - 1,), centres)
    statistics: Sequence[Tensor | None] = None, None
    if node.has_output(1) or node.has_output(2):
        statistics = norm_statistics(node, summed, (summed.rank - 1,), epsilon, centres)
    return [node.cast(result, node[0].dtype), *statistics, node.cast(summed, node[0].dtype)]


@converts("com.microsoft.FusedConv")
def fused_convolution(node: OnnxNode) -> Tensor:
    result = _add_optional(node, convolution.convolution(node), 3)
    if node.text("activation"):
        function, count = _CONVOLUTION_ACTIVATIONS[node.choice("activation", *_CONVOLUTION_ACTIVATIONS)]
        parameters = tuple(node.attribute("activation_params", AttributeProto.FLOATS, ()))
        require(len(parameters) == count, f"the activation has {len(parameters)} parameters, wanted {count}")
        is_relu = node.text("activation") == "Relu"
        result = node.apply(function, result, parameters=(0.0, math.inf) if is_relu else parameters)
    return node.cast(result, node[0].dtype)


@converts("com.microsoft.FusedGemm")
def fused_gemm(node: OnnxNode) -> Tensor:
    """The activation is an operator of its own, whose attributes have gained a prefix."""
    result, prefix = matmul.gemm(node), "activation_"
    if not node.text("activation"):
        return result
    kind = node.choice("activation", *_GEMM_ACTIVATIONS)
    own = {
        name.removeprefix(prefix): value for name, value in node.attributes.items() if name.startswith(prefix)
    }
    activation = OnnxNode(node.scope, kind, [result], own, node.outputs)
    result = _GEMM_ACTIVATIONS[kind](activation)
    node.read.update(prefix + name for name in own if name in activation.read)
    return result


def _matmul_operand(node: OnnxNode, position: int, letter: str) -> Tensor:
    matrices = node[position]
    if node.flag(f"transBatch{letter}"):
        # The rows come before the batch axes.
        require(matrices.rank >= 3, f"{matrices.type} has no batch axes to transpose")
        matrices = node.transpose(matrices, (*range(1, matrices.rank - 1), 0, matrices.rank - 1))
    return matmul.transposed_if(node, f"trans{letter}", matrices)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(node: OnnxNode) -> Tensor:
    left, right = _matmul_operand(node, 0, "A"), _matmul_operand(node, 1, "B")
    return matmul.scaled_matmul(node, left, right, node.number("alpha", 1.0))


def dequantized_product(node: OnnxNode, product: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    if node[0].rank == 1 and right_scale.rank > 1:
        # The product of a vector has no axis for the rows.
        right_scale = node.reshape(right_scale, (*right_scale.shape[:-2], right_scale.shape[-1]))
    return node.apply(
        "multiply", node.cast(product, FLOAT32), node.apply("multiply", left_scale, right_scale)
    )


@converts("com.microsoft.MatMulIntegerToFloat")
def scaled_integer_matmul(node: OnnxNode) -> Tensor:
    product = quantized.integer_matmul(node, node[0], node[1], node.optional(4), node.optional(5))
    result = dequantized_product(node, product, node.widened(node[2]), node.widened(node[3]))
    return node.cast(_add_optional(node, result, 6), node[2].dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: OnnxNode) -> Tensor:
    rows, scale, zero_point = quantized.dynamic_quantize(node)
    product = quantized.integer_matmul(node, rows, node[1], zero_point, node.optional(3))
    return _add_optional(node, dequantized_product(node, product, scale, node[2]), 4)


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

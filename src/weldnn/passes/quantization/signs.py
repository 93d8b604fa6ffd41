"""Gives the 8-bit activations inside a graph the signedness that the device's dot-product instruction wants.

A flip turns int8 into uint8 by adding 128, or back. Each producer is changed to write the wanted type, and a
flip after it restores the old one. Flips then sink until a consumer absorbs them into its zero point:

    conv(pad(requantize(sums, int8)), zero_point=-3)   ->   conv(pad(requantize(sums, uint8)), zero_point=125)

Flips remain only at the graph's inputs and outputs, and around operators that have no zero point.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from weldnn.expr import INT8, UINT8, DType
from weldnn.graph import BaseOperator, Graph, Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Elementwise, Where
from weldnn.ops.integer import FlipSign, QuantizedSum
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, Resampling, Selector
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Dequantize, Lookup, Quantize, Saturating
from weldnn.ops.reduction import ArgReduce
from weldnn.passes.rewriting import has_one_use, operands, rewrite, rule, selected_inputs, with_inputs

_OTHER = {INT8: UINT8, UINT8: INT8}
# What flipping adds to a value of each type.
_SHIFT = {INT8: 128, UINT8: -128}


def unify_signs(graph: Graph, signed: bool) -> None:
    unwanted = UINT8 if signed else INT8
    rules = [each.given(unwanted=unwanted) for each in (_flip_result, _flip_operands, _sink_flip)]
    rewrite(graph, _cancel, _absorb_flip, *rules, _resize)
    rewrite(graph, _cancel, _raise_flip)


def _is_flip(tensor: Tensor) -> bool:
    return isinstance(tensor.op, FlipSign)


def _flipped(graph: Graph, tensor: Tensor) -> Tensor:
    if tensor.value is not None:
        return graph.constant((tensor.value.view(np.uint8) ^ np.uint8(128)).view(_OTHER[tensor.dtype].numpy))
    return operands(tensor)[0] if _is_flip(tensor) else graph.add(FlipSign(), tensor)


def _flip_back(graph: Graph, tensor: Tensor) -> Tensor:
    """The flip has no origins, or the consumer that absorbs it would be named after the producer too."""
    with graph.adding_for():
        return graph.add(FlipSign(), tensor)


def _with_other_sign(graph: Graph, node: Node) -> Tensor | None:
    """A copy of a producer that writes the other signedness, if it can do so at no cost."""
    op, dtype = node.op, node.output.dtype
    with graph.adding_for(*node.origins):
        if isinstance(op, Quantize | Lookup):
            return graph.add(op, *node.inputs[:-1], _flipped(graph, node.inputs[-1]))
        if isinstance(op, Saturating):
            shifted: Any = {name: getattr(op, name) + _SHIFT[dtype] for name in ("zero_point", "low", "high")}
            return graph.add(replace(op, dtype=_OTHER[dtype], **shifted), *node.inputs)
    return None


@rule(FlipSign)
def _cancel(graph: Graph, op: FlipSign, node: Node) -> Tensor | None:
    return operands(node.inputs[0])[0] if _is_flip(node.inputs[0]) else None


@rule(Saturating, Quantize, Lookup)
def _flip_result(graph: Graph, op: BaseOperator, node: Node, unwanted: DType) -> Tensor | None:
    result = _with_other_sign(graph, node) if node.output.dtype is unwanted else None
    return result and _flip_back(graph, result)


@rule(Saturating, QuantizedSum, Pool, Dequantize, Lookup, ArgReduce)
def _absorb_flip(graph: Graph, op: Any, node: Node) -> Tensor | None:
    """These read either type, so they need no flip before them."""
    count = len(op.input_zero_points) if isinstance(op, Saturating) else 1
    shifts = [_SHIFT[tensor.dtype] if _is_flip(tensor) else 0 for tensor in node.inputs[:count]]
    if not any(shifts) or (isinstance(op, Pool) and op.kind != "sum"):
        return None
    inputs = list(node.inputs)
    inputs[:count] = (operands(tensor)[0] if shift else tensor for tensor, shift in zip(inputs, shifts))
    if isinstance(op, Saturating):
        op = replace(op, input_zero_points=tuple(map(sum, zip(op.input_zero_points, shifts))))
    elif isinstance(op, QuantizedSum | Pool):
        op = replace(op, zero_point=op.zero_point + shifts[0])
    elif isinstance(op, Dequantize):
        inputs[2] = _flipped(graph, inputs[2])
    return graph.add(op, *inputs)


@rule(Convolution, MatMul)
def _flip_operands(graph: Graph, op: Convolution | MatMul, node: Node, unwanted: DType) -> Tensor | None:
    source, weights, *bias = node.inputs
    if source.dtype is unwanted:
        op = replace(op, input_zero_point=op.input_zero_point + _SHIFT[unwanted])
        return graph.add(op, _flipped(graph, source), weights, *bias)
    if weights.dtype is unwanted and _is_flip(weights):
        op = replace(op, weight_zero_points=tuple(zero + _SHIFT[unwanted] for zero in op.weight_zero_points))
        return graph.add(op, source, _flipped(graph, weights), *bias)
    return None


@rule(Resampling)
def _resize(graph: Graph, op: Resampling, node: Node) -> Tensor | None:
    """Interpolation always reads uint8: its float rounding would otherwise depend on the signedness."""
    if node.output.dtype is not INT8 or not op.interpolates:
        return None
    return graph.add(FlipSign(), graph.add(op, _flipped(graph, node.inputs[0])))


@rule(Selector, Elementwise, Where)
def _sink_flip(graph: Graph, op: BaseOperator, node: Node, unwanted: DType) -> Tensor | None:
    if node.output.dtype is not unwanted or not any(map(_is_flip, node.inputs)):
        return None
    if isinstance(op, Where):
        result = graph.add(op, node.inputs[0], *(_flipped(graph, tensor) for tensor in node.inputs[1:]))
    elif isinstance(op, Elementwise) and op.function in ("clip", "maximum", "minimum"):
        op = Elementwise(op.function, tuple(bound + _SHIFT[unwanted] for bound in op.parameters))
        result = graph.add(op, *(_flipped(graph, tensor) for tensor in node.inputs))
    elif any(map(_is_flip, inputs := selected_inputs(graph, node))):
        result = with_inputs(graph, node, [_flipped(graph, tensor) for tensor in inputs])
    else:
        return None
    return _flip_back(graph, result)


@rule(FlipSign)
def _raise_flip(graph: Graph, op: FlipSign, node: Node) -> Tensor | None:
    """A flip that is left over goes back to the producer, if it is that producer's only consumer."""
    (source,) = node.inputs
    if source.producer is None or not has_one_use(graph, source):
        return None
    inputs = selected_inputs(graph, source.producer)
    has_producers = all(
        tensor.value is not None or (tensor.producer and has_one_use(graph, tensor)) for tensor in inputs
    )
    # A concat has no kernel for the flip to fuse into, so its parts are always flipped instead.
    if inputs and (has_producers or isinstance(source.op, Concat)):
        return with_inputs(graph, source.producer, [_flipped(graph, tensor) for tensor in inputs])
    return _with_other_sign(graph, source.producer)

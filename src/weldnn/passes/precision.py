"""The reduced precisions that a user may ask for. Both change only what is stored; sums stay in float32."""

from __future__ import annotations

import numpy as np

from weldnn.expr import BFLOAT16, FLOAT16, FLOAT32
from weldnn.graph import BaseOperator, Graph, Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.passes.rewriting import CARRIERS, carried, carry, is_private, operands, rewrite, rule


def reduce_precision(graph: Graph, precision: str) -> None:
    if precision == "bfloat16":
        rewrite(graph, _bfloat16_weights)
    elif precision == "float16":
        _store_halves(graph)


@rule(Convolution, MatMul)
def _bfloat16_weights(graph: Graph, op: Convolution | MatMul, node: Node) -> Tensor | None:
    source, weights, *bias = node.inputs
    is_depthwise = isinstance(op, Convolution) and op.groups > 1 and weights.shape[-1] == 1
    if weights.value is None or weights.dtype is not FLOAT32 or source.dtype is not FLOAT32 or is_depthwise:
        return None
    return graph.add(op, source, graph.constant(weights.value, BFLOAT16), *bias)


def _store_halves(graph: Graph) -> None:
    """Layers read and write halves. What lies between them computes in float32, as part of their kernels."""
    # What a user gives may lie far outside the range of halves, until the first layer has weighed it.
    weighed: set[Tensor] = set()
    for node in graph.prune():
        is_layer = isinstance(node.op, Convolution | MatMul) and node.output.dtype is FLOAT32
        result = _halved_layer(graph, node, weighed) if is_layer else None
        if is_layer or not weighed.isdisjoint(node.inputs):
            weighed.update([result] if result else node.outputs)
        if result:
            graph.replace(node.output, result)
    rewrite(graph, _sink_widening, _raise_narrowing)
    for node in graph.prune():
        if _is_cast(node.output, FLOAT16) and node.inputs[0].producer:
            _share_halves(graph, node)


def _halved_layer(graph: Graph, node: Node, weighed: set[Tensor]) -> Tensor | None:
    source, weights, *bias = node.inputs
    if weights.value is not None and not np.all(abs(weights.value) <= np.finfo(np.float16).max):
        return None
    with graph.adding_for(*node.origins):
        if weights.value is not None:
            weights = graph.constant(weights.value, FLOAT16)
        elif weights in weighed:
            weights = graph.add(Cast(FLOAT16), weights)
        if source not in weighed:
            return graph.add(node.op, source, weights, *bias)
        return graph.add(Cast(FLOAT32), graph.add(node.op, graph.add(Cast(FLOAT16), source), weights, *bias))


def _is_cast(tensor: Tensor, dtype: object) -> bool:
    """Whether a tensor is the other of float16 and float32, cast to this one."""
    is_cast = isinstance(tensor.op, Cast) and tensor.dtype is dtype
    return is_cast and {operands(tensor)[0].dtype, dtype} == {FLOAT16, FLOAT32}


@rule(*CARRIERS)
def _sink_widening(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    inputs = carried(graph, node)
    if not inputs or not all(_is_cast(tensor, FLOAT32) for tensor in inputs):
        return None
    return graph.add(Cast(FLOAT32), carry(graph, node, [operands(tensor)[0] for tensor in inputs]))


@rule(Cast)
def _raise_narrowing(graph: Graph, op: Cast, node: Node) -> Tensor | None:
    (source,) = node.inputs
    if not _is_cast(node.output, FLOAT16) or source.producer is None:
        return None
    if _is_cast(source, FLOAT32):
        return operands(source)[0]
    inputs = carried(graph, source.producer) if is_private(graph, source) else ()
    return carry(graph, source.producer, [graph.add(op, tensor) for tensor in inputs]) if inputs else None


def _share_halves(graph: Graph, narrowing: Node) -> None:
    """Where a layer reads the halves of a tensor, so does every other node, and only they are stored."""
    (source,) = narrowing.inputs
    others = [node for node in source.consumers if not _is_cast(node.output, FLOAT16)]
    if others:
        with graph.adding_for(*narrowing.origins):
            widened = graph.add(Cast(FLOAT32), narrowing.output)
        for node in others:
            node.inputs[node.inputs.index(source)] = widened
            source.consumers.remove(node)

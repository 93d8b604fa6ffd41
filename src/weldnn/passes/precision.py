"""The reduced precisions that a user may ask for. Both change only what is stored; sums stay in float32.

"bfloat16" rounds the constant weights of matmuls and of convolutions other than depthwise ones.

"float16" stores the weights, and the activations that one convolution or matmul passes to the next, as
halves. The casts later fuse into the layers' kernels, so the work between layers stays in float32:

    conv(relu(conv(x, v)), w)   ->   float32(conv(half(relu(conv(x, half(v)))), half(w)))

A backend that must widen halves before it can multiply them would only be slowed by that. For it, "float16"
rounds the same weights as "bfloat16" does, and nothing else.
"""

from __future__ import annotations

import numpy as np

from weldnn.expr import BFLOAT16, FLOAT16, FLOAT32
from weldnn.graph import BaseOperator, Graph, Node, Tensor
from weldnn.graph.blocks import all_elements
from weldnn.ops.convolution import Convolution, is_depthwise
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Selector
from weldnn.passes.rewriting import operands, rewrite, rule, selected_inputs, with_inputs
from weldnn.passes.simplify.identities import drop_cast


def reduce_precision(graph: Graph, precision: str, stores_halves: bool) -> None:
    if precision == "float16" and stores_halves:
        _store_halves(graph)
    else:
        rewrite(graph, _round_weights.given(precision=precision))


@rule(Convolution, MatMul)
def _round_weights(graph: Graph, op: Convolution | MatMul, node: Node, precision: str) -> Tensor | None:
    source, weights, *bias = node.inputs
    if weights.value is None or not source.dtype is weights.dtype is FLOAT32 or is_depthwise(node):
        return None
    rounded = _halves(graph, weights) if precision == "float16" else graph.constant(weights.value, BFLOAT16)
    return rounded and graph.add(op, source, rounded, *bias)


def _store_halves(graph: Graph) -> None:
    """Put a cast to float16 and back after each tensor to store, then let consumers take the halves."""
    nodes = graph.live_nodes()
    halved = _halved_tensors(graph, nodes)
    widened: dict[Tensor, Tensor] = {}
    for node in nodes:
        node.inputs = [widened.get(tensor, tensor) for tensor in node.inputs]
        with graph.adding_for(*node.origins):
            for tensor in halved.intersection(node.outputs):
                widened[tensor] = graph.add(Cast(FLOAT32), graph.add(Cast(FLOAT16), tensor))
    graph.live_nodes(refresh=True)
    rewrite(graph, _on_halves, drop_cast)


def _halved_tensors(graph: Graph, nodes: list[Node]) -> set[Tensor]:
    """The float32 activations that a layer reads, directly or through reshapes, pads and the like."""
    # A model's input, such as raw audio, may overflow float16. So only what comes after a layer is halved.
    after_a_layer: set[Tensor] = set()
    for node in nodes:
        if isinstance(node.op, Convolution | MatMul) or not after_a_layer.isdisjoint(node.inputs):
            after_a_layer.update(tensor for tensor in node.outputs if tensor.dtype is FLOAT32)
    halved: set[Tensor] = set()
    for node in reversed(nodes):
        if isinstance(node.op, Convolution | MatMul):
            halved.update(after_a_layer.intersection(node.inputs[:2]))
        elif node.output in halved:
            halved.update(after_a_layer.intersection(selected_inputs(graph, node)))
    return halved


def _halves(graph: Graph, tensor: Tensor) -> Tensor | None:
    """A float32 tensor as float16, if it was widened from that or is a constant within its range."""
    if tensor.dtype is not FLOAT32:
        return None
    if tensor.value is not None:
        fits = all_elements(tensor.value, lambda x: (abs(x) <= np.finfo(np.float16).max) | np.isinf(x))
        return graph.constant(tensor.value, FLOAT16) if fits else None
    is_widened = isinstance(tensor.op, Cast) and operands(tensor)[0].dtype is FLOAT16
    return operands(tensor)[0] if is_widened else None


@rule(Convolution, MatMul, Selector)
def _on_halves(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    is_layer = isinstance(op, Convolution | MatMul)
    inputs = node.inputs[:2] if is_layer else selected_inputs(graph, node)
    halves = [_halves(graph, tensor) for tensor in inputs]
    if is_layer and halves[1] and not halves[0]:
        return with_inputs(graph, node, [inputs[0], halves[1]])
    if None in halves or all(tensor.value is not None for tensor in inputs):
        return None
    return graph.add(Cast(FLOAT32), with_inputs(graph, node, list(filter(None, halves))))

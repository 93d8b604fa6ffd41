"""Moves elementwise work next to the layer that it follows, so that it fuses into that kernel's epilogue.

    relu(reshape(layer))         ->   reshape(relu(layer))
    relu(concat(a, b))           ->   concat(relu(a), relu(b))
    clip(requantize(x))          ->   requantize(x), with a narrower range

A concat has no kernel: its parts are written straight into its buffer. A tensor can lie in only one such
buffer, so concats that grow, as in DenseNet, are first nested:

    c = concat(x, y); d = concat(x, y, z)   ->   c = concat(x, y); d = concat(c, z)
"""

from __future__ import annotations

from dataclasses import replace

from weldnn.graph import BaseOperator, Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.movement import Concat, Reshape, reshape, slice_axis
from weldnn.ops.quantization import Lookup, Saturating
from weldnn.passes.rewriting import (
    channelwise_source,
    compact,
    has_one_use,
    operands,
    rewrite,
    rule,
    with_inputs,
)
from weldnn.passes.simplify.identities import merge_reshapes

# Past this many parts, a kernel of its own after the concat costs less than code for each.
_MOST_PARTS = 32


def gather_epilogues(graph: Graph) -> None:
    rewrite(graph, _extend_concat)
    rewrite(graph, merge_reshapes, before_reshape, _before_concat, _narrow_range)


@rule(Concat)
def _extend_concat(graph: Graph, op: Concat, node: Node) -> Tensor | None:
    prefixes = [
        other
        for other in node.inputs[0].consumers
        if other.op == op
        and 1 < len(other.inputs) < len(node.inputs)
        and other.inputs == node.inputs[: len(other.inputs)]
    ]
    if not prefixes:
        return None
    longest = max(prefixes, key=lambda other: len(other.inputs))
    return graph.add(op, longest.output, *node.inputs[len(longest.inputs) :])


@rule(Pointwise, Lookup)
def before_reshape(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    data = [tensor for tensor in node.inputs if tensor.value is None]
    if not all(isinstance(tensor.op, Reshape) and tensor.shape == node.output.shape for tensor in data):
        return None
    sources = {tensor: operands(tensor)[0] for tensor in data}
    shapes = {source.shape for source in sources.values()}
    follows_a_node = any(source.producer for source in sources.values())
    if len(shapes) != 1 or not follows_a_node or node.output.dtype.size > data[0].dtype.size:
        return None
    (shape,) = shapes
    constants = {tensor: compact(tensor.value) for tensor in node.inputs if tensor.value is not None}
    if isinstance(op, Pointwise):
        keeps_channels = shape[-1:] == node.output.shape[-1:]
        if any(value.ndim > (1 if keeps_channels else 0) for value in constants.values()):
            return None
        sources |= {tensor: graph.constant(value) for tensor, value in constants.items()}
    result = graph.add(op, *(sources.get(tensor, tensor) for tensor in node.inputs))
    return reshape(graph, result, node.output.shape)


@rule(Pointwise, Lookup)
def _before_concat(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    whole = channelwise_source(node)
    if not whole or not whole.producer or not isinstance(whole.op, Concat) or not has_one_use(graph, whole):
        return None
    # Widening is better left to fuse into its consumers, as the concat would then store fewer bytes.
    widens = node.output.dtype.size > whole.dtype.size and node.output.consumers
    if widens or len(operands(whole)) > _MOST_PARTS:
        return None
    on_channels = isinstance(op, Pointwise) and whole.op.axis == whole.rank - 1
    if on_channels and not isinstance(whole.shape[-1], int):
        return None
    parts, stop = [], 0
    for part in operands(whole):
        constants = node.inputs[1:]
        if on_channels:
            start, stop = stop, stop + int(part.shape[-1])
            constants = [
                each if each.type.size == 1 else slice_axis(graph, each, -1, start, stop - start)
                for each in constants
            ]
        parts.append(graph.add(op, part, *constants))
    return with_inputs(graph, whole.producer, parts)


@rule(Elementwise)
def _narrow_range(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    source = node.inputs[0]
    if op.function != "clip" or not isinstance(source.op, Saturating) or not has_one_use(graph, source):
        return None
    if not source.op.can_narrow_range:
        return None
    least, most = op.parameters
    low, high = (int(min(max(bound, least), most)) for bound in (source.op.low, source.op.high))
    return graph.add(replace(source.op, low=low, high=high), *operands(source))

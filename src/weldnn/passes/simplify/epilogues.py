"""Moves elementwise work up to the layer that it follows, whose kernel can then take it in."""

from __future__ import annotations

from dataclasses import replace

from weldnn.graph import BaseOperator, Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.fixed_point import QuantizeByThresholds
from weldnn.ops.movement import Concat, Reshape, reshape
from weldnn.ops.quantization import Lookup, Saturating
from weldnn.passes.rewriting import carry, channelwise_source, compact, is_private, operands, rewrite, rule
from weldnn.passes.simplify.identities import merge_reshapes

# Past this many parts, a kernel of its own after the concat costs less than code for each.
_MOST_PARTS = 32


def gather_epilogues(graph: Graph) -> None:
    rewrite(graph, _extend_concat)
    rewrite(graph, merge_reshapes, before_reshape, _before_concat, _narrow_range)


@rule(Concat)
def _extend_concat(graph: Graph, op: Concat, node: Node) -> Tensor | None:
    """A concat that only adds parts to another, as in DenseNet, holds it in place and copies nothing."""
    starts = [
        other
        for other in node.inputs[0].consumers
        if other.op == op
        and 1 < len(other.inputs) < len(node.inputs)
        and other.inputs == node.inputs[: len(other.inputs)]
    ]
    if not starts:
        return None
    longest = max(starts, key=lambda other: len(other.inputs))
    return graph.add(op, longest.output, *node.inputs[len(longest.inputs) :])


@rule(Pointwise, Lookup)
def before_reshape(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    """Elementwise work moves before a reshape, next to the layer that it follows."""
    data = [tensor for tensor in node.inputs if tensor.value is None]
    if not all(isinstance(tensor.op, Reshape) and tensor.shape == node.output.shape for tensor in data):
        return None
    sources = {tensor: operands(tensor)[0] for tensor in data}
    shapes = {source.shape for source in sources.values()}
    follows = any(source.producer for source in sources.values())
    if len(shapes) != 1 or not follows or node.output.dtype.size > data[0].dtype.size:
        return None
    (shape,) = shapes
    constants = {tensor: compact(tensor.value) for tensor in node.inputs if tensor.value is not None}
    if isinstance(op, Pointwise):
        keeps_channels = shape[-1:] == node.output.shape[-1:]
        if any(value.ndim > keeps_channels for value in constants.values()):
            return None
        sources |= {tensor: graph.constant(value) for tensor, value in constants.items()}
    return reshape(
        graph, graph.add(op, *(sources.get(tensor, tensor) for tensor in node.inputs)), node.output.shape
    )


@rule(Pointwise, Lookup)
def _before_concat(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    """A concat has no kernel when its parts are written in place, so it cannot take an epilogue."""
    whole = channelwise_source(node)
    if (
        whole is None
        or whole.producer is None
        or not isinstance(whole.op, Concat)
        or not is_private(graph, whole)
    ):
        return None
    # A reader widens for free, and a stored result would grow.
    if len(operands(whole)) > _MOST_PARTS or (
        node.output.dtype.size > whole.dtype.size and node.output.consumers
    ):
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
                graph.constant(each.value[..., start:stop])
                if each.value is not None and each.value.size > 1
                else each
                for each in constants
            ]
        parts.append(graph.add(op, part, *constants))
    return carry(graph, whole.producer, parts)


@rule(Elementwise)
def _narrow_range(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """A quantised operator clamps its result anyway."""
    source = node.inputs[0]
    if op.function != "clip" or not isinstance(source.op, Saturating) or not is_private(graph, source):
        return None
    # The table of thresholds is laid out for the range that it has.
    if isinstance(source.op, QuantizeByThresholds):
        return None
    least, most = op.parameters
    low, high = (int(min(max(bound, least), most)) for bound in (source.op.low, source.op.high))
    return graph.add(replace(source.op, low=low, high=high), *operands(source))

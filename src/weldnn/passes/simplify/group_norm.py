"""Rewrites a channels-last group norm so that its passes over the image read whole pixels.

A group's few channels would fill only part of a vector. So the statistics are taken for each channel, and
`GroupStandardizer` combines those of each group into constants for the last, elementwise step:

    normalize(x[N, H, W, groups, members], axes=(H, W, members))   ->
        means, variances = those of x over H and W
        scale, shift, factor, offset = GroupStandardizer(x, means, variances)
        (x * scale + shift) * factor + offset
"""

from __future__ import annotations

from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.movement import reshape, slice_axis
from weldnn.ops.normalization import GroupStandardizer
from weldnn.ops.reduction import Normalize, Reduce
from weldnn.passes.rewriting import rewrite, rule


def split_group_norms(graph: Graph) -> None:
    rewrite(graph, _split)


@rule(Normalize)
def _split(graph: Graph, op: Normalize, node: Node) -> Tensor | None:
    source = node.inputs[0]
    last, spatial = source.rank - 1, op.axes[:-1]
    if not (op.centre and spatial and op.axes[-1] == last and spatial[-1] < last - 1):
        return None
    *outer, groups, members = source.shape
    image = as_type(graph, reshape(graph, source, (*outer, groups * members)), source.dtype.computed)
    means = graph.add(Reduce("mean", spatial), image)
    variances = graph.add(Reduce("mean", spatial), apply(graph, "squared_difference", image, means))
    grouped = (*means.shape[:-1], groups, members)
    statistics = (reshape(graph, each, grouped) for each in (means, variances))
    terms = graph.add(GroupStandardizer(op), reshape(graph, image, source.shape), *statistics)
    terms = reshape(graph, terms, (*terms.shape[:-2], groups * members))
    scale, shift, factor, offset = (slice_axis(graph, terms, spatial[0], place, 1) for place in range(4))
    result = apply(graph, "multiply_add", apply(graph, "multiply_add", image, scale, shift), factor, offset)
    return reshape(graph, as_type(graph, result, source.dtype), source.shape)

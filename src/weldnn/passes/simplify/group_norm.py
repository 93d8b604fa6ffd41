"""Group norm with channels last, as statistics for each channel that are then pooled over each group.

A group's few channels would fill only part of a vector; whole pixels fill them all.
"""

from __future__ import annotations

from weldnn.expr import FLOAT32
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.movement import reshape, slice_axis
from weldnn.ops.normalization import GroupStandardizer
from weldnn.ops.reduction import Normalize, Reduce
from weldnn.passes.rewriting import rule


@rule(Normalize)
def split_group_norm(graph: Graph, op: Normalize, node: Node) -> Tensor | None:
    source = node.inputs[0]
    last, spatial = source.rank - 1, op.axes[:-1]
    if not (op.centre and spatial and op.axes[-1] == last and spatial[-1] < last - 1):
        return None
    *outer, groups, members = source.shape
    image = as_type(graph, reshape(graph, source, (*outer, groups * members)), FLOAT32)
    means = graph.add(Reduce("mean", spatial), image)
    variances = graph.add(Reduce("mean", spatial), apply(graph, "squared_difference", image, means))
    grouped = (*means.shape[:-1], groups, members)
    statistics = (reshape(graph, each, grouped) for each in (means, variances))
    terms = graph.add(GroupStandardizer(op), reshape(graph, image, source.shape), *statistics)
    terms = reshape(graph, terms, (*terms.shape[:-2], groups * members))
    scale, shift, factor, offset = (slice_axis(graph, terms, spatial[0], place, 1) for place in range(4))
    result = apply(graph, "multiply_add", apply(graph, "multiply_add", image, scale, shift), factor, offset)
    return reshape(graph, as_type(graph, result, source.dtype), source.shape)

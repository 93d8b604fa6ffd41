"""Takes the minimum or the maximum of a whole tensor in two steps, as dynamic quantisation needs both.

    reduce(x, every axis)   ->   reduce(reduce(x, the last axis), every axis)

One result is work for one thread, which would have to fetch all that the others have just written. They can
share the first step, and the order in which extremes are taken does not change them.
"""

from __future__ import annotations

from weldnn.graph import Graph, Node, Tensor, typical
from weldnn.ops.reduction import Reduce
from weldnn.passes.rewriting import rewrite, rule

# Shorter rows would spend their time on combining the lanes of a vector, and fewer elements need no threads.
_LEAST_LENGTH, _LEAST_ELEMENTS = 128, 16384


def split_extremes(graph: Graph) -> None:
    rewrite(graph, _split)


@rule(Reduce)
def _split(graph: Graph, op: Reduce, node: Node) -> Tensor | None:
    source = node.inputs[0]
    if op.kind not in ("minimum", "maximum") or len(op.axes) < max(source.rank, 2):
        return None
    length, elements = typical(source.shape[-1]), typical(source.type.size)
    if length < _LEAST_LENGTH or elements < max(_LEAST_ELEMENTS, 2 * length):
        return None
    return graph.add(op, graph.add(Reduce(op.kind, (source.rank - 1,)), source))

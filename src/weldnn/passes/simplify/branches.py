"""Stops the branches of an `If` from computing results that nothing uses."""

from __future__ import annotations

from weldnn.expr import BOOL
from weldnn.graph import Graph, Node, TensorType
from weldnn.graph.symbols import node_symbols, symbols_in
from weldnn.ops.control import If


def drop_unused_results(graph: Graph) -> None:
    for node in graph.live_nodes():
        if isinstance(node.op, If):
            _drop_unused(graph, node, node.op)
    graph.live_nodes(refresh=True)


def _drop_unused(graph: Graph, node: Node, op: If) -> None:
    """An unused result becomes one bool. It keeps its place, which the others' sizes are named after."""
    unused = [each for each in node.outputs if not each.consumers and each not in graph.outputs.values()]
    if not unused:
        return
    others = (other for other in graph.live_nodes() if other is not node)
    kept_shapes = [each.shape for each in node.outputs if each not in unused]
    needed_sizes = {*node_symbols(others), *symbols_in([*graph.assumptions, *kept_shapes])}
    for place, result in enumerate(node.outputs):
        own_sizes = {size for size, source in graph.measured.items() if source is result}
        if result in unused and own_sizes.isdisjoint(needed_sizes):
            graph.measured = {
                size: source for size, source in graph.measured.items() if size not in own_sizes
            }
            result.type = TensorType((), BOOL)
            for branch in op.subgraphs:
                branch.outputs[list(branch.outputs)[place]] = branch.constant(False)

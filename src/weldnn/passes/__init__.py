"""Rewrites that bring every graph to the few forms that kernels are tuned for."""

from __future__ import annotations

from weldnn.graph import Graph


def optimize(
    graph: Graph, *, rounding: str = "float", precision: str = "float32", signed_activations: bool = False
) -> None:
    """Rewrite the graph in place. Its inputs and outputs keep their names, shapes and types."""
    graph.prune()

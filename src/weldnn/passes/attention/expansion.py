"""Writes each `Attention` out as matmuls and a softmax."""

from __future__ import annotations

from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.attention import Attention
from weldnn.ops.attention_steps import written_out
from weldnn.passes.rewriting import rewrite, rule


def expand_attention(graph: Graph) -> None:
    rewrite(graph, _expand)


@rule(Attention)
def _expand(graph: Graph, op: Attention, node: Node) -> Tensor:
    return written_out(graph, op, node.inputs[:3], list(zip(op.operands, node.inputs[3:]))).result

"""How much arithmetic and memory traffic nodes ask for."""

from __future__ import annotations

from collections.abc import Iterable

from weldnn.expr import Dim, Expr, all_of, element_count
from weldnn.graph import Node, Procedure, Tensor
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.matmul import MatMul


def multiply_accumulates(node: Node) -> Dim:
    """Those of a convolution, a matmul, attention with every key or a recurrence.

    Other nodes count as none.
    """
    match node.op:
        case TransposedConvolution():
            return element_count(node.inputs[0].shape[:-1]) * node.inputs[1].type.size
        case Convolution():
            return element_count(node.output.shape[:-1]) * node.inputs[1].type.size
        case MatMul():
            return node.output.type.size * node.inputs[0].shape[-1]
        case op if op.name == "WeightOnlyMatMul":
            return node.output.type.size * node.inputs[0].shape[-1]
        case op if op.name == "Attention":
            queries, keys, values = node.inputs[:3]
            return element_count(queries.shape[:3]) * keys.shape[2] * (keys.shape[3] + values.shape[3])
        case Procedure():
            from weldnn.ops.recurrent import Recurrence

            if not isinstance(node.op, Recurrence):
                return 0
            return element_count(node.inputs[0].shape[:-1]) * sum(t.type.size for t in node.inputs[1:3])
    return 0


def has_elements(tensors: Iterable[Tensor]) -> Expr:
    """Whether any of these is not empty."""
    return ~all_of(~all_of(size > 0 for size in tensor.shape) for tensor in tensors)


def byte_count(tensors: Iterable[Tensor]) -> Dim:
    return sum(tensor.type.size * tensor.dtype.size for tensor in dict.fromkeys(tensors))

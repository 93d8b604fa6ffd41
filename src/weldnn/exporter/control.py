"""Branches, loops, and the operators whose results have sizes that data decides."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto, ValueInfoProto, helper

from weldnn.exporter.writer import Result, Stored, Writer, type_code, writes
from weldnn.expr import FLOAT32, INT64, Expr
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.control import If, Loop
from weldnn.ops.elementwise import as_type
from weldnn.ops.indexing import MeasureRange
from weldnn.ops.movement import reshape
from weldnn.ops.selection import NonMaxSuppression, NonZero, TopK
from weldnn.ops.unique import Unique


def _declared(name: str, tensor: Tensor) -> ValueInfoProto:
    shape = [None if isinstance(size, Expr) else size for size in tensor.shape]
    return helper.make_tensor_value_info(name, type_code(tensor.dtype), shape)


def _subgraph(writer: Writer, graph: Graph, role: str, outer: Sequence[Tensor]) -> GraphProto:
    """The last inputs are the tensors `outer`, which ONNX reads straight from the graph around."""
    own = list(graph.inputs.values())[: len(graph.inputs) - len(outer)]
    names = [writer.shared.new_name(f"{role}/input") for _ in own]
    inner = Writer(writer.shared, graph, [*names, *map(writer.name, outer)], writer)
    # Each result needs a node of its own inside the subgraph.
    results = [inner.emit("Identity", name) for name in inner.write()]
    outputs = list(map(_declared, results, graph.outputs.values()))
    return helper.make_graph(inner.nodes, role, list(map(_declared, names, own)), outputs)


@writes(If)
def _branch(writer: Writer, op: If, node: Node) -> list[str]:
    condition, *operands = node.inputs
    branches = {
        role: _subgraph(writer, getattr(op, role), role, operands) for role in ("then_branch", "else_branch")
    }
    return writer.emit_all("If", len(node.outputs), condition, **branches)


@writes(Loop)
def _loop(writer: Writer, op: Loop, node: Node) -> list[str]:
    trips, *own = node.inputs[: 2 + op.carried]
    body = _subgraph(writer, op.body, "body", node.inputs[2 + op.carried :])
    return writer.emit_all("Loop", len(node.outputs), reshape(writer.graph, trips, ()), *own, body=body)


def _count(writer: Writer, count: Tensor) -> Tensor:
    return as_type(writer.graph, reshape(writer.graph, count, (1,)), INT64)


@writes(TopK)
def _top_k(writer: Writer, op: TopK, node: Node) -> list[str]:
    inputs = node.inputs[0], _count(writer, node.inputs[1])
    values, places = writer.emit_all("TopK", 2, *inputs, axis=op.axis, largest=int(op.largest))
    return [values, places if op.index_dtype is INT64 else writer.cast(places, op.index_dtype)]


@writes(NonZero)
def _non_zero(writer: Writer, op: NonZero, node: Node) -> Stored:
    return Stored(writer.emit("NonZero", node.inputs[0]), (1, 0))


@writes(NonMaxSuppression)
def _suppression(writer: Writer, op: NonMaxSuppression, node: Node) -> str:
    graph, (boxes, scores, limit, *thresholds) = writer.graph, node.inputs
    settings = (as_type(graph, reshape(graph, each, (1,)), FLOAT32) for each in thresholds)
    return writer.emit(
        op.name, boxes, scores, _count(writer, limit), *settings, center_point_box=int(op.centred)
    )


@writes(Unique)
def _unique(writer: Writer, op: Unique, node: Node) -> list[str]:
    return writer.emit_all("Unique", 4, node.inputs[0], axis=op.axis, sorted=int(op.is_sorted))


@writes(MeasureRange)
def _measure_range(writer: Writer, op: MeasureRange, node: Node) -> list[Result]:
    """Only the size is ever read of the result."""
    size = node.output.shape[1]
    assert isinstance(size, Expr)
    writer.size_sources[size] = (
        writer.emit("Range", *(reshape(writer.graph, each, ()) for each in node.inputs)),
        0,
    )
    return []

"""Branches and loops. What is known while reading is inlined; the rest becomes subgraphs that the host drives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto

from weldnn.errors import NeedsStaticShapes
from weldnn.expr import BOOL, INT64
from weldnn.formats.onnx import known
from weldnn.formats.onnx.node import Node, converts
from weldnn.formats.onnx.scope import is_operand
from weldnn.graph import Graph, Literal, Tensor, TensorType, require
from weldnn.ops import control
from weldnn.ops.movement import stack

# Unrolled trips fuse with each other, but each is compiled on its own.
_MOST_UNROLLED_TRIPS = 32
_MOST_UNROLLED_NODES = 1000


def _subgraph(
    node: Node, proto: GraphProto, types: Sequence[TensorType], captured: Mapping[str, Any]
) -> Graph:
    graph = Graph()
    inputs = [graph.input(f"input {place}", kind.shape, kind.dtype) for place, kind in enumerate(types)]
    outputs = node.scope.apart(graph, captured).inline(proto, inputs)
    graph.outputs = {f"output {place}": tensor for place, tensor in enumerate(outputs)}
    return graph


def _operands(captured: Mapping[str, Any]) -> list[Tensor]:
    return [value for value in captured.values() if is_operand(value)]


@converts("If")
def branch(node: Node) -> list[Tensor]:
    condition = node.single(node[0])
    branches = [node.attribute(name, AttributeProto.GRAPH) for name in ("then_branch", "else_branch")]
    if condition.value is not None:
        return node.scope.inline(branches[0 if condition.value else 1], [])
    if isinstance(condition.op, Literal):
        # Exporters guard with these what is only valid for some shapes, such as a squeeze.
        raise NeedsStaticShapes("a branch depends on free dimensions")
    known.ask_for_settings(node.scope.root, condition)
    captured = node.scope.captured(*branches)
    chosen, otherwise = (_subgraph(node, proto, [], captured) for proto in branches)
    return node.graph.add_all(control.If(chosen, otherwise), condition, *_operands(captured))


def _unrolled(
    node: Node, body: GraphProto, trips: int, condition: Tensor, carried: list[Tensor]
) -> list[Tensor] | None:
    """The loop's results, or None if data decides when it ends, or if it never runs and so shows no types."""
    rows = []
    for trip in range(trips):
        if node.optional(1) and condition.value is None:
            return None
        if node.optional(1) and not (condition.value is not None and condition.value.all()):
            break
        condition, *results = node.scope.inline(body, [node.graph.constant(trip, INT64), condition, *carried])
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(stack(node.graph, list(parts), 0) for parts in zip(*rows))] if rows else None


@converts("Loop")
def loop(node: Node) -> list[Tensor]:
    body = node.attribute("body", AttributeProto.GRAPH)
    carried = [node[position] for position in range(2, len(node.values))]
    require(
        len(body.output) > len(carried),
        f"the body gives {len(body.output)} results for {len(carried)} values",
    )
    trips = node.single(node.optional(0) or node.graph.constant(INT64.high, INT64))
    condition = node.optional(1) or node.graph.constant(True)
    if trips.value is not None and trips.value <= min(
        _MOST_UNROLLED_TRIPS, _MOST_UNROLLED_NODES // (len(body.node) + 1)
    ):
        results = _unrolled(node, body, int(trips.value), condition, carried)
        if results is not None:
            return results
    captured = node.scope.captured(body)

    def build(types: list[TensorType]) -> Graph:
        graph = _subgraph(node, body, [TensorType((), INT64), condition.type, *types], captured)
        if not node.optional(1):
            # A loop without a first condition ignores those of its body.
            graph.outputs["output 0"] = graph.constant(True, BOOL)
        return graph

    graph, _ = control.settle_body([tensor.type for tensor in carried], build, first_result=1)
    return node.graph.add_all(
        control.Loop(graph, len(carried)), trips, condition, *carried, *_operands(captured)
    )

"""Branches and loops. Known branches are inlined and short loops unrolled; the others become subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT64
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.scope import GENERATOR, OnnxScope, is_runtime_value
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.graph import Graph, Tensor, TensorType, normal_axis, require, same_size
from weldnn.ops import control
from weldnn.ops.indexing import gather
from weldnn.ops.loops import add_loop
from weldnn.ops.movement import reverse_axis, stack

if TYPE_CHECKING:
    from onnx import GraphProto

# Unrolling lets the trips fuse with each other, but each adds to the time that compiling takes.
_MOST_UNROLLED_TRIPS = 32
_MOST_UNROLLED_NODES = 1000

# Adds a subgraph's nodes to a scope. It takes the subgraph's inputs, and gives its outputs.
_Body: TypeAlias = Callable[[OnnxScope, list[Tensor]], list[Tensor]]


def _subgraph(node: OnnxNode, body: _Body, types: Sequence[TensorType], captured: Mapping[str, Any]) -> Graph:
    graph = Graph()
    inputs = [graph.input(f"input {place}", kind.shape, kind.dtype) for place, kind in enumerate(types)]
    outputs = body(node.scope.for_subgraph(graph, captured), inputs)
    graph.outputs = {f"output {place}": tensor for place, tensor in enumerate(outputs)}
    return graph


def _inlining(proto: GraphProto) -> _Body:
    return lambda scope, inputs: scope.inline(proto, inputs)


def _runtime_values(captured: Mapping[str, Any]) -> list[Tensor]:
    return [value for value in captured.values() if is_runtime_value(value)]


@converts("If")
def branch(node: OnnxNode) -> list[Tensor]:
    condition = node.as_scalar(node[0])
    branches = [node.attribute(name, AttributeProto.GRAPH) for name in ("then_branch", "else_branch")]
    # Exporters guard with a test of sizes what is only valid for some, such as a squeeze.
    if (is_true := node.scope.shape_inputs.truth(condition)) is not None:
        if condition.value is None:
            # The other branch is read only when a run takes it, which is too late to refuse the model.
            node.scope.check_operators(branches[1 if is_true else 0])
        return node.scope.inline(branches[0 if is_true else 1], [])
    captured = node.scope.captured(*branches)
    chosen, otherwise = (_subgraph(node, _inlining(proto), [], captured) for proto in branches)
    return node.graph.add_all(control.If(chosen, otherwise), condition, *_runtime_values(captured))


def _unrolled(
    scope: OnnxScope, body: _Body, trips: int, condition: Tensor, carried: list[Tensor]
) -> list[Tensor]:
    """The loop's results. There are none if data decides when it ends, or if it never runs."""
    rows = []
    for trip in range(trips):
        if condition.value is None:
            return []
        if not condition.value.all():
            break
        condition, *results = body(scope, [scope.graph.constant(trip, INT64), condition, *carried])
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(stack(scope.graph, list(parts), 0) for parts in zip(*rows))] if rows else []


def _add_loop(
    node: OnnxNode, proto: GraphProto, body: _Body, inputs: Sequence[Tensor], captured: Mapping[str, Any]
) -> list[Tensor]:
    """`inputs` are the trip count, the first condition and the loop-carried values."""
    trips, condition, *carried = inputs
    if GENERATOR in captured:
        from weldnn.formats.onnx.random import drawing_anew

        body = drawing_anew(body)
    most = min(_MOST_UNROLLED_TRIPS, _MOST_UNROLLED_NODES // (len(proto.node) + 1))
    if trips.value is not None and trips.value <= most:
        scope = node.scope.nested(node.scope.names.new_child(dict(captured)))
        if results := _unrolled(scope, body, int(trips.value), condition, carried):
            return results

    def build(types: list[TensorType]) -> Graph:
        return _subgraph(node, body, [TensorType((), INT64), condition.type, *types], captured)

    graph, _ = control.settle_body([tensor.type for tensor in carried], build)
    return add_loop(node.graph, graph, len(carried), *inputs, *_runtime_values(captured))


@converts("Loop")
def loop(node: OnnxNode) -> list[Tensor]:
    proto = node.attribute("body", AttributeProto.GRAPH)
    carried = [node[position] for position in range(2, len(node.values))]
    require(len(proto.output) > len(carried), f"the body has only {len(proto.output)} results")

    def body(scope: OnnxScope, inputs: list[Tensor]) -> list[Tensor]:
        condition, *results = scope.inline(proto, inputs)
        # A loop without a first condition ignores those of its body.
        return [condition if node.optional(1) else inputs[1], *results]

    trips = node.as_scalar(node.optional(0) or node.graph.constant(INT64.high, INT64))
    inputs = [trips, node.optional(1) or node.graph.constant(True), *carried]
    return _add_loop(node, proto, body, inputs, node.scope.captured(proto))


def _scan_layouts(node: OnnxNode, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned input or output, and whether it runs backwards."""
    axes, directions = (node.integers(f"scan_{side}_{name}", (0,) * count) for name in ("axes", "directions"))
    require(len(axes) == len(directions) == count, f"the axes or directions do not fit {count} {side}s")
    return list(zip(axes, directions))


@converts("Scan")
def scan(node: OnnxNode) -> list[Tensor]:
    if node.opset < 9:
        raise UnsupportedModelError("the batched form of opset 8")
    proto, inputs = node.attribute("body", AttributeProto.GRAPH), node.inputs
    states = len(inputs) - node.integer("num_scan_inputs")
    require(
        0 <= states < len(inputs) and states <= len(proto.output), "the count of scanned inputs does not fit"
    )
    captured, lengths = node.scope.captured(proto), []
    axes: dict[str, int] = {}
    for source, (axis, backwards) in zip(inputs[states:], _scan_layouts(node, "input", len(inputs) - states)):
        name = f"<scanned {node.scope.depth}.{len(axes)}>"
        captured[name], axes[name] = reverse_axis(node.graph, source, axis) if backwards else source, axis
        lengths.append(source.shape[normal_axis(axis, source.rank)])
        same_size(lengths[0], lengths[-1], "the scanned inputs differ in length")

    def body(scope: OnnxScope, inputs: list[Tensor]) -> list[Tensor]:
        trip, condition, *carried = inputs
        rows = [
            gather(scope.graph, source, trip, axis)
            for source, axis in zip(scope.tensors(list(axes)), axes.values())
        ]
        return [condition, *scope.inline(proto, carried + rows)]

    trips = node.as_scalar(node.graph.literal(lengths[:1]))
    results = _add_loop(node, proto, body, [trips, node.graph.constant(True), *inputs[:states]], captured)
    for place, (axis, backwards) in enumerate(_scan_layouts(node, "output", len(results) - states), states):
        stacked = results[place]
        order = list(range(1, stacked.rank))
        order.insert(normal_axis(axis, stacked.rank), 0)
        results[place] = node.transpose(reverse_axis(node.graph, stacked, 0) if backwards else stacked, order)
    return results

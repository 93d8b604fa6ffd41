"""Branches and loops. Known branches are inlined and short loops unrolled; the others become subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weldnn.errors import InvalidModelError
from weldnn.expr import INT64
from weldnn.formats.onnx import branches
from weldnn.formats.onnx.loops import MOST_UNROLLED_TRIPS, convert_loop
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.scope import OnnxScope
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.formats.onnx.structures import moved_rows, placeholder
from weldnn.formats.onnx.tensors import element_type
from weldnn.formats.onnx.values import AnyValue
from weldnn.graph import Tensor, normal_axis, require, same_size
from weldnn.ops.indexing import gather
from weldnn.ops.movement import Pad, reshape, reverse_axis, slice_axis

if TYPE_CHECKING:
    from onnx import GraphProto, ValueInfoProto


def _inlining(proto: GraphProto) -> branches.Branch:
    return lambda scope, *inputs: scope.inline(proto, inputs)


@converts("If")
def branch(node: OnnxNode) -> list[AnyValue]:
    condition = branches.as_scalar(node.scope, node.any_value(0), "the condition")
    protos = [node.attribute(name, AttributeProto.GRAPH) for name in ("then_branch", "else_branch")]
    # Exporters guard with a test of sizes what is only valid for some, such as a squeeze.
    if (is_true := node.scope.shape_inputs.truth(condition)) is not None:
        if condition.value is None:
            # The other branch is read only when a run takes it, which is too late to refuse the model.
            node.scope.check_operators(protos[1 if is_true else 0])
        return node.scope.inline(protos[0 if is_true else 1], [])
    return branches.conditional(node.scope, condition, _inlining(protos[0]), _inlining(protos[1]))


@converts("Loop")
def loop(node: OnnxNode) -> Sequence[AnyValue | None]:
    proto = node.attribute("body", AttributeProto.GRAPH)
    carried = [node.any_value(position) for position in range(2, len(node.values))]
    require(len(proto.output) > len(carried), f"the body has only {len(proto.output)} results")

    def body(scope: OnnxScope, inputs: list[Any]) -> list[AnyValue]:
        # Like ONNX Runtime, give the trip's number and the condition as vectors to a body that declares so.
        counters = [
            reshape(scope.graph, counter, (1,) if info.type.tensor_type.shape.dim else ())
            for counter, info in zip(inputs[:2], proto.input)
        ]
        condition, *results = scope.inline(proto, [*counters, *inputs[2:]])
        # A loop without a first condition ignores those of its body.
        return [
            inputs[1] if node.value(1) is None else branches.as_scalar(scope, condition, "the condition"),
            *results,
        ]

    trips, condition = (
        node.graph.constant(default)
        if node.value(at) is None
        else branches.as_scalar(node.scope, node.any_value(at), role)
        for at, (role, default) in enumerate([("the trip count", INT64.high), ("the condition", True)])
    )
    try:
        return convert_loop(node.scope, body, len(proto.node), trips, condition, carried)
    except InvalidModelError:
        # The body of a loop that makes no trip need not fit its inputs. Often it takes rows of an empty one.
        if all(each.value is None or each.value > 0 for each in (trips, condition)):
            raise
    return [*carried, *(_no_rows(node, info) for info in proto.output[1 + len(carried) :])]


def _no_rows(node: OnnxNode, info: ValueInfoProto) -> Tensor | None:
    """A stacked result of a loop without trips, going by what the file declares of a row."""
    row = info.type.tensor_type
    if not row.elem_type:
        return None
    shape = (0, *(max(size.dim_value, 0) for size in row.shape.dim))
    return placeholder(node.graph, shape, element_type(row.elem_type))


def _scanned(
    scope: OnnxScope,
    step: branches.Branch,
    node_count: int,
    states: Sequence[AnyValue],
    sources: Sequence[tuple[Tensor, int]],
) -> list[Any]:
    """The last states and the stacked results of `step`, which takes the states and a row of each source.

    Each source comes with the axis to go along.
    """
    length, *others = (source.shape[axis] for source, axis in sources)
    for other in others:
        same_size(length, other, "the scanned inputs differ in length")

    def body(scope: OnnxScope, inputs: list[Any]) -> list[AnyValue]:
        trip, condition, *values = inputs
        rows = [
            gather(scope.graph, source, trip, axis)
            for source, (_, axis) in zip(values[len(states) :], sources)
        ]
        return [condition, *step(scope, *values[: len(states)], *rows)]

    graph = scope.graph
    trips, operands = reshape(graph, graph.literal([length]), ()), [source for source, _ in sources]
    return convert_loop(scope, body, node_count, trips, graph.constant(True), states, operands)


def _scan_layouts(node: OnnxNode, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned input or output, and whether it runs backwards."""
    prefix = "" if node.opset < 9 and side == "input" else f"scan_{side}_"
    axes, directions = (node.integers(prefix + name, (0,) * count) for name in ("axes", "directions"))
    require(len(axes) == len(directions) == count, f"the axes or directions do not fit {count} {side}s")
    return list(zip(axes, directions))


@converts("Scan")
def scan(node: OnnxNode) -> list[AnyValue]:
    proto, is_batched = node.attribute("body", AttributeProto.GRAPH), node.opset < 9
    inputs = [node[position] for position in range(1 if is_batched else 0, len(node.values))]
    states = len(inputs) - node.integer("num_scan_inputs")
    require(
        0 <= states < len(inputs) and states <= len(proto.output), "the count of scanned inputs does not fit"
    )

    def scan_once(scope: OnnxScope, *inputs: Tensor) -> list[Any]:
        graph = scope.graph
        sources = [
            (reverse_axis(graph, source, axis) if backwards else source, normal_axis(axis, source.rank))
            for source, (axis, backwards) in zip(
                inputs[states:], _scan_layouts(node, "input", len(inputs) - states)
            )
        ]
        results = _scanned(scope, _inlining(proto), len(proto.node), inputs[:states], sources)
        results[states:] = [branches.as_tensor(rows, "a scanned result") for rows in results[states:]]
        for place, (axis, backwards) in enumerate(
            _scan_layouts(node, "output", len(results) - states), states
        ):
            rows = reverse_axis(graph, results[place], 0) if backwards else results[place]
            results[place] = moved_rows(graph, rows, normal_axis(axis, rows.rank))
        return results

    def scan_prefix(scope: OnnxScope, length: Tensor, *inputs: Tensor) -> list[Any]:
        """Of only the first `length` rows. The results have zeros after those."""
        count = branches.measured(scope, length)
        prefixes = [slice_axis(scope.graph, source, 0, 0, count) for source in inputs[states:]]
        results = scan_once(scope, *inputs[:states], *prefixes)
        rest = (0, inputs[states].shape[0] - count)
        return results[:states] + [
            scope.graph.add(Pad((rest, *[(0, 0)] * (rows.rank - 1))), rows) for rows in results[states:]
        ]

    if not is_batched:
        return scan_once(node.scope, *inputs)
    # In opset 8 every input and result starts with a batch axis, and a first input may give the lengths.
    lengths = node.optional(0)
    batches = [(source, normal_axis(0, source.rank)) for source in filter(None, [lengths, *inputs])]
    node_count = len(proto.node) * MOST_UNROLLED_TRIPS
    return _scanned(node.scope, scan_prefix if lengths else scan_once, node_count, [], batches)

"""Moves transposes towards the outputs until they cancel, so that NCHW networks run with channels last.

A transpose or a reshape only changes the `View` of its input. A node that works on axes in any order takes
the order that moves the least data, and passes a view on. Any other node gets real tensors.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from weldnn import limits
from weldnn.graph import BaseOperator, Graph, Node, Tensor, typical
from weldnn.ops.elementwise import Pointwise
from weldnn.ops.indexing import Gather
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Tile, Transpose, reshape
from weldnn.ops.normalization import EuclideanNorm, LocalResponseNorm, LpNormalize
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import ArgReduce, CumulativeSum, Normalize, Reduce, Softmax
from weldnn.ops.resize import Resize
from weldnn.passes.layout.views import Order, View, inverse
from weldnn.passes.rewriting import operands

# The operators that work on axes in any order, with their fields that have an entry for each axis.
# Their fields `axis` and `axes` are renumbered.
_PER_AXIS_FIELDS: dict[type, tuple[str, ...]] = {
    Pad: ("widths",),
    Slice: ("starts", "shape", "steps"),
    Tile: ("repeats",),
    Broadcast: ("shape",),
    **dict.fromkeys((Concat, Gather, Resize, Reduce, ArgReduce, Softmax, Normalize), ()),
    **dict.fromkeys((LocalResponseNorm, EuclideanNorm, LpNormalize, CumulativeSum), ()),
}


def sink_transposes(graph: Graph) -> None:
    _Layout(graph).run()


def _is_weight(tensor: Tensor) -> bool:
    return tensor.value is not None or (
        isinstance(tensor.op, Dequantize) and all(source.value is not None for source in operands(tensor))
    )


def _volume(tensor: Tensor) -> int:
    return math.prod(map(typical, tensor.shape))


def _reordered_inputs(node: Node) -> list[Tensor]:
    """The leading inputs whose axes follow the output's, or none if the node needs its axes as they are."""
    op, rank = node.op, node.output.rank
    if isinstance(op, Pointwise | Concat):
        return node.inputs
    if type(op) not in _PER_AXIS_FIELDS or node.inputs[0].rank != rank:
        return []
    if (isinstance(op, Gather) and op.batch_axes) or (isinstance(op, Broadcast) and len(op.shape) != rank):
        return []
    return node.inputs[:1]


def _reordered(op: Any, order: Order) -> BaseOperator:
    """The operator for inputs and an output that are all transposed by `order`."""
    if isinstance(op, Pointwise):
        return op
    changes: dict[str, Any] = {
        name: tuple(getattr(op, name)[axis] for axis in order) for name in _PER_AXIS_FIELDS[type(op)]
    }
    if hasattr(op, "axis"):
        changes["axis"] = order.index(op.axis)
    if hasattr(op, "axes"):
        axes = [order.index(axis) for axis in op.axes]
        changes["axes"] = tuple(axes if isinstance(op, Resize) else sorted(axes))
    return dataclasses.replace(op, **changes)


class _Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.prune()
        self.views: dict[Tensor, View] = {}
        self.built: dict[Hashable, Tensor] = {}
        self.depths: dict[Tensor, int] = defaultdict(int)
        self.wanted = self._wanted_orders()

    def _wanted_orders(self) -> dict[Tensor, dict[Order, None]]:
        """For each tensor, the orders that later nodes will ask for it in."""
        wanted: dict[Tensor, dict[Order, None]] = defaultdict(dict)
        for tensor in self.graph.outputs.values():
            wanted[tensor][tuple(range(tensor.rank))] = None
        for node in reversed(self.nodes):
            follows = bool(_reordered_inputs(node))
            for tensor in node.inputs:
                if isinstance(node.op, Transpose):
                    for order in wanted[node.output] or [tuple(range(tensor.rank))]:
                        wanted[tensor][tuple(node.op.permutation[axis] for axis in order)] = None
                elif not follows and not isinstance(node.op, Reshape):
                    wanted[tensor][tuple(range(tensor.rank))] = None
                elif (
                    follows
                    and tensor.rank == node.output.rank
                    and not isinstance(node.op, Reduce | ArgReduce)
                ):
                    wanted[tensor] |= wanted[node.output]
        return wanted

    def run(self) -> None:
        for node in self.nodes:
            depth = 1 + max((self.depths[tensor] for tensor in node.inputs), default=0)
            self.depths |= dict.fromkeys(node.outputs, depth)
            if (view := self._moved(node) or self._sunk(node)) is not None:
                self.views[node.output] = view
            elif any(tensor in self.views for tensor in node.inputs):
                if isinstance(node.op, MatMul):
                    self._reorder_weights(node)
                node.inputs = [self._tensor(tensor) for tensor in node.inputs]
        self.graph.outputs = {name: self._tensor(tensor) for name, tensor in self.graph.outputs.items()}

    def _view(self, tensor: Tensor) -> View:
        return self.views.get(tensor) or View.of(tensor)

    def _tensor(self, tensor: Tensor) -> Tensor:
        return self._build(self.views[tensor]) if tensor in self.views else tensor

    def _build(self, view: View) -> Tensor:
        if view not in self.built:
            with self.graph.adding_for(*view.origins):
                source = view.base
                if view.moves_data:
                    key = (source, view.runs())
                    source = self.built[key] = self.built.get(key) or view.rearranged(self.graph)
                self.built[view] = reshape(self.graph, source, view.shape)
        return self.built[view]

    def _moved(self, node: Node) -> View | None:
        if not isinstance(node.op, Transpose | Reshape) or 0 in node.output.shape:
            return None
        source = self._view(node.inputs[0])
        if isinstance(node.op, Transpose):
            view = source.transposed(node.op.permutation)
        elif (reshaped := source.reshaped(node.output.shape)) and len(reshaped.parts) <= limits.RANK:
            view = reshaped
        else:
            return dataclasses.replace(View.of(self._build(source), node.output.shape), origins=node.origins)
        return dataclasses.replace(view, origins=source.origins + node.origins)

    def _sunk(self, node: Node) -> View | None:
        """Run the node on its inputs' axes in a better order, if there is one."""
        inputs = _reordered_inputs(node)
        if not any(tensor in self.views for tensor in inputs) or 0 in node.output.shape:
            return None
        plain = tuple(range(node.output.rank))
        data = [tensor for tensor in inputs if not _is_weight(tensor)]
        # Among equals the deepest input wins, as that is the one whose producer can take this node in.
        leaders = sorted(
            (tensor for tensor in data if tensor.rank == len(plain)), key=lambda t: -self.depths[t]
        )
        if not leaders:
            return None
        stored = (self._view(tensor).layout for tensor in leaders)
        orders = dict.fromkeys([*stored, plain, *self.wanted[node.output]])
        order = min(orders, key=lambda order: self._cost(node, data, order))
        if order == plain:
            return None
        moved = [self._transposed(tensor, order, isinstance(node.op, Pointwise)) for tensor in inputs]
        with self.graph.adding_for(*node.origins):
            rest = map(self._tensor, node.inputs[len(inputs) :])
            result = self.graph.add(_reordered(node.op, order), *moved, *rest)
        return View.of(result).transposed(inverse(order))

    def _cost(self, node: Node, data: list[Tensor], order: Order) -> float:
        """How many elements have to be moved, before the node and after it, if it runs in this order."""
        last, op = len(order) - 1, node.op
        on_rows = (isinstance(op, Softmax) and op.axis == last) or (
            isinstance(op, Normalize) and op.axes == (last,)
        )
        if on_rows and order[-1] != last:
            return math.inf
        result = View.of(node.output, tuple(node.output.shape[axis] for axis in order)).transposed(
            inverse(order)
        )
        cost = _volume(node.output) * sum(
            result.transposed(other).moves_data for other in self.wanted[node.output]
        )
        for tensor in data:
            view = self._view(tensor).transposed(order)
            if view.moves_data and (view.base, view.runs()) not in self.built:
                cost += _volume(tensor)
        return cost

    def _transposed(self, tensor: Tensor, order: Order, broadcasts: bool) -> Tensor:
        if tensor.rank == 0:
            return tensor
        if tensor.value is None:
            return self._build(self._view(tensor).transposed(order))
        value = tensor.value.reshape((1,) * (len(order) - tensor.rank) + tensor.value.shape).transpose(order)
        while broadcasts and value.ndim and len(value) == 1:
            value = value[0]
        return self.graph.constant(value)

    def _reorder_weights(self, node: Node) -> None:
        """Where a flattened image meets constant weights, put the weights in the image's order."""
        left, weights = node.inputs[:2]
        view = self._view(left)
        rows = view.axes[-1]
        stored = dataclasses.replace(view, axes=(*view.axes[:-1], tuple(sorted(rows))))
        sizes = tuple(view.parts[part] for part in rows)
        fits = weights.rank == 2 and len(rows) < limits.RANK and all(isinstance(size, int) for size in sizes)
        if fits and view.moves_data and not stored.moves_data and _is_weight(self._view(weights).base):
            moved = View(self._tensor(weights), (*sizes, weights.shape[1]), (inverse(rows), (len(rows),)))
            node.inputs[:2] = self._build(stored), self._build(moved)

"""Moves transposes towards the outputs until they cancel, so that NCHW networks run with channels last.

A channels-first convolution or pool is read with transposes around it. Those between layers cancel:

    conv(to_nhwc(softmax(to_nchw(y), axis=1)))   ->   conv(softmax(y, axis=3))

The pass walks the graph once. It drops each transpose and reshape, and notes a `Rearrangement` of its input
instead. A node that works in any layout is added again for the order of axes that moves the least data, and
its result is noted as a rearrangement too. For any other node the transposes that are left are built.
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
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, Resampling, Reshape, Transpose, reshape
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import ArgReduce, Normalize, Reduce, Softmax
from weldnn.passes.layout.rearrangement import Order, Rearrangement, inverse
from weldnn.passes.rewriting import is_too_large_to_copy, operands


def sink_transposes(graph: Graph) -> None:
    _TransposeSinker(graph).run()


def _is_weight(tensor: Tensor) -> bool:
    return tensor.value is not None or (
        isinstance(tensor.op, Dequantize) and all(source.value is not None for source in operands(tensor))
    )


def _volume(tensor: Tensor) -> int:
    return math.prod(map(typical, tensor.shape))


def reordered_inputs(node: Node) -> list[Tensor]:
    """The leading inputs whose axes follow the output's, or none if the node needs its axes as they are."""
    op, rank = node.op, node.output.rank
    if isinstance(op, Pointwise | Concat):
        return node.inputs
    if op.per_axis_fields is None or node.inputs[0].rank != rank:
        return []
    return node.inputs[:1] if all(len(getattr(op, name)) == rank for name in op.per_axis_fields) else []


def reordered(op: Any, order: Order) -> BaseOperator:
    """The operator for inputs and an output that are all transposed by `order`."""
    if isinstance(op, Pointwise):
        return op
    changes: Any = {name: tuple(getattr(op, name)[axis] for axis in order) for name in op.per_axis_fields}
    if hasattr(op, "axis"):
        changes["axis"] = order.index(op.axis)
    if hasattr(op, "axes"):
        axes = [order.index(axis) for axis in op.axes]
        # A resize lists its sizes in the order of its axes.
        changes["axes"] = tuple(axes if isinstance(op, Resampling) else sorted(axes))
    return dataclasses.replace(op, **changes)


class _TransposeSinker:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.live_nodes()
        # For each old tensor, the pending transposes and reshapes that would give it.
        self.views: dict[Tensor, Rearrangement] = {}
        self.built: dict[Hashable, Tensor] = {}
        # The length of the longest path from an input to each tensor.
        self.depths: dict[Tensor, int] = {}
        self.wanted = self._wanted_orders()

    def _wanted_orders(self) -> dict[Tensor, dict[Order, None]]:
        """For each tensor, the orders that later nodes will ask for it in. Each dict is an ordered set."""
        wanted: dict[Tensor, dict[Order, None]] = defaultdict(dict)
        for tensor in self.graph.outputs.values():
            wanted[tensor][tuple(range(tensor.rank))] = None
        for node in reversed(self.nodes):
            takes_any_order = bool(reordered_inputs(node))
            # A reduction's result is small, so the order wanted of it says nothing about its input.
            passes_on = takes_any_order and not isinstance(node.op, Reduce | ArgReduce)
            for tensor in (each for each in node.inputs if each.value is None):
                if isinstance(node.op, Transpose):
                    for order in wanted[node.output] or [tuple(range(tensor.rank))]:
                        wanted[tensor][tuple(node.op.permutation[axis] for axis in order)] = None
                elif not takes_any_order and not isinstance(node.op, Reshape):
                    wanted[tensor][tuple(range(tensor.rank))] = None
                elif passes_on and tensor.rank == node.output.rank:
                    wanted[tensor] |= wanted[node.output]
        return wanted

    def run(self) -> None:
        for node in self.nodes:
            depth = 1 + max((self.depths.get(tensor, 0) for tensor in node.inputs), default=0)
            self.depths |= dict.fromkeys(node.outputs, depth)
            if (view := self._folded_into_view(node) or self._in_best_order(node)) is not None:
                self.views[node.output] = view
            elif any(tensor in self.views for tensor in node.inputs):
                if isinstance(node.op, MatMul):
                    self._reorder_weights(node)
                node.inputs = [self._materialized(tensor) for tensor in node.inputs]
        self.graph.outputs = {name: self._materialized(each) for name, each in self.graph.outputs.items()}
        self.graph.live_nodes(refresh=True)

    def _view(self, tensor: Tensor) -> Rearrangement:
        return self.views.get(tensor) or Rearrangement.of(tensor)

    def _materialized(self, tensor: Tensor) -> Tensor:
        return self._build(self.views[tensor]) if tensor in self.views else tensor

    def _build(self, view: Rearrangement) -> Tensor:
        if view not in self.built:
            with self.graph.adding_for(*view.origins):
                source = view.base
                if view.moves_data:
                    key = (source, view.merged_axes())
                    source = self.built[key] = self.built.get(key) or view.rearranged(self.graph)
                self.built[view] = reshape(self.graph, source, view.shape)
        return self.built[view]

    def _folded_into_view(self, node: Node) -> Rearrangement | None:
        """For a transpose or a reshape: its input's view, with this node applied to it."""
        if not isinstance(node.op, Transpose | Reshape) or 0 in node.output.shape:
            return None
        source = self._view(node.inputs[0])
        if isinstance(node.op, Transpose):
            view = source.transposed(node.op.permutation)
        elif (reshaped := source.reshaped(node.output.shape)) and len(reshaped.parts) <= limits.RANK:
            view = reshaped
        else:
            view = Rearrangement.of(self._build(source), node.output.shape)
            return dataclasses.replace(view, origins=node.origins)
        return dataclasses.replace(view, origins=source.origins + node.origins)

    def _in_best_order(self, node: Node) -> Rearrangement | None:
        """Run the node on its inputs' axes in a better order, if there is one."""
        inputs = reordered_inputs(node)
        if not any(tensor in self.views for tensor in inputs) or 0 in node.output.shape:
            return None
        plain = tuple(range(node.output.rank))
        data = [tensor for tensor in inputs if not _is_weight(tensor)]
        # At equal cost the deepest input's layout wins, as this node will fuse into that input's producer.
        full_rank = [tensor for tensor in data if tensor.rank == len(plain)]
        full_rank.sort(key=lambda tensor: -self.depths.get(tensor, 0))
        if not full_rank:
            return None
        stored = (self._view(tensor).layout for tensor in full_rank)
        orders = dict.fromkeys([*stored, plain, *self.wanted[node.output]])
        order = min(orders, key=lambda order: self._cost(node, data, order))
        if order == plain:
            return None
        moved = [self._transposed(tensor, order, isinstance(node.op, Pointwise)) for tensor in inputs]
        with self.graph.adding_for(*node.origins):
            rest = map(self._materialized, node.inputs[len(inputs) :])
            result = self.graph.add(reordered(node.op, order), *moved, *rest)
        return Rearrangement.of(result).transposed(inverse(order))

    def _cost(self, node: Node, data: list[Tensor], order: Order) -> float:
        """How many elements have to be moved, before the node and after it, if it runs in this order."""
        last, op = len(order) - 1, node.op
        on_rows = isinstance(op, Softmax) and op.axis == last
        # These are fast only along the last axis.
        if (on_rows or (isinstance(op, Normalize) and op.axes == (last,))) and order[-1] != last:
            return math.inf
        stored = Rearrangement.of(node.output, tuple(node.output.shape[axis] for axis in order))
        result = stored.transposed(inverse(order))
        wanted = self.wanted[node.output]
        cost = sum(_volume(node.output) for each in wanted if result.transposed(each).moves_data)
        for tensor in data:
            view = self._view(tensor).transposed(order)
            if view.moves_data and (view.base, view.merged_axes()) not in self.built:
                cost += _volume(tensor)
        return cost

    def _transposed(self, tensor: Tensor, order: Order, broadcasts: bool) -> Tensor:
        if tensor.rank == 0:
            return self._materialized(tensor)
        if tensor.value is None:
            return self._build(self._view(tensor).transposed(order))
        value = tensor.value.reshape((1,) * (len(order) - tensor.rank) + tensor.value.shape).transpose(order)
        # Leading axes of size 1 are dropped, so that a per-channel constant stays a vector.
        while broadcasts and value.ndim and len(value) == 1:
            value = value[0]
        return self.graph.constant(value)

    def _reorder_weights(self, node: Node) -> None:
        """For matmul(flatten(to_nchw(x)), w), permute the rows of a constant w and leave x as it is."""
        left, weights = node.inputs[:2]
        view = self._view(left)
        rows = view.axes[-1]
        stored = dataclasses.replace(view, axes=(*view.axes[:-1], tuple(sorted(rows))))
        sizes = tuple(view.parts[part] for part in rows)
        fits = weights.rank == 2 and len(rows) < limits.RANK and all(isinstance(size, int) for size in sizes)
        fits = fits and _is_weight(self._view(weights).base) and not is_too_large_to_copy(weights)
        if fits and view.moves_data and not stored.moves_data:
            split = (*sizes, weights.shape[1])
            moved = Rearrangement(self._materialized(weights), split, (inverse(rows), (len(rows),)))
            # Not through `_build`, whose table would keep the old weights alive.
            with self.graph.adding_for():
                weights = reshape(self.graph, moved.rearranged(self.graph), moved.shape)
            node.inputs[:2] = self._build(stored), weights

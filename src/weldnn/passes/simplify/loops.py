"""Moves out of a loop's body the work that need not be done trip by trip.

    for t: h = f(x[t] @ w + h @ u, exp(a))   ->   p = x @ w; e = exp(a); for t: h = f(p[t] + h @ u, e)

What is the same in every trip is computed once. A matmul on the row that a counter picks is done for all
rows at once, which reads its weights once and not once for each row.
"""

from __future__ import annotations

import dataclasses

from weldnn import limits
from weldnn.graph import Graph, Node, Operator, Pattern, Tensor
from weldnn.graph.copying import Copier
from weldnn.graph.symbols import node_symbols
from weldnn.ops.control import Loop
from weldnn.ops.elementwise import Elementwise, Where
from weldnn.ops.indexing import Gather
from weldnn.ops.loops import as_counter, counters
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Reshape, Transpose, reshape, transpose
from weldnn.ops.quantization import Dequantize, Quantize


def hoist(graph: Graph) -> None:
    for node in graph.live_nodes():
        if isinstance(node.op, Loop):
            hoist(node.op.body)
            with graph.adding_for(*node.origins):
                _Hoisting(graph, node, node.op).run()


class _Hoisting:
    def __init__(self, graph: Graph, node: Node, loop: Loop) -> None:
        self._graph, self._node, self._loop, self._body = graph, node, loop, loop.body
        inputs = list(loop.body.inputs.values())
        # Copies what is the same in every trip.
        self._outside = Copier(graph)
        self._outside.tensors = {
            own: outer
            for own, outer in list(zip(inputs, node.inputs))[2 + loop.carried :]
            if own.shape == outer.shape
        }
        self._invariant = set(self._outside.tensors)
        self._counters = counters(graph, loop.body, loop.carried, node.inputs[2:])
        # For each tensor that is made from one row of an invariant tensor: the gather that picks the row.
        self._rows: dict[Tensor, Node] = {}
        self._all_rows: dict[Tensor, Tensor] = {}
        self._local_sizes = set(loop.body.measured).union(
            size for tensor in inputs[2 : 2 + loop.carried] for size in tensor.shape
        ) - {size for tensor in node.inputs for size in tensor.shape}

    def run(self) -> None:
        nodes = self._body.prune()
        for node in nodes:
            self._classify(node)
        moved = [node.output for node in nodes if self._is_worth_moving(node)]
        if not moved:
            return
        body = Graph()
        body.assumptions.update(self._body.assumptions)
        copy = Copier(body).with_inputs(self._body.inputs.values())
        operands = []
        for tensor in moved:
            operands.append(self._for_all_rows(tensor) if tensor in self._rows else self._outside(tensor))
            given = body.input(f"hoisted {len(body.inputs)}", operands[-1].shape, tensor.dtype)
            if gather := self._rows.get(tensor):
                with body.adding_for(*gather.origins):
                    index = reshape(body, copy(gather.inputs[1]), ())
                    given = body.add(Gather(0, from_end=gather.output.op.from_end), given, index)
            copy.tensors[tensor] = given
        copy.finish(self._body.outputs.values(), self._body.measured.values())
        loop = dataclasses.replace(self._loop, body=body)
        for old, new in zip(self._node.outputs, self._graph.add_all(loop, *self._node.inputs, *operands)):
            self._graph.replace(old, new)

    def _is_invariant(self, tensor: Tensor) -> bool:
        return tensor.value is not None or tensor in self._invariant

    def _classify(self, node: Node) -> None:
        op, varying = node.op, [tensor for tensor in node.inputs if not self._is_invariant(tensor)]
        if not isinstance(op, Operator) or not self._local_sizes.isdisjoint(node_symbols([node])):
            return
        if not varying:
            # An index from the data may be out of range where the loop makes no trip.
            if op.pattern is not Pattern.SAMPLING:
                self._invariant.add(node.output)
        elif isinstance(op, Gather) and varying == node.inputs[1:]:
            if not op.batch_axes and as_counter(varying[0], self._counters):
                self._rows[node.output] = node
        elif len(set(varying)) == 1 and varying[0] in self._rows and self._keeps_rows(node, varying[0]):
            self._rows[node.output] = self._rows[varying[0]]

    @staticmethod
    def _keeps_rows(node: Node, row: Tensor) -> bool:
        """Whether the node can take all rows at once, on a new first axis."""
        if isinstance(node.op, MatMul):
            return row is node.inputs[0] and row not in node.inputs[1:] and node.inputs[1].rank == 2
        if isinstance(node.op, Quantize | Dequantize | Elementwise | Where):
            return row.rank == node.output.rank < limits.RANK
        return isinstance(node.op, Reshape | Transpose) and node.output.rank < limits.RANK

    def _is_worth_moving(self, node: Node) -> bool:
        """Whether this is the last node of real work that can move.

        What only follows it fuses in the body.
        """
        tensor = node.output
        movable = self._invariant if tensor in self._invariant else self._rows
        if (
            tensor not in movable
            or _is_cheap(node)
            or (movable is self._rows and not self._has_matmul(tensor))
        ):
            return False
        stack = [tensor]
        while stack:
            last = stack.pop()
            if last in self._body.outputs.values() or any(u.output not in movable for u in last.consumers):
                return True
            stack += [user.output for user in last.consumers if _is_cheap(user)]
        return False

    def _has_matmul(self, tensor: Tensor) -> bool:
        node = tensor.producer
        assert node is not None
        sources = dict.fromkeys(source for source in node.inputs if source in self._rows)
        return isinstance(node.op, MatMul) or any(map(self._has_matmul, sources))

    def _for_all_rows(self, tensor: Tensor) -> Tensor:
        """The value that the tensor would have for each row, along a new first axis."""
        if tensor not in self._rows:
            return self._outside(tensor)
        if tensor not in self._all_rows:
            graph, node = self._graph, tensor.producer
            assert node is not None
            op = node.op
            inputs = [
                self._for_all_rows(each) for each in node.inputs[: 1 if isinstance(op, Gather) else None]
            ]
            with graph.adding_for(*node.origins):
                if isinstance(op, Gather):
                    others = (axis for axis in range(inputs[0].rank) if axis != op.axis)
                    result = transpose(graph, inputs[0], (op.axis, *others))
                elif isinstance(op, Transpose):
                    result = transpose(graph, inputs[0], (0, *(axis + 1 for axis in op.permutation)))
                else:
                    result = inputs[0] if isinstance(op, Reshape) else graph.add(op, *inputs)
                self._all_rows[tensor] = reshape(graph, result, (result.shape[0], *tensor.shape))
        return self._all_rows[tensor]


def _is_cheap(node: Node) -> bool:
    """Whether a kernel can do this as it reads. A dequantisation must also stay with its layer."""
    is_movement = getattr(node.op, "pattern", None) in (Pattern.RESHAPE, Pattern.MOVEMENT)
    return is_movement or isinstance(node.op, Dequantize | Gather)

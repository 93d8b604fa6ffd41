"""Copies nodes from one graph into another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from weldnn.graph.graph import Graph
from weldnn.graph.operator import Literal
from weldnn.graph.tensor import Node, Tensor


def is_known(tensor: Tensor) -> bool:
    """Whether constants and free dimensions alone give this tensor, so that any graph can have it."""
    return tensor.value is not None or isinstance(tensor.op, Literal)


class Copier:
    """`tensors` has the stand-in for each tensor of the other graph. Work on constants is folded anew."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors: dict[Tensor, Tensor] = {}

    def with_inputs(self, tensors: Iterable[Tensor]) -> Copier:
        for tensor in tensors:
            self.tensors[tensor] = self.graph.input(
                f"input {len(self.graph.inputs)}", tensor.shape, tensor.dtype
            )
        return self

    def __call__(self, tensor: Tensor) -> Tensor:
        """The stand-in for a tensor. The nodes that lead to it are copied if need be."""
        stack = [tensor]
        while stack:
            last, node = stack[-1], stack[-1].producer
            if last in self.tensors:
                stack.pop()
            elif node is None:
                assert last.value is not None, f"{last} has no stand-in"
                self.tensors[last] = self.graph.constant(last.value, name=last.name)
            elif missing := [source for source in node.inputs if source not in self.tensors]:
                stack += missing
            else:
                self.add(node, [self.tensors[source] for source in node.inputs])
        return self.tensors[tensor]

    def add(self, node: Node, inputs: Sequence[Tensor]) -> None:
        with self.graph.adding_for(*node.origins):
            self.tensors.update(zip(node.outputs, self.graph.add_all(node.op, *inputs)))

    def finish(self, outputs: Iterable[Tensor], measured: Iterable[Tensor]) -> None:
        """Give the graph these outputs, after the tensors that measure sizes."""
        for tensor in measured:
            self(tensor)
        self.graph.outputs = {f"output {place}": self(tensor) for place, tensor in enumerate(outputs)}

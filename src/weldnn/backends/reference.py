"""The reference backend: each operator's own definition, evaluated by NumPy one node at a time."""

from __future__ import annotations

import collections
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.backends.base import Artifact, Backend, Executable, KernelReport
from weldnn.expr import Expr
from weldnn.graph import Graph, Node, Tensor
from weldnn.graph.evaluation import evaluate_node


def evaluate_into(values: dict[Tensor, np.ndarray], node: Node, sizes: Mapping[str, int]) -> None:
    """Add a node's results to the values computed so far."""
    arrays = [values[tensor] if tensor.value is None else tensor.value for tensor in node.inputs]
    values.update(zip(node.outputs, evaluate_node(node, arrays, sizes)))


class ReferenceExecutable(Executable):
    def __init__(self, graph: Graph, symbols: Sequence[Expr]) -> None:
        self._graph = graph
        self._nodes = graph.nodes()
        self._names = [symbol.data.name for symbol in symbols]
        last_reader = {tensor: node for node in self._nodes for tensor in node.inputs if tensor.value is None}
        for tensor in graph.outputs.values():
            last_reader.pop(tensor, None)
        self._spent: dict[Node, list[Tensor]] = collections.defaultdict(list)
        for tensor, node in last_reader.items():
            self._spent[node].append(tensor)

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        self.profile(arrays, sizes)

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        values = dict(zip(self._graph.inputs.values(), arrays))
        named_sizes = dict(zip(self._names, sizes))
        seconds = []
        for node in self._nodes:
            start = time.perf_counter()
            evaluate_into(values, node, named_sizes)
            seconds.append(time.perf_counter() - start)
            for tensor in self._spent.get(node, ()):
                del values[tensor]
        for tensor, array in zip(self._graph.outputs.values(), arrays[len(self._graph.inputs) :]):
            array[...] = values[tensor]
        return seconds


@dataclass(kw_only=True)
class LiveArtifact(Artifact):
    """For a backend that is not `cached`, and so has nothing to store."""

    executable: Executable


class ReferenceBackend(Backend):
    cached = False
    # So that it rounds activations as the backends that it judges do.
    fused_operators = ("WeightOnlyMatMul",)

    @property
    def device(self) -> str:
        return f"NumPy {np.__version__}"

    def compile(self, graph: Graph, symbols: Sequence[Expr]) -> tuple[Artifact, list[KernelReport]]:
        reports = [
            KernelReport("numpy", [node], node.outputs, "this backend does not fuse")
            for node in graph.nodes()
        ]
        return LiveArtifact({}, executable=ReferenceExecutable(graph, symbols)), reports

    def load(self, artifact: Artifact) -> Executable:
        assert isinstance(artifact, LiveArtifact)
        return artifact.executable

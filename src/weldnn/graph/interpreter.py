"""Runs a whole graph in NumPy, control flow included, and keeps the value of every tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from weldnn.expr import Expr
from weldnn.expr.evaluate import Evaluator
from weldnn.graph.evaluation import evaluate_node
from weldnn.graph.graph import Graph
from weldnn.graph.operator import HostOperator
from weldnn.graph.tensor import Node, Tensor


class GraphEvaluator:
    """One graph on one set of inputs. After the graph is edited, `run` computes only what has changed.

    `outer_sizes` has the free dimensions of the graphs around a subgraph.
    """

    def __init__(self, graph: Graph, inputs: Sequence[np.ndarray], outer_sizes: Mapping[str, int]) -> None:
        self.graph, self.inputs, self.outer_sizes = graph, inputs, outer_sizes
        self.values: dict[Tensor, np.ndarray] = {}
        # Each subgraph that ran, with the inputs of its first call.
        self.subgraphs: dict[Graph, GraphEvaluator] = {}
        self._sizes = dict(outer_sizes)
        self._keep(list(graph.inputs.values()), inputs)
        self._results: dict[Node, tuple[list[np.ndarray], Sequence[np.ndarray]]] = {}

    def run(
        self, adjust: Callable[[Tensor, np.ndarray], np.ndarray] = lambda _, value: value
    ) -> list[np.ndarray]:
        """The outputs. `adjust` sees each result, and may give another value for its readers to take."""
        earlier, self._results = self._results, {}
        self.values = dict(zip(self.graph.inputs.values(), self.inputs))
        for node in self.graph.nodes():
            arrays = list(map(self.value, node.inputs))
            before, results = earlier.pop(node, ([], None))
            if results is None or list(map(id, before)) != list(map(id, arrays)):
                results = self._evaluate(node, arrays)
            self._results[node] = arrays, results
            self._keep(node.outputs, list(map(adjust, node.outputs, results)))
        return list(map(self.value, self.graph.outputs.values()))

    def value(self, tensor: Tensor) -> np.ndarray:
        return self.values[tensor] if tensor.value is None else tensor.value

    def _keep(self, tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
        self.values.update(zip(tensors, arrays))
        for tensor, array in zip(tensors, arrays):
            for size, length in zip(tensor.shape, array.shape):
                if isinstance(size, Expr) and size.op == "symbol":
                    self._sizes[size.data.name] = length

    def _evaluate(self, node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        op = node.op
        if not isinstance(op, HostOperator):
            return evaluate_node(node, arrays, self._sizes)
        with np.errstate(all="ignore"):
            found = op.drive(self._call, *arrays) if hasattr(op, "drive") else op.run(*arrays)
        results = [np.asarray(result, tensor.dtype.numpy) for result, tensor in zip(found, node.outputs)]
        # A loop that ran no iteration leaves out the results that it would have stacked.
        for tensor in node.outputs[len(results) :]:
            size_of = Evaluator({}.__getitem__, self._sizes).size
            results.append(np.empty((0, *map(size_of, tensor.shape[1:])), tensor.dtype.numpy))
        return results

    def _call(self, subgraph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inner = GraphEvaluator(subgraph, inputs, dict(self._sizes))
        self.subgraphs.setdefault(subgraph, inner)
        return inner.run()

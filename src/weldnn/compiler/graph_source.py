"""A graph in memory as the source of a model."""

from __future__ import annotations

import dataclasses

from weldnn.errors import InputError
from weldnn.expr import Dim, Expr
from weldnn.formats.request import ModelFile, ReadRequest
from weldnn.graph import Graph, Tensor, cases, require
from weldnn.interface import Interface, QuantizationInfo, TensorInfo
from weldnn.plan.symbols import pinned_copy
from weldnn.runtime.sources import Source


class GraphSource(Source):
    """Each reading is a copy, since passes change the graph that they get."""

    def __init__(self, graph: Graph, interface: Interface | None = None) -> None:
        # The caller may go on adding to the graph.
        self._graph = pinned_copy(graph, {})
        hidden = {name for state in graph.states for name in (state.input, state.output)}
        inputs, outputs = (
            tuple(tensor_info(name, tensor) for name, tensor in tensors.items() if name not in hidden)
            for tensors in (graph.inputs, graph.outputs)
        )
        self._interface = interface or Interface("network", inputs, outputs)

    def read(self, request: ReadRequest) -> ModelFile:
        sizes: dict[Expr, Dim] = {}
        for name, shape in request.shapes.items():
            for size, given in zip(self._graph.inputs[name].shape, shape):
                if isinstance(size, Expr) and given is not None and sizes.setdefault(size, given) != given:
                    raise InputError(
                        f"dimension {str(size)!r} is {given} in {name!r}, but {sizes[size]} elsewhere"
                    )
        free: dict[Expr, Dim] = {}
        for name, tensor in self._graph.inputs.items():
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, Expr) and size.op == "symbol" and size not in sizes:
                    own = cases.input_size(name, axis, tensor.rank, size.data.name)
                    require(free.setdefault(size, own) == own, f"the axes named {str(size)!r} differ in size")
        graph, interface = pinned_copy(self._graph, sizes | free), self.describe(request)
        kept = [*(info.name for info in interface.outputs), *(state.output for state in graph.states)]
        graph.outputs = {name: graph.outputs[name] for name in kept}
        return ModelFile(graph, interface)

    def describe(self, request: ReadRequest) -> Interface:
        infos = {info.name: info for info in self._interface.outputs}
        chosen = tuple(infos[name] for name in request.chosen_outputs(infos))
        return dataclasses.replace(self._interface, outputs=chosen)


def tensor_info(name: str, tensor: Tensor, quantization: QuantizationInfo | None = None) -> TensorInfo:
    shape = tuple(
        size if isinstance(size, int) else size.data.name if size.op == "symbol" else None
        for size in tensor.shape
    )
    return TensorInfo(name, shape, tensor.dtype.numpy, quantization)

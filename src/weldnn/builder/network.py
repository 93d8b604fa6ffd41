"""The network: every family of layers, and the steps from there to a model."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from weldnn.backends.registry import open_backend
from weldnn.builder import pickling
from weldnn.builder.elementwise import ElementwiseLayers
from weldnn.builder.images import ImageLayers
from weldnn.builder.movement import MovementLayers
from weldnn.builder.recurrent import RecurrentLayers
from weldnn.builder.reductions import ReductionLayers
from weldnn.builder.values import Value
from weldnn.builder.weighted import WeightedLayers
from weldnn.compiler.graph_source import GraphSource, tensor_info
from weldnn.errors import InvalidModelError
from weldnn.graph import Graph, HostOperator
from weldnn.graph.blocks import blocks
from weldnn.interface import Interface, TensorInfo
from weldnn.plan.symbols import pinned_copy
from weldnn.runtime.loading import load_source
from weldnn.runtime.model import Model
from weldnn.runtime.options import LoadOptions

pickling.register()


@dataclass(frozen=True)
class Verdict:
    """Whether a backend takes a layer. `reason` says why not."""

    layer: str
    reason: str | None = None

    @property
    def accepted(self) -> bool:
        return self.reason is None


class Network(
    WeightedLayers, ImageLayers, ElementwiseLayers, ReductionLayers, MovementLayers, RecurrentLayers
):
    """Builds a model layer by layer. `layout` says where images and weights have their channels.

        net = weldnn.Network()
        x = net.input("image", ("batch", 32, 32, 3))
        net.output("features", net.conv2d(x, weights, bias, padding="same", activation="relu"))
        model = net.compile()

    Each method infers the shape of its result, and raises `InvalidModelError` at once for a bad argument.
    """

    def compile(self, backends: Sequence[str] | str | None = None, **options: Any) -> Model:
        """A model of the outputs so far, with the options of `weldnn.load`. More layers may follow."""
        source = source_of(self)
        source.digest = _digest(self._finished(), source.interface())
        return load_source(source, LoadOptions(backends, **options))

    def validate(self, backend: str, **options: Any) -> list[Verdict]:
        """For each layer that the outputs need, whether `backend` takes it and why not. Nothing is compiled.

        The options are those of `weldnn.load`. Host layers, such as `top_k`, suit any backend.
        """
        from weldnn.passes import optimize

        device = open_backend(backend, LoadOptions([backend], **options).for_backends())
        graph = self._finished()
        reasons: dict[str, str | None] = {origin: None for node in graph.nodes() for origin in node.origins}
        # A backend sees nodes as the passes leave them, with quantised layers turned into integer work.
        graph, chosen = pinned_copy(graph, {}), device.options
        optimize(
            graph,
            rounding=chosen.rounding,
            precision=chosen.precision,
            signed_activations=device.signed_activations,
            stores_halves=device.stores_halves,
            fused_operators=device.fused_operators,
        )
        for node in graph.prune():
            if not isinstance(node.op, HostOperator) and (reason := device.refusal(node)):
                reasons |= dict.fromkeys(node.origins or (node.op.name,), reason)
        return [Verdict(name, reason) for name, reason in reasons.items()]

    def __str__(self) -> str:
        return str(self._snapshot())

    def _snapshot(self) -> Graph:
        graph = copy.copy(self._graph)
        graph.outputs = {name: value.tensor for name, value in self._outputs.items()}
        return graph

    def _finished(self) -> Graph:
        if not self._outputs:
            raise InvalidModelError("the network has no outputs, wanted at least one call of `output`")
        return self._snapshot()


def source_of(network: Network) -> GraphSource:
    """The layers that the network's outputs need so far."""
    interface = Interface("network", _described(network._inputs), _described(network._outputs))
    return GraphSource(network._finished(), interface)


def _described(values: dict[str, Value]) -> tuple[TensorInfo, ...]:
    return tuple(tensor_info(name, value.tensor, value.quantization) for name, value in values.items())


def _digest(graph: Graph, interface: Interface) -> str:
    """The cache key: a hash of the layers, their names and their weights."""
    nodes = graph.nodes()
    structure = str(graph), interface, graph.assumptions, [node.origins for node in nodes]
    digest = xxhash.xxh3_128(ascii(structure).encode())
    for tensor in (*(tensor for node in nodes for tensor in node.inputs), *graph.outputs.values()):
        if tensor.value is not None:
            digest.update(str(tensor.type).encode())
            for block in blocks(tensor.value.shape):
                digest.update(tensor.value[block].tobytes())
    return digest.hexdigest()

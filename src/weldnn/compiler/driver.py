"""From a graph to a module's program: passes, placement, and each backend's own compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from weldnn import limits, passes, settings
from weldnn.backends.base import Artifact, Backend, KernelReport
from weldnn.compiler.journal import Journal
from weldnn.errors import NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import DType, Expr, symbol
from weldnn.graph import Graph, HostOperator, Tensor
from weldnn.graph.symbols import node_symbols, symbols_in
from weldnn.module import records
from weldnn.module.artifact import LazyBlob
from weldnn.ops.control import ControlFlow
from weldnn.passes import is_quantized
from weldnn.plan.placement import HOST, Part, Placement, place, segment_graph
from weldnn.plan.symbols import Conditions, formulas_of


class Compiler:
    """Gathers the artifacts of one model, subgraphs included. The first holds the constants of the host."""

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._options = next(iter(backends.values())).options
        self._journal = Journal()
        self.artifacts = [Artifact({})]
        self.appends: list[records.Append] = []

    def constant(self, array: np.ndarray) -> records.Constant:
        blobs = self.artifacts[0].blobs
        blobs[name := str(len(blobs))] = LazyBlob(array.nbytes, lambda: [array])
        return records.Constant(name, array.dtype, array.shape)

    def program(
        self, graph: Graph, given: Collection[Expr] = (), feedback: Mapping[str, str] | None = None
    ) -> records.Program:
        """Compile a graph, which this changes. `given` has free dimensions that the caller will supply.

        `feedback` has the input that each output feeds. Its caches get their records in `appends`.
        """
        self.optimize(graph)
        if feedback and next(iter(self._backends.values())).appends_in_place:
            from weldnn.compiler.appending import append_in_place

            self.appends = append_in_place(graph, feedback, given)
            given = [*given, *(symbol(each.protected, 0) for each in self.appends)]
        # States come last, after any buffers that were added.
        for state in graph.states:
            graph.inputs[state.input] = graph.inputs.pop(state.input)
            graph.outputs[state.output] = graph.outputs.pop(state.output)
        return self._program(graph, given)

    def _program(self, graph: Graph, outer: Collection[Expr]) -> records.Program:
        """`outer` has the free dimensions of the graphs around it."""
        placement = place(graph, self._backends)
        inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
        slots = {tensor: slot for slot, tensor in enumerate(inputs)}
        known = {*outer, *_plain_symbols(inputs)}
        if not known.issuperset(symbols_in([tensor.shape for tensor in inputs])):
            raise NeedsStaticShapes("an input has a size that is computed from free dimensions")
        waiting = Conditions.of(graph)
        conditions = _encoded(waiting.take(known))

        def numbered(tensors: Sequence[Tensor]) -> list[int]:
            return [slots.setdefault(tensor, len(slots)) for tensor in tensors]

        common: tuple[list[int], list[int], list[int], records.Types, records.Report]
        steps: list[records.Segment | records.HostCall] = []
        for part in placement.parts:
            if part.backend == HOST:
                (node,) = part.nodes
                kernel = KernelReport("numpy", part.nodes, node.outputs, "it runs on the host")
                report = self._journal.report(part, [kernel], placement)
                operator = self._field(node.op, known)
                known.update(_plain_symbols(node.outputs))
                common = numbered(node.inputs), numbered(node.outputs), [], _types(node.outputs), report
                steps.append(records.HostCall(*common, operator, _encoded(waiting.take(known))))
            else:
                taken, given = _border(part, outputs)
                # A program of one segment can then be called without any shuffling of arrays.
                taken = inputs if len(placement.parts) == 1 else taken
                measured = {size: t for size, t in graph.measured.items() if t.producer in part.nodes}
                segment = segment_graph(part.nodes, taken, given, measured)
                # It checks by itself what it assumes of the sizes that it measures.
                segment.assumptions = waiting.take(known.union(measured))
                self._journal.equate(list(segment.inputs.values()), taken)
                report, symbols = self._segment(part, segment, known, placement, graph.assumptions)
                self._journal.equate(given, list(segment.outputs.values()))
                known.update(measured)
                common = numbered(taken), numbered(given), [], _types(given), report
                measured_outputs = [at for at, t in enumerate(given) if measured.keys() & symbols_in(t.shape)]
                steps.append(
                    records.Segment(
                        *common,
                        len(self.artifacts) - 1,
                        symbols,
                        has_host_operators=any(isinstance(node.op, HostOperator) for node in part.nodes),
                        gives_sizes=bool(measured_outputs or (measured and len(placement.parts) > 1)),
                        measured_outputs=measured_outputs,
                    )
                )
        results = numbered(outputs)
        last_use = {slot: step for step in steps for slot in step.inputs + step.outputs}
        for slot in last_use.keys() - set(results):
            last_use[slot].spent.append(slot)
        constants = {slot: self.constant(t.value) for t, slot in slots.items() if t.value is not None}
        return records.Program(
            list(graph.inputs), list(graph.outputs), _types(inputs), conditions, constants, steps, results
        )

    def optimize(self, graph: Graph, depth: int = 0) -> None:
        """Run the passes on a graph and its subgraphs."""
        if depth > limits.SUBGRAPH_DEPTH:
            raise UnsupportedModelError(
                f"subgraphs are nested deeper than the limit of {limits.SUBGRAPH_DEPTH}"
            )
        self._dump("read", graph)
        # The reference judges the other backends, so it runs the graph as the file wrote it. Only the
        # integer forms of quantised layers, and a reduced precision, are part of what a graph means.
        options, first = self._options, next(iter(self._backends.values()))
        if list(self._backends) != ["reference"] or is_quantized(graph) or options.precision != "float32":
            passes.optimize(
                graph,
                rounding=options.rounding,
                precision=options.precision,
                signed_activations=first.signed_activations,
                stores_halves=first.stores_halves,
                fused_operators=first.fused_operators,
                is_subgraph=depth > 0,
            )
        self._dump("optimized", graph)
        for node in graph.nodes():
            for subgraph in node.op.subgraphs if isinstance(node.op, ControlFlow) else ():
                self.optimize(subgraph, depth + 1)

    def _dump(self, stage: str, graph: Graph) -> None:
        if settings.dump_folder():
            settings.dump(f"graph{len(self.artifacts)}.{stage}.txt", str(graph))

    def _segment(
        self,
        part: Part,
        graph: Graph,
        known: set[Expr],
        placement: Placement,
        assumptions: Mapping[Expr, str],
    ) -> tuple[records.Report, list[str]]:
        """Add the artifact of one backend's part. Gives its report, and the free dimensions it takes."""
        shapes = [tensor.shape for tensor in graph.inputs.values()]
        used = symbols_in([shapes, node_symbols(part.nodes), list(graph.assumptions)])
        symbols = [size for size in used if size in known]
        if len(symbols) < len(used) and not any(isinstance(node.op, HostOperator) for node in part.nodes):
            raise NeedsStaticShapes("a free dimension belongs to no input")
        graph.assumptions |= Conditions(assumptions).take(set(symbols))
        artifact, kernels = self._backends[part.backend].compile(graph, symbols)
        report = self._journal.report(part, kernels, placement)
        self.artifacts.append(artifact)
        return report, [size.data.name for size in symbols]

    def _field(self, value: Any, known: set[Expr]) -> Any:
        """The record of a host operator, or of one of its fields."""
        if isinstance(value, Graph):
            return self._program(value, known)
        if isinstance(value, tuple | list):
            return records.Sequence([self._field(part, known) for part in value])
        if isinstance(value, np.ndarray):
            return self.constant(value)
        if isinstance(value, DType):
            return records.ElementType(value.numpy)
        if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value))
            fields = {name: self._field(getattr(value, name), known) for name in names}
            return records.Instance(type(value).__module__, type(value).__name__, fields)
        if isinstance(value, Expr):
            return int(value)
        return value.item() if isinstance(value, np.generic) else value


def _types(tensors: Sequence[Tensor]) -> records.Types:
    return records.Types(
        [tensor.dtype.numpy for tensor in tensors],
        [tensor.rank for tensor in tensors],
        formulas_of([size for tensor in tensors for size in tensor.shape]),
        [
            records.FreeAxis(place, axis, size.data.name, size.data.minimum)
            for place, tensor in enumerate(tensors)
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, Expr) and size.op == "symbol"
        ],
    )


def _plain_symbols(tensors: Sequence[Tensor]) -> list[Expr]:
    """The free dimensions that can be read off these tensors' shapes."""
    return [size for t in tensors for size in t.shape if isinstance(size, Expr) and size.op == "symbol"]


def _border(part: Part, outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that enter a segment and those that leave it, the graph's outputs first."""
    inside = set(part.nodes)
    taken = [t for node in part.nodes for t in node.inputs if t.value is None and t.producer not in inside]
    given = [tensor for tensor in outputs if tensor.producer in inside]
    given += [t for node in part.nodes for t in node.outputs if not inside.issuperset(t.consumers)]
    return list(dict.fromkeys(taken)), list(dict.fromkeys(given))


def _encoded(messages: Mapping[Expr, str]) -> records.Conditions:
    return records.Conditions(formulas_of(list(messages)), list(messages.values()))

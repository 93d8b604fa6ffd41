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
from weldnn.expr import BOOL, DType, Expr, as_expr
from weldnn.graph import Graph, Tensor
from weldnn.module import records
from weldnn.module.artifact import LazyBlob
from weldnn.passes import is_quantized
from weldnn.plan.placement import HOST, Part, Placement, place, segment_graph
from weldnn.plan.symbols import formulas_of, node_symbols, symbols_in


class Compiler:
    """Gathers the artifacts of one model, subgraphs included. The first holds the constants of the host."""

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._options = next(iter(backends.values())).options
        self._journal = Journal()
        self.artifacts = [Artifact({})]

    def constant(self, array: np.ndarray) -> records.Constant:
        blobs = self.artifacts[0].blobs
        blobs[name := str(len(blobs))] = LazyBlob(array.nbytes, lambda: [array])
        return records.Constant(name, array.dtype, array.shape)

    def program(self, graph: Graph, outer: Collection[Expr] = (), depth: int = 0) -> records.Program:
        """Compile a graph, which this changes. `outer` has the free dimensions of the graphs around it."""
        placement = self._prepare(graph, depth)
        inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
        slots = {tensor: slot for slot, tensor in enumerate(inputs)}
        known = {*outer, *_plain_symbols(inputs)}
        if not known.issuperset(symbols_in([tensor.shape for tensor in inputs])):
            raise NeedsStaticShapes("an input has a size that is computed from free dimensions")
        waiting = _assumptions(graph)
        conditions = _take_conditions(waiting, known)

        def numbered(tensors: Sequence[Tensor]) -> list[int]:
            return [slots.setdefault(tensor, len(slots)) for tensor in tensors]

        common: tuple[list[int], list[int], list[int], records.Types, records.Report]
        steps: list[records.Segment | records.HostCall] = []
        for part in placement.parts:
            if part.backend == HOST:
                (node,) = part.nodes
                kernel = KernelReport("numpy", part.nodes, node.outputs, "it runs on the host")
                report = self._journal.report(part, [kernel], placement)
                operator = self._field(node.op, known, depth)
                known.update(_plain_symbols(node.outputs))
                common = numbered(node.inputs), numbered(node.outputs), [], _types(node.outputs), report
                steps.append(records.HostCall(*common, operator, _take_conditions(waiting, known)))
            else:
                taken, given = _border(part, outputs)
                # A program of one segment can then be called without any shuffling of arrays.
                taken = inputs if len(placement.parts) == 1 else taken
                report, symbols = self._segment(part, taken, given, known, placement, graph.assumptions)
                common = numbered(taken), numbered(given), [], _types(given), report
                steps.append(records.Segment(*common, len(self.artifacts) - 1, symbols))
        results = numbered(outputs)
        last_use = {slot: step for step in steps for slot in step.inputs + step.outputs}
        for slot in last_use.keys() - set(results):
            last_use[slot].spent.append(slot)
        constants = {slot: self.constant(t.value) for t, slot in slots.items() if t.value is not None}
        return records.Program(
            list(graph.inputs), list(graph.outputs), _types(inputs), conditions, constants, steps, results
        )

    def _prepare(self, graph: Graph, depth: int) -> Placement:
        if depth > limits.SUBGRAPH_DEPTH:
            raise UnsupportedModelError(
                f"subgraphs are nested deeper than the limit of {limits.SUBGRAPH_DEPTH}"
            )
        self._dump("read", graph)
        # The reference judges the other backends, so it runs the graph as the file wrote it. Only the
        # integer forms of quantised layers, and a reduced precision, are part of what a graph means.
        options = self._options
        if list(self._backends) != ["reference"] or is_quantized(graph) or options.precision != "float32":
            passes.optimize(
                graph,
                rounding=options.rounding,
                precision=options.precision,
                signed_activations=next(iter(self._backends.values())).signed_activations,
                is_subgraph=depth > 0,
            )
        self._dump("optimized", graph)
        return place(graph, self._backends)

    def _dump(self, stage: str, graph: Graph) -> None:
        if settings.dump_folder():
            settings.dump(f"graph{len(self.artifacts)}.{stage}.txt", str(graph))

    def _segment(
        self,
        part: Part,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        known: set[Expr],
        placement: Placement,
        assumptions: Mapping[Expr, str],
    ) -> tuple[records.Report, list[str]]:
        """Add the artifact of one backend's part, and give its report and its free dimensions."""
        symbols = symbols_in([[tensor.shape for tensor in inputs], node_symbols(part.nodes)])
        if not known.issuperset(symbols):
            raise NeedsStaticShapes("a free dimension belongs to no input")
        graph = segment_graph(part.nodes, inputs, outputs)
        graph.assumptions = {
            test: text for test, text in assumptions.items() if {*symbols_in(test)} <= {*symbols}
        }
        self._journal.equate(list(graph.inputs.values()), inputs)
        artifact, kernels = self._backends[part.backend].compile(graph, symbols)
        report = self._journal.report(part, kernels, placement)
        self._journal.equate(outputs, list(graph.outputs.values()))
        self.artifacts.append(artifact)
        return report, [size.data.name for size in symbols]

    def _field(self, value: Any, known: set[Expr], depth: int) -> Any:
        """The record of a host operator, or of one of its fields."""
        if isinstance(value, Graph):
            return self.program(value, known, depth + 1)
        if isinstance(value, tuple | list):
            return records.Sequence([self._field(part, known, depth) for part in value])
        if isinstance(value, np.ndarray):
            return self.constant(value)
        if isinstance(value, DType):
            return records.ElementType(value.numpy)
        if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value))
            fields = {name: self._field(getattr(value, name), known, depth) for name in names}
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


def _assumptions(graph: Graph) -> list[tuple[Expr, str, set[Expr]]]:
    """Each condition with its message and its symbols, the limit on tensors of free size among them."""
    tensors = (*graph.inputs.values(), *(tensor for node in graph.nodes() for tensor in node.outputs))
    too_large = f"a tensor would be over the limit of {limits.TENSOR_ELEMENTS} elements"
    sizes = dict.fromkeys(tensor.type.size for tensor in tensors)
    conditions = graph.assumptions | {
        as_expr(size <= limits.TENSOR_ELEMENTS, BOOL): too_large for size in sizes
    }
    return [(test, text, set(symbols_in(test))) for test, text in conditions.items() if not test.is_constant]


def _take_conditions(conditions: list[tuple[Expr, str, set[Expr]]], known: set[Expr]) -> records.Conditions:
    """Remove and encode the conditions that the sizes known by now decide."""
    decided = {test: message for test, message, symbols in conditions if symbols <= known}
    conditions[:] = [condition for condition in conditions if condition[0] not in decided]
    return records.Conditions(formulas_of(list(decided)), list(decided.values()))

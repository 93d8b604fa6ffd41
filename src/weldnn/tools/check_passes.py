"""Compares the graph after each pass with the graph as the file wrote it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weldnn.backends.base import Backend
from weldnn.graph import Graph, Tensor
from weldnn.graph.interpreter import GraphEvaluator
from weldnn.ops.quantization import Quantize, Saturating
from weldnn.ops.weight_only import WeightOnlyMatMul
from weldnn.passes import run_passes
from weldnn.plan.symbols import pinned_copy
from weldnn.tools.differences import FLOAT_TOLERANCES, distance

# Rounding may decide a near tie of an arg-max or a comparison the other way, in one element of this many.
_ELEMENTS_FOR_A_TIE = 10_000


@dataclass(frozen=True)
class PassCheck:
    """The worst change that a pass made, and the output or the file's nodes where it showed."""

    name: str
    error: float
    tolerance: float
    place: str

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def check_passes(
    graph: Graph,
    inputs: Sequence[np.ndarray],
    backend: Backend,
    outer_sizes: Mapping[str, int] | None = None,
    is_subgraph: bool = False,
) -> list[PassCheck]:
    """One finding for each pass over the graph, then those for each subgraph that ran."""
    graph = pinned_copy(graph, {})
    for node in graph.nodes():
        # Rounded activations would turn a change in the last bit into one of a whole step.
        if isinstance(node.op, WeightOnlyMatMul):
            node.op = replace(node.op, activation_block=0)
    comparison = _OutputTracker(GraphEvaluator(graph, inputs, outer_sizes or {}))
    subgraphs = list(comparison.evaluator.subgraphs.values())
    names = run_passes(
        graph,
        rounding=backend.options.rounding,
        signed_activations=backend.signed_activations,
        stores_halves=backend.stores_halves,
        fused_operators=backend.fused_operators,
        is_subgraph=is_subgraph,
    )
    findings = [comparison.after(name) for name in names]
    for inner in subgraphs:
        findings += check_passes(inner.graph, inner.inputs, backend, inner.outer_sizes, True)
    return findings


def check_output(
    name: str, output: str, actual: np.ndarray, expected: np.ndarray, float_tolerance: float
) -> PassCheck:
    if expected.dtype.kind in "iub" and actual.shape == expected.shape:
        error, tolerance = float(np.sum(actual != expected)), float(expected.size // _ELEMENTS_FOR_A_TIE)
    else:
        error, tolerance = distance(actual, expected), float_tolerance
    return PassCheck(name, error, tolerance, f"output {output!r}")


class _OutputTracker:
    """Evaluates the graph after each pass, and compares its outputs with those from before.

    A quantised layer may be one step off, which would grow through the layers after it. So each quantised
    tensor is compared by itself, and its consumers are given its values from before the pass.
    """

    def __init__(self, evaluator: GraphEvaluator) -> None:
        self.evaluator = evaluator
        self._expected = evaluator.run()
        self._quantized: dict[Tensor, np.ndarray] = {}
        self._note_quantized()
        evaluator.graph.on_replace = self._follow
        types = {tensor.dtype.name for tensor in evaluator.values}
        self._float_tolerance = max(FLOAT_TOLERANCES.get(name, 0.0) for name in (*types, "float32"))

    def _note_quantized(self) -> None:
        self._quantized = {
            tensor: value
            for tensor, value in self.evaluator.values.items()
            if tensor in self._quantized or isinstance(tensor.op, Quantize | Saturating)
        }

    def _follow(self, old: Tensor, new: Tensor) -> None:
        if old in self._quantized:
            self._quantized.setdefault(new, self._quantized.pop(old))

    def after(self, name: str) -> PassCheck:
        findings = [PassCheck(name, 0.0, 0.0, "")]

        def judge(tensor: Tensor, value: np.ndarray) -> np.ndarray:
            before = self._quantized.get(tensor, value)
            if before is value or not tensor.producer or not (error := distance(value, before)):
                return value
            findings.append(PassCheck(name, error, 1.0, f"nodes {', '.join(tensor.producer.origins)}"))
            return before

        outputs = self.evaluator.run(judge)
        has_moved_steps = len(findings) > 1
        for output, actual, expected in zip(self.evaluator.graph.outputs, outputs, self._expected):
            findings.append(check_output(name, output, actual, expected, self._float_tolerance))
        if has_moved_steps:
            self._expected = self.evaluator.run()
        self._note_quantized()
        worst = max(findings, key=lambda each: each.error)
        return next((each for each in findings if not each.agrees), worst)

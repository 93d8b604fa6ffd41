"""Compares each kernel of a backend with the reference, on the machine at hand."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.backends.base import Artifact, Backend, Executable, KernelReport
from weldnn.backends.reference import LiveArtifact, evaluate_into
from weldnn.errors import printable
from weldnn.expr import Expr
from weldnn.expr.evaluate import Evaluator
from weldnn.graph import Graph, Pattern, Tensor
from weldnn.runtime.compiler import in_own_memory
from weldnn.runtime.loading import load_source
from weldnn.runtime.model import Model
from weldnn.runtime.networks import GraphSource
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.reports import Kernel
from weldnn.runtime.sources import ModelSource, open_source

# The relative L2 error that one kernel may have, by the narrowest floats in it.
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
# Procedures have no pattern.
_SUMMING = (Pattern.REDUCTION, Pattern.SAMPLING, None)


@dataclass(frozen=True)
class KernelCheck:
    """`error` is the relative L2 error for floats, and the largest difference for other types."""

    kernel: Kernel
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Check:
    """The kernels that ran, in the plan's order."""

    kernels: tuple[KernelCheck, ...]

    @property
    def first_difference(self) -> KernelCheck | None:
        return next((checked for checked in self.kernels if not checked.agrees), None)

    @property
    def agrees(self) -> bool:
        return self.first_difference is None

    def __str__(self) -> str:
        wrong = self.first_difference
        if wrong is None:
            return f"all {len(self.kernels)} kernels agree with the reference"
        kernel = wrong.kernel
        return printable(
            f"kernel {kernel.number} ({kernel.backend} {kernel.schedule}: {' + '.join(kernel.operators)};"
            f" nodes {', '.join(kernel.nodes)}) is the first that differs from the reference:"
            f" its error is {wrong.error:.3g}, where {wrong.tolerance:.3g} is allowed"
        )


def check(model: ModelSource | Graph, inputs: Any = None, **options: Any) -> Check:
    """Run a model with the options of `load`, and compare what each kernel stores with the reference.

    The reference gets the inputs that the kernel got, so one kernel's error is never charged to the next.
    """
    source = GraphSource(model) if isinstance(model, Graph) else open_source(model)
    with load_source(source, LoadOptions(**options), lambda _, backend: _CheckedBackend(backend)) as loaded:
        return _findings(loaded, inputs)


def _findings(model: Model, inputs: Any) -> Check:
    trace = model.trace(inputs)
    plan = model.plan
    worst: dict[int, KernelCheck] = {}
    for step, _, _ in trace:
        executable = getattr(step, "executable", None)
        if isinstance(executable, _CheckedExecutable):
            for stored, (error, tolerance) in zip(step.report["kernels"], executable.errors):
                worst[stored["number"]] = KernelCheck(plan.kernels[stored["number"]], error, tolerance)
    return Check(tuple(worst[number] for number in sorted(worst)))


class _CheckedBackend(Backend):
    """Makes every tensor that a kernel stores an output. They are in memory anyway, so fusion stays."""

    cached = False

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.options, inner.variant)
        self._inner = inner
        self.copies, self.signed_activations = inner.copies, inner.signed_activations
        self.refusal = inner.refusal  # type: ignore[method-assign]

    @property
    def device(self) -> str:
        return self._inner.device

    def compile(self, graph: Graph, symbols: Sequence[Expr]) -> tuple[Artifact, list[KernelReport]]:
        outputs = dict(graph.outputs)
        stored = [tensor for kernel in self._inner.compile(graph, symbols)[1] for tensor in kernel.outputs]
        extras = [tensor for tensor in dict.fromkeys(stored) if tensor not in outputs.values()]
        graph.outputs = outputs | {f"stored{place}": tensor for place, tensor in enumerate(extras)}
        artifact, kernels = self._inner.compile(graph, symbols)
        executable = self._inner.load(in_own_memory(artifact))
        precision = self.options.precision
        checked = _CheckedExecutable(executable, graph, symbols, kernels, precision)
        return LiveArtifact({}, executable=checked), kernels

    def load(self, artifact: Artifact) -> Executable:
        assert isinstance(artifact, LiveArtifact)
        return artifact.executable


@dataclass
class _CheckedExecutable(Executable):
    inner: Executable
    graph: Graph
    symbols: Sequence[Expr]
    kernels: Sequence[KernelReport]
    precision: str
    # For each kernel, its worst error so far and the tolerance that goes with it.
    errors: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        named_sizes = {symbol.data.name: size for symbol, size in zip(self.symbols, sizes)}
        size_of = Evaluator({}.__getitem__, named_sizes).size
        tensors = [*self.graph.inputs.values(), *self.graph.outputs.values()]
        extras = [np.zeros([*map(size_of, t.shape)], t.dtype.numpy) for t in tensors[len(arrays) :]]
        self.inner.run((*arrays, *extras), sizes)
        actual = dict(zip(tensors, (*arrays, *extras)))
        values, expected = dict(actual), {}
        for node in self.graph.nodes():
            evaluate_into(values, node, named_sizes)
            for tensor in actual.keys() & node.outputs:
                expected[tensor], values[tensor] = values[tensor], actual[tensor]
        self.errors = self.errors or [(0.0, 0.0)] * len(self.kernels)
        for place, kernel in enumerate(self.kernels):
            found = [
                (_error(actual[tensor], expected[tensor]), self._tolerance(kernel, tensor))
                for tensor in kernel.outputs
                if tensor in expected
            ]
            self.errors[place] = max(
                [*found, self.errors[place]], key=lambda pair: (pair[0] > pair[1], pair[0])
            )

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        self.run(arrays, sizes)
        return [0.0] * len(self.kernels)

    def close(self) -> None:
        self.inner.close()

    def _tolerance(self, kernel: KernelReport, output: Tensor) -> float:
        if output.dtype.is_float:
            types = {tensor.dtype.name for node in kernel.nodes for tensor in node.outputs} | {self.precision}
            return max(_TOLERANCES.get(name, 0.0) for name in types)
        # Floats that are summed in another order may round to the next integer.
        has_float_sums = any(
            node.inputs and node.inputs[0].dtype.is_float and getattr(node.op, "pattern", None) in _SUMMING
            for node in kernel.nodes
        )
        return float(has_float_sums and output.dtype.is_integer and output.dtype.size <= 2)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    is_exact = expected.dtype.kind in "iub"
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    if same.all():
        return 0.0
    with np.errstate(all="ignore"):
        wide = expected.astype(np.float64)
        difference = np.abs(actual.astype(np.float64) - wide)[~same]
        if is_exact:
            return max(1.0, float(difference.max()))
        error = np.linalg.norm(difference) / max(float(np.linalg.norm(wide[np.isfinite(wide)])), 1e-30)
    return float(error) if np.isfinite(error) else np.inf

"""Checks a compiled model on the machine at hand: each pass, then each kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.backends.base import Artifact, Backend, Executable, KernelReport
from weldnn.backends.reference import LiveArtifact, evaluate_into
from weldnn.compiler.graph_source import GraphSource
from weldnn.errors import printable
from weldnn.expr import Expr
from weldnn.expr.evaluate import Evaluator
from weldnn.formats.request import ModelFile, ReadRequest
from weldnn.graph import Graph, HostOperator, Pattern, Tensor
from weldnn.interface import Interface
from weldnn.module.artifact import place_in_memory
from weldnn.plan.symbols import pinned_copy
from weldnn.runtime.arrays import as_real_pairs
from weldnn.runtime.executor import Trace
from weldnn.runtime.loading import load_source
from weldnn.runtime.model import Model
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.reports import Kernel, Plan
from weldnn.runtime.sources import ModelSource, Source, open_source
from weldnn.tools.check_passes import PassCheck, check_output, check_passes
from weldnn.tools.differences import FLOAT_TOLERANCES, distance

# The patterns of operators that may sum floats. A procedure has no pattern.
_SUMMING = (Pattern.REDUCTION, Pattern.SAMPLING, None)


@dataclass(frozen=True)
class KernelCheck:
    """`error` is a relative error for floats, and the largest difference for other types."""

    kernel: Kernel
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Check:
    """The kernels that ran, in the plan's order, and the passes before them."""

    kernels: tuple[KernelCheck, ...]
    passes: tuple[PassCheck, ...] = ()

    @property
    def first_difference(self) -> KernelCheck | None:
        return next((checked for checked in self.kernels if not checked.agrees), None)

    @property
    def first_changing_pass(self) -> PassCheck | None:
        return next((checked for checked in self.passes if not checked.agrees), None)

    @property
    def agrees(self) -> bool:
        return self.first_difference is None and self.first_changing_pass is None

    def __str__(self) -> str:
        if changing := self.first_changing_pass:
            return printable(
                f"the {changing.name!r} pass is the first that changes the result of the graph as written,"
                f" at {changing.place}: its error is {changing.error:.3g}, where {changing.tolerance:.3g}"
                " is allowed"
            )
        wrong = self.first_difference
        if wrong is None:
            return f"all {len(self.kernels)} kernels agree with the reference, and no pass changes the result"
        kernel = wrong.kernel
        return printable(
            f"kernel {kernel.number} ({kernel.backend} {kernel.schedule}: {' + '.join(kernel.operators)};"
            f" nodes {', '.join(kernel.nodes)}) is the first that differs from the reference:"
            f" its error is {wrong.error:.3g}, where {wrong.tolerance:.3g} is allowed"
        )


def check(model: ModelSource | Graph, inputs: Any = None, **options: Any) -> Check:
    """Run a model with the options of `load`, and compare it with the graph as the file wrote it.

    That graph is evaluated in NumPy before the passes and after each. Then what each kernel stores is
    compared with NumPy's result for the same inputs, so one kernel's error is never charged to the next.
    """
    source = _RecordingSource(GraphSource(model) if isinstance(model, Graph) else open_source(model))
    backends: list[Backend] = []

    def wrap(_: str, backend: Backend) -> Backend:
        backends.append(backend)
        return _CheckedBackend(backend)

    with load_source(source, LoadOptions(**options), wrap) as loaded:
        trace = loaded.trace(inputs)
        kernels = _check_kernels(loaded.plan, trace)
        control_flow = _check_control_flow(source, LoadOptions(**options), loaded, inputs, backends[0])
        given = {name: as_real_pairs(array) for name, array in loaded.plain_inputs(inputs).items()}
    given |= {state.input: state.initial for state in source.graph.states}
    arrays = [given[name] for name in source.graph.inputs]
    first = backends[0]
    # Some free dimensions are elements of the inputs, and cannot be read off their shapes.
    sizes = trace[0][1] if trace else {}
    passes = check_passes(source.graph, arrays, first, sizes)
    return Check(kernels, (*passes, *control_flow))


def _check_control_flow(
    source: _RecordingSource, options: LoadOptions, checked: Model, inputs: Any, first: Backend
) -> list[PassCheck]:
    """While kernels are checked, the host runs branches, loops and selections. Compare the backend's own."""
    nodes = source.graph.nodes()
    if not any(isinstance(node.op, HostOperator) and first.takes_host_operator(node) for node in nodes):
        return []
    types = {"float32", options.precision, *(each.dtype.name for node in nodes for each in node.outputs)}
    tolerance = max(FLOAT_TOLERANCES.get(name, 0.0) for name in types)
    with load_source(source.inner, options) as native:
        actual, expected = native.run(inputs), checked.run(inputs)
    return [
        check_output("control flow", name, _elements(actual[name]), _elements(value), tolerance)
        for name, value in expected.items()
    ]


def _elements(output: np.ndarray | list[np.ndarray] | None) -> np.ndarray:
    """A tensor as it is, and all the elements of a sequence or of an empty optional."""
    if isinstance(output, np.ndarray):
        return as_real_pairs(output)
    return np.concatenate([each.ravel() for each in output or [np.zeros(0)]])


class _RecordingSource(Source):
    """Keeps the graph as it was last read, which is the one that was compiled for the inputs at hand."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.address, self.folder = inner, inner.address, inner.folder
        self.graph = Graph()

    def read(self, request: ReadRequest) -> ModelFile:
        file = self.inner.read(request)
        self.graph = pinned_copy(file.graph, {})
        return file

    def describe(self, request: ReadRequest) -> Interface:
        return self.inner.describe(request)


def _check_kernels(plan: Plan, trace: Trace) -> tuple[KernelCheck, ...]:
    worst: dict[int, KernelCheck] = {}
    for step, *_ in trace:
        executable = getattr(step, "executable", None)
        if isinstance(executable, _CheckedExecutable):
            for stored, (error, tolerance) in zip(step.report.kernels, executable.errors):
                worst[stored.number] = KernelCheck(plan.kernels[stored.number], error, tolerance)
    return tuple(worst[number] for number in sorted(worst))


class _CheckedBackend(Backend):
    """Makes every tensor that a kernel stores an output. They are in memory anyway, so fusion stays."""

    cached = False

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.options, inner.variant)
        self._inner = inner
        self.copies, self.signed_activations = inner.copies, inner.signed_activations
        self.stores_halves = inner.stores_halves
        self.fused_operators = inner.fused_operators
        self.runs_loops = inner.runs_loops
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
        place_in_memory([artifact])
        executable = self._inner.load(artifact)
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
                (distance(actual[tensor], expected[tensor]), self._tolerance(kernel, tensor))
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
            return max(FLOAT_TOLERANCES.get(name, 0.0) for name in types)
        # Floats that are summed in another order may round to the next integer.
        has_float_sums = any(
            node.inputs and node.inputs[0].dtype.is_float and getattr(node.op, "pattern", None) in _SUMMING
            for node in kernel.nodes
        )
        return 1.0 if has_float_sums and output.dtype.is_integer and output.dtype.size <= 2 else 0.0

"""Times engines on one model and compares their results, for `weldnn bench` and the benchmark suite.

Each engine has a process of its own. They take short turns, so a change in the machine's speed reaches all.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from weldnn.errors import WeldError
from weldnn.interface import Interface
from weldnn.runtime import platform
from weldnn.runtime.reports import Plan
from weldnn.tools import engines
from weldnn.tools.engines import ENGINES, FirstRun, Job
from weldnn.tools.inputs import real_values

Answer = TypeVar("Answer")

_TURN_SECONDS = 0.1
_TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.05}
# Rounding differences grow from layer to layer, so the tolerance for quantised outputs lies between these.
_QUANTIZED_TOLERANCE, _QUANTIZED_CAP = 0.02, 0.2
# How the names of the operators that give quantised values begin, under either `rounding`.
_ROUNDING_OPERATORS = ("Quantize", "Requantize", "FixedPoint")
# ONNX Runtime's sigmoid is off by this much near 0, which is most of a faint output such as an empty mask.
_FAINT, _SIGMOID_ERROR = 1e-3, 2e-7
# The engine that defines each format's results.
_FORMAT_ENGINES = {"tflite": "litert", "onnx": "onnxruntime"}


@dataclass
class Measurement:
    """Times are in seconds. An engine that did not run has only a `problem`."""

    engine: str
    problem: str | None = None
    version: str = ""
    device: str = ""
    load: float = 0.0
    calls: int = 0
    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    peak_memory: int = 0
    # For a peer: its median time over weldnn's, and the relative L2 distance of its furthest output.
    speedup: float | None = None
    distance: float | None = None
    tolerance: float | None = None
    agrees: bool | None = None


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _answer(future: Future[Answer]) -> Answer:
    try:
        return future.result()
    except BrokenExecutor:
        raise WeldError("the engine's process crashed") from None


def is_quantized(plan: Plan) -> bool:
    """Whether activations are rounded to integers anywhere."""
    return any(name.startswith(_ROUNDING_OPERATORS) for kernel in plan for name in kernel.operators)


def run_benchmark(
    job: Job,
    interface: Interface,
    peers: Sequence[str],
    seconds: float,
    quantized: bool,
    advance: Callable[[int, int], None] = lambda done, total: None,
    time_loads: bool = True,
) -> list[Measurement]:
    """Time weldnn and then each peer for `seconds`. With `time_loads` they load one at a time."""
    results = {name: Measurement(name) for name in ("weldnn", *peers)}
    with contextlib.ExitStack() as stack:
        processes, loads, starts = {}, {}, {}
        for name, result in results.items():
            if interface.format not in ENGINES[name].formats:
                result.problem = f"it does not read .{interface.format} files"
                continue
            processes[name] = stack.enter_context(_new_process())
            loads[name] = processes[name].submit(engines.start, name, job)
            if time_loads:
                loads[name].exception()
        for name, load in loads.items():
            try:
                starts[name] = _answer(load)
            except WeldError as error:
                if name == "weldnn":
                    raise
                results[name].problem = str(error)
        times = _take_turns({name: processes[name] for name in starts}, seconds, advance)
        for name, start in starts.items():
            result = results[name]
            result.version, result.device, result.load = start.version, start.device, start.seconds
            result.calls = times[name].size
            result.p50, result.p90, result.p99 = np.percentile(times[name], [50, 90, 99]).tolist()
            result.peak_memory = _answer(processes[name].submit(platform.peak_memory))
        own_engine, unoptimized = _FORMAT_ENGINES[interface.format], None
        if quantized and own_engine in starts:
            with contextlib.suppress(WeldError):
                unoptimized = _answer(processes[own_engine].submit(engines.start, own_engine, job, True))
    tolerance = _TOLERANCES[job.options.get("precision", "float32")]
    if quantized:
        spread = _distance(starts[own_engine], unoptimized, interface) if unoptimized else 0.0
        tolerance = max(tolerance, _quantized_tolerance(spread))
    for name in starts.keys() - {"weldnn"}:
        candidates = [starts[name], unoptimized] if unoptimized and name == own_engine else [starts[name]]
        distance = min(_distance(starts["weldnn"], candidate, interface) for candidate in candidates)
        result = results[name]
        result.speedup = result.p50 / results["weldnn"].p50
        result.distance, result.tolerance, result.agrees = distance, tolerance, distance <= tolerance
    return list(results.values())


def _quantized_tolerance(spread: float) -> float:
    """`spread` is the distance between the optimised and the plain kernels of the format's own engine."""
    return min(max(2 * spread, _QUANTIZED_TOLERANCE), _QUANTIZED_CAP)


def _take_turns(
    processes: dict[str, ProcessPoolExecutor], seconds: float, advance: Callable[[int, int], None]
) -> dict[str, np.ndarray]:
    rounds = max(1, round(seconds / _TURN_SECONDS))
    times: dict[str, list[Any]] = {name: [] for name in processes}
    for done in range(rounds):
        advance(done, rounds)
        for name, process in processes.items():
            times[name].append(_answer(process.submit(engines.take_turn, seconds / rounds)))
    return {name: np.concatenate(turns) for name, turns in times.items()}


def _distance(first: FirstRun, second: FirstRun, interface: Interface) -> float:
    """The largest relative L2 distance between corresponding outputs."""
    distances = [0.0]
    for info, actual, expected in zip(interface.outputs, first.outputs, second.outputs):
        if actual.size != expected.size:
            return np.inf
        actual, expected = (real_values(array, info).ravel() for array in (actual, expected))
        if np.all(np.abs(expected) < _FAINT) and np.all(np.abs(actual - expected) <= _SIGMOID_ERROR):
            continue
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        with np.errstate(all="ignore"):
            size = np.linalg.norm(expected[np.isfinite(expected)])
            distance = np.linalg.norm((actual - expected)[differs]) / size if differs.any() else 0.0
        distances.append(np.inf if np.isnan(distance) else float(distance))
    return max(distances)


def deciding_peer(results: Sequence[Measurement]) -> Measurement | None:
    """The peer whose agreement counts: the format's own engine if it ran, or else any that did."""
    ran = [result for result in results if result.agrees is not None]
    return min(ran, key=lambda result: result.engine not in _FORMAT_ENGINES.values(), default=None)

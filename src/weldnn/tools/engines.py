"""weldnn and its peers behind one call each, set up as a careful user of each would.

These functions run in the processes that `run_benchmark` starts, one process for each engine.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import weldnn
from weldnn.runtime.sources import open_source

# One whole run: arrays in, and fresh arrays out in the file's order.
Call: TypeAlias = Callable[[], Iterable[np.ndarray]]

_POLL_SECONDS, _MOST_POLLS = 0.004, 250


@dataclass(frozen=True)
class Job:
    """`options` are those of `weldnn.load`. Peers take their shapes, threads and precision from them."""

    path: str
    inputs: dict[str, np.ndarray]
    output_names: list[str]
    options: dict[str, Any]


class Loaded(NamedTuple):
    call: Call
    version: str
    device: str = "CPU"


def _weldnn(job: Job, reference: bool) -> Loaded:
    model, inputs = weldnn.load(job.path, **job.options), job.inputs
    # A model that compiles when it runs has no kernels yet.
    used = {kernel.backend for kernel in model.plan} or model.devices
    devices = ", ".join(f"{name}: {device}" for name, device in model.devices.items() if name in used)
    return Loaded(lambda: model.run(inputs).values(), weldnn.__version__, devices)


def _litert(job: Job, reference: bool) -> Loaded:
    import ai_edge_litert
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(
        job.path, num_threads=job.options["threads"], experimental_op_resolver_type=kernels
    )
    if signature := job.options.get("signature"):
        runner = interpreter.get_signature_runner(signature)
        return Loaded(lambda: map(runner(**job.inputs).get, job.output_names), ai_edge_litert.__version__)
    given = []
    for details, array in zip(interpreter.get_input_details(), job.inputs.values()):
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
        given.append((details["index"], array))
    interpreter.allocate_tensors()
    taken = [details["index"] for details in interpreter.get_output_details()]
    if job.options.get("outputs"):
        numbers = {info.name: info.number for info in open_source(job.path).interface().outputs}
        taken = [numbers[name] for name in job.output_names]

    def call() -> list[np.ndarray]:
        for index, array in given:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in taken]

    return Loaded(call, ai_edge_litert.__version__)


def _onnxruntime(job: Job, reference: bool) -> Loaded:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.options["threads"]
    if job.options.get("shapes"):
        for info in open_source(job.path).interface().inputs:
            for name, size in zip(
                info.shape or (), job.inputs[info.name].shape if info.name in job.inputs else ()
            ):
                if isinstance(name, str):
                    options.add_free_dimension_override_by_name(name, size)
    if reference:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, inputs = onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"]), job.inputs
    return Loaded(lambda: session.run(job.output_names, inputs), onnxruntime.__version__)


def _openvino(job: Job, reference: bool) -> Loaded:
    # OpenVINO reports its use over the network if it can import this.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(job.path)
    if job.options.get("shapes"):
        model.reshape({name: list(array.shape) for name, array in job.inputs.items()})
    # Left alone, it computes in bfloat16 wherever the processor can.
    precision = {"float16": "f16", "bfloat16": "bf16"}.get(job.options.get("precision", ""), "f32")
    settings = {"INFERENCE_NUM_THREADS": job.options["threads"], "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"})
    request, inputs = compiled.create_infer_request(), job.inputs
    ports = [compiled.output(name) for name in job.output_names]
    return Loaded(
        lambda: map(request.infer(inputs, share_inputs=True).__getitem__, ports),
        openvino.__version__.partition("-")[0],
    )


class Engine(NamedTuple):
    title: str
    package: str
    formats: tuple[str, ...]
    load: Callable[[Job, bool], Loaded]


ENGINES = {
    "weldnn": Engine("weldnn", "weldnn", ("tflite", "onnx"), _weldnn),
    "litert": Engine("LiteRT", "ai-edge-litert", ("tflite",), _litert),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", ("onnx",), _onnxruntime),
    "openvino": Engine("OpenVINO", "openvino", ("tflite", "onnx"), _openvino),
}
PEERS = tuple(ENGINES)[1:]


class FirstRun(NamedTuple):
    """`seconds` run from before importing the engine to its first result."""

    seconds: float
    outputs: list[np.ndarray]
    version: str
    device: str


_call: Call


def start(name: str, job: Job, reference: bool = False) -> FirstRun:
    """Load the model, with the engine's plainest kernels if `reference`."""
    global _call
    # The engines' own logs would break up the report.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    began = time.perf_counter()
    try:
        _call, version, device = ENGINES[name].load(job, reference)
        outputs = list(_call())
    except weldnn.WeldError:
        raise
    except ModuleNotFoundError:
        raise weldnn.WeldError(f"it is not installed: pip install {ENGINES[name].package}") from None
    except Exception as error:
        raise weldnn.WeldError(f"it cannot run this model: {' '.join(str(error).split())[:200]}") from None
    seconds = time.perf_counter() - began
    _wait_until_idle()
    return FirstRun(seconds, outputs, version, device)


def take_turn(seconds: float) -> np.ndarray:
    """The time of each call in about this long, after one that warms the caches and wakes the threads."""
    call, clock = _call, time.perf_counter
    times: list[float] = []
    end = clock() + seconds
    call()
    while (began := clock()) < end or not times:
        call()
        times.append(clock() - began)
    _wait_until_idle()
    return np.array(times)


def _wait_until_idle() -> None:
    """Idle threads spin for a while, and would slow down the engine whose turn is next."""
    for _ in range(_MOST_POLLS):
        used = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - used < _POLL_SECONDS / 4:
            return

"""`backends=["auto"]`: times a model on each device once, and remembers the fastest."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np

from weldnn.backends.registry import open_backend
from weldnn.errors import WeldError
from weldnn.log import logger
from weldnn.module import cache
from weldnn.runtime import platform
from weldnn.runtime.model import Model
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.sources import Source

_FREE_SIZE = 128
_TIMING_SECONDS, _FEWEST_RUNS = 0.2, 3


def fastest_backends(
    source: Source, options: LoadOptions, load: Callable[[Source, LoadOptions], Model]
) -> list[str]:
    backend_options = options.for_backends()
    # Asking the drivers for their devices would slow every start, even of a model that is fastest on the CPU.
    machine = [
        open_backend("cpu", backend_options).identity,
        platform.accelerator_files(),
        platform.release(),
    ]
    details = [
        backend_options.threads,
        options.precision,
        options.rounding,
        options.signature,
        options.outputs,
        options.shapes,
    ]
    name = source.digest and cache.object_name(repr([source.digest, "auto", machine, details]))
    if name and (remembered := cache.read_object(name)):
        return remembered.decode().split(",")
    candidates = [["cpu"], *([device, "cpu"] for device in accelerators())]
    seconds = {}
    for place, backends in enumerate(candidates if len(candidates) > 1 else ()):
        try:
            # With feedback, the shapes would change from one timed run to the next.
            trial = dataclasses.replace(options, backends=backends, tune="none", feedback=None)
            with load(source, trial) as model:
                seconds[place] = typical_seconds(model)
            logger(__name__).info("a run takes %.0f us on %s", seconds[place] * 1e6, backends[0])
        except WeldError as error:
            logger(__name__).info("cannot time the model on %s: %s", backends[0], error)
    fastest = candidates[min(seconds, key=seconds.__getitem__, default=0)]
    if name:
        cache.write_object(name, ",".join(fastest).encode())
    return fastest


def accelerators() -> list[str]:
    from weldnn.backends.gpu.devices import list_devices

    return [listing.backend for listing in list_devices() if listing.device is not None]


def typical_seconds(model: Model) -> float:
    """On inputs of zeros. A free first axis counts as a batch of 1, and any other as a middling size."""
    inputs = {}
    for info in model.inputs:
        shape = [
            s if isinstance(s, int) else _FREE_SIZE if axis else 1 for axis, s in enumerate(info.shape or ())
        ]
        zeros = np.zeros(shape, info.dtype)
        inputs[info.name] = [zeros] if info.is_sequence else zeros
    model.run(inputs)
    times: list[float] = []
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)

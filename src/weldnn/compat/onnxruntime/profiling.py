"""A session's profile, in the JSON of Chrome's trace viewer, as ONNX Runtime writes it."""

from __future__ import annotations

import datetime
import json
import os
import threading
import time
import weakref
from typing import Any

from weldnn.compat.onnxruntime.providers import providers_of
from weldnn.runtime.model import Model

# Later events are dropped, so that a profile that is never ended cannot fill the memory.
_MOST_EVENTS = 1_000_000


class Profiler:
    """It writes its file when `end` is called, or else when it is dropped or Python exits."""

    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self.path = f"{prefix}_{stamp}.json"
        self._events: list[dict[str, Any]] = []
        self.end = weakref.finalize(self, _write, os.path.abspath(self.path), self._events)

    def record(self, name: str, start_ns: int) -> None:
        """Something of the session's that began then, and ends now."""
        self._add("Session", name, start_ns, time.time_ns() - start_ns, {})

    def record_run(self, model: Model, inputs: Any, start_ns: int) -> None:
        """A run that has just ended. Its kernels share one native call, so it is repeated to time each."""
        self.record("model_run", start_ns)
        for timed in model.profile(inputs, runs=1) if len(self._events) < _MOST_EVENTS else ():
            kernel, length_ns = timed.kernel, round(timed.seconds * 1e9)
            details = {
                "op_name": "+".join(kernel.operators),
                "provider": next(iter(providers_of([kernel.backend]))),
                "node_index": str(kernel.number),
                "nodes": kernel.nodes,
                "schedule": kernel.schedule,
            }
            name = (kernel.nodes or kernel.operators)[0]
            self._add("Node", f"{name}_kernel_time", start_ns, length_ns, details)
            start_ns += length_ns

    def _add(self, category: str, name: str, start_ns: int, length_ns: int, details: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            # "X" marks an event that has both a start and a duration. Both are in microseconds.
            times = {"ph": "X", "ts": (start_ns - self.start_ns) // 1000, "dur": round(length_ns / 1000)}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, "name": name, **place, **times, "args": details})


def _write(path: str, events: list[dict[str, Any]]) -> None:
    with open(path, "w", encoding="utf-8") as file:
        json.dump(events, file)

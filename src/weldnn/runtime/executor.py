"""A compiled graph, ready to run: segments on backends, with host operators and checks of sizes between them.

A program is loaded from JSON and artifacts, whether it is fresh or comes from the cache.
"""

from __future__ import annotations

import importlib
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from weldnn.backends.base import Artifact, Backend
from weldnn.errors import ShapeMismatch
from weldnn.interface import numpy_type
from weldnn.runtime.shapes import Layout, Numbers, Sizes

# For each step that ran: the step, the sizes that it ran at, and the seconds that each of its kernels took.
Trace: TypeAlias = list[tuple["Step", Sizes, list[float]]]


@dataclass
class Resources:
    """What descriptions refer to. The first artifact holds the constants that the host needs."""

    artifacts: Sequence[Artifact]
    backends: Mapping[str, Backend]

    def array(self, stored: dict[str, Any]) -> np.ndarray:
        blob = self.artifacts[0].blobs[stored["blob"]]
        array = np.frombuffer(blob, numpy_type(stored["dtype"])).reshape(stored["shape"])
        array.flags.writeable = False
        return array


class Conditions:
    """What compiled code assumes of the free dimensions."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._numbers = Numbers(stored["numbers"])
        self._messages: list[str] = stored["messages"]

    def check(self, sizes: Sizes) -> None:
        if self._messages and not all(results := self._numbers(sizes)):
            known = ", ".join(f"{name!r} = {sizes[name]}" for name in self._numbers.symbols)
            raise ShapeMismatch(f"{self._messages[results.index(False)]}, where {known}")


class Step:
    """Takes the values in some slots and fills others. After it, the `spent` slots are no longer needed."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.inputs: list[int] = stored["inputs"]
        self.outputs: list[int] = stored["outputs"]
        self.spent: list[int] = stored["spent"]
        self.layout = Layout(stored["layout"])
        self.report: dict[str, Any] = stored["report"]
        self.subprograms: list[Program] = []

    def run(self, arrays: list[np.ndarray], sizes: Sizes, trace: Trace | None) -> list[np.ndarray]:
        raise NotImplementedError


class Segment(Step):
    def __init__(self, stored: dict[str, Any], resources: Resources) -> None:
        super().__init__(stored)
        self.symbols: list[str] = stored["symbols"]
        self.executable = resources.backends[self.report["backend"]].load(
            resources.artifacts[stored["artifact"]]
        )
        # Every run holds its segment, so code is never freed under a thread that is still in it.
        weakref.finalize(self, self.executable.close).atexit = False

    def arguments(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([sizes[name] for name in self.symbols])

    def run(self, arrays: list[np.ndarray], sizes: Sizes, trace: Trace | None) -> list[np.ndarray]:
        results = self.layout.allocate(sizes)
        if trace is None:
            self.executable.run((*arrays, *results), self.arguments(sizes))
        else:
            trace.append((self, sizes, self.executable.profile((*arrays, *results), self.arguments(sizes))))
        return results


class HostStep(Step):
    def __init__(self, stored: dict[str, Any], resources: Resources) -> None:
        super().__init__(stored)
        self._op = self._decode(stored["op"], resources)
        self._conditions = Conditions(stored["conditions"])

    def _decode(self, stored: Any, resources: Resources) -> Any:
        if isinstance(stored, list):
            return tuple(self._decode(part, resources) for part in stored)
        if not isinstance(stored, dict):
            return stored
        if "program" in stored:
            self.subprograms.append(Program(stored["program"], resources))
            return self.subprograms[-1]
        if "blob" in stored:
            return resources.array(stored)
        if "dtype" in stored:
            from weldnn.expr import DType

            return DType.of(numpy_type(stored["dtype"]))
        kind = getattr(importlib.import_module(stored["module"]), stored["class"])
        return kind(**{name: self._decode(value, resources) for name, value in stored["fields"].items()})

    def run(self, arrays: list[np.ndarray], sizes: Sizes, trace: Trace | None) -> list[np.ndarray]:
        start = time.perf_counter()
        if self.subprograms:
            found = self._op.drive(lambda program, operands: program.call(operands, sizes, trace), *arrays)
        else:
            with np.errstate(all="ignore"):
                found = self._op.run(*arrays)
        # Copies, since a result may be a view of an input, and segments need plain arrays.
        results = [np.array(result, dtype, order="C") for result, dtype in zip(found, self.layout.dtypes)]
        self.layout.bind([result.shape for result in results], sizes)
        if len(results) < len(self.outputs):
            results += self.layout.allocate(sizes)[len(results) :]
        self._conditions.check(sizes)
        if trace is not None and not self.subprograms:
            trace.append((self, sizes, [time.perf_counter() - start]))
        return results


class Program:
    """Values live in numbered slots: the inputs first, then constants and the results of steps."""

    def __init__(self, stored: dict[str, Any], resources: Resources) -> None:
        self.input_names: list[str] = stored["input_names"]
        self.output_names: list[str] = stored["output_names"]
        self.layout = Layout(stored["layout"])
        self._conditions = Conditions(stored["conditions"])
        self._constants = {slot: resources.array(array) for slot, array in stored["constants"]}
        self.steps: list[Step] = [
            (HostStep if "op" in step else Segment)(step, resources) for step in stored["steps"]
        ]
        made = {slot for step in self.steps for slot in step.outputs}
        slots = stored["outputs"]
        # An output that is an input, a constant or an earlier output must be copied to be fresh.
        self._outputs = [
            (slot, slot in made and slots.index(slot) == place) for place, slot in enumerate(slots)
        ]
        # The one step, if the program's inputs and outputs are exactly that segment's.
        self.lone_segment: Segment | None = None
        if len(self.steps) == 1 and isinstance(step := self.steps[0], Segment) and step.outputs == slots:
            self.lone_segment = step

    def bind(self, shapes: Sequence[tuple[int, ...]], outer: Sizes | None = None) -> Sizes:
        """The free dimensions for inputs of these shapes. Shapes that do not fit raise `ShapeMismatch`."""
        sizes = dict(outer or ())
        self.layout.bind(shapes, sizes)
        self._conditions.check(sizes)
        return sizes

    def call(self, arrays: Sequence[np.ndarray], outer: Sizes, trace: Trace | None) -> list[np.ndarray]:
        return self.run(arrays, self.bind([array.shape for array in arrays], outer), trace)

    def run(self, arrays: Sequence[np.ndarray], sizes: Sizes, trace: Trace | None = None) -> list[np.ndarray]:
        """Fresh outputs, from plain arrays of the right types and what `bind` made of their shapes."""
        values = self._constants | dict(enumerate(arrays))
        for step in self.steps:
            values.update(zip(step.outputs, step.run([values[slot] for slot in step.inputs], sizes, trace)))
            for slot in step.spent:
                del values[slot]
        return [values[slot] if is_fresh else values[slot].copy() for slot, is_fresh in self._outputs]

    def all_steps(self, depth: int = 0) -> Iterator[tuple[Step, int]]:
        """Each step with its depth of nesting, those of subprograms after the step that drives them."""
        for step in self.steps:
            yield step, depth
            for program in step.subprograms:
                yield from program.all_steps(depth + 1)

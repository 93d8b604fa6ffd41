"""Times candidate schedules on the device, checks their results, and stores the fastest.

The first round takes the candidates that the cost model likes. The second takes the winner's neighbours.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.backends.gpu import schedules
from weldnn.backends.gpu.compiler import module_source
from weldnn.backends.gpu.driver import DeviceMemory, Driver, Launch
from weldnn.backends.gpu.pools import constant_bytes
from weldnn.backends.gpu.results import TunedChoice, TuningResults
from weldnn.backends.gpu.schedules import Choice
from weldnn.backends.gpu.schedules.base import GpuKernel, Task
from weldnn.codegen.c import is_image
from weldnn.errors import DeviceError
from weldnn.expr import BFLOAT16, FLOAT16, Expr
from weldnn.graph import Graph
from weldnn.module import formulas
from weldnn.plan.memory import Buffer
from weldnn.runtime import platform
from weldnn.runtime.parallel import parallel_map

_log = logging.getLogger(__name__)

# How many candidates each level tries for a kernel. Where builds take turns, it has time for fewer.
BUDGETS = {"rapid": 6, "normal": 16, "exhaustive": 160}
_FEWEST = 3
# Sums in another order differ by this much, relative to the whole result, in float32 and through 16 bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


class Progress(NamedTuple):
    """One more of the `total` distinct kernels has been tuned. The times are in seconds."""

    done: int
    total: int
    choice: str
    untuned: float
    tuned: float


_listener: contextvars.ContextVar[Callable[[Progress], None]] = contextvars.ContextVar("listener")


@contextlib.contextmanager
def reporting(listener: Callable[[Progress], None]) -> Iterator[None]:
    """Inside, `weldnn.load(..., tune=...)` calls `listener` after each kernel."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def can_run(graph: Graph, symbols: Sequence[Expr], task: Task) -> bool:
    """Whether the model takes the sizes that are tuned for. Kernels are in bounds only then."""
    tests = formulas.encode(list(graph.assumptions), symbols)
    if all(formulas.evaluate(tests, [task.typical(symbol) for symbol in symbols])):
        return True
    _log.warning("the model refuses the usual sizes of free dimensions; pin them with shapes= to tune it")
    return False


def tune_tasks(tasks: Sequence[Task], driver: Driver, results: TuningResults, level: str) -> None:
    """Each result is stored at once, so an interrupted search goes on from where it stopped."""
    budget = BUDGETS[level]
    distinct = {task.key: task for task in tasks}
    waiting = [
        task
        for key, task in distinct.items()
        if (results.get(key) or TunedChoice("", 0)).tried < budget and len(schedules.ranked(task)) > 1
    ]
    for done, task in enumerate(waiting, 1):
        count = budget if task.target.builds_in_parallel else max(5 * budget // 8, _FEWEST)
        seconds = search(task, CandidateTimer(task, driver), count)
        best = min(seconds, key=seconds.__getitem__)
        results.put(task.key, TunedChoice(str(best), budget))
        progress = Progress(done, len(waiting), str(best), next(iter(seconds.values())), seconds[best])
        _log.info("tuned kernel %d of %d: %s, from %.3g s to %.3g s", *progress)
        _listener.get(lambda _: None)(progress)


def _distance(first: Choice, second: Choice) -> float:
    if first.schedule is not second.schedule:
        return math.inf
    return sum(abs(math.log2((a + 0.5) / (b + 0.5))) for a, b in zip(first.numbers, second.numbers))


def search(task: Task, bench: CandidateTimer, budget: int) -> dict[Choice, float]:
    """The seconds of each candidate that was tried, the untuned choice first."""
    ranked = schedules.ranked(task)[: 12 * budget]
    # Near twins time alike, so the first round passes over them.
    first: list[Choice] = []
    for choice in ranked:
        if len(first) < 2 * budget // 3 and all(_distance(choice, other) > 1.5 for other in first):
            first.append(choice)
    seconds = bench.measure(first)
    best = min(seconds, key=seconds.__getitem__)
    rest = sorted(
        (choice for choice in ranked if choice not in seconds), key=lambda choice: _distance(choice, best)
    )
    return seconds | bench.measure(rest[: budget - len(first)])


class _Written(NamedTuple):
    """A kernel with its name, its text, and the storages that it takes, each as a pool by itself."""

    kernel: GpuKernel
    name: str
    text: str
    storages: list[Any]


class CandidateTimer:
    """Runs one task's candidates on random data. Each must give what the first, the untuned choice, gave."""

    def __init__(self, task: Task, driver: Driver) -> None:
        # The layouts of candidates that lose must not stay in memory.
        self._task = dataclasses.replace(task, shared={})
        self._driver = driver
        views = task.groups[0].accessors.views
        self._results = list(dict.fromkeys(views[tensor].buffer for tensor in task.outputs))
        dtypes = {node.output.dtype for group in task.groups for node in group.nodes}
        self._tolerance = _HALF_TOLERANCE if dtypes & {FLOAT16, BFLOAT16} else _TOLERANCE
        self._memory: dict[Any, DeviceMemory] = {}
        self._expected: list[np.ndarray] | None = None
        self._names = (f"candidate_{number}" for number in itertools.count())
        self._random = np.random.default_rng(0)

    def measure(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """Where builds take turns, one module for all the candidates is the cheapest."""
        size = 1 if self._task.target.builds_in_parallel else max(len(choices), 1)
        batches = [
            {choice: self._write(choice) for choice in choices[start : start + size]}
            for start in range(0, len(choices), size)
        ]
        seconds = {}
        for batch, binary in zip(batches, parallel_map(self._build, batches, platform.usable_cores())):
            try:
                if isinstance(binary, DeviceError):
                    raise binary
                with self._driver.active():
                    module = self._driver.load_module(binary)
                    for choice, parts in batch.items():
                        seconds[choice] = self._time(choice, self._launches(parts, module))
            except DeviceError as error:
                # A large tile may be more than this device can fit, which must not end the search.
                if len(batch) > 1:
                    for choice in [choice for choice in batch if choice not in seconds]:
                        seconds |= self.measure([choice])
                elif self._expected is None:
                    raise
                else:
                    _log.info("passing over %s: %s", *batch, error)
                    seconds |= dict.fromkeys(batch, math.inf)
        return seconds

    def _build(self, batch: dict[Choice, list[_Written]]) -> bytes | DeviceError:
        texts = {part.name: part.text for parts in batch.values() for part in parts}
        try:
            return self._driver.build(module_source(texts, self._task.target))
        except DeviceError as error:
            return error

    def _write(self, choice: Choice) -> list[_Written]:
        kernels = choice.schedule.emit(self._task, choice.parameters)
        return [
            _Written(kernel, next(self._names), *kernel.writer.source(lambda storage: storage))
            for kernel in kernels
        ]

    def _launches(self, parts: Sequence[_Written], module: Any) -> list[Launch]:
        for buffer in self._results:
            self._memory[buffer] = self._driver.filled(
                np.full(self._count(buffer) * buffer.dtype.size, 0x7B, np.uint8)
            )
        typical = self._task.typical
        return [
            Launch(
                module,
                name,
                max(typical(kernel.work_groups), 1),
                kernel.writer.threads,
                [self._memory_of(storage) for storage in storages],
                [typical(key) if isinstance(key, Expr) else 0 for key in kernel.writer.parameters],
            )
            for kernel, name, _, storages in parts
        ]

    def _time(self, choice: Choice, launches: Sequence[Launch]) -> float:
        seconds = sum(self._driver.time(launches))
        actual = [
            self._driver.read(self._memory[buffer]).view(buffer.dtype.numpy) for buffer in self._results
        ]
        if self._expected is None:
            self._expected = actual
        if all(_agree(*pair, self._tolerance) for pair in zip(actual, self._expected)):
            return seconds
        _log.warning("passing over %s, whose result on %s is wrong", choice, self._driver.name)
        return math.inf

    def _count(self, buffer: Buffer) -> int:
        return max(self._task.typical(buffer.size), 1)

    def _memory_of(self, storage: Any) -> DeviceMemory:
        if storage not in self._memory and not isinstance(storage, Buffer):
            self._memory[storage] = self._driver.constant(constant_bytes(storage), is_image(storage))
        elif storage not in self._memory:
            count = self._count(storage)
            content = self._random.random(count, np.float32) * (1 if storage.dtype.is_float else 100)
            self._memory[storage] = self._driver.filled(content.astype(storage.dtype.numpy).view(np.uint8))
        return self._memory[storage]


def _agree(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if np.array_equal(actual, expected):
        return True
    with np.errstate(all="ignore"):
        ours, theirs = (
            np.nan_to_num(array.astype(np.float32), nan=-1, posinf=1, neginf=-1)
            for array in (actual, expected)
        )
        if expected.dtype.kind in "iub":
            # Only a float sum that was then quantised can differ, and only by a step, here and there.
            return bool(np.abs(ours - theirs).max() <= 1 and np.mean(ours != theirs) < 0.01)
        return bool(np.square(ours - theirs).sum() <= tolerance**2 * np.square(theirs).sum())

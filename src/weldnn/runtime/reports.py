"""What `model.plan` and `model.profile` give: plain records that also print as tables."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from weldnn.errors import printable
from weldnn.module.records import Refusal
from weldnn.runtime.executor import Program, Step, Trace
from weldnn.runtime.shapes import Sizes

_SHOWN_NAMES = 4


@dataclass(frozen=True)
class Kernel:
    """One kernel on a backend, or one operator on the "host"."""

    number: int
    backend: str
    schedule: str
    # weldnn's own operators in it, and the nodes of the file that those stand for.
    operators: tuple[str, ...]
    nodes: tuple[str, ...]
    # The types of the tensors that it stores, and the numbers of the kernels whose results it reads.
    outputs: tuple[str, ...]
    sources: tuple[int, ...]
    # Why fusion went no further.
    stopped: str
    # These two are None until a run has set the free dimensions.
    multiply_accumulates: int | None
    bytes: int | None
    # Kernels of one segment run in one native call. `depth` counts the branches and loops around it.
    segment: int
    depth: int


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    refusals: tuple[Refusal, ...]
    # The device of each backend, and for each listed backend without one, why.
    devices: dict[str, str]
    unavailable: dict[str, str]
    # Why the model compiles for each shape or input value at run time, if it does.
    deferred: str

    def __len__(self) -> int:
        return len(self.kernels)

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self.kernels)

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def __str__(self) -> str:
        counts = collections.Counter(kernel.backend for kernel in self.kernels)
        lines = [f"{name}: {device}; kernels: {counts[name]}" for name, device in self.devices.items()]
        lines += [f"{name}: not available: {reason}" for name, reason in self.unavailable.items()]
        if self.deferred:
            lines.append(f"compiles when it runs, since {self.deferred}")
        for kernel in self.kernels:
            indent = "  " * kernel.depth
            operators, outputs = " + ".join(kernel.operators), ", ".join(kernel.outputs)
            lines.append(
                f"{kernel.number:4} {indent}{kernel.backend} {kernel.schedule}: {operators} -> {outputs}"
            )
            if kernel.nodes:
                lines.append(f"       {indent}nodes: {', '.join(kernel.nodes)}")
            if kernel.stopped:
                lines.append(f"       {indent}fusion stopped: {kernel.stopped}")
        lines += [
            f"{refusal.backend} did not take {refusal.operator} ({few(refusal.nodes)}): {refusal.reason}"
            for refusal in self.refusals
        ]
        return "\n".join(map(printable, lines))

    __repr__ = __str__


@dataclass(frozen=True)
class KernelTime:
    """A kernel in a loop is called many times in a run; `seconds` and the kernel's work are the sums."""

    kernel: Kernel
    seconds: float
    calls: int

    @property
    def gigamacs_per_second(self) -> float:
        return (self.kernel.multiply_accumulates or 0) / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return (self.kernel.bytes or 0) / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """The kernels that ran, in the plan's order."""

    kernels: tuple[KernelTime, ...]

    def __len__(self) -> int:
        return len(self.kernels)

    def __iter__(self) -> Iterator[KernelTime]:
        return iter(self.kernels)

    @property
    def seconds(self) -> float:
        return sum(timed.seconds for timed in self.kernels)

    def __str__(self) -> str:
        total = self.seconds
        lines = [f"{'':4} {'us':>9} {'share':>6} {'GMAC/s':>7} {'GB/s':>6}  kernel"]
        for timed in self.kernels:
            kernel = timed.kernel
            lines.append(
                f"{kernel.number:4} {timed.seconds * 1e6:9.1f} {timed.seconds / (total or 1):6.1%}"
                f" {timed.gigamacs_per_second:7.1f} {timed.gigabytes_per_second:6.1f}"
                f"  {kernel.backend} {kernel.schedule} -> {', '.join(kernel.outputs)}:"
                f" {few(kernel.nodes or kernel.operators)}"
            )
        return "\n".join(map(printable, [*lines, f"{'all':>4} {total * 1e6:9.1f}"]))

    __repr__ = __str__


def few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(names[:_SHOWN_NAMES]) + more


def _work(step: Step, sizes: Sizes) -> Sequence[int | None]:
    """Each kernel's multiply-accumulates and bytes in turn, or None where a size is not known."""
    work = step.report.work
    values = work.evaluate([sizes.get(name, 0) for name in work.symbols])
    is_open = [name not in sizes for name in work.symbols]
    for term in work.terms:
        is_open.append(any(is_open[place] for place in term.arguments))
    return [None if is_open[place] else value for place, value in zip(work.results, values)]


def _kernels(program: Program | None, sizes: Sizes) -> dict[Step, list[Kernel]]:
    found: dict[Step, list[Kernel]] = {}
    for segment, (step, depth) in enumerate(program.all_steps() if program else ()):
        work = _work(step, sizes)
        found[step] = [
            Kernel(
                **msgspec.structs.asdict(msgspec.structs.replace(record, depth=depth + record.depth)),
                backend=step.report.backend,
                multiply_accumulates=products,
                bytes=traffic,
                segment=segment,
            )
            for record, products, traffic in zip(step.report.kernels, work[::2], work[1::2])
        ]
    return found


def plan_of(
    program: Program | None,
    sizes: Sizes,
    devices: Mapping[str, str],
    unavailable: Mapping[str, str],
    deferred: str,
) -> Plan:
    kernels = _kernels(program, sizes)
    refusals = tuple(refusal for step in kernels for refusal in step.report.refusals)
    flat = tuple(kernel for group in kernels.values() for kernel in group)
    return Plan(flat, refusals, dict(devices), dict(unavailable), deferred)


def profile_of(program: Program | None, traces: Sequence[Trace]) -> Profile:
    kernels = _kernels(program, {})
    samples: dict[int, list[float]] = collections.defaultdict(lambda: [0.0] * len(traces))
    for run, trace in enumerate(traces):
        for step, _, seconds, _ in trace:
            for kernel, time in zip(kernels[step], seconds, strict=True):
                samples[kernel.number][run] += time
    # For each kernel that ran: its calls, its multiply-accumulates and its bytes.
    sums: dict[Kernel, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for step, sizes, _, calls in traces[-1]:
        work = [value or 0 for value in _work(step, sizes)]
        for kernel, count, products, traffic in zip(kernels[step], calls, work[::2], work[1::2]):
            if count:
                sums[kernel].update(calls=count, products=count * products, bytes=count * traffic)
    timed = [
        KernelTime(
            dataclasses.replace(kernel, multiply_accumulates=summed["products"], bytes=summed["bytes"]),
            statistics.median(samples[kernel.number]),
            summed["calls"],
        )
        for kernel, summed in sums.items()
    ]
    return Profile(tuple(sorted(timed, key=lambda item: item.kernel.number)))

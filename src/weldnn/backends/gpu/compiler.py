"""From a graph to an artifact: fuse, choose a schedule for each kernel, write and build the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weldnn import settings
from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.gpu import schedules
from weldnn.backends.gpu.driver import Driver
from weldnn.backends.gpu.pools import Pools
from weldnn.backends.gpu.results import TuningResults
from weldnn.backends.gpu.schedules.base import GpuKernel, Task, dialect_for
from weldnn.backends.gpu.target import GpuTarget
from weldnn.codegen.c import KERNEL_NAME, POOL_UNIT
from weldnn.expr import Dim, Expr, as_dim
from weldnn.graph import Graph
from weldnn.module import formulas
from weldnn.plan.fusion import fuse
from weldnn.runtime import platform
from weldnn.runtime.parallel import parallel_map

# A module has at least this many kernels, since each start of the device's compiler has a price.
_SMALLEST_MODULE = 2
_IMAGE_SIDE = 384


def _expected_sizes(graph: Graph) -> dict[Expr, int]:
    """A free batch is usually 1, and the side of an image longer than a sequence."""
    tensors = [tensor for tensor in graph.inputs.values() if tensor.rank > 1]
    guesses = [(size, _IMAGE_SIDE) for tensor in tensors if tensor.rank == 4 for size in tensor.shape]
    guesses += [(tensor.shape[0], 1) for tensor in tensors]
    return {size: guess for size, guess in guesses if isinstance(size, Expr) and size.op == "symbol"}


def plan_tasks(graph: Graph, target: GpuTarget) -> list[Task]:
    groups = fuse(graph, schedules.reads_once)
    return schedules.cut_into_tasks(Task(tuple(groups), target, {}, _expected_sizes(graph)))


def module_source(texts: Mapping[str, str], target: GpuTarget) -> str:
    """One source file with these kernels, by name."""
    return "\n".join(
        [dialect_for(target).prelude, *(text.replace(KERNEL_NAME, name) for name, text in texts.items())]
    )


def build_kernels(
    kernels: Sequence[str], target: GpuTarget, build: Callable[[str], bytes]
) -> tuple[list[bytes], list[tuple[int, str]]]:
    """The modules, and each kernel's module and name. Kernels of equal text are built once."""
    texts = list(dict.fromkeys(kernels))
    if not texts:
        return [], []
    count = (
        max(min(platform.usable_cores(), len(texts) // _SMALLEST_MODULE), 1)
        if target.builds_in_parallel
        else 1
    )
    places = {text: (number % count, f"kernel_{number}") for number, text in enumerate(texts)}
    sources = [
        module_source({places[text][1]: text for text in texts[module::count]}, target)
        for module in range(count)
    ]
    for number, source in enumerate(sources):
        settings.dump(f"kernels_{number}.{'cu' if target.language == 'cuda' else 'cl'}", source)
    return list(parallel_map(build, sources, count)), [places[text] for text in kernels]


def _write_kernels(
    tasks: Sequence[Task], results: TuningResults
) -> tuple[list[tuple[GpuKernel, int]], list[KernelReport]]:
    """Each kernel, with the number of its report."""
    kernels: list[tuple[GpuKernel, int]] = []
    reports: list[KernelReport] = []
    for task in tasks:
        choice = schedules.choose(task, results.get(task.key))
        written = choice.schedule.emit(task, choice.parameters)
        starts = sorted({0, *(kernel.first_group for kernel in written)})
        kernels += [(kernel, len(reports) + starts.index(kernel.first_group)) for kernel in written]
        for start, stop in itertools.pairwise([*starts, None]):
            groups = task.groups[start:stop]
            nodes = [node for group in groups for node in group.nodes]
            outputs = [tensor for tensor in task.outputs if tensor.producer in nodes]
            reports.append(KernelReport(str(choice), nodes, outputs, groups[-1].stopped))
    return kernels, reports


def compile_tasks(
    graph: Graph,
    symbols: Sequence[Expr],
    tasks: Sequence[Task],
    target: GpuTarget,
    results: TuningResults,
    driver: Driver,
) -> tuple[Artifact, list[KernelReport]]:
    kernels, reports = _write_kernels(tasks, results)
    uses = [[key for key in kernel.writer.parameters if not isinstance(key, Expr)] for kernel, _ in kernels]
    pools = Pools([*graph.inputs.values(), *graph.outputs.values()], uses, target.pool_bytes)
    rendered = [kernel.writer.source(lambda storage: pools.place(storage).pool) for kernel, _ in kernels]
    modules, names = build_kernels([text for text, _ in rendered], target, driver.build)
    values: dict[Dim, int] = {}

    def value(size: Dim) -> int:
        """Where the executable finds a size among the results of the formulas."""
        return values.setdefault(as_dim(size), len(values))

    description: dict[str, Any] = {
        "inputs": len(graph.inputs),
        "outputs": len(graph.outputs),
        "symbols": len(symbols),
        "reports": len(reports),
        "modules": len(modules),
        "images": pools.images,
        "blocks": [value(size) for size in pools.block_sizes],
        "transfers": [(pool[1], value(start), value(size)) for (pool, start), size in pools.transfers],
        "kernels": [
            {
                "module": module,
                "name": name,
                "work_groups": value(kernel.work_groups),
                "threads": kernel.writer.threads,
                "pools": taken,
                "values": [
                    value(key if isinstance(key, Expr) else pools.place(key).start // POOL_UNIT)
                    for key in kernel.writer.parameters
                ],
                "report": report,
            }
            for (kernel, report), (_, taken), (module, name) in zip(kernels, rendered, names)
        ],
    }
    description["formulas"] = formulas.encode(list(values), symbols)
    blobs = {f"module_{number}": memoryview(module) for number, module in enumerate(modules)}
    blobs |= {f"constants_{number}": content.data for number, content in enumerate(pools.constants)}
    return Artifact(description, blobs | {"launcher": memoryview(driver.build_launcher())}), reports

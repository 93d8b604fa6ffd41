"""From a graph's tasks to an artifact: choose each one's schedule, then write and build the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import msgspec

from weldnn import settings
from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.gpu import schedules
from weldnn.backends.gpu.description import Formula, GpuDescription, LaunchRecord, TransferRecord
from weldnn.backends.gpu.driver import Driver
from weldnn.backends.gpu.pools import Pools, pack_constants
from weldnn.backends.gpu.results import TuningResults
from weldnn.backends.gpu.schedules.base import GpuKernel, Task, dialect_for
from weldnn.backends.gpu.target import GpuTarget
from weldnn.codegen.c import KERNEL_NAME, POOL_UNIT
from weldnn.compiler import progress
from weldnn.expr import Dim, Expr, as_dim
from weldnn.graph import Graph
from weldnn.plan.symbols import formulas_of
from weldnn.runtime import platform
from weldnn.runtime.parallel import parallel_map

# Each start of the device's compiler has a fixed cost, so modules are not made smaller than this.
_MIN_KERNELS_PER_MODULE = 2


def module_source(texts: Mapping[str, str], target: GpuTarget) -> str:
    """One source file with these kernels, by name."""
    kernels = (text.replace(KERNEL_NAME, name) for name, text in texts.items())
    return "\n".join([dialect_for(target).prelude, *kernels])


def _build_modules(
    kernels: Sequence[str], target: GpuTarget, driver: Driver
) -> tuple[list[bytes], dict[str, tuple[int, str]]]:
    """The binaries, and for each kernel's text its module and its name. Equal kernels are built once."""
    texts = list(dict.fromkeys(kernels))
    threads = platform.usable_cores() if target.builds_in_parallel else 1
    count = max(min(threads, len(texts) // _MIN_KERNELS_PER_MODULE), 1) if texts else 0
    places = {text: (number % count, f"kernel_{number}") for number, text in enumerate(texts)}
    modules = [{places[text][1]: text for text in texts[module::count]} for module in range(count)]
    sources = [module_source(module, target) for module in modules]
    for number, source in enumerate(sources):
        settings.dump(f"kernels_{number}.{'cu' if target.language == 'cuda' else 'cl'}", source)
    binaries = progress.track(parallel_map(driver.build, sources, threads), "Building kernels", len(sources))
    return list(binaries), places


def _write_kernels(
    tasks: Sequence[Task], results: TuningResults
) -> tuple[dict[GpuKernel, int], list[KernelReport]]:
    """The kernels in order, each with the number of its report, and the reports."""
    kernels: dict[GpuKernel, int] = {}
    reports: list[KernelReport] = []
    for task in progress.track(tasks, "Writing kernels", len(tasks)):
        choice = schedules.choose(task, results.get(task.key).choice)
        written = choice.schedule.emit(task, choice.parameters)
        starts = sorted({0, *(kernel.first_group for kernel in written)})
        kernels |= {kernel: len(reports) + starts.index(kernel.first_group) for kernel in written}
        for start, stop in itertools.pairwise([*starts, None]):
            groups = task.groups[start:stop]
            nodes = [node for group in groups for node in group.nodes]
            outputs = [tensor for tensor in task.outputs if tensor.producer in nodes]
            reports.append(KernelReport(schedules.label(choice), nodes, outputs, groups[-1].stopped))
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
    uses = [[key for key in kernel.writer.parameters if not isinstance(key, Expr)] for kernel in kernels]
    pools = Pools([*graph.inputs.values(), *graph.outputs.values()], uses, target.pool_bytes)
    sources = [kernel.writer.source(lambda storage: pools.ranges[storage].pool) for kernel in kernels]
    modules, places = _build_modules([text for text, _ in sources], target, driver)
    sizes: dict[Dim, Formula] = {}

    def formula(size: Dim) -> Formula:
        return sizes.setdefault(as_dim(size), len(sizes))

    launches = []
    for ((writer, work_groups, _), report), (text, used_pools) in zip(kernels.items(), sources):
        values = [
            formula(key if isinstance(key, Expr) else pools.ranges[key].start // POOL_UNIT)
            for key in writer.parameters
        ]
        launches.append(
            LaunchRecord(*places[text], formula(work_groups), writer.threads, used_pools, values, report)
        )
    copies = [TransferRecord(pool, formula(start), formula(size)) for pool, start, size in pools.transfers]
    pool_records = list(zip(pools.kinds, map(formula, pools.sizes)))
    description = GpuDescription(
        pools=pool_records,
        uploads=copies[: len(graph.inputs)],
        launches=launches,
        downloads=copies[len(graph.inputs) :],
        output_count=len(graph.outputs),
        report_count=len(reports),
        has_free_dimensions=bool(symbols),
        formulas=formulas_of(list(sizes), symbols),
    )
    blobs = {"launcher": memoryview(driver.build_launcher())}
    blobs |= {f"module_{number}": memoryview(module) for number, module in enumerate(modules)}
    blobs |= {f"pool_{number}": pack_constants(starts).data for number, starts in pools.constants.items()}
    return Artifact(msgspec.to_builtins(description), blobs), reports

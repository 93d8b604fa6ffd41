"""From a graph to an artifact: fuse, choose a schedule for each kernel, write and build the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from weldnn import formulas, settings, system
from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.gpu import schedules
from weldnn.backends.gpu.driver import Driver
from weldnn.backends.gpu.results import TuningResults
from weldnn.backends.gpu.schedules.base import Kernel, Task, dialect_for
from weldnn.backends.gpu.target import Target
from weldnn.expr import Dim, Expr, as_dim, maximum
from weldnn.graph import Graph
from weldnn.plan.fusion import fuse
from weldnn.plan.memory import Buffer, Role, plan_slots
from weldnn.writer.c import BAD_INDEX_FLAG, KERNEL_NAME

# A module has at least this many kernels, since each start of the device's compiler has a price.
_SMALLEST_MODULE = 2
_IMAGE_SIDE = 384


def _expected_sizes(graph: Graph) -> dict[Expr, int]:
    """A free batch is usually 1, and the side of an image longer than a sequence."""
    tensors = [tensor for tensor in graph.inputs.values() if tensor.rank > 1]
    guesses = [(size, _IMAGE_SIDE) for tensor in tensors if tensor.rank == 4 for size in tensor.shape]
    guesses += [(tensor.shape[0], 1) for tensor in tensors]
    return {size: guess for size, guess in guesses if isinstance(size, Expr) and size.op == "symbol"}


def plan_tasks(graph: Graph, target: Target) -> list[Task]:
    """The graph's groups in order, with neighbours paired where one schedule takes both."""
    layouts: dict[Any, Any] = {}
    tasks: list[Task] = []
    expected = _expected_sizes(graph)
    for group in fuse(graph, schedules.reads_once):
        if tasks and len(tasks[-1].groups) == 1:
            pair = Task((*tasks[-1].groups, group), target, layouts, expected)
            if schedules.takes_pair(pair):
                tasks[-1] = pair
                continue
        tasks.append(Task((group,), target, layouts, expected))
    return tasks


def module_source(texts: Mapping[str, str], target: Target) -> str:
    """One source file with these kernels, by name."""
    return "\n".join(
        [dialect_for(target).prelude, *(text.replace(KERNEL_NAME, name) for name, text in texts.items())]
    )


def build_kernels(
    kernels: Sequence[Kernel], target: Target, build: Callable[[str], bytes]
) -> tuple[list[bytes], list[tuple[int, str]]]:
    """The modules, and each kernel's module and name. Kernels of equal text are built once."""
    texts = list(dict.fromkeys(kernel.source for kernel in kernels))
    if not texts:
        return [], []
    count = 1 if target.is_processor else max(min(system.usable_cores(), len(texts) // _SMALLEST_MODULE), 1)
    places = {text: (number % count, f"kernel_{number}") for number, text in enumerate(texts)}
    sources = [
        module_source({places[text][1]: text for text in texts[module::count]}, target)
        for module in range(count)
    ]
    for number, source in enumerate(sources):
        settings.dump(f"kernels_{number}.{'cu' if target.language == 'cuda' else 'cl'}", source)
    with ThreadPoolExecutor(count, "weldnn-build") as pool:
        return list(pool.map(build, sources)), [places[kernel.source] for kernel in kernels]


def constant_bytes(storage: Any) -> np.ndarray:
    content = np.ascontiguousarray(storage.value).reshape(-1).view(np.uint8)
    return content if content.size else np.zeros(storage.dtype.size, np.uint8)


def _plan_blocks(graph: Graph, kernels: Sequence[Kernel]) -> tuple[dict[Buffer, int], list[Dim]]:
    """The block of each buffer, and the bytes of each block."""
    arguments = [*graph.inputs.values(), *graph.outputs.values()]
    sizes: list[Dim] = [tensor.type.size * tensor.dtype.size for tensor in arguments] + [4]
    numbers = {BAD_INDEX_FLAG: len(arguments)}
    uses = [[key for key in kernel.parameters if isinstance(key, Buffer)] for kernel in kernels]
    numbers |= {key: key.slot for key in itertools.chain(*uses) if key.role is Role.ARGUMENT}
    for slot in plan_slots([[key for key in keys if key not in numbers] for keys in uses]):
        numbers |= dict.fromkeys(slot, len(sizes))
        sizes.append(0)
        for buffer in slot:
            sizes[-1] = as_dim(maximum(sizes[-1], buffer.size * buffer.dtype.size))
    return numbers, sizes


def compile_tasks(
    graph: Graph,
    symbols: Sequence[Expr],
    tasks: Sequence[Task],
    results: TuningResults,
    driver: Driver,
) -> tuple[Artifact, list[KernelReport]]:
    kernels: list[Kernel] = []
    owners: list[int] = []
    reports: list[KernelReport] = []
    for task in tasks:
        choice = schedules.choose(task, results.get(task.key))
        kernels += choice.schedule.emit(task, choice.parameters)
        owners += [len(reports)] * (len(kernels) - len(owners))
        last = task.groups[-1]
        nodes = [node for group in task.groups for node in group.nodes]
        reports.append(KernelReport(str(choice), nodes, last.outputs, last.stopped))
    modules, places = build_kernels(kernels, tasks[0].target, driver.build) if tasks else ([], [])
    numbers, sizes = _plan_blocks(graph, kernels)
    constants: dict[Any, int] = {}

    def argument(key: Any) -> tuple[str, int]:
        if isinstance(key, Expr):
            return "size", symbols.index(key)
        if isinstance(key, Buffer):
            return "block", numbers[key]
        return "constant", constants.setdefault(key, len(constants))

    launches = [
        {
            "module": module,
            "name": name,
            "threads": kernel.threads,
            "arguments": [argument(key) for key in kernel.parameters],
            "report": owner,
        }
        for kernel, (module, name), owner in zip(kernels, places, owners)
    ]
    description = {
        "inputs": len(graph.inputs),
        "outputs": len(graph.outputs),
        "symbols": len(symbols),
        "blocks": len(sizes),
        "reports": len(reports),
        "checks_indices": any(BAD_INDEX_FLAG in kernel.parameters for kernel in kernels),
        "formulas": formulas.encode([*sizes, *(kernel.work_groups for kernel in kernels)], symbols),
        "kernels": launches,
        "modules": [f"module_{number}" for number in range(len(modules))],
        "constants": [
            (f"constant_{number}", getattr(key, "image", False)) for key, number in constants.items()
        ],
    }
    blobs = {f"module_{number}": memoryview(module) for number, module in enumerate(modules)}
    blobs |= {f"constant_{number}": constant_bytes(key).data for key, number in constants.items()}
    blobs["launcher"] = memoryview(driver.build_launcher())
    return Artifact(description, blobs), reports

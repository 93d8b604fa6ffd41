"""A kernel for any group, from its operators' own expressions: each thread computes a few elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task, clamped, run_of, store_inside
from weldnn.backends.gpu.schedules.costs import KernelUsage, cycles
from weldnn.backends.gpu.schedules.nests import (
    extents_of,
    shared_reductions,
    single_nest,
    split_axes,
    stores_at,
    variables_in,
    work_per_element,
)
from weldnn.codegen.wide import WideWriter
from weldnn.expr import Expr, as_dim, element_count
from weldnn.graph import Shape, ceil_divide, unflatten
from weldnn.plan.groups import Nest


@dataclass(frozen=True)
class ElementBlock:
    """Each thread owns `width` neighbours along the last axis, times `height` along the one before."""

    width: int = 1
    height: int = 1
    threads: int = 64


def block_counts(nest: Nest, block: ElementBlock) -> Shape:
    extents = extents_of(variables_in(nest.axes))
    steps = ((1,) * len(extents) + (block.height, block.width))[2:]
    return tuple(ceil_divide(extent, step) for extent, step in zip(extents, steps))


def write_block(writer: WideWriter, nest: Nest, block: ElementBlock, number: Expr) -> None:
    """The stores of the `number`th block of a nest. A thread past the last block stores nothing."""
    axes, counts = variables_in(nest.axes), block_counts(nest, block)
    number, is_inside = clamped(writer, writer.opaque(number), element_count(counts))
    steps = ((1,) * len(axes) + (block.height, block.width))[2:]
    points = [({}, is_inside)]  # type: ignore[var-annotated]
    for axis, start, step in zip(axes, unflatten(number, counts), steps):
        # A plain position stays as it is, so that offsets can put the thread's number together again.
        run = run_of(writer, start, step, as_dim(axis.data.extent)) if step > 1 else [(start, True)]
        points = [(at | {axis: position}, inside & own) for at, inside in points for position, own in run]
    store_inside(writer, [(inside, stores_at(nest.stores, at)) for at, inside in points])


def element_kernel(task: Task, nest: Nest, block: ElementBlock) -> GpuKernel:
    writer = task.writer(block.threads)
    work_groups = ceil_divide(element_count(block_counts(nest, block)), block.threads)
    write_block(writer, nest, block, writer.work_group(work_groups) * block.threads + writer.thread)
    return GpuKernel(writer, work_groups)


def _refuse_elements(task: Task) -> str | None:
    nest = single_nest(task)
    if nest is None:
        return "it has several steps"
    return "its elements share a reduction" if shared_reductions(nest) and split_axes(nest)[1] else None


def block_candidates(task: Task, nest: Nest, heights: Sequence[int] = (1,)) -> Iterator[ElementBlock]:
    extents = (1, 1, *extents_of(variables_in(nest.axes)))
    is_narrow = all(store.buffer.dtype.size == 1 for store in nest.stores)
    for width in (1, 4, 16) if is_narrow and work_per_element(nest) <= 2 else (1, 4):
        for height in heights:
            if extents[-1] % width == 0 and height <= task.typical(extents[-2]):
                sizes = {min(threads, task.target.max_threads) for threads in (64, 128, 256)}
                yield from (ElementBlock(width, height, threads) for threads in sorted(sizes))


def block_cost(task: Task, nest: Nest, block: ElementBlock, reuse: float = 1.0) -> float:
    """`reuse` is the share of a block's loads that are left once its rows share them."""
    work, elements = work_per_element(nest), block.width * block.height
    usage = KernelUsage(
        work_groups=math.ceil(task.typical(element_count(block_counts(nest, block))) / block.threads),
        threads=block.threads,
        instructions=30 + elements * (10 + 2 * work) + 6 * work * block.height * reuse,
        loads=work * block.height * reuse * (1 + block.width) / 5,
        round_trips=1 + (work // 4 if work > 100 else 0),
        registers=min(24 + elements * min(work, 8), 128),
    )
    return cycles(task.target, usage)


ELEMENTS = Schedule(
    "elements",
    _refuse_elements,
    lambda task: block_candidates(task, task.work[0]),  # type: ignore[arg-type]
    lambda task, block: block_cost(task, task.work[0], block),  # type: ignore[arg-type]
    lambda task, block: [element_kernel(task, task.work[0], block)],  # type: ignore[arg-type]
)

"""Work in several parts: copies that go side by side in one kernel, and the steps of a procedure."""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task
from weldnn.backends.gpu.schedules.elements import ElementBlock, block_counts, element_kernel, write_block
from weldnn.backends.gpu.schedules.nests import (
    define_position,
    extents_of,
    shared_reductions,
    single_nest,
    term_count,
    variables_in,
)
from weldnn.backends.gpu.schedules.rows import RowReductions, Team
from weldnn.codegen.wide import WideWriter
from weldnn.expr import constant, element_count
from weldnn.graph import Pattern, Procedure, ceil_divide
from weldnn.plan.groups import Nest, Serial, Work

# OpenCL promises only 1024 bytes for a kernel's arguments.
_MOST_COPIES = 64
# A thread adds up this many terms faster than a team could share them.
_SHORT_SUM = 16


def _copy_kernel(task: Task, nests: Sequence[Nest], threads: int) -> GpuKernel:
    """Nests that do not depend on each other, each on its own range of work-groups."""
    writer = task.writer(threads)
    blocks = [
        ElementBlock(4 if (1, *extents_of(variables_in(nest.axes)))[-1] % 4 == 0 else 1) for nest in nests
    ]
    counts = [ceil_divide(element_count(block_counts(*pair)), threads) for pair in zip(nests, blocks)]
    work_group, start = writer.work_group(sum(counts)), 0
    for nest, block, count in zip(nests, blocks, counts):
        with writer.when((work_group >= start) & (work_group < start + count)):
            own = writer.bind(writer(work_group - start), (0, (work_group + count).high - work_group.high))
            write_block(writer, nest, block, own * threads + writer.thread)
        start += count  # type: ignore[assignment]
    return GpuKernel(writer, sum(counts))


def is_copy(task: Task) -> bool:
    """Whether the task is only movement and arithmetic on single elements."""
    patterns = (getattr(group.anchor.op, "pattern", None) for group in task.groups)
    return len(task.groups) < _MOST_COPIES // 2 and all(
        pattern in (Pattern.ELEMENTWISE, Pattern.RESHAPE, Pattern.MOVEMENT) for pattern in patterns
    )


def _team(task: Task, nest: Nest, threads: int) -> Team | None:
    """A team for each row, if the step has few rows and long reductions."""
    if not task.target.is_desktop or not shared_reductions(nest):
        return None
    rows = RowReductions(nest)
    if not isinstance(rows.count, int) or not 0 < 2 * rows.count <= threads:
        return None
    count = _power_of_two(rows.count)
    is_long = max(task.typical(term_count(node)) for node in rows.reductions) > 2 * _SHORT_SUM
    return Team(threads // count, count) if is_long else None


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def _useful_threads(task: Task, work: Work) -> int:
    if isinstance(work, Serial):
        return max((_useful_threads(task, part) for part in work.work), default=1)
    terms = max((task.typical(term_count(node)) for node in shared_reductions(work)), default=0)
    return task.typical(element_count(extents_of(variables_in(work.axes)))) * max(terms // _SHORT_SUM, 1)


def _write_steps(writer: WideWriter, task: Task, work: Work) -> None:
    if isinstance(work, Serial):
        with writer.loop_over(work.counter):
            for part in work.work:
                _write_steps(writer, task, part)
        return
    if team := _team(task, work, writer.threads):
        with writer.scope():
            RowReductions(work).write(writer, team, constant(0))
    else:
        axes = variables_in(work.axes)
        with writer.loop(element_count(extents_of(axes)), writer.thread, writer.threads) as offset:
            define_position(writer, axes, offset)
            for store in work.stores:
                writer.store(*store)
    writer.barrier("global")


def _serial_kernel(task: Task, serial: Serial) -> GpuKernel:
    """Only the threads of one work-group can wait for each other, so one runs the whole loop."""
    most = min(task.target.max_threads, 512 if task.target.is_desktop else 128)
    writer = task.writer(_power_of_two(min(_useful_threads(task, serial), most // 2 + 1)))
    _write_steps(writer, task, serial)
    return GpuKernel(writer, 1)


def _step_kernels(task: Task, block: ElementBlock) -> list[GpuKernel]:
    if isinstance(task.groups[0].anchor.op, Procedure):
        return [
            _serial_kernel(task, work) if isinstance(work, Serial) else element_kernel(task, work, block)
            for work in task.work
        ]
    nests = [nest for nest in task.work if isinstance(nest, Nest)]
    starts = range(0, len(nests), _MOST_COPIES)
    return [_copy_kernel(task, nests[start : start + _MOST_COPIES], block.threads) for start in starts]


STEPS = Schedule(
    "steps",
    lambda task: "it has one step" if single_nest(task) else None,
    lambda task: [ElementBlock(threads=min(128, task.target.max_threads))],
    lambda task, block: 0.0,
    _step_kernels,
)

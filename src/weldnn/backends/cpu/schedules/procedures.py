"""Shares a procedure, such as a recurrent layer, among threads, though its steps depend on each other.

Where a step is large, the plan runs the loop, and threads share each step by itself:

    for each time step:                             # a loop of the plan
        the matmul, a part of its columns for each thread, whose weights then stay in that core's L2
        the small steps after it, on one thread

Small procedures that do not depend on each other, such as a bidirectional layer's two, get a thread each.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules.base import Repeated, ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import PlannedLoop, SerialLoop, plan_loops
from weldnn.backends.cpu.workload import CYCLES_TO_SHARE, Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, symbol
from weldnn.graph import HostOperator, Procedure, Tensor, typical
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer

# The generic schedule counts instructions. In a step that threads wait for, the difference matters.
_INSTRUCTIONS_PER_CYCLE = 4


def _cycles(loop: PlannedLoop) -> Dim:
    if isinstance(loop, SerialLoop):
        return loop.counter.data.extent * sum(map(_cycles, loop.body))
    return loop.cycles // _INSTRUCTIONS_PER_CYCLE


def _is_shared(loop: PlannedLoop) -> bool:
    if isinstance(loop, SerialLoop):
        return any(map(_is_shared, loop.body))
    return loop.shared_trips != 1 and typical(_cycles(loop)) >= CYCLES_TO_SHARE


def schedule(group: Group, later: collections.deque[Group], isa: InstructionSet) -> ScheduledKernel | None:
    """None if the procedure waits, as a sibling of one of the `later` groups, to run beside that."""
    parts = [plan_loops(each.work(), isa) for each in (group, *group.siblings)]
    if not group.siblings and any(map(_is_shared, parts[0])):
        steps = shared_steps(group, parts[0], {})
        # The profile counts the calls of the first kernel, so that must run once.
        first = steps.pop(0) if isinstance(steps[0], ScheduledKernel) else _kernel(group, [], {}, False)
        assert isinstance(first, ScheduledKernel)
        return first._replace(schedule="generic, step by step", followers=steps)
    cycles = sum(map(_cycles, itertools.chain(*parts)))
    is_worth_a_thread = Workload(2, 1, 2 * cycles).is_ever_shared
    if not group.siblings and is_worth_a_thread and (partner := _partner(group, later)):
        partner.siblings.append(group)
        partner.outputs += group.outputs
        return None

    def emit(writer: KernelWriter, span: Span, _: Span) -> None:
        for number, loops in enumerate(parts):
            with writer.when((span[0] <= number) & (number < span[1])):
                for loop in loops:
                    loop.emit(writer)

    return ScheduledKernel("generic", [group], Workload(len(parts), 1, cycles), emit)


def _partner(group: Group, later: Sequence[Group]) -> Group | None:
    """The next procedure of the same kind and size, if nothing up to it needs this one's results."""

    def buffers(tensors: Sequence[Tensor]) -> set[Buffer]:
        return {group.accessors.views[tensor].buffer for tensor in tensors}

    for other in later:
        if isinstance(other.anchor.op, HostOperator) or buffers(group.outputs) & buffers(other.inputs):
            return None
        if isinstance(other.anchor.op, Procedure):
            is_alike = type(other.anchor.op) is type(group.anchor.op) and not other.siblings
            return other if is_alike and other.anchor.output.type == group.anchor.output.type else None
    return None


def shared_steps(
    group: Group, loops: Sequence[PlannedLoop], counters: dict[Expr, Expr]
) -> list[ScheduledKernel | Repeated]:
    """`counters` has the free dimension that stands for the variable of each loop around these."""
    steps: list[ScheduledKernel | Repeated] = []
    for is_shared, alike in itertools.groupby(loops, _is_shared):
        if not is_shared:
            steps.append(_kernel(group, list(alike), counters, is_shared=False))
            continue
        for loop in alike:
            if isinstance(loop, SerialLoop):
                counter = symbol(f"step#{len(counters)}", minimum=0)
                body = shared_steps(group, loop.body, counters | {loop.counter: counter})
                steps.append(Repeated(counter, loop.counter.data.extent, body))
            else:
                steps.append(_kernel(group, [loop], counters, is_shared=True))
    return steps


def _kernel(
    group: Group, loops: Sequence[PlannedLoop], counters: dict[Expr, Expr], is_shared: bool
) -> ScheduledKernel:
    def emit(writer: KernelWriter, span: Span, _: Span) -> None:
        for variable, counter in counters.items():
            writer.define(variable, writer(counter))
        for loop in loops:
            loop.emit(writer, span if is_shared else None)

    workload = Workload(loops[0].shared_trips if is_shared else 1, 1, sum(map(_cycles, loops)))
    return ScheduledKernel("generic", [group], workload, emit)

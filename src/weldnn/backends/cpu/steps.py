"""A graph once its kernels are written: what the planner turns into instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.expr import Dim, Expr
from weldnn.graph import Graph
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer, Role


class WrittenKernel(NamedTuple):
    scheduled: ScheduledKernel
    # The free dimensions and the storages that it takes.
    parameters: tuple[Any, ...]
    # Its numbers in `Builds` and among the reports.
    build: int
    report: int
    # False for the later kernels of one report, whose time counts but whose calls do not.
    counts_as_call: bool = True

    def buffers(self, role: Role) -> list[Buffer]:
        return [each for each in self.parameters if isinstance(each, Buffer) and each.role is role]


class Scope(NamedTuple):
    graph: Graph
    steps: list[Step]


class Nested(NamedTuple):
    """A branch or a loop, with a scope for each of its subgraphs."""

    group: Group
    scopes: list[Scope]

    @property
    def steps(self) -> list[Step]:
        return [step for scope in self.scopes for step in scope.steps]


class Counted(NamedTuple):
    """Steps that run for each value of a counter."""

    counter: Expr
    trips: Dim
    steps: list[Step]


Step: TypeAlias = "WrittenKernel | Nested | Counted"


def in_place_pairs(scope: Scope) -> dict[int, int]:
    """For each output that may be the very memory of an input of equal shape, that input. Both are slots.

    The output starts as a copy of the input, and nothing reads the input after that copy.
    """
    pairs: dict[int, int] = {}
    used_later: set[Buffer] = set()
    for step in reversed(scope.steps):
        if isinstance(step, Nested):
            views = step.group.accessors.views
            used_later.update(views[tensor].buffer for tensor in step.group.inputs)
            continue
        for kernel in kernels_in([step]):
            if (pair := kernel.scheduled.copies) and pair[0] not in used_later:
                pairs[pair[1].slot] = pair[0].slot
            used_later.update(kernel.buffers(Role.ARGUMENT))
    return pairs


def kernels_in(steps: Sequence[Step]) -> Iterator[WrittenKernel]:
    for step in steps:
        yield from [step] if isinstance(step, WrittenKernel) else kernels_in(step.steps)

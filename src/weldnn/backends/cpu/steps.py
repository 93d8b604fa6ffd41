"""A graph once its kernels are written: what the planner turns into instructions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from weldnn.backends.cpu.schedules.base import ScheduledKernel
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

    def buffers(self, role: Role) -> list[Buffer]:
        return [each for each in self.parameters if isinstance(each, Buffer) and each.role is role]


class Scope(NamedTuple):
    graph: Graph
    steps: list[Step]

    def kernels(self) -> Iterator[WrittenKernel]:
        for step in self.steps:
            if isinstance(step, WrittenKernel):
                yield step
            else:
                yield from (kernel for scope in step.scopes for kernel in scope.kernels())


class Nested(NamedTuple):
    """A branch or a loop, with a scope for each of its subgraphs."""

    group: Group
    scopes: list[Scope]


Step: TypeAlias = "WrittenKernel | Nested"

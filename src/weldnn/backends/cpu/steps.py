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


def kernels_in(steps: Sequence[Step]) -> Iterator[WrittenKernel]:
    for step in steps:
        yield from [step] if isinstance(step, WrittenKernel) else kernels_in(step.steps)

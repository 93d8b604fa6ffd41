"""What a schedule gives the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr
from weldnn.graph import Node
from weldnn.plan.groups import Group

# A start and a stop.
Span = tuple[Expr, Expr]


class ScheduledKernel(NamedTuple):
    """`emit(writer, rows, columns)` writes the code for a rectangle of the workload's grid."""

    schedule: str
    groups: list[Group]
    workload: Workload
    emit: Callable[[KernelWriter, Span, Span], None]

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self.groups for node in group.nodes]

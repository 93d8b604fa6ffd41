"""What a schedule gives the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr
from weldnn.graph import Node
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer

# A start and a stop.
Span = tuple[Expr, Expr]


class ScheduledKernel(NamedTuple):
    """`emit(writer, rows, columns)` writes the code for a rectangle of the workload's grid."""

    schedule: str
    groups: list[Group]
    workload: Workload
    emit: Callable[[KernelWriter, Span, Span], None]
    # A free dimension that this kernel decides, and the int64 where it leaves the size.
    measures: tuple[Expr, Buffer] | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self.groups for node in group.nodes]

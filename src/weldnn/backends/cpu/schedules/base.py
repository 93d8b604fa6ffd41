"""What a schedule gives the backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr
from weldnn.graph import Node
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer
from weldnn.plan.work import has_elements

# A start and a stop.
Span = tuple[Expr, Expr]


class Measurement(NamedTuple):
    """A kernel leaves an int64 in `buffer`. That plus `offset` is the size of a free dimension."""

    symbol: Expr
    buffer: Buffer
    offset: int
    bad_size: str


class ScheduledKernel(NamedTuple):
    """`emit(writer, rows, columns)` writes the code for a rectangle of the workload's grid."""

    schedule: str
    groups: list[Group]
    workload: Workload
    emit: Callable[[KernelWriter, Span, Span], None]
    measures: Measurement | None = None
    # Further kernels that belong to the same groups.
    followers: Sequence[ScheduledKernel | Repeated] = ()
    # If it does no more than copy one buffer into another: the two. It is left out where they are the same.
    copies: tuple[Buffer, Buffer] | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self.groups for node in group.nodes]

    def unless_empty(self) -> ScheduledKernel:
        """This kernel, doing nothing where its outputs are empty.

        Tuned schedules take each axis to have a first and a last element, to which they move partial tiles.
        """
        has_work = has_elements(self.groups[-1].outputs)

        def emit(writer: KernelWriter, rows: Span, columns: Span) -> None:
            with writer.when(has_work):
                self.emit(writer, rows, columns)

        return self if has_work == 1 else self._replace(emit=emit)


class Repeated(NamedTuple):
    """Kernels that the plan launches for each value of a counter, which they take as a free dimension."""

    counter: Expr
    trips: Dim
    body: Sequence[ScheduledKernel | Repeated]

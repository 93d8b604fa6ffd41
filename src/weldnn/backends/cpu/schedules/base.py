"""What a schedule gives the backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, as_expr, select
from weldnn.plan.groups import Group

# A start and a stop.
Span = tuple[Expr, Expr]


@dataclass(frozen=True)
class Kernel:
    """`emit(writer, part, parts)` writes one thread's share.

    `cycles` is about what one thread needs for it all.
    """

    schedule: str
    groups: list[Group]
    cycles: Dim
    emit: Callable[[KernelWriter, Expr, Expr], None]
    is_parallel: bool = True


def share(writer: KernelWriter, count: Dim, part: Expr, parts: Expr, is_shared: Expr | bool = True) -> Span:
    """This part's even share of `count` things, as a start and a stop; or all, unless `is_shared`."""
    total = as_expr(count)
    if parts == 1:
        return as_expr(0), total
    start, stop = (writer.bind(writer(total * at // parts), (0, total.high)) for at in (part, part + 1))
    return select(is_shared, start, 0), select(is_shared, stop, total)

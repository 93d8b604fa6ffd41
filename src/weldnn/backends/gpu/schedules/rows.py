"""Groups with long reductions: a team of threads computes a row's once, then shares out its elements."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task, clamped, run_of
from weldnn.backends.gpu.schedules.costs import KernelUsage, cycles
from weldnn.backends.gpu.schedules.nests import (
    define_position,
    extents_of,
    position_at,
    rare_conditions,
    shared_reductions,
    single_nest,
    split_axes,
    stores_at,
    term_count,
)
from weldnn.codegen.base import Value, combine_terms
from weldnn.codegen.wide import WideWriter
from weldnn.expr import Expr, element_count, load, select, substitute, walk
from weldnn.expr.arithmetic import REDUCERS, binary, neutral
from weldnn.graph import ceil_divide, unflatten
from weldnn.plan.groups import Nest

# How many partial results each thread combines in one round.
_RADIX = 16


@dataclass(frozen=True)
class Team:
    """`members` threads share each row, `width` neighbours at a time. A work-group has `rows` rows."""

    members: int
    rows: int
    width: int = 1


class RowReductions:
    """A nest's reductions, and the axes between and within its rows."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.reductions = shared_reductions(nest)
        self.rare = rare_conditions(nest)
        self.outer, self.inner = split_axes(nest)
        self.count = element_count(extents_of(self.outer))
        self.are_neighbours = self._are_neighbours()

    def _are_neighbours(self) -> bool:
        """Whether the next row lies closer in memory than the next term, as in pooling with channels last."""
        last = self.reductions[0].args[-1]
        offsets = [
            node.args[0] for node in walk(self.reductions[0]) if node.op == "load" and last in node.variables
        ]
        if not self.outer or not offsets:
            return False
        origin = dict.fromkeys(offsets[0].variables, 0)
        row, term = (substitute(offsets[0], origin | {axis: 1}) for axis in (self.outer[-1], last))
        return bool(row.high < term.high)

    def write(self, writer: WideWriter, team: Team, first_row: Expr) -> None:
        if self.are_neighbours:
            member, row = unflatten(writer.thread, (team.members, team.rows))
        else:
            row, member = unflatten(writer.thread, (team.rows, team.members))
        row, is_inside = clamped(writer, first_row + row, self.count)
        define_position(writer, self.outer, row)

        @contextlib.contextmanager
        def own_share(
            axes: Sequence[Expr], sums: Sequence[Value] = ()
        ) -> Iterator[tuple[list[dict[Expr, Expr]], Expr, Sequence[Value]]]:
            count = element_count(extents_of(axes))
            width = team.width if count % team.width == 0 else 1
            trips = ceil_divide(count // width, team.members)
            with writer.summing_loop(trips, sums, unroll=8 if width == 1 else 4) as (trip, partials):
                places = run_of(writer, trip * team.members + member, width, count)
                yield [position_at(axes, place.position) for place in places], places[0].is_inside, partials

        for node in self.reductions:
            total = writer.new_local(neutral(node.data, node.dtype))
            share = own_share(node.args[1:], [total] if node.data == "sum" else [])
            # Only the loop is skipped, since all threads must reach the barriers after it.
            with writer.when(self.rare.get(node, True)), share as (points, is_mine, sums):
                (partial,) = sums or [total]
                terms = [substitute(node.args[0], at) for at in points]
                before = writer.bind(writer.get(partial))
                after = functools.reduce(functools.partial(combine_terms, node.data), terms, before)
                writer.put(partial, *writer.values([select(is_mine, after, before)]))
            stride = team.rows if self.are_neighbours else 1
            writer.remember(
                node, writer(_combine(writer, node, writer.bind(total), member, team.members, stride))
            )
        if self.rare:
            writer.hoist(store.value for store in self.nest.stores)
        with own_share(self.inner) as (points, is_mine, _), writer.when(is_inside & is_mine):
            writer.store_all([store for at in points for store in stores_at(self.nest.stores, at)])


def _combine(writer: WideWriter, node: Expr, partial: Expr, member: Expr, members: int, stride: int) -> Expr:
    """Give each member of a team the combination of all their partial results."""
    span = 1
    while span < members:
        count = min(members // span, _RADIX)
        exchange = writer.exchange_buffer(node.dtype)
        writer.store(exchange, writer.thread, partial)
        writer.barrier()
        first = writer.opaque(writer.thread - member // span % count * (span * stride))
        parts = (load(exchange, first + step * span * stride) for step in range(count))
        with writer.scope():
            total = writer(functools.reduce(functools.partial(binary, REDUCERS[node.data]), parts))
        partial = writer.bind(total)
        span *= count
    return partial


def _rows(task: Task) -> RowReductions | None:
    nest = single_nest(task)
    return RowReductions(nest) if nest and shared_reductions(nest) else None


def _analysed(task: Task) -> RowReductions:
    rows = task.derived(_rows)
    assert rows
    return rows


def _teams(task: Task) -> Iterator[Team]:
    rows, target = _analysed(task), task.target
    terms = max(task.typical(term_count(node)) for node in rows.reductions)
    is_aligned = not rows.are_neighbours and all(term_count(node) % 4 == 0 for node in rows.reductions)
    for width in (1, 4) if is_aligned else (1,):
        for members in (2**power for power in range(11 if target.is_desktop else 1)):
            for threads in sorted({min(size, target.max_threads) for size in (32, 64, 128, 256, 512, 1024)}):
                count = threads // members
                if (
                    count
                    and members * width < 2 * terms
                    and (count < 2 * task.typical(rows.count) or threads <= 32)
                ):
                    yield Team(members, count, width)


def _cost(task: Task, team: Team) -> float:
    rows = _analysed(task)
    usual = [node for node in rows.reductions if node not in rows.rare]
    lengths = [*map(term_count, usual), element_count(extents_of(rows.inner))]
    trips = sum(math.ceil(task.typical(length) / (team.members * team.width)) for length in lengths)
    rounds = math.ceil(math.log(team.members, _RADIX)) * len(rows.reductions)
    neighbours = team.rows if rows.are_neighbours else team.members
    usage = KernelUsage(
        work_groups=math.ceil(task.typical(rows.count) / team.rows),
        threads=team.members * team.rows,
        instructions=40 + (6 + 4 * team.width) * trips + rounds * (10 + 2 * min(team.members, _RADIX)),
        loads=trips * max(8 / neighbours, team.width / 4) + rounds * min(team.members, _RADIX) / 4,
        round_trips=len(usual) + trips / (8 if team.width == 1 else 4),
        barriers=rounds,
    )
    return cycles(task.target, usage)


def _emit(task: Task, team: Team) -> list[GpuKernel]:
    rows, writer = _analysed(task), task.writer(team.members * team.rows)
    work_groups = ceil_divide(rows.count, team.rows)
    rows.write(writer, team, writer.work_group(work_groups) * team.rows)
    return [GpuKernel(writer, work_groups)]


ROWS = Schedule(
    "rows", lambda task: None if task.derived(_rows) else "it has no long reduction", _teams, _cost, _emit
)

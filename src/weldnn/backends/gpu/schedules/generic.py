"""Kernels for any group, from its operators' own expressions: by element, by row, and step by step."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from weldnn.backends.gpu.schedules.base import Kernel, Schedule, Task, clamped, run_of, store_inside
from weldnn.backends.gpu.schedules.costs import Usage, cycles
from weldnn.expr import Dim, Expr, all_of, as_dim, element_count, load, substitute, walk
from weldnn.expr.arithmetic import REDUCERS, binary, neutral
from weldnn.graph import Shape, ceil_divide, unflatten
from weldnn.ops.movement import Concat
from weldnn.plan.groups import Nest, Serial, Store, Work
from weldnn.plan.memory import Buffer, Role, typical
from weldnn.writer.base import combine_terms
from weldnn.writer.wide import WideWriter

# A reduction of no more terms than this is cheaper to repeat for each element than to share.
_SHORT_REDUCTION = 8
# OpenCL promises only 1024 bytes for a kernel's arguments.
_MOST_COPIES = 64
# How many partial results each thread combines in one round.
_RADIX = 16


def _variables(axes: Sequence[Expr]) -> list[Expr]:
    return [axis for axis in axes if not axis.is_constant]


def _extents(axes: Sequence[Expr]) -> Shape:
    return tuple(as_dim(axis.data.extent) for axis in axes)


def _terms(reduction: Expr) -> Dim:
    return element_count(_extents(reduction.args[1:]))


def stores_at(stores: Sequence[Store], position: Mapping[Expr, Dim]) -> list[Store]:
    return [
        Store(buffer, substitute(offset, position), substitute(value, position))
        for buffer, offset, value in stores
    ]


def _spread(axes: Sequence[Expr], offset: Expr) -> dict[Expr, Expr]:
    """The position at a row-major offset."""
    return dict(zip(axes, unflatten(offset, _extents(axes))))


def _define(writer: WideWriter, axes: Sequence[Expr], offset: Expr) -> None:
    for axis, position in _spread(axes, offset).items():
        writer.define(axis, writer(position))


def _work_per_element(nest: Nest) -> int:
    """Roughly how many loads one position takes."""
    nodes = list(walk(*(store.value for store in nest.stores)))
    return sum(node.op == "load" for node in nodes) + sum(
        typical(_terms(node)) for node in nodes if node.op == "reduce"
    )


def _shared_reductions(nest: Nest) -> list[Expr]:
    """The long reductions of one row, inner ones first. A row is the fewest axes that any of them depends on."""
    found: dict[Expr, None] = {}
    seen: set[Expr] = set()

    def visit(node: Expr) -> None:
        if node not in seen:
            seen.add(node)
            for arg in node.args[:1] if node.op == "guard" else node.args:
                visit(arg)
            if (
                node.op == "reduce"
                and node.variables <= set(nest.axes)
                and typical(_terms(node)) > _SHORT_REDUCTION
            ):
                found[node] = None

    for store in nest.stores:
        visit(store.value)
    row = min((node.variables for node in found), key=len, default=frozenset())
    return [node for node in found if node.variables <= row]


def _row_axes(nest: Nest) -> tuple[list[Expr], list[Expr]]:
    """The axes that tell rows apart, and those within a row."""
    used = {axis for node in _shared_reductions(nest) for axis in node.variables}
    axes = _variables(nest.axes)
    return [axis for axis in axes if axis in used], [axis for axis in axes if axis not in used]


def _single_nest(task: Task) -> Nest | None:
    is_single = len(task.groups) == 1 and len(task.work) == 1 and isinstance(task.work[0], Nest)
    return task.work[0] if is_single else None  # type: ignore[return-value]


# By element.


@dataclass(frozen=True)
class Block:
    """Each thread owns `width` neighbours along the last axis, times `height` along the one before."""

    width: int = 1
    height: int = 1
    threads: int = 64


def _block_counts(nest: Nest, block: Block) -> Shape:
    extents = _extents(_variables(nest.axes))
    steps = ((1,) * len(extents) + (block.height, block.width))[2:]
    return tuple(ceil_divide(extent, step) for extent, step in zip(extents, steps))


def write_block(writer: WideWriter, nest: Nest, block: Block, number: Expr) -> None:
    """The stores of the `number`th block of a nest. A thread past the last block stores nothing."""
    axes, counts = _variables(nest.axes), _block_counts(nest, block)
    number, is_inside = clamped(writer, writer.opaque(number), element_count(counts))
    steps = ((1,) * len(axes) + (block.height, block.width))[2:]
    points = [({}, is_inside)]  # type: ignore[var-annotated]
    for axis, start, step in zip(axes, unflatten(number, counts), steps):
        # A plain position stays as it is, so that offsets can put the thread's number together again.
        run = run_of(writer, start, step, as_dim(axis.data.extent)) if step > 1 else [(start, True)]
        points = [(at | {axis: position}, inside & own) for at, inside in points for position, own in run]
    store_inside(writer, [(inside, stores_at(nest.stores, at)) for at, inside in points])


def element_kernel(task: Task, nest: Nest, block: Block) -> Kernel:
    writer = task.writer(block.threads)
    work_groups = ceil_divide(element_count(_block_counts(nest, block)), block.threads)
    write_block(writer, nest, block, writer.work_group(work_groups) * block.threads + writer.thread)
    return Kernel(writer, work_groups)


def _refuse_elements(task: Task) -> str | None:
    nest = _single_nest(task)
    if nest is None:
        return "it has several steps"
    return "its elements share a reduction" if _shared_reductions(nest) and _row_axes(nest)[1] else None


def block_candidates(task: Task, nest: Nest, heights: Sequence[int] = (1,)) -> Iterator[Block]:
    extents = (1, 1, *_extents(_variables(nest.axes)))
    is_narrow = all(store.buffer.dtype.size == 1 for store in nest.stores)
    for width in (1, 4, 16) if is_narrow and _work_per_element(nest) <= 2 else (1, 4):
        for height in heights:
            if extents[-1] % width == 0 and height <= task.typical(extents[-2]):
                sizes = {min(threads, task.target.most_threads) for threads in (64, 128, 256)}
                yield from (Block(width, height, threads) for threads in sorted(sizes))


def block_cost(task: Task, nest: Nest, block: Block, reuse: float = 1.0) -> float:
    """`reuse` is the share of a block's loads that are left once its rows share them."""
    work, elements = _work_per_element(nest), block.width * block.height
    usage = Usage(
        work_groups=math.ceil(task.typical(element_count(_block_counts(nest, block))) / block.threads),
        threads=block.threads,
        instructions=30 + elements * (10 + 2 * work) + 6 * work * block.height * reuse,
        loads=work * block.height * reuse * (1 + block.width) / 5,
        round_trips=1 + (work // 4 if work > 100 else 0),
        registers=min(24 + elements * min(work, 8), 128),
    )
    return cycles(task.target, usage)


ELEMENTS = Schedule(
    "elements",
    _refuse_elements,
    lambda task: block_candidates(task, task.work[0]),  # type: ignore[arg-type]
    lambda task, block: block_cost(task, task.work[0], block),  # type: ignore[arg-type]
    lambda task, block: [element_kernel(task, task.work[0], block)],  # type: ignore[arg-type]
)


# By row.


@dataclass(frozen=True)
class Team:
    """`members` threads share each row, and a work-group has `rows` rows."""

    members: int
    rows: int


def _refuse_rows(task: Task) -> str | None:
    nest = _single_nest(task)
    return None if nest and _shared_reductions(nest) else "it has no long reduction"


def _rows_are_neighbours(nest: Nest) -> bool:
    """Whether the next row lies closer in memory than the next term, as in pooling with channels last."""
    reduction, (rows, _) = _shared_reductions(nest)[0], _row_axes(nest)
    offsets = [
        node.args[0] for node in walk(reduction) if node.op == "load" and reduction.args[-1] in node.variables
    ]
    if not rows or not offsets:
        return False
    origin = dict.fromkeys(offsets[0].variables, 0)
    row, term = (substitute(offsets[0], origin | {axis: 1}) for axis in (rows[-1], reduction.args[-1]))
    return bool(row.high < term.high)


def _teams(task: Task) -> Iterator[Team]:
    nest, target = _single_nest(task), task.target
    assert nest
    terms = max(task.typical(_terms(node)) for node in _shared_reductions(nest))
    rows = task.typical(element_count(_extents(_row_axes(nest)[0])))
    for members in (2**power for power in range(11 if target.is_desktop else 1)):
        for threads in sorted({min(size, target.most_threads) for size in (32, 64, 128, 256, 512, 1024)}):
            count = threads // members
            if count and members <= terms and (count < 2 * rows or threads <= 32):
                yield Team(members, count)


def _team_cost(task: Task, team: Team) -> float:
    nest = _single_nest(task)
    assert nest
    rows, inner = (task.typical(element_count(_extents(axes))) for axes in _row_axes(nest))
    reductions = _shared_reductions(nest)
    trips = (
        sum(math.ceil(task.typical(_terms(node)) / team.members) for node in reductions)
        + inner // team.members
    )
    rounds = math.ceil(math.log(team.members, _RADIX)) * len(reductions)
    neighbours = team.rows if _rows_are_neighbours(nest) else team.members
    usage = Usage(
        work_groups=math.ceil(rows / team.rows),
        threads=team.members * team.rows,
        instructions=40 + 10 * trips + rounds * (10 + 2 * min(team.members, _RADIX)),
        loads=trips * max(8 / neighbours, 0.25) + rounds * min(team.members, _RADIX) / 4,
        round_trips=len(reductions) + trips / 8,
        barriers=rounds,
    )
    return cycles(task.target, usage)


def _row_kernel(task: Task, team: Team) -> list[Kernel]:
    nest = _single_nest(task)
    assert nest
    row_axes, inner_axes = _row_axes(nest)
    writer = task.writer(team.members * team.rows)
    if _rows_are_neighbours(nest):
        member, row = unflatten(writer.thread, (team.members, team.rows))
        stride = team.rows
    else:
        row, member = unflatten(writer.thread, (team.rows, team.members))
        stride = 1
    rows = element_count(_extents(row_axes))
    work_groups = ceil_divide(rows, team.rows)
    row, is_inside = clamped(writer, writer.work_group(work_groups) * team.rows + row, rows)
    _define(writer, row_axes, row)

    @contextlib.contextmanager
    def own_share(axes: Sequence[Expr]) -> Iterator[tuple[dict[Expr, Expr], Expr]]:
        count = element_count(_extents(axes))
        with writer.unrolled_loop(ceil_divide(count, team.members), 8) as trip:
            offset, is_mine = clamped(writer, writer.opaque(trip * team.members + member), count)
            yield _spread(axes, offset), is_mine

    for node in _shared_reductions(nest):
        total = writer.new_cell(neutral(node.data, node.dtype))
        with own_share(node.args[1:]) as (at, is_mine):
            before = writer.bind(writer.get(total))
            after = writer(combine_terms(node.data, before, substitute(node.args[0], at)))
            with writer.when(is_mine):
                writer.put(total, after)
        writer.remember(
            node, writer(_combine(writer, node, writer.bind(total), member, team.members, stride))
        )
    with own_share(inner_axes) as (at, is_mine):
        writer.store_all(stores_at(nest.stores, at), all_of([is_inside, is_mine]))
    return [Kernel(writer, work_groups)]


def _combine(writer: WideWriter, node: Expr, partial: Expr, member: Expr, members: int, stride: int) -> Expr:
    """Give each member of a team the combination of all their partial results."""
    span = 1
    while span < members:
        count = min(members // span, _RADIX)
        exchange = Buffer(node.dtype, writer.threads, Role.SCRATCH)
        writer.store(exchange, writer.thread, partial)
        writer.barrier()
        first = writer.opaque(writer.thread - member // span % count * (span * stride))
        parts = (load(exchange, first + step * span * stride) for step in range(count))
        partial = writer.bind(writer(functools.reduce(functools.partial(binary, REDUCERS[node.data]), parts)))
        span *= count
    return partial


ROWS = Schedule("rows", _refuse_rows, _teams, _team_cost, _row_kernel)


# Step by step.


def _copy_kernel(task: Task, nests: Sequence[Nest], threads: int) -> Kernel:
    """Nests that do not depend on each other, each on its own range of work-groups."""
    writer = task.writer(threads)
    blocks = [Block(4 if (1, *_extents(_variables(nest.axes)))[-1] % 4 == 0 else 1) for nest in nests]
    counts = [ceil_divide(element_count(_block_counts(*pair)), threads) for pair in zip(nests, blocks)]
    work_group, start = writer.work_group(sum(counts)), 0
    for nest, block, count in zip(nests, blocks, counts):
        with writer.when((work_group >= start) & (work_group < start + count)):
            own = writer.bind(writer(work_group - start), (0, (work_group + count).high - work_group.high))
            write_block(writer, nest, block, own * threads + writer.thread)
        start += count  # type: ignore[assignment]
    return Kernel(writer, sum(counts))


def _widest(work: Work) -> int:
    if isinstance(work, Serial):
        return max(map(_widest, work.work), default=1)
    return typical(element_count(_extents(_variables(work.axes))))


def _write_steps(writer: WideWriter, work: Work) -> None:
    if isinstance(work, Serial):
        with writer.loop_over(work.counter):
            for part in work.work:
                _write_steps(writer, part)
        return
    axes = _variables(work.axes)
    with writer.loop(element_count(_extents(axes)), writer.thread, writer.threads) as offset:
        _define(writer, axes, offset)
        for store in work.stores:
            writer.store(*store)
    writer.barrier("global")


def _serial_kernel(task: Task, serial: Serial) -> Kernel:
    """Only the threads of one work-group can wait for each other, so one runs the whole loop."""
    most = min(task.target.most_threads, 512 if task.target.is_desktop else 128)
    writer = task.writer(min(1 << (max(_widest(serial), 1) - 1).bit_length(), most))
    _write_steps(writer, serial)
    return Kernel(writer, 1)


def _step_kernels(task: Task, block: Block) -> list[Kernel]:
    if isinstance(task.groups[0].anchor.op, Concat):
        nests = [nest for nest in task.work if isinstance(nest, Nest)]
        starts = range(0, len(nests), _MOST_COPIES)
        return [_copy_kernel(task, nests[start : start + _MOST_COPIES], block.threads) for start in starts]
    return [
        _serial_kernel(task, work) if isinstance(work, Serial) else element_kernel(task, work, block)
        for work in task.work
    ]


STEPS = Schedule(
    "steps",
    lambda task: "it has one step" if len(task.groups) > 1 or _single_nest(task) else None,
    lambda task: [Block(threads=min(128, task.target.most_threads))],
    lambda task, block: 0.0,
    _step_kernels,
)

"""Gives each buffer of a native plan its memory: a part of the workspace, or a block that can grow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from weldnn.backends.cpu.assembler import Assembler, Operand, number
from weldnn.backends.cpu.steps import Nested, Scope, Step, WrittenKernel, kernels_in
from weldnn.expr import Dim, Expr, as_expr, constant, maximum
from weldnn.graph import round_up
from weldnn.graph.symbols import symbols_in
from weldnn.module.artifact import ALIGNMENT, SLACK
from weldnn.module.bytecode import Opcode, Register, Status
from weldnn.plan.memory import Buffer, Role, plan_arena, plan_slots

# Two cache lines, so that no two threads' scratch memory shares a pair that is fetched together.
_SCRATCH_ALIGNMENT = 128


class Home(NamedTuple):
    """`make_room(bytes)` emits what must run before the first write, after which `address` is right."""

    address: Operand
    make_room: Callable[[Operand], None] | None = None


def new_block(plan: Assembler) -> Home:
    block = plan.new_register(2)
    return Home(Operand(block), functools.partial(plan.emit, Opcode.RESERVE, block))


def _uses(steps: Sequence[Step]) -> Iterator[list[Buffer]]:
    """The buffers that must be alive at each step."""
    for step in steps:
        if not isinstance(step, Nested):
            yield [buffer for kernel in kernels_in([step]) for buffer in kernel.buffers(Role.ARENA)]
            continue
        node, views = step.group.anchor, step.group.accessors.views
        buffers = [views[tensor].buffer for tensor in (*node.inputs, *node.outputs) if tensor in views]
        around = [buffer for buffer in buffers if buffer.role is Role.ARENA]
        yield from (around, *_uses(step.steps), around)


class Memory:
    """The workspace holds the arena, then each thread's scratch memory. It is sized in the plan's setup."""

    def __init__(self, plan: Assembler, scope: Scope, symbols: Sequence[Expr]) -> None:
        self._plan, self._symbols = plan, set(symbols)
        uses = list(_uses(scope.steps))
        offsets, arena = plan_arena([[each for each in step if self.is_fixed(each.size)] for step in uses])
        sizes = dict.fromkeys(as_expr(scratch_layout(kernel)[1]) for kernel in kernels_in(scope.steps))
        scratch_bytes = _padded(functools.reduce(maximum, filter(self.is_fixed, sizes), constant(0)))
        # For one thread.
        self.workspace_bytes = _padded(arena) + scratch_bytes
        each = plan.size(scratch_bytes)
        plan.compute(Opcode.OR, each, number(0), result=Register.SCRATCH_BYTES)
        all_scratch = plan.multiply(each, Operand(Register.THREADS))
        plan.compute(Opcode.ADD, plan.size(_padded(arena)), all_scratch, result=Register.WORKSPACE_BYTES)
        plan.ask_python(Status.NEEDS_WORKSPACE)
        workspace = Operand(Register.WORKSPACE)
        self._usual_scratch = plan.add(workspace, plan.size(_padded(arena))), each
        plan.compute(Opcode.OR, self._usual_scratch[0], number(0), result=Register.SCRATCH)
        slots = {
            offset: Home(plan.add(workspace, plan.size(offset))) for offset in dict.fromkeys(offsets.values())
        }
        self.homes = {buffer: slots[offset] for buffer, offset in offsets.items()}
        for slot in plan_slots([[each for each in step if each not in offsets] for step in uses]):
            self.homes |= dict.fromkeys(slot, new_block(plan))
        self._scratch_block = plan.new_register(2)

    def is_fixed(self, sizes: Dim | Sequence[Dim]) -> bool:
        """Whether the inputs' shapes decide these, and not data."""
        return self._symbols.issuperset(symbols_in(sizes))

    def use_scratch(self, size: Dim | None) -> None:
        """Give each thread this many bytes, a size that data decides, or else its part of the workspace."""
        plan, (start, each) = self._plan, self._usual_scratch
        if size is not None:
            start, each = Operand(self._scratch_block), plan.size(_padded(size))
            plan.emit(Opcode.RESERVE, self._scratch_block, plan.multiply(each, Operand(Register.THREADS)))
        plan.move(Register.SCRATCH, start)
        plan.move(Register.SCRATCH_BYTES, each)


def _padded(size: Dim) -> Dim:
    return round_up(size + SLACK, _SCRATCH_ALIGNMENT)


def scratch_layout(kernel: WrittenKernel) -> tuple[dict[Buffer, Dim], Dim]:
    """The offset of each of a kernel's scratch buffers, and the bytes of all."""
    offsets: dict[Buffer, Dim] = {}
    total: Dim = 0
    for buffer in kernel.buffers(Role.SCRATCH):
        offsets[buffer] = total
        total += round_up(buffer.size * buffer.dtype.size, ALIGNMENT)
    return offsets, total

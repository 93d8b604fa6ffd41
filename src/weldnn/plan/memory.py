"""Where tensors lie: views into buffers, and buffers in one arena."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from weldnn.expr import Dim, DType, Expr, as_dim, as_expr, maximum
from weldnn.graph import Shape, round_up, typical


class Role(enum.Enum):
    ARGUMENT = "an input or an output of the graph"
    ARENA = "passed from kernel to kernel"
    SCRATCH = "private to one thread or work-group of one kernel"


@dataclass(eq=False)
class Buffer:
    """`size` elements in a row. An argument's `slot` counts the graph's inputs, then its outputs."""

    dtype: DType
    size: Dim
    role: Role = Role.ARENA
    slot: int = -1


class Place(Protocol):
    """Where a tensor's elements lie. Fusion gives `View`s; a schedule may put its own kind in their stead."""

    @property
    def buffer(self) -> Buffer: ...

    def offset(self, index: Sequence[Dim]) -> Expr: ...


@dataclass(frozen=True)
class View:
    buffer: Buffer
    start: Dim
    strides: Shape

    def offset(self, index: Sequence[Dim]) -> Expr:
        terms = (position * stride for position, stride in zip(index, self.strides, strict=True))
        return as_expr(sum(terms, self.start))


def plan_slots(uses: Sequence[Iterable[Buffer]]) -> list[list[Buffer]]:
    """Lists of buffers whose lives do not overlap, given the buffers that each kernel touches, in order."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    slots: list[_Slot] = []
    placed: set[Buffer] = set()
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in placed:
                continue
            size = typical(buffer.size) * buffer.dtype.size
            free = [slot for slot in slots if slot.busy_until < step]
            # The smallest slot that is large enough, or else the largest, which then grows least.
            slot = min(free, key=lambda slot: (slot.bytes < size, abs(slot.bytes - size)), default=None)
            if slot is None:
                slots.append(slot := _Slot([]))
            slot.buffers.append(buffer)
            slot.bytes, slot.busy_until = max(slot.bytes, size), last_use[buffer]
            placed.add(buffer)
    return [slot.buffers for slot in slots]


def slot_bytes(slot: Iterable[Buffer], alignment: int) -> Dim:
    sizes = dict.fromkeys(as_expr(buffer.size * buffer.dtype.size) for buffer in slot)
    # In a branch that is not taken, a size may come out negative.
    return as_dim(round_up(functools.reduce(maximum, sizes, as_expr(0)), alignment))


def plan_arena(uses: Sequence[Iterable[Buffer]], alignment: int = 64) -> tuple[dict[Buffer, Dim], Dim]:
    """The byte offset of each buffer and the total. Only the slots' sizes depend on free dimensions."""
    offsets: dict[Buffer, Dim] = {}
    total: Dim = 0
    for slot in plan_slots(uses):
        offsets |= dict.fromkeys(slot, total)
        total = as_dim(total + slot_bytes(slot, alignment))
    return offsets, total


@dataclass
class _Slot:
    buffers: list[Buffer]
    bytes: int = 0
    busy_until: int = -1

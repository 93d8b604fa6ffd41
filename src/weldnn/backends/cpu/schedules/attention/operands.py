"""An attention's operands as its two schedules read them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.expr import Dim, Expr, constant
from weldnn.graph import Node, Operand
from weldnn.ops.attention import Attention
from weldnn.plan.groups import Group


def refusal(node: Node) -> str | None:
    sizes = node.inputs[0].shape[3], node.inputs[2].shape[3]
    return None if all(isinstance(size, int) and size > 0 for size in sizes) else "a head has a free size"


class Operands:
    def __init__(self, group: Group, isa: InstructionSet) -> None:
        assert isinstance(group.anchor.op, Attention)
        self.group, self.isa, self.op = group, isa, group.anchor.op
        self.queries, self.keys, self.values, *self._others = map(
            group.accessors.operand, group.anchor.inputs
        )
        self.batches, heads, self.query_count, depth = self.queries.shape
        _, key_heads, self.key_count, width = self.values.shape
        # The length of a query or a key, and that of a value.
        self.heads, self.key_heads, self.depth, self.width = (
            int(heads),
            int(key_heads),
            int(depth),
            int(width),
        )
        self.sharing_heads = self.heads // self.key_heads
        self.padded_width = math.ceil(self.width / isa.lanes) * isa.lanes

    def named(self, name: str) -> list[Operand]:
        return self.op.named(self._others, name)

    def visible(self, batch: Dim, query: Dim) -> tuple[Expr, Expr]:
        return self.op.visible(self._others, batch, query, self.key_count)

    def sink(self, head: Dim) -> Expr:
        """The score that has no value. Minus infinity takes no share of the softmax."""
        sinks = self.named("sinks")
        return sinks[0].broadcast((head,)) if sinks else constant(-math.inf, self.queries.dtype.computed)

    def masked(self, score: Expr, index: Sequence[Dim]) -> Expr:
        return self.op.masked(self._others, score, index)

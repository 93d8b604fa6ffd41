"""Picks between the two schedules of `Attention`: while compiling, or else in each run."""

from __future__ import annotations

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules.attention.few_queries import FewQueries, most_queries
from weldnn.backends.cpu.schedules.attention.many_queries import ManyQueries
from weldnn.backends.cpu.schedules.attention.operands import Operands
from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.expr import BOOL, INDEX, as_dim, as_expr, cast
from weldnn.plan.groups import Group


def attention_kernel(group: Group, isa: InstructionSet) -> ScheduledKernel:
    operands = Operands(group, isa)
    has_few = as_dim(cast(as_expr(operands.query_count <= most_queries(operands), BOOL), INDEX))
    kernels = [] if has_few == 0 else FewQueries(operands).scheduled(has_few)
    kernels += [] if has_few == 1 else [ManyQueries(operands).scheduled(1 - has_few)]
    return kernels[0]._replace(followers=kernels[1:])

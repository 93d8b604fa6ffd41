"""Written-out attention, such as a quantised one, as one kernel, with a head's scores in the cache.

for each head:
    scores = queries x keys              # into this thread's scratch memory
    scores = softmax of each row
    output = scores x values
"""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import costs, layer
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest, generic_kernel
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.matmul import BlockedMatmul
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr, element_count, positions
from weldnn.graph import unflatten
from weldnn.ops.matmul import MatMul
from weldnn.ops.reduction import Softmax
from weldnn.plan.groups import Group, Nest
from weldnn.plan.memory import Buffer, Role, View

# Threads split this kernel by head. Fewer heads than this run as three kernels, which split by row.
_FEWEST_HEADS = 2


def is_attention(groups: Sequence[Group]) -> bool:
    """Whether these are a batched matmul, a softmax of its rows, and a batched matmul of the result."""
    if [type(group.anchor.op) for group in groups] != [MatMul, Softmax, MatMul]:
        return False
    first, softmax, second = groups
    shape = first.anchor.output.shape
    if softmax.anchor.op.axis != len(shape) - 1 or second.anchor.output.shape[:-1] != shape[:-1]:  # type: ignore[attr-defined]
        return False
    for node in (first.anchor, second.anchor):
        if layer.refusal(node) or node.inputs[1].rank == 2 or node.inputs[1].value is not None:
            return False
    heads = element_count(shape[:-2])
    has_heads = not isinstance(heads, int) or heads >= _FEWEST_HEADS
    return has_heads and first.feeds_only(softmax) and softmax.feeds_only(second)


def attention_kernel(groups: Sequence[Group], isa: InstructionSet) -> ScheduledKernel:
    first, softmax, second = groups
    *heads, rows, columns = first.anchor.output.shape
    for (tensor,) in (first.outputs, softmax.outputs):
        pitch = costs.padded_pitch(columns, tensor.dtype)
        buffer = Buffer(tensor.dtype, rows * pitch, Role.SCRATCH)
        first.accessors.views[tensor] = View(buffer, 0, (*[0] * len(heads), pitch, 1))
    scores, output = (BlockedMatmul(Layer(group, isa)) for group in (first, second))

    def emit_softmax(writer: KernelWriter, head: Expr) -> None:
        axes = positions((rows, columns))
        emit_nest(writer, Nest(axes, softmax.stores((*unflatten(head, tuple(heads)), *axes))))

    def emit(writer: KernelWriter, own_heads: Span, _: Span) -> None:
        with writer.loop(own_heads[1], own_heads[0]) as head:
            scores.emit_matrix(writer, head)
            writer.subroutine("softmax", emit_softmax, head)
            output.emit_matrix(writer, head)

    cycles = scores.workload.cycles + generic_kernel(softmax, isa).workload.cycles + output.workload.cycles
    return ScheduledKernel("attention", list(groups), Workload(element_count(tuple(heads)), 1, cycles), emit)

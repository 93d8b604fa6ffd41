"""Attention as one kernel: each head's scores go from product to softmax to product without leaving the
cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import costs, products
from weldnn.backends.cpu.schedules.base import Kernel, share
from weldnn.backends.cpu.schedules.generic import emit_nest, generic_kernel
from weldnn.backends.cpu.schedules.matmul import MatrixProduct
from weldnn.backends.cpu.schedules.products import Product
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr, element_count, positions
from weldnn.graph import typical, unflatten
from weldnn.ops.matmul import MatMul
from weldnn.ops.reduction import Softmax
from weldnn.plan.groups import Group, Nest
from weldnn.plan.memory import Buffer, Role, View


def is_attention(groups: Sequence[Group], threads: int) -> bool:
    """Whether these are a batch of products, a softmax of their rows, and products of that, with enough
    heads.
    """
    if [type(group.anchor.op) for group in groups] != [MatMul, Softmax, MatMul]:
        return False
    first, softmax, second = groups
    shape = first.anchor.output.shape
    if softmax.anchor.op.axis != len(shape) - 1 or second.anchor.output.shape[:-1] != shape[:-1]:  # type: ignore[attr-defined]
        return False
    if any(products.refusal(group.anchor) or group.anchor.inputs[1].rank == 2 for group in (first, second)):
        return False
    return (
        first.feeds_only(softmax)
        and softmax.feeds_only(second)
        and typical(element_count(shape[:-2])) >= threads
    )


def attention_kernel(groups: Sequence[Group], isa: InstructionSet, threads: int) -> Kernel:
    first, softmax, second = groups
    *heads, rows, columns = first.anchor.output.shape
    for (tensor,) in (first.outputs, softmax.outputs):
        pitch = costs.uncrowded(columns, tensor.dtype)
        buffer = Buffer(tensor.dtype, rows * pitch, Role.SCRATCH)
        first.accessors.views[tensor] = View(buffer, 0, (*[0] * len(heads), pitch, 1))
    scores, mixing = (MatrixProduct(Product(group, isa), 1) for group in (first, second))

    def emit_softmax(writer: KernelWriter, head: Expr) -> None:
        axes = positions((rows, columns))
        emit_nest(writer, Nest(axes, softmax.stores((*unflatten(head, tuple(heads)), *axes))))

    def emit(writer: KernelWriter, part: Expr, parts: Expr) -> None:
        start, stop = share(writer, element_count(tuple(heads)), part, parts)
        with writer.loop(stop, start) as head:
            scores.emit_matrix(writer, head)
            writer.subroutine("softmax", emit_softmax, head)
            mixing.emit_matrix(writer, head)

    cycles = scores.kernel().cycles + generic_kernel(softmax, isa).cycles + mixing.kernel().cycles
    return Kernel("attention", list(groups), cycles, emit, threads > 1)

"""The host operators that the CPU runs inside its native call, and the kernels that measure a size.

A kernel that measures leaves one int64 in memory. The plan then makes that the size of a free dimension.
"""

from __future__ import annotations

from collections.abc import Iterator

from weldnn import limits
from weldnn.backends.cpu.schedules import selection
from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.backends.cpu.schedules.scanning import each_hit, element, measuring_kernel
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import BOOL, FLOAT64, INT32, INT64, Expr, cast, constant, equal, maximum, reduce, select
from weldnn.graph import HostOperator, Node, unflatten
from weldnn.ops.control import ControlFlow, Measure
from weldnn.ops.indexing import MeasureRange
from weldnn.ops.selection import NonMaxSuppression, NonZero, PaddedNonMaxSuppression, TopK
from weldnn.plan.groups import Group


def is_native(node: Node) -> bool:
    if isinstance(node.op, ControlFlow):
        inner = (each for subgraph in node.op.subgraphs for each in subgraph.nodes())
        return all(is_native(each) for each in inner if isinstance(each.op, HostOperator))
    return type(node.op) in (Measure, MeasureRange, NonZero, TopK, NonMaxSuppression, PaddedNonMaxSuppression)


def kernels(group: Group) -> Iterator[ScheduledKernel]:
    """For a native host operator without subgraphs."""
    match op := group.anchor.op:
        case Measure():
            yield measuring_kernel(group, element(group, 0, op.position), op.offset)
        case MeasureRange():
            yield measuring_kernel(group, _range_length(*(element(group, place) for place in range(3))))
        case NonZero():
            yield from _non_zero(group)
        case _:
            yield from selection.top_k(group) if isinstance(op, TopK) else selection.suppression(group)


def _range_length(*bounds: Expr) -> Expr:
    """What `ops.indexing.range_length` gives, and -1, which is refused, in place of None."""
    start, limit, step = (cast(bound, FLOAT64 if bound.dtype.is_float else INT64) for bound in bounds)
    length = maximum(-((start - limit) // step), 0)
    return select(~equal(step, 0) & (length <= limits.TENSOR_ELEMENTS), cast(length, INT64), -1)


def _non_zero(group: Group) -> Iterator[ScheduledKernel]:
    source, result = group.anchor.inputs[0], group.anchor.output

    def is_set(offset: Expr) -> Expr:
        return cast(element(group, 0, offset), BOOL)

    def emit(writer: KernelWriter, *grid: object) -> None:
        found = writer.new_local(constant(0))

        def write(offset: Expr) -> None:
            row = writer.value_of(found)
            for axis, position in enumerate(unflatten(offset, source.shape)):
                writer.store(*group.accessors.store(result, (row, axis), position))
            writer.assign(found, row + 1)

        each_hit(writer, source.type.size, is_set, write)

    yield measuring_kernel(group, reduce("sum", [source.type.size], lambda at: cast(is_set(at), INT32)))
    yield ScheduledKernel("non-zero", [group], Workload(1, 1, 0), emit)

"""What the kernels of host operators share."""

from __future__ import annotations

from collections.abc import Callable

from weldnn.backends.cpu.schedules.base import Measurement, ScheduledKernel
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import INT64, Dim, Expr, cast, constant, lane
from weldnn.graph import unflatten
from weldnn.ops.control import DataSized, data_size
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer


def element(group: Group, place: int, offset: Dim = 0) -> Expr:
    """The element at a row-major offset of one of the anchor's inputs."""
    tensor = group.anchor.inputs[place]
    return group.accessors.operand(tensor)[unflatten(offset, tensor.shape)]


def measuring_kernel(group: Group, size: Expr, offset: int = 0) -> ScheduledKernel:
    """Makes `size` + `offset` the value of the anchor's free dimension."""
    result = Buffer(INT64, 1)

    def emit(writer: KernelWriter, *grid: object) -> None:
        writer.store(result, constant(0), cast(size, INT64))

    op = group.anchor.op
    assert isinstance(op, DataSized)
    measurement = Measurement(data_size(op.size_name), result, offset, op.bad_size)
    return ScheduledKernel("measure", [group], Workload(1, 1, 0), emit, measurement)


def each_hit(
    writer: KernelWriter, count: Dim, test: Callable[[Expr], Expr], body: Callable[[Expr], None]
) -> None:
    """Call `body(position)`, in order, where `test(position)` holds. Vectors skip over the rest."""
    lanes = writer.isa.lanes

    def run(start: Expr, real: Dim) -> None:
        with writer.first_lanes(real, lanes):
            has_hit = writer.any_lane(test(start + lane(lanes)) & (lane(lanes) < real))
        with writer.when(has_hit), writer.loop(real) as step, writer.when(test(start + step)):
            body(start + step)

    writer.vector_loop(count, lanes, run)

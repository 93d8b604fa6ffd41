"""The schedule for an operator that gives its first input with some elements replaced, in two kernels:

    unless the input and the result are the same memory:      # the plan tests this, and wakes no thread
        copy the input into the result
    write the new elements

The second kernel never reads the input, so a caller or a loop may pass one buffer for both.
"""

from __future__ import annotations

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import procedures
from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.backends.cpu.schedules.generic import generic_kernel, plan_loops
from weldnn.graph import Procedure
from weldnn.plan.groups import Group
from weldnn.plan.memory import Role


def update_kernel(group: Group, isa: InstructionSet) -> ScheduledKernel | None:
    """None unless the result is an output of its graph. No other can share its memory."""
    node, views = group.anchor, group.accessors.views
    is_output = group.outputs == node.outputs and views[node.output].buffer.role is Role.ARGUMENT
    # A part of a concat lies in an output too, but is not all of it.
    if not is_output or group.epilogue or views[node.output].buffer.size != node.output.type.size:
        return None
    *copy, write = group.steps()
    if isinstance(node.op, Procedure):
        followers = procedures.shared_steps(group, plan_loops([write], isa), {})
    else:
        followers = [generic_kernel(group, isa, [write])]
    source, result = node.inputs[0], node.output
    is_argument = source.value is None and source.producer is None
    return generic_kernel(group, isa, copy)._replace(
        schedule="copy, then update",
        followers=followers,
        copies=(views[source].buffer, views[result].buffer) if is_argument else None,
    )

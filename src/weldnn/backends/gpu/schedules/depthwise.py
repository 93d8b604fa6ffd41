"""Depthwise convolution: the operator's own expression, over repacked weights."""

from __future__ import annotations

import numpy as np

from weldnn.backends.gpu.schedules import dense, elements
from weldnn.backends.gpu.schedules.base import Schedule, Task
from weldnn.codegen.wide import GpuConstant
from weldnn.expr import load, positions
from weldnn.graph import Index, Operand, flatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.window import Window
from weldnn.plan.groups import Group, Nest, Store, compute


def _group(task: Task) -> Group:
    """The depthwise group stands alone, or follows the one that feeds it."""
    return task.groups[:2][-1]


def taps_first(task: Task) -> GpuConstant:
    """The weights as [*window, channel], so that neighbouring threads read neighbours."""
    weights = _group(task).anchor.inputs[1]
    value = weights.value
    assert value is not None
    return task.packed((weights, "depthwise"), weights.dtype, lambda: np.moveaxis(value[..., 0], 0, -1))


def depthwise_stores(task: Task, index: Index, source: Operand, weights: Operand) -> list[Store]:
    group = _group(task)
    bias = map(group.accessors.operand, group.anchor.inputs[2:])
    return group.stores(index, compute(group.anchor, index, [source, weights, *bias]))


def refuse_depthwise(task: Task) -> str | None:
    anchor = _group(task).anchor
    if not dense.is_depthwise(anchor):
        return "it is not a depthwise convolution"
    return "its weights are not constant" if anchor.inputs[1].value is None else None


def _nest(task: Task) -> Nest:
    group, packed = task.groups[0], taps_first(task)
    source, weights = group.anchor.inputs[:2]
    index = positions(group.anchor.output.shape)
    taps = Operand(weights, lambda at: load(packed, flatten((*at[1:-1], at[0]), packed.value.shape)))
    return Nest(index, depthwise_stores(task, index, group.accessors.operand(source), taps))


def loads_shared(window: Window, pixels: int) -> float:
    """The share of loads that is left once neighbouring pixels share the weights and their overlap."""
    size = window.size[-1]
    return (size + min((pixels - 1) * window.strides[-1] + window.spans[-1], pixels * size)) / (size * pixels)


def window_of(task: Task) -> Window:
    op = _group(task).anchor.op
    assert isinstance(op, Convolution)
    return op.window


DEPTHWISE = Schedule(
    "depthwise",
    lambda task: "it is several groups" if len(task.groups) > 1 else refuse_depthwise(task),
    lambda task: elements.block_candidates(task, task.derived(_nest), (1, 2, 4)),
    lambda task, block: elements.block_cost(
        task, task.derived(_nest), block, loads_shared(window_of(task), block.height)
    ),
    lambda task, block: [elements.element_kernel(task, task.derived(_nest), block)],
)

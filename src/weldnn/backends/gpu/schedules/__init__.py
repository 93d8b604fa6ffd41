"""The table of schedules, and the choice among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from weldnn.backends.gpu.results import TunedChoice
from weldnn.backends.gpu.schedules import dense, depthwise, elements, excitation, patches, rows, steps
from weldnn.backends.gpu.schedules.base import Schedule, Task
from weldnn.graph import Node, Tensor, typical
from weldnn.ops.convolution import Convolution
from weldnn.ops.integer import QuantizedSum

# In multiply-accumulates.
_CHEAPER_THAN_A_LAUNCH = 2**26

# How many neighbouring groups a schedule may take together.
_SPANS = (5, 2)
# What each compute unit gets of the device's memory.
_BYTES_A_CYCLE = 12
# The cycles that one more launch costs.
_LAUNCH = {"cuda": 2500, "opencl": 6000}
TUNED = (excitation.EXCITATION, patches.EXPAND_DEPTHWISE, depthwise.DEPTHWISE, dense.DENSE)
GENERIC = (elements.ELEMENTS, rows.ROWS, steps.STEPS)


class Choice(NamedTuple):
    schedule: Schedule
    parameters: Any
    cost: float

    def __str__(self) -> str:
        """As the plan shows it and the tuner stores it."""
        return f"{self.schedule.name} {'x'.join(map(str, self.numbers))}"

    @property
    def numbers(self) -> list[int]:
        return _numbers(self.parameters)


def _numbers(value: Any) -> list[int]:
    if dataclasses.is_dataclass(value):
        return [number for part in vars(value).values() for number in _numbers(part)]
    return [int(value)]


def _rank(task: Task, schedules: Sequence[Schedule]) -> list[Choice]:
    choices = [
        Choice(schedule, parameters, schedule.cost(task, parameters))
        for schedule in schedules
        for parameters in schedule.candidates(task)
    ]
    return sorted(choices, key=lambda choice: choice.cost)


def ranked(task: Task) -> list[Choice]:
    """Every way to write a task, the most promising first. Generic schedules take what tuned ones refuse."""
    if tuned := tuple(schedule for schedule in TUNED if schedule.validate(task) is None):
        # These have hundreds of candidates, and networks repeat their layers.
        if (task.key, tuned) not in task.shared:
            task.shared[task.key, tuned] = _rank(task, tuned)
        if task.shared[task.key, tuned] or len(task.groups) > 1:
            return task.shared[task.key, tuned]
    return _rank(task, [schedule for schedule in GENERIC if schedule.validate(task) is None])


def choose(task: Task, stored: TunedChoice | None = None) -> Choice:
    """What the tuner stored, if that is still a candidate, or else the most promising."""
    choices = ranked(task)
    return next((choice for choice in choices if stored and str(choice) == stored.choice), choices[0])


def _pays(together: Task) -> bool:
    """Whether a schedule takes these groups together, and repeats less work than it saves."""
    if all(schedule.validate(together) for schedule in TUNED) or not (choices := ranked(together)):
        return False
    apart = sum(ranked(together.over([group]))[0].cost for group in together.groups[:2])
    middle = together.groups[0].outputs[0]
    traffic = 2 * together.typical(middle.type.size) * middle.dtype.size / together.target.compute_units
    apart += traffic / _BYTES_A_CYCLE
    saved_launches = 1 if len(together.groups) == 2 else 3
    return choices[0].cost <= apart + saved_launches * _LAUNCH[together.target.language]


def _are_independent(first: Task, second: Task) -> bool:
    views = first.groups[0].accessors.views
    written = {views[tensor].buffer for tensor in first.outputs}
    return written.isdisjoint(views[tensor].buffer for group in second.groups for tensor in group.inputs)


def cut_into_tasks(whole: Task) -> list[Task]:
    """The groups in order, with neighbours together where that saves time."""
    tasks: list[Task] = []
    start = 0
    while start < len(whole.groups):
        spans = (
            whole.over(whole.groups[start : start + count])
            for count in _SPANS
            if start + count <= len(whole.groups)
        )
        task = next(filter(_pays, spans), whole.over([whole.groups[start]]))
        start += len(task.groups)
        if tasks and steps.is_copy(task) and steps.is_copy(tasks[-1]) and _are_independent(tasks[-1], task):
            task = whole.over([*tasks.pop().groups, *task.groups])
        tasks.append(task)
    return tasks


def reads_once(node: Node, tensor: Tensor) -> bool:
    """Whether arithmetic on a product's input should move into it. Each tile of columns then repeats that."""
    if isinstance(node.op, QuantizedSum):
        return True
    if dense.refuse_product(node) or tensor is not node.inputs[0]:
        return False
    is_pointwise = not isinstance(node.op, Convolution) or node.op.window.is_pointwise
    # The pixels of an 8-bit photo are loaded byte by byte in any case.
    is_photo = tensor.dtype.size == 1 and tensor.shape[-1] in (1, 3)
    return (is_pointwise or is_photo) and typical(
        tensor.shape[-1] * node.output.type.size
    ) <= _CHEAPER_THAN_A_LAUNCH

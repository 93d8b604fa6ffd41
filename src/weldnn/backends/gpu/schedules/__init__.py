"""The table of schedules, and the choice among them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from weldnn.backends.gpu.results import Result
from weldnn.backends.gpu.schedules import dense, depthwise, excitation, generic, patches
from weldnn.backends.gpu.schedules.base import Schedule, Task
from weldnn.graph import Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.plan.memory import typical

# In multiply-accumulates.
_CHEAPER_THAN_A_LAUNCH = 2**26

# How many neighbouring groups a schedule may take together.
SPANS = (5, 2, 1)
# The first tier with a schedule that accepts a task takes it. Within a tier, the lowest cost wins.
TIERS: tuple[tuple[Schedule, ...], ...] = (
    (excitation.EXCITATION, patches.EXPAND_DEPTHWISE, depthwise.DEPTHWISE, dense.DENSE),
    (generic.ELEMENTS, generic.ROWS, generic.STEPS),
)


class Choice(NamedTuple):
    schedule: Schedule
    parameters: Any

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


def ranked(task: Task) -> list[Choice]:
    """Every way to write a task's kernel, the most promising first."""
    for tier in TIERS:
        choices = [
            Choice(schedule, parameters)
            for schedule in tier
            if schedule.validate(task) is None
            for parameters in schedule.candidates(task)
        ]
        if choices:
            return sorted(choices, key=lambda choice: choice.schedule.cost(task, choice.parameters))
    return []


def choose(task: Task, stored: Result | None = None) -> Choice:
    """What the tuner stored, if that is still a candidate, or else the most promising."""
    choices = task.derived(ranked)
    return next((choice for choice in choices if stored and str(choice) == stored.choice), choices[0])


def accepts(task: Task) -> bool:
    """Whether some schedule takes these several groups together."""
    return any(schedule.validate(task) is None and any(schedule.candidates(task)) for schedule in TIERS[0])


def reads_once(node: Node, tensor: Tensor) -> bool:
    """Whether arithmetic on a product's input should move into it. Each tile of columns then repeats that."""
    if dense.refuse_product(node) or tensor is not node.inputs[0]:
        return False
    is_pointwise = not isinstance(node.op, Convolution) or node.op.window.is_pointwise
    # The pixels of an 8-bit photo are loaded byte by byte in any case.
    is_photo = tensor.dtype.size == 1 and tensor.shape[-1] in (1, 3)
    return (is_pointwise or is_photo) and typical(
        tensor.shape[-1] * node.output.type.size
    ) <= _CHEAPER_THAN_A_LAUNCH

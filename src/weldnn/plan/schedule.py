"""A schedule is one way to write a kernel. Each backend has a table of them, and takes the cheapest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

# What a backend wants a kernel for: one fused group, or several neighbours.
_Task = TypeVar("_Task")
# What `emit` gives, in the backend's own terms.
_Kernel = TypeVar("_Kernel")


@dataclass(frozen=True)
class Schedule(Generic[_Task, _Kernel]):
    name: str
    # Why the schedule cannot take a task, or None if it can.
    refusal: Callable[[_Task], str | None]
    # The parameters worth trying for a task that it takes, such as tile sizes.
    candidates: Callable[[_Task], Iterable[Any]]
    # A guess at the cycles that one candidate takes.
    cost: Callable[[_Task, Any], float]
    emit: Callable[[_Task, Any], _Kernel]


@dataclass(frozen=True)
class Choice(Generic[_Task, _Kernel]):
    schedule: Schedule[_Task, _Kernel]
    parameters: Any
    cost: float


def rank(task: _Task, schedules: Iterable[Schedule[_Task, _Kernel]]) -> list[Choice[_Task, _Kernel]]:
    """Every way in which these schedules can write a task, the cheapest first."""
    choices = [
        Choice(schedule, parameters, schedule.cost(task, parameters))
        for schedule in schedules
        if schedule.refusal(task) is None
        for parameters in schedule.candidates(task)
    ]
    return sorted(choices, key=lambda choice: choice.cost)

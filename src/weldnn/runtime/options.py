"""The options of `weldnn.load`, checked."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from weldnn import limits, settings
from weldnn.backends.base import Options
from weldnn.errors import InputError
from weldnn.runtime import platform

# The shapes of inputs by name. An axis of None is free.
Shapes: TypeAlias = Mapping[str, tuple[int | None, ...]]

TUNING_LEVELS = ("none", "rapid", "normal", "exhaustive")
_CHOICES = {
    "precision": ("float32", "float16", "bfloat16"),
    "rounding": ("float", "fixed_point"),
    "tune": TUNING_LEVELS,
}


@dataclass(frozen=True, eq=False, repr=False)
class LoadOptions:
    """What the caller left to the machine stays open, so that a pickled model suits its new one."""

    backends: Sequence[str] | str | None = None
    threads: int | None = None
    shapes: Mapping[str, Sequence[int | None]] | None = None
    precision: str = "float32"
    rounding: str = "float"
    tune: str = "none"
    signature: str | None = None
    extra_outputs: Sequence[str | int] = field(default=())
    outputs: Sequence[str] | None = None
    seed: int | None = None
    feedback: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}, wanted one of {', '.join(choices)}")
        if self.threads is not None and not (_is_count(self.threads) and 1 <= self.threads <= limits.THREADS):
            raise InputError(f"threads is {self.threads!r}, wanted a whole number from 1 to {limits.THREADS}")
        if self.seed is not None:
            if not (_is_count(self.seed) and self.seed < 2**64):
                raise InputError(f"seed is {self.seed!r}, wanted a whole number from 0 to 2**64 - 1")
            object.__setattr__(self, "seed", int(self.seed))
        if not isinstance(self.shapes, Mapping | None):
            raise InputError(
                f"shapes is {self.shapes!r}, wanted a dict from the name of an input to its shape"
            )
        for name, shape in (self.shapes or {}).items():
            if not hasattr(shape, "__len__") or not all(size is None or _is_count(size) for size in shape):
                raise InputError(
                    f"the shape for {name!r} is {shape!r}, wanted whole numbers, or None for a free axis"
                )
        object.__setattr__(self, "shapes", self.pinned_shapes())
        extras = [self.extra_outputs] if isinstance(self.extra_outputs, str) else self.extra_outputs
        object.__setattr__(self, "extra_outputs", tuple(int(x) if _is_count(x) else str(x) for x in extras))
        if self.outputs is not None:
            names = [self.outputs] if isinstance(self.outputs, str) else self.outputs
            is_valid = isinstance(names, Collection) and all(isinstance(name, str) for name in names)
            if not is_valid or not (len(names) or self.extra_outputs):
                raise InputError(
                    f"outputs is {self.outputs!r}, wanted a list with the name of an output or more"
                )
            object.__setattr__(self, "outputs", tuple(dict.fromkeys(map(str, names))))
        if self.feedback is not None:
            pairs = self.feedback.items() if isinstance(self.feedback, Mapping) else [(None,)]
            if not all(isinstance(name, str) for pair in pairs for name in pair):
                raise InputError(
                    f"feedback is {self.feedback!r}, wanted a dict from outputs to inputs, by name"
                )
            object.__setattr__(self, "feedback", {str(a): str(b) for a, b in self.feedback.items()})

    def pinned_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {
            name: tuple(None if size is None else int(size) for size in shape)
            for name, shape in (self.shapes or {}).items()
        }

    def backend_names(self) -> list[str]:
        names = (settings.backends() or ["cpu"]) if self.backends is None else self.backends
        names = names.split(",") if isinstance(names, str) else names
        if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
            raise InputError(
                f"backends is {self.backends!r}, wanted a list of names such as ['opencl', 'cpu']"
            )
        return list(dict.fromkeys(name.strip() for name in names))

    def for_backends(self) -> Options:
        return Options(int(self.threads or platform.usable_cores()), self.precision, self.rounding, self.tune)


def _is_count(value: object) -> bool:
    try:
        return operator.index(value) >= 0  # type: ignore[arg-type]
    except TypeError:
        return False

"""Which programs a TFLite model gets when its inputs are resized.

Code for fixed shapes is faster, and many models are resized once and for all. So the first new shapes get a
program of their own. Along with it comes one with free axes, so that no later shape has to wait.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from weldnn.errors import MissingPackageError
from weldnn.interface import TensorInfo
from weldnn.runtime.options import Shapes

_Shape: TypeAlias = tuple[int | None, ...]
_Result = TypeVar("_Result")


class Resizes:
    def __init__(self, inputs: Iterable[TensorInfo], pinned: Shapes) -> None:
        """`pinned` has the shapes that the model was loaded with, which are left as they are."""
        self._inputs = {info.name: info for info in inputs if info.name not in pinned}
        self._declared: Shapes = {
            name: tuple(size if isinstance(size, int) else None for size in info.shape or ())
            for name, info in self._inputs.items()
        }
        self._pinned = pinned
        self._first: Shapes | None = None
        # For each input that has been resized and each rank that it has had, None where an axis is free.
        self._patterns: dict[tuple[str, int], _Shape] = {}

    def _completed(self, given: Shapes) -> Shapes:
        return {name: given.get(name, shape) for name, shape in self._declared.items()}

    def patterns(self, given: Shapes) -> list[Shapes]:
        """What to compile for, so as to take these shapes. An input that is left out keeps the file's.

        If there are two, the second is to be compiled in advance.
        """
        shapes = self._completed(given)
        if all(_fits(shape, self._declared[name]) for name, shape in shapes.items()):
            return [self._pinned]
        exact = {**self._pinned, **shapes}
        if exact == self._first:
            return [exact]
        free = exact | {name: self._widened(self._inputs[name], shape) for name, shape in shapes.items()}
        if self._first is not None:
            return [free]
        self._first = exact
        return [exact, free]

    def widest(self) -> Shapes:
        """Free on every axis that the file lets a run change. `weldnn cache fill` compiles for this."""
        return {**self._pinned, **{name: self._resizable(info) for name, info in self._inputs.items()}}

    def substitutes(self, given: Shapes) -> list[Shapes]:
        """What else a filled cache may have for these shapes, if it lacks the first of `patterns`.

        From now on `patterns` starts from the widest, so that later shapes find it at once.
        """
        exact = {**self._pinned, **self._completed(given)}
        widest = self.widest()
        self._patterns = {(name, len(widest[name])): widest[name] for name in self._inputs}
        if self._first == exact:
            self._first = {}
        return [exact, widest] if all(_fits(exact[name], widest[name]) for name in exact) else [exact]

    def _resizable(self, info: TensorInfo) -> _Shape:
        sizes = enumerate(self._declared[info.name])
        return tuple(None if axis in info.resizable_axes else size for axis, size in sizes)

    def _widened(self, info: TensorInfo, shape: _Shape) -> _Shape:
        """Free where a size has changed, or where the signature says that it may.

        Converters mark the batch as free in nearly all models, so that counts only once it changes.
        """
        key = info.name, len(shape)
        if key not in self._patterns:
            declared = self._declared[info.name] if len(self._declared[info.name]) == len(shape) else shape
            marked = {axis for axis, size in enumerate(info.shape_signature or ()) if size < 0 < axis}
            self._patterns[key] = tuple(
                None if axis in marked else size for axis, size in enumerate(declared)
            )
        self._patterns[key] = tuple(
            old if old == new else None for old, new in zip(self._patterns[key], shape)
        )
        return self._patterns[key]


def first_compiled(
    load: Callable[[Shapes], _Result], shapes: Shapes, others: Callable[[], Iterable[Shapes]]
) -> _Result:
    """`load(shapes)`, or if there is no compiler for that, the first of the `others` that is in the cache."""
    try:
        return load(shapes)
    except MissingPackageError:
        for other in others():
            with contextlib.suppress(MissingPackageError):
                return load(other)
        raise


def _fits(shape: _Shape, declared: _Shape) -> bool:
    """A file may declare a size as free."""
    return len(shape) == len(declared) and all(old in (None, new) for old, new in zip(declared, shape))

"""What a name in an ONNX graph can stand for, besides one tensor of known rank.

Each is a few plain tensors and a rule for reading them, so nothing outside the reader learns of it. An
optional that holds something is just that thing. One that may hold something is `Alternatives`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from weldnn.expr import Dim, DType
from weldnn.graph import Tensor

# A shape with None for each size that varies, as from one element of a sequence to the next.
PartialShape: TypeAlias = "tuple[Dim | None, ...]"
AnyValue: TypeAlias = "Tensor | Composite"
_Change: TypeAlias = Callable[[Tensor], Tensor]


class Composite:
    # For error messages.
    description: ClassVar[str]

    def mapped(self, change: _Change) -> AnyValue:
        """The same value, made of other tensors."""
        raise NotImplementedError


def mapped(value: AnyValue, change: _Change) -> AnyValue:
    return change(value) if isinstance(value, Tensor) else value.mapped(change)


class Absent(Composite):
    description = "an empty optional"

    def mapped(self, change: _Change) -> Absent:
        return self


@dataclass(frozen=True)
class Alternatives(Composite):
    """A value whose rank, or whose presence, only a run can tell.

    Each option has a flag, a bool of rank 0, and one flag is true. The other options hold anything.
    """

    description = "a value whose rank depends on data"
    flags: tuple[Tensor, ...]
    options: tuple[AnyValue, ...]

    @staticmethod
    def of(flags: Sequence[Tensor], options: Sequence[AnyValue]) -> AnyValue:
        """Without the options that constant flags rule out. A lone option stands for itself."""
        pairs = list(zip(flags, options, strict=True))
        possible = [pair for pair in pairs if pair[0].value] or [p for p in pairs if p[0].value is None]
        return possible[0][1] if len(possible) == 1 else Alternatives(*zip(*possible))

    def mapped(self, change: _Change) -> AnyValue:
        return self.of([*map(change, self.flags)], [mapped(option, change) for option in self.options])


class TensorSequence(Composite):
    description = "a sequence"

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def length(self) -> Dim:
        raise NotImplementedError


@dataclass(frozen=True)
class Listed(TensorSequence):
    """A sequence of known length. It costs nothing at run time."""

    element_type: DType
    elements: tuple[Tensor, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.element_type

    @property
    def length(self) -> Dim:
        return len(self.elements)

    def mapped(self, change: _Change) -> Listed:
        return Listed(self.dtype, tuple(map(change, self.elements)))


@dataclass(frozen=True)
class Stacked(TensorSequence):
    """A sequence whose elements have one shape. They are the rows of one tensor."""

    rows: Tensor

    @property
    def dtype(self) -> DType:
        return self.rows.dtype

    @property
    def length(self) -> Dim:
        return self.rows.shape[0]

    def mapped(self, change: _Change) -> Stacked:
        return Stacked(change(self.rows))


@dataclass(frozen=True)
class Packed(TensorSequence):
    """Any sequence: its elements lie one after another in the vector `data`.

    `shapes` has a row of `limits.RANK` sizes for each element, with -1 after its last axis. `starts` has the
    offset of each element in `data`, and then the end of the last. `known_shapes` says what all elements of a
    rank have in common, for each rank that may occur.
    """

    data: Tensor
    shapes: Tensor
    starts: Tensor
    known_shapes: tuple[PartialShape, ...]

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Dim:
        return self.shapes.shape[0]

    def mapped(self, change: _Change) -> Packed:
        return Packed(change(self.data), change(self.shapes), change(self.starts), self.known_shapes)

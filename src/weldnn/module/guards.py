"""Guards: the tests that tell whether the inputs of a run belong to the case that a program was compiled for.

`graph/cases.py` explains cases, and writes these records.
"""

import enum
from collections.abc import Mapping
from typing import Any

import msgspec

from weldnn import limits
from weldnn.module.formulas import Formulas

# A larger number in an input is compiled in, since adding a size to it could overflow a device's indices.
LARGEST_FREE_VALUE = limits.TENSOR_ELEMENTS // 2


class Aspect(enum.IntEnum):
    """What is read off an input."""

    SIZE = 0
    ELEMENT = 1
    # Free dimensions are never negative, so a negative element is minus a free dimension.
    NEGATED_ELEMENT = 2
    RANK = 3


class Probe(msgspec.Struct, array_like=True, frozen=True):
    """A number that comes with each run. `position` is the axis, or the element's row-major offset."""

    input: str
    aspect: Aspect
    position: int = 0

    def read(self, arrays: Mapping[str, Any]) -> int:
        array = arrays[self.input]
        # An input that lacks the position fails another probe, of its rank or its size.
        if self.aspect is Aspect.SIZE:
            return array.shape[self.position] if self.position < len(array.shape) else 0
        if self.aspect is Aspect.RANK:
            return len(array.shape)
        value = int(array.flat[self.position]) if self.position < array.size else 0
        return value if self.aspect is Aspect.ELEMENT else -value

    @property
    def reads_element(self) -> bool:
        return self.aspect in (Aspect.ELEMENT, Aspect.NEGATED_ELEMENT)

    @property
    def largest(self) -> int:
        return limits.TENSOR_ELEMENTS if self.aspect is Aspect.SIZE else LARGEST_FREE_VALUE


class Binding(msgspec.Struct, array_like=True):
    """A probe that gives a free dimension its size. All the probes of one dimension must agree."""

    probe: Probe
    symbol: str
    minimum: int


class Guards(msgspec.Struct):
    bindings: list[Binding] = []
    # The numbers that were compiled in, and the conditions on free dimensions that were decided.
    constants: list[Probe] = []
    tests: Formulas = msgspec.field(default_factory=lambda: Formulas([], [], []))
    # What each of `constants` and then each of `tests` must give.
    expected: list[int] = []

    def beyond_shapes(self) -> "Guards":
        """All that is left to test of inputs whose shapes are then compared with the program's own."""
        bindings = {each.symbol: each for each in reversed(self.bindings) if not each.probe.reads_element}
        constants = {probe: size for probe, size in zip(self.constants, self.expected) if probe.reads_element}
        return Guards(
            [*bindings.values(), *(each for each in self.bindings if each.probe.reads_element)],
            [*constants],
            self.tests,
            [*constants.values(), *self.expected[len(self.constants) :]],
        )

    @property
    def inputs_read(self) -> set[str]:
        """The inputs whose elements matter, and not only their shapes."""
        probes = (*(binding.probe for binding in self.bindings), *self.constants)
        return {probe.input for probe in probes if probe.reads_element}

"""The shapes of a program's tensors, for the sizes that its free dimensions have in a run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from weldnn.errors import ShapeMismatch
from weldnn.module import guards, records
from weldnn.module.formulas import Formulas

# The size of each free dimension, by name.
Sizes: TypeAlias = dict[str, int]
# The bindings of free dimensions that a run's inputs do not fit, and the outcome of each other guard.
Findings: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]

_REMEMBERED_SIZES = 64


class Numbers:
    """Formulas, whose results for the sizes seen lately are remembered."""

    def __init__(self, formulas: Formulas) -> None:
        self.symbols = formulas.symbols
        self._evaluate = functools.lru_cache(_REMEMBERED_SIZES)(formulas.evaluate)

    def __call__(self, sizes: Sizes) -> list[int]:
        return self._evaluate(tuple([sizes[name] for name in self.symbols]))


class Conditions:
    def __init__(self, record: records.Conditions) -> None:
        self._tests, self._messages = Numbers(record.tests), record.messages

    def check(self, sizes: Sizes) -> None:
        if self._messages and not all(results := self._tests(sizes)):
            known = {name: sizes[name] for name in self._tests.symbols}
            raise ShapeMismatch.where(self._messages[results.index(False)], known)


class Guards:
    def __init__(self, record: guards.Guards) -> None:
        self._bindings = [
            (each.probe.read, each.symbol, each.minimum, each.probe.largest) for each in record.bindings
        ]
        self._constants, self._tests = record.constants, Numbers(record.tests)
        # What `test` finds for inputs that belong to the program's case.
        self.expected: Findings = (), tuple(record.expected)

    def test(self, arrays: Mapping[str, Any]) -> tuple[Sizes, Findings]:
        sizes: Sizes = {}
        misfits = []
        for place, (read, symbol, minimum, largest) in enumerate(self._bindings):
            size = read(arrays)
            if sizes.setdefault(symbol, size) != size or not minimum <= size <= largest:
                misfits.append(place)
        return sizes, (
            tuple(misfits),
            (*[probe.read(arrays) for probe in self._constants], *self._tests(sizes)),
        )


class Types:
    def __init__(self, record: records.Types) -> None:
        self.dtypes = record.dtypes
        self._numbers = Numbers(record.sizes)
        self._spans = list(itertools.pairwise(itertools.accumulate(record.ranks, initial=0)))
        self._free_axes = record.free_axes
        self._fixed: list[tuple[int, ...]] | None = None
        if not self._numbers.symbols:
            self._fixed = self.shapes({})

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        if self._fixed is not None:
            return self._fixed
        numbers = self._numbers(sizes)
        return [tuple(numbers[start:stop]) for start, stop in self._spans]

    def allocate(self, sizes: Sizes) -> list[np.ndarray]:
        return list(map(np.empty, self.shapes(sizes), self.dtypes))

    def bind(self, shapes: Sequence[tuple[int, ...]], sizes: Sizes) -> None:
        """Add the free dimensions that these shapes decide to `sizes`, and check the shapes against the rest.

        Tensors past the end of `shapes` count as having 0 for any size that is still open.
        """
        for free in self._free_axes:
            shape = shapes[free.tensor] if free.tensor < len(shapes) else ()
            given = shape[free.axis] if free.axis < len(shape) else 0
            if sizes.setdefault(free.symbol, given) < free.minimum:
                raise ShapeMismatch(f"dimension {free.symbol!r} is {given}, wanted {free.minimum} or more")
        for shape, wanted in zip(shapes, self.shapes(sizes)):
            if shape != wanted:
                raise ShapeMismatch(f"a tensor has shape {list(shape)}, wanted {list(wanted)}")

"""The shapes of a program's tensors, for the sizes that its free dimensions have in a run."""

from __future__ import annotations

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

# Compiling formulas takes about as long as evaluating them for this many sizes.
_SIZES_BEFORE_COMPILING = 8


class Numbers:
    """Formulas, which remember their latest results, and are compiled if the sizes keep changing."""

    def __init__(self, formulas: Formulas) -> None:
        self.symbols = formulas.symbols
        self.formulas, self._evaluate = formulas, formulas.evaluate
        self._evaluations = 0
        self._latest: tuple[list[int] | None, list[int]] = None, []

    def __call__(self, sizes: Sizes) -> list[int]:
        given = [*map(sizes.__getitem__, self.symbols)]
        latest, results = self._latest
        if given != latest:
            self._evaluations += 1
            if self._evaluations == _SIZES_BEFORE_COMPILING:
                self._evaluate = self.formulas.compiled()  # type: ignore[assignment]
            self._latest = given, (results := self._evaluate(given))
        return results


class Conditions:
    def __init__(self, record: records.Conditions) -> None:
        self.tests, self._messages = Numbers(record.tests), record.messages

    def check(self, sizes: Sizes) -> None:
        if self._messages and not all(results := self.tests(sizes)):
            known = {name: sizes[name] for name in self.tests.symbols}
            raise ShapeMismatch.where(self._messages[results.index(False)], known)


class Guards:
    def __init__(self, record: guards.Guards) -> None:
        self._bindings = [
            (each.probe.read, each.symbol, each.minimum, each.probe.largest) for each in record.bindings
        ]
        self._constants, self.tests = record.constants, Numbers(record.tests)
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
            (*[probe.read(arrays) for probe in self._constants], *self.tests(sizes)),
        )


class Types:
    """Tensors with the same element type and formulas are of one kind, whose shape is worked out once."""

    def __init__(self, record: records.Types) -> None:
        self.dtypes = record.dtypes
        formulas = record.sizes
        kinds: dict[tuple[Any, ...], int] = {}
        # The number of each tensor's kind.
        self.kinds: list[int] = [
            kinds.setdefault((dtype, *formulas.results[start:stop]), len(kinds))
            for dtype, (start, stop) in zip(record.dtypes, _spans(record.ranks))
        ]
        results = [place for _, *places in kinds for place in places]
        self.numbers = Numbers(Formulas(formulas.symbols, formulas.terms, results))
        self.spans = _spans([len(kind) - 1 for kind in kinds])
        # The first axis of each free dimension.
        self.free_axes = [*{free.symbol: free for free in reversed(record.free_axes)}.values()][::-1]
        self._fixed: list[tuple[int, ...]] | None = None
        if not self.numbers.symbols:
            self._fixed = self.shapes_of_kinds({})

    def shapes_of_kinds(self, sizes: Sizes) -> list[tuple[int, ...]]:
        if self._fixed is not None:
            return self._fixed
        numbers = tuple(self.numbers(sizes))
        return [numbers[start:stop] for start, stop in self.spans]

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [*map(self.shapes_of_kinds(sizes).__getitem__, self.kinds)]

    def allocate(self, sizes: Sizes) -> list[np.ndarray]:
        return list(map(np.empty, self.shapes(sizes), self.dtypes))

    def bind(self, shapes: list[tuple[int, ...]], sizes: Sizes) -> None:
        """Add the free dimensions that these shapes decide to `sizes`, and check the shapes against the rest.

        Tensors past the end of `shapes` count as having 0 for any size that is still open.
        """
        for free in self.free_axes:
            shape = shapes[free.tensor] if free.tensor < len(shapes) else ()
            given = shape[free.axis] if free.axis < len(shape) else 0
            if sizes.setdefault(free.symbol, given) < free.minimum:
                raise ShapeMismatch(f"dimension {free.symbol!r} is {given}, wanted {free.minimum} or more")
        expected = self.shapes(sizes)[: len(shapes)]
        if shapes != expected:
            shape, wanted = next(pair for pair in zip(shapes, expected) if pair[0] != pair[1])
            raise ShapeMismatch(f"a tensor has shape {list(shape)}, wanted {list(wanted)}")


def _spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))

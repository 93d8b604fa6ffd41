"""The shapes and types of several tensors, as the cache stores them: formulas in the free dimensions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from weldnn.errors import ShapeMismatch
from weldnn.interface import numpy_type
from weldnn.module import formulas

if TYPE_CHECKING:
    from weldnn.expr import Dim, Expr
    from weldnn.graph import Tensor

# The size of each free dimension, by name.
Sizes: TypeAlias = dict[str, int]

_REMEMBERED_SIZES = 64


def encode_numbers(values: Sequence[Dim], symbols: Sequence[Expr] | None = None) -> dict[str, Any]:
    from weldnn.plan.symbols import symbols_in

    symbols = symbols_in(list(values)) if symbols is None else symbols
    return {"symbols": [symbol.data.name for symbol in symbols], **formulas.encode(values, symbols)}


class Numbers:
    """Stored sizes or conditions. Those of the shapes seen lately are remembered."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.symbols: list[str] = stored["symbols"]
        self._evaluate = functools.lru_cache(_REMEMBERED_SIZES)(functools.partial(formulas.evaluate, stored))

    def arguments(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([sizes[name] for name in self.symbols])

    def __call__(self, sizes: Sizes) -> list[int]:
        return self._evaluate(self.arguments(sizes))


def encode_layout(tensors: Sequence[Tensor]) -> dict[str, Any]:
    return {
        "dtypes": [tensor.dtype.numpy.name for tensor in tensors],
        "ranks": [tensor.rank for tensor in tensors],
        "sizes": encode_numbers([size for tensor in tensors for size in tensor.shape]),
        "free_axes": [
            [place, axis, size.data.name, size.data.minimum]
            for place, tensor in enumerate(tensors)
            for axis, size in enumerate(tensor.shape)
            if not isinstance(size, int) and size.op == "symbol"
        ],
    }


class Layout:
    def __init__(self, stored: dict[str, Any]) -> None:
        self.dtypes = [numpy_type(name) for name in stored["dtypes"]]
        self._numbers = Numbers(stored["sizes"])
        self._spans = list(itertools.pairwise(itertools.accumulate(stored["ranks"], initial=0)))
        self._free_axes = stored["free_axes"]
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
        for place, axis, name, minimum in self._free_axes:
            given = shapes[place][axis] if place < len(shapes) and axis < len(shapes[place]) else 0
            if sizes.setdefault(name, given) < minimum:
                raise ShapeMismatch(f"dimension {name!r} is {given}, wanted {minimum} or more")
        for shape, wanted in zip(shapes, self.shapes(sizes)):
            if shape != wanted:
                raise ShapeMismatch(f"a tensor has shape {list(shape)}, wanted {list(wanted)}")

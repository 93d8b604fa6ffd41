"""Emits many scalar expressions at once, so that neighbours in memory share one access and one loop.

GPUs compute on scalars but want 16 bytes from each access. A schedule builds one expression for each
element that a thread owns, through any accessors, and the runs that turn out aligned become vectors here.
Every buffer starts on a 16-byte boundary.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.codegen.base import Value, combine_terms
from weldnn.codegen.c import CWriter, is_constant, is_image, is_local
from weldnn.expr import (
    BOOL,
    FLOAT32,
    INT32,
    UINT8,
    UINT16,
    DType,
    Expr,
    bitcast,
    cast,
    constant,
    guard,
    load,
    substitute,
    walk,
)
from weldnn.expr.arithmetic import Storage, neutral
from weldnn.expr.polynomial import split
from weldnn.plan.groups import Store

_WORD_TYPES = {1: "uint", 2: "uint2", 4: "uint4"}
# The innermost axis of a reduction is written out up to this length, so that windows share loads.
_WIDEST_WINDOW = 7
_MOST_UNROLLED_TERMS = 49


@dataclass(frozen=True, eq=False)
class GpuConstant:
    """Constants laid out for one schedule. In an `image` they are read 16 bytes at a time, and only so."""

    value: np.ndarray
    dtype: DType
    image: bool = False


@dataclass(frozen=True)
class WordView:
    """A storage of narrow elements, read as 32-bit words."""

    storage: Storage
    dtype: DType = INT32


def word(elements: Sequence[Expr]) -> Expr:
    """Four bytes or two halves as an int32, the first lowest. Neighbours in memory are loaded as that."""
    first, count = elements[0], len(elements)
    if all(element.op == "guard" and element.args[0] is first.args[0] for element in elements):
        return guard(first.args[0], *(word([element.args[side] for element in elements]) for side in (1, 2)))
    if all(
        element.op == "load" and element.data is first.data and element.args[0] == first.args[0] + place
        for place, element in enumerate(elements)
    ) and (first.args[0] % count == 0):
        return load(WordView(first.data), first.args[0] // count)
    unsigned = UINT8 if count == 4 else UINT16
    parts = (
        cast(bitcast(element, unsigned), INT32) << place * unsigned.bits
        for place, element in enumerate(elements)
    )
    return functools.reduce(Expr.__or__, parts)


def _runs(storage: Storage, base: Expr, places: Iterable[int]) -> list[range]:
    """Cut constant offsets from `base` into aligned runs of 4, 8 or 16 bytes, and single elements."""
    size, left, runs = storage.dtype.size, set(places), []
    alignment = math.gcd(*split(base)[1].values())
    lengths = [] if size > 4 or storage.dtype is BOOL else [width // size for width in (16, 8, 4)]
    for start in sorted(left):
        if start in left:
            fits = (
                length
                for length in lengths
                if alignment % length == start % length == 0 and left.issuperset(range(start, start + length))
            )
            runs.append(range(start, start + next(fits, 1)))
            left.difference_update(runs[-1])
    return runs


def _place(offset: Expr) -> tuple[Expr, int]:
    place = split(offset)[0]
    return offset - place, place


class WideWriter(CWriter):
    def together(self, roots: Iterable[Expr]) -> None:
        """Emit the loads, guards and reductions under `roots` whose variables have values by now."""
        alike: dict[Any, list[Expr]] = {}
        for node in self._frontier(roots):
            if node.op == "load":
                key: Any = node.data, _place(node.args[0])[0]
            else:
                key = node.args[0] if node.op == "guard" else node.args[1:]
            alike.setdefault(key, []).append(node)
        for nodes in alike.values():
            emit = {"load": self._loads, "guard": self._guards, "reduce": self._reductions}[nodes[0].op]
            emit(nodes)

    def fetch_constants(self, roots: Iterable[Expr]) -> None:
        """Start the loads of constants under `roots` now, so that they have arrived when they are needed."""
        loads = [node for node in self._frontier(roots) if node.op == "load" and is_constant(node.data)]
        self.together(node for node in loads if all(part.op != "load" for part in walk(node.args[0])))

    def _frontier(self, roots: Iterable[Expr]) -> list[Expr]:
        found: list[Expr] = []
        seen: set[Expr] = set()

        def visit(node: Expr) -> None:
            if node in seen or not node.args or self.recall(node):
                return
            seen.add(node)
            for arg in node.usual_args[: {"guard": 1, "reduce": 0}.get(node.op)]:
                visit(arg)
            if node.op in ("load", "guard", "reduce") and node.variables <= self._bound:
                found.append(node)

        for root in roots:
            visit(root)
        return found

    def values(self, roots: Sequence[Expr]) -> list[Value]:
        self.together(roots)
        return [self(root) for root in roots]

    def store_all(self, stores: Sequence[Store], condition: Expr | bool = True) -> None:
        """Compute the values, then store them if `condition` holds."""
        self.values([store.value for store in stores])
        alike: dict[tuple[Storage, Expr], dict[int, Expr]] = {}
        for buffer, offset, value in stores:
            base, place = _place(offset)
            alike.setdefault((buffer, base), {})[place] = value
        with self.when(condition):
            for (storage, base), values in alike.items():
                for run in _runs(storage, base, values):
                    self._store_run(storage, base + run.start, [values[place] for place in run])

    def _store_run(self, storage: Storage, offset: Expr, values: list[Expr]) -> None:
        if len(values) == 1:
            self.store(storage, offset, values[0])
            return
        count = 4 // storage.dtype.size
        words = [
            # Bound first, so that a copy's loads are not made again as words.
            word([self.bind(self(value)) for value in values[start : start + count]])
            if count > 1
            else bitcast(values[start], INT32)
            for start in range(0, len(values), count)
        ]
        text = ", ".join(f"(uint){self(part).text}" for part in words)
        vector = self.spell("words", len(words), text) if len(words) > 1 else text
        self.line(f"{self._vector(storage, offset, len(words), writes=True)} = {vector};")

    def _vector(self, storage: Storage, offset: Expr, words: int, writes: bool = False) -> str:
        """The text of `words` words of memory."""
        if isinstance(storage, WordView):
            storage = storage.storage
            offset *= 4 // storage.dtype.size
        if is_image(storage):
            assert words == 4
            return f"read_imageui({self.pointer(storage)}, {self(offset // (16 // storage.dtype.size)).text})"
        place = self(offset).text
        space = self.spell("local" if is_local(storage) else "global") + ("" if writes else "const ")
        return f"*({space}{_WORD_TYPES[words]} *)({self.pointer(storage)} + {place})"

    def load(self, storage: Storage, offset: Expr) -> Value:
        if isinstance(storage, WordView):
            return self._load_run(storage, offset, 1)[0]
        return super().load(storage, offset)

    def _loads(self, nodes: list[Expr]) -> None:
        storage, base = nodes[0].data, _place(nodes[0].args[0])[0]
        by_place = {split(node.args[0])[0]: node for node in nodes}
        for run in _runs(storage, base, by_place):
            if len(run) == 1:
                self(by_place[run.start])
                continue
            for place, value in zip(run, self._load_run(storage, base + run.start, len(run))):
                self.remember(by_place[place], value)

    def _load_run(self, storage: Storage, offset: Expr, length: int) -> list[Value]:
        dtype, name = storage.dtype, self.new_name()
        words = length * dtype.size // 4
        condition = None if self.mask is None else self(self.mask).text
        text = self._vector(storage, offset, words)
        if condition:
            zeros = self.spell("words", words, ", ".join(["0u"] * words)) if words > 1 else "0"
            self.line(f"{_WORD_TYPES[words]} {name} = {zeros}; if ({condition}) {name} = {text};")
        else:
            self.line(f"{_WORD_TYPES[words]} {name} = {text};")
        parts = [f"{name}.{field}" for field in "xyzw"[:words]] if words > 1 else [name]
        if dtype is FLOAT32:
            return [self.declare(dtype, self.spell("bits_float", part)) for part in parts]
        return [
            self.declare(dtype, f"{part} >> {shift}") for part in parts for shift in range(0, 32, dtype.bits)
        ]

    def prefetch(self, storage: Storage, offset: Expr) -> None:
        place = self(offset).text
        self.line(self.spell("prefetch", f"{self.pointer(storage)} + {place}") + ";")

    def _guard(self, node: Expr) -> Value:
        self._guards([node])
        return self(node)

    def _guards(self, nodes: list[Expr]) -> None:
        """Guards of one condition. Short ones mask their loads, as a branch would keep those apart."""
        condition = nodes[0].args[0]
        if any(part.op == "reduce" for part in walk(*nodes)):
            for node in nodes:
                self.remember(node, super()._guard(node))
            return
        test, sides = self(condition), []
        # A masked load gives zero by itself.
        is_plain = [
            node.args[1].op == "load"
            and node.args[2] is constant(0, node.dtype)
            and not self.recall(node.args[1])
            for node in nodes
        ]
        for side, mask in ((1, condition), (2, ~condition)):
            with self.masked(mask):
                sides.append(self.values([node.args[side] for node in nodes]))
        for node, plain, *choices in zip(nodes, is_plain, *sides):
            self.remember(
                node, choices[0] if plain else self.primitive("select", node.dtype, (test, *choices))
            )

    def _reductions(self, nodes: list[Expr]) -> None:
        """Reductions over the same axes, in one nest of loops."""
        axes = list(nodes[0].args[1:])
        extents = [axis.data.extent for axis in axes]
        is_short = math.prod(extent.high for extent in extents) <= _MOST_UNROLLED_TERMS
        terms = [[node.args[0]] for node in nodes]
        if extents[-1].is_constant and extents[-1].low <= _WIDEST_WINDOW:
            last = axes.pop()
            terms = [[substitute(body, {last: at}) for at in range(extents[-1])] for (body,) in terms]
        totals = [self.new_local(neutral(node.data, node.dtype)) for node in nodes]

        def hoist_inner_reductions() -> None:
            self.hoist(part for term in terms for part in term if _has_reduction(part))

        def unrolling(axis: Expr) -> int:
            return axis.data.extent.high if is_short else 4 if axis is axes[-1] else 1

        with self.reduction_loops(nodes, totals, axes, hoist_inner_reductions, unrolling) as partials:
            results = [
                functools.reduce(
                    functools.partial(combine_terms, node.data), parts, self.bind(self.get(partial))
                )
                for node, parts, partial in zip(nodes, terms, partials)
            ]
            for partial, value in zip(partials, self.values(results)):
                self.put(partial, value)
        for node, total in zip(nodes, totals):
            self.remember(node, total)

    def reduce(self, node: Expr) -> Value:
        self._reductions([node])
        return self(node)


def _has_reduction(root: Expr) -> bool:
    return any(node.op == "reduce" for node in walk(root))

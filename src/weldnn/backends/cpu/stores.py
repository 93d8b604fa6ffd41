"""Writes a tile of vectors to memory with few instructions.

Bytes are narrowed four registers at a time, neighbours share a store, and strided stores that fill each
other's gaps become one shuffle and one store.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from weldnn.backends.cpu.axes import split_lanes
from weldnn.backends.cpu.writer import KernelWriter, is_byte_lookup
from weldnn.codegen.base import Value
from weldnn.expr import (
    BOOL,
    INT8,
    INT32,
    UINT8,
    Dim,
    DType,
    Expr,
    as_expr,
    cast,
    lane,
    polynomial,
    substitute,
)
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer

_LARGEST_INTERLEAVE = 16
# How many elements of each lane a transposing store moves together.
TRANSPOSED = 4


class _Item(NamedTuple):
    """A store of `real` lanes, from `step` elements past `base`."""

    base: Expr
    step: int
    real: int
    store: Store


def write_stores(writer: KernelWriter, stores: Sequence[tuple[Store, Dim]], lanes: int) -> None:
    """Each store comes with the number of its lanes that are real."""
    kinds: dict[tuple[Buffer, Expr], list[_Item]] = {}
    for store, count in stores:
        start, varying = split_lanes(store.offset)
        if varying.lanes > 1 and store.value.dtype is not BOOL and as_expr(count).is_constant:
            step = polynomial.split(start)[0]
            kinds.setdefault((store.buffer, varying), []).append(_Item(start - step, step, int(count), store))
        else:
            _write_one(writer, store, count, lanes)
    for (buffer, varying), items in kinds.items():
        bases = {base: number for number, base in enumerate(dict.fromkeys(item.base for item in items))}
        items.sort(key=lambda item: (bases[item.base], item.step))
        stride = (
            varying.data[1][0]
            if varying.args == (lane(lanes),) and varying.op == "sum"
            else int(varying is lane(lanes))
        )
        is_narrow = buffer.dtype.is_integer and buffer.dtype.size <= 2
        if (2 - is_narrow) <= stride <= _LARGEST_INTERLEAVE and (sets := _sets(items, stride)):
            together = max(4 // stride, 1) if is_narrow else 1
            for first in range(0, len(sets), together):
                _write_sets(writer, buffer, sets[first : first + together], lanes)
        elif stride != 1 and (sets := _sets(items, TRANSPOSED)):
            for members in sets:
                _write_transposed(writer, members, varying, lanes)
        else:
            for item in items:
                _write_one(writer, item.store, item.real, lanes)


def _write_one(writer: KernelWriter, store: Store, count: Dim, lanes: int) -> None:
    with writer.first_lanes(count, lanes):
        writer.store(*store)


def _sets(items: list[_Item], size: int) -> list[list[_Item]] | None:
    """The items in sets that store `size` neighbouring elements for each lane, if all fall into such sets."""
    sets = [items[start : start + size] for start in range(0, len(items), size)]
    for members in sets:
        base, step, count, _ = members[0]
        if [item[:3] for item in members] != [(base, step + at, count) for at in range(size)]:
            return None
    return sets


def _write_transposed(writer: KernelWriter, members: list[_Item], varying: Expr, lanes: int) -> None:
    """Lanes lie far apart, but each has a short run of its own, which beats a scatter of single elements."""
    base, step, count, store = members[0]
    values = _each(writer, [item.store.value for item in members], [count] * TRANSPOSED, lanes)
    for first in range(0, count, lanes // TRANSPOSED):
        picked = range(first, first + lanes // TRANSPOSED)
        runs = writer.sealed(
            writer.shuffle(values, [member * lanes + at for at in picked for member in range(TRANSPOSED)])
        )
        for at in picked[: count - first]:
            address = writer.address(store.buffer, base + step + substitute(varying, {lane(lanes): at}))
            writer.write(address, writer.resize(runs, TRANSPOSED, (at - first) * TRANSPOSED))


def _write_sets(writer: KernelWriter, buffer: Buffer, sets: list[list[_Item]], lanes: int) -> None:
    """Each set fills a run of memory, its members taking turns."""
    items = list(itertools.chain(*sets))
    values, places = _evaluate(
        writer, [item.store.value for item in items], [item.real for item in items], lanes
    )
    stride = len(sets[0])
    order = [
        places[(number * stride + member) * lanes + at]
        for number in range(len(sets))
        for at in range(lanes)
        for member in range(stride)
    ]
    # Left to see that only a few lanes are stored, LLVM splits the shuffle up, or never finishes trying to.
    ordered = writer.sealed(writer.shuffle(values, order))
    runs: list[tuple[_Item, int, int]] = []
    for number, (first, *_) in enumerate(sets):
        start, length = number * stride * lanes, first.real * stride
        if (
            runs
            and runs[-1][0].base is first.base
            and first.step - runs[-1][0].step == runs[-1][2] == start - runs[-1][1]
        ):
            first, start, length = runs[-1][0], runs[-1][1], runs.pop()[2] + length
        runs.append((first, start, length))
    for first, start, length in runs:
        value = (
            writer.convert(writer.resize(ordered, length, start), buffer.dtype)
            if buffer.dtype.is_integer
            else writer.resize(ordered, length, start)
        )
        writer.write(writer.address(buffer, first.base + first.step), value)


def _evaluate(
    writer: KernelWriter, values: list[Expr], counts: list[int], lanes: int
) -> tuple[list[Value], list[int]]:
    """Vectors that hold all the lanes, perhaps as bytes that still need widening, and where each lane is."""
    real = [at for at, value in enumerate(values) if not value.is_constant]
    fillers = {value for value in values if value.is_constant}
    if len(values) in (2, 3, 4) and real and len(fillers) <= 1 and lanes == writer.isa.lanes:
        packed = _pack(writer, [values[at] for at in real], [counts[at] for at in real])
        if packed and all(packed[0].dtype.low <= filler.low <= packed[0].dtype.high for filler in fillers):
            vector, places = packed
            vectors = [
                vector,
                *(writer.splat(writer.literal(filler.low, vector.dtype), vector.lanes) for filler in fillers),
            ]
            return vectors, [
                places[real.index(number) * lanes + at]
                if number in real
                else vector.lanes + places[number * lanes + at]
                for number in range(len(values))
                for at in range(lanes)
            ]
    return _each(writer, values, counts, lanes), [*range(len(values) * lanes)]


def _each(writer: KernelWriter, values: Sequence[Expr], counts: Sequence[int], lanes: int) -> list[Value]:
    results = []
    for value, count in zip(values, counts):
        with writer.first_lanes(count, lanes):
            results.append(writer.splat(writer(value), lanes))
    return results


def _byte_type(value: Expr) -> DType | None:
    return next(
        (dtype for dtype in (UINT8, INT8) if dtype.low <= value.low and value.high <= dtype.high), None
    )


def _pack(
    writer: KernelWriter, values: Sequence[Expr], counts: Sequence[int]
) -> tuple[Value, list[int]] | None:
    """Bytes that come from int32, in one register: their clamp, table and sign flip then cost a quarter."""
    first = values[0]
    if not first.dtype.is_integer or any(
        value.op != first.op or value.data != first.data for value in values
    ):
        return None
    if is_byte_lookup(first):
        packed = _pack(writer, [cast(value.args[0], UINT8) for value in values], counts)
        found = packed and writer.lookup(first.data, packed[0])
        return (found, packed[1]) if packed and found else None
    sources = [value.args[0] for value in values if value.args]
    if first.op == "xor" and first.dtype.size == 1 and {value.args[1] for value in values} == {first.args[1]}:
        packed = _pack(writer, sources, counts) if first.args[1].is_constant else None
        return packed and (
            writer.primitive(
                "xor", first.dtype, (writer.reinterpret(packed[0], first.dtype), writer(first.args[1]))
            ),
            packed[1],
        )
    if first.op != "cast" or len({(source.dtype, source.low, source.high) for source in sources}) > 1:
        return None
    if sources[0].dtype.size == 1:
        packed = _pack(writer, sources, counts)
        return packed and (writer.reinterpret(packed[0], sources[0].dtype), packed[1])
    dtype = _byte_type(sources[0])
    if sources[0].dtype is not INT32 or dtype is None:
        return None
    wide = _each(writer, [_unclamped(source) for source in sources], counts, writer.isa.lanes)
    narrow, places = writer.isa.narrow(writer, (wide + wide[-1:] * 3)[:4], dtype)
    for op, bound, natural in (
        ("maximum", sources[0].low, dtype.low),
        ("minimum", sources[0].high, dtype.high),
    ):
        if bound != natural:
            narrow = writer.primitive(op, dtype, (narrow, writer.literal(bound, dtype)))
    return narrow, places


def _unclamped(value: Expr) -> Expr:
    """The value before any clamp to constants. Clamping to the whole value's range gives the same result."""
    while value.op in ("minimum", "maximum") and value.args[1].is_constant:
        value = value.args[0]
    return value

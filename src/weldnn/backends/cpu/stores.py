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
from weldnn.expr import BOOL, INT8, INT32, UINT8, Dim, DType, Expr, cast, lane, polynomial
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer
from weldnn.writer.base import Value

_LARGEST_INTERLEAVE = 16


class _Item(NamedTuple):
    """A store of `count` lanes, from `step` elements past `base`."""

    base: Expr
    step: int
    count: int
    store: Store


def write_stores(writer: KernelWriter, stores: Sequence[tuple[Store, Dim]], lanes: int) -> None:
    """Each store comes with the number of its lanes that are real."""
    kinds: dict[tuple[Buffer, int], list[_Item]] = {}
    for store, count in stores:
        start, varying = split_lanes(store.offset)
        stride = polynomial.split(varying)[1].get(lane(lanes), 0)
        is_regular = (
            0 < stride <= _LARGEST_INTERLEAVE
            and varying is lane(lanes) * stride
            and store.value.dtype is not BOOL
        )
        if is_regular and (isinstance(count, int) or count.is_constant):
            step = polynomial.split(start)[0]
            kinds.setdefault((store.buffer, stride), []).append(_Item(start - step, step, int(count), store))
        else:
            _write_one(writer, store, count, lanes)
    for (buffer, stride), items in kinds.items():
        bases = {base: number for number, base in enumerate(dict.fromkeys(item.base for item in items))}
        items.sort(key=lambda item: (bases[item.base], item.step))
        if stride == 1 and not (buffer.dtype.is_integer and buffer.dtype.size <= 2):
            sets = []
        else:
            sets = [items[start : start + stride] for start in range(0, len(items), stride)]
        if not sets or not all(_is_complete(members, stride) for members in sets):
            for item in items:
                _write_one(writer, item.store, item.count, lanes)
            continue
        together = max(4 // stride, 1) if buffer.dtype.size <= 2 else 1
        for start in range(0, len(sets), together):
            _write_sets(writer, buffer, sets[start : start + together], lanes)


def _write_one(writer: KernelWriter, store: Store, count: Dim, lanes: int) -> None:
    with writer.first_lanes(count, lanes):
        writer.store(*store)


def _is_complete(members: list[_Item], stride: int) -> bool:
    first = members[0]
    return [item[:3] for item in members] == [
        (first.base, first.step + at, first.count) for at in range(stride)
    ]


def _write_sets(writer: KernelWriter, buffer: Buffer, sets: list[list[_Item]], lanes: int) -> None:
    """Each set fills a run of memory, its members taking turns."""
    items = list(itertools.chain(*sets))
    values, places = _evaluate(
        writer, [item.store.value for item in items], [item.count for item in items], lanes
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
        start, length = number * stride * lanes, first.count * stride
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
                "xor", first.dtype, (packed[0]._replace(dtype=first.dtype), writer(first.args[1]))
            ),
            packed[1],
        )
    if first.op != "cast" or len({(source.dtype, source.low, source.high) for source in sources}) > 1:
        return None
    if sources[0].dtype.size == 1:
        packed = _pack(writer, sources, counts)
        return packed and (packed[0]._replace(dtype=sources[0].dtype), packed[1])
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

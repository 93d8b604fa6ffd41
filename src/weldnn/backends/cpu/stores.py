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
    """A store of `active` lanes, from `step` elements past `base`."""

    base: Expr
    step: int
    active: int
    store: Store


def write_stores(writer: KernelWriter, stores: Sequence[tuple[Store, Dim]], lanes: int) -> None:
    """Each store comes with the number of its lanes that are active."""
    by_pattern: dict[tuple[Buffer, Expr], list[_Item]] = {}
    for store, count in stores:
        start, varying = split_lanes(store.offset)
        if varying.lanes > 1 and store.value.dtype is not BOOL and as_expr(count).is_constant:
            step = polynomial.split(start)[0]
            item = _Item(start - step, step, int(count), store)
            by_pattern.setdefault((store.buffer, varying), []).append(item)
        else:
            _write_one(writer, store, count, lanes)
    for (buffer, varying), items in by_pattern.items():
        bases = {base: number for number, base in enumerate(dict.fromkeys(item.base for item in items))}
        items.sort(key=lambda item: (bases[item.base], item.step))
        # The distance between neighbouring lanes, or 0 if that is not one constant.
        terms = polynomial.split(varying)[1]
        stride = terms.get(lane(lanes), 0) if len(terms) == 1 else 0
        # Contiguous stores gain from merging only if several registers narrow into one.
        is_narrow = buffer.dtype.is_integer and buffer.dtype.size <= 2
        if (1 if is_narrow else 2) <= stride <= _LARGEST_INTERLEAVE and (sets := _sets(items, stride)):
            together = max(4 // stride, 1) if is_narrow else 1
            for first in range(0, len(sets), together):
                _write_interleaved(writer, buffer, sets[first : first + together], lanes)
        elif stride != 1 and (sets := _sets(items, TRANSPOSED)):
            for members in sets:
                _write_transposed(writer, members, varying, lanes)
        else:
            for item in items:
                _write_one(writer, item.store, item.active, lanes)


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
    """Lanes lie far apart, but each stores a few adjacent elements, which beats a scatter of single ones."""
    base, step, count, store = members[0]
    values = _vectors(writer, [item.store.value for item in members], [count] * TRANSPOSED, lanes)
    for first in range(0, count, lanes // TRANSPOSED):
        picked = range(first, first + lanes // TRANSPOSED)
        order = [member * lanes + at for at in picked for member in range(TRANSPOSED)]
        runs = writer.sealed(writer.shuffle(values, order))
        for at in picked[: count - first]:
            address = writer.address(store.buffer, base + step + substitute(varying, {lane(lanes): at}))
            writer.write(address, writer.resize(runs, TRANSPOSED, (at - first) * TRANSPOSED))


def _write_interleaved(writer: KernelWriter, buffer: Buffer, sets: list[list[_Item]], lanes: int) -> None:
    """The stores of each set interleave into one contiguous run of memory. Adjacent runs share a store."""
    items = list(itertools.chain(*sets))
    values, places = _evaluate(writer, [x.store.value for x in items], [x.active for x in items], lanes)
    stride = len(sets[0])
    order = [
        places[(number * stride + member) * lanes + at]
        for number in range(len(sets))
        for at in range(lanes)
        for member in range(stride)
    ]
    # Left to see that only a few lanes are stored, LLVM splits the shuffle up, or never finishes trying to.
    ordered = writer.sealed(writer.shuffle(values, order))
    # Each run's first store, its first lane in `ordered`, and its length.
    runs: list[tuple[_Item, int, int]] = []
    for number, (first, *_) in enumerate(sets):
        start, length = number * stride * lanes, first.active * stride
        if runs:
            before, its_start, its_length = runs[-1]
            if before.base is first.base and first.step - before.step == its_length == start - its_start:
                runs[-1] = before, its_start, its_length + length
                continue
        runs.append((first, start, length))
    if buffer.dtype.is_integer and not writer.isa.has_byte_subvectors:
        ordered = writer.convert(ordered, buffer.dtype)
    for first, start, length in runs:
        value = writer.resize(ordered, length, start)
        value = writer.convert(value, buffer.dtype) if buffer.dtype.is_integer else value
        writer.write(writer.address(buffer, first.base + first.step), value)


def _evaluate(
    writer: KernelWriter, values: list[Expr], counts: list[int], lanes: int
) -> tuple[list[Value], list[int]]:
    """Vectors that hold all the lanes, perhaps as bytes that still need widening, and where each lane is."""
    computed = [at for at, value in enumerate(values) if not value.is_constant]
    fillers = {value for value in values if value.is_constant}
    if len(values) in (2, 3, 4) and computed and len(fillers) <= 1 and lanes == writer.isa.lanes:
        packed = _narrow_to_bytes(writer, [values[at] for at in computed], [counts[at] for at in computed])
        if packed and all(packed[0].dtype.low <= filler.low <= packed[0].dtype.high for filler in fillers):
            vector, places = packed
            splats = [writer.splat(writer.literal(x.low, vector.dtype), vector.lanes) for x in fillers]
            order = []
            for number in range(len(values)):
                # A constant's lanes come from the second vector.
                shift, slot = (0, computed.index(number)) if number in computed else (vector.lanes, number)
                order += [shift + places[slot * lanes + at] for at in range(lanes)]
            return [vector, *splats], order
    return _vectors(writer, values, counts, lanes), [*range(len(values) * lanes)]


def _vectors(writer: KernelWriter, values: Sequence[Expr], counts: Sequence[int], lanes: int) -> list[Value]:
    results = []
    for value, count in zip(values, counts):
        with writer.first_lanes(count, lanes):
            results.append(writer.splat(writer(value), lanes))
    return results


def _narrow_to_bytes(
    writer: KernelWriter, values: Sequence[Expr], counts: Sequence[int]
) -> tuple[Value, list[int]] | None:
    """Narrow up to four int32 vectors to one register of bytes, ahead of their clamp, table and sign flip.

    Those then run once in place of four times. Gives the register and the byte of each lane, or None.
    """
    first = values[0]
    if not first.dtype.is_integer or any(x.op != first.op or x.data != first.data for x in values):
        return None
    if is_byte_lookup(first):
        packed = _narrow_to_bytes(writer, [cast(value.args[0], UINT8) for value in values], counts)
        found = packed and writer.lookup(first.data, packed[0])
        return (found, packed[1]) if packed and found else None
    sources = [value.args[0] for value in values if value.args]
    if first.op == "xor" and first.dtype.size == 1 and {value.args[1] for value in values} == {first.args[1]}:
        packed = _narrow_to_bytes(writer, sources, counts) if first.args[1].is_constant else None
        if packed is None:
            return None
        operands = writer.reinterpret(packed[0], first.dtype), writer(first.args[1])
        return writer.primitive("xor", first.dtype, operands), packed[1]
    if first.op != "cast" or len({(source.dtype, source.low, source.high) for source in sources}) > 1:
        return None
    if sources[0].dtype.size == 1:
        packed = _narrow_to_bytes(writer, sources, counts)
        return packed and (writer.reinterpret(packed[0], sources[0].dtype), packed[1])
    low, high = sources[0].low, sources[0].high
    dtype = next((each for each in (UINT8, INT8) if each.low <= low and high <= each.high), None)
    if sources[0].dtype is not INT32 or dtype is None:
        return None
    terms = [_unclamped(source) for source in sources]
    zero_point = _shared_zero_point(terms) if writer.isa.adds_while_narrowing else 0
    wide = _vectors(
        writer, [term.args[0] for term in terms] if zero_point else terms, counts, writer.isa.lanes
    )
    narrow, places = writer.isa.narrow(writer, (wide + wide[-1:] * 3)[:4], dtype, zero_point)
    for op, bound, saturated in (("maximum", low, dtype.low), ("minimum", high, dtype.high)):
        if bound != saturated:
            narrow = writer.primitive(op, dtype, (narrow, writer.literal(bound, dtype)))
    return narrow, places


def _shared_zero_point(terms: Sequence[Expr]) -> int:
    """The small constant that each of these adds to a rounded float, or 0."""
    if any(term.op != "add" or term.args[0].op != "round_to_integer" for term in terms):
        return 0
    addend, *others = {term.args[1] for term in terms}
    return int(addend) if addend.is_constant and not others and abs(int(addend)) <= UINT8.high else 0


def _unclamped(value: Expr) -> Expr:
    """The value before any clamp to constants. Clamping to the whole value's range gives the same result."""
    while value.op in ("minimum", "maximum") and value.args[1].is_constant:
        value = value.args[0]
    return value

"""Decodes a flatbuffer by `schema.py`, and keeps track of the fields that are set but never read.

A flatbuffer table starts with the distance back to its vtable, which has one slot for each field: the field's
offset in the table, or 0 if it is left out. A further offset leads to a string, a vector or another table.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from weldnn import limits
from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.formats.request import ModelBytes
from weldnn.formats.tflite import schema
from weldnn.formats.tflite.harmless import is_harmless
from weldnn.formats.weights import ByteRange

_CODES = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float32": "f",
}
_NUMBERS = {name: struct.Struct("<" + code) for name, code in _CODES.items()}
_ENUMS, _UNIONS = (
    {name: members.split() for name, members in kinds.items()} for kinds in (schema.ENUMS, schema.UNIONS)
)
# The defaults of the types that are stored like a vector of bytes.
_EMPTY = {"string": b"", "bytes": ByteRange()}
_PAGE_BYTES = 4096


@contextlib.contextmanager
def decoding(part: str) -> Iterator[None]:
    """Nothing verifies a flatbuffer beforehand: a bad offset ends in one of these errors."""
    try:
        yield
    except (struct.error, TypeError, ValueError, LookupError, OverflowError, AssertionError):
        raise InvalidModelError(f"the file is truncated or damaged: cannot read {part}") from None


class Field(NamedTuple):
    name: str
    slot: int
    # For a vector, the type of its elements.
    type: str
    is_vector: bool
    default: Any


@functools.cache
def fields_of(table: str) -> dict[str, Field]:
    fields, slot = {}, 0
    for entry in schema.TABLES.get(table, "").split():
        name, _, declared = entry.partition(":")
        declared, _, number = declared.partition("=")
        kind, is_vector = declared.strip("[]"), declared.startswith("[")
        default: Any
        if is_vector:
            default = np.empty(0, kind) if kind in _NUMBERS else ()
        elif kind in _NUMBERS:
            default = np.array(int(number or 0), kind).item()
        else:
            default = _ENUMS[kind][int(number or 0)] if kind in _ENUMS else _EMPTY.get(kind)
        fields[name] = Field(name, slot, kind, is_vector, default)
        slot += 2 if kind in _UNIONS else 1
    return fields


class FlatTable:
    """`table[field]` gives a field, and notes that it was read.

    An enum's value is its name, a string is bytes, a vector of numbers is an array, and a table or a union
    that is left out is None.
    """

    __slots__ = ("_read", "name", "unknown", "values")

    def __init__(self, name: str) -> None:
        self.name = name
        # The fields that differ from their defaults.
        self.values: dict[str, Any] = {}
        # Names for what the schema lacks: slots past the last field, enum values and union members.
        self.unknown: list[str] = []
        self._read: set[str] = set()

    def __getitem__(self, field: str) -> Any:
        if field in self.values:
            self._read.add(field)
            return self.values[field]
        return fields_of(self.name)[field].default

    def unread(self, skipped: str = "") -> list[str]:
        """Names for all that is set and that nothing has read, here and in the tables below.

        The tables in the field `skipped` are left out, since the caller checks them separately.
        """
        names = list(self.unknown)
        for field, value in self.values.items():
            if field not in self._read:
                if not is_harmless(self.name, field):
                    member = f" ({value.name})" if isinstance(value, FlatTable) else ""
                    names.append(f"{self.name}.{field}{member}")
            elif isinstance(value, FlatTable):
                names += value.unread()
            elif isinstance(value, list) and field != skipped:
                names += [name for table in value for name in table.unread()]
        return names


def byte_range(data: ModelBytes, start: int, size: int) -> ByteRange:
    if start + size > len(data):
        raise InvalidModelError(f"the file is truncated: a buffer ends at byte {start + size} of {len(data)}")
    return ByteRange(data, start, size)


class Decoder:
    def __init__(self, data: ModelBytes) -> None:
        self._data = data
        # Slicing a file for each number would be slow. Pages overlap by the 8 bytes of the widest number.
        self._page = functools.lru_cache(256)(lambda at: data[at * _PAGE_BYTES : (at + 1) * _PAGE_BYTES + 8])
        # Tables may share their parts, so without this budget a small file could decode to endless records.
        self._entries_left = len(data)
        self._layouts: dict[tuple[str, int], tuple[list[tuple[Field, int, int]], list[str]]] = {}

    def root(self, name: str) -> FlatTable:
        with decoding("its tables"):
            return self._table(name, 0)

    def _spend(self, entries: int) -> None:
        self._entries_left -= entries
        if self._entries_left < 0:
            raise InvalidModelError("the file is damaged: it lists more entries than it has bytes")

    def _number(self, kind: str, position: int) -> Any:
        return _NUMBERS[kind].unpack_from(self._page(position // _PAGE_BYTES), position % _PAGE_BYTES)[0]

    def _bytes(self, start: int, count: int) -> bytes | memoryview:
        if not 0 <= count <= len(self._data) - start:
            raise ValueError
        return self._data[start : start + count]

    def _layout(self, name: str, vtable: int) -> tuple[list[tuple[Field, int, int]], list[str]]:
        """The fields that a vtable has, each with the offsets in its slots, and names for unknown slots."""
        if vtable < 0:
            raise ValueError
        count = self._number("uint16", vtable) // 2 - 2
        self._spend(count)
        offsets = dict(enumerate(struct.unpack(f"<{count}H", self._bytes(vtable + 4, 2 * count))))
        present = []
        for field in fields_of(name).values():
            first = offsets.pop(field.slot, 0)
            second = offsets.pop(field.slot + 1, 0) if field.type in _UNIONS else 0
            if first or second:
                present.append((field, first, second))
        # One unknown slot is enough to refuse the table, and a damaged one may have thousands.
        return present, [f"slot {slot} of {name}" for slot, offset in offsets.items() if offset][:4]

    def _table(self, name: str, reference: int) -> FlatTable:
        """The table that the offset at `reference` leads to."""
        table = FlatTable(name)
        start = reference + self._number("uint32", reference)
        key = name, start - self._number("int32", start)
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        present, unknown = self._layouts[key]
        table.unknown += unknown
        value: Any
        for field, offset, member_offset in present:
            kind, position = field.type, start + offset
            if field.is_vector or kind in _EMPTY:
                if (value := self._vector(field, position)) is not None:
                    table.values[field.name] = value
                continue
            if kind in _NUMBERS:
                value = self._number(kind, position)
            elif kind in _ENUMS:
                value = self._member(table, field, _ENUMS[kind], self._number("uint8", position))
            elif kind in _UNIONS:
                number = self._number("uint8", position) if offset else 0
                member = self._member(table, field, _UNIONS[kind], number)
                empty = None if member == "NONE" else FlatTable(member)
                value = self._table(member, start + member_offset) if member_offset else empty
            else:
                value = self._table(kind, position)
            # Some writers store defaults too.
            if value != field.default:
                table.values[field.name] = value
        return table

    def _member(self, table: FlatTable, field: Field, names: list[str], number: int) -> str:
        if number < len(names):
            return names[number]
        table.unknown.append(f"{table.name}.{field.name} number {number}")
        return f"{field.type} number {number}"

    def _vector(
        self, field: Field, reference: int
    ) -> bytes | ByteRange | np.ndarray | list[FlatTable] | None:
        """None if it is empty."""
        start = reference + self._number("uint32", reference) + 4
        count = self._number("uint32", start - 4)
        if not count:
            return None
        if field.type == "bytes":
            return byte_range(self._data, start, count)
        if field.type in _NUMBERS:
            numbers = np.frombuffer(self._bytes(start, count * field.default.itemsize), field.default.dtype)
            self._spend(count)
            return numbers
        if field.type == "string":
            self._spend(count // 4)
            return bytes(self._bytes(start, count))
        self._spend(4 * count)
        if count > 8 * limits.NODES:
            raise UnsupportedModelError(
                f"the file lists {count} {field.name}; the limit is {8 * limits.NODES}"
            )
        return [self._table(field.type, start + 4 * entry) for entry in range(count)]

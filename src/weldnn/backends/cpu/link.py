"""Links ELF objects into position-independent bytes, so that a warm start needs no LLVM to load them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from weldnn.errors import DeviceError

_SYMBOLS, _RELOCATIONS, _ALLOCATED = 2, 4, 2
_PAGE = 4096
# x86-64: PC32 and PLT32. AArch64: the page of a symbol, calls, and its offset within the page by access size.
_RELATIVE_32 = (2, 4)
_ARM_PAGE, _ARM_BRANCHES = 275, (282, 283)
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def link(objects: Sequence[bytes]) -> tuple[bytes, list[dict[str, int]]]:
    """Code and constants to map at any page boundary, and the offsets of each object's exported functions."""
    image = bytearray()
    exported = [_add(image, elf) for elf in objects]
    return bytes(image), exported


def _add(image: bytearray, elf: bytes) -> dict[str, int]:
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * number) for number in range(count)]
    starts = {}
    for number, (_, _, flags, _, offset, size, _, _, alignment, _) in enumerate(sections):
        if flags & _ALLOCATED:
            image += bytes(-len(image) % max(alignment, 1))
            starts[number] = len(image)
            image += elf[offset : offset + size]

    _, _, _, _, offset, size, strings, *_ = next(section for section in sections if section[1] == _SYMBOLS)
    addresses, exported = [], {}
    for name_at, info, _, section, value, _ in struct.iter_unpack("<IBBHQQ", elf[offset : offset + size]):
        first = sections[strings][4] + name_at
        name = elf[first : elf.index(0, first)].decode()
        if name and not section:
            raise DeviceError(f"generated code calls {name}, which it must not need")
        addresses.append(starts.get(section, 0) + value)
        if info >> 4:
            exported[name] = addresses[-1]

    for _, kind, _, _, offset, size, _, patched, _, _ in sections:
        if kind == _RELOCATIONS and patched in starts:
            for place, form, symbol, addend in struct.iter_unpack("<QIIq", elf[offset : offset + size]):
                _relocate(image, form, starts[patched] + place, addresses[symbol] + addend)
    return exported


def _relocate(image: bytearray, form: int, place: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if form in _RELATIVE_32:
        word = target - place
    elif form == _ARM_PAGE:
        pages = target // _PAGE - place // _PAGE
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif form in _ARM_BRANCHES:
        word |= target - place >> 2 & 0x3FFFFFF
    elif form in _ARM_LOW_BITS:
        word |= target % _PAGE >> _ARM_LOW_BITS[form] << 10
    else:
        raise DeviceError(f"generated code has a relocation of unknown type {form}")
    struct.pack_into("<I", image, place, word & 0xFFFFFFFF)

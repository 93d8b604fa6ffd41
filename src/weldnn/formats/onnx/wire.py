"""Takes the weights out of an ONNX file before protobuf parses it.

Protobuf needs the whole message in memory, and then copies it. So this walks the wire format, and puts a
short token in place of each large `raw_data`. A field on the wire is a tag, which holds the field's number
and wire type, and then a value. That of a nested message or of bytes starts with its length.
"""

from __future__ import annotations

import os
from typing import Any

from weldnn import limits
from weldnn.formats.onnx.standard import ModelProto
from weldnn.formats.request import ModelBytes
from weldnn.formats.weights import ByteRange

_VARINT, _LENGTH_DELIMITED = 0, 2
# The wire types of fixed size, and their bytes.
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT_BYTES = 10
# Smaller fields are not worth a look.
_LARGE_FIELD_BYTES = 4096
# Protobuf refuses a deeper file, and a file of more fields would keep Python busy for long.
_MOST_DEPTH = 100
_MOST_FIELDS = 4 * limits.NODES


class Skeleton:
    """`encoded` is the model with tokens for its large tensors, and `weights` has the bytes of each token.

    Whatever the walk cannot follow is passed on as it is, so protobuf alone decides what is damaged.
    """

    def __init__(self, data: ModelBytes) -> None:
        self._data, self._fields_left = data, _MOST_FIELDS
        self.weights: dict[bytes, ByteRange] = {}
        self.encoded = self._message(ModelProto.DESCRIPTOR, 0, len(data), 0)

    def _message(self, descriptor: Any, start: int, stop: int, depth: int) -> bytes:
        parts, copied, position = [], start, start
        while position < stop and self._fields_left > 0 and depth < _MOST_DEPTH:
            self._fields_left -= 1
            header = self._data[position : position + 2 * _LONGEST_VARINT_BYTES]
            tag, tag_bytes = _decode_varint(header, 0)
            number, wire_type = divmod(tag, 8)
            if wire_type in _FIXED_BYTES:
                position += tag_bytes + _FIXED_BYTES[wire_type]
                continue
            length, header_bytes = _decode_varint(header, tag_bytes)
            tag_end, body = position + tag_bytes, position + header_bytes
            position = body + length if wire_type == _LENGTH_DELIMITED else body
            if wire_type not in (_VARINT, _LENGTH_DELIMITED) or length < 0 or position > stop:
                break
            field = descriptor.fields_by_number.get(number) if position - body >= _LARGE_FIELD_BYTES else None
            if field and field.message_type:
                replacement = self._message(field.message_type, body, position, depth + 1)
            elif field and field.full_name == "onnx.TensorProto.raw_data":
                # A random token cannot be mistaken for the data of a small tensor.
                replacement = os.urandom(16)
                self.weights[replacement] = ByteRange(self._data, body, length)
            else:
                continue
            parts += [self._data[copied:tag_end], _encode_varint(len(replacement)), replacement]
            copied = position
        return b"".join([*parts, self._data[copied:stop]])


def _decode_varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """The number, or -1 if it does not end, and the position after it. Bytes give 7 bits, lowest first."""
    value = 0
    for count, byte in enumerate(data[start : start + _LONGEST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    return -1, start


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)

"""The flatbuffer as plain records. Every offset and index in it is checked here, once."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tflite

from weldnn import limits
from weldnn.errors import InvalidModelError, UnsupportedModelError

Item = TypeVar("Item")

_NO_BYTES = np.empty(0, np.uint8)


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if isinstance(number, int)}


_OPERATORS = _names(tflite.BuiltinOperator)
_OPTIONS = _names(tflite.BuiltinOptions)
_MORE_OPTIONS = _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)
# The last four are newer than the schema package.
_TYPES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}


@contextlib.contextmanager
def decoding(part: str) -> Iterator[None]:
    """The flatbuffers library verifies nothing: a bad offset ends in one of these errors."""
    try:
        yield
    except (struct.error, TypeError, ValueError, LookupError, OverflowError, AssertionError):
        raise InvalidModelError(f"the file is truncated or damaged: cannot read {part}") from None


@dataclass(frozen=True)
class Level:
    """One axis of a sparse tensor: `size` dense positions, or compressed rows."""

    size: int
    segments: np.ndarray | None
    indices: np.ndarray | None


@dataclass(frozen=True)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: list[Level]


@dataclass(frozen=True)
class TensorRecord:
    name: str
    shape: tuple[int, ...]
    # The shape with -1 for each size that the model lets its caller change.
    shape_signature: tuple[int, ...]
    # The schema's name in lower case, which is NumPy's wherever NumPy has the type.
    type: str
    data: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    quantized_axis: int
    has_other_quantization: bool
    is_variable: bool
    sparsity: Sparsity | None


@dataclass(frozen=True)
class OperatorRecord:
    name: str
    # An optional tensor that is left out has the number -1.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Any
    custom_options: np.ndarray


@dataclass(frozen=True)
class Subgraph:
    tensors: list[TensorRecord]
    operators: list[OperatorRecord]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, and the tensor number for each name of an input or output."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class File:
    """A whole .tflite file. Its arrays are views of `data`."""

    def __init__(self, data: bytes | memoryview) -> None:
        if bytes(data[4:8]) != b"TFL3":
            raise InvalidModelError("this is not a TFLite file: it lacks the identifier TFL3")
        self._bytes = np.frombuffer(data, np.uint8)
        # Tables may share their parts, so a small file could otherwise stand for endless records.
        self._entries_left = len(self._bytes)
        with decoding("its tables"):
            model = tflite.Model.GetRootAs(data)
            if model.Version() != 3:
                raise UnsupportedModelError(f"the schema version is {model.Version()}, wanted 3")
            self.description = self._text(model.Description())
            self._buffers = [self._buffer(buffer) for buffer in self._tables(model, "Buffers")]
            self._codes = [self._code(code) for code in self._tables(model, "OperatorCodes")]
            self.subgraphs = [self._subgraph(subgraph) for subgraph in self._tables(model, "Subgraphs")]
            _entry(self.subgraphs, 0, "subgraph")
            self.signatures = {
                self._text(signature.SignatureKey()): self._signature(signature)
                for signature in self._tables(model, "SignatureDefs")
            }
            self.metadata = {
                self._text(entry.Name()): _entry(self._buffers, entry.Buffer(), "buffer")
                for entry in self._tables(model, "Metadata")
            }

    def subgraph(self, number: int) -> Subgraph:
        return _entry(self.subgraphs, number, "subgraph")

    def _spend(self, entries: int) -> None:
        self._entries_left -= entries
        if self._entries_left < 0:
            raise InvalidModelError("the file is damaged: it lists more entries than it has bytes")

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, field + "Length")()
        self._spend(4 * count)
        if count > 8 * limits.NODES:
            raise UnsupportedModelError(f"the file lists {count} {field}; the limit is {8 * limits.NODES}")
        return map(getattr(table, field), range(count))

    def _integers(self, vector: np.ndarray | int) -> tuple[int, ...]:
        self._spend(len(_array(vector)))
        return tuple(_array(vector).tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b"") // 4)
        return (text or b"").decode(errors="replace")

    def _past_the_tables(self, offset: int, size: int) -> np.ndarray:
        if offset + size > len(self._bytes):
            raise InvalidModelError(
                f"the file is truncated: a buffer ends at byte {offset + size} of {len(self._bytes)}"
            )
        return self._bytes[offset : offset + size]

    def _buffer(self, buffer: Any) -> np.ndarray:
        # An offset of 1 is what the converter leaves in a buffer that has no data.
        if buffer.Offset() > 1:
            return self._past_the_tables(buffer.Offset(), buffer.Size())
        return _array(buffer.DataAsNumpy())

    def _code(self, code: Any) -> str:
        number = code.BuiltinCode()
        if number == tflite.BuiltinOperator.CUSTOM:
            return self._text(code.CustomCode())
        return _OPERATORS.get(number, f"number {number}")

    def _subgraph(self, subgraph: Any) -> Subgraph:
        if (count := subgraph.OperatorsLength()) > limits.NODES:
            raise UnsupportedModelError(f"the model has {count} operators; the limit is {limits.NODES}")
        tensors = [self._tensor(tensor) for tensor in self._tables(subgraph, "Tensors")]

        def numbers(vector: np.ndarray | int, optional: bool = False) -> tuple[int, ...]:
            values = self._integers(vector)
            for number in values:
                if not (optional and number == -1):
                    _entry(tensors, number, "tensor")
            return values

        operators = [self._operator(operator, numbers) for operator in self._tables(subgraph, "Operators")]
        return Subgraph(
            tensors, operators, numbers(subgraph.InputsAsNumpy()), numbers(subgraph.OutputsAsNumpy())
        )

    def _tensor(self, tensor: Any) -> TensorRecord:
        shape = self._integers(tensor.ShapeAsNumpy())
        quantization, sparsity, buffer = tensor.Quantization(), tensor.Sparsity(), tensor.Buffer()
        return TensorRecord(
            name=self._text(tensor.Name()),
            shape=shape,
            shape_signature=self._integers(tensor.ShapeSignatureAsNumpy()) or shape,
            type=_TYPES.get(tensor.Type(), f"number {tensor.Type()}").lower(),
            data=_entry(self._buffers, buffer, "buffer") if buffer else _NO_BYTES,
            scales=_array(quantization.ScaleAsNumpy()) if quantization else _NO_BYTES,
            zero_points=_array(quantization.ZeroPointAsNumpy()) if quantization else _NO_BYTES,
            quantized_axis=quantization.QuantizedDimension() if quantization else 0,
            has_other_quantization=bool(quantization and quantization.DetailsType()),
            is_variable=tensor.IsVariable(),
            sparsity=self._sparsity(sparsity) if sparsity else None,
        )

    def _sparsity(self, sparsity: Any) -> Sparsity:
        def indices(kind: int, table: Any) -> np.ndarray | None:
            vector = _union(_INDEX_VECTORS, kind, table)
            return _array(vector.ValuesAsNumpy()) if vector else None

        levels = [
            Level(level.DenseSize(), None, None)
            if level.Format() == tflite.DimensionType.DENSE
            else Level(
                -1,
                indices(level.ArraySegmentsType(), level.ArraySegments()),
                indices(level.ArrayIndicesType(), level.ArrayIndices()),
            )
            for level in self._tables(sparsity, "DimMetadata")
        ]
        return Sparsity(
            self._integers(sparsity.TraversalOrderAsNumpy()),
            self._integers(sparsity.BlockMapAsNumpy()),
            levels,
        )

    def _operator(self, operator: Any, numbers: Callable[..., tuple[int, ...]]) -> OperatorRecord:
        offset = operator.LargeCustomOptionsOffset()
        return OperatorRecord(
            name=_entry(self._codes, operator.OpcodeIndex(), "operator code"),
            inputs=numbers(operator.InputsAsNumpy(), optional=True),
            outputs=numbers(operator.OutputsAsNumpy()),
            intermediates=numbers(operator.IntermediatesAsNumpy()),
            options=_union(_OPTIONS, operator.BuiltinOptionsType(), operator.BuiltinOptions())
            or _union(_MORE_OPTIONS, operator.BuiltinOptions2Type(), operator.BuiltinOptions2()),
            custom_options=self._past_the_tables(offset, operator.LargeCustomOptionsSize())
            if offset > 1
            else _array(operator.CustomOptionsAsNumpy()),
        )

    def _signature(self, signature: Any) -> Signature:
        subgraph = self.subgraph(signature.SubgraphIndex())
        inputs, outputs = (
            {self._text(entry.Name()): entry.TensorIndex() for entry in self._tables(signature, field)}
            for field in ("Inputs", "Outputs")
        )
        for number in (*inputs.values(), *outputs.values()):
            _entry(subgraph.tensors, number, "tensor")
        return Signature(signature.SubgraphIndex(), inputs, outputs)


def _entry(entries: list[Item], number: int, kind: str) -> Item:
    if not 0 <= number < len(entries):
        raise InvalidModelError(f"the file is damaged: it refers to {kind} {number} and has {len(entries)}")
    return entries[number]


def _array(vector: np.ndarray | int) -> np.ndarray:
    """The generated accessors give 0 for a vector that is absent."""
    return vector if isinstance(vector, np.ndarray) else _NO_BYTES


def _union(names: dict[int, str], kind: int, table: Any) -> Any:
    if table is None or kind == 0 or kind not in names:
        return None
    member = getattr(tflite, names[kind])()
    member.Init(table.Bytes, table.Pos)
    return member

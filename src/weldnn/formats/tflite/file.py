"""The file as plain records. Every index in it is checked here, once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from weldnn import limits
from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.formats.external import ExternalFiles, ExternalRange
from weldnn.formats.request import ModelBytes
from weldnn.formats.tflite import schema
from weldnn.formats.tflite.tables import Decoder, FlatTable, byte_range
from weldnn.formats.weights import ByteRange

Item = TypeVar("Item")

_BUILTIN = frozenset(schema.OPERATORS)


class SparseLevel(NamedTuple):
    """One axis of a sparse tensor: `size` dense positions, or compressed rows."""

    size: int
    segments: np.ndarray | None
    indices: np.ndarray | None


class Sparsity(NamedTuple):
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: list[SparseLevel]


class Blocks(NamedTuple):
    """Blockwise quantisation: each `size` elements along the last axis share a scale and a zero point."""

    # The numbers of the tensors that hold them. The zero points may be -1, for none.
    scales: int
    zero_points: int
    size: int


class TensorRecord(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # The shape with -1 for each size that the model lets its caller change.
    shape_signature: tuple[int, ...]
    # The schema's name in lower case, which is NumPy's wherever NumPy has the type.
    type: str
    data: ByteRange
    scales: np.ndarray
    zero_points: np.ndarray
    quantized_axis: int
    blocks: Blocks | None
    is_variable: bool
    sparsity: Sparsity | None


class OperatorRecord(NamedTuple):
    name: str
    version: int
    # An optional tensor that is left out has the number -1.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    # The table of options that this kind of operator has, at its defaults if the file leaves it out.
    options: FlatTable
    custom_options: ByteRange
    # The operator's own table, which tracks the fields that its converter has not read.
    table: FlatTable


class Subgraph(NamedTuple):
    tensors: list[TensorRecord]
    operators: list[OperatorRecord]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The fields that the subgraph and its tensors set, but the reader does not use.
    unread: list[str]


class EntryPoint(NamedTuple):
    """A signature: a subgraph, and the tensor number for each name of an input or output."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class TfliteFile:
    """A whole .tflite file, but for the contents of its buffers, which are read on demand."""

    def __init__(self, data: ModelBytes, open_external: Callable[[str], ModelBytes] | None = None) -> None:
        if bytes(data[4:8]) != b"TFL3":
            raise InvalidModelError("this is not a TFLite file: it lacks the identifier TFL3")
        self._data = data
        model = Decoder(data).root("Model")
        if model["version"] != 3:
            raise UnsupportedModelError(f"the schema version is {model['version']}, wanted 3")
        self.description = _text(model["description"])
        self._buffers = [self._contents(buffer, "data", "offset", "size") for buffer in model["buffers"]]
        self.external = ExternalFiles(open_external)
        locations = [_text(group["name"]) for group in model["external_buffer_groups"]]
        self._external_buffers = {
            buffer["id"]: self._external_buffer(buffer, locations) for buffer in model["external_buffers"]
        }
        self._codes = [(_operator_name(code), code["version"]) for code in model["operator_codes"]]
        self.subgraphs = [self._subgraph(subgraph) for subgraph in model["subgraphs"]]
        _entry(self.subgraphs, 0, "subgraph")
        self.signatures = {
            _text(signature["signature_key"]): self._signature(signature)
            for signature in model["signature_defs"]
        }
        self.metadata = {
            _text(entry["name"]): _entry(self._buffers, entry["buffer"], "buffer")
            for entry in model["metadata"]
        }
        # The fields outside the subgraphs that are set, but that the reader does not use.
        self.unread = model.unread(skipped="subgraphs")

    def subgraph(self, number: int) -> Subgraph:
        return _entry(self.subgraphs, number, "subgraph")

    def _contents(self, table: FlatTable, inline: str, offset: str, size: str) -> ByteRange:
        """Bytes that lie either in the field `inline`, or after the flatbuffer, which cannot exceed 2 GB."""
        # An offset of 1 is what the converter leaves where there is no data.
        start, count = table[offset], table[size]
        return table[inline] if table[inline].size or start <= 1 else byte_range(self._data, start, count)

    def _external_buffer(self, buffer: FlatTable, locations: list[str]) -> ByteRange:
        if (packing := _text(buffer["packing"])) not in ("", "unpacked"):
            buffer.unknown.append(f"ExternalBuffer.packing {packing!r}")
        location = _entry(locations, buffer["group"], "external buffer group")
        return ExternalRange(self.external, location, buffer["offset"], buffer["length"])

    def _tensor_data(self, tensor: FlatTable) -> ByteRange:
        buffer, external = tensor["buffer"], tensor["external_buffer"]
        if not external:
            return _entry(self._buffers, buffer, "buffer") if buffer else ByteRange()
        if external not in self._external_buffers:
            raise InvalidModelError(f"the file is damaged: it lacks the external buffer {external}")
        return self._external_buffers[external]

    def _subgraph(self, subgraph: FlatTable) -> Subgraph:
        if (count := len(subgraph["operators"])) > limits.NODES:
            raise UnsupportedModelError(f"the model has {count} operators; the limit is {limits.NODES}")
        tensors = [self._tensor(tensor) for tensor in subgraph["tensors"]]
        for blocks in filter(None, (tensor.blocks for tensor in tensors)):
            self._numbers(np.array([blocks.scales]), tensors)
            self._numbers(np.array([blocks.zero_points]), tensors, optional=True)
        operators = [self._operator(operator, tensors) for operator in subgraph["operators"]]
        inputs, outputs = (self._numbers(subgraph[field], tensors) for field in ("inputs", "outputs"))
        unread = subgraph.unread(skipped="operators")
        if any(tensors[number].is_variable for number in inputs):
            unread.append("Tensor.is_variable on an input")
        if any(tensor.is_variable and tensor.data.size for tensor in tensors):
            unread.append("Tensor.buffer on a variable")
        return Subgraph(tensors, operators, inputs, outputs, unread)

    def _numbers(
        self, vector: np.ndarray, tensors: list[TensorRecord], optional: bool = False
    ) -> tuple[int, ...]:
        numbers = _integers(vector)
        for number in numbers:
            if not (optional and number == -1):
                _entry(tensors, number, "tensor")
        return numbers

    def _tensor(self, tensor: FlatTable) -> TensorRecord:
        shape, data, sparsity = _integers(tensor["shape"]), self._tensor_data(tensor), tensor["sparsity"]
        quantization = tensor["quantization"] or FlatTable("QuantizationParameters")
        return TensorRecord(
            name=_text(tensor["name"]),
            shape=shape,
            shape_signature=_integers(tensor["shape_signature"]) or shape,
            type=tensor["type"].removeprefix("TensorType ").lower(),
            data=data,
            scales=quantization["scale"],
            zero_points=quantization["zero_point"],
            quantized_axis=quantization["quantized_dimension"],
            blocks=_blocks(quantization) if data.size else None,
            is_variable=tensor["is_variable"],
            sparsity=self._sparsity(sparsity) if sparsity else None,
        )

    def _sparsity(self, sparsity: FlatTable) -> Sparsity:
        return Sparsity(
            _integers(sparsity["traversal_order"]),
            _integers(sparsity["block_map"]),
            [_level(level) for level in sparsity["dim_metadata"]],
        )

    def _operator(self, operator: FlatTable, tensors: list[TensorRecord]) -> OperatorRecord:
        name, version = _entry(self._codes, operator["opcode_index"], "operator code")
        wanted = schema.OPTIONS_TABLES.get(name, "")
        # The fields of a table that belongs to another kind of operator stay unread.
        tables = operator["builtin_options"], operator["builtin_options_2"]
        options = next((table for table in tables if table and table.name == wanted), None)
        return OperatorRecord(
            name=name,
            version=version,
            inputs=self._numbers(operator["inputs"], tensors, optional=True),
            outputs=self._numbers(operator["outputs"], tensors),
            intermediates=self._numbers(operator["intermediates"], tensors),
            options=options or FlatTable(wanted),
            custom_options=self._contents(
                operator, "custom_options", "large_custom_options_offset", "large_custom_options_size"
            ),
            table=operator,
        )

    def _signature(self, signature: FlatTable) -> EntryPoint:
        subgraph = self.subgraph(signature["subgraph_index"])
        inputs, outputs = (
            {_text(entry["name"]): entry["tensor_index"] for entry in signature[field]}
            for field in ("inputs", "outputs")
        )
        for number in (*inputs.values(), *outputs.values()):
            _entry(subgraph.tensors, number, "tensor")
        return EntryPoint(signature["subgraph_index"], inputs, outputs)


def _operator_name(code: FlatTable) -> str:
    # The deprecated field is a byte, too small for newer operators. Tools write either field, or both.
    number = max(code["deprecated_builtin_code"], code["builtin_code"])
    name = schema.OPERATORS[number] if 0 <= number < len(schema.OPERATORS) else f"number {number}"
    if name != "CUSTOM":
        return name
    # An application's own operator need not do what the builtin one of that name does.
    name = _text(code["custom_code"])
    return f"{name} (custom)" if name in _BUILTIN else name


def _blocks(quantization: FlatTable) -> Blocks | None:
    """Details of any other kind stay unread, and so are refused."""
    details = quantization.values.get("details")
    if details is None or details.name != "BlockwiseQuantization":
        return None
    return Blocks(*(quantization["details"][field] for field in ("scales", "zero_points", "block_size")))


def _level(level: FlatTable) -> SparseLevel:
    """Writers may set both the dense and the compressed fields. `format` says which count."""
    size, vectors = level["dense_size"], (level["array_segments"], level["array_indices"])
    segments, indices = (
        vector["values"] if vector and vector.name in schema.TABLES else None for vector in vectors
    )
    return SparseLevel(size, None, None) if level["format"] == "DENSE" else SparseLevel(-1, segments, indices)


def _integers(vector: np.ndarray) -> tuple[int, ...]:
    return tuple(vector.tolist())


def _text(text: bytes) -> str:
    return text.decode(errors="replace")


def _entry(entries: Sequence[Item], number: int, kind: str) -> Item:
    if not 0 <= number < len(entries):
        raise InvalidModelError(f"the file is damaged: it refers to {kind} {number} and has {len(entries)}")
    return entries[number]

"""What a file says of its inputs, outputs and tensors, without building a graph."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from weldnn.errors import InputError
from weldnn.formats.request import ModelBytes, ReadRequest
from weldnn.formats.tflite.file import EntryPoint, Subgraph, TensorRecord, TfliteFile
from weldnn.formats.weights import ByteRange
from weldnn.interface import Interface, QuantizationInfo, Signature, TensorInfo, numpy_type

# Packed types widen to a byte. Strings, resources and the like are objects.
_NUMPY_NAMES = {"int4": "int8", "int2": "int8", "uint4": "uint8"}
_NUMBERS = ("bool", "int", "uint", "float16", "float32", "float64", "bfloat16", "complex")
_LONGEST_TEXT_BYTES = 1 << 16


class TensorDetails(NamedTuple):
    info: TensorInfo
    is_variable: bool
    # In the form of LiteRT's `get_tensor_details`, and empty for a dense tensor.
    sparsity: dict[str, object]


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def _name_tensors(subgraph: Subgraph, numbers: Iterable[int], taken: Collection[str] = ()) -> dict[str, int]:
    """The tensor numbers by distinct names, as a file may leave names out or repeat them."""
    named = dict.fromkeys(taken, -1)
    for number in numbers:
        name = subgraph.tensors[number].name
        named[name if name and name not in named else f"{name or 'tensor'}#{len(named)}"] = number
    return {name: number for name, number in named.items() if name not in taken}


def entry_point(file: TfliteFile, request: ReadRequest) -> EntryPoint:
    """The signature that is asked for, or else the first subgraph under the names of its tensors."""
    if request.signature is None:
        main = file.subgraphs[0]
        entry = EntryPoint(0, _name_tensors(main, main.inputs), _name_tensors(main, main.outputs))
    elif request.signature in file.signatures:
        entry = file.signatures[request.signature]
    else:
        raise InputError(f"the model has no signature {request.signature!r}; it has {list(file.signatures)}")
    subgraph = file.subgraphs[entry.subgraph]
    extras = [_tensor_number(subgraph, wanted) for wanted in request.extra_outputs]
    own = {name: entry.outputs[name] for name in request.chosen_outputs(entry.outputs)}
    return entry._replace(outputs=own | _name_tensors(subgraph, extras, own))


def _tensor_number(subgraph: Subgraph, wanted: str | int) -> int:
    for number, record in enumerate(subgraph.tensors):
        if wanted in (number, record.name):
            return number
    raise InputError(f"the model has no tensor {wanted!r}")


def tensor_info(name: str, number: int, record: TensorRecord) -> TensorInfo:
    kind = _NUMPY_NAMES.get(record.type, record.type)
    dtype = numpy_type(kind if kind.startswith(_NUMBERS) else "object")
    quantization = None
    if record.scales.size:
        scales, zero_points = tuple(record.scales.tolist()), tuple(record.zero_points.tolist())
        quantization = QuantizationInfo(scales, zero_points or (0,), record.quantized_axis)
    shape = tuple(None if size < 0 else size for size in record.shape)
    free_axes = {axis for axis, size in enumerate(record.shape_signature[: len(shape)]) if size < 0}
    # Converters often fix the batch at 1 although the operators take any.
    batch_axis = {0} if len(shape) > 1 else set()
    return TensorInfo(
        name,
        shape,
        dtype,
        quantization,
        number,
        record.shape_signature,
        resizable_axes=tuple(sorted(free_axes | batch_axis)),
    )


def interface_of(file: TfliteFile, entry: EntryPoint) -> Interface:
    tensors = file.subgraphs[entry.subgraph].tensors
    inputs, outputs = (
        tuple(tensor_info(name, number, tensors[number]) for name, number in named.items())
        for named in (entry.inputs, entry.outputs)
    )
    names = (operator.name for subgraph in file.subgraphs for operator in subgraph.operators)
    return Interface(
        "tflite",
        inputs,
        outputs,
        metadata={name: text for name, data in file.metadata.items() if (text := _as_text(data))},
        properties={"description": file.description, "version": "3"},
        signatures={name: _signature(file, signature) for name, signature in file.signatures.items()},
        operator_counts=dict(collections.Counter(names)),
        any_shape_may_be_pinned=True,
    )


def _as_text(data: ByteRange) -> str | None:
    """Most metadata is a flatbuffer or a protocol buffer, which means nothing as text."""
    if data.size > _LONGEST_TEXT_BYTES:
        return None
    text = data.read().tobytes().rstrip(b"\0").decode(errors="replace")
    return text if "\0" not in text and "\ufffd" not in text else None


def _signature(file: TfliteFile, signature: EntryPoint) -> Signature:
    tensors = file.subgraphs[signature.subgraph].tensors
    inputs, outputs = (
        {name: tensors[number].name for name, number in named.items()}
        for named in (signature.inputs, signature.outputs)
    )
    return Signature(inputs, outputs, signature.subgraph)


def describe_tflite(data: ModelBytes, request: ReadRequest | None = None) -> Interface:
    file = TfliteFile(data)
    return interface_of(file, entry_point(file, request or ReadRequest()))


def describe_tflite_signatures(data: ModelBytes) -> dict[str | None, Signature]:
    """Each signature, or else the first subgraph under None, with names in the order of their subgraph."""

    def ordered(named: dict[str, int], numbers: Sequence[int]) -> dict[str, int]:
        places = {number: place for place, number in enumerate(numbers)}
        return dict(sorted(named.items(), key=lambda item: places.get(item[1], len(places))))

    file, signatures = TfliteFile(data), {}
    keys: list[str | None] = [*file.signatures] or [None]
    for key in keys:
        number, inputs, outputs = entry_point(file, ReadRequest(signature=key))
        subgraph = file.subgraphs[number]
        entry = EntryPoint(number, ordered(inputs, subgraph.inputs), ordered(outputs, subgraph.outputs))
        signatures[key] = _signature(file, entry)
    return signatures


def describe_tflite_tensors(data: ModelBytes, subgraph: int = 0) -> list[TensorDetails]:
    """Every tensor of a subgraph, in the order of the file's numbers and under the file's own names."""
    return [
        TensorDetails(tensor_info(record.name, number, record), record.is_variable, _sparsity(record))
        for number, record in enumerate(TfliteFile(data).subgraph(subgraph).tensors)
    ]


def _sparsity(record: TensorRecord) -> dict[str, object]:
    if record.sparsity is None:
        return {}
    levels = [
        {"format": 0, "dense_size": level.size}
        if level.segments is None or level.indices is None
        else {
            "format": 1,
            "array_segments": level.segments.astype(np.int32),
            "array_indices": level.indices.astype(np.int32),
        }
        for level in record.sparsity.levels
    ]
    return {
        "traversal_order": np.array(record.sparsity.traversal_order, np.int32),
        "block_map": np.array(record.sparsity.block_map, np.int32),
        "dim_metadata": levels,
    }

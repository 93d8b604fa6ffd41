"""From a file's entry point to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np

from weldnn.errors import InputError, InvalidModelError, UnsupportedModelError, WeldError
from weldnn.formats.families import import_families
from weldnn.formats.request import ModelBytes, ModelFile, ReadRequest
from weldnn.formats.tflite.description import entry_point, interface_of
from weldnn.formats.tflite.file import EntryPoint, TfliteFile
from weldnn.formats.tflite.operation import CONVERTERS, Converter
from weldnn.formats.tflite.scope import TfliteModel, TfliteScope
from weldnn.formats.tflite.sharing import VariableSharing
from weldnn.formats.tflite.tensors import ELEMENT_TYPES, tensor_type
from weldnn.formats.tflite.variables import GENERATOR, RANDOM_OPERATORS, TrackedVariables
from weldnn.graph import Graph, cases
from weldnn.interface import TensorInfo

# The most common first.
_FAMILIES = (
    "layers",
    "arithmetic",
    "movement",
    "images",
    "indexing",
    "detection",
    "recurrent",
    "control",
    "random",
    "stablehlo",
    "generative",
    "mediapipe",
    "audio",
)


def load_converters(operators: Collection[str] | None = None) -> dict[str, Converter]:
    """The table of converters, with at least those for `operators`, or else with all."""
    import_families("weldnn.formats.tflite", _FAMILIES, CONVERTERS, operators)
    return CONVERTERS


def read_tflite(data: ModelBytes, request: ReadRequest | None = None) -> ModelFile:
    request = request or ReadRequest()
    file = TfliteFile(data, request.open_external)
    entry = entry_point(file, request)
    described = interface_of(file, entry)
    load_converters(described.operator_counts)
    try:
        graph = _build(file, entry, request)
    except InvalidModelError as error:
        raise _explained(error, file, entry, request) from None
    inputs = tuple(_with_shape(info, graph.inputs[info.name].shape) for info in described.inputs)
    outputs = tuple(_with_shape(info, graph.outputs[info.name].shape) for info in described.outputs)
    return ModelFile(
        graph, dataclasses.replace(described, inputs=inputs, outputs=outputs), tuple(file.external.paths)
    )


def _explained(
    error: InvalidModelError, file: TfliteFile, entry: EntryPoint, request: ReadRequest
) -> WeldError:
    """An `InputError` if the pinned shapes explain the error. If placeholders do, compiling is put off."""
    tensors = file.subgraphs[entry.subgraph].tensors
    inputs = {name: tensors[number] for name, number in entry.inputs.items()}
    resized = [
        f"input {name!r} cannot have shape {list(shape)}"
        for name, shape in request.shapes.items()
        if tuple(shape) != inputs[name].shape
    ]
    # Converters declare a free size as 1, which a convolution may not fit.
    free = [name for name, record in inputs.items() if -1 in record.shape_signature[1:]]
    if not resized:
        if not request.shapes.keys() >= set(free):
            cases.wait_for_run("the sizes that the file declares for its inputs are only placeholders")
        return error
    if not free:
        # This raises the file's own error if the declared shapes fail too.
        _build(file, entry, ReadRequest())
    return InputError(f"{' and '.join(resized)}: {error}")


def _build(file: TfliteFile, entry: EntryPoint, request: ReadRequest) -> Graph:
    graph = Graph()
    model = TfliteModel(
        file, VariableSharing(file), keeps_loops=request.keeps_loops, keeps_packed=request.keeps_packed
    )
    model.note_missing(file.unread)
    scope = TfliteScope(model, entry.subgraph, graph, TrackedVariables(graph))
    for name, number in entry.inputs.items():
        record = scope.subgraph.tensors[number]
        if record.type not in ELEMENT_TYPES:
            model.note_missing([f"element type {record.type}"])
            continue
        shape = request.shapes.get(name, record.shape)
        sizes = (
            cases.input_size(name, axis, len(shape)) if n in (None, -1) else n for axis, n in enumerate(shape)
        )
        kind = tensor_type(record, tuple(sizes))
        scope.values[number] = model.shape_inputs.add(graph.input(name, kind.shape, kind.dtype))
        if name in request.values:
            scope.values[number] = graph.constant(request.values[name], kind.dtype, name)
    for number in model.sharing.other_initialisers:
        # Initialisers give variables a type and a first value, even if this entry point does not call them.
        scope.variables.initial.update(scope.initial_values(number))
    if any(
        operator.name in RANDOM_OPERATORS for subgraph in file.subgraphs for operator in subgraph.operators
    ):
        scope.variables.initial[GENERATOR] = np.zeros(2, np.int64)
    scope.convert()
    if model.missing:
        raise UnsupportedModelError(f"the model needs what weldnn lacks: {', '.join(model.missing)}")
    graph.outputs = {name: scope.tensor(number) for name, number in entry.outputs.items()}
    scope.variables.finish(model.sharing.shared)
    return graph


def _with_shape(info: TensorInfo, shape: tuple[object, ...]) -> TensorInfo:
    """The shape that was inferred, in place of the one that the file declares."""
    shape = shape[:-1] if info.dtype == np.complex64 else shape
    return dataclasses.replace(info, shape=tuple(size if isinstance(size, int) else None for size in shape))

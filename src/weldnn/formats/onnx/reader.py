"""From an ONNX file to a graph: parsing, and the model's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError

from weldnn import limits
from weldnn.errors import InputError, NeedsInputValue, NotAModelError, UnsupportedModelError
from weldnn.expr import Dim
from weldnn.formats.families import import_families
from weldnn.formats.onnx import fields
from weldnn.formats.onnx.node import CONVERTERS, Converter
from weldnn.formats.onnx.scope import (
    GENERATOR,
    OnnxModel,
    OnnxScope,
    Unsupported,
    all_nodes,
    domain_of,
    operator_name,
    opsets_of,
    stored_tensors,
)
from weldnn.formats.onnx.standard import ModelProto
from weldnn.formats.onnx.tensors import TensorStore, numpy_type, supported_type
from weldnn.formats.onnx.values import Absent, AnyValue
from weldnn.formats.onnx.wire import Skeleton
from weldnn.formats.request import ModelBytes, ModelFile, ReadRequest
from weldnn.formats.shape_inputs import ShapeInputs
from weldnn.graph import Graph, Tensor, cases, require
from weldnn.interface import Interface, TensorInfo, part_names

if TYPE_CHECKING:
    import onnx

# Exporters give these names to free dimensions that need not be equal.
_ANONYMOUS_DIMENSIONS = ("", "?", "None", "-1")
# The most common first.
_FAMILIES = (
    *("elementwise", "movement", "convolution", "matmul", "reduction", "normalization", "quantized"),
    *("indexing", "resampling", "control", "recurrent", "einsum", "spectral", "fused"),
    *(
        "weight_only",
        "rotary",
        "grouped_attention",
        "attention",
        "transformer",
        "random",
        "sequences",
        "patches",
        "withdrawn",
        "trees",
    ),
)
_RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def load_converters(operators: Collection[str] | None = None) -> dict[str, Converter]:
    """The table of converters, with at least those for `operators`, or else with all."""
    import_families("weldnn.formats.onnx", _FAMILIES, CONVERTERS, operators)
    return CONVERTERS


def supported_operators() -> dict[str, list[str]]:
    """The operators with a converter ("direct"), and those that run as their function body ("inlined")."""
    from weldnn.formats.onnx.installed import operators_with_bodies

    direct = load_converters()
    return {"direct": sorted(direct), "inlined": sorted(operators_with_bodies().difference(direct))}


def describe_onnx(data: ModelBytes, request: ReadRequest) -> Interface:
    model = _parse(Skeleton(data).encoded)
    return _interface(model, request, _operator_counts(model))


def read_onnx(data: ModelBytes, request: ReadRequest) -> ModelFile:
    skeleton = Skeleton(data)
    model = _parse(skeleton.encoded)
    try:
        for message in (model, model.graph, *model.opset_import):
            fields.check(message)
    except UnsupportedModelError as error:
        raise _unsupported_model([str(error)]) from None
    graph, store = Graph(), TensorStore(request, skeleton.weights)
    functions = {
        (domain_of(function), function.name, function.overload): function for function in model.functions
    }
    shape_inputs = ShapeInputs(request.decides_flags)
    scope = OnnxScope(OnnxModel(store, functions, request.keeps_loops), graph, opsets_of(model), shape_inputs)
    scope.model.check_size(model.graph.node)
    operator_counts = _operator_counts(model)
    # A function may use any operator. One of the standard's has no converter, so it loads all families too.
    load_converters(None if functions else operator_counts)
    scope.names.update(stored_tensors(model.graph))
    _add_inputs(scope, model.graph, request)
    if _may_draw(model, operator_counts):
        from weldnn.formats.onnx import random

        random.add_generator(scope)
    names = _output_names(model, request)
    scope.convert(model.graph.node if request.outputs is None else _needed_nodes(model.graph.node, names))
    for name in request.extra_outputs:
        if name not in scope.names:
            raise InputError(f"the model has no tensor named {name!r}")
    try:
        results = dict(zip(names, scope.results(names)))
    except Unsupported as cause:
        if cause.request and not cause.features:
            raise cause.request from None
        raise _unsupported_model(cause.features) from None
    interface = _interface(model, request, operator_counts)
    outputs = tuple(_add_output(scope, info, results[info.name]) for info in interface.outputs)
    if GENERATOR in scope.names:
        random.keep_generator(graph, scope.names[GENERATOR])
    return ModelFile(graph, dataclasses.replace(interface, outputs=outputs), tuple(store.external.paths))


def _may_draw(model: ModelProto, operator_counts: Mapping[str, int]) -> bool:
    if not model.functions and "Dropout" not in operator_counts:
        return not _RANDOM_OPERATORS.isdisjoint(operator_counts)
    nodes = all_nodes(node for body in (model.graph, *model.functions) for node in body.node)
    # Only its third input can put a dropout in training mode.
    return any(
        node.op_type in _RANDOM_OPERATORS or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in nodes
    )


def _unsupported_model(features: Iterable[str]) -> UnsupportedModelError:
    return UnsupportedModelError(f"weldnn lacks what this model needs: {'; '.join(features)}")


def _parse(data: bytes) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        # Only the text tells protobuf's own limits from a damaged file.
        reason = str(error).lower()
        if "depth" in reason:
            raise UnsupportedModelError("the model nests deeper than protobuf can parse") from None
        if "alloc" in reason:
            raise MemoryError("protobuf could not parse the file") from None
        raise NotAModelError("the file is not a .tflite or .onnx model, or is cut short or damaged") from None
    if not model.HasField("graph"):
        raise NotAModelError("the file is not a .tflite or .onnx model, or is cut short: it has no graph")
    if not model.opset_import and model.ir_version >= 3:
        raise NotAModelError("the ONNX model is cut short: it names no opset")
    require(len(model.graph.output) > 0, "the ONNX model has no outputs")
    for info in (*model.graph.input, *model.graph.output):
        require(isinstance(info.name, str) and info.name != "", f"an input or output is named {info.name!r}")
    return model


def _output_names(model: ModelProto, request: ReadRequest) -> list[str]:
    own = request.chosen_outputs([info.name for info in model.graph.output])
    return list(dict.fromkeys([*own, *map(str, request.extra_outputs)]))


def _needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Converting any other would leave its checks of sizes in the graph, and all that those need."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(filter(None, node.output)):
            needed.append(node)
            for inner in all_nodes([node]):
                wanted.update(inner.input)
                wanted.update(info.name for attribute in inner.attribute for info in attribute.g.output)
    return needed[::-1]


def _declared_shape(info: onnx.ValueInfoProto) -> tuple[int | str | None, ...] | None:
    tensor_type = fields.nested_types(info)[-1].tensor_type
    return tuple(map(_declared_size, tensor_type.shape.dim)) if tensor_type.HasField("shape") else None


def _declared_size(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value") and size.dim_value >= 0:
        return size.dim_value
    # Text that is not UTF-8 arrives as bytes.
    return size.dim_param if isinstance(size.dim_param, str) and size.dim_param else None


def _declared(info: onnx.ValueInfoProto) -> TensorInfo:
    types = fields.nested_types(info)
    *containers, kind = (each.WhichOneof("value") for each in types)
    if kind not in ("tensor_type", None):
        raise UnsupportedModelError(f"values of {kind.replace('_', ' ')}")
    code = types[-1].tensor_type.elem_type
    return TensorInfo(
        info.name,
        _declared_shape(info),
        numpy_type(code) if code else np.dtype(np.float32),
        is_sequence="sequence_type" in containers,
        is_optional="optional_type" in containers,
    )


def _add_output(scope: OnnxScope, info: TensorInfo, value: AnyValue) -> TensorInfo:
    if not isinstance(value, Tensor):
        from weldnn.formats.onnx import containers

        with scope.graph.adding_for(info.name):
            return containers.add_output(scope, info, value)
    scope.graph.outputs[info.name] = value
    return _with_inferred_shape(info, value)


def _with_inferred_shape(info: TensorInfo, tensor: Tensor) -> TensorInfo:
    """What a file declares of an output is often stale. Only its names for free sizes are kept."""
    declared = info.shape if info.shape and len(info.shape) == tensor.rank else (None,) * tensor.rank
    shape = tuple(
        size if isinstance(size, int) else name if isinstance(name, str) else None
        for size, name in zip(tensor.shape, declared)
    )
    return TensorInfo(info.name, shape, tensor.dtype.numpy, is_optional=info.is_optional)


def _operator_counts(model: ModelProto) -> dict[str, int]:
    return dict(Counter(map(operator_name, all_nodes(model.graph.node))))


def _interface(model: ModelProto, request: ReadRequest, operator_counts: dict[str, int]) -> Interface:
    proto, stored = model.graph, stored_tensors(model.graph)
    declared = {info.name: info for info in (*proto.value_info, *proto.input, *proto.output)}
    properties = {
        "producer": model.producer_name,
        "graph_name": proto.name,
        "graph_description": proto.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version,
        "opset": opsets_of(model).get("", ""),
    }
    return Interface(
        "onnx",
        inputs=tuple(_declared(info) for info in proto.input if info.name not in stored),
        outputs=tuple(
            _declared(declared[name]) if name in declared else TensorInfo(name, None, np.dtype(np.float32))
            for name in _output_names(model, request)
        ),
        # Before IR version 4 every initializer had to be listed as an input, and none could be replaced.
        optional_inputs=tuple(
            _declared(info) for info in proto.input if info.name in stored and model.ir_version >= 4
        ),
        metadata={str(entry.key): str(entry.value) for entry in model.metadata_props},
        properties={name: str(value) for name, value in properties.items()},
        operator_counts=operator_counts,
    )


def _add_inputs(scope: OnnxScope, proto: onnx.GraphProto, request: ReadRequest) -> None:
    shapes = {name: value.shape for name, value in request.values.items()} | dict(request.shapes)
    # A named dimension that is pinned in one input has that size in all the others too.
    pinned = {
        name: size
        for info in proto.input
        for name, size in zip(_declared_shape(info) or (), shapes.get(info.name, ()))
        if isinstance(name, str) and name not in _ANONYMOUS_DIMENSIONS and size is not None
    }
    stored = set(scope.names)
    scope.names.update(
        {name: scope.constant(request.values[name], name) for name in stored & {*request.values}}
    )
    for info in proto.input:
        try:
            if info.name not in stored:
                scope.names[info.name] = _add_input(scope, info, request.values, shapes, pinned)
                if info.name in request.values:
                    scope.names[info.name] = scope.constant(request.values[info.name], info.name)
        except UnsupportedModelError as error:
            scope.names[info.name] = Unsupported.of(error)


def _add_input(
    scope: OnnxScope,
    info: onnx.ValueInfoProto,
    values: Mapping[str, np.ndarray],
    shapes: Mapping[str, Any],
    pinned: Mapping[str, int],
) -> AnyValue:
    declared = _declared(info)
    fields.check_input(info)
    require(info.type.WhichOneof("value") is not None, f"input {info.name!r} has no type")
    data_name, shapes_name, form_name = part_names(info.name)
    form = values.get(form_name)
    if form is not None and form.ndim == 0:
        return Absent()
    if not declared.is_sequence:
        return scope.shape_inputs.add(_add_tensor(scope.graph, declared, shapes, pinned))
    from weldnn.formats.onnx import containers

    declared = dataclasses.replace(declared, shape=shapes.get(info.name, declared.shape))
    if form is None and declared.shape is None:
        raise NeedsInputValue(form_name)
    parts = (
        TensorInfo(data_name, (None,), declared.dtype),
        TensorInfo(shapes_name, (None, limits.RANK), np.dtype(np.int64)),
    )
    data, table = (_add_tensor(scope.graph, part, shapes, pinned) for part in parts)
    return containers.sequence_input(scope, declared, data, table, form)


def _add_tensor(
    graph: Graph, info: TensorInfo, shapes: Mapping[str, Any], pinned: Mapping[str, int]
) -> Tensor:
    dtype, shape = supported_type(info.dtype), shapes.get(info.name, info.shape)
    if shape is None:
        shape = (None,) * cases.input_rank(info.name)

    def size_of(axis: int, size: int | str | None) -> Dim:
        if isinstance(size, int):
            return size
        if size and size in pinned:
            return pinned[size]
        return cases.input_size(info.name, axis, len(shape), None if size in _ANONYMOUS_DIMENSIONS else size)

    return graph.input(info.name, tuple(size_of(axis, size) for axis, size in enumerate(shape)), dtype)

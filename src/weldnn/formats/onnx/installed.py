"""What only the `onnx` package can tell: function bodies, and schemas that `standard.json` lacks.

The package is slow to import, so this file is imported only for a model that needs it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import onnx
from onnx import defs

from weldnn.errors import InvalidModelError, NeedsStaticShapes
from weldnn.expr import BFLOAT16, INT64, float_type, symbols_of
from weldnn.formats.onnx.fields import attribute_value
from weldnn.formats.onnx.node import OnnxNode
from weldnn.formats.onnx.standard import ModelProto, OperatorSchema
from weldnn.graph import Tensor, require

VERSION = onnx.__version__
# ONNX Runtime's own domain has had only one opset.
NEWEST_OPSETS = {domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()}
NEWEST_OPSETS["com.microsoft"] = 1


def _find(op_type: str, domain: str, opset: int) -> Any:
    """An `onnx.defs.OpSchema`, or None. A name that is not UTF-8 arrives as bytes."""
    exists = isinstance(op_type, str) and isinstance(domain, str) and defs.has(op_type, opset, domain)
    return defs.get_schema(op_type, opset, domain) if exists else None


def schema_of(op_type: str, domain: str, opset: int) -> OperatorSchema | None:
    schema = _find(op_type, domain, opset)
    return schema and OperatorSchema(
        schema.since_version,
        {name: int(attribute.type) for name, attribute in sorted(schema.attributes.items())},
        sorted(name for name, attribute in schema.attributes.items() if attribute.required),
        {default.name: attribute_value(default) for default in _defaults(schema)},
        schema.min_input,
        schema.max_input,
        [sorted(set(map(_type_name, parameter.types))) for parameter in schema.inputs],
    )


def has_body(op_type: str, domain: str, opset: int) -> bool:
    """Whether the standard defines the operator as a function that weldnn can inline."""
    schema = _find(op_type, domain, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def operators_with_bodies() -> set[str]:
    return {schema.name for schema in defs.get_all_schemas() if has_body(schema.name, "", NEWEST_OPSETS[""])}


def with_types_for_body(node: OnnxNode) -> OnnxNode:
    """The node with its inputs widened, if its schema allows types that its function fails on."""
    types = {value.dtype for value in node.values if isinstance(value, Tensor)}
    floats = {dtype for dtype in types if dtype.is_float}
    if node.kind == "CenterCropPad":
        return dataclasses.replace(node, values=[node[0], node.cast(node[1], INT64)])
    if node.kind == "SoftmaxCrossEntropyLoss" and BFLOAT16 in floats:
        values = [
            node.cast(value, float_type(*floats))
            if isinstance(value, Tensor) and value.dtype.is_float
            else value
            for value in node.values
        ]
        return dataclasses.replace(node, values=values)
    return node


def as_declared(node: OnnxNode, results: list[Any]) -> list[Any]:
    """Undoes `with_types_for_body`. Results have the first input's type."""
    if node.kind != "SoftmaxCrossEntropyLoss":
        return results
    return [node.cast(result, node[0].dtype) if isinstance(result, Tensor) else result for result in results]


def body(node: OnnxNode, op_type: str, domain: str, opset: int) -> onnx.FunctionProto:
    """The standard's function for this node, with the schema's defaults for its attributes."""
    schema = _find(op_type, domain, opset)
    for position, parameter in enumerate(schema.inputs):
        if parameter.option == defs.OpSchema.FormalParameterOption.Single:
            require(node.value(position) is not None, f"input {position} is missing")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(version)
    else:
        inputs = [node.optional(position) for position in range(len(node.values))]
        call = ModelProto().graph.node.add(
            op_type=op_type,
            domain=domain,
            input=[f"input {position}" if tensor else "" for position, tensor in enumerate(inputs)],
            output=[f"output {position}" if name else "" for position, name in enumerate(node.outputs)],
            attribute=node.attributes.values(),
        )
        types = [_type_of(tensor).SerializeToString() for tensor in inputs]
        try:
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError):
            encoded = b""
    # The package's message classes are not the reader's, so messages pass between them as bytes.
    function = ModelProto().functions.add()
    function.ParseFromString(encoded)
    if not function.node:
        # Some bodies are written for the sizes of their inputs.
        tensors = (value for value in node.values if isinstance(value, Tensor))
        if free := symbols_of(*(size for tensor in tensors for size in tensor.shape)):
            raise NeedsStaticShapes(f"{op_type} needs the sizes of its inputs", *free)
        raise InvalidModelError("the inputs and attributes do not fit each other")
    for default in _defaults(schema):
        function.attribute_proto.add().ParseFromString(default.SerializeToString())
    return function


def _type_name(text: str) -> str:
    """Our name for a type in a schema, such as float32 for "tensor(float)"."""
    # The reader takes an optional that holds a tensor for that tensor.
    name = text.removeprefix("optional(").removeprefix("tensor(").rstrip(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def _defaults(schema: Any) -> list[onnx.AttributeProto]:
    defaults = (attribute.default_value for _, attribute in sorted(schema.attributes.items()))
    return [default for default in defaults if default.type != onnx.AttributeProto.UNDEFINED]


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), shape)

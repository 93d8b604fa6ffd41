"""What the standard says of an operator: its signature, and the function that defines it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, defs

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.formats.onnx.node import CONVERTERS, Node, check_type
from weldnn.graph import Tensor, require

# onnx.defs.OpSchema, whose type stub leaves out its functions.
Schema: TypeAlias = Any
# Their bodies draw random numbers or work on sequences.
_NOT_INLINED = ("Bernoulli", "SequenceMap")


@dataclass(frozen=True)
class Signature:
    """A schema in plain Python objects, since each look into it crosses to C++."""

    schema: Schema
    attributes: dict[str, int]
    required: tuple[str, ...]
    defaults: dict[str, Any]
    input_counts: range
    input_types: tuple[frozenset[str], ...]

    def check(self, node: Node) -> None:
        # This runs for every node, so a message is only built when it is needed.
        counts = self.input_counts
        if len(node.values) not in counts:
            raise InvalidModelError(
                f"there are {len(node.values)} inputs, wanted {counts[0]} to {counts[-1]}"
            )
        for name, attribute in node.attributes.items():
            if name not in self.attributes:
                raise UnsupportedModelError(f"the attribute {name!r}")
            check_type(attribute, self.attributes[name])
        for name in self.required:
            if name not in node.attributes:
                raise InvalidModelError(f"attribute {name} is missing")
        for position, value in enumerate(node.values):
            if isinstance(value, Tensor):
                allowed = self.input_types[min(position, len(self.input_types) - 1)]
                if value.dtype.name not in allowed:
                    raise InvalidModelError(f"input {position} cannot have type {value.dtype}")


@functools.lru_cache(maxsize=1024)
def signature(name: str, domain: str, opset: int) -> Signature | None:
    if not (isinstance(name, str) and isinstance(domain, str) and defs.has(name, opset, domain)):
        return None
    schema: Schema = defs.get_schema(name, opset, domain)
    return Signature(
        schema,
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        tuple(name for name, attribute in schema.attributes.items() if attribute.required),
        {default.name: onnx.helper.get_attribute_value(default) for default in _defaults(schema)},
        range(schema.min_input, schema.max_input + 1),
        tuple(frozenset(map(_type_name, parameter.types)) for parameter in schema.inputs),
    )


def has_body(schema: Schema) -> bool:
    return (schema.has_function or schema.has_context_dependent_function) and schema.name not in _NOT_INLINED


def body(schema: Schema, node: Node, opset: int) -> FunctionProto:
    """The standard's function for this node, with the schema's defaults for its attributes."""
    for position, parameter in enumerate(schema.inputs):
        if parameter.option == defs.OpSchema.FormalParameterOption.Single:
            require(node.value(position) is not None, f"input {position} is missing")
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(version)
    else:
        inputs = [node.optional(position) for position in range(len(node.values))]
        call = onnx.NodeProto(
            op_type=schema.name,
            domain=schema.domain,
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
    function = FunctionProto.FromString(encoded)
    if not function.node:
        raise InvalidModelError("the inputs and attributes do not fit each other")
    function.attribute_proto.extend(_defaults(schema))
    return function


def _type_name(text: str) -> str:
    """Our name for a type in a schema, such as float32 for "tensor(float)"."""
    name = text.removeprefix("tensor(").removesuffix(")")
    return "float32" if name == "float" else name


def _defaults(schema: Schema) -> list[AttributeProto]:
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return [default for default in defaults if default.type != AttributeProto.UNDEFINED]


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy)
    return onnx.helper.make_tensor_type_proto(
        code, [size if isinstance(size, int) else None for size in tensor.shape]
    )


def supported_operators() -> dict[str, list[str]]:
    """The operators with a converter ("direct"), and those that run as their function body ("inlined")."""
    bodies = {schema.name for schema in defs.get_all_schemas() if not schema.domain and has_body(schema)}
    return {"direct": sorted(CONVERTERS), "inlined": sorted(bodies - set(CONVERTERS))}

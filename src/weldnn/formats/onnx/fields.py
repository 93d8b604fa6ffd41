"""Refuses the fields of ONNX's protobuf messages that the reader would otherwise pass over.

Each release of ONNX may add fields, and a new one may change what the old ones mean. So a field that is set
must be listed here, whether or not the descriptor in `standard.json` has it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.formats.onnx.standard import ONNX_VERSION, AttributeProto, TensorProto

# The field that holds an attribute's value, by the attribute's type. Most have the name of the type.
_SHORT_NAMES = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_ATTRIBUTE_VALUES = {
    code: _SHORT_NAMES.get(name, name.lower()) for name, code in AttributeProto.AttributeType.items() if code
}
_VALUE_FIELDS = frozenset(_ATTRIBUTE_VALUES.values())
_TYPED_DATA = ("float_data", "int32_data", "string_data", "int64_data", "double_data", "uint64_data")
# For each message, the fields that the reader uses.
_READ = {
    "ModelProto": ("ir_version", "opset_import", "graph", "functions"),
    "OperatorSetIdProto": ("domain", "version"),
    "GraphProto": ("node", "initializer", "sparse_initializer", "input", "output"),
    "FunctionProto": (
        *("domain", "overload", "opset_import"),
        *("input", "output", "attribute", "attribute_proto", "node"),
    ),
    "NodeProto": ("domain", "op_type", "overload", "input", "output", "attribute"),
    "AttributeProto": ("type", "ref_attr_name", *_VALUE_FIELDS),
    "TensorProto": ("dims", "data_type", "raw_data", "data_location", "external_data", *_TYPED_DATA),
    "SparseTensorProto": ("dims", "values", "indices"),
    "ValueInfoProto": ("type",),
    "TypeProto": ("tensor_type", "sequence_type", "optional_type"),
    "Optional": ("elem_type",),
    "Sequence": ("elem_type",),
    "Tensor": ("elem_type", "shape"),
    "TensorShapeProto": ("dim",),
    "Dimension": ("dim_value", "dim_param"),
}
# The fields, of any message, that cannot change a result.
_HARMLESS = {
    # Text for people and tools.
    *("name", "doc_string", "metadata_props", "denotation"),
    *("producer_name", "producer_version", "domain", "model_version"),
    # How to train the model, which inference leaves out.
    "training_info",
    # Hints on how to spread the work over several devices.
    *("configuration", "device_configurations"),
    # The types of intermediate tensors, which the operators decide.
    "value_info",
    # Notes on which tensors hold the scales of others. The operators that use a scale take it as an input.
    "quantization_annotation",
}
_EXTERNAL_KEYS = {
    *("location", "offset", "length"),
    # These do not say where the data is or what it means. `onnx` adds the second while it loads a model.
    *("checksum", "basepath"),
}


@functools.cache
def _unlisted(descriptor: Any) -> frozenset[str]:
    return frozenset(descriptor.fields_by_name).difference(_READ[descriptor.name], _HARMLESS)


def check(message: Any) -> None:
    """Refuse a field of this message that is neither read nor harmless. Nested messages are not checked."""
    descriptor = message.DESCRIPTOR
    if unknown := UnknownFieldSet(message):
        field = f"field {unknown[0].field_number} of {descriptor.full_name}"
        raise UnsupportedModelError(f"{field}, which onnx {ONNX_VERSION} does not know")
    for name in _unlisted(descriptor):
        # Not by `ListFields`, which would copy each tensor's data.
        has_presence = descriptor.fields_by_name[name].has_presence
        if message.HasField(name) if has_presence else len(getattr(message, name)):
            raise UnsupportedModelError(f"the field {name!r} of {descriptor.full_name}")


def attribute_value(attribute: AttributeProto) -> Any:
    """A number, a string, a message or a list of these. None if the attribute has no type."""
    value: Any = getattr(attribute, _ATTRIBUTE_VALUES.get(attribute.type, ""), None)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    return list(value) if isinstance(value, Sequence) else value


def check_attribute(attribute: AttributeProto) -> None:
    check(attribute)
    own = _ATTRIBUTE_VALUES.get(attribute.type)
    for field, value in attribute.ListFields():
        # Some writers spell out a zero for each of the other types.
        if field.name != own and field.name in _VALUE_FIELDS and value:
            raise InvalidModelError(
                f"attribute {attribute.name} has a value in {field.name!r}, against its type"
            )


def check_tensor(tensor: TensorProto) -> None:
    check(tensor)
    is_external = tensor.data_location == TensorProto.EXTERNAL
    places = [name for name in _TYPED_DATA if getattr(tensor, name)]
    places += ["raw_data"] if is_external or tensor.HasField("raw_data") else []
    if len(places) > 1:
        raise InvalidModelError(f"tensor {tensor.name!r} has data in {' and '.join(places)}")
    for entry in tensor.external_data if is_external else ():
        if entry.key not in _EXTERNAL_KEYS:
            raise UnsupportedModelError(f"the key {entry.key!r} of external data")


def nested_types(info: Any) -> list[Any]:
    """The type of an input or output, then that of what it holds if it is an optional, then if a sequence."""
    types = [info.type]
    for container in ("optional_type", "sequence_type"):
        if types[-1].HasField(container):
            types.append(getattr(types[-1], container).elem_type)
    return types


def check_input(info: Any) -> None:
    types = nested_types(info)
    tensor_type = types[-1].tensor_type
    containers = (getattr(each, each.WhichOneof("value")) for each in types[:-1])
    for message in (info, *types, *containers, tensor_type, tensor_type.shape, *tensor_type.shape.dim):
        check(message)

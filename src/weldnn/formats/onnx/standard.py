"""ONNX's protobuf messages and operator schemas, without the `onnx` package.

Importing `onnx` takes longer than compiling a small model, so `docs/generate_operators.py` copies what the
reader needs into `standard.json`: the descriptor of the messages, and the schemas of the operators that have
a converter. A test compares both with the installed package.
"""

from __future__ import annotations

import base64
import json
import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf import descriptor_pool, message_factory

_TABLE = json.loads(pkgutil.get_data(__package__, "standard.json") or b"")
ONNX_VERSION: str = _TABLE["onnx_version"]

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto
else:
    # A pool of our own cannot clash with the `onnx` package's messages, which have the same names.
    _FILE = descriptor_pool.DescriptorPool().AddSerializedFile(base64.b64decode(_TABLE["messages"]))
    AttributeProto, ModelProto, SparseTensorProto, TensorProto = (
        message_factory.GetMessageClass(_FILE.message_types_by_name[name])
        for name in ("AttributeProto", "ModelProto", "SparseTensorProto", "TensorProto")
    )

__all__ = ["AttributeProto", "ModelProto", "SparseTensorProto", "TensorProto"]


class OperatorSchema(NamedTuple):
    """One version of an operator."""

    # The opset that introduced this version.
    since_version: int
    # Each attribute's `AttributeProto.AttributeType`.
    attribute_types: dict[str, int]
    required_attributes: list[str]
    defaults: dict[str, Any]
    fewest_inputs: int
    most_inputs: int
    # For each input, the names of the element types that it may have. The last also covers variadic inputs.
    input_types: list[list[str]]


def is_in_table(operator: str, domain: str, opset: int) -> bool:
    return operator in _TABLE["operators"] and opset <= _TABLE["newest_opsets"].get(domain, -1)


def schema_in_table(operator: str, opset: int) -> OperatorSchema | None:
    """None for an operator that the standard does not have in this opset, such as ONNX Runtime's own."""
    versions = (OperatorSchema(*row) for row in reversed(_TABLE["operators"][operator]))
    return next((schema for schema in versions if schema.since_version <= opset), None)

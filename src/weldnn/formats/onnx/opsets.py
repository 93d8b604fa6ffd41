"""Whether weldnn knows what an operator means in the opset that a model declares."""

from __future__ import annotations

import functools

import onnx
from onnx import defs

from weldnn.formats.onnx import functions
from weldnn.formats.onnx.node import CONVERTERS

# The converters implement every version of their operators from the first of these opsets to the second.
# Before raising the second, read what the new opset changes in each operator that has a converter.
OLDEST_OPSET = 7
NEWEST_OPSET = 29
# The newest opset of each domain whose changes we can look up. ONNX Runtime's own has had only one.
_KNOWN_OPSETS = {domain: newest for domain, (_, newest) in defs.C.schema_version_map().items()}
_KNOWN_OPSETS["com.microsoft"] = 1


def qualified(op_type: str, domain: str) -> str:
    name = f"{domain}.{op_type}" if domain else f"{op_type}"
    return name if name.isprintable() and len(name) < 100 else repr(name[:100])


@functools.lru_cache(maxsize=1024)
def gap(op_type: str, domain: str, opset: int) -> str | None:
    """What weldnn lacks to run this operator in this opset of its domain, if anything."""
    name, newest = qualified(op_type, domain), _KNOWN_OPSETS.get(domain, opset)
    if opset > newest:
        # Opsets have changed operators without a trace in the node, such as Softmax's axes in opset 13.
        if domain:
            return f"opset {opset} of {domain}, where the newest known is {newest}"
        return (
            f"opset {opset}, where the newest that onnx {onnx.__version__} describes is {newest} "
            "(upgrade the onnx package)"
        )
    version = _version(op_type, domain, opset)
    if name not in CONVERTERS:
        signature = functions.signature(op_type, domain, opset)
        return None if signature and functions.has_body(signature.schema) else f"operator {name}"
    if version is not None and version > NEWEST_OPSET:
        return f"operator {name} as opset {version} defines it"
    if not domain and opset < OLDEST_OPSET:
        # An older opset will do for the operators that did not change until then.
        is_unchanged = version is not None and version == _version(op_type, domain, OLDEST_OPSET)
        return None if is_unchanged else f"opsets before {OLDEST_OPSET}"
    return None


def _version(op_type: str, domain: str, opset: int) -> int | None:
    """The opset that last changed the operator."""
    signature = functions.signature(op_type, domain, opset)
    return signature.schema.since_version if signature else None

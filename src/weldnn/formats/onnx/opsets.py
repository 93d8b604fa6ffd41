"""Whether weldnn knows what an operator means in the opset that a model declares."""

from __future__ import annotations

import functools

from weldnn.formats.onnx import standard
from weldnn.formats.onnx.node import CONVERTERS

# The converters implement every version of their operators from the first of these opsets to the second.
# Before raising the second, read what the new opset changes in each operator that has a converter.
OLDEST_OPSET = 7
NEWEST_OPSET = 29


def qualified_name(op_type: str, domain: str) -> str:
    """The operator's key among the converters, which is also safe to print."""
    name = f"{domain}.{op_type}" if domain else f"{op_type}"
    return name if name.isprintable() and len(name) < 100 else repr(name[:100])


@functools.lru_cache(maxsize=1024)
def schema_of(op_type: str, domain: str, opset: int) -> standard.OperatorSchema | None:
    name = qualified_name(op_type, domain)
    if standard.is_in_table(name, domain, opset):
        return standard.schema_in_table(name, opset)
    from weldnn.formats.onnx import installed

    return installed.schema_of(op_type, domain, opset)


@functools.lru_cache(maxsize=1024)
def missing_feature(op_type: str, domain: str, opset: int) -> str | None:
    """What weldnn lacks to run this operator in this opset of its domain, if anything."""
    name = qualified_name(op_type, domain)
    if not standard.is_in_table(name, domain, opset):
        from weldnn.formats.onnx import installed

        newest = installed.NEWEST_OPSETS.get(domain, opset)
        # Opsets have changed operators without a trace in the node, such as Softmax's axes in opset 13.
        if opset > newest and domain:
            return f"opset {opset} of {domain}, where the newest known is {newest}"
        if opset > newest:
            return (
                f"opset {opset}, where the newest that onnx {installed.VERSION} describes is {newest} "
                "(upgrade the onnx package)"
            )
        if name not in CONVERTERS:
            return None if installed.has_body(op_type, domain, opset) else f"operator {name}"
    schema = schema_of(op_type, domain, opset)
    if schema and schema.since_version > NEWEST_OPSET:
        return f"operator {name} as opset {schema.since_version} defines it"
    # An older opset will do for the operators that did not change until then.
    if not domain and opset < OLDEST_OPSET and (not schema or schema != schema_of(op_type, "", OLDEST_OPSET)):
        return f"opsets before {OLDEST_OPSET}"
    return None

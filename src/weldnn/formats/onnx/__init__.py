"""The ONNX reader."""

# Importing a family of converters registers them.
from weldnn.formats.onnx import (  # noqa: F401
    control,
    elementwise,
    fused,
    indexing,
    layers,
    linear,
    movement,
    quantized,
    reduction,
    signals,
    windows,
)
from weldnn.formats.onnx.file import describe_onnx, read_onnx
from weldnn.formats.onnx.node import CONVERTERS

__all__ = ["describe_onnx", "read_onnx", "supported_operators"]


def supported_operators() -> dict[str, list[str]]:
    """The operators with a converter ("direct"), and those that run as their function body ("inlined")."""
    from weldnn.formats.onnx.installed import operators_with_bodies

    return {"direct": sorted(CONVERTERS), "inlined": sorted(operators_with_bodies() - set(CONVERTERS))}

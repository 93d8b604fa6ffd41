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
from weldnn.formats.onnx.functions import supported_operators

__all__ = ["describe_onnx", "read_onnx", "supported_operators"]

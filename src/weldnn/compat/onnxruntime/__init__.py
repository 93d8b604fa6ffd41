"""ONNX Runtime's Python interface: `import weldnn.compat.onnxruntime as onnxruntime`."""

from weldnn.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from weldnn.compat.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from weldnn.compat.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg

# The release whose interface this follows. Applications compare it with the least that they need.
__version__ = "1.32.0"
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def _accept(*arguments: object, **options: object) -> None:
    """weldnn logs through `logging`, reports to no one, and finds its libraries itself."""


set_default_logger_severity = set_default_logger_verbosity = disable_telemetry_events = preload_dlls = _accept

"""ONNX Runtime's Python interface: `import weldnn.compat.onnxruntime as onnxruntime`."""

from weldnn.compat.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from weldnn.compat.onnxruntime.capi.onnxruntime_pybind11_state import version

__version__ = version
# It is an error of `capi` only. Here it would hide Python's own from a program that imports every name.
del NotImplemented

"""ONNX Runtime's inner modules, from which applications import its errors and, at times, its classes."""

from weldnn.compat.onnxruntime.capi import onnxruntime_pybind11_state

_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state

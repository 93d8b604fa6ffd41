"""Where ONNX Runtime keeps its errors."""

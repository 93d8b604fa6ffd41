"""The ONNX reader. It starts in `reader.py`."""

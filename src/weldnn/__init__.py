"""weldnn compiles .tflite and .onnx models into fused kernels for CPUs and GPUs."""

"""The OpenCL and CUDA backends: one compiler and one executable over two thin drivers."""

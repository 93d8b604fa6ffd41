"""The kernel writers, for a backend in another package that generates code. They are in `codegen/`."""

from weldnn.codegen.base import Value, Writer
from weldnn.codegen.c import CWriter
from weldnn.codegen.llvm import LlvmWriter

__all__ = ["CWriter", "LlvmWriter", "Value", "Writer"]

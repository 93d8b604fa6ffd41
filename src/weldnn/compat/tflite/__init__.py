"""LiteRT's Python interface: `from weldnn.compat.tflite import Interpreter`."""

import types

from weldnn.compat.releases import RELEASES
from weldnn.compat.tflite.interpreter import Interpreter, InterpreterWithCustomOps, SignatureRunner
from weldnn.compat.tflite.options import Delegate, OpResolverType, load_delegate

__version__ = RELEASES["tflite_runtime"]
__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "experimental",
    "load_delegate",
]

# Where `tensorflow.lite` has these.
experimental = types.SimpleNamespace(OpResolverType=OpResolverType, load_delegate=load_delegate)

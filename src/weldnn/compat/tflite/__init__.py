"""LiteRT's Python interface: `from weldnn.compat.tflite import Interpreter`."""

import types

from weldnn.compat.tflite.interpreter import Interpreter, SignatureRunner
from weldnn.compat.tflite.options import Delegate, OpResolverType, load_delegate

# The release of tflite-runtime whose interface this follows.
__version__ = "2.18.0"
__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "experimental", "load_delegate"]

# Where `tensorflow.lite` has these.
experimental = types.SimpleNamespace(OpResolverType=OpResolverType, load_delegate=load_delegate)

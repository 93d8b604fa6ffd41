"""Networks put together in Python, layer by layer."""

from weldnn.builder.network import Network, Verdict
from weldnn.builder.values import Quantization, Value

__all__ = ["Network", "Quantization", "Value", "Verdict"]

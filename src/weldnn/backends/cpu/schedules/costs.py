"""The memory side of the cost model, in cycles. The arithmetic side is with each tile."""

from __future__ import annotations

from collections.abc import Iterable

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.graph import Tensor
from weldnn.plan.memory import typical

# For each byte: within the second cache, beyond it, and from another core's cache.
NEAR, FAR, REMOTE = 0.008, 0.035, 0.06
# Weights come from far on every run, but prefetching hides most of that.
WEIGHTS = 0.015
# The rate of main memory, which bounds a layer that does little with each weight.
STREAMED = 0.13


def start(threads: int) -> int:
    """Starting a kernel and waiting for it to end."""
    return 60 if threads == 1 else 1200


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(typical(tensor.type.size) * tensor.dtype.size for tensor in tensors)


def traffic(isa: InstructionSet, size: float) -> float:
    """What one thread pays to read and write so many bytes of activations."""
    return size * (NEAR if size < isa.target.second_cache / 2 else FAR)

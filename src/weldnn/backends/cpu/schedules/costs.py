"""The memory side of the cost model, in cycles. The arithmetic side is with each tile."""

from __future__ import annotations

from collections.abc import Iterable

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.expr import Dim, DType
from weldnn.graph import Tensor, typical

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


def crowds_cache(step_bytes: Dim) -> bool:
    """Whether the rows of a tile, this far apart, fall into the same one or two sets of the first cache."""
    return step_bytes != 0 and step_bytes % 2048 == 0


def uncrowded(pitch: Dim, dtype: DType) -> Dim:
    """The pitch, with one cache line more if it needs that."""
    return pitch + 64 // dtype.size * crowds_cache(pitch * dtype.size)

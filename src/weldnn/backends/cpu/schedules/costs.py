"""The memory side of the cost model. The arithmetic side is with each tile."""

from __future__ import annotations

from collections.abc import Iterable

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import CACHE_LINE
from weldnn.expr import Dim, DType
from weldnn.graph import Tensor, typical

# Cycles for each byte of activations: within L2, beyond it, and from another core's cache.
L2_CYCLES, L3_CYCLES, REMOTE_CYCLES = 0.008, 0.035, 0.06
# Cycles for each byte of weights. They come from far on every run, but prefetching hides most of that.
WEIGHT_CYCLES = 0.015
# The same at the rate of main memory, which bounds a layer that does little with each weight.
STREAMED_CYCLES = 0.13
# Addresses this far apart fall into the same one or two sets of L1.
_ALIASING_BYTES = 2048


def scaled(size: Dim, factor: float) -> Dim:
    """`size * factor` in whole numbers, as a size that may be free must be."""
    return size * round(factor * 1024) // 1024


def tensor_bytes(tensors: Iterable[Tensor]) -> Dim:
    return sum(tensor.type.size * tensor.dtype.size for tensor in tensors)


def traffic(isa: InstructionSet, size: Dim) -> Dim:
    """The cycles for reading and writing so many bytes of activations. Two cores' L2 may share them."""
    return scaled(size, L2_CYCLES if typical(size) < isa.processor.l2_bytes * 0.7 else L3_CYCLES)


def crowds_cache(step_bytes: Dim) -> bool:
    """Whether the rows of a tile, this far apart, would evict each other from L1."""
    return step_bytes != 0 and step_bytes % _ALIASING_BYTES == 0


def uncrowded(pitch: Dim, dtype: DType) -> Dim:
    """The pitch, with one cache line more if it needs that."""
    return pitch + (CACHE_LINE // dtype.size if crowds_cache(pitch * dtype.size) else 0)

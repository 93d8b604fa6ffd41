"""The memory side of the cost model. Each schedule estimates its own arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import CACHE_LINE
from weldnn.expr import Dim, DType
from weldnn.graph import Tensor, typical

# Up to this many rows, fetching float weights takes a good part of the time that multiplying by them does.
FEW_ROWS = 32
# Copying an input into a buffer: the rate for each vector lane, and the fixed cost of a row.
LANE_BYTES_PER_CYCLE, ROW_COPY_CYCLES = 3, 20
# Activations count as staying in L2 up to this share of it.
_L2_SHARE = 0.7
# Addresses this far apart fall into the same one or two sets of L1.
_ALIASING_BYTES = 2048


def scaled(size: Dim, factor: float) -> Dim:
    """`size * factor` in fixed point, since a symbolic size allows only integer arithmetic."""
    return size * round(factor * 1024) // 1024


def tensor_bytes(tensors: Iterable[Tensor]) -> Dim:
    return sum(tensor.type.size * tensor.dtype.size for tensor in tensors)


def traffic(isa: InstructionSet, size: Dim) -> Dim:
    """The cycles for reading and writing so many bytes of activations."""
    fits_l2 = typical(size) < isa.processor.l2_bytes * _L2_SHARE
    return scaled(size, isa.tuning.l2_cycles_per_byte if fits_l2 else isa.tuning.l3_cycles_per_byte)


def fetching(isa: InstructionSet, size: Dim) -> Dim:
    """The cycles for one core to read so many bytes of weights, which the other layers have evicted."""
    return scaled(size, isa.tuning.l3_cycles_per_byte)


def block_length(isa: InstructionSet, is_in_l1: bool, tile_bytes: int, least: int, tiles: Dim) -> int:
    """How many tiles of rows fill a third of L1 or else of L2. A known count of `tiles` gets equal blocks."""
    room = (isa.processor.l1_bytes if is_in_l1 else isa.processor.l2_bytes) / 3
    block = max(int(room / tile_bytes), least)
    return math.ceil(tiles / math.ceil(tiles / block)) if isinstance(tiles, int) else block


def aliases_in_l1(step_bytes: Dim) -> bool:
    """Whether the rows of a tile, this far apart, would evict each other from L1."""
    return step_bytes != 0 and step_bytes % _ALIASING_BYTES == 0


def padded_pitch(pitch: Dim, dtype: DType) -> Dim:
    """The distance between rows in elements, plus one cache line if the rows would alias in L1."""
    return pitch + (CACHE_LINE // dtype.size if aliases_in_l1(pitch * dtype.size) else 0)

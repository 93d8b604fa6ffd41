"""Lays out a graph's tensors and constants in pools of device memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.backends.gpu.description import FLAG_BYTES, PoolKind
from weldnn.codegen.c import BAD_INDEX_FLAG, POOL_UNIT, GpuConstant, is_constant, is_image
from weldnn.expr import Dim
from weldnn.graph import Tensor, round_up
from weldnn.plan.memory import Buffer, Role, plan_arena


class PoolRange(NamedTuple):
    """Some bytes of a pool."""

    pool: int
    start: Dim
    size: Dim


def _constant_bytes(storage: Any) -> int:
    """No device allocates 0 bytes, so an empty constant takes the room of one element."""
    count = storage.size if isinstance(storage, GpuConstant) else storage.value.size
    return max(count, 1) * storage.dtype.size


def pack_constants(starts: Mapping[Any, int]) -> np.ndarray:
    """The bytes of a pool with constants at these offsets. Each is packed straight into its place."""
    pool = np.zeros(max(start + _constant_bytes(storage) for storage, start in starts.items()), np.uint8)
    for storage, start in starts.items():
        value = storage.pack() if isinstance(storage, GpuConstant) else storage.value
        np.ndarray(value.shape, storage.dtype.numpy, pool.data, start)[...] = value
    return pool


class Pools:
    """`uses` has the buffers and constants of each kernel, in order. See `GpuTarget.pool_bytes`."""

    def __init__(self, arguments: Sequence[Tensor], uses: Sequence[Sequence[Any]], pool_bytes: int) -> None:
        self._pool_bytes = pool_bytes
        self.kinds: list[PoolKind] = []
        self.sizes: list[Dim] = []
        self.ranges: dict[Any, PoolRange] = {BAD_INDEX_FLAG: self._reserve("flag", FLAG_BYTES)}
        # What is copied from or to the host: the graph's inputs, its outputs, and the flag if it is used.
        self.transfers = [self._reserve("data", tensor.type.size * tensor.dtype.size) for tensor in arguments]
        storages = dict.fromkeys(itertools.chain(*uses))
        if BAD_INDEX_FLAG in storages:
            self.transfers.append(self.ranges[BAD_INDEX_FLAG])
        for buffer in storages:
            if isinstance(buffer, Buffer) and buffer.role is Role.ARGUMENT:
                self.ranges[buffer] = self.transfers[buffer.slot]
        self._place_arena([[k for k in keys if not is_constant(k) and k not in self.ranges] for keys in uses])
        # For each pool of constants, their offsets. Images come last, as each would end the pool before it.
        self.constants: dict[int, dict[Any, int]] = {}
        for storage in sorted(filter(is_constant, storages), key=is_image):
            place = self._reserve("image" if is_image(storage) else "constants", _constant_bytes(storage))
            self.ranges[storage] = place
            self.constants.setdefault(place.pool, {})[storage] = int(place.start)

    def _reserve(self, kind: PoolKind, size: Dim) -> PoolRange:
        """Room at the end of the last pool, or else in a new one."""
        is_shared = self._pool_bytes > 0 and kind != "image" and self.kinds[-1:] == [kind]
        start = round_up(self.sizes[-1], POOL_UNIT) if is_shared else 0
        if is_shared and (kind == "data" or start + size <= self._pool_bytes):
            self.sizes[-1] = start + size
            return PoolRange(len(self.sizes) - 1, start, size)
        self.kinds.append(kind)
        self.sizes.append(size)
        return PoolRange(len(self.sizes) - 1, 0, size)

    def _place_arena(self, uses: list[list[Buffer]]) -> None:
        offsets, total = plan_arena(uses, POOL_UNIT)
        arena = self._reserve("data", total) if self._pool_bytes else None
        for buffer, offset in offsets.items():
            size = buffer.size * buffer.dtype.size
            self.ranges[buffer] = (
                PoolRange(arena.pool, arena.start + offset, size) if arena else self._reserve("data", size)
            )

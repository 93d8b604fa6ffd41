"""Where a graph's tensors and constants lie in device memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn.codegen.c import BAD_INDEX_FLAG, POOL_UNIT, is_image
from weldnn.expr import Dim
from weldnn.graph import Tensor, round_up
from weldnn.plan.memory import Buffer, Role, plan_arena


class PoolAddress(NamedTuple):
    """A pool is ("block", number) or ("constants", number). `start` is in bytes."""

    pool: tuple[str, int]
    start: Dim


def constant_bytes(storage: Any) -> np.ndarray:
    content = np.ascontiguousarray(storage.value).reshape(-1).view(np.uint8)
    return content if content.size else np.zeros(storage.dtype.size, np.uint8)


def _padded(size: Dim) -> Dim:
    return round_up(size, POOL_UNIT)


class Pools:
    """Block 0 is the bad-index flag. Block 1 has the arguments and the arena, unless each has its own."""

    def __init__(self, arguments: Sequence[Tensor], uses: Sequence[Sequence[Any]], pool_bytes: int) -> None:
        self._is_shared = pool_bytes > 0
        self.block_sizes: list[Dim] = [4, 0]
        self._spots: dict[Any, PoolAddress] = {BAD_INDEX_FLAG: PoolAddress(("block", 0), 0)}
        storages = dict.fromkeys(itertools.chain(*uses))
        sizes = [tensor.type.size * tensor.dtype.size for tensor in arguments]
        # What crosses to or from the host, with its size: the arguments, and the flag if it is used.
        self.transfers = [(self._reserve(size), size) for size in sizes]
        if BAD_INDEX_FLAG in storages:
            self.transfers.append((self._spots[BAD_INDEX_FLAG], 4))
        buffers = [storage for storage in storages if isinstance(storage, Buffer)]
        self._spots |= {
            buffer: self.transfers[buffer.slot][0] for buffer in buffers if buffer.role is Role.ARGUMENT
        }
        self._place_arena(
            [[key for key in keys if isinstance(key, Buffer) and key not in self._spots] for keys in uses]
        )
        self.constants: list[np.ndarray] = []
        self.images: list[bool] = []
        self._place_constants(
            [storage for storage in storages if not isinstance(storage, Buffer)], pool_bytes
        )

    def place(self, storage: Any) -> PoolAddress:
        return self._spots[storage]

    def _reserve(self, size: Dim) -> PoolAddress:
        if not self._is_shared:
            self.block_sizes.append(size)
            return PoolAddress(("block", len(self.block_sizes) - 1), 0)
        start = self.block_sizes[1]
        self.block_sizes[1] = start + _padded(size)
        return PoolAddress(("block", 1), start)

    def _place_arena(self, uses: list[list[Buffer]]) -> None:
        offsets, total = plan_arena(uses, POOL_UNIT)
        if self._is_shared:
            pool, start = self._reserve(total)
            self._spots |= {buffer: PoolAddress(pool, start + offset) for buffer, offset in offsets.items()}
        else:
            self._spots |= {buffer: self._reserve(buffer.size * buffer.dtype.size) for buffer in offsets}

    def _place_constants(self, storages: Sequence[Any], pool_bytes: int) -> None:
        pools: list[list[tuple[int, np.ndarray]]] = []
        end = 0
        # An image has a pool to itself, so images come last.
        for storage in sorted(storages, key=is_image):
            content = constant_bytes(storage)
            if not pools or is_image(storage) or end + content.size > pool_bytes:
                pools.append([])
                self.images.append(is_image(storage))
                end = 0
            pools[-1].append((end, content))
            self._spots[storage] = PoolAddress(("constants", len(pools) - 1), end)
            end += int(_padded(content.size))
        for parts in pools:
            self.constants.append(np.zeros(parts[-1][0] + parts[-1][1].size, np.uint8))
            for start, content in parts:
                self.constants[-1][start : start + content.size] = content

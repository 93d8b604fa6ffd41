"""Copies between callers' arrays and pinned memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

_SMALLEST_PIECE, _MOST_PIECES = 192 << 10, 8
# One core copies at a fraction of the bus's speed. From this size on, that costs more than starting threads.
_SHARED_BYTES = 4 << 20


@functools.lru_cache(maxsize=64)
def _pieces(size: int) -> list[slice]:
    count = min(max(size // _SMALLEST_PIECE, 1), _MOST_PIECES)
    edges = [size * part // count // 64 * 64 for part in range(count)] + [size]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop > start]


def copy_in_pieces(target: np.ndarray, source: np.ndarray, threads: int) -> Iterator[slice]:
    """Copy bytes, and give each piece once it is there, to cross the bus while the next is copied."""

    def copy_piece(piece: slice) -> slice:
        target[piece] = source[piece]
        return piece

    if threads == 1 or source.size < _SHARED_BYTES:
        yield from map(copy_piece, _pieces(source.size))
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads, "weldnn-copy") as pool:
        yield from pool.map(copy_piece, _pieces(source.size))


def copy(target: np.ndarray, source: np.ndarray, threads: int) -> None:
    if source.size < _SHARED_BYTES:
        target[:] = source
    else:
        list(copy_in_pieces(target, source, threads))

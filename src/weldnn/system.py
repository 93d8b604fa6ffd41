"""All that depends on the operating system, which is Linux."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned memory that goes back to the system with its last reference.

    Large blocks ask for huge pages: weights are streamed on every run, and small pages stall the prefetcher.
    """
    if size < _HUGE_PAGE:
        return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
    block = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -np.frombuffer(block, np.uint8).ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):
        block.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memoryview(block)[start : start + size]

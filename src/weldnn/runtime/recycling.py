"""Memory for large outputs, which is used again once the caller has dropped them.

The first write to a fresh page costs several times what a copy into it does. `malloc` seldom avoids that for
outputs that are very large, or that grow at each run, as a decoder's keys and values do.

Each output is a view of a block of its own. Every further view, buffer or DLPack capsule of it keeps a
reference to that block, so a block that only its recycler refers to is free. A block that the recycler
forgets goes back to the system with its last view.

Nothing here takes a lock, so neither a fork nor a signal handler can meet one that is held.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import sys
import threading
import time
import weakref

import numpy as np

from weldnn import limits
from weldnn.runtime import platform

# `malloc` does well with arrays of fewer bytes than the first, and with fewer in all than the second.
_SMALLEST_ARRAY, _SMALLEST_REQUEST = 16 << 10, 256 << 10
# A recycler keeps track of the blocks of so many requests, for callers with threads or a few kept results.
_TRACKED_REQUESTS, _FEWEST_TRACKED_BLOCKS = 3, 8
# After a request of so many bytes, a thread watches for blocks that have been idle for so long.
_WATCHED_BYTES, _IDLE_SECONDS = 4 << 20, 5.0
# What `getrefcount` says of an object that only a list holds.
_UNUSED = next(map(sys.getrefcount, [object()]))


class Recycler:
    """Allocates `count` arrays of one shape and type for each run."""

    def __init__(self, count: int, dtype: np.dtype) -> None:
        self._count, self._dtype = count, dtype
        self._smallest = max(_SMALLEST_ARRAY, _SMALLEST_REQUEST // count)
        # By their size, which is a power of two, so that most have room to grow. The newest come last.
        self._blocks: dict[int, list[mmap.mmap]] = {}
        self._sizes_in_use: set[int] = set()

    def arrays(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        dtype, count = self._dtype, self._count
        size = math.prod(shape) * dtype.itemsize
        if size >= self._smallest and size * count <= limits.RECYCLED_BYTES:
            # If the system refuses the room to grow, it may still give the size itself.
            try:
                return self._recycled(shape, size)
            except OSError:
                pass
        if count == 1:
            return [np.empty(shape, dtype)]
        return [*map(np.empty, itertools.repeat(shape, count), itertools.repeat(dtype))]

    def _recycled(self, shape: tuple[int, ...], size: int) -> list[np.ndarray]:
        count, capacity = self._count, 1 << (size - 1).bit_length()
        # Taking the list out keeps other threads from choosing the same blocks.
        blocks = self._blocks.pop(capacity, [])
        references = [*map(sys.getrefcount, blocks)]
        free = [block for block, found in zip(blocks, references) if found == _UNUSED][:count]
        if missing := count - len(free):
            # The outputs may have outgrown these.
            self._blocks.pop(capacity // 2, None)
            fresh = [platform.map_pages(size, capacity - size) for _ in range(missing)]
            free += fresh
            blocks = (blocks + fresh)[-max(_TRACKED_REQUESTS * count, _FEWEST_TRACKED_BLOCKS) :]
        self._sizes_in_use.add(capacity)
        self._blocks[capacity] = blocks
        if size * count >= _WATCHED_BYTES:
            _watcher.watch(self)
        dtype, ndarray = self._dtype, np.ndarray
        return [ndarray(shape, dtype, block) for block in free]

    def forget_idle(self) -> bool:
        """Forget the blocks of each size that nothing has asked for since the last call. Are any left?"""
        in_use, self._sizes_in_use = self._sizes_in_use, set()
        for capacity in {*self._blocks} - in_use:
            self._blocks.pop(capacity, None)
        return bool(in_use)


class _Watcher:
    """A thread that mostly sleeps, and that exists only while some recycler holds much memory."""

    def __init__(self) -> None:
        self._recyclers: set[weakref.ref[Recycler]] = set()
        self._thread: threading.Thread | None = None

    def watch(self, recycler: Recycler) -> None:
        self._recyclers.add(weakref.ref(recycler))
        # In a forked child it is not alive.
        if self._thread is None or not self._thread.is_alive():
            self._thread = thread = threading.Thread(target=self._run, name="weldnn-recycling", daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()

    def _run(self) -> None:
        while self._recyclers:
            time.sleep(_IDLE_SECONDS)
            for reference in [*self._recyclers]:
                self._recyclers.discard(reference)
                if (recycler := reference()) and recycler.forget_idle():
                    self._recyclers.add(reference)
                # Or the memory of a model that closes would stay until this thread next wakes.
                del recycler


_watcher = _Watcher()

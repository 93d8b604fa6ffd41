"""The Python half of the thread pool.

All models in a process share one, which lives as long as any of them.
"""

from __future__ import annotations

import os
import weakref

import numpy as np

from weldnn.backends.cpu.frame import MOST_THREADS, Mailbox, Pool, State
from weldnn.runtime import platform

_FUNCTIONS = {
    Pool.CREATE_THREAD: "pthread_create",
    Pool.POST: "sem_post",
    Pool.WAIT: "sem_wait",
    Pool.YIELD: "sched_yield",
}


class ThreadPool:
    """Generated code starts each worker when it first has work for it. `code` holds the workers' loop."""

    def __init__(self, code: platform.Code, worker_offset: int) -> None:
        self._words = np.frombuffer(platform.allocate(8 * Mailbox.WORDS * MOST_THREADS), np.int64).reshape(
            MOST_THREADS, -1
        )
        self.address: int = self._words.ctypes.data
        for word, name in _FUNCTIONS.items():
            self._words[0, word] = platform.library_address(name)
        self._words[0, Pool.WORKER] = code.address + worker_offset
        self.forget_workers()
        # At exit another thread may still be inside a run, so the workers are left alone then.
        weakref.finalize(self, _stop, self._words, code).atexit = False

    def forget_workers(self) -> None:
        self._words[0, Pool.BUSY] = 0
        self._words[1:] = 0
        for part in range(1, MOST_THREADS):
            platform.make_semaphore(self.address + 8 * (part * Mailbox.WORDS + Mailbox.SEMAPHORE))


def _stop(words: np.ndarray, code: platform.Code) -> None:
    for box in words[1:][: np.count_nonzero(words[1:, Mailbox.PART])]:
        if box[Mailbox.THREAD]:
            box[Mailbox.STATE] = State.STOP
            platform.wake_and_join(box[Mailbox.SEMAPHORE :].ctypes.data, int(box[Mailbox.THREAD]))


_pools: weakref.WeakValueDictionary[str, ThreadPool] = weakref.WeakValueDictionary()


def shared_pool(code: platform.Code, worker_offset: int) -> ThreadPool:
    return _pools.get("shared") or _pools.setdefault("shared", ThreadPool(code, worker_offset))


def _after_fork() -> None:
    if pool := _pools.get("shared"):
        pool.forget_workers()


os.register_at_fork(after_in_child=_after_fork)

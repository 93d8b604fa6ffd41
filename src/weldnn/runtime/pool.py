"""The thread pool that all models in a process share, and the layout of its memory.

Python only starts and stops the workers. Their loop is native code, from `backends/cpu/library/pool.py`.
"""

from __future__ import annotations

import ctypes
import os
import weakref

import numpy as np

from weldnn.runtime import platform

MOST_THREADS = 256
# How many runs can have the workers' help at once. Any further run does its own work.
STATIONS = 8
# In words: two cache lines, as processors fetch lines in pairs. Each of the parts below has that much.
LINE = 16


class Header:
    """The pool's first line. A line for each worker follows, then the stations."""

    # The addresses of the system's functions, then counts.
    WAKE, WAIT, YIELD, CORES, STARTED, STATIONS_USED, IS_STOPPING = range(7)


class Worker:
    NUMBER, IS_ASLEEP, THREAD = range(3)
    SEMAPHORE = 8


class Station:
    """Where one run posts its kernels, one at a time."""

    # What a worker needs to start comes in the cache line that it is watching.
    ANNOUNCEMENT, REGISTERS, KERNEL, OPERANDS, SPLIT, ROWS, COLUMNS = range(7)
    IS_TAKEN = LINE
    # How many tasks workers have finished here, ever.
    FINISHED = 2 * LINE
    # A line for each part of the kernel, which counts the part's claimed tasks.
    CLAIMS = 3 * LINE
    WORDS = CLAIMS + MOST_THREADS * LINE


FIRST_WORKER = LINE
FIRST_STATION = FIRST_WORKER + MOST_THREADS * LINE


class ThreadPool:
    """Lives as long as any model. `worker_loop` is the address of the function that each thread runs."""

    def __init__(self, worker_loop: int) -> None:
        self._worker_loop = worker_loop
        self._lock = platform.Lock()
        self._words = np.frombuffer(
            platform.allocate(8 * (FIRST_STATION + STATIONS * Station.WORDS)), np.int64
        )
        self.address = platform.address_of(self._words)
        self._words[[Header.WAKE, Header.WAIT, Header.YIELD]] = platform.thread_functions()
        # At exit another thread may still be inside a run, so the workers are left alone then. This extra
        # reference keeps Python's last clean-up from freeing the memory under them.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))
        weakref.finalize(self, _stop, self._words).atexit = False

    def start_workers(self, count: int) -> None:
        """A thread that the system refuses counts as started too: others take the tasks that it would."""
        with self._lock:
            self._words[Header.CORES] = platform.usable_cores()
            for number in range(self._words[Header.STARTED], count):
                worker = _worker(self._words, number)
                worker[Worker.NUMBER] = number
                platform.make_semaphore(platform.address_of(worker[Worker.SEMAPHORE :]))
                worker[Worker.THREAD] = platform.start_thread(self._worker_loop, platform.address_of(worker))
                self._words[Header.STARTED] = number + 1

    def forget_threads(self) -> None:
        """For a forked child, which has neither the workers nor the runs of its parent."""
        self._words[Header.STARTED :] = 0


def _worker(words: np.ndarray, number: int) -> np.ndarray:
    return words[FIRST_WORKER + number * LINE :][:LINE]


def _stop(words: np.ndarray) -> None:
    words[Header.IS_STOPPING] = 1
    for worker in (_worker(words, number) for number in range(words[Header.STARTED])):
        if worker[Worker.THREAD]:
            platform.wake_and_join(
                platform.address_of(worker[Worker.SEMAPHORE :]), int(worker[Worker.THREAD])
            )
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(words))


_pools: weakref.WeakValueDictionary[str, ThreadPool] = weakref.WeakValueDictionary()


def shared_pool(worker_loop: int) -> ThreadPool:
    return _pools.get("shared") or _pools.setdefault("shared", ThreadPool(worker_loop))


def _after_fork() -> None:
    if pool := _pools.get("shared"):
        pool.forget_threads()


os.register_at_fork(after_in_child=_after_fork)

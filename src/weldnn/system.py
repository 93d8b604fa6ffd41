"""All that depends on the operating system, which is Linux."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import math
import mmap
import os
import stat
import threading
import weakref
from pathlib import Path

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


def return_freed_memory() -> None:
    """Ask the C library to give free pages back, which glibc does not do for those in the middle of its heap."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a control group limits its processor time."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_processor_quotas(root)])))


def _processor_quotas(root: Path) -> list[float]:
    """The limit, in cores, of this process's control group and of each group above it, for both versions."""
    quotas = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # In a container the path may be the host's, while the top of the mount is the container's own group.
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _text(folder / name).split()]
            if len(words) == 2 and all(word.isdecimal() for word in words):
                quotas.append(int(words[0]) / int(words[1]))
    return quotas


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def accelerator_files() -> list[str]:
    """The device nodes and driver registrations of GPUs: a list that changes when one comes or goes."""
    patterns = ("/dev/nvidia[0-9]*", "/dev/dri/render*", "/dev/mali*", "/dev/kgsl*", "/etc/OpenCL/vendors/*")
    return sorted(path for pattern in patterns for path in glob.glob(pattern))


def open_regular_file(path: str | Path) -> int:
    """A descriptor to read from. A pipe or a device is an `OSError`, since reading one may never end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(0, "It is a folder" if stat.S_ISDIR(mode) else "It is not a regular file")
    return descriptor


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or the administrator can have written a file."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class Lock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def _free_locks() -> None:
    for lock in _locks:
        lock._lock = threading.Lock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_locks)

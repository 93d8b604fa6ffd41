"""All that depends on the operating system, which is Linux."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import stat
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.errors import DeviceError
from weldnn.runtime.platform.control_groups import kernel_text

_HUGE_PAGE = 2 << 20
# MADV_POPULATE_READ, which older kernels refuse at no harm.
_POPULATE_READ = 22
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) on x86-64.
_ASK_FOR_TILES = (158, 0x1023, 18)


def allocate(size: int) -> memoryview:
    """Zeroed, page-aligned memory that goes back to the system with its last reference.

    Large blocks ask for huge pages: weights are streamed on every run, and small pages stall the prefetcher.
    """
    if size < _HUGE_PAGE:
        return memoryview(map_pages(max(size, 1)))[:size]
    block = map_pages(size, _HUGE_PAGE)
    start = -address_of(memoryview(block)) % _HUGE_PAGE
    return memoryview(block)[start : start + size]


def map_pages(size: int, room: int = 0) -> mmap.mmap:
    """`size` bytes, in huge pages as far as those fit, then `room` more that cost nothing until touched."""
    block = mmap.mmap(-1, size + room, mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE:
        with contextlib.suppress(OSError):
            start = -address_of(memoryview(block)) % _HUGE_PAGE
            block.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return block


def return_freed_memory() -> None:
    """Ask the C library to give free pages back, which glibc keeps if they lie in the middle of its heap."""
    with contextlib.suppress(AttributeError):
        _library().malloc_trim(0)


def peak_memory() -> int:
    """The most bytes that this process has had resident. `getrusage` would count those of its parent too."""
    return int(kernel_text(Path("/proc/self/status")).partition("VmHWM:")[2].split()[0]) << 10


def machine() -> str:
    """The processor's architecture: "x86_64" or "aarch64"."""
    return os.uname().machine


def release() -> str:
    """The system's version, which changes when its drivers may have."""
    return os.uname().release


def accelerator_files() -> list[str]:
    """The device nodes and driver registrations of GPUs: a list that changes when one comes or goes."""
    patterns = ("dev/nvidia[0-9]*", "dev/dri/render*", "dev/mali*", "dev/kgsl*", "etc/OpenCL/vendors/*")
    return sorted(str(path) for pattern in patterns for path in Path("/").glob(pattern))


def linker_names(target_machine: str) -> list[str]:
    """The programs that can link objects for an architecture. Plain `ld` knows only this machine's."""
    return [f"{target_machine}-linux-gnu-ld", "ld.lld", *(["ld"] if target_machine == machine() else [])]


def shared_library_arguments(code: Path) -> tuple[Path, list[str]]:
    """The shared library for an object file, and what to tell a linker to make it."""
    library = code.with_name(f"lib{code.stem}.so")
    # Absolute paths cannot be mistaken for options.
    return library, ["-shared", "-soname", library.name, "-o", str(library.absolute()), str(code.absolute())]


def user_cache_folder() -> Path | None:
    """By the XDG rule, if the user has a home. Importing platformdirs would double a warm start."""
    folders = (Path(os.environ.get("XDG_CACHE_HOME", "")), Path(os.path.expanduser("~/.cache")))
    return next((folder for folder in folders if folder.is_absolute()), None)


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


@functools.cache
def _processor() -> dict[str, str]:
    """The first core's fields. Linux lists only the features that every core has."""
    fields = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in itertools.takewhile(str.strip, lines):
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def cpu_name() -> str:
    return _processor().get("model name", os.uname().machine)


def cpu_features() -> set[str]:
    """The processor's features, by LLVM's names."""
    if os.uname().machine == "aarch64":
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        # The auxiliary vector's entries 16 and 26 are the capabilities that all the cores share.
        return {
            name
            for name, entry, bit in (("dotprod", 16, 20), ("fp16fml", 16, 23), ("i8mm", 26, 13))
            if read(entry) >> bit & 1
        }
    listed = {flag.replace("_", "") for flag in _processor().get("flags", "").split()}
    # Under an emulator the list is the host's. NumPy asks the processor itself, but knows fewer features.
    has_avx2, has_avx512 = _numpy_finds("X86_V3", "AVX2", "FMA3", "F16C"), _numpy_finds("X86_V4", "AVX512F")
    if has_avx2 in (None, "avx2" in listed) and has_avx512 in (None, "avx512f" in listed):
        return _with_matrix_unit(listed)
    return {"avx2", "fma", "f16c", "bmi2"} if has_avx2 else set()


def _numpy_finds(*names: str) -> bool | None:
    """Whether the processor has a group of features, or None if this build of NumPy looks for none of them.

    Newer releases name a level of x86-64 where older ones name each feature.
    """
    extensions: Any = np.show_config("dicts").get("SIMD Extensions", {})
    found = {name: kind != "not found" for kind, listed in extensions.items() for name in listed}
    answers = [found[name] for name in names if name in found]
    return all(answers) if answers else None


def _with_matrix_unit(listed: set[str]) -> set[str]:
    """A process must ask before it uses AMX. Linux refuses if a signal stack has no room for the tiles."""
    if not {"amxtile", "amxint8", "amxbf16"} <= listed:
        return listed
    if _library().syscall(*map(ctypes.c_long, _ASK_FOR_TILES)) == 0:
        return listed | {"amx-tile", "amx-int8", "amx-bf16"}
    # On these cores, the vector instruction for bfloat16 is slower than widening to float32.
    return listed - {"avx512bf16"}


class Code:
    """Machine code, never writable and executable at once, and mapped until its last reference goes."""

    def __init__(self, image: memoryview | bytes) -> None:
        self._block = mmap.mmap(-1, max(len(image), 1), mmap.MAP_PRIVATE)
        self._block.write(image)
        self.address: int = address_of(memoryview(self._block))
        if _library().mprotect(
            ctypes.c_void_p(self.address), ctypes.c_size_t(len(self._block)), mmap.PROT_READ | mmap.PROT_EXEC
        ):
            raise DeviceError(f"the system refuses to run generated code: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def map_file(descriptor: int, size: int, populate: bool) -> np.ndarray:
    """A file's bytes, read-only, until the last reference goes. `populate` is for reading them all at once.

    Python's own `mmap` would keep a descriptor open for each mapping.
    """
    function = _library().mmap
    function.restype = ctypes.c_void_p
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    address = function(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if size >= _HUGE_PAGE:
        _library().madvise(*span, mmap.MADV_HUGEPAGE)
    if populate:
        _library().madvise(*span, _POPULATE_READ)
    content = np.asarray(_Pages(address, size))
    weakref.finalize(content.base, _library().munmap, *span).atexit = False
    return content


class _Pages:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}


def address_of(memory: np.ndarray | memoryview) -> int:
    # It is the first field after the object's header. NumPy's own ways to it take eight times as long.
    array = np.asarray(memory)
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def thread_functions() -> list[int]:
    """The addresses of `wake(semaphore)`, `wait(semaphore)` and `yield()`, for generated code to call."""
    names = "sem_post", "sem_wait", "sched_yield"
    return [ctypes.cast(_library()[name], ctypes.c_void_p).value or 0 for name in names]


def start_thread(function: int, argument: int) -> int:
    """A native thread's handle, or 0 if the system refuses one more."""
    handle = ctypes.c_long()
    failed = _library().pthread_create(
        ctypes.byref(handle), None, *map(ctypes.c_void_p, (function, argument))
    )
    return 0 if failed else handle.value


def make_semaphore(address: int) -> None:
    _library().sem_init(ctypes.c_void_p(address), 0, 0)


def wake_and_join(semaphore: int, thread: int) -> None:
    _library().sem_post(ctypes.c_void_p(semaphore))
    _library().pthread_join(ctypes.c_ulong(thread), None)

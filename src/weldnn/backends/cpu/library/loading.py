"""Finds the library's code: in this process, in the cache, or by compiling it. A warm start imports this."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, NamedTuple

from weldnn.backends.cpu.link import link
from weldnn.module import cache
from weldnn.runtime import platform

if TYPE_CHECKING:
    from weldnn.compiler.builds import Builds

# Calls through these types release the GIL.
_CALL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)
_CLOCK = ctypes.CFUNCTYPE(ctypes.c_int64)


class Library(NamedTuple):
    built: bytes
    code: platform.Code
    # `call(registers, arrays)` follows a plan and gives its status, and `clock()` the ticks that profiles
    # count.
    call: Any
    clock: Any
    worker_loop: int


# Once loaded, it stays mapped for the life of the process.
_loaded: list[Library] = []


def _name() -> str:
    return cache.object_name(f"library for {platform.machine()}")


def find_library() -> Library | None:
    if not _loaded and (built := cache.read_object(_name())):
        keep_library(built)
    return _loaded[0] if _loaded else None


def add_library(builds: Builds) -> int | None:
    """Have the library built beside a model's kernels, unless it exists. Gives its number in `builds`."""
    if find_library():
        return None
    from weldnn.backends.cpu.library.interpreter import write_library

    return builds.add(write_library())


def keep_library(built: bytes | None) -> Library:
    """Load the library's object file, if this process has none yet, and see that the cache has it."""
    if built and not _loaded:
        image, (offsets,) = link([built])
        code = platform.Code(image)
        # Workers still run it while Python frees its modules at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        call, clock, worker = (code.address + offsets[name] for name in ("call", "clock", "worker"))
        _loaded.append(Library(built, code, _CALL(call), _CLOCK(clock), worker))
    if not cache.read_object(_name()):
        cache.write_object(_name(), _loaded[0].built)
    return _loaded[0]


def load_library() -> Library:
    if library := find_library():
        return library
    from weldnn.backends.cpu.library.interpreter import write_library
    from weldnn.compiler.llvm import compile_ir

    return keep_library(compile_ir(write_library()))

"""Builds and loads the library's code. A warm start imports this.

Each artifact carries the library for its architecture, so a cache entry needs no other file to run.
"""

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
    code: platform.Code
    # `call(registers, arrays)` follows a plan and gives its status, and `clock()` the ticks that profiles
    # count.
    call: Any
    clock: Any
    worker_loop: int


# The object file for each architecture that this process has compiled for.
_built: dict[str, bytes] = {}
# Once loaded, it stays mapped for the life of the process.
_loaded: list[Library] = []


def _name(machine: str) -> str:
    """The cache also has it under this name, which can be known without writing its IR."""
    return cache.object_name(f"library for {machine}")


def add_library(builds: Builds, machine: str) -> int | None:
    """Have the library built beside a model's kernels, unless it exists. Gives its number in `builds`."""
    if built := _built.get(machine) or cache.read_object(_name(machine)):
        _built[machine] = built
        return None
    from weldnn.backends.cpu.library.interpreter import write_library

    return builds.add(write_library(machine))


def keep_library(built: bytes | None, machine: str) -> bytes:
    """The library's object file: the one just `built`, or else the one that `add_library` found."""
    if built:
        _built[machine] = built
    if not cache.read_object(_name(machine)):
        cache.write_object(_name(machine), _built[machine])
    return _built[machine]


def load_library(built: memoryview) -> Library:
    """All models share the library of the first that is loaded."""
    if not _loaded:
        image, (offsets,) = link([bytes(built)])
        code = platform.Code(image)
        # Workers still run it while Python frees its modules at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        call, clock, worker = (code.address + offsets[name] for name in ("call", "clock", "worker"))
        _loaded.append(Library(code, _CALL(call), _CLOCK(clock), worker))
    return _loaded[0]

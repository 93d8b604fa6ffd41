"""Runs a compiled program. This is all of the CPU backend that a warm start loads."""

from __future__ import annotations

import ctypes
import time

import numpy as np

from weldnn.backends.base import Artifact, Executable
from weldnn.backends.cpu.frame import Context
from weldnn.backends.cpu.threads import shared_pool
from weldnn.errors import DeviceError, InputError
from weldnn.module import formulas
from weldnn.runtime import platform

# Calls through this type release the GIL.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.py_object)


class _Workspace:
    """The context and the memory of one run at a time."""

    __slots__ = ("address", "memory", "sizes", "words")

    def __init__(self, words: np.ndarray) -> None:
        self.words = words
        self.address = ctypes.c_void_p(words.ctypes.data)
        self.memory = np.empty(0, np.uint8)
        self.sizes: tuple[int, ...] | None = None


class CpuExecutable(Executable):
    def __init__(self, artifact: Artifact) -> None:
        self._description = description = artifact.description
        self._constants = np.frombuffer(artifact.blobs["constants"], np.uint8)
        self._code = platform.Code(artifact.blobs["code"])
        entries = description["entries"]
        self._call = _ENTRY(self._code.address + entries["call"])
        self._pool = shared_pool(self._code, entries["worker"]) if "worker" in entries else None
        # Popping and appending are atomic, so each thread that calls gets a workspace of its own.
        self._idle: list[_Workspace] = []

    def _new_workspace(self) -> _Workspace:
        description = self._description
        # A cache line of room on each side keeps other data out of the lines that every thread reads.
        words = np.zeros(
            Context.ARGUMENTS + description["arguments"] + len(description["sizes"]["results"]) + 16, np.int64
        )[8:]
        words[Context.CONSTANTS] = self._constants.ctypes.data
        words[Context.POOL] = self._pool.address if self._pool else 0
        words[Context.LAST] = description["kernels"]
        words[Context.TUPLE_ITEMS], words[Context.ARRAY_DATA] = (
            tuple.__basicsize__ // 8,
            object.__basicsize__ // 8,
        )
        return _Workspace(words)

    def _resize(self, workspace: _Workspace, sizes: tuple[int, ...]) -> None:
        *values, needed = formulas.evaluate(self._description["sizes"], sizes)
        workspace.sizes = None
        if needed > workspace.memory.size:
            # Room to grow, since fresh pages are slow to touch and untouched ones cost nothing.
            room = needed + needed // 2 if sizes else needed
            try:
                workspace.memory = np.frombuffer(platform.allocate(room), np.uint8)
            except (OSError, OverflowError) as error:
                raise DeviceError(
                    f"out of memory: the model needs {needed} bytes for its activations"
                ) from error
            workspace.words[Context.WORKSPACE] = workspace.memory.ctypes.data
        workspace.words[Context.ARGUMENTS + self._description["arguments"] :][: len(values)] = values
        workspace.sizes = sizes

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        if workspace.sizes != sizes:
            self._resize(workspace, sizes)
        failed = self._call(workspace.address, arrays)
        self._idle.append(workspace)
        if failed:
            raise InputError("an index in the data is out of range")

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        self.run(arrays, sizes)
        workspace = self._idle.pop() if self._idle else self._new_workspace()
        if workspace.sizes != sizes:
            self._resize(workspace, sizes)
        seconds = []
        # The empty range before the first kernel measures the call itself.
        for kernel in range(-2, self._description["kernels"]):
            workspace.words[Context.FIRST], workspace.words[Context.LAST] = kernel, kernel + 1
            start = time.perf_counter()
            self._call(workspace.address, arrays)
            seconds.append(time.perf_counter() - start)
        workspace.words[Context.FIRST] = 0
        self._idle.append(workspace)
        return [max(elapsed - seconds[1], 0.0) for elapsed in seconds[2:]]

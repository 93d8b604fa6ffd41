"""Runs a compiled CPU artifact. A warm start imports this, so it loads nothing of the compiler."""

from __future__ import annotations

import ctypes
import time

import msgspec
import numpy as np

from weldnn.backends.base import Artifact, Executable
from weldnn.backends.cpu.library.loading import load_library
from weldnn.errors import DeviceError, InputError
from weldnn.module.bytecode import NativePlan, Register, Status
from weldnn.runtime import platform
from weldnn.runtime.pool import MOST_THREADS, shared_pool

# A workspace with more unused bytes than this, and three times as many as it uses, is made smaller.
_SPARE_BYTES = 32 << 20
_CACHE_LINE_WORDS = 8


class _Workspace:
    """The registers and the memory of one run at a time."""

    __slots__ = ("address", "memory", "registers", "sizes")

    def __init__(self, initial: np.ndarray) -> None:
        # A spare line on each side keeps other data out of the lines that every thread reads.
        self.registers = np.pad(initial, _CACHE_LINE_WORDS)[_CACHE_LINE_WORDS:-_CACHE_LINE_WORDS]
        self.address = ctypes.c_void_p(platform.address_of(self.registers))
        self.memory = memoryview(b"")
        self.sizes: tuple[int, ...] | None = None


class CpuExecutable(Executable):
    def __init__(self, artifact: Artifact, threads: int) -> None:
        self._plan = plan = msgspec.convert(artifact.description, NativePlan)
        self._blobs = blobs = artifact.blobs
        self._code = platform.Code(blobs["code"])
        library = load_library()
        self._call, self._clock, self._pool = library.call, library.clock, shared_pool(library.worker_loop)
        values = {
            Register.CODE: self._code.address,
            Register.INSTRUCTIONS: platform.address_of(blobs["instructions"]),
            Register.POOL: self._pool.address,
            Register.THREADS: min(threads, MOST_THREADS),
            Register.TUPLE_ITEMS: tuple.__basicsize__ // 8,
            Register.ARRAY_DATA: object.__basicsize__ // 8,
            Register.ARGUMENT_COUNT: plan.arguments,
        }
        values |= {register: platform.address_of(blobs[name]) for name, register in plan.constants.items()}
        self._initial = np.zeros(plan.registers, np.int64)
        self._initial[list(values)] = list(values.values())
        # Popping and appending are atomic, so each thread that calls gets a workspace of its own.
        self._idle: list[_Workspace] = []
        # How many small requests in a row make a large workspace go, and how many there have been.
        self._patience, self._small_requests = 1, 0

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._initial)
        if workspace.sizes != sizes:
            self._restart(workspace, sizes)
        while status := self._call(workspace.address, arrays):
            self._answer(workspace, status)
        self._idle.append(workspace)

    def _restart(self, workspace: _Workspace, sizes: tuple[int, ...]) -> None:
        first = Register.ARGUMENTS + self._plan.arguments
        workspace.registers[first : first + len(sizes)] = sizes
        workspace.registers[Register.NEXT] = 0
        workspace.sizes = sizes

    def _answer(self, workspace: _Workspace, status: int) -> None:
        """Give a plan what it has stopped for. After an error, its workspace is not used again."""
        if status == Status.NEEDS_WORKSPACE:
            self._fit_memory(workspace)
        elif status == Status.NEEDS_WORKERS:
            self._pool.start_workers(int(workspace.registers[Register.WORKERS]))
        else:
            raise InputError("an index in the data is out of range")

    def _fit_memory(self, workspace: _Workspace) -> None:
        needed = int(workspace.registers[Register.WORKSPACE_BYTES])
        spare = len(workspace.memory) - needed
        is_wasteful = spare > max(_SPARE_BYTES, 3 * needed)
        self._small_requests = self._small_requests + 1 if is_wasteful else 0
        if self._small_requests >= self._patience:
            # Where large requests keep coming back, fresh pages for each would slow them down.
            self._patience, self._small_requests = 4 * self._patience, 0
            self._idle.clear()
        elif spare >= 0:
            if is_wasteful:
                # The next run must come here again, to be counted.
                workspace.sizes = None
            return
        workspace.memory = memoryview(b"")
        try:
            # Room to grow, since fresh pages are slow to touch and untouched ones cost nothing.
            workspace.memory = platform.allocate(needed + needed // 2 if workspace.sizes else needed)
        except (OSError, OverflowError) as error:
            raise DeviceError(f"out of memory: the model needs {needed} bytes for its activations") from error
        workspace.registers[Register.WORKSPACE] = platform.address_of(workspace.memory)

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        self.run(arrays, sizes)
        workspace = self._idle.pop() if self._idle else _Workspace(self._initial)
        self._restart(workspace, sizes)
        # For each kernel, its clock ticks and its calls.
        counts = np.zeros((self._plan.kernels, 2), np.int64)
        workspace.registers[Register.PROFILE] = platform.address_of(counts)
        start, first_tick = time.perf_counter(), self._clock()
        while status := self._call(workspace.address, arrays):
            self._answer(workspace, status)
        tick_seconds = (time.perf_counter() - start) / max(self._clock() - first_tick, 1)
        workspace.registers[Register.PROFILE] = 0
        self._idle.append(workspace)
        return [ticks * tick_seconds for ticks, _ in counts.tolist()]

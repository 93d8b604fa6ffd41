"""A compiled graph on a device: its modules, constants and buffers, bound once for each shape."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from weldnn.backends.base import Artifact, Executable
from weldnn.backends.gpu.driver import DeviceMemory, Driver, Launch, Replay, Transfer
from weldnn.errors import DeviceError, InputError
from weldnn.module import formulas
from weldnn.runtime import platform

_BOUND_SHAPES = 16
_live: weakref.WeakSet[GpuExecutable] = weakref.WeakSet()


def _abandon_all() -> None:
    """A forked child must never free what its parent holds on a device: the driver's threads are gone."""
    for executable in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(executable))))


os.register_at_fork(after_in_child=_abandon_all)


class Binding(NamedTuple):
    """A run at one shape. The transfers are the inputs, the outputs, and the flag if a kernel can set it."""

    # Each with the number of its report.
    launches: list[tuple[int, Launch]]
    transfers: list[Transfer]
    replay: Replay


class GpuExecutable(Executable):
    """Runs take turns, as they share the blocks of device memory. Block 0 is the bad-index flag."""

    def __init__(self, driver: Driver, artifact: Artifact, threads: int) -> None:
        self._driver, self._threads = driver, threads
        self._description = description = artifact.description
        self._inputs: int = description["inputs"]
        self._flag: int = self._inputs + description["outputs"]
        self._lock = platform.Lock()
        self._blocks: dict[int, DeviceMemory] = {}
        # The most recently used last.
        self._bindings: dict[tuple[int, ...], Binding] = {}
        self._is_closed = False
        self._launcher = bytes(artifact.blobs["launcher"])
        _live.add(self)
        with driver.active():
            blobs = artifact.blobs
            self._modules = [
                driver.load_module(blobs[f"module_{number}"]) for number in range(description["modules"])
            ]
            self._constants = [
                driver.constant(np.frombuffer(blobs[f"constants_{number}"], np.uint8), image)
                for number, image in enumerate(description["images"])
            ]
            self._clear_flag()
            if not description["symbols"]:
                # Drivers put off allocating and compiling until the first use or two.
                zeros = [np.zeros(size, np.uint8) for _, _, size in self._bind(()).transfers[: self._flag]]
                for _ in range(2):
                    with contextlib.suppress(InputError):
                        self._exchange(self._bind(()), zeros)

    def _clear_flag(self) -> None:
        self._bindings.clear()
        self._blocks[0] = self._driver.filled(np.zeros(4, np.uint8))

    def _bind(self, sizes: tuple[int, ...]) -> Binding:
        binding = self._bindings.pop(sizes) if sizes in self._bindings else self._new_binding(sizes)
        self._bindings[sizes] = binding
        if len(self._bindings) > _BOUND_SHAPES:
            del self._bindings[next(iter(self._bindings))]
        return binding

    def _new_binding(self, sizes: tuple[int, ...]) -> Binding:
        if self._is_closed:
            raise DeviceError("the model is closed")
        description, blocks = self._description, self._blocks
        values = formulas.evaluate(description["formulas"], sizes)
        for number, need in enumerate(values[place] for place in description["blocks"]):
            if number not in blocks or blocks[number].size < need:
                self._bindings.clear()
                # Room to spare, so that slowly growing shapes do not allocate on every run.
                room = need // 4 if blocks.pop(number, None) else 0
                blocks[number] = self._driver.allocate(max(need + room, 1))
        pools: dict[str, Any] = {"block": blocks, "constants": self._constants}
        kernels = [kernel for kernel in description["kernels"] if values[kernel["work_groups"]] > 0]
        launches = [
            Launch(
                self._modules[kernel["module"]],
                kernel["name"],
                values[kernel["work_groups"]],
                kernel["threads"],
                [pools[kind][number] for kind, number in kernel["pools"]],
                [values[place] for place in kernel["values"]],
            )
            for kernel in kernels
        ]
        transfers = [
            Transfer(blocks[number], values[start], values[size])
            for number, start, size in description["transfers"]
        ]
        replay = self._driver.record(
            self._launcher, transfers[: self._inputs], launches, transfers[self._inputs :]
        )
        return Binding(
            [(kernel["report"], launch) for kernel, launch in zip(kernels, launches)], transfers, replay
        )

    def _check_flags(self, flags: list[np.ndarray]) -> None:
        """There is one flag if any kernel tests indices, and else none."""
        if flags and flags[0][0]:
            self._clear_flag()
            raise InputError("an index in the data is out of range")

    def _exchange(self, binding: Binding, arguments: list[np.ndarray]) -> None:
        flags = [np.zeros(4, np.uint8) for _ in binding.transfers[self._flag :]]
        binding.replay(arguments[: self._inputs], arguments[self._inputs :] + flags, self._threads)
        self._check_flags(flags)

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        with self._lock, self._driver.active():
            self._settle()
            self._exchange(self._bind(sizes), [array.reshape(-1).view(np.uint8) for array in arrays])

    def _settle(self) -> None:
        """Wait for runs that returned before they had ended, where a driver has those."""

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        self.run(arrays, sizes)
        seconds = [0.0] * self._description["reports"]
        with self._lock, self._driver.active():
            self._settle()
            launches = self._bind(sizes).launches
            for (report, _), taken in zip(launches, self._driver.time([launch for _, launch in launches])):
                seconds[report] += taken
        return seconds

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._bindings, self._modules, self._constants, self._blocks = {}, [], [], {}

"""A compiled graph on a device: its modules, constants and buffers, bound once for each shape."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from typing import Any

import numpy as np

from weldnn import formulas, system
from weldnn.backends.base import Artifact, Executable
from weldnn.backends.gpu.driver import Driver, Launch, Memory, Replay, Transfer
from weldnn.errors import DeviceError, InputError

_live: weakref.WeakSet[GpuExecutable] = weakref.WeakSet()


def _abandon_all() -> None:
    """A forked child must never free what its parent holds on a device: the driver's threads are gone."""
    for executable in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(executable))))


os.register_at_fork(after_in_child=_abandon_all)


class GpuExecutable(Executable):
    """Its transfers are the inputs, the outputs, and then the bad-index flag, if any kernel can set that."""

    def __init__(self, driver: Driver, artifact: Artifact, threads: int) -> None:
        self._driver, self._threads = driver, threads
        self._description = description = artifact.description
        self._inputs: int = description["inputs"]
        self._flag: int = self._inputs + description["outputs"]
        self._lock = system.Lock()
        self._blocks: dict[int, Memory] = {}
        self._sizes: tuple[int, ...] | None = None
        self._launches: list[tuple[int, Launch]] = []
        self._transfers: list[Transfer] = []
        self._replay: Replay | None = None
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
                # Drivers put off allocating and compiling until the first use or two, which should not be a run.
                self._bind(())
                zeros = [np.zeros(transfer.size, np.uint8) for transfer in self._transfers[: self._flag]]
                for _ in range(2):
                    with contextlib.suppress(InputError):
                        self._exchange(zeros)
                    self._bind(())

    def _clear_flag(self) -> None:
        self._blocks[0] = self._driver.filled(np.zeros(4, np.uint8))
        self._sizes = None

    def _bind(self, sizes: tuple[int, ...]) -> None:
        if self._is_closed:
            raise DeviceError("the model is closed")
        if sizes == self._sizes:
            return
        description, blocks = self._description, self._blocks
        self._sizes, self._launches, self._transfers, self._replay = None, [], [], None
        values = formulas.evaluate(description["formulas"], sizes)
        for number, need in enumerate(values[place] for place in description["blocks"]):
            if number not in blocks or blocks[number].size < need:
                # Room to spare, so that slowly growing shapes do not allocate on every run.
                room = need // 4 if blocks.pop(number, None) else 0
                blocks[number] = self._driver.allocate(max(need + room, 1))
        pools: dict[str, Any] = {"block": blocks, "constants": self._constants}
        for kernel in description["kernels"]:
            if work_groups := values[kernel["work_groups"]]:
                launch = Launch(
                    self._modules[kernel["module"]],
                    kernel["name"],
                    work_groups,
                    kernel["threads"],
                    [pools[kind][number] for kind, number in kernel["pools"]],
                    [values[place] for place in kernel["values"]],
                )
                self._launches.append((kernel["report"], launch))
        self._transfers = [
            Transfer(blocks[number], values[start], values[size])
            for number, start, size in description["transfers"]
        ]
        self._sizes = sizes

    def _recorded(self) -> Replay:
        if self._replay is None:
            uploads, downloads = self._transfers[: self._inputs], self._transfers[self._inputs :]
            launches = [launch for _, launch in self._launches]
            self._replay = self._driver.record(self._launcher, uploads, launches, downloads)
        return self._replay

    def _check_flags(self, flags: list[np.ndarray]) -> None:
        """There is one flag if any kernel tests indices, and else none."""
        if flags and flags[0][0]:
            self._clear_flag()
            raise InputError("an index in the data is out of range")

    def _exchange(self, arguments: list[np.ndarray]) -> None:
        flags = [np.zeros(4, np.uint8) for _ in self._transfers[self._flag :]]
        self._recorded()(arguments[: self._inputs], arguments[self._inputs :] + flags, self._threads)
        self._check_flags(flags)

    def run(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
        with self._lock, self._driver.active():
            self._bind(sizes)
            self._exchange([array.reshape(-1).view(np.uint8) for array in arrays])

    def profile(self, arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> list[float]:
        self.run(arrays, sizes)
        seconds = [0.0] * self._description["reports"]
        with self._lock, self._driver.active():
            self._bind(sizes)
            times = self._driver.time([launch for _, launch in self._launches])
            for (report, _), taken in zip(self._launches, times):
                seconds[report] += taken
        return seconds

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._sizes = True, None
            self._replay, self._launches, self._transfers = None, [], []
            self._modules, self._constants, self._blocks = [], [], {}

"""What OpenCL and CUDA each supply. A warm start imports this, so it loads nothing of the compiler."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weldnn.backends.gpu.target import GpuTarget
from weldnn.errors import DeviceError


@dataclass(eq=False)
class DeviceMemory:
    """A block of device memory, freed with its last reference."""

    handle: Any
    size: int
    # The pinned host memory that copies of its first bytes go through.
    staging: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))


class Launch(NamedTuple):
    """A kernel of a loaded module, with its arguments: pools of memory, and then 32-bit integers."""

    module: Any
    name: str
    work_groups: int
    threads: int
    pools: Sequence[DeviceMemory]
    values: Sequence[int]


class Transfer(NamedTuple):
    """Some bytes of a block, to or from the host."""

    memory: DeviceMemory
    start: int
    size: int


# Takes one array of bytes for each upload and each download, and the threads that may copy them.
Replay = Callable[[Sequence[np.ndarray], Sequence[np.ndarray], int], None]


class Driver(abc.ABC):
    """One device. Every call that touches it is made inside `active()`."""

    name: str
    version: str
    target: GpuTarget

    def __init__(self) -> None:
        self._process = os.getpid()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process forked, and its driver does not survive that: "
                'load the model after the fork only, or start workers with the "spawn" method'
            )

    @abc.abstractmethod
    def active(self) -> contextlib.AbstractContextManager[None]:
        """Inside, this thread may use the device, and the driver's failures are `DeviceError`s."""

    @abc.abstractmethod
    def build(self, source: str) -> bytes:
        """The device's binary for some kernels. Several threads may call this at once, outside `active()`."""

    def build_launcher(self) -> bytes:
        """Code for the host that `record` needs, which is cached with the kernels."""
        return b""

    @abc.abstractmethod
    def load_module(self, binary: memoryview | bytes) -> Any: ...

    @abc.abstractmethod
    def allocate(self, size: int) -> DeviceMemory: ...

    @abc.abstractmethod
    def constant(self, content: np.ndarray, image: bool = False) -> DeviceMemory:
        """Memory that holds these bytes, and that kernels only read."""

    def filled(self, content: np.ndarray) -> DeviceMemory:
        """Memory that starts with these bytes."""
        return self.constant(content)

    @abc.abstractmethod
    def pin(self, size: int) -> np.ndarray:
        """Bytes on the host, from which copies are several times as fast as from ordinary memory."""

    def stages(self, transfers: Sequence[Transfer]) -> list[np.ndarray]:
        """Pinned memory for each transfer. A block keeps its own, as pinning is slow."""
        for memory, start, size in sorted(transfers, key=lambda transfer: -transfer.start - transfer.size):
            if memory.staging.size < start + size:
                room = start + size if memory.staging.size else 0
                memory.staging = self.pin(start + size + room // 4)
        return [memory.staging[start : start + size] for memory, start, size in transfers]

    @abc.abstractmethod
    def read(self, memory: DeviceMemory) -> np.ndarray:
        """A copy of the bytes."""

    @abc.abstractmethod
    def record(
        self,
        launcher: bytes,
        uploads: Sequence[Transfer],
        launches: Sequence[Launch],
        downloads: Sequence[Transfer],
    ) -> Replay:
        """Prepare copies and kernels to be run many times, by one thread at a time."""

    @abc.abstractmethod
    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Run each kernel a few times, in order, and give the seconds that it takes on the device."""

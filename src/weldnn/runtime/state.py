"""What a stateful model carries from run to run. Its hidden inputs and outputs come last in its programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from weldnn import system

Execute = Callable[[tuple[np.ndarray, ...], tuple[int, ...]], None]
# A program's initial values, which stand for their shapes and types, and the values now.
Snapshot = tuple[Sequence[np.ndarray], Sequence[np.ndarray]]


class KeptState:
    """Runs that use it hold `lock`, and so take turns. They replace the snapshot and never change it."""

    def __init__(self) -> None:
        self.lock = system.Lock()
        self.snapshot: Snapshot = ((), ())

    def restore(self, snapshot: Snapshot = ((), ())) -> None:
        with self.lock:
            self.snapshot = snapshot

    def values(self, first: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """For the program with these initial values."""
        owner, values = self.snapshot
        if first is owner:
            return values
        # A program for other inputs may need a state of another shape, which starts afresh.
        kinds = [[(array.shape, array.dtype) for array in arrays] for arrays in (first, values)]
        return values if kinds[0] == kinds[1] else first

    def hidden_in(self, execute: Execute, first: Sequence[np.ndarray], inputs: int) -> Execute:
        """`execute` as it would be without the state's arrays, for a model with this many visible inputs."""
        shapes, dtypes = [array.shape for array in first], [array.dtype for array in first]

        def run(arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
            after = [*map(np.empty, shapes, dtypes)]
            with self.lock:
                execute((*arrays[:inputs], *self.values(first), *arrays[inputs:], *after), sizes)
                self.snapshot = first, after

        return run

"""What a stateful model carries from run to run. Its hidden inputs and outputs come last in its programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from weldnn import system

Execute = Callable[[tuple[np.ndarray, ...], tuple[int, ...]], None]


class KeptState:
    """Runs that use it hold `lock`, and so take turns. `first` is always one program's initial values."""

    def __init__(self) -> None:
        self.lock = system.Lock()
        self._first: Sequence[np.ndarray] = ()
        self._values: Sequence[np.ndarray] = ()

    def reset(self) -> None:
        with self.lock:
            self._values = self._first

    def values(self, first: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if first is self._first:
            return self._values
        # A program for other inputs may need a state of another shape, which starts afresh.
        kinds = [[(array.shape, array.dtype) for array in arrays] for arrays in (first, self._first)]
        return self._values if kinds[0] == kinds[1] else first

    def keep(self, first: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> None:
        self._first, self._values = first, values

    def hidden_in(self, execute: Execute, first: Sequence[np.ndarray], inputs: int) -> Execute:
        """`execute` as it would be without the state's arrays, for a model with this many visible inputs."""

        def run(arrays: tuple[np.ndarray, ...], sizes: tuple[int, ...]) -> None:
            after = [*map(np.empty, shapes, dtypes)]
            with self.lock:
                execute((*arrays[:inputs], *self.values(first), *arrays[inputs:], *after), sizes)
                self._first, self._values = first, after

        shapes, dtypes = [array.shape for array in first], [array.dtype for array in first]
        return run

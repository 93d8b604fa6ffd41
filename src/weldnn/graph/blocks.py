"""Work on large arrays a block at a time, so that no temporary is as large as a layer's weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_BLOCK_ELEMENTS = 2**18


def blocks(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """The indices of small blocks that cover an array of this shape, in row-major order."""
    cuts, room = [], _BLOCK_ELEMENTS
    for size in reversed(shape):
        step = max(min(size, room), 1)
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
    return itertools.product(*reversed(cuts))


def all_elements(array: np.ndarray, test: Callable[[np.ndarray], Any]) -> bool:
    """`test(array).all()`, for an elementwise `test`."""
    return all(test(array[block]).all() for block in blocks(array.shape))

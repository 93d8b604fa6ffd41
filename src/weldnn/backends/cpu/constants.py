"""The constants that kernels read, and their places in an artifact's blobs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from weldnn.expr import DType
from weldnn.expr.arithmetic import Storage
from weldnn.module.artifact import LazyBlob, aligned, bytes_of

# Weights are packed and stored about this many bytes at a time.
PIECE_BYTES = 4 << 20
# A larger constant is a blob of its own, which the cache can share with the model's other programs.
_SMALL_BYTES = 4096


@dataclass(eq=False)
class Packed:
    """Constants that a schedule has laid out for itself. They are made only as they are stored.

    `pieces` holds on to arrays alone, and not to the graph, so that each layer's own weights can be freed.
    """

    dtype: DType
    size: int
    pieces: Callable[[], Iterable[np.ndarray]]

    @staticmethod
    def of(array: np.ndarray) -> Packed:
        return Packed(DType.of(array.dtype), array.size, functools.partial(_slices, array))


def is_constant(storage: Storage) -> bool:
    return isinstance(storage, Packed) or getattr(storage, "value", None) is not None


def _slices(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array in pieces, so that one with odd strides is not copied whole."""
    rows = np.atleast_1d(array)
    step = max(PIECE_BYTES // max(math.prod(rows.shape[1:]) * rows.itemsize, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


class ConstantPool:
    """Keeps constants in the order of first use, so that prefetching runs on into the next layer's."""

    def __init__(self) -> None:
        self._large: dict[str, LazyBlob] = {}
        self._small = bytearray()
        self._places: dict[Storage | bytes, tuple[str, int]] = {}

    def place(self, storage: Storage) -> tuple[str, int]:
        """The name of the blob that holds a constant, and the offset in it."""
        if storage not in self._places:
            packed = storage if isinstance(storage, Packed) else Packed.of(storage.value)  # type: ignore[attr-defined]
            blob = LazyBlob(packed.size * packed.dtype.size, packed.pieces)
            if blob.nbytes > _SMALL_BYTES:
                self._large[name := f"constant {len(self._large)}"] = blob
                self._places[storage] = name, 0
            else:
                content = bytes_of(blob)
                if content not in self._places:
                    self._places[content] = "small constants", len(self._small)
                    self._small += content.ljust(aligned(len(content)), b"\0")
                self._places[storage] = self._places[content]
        return self._places[storage]

    def blobs(self) -> dict[str, LazyBlob | memoryview]:
        return {"small constants": memoryview(self._small), **self._large}

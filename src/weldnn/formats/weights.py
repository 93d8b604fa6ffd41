"""Keeps each weight in memory once: it is read when a node first uses it, and rearranged without a copy."""

from __future__ import annotations

import math
import weakref

import numpy as np

from weldnn.formats.request import ModelBytes
from weldnn.graph import Graph, Shape, Tensor, TensorType
from weldnn.ops import movement


class ByteRange:
    """A part of a file that has not been read yet."""

    def __init__(self, data: ModelBytes = b"", start: int = 0, size: int = 0) -> None:
        self._data, self._start, self.size = data, start, size
        self._array: weakref.ref[np.ndarray] | None = None

    def read(self) -> np.ndarray:
        """As read-only uint8. All who read the range share one array, and the last of them frees it."""
        array = self._array() if self._array else None
        if array is None:
            array = self._load()
            self._array = weakref.ref(array)
        return array

    def _load(self) -> np.ndarray:
        return np.frombuffer(self._data[self._start : self._start + self.size], np.uint8)


def transpose(graph: Graph, source: Tensor, permutation: tuple[int, ...]) -> Tensor:
    """A constant gives a view, where constant folding would copy it."""
    if source.value is None or sorted(permutation) != list(range(source.rank)):
        return movement.transpose(graph, source, permutation)
    value = source.value.transpose(permutation)
    return Tensor(TensorType(value.shape, source.dtype), source.name, value)


def reshape(graph: Graph, source: Tensor, shape: Shape) -> Tensor:
    """A constant gives a view, if its strides allow one."""
    sizes = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    if source.value is None or sizes != shape or math.prod(sizes) != source.value.size:
        return movement.reshape(graph, source, shape)
    return Tensor(TensorType(sizes, source.dtype), source.name, source.value.reshape(sizes))

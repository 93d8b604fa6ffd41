"""The distinct slices of a tensor. Data decides how many there are, so this runs on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.expr import INT64
from weldnn.graph import Tensor, TensorType, replaced
from weldnn.ops.control import DataSized, data_size


@dataclass(frozen=True)
class Unique(DataSized):
    """Gives the distinct slices along `axis`, where each first occurs, which of them each slice of the input
    is, and how often each occurs. Unless they are sorted, they come in the order of their first occurrence.
    """

    axis: int
    is_sorted: bool

    def infer(self, source: Tensor) -> tuple[TensorType, ...]:
        count = data_size(self.size_name)
        lists = (TensorType((size,), INT64) for size in (count, source.shape[self.axis], count))
        return TensorType(replaced(source.shape, self.axis, count), source.dtype), *lists

    def run(self, source: np.ndarray) -> Sequence[np.ndarray]:
        # NumPy cannot sort rows of bfloat16.
        keys = source.astype(np.float32) if source.dtype.name == "bfloat16" else source
        _, firsts, inverse, counts = np.unique(keys, True, True, True, self.axis if source.ndim > 1 else None)
        order = np.arange(len(firsts)) if self.is_sorted else np.argsort(firsts)
        return (
            source.take(firsts[order], self.axis),
            firsts[order],
            np.argsort(order)[inverse.ravel()],
            counts[order],
        )

"""Operators that sort, or whose output's size depends on the data. They run on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.errors import InputError
from weldnn.expr import FLOAT32, INT32, INT64, Dim, DType
from weldnn.graph import Tensor, TensorType, known_sizes, replaced, require, same_size
from weldnn.ops.control import DataSized, data_size


def _count(count: Tensor, name: str) -> Dim:
    require(count.type.size == 1 and count.dtype.is_integer, f"the count is {count.type}, wanted one integer")
    known = known_sizes(count)
    return known[0] if known else data_size(name)


@dataclass(frozen=True)
class TopK(DataSized):
    """Inputs: data and a count. Gives the largest or smallest values on `axis`, sorted, and their positions.

    Among equal values the first wins.
    """

    axis: int
    largest: bool = True
    index_dtype: DType = INT64

    def infer(self, source: Tensor, count: Tensor) -> tuple[TensorType, ...]:
        require(0 <= self.axis < source.rank, f"axis is {self.axis}, wanted 0 to {source.rank - 1}")
        size, length = _count(count, self.size_name), source.shape[self.axis]
        require(size <= length, f"top-k is asked for more than its {length} elements")
        shape = replaced(source.shape, self.axis, size)
        return TensorType(shape, source.dtype), TensorType(shape, self.index_dtype)

    def run(self, source: np.ndarray, count: np.ndarray) -> Sequence[np.ndarray]:
        size, length = count.item(), source.shape[self.axis]
        if not 0 <= size <= length:
            raise InputError(f"top-k is asked for {size} elements of {length}")
        keys: np.ndarray = source
        if source.dtype.kind not in "iub":
            # A float's bits, as an integer in the same order. NaN ranks above infinity, and -0 equals 0.
            reals = source.astype(np.promote_types(source.dtype, np.float32), copy=False)
            bits = f"i{reals.itemsize}"
            sizes = np.minimum(np.abs(reals).view(bits), reals.dtype.type(np.inf).view(bits) + 1)
            keys = np.where(reals < 0, -sizes, sizes)
        order = np.argsort(~keys if self.largest else keys, self.axis, kind="stable")
        order = order.take(np.arange(size), self.axis)
        return np.take_along_axis(source, order, self.axis), order.astype(self.index_dtype.numpy)


class NonZero(DataSized):
    """The positions of the elements that are not zero, in row-major order: int64 [count, rank]."""

    def infer(self, source: Tensor) -> TensorType:
        return TensorType((data_size(self.size_name), source.rank), INT64)

    def run(self, source: np.ndarray) -> Sequence[np.ndarray]:
        return (np.ascontiguousarray(np.argwhere(source), np.int64),)


def suppress(
    corners: np.ndarray, scores: np.ndarray, limit: int, overlap: float, floor: float, sigma: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy non-maximum suppression of boxes [N, 4], each given by two opposite corners.

    Gives the positions and scores of at most `limit` boxes that score above `floor`, best first. A box goes
    when its intersection over union with a kept one exceeds `overlap`. With `sigma`, smaller overlaps lower
    its score.
    """
    left = np.flatnonzero(scores > floor)
    scores = scores[left].astype(np.float32)
    low = np.minimum(corners[left, :2], corners[left, 2:])
    high = np.maximum(corners[left, :2], corners[left, 2:])
    kept: list[int] = []
    kept_scores = []
    with np.errstate(all="ignore"):
        areas = np.prod(high - low, axis=1)
        while left.size and len(kept) < limit:
            best = np.argmax(scores)
            kept.append(left[best])
            kept_scores.append(scores[best])
            shared = np.maximum(np.minimum(high, high[best]) - np.maximum(low, low[best]), 0).prod(axis=1)
            ratios = np.where(shared > 0, shared / (areas + areas[best] - shared), 0)
            if sigma > 0:
                scores = scores * np.exp(np.float32(-0.5 / sigma) * ratios * ratios)
            stays = ~(ratios > overlap) & (scores > floor)
            stays[best] = False
            left, scores, low, high, areas = (values[stays] for values in (left, scores, low, high, areas))
    return np.array(kept, np.int64), np.array(kept_scores, np.float32)


def _check_boxes(boxes: Tensor, scores: Tensor, settings: Sequence[Tensor], ranks: tuple[int, int]) -> None:
    message = f"boxes {boxes.type} and scores {scores.type} do not fit: wanted four floats and a score a box"
    require((boxes.rank, scores.rank) == ranks and boxes.dtype is scores.dtype is FLOAT32, message)
    same_size(boxes.shape[-1], 4, message)
    same_size(boxes.shape[-2], scores.shape[-1], message)
    same_size(boxes.shape[0], scores.shape[0], message)
    for setting in settings:
        valid = setting.type.size == 1 and setting.dtype.is_float
        require(valid, f"a threshold is {setting.type}, wanted one float")


@dataclass(frozen=True)
class NonMaxSuppression(DataSized):
    """Inputs: boxes [B, N, 4], scores [B, classes, N], the most boxes a class, then two thresholds.

    The thresholds are for the overlap and the score. Gives int64 rows of (batch, class, box). A `centred` box
    is its centre and its size, not two corners.
    """

    centred: bool = False

    def infer(
        self, boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor
    ) -> TensorType:
        _check_boxes(boxes, scores, (overlap, floor), (3, 3))
        _count(limit, self.size_name)
        return TensorType((data_size(self.size_name), 3), INT64)

    def run(self, boxes: np.ndarray, scores: np.ndarray, *settings: np.ndarray) -> Sequence[np.ndarray]:
        if self.centred:
            # A box of negative size covers nothing.
            centres, halves = boxes[..., :2], np.maximum(boxes[..., 2:], 0) / 2
            boxes = np.concatenate([centres - halves, centres + halves], axis=-1)
        limit, overlap, floor = (setting.item() for setting in settings)
        rows = [
            (batch, category, box)
            for batch, category in np.argwhere((scores > floor).any(axis=-1))
            for box in suppress(boxes[batch], scores[batch, category], limit, overlap, floor)[0]
        ]
        return (np.array(rows, np.int64).reshape(-1, 3),)


class PaddedNonMaxSuppression(DataSized):
    """Inputs: boxes [N, 4], scores [N], the most boxes, the overlap and score thresholds, and maybe sigma.

    Gives int32 positions and their scores, both padded with zeros to the limit, and how many are real.
    """

    def infer(
        self, boxes: Tensor, scores: Tensor, limit: Tensor, *settings: Tensor
    ) -> tuple[TensorType, ...]:
        require(len(settings) in (2, 3), f"suppression has {len(settings)} thresholds, wanted 2 or 3")
        _check_boxes(boxes, scores, settings, (2, 1))
        shape = (_count(limit, self.size_name),)
        return TensorType(shape, INT32), TensorType(shape, FLOAT32), TensorType((), INT32)

    def run(self, boxes: np.ndarray, scores: np.ndarray, *settings: np.ndarray) -> Sequence[np.ndarray]:
        limit, overlap, *others = (setting.item() for setting in settings)
        if limit < 0:
            raise InputError(f"suppression is asked for {limit} boxes")
        # In this form a box that only reaches the threshold goes too.
        overlap = float(np.nextafter(np.float32(overlap), np.float32(-1)))
        kept, kept_scores = suppress(boxes, scores, limit, overlap, *others)
        widths = (0, limit - kept.size)
        positions = np.pad(kept.astype(np.int32), widths)
        return positions, np.pad(kept_scores, widths), np.array(kept.size, np.int32)

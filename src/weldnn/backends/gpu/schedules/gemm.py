"""Convolutions and matrix products as one problem: rows by columns, summed over taps and depth.

The sum is cut into chunks, which a thread loads at once: each a few neighbours in one tap's depth.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from weldnn.backends.gpu.schedules.base import Clamped, Task
from weldnn.codegen.wide import GpuConstant, word
from weldnn.expr import (
    BOOL,
    INT8,
    INT32,
    UINT8,
    Dim,
    Expr,
    as_expr,
    bitcast,
    cast,
    constant,
    element_count,
    guard,
    load,
    select,
)
from weldnn.expr.arithmetic import apply
from weldnn.graph import Index, Shape, Tensor, ceil_divide, flatten, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul, centred

# The high bit of each byte of a word. Flipping it makes unsigned bytes signed, and 128 smaller.
_SIGNS = 0x80808080


class WeightLayout(NamedTuple):
    """An order of the weights in which each load of a warp is contiguous.

    A block of columns is `threads` by `loads` by `pair`. A thread, or a pair of them, loads one column
    at a time, and `lanes` threads take neighbouring chunks of `step` elements. `as_words` keeps them raw.
    """

    step: int
    as_words: bool
    threads: int
    loads: int = 4
    pair: int = 1
    lanes: int = 1


class ImplicitGemm:
    """The anchor of a task's group. A convolution's groups, and a stack of matrices, are `batches`."""

    def __init__(self, task: Task, place: int = 0) -> None:
        self.task, self.group = task, task.groups[place]
        anchor = self.group.anchor
        assert isinstance(anchor.op, Convolution | MatMul)
        self.op = op = anchor.op
        self.source, self.weights = source, weights = anchor.inputs[:2]
        self.bias: Tensor | None = anchor.inputs[2] if len(anchor.inputs) > 2 else None
        self.read_source: Callable[[Index], Expr] = functools.partial(self.group.accessors.read, source)
        self.dtype = anchor.output.dtype.computed
        shape = anchor.output.shape
        self.taps: Shape = op.window.size if isinstance(op, Convolution) else ()
        self.tap_count = math.prod(map(int, self.taps))
        self._is_stack = isinstance(op, MatMul) and element_count(weights.shape[:-2]) != 1
        self._row_shape = shape[-2:-1] if self._is_stack else shape[:-1]
        self.rows = element_count(self._row_shape)
        if isinstance(op, Convolution):
            self.batches: Dim = op.groups
            self.columns: Dim = int(shape[-1]) // op.groups
            self.depth = weights.shape[-1]
        else:
            self.batches = element_count(shape[:-2]) if self._is_stack else 1
            self.columns, self.depth = shape[-1], source.shape[-1]
        self.is_packed = weights.value is not None and not self._is_stack
        # Whether four products at a time go through the device's dot product of signed bytes.
        self.uses_bytes = self.is_packed and {source.dtype, weights.dtype} <= {INT8, UINT8}
        self.uses_halves = source.dtype is weights.dtype and source.dtype.is_float and source.dtype.size == 2
        # TF32 is no coarser than the 16-bit weights that the user asked for, and keeps float32's range.
        self.uses_tf32 = (
            task.target.reduces_precision
            and self.is_packed
            and (source.dtype.size, weights.dtype.size) == (4, 2)
            and source.dtype.is_float
        )
        self._shift: np.ndarray
        self._shift, self.needs_row_sums = self._weight_shift() if self.uses_bytes else (np.zeros(0), False)
        # The sizes that costs are reckoned for.
        self.typical_rows, self.typical_columns, self.typical_batches, self.typical_depth = (
            max(task.typical(size), 1) for size in (self.rows, self.columns, self.batches, self.depth)
        )
        self.epilogue_cost = 4 + 6 * len(self.group.epilogue)

    def step(self, smallest: int = 4) -> int:
        """The elements of a chunk: 16 bytes of them where that divides the depth."""
        widest = 16 // max(self.source.dtype.size, 1 if self.uses_bytes else 2)
        return next(
            (step for step in (16, 8) if smallest < step <= widest and self.depth % step == 0), smallest
        )

    def position(self, batch: Expr, row: Expr) -> Index:
        """The output's index for a row, without its last axis."""
        leading = unflatten(batch, self.group.anchor.output.shape[:-2]) if self._is_stack else ()
        return (*leading, *unflatten(row, self._row_shape))

    def channel(self, batch: Expr, column: Expr) -> Expr:
        return column if self._is_stack else batch * self.columns + column

    def chunk_shape(self, step: int) -> Shape:
        return (*self.taps, ceil_divide(self.depth, step))

    # The two operands. Each gives one chunk: as values to multiply, or as words of raw elements.

    def left(self, batch: Expr, position: Index, chunk: Clamped, layout: WeightLayout) -> list[Expr]:
        step, as_words = layout[:2]
        *tap, part = unflatten(chunk.position, self.chunk_shape(step))
        source, op = self.source, self.op
        inside = constant(True, BOOL)
        if isinstance(op, Convolution):
            pixel, inside = op.source_pixel(position[1:], tap, source.shape[1:-1])
            index, first = (position[0], *pixel), batch * self.depth
        else:
            index, first = _broadcast(position, source.shape[:-1]), constant(0)
        depths = [part * step + offset for offset in range(step)]
        raw = [
            guard(inside, self.read_source((*index, first + depth)), op.input_zero_point) for depth in depths
        ]
        if self.uses_bytes:
            flips = source.dtype is UINT8
            words = _words(
                [guard(depth < self.depth, value, 128 * flips) for depth, value in zip(depths, raw)]
            )
            return [select(chunk.is_inside, value ^ _SIGNS * flips, 0) for value in words]
        raw = [
            guard(chunk.is_inside & (depth < self.depth), value, op.input_zero_point)
            for depth, value in zip(depths, raw)
        ]
        if as_words and self.uses_tf32:
            return [
                constant(0, INT32) if value == 0 else apply("round_to_tf32", INT32, value) for value in raw
            ]
        return _words(raw) if as_words else [cast(value, self.dtype) - op.input_zero_point for value in raw]

    def right(self, batch: Expr, column: Expr, chunk: Clamped, layout: WeightLayout) -> list[Expr]:
        step, as_words, threads, loads, pair, lanes = layout
        if self.is_packed:
            packed = self.packed_weights(layout)
            block, thread, turn, side = unflatten(column, (packed.value.shape[1], threads, loads, pair))
            index = (batch, block, turn, chunk.position // lanes, thread, side, chunk.position % lanes, 0)
            start = flatten(index, packed.value.shape)
            raw = [load(packed, start + offset) for offset in range(step)]
        else:
            *tap, part = unflatten(chunk.position, self.chunk_shape(step))
            depths = [part * step + offset for offset in range(step)]
            raw = [
                guard(chunk.is_inside & (depth < self.depth), self._weight(batch, column, tap, depth), 0)
                for depth in depths
            ]
        if as_words:
            return _words([cast(value, self.dtype) for value in raw] if self.uses_tf32 else raw)
        return [
            centred(value, self.op.weight_zero_points, self.channel(batch, column), self.dtype)
            for value in raw
        ]

    def _weight(self, batch: Expr, column: Expr, tap: Sequence[Expr], depth: Expr) -> Expr:
        if isinstance(self.op, Convolution):
            index = (self.channel(batch, column), *tap, depth)
        else:
            index = (
                *_broadcast(self.position(batch, constant(0))[:-1], self.weights.shape[:-2]),
                depth,
                column,
            )
        return self.group.accessors.read(self.weights, index)

    # Constants, prepared once.

    def matrix(self) -> np.ndarray:
        """The weights as [output channel, tap, depth]."""
        value = self.weights.value
        assert value is not None
        value = value if isinstance(self.op, Convolution) else value.reshape(value.shape[-2:]).T
        return value.reshape(len(value), self.tap_count, int(self.depth))

    def _zero_points(self) -> np.ndarray:
        return np.broadcast_to(self.op.weight_zero_points, len(self.matrix()))

    def _weight_shift(self) -> tuple[np.ndarray, bool]:
        """What comes off each channel's weights to make signed bytes, and whether a zero point is left."""
        matrix, zero_points = self.matrix(), self._zero_points()
        fits = (matrix.min((1, 2)) - zero_points >= INT8.low) & (
            matrix.max((1, 2)) - zero_points <= INT8.high
        )
        return np.where(fits, zero_points, self.weights.dtype.low + 128), not fits.all()

    def packed_weights(self, layout: WeightLayout) -> GpuConstant:
        step, _, threads, loads, pair, lanes = layout

        def pack() -> np.ndarray:
            matrix = self.matrix()
            if self.uses_bytes:
                matrix = (matrix - self._shift[:, None, None].astype(np.int16)).astype(np.int8)
            batches, columns, depth = int(self.batches), int(self.columns), int(self.depth)
            chunked = np.pad(matrix, [(0, 0), (0, 0), (0, -depth % step)]).reshape(batches, columns, -1)
            padding = [
                (0, 0),
                (0, -columns % (threads * loads * pair)),
                (0, -chunked.shape[2] % (lanes * step)),
            ]
            padded = np.pad(chunked, padding)
            shape = (batches, -1, threads, loads, pair, padded.shape[2] // (lanes * step), lanes, step)
            return padded.reshape(shape).transpose(0, 1, 3, 5, 2, 4, 6, 7)

        dtype = INT8 if self.uses_bytes else self.weights.dtype
        key = (
            self.weights,
            type(self.op),
            self.batches,
            self.op.weight_zero_points,
            dtype,
            self.uses_bytes,
            layout,
        )
        return self.task.packed(key, dtype, pack, image=step * dtype.size == 16)

    def residual_zero_point(self, channel: Expr) -> Expr:
        """What is left of a channel's zero point. That many row sums come off the result."""
        residuals = self._zero_points() - self._shift
        if np.ptp(residuals) == 0:
            return constant(residuals[0], INT32)
        return load(self.task.packed((self.group, "residuals"), INT32, lambda: residuals), channel)

    def finish(self, total: Expr, channel: Expr) -> Expr:
        """The anchor's value, from the sum over all chunks."""
        bias = self.bias
        if self.uses_bytes:
            known = bias.value if bias is not None and bias.value is not None else 0

            def offsets() -> np.ndarray:
                matrix, zero_point = (
                    self.matrix(),
                    self.op.input_zero_point - 128 * (self.source.dtype is UINT8),
                )
                sums = matrix.sum((1, 2), np.int64) - self._zero_points() * matrix[0].size
                return (known - zero_point * sums).astype(np.int32)

            total += load(self.task.packed((self.group, "offsets"), INT32, offsets), channel)
            if bias is None or bias.value is not None:
                return total
        return (
            total if bias is None else total + cast(self.group.accessors.read(bias, (channel,)), self.dtype)
        )


def _broadcast(index: Sequence[Expr], shape: Shape) -> Index:
    return tuple(as_expr(0) if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :]))


def _words(elements: Sequence[Expr]) -> list[Expr]:
    count = 4 // elements[0].dtype.size
    if count == 1:
        return [bitcast(element, INT32) for element in elements]
    return [word(elements[start : start + count]) for start in range(0, len(elements), count)]

"""What every device needs to know of a convolution or matmul: its weights, zero points and bias.

A quantised layer sums `(x - input_zero_point) * (w - weight_zero_point)`. Dot-product instructions multiply
plain bytes, so the zero points are moved out of the inner loop:

    accumulator = start[channel]                  # the bias, less input_zero_point * the sum of the weights
    accumulator += sum(x * stored_weight)         # the inner loop
    accumulator -= residual[channel] * sum(x)     # only where the weights need nine bits

The requantisation that follows is an ordinary elementwise operator in the kernel's epilogue.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from weldnn.expr import INT8, Dim
from weldnn.graph import Node, Tensor
from weldnn.graph.blocks import blocks
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul


class Contraction:
    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, Convolution | MatMul)
        self.node = node
        self.op: Convolution | MatMul = node.op
        self.source, self.weights = node.inputs[:2]
        self.bias: Tensor | None = node.inputs[2] if len(node.inputs) > 2 else None
        self.channels: Dim = node.output.shape[-1]
        # The input channels that one output reads under each tap of the window. A matmul has one tap.
        self.depth: Dim = (self.weights if isinstance(node.op, Convolution) else self.source).shape[-1]
        self.taps = math.prod(node.op.window.size) if isinstance(node.op, Convolution) else 1
        # Whether each matrix of a batch has weights of its own, as in attention.
        self.is_batched = isinstance(node.op, MatMul) and any(size != 1 for size in self.weights.shape[:-2])
        # Whether the weights can be packed while compiling. All that follows needs this.
        self.has_constant_weights = self.weights.value is not None and not self.is_batched

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        """The weights as the graph holds them, as [output channel, tap, depth]."""
        values = self.weights.value
        assert values is not None
        if isinstance(self.op, MatMul):
            return values.reshape(values.shape[-2:]).T[:, None]
        return values.reshape(len(values), self.taps, -1)

    @functools.cached_property
    def zero_points(self) -> np.ndarray:
        """Of the weights, for each output channel."""
        return np.broadcast_to(self.op.weight_zero_points, len(self.matrix))

    @functools.cached_property
    def weight_range(self) -> tuple[int, int]:
        """The least and the largest integer weight, less its zero point."""
        low, high = self.matrix.min((1, 2)) - self.zero_points, self.matrix.max((1, 2)) - self.zero_points
        return int(low.min()), int(high.max())

    @functools.cached_property
    def nine_bit_channels(self) -> np.ndarray:
        """For each channel: whether its 8-bit weights, less their zero point, no longer fit a signed byte."""
        if self.weights.dtype is INT8 and not any(self.op.weight_zero_points):
            return np.zeros(len(self.matrix), bool)
        low, high = self.matrix.min((1, 2)) - self.zero_points, self.matrix.max((1, 2)) - self.zero_points
        return (low < INT8.low) | (high > INT8.high)

    @functools.cached_property
    def needs_nine_bits(self) -> bool:
        return bool(self.nine_bit_channels.any())

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        """The part of each channel's zero point that `byte_weights` has not taken off."""
        middle = self.weights.dtype.low - INT8.low
        return self.zero_points - middle if self.needs_nine_bits else np.zeros_like(self.zero_points)

    def centred_weights(self, channels: slice = slice(None)) -> np.ndarray:
        """Rows of `matrix` less their zero points: floats as they are, and integers in a wide enough type."""
        rows = self.matrix[channels]
        if not any(self.op.weight_zero_points):
            return rows
        return rows - self.zero_points[channels, None, None].astype(f"i{2 * rows.itemsize}")

    def absolute_sums(self) -> np.ndarray:
        """For each channel, the sum of the sizes of its integer weights, less their zero point."""
        sums = np.zeros(len(self.matrix), np.int64)
        for channels, *rest in blocks(self.matrix.shape):
            zero_points = self.zero_points[channels, None, None].astype(np.int32)
            sums[channels] += abs(self.matrix[channels, *rest] - zero_points).sum((1, 2), np.int64)
        return sums

    def byte_weights(self, channels: slice = slice(None)) -> np.ndarray:
        """Rows of `matrix` as the signed bytes that dot-product instructions take."""
        taken_off = (self.zero_points - self.residuals)[channels, None, None]
        rows = self.matrix[channels]
        # Bytes wrap around, so the difference needs no wider type.
        return (rows.view(np.uint8) - taken_off.astype(np.uint8) if taken_off.any() else rows).view(np.int8)

    def without_graph(self) -> Contraction:
        """A copy that gives the weights, and keeps no other tensor of the graph alive."""
        copy = Contraction.__new__(Contraction)
        copy.op, copy.matrix, copy.zero_points = self.op, self.matrix, self.zero_points
        if not self.weights.dtype.is_float:
            copy.residuals = self.residuals
        return copy

    def accumulator_start(self, input_zero_point: int) -> np.ndarray:
        """For each channel: the bias if it is a constant, less what the input's zero point adds to the sum.

        `input_zero_point` is that of the activations as the instruction gets them, perhaps with another sign.
        An integer start may wrap around, as the accumulator wraps back.
        """
        known = self.bias.value if self.bias is not None else None
        start = np.zeros(len(self.matrix), self.node.output.dtype.computed.numpy)
        start += 0 if known is None else known.astype(start.dtype)
        if input_zero_point:
            sums = self.matrix.sum((1, 2), np.int64) - self.zero_points * self.matrix[0].size
            start -= (input_zero_point * sums).astype(start.dtype)
        return start

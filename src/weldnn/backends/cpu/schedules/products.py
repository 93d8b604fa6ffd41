"""How a convolution's or a matrix product's sum maps onto the dot step of an instruction set."""

from __future__ import annotations

import functools

import numpy as np

from weldnn.backends.cpu.isa import Dot, InstructionSet
from weldnn.backends.cpu.writer import Packed
from weldnn.expr import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Expr, cast, constant
from weldnn.graph import Node, Tensor, ceil_divide
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.matmul import MatMul
from weldnn.plan.groups import Group


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, Convolution) and node.op.groups > 1 and node.inputs[1].shape[-1] == 1


def has_packed_weights(node: Node) -> bool:
    weights = node.inputs[1]
    return weights.value is not None and (isinstance(node.op, Convolution) or weights.rank == 2)


def _by_channel(node: Node) -> np.ndarray:
    """The constant weights, with the output channel first."""
    values = node.inputs[1].value
    assert values is not None
    return values.T if isinstance(node.op, MatMul) else values


def _centred(node: Node) -> np.ndarray:
    assert isinstance(node.op, Convolution | MatMul)
    values = _by_channel(node)
    return values - np.array(node.op.weight_zero_points, np.int16).reshape((-1,) + (1,) * (values.ndim - 1))


def refusal(node: Node) -> str | None:
    """Why the dot step cannot compute this node's sum, or None if it can."""
    if not isinstance(node.op, Convolution | MatMul) or isinstance(node.op, TransposedConvolution):
        return "it is not a convolution or a matrix product"
    source, weights = node.inputs[:2]
    if 0 in source.shape or 0 in weights.shape:
        return "it is empty"
    if source.dtype.is_float:
        return None
    if source.dtype not in (UINT8, INT8, INT16) or weights.dtype.size > 1:
        return f"no dot step multiplies {source.dtype} by {weights.dtype}"
    if source.dtype is INT16:
        if not has_packed_weights(node) or node.op.input_zero_point:
            return "16-bit data needs constant weights and no zero point"
        if np.abs(_centred(node)).reshape(node.output.shape[-1], -1).sum(1).max() >= 2**16:
            return "its sums may not fit 32 bits"
    return None


class Product:
    """One anchor's arithmetic. Zero points and a constant bias are folded into where each total starts."""

    def __init__(self, group: Group, isa: InstructionSet) -> None:
        self.group = group
        self.isa = isa
        node = group.anchor
        assert isinstance(node.op, Convolution | MatMul)
        self.node: Node = node
        self.op: Convolution | MatMul = node.op
        self.source = node.inputs[0]
        self.channels = node.output.shape[-1]
        self.is_packed = has_packed_weights(node)
        self.dot = self._choose_dot()
        # What is added to each stored activation to give the dot's kind, and what padding then reads as.
        self.shift = 0
        if self.dot.activation.size == 1:
            self.shift = self.dot.activation.low - self.source.dtype.low
        elif not self.is_packed:
            self.shift = -node.op.input_zero_point
        self.zero_point = node.op.input_zero_point + self.shift
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        folds = (
            bias is not None
            and bias.value is not None
            and bias.dtype.computed is self.dot.total
            and self.is_packed
        )
        self._folded_bias: Tensor | None = bias if folds else None
        self._late_bias: Tensor | None = None if folds else bias

    @property
    def convolution(self) -> Convolution:
        assert isinstance(self.op, Convolution)
        return self.op

    def _choose_dot(self) -> Dot:
        isa, weights = self.isa, self.node.inputs[1]
        if not self.source.dtype.is_float:
            if self.source.dtype.size > 1 or not self.is_packed:
                return isa.word_dot
            depth = _by_channel(self.node).shape[-1]
            return isa.matrix_dot if isa.matrix_dot and depth % isa.matrix_dot.depth == 0 else isa.byte_dot
        # With an odd depth the last pair would multiply a neighbour, which may be infinite, by zero.
        if isa.bfloat_dot and self.is_packed and weights.dtype is BFLOAT16 and not is_depthwise(self.node):
            return isa.float_dot if _by_channel(self.node).shape[-1] % 2 else isa.bfloat_dot
        return isa.float_dot

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """The weights less their zero points, output channel first."""
        return _by_channel(self.node) if self.source.dtype.is_float else _centred(self.node)

    @functools.cached_property
    def weights_fit(self) -> bool:
        """Whether the dot step takes `weights` as they are.

        Old uint8 weights, less a zero point, need 9 bits.
        """
        return self.dot.weight is not INT8 or (self.weights.min() >= -128 and self.weights.max() <= 127)

    def per_channel(self, values: np.ndarray) -> Packed:
        return Packed(
            np.ascontiguousarray(np.broadcast_to(values, (int(self.channels),))).astype(self.dot.total.numpy)
        )

    @functools.cached_property
    def initial(self) -> Packed | None:
        if self._folded_bias is None and not self.zero_point:
            return None
        start = np.asarray(0 if self._folded_bias is None else self._folded_bias.value)
        if self.zero_point:
            start = start - self.zero_point * self.weights.reshape(len(self.weights), -1).sum(
                1, dtype=np.int64
            )
        return self.per_channel(start)

    def convert(self, value: Expr) -> Expr:
        """A stored activation as the dot step wants it."""
        wanted = self.dot.activation
        if self.shift:
            return cast(cast(value, INT32) + self.shift, wanted)
        return cast(cast(value, FLOAT32), wanted) if wanted.is_float else cast(value, wanted)

    @property
    def padding(self) -> Expr:
        return constant(self.zero_point, self.dot.activation)

    def finish(self, total: Expr, channel: Expr) -> Expr:
        """The anchor's value, from a finished total."""
        total = cast(total, self.node.output.dtype.computed)
        return (
            total
            if self._late_bias is None
            else total + self.group.accessors.operand(self._late_bias)[channel]
        )

    def steps(self, run: Expr | int) -> Expr | int:
        return ceil_divide(run, self.dot.depth)

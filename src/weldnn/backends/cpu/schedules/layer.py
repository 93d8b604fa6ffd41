"""A convolution or matmul as one processor computes it: which instruction, on which form of the operands."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import Microkernel
from weldnn.expr import BFLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, Expr, cast, constant, load
from weldnn.graph import Node
from weldnn.ops.convolution import Convolution, TransposedConvolution, is_depthwise
from weldnn.ops.matmul import MatMul
from weldnn.plan.contraction import Contraction
from weldnn.plan.groups import Group


def refusal(node: Node) -> str | None:
    """Why no dot-product instruction can compute this node's sums, or None if one can."""
    if not isinstance(node.op, Convolution | MatMul) or isinstance(node.op, TransposedConvolution):
        return "it is not a convolution or a matmul"
    source, weights = node.inputs[:2]
    if 0 in source.shape or 0 in weights.shape:
        return "it is empty"
    if source.dtype.is_float:
        return "it is in float64" if source.dtype is FLOAT64 else None
    if source.dtype not in (UINT8, INT8, INT16) or weights.dtype.size > 1:
        return f"no instruction multiplies {source.dtype} by {weights.dtype}"
    if source.dtype is INT16:
        contraction = Contraction(node)
        if not contraction.has_constant_weights or node.op.input_zero_point:
            return "16-bit data needs constant weights and no zero point"
        if np.abs(contraction.centred_weights(), dtype=np.int16).sum((1, 2)).max() >= 2**16:
            return "its sums may not fit 32 bits"
    return None


class Layer(Contraction):
    def __init__(self, group: Group, isa: InstructionSet) -> None:
        super().__init__(group.anchor)
        self.group, self.isa = group, isa
        self.microkernel = self._choose_microkernel()
        self.dot = self.microkernel.dot
        # What is added to each stored activation to give the instruction's type.
        self.shift = 0
        if self.dot.activation.size == 1:
            self.shift = self.dot.activation.low - self.source.dtype.low
        elif not self.has_constant_weights:
            # The sum of the weights is not known, so the zero point comes off the activations themselves.
            self.shift = -self.op.input_zero_point
        self.zero_point = self.op.input_zero_point + self.shift
        # Whether the accumulators start from the bias. Otherwise it is added at the end.
        self._starts_from_bias = (
            self.has_constant_weights
            and self.bias is not None
            and self.bias.value is not None
            and self.bias.dtype.computed is self.dot.accumulator
        )

    @property
    def convolution(self) -> Convolution:
        assert isinstance(self.op, Convolution)
        return self.op

    def _choose_microkernel(self) -> Microkernel:
        isa = self.isa
        if not self.has_constant_weights:
            return isa.float_kernel if self.source.dtype.is_float else isa.word_kernel
        if self.source.dtype.is_float:
            is_bfloat = self.weights.dtype is BFLOAT16 and not is_depthwise(self.node)
            choices = [*(isa.bfloat_kernels if is_bfloat else ()), isa.float_kernel]
        else:
            choices = isa.byte_kernels if self.source.dtype.size == 1 else [isa.word_kernel]
        return next(kernel for kernel in choices if kernel.takes(int(self.depth)))

    @property
    def needs_row_sums(self) -> bool:
        """Whether weights less their zero point overflow int8, so a correction needs the activations' sum."""
        return self.dot.weight is INT8 and self.needs_nine_bits

    def weight_rows(self) -> Callable[[slice], np.ndarray]:
        """Gives the rows of `matrix` for some channels, as the instruction takes them."""
        arrays = self.without_graph()
        return arrays.byte_weights if self.dot.weight is INT8 else arrays.centred_weights

    @functools.cached_property
    def initial_values(self) -> np.ndarray | None:
        """Where each channel's accumulator starts, if not at zero."""
        return self.accumulator_start(self.zero_point) if self._starts_from_bias or self.zero_point else None

    @functools.cached_property
    def _packed_initial(self) -> Packed | None:
        return None if self.initial_values is None else Packed.of(self.initial_values)

    def initial(self, channels: Expr) -> Expr:
        packed = self._packed_initial
        return load(packed, channels) if packed else constant(0, self.dot.accumulator)

    def convert(self, value: Expr) -> Expr:
        """A stored activation as the instruction takes it."""
        wanted = self.dot.activation
        if self.shift:
            return cast(cast(value, INT32) + self.shift, wanted)
        return cast(cast(value, FLOAT32), wanted) if wanted.is_float else cast(value, wanted)

    @property
    def padding(self) -> Expr:
        return constant(self.zero_point, self.dot.activation)

    def finish(self, accumulator: Expr, channel: Expr) -> Expr:
        """The layer's result, from a finished accumulator."""
        result = cast(accumulator, self.node.output.dtype.computed)
        if self.bias is None or self._starts_from_bias:
            return result
        return result + self.group.accessors.operand(self.bias)[channel]

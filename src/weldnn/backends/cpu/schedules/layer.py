"""A convolution or matmul as one processor computes it: which instruction, on which form of the operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import Microkernel
from weldnn.codegen.base import Value, Writer
from weldnn.expr import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    Expr,
    as_expr,
    cast,
    constant,
    load,
)
from weldnn.graph import Node
from weldnn.ops.convolution import Convolution, TransposedConvolution, is_depthwise
from weldnn.ops.matmul import MatMul, centred
from weldnn.plan.contraction import Contraction
from weldnn.plan.groups import Group

if TYPE_CHECKING:
    from weldnn.backends.cpu.isa.long_sums import LongSums


def refusal(node: Node) -> str | None:
    """Why no dot-product instruction can compute this node's sums, or None if one can."""
    if not isinstance(node.op, Convolution | MatMul) or isinstance(node.op, TransposedConvolution):
        return "it is not a convolution or a matmul"
    source, weights = node.inputs[:2]
    if 0 in source.shape or 0 in weights.shape:
        return "it is empty"
    if source.dtype.is_float:
        return "it is in float64" if source.dtype is FLOAT64 else None
    if max(source.dtype.size, weights.dtype.size) > 2:
        return f"no instruction multiplies {source.dtype} by {weights.dtype}"
    return None


class Layer(Contraction):
    def __init__(self, group: Group, isa: InstructionSet, microkernel: Microkernel | None = None) -> None:
        super().__init__(group.anchor)
        self.group, self.isa = group, isa
        # The microkernel, if its sums need more than the instruction's 32 bits.
        self.long_sums = self._long_sums() if self.node.output.dtype is INT64 else None
        self.microkernel = microkernel or self.long_sums or self._choose_microkernel()
        self.dot = self.microkernel.dot
        # What is added to each stored activation to give the instruction's type.
        self.shift = 0
        if self.source.dtype.is_integer and self.dot.activation.size == self.source.dtype.size:
            self.shift = self.dot.activation.low - self.source.dtype.low
        elif not self.has_constant_weights:
            # The sum of the weights is not known, so the zero point comes off the activations themselves.
            self.shift = -self.op.input_zero_point
        self.zero_point = self.op.input_zero_point + self.shift
        # Whether the accumulators start from the bias. Otherwise it is added at the end.
        self._starts_from_bias = (
            self.has_constant_weights and self.bias is not None and self.bias.value is not None
        )

    @property
    def convolution(self) -> Convolution:
        assert isinstance(self.op, Convolution)
        return self.op

    def _choose_microkernel(self) -> Microkernel:
        isa = self.isa
        if self.node.output.dtype is INT64:
            return isa.word_kernel
        if not self.has_constant_weights:
            return isa.float_kernel if self.source.dtype.is_float else isa.word_kernel
        if self.source.dtype.is_float:
            # A matrix unit takes no groups, and its core multiplies vectors of bfloat16 slower than float32.
            has_groups = isinstance(self.op, Convolution) and self.op.groups > 1
            is_widened = is_depthwise(self.node) or (has_groups and isa.matrix_unit is not None)
            is_bfloat = self.weights.dtype is BFLOAT16 and not is_widened
            is_half = self.source.dtype is self.weights.dtype is FLOAT16
            narrow = isa.bfloat_kernels if is_bfloat else isa.half_kernels if is_half else ()
            choices = [*narrow, isa.float_kernel]
        else:
            choices = isa.byte_kernels
        return next(kernel for kernel in choices if kernel.takes(int(self.depth)))

    def _long_sums(self) -> LongSums | None:
        """None if these weights keep the sums of 16-bit integers within 32 bits, whatever the activations."""
        from weldnn.backends.cpu.isa.long_sums import LongSums

        words, source, weights = self.isa.word_kernel, self.source.dtype, self.weights.dtype
        # As the instruction gets them, which is as int16.
        largest_activation = -INT16.low if source.size == 2 else 255
        if self.has_constant_weights:
            low, high = self.weight_range
        else:
            zero_points = self.op.weight_zero_points
            low, high = weights.low - max(zero_points), weights.high - min(zero_points)
        if self.has_constant_weights and INT16.low <= low and high <= INT16.high:
            products = largest_activation * self.absolute_sums()
            if products.max() <= INT32.high:
                shift = INT16.low - source.low if source.size == 2 else 0
                start = self.accumulator_start(self.op.input_zero_point + shift).astype(float)
                return None if (products + abs(start)).max() <= INT32.high else LongSums(words, 1, INT32.high)
        return LongSums.for_magnitudes(words, largest_activation, max(-low, high))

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
        if not self._starts_from_bias and not self.zero_point:
            return None
        return self.accumulator_start(self.zero_point).astype(self.dot.accumulator.numpy)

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

    def weight_planes(self, weight: Expr, channel: Expr) -> list[Expr]:
        """A weight that is given at run time, as the instruction takes it: whole, or in several parts."""
        zero_points = self.op.weight_zero_points
        if self.long_sums is None:
            return [centred(weight, zero_points, channel, self.dot.weight)]
        planes = self.long_sums.split(centred(weight, zero_points, channel, INT32))
        return [cast(plane, self.dot.weight) for plane in planes]

    def bind(self, writer: Writer, accumulator: Value) -> Expr:
        """A finished accumulator as an expression. Bounds on one of 64 bits make it cheaper to convert."""
        return writer.bind(accumulator, self._bounds if self.long_sums else None)

    @functools.cached_property
    def _bounds(self) -> tuple[int, int] | None:
        # An operand less its zero point has 17 bits at most.
        largest = self.taps * as_expr(self.depth).high * 2**32
        if self.has_constant_weights and self.initial_values is not None:
            largest += int(abs(self.initial_values.astype(float)).max())
        return (-largest, largest) if largest <= INT64.high else None

    def finish(self, accumulator: Expr, channel: Expr) -> Expr:
        """The layer's result, from a finished accumulator."""
        result = cast(accumulator, self.node.output.dtype.computed)
        if self.bias is None or self._starts_from_bias:
            return result
        return result + self.group.accessors.operand(self.bias)[channel]

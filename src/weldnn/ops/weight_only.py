"""Weights of 2, 4 or 8 bits with a scale for each block, which stay packed beside float activations."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from weldnn import expr
from weldnn.expr import FLOAT32, INT32, UINT8, Dim, Expr, cast, guard, reduce, select
from weldnn.graph import (
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Tensor,
    TensorType,
    replaced,
    require,
    same_shape,
    same_size,
)
from weldnn.ops.movement import reshape, transpose

# Longer blocks would only lose accuracy, and shorter ones would not fill a vector.
_SHORTEST_ACTIVATION_BLOCK, _LONGEST_ACTIVATION_BLOCK = 16, 128


@dataclass(frozen=True)
class BlockFormat:
    """A matrix [N, depth] as three tensors: codes, scales and zero points.

    The codes are uint8 [N, bytes]. Each row has `depth` unsigned numbers of `bits` bits, the first in the
    lowest bits of a byte, and may have spare bytes at its end. The scales are floats [N, blocks], one for
    each `block` weights of a row. The zero points are uint8 or floats, in that shape or as one for all.

    A weight is (code - zero point) * scale. With a `codebook`, the code's entry there takes the code's place.
    """

    bits: int
    block: int
    depth: int
    codebook: tuple[float, ...] = ()

    @property
    def blocks(self) -> int:
        return math.ceil(self.depth / self.block)

    @property
    def middle(self) -> int:
        """The code for a signed weight of 0."""
        return 2 ** (self.bits - 1)

    @property
    def activation_block(self) -> int:
        """For a file that allows its activations to be rounded, to suit these blocks of weights."""
        return max(math.gcd(self.block, _LONGEST_ACTIVATION_BLOCK), _SHORTEST_ACTIVATION_BLOCK)

    def check(self, codes: Tensor, scales: Tensor, zero_points: Tensor) -> None:
        require(self.bits in (2, 4, 8), f"the weights have {self.bits} bits, wanted 2, 4 or 8")
        require(self.block > 0 < self.depth, f"a row has {self.depth} weights in blocks of {self.block}")
        require(len(self.codebook) in (0, 2**self.bits), f"the codebook has {len(self.codebook)} entries")
        message = f"the packed weights are {codes.type}, wanted rows of {self.depth} times {self.bits} bits"
        require(codes.dtype is UINT8 and codes.rank == 2, message)
        require(codes.shape[1] * 8 >= self.depth * self.bits, message)
        shape = codes.shape[0], self.blocks
        for name, tensor in (("scales", scales), ("zero points", zero_points)):
            message = f"the {name} are {tensor.type}, wanted {list(shape)}"
            require(
                tensor.dtype.computed is FLOAT32 or (tensor is zero_points and tensor.dtype is UINT8), message
            )
            if tensor is scales or tensor.shape != ():
                same_shape(tensor.shape, shape, message)

    def weight(self, row: Expr, column: Expr, codes: Operand, scales: Operand, zero_points: Operand) -> Expr:
        per_byte, block = 8 // self.bits, (row, column // self.block)
        shift = cast(column % per_byte * self.bits, INT32)
        code = cast(codes[row, column // per_byte], INT32) >> shift & 2**self.bits - 1
        return (self.level(code) - cast(zero_points.broadcast(block), FLOAT32)) * scales[block]

    def level(self, code: Expr) -> Expr:
        """What an int32 code stands for, before its zero point and its scale."""
        return (
            expr.table(self.codebook, FLOAT32, cast(code, expr.INDEX))
            if self.codebook
            else cast(code, FLOAT32)
        )

    def unpack(self, codes: np.ndarray) -> np.ndarray:
        """Rows of packed codes as one uint8 for each weight."""
        fields = [codes >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        return np.stack(fields, axis=-1).reshape(len(codes), codes.shape[1] * len(fields))[:, : self.depth]

    def dequantized(self, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
        """Every `weight`, in the type of the scales."""

        def spread(by_block: np.ndarray) -> np.ndarray:
            return (
                by_block.repeat(min(self.block, self.depth), 1)[:, : self.depth]
                if by_block.ndim
                else by_block
            )

        weights = np.array(self.codebook or range(2**self.bits), np.float32)[self.unpack(codes)]
        weights -= spread(zero_points)
        weights *= spread(scales)
        return weights.astype(scales.dtype, copy=False)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """The inverse of `unpack`."""
        per_byte = 8 // self.bits
        result = np.zeros((len(codes), math.ceil(self.depth / per_byte)), np.uint8)
        for place in range(per_byte):
            field = codes[:, place::per_byte]
            result[:, : field.shape[1]] |= field << place * self.bits
        return result


@dataclass(frozen=True)
class BlockDequantize(Operator):
    """Inputs: the three tensors of the `format`. Gives [N, depth], with the type of the scales.

    A gather of its rows, as for an embedding, unpacks only those.
    """

    pattern = Pattern.MOVEMENT
    folds_when_added = False
    format: BlockFormat

    def infer(self, codes: Tensor, scales: Tensor, zero_points: Tensor) -> TensorType:
        self.format.check(codes, scales, zero_points)
        return TensorType((codes.shape[0], self.format.depth), scales.dtype)

    def compute(self, index: Index, *weights: Operand) -> Expr:
        return self.format.weight(index[0], index[1], *weights)


def packed(
    graph: Graph,
    stored: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray,
    bits: int,
    axis: int,
    block: int,
) -> Tensor:
    """The real values of int8 or uint8 weights that need only `bits` bits, as a `BlockDequantize`.

    The scales have the weights' shape, but one entry for each block along `axis`. So have the zero points,
    unless there is one for all.
    """
    require(block > 0 < stored.size, f"there are {stored.size} weights in blocks of {block}")
    form = BlockFormat(bits, block, stored.shape[axis])
    shape = replaced(stored.shape, axis, form.blocks)
    message = (
        f"the scales {list(scales.shape)} or zero points {list(zero_points.shape)} are not {list(shape)}"
    )
    require(scales.shape == shape and (zero_points.shape == shape or zero_points.size == 1), message)

    def as_rows(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    def as_codes(array: np.ndarray) -> np.ndarray:
        # Signed values move up by half their range, together with their zero points.
        return array.view(np.uint8) + np.uint8(form.middle) if array.dtype.kind == "i" else array

    is_uniform = np.all(zero_points == zero_points.flat[0])
    zero_points = (
        as_codes(zero_points.reshape(-1)[:1]).reshape(()) if is_uniform else as_codes(as_rows(zero_points))
    )
    arrays = form.pack(as_codes(as_rows(stored))), as_rows(scales), zero_points
    rows = graph.add(BlockDequantize(form), *map(graph.constant, arrays))
    last = stored.ndim - 1
    moved = reshape(graph, rows, np.moveaxis(stored, axis, -1).shape)
    return transpose(graph, moved, (*range(axis), last, *range(axis, last)))


def packed_by_channel(
    graph: Graph,
    stored: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray,
    bits: int,
    channel_axis: int = 0,
) -> Tensor:
    """`packed` for a matrix. It has one scale, or one for each channel, and so it has zero points."""
    axis = 1 - channel_axis
    shape = tuple(1 if at == axis else size for at, size in enumerate(stored.shape))
    message = f"{scales.size} scales and {zero_points.size} zero points do not fit {list(stored.shape)}"
    require({scales.size, zero_points.size} <= {1, stored.shape[channel_axis]}, message)
    scales, zero_points = (np.resize(each, shape) for each in (scales, zero_points))
    return packed(graph, stored, scales, zero_points, bits, axis, stored.shape[axis])


@dataclass(frozen=True)
class WeightOnlyMatMul(Operator):
    """Inputs: floats [..., depth], the three tensors of the `format`, and maybe a bias. Gives [..., N].

    With an `activation_block`, each run of that many activations is first rounded to whole multiples of its
    largest magnitude over 127, so that 8-bit dot products can take it.
    """

    is_inexact = True
    format: BlockFormat
    activation_block: int = 0

    def infer(
        self, source: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor, bias: Tensor | None = None
    ) -> TensorType:
        self.format.check(codes, scales, zero_points)
        message = f"the input is {source.type}, wanted rows of {self.format.depth} floats"
        require(source.rank > 0 and source.dtype.computed is FLOAT32, message)
        same_size(source.shape[-1], self.format.depth, message)
        if bias is not None:
            is_valid = bias.shape == codes.shape[:1] and bias.dtype.computed is FLOAT32
            require(is_valid, f"the bias is {bias.type}, wanted {codes.shape[0]} floats")
        return TensorType((*source.shape[:-1], codes.shape[0]), source.dtype)

    def compute(self, index: Index, source: Operand, *others: Operand) -> Expr:
        *row, channel = index
        weights, bias, size, depth = others[:3], others[3:], self.activation_block, self.format.depth

        def activation(at: Dim) -> Expr:
            return guard(at < depth, source[(*row, at)], 0.0)

        def block_sum(block: Expr) -> Expr:
            peak = reduce("maximum", (size,), lambda at: expr.absolute(activation(block * size + at)))

            def product(at: Expr) -> Expr:
                weight = self.format.weight(channel, expr.minimum(block * size + at, depth - 1), *weights)
                return cast(steps_of(activation(block * size + at), step_factor(peak)), FLOAT32) * weight

            return reduce("sum", (size,), product) * step_size(peak)

        if size:
            total = reduce("sum", (math.ceil(depth / size),), block_sum)
        else:
            total = reduce(
                "sum", (depth,), lambda at: activation(at) * self.format.weight(channel, at, *weights)
            )
        return total + bias[0][channel] if bias else total


def step_size(peak: Expr) -> Expr:
    """The scale of a block of activations with this largest magnitude. It is NaN for an infinite one."""
    return peak * (1 / 127) + (peak - peak)


def step_factor(peak: Expr) -> Expr:
    """The inverse of that scale. Where this would overflow, the block counts as zero."""
    return select(peak > 1e-36, 127.0 / peak, 0.0)


def steps_of(value: Expr, factor: Expr) -> Expr:
    """An activation as an int32 from -127 to 127."""
    return expr.round_to_integer(value * factor)

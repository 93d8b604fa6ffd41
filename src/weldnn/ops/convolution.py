"""Convolutions, with channels last. Readers of other layouts put transposes around them.

Integer inputs give exact integer sums, which `Requantize` then scales.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.expr import Expr, all_of, equal, guard, reduce
from weldnn.graph import Graph, Index, Node, Operand, Operator, Shape, Tensor, TensorType, require, same_size
from weldnn.ops.matmul import centred, sum_type
from weldnn.ops.movement import reshape, transpose
from weldnn.ops.window import Window


@dataclass(frozen=True)
class Convolution(Operator):
    """Inputs: data [N, *spatial, C], weights [O, *window, C / groups], and optionally a bias [O].

    Depthwise is `groups` = C with weights [C * multiplier, *window, 1].
    Padding reads as the input's zero point. `weight_zero_points` has one value, or one an output channel.
    `is_direct` forbids algorithms such as Winograd's, which do not add up the products as they are written.
    """

    window: Window
    groups: int = 1
    input_zero_point: int = 0
    weight_zero_points: tuple[int, ...] = (0,)
    is_direct: bool = False

    def infer(self, source: Tensor, weights: Tensor, bias: Tensor | None = None) -> TensorType:
        rank = len(self.window.size) + 2
        require(source.rank == rank, f"the input has shape {list(source.shape)}, wanted rank {rank}")
        require(
            weights.rank == rank and weights.shape[1:-1] == self.window.size,
            f"the weights have shape {list(weights.shape)}, wanted a window of {list(self.window.size)}",
        )
        channels = int(weights.shape[0])
        message = f"groups is {self.groups}, wanted a divisor of the {channels} output channels"
        require(self.groups > 0 and channels % self.groups == 0, message)
        wanted = int(weights.shape[-1]) * self.groups
        same_size(source.shape[-1], wanted, f"the input has {source.shape[-1]} channels, wanted {wanted}")
        dtype = sum_type(source, weights, bias, channels, self.weight_zero_points)
        return TensorType((source.shape[0], *self.output_extent(source.shape[1:-1]), channels), dtype)

    def output_extent(self, extent: Shape) -> Shape:
        return self.window.output_shape(extent)

    def source_pixel(
        self, position: Sequence[Expr], tap: Sequence[Expr], extent: Shape
    ) -> tuple[list[Expr], Expr]:
        return self.window.source(position, tap, extent)

    def compute(self, index: Index, source: Operand, weights: Operand, bias: Operand | None = None) -> Expr:
        batch, *position, channel = index
        dtype = sum_type(source.tensor, weights.tensor, bias.tensor if bias else None).computed
        depth = weights.shape[-1]
        first = channel // (weights.shape[0] // self.groups) * depth if self.groups > 1 else 0

        def product(*at: Expr) -> Expr:
            pixel, inside = self.source_pixel(position, at[:-1], source.shape[1:-1])
            value = centred(source[batch, *pixel, at[-1] + first], (self.input_zero_point,), channel, dtype)
            weight = centred(weights[channel, *at], self.weight_zero_points, channel, dtype)
            return guard(inside, value, 0) * weight

        accumulator = reduce("sum", weights.shape[1:], product)
        return accumulator + bias[channel] if bias else accumulator


class TransposedConvolution(Convolution):
    """The transpose of `Convolution`, with the same layout of weights: [O, *window, C / groups].

    The window's padding is cropped from the full result, so a negative width adds outputs.
    """

    def output_extent(self, extent: Shape) -> Shape:
        axes = zip(extent, self.window.strides, self.window.spans, self.window.padding)
        return tuple((length - 1) * stride + span - sum(crops) for length, stride, span, crops in axes)

    def source_pixel(
        self, position: Sequence[Expr], tap: Sequence[Expr], extent: Shape
    ) -> tuple[list[Expr], Expr]:
        window = self.window
        pixel, tests = [], []
        for axis, length in enumerate(extent):
            spread = position[axis] + window.padding[axis][0] - tap[axis] * window.dilations[axis]
            pixel.append(spread // window.strides[axis])
            tests += [equal(spread % window.strides[axis], 0), spread >= 0, pixel[-1] < length]
        return pixel, all_of(tests)


def is_depthwise(node: Node) -> bool:
    """Whether a node is a convolution in which each output channel reads only one input channel."""
    return isinstance(node.op, Convolution) and node.op.groups > 1 and node.inputs[1].shape[-1] == 1


def outputs_first(graph: Graph, weights: Tensor, groups: int) -> Tensor:
    """PyTorch's transposed weights [C, O / groups, *window] as [O, *window, C / groups]."""
    if groups == 1:
        return transpose(graph, weights, (*range(1, weights.rank), 0))
    channels, outputs, *size = weights.shape
    parts = reshape(graph, weights, (groups, channels // groups, outputs, *size))
    moved = transpose(graph, parts, (0, *range(2, parts.rank), 1))
    return reshape(graph, moved, (groups * outputs, *size, channels // groups))

"""Brings convolutions and pools to the forms that have tuned schedules."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from weldnn import limits
from weldnn.expr import Dim, as_dim, as_expr
from weldnn.graph import Graph, Node, Tensor, ceil_divide
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.integer import QuantizedSum
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Pad, Slice, reshape, transpose
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Lookup, Saturating
from weldnn.ops.reduction import Reduce
from weldnn.ops.spatial import interleaved
from weldnn.ops.window import Window
from weldnn.passes.rewriting import channelwise_users, is_function, operands, rule, scalar


def _spatial_padding(tensor: Tensor) -> tuple[Tensor, tuple[tuple[Dim, Dim], ...], Any] | None:
    """The source, the spatial widths and the value, if a tensor is an image padded with a constant."""
    pad = tensor.op
    if not isinstance(pad, Pad) or pad.mode != "constant" or not pad.widths[0] == pad.widths[-1] == (0, 0):
        return None
    source, *value = operands(tensor)
    fill = scalar(value[0]) if value else 0
    if fill is None or any(as_expr(width).low < 0 for widths in pad.widths for width in widths):
        return None
    return source, pad.widths[1:-1], fill


def _lower_bound(tensor: Tensor) -> Any:
    if isinstance(tensor.op, Saturating):
        return tensor.op.low
    return tensor.op.parameters[0] if is_function(tensor, "clip") else tensor.dtype.low


@rule(Convolution, Pool)
def fold_padding(graph: Graph, op: Convolution | Pool, node: Node) -> Tensor | None:
    padded = _spatial_padding(node.inputs[0])
    if padded is None or isinstance(op, TransposedConvolution):
        return None
    source, widths, fill = padded
    padding = tuple((as_dim(a + c), as_dim(b + d)) for (a, b), (c, d) in zip(op.window.padding, widths))
    if isinstance(op, Convolution):
        is_neutral = fill == op.input_zero_point
    else:
        # Padding that no maximum prefers, in windows that each hold a real pixel too.
        widest = (max(as_expr(width).high for width in pair) for pair in padding)
        has_pixels = set(op.window.dilations) == {1} and all(map(int.__lt__, widest, op.window.size))
        is_neutral = op.kind == "maximum" and not op.ceil and has_pixels and fill <= _lower_bound(source)
    if not is_neutral:
        return None
    return graph.add(replace(op, window=replace(op.window, padding=padding)), source, *node.inputs[1:])


@rule(Convolution)
def trim_taps(graph: Graph, op: Convolution, node: Node) -> Tensor | None:
    """On an image smaller than the window, the outer taps meet only padding."""
    source, weights, *bias = node.inputs
    window, extent, counts = op.window, source.shape[1:-1], node.output.shape[1:-1]
    if isinstance(op, TransposedConvolution) or weights.value is None:
        return None
    kept, padding = [], []
    for axis, (before, after) in enumerate(window.padding):
        size, dilation, first, dropped = window.size[axis], window.dilations[axis], 0, 0
        if all(isinstance(value, int) for value in (extent[axis], before, after)):
            # How far the first tap of the last window, and the last tap of the first, lie outside.
            early = before - (counts[axis] - 1) * window.strides[axis]
            late = window.spans[axis] - before - extent[axis]
            first, dropped = (
                min(max(int(ceil_divide(gap, dilation)), 0), int(width) // dilation)
                for gap, width in ((early, before), (late, after))
            )
        kept.append(slice(first, size - dropped))
        padding.append((before - first * dilation, after - dropped * dilation))
    values = weights.value[:, *kept]
    if values.size in (0, weights.value.size):
        return None
    window = replace(window, size=values.shape[1:-1], padding=tuple(padding))
    return graph.add(replace(op, window=window), source, graph.constant(values), *bias)


@rule(Convolution, Pool)
def whole_image(graph: Graph, op: Convolution | Pool, node: Node) -> Tensor | None:
    """A window that covers its input exactly is a reduction, or a matrix product."""
    source, window = node.inputs[0], op.window
    if isinstance(op, TransposedConvolution) or not source.shape[1:-1] == window.size == window.spans:
        return None
    if any(before != 0 for before, _ in window.padding) or set(node.output.shape[1:-1]) != {1}:
        return None
    if isinstance(op, Pool):
        axes = tuple(range(1, source.rank - 1))
        if op.kind == "sum" and source.dtype.is_integer:
            return graph.add(QuantizedSum(axes, op.zero_point), source)
        kind = {"maximum": "maximum", "average": "mean", "sum": "sum"}.get(op.kind)
        return graph.add(Reduce(kind, axes), source) if kind else None
    weights, *bias = node.inputs[1:]
    if op.groups != 1 or weights.value is None or not weights.value.size:
        return None
    matrix = weights.value.reshape(len(weights.value), -1).T
    rows = reshape(graph, source, (*node.output.shape[:-1], len(matrix)))
    return graph.add(MatMul(op.input_zero_point, op.weight_zero_points), rows, graph.constant(matrix), *bias)


@rule(Convolution, Pool)
def add_height(graph: Graph, op: Convolution | Pool, node: Node) -> Tensor | None:
    """One spatial axis, or an image of one column, becomes an image of one row: kernels tile along rows."""
    window, extent = op.window, node.inputs[0].shape[1:-1]
    is_column = extent[0] != 1 and extent[1:] == window.size[1:] == (1,) and window.padding[1] == (0, 0)
    if len(window.size) != 1 and not is_column:
        return None
    window = Window(
        (1, window.size[0]), (1, window.strides[0]), (1, window.dilations[0]), ((0, 0), window.padding[0])
    )
    images = [
        reshape(graph, tensor, (tensor.shape[0], 1, tensor.shape[1], tensor.shape[-1]))
        for tensor in node.inputs[:2]
    ]
    return reshape(graph, graph.add(replace(op, window=window), *images, *node.inputs[2:]), node.output.shape)


def expand_transposed_convolutions(graph: Graph) -> None:
    """Each becomes a convolution with a channel for every position within a stride, and depth-to-space.

    The elementwise work that follows moves before the depth-to-space, where it fuses with the convolution.
    """
    for node in graph.prune():
        if isinstance(node.op, TransposedConvolution) and _is_expandable(node.op, node):
            with graph.adding_for(*node.origins):
                _expand(graph, node.op, node)


def _is_expandable(op: TransposedConvolution, node: Node) -> bool:
    window = op.window
    return (
        all(tensor.value is not None and tensor.value.size for tensor in node.inputs[1:])
        and all(isinstance(width, int) and width >= 0 for width, _ in window.padding)
        and all(isinstance(width, int) for _, width in window.padding)
        and 2 * len(window.size) + 2 + (op.groups > 1) <= limits.RANK
        and 0 not in node.output.shape
        # Zeros fill the gaps of dilations and strides, and soon cost more than the expansion saves.
        and math.prod(map(max, window.spans, window.strides)) <= 16 * math.prod(window.size)
    )


def _expand(graph: Graph, op: TransposedConvolution, node: Node) -> None:
    source, weights, *bias = node.inputs
    window, count, channels = op.window, len(op.window.size), int(weights.shape[0])
    phases = math.prod(window.strides)

    def spread(values: Any) -> np.ndarray:
        """Values for each channel, in the new order: group, position within the stride, channel."""
        values = np.reshape(values, -1)
        return (
            values if values.size == 1 else np.repeat(values.reshape(op.groups, 1, -1), phases, 1).reshape(-1)
        )

    taps = tuple(int(ceil_divide(span, stride)) for span, stride in zip(window.spans, window.strides))
    padding, starts = [], []
    for size, span, stride, (before, after) in zip(taps, window.spans, window.strides, window.padding):
        skipped = min(before // stride, size - 1)
        padding.append((size - 1 - skipped, max((span - after - 1) // stride, 0)))
        starts.append(before - skipped * stride)
    layer = Convolution(
        Window(taps, (1,) * count, (1,) * count, tuple(padding)),
        op.groups,
        op.input_zero_point,
        tuple(spread(op.weight_zero_points).tolist()),
    )
    offsets = (graph.constant(np.resize(spread(part.value), channels * phases)) for part in bias)
    result = graph.add(layer, source, graph.constant(_phase_weights(op, weights, taps)), *offsets)
    last = node.output
    for user in channelwise_users(graph, last):
        constants = user.inputs[1:]
        if not isinstance(user.op, Lookup):
            constants = [graph.constant(spread(tensor.value)) for tensor in constants]
        with graph.adding_for(*user.origins):
            result, last = graph.add(user.op, result, *constants), user.output
    result = _depth_to_space(graph, result, window.strides, op.groups)
    if result.shape != last.shape:
        result = graph.add(Slice((0, *starts, 0), last.shape, (1,) * last.rank), result)
    graph.replace(last, result)


def _phase_weights(op: TransposedConvolution, weights: Tensor, taps: tuple[int, ...]) -> np.ndarray:
    """Output q * stride + r is the sum over j of input q - j times weight r + j * stride."""
    assert weights.value is not None
    window, (channels, *_, depth) = op.window, weights.value.shape
    count = len(taps)
    full = np.empty((channels, *map(int.__mul__, taps, window.strides), depth), weights.dtype.numpy)
    full[...] = np.reshape(op.weight_zero_points, (-1,) + (1,) * (count + 1))
    full[:, *(slice(0, span, step) for span, step in zip(window.spans, window.dilations))] = weights.value
    parts = full.reshape(op.groups, -1, *map(int, interleaved(taps, window.strides)), depth)
    tap_axes = tuple(range(2, 2 * count + 2, 2))
    order = (0, *(axis + 1 for axis in tap_axes), 1, *tap_axes, 2 * count + 2)
    return np.flip(parts, tap_axes).transpose(order).reshape(-1, *taps, depth)


def _depth_to_space(graph: Graph, source: Tensor, blocks: tuple[int, ...], groups: int) -> Tensor:
    if set(blocks) == {1}:
        return source
    batch, *extent, channels = source.shape
    count, depth = len(blocks), channels // math.prod(blocks)
    group_axes = (count + 1,) * (groups > 1)
    parts = reshape(graph, source, (batch, *extent, *(groups,) * len(group_axes), *blocks, depth // groups))
    first_block = count + 1 + len(group_axes)
    pixels = (axis for at in range(count) for axis in (1 + at, first_block + at))
    moved = transpose(graph, parts, (0, *pixels, *group_axes, parts.rank - 1))
    return reshape(graph, moved, (batch, *(size * block for size, block in zip(extent, blocks)), depth))

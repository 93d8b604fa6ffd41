"""Space-to-batch, a convolution and batch-to-space, as TensorFlow writes a dilated convolution."""

from __future__ import annotations

import math
from dataclasses import replace

from weldnn.expr import as_dim
from weldnn.graph import Graph, Node, Shape, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.movement import Reshape, Slice, Transpose
from weldnn.passes.rewriting import channelwise_source, operands, rule


@rule(Reshape)
def restore_dilation(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    """From the last reshape of a batch-to-space. The padding before and the crop after are left to other rules."""
    outer = _rearrangement(node.output)
    if outer is None:
        return None
    count = node.output.rank - 2
    batched, parts, order = outer
    blocks = parts[:count]
    pairs = (axis for at in range(count) for axis in (count + 1 + at, at))
    if (
        count < 1
        or order != (count, *pairs, 2 * count + 1)
        or not all(isinstance(size, int) for size in blocks)
    ):
        return None
    layers: list[Node] = []
    tensor = batched
    while (layer := tensor.producer) and (_is_plain(layer) or channelwise_source(layer)):
        layers.insert(0, layer)
        tensor = layer.inputs[0]
    inner = _rearrangement(tensor)
    if inner is None or not any(map(_is_plain, layers)) or tensor.rank != count + 2:
        return None
    image, image_parts, image_order = inner
    batch, *extent, channels = tensor.shape
    split = (size for pair in zip(extent, blocks) for size in pair)
    if (
        image_order != (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
        or image_parts != (parts[count], *split, channels)
        or image.shape != (parts[count], *_spread(tuple(extent), blocks), channels)
        or parts[count + 1 :] != batched.shape[1:]
        or node.output.shape != (parts[count], *_spread(batched.shape[1:-1], blocks), batched.shape[-1])
    ):
        return None
    for layer in layers:
        with graph.adding_for(*layer.origins):
            image = graph.add(
                _dilated(layer.op, blocks) if _is_plain(layer) else layer.op, image, *layer.inputs[1:]
            )
    return image


def _rearrangement(tensor: Tensor) -> tuple[Tensor, Shape, tuple[int, ...]] | None:
    """The source, the shape that it is split into, and their permutation, behind a reshape of a transpose."""
    if isinstance(tensor.op, Reshape) and isinstance((moved := operands(tensor)[0]).op, Transpose):
        (parts,) = operands(moved)
        if isinstance(parts.op, Reshape):
            return operands(parts)[0], parts.shape, moved.op.permutation
    return None


def _is_plain(node: Node) -> bool:
    return type(node.op) is Convolution and set(node.op.window.strides) == {1}


def _spread(extent: Shape, blocks: Shape) -> Shape:
    return tuple(map(math.prod, zip(extent, blocks)))


def _dilated(op: Convolution, blocks: Shape) -> Convolution:
    window = op.window
    dilations = tuple(int(size) for size in _spread(window.dilations, blocks))
    padding = tuple((before * block, after * block) for (before, after), block in zip(window.padding, blocks))
    return replace(op, window=replace(window, dilations=dilations, padding=padding))


@rule(Slice)
def fold_crop(graph: Graph, op: Slice, node: Node) -> Tensor | None:
    """A crop of the rows that a convolution's padding gives is less padding."""
    layers: list[Node] = []
    tensor = node.inputs[0]
    while (layer := tensor.producer) and graph.use_count(tensor) == 1 and channelwise_source(layer):
        layers.insert(0, layer)
        tensor = layer.inputs[0]
    if layer is None or not _is_plain(layer) or graph.use_count(tensor) != 1 or set(op.steps) != {1}:
        return None
    if (op.shape[0], op.shape[-1]) != (tensor.shape[0], tensor.shape[-1]) or 0 in op.shape:
        return None
    window = tensor.op.window
    padding = tuple(
        (as_dim(before - start), as_dim(after - (full - start - kept)))
        for (before, after), start, kept, full in zip(
            window.padding, op.starts[1:], op.shape[1:], tensor.shape[1:]
        )
    )
    if not all(isinstance(width, int) and width >= 0 for widths in padding for width in widths):
        return None
    with graph.adding_for(*layer.origins):
        result = graph.add(replace(tensor.op, window=replace(window, padding=padding)), *layer.inputs)
    for layer in layers:
        with graph.adding_for(*layer.origins):
            result = graph.add(layer.op, result, *layer.inputs[1:])
    return result

"""Restores the dilated convolutions that TensorFlow writes as ordinary ones on a rearranged image.

    batch_to_space(conv(space_to_batch(x, block)), block)   ->   conv(x, dilation=block)

Each rearrangement is read as a reshape, a transpose and a reshape. Several convolutions and channelwise
operators may lie between the two. The pad that came before is left to `windows.fold_padding`, and the crop
that came after to `fold_crops`, which applies to any convolution with a stride of 1:

    conv(x, padding=(2, 2))[:, 1:-1]   ->   conv(x, padding=(1, 1))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from weldnn.expr import as_dim
from weldnn.graph import Graph, Node, Shape, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.movement import Reshape, Slice, Transpose
from weldnn.ops.spatial import batch_to_space_order, interleaved, space_to_batch_order
from weldnn.ops.window import Window
from weldnn.passes.rewriting import channelwise_source, has_one_use, operands, rewrite, rule

# In nodes. It bounds the search from each reshape or slice.
_LONGEST_CHAIN = 32


def restore_dilation(graph: Graph) -> None:
    rewrite(graph, _restore_dilation)


def fold_crops(graph: Graph) -> None:
    rewrite(graph, _fold_crop)


@rule(Reshape)
def _restore_dilation(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    """Matches backwards from the last reshape of a batch-to-space."""
    to_space = _rearrangement(node.output)
    if to_space is None:
        return None
    # The first reshape of a batch-to-space splits its input into [*blocks, batch, *extent, channels].
    batched, split, order = to_space
    axes = node.output.rank - 2
    blocks = split[:axes]
    if axes < 1 or order != batch_to_space_order(axes) or not all(isinstance(size, int) for size in blocks):
        return None
    tensor, layers = _chain(batched, lambda layer: _has_unit_stride(layer) or channelwise_source(layer))
    to_batch = _rearrangement(tensor)
    if to_batch is None or not any(map(_has_unit_stride, layers)) or tensor.rank != axes + 2:
        return None
    image, image_split, image_order = to_batch
    batch, (_, *extent, channels) = split[axes], tensor.shape
    # Both rearrangements must have the same blocks and batch, and their reshapes must do nothing else.
    if (
        image_order != space_to_batch_order(axes)
        or image_split != (batch, *interleaved(extent, blocks), channels)
        or image.shape != (batch, *_times_blocks(tuple(extent), blocks), channels)
        or split[axes + 1 :] != batched.shape[1:]
        or node.output.shape != (batch, *_times_blocks(batched.shape[1:-1], blocks), batched.shape[-1])
    ):
        return None
    return _rebuilt(graph, layers, image, lambda window: _dilated(window, blocks))


def _chain(tensor: Tensor, belongs: Callable[[Node], object]) -> tuple[Tensor, list[Node]]:
    """Follow first inputs back while the producer `belongs`. Gives where that ends, and the nodes passed."""
    layers: list[Node] = []
    while tensor.producer and len(layers) < _LONGEST_CHAIN and belongs(tensor.producer):
        layers.insert(0, tensor.producer)
        tensor = tensor.producer.inputs[0]
    return tensor, layers


def _rebuilt(graph: Graph, layers: list[Node], source: Tensor, change: Callable[[Window], Window]) -> Tensor:
    """A copy of a chain on another source, with a change to the window of each convolution."""
    for layer in layers:
        op = layer.op
        op = replace(op, window=change(op.window)) if isinstance(op, Convolution) else op
        with graph.adding_for(*layer.origins):
            source = graph.add(op, source, *layer.inputs[1:])
    return source


def _rearrangement(tensor: Tensor) -> tuple[Tensor, Shape, tuple[int, ...]] | None:
    """For reshape(transpose(reshape(source, shape), permutation)): the source, shape and permutation."""
    if isinstance(tensor.op, Reshape) and isinstance((moved := operands(tensor)[0]).op, Transpose):
        (parts,) = operands(moved)
        if isinstance(parts.op, Reshape):
            return operands(parts)[0], parts.shape, moved.op.permutation
    return None


def _has_unit_stride(node: Node) -> bool:
    return type(node.op) is Convolution and set(node.op.window.strides) == {1}


def _times_blocks(extent: Shape, blocks: Shape) -> Shape:
    return tuple(map(math.prod, zip(extent, blocks)))


def _dilated(window: Window, blocks: Shape) -> Window:
    dilations = tuple(int(size) for size in _times_blocks(window.dilations, blocks))
    padding = tuple((before * block, after * block) for (before, after), block in zip(window.padding, blocks))
    return replace(window, dilations=dilations, padding=padding)


@rule(Slice)
def _fold_crop(graph: Graph, op: Slice, node: Node) -> Tensor | None:
    full, layers = _chain(
        node.inputs[0], lambda layer: has_one_use(graph, layer.output) and channelwise_source(layer)
    )
    if full.producer is None or not _has_unit_stride(full.producer) or not has_one_use(graph, full):
        return None
    keeps_batch_and_channels = (op.shape[0], op.shape[-1]) == (full.shape[0], full.shape[-1])
    if set(op.steps) != {1} or not keeps_batch_and_channels or 0 in op.shape:
        return None
    axes = zip(full.op.window.padding, op.starts[1:], op.shape[1:], full.shape[1:])
    padding = tuple(
        (as_dim(before - start), as_dim(after - (size - start - kept)))
        for (before, after), start, kept, size in axes
    )
    if not all(isinstance(width, int) and width >= 0 for widths in padding for width in widths):
        return None
    return _rebuilt(graph, [full.producer, *layers], operands(full)[0], partial(replace, padding=padding))

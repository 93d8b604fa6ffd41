"""Space-to-batch, a convolution and batch-to-space, as TensorFlow writes a dilated convolution."""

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
from weldnn.passes.rewriting import channelwise_source, is_private, operands, rule

_LONGEST_CHAIN = 32


@rule(Reshape)
def restore_dilation(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    """Starts from the end of a batch-to-space. Other rules fold the padding before and the crop after."""
    outer = _rearrangement(node.output)
    if outer is None:
        return None
    count = node.output.rank - 2
    batched, parts, order = outer
    blocks = parts[:count]
    if count < 1 or order != batch_to_space_order(count) or not all(isinstance(size, int) for size in blocks):
        return None
    tensor, layers = _chain(batched, lambda layer: _is_plain(layer) or channelwise_source(layer))
    inner = _rearrangement(tensor)
    if inner is None or not any(map(_is_plain, layers)) or tensor.rank != count + 2:
        return None
    image, image_parts, image_order = inner
    _, *extent, channels = tensor.shape
    if (
        image_order != space_to_batch_order(count)
        or image_parts != (parts[count], *interleaved(extent, blocks), channels)
        or image.shape != (parts[count], *_spread(tuple(extent), blocks), channels)
        or parts[count + 1 :] != batched.shape[1:]
        or node.output.shape != (parts[count], *_spread(batched.shape[1:-1], blocks), batched.shape[-1])
    ):
        return None
    return _repeated(graph, layers, image, lambda window: _dilated(window, blocks))


def _chain(tensor: Tensor, belongs: Callable[[Node], object]) -> tuple[Tensor, list[Node]]:
    """The start of the run of nodes that leads to a tensor through first inputs, and those nodes in order."""
    layers: list[Node] = []
    while tensor.producer and len(layers) < _LONGEST_CHAIN and belongs(tensor.producer):
        layers.insert(0, tensor.producer)
        tensor = tensor.producer.inputs[0]
    return tensor, layers


def _repeated(graph: Graph, layers: list[Node], source: Tensor, change: Callable[[Window], Window]) -> Tensor:
    """A chain again on another source, with a change to the window of each convolution."""
    for layer in layers:
        op = (
            replace(layer.op, window=change(layer.op.window))
            if isinstance(layer.op, Convolution)
            else layer.op
        )
        with graph.adding_for(*layer.origins):
            source = graph.add(op, source, *layer.inputs[1:])
    return source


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


def _dilated(window: Window, blocks: Shape) -> Window:
    dilations = tuple(int(size) for size in _spread(window.dilations, blocks))
    padding = tuple((before * block, after * block) for (before, after), block in zip(window.padding, blocks))
    return replace(window, dilations=dilations, padding=padding)


@rule(Slice)
def fold_crop(graph: Graph, op: Slice, node: Node) -> Tensor | None:
    """A crop of the rows that a convolution's padding gives is less padding."""
    full, layers = _chain(
        node.inputs[0], lambda layer: is_private(graph, layer.output) and channelwise_source(layer)
    )
    if full.producer is None or not _is_plain(full.producer) or not is_private(graph, full):
        return None
    if (
        set(op.steps) != {1}
        or (op.shape[0], op.shape[-1]) != (full.shape[0], full.shape[-1])
        or 0 in op.shape
    ):
        return None
    axes = zip(full.op.window.padding, op.starts[1:], op.shape[1:], full.shape[1:])
    padding = tuple(
        (as_dim(before - start), as_dim(after - (size - start - kept)))
        for (before, after), start, kept, size in axes
    )
    if not all(isinstance(width, int) and width >= 0 for widths in padding for width in widths):
        return None
    return _repeated(graph, [full.producer, *layers], operands(full)[0], partial(replace, padding=padding))

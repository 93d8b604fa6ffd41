"""Deformable convolution, folding, unpooling and pooling over boxes."""

from __future__ import annotations

from weldnn.formats.onnx.convolution import filter_window, window_of_attributes
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, require
from weldnn.ops import patches
from weldnn.ops.convolution import TransposedConvolution


@converts("DeformConv")
def deformable_convolution(node: OnnxNode) -> Tensor:
    source, weights, offsets = (node.channels_last(node[position]) for position in range(3))
    sampler = patches.DeformedWindows(filter_window(node, source, weights), node.integer("offset_group", 1))
    windows = node.add(sampler, source, offsets, node.optional(4) and node.channels_last(node[4]))
    result = patches.convolve_windows(
        node.graph, windows, weights, node.optional(3), node.integer("group", 1)
    )
    return node.channels_first(node.reshape(result, (*offsets.shape[:-1], weights.shape[0])))


@converts("Col2Im")
def fold(node: OnnxNode) -> Tensor:
    window = window_of_attributes(node, node.integer_list("block_shape", 2) or ())
    return node.add(patches.Fold(window, node.sizes(node[1])), node[0])


@converts("MaxUnpool")
def unpool(node: OnnxNode) -> Tensor:
    source, window = node[0], window_of_attributes(node, node.integers("kernel_shape"))
    require(
        source.rank == len(window.size) + 2, f"a window of {list(window.size)} does not fit {source.type}"
    )
    if node.optional(2):
        shape = node.sizes(node[2])
        require(len(shape) == source.rank, f"the output's shape is {list(shape)}, wanted rank {source.rank}")
    else:
        shape = (*source.shape[:2], *TransposedConvolution(window).output_extent(source.shape[2:]))
    return patches.unpool(node.graph, source, node[1], shape)


@converts("MaxRoiPool")
def roi_pool(node: OnnxNode) -> Tensor:
    bins, scale = node.integers("pooled_shape"), node.number("spatial_scale", 1.0)
    return node.channels_first(
        patches.roi_pool(node.graph, node.channels_last(node[0]), node[1], bins, scale)
    )

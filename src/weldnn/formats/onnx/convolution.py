"""Convolution and pooling. ONNX has channels first, weldnn's operators last."""

from __future__ import annotations

import dataclasses

from weldnn.expr import as_dim, maximum
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Shape, Tensor, require
from weldnn.ops.convolution import Convolution, TransposedConvolution, outputs_first
from weldnn.ops.movement import slice_axis
from weldnn.ops.pooling import GlobalLpPool, MaxPoolIndices, Pool
from weldnn.ops.reduction import Reduce
from weldnn.ops.window import Window


def _automatic_padding(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def window_of_attributes(node: OnnxNode, size: Shape) -> Window:
    count = len(size)
    ones = (1,) * count
    pads = (_automatic_padding(node) == "NOTSET" and node.integers("pads", ())) or (0, 0) * count
    require(len(pads) == 2 * count, f"there are {len(pads)} pads, wanted {2 * count}")
    strides, dilations = node.integers("strides", ()) or ones, node.integers("dilations", ()) or ones
    return Window(tuple(map(int, size)), strides, dilations, tuple(zip(pads, pads[count:])))


def _window_over(node: OnnxNode, source: Tensor, size: Shape) -> Window:
    """The node's window over a tensor with channels last."""
    require(source.rank == len(size) + 2, f"a window of {list(size)} does not fit rank {source.rank}")
    window, padding = window_of_attributes(node, size), _automatic_padding(node)
    if not padding.startswith("SAME"):
        return window
    return Window.same(
        source.shape[1:-1], window.size, window.strides, window.dilations, padding == "SAME_LOWER"
    )


def _check_redundant_attributes(node: OnnxNode, window: Window) -> None:
    """A convolution may spell out what its weights and `auto_pad` decide, but may not contradict them."""
    size = node.integers("kernel_shape", ()) or window.size
    require(size == window.size, f"kernel_shape is {list(size)}, but the weights have {list(window.size)}")
    automatic = _automatic_padding(node)
    if automatic != "NOTSET" and any(pads := node.integers("pads", ())):
        agrees = tuple(zip(pads, pads[len(size) :])) == window.padding
        require(agrees, f"the attribute 'pads' is {list(pads)}, but auto_pad is {automatic}")


def filter_window(node: OnnxNode, source: Tensor, weights: Tensor) -> Window:
    """The window of a convolution whose input and weights have channels last."""
    window = _window_over(node, source, weights.shape[1:-1])
    _check_redundant_attributes(node, window)
    return window


def convolve(node: OnnxNode, source: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    source, weights = node.channels_last(source), node.channels_last(weights)
    layer = Convolution(filter_window(node, source, weights), node.integer("group", 1))
    return node.channels_first(node.add(layer, source, weights, bias))


@converts("Conv")
def convolution(node: OnnxNode) -> Tensor:
    return convolve(node, node[0], node[1], node.optional(2))


@converts("ConvTranspose")
def transposed_convolution(node: OnnxNode) -> Tensor:
    source, weights, groups = node.channels_last(node[0]), node[1], node.integer("group", 1)
    require(weights.rank == source.rank, f"the weights have rank {weights.rank}, wanted {source.rank}")
    channels, _, *size = weights.shape
    require(groups > 0 and int(channels) % groups == 0, f"group is {groups}, wanted a divisor of {channels}")
    weights = outputs_first(node.graph, weights, groups)
    window, automatic = window_of_attributes(node, tuple(size)), _automatic_padding(node)
    extras = node.integers("output_padding", ()) or (0,) * len(size)
    wanted: Shape = node.integers("output_shape", ())[-len(size) :]
    if not wanted and automatic.startswith("SAME"):
        wanted = tuple(length * stride for length, stride in zip(source.shape[1:-1], window.strides))
    require(
        len(extras) == len(size) and len(wanted) in (0, len(size)),
        "the output's shape or padding does not fit",
    )
    padding = []
    for axis, (before, after) in enumerate(window.padding):
        if wanted:
            full = (source.shape[axis + 1] - 1) * window.strides[axis] + window.spans[axis]
            excess = full + extras[axis] - wanted[axis]
            before = as_dim((maximum(excess, 0) + (0 if automatic == "SAME_UPPER" else 1)) // 2)
            after = excess - before
        padding.append((before, as_dim(after - extras[axis])))
    layer = TransposedConvolution(dataclasses.replace(window, padding=tuple(padding)), groups)
    _check_redundant_attributes(node, layer.window)
    return node.channels_first(node.add(layer, source, weights, node.optional(2)))


def _centred(node: OnnxNode, source: Tensor, window: Window) -> Tensor:
    """The input of a pool with SAME padding, less the pixels that come before its first window.

    Windows far narrower than their stride leave pixels over. The standard's formula then gives a negative
    padding, which the two ends share. The front's share is rounded as in ONNX Runtime.
    """
    for axis, (span, stride) in enumerate(zip(window.spans, window.strides), 1):
        if stride - span >= 2:
            length = source.shape[axis]
            spare = (length - 1) % stride + 1 - span
            spare -= 1 if _automatic_padding(node) == "SAME_LOWER" else 0
            skipped = as_dim(maximum(spare, 0) // 2)
            if skipped != 0:
                source = slice_axis(node.graph, source, axis, skipped, length - skipped)
    return source


def pool_over(node: OnnxNode, source: Tensor, kind: str) -> tuple[Tensor, Pool]:
    """The node's pool over a tensor with channels last, and the part of the tensor that it is applied to."""
    window = _window_over(node, source, node.integers("kernel_shape"))
    is_same = _automatic_padding(node).startswith("SAME")
    source = _centred(node, source, window) if is_same else source
    ceil = node.flag("ceil_mode") and not is_same
    if kind == "lp":
        return source, Pool(kind, window, ceil, power=float(node.integer("p", 2)))
    return source, Pool(kind, window, ceil, kind == "average" and node.flag("count_include_pad"))


def with_overhang_as_padding(layer: Pool) -> Pool:
    """With `ceil_mode`, the last window may overhang the padding. This counts that as padding too."""
    return dataclasses.replace(layer, window=layer.covering, ceil=False) if layer.count_padding else layer


@converts("AveragePool", "LpPool", "MaxPool")
def pool(node: OnnxNode) -> list[Tensor]:
    whole = node.channels_last(node[0])
    kind = {"AveragePool": "average", "LpPool": "lp", "MaxPool": "maximum"}[node.kind]
    source, layer = pool_over(node, whole, kind)
    if set(layer.window.dilations) != {1}:
        # The standard counts the overhang, but PyTorch and ONNX Runtime do not. PyTorch has no dilated
        # average pool, so only for those is it safe to follow the standard.
        layer = with_overhang_as_padding(layer)
    results = [node.add(layer, source)]
    # If `_centred` has cropped the input, the indices would be wrong, so that output stays unsupported.
    if node.has_output(1) and kind == "maximum" and source is whole:
        results.append(node.add(MaxPoolIndices(layer, node.flag("storage_order")), source))
    return [node.channels_first(result) for result in results]


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode) -> Tensor:
    source, kind = node.channels_last(node[0]), "maximum" if node.kind == "GlobalMaxPool" else "mean"
    return node.channels_first(node.add(Reduce(kind, tuple(range(1, source.rank - 1))), source))


@converts("GlobalLpPool")
def global_lp_pool(node: OnnxNode) -> Tensor:
    return node.channels_first(node.add(GlobalLpPool(node.integer("p", 2)), node.channels_last(node[0])))

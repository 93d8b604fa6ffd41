"""Convolution, pooling, normalisation and resampling. ONNX has channels first, weldnn's operators last."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from typing import Any, TypeAlias

from onnx import AttributeProto

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, Dim, as_dim, maximum
from weldnn.formats.onnx.node import Node, converts, distinct_axes
from weldnn.graph import Shape, Tensor, require
from weldnn.ops import normalization, resize, sampling, spatial
from weldnn.ops.convolution import Convolution, TransposedConvolution, outputs_first
from weldnn.ops.movement import Broadcast
from weldnn.ops.pooling import MaxPoolIndices, Pool
from weldnn.ops.reduction import Reduce
from weldnn.ops.window import Window

# What a resize does to one axis: its size, its scale if one is stated, and its region.
_Target: TypeAlias = "tuple[Dim, Any, tuple[float, float]]"


def _automatic_padding(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _stated_window(node: Node, size: Shape) -> Window:
    count = len(size)
    ones = (1,) * count
    pads = (_automatic_padding(node) == "NOTSET" and node.integers("pads", ())) or (0, 0) * count
    require(len(pads) == 2 * count, f"there are {len(pads)} pads, wanted {2 * count}")
    strides, dilations = node.integers("strides", ()) or ones, node.integers("dilations", ()) or ones
    return Window(tuple(map(int, size)), strides, dilations, tuple(zip(pads, pads[count:])))


def window_over(node: Node, source: Tensor, size: Shape) -> Window:
    """The node's window over a tensor with channels last."""
    require(source.rank == len(size) + 2, f"a window of {list(size)} does not fit rank {source.rank}")
    window, padding = _stated_window(node, size), _automatic_padding(node)
    if not padding.startswith("SAME"):
        return window
    return Window.same(
        source.shape[1:-1], window.size, window.strides, window.dilations, padding == "SAME_LOWER"
    )


def convolve(node: Node, source: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    source, weights = node.channels_last(source), node.channels_last(weights)
    layer = Convolution(window_over(node, source, weights.shape[1:-1]), node.integer("group", 1))
    return node.channels_first(node.add(layer, source, weights, bias))


@converts("Conv")
def convolution(node: Node) -> Tensor:
    return convolve(node, node[0], node[1], node.optional(2))


@converts("ConvTranspose")
def transposed_convolution(node: Node) -> Tensor:
    source, weights, groups = node.channels_last(node[0]), node[1], node.integer("group", 1)
    require(weights.rank == source.rank, f"the weights have rank {weights.rank}, wanted {source.rank}")
    channels, _, *size = weights.shape
    require(groups > 0 and int(channels) % groups == 0, f"group is {groups}, wanted a divisor of {channels}")
    weights = outputs_first(node.graph, weights, groups)
    window, automatic = _stated_window(node, tuple(size)), _automatic_padding(node)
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
            before = as_dim((maximum(excess, 0) + (automatic != "SAME_UPPER")) // 2)
            after = excess - before
        padding.append((before, as_dim(after - extras[axis])))
    layer = TransposedConvolution(dataclasses.replace(window, padding=tuple(padding)), groups)
    return node.channels_first(node.add(layer, source, weights, node.optional(2)))


def pool_over(node: Node, source: Tensor, kind: str) -> Pool:
    window = window_over(node, source, node.integers("kernel_shape"))
    ceil = node.flag("ceil_mode") and not _automatic_padding(node).startswith("SAME")
    layer = Pool(kind, window, ceil, node.flag("count_include_pad"), float(node.integer("p", 2)))
    if layer.count_padding and set(window.dilations) != {1}:
        # ONNX counts as padding what a last window overhangs. PyTorch does not, so its exports need the
        # other rule, as ONNX Runtime has it; but its averages are never dilated.
        return dataclasses.replace(layer, window=layer.covering, ceil=False)
    return layer


@converts("AveragePool", "LpPool", "MaxPool")
def pool(node: Node) -> list[Tensor]:
    source = node.channels_last(node[0])
    layer = pool_over(
        node, source, {"AveragePool": "average", "LpPool": "lp", "MaxPool": "maximum"}[node.kind]
    )
    results = [node.add(layer, source)]
    if node.wants(1) and node.kind == "MaxPool":
        results.append(node.add(MaxPoolIndices(layer, node.flag("storage_order")), source))
    return [node.channels_first(result) for result in results]


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node) -> Tensor:
    source, kind = node.channels_last(node[0]), "maximum" if node.kind == "GlobalMaxPool" else "mean"
    return node.channels_first(node.add(Reduce(kind, tuple(range(1, source.rank - 1))), source))


def _epsilon(node: Node) -> float:
    return node.number("epsilon", 1e-5)


def _moments(node: Node, source: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    source = node.widened(source)
    mean = node.add(Reduce("mean", axes), source)
    return mean, node.add(Reduce("mean", axes), node.apply("squared_difference", source, mean))


@converts("BatchNormalization")
def batch_norm(node: Node) -> list[Tensor]:
    source, scale, bias, *statistics = (node[position] for position in range(5))
    if not node.flag("spatial", True) or source.rank == 1:
        # Each position of an item then has statistics of its own.
        source = node.reshape(source, (*source.shape[:1], -1))
        scale, bias, *statistics = (node.reshape(vector, (-1,)) for vector in (scale, bias, *statistics))
    running = []
    if node.flag("training_mode"):
        momentum, stored = node.number("momentum", 0.9), statistics
        moments = _moments(node, source, (0, *range(2, source.rank)))
        statistics = [node.reshape(moment, (-1,)) for moment in moments]
        for old, new in zip(stored, statistics):
            share = node.apply("multiply", new, 1 - momentum)
            running.append(
                node.cast(node.apply("multiply_add", node.widened(old), momentum, share), old.dtype)
            )
    mean, variance = statistics
    result = normalization.batch_norm(node.graph, source, scale, bias, mean, variance, _epsilon(node), 1)
    return [node.reshape(result, node[0].shape), *running]


@converts("InstanceNormalization")
def instance_norm(node: Node) -> Tensor:
    return normalization.instance_norm(node.graph, node[0], node[1], node[2], _epsilon(node), 1)


@converts("GroupNormalization")
def group_norm(node: Node) -> Tensor:
    source, groups, vectors = node[0], node.integer("num_groups"), [node[1], node[2]]
    if node.opset < 21 and groups > 0 and source.rank > 1 and vectors[0].shape == (groups,):
        # Until then there is one scale and one bias for each group.
        spread = Broadcast((groups, source.shape[1] // groups))
        vectors = [
            node.reshape(node.add(spread, node.reshape(vector, (groups, 1))), (-1,)) for vector in vectors
        ]
    return normalization.group_norm(node.graph, source, vectors[0], vectors[1], _epsilon(node), 1, groups)


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(node: Node) -> list[Tensor]:
    source, axes = node[0], tuple(range(node.axis(-1), node[0].rank))
    centre = node.kind == "LayerNormalization"
    result = normalization.layer_norm(
        node.graph, source, node[1], node.optional(2), _epsilon(node), axes, centre
    )
    if not centre:
        return [node.cast(result, node[1].dtype)]
    if not (node.wants(1) or node.wants(2)):
        return [result]
    mean, variance = _moments(node, source, axes)
    return [result, mean, node.apply("rsqrt", node.apply("add", variance, _epsilon(node)))]


@converts("LpNormalization")
def lp_norm(node: Node) -> Tensor:
    return normalization.lp_norm(node.graph, node[0], (node.axis(-1),), node.integer("p", 2))


@converts("LRN")
def local_response_norm(node: Node) -> Tensor:
    size = node.integer("size")
    require(size > 0, f"size is {size}, wanted a positive number")
    settings = node.number("bias", 1.0), node.number("alpha", 1e-4) / size, node.number("beta", 0.75)
    return node.add(normalization.LocalResponseNorm(1, (size - 1) // 2, size // 2, *settings), node[0])


@converts("DepthToSpace", "SpaceToDepth")
def move_blocks(node: Node) -> Tensor:
    move = spatial.depth_to_space if node.kind == "DepthToSpace" else spatial.space_to_depth
    channel_major = node.choice("mode", "DCR", "CRD") == "CRD"
    return node.channels_first(
        move(node.graph, node.channels_last(node[0]), node.integer("blocksize"), channel_major)
    )


def _floats(node: Node, position: int) -> list[float]:
    value = node.value(position)
    if value is None or 0 in value.shape:
        return []
    return node.constant(position).astype(float).ravel().tolist()


def _resized(node: Node, source: Tensor, targets: dict[int, _Target], **settings: Any) -> Tensor:
    changed = {
        axis: (size, scale, region)
        for axis, (size, scale, region) in targets.items()
        if size != source.shape[axis] or scale not in (None, 1) or region != (0, 1)
    }
    if not changed:
        return source
    is_image = source.rank > 2 and min(changed) > 1
    sizes, scales, regions = zip(*changed.values())
    axes = tuple(axis - is_image for axis in changed)
    region = regions if settings["coordinates"] == "tf_crop_and_resize" else None
    layer = resize.Resize(axes, sizes, scales=None if None in scales else scales, region=region, **settings)
    if is_image:
        return node.channels_first(node.add(layer, node.channels_last(source)))
    return node.add(layer, source)


@converts("Upsample")
def upsample(node: Node) -> Tensor:
    scales = node.attribute("scales", AttributeProto.FLOATS, None) or _floats(node, 1)
    require(len(scales) == node[0].rank, f"there are {len(scales)} scales, wanted {node[0].rank}")
    targets = {
        axis: (resize.scaled_size(length, scale), scale, (0.0, 1.0))
        for axis, (length, scale) in enumerate(zip(node[0].shape, scales))
    }
    mode = node.choice("mode", "nearest", "linear", "bilinear").removeprefix("bi")
    settings = {"mode": mode, "coordinates": "asymmetric"}
    # The nearest pixel is found by rounding up on the axes that shrink, and down on the others.
    shrunk = {axis: targets.pop(axis) for axis, scale in enumerate(scales) if mode == "nearest" and scale < 1}
    source = _resized(node, node[0], shrunk, rounding="ceil", **settings)
    return _resized(node, source, targets, rounding="floor", **settings)


@converts("Resize")
def resize_axes(node: Node) -> Tensor:
    if node.opset < 11:
        return upsample(node)
    source, coordinates = node[0], node.choice("coordinate_transformation_mode", *resize.COORDINATES)
    axes = distinct_axes(node.integers("axes", range(source.rank)), source.rank)
    lengths = [source.shape[axis] for axis in axes]
    sizes = node.sizes(node[3]) if node.optional(3) else ()
    scales: list[Any] = [None] * len(sizes) if sizes else _floats(node, 2)
    whole = [0.0] * len(axes) + [1.0] * len(axes)
    bounds = (coordinates == "tf_crop_and_resize" and _floats(node, 1)) or whole
    require(
        len(scales) == len(axes) == len(bounds) / 2,
        f"the scales, sizes or region do not fit {len(axes)} axes",
    )
    regions = list(zip(bounds, bounds[len(axes) :]))
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if not sizes:
        sizes = tuple(resize.scaled_size(length, scale) for length, scale in zip(lengths, scales))
    elif policy != "stretch":
        require(0 not in lengths, "an empty image has no aspect ratio")
        ratios = [Fraction(int(size), int(length)) for size, length in zip(sizes, lengths)]
        scales = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = tuple(math.floor(scales[0] * int(length) + Fraction(1, 2)) for length in lengths)
    return _resized(
        node,
        source,
        dict(sorted(zip(axes, zip(sizes, scales, regions)))),
        mode=node.choice("mode", *resize.MODES),
        coordinates=coordinates,
        rounding=node.choice("nearest_mode", *resize.ROUNDINGS),
        antialias=node.flag("antialias"),
        cubic_coefficient=node.number("cubic_coeff_a", -0.75),
        exclude_outside=node.flag("exclude_outside"),
        extrapolation_value=node.number("extrapolation_value", 0.0),
    )


@converts("GridSample", "com.microsoft.GridSample")
def grid_sample(node: Node) -> Tensor:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    if not node[0].dtype.is_float and mode != "nearest":
        raise UnsupportedModelError(f"interpolation of {node[0].dtype}")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    layer = sampling.GridSample(mode, padding, node.flag("align_corners"))
    return node.channels_first(node.add(layer, node.channels_last(node[0]), node[1]))


@converts("RoiAlign")
def roi_align(node: Node) -> Tensor:
    conventions = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    result = sampling.roi_align(
        node.graph,
        sampling.RoiAlign(
            (node.integer("output_height", 1), node.integer("output_width", 1)),
            maximum=node.choice("mode", "avg", "max") == "max",
            scale=node.number("spatial_scale", 1.0),
            samples=node.integer("sampling_ratio", 0),
            half_pixel=node.choice("coordinate_transformation_mode", *conventions) == "half_pixel",
        ),
        node.channels_last(node[0]),
        node.cast(node[1], FLOAT32),
        node[2],
    )
    return node.channels_first(result)

"""Resizing, sampling and block rearrangements. ONNX has channels first, weldnn's operators last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from weldnn.expr import Dim, float_type
from weldnn.formats.onnx.float_sizes import scaled_length
from weldnn.formats.onnx.node import OnnxNode, converts, distinct_axes
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.formats.onnx.values import Composite
from weldnn.graph import Literal, Tensor, decide, require
from weldnn.ops import resize, sampling, spatial

# What a resize does to one axis: its new size, its scale if one is stated, and its region of interest.
_AxisResize: TypeAlias = "tuple[Dim, Any, tuple[float, float]]"


@converts("DepthToSpace", "SpaceToDepth")
def move_blocks(node: OnnxNode) -> Tensor:
    move = spatial.depth_to_space if node.kind == "DepthToSpace" else spatial.space_to_depth
    channel_major = node.choice("mode", "DCR", "CRD") == "CRD"
    return node.channels_first(
        move(node.graph, node.channels_last(node[0]), node.integer("blocksize"), channel_major)
    )


def _floats(node: OnnxNode, position: int) -> list[float]:
    value = node.value(position)
    if value is None or 0 in (node[position] if isinstance(value, Composite) else value).shape:
        return []
    return node.constant(position).astype(float).ravel().tolist()


def _sizes_behind_scales(node: OnnxNode, position: int, lengths: Sequence[Dim]) -> tuple[Dim, ...]:
    """Before opset 11 a resize took only scales, so exporters divide the sizes they want by the free ones."""
    scales = node.optional(position) if isinstance(node.value(position), Tensor) else None
    if scales is None or not isinstance(scales.op, Literal) or scales.shape != (len(lengths),):
        return ()
    sizes = [n if scale == 1 else scaled_length(n, scale) for n, scale in zip(lengths, scales.op.values)]
    return () if None in sizes else tuple(size for size in sizes if size is not None)


def _resized(node: OnnxNode, source: Tensor, targets: dict[int, _AxisResize], **options: Any) -> Tensor:
    changed = {
        axis: (size, scale, region)
        for axis, (size, scale, region) in targets.items()
        if size != source.shape[axis] or scale not in (None, 1) or region != (0, 1)
    }
    if not changed:
        return source
    is_image = source.rank > 2 and min(changed) > 1
    sizes, scales, regions = zip(*changed.values())
    axes = tuple(axis - 1 if is_image else axis for axis in changed)
    region = regions if options["coordinates"] == "tf_crop_and_resize" else None
    layer = resize.Resize(axes, sizes, scales=None if None in scales else scales, region=region, **options)
    if is_image:
        return node.channels_first(node.add(layer, node.channels_last(source)))
    return node.add(layer, source)


@converts("Upsample")
def upsample(node: OnnxNode) -> Tensor:
    lengths = node[0].shape
    sizes = _sizes_behind_scales(node, 1, lengths)
    scales: list[Any] = (
        [None] * len(sizes) or node.attribute("scales", AttributeProto.FLOATS, None) or _floats(node, 1)
    )
    require(len(scales) == len(lengths), f"there are {len(scales)} scales, wanted {len(lengths)}")
    sizes = sizes or tuple(map(resize.scaled_size, lengths, scales))
    targets = {axis: (size, scale, (0.0, 1.0)) for axis, (size, scale) in enumerate(zip(sizes, scales))}
    mode = node.choice("mode", "nearest", "linear", "bilinear").removeprefix("bi")
    options = {"mode": mode, "coordinates": "asymmetric"}
    # The nearest pixel is found by rounding up on the axes that shrink, and down on the others.
    shrunk = {
        axis: targets.pop(axis)
        for axis, scale in enumerate(scales)
        if mode == "nearest" and (decide(sizes[axis] < lengths[axis]) if scale is None else scale < 1)
    }
    source = _resized(node, node[0], shrunk, rounding="ceil", **options)
    return _resized(node, source, targets, rounding="floor", **options)


@converts("Resize")
def resize_axes(node: OnnxNode) -> Tensor:
    if node.opset < 11:
        return upsample(node)
    source, coordinates = node[0], node.choice("coordinate_transformation_mode", *resize.COORDINATES)
    axes = distinct_axes(node.integers("axes", range(source.rank)), source.rank)
    lengths = [source.shape[axis] for axis in axes]
    scaled = _sizes_behind_scales(node, 2, lengths)
    sizes = node.sizes(node[3]) if node.optional(3) else ()
    scales: list[Any] = [None] * len(scaled) or _floats(node, 2)
    require(not (sizes and scales), "there are both scales and sizes, wanted one of them")
    sizes, scales = sizes or scaled, scales or [None] * len(sizes)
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
    elif policy != "stretch" and not scaled:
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
def grid_sample(node: OnnxNode) -> Tensor:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    layer = sampling.GridSample(mode, padding, node.flag("align_corners"))
    real = float_type(node[0].dtype, node[1].dtype)
    source = node[0] if mode == "nearest" or node[0].dtype.is_float else node.cast(node[0], real)
    result = node.channels_first(node.add(layer, node.channels_last(source), node[1]))
    return node.cast(result, node[0].dtype)


@converts("RoiAlign")
def roi_align(node: OnnxNode) -> Tensor:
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
        node[1],
        node[2],
    )
    return node.channels_first(result)

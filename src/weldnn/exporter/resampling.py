"""Resizing and sampling."""

from __future__ import annotations

from weldnn.exporter.sizes import vector
from weldnn.exporter.writer import (
    Inexpressible,
    Result,
    Stored,
    Writer,
    plain_order,
    writes,
)
from weldnn.expr import FLOAT32
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import apply, as_type, clip
from weldnn.ops.movement import channels_first_order, drop_axes, insert_axis, slice_axis
from weldnn.ops.resize import Resize, as_fraction, scaled_size
from weldnn.ops.sampling import GridSample

# ONNX dropped "tf_half_pixel_for_nn", whose positions are those of "half_pixel" plus one half.
_HALF_PIXEL_ROUNDINGS = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


@writes(Resize)
def _resize(writer: Writer, op: Resize, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    dtype, coordinates, rounding = source.dtype, op.coordinates, op.rounding
    if dtype.is_integer and op.mode != "nearest":
        # ONNX does not say how blended integers are rounded.
        blended = apply(graph, "round", graph.add(op, as_type(graph, source, FLOAT32)))
        return as_type(graph, clip(graph, blended, dtype.low, dtype.high), dtype)
    if coordinates == "tf_half_pixel_for_nn":
        if op.mode != "nearest" or rounding not in _HALF_PIXEL_ROUNDINGS:
            return _at_odd_positions(graph, op, source)
        coordinates, rounding = "half_pixel", _HALF_PIXEL_ROUNDINGS[rounding]
    # Engines are fastest on, and some only take, images with channels first.
    is_image = source.rank > 2 and not {0, source.rank - 1} & set(op.axes)
    if op.mode == "cubic" and is_image and source.rank == 3:
        # Engines take only two spatial axes here.
        return drop_axes(graph, graph.add(op, insert_axis(graph, source, 2)), (2,))
    order = channels_first_order(source.rank) if is_image else plain_order(source.rank)
    scales = dict(zip(op.axes, op.scales or ()))
    # Sizes are exact, where an engine may round the product with a scale otherwise.
    is_ratio = all(
        isinstance(size, int) and size == as_fraction(scales[axis]) * int(source.shape[axis])
        for axis, size in zip(op.axes, op.sizes)
        if scales
    )
    if not is_ratio and any(
        node.output.shape[axis] != scaled_size(source.shape[axis], scale) for axis, scale in scales.items()
    ):
        raise Inexpressible(
            "ONNX takes either its sizes or its scales, and these do not follow from each other"
        )
    factors = None if is_ratio else writer.constant([float(scales.get(axis, 1)) for axis in order], "float32")
    sizes = vector(writer, [node.output.shape[axis] for axis in order]) if is_ratio else None
    region = None
    if coordinates == "tf_crop_and_resize":
        bounds = dict(zip(op.axes, op.region or ()))
        region = writer.constant(
            [bounds.get(axis, (0, 1))[side] for side in (0, 1) for axis in order], "float32"
        )
    image = writer.name(source, order)
    if op.mode == "cubic" and is_image:
        # ONNX Runtime would move a transpose past the resize, and then refuse it. It moves none past this.
        shape = vector(writer, [source.shape[axis] for axis in order])
        image = writer.emit("Reshape", writer.emit("Flatten", image), shape, allowzero=1)
    result = writer.emit(
        "Resize",
        image,
        region,
        factors,
        sizes,
        mode=op.mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
        antialias=int(op.antialias and op.mode != "nearest"),
        cubic_coeff_a=float(op.cubic_coefficient),
        exclude_outside=int(op.exclude_outside),
        extrapolation_value=float(op.extrapolation_value),
    )
    return Stored(result, order)


def _at_odd_positions(graph: Graph, op: Resize, source: Tensor) -> Tensor:
    """Position x of "tf_half_pixel_for_nn" is position 2x + 1 of an "asymmetric" resize to twice the size."""
    if op.antialias and op.mode != "nearest":
        raise Inexpressible(f"ONNX no longer has the coordinates {op.coordinates}")
    factors = dict(zip(op.axes, op.scales or ()))
    sizes = {
        axis: size
        for axis, size in zip(op.axes, op.sizes)
        if size != source.shape[axis] or factors.get(axis, 1) != 1
    }
    scales = {axis: 2 * as_fraction(factors[axis]) for axis in sizes if factors}
    doubled = (scaled_size(source.shape[axis], scales[axis]) if scales else 2 * sizes[axis] for axis in sizes)
    finer = Resize(
        tuple(sizes), tuple(doubled), op.mode, "asymmetric", op.rounding, (*scales.values(),) or None
    )
    result = graph.add(finer, source)
    for axis, size in sizes.items():
        result = slice_axis(graph, result, axis, 1, size, 2)
    return result


@writes(GridSample)
def _grid_sample(writer: Writer, op: GridSample, node: Node) -> Stored:
    (source, grid), order = node.inputs, channels_first_order(node.output.rank)
    attributes = {"mode": op.mode, "padding_mode": op.padding, "align_corners": int(op.align_corners)}
    return Stored(writer.emit("GridSample", writer.name(source, order), grid, **attributes), order)

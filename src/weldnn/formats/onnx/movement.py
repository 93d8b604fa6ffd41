"""Constants, shapes, and operators that only move elements."""

from __future__ import annotations

import numpy as np

from weldnn import limits
from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT32, INT64, Dim, as_dim, clamp, element_count, equal, maximum, select
from weldnn.formats.onnx.node import OnnxNode, Value, converts, distinct_axes
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.formats.onnx.tensors import supported_type
from weldnn.graph import Shape, Tensor, can_decide, ceil_divide, decide, known_sizes, require, same_size
from weldnn.ops import broadcasting
from weldnn.ops.movement import (
    Broadcast,
    Concat,
    Pad,
    Slice,
    Tile,
    drop_axes,
    is_derived_from,
    resolved_shape,
    split,
)

_CONSTANT_FORMS = {
    "value_float": (AttributeProto.FLOAT, np.float32),
    "value_floats": (AttributeProto.FLOATS, np.float32),
    "value_int": (AttributeProto.INT, np.int64),
    "value_ints": (AttributeProto.INTS, np.int64),
}
# Bounds of a slice and widths of a pad that come from data are clipped to plus and minus this.
_LARGEST_OFFSET = limits.TENSOR_ELEMENTS // 2


def _stored(node: OnnxNode, name: str) -> np.ndarray:
    kind = AttributeProto.SPARSE_TENSOR if name == "sparse_value" else AttributeProto.TENSOR
    return node.scope.model.store.array(node.attribute(name, kind))


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    require(len(node.attributes) == 1, f"there are {len(node.attributes)} values, wanted one")
    (name,) = node.attributes
    if name.startswith("value_string"):
        raise UnsupportedModelError("element type string")
    if name in _CONSTANT_FORMS:
        kind, dtype = _CONSTANT_FORMS[name]
        return node.graph.constant(np.array(node.attribute(name, kind), dtype))
    return node.scope.constant(_stored(node, name))


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Tensor:
    value = _stored(node, "value") if "value" in node.attributes else np.zeros((), np.float32)
    fill = node.as_scalar(node.graph.constant(value, supported_type(value.dtype)))
    return node.add(Broadcast(node.sizes(node[0])), fill)


@converts("Shape")
def shape(node: OnnxNode) -> Tensor:
    value = node.value(0)
    sizes = value.shape if isinstance(value, np.ndarray) else node[0].shape
    return node.graph.literal(sizes[node.integer("start", 0) : node.integer("end", None)])


@converts("Size")
def size(node: OnnxNode) -> Tensor:
    return node.as_scalar(node.graph.literal([node[0].type.size]))


@converts("Reshape")
def reshape(node: OnnxNode) -> Tensor:
    source, sizes = node[0], node.sizes(node[1], -1)
    if not node.flag("allowzero"):
        require(0 not in sizes[source.rank :], f"cannot reshape {list(source.shape)} to {list(sizes)}")
        sizes = (
            *(_copied_if_zero(source, *pair) for pair in zip(sizes, source.shape)),
            *sizes[source.rank :],
        )
    return node.reshape(source, resolved_shape(source, sizes))


def _copied_if_zero(source: Tensor, size: Dim, old: Dim) -> Dim:
    """A size of 0 stands for that of the source on the same axis."""
    if size == old:
        return size
    if can_decide(size):
        return old if decide(equal(size, 0), usual=False) else size
    return size if is_derived_from(source, size) else as_dim(select(equal(size, 0), old, size))


@converts("Flatten")
def flatten(node: OnnxNode) -> Tensor:
    sizes, axis = node[0].shape, node.integer("axis", 1)
    require(abs(axis) <= len(sizes), f"axis is {axis}, wanted {-len(sizes)} to {len(sizes)}")
    return node.reshape(node[0], (element_count(sizes[:axis]), element_count(sizes[axis:])))


@converts("Squeeze")
def squeeze(node: OnnxNode) -> Value:
    sizes = node[0].shape
    if not node.integer_list("axes", 1) and not can_decide(*sizes):
        from weldnn.formats.onnx.branches import squeezed

        return squeezed(node.scope, node[0], node[0].rank)
    # Without axes the rank depends on every size.
    listed = node.integer_list("axes", 1) or [
        axis for axis, size in enumerate(sizes) if decide(equal(size, 1))
    ]
    axes = distinct_axes(listed, len(sizes))
    for axis in axes:
        same_size(sizes[axis], 1, f"axis {axis} of {list(sizes)} cannot be squeezed")
    return drop_axes(node.graph, node[0], axes)


@converts("Unsqueeze")
def unsqueeze(node: OnnxNode) -> Tensor:
    listed = node.integer_list("axes", 1)
    require(listed is not None, "the axes are missing")
    listed = listed or ()
    rank, sizes = node[0].rank + len(listed), iter(node[0].shape)
    axes = set(distinct_axes(listed, rank))
    return node.reshape(node[0], [1 if axis in axes else next(sizes) for axis in range(rank)])


@converts("Transpose")
def transpose(node: OnnxNode) -> Tensor:
    return node.transpose(node[0], node.integers("perm", range(node[0].rank)[::-1]))


@converts("Concat")
def concat(node: OnnxNode) -> Tensor:
    # Exporters join an empty list of any rank to tensors, and other engines take it.
    parts = [part for part in node.inputs if part.shape != (0,)] or node.inputs
    (axis,) = distinct_axes([node.integer("axis")], parts[0].rank)
    parts = [part for part in parts if part.rank != parts[0].rank or part.shape[axis] != 0] or parts
    return parts[0] if len(parts) == 1 else node.add(Concat(axis), *parts)


@converts("Split")
def split_parts(node: OnnxNode) -> list[Tensor]:
    axis, count = node.axis(0), len(node.outputs)
    require(0 < count == node.integer("num_outputs", count), f"there are {count} outputs, which does not fit")
    sizes: Shape = node.sizes(node[1]) if node.optional(1) else node.integers("split", ())
    if not sizes:
        length = node[0].shape[axis]
        part = ceil_divide(length, count) if node.opset >= 18 else as_dim(length // count)
        sizes = (part,) * (count - 1) + (as_dim(length - part * (count - 1)) if node.opset >= 18 else part,)
    require(len(sizes) == count, f"there are {len(sizes)} sizes for {count} outputs")
    return split(node.graph, node[0], axis, sizes)


def _offsets(node: OnnxNode, name: str, position: int) -> Shape:
    """Positions or widths, which may be negative, from an attribute or an input."""
    if name in node.attributes:
        return node.integers(name)
    source = node[position]
    if source.dtype.is_integer and known_sizes(source) is None:
        source = node.apply("clip", node.cast(source, INT64), parameters=(-_LARGEST_OFFSET, _LARGEST_OFFSET))
    return node.sizes(source, -_LARGEST_OFFSET)


def _axes_or_first(node: OnnxNode, count: int) -> tuple[int, ...]:
    """The axes of a slice or a pad, which may be none at all. Left out, they are the first `count`."""
    listed = node.integer_list("axes", 3)
    return distinct_axes(range(count) if listed is None else listed, node[0].rank)


def _bound(position: Dim, size: Dim, low: int, high: Dim) -> Dim:
    if isinstance(position, int) and abs(position) >= limits.TENSOR_ELEMENTS:
        return high if position > 0 else low
    return as_dim(clamp(select(position < 0, position + size, position), low, high))


@converts("Slice")
def slice_ranges(node: OnnxNode) -> Tensor:
    source, starts, ends = node[0], _offsets(node, "starts", 1), _offsets(node, "ends", 2)
    axes = _axes_or_first(node, len(starts))
    steps = node.integer_list("steps", 4) or (1,) * len(axes)
    require(
        len(starts) == len(ends) == len(axes) == len(steps),
        "the starts, ends, axes and steps differ in length",
    )
    require(0 not in steps, "a step is 0")
    firsts: list[Dim] = [0] * source.rank
    counts, strides = list(source.shape), [1] * source.rank
    for axis, start, end, step in zip(axes, starts, ends, steps):
        size, step = source.shape[axis], max(min(step, limits.TENSOR_ELEMENTS), -limits.TENSOR_ELEMENTS)
        if step > 0:
            first = _bound(start, size, 0, size)
            distance = _bound(end, size, 0, size) - first
        else:
            first = _bound(start, size, 0, size - 1)
            # ONNX Runtime takes the largest integer for "to the end" in this direction too.
            last = -1 if end in (INT32.high, INT64.high) else _bound(end, size, -1, size - 1)
            distance = first - last
        counts[axis] = ceil_divide(maximum(distance, 0), abs(step))
        firsts[axis], strides[axis] = first, 1 if counts[axis] == 1 else step
    if tuple(counts) == source.shape and min(strides, default=1) > 0:
        return source
    return node.add(Slice(tuple(firsts), tuple(counts), tuple(strides)), source)


@converts("Pad")
def pad(node: OnnxNode) -> Tensor:
    source, mode = node[0], node.choice("mode", "constant", "reflect", "edge", "wrap")
    pads = _offsets(node, "pads", 1)
    axes = _axes_or_first(node, source.rank)
    require(len(pads) == 2 * len(axes), f"there are {len(pads)} pads, wanted {2 * len(axes)}")
    given = dict(zip(axes, zip(pads, pads[len(axes) :])))
    widths = tuple(given.get(axis, (0, 0)) for axis in range(source.rank))
    if all(pair == (0, 0) for pair in widths):
        return source
    if mode != "constant":
        # Cropping comes first, so what is cropped is not reflected.
        crops = tuple((as_dim(-maximum(-before, 0)), as_dim(-maximum(-after, 0))) for before, after in widths)
        if any(pair != (0, 0) for pair in crops):
            source = node.add(Pad(crops), source)
        widths = tuple((as_dim(maximum(before, 0)), as_dim(maximum(after, 0))) for before, after in widths)
        return node.add(Pad(widths, mode), source)
    value = node.optional(2)
    if value is None or value.type.size == 0:
        value = node.cast(node.graph.constant(np.float32(node.number("value", 0.0))), source.dtype)
    return node.add(Pad(widths), source, node.as_scalar(value))


@converts("Expand")
def expand(node: OnnxNode) -> Tensor:
    return broadcasting.expand(node.graph, node[0], node.sizes(node[1]))


@converts("Tile")
def tile(node: OnnxNode) -> Tensor:
    repeats = node.sizes(node[1])
    for count in repeats:
        require(count >= 0, f"the repeats are {list(repeats)}, wanted none negative")
    return node[0] if repeats == (1,) * node[0].rank else node.add(Tile(repeats), node[0])

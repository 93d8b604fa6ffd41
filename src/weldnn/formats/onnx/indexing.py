"""Gathers, scatters, ranges and selections."""

from __future__ import annotations

from functools import partial

import numpy as np

from weldnn.expr import BOOL, INT64, Dim, as_dim, integer_type, maximum
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.tensors import element_type
from weldnn.graph import Tensor, ceil_divide, known_sizes, require
from weldnn.ops import indexing, selection
from weldnn.ops.movement import Broadcast, unstack

# The function for each `reduction` of a scatter. A mean is a sum that is divided afterwards.
_REDUCERS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


@converts("Gather")
def gather(node: OnnxNode) -> Tensor:
    return indexing.gather(node.graph, node[0], node[1], node.axis(0), from_end=True)


@converts("GatherElements")
def gather_elements(node: OnnxNode) -> Tensor:
    return node.add(indexing.GatherElements(node.axis(0), from_end=True), node[0], node[1])


@converts("GatherND")
def gather_nd(node: OnnxNode) -> Tensor:
    return node.add(indexing.GatherND(node.integer("batch_dims", 0), from_end=True), node[0], node[1])


@converts("ScatterElements", "Scatter", "ScatterND")
def scatter(node: OnnxNode) -> Tensor:
    source, indices, updates, reduction = node[0], node[1], node[2], node.choice("reduction", *_REDUCERS)
    kind = indexing.ScatterND if node.kind == "ScatterND" else partial(indexing.ScatterElements, node.axis(0))
    combine = _REDUCERS[reduction]
    if combine and source.dtype is BOOL:
        combine = "or" if combine in ("add", "maximum") else "and"
    layer = kind(combine=combine, from_end=True)
    if reduction != "mean":
        return node.add(layer, source, indices, updates)
    wide = source.dtype.computed if source.dtype.is_float else integer_type(source.dtype)
    sums = node.add(layer, node.cast(source, wide), indices, node.cast(updates, wide))
    old, new = (node.add(Broadcast(part.shape), node.graph.constant(1, wide)) for part in (source, updates))
    counts = node.add(layer, old, indices, new)
    mean = node.apply("divide" if wide.is_float else "floor_divide", sums, counts)
    return node.cast(mean, source.dtype)


@converts("OneHot")
def one_hot(node: OnnxNode) -> Tensor:
    depth = node.size(node.cast(node[1], INT64))
    off, on = unstack(node.graph, node.reshape(node[2], (2,)), 0)
    return indexing.one_hot(node.graph, node[0], depth, on, off, node.integer("axis", -1), from_end=True)


def _float_range_length(node: OnnxNode, *bounds: Tensor) -> Dim:
    start, limit, step = bounds = tuple(map(node.widened, bounds))
    values = [bound.value.item() for bound in bounds if bound.value is not None]
    if len(values) == len(bounds):
        length = indexing.range_length(*values)
        require(length is not None, f"the range with start, limit and step {values} is too long")
        return length or 0
    trips = node.apply("ceil", node.apply("divide", node.apply("subtract", limit, start), step))
    # If the limit is a free size, the length may be integer arithmetic on it. Else the host measures it.
    sizes = known_sizes(node.cast(node.apply("maximum", trips, 0.0), INT64))
    return sizes[0] if sizes else node.add(indexing.MeasureRange(), *bounds).shape[1]


@converts("Range")
def number_range(node: OnnxNode) -> Tensor:
    start, limit, step = (node.as_scalar(node[position]) for position in range(3))
    if start.dtype.computed is start.dtype:
        # Mark the attribute as read: it applies only to 16-bit floats.
        node.integer("stash_type", 1)
    else:
        node.check_stash_type()
    if start.dtype.is_float:
        count = _float_range_length(node, start, limit, step)
    elif (first := known_sizes(start)) and (last := known_sizes(limit)) and step.value is not None:
        stride = int(step.value)
        require(stride != 0, "the step is 0")
        distance = last[0] - first[0] if stride > 0 else first[0] - last[0]
        count = ceil_divide(as_dim(maximum(distance, 0)), abs(stride))
    else:
        # The distance between the bounds may not fit their own type.
        wide = [node.cast(bound, INT64) for bound in (start, limit, step)]
        backwards = node.apply("floor_divide", node.apply("subtract", *wide[:2]), wide[2])
        count = node.size(node.apply("maximum", node.apply("negative", backwards), 0))
    return node.add(indexing.Range(count), start, step)


@converts("Trilu", "com.microsoft.Trilu")
def triangle(node: OnnxNode) -> Tensor:
    diagonal = node.optional(1) or node.graph.constant(0, INT64)
    return node.add(indexing.Triangle(node.flag("upper", True)), node[0], diagonal)


@converts("EyeLike")
def eye_like(node: OnnxNode) -> Tensor:
    require(node[0].rank == 2, f"the input has shape {list(node[0].shape)}, wanted rank 2")
    rows, columns = node[0].shape
    dtype = element_type(node.integer("dtype")) if "dtype" in node.attributes else node[0].dtype
    places = node.apply("add", indexing.counting(node.graph, rows), node.integer("k", 0))
    one, zero = (node.graph.constant(value, dtype) for value in (1, 0))
    return indexing.one_hot(node.graph, places, columns, one, zero)


@converts("ReverseSequence")
def reverse_sequence(node: OnnxNode) -> Tensor:
    source, batch, time = node[0], node.integer("batch_axis", 1), node.integer("time_axis", 0)
    require({batch, time} == {0, 1} and source.rank >= 2, f"the axes are {batch} and {time}, wanted 0 and 1")
    return indexing.reverse_sequences(node.graph, source, node[1], batch, time)


@converts("TopK")
def top_k(node: OnnxNode) -> list[Tensor]:
    count = node.graph.constant(node.integer("k"), INT64) if node.opset < 10 else node.as_scalar(node[1])
    return node.graph.add_all(selection.TopK(node.axis(-1), node.flag("largest", True)), node[0], count)


def _true_positions(node: OnnxNode, source: Tensor) -> Tensor:
    if source.value is not None:
        return node.graph.constant(np.argwhere(source.value).copy(), INT64)
    return node.add(selection.NonZero(), source)


@converts("NonZero")
def non_zero(node: OnnxNode) -> Tensor:
    return node.transpose(_true_positions(node, node[0]), (1, 0))


@converts("Compress")
def compress(node: OnnxNode) -> Tensor:
    source = node[0] if "axis" in node.attributes else node.reshape(node[0], (node[0].type.size,))
    found = _true_positions(node, node.reshape(node[1], (node[1].type.size,)))
    return indexing.gather(node.graph, source, node.reshape(found, found.shape[:1]), node.integer("axis", 0))


@converts("Unique")
def unique(node: OnnxNode) -> list[Tensor]:
    from weldnn.ops.unique import Unique

    has_axis = "axis" in node.attributes
    source = node[0] if has_axis else node.reshape(node[0], (node[0].type.size,))
    return node.graph.add_all(Unique(node.axis() if has_axis else 0, node.flag("sorted", True)), source)


@converts("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Tensor:
    defaults = (np.int64(0), np.float32(0), np.float32(-np.inf))
    thresholds = (
        node.as_scalar(node.optional(at) or node.graph.constant(default))
        for at, default in enumerate(defaults, 2)
    )
    return node.add(selection.NonMaxSuppression(node.flag("center_point_box")), node[0], node[1], *thresholds)

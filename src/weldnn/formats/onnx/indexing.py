"""Gathers, scatters, ranges and selections."""

from __future__ import annotations

import math

import numpy as np

from weldnn import limits
from weldnn.expr import INT64, as_dim, maximum
from weldnn.formats.onnx.node import Node, converts
from weldnn.graph import Tensor, ceil_divide, known_sizes, require
from weldnn.ops import indexing, selection
from weldnn.ops.movement import unstack

_COMBINATIONS = {
    "none": None,
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@converts("Gather")
def gather(node: Node) -> Tensor:
    return indexing.gather(node.graph, node[0], node[1], node.axis(0), from_end=True)


@converts("GatherElements")
def gather_elements(node: Node) -> Tensor:
    return node.add(indexing.GatherElements(node.axis(0), from_end=True), node[0], node[1])


@converts("GatherND")
def gather_nd(node: Node) -> Tensor:
    return node.add(indexing.GatherND(node.integer("batch_dims", 0), from_end=True), node[0], node[1])


@converts("ScatterElements", "Scatter", "ScatterND")
def scatter(node: Node) -> Tensor:
    combine = _COMBINATIONS[node.choice("reduction", *_COMBINATIONS)]
    if node.kind == "ScatterND":
        return node.add(indexing.ScatterND(combine=combine, from_end=True), node[0], node[1], node[2])
    return node.add(
        indexing.ScatterElements(node.axis(0), combine=combine, from_end=True), node[0], node[1], node[2]
    )


@converts("OneHot")
def one_hot(node: Node) -> Tensor:
    depth = node.size(node.cast(node[1], INT64))
    off, on = unstack(node.graph, node.reshape(node[2], (2,)), 0)
    return indexing.one_hot(node.graph, node[0], depth, on, off, node.integer("axis", -1), from_end=True)


@converts("Range")
def number_range(node: Node) -> Tensor:
    start, limit, step = (node.single(node[position]) for position in range(3))
    if start.dtype.is_float:
        span = node.apply("subtract", node.widened(limit), node.widened(start))
        trips = node.apply("ceil", node.apply("divide", span, node.widened(step)))
        require(trips.value is None or math.isfinite(trips.value), "the range has no end")
        count = node.size(
            node.cast(node.apply("clip", trips, parameters=(0.0, 2.0 * limits.TENSOR_ELEMENTS)), INT64)
        )
    elif (first := known_sizes(start)) and (last := known_sizes(limit)) and step.value is not None:
        stride = int(step.value)
        require(stride != 0, "the step is 0")
        distance = last[0] - first[0] if stride > 0 else first[0] - last[0]
        count = ceil_divide(as_dim(maximum(distance, 0)), abs(stride))
    else:
        backwards = node.apply("floor_divide", node.apply("subtract", start, limit), step)
        count = node.size(node.apply("maximum", node.apply("negative", backwards), 0))
    return node.add(indexing.Range(count), start, step)


@converts("Trilu", "com.microsoft.Trilu")
def triangle(node: Node) -> Tensor:
    diagonal = node.optional(1) or node.graph.constant(0, INT64)
    return node.add(indexing.Triangle(node.flag("upper", True)), node[0], diagonal)


@converts("TopK")
def top_k(node: Node) -> list[Tensor]:
    count = node.graph.constant(node.integer("k"), INT64) if node.opset < 10 else node[1]
    return node.graph.add_all(selection.TopK(node.axis(-1), node.flag("largest", True)), node[0], count)


@converts("NonZero")
def non_zero(node: Node) -> Tensor:
    source = node[0]
    if source.value is not None:
        return node.graph.constant(np.argwhere(source.value).T.copy(), INT64)
    return node.transpose(node.add(selection.NonZero(), source), (1, 0))


@converts("NonMaxSuppression")
def non_max_suppression(node: Node) -> Tensor:
    defaults = (np.int64(0), np.float32(0), np.float32(-np.inf))
    settings = (node.optional(at) or node.graph.constant(default) for at, default in enumerate(defaults, 2))
    return node.add(selection.NonMaxSuppression(node.flag("center_point_box")), node[0], node[1], *settings)

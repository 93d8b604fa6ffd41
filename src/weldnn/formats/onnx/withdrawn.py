"""Experimental operators that ONNX has withdrawn, and that ONNX Runtime still runs for old models."""

from __future__ import annotations

from weldnn.formats.onnx import movement
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.graph import Tensor, require, same_size
from weldnn.ops.movement import Slice

converts("DynamicSlice")(movement.slice_ranges)


def _image(node: OnnxNode) -> Tensor:
    require(node[0].rank == 4, f"the image has shape {list(node[0].shape)}, wanted rank 4")
    return node[0]


@converts("ImageScaler")
def scale_image(node: OnnxNode) -> Tensor:
    source = node.widened(_image(node))
    require(source.dtype.is_float, f"the image has type {source.dtype}, wanted a float")
    result = node.apply("multiply", source, node.number("scale", 1.0))
    if biases := node.attribute("bias", AttributeProto.FLOATS, None):
        same_size(source.shape[1], len(biases), f"there are {len(biases)} biases for {source.type}")
        column = node.reshape(node.graph.constant(list(biases), source.dtype), (len(biases), 1, 1))
        result = node.apply("add", result, column)
    return node.cast(result, node[0].dtype)


@converts("Scale")
def scale(node: OnnxNode) -> Tensor:
    return node.apply("affine", node[0], parameters=(node.number("scale", 1.0), 0.0))


@converts("Affine")
def affine(node: OnnxNode) -> Tensor:
    return node.apply("affine", node[0], parameters=(node.number("alpha", 1.0), node.number("beta", 0.0)))


@converts("ScaledTanh")
def scaled_tanh(node: OnnxNode) -> Tensor:
    return node.apply("scaled_tanh", node[0], parameters=(node.number("alpha"), node.number("beta")))


@converts("ParametricSoftplus")
def parametric_softplus(node: OnnxNode) -> Tensor:
    curve = node.apply("softplus", node.apply("multiply", node.widened(node[0]), node.number("beta")))
    return node.cast(node.apply("multiply", curve, node.number("alpha")), node[0].dtype)


@converts("Crop")
def crop(node: OnnxNode) -> Tensor:
    source, border, size = _image(node), node.integers("border"), node.integers("scale", ())
    require(
        len(border) == 4 and len(size) in (0, 2), f"the border is {list(border)} and the size {list(size)}"
    )
    left, top, right, bottom = border
    batch, channels, height, width = source.shape
    shape = batch, channels, *(size or (height - top - bottom, width - left - right))
    return node.add(Slice((0, 0, top, left), shape, (1,) * 4), source)

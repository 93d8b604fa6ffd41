"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, which stay packed."""

from __future__ import annotations

import math

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT64, UINT8, element_count
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.tensors import NARROW_INTEGERS
from weldnn.graph import Tensor, ceil_divide, normal_axis, replaced, require, same_shape
from weldnn.ops.elementwise import Where, clip
from weldnn.ops.indexing import gather
from weldnn.ops.movement import Broadcast
from weldnn.ops.weight_only import BlockDequantize, BlockFormat, WeightOnlyMatMul, packed

# At this `accuracy_level`, a file allows its activations to be rounded to 8 bits.
_INT8_ACCURACY = 4
# The values of bitsandbytes' codes: those of a 4-bit float, and quantiles of the normal distribution.
_FLOAT4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NORMAL_FLOAT4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _block_format(node: OnnxNode, depth: int) -> BlockFormat:
    bits, block = node.enumerated("bits", 4, 2, 8), node.integer("block_size", 128)
    require(block > 0 < depth, f"a row has {depth} weights in blocks of {block}")
    return BlockFormat(bits, block, depth)


def _zero_points(node: OnnxNode, form: BlockFormat, stored: Tensor | None, rows: int) -> Tensor:
    """From floats, or from bytes that are packed like the codes. The default is the middle of the range."""
    if stored is None:
        return node.graph.constant(form.middle, UINT8)
    if stored.dtype is not UINT8:
        return node.reshape(stored, (rows, form.blocks))
    row = BlockFormat(form.bits, form.blocks, form.blocks)
    stored = node.reshape(stored, (rows, math.ceil(form.blocks * form.bits / 8)))
    if stored.value is not None:
        return node.graph.constant(row.unpack(stored.value))
    ones = node.graph.constant(np.ones((rows, 1), np.float32))
    return node.add(BlockDequantize(row), stored, ones, node.graph.constant(0, UINT8))


def _sorted_by_block(node: OnnxNode, form: BlockFormat, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The activations and the codes, where input 4 names each column's block, as GPTQ's reordering does."""
    blocks = node.constant(4).reshape(-1)[: form.depth]
    order = np.argsort(blocks, kind="stable")
    if not np.array_equal(blocks[order], np.arange(form.depth) // form.block):
        raise UnsupportedModelError("a g_idx that does not give each block `block_size` columns")
    columns = form.unpack(node.scope.shape_inputs.value(codes))[:, order]
    source = gather(node.graph, node[0], node.graph.constant(order), -1)
    return source, node.graph.constant(form.pack(columns))


@converts("com.microsoft.MatMulNBits")
def packed_matmul(node: OnnxNode) -> Tensor:
    source, form, width = node[0], _block_format(node, node.integer("K")), node.integer("N")
    node.enumerated("weight_prepacked", 0)
    rounds_activations = node.enumerated("accuracy_level", *range(5)) == _INT8_ACCURACY
    stored, scales, zero_points, order, bias = node[1], node[2], *map(node.optional, (3, 4, 5))
    if stored.type.size == 0:
        # An adapter that is left out has empty weights.
        shape = (*source.shape[:-1], width)
        return node.add(Broadcast(shape), bias or node.cast(node.graph.constant(0), source.dtype))
    codes = node.reshape(stored, (width, math.ceil(form.blocks * form.block * form.bits / 8)))
    if order:
        source, codes = _sorted_by_block(node, form, codes)
    layer = WeightOnlyMatMul(form, form.activation_block if rounds_activations else 0)
    scales = node.reshape(scales, (width, form.blocks))
    return node.add(layer, source, codes, scales, _zero_points(node, form, zero_points, width), bias)


@converts("com.microsoft.MatMulBnb4")
def codebook_matmul(node: OnnxNode) -> Tensor:
    """The codes are one list, with the first in a byte's highest bits. Blocks run on from row to row."""
    depth, width, block = map(node.integer, ("K", "N", "block_size"))
    stored, scales = node.constant(1).reshape(-1), node.constant(2).reshape(-1)
    message = f"{stored.size} bytes and {scales.size} scales are not {width} by {depth} in blocks of {block}"
    require(min(depth, width, block) > 0 and stored.dtype == np.uint8, message)
    require(
        (stored.size, scales.size) == (ceil_divide(width * depth, 2), ceil_divide(width * depth, block)),
        message,
    )
    # The other values are for training.
    node.enumerated("training_mode", 0)
    node.enumerated("transB", 1)
    codebook = (_FLOAT4, _NORMAL_FLOAT4)[node.enumerated("quant_type", 1, 0)]
    # These shorter blocks start with each row.
    form = BlockFormat(4, math.gcd(block, depth), depth, codebook)
    codes = BlockFormat(4, block, width * depth).unpack((stored << 4 | stored >> 4)[None])
    scales = scales[np.arange(0, width * depth, form.block) // block]
    arrays = form.pack(codes.reshape(width, depth)), scales.reshape(width, form.blocks), np.uint8(0)
    return node.add(WeightOnlyMatMul(form), node[0], *map(node.graph.constant, arrays))


def _table_of_bytes(node: OnnxNode, axis: int) -> Tensor:
    """The real values of a table whose codes are packed into uint8 along its last axis."""
    stored, scales = node[0], node[2]
    require(stored.dtype is UINT8, f"the table is {stored.type}, wanted uint8, int4 or uint4")
    if axis != stored.rank - 1:
        raise UnsupportedModelError("a table of uint8 whose blocks do not lie along its last axis")
    form = _block_format(node, int(stored.shape[-1]) * 8 // node.enumerated("bits", 4, 2, 8))
    rows, shape = int(element_count(stored.shape[:-1])), replaced(stored.shape, axis, form.depth)
    message = f"the scales are {scales.type}, which does not fit a table of {list(shape)}"
    same_shape(scales.shape, replaced(shape, axis, ceil_divide(form.depth, form.block)), message)
    codes, scales = node.reshape(stored, (rows, stored.shape[-1])), node.reshape(scales, (rows, form.blocks))
    table = node.add(BlockDequantize(form), codes, scales, _zero_points(node, form, node.optional(3), rows))
    return node.reshape(table, shape)


@converts("com.microsoft.GatherBlockQuantized")
def packed_gather(node: OnnxNode) -> Tensor:
    stored, indices = node.value(0), node.cast(node[1], INT64)
    rank = stored.ndim if isinstance(stored, np.ndarray) else node[0].rank
    block_axis = normal_axis(node.integer("quantize_axis", 1), rank)
    if isinstance(stored, np.ndarray) and stored.dtype.name in NARROW_INTEGERS:
        bits, dtype = NARROW_INTEGERS[stored.dtype.name]
        node.enumerated("bits", bits)
        zero_points = np.zeros(()) if node.value(3) is None else node.constant(3)
        arrays = stored.astype(dtype.numpy), node.constant(2), zero_points.astype(dtype.numpy)
        table = packed(node.graph, *arrays, bits, block_axis, node.integer("block_size", 128))
    else:
        table = _table_of_bytes(node, block_axis)
    axis = normal_axis(node.integer("gather_axis", 0), rank)
    # Unlike ONNX's own gather, this one gives zeros for an index out of range.
    inside = clip(node.graph, indices, -int(table.shape[axis]), int(table.shape[axis]) - 1)
    is_inside = node.reshape(node.apply("equal", inside, indices), (*indices.shape, *[1] * (rank - 1 - axis)))
    rows = gather(node.graph, table, inside, axis, from_end=True)
    return node.add(Where(), is_inside, rows, node.graph.constant(0, rows.dtype))

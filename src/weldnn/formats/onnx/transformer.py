"""ONNX Runtime's fused attention and embedding layers, taken apart again.

Each becomes the nodes that an exporter writes for it, so the same passes and schedules apply.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT32, Dim, equal
from weldnn.formats.onnx import quantized
from weldnn.formats.onnx.fused import dequantized_product
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Shape, Tensor, broadcast_shapes, require, same_shape
from weldnn.ops.elementwise import Where
from weldnn.ops.indexing import counting, gather
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, drop_axes, insert_axis, slice_axis, split, unstack
from weldnn.ops.normalization import layer_norm
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import Reduce, Softmax

_LOWEST_FLOAT = -3.4028234663852886e38


def _as_heads(node: OnnxNode, rows: Tensor) -> Tensor:
    """[batch, sequence, heads * size] as [batch, heads, sequence, size]."""
    heads = node.integer("num_heads")
    message = f"{rows.type} cannot be cut into {heads} heads"
    require(rows.rank == 3 and heads > 0 and equal(rows.shape[2] % heads, 0), message)
    return node.transpose(node.reshape(rows, (*rows.shape[:2], heads, rows.shape[2] // heads)), (0, 2, 1, 3))


def _is_visible(node: OnnxNode, mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Which keys a mask leaves, as [batch, 1, queries or 1, keys]."""
    require(mask.dtype.is_integer, f"the mask has type {mask.dtype}, wanted integers")
    if mask.rank in (2, 3):
        rows = mask if mask.rank == 3 else insert_axis(node.graph, mask, 1)
        return node.apply("greater", insert_axis(node.graph, rows, 1), 0)
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise UnsupportedModelError(f"a mask of shape {list(mask.shape)}")
    # A list has each sequence's end, and may go on with each one's start.
    lists = 2 if mask.shape[0] == 2 * batch else 1
    ends, *starts = unstack(node.graph, node.reshape(mask, (lists, batch, 1, 1, 1)), 0)
    positions = counting(node.graph, keys, mask.dtype)
    is_before_end = node.apply("less", positions, ends)
    if not starts:
        return is_before_end
    return node.apply("and", is_before_end, node.apply("greater_equal", positions, *starts))


def _mask_term(node: OnnxNode, mask: Tensor | None, scores: Shape) -> Tensor | None:
    """What padding and causality add to the scores, if anything."""
    batch, _, queries, keys = scores
    term = zero = node.graph.constant(0, FLOAT32)
    filtered = node.graph.constant(node.number("mask_filter_value", -10000.0), FLOAT32)
    if mask:
        term = node.add(Where(), _is_visible(node, mask, batch, keys), zero, filtered)
    if node.flag("unidirectional"):
        column = node.reshape(counting(node.graph, queries, INT32), (queries, 1))
        is_ahead = node.apply("greater", counting(node.graph, keys, INT32), column)
        term = node.add(Where(), is_ahead, node.graph.constant(_LOWEST_FLOAT, FLOAT32), term)
    return None if term is zero else term


def _attend(node: OnnxNode, heads: Sequence[Tensor], mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """From queries, keys and values [batch, heads, sequence, size] to [batch, sequence, heads * size]."""
    queries, keys, values = heads
    scale = node.number("scale", 0.0) or 1 / math.sqrt(max(int(queries.shape[3]), 1))
    scores = node.apply("multiply", node.add(MatMul(), queries, node.transpose(keys, (0, 1, 3, 2))), scale)
    for term in filter(None, (bias, _mask_term(node, mask, scores.shape))):
        message = f"a mask or bias of shape {list(term.shape)} does not fit the scores {list(scores.shape)}"
        same_shape(broadcast_shapes(term.shape, scores.shape), scores.shape, message)
        scores = node.apply("add", scores, node.widened(term))
    mixed = node.transpose(node.add(MatMul(), node.add(Softmax(3), scores), values), (0, 2, 1, 3))
    return node.reshape(mixed, (*mixed.shape[:2], mixed.shape[2] * mixed.shape[3]))


def _projected_heads(node: OnnxNode, project: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> list[Tensor]:
    """Queries, keys and values, whose weights lie side by side in input 1.

    `project` gives each in turn. Its argument cuts that one's columns from a tensor that has all three's.
    """
    # These say how a cache is kept and how heads are rotated. A node that asks for either is refused.
    for name in ("past_present_share_buffer", "do_rotary", "rotary_embedding_dim"):
        node.enumerated(name, 0)
    require(node[1].rank == 2, f"the weights have shape {list(node[1].shape)}, wanted rank 2")
    total = int(node[1].shape[1])
    widths = node.integers("qkv_hidden_sizes", ()) or (total // 3,) * 3
    require(len(widths) == 3 and sum(widths) == total, f"the {total} columns are not three of {list(widths)}")

    def columns(start: int, width: int, whole: Tensor) -> Tensor:
        return whole if whole.type.size == 1 else slice_axis(node.graph, whole, -1, start, width)

    parts = zip(itertools.accumulate(widths, initial=0), widths)
    return [_as_heads(node, project(functools.partial(columns, *part))) for part in parts]


@converts("com.microsoft.Attention")
def attention(node: OnnxNode) -> Tensor:
    def project(columns: Callable[[Tensor], Tensor]) -> Tensor:
        bias = node.optional(2)
        return node.widened(node.add(MatMul(), node[0], columns(node[1]), bias and columns(bias)))

    result = _attend(node, _projected_heads(node, project), node.optional(3), node.optional(5))
    return node.cast(result, node[0].dtype)


@converts("com.microsoft.QAttention")
def quantized_attention(node: OnnxNode) -> Tensor:
    """Only the projections are in integers."""

    def project(columns: Callable[[Tensor], Tensor]) -> Tensor:
        zero_points = node.optional(6), node.optional(7) and columns(node[7])
        product = quantized.integer_matmul(node, node[0], columns(node[1]), *zero_points)
        rows = dequantized_product(node, product, node.widened(node[3]), node.widened(columns(node[4])))
        return node.apply("add", rows, node.widened(columns(node[2])))

    return node.cast(_attend(node, _projected_heads(node, project), node.optional(5), None), node[2].dtype)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> Tensor:
    if not (node.optional(1) and node.optional(2)):
        raise UnsupportedModelError("packed keys and values")
    parts = [node.widened(node[position]) for position in range(3)]
    require(all(part.rank in (3, 4) for part in parts), "the queries, keys and values must have rank 3 or 4")
    # Keys and values that are already cut into heads have had their bias added.
    if bias := node.optional(3):
        widths = tuple(part.shape[-1] * (part.shape[1] if part.rank == 4 else 1) for part in parts)
        biases = split(node.graph, node.widened(bias), 0, widths)
        parts = [node.apply("add", part, own) if part.rank == 3 else part for part, own in zip(parts, biases)]
    heads = [
        _as_heads(node, parts[0]),
        *(part if part.rank == 4 else _as_heads(node, part) for part in parts[1:]),
    ]
    return node.cast(_attend(node, heads, node.optional(4), node.optional(5)), node[0].dtype)


@converts("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
def embedding(node: OnnxNode) -> list[Tensor]:
    """The sum of the embeddings of words, positions and segments, normalised, and each sequence's length."""
    is_quantized, words = node.kind == "com.microsoft.QEmbedLayerNormalization", node[0]
    require(words.rank == 2, f"the tokens have shape {list(words.shape)}, wanted rank 2")

    def real(position: int, rows: Tensor | None = None) -> Tensor:
        """An input, or these rows of it, as floats."""
        if not is_quantized:
            return node.widened(rows or node[position])
        # The five tensors' scales, and then their zero points, come after the mask.
        parameters = (node.as_scalar(node[position + step]) for step in (6, 11))
        return node.add(Dequantize(), rows or node[position], *parameters)

    if not is_quantized and node.optional(8):
        positions = gather(node.graph, node[3], node[8], 0)
    else:
        positions = slice_axis(node.graph, node[3], 0, 0, words.shape[1])
    summed = node.apply("add", real(2, gather(node.graph, node[2], words, 0)), real(3, positions))
    if node.optional(1):
        summed = node.apply("add", summed, real(4, gather(node.graph, node[4], node[1], 0)))
    result = layer_norm(node.graph, summed, real(5), real(6), node.number("epsilon", 1e-12), (2,))
    # This only tells whether there is a second output.
    node.enumerated("mask_index_type", 1, 0)
    mask = node.optional(7) or node.add(Broadcast(words.shape), node.graph.constant(0, INT32))
    lengths = node.add(Reduce("sum", (1,)), node.cast(node.apply("equal", mask, 1), INT32))
    dtype = FLOAT32 if is_quantized else node[2].dtype
    return [node.cast(result, dtype), drop_axes(node.graph, lengths, (1,)), node.cast(summed, dtype)]

"""ONNX Runtime's fused attention and embedding layers for encoders and older decoders."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT32, Dim, as_dim, equal, select
from weldnn.formats.onnx import quantized
from weldnn.formats.onnx.fused import dequantized_product
from weldnn.formats.onnx.heads import after_past, as_rows, attended, in_heads, scale_for, swapped
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, require
from weldnn.ops.attention import Attention
from weldnn.ops.elementwise import Where
from weldnn.ops.indexing import counting, gather
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, drop_axes, insert_axis, slice_axis, split, stack, unstack
from weldnn.ops.normalization import layer_norm
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import Reduce

_LOWEST_FLOAT = -3.4028234663852886e38
# A mask term below this swallows any score.
_SWALLOWING = -1e30


def _as_heads(node: OnnxNode, rows: Tensor) -> Tensor:
    return swapped(node, in_heads(node, rows, node.integer("num_heads")))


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


def _attend(
    node: OnnxNode,
    heads: Sequence[Tensor],
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The result [batch, sequence, heads * size], the present keys and values, and the scores if named."""
    graph, queries = node.graph, heads[0]
    present = [after_past(node, old, new) for old, new in zip(past, heads[1:])]
    (batch, _, count, _), length = queries.shape, present[0].shape[2]
    is_causal, fill, term = node.flag("unidirectional"), node.number("mask_filter_value", -10000.0), None
    # A lone query sees every key.
    starts = graph.literal([as_dim(select(equal(count, 1), length - 1, length - heads[1].shape[2]))])
    if mask:
        choices = (graph.constant(value, FLOAT32) for value in (0, fill))
        term = node.add(Where(), _is_visible(node, mask, batch, length), *choices)
    if term and is_causal and fill < _SWALLOWING:
        # Later keys get the lowest float. So a query that sees only padding takes those too, and is not NaN.
        position = node.apply("add", node.reshape(counting(graph, count), (count, 1)), starts)
        is_ahead, is_causal = node.apply("greater", counting(graph, length), position), False
        term = node.add(Where(), is_ahead, graph.constant(_LOWEST_FLOAT, FLOAT32), term)
    layer = Attention(scale_for(node, queries), after=0 if is_causal else None)
    others = ("bias", bias), ("bias", term), ("starts", starts if is_causal else None)
    result, scores = attended(
        node, layer, (queries, *present), others, "masked" if node.has_output(3) else None
    )
    return as_rows(node, result), present, scores


def _attend_with_stacked_past(
    node: OnnxNode, heads: Sequence[Tensor], past: Tensor | None, mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The result and the present, whose first axis has the keys and then the values, as in the past."""
    if past:
        require(past.rank == 5, f"the past has shape {list(past.shape)}, wanted rank 5")
        past = node.reshape(past, (2, *past.shape[1:]))
    result, present, _ = _attend(
        node, heads, unstack(node.graph, past, 0) if past else (None, None), mask, bias
    )
    # The bias has the type of the results, if the input does not.
    dtype = node[0].dtype if node[0].dtype.is_float else node[2].dtype
    return [
        node.cast(each, dtype)
        for each in (result, *([stack(node.graph, present, 0)] if node.has_output(1) else []))
    ]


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
def attention(node: OnnxNode) -> list[Tensor]:
    def project(columns: Callable[[Tensor], Tensor]) -> Tensor:
        bias = node.optional(2)
        return node.widened(node.add(MatMul(), node[0], columns(node[1]), bias and columns(bias)))

    return _attend_with_stacked_past(node, _projected_heads(node, project), *map(node.optional, (4, 3, 5)))


@converts("com.microsoft.QAttention")
def quantized_attention(node: OnnxNode) -> list[Tensor]:
    """Only the projections are in integers."""

    def project(columns: Callable[[Tensor], Tensor]) -> Tensor:
        zero_points = node.optional(6), node.optional(7) and columns(node[7])
        product = quantized.integer_matmul(node, node[0], columns(node[1]), *zero_points)
        rows = dequantized_product(node, product, node.widened(node[3]), node.widened(columns(node[4])))
        return node.apply("add", rows, node.widened(columns(node[2])))

    return _attend_with_stacked_past(
        node, _projected_heads(node, project), node.optional(8), node.optional(5), None
    )


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: OnnxNode) -> list[Tensor | None]:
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
    past = node.optional(6), node.optional(7)
    result, present, scores = _attend(node, heads, past, node.optional(4), node.optional(5))
    return [each and node.cast(each, node[0].dtype) for each in (result, *present, scores)]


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

"""ONNX's own attention, and the update of a cache for it."""

from __future__ import annotations

import math

from weldnn.expr import BOOL, FLOAT64, INT64, Dim, equal, float_type
from weldnn.formats.onnx.heads import after_past, as_rows, attended, in_heads, swapped
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.standard import TensorProto
from weldnn.graph import Tensor, can_decide, decide, require
from weldnn.ops.attention import Attention, CacheUpdate
from weldnn.ops.elementwise import Where
from weldnn.ops.indexing import counting, gather
from weldnn.ops.movement import Pad


def _heads(node: OnnxNode, position: int, count: str) -> Tensor:
    source = node[position]
    require(source.rank == node[0].rank in (3, 4), "the queries, keys and values must all have rank 3 or 4")
    if source.rank == 3:
        return swapped(node, in_heads(node, source, node.integer(count)))
    stated = node.integer(count, 0)
    require(not stated or equal(source.shape[1], stated), f"{count} is {stated}, unlike in {source.type}")
    return source


def _bias(node: OnnxNode, like: Tensor, length: Dim) -> Tensor | None:
    """The mask as a term of the scores. One that is shorter than the keys hides the rest."""
    mask = node.optional(3)
    if mask is None:
        return None
    zero, hidden = (node.graph.constant(value, like.dtype.computed) for value in (0, -math.inf))
    bias = node.add(Where(), mask, zero, hidden) if mask.dtype is BOOL else node.cast(mask, zero.dtype)
    size = bias.shape[-1] if bias.rank else length
    # Before opset 24 the last axis broadcasts, like the others.
    if (
        node.opset < 24
        or size == length
        or (can_decide(size, length) and decide(equal(size, length), usual=True))
    ):
        return bias
    require(size <= length, f"the mask {mask.type} is longer than the {length} keys")
    return node.add(Pad((*[(0, 0)] * (bias.rank - 1), (0, length - size))), bias, hidden)


def _window(node: OnnxNode, name: str) -> int | None:
    size = node.integer(name, -1)
    require(size >= -1, f"{name} is {size}, wanted -1 or more")
    # No sequence is longer than this, and positions stay within int32.
    return None if size < 0 or size >= 2**30 else size


@converts("Attention")
def attention(node: OnnxNode) -> list[Tensor | None]:
    graph, past, lengths = node.graph, (node.optional(4), node.optional(5)), node.optional(6)
    require(bool(past[0]) == bool(past[1]), "there is a past of only the keys or only the values")
    require(not (past[0] and lengths), "there is both a past and nonpad_kv_seqlen")
    queries = _heads(node, 0, "q_num_heads")
    keys, values = (after_past(node, old, _heads(node, at, "kv_num_heads")) for at, old in enumerate(past, 1))
    starts: Tensor | None
    if lengths:
        starts = node.apply("subtract", lengths, graph.literal(queries.shape[2:3]))
    else:
        starts = graph.literal(past[0].shape[2:3]) if past[0] else None
    before, after = _window(node, "left_window_size"), _window(node, "right_window_size")
    layer = Attention(
        scale=node.number("scale") if "scale" in node.attributes else max(int(queries.shape[3]), 1) ** -0.5,
        softcap=max(node.number("softcap", 0.0), 0.0),
        before=before,
        after=0 if node.flag("is_causal") else after,
        empty_is_zero=True,
    )
    # The softmax is never taken in less than float32.
    narrow = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
    is_double = node.enumerated("softmax_precision", *narrow, TensorProto.DOUBLE) == TensorProto.DOUBLE
    is_double = is_double or float_type(queries.dtype, values.dtype) is FLOAT64
    heads = [node.cast(each, FLOAT64) if is_double else each for each in (queries, keys, values)]
    step = ("scaled", "capped", "masked", "probabilities")[
        node.enumerated("qk_matmul_output_mode", 0, 1, 2, 3)
    ]
    others = ("bias", _bias(node, heads[0], keys.shape[2])), ("lengths", lengths), ("starts", starts)
    result, scores = attended(node, layer, heads, others, step if node.has_output(3) else None)
    result = node.cast(result if node[0].rank == 4 else as_rows(node, result), queries.dtype)
    return [result, keys, values, scores and node.cast(scores, queries.dtype)]


@converts("TensorScatter")
def tensor_scatter(node: OnnxNode) -> Tensor:
    cache, new, axis = node[0], node[1], node.axis(-2)
    require(axis > 0 and new.rank == cache.rank, f"cannot write {new.type} on axis {axis} of {cache.type}")
    length, count = cache.shape[axis], new.shape[axis]
    require(count <= length, f"the update {new.type} is longer than the cache {cache.type}")
    starts = node.optional(2) or node.graph.constant(0, INT64)
    if node.choice("mode", "linear", "circular") == "circular":
        return node.add(CacheUpdate(axis, length, is_circular=True), cache, new, starts)
    # Picking each start from the list of valid ones reports one that leaves no room.
    starts = gather(node.graph, counting(node.graph, length - count + 1), starts, 0)
    return node.add(CacheUpdate(axis, length), cache, new, starts)

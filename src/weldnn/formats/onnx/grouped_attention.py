"""ONNX Runtime's attention for language models, which rotates its heads and keeps a cache."""

from __future__ import annotations

import math

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT32, Dim, as_dim, maximum
from weldnn.formats.onnx.heads import as_rows, attended, check_past, in_heads, scale_for, swapped
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.rotary import angles_at, consecutive, rotated
from weldnn.graph import Tensor, replaced, require
from weldnn.ops.attention import Attention, CacheUpdate
from weldnn.ops.elementwise import Where
from weldnn.ops.movement import Broadcast, Pad, slice_axis, split
from weldnn.ops.normalization import layer_norm


def _positions(node: OnnxNode, starts: Tensor, total: Dim) -> Tensor:
    """The position of each new token, for its rotation."""
    count, given = node[0].shape[1], node.optional(9)
    if given is None:
        return consecutive(node, starts, count)
    require(given.rank == 2, f"the positions have shape {list(given.shape)}, wanted rank 2")
    # A first prompt counts on from the first of these, whatever the others are.
    first = slice_axis(node.graph, node.reshape(given, (-1,)), 0, 0, 1)
    is_prompt = node.apply("equal", node.graph.literal([count]), node.graph.literal([total]))
    return node.add(Where(), is_prompt, consecutive(node, first, count), given)


def _new_heads(node: OnnxNode, starts: Tensor, total: Dim) -> list[Tensor]:
    """The queries, keys and values of the new tokens, as [batch, heads, sequence, size]."""
    graph, heads, shared = node.graph, node.integer("num_heads"), node.integer("kv_num_heads")
    has_norms = node.optional(14) or node.optional(15)
    if node.optional(1):
        *turning, values = (
            in_heads(node, node[at], count) for at, count in enumerate((heads, shared, shared))
        )
    else:
        # Queries and keys that lie side by side are rotated by one kernel.
        counts = (heads, shared, shared) if has_norms else (heads + shared, shared)
        *turning, values = split(graph, in_heads(node, node[0], heads + 2 * shared), 2, counts)
    common = node.number("qk_norm_epsilon", 1e-6)
    epsilons = [node.number(f"{letter}_norm_epsilon", common) for letter in "qk"]
    if has_norms:
        turning = [
            layer_norm(graph, part, node[position], None, epsilon, (3,), centre=False)
            for part, position, epsilon in zip(turning, (14, 15), epsilons)
        ]
    is_interleaved = node.flag("rotary_interleaved")
    if node.flag("do_rotary"):
        tables = angles_at(node, 7, _positions(node, starts, total))
        turning = [rotated(node, part, tables, is_interleaved) for part in turning]
    if len(turning) == 1:
        turning = split(graph, turning[0], 2, (heads, shared))
    return [swapped(node, part) for part in (*turning, values)]


def _present(node: OnnxNode, past: Tensor | None, new: Tensor, starts: Tensor, total: Dim) -> Tensor:
    """The past with the new entries written in. A past that has room for them keeps its length."""
    past = past or node.add(Broadcast(replaced(new.shape, 2, 0)), node.graph.constant(0, new.dtype))
    check_past(past, new)
    if past.dtype is not new.dtype:
        raise UnsupportedModelError(f"a cache of {past.dtype} for keys and values of {new.dtype}")
    if not node.optional(16):
        message = f"the past {past.type} and {new.shape[2]} new tokens do not fill a sequence of {total}"
        require(total <= past.shape[2] + new.shape[2], message)
    return node.add(CacheUpdate(2, as_dim(maximum(past.shape[2], total))), past, new, starts)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(node: OnnxNode) -> list[Tensor | None]:
    node.enumerated("kv_cache_bit_width", 0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")
    graph, total = node.graph, node.size(node[6])
    require(node[0].rank == 3, f"the queries have shape {list(node[0].shape)}, wanted rank 3")
    batch, count, _ = node[0].shape
    lengths = node.apply("add", node.reshape(node[5], (batch,)), 1)
    # A prompt that is padded on its right is shorter than its count of tokens, and starts at 0.
    added = node.optional(16) or graph.literal([count], INT32)
    starts = node.apply("maximum", node.apply("subtract", lengths, added), 0)
    queries, keys, values = _new_heads(node, starts, total)
    window, is_causal = node.integer("local_window_size", -1), node.flag("causal", True)
    require(window == -1 or (window > 0 and is_causal), f"local_window_size is {window}")
    layer = Attention(
        scale=scale_for(node, queries),
        softcap=max(node.number("softcap", 0.0), 0.0),
        # The window includes the query's own position.
        before=window - 1 if window > 0 else None,
        after=0 if is_causal else None,
        # A padding token may lie too far past the end to see any key.
        empty_is_zero=window > 0,
    )
    is_smooth = node.enumerated("smooth_softmax", -1, 0, 1) == 1
    sinks = node.optional(11) or (graph.constant(0, FLOAT32) if is_smooth else None)
    step = (None, "masked", "probabilities")[node.enumerated("qk_output", 0, 1, 2)]
    if node.flag("sliding_window_cache"):
        from weldnn.formats.onnx.window_cache import attend_in_window

        if step:
            raise UnsupportedModelError("the scores of attention with a sliding_window_cache")
        result, *present = attend_in_window(node, layer, (queries, keys, values), starts, lengths, sinks)
        return [as_rows(node, result), *present]
    # A layer that shares another's cache has no keys of its own.
    keys, values = (
        past if past and new.shape[2] == 0 else _present(node, past, new, starts, total)
        for past, new in ((node.optional(3), keys), (node.optional(4), values))
    )
    bias = node.optional(10) and _bias_for(node, keys.shape[2])
    others = ("lengths", lengths), ("starts", starts), ("bias", bias), ("sinks", sinks)
    result, scores = attended(node, layer, (queries, keys, values), others, step)
    if scores and step == "masked":
        # The scores of the keys that a query does not see are given as zeros.
        scores = node.add(
            Where(), node.apply("equal", scores, -math.inf), graph.constant(0, scores.dtype), scores
        )
    return [as_rows(node, result), keys, values, scores and slice_axis(graph, scores, 3, 0, total)]


def _bias_for(node: OnnxNode, length: Dim) -> Tensor:
    """The bias covers the sequence, and a cache may be longer."""
    bias = node[10]
    require(bias.rank == 4, f"the bias has shape {list(bias.shape)}, wanted rank 4")
    require(bias.shape[3] >= node.size(node[6]), f"the bias {bias.type} is shorter than the sequence")
    return node.add(Pad(((0, 0), (0, 0), (0, 0), (0, length - bias.shape[3]))), bias)

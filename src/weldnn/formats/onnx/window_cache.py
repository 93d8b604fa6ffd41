"""A `GroupQueryAttention` whose cache holds only the latest keys and values, from its first row on.

When the cache is full, its oldest `capacity - window + 1` rows are dropped at once. So how many rows are in
use depends only on the count of tokens so far. A step may drop keys that its first queries still see:

    staged = the rows in use, and then the new ones
    result = attention over staged
    present = staged, without the rows that are dropped
"""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT32, Dim, as_dim, as_expr, equal, maximum
from weldnn.formats.onnx.heads import attended, check_past
from weldnn.formats.onnx.node import OnnxNode
from weldnn.formats.onnx.rotary import consecutive
from weldnn.graph import Tensor, require
from weldnn.ops.attention import Attention, CacheUpdate
from weldnn.ops.indexing import gather
from weldnn.ops.movement import Broadcast


def attend_in_window(
    node: OnnxNode,
    layer: Attention,
    heads: Sequence[Tensor],
    starts: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
) -> list[Tensor]:
    """The result, and the present keys and values.

    `starts` and `lengths` count each sequence's tokens before and after this step.
    """
    require(layer.before is not None, "a sliding_window_cache needs a local_window_size")
    (queries, *new), pasts, window = heads, (node[3], node[4]), node.integer("local_window_size")
    for past, own in zip(pasts, new):
        check_past(past, own)
        if past.dtype is not own.dtype or own.shape[2] == 0:
            raise UnsupportedModelError(f"a sliding_window_cache of {past.type} for new entries {own.type}")
    batch, _, count, _ = queries.shape
    given = as_expr(pasts[0].shape[2])
    # ONNX Runtime wants the whole window from the start. Loops that start with an empty past work here too.
    is_start = equal(given, 0) & (as_expr(node.size(node[6])) <= count)
    require((given >= window) | is_start, f"the cache {pasts[0].type} is shorter than the window of {window}")
    capacity = as_dim(maximum(given, window))
    dropped_before, dropped_after = (_dropped(node, each, capacity, window) for each in (starts, lengths))
    starts, lengths = (node.apply("subtract", each, dropped_before) for each in (starts, lengths))
    staged = [node.add(CacheUpdate(2, capacity + count), *pair, starts) for pair in zip(pasts, new)]
    if bias := node.optional(10):
        # Its columns count from the first token.
        require(bias.rank == 4, f"the bias has shape {list(bias.shape)}, wanted rank 4")
        require(bias.shape[3] >= node.size(node[6]), f"the bias {bias.type} is shorter than the sequence")
        bias = _run_of(node, node.add(Broadcast((batch, 1, 1, 1)), bias), 3, dropped_before, capacity + count)
    others = ("lengths", lengths), ("starts", starts), ("bias", bias), ("sinks", sinks)
    result, _ = attended(node, layer, (queries, *staged), others)
    shift = node.apply("subtract", dropped_after, dropped_before)
    return [result, *(_run_of(node, each, 2, shift, capacity) for each in staged)]


def _dropped(node: OnnxNode, tokens: Tensor, capacity: Dim, window: int) -> Tensor:
    """How many of these tokens have left the cache."""
    at_once, held = (node.graph.literal([size], INT32) for size in (capacity - window + 1, window))
    excess = node.apply("maximum", node.apply("subtract", tokens, held), 0)
    return node.apply("multiply", node.apply("floor_divide", excess, at_once), at_once)


def _run_of(node: OnnxNode, source: Tensor, axis: int, firsts: Tensor, count: Dim) -> Tensor:
    """For each sequence, `count` entries from its own first one. Past the end the last one repeats."""
    places = consecutive(node, firsts, count)
    last = node.graph.literal([source.shape[axis] - 1], places.dtype)
    return gather(node.graph, source, node.apply("minimum", places, last), axis, batch_axes=1)

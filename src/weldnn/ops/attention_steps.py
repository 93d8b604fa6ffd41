"""Attention written out as matmuls and a softmax: for devices without a kernel, and to give its scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from weldnn.expr import INT64, Dim
from weldnn.graph import Graph, Tensor, replaced
from weldnn.ops.attention import Attention
from weldnn.ops.elementwise import Where, apply, as_type
from weldnn.ops.indexing import counting
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Concat, reshape, slice_axis, transpose
from weldnn.ops.reduction import Reduce, Softmax


class Steps(NamedTuple):
    """The scores [B, H, S, T] after each step, and the result."""

    scaled: Tensor
    capped: Tensor
    masked: Tensor
    probabilities: Tensor
    result: Tensor


def written_out(
    graph: Graph, op: Attention, heads: Sequence[Tensor], others: Sequence[tuple[str, Tensor]]
) -> Steps:
    """`heads` are the queries, keys and values, and `others` the further inputs with their names."""
    dtype = heads[0].dtype.computed
    queries, keys, values = (as_type(graph, each, dtype) for each in heads)
    (batch, head_count, count, _), (_, shared, length, _) = queries.shape, values.shape

    def named(name: str) -> list[Tensor]:
        return [
            as_type(graph, each, dtype) if each.dtype.is_float else each
            for own, each in others
            if own == name
        ]

    def where(condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
        choices = (
            each if isinstance(each, Tensor) else graph.constant(each, dtype) for each in (chosen, otherwise)
        )
        return graph.add(Where(), condition, *choices)

    def product(left: Tensor, right: Tensor) -> Tensor:
        """The heads that share their keys become more rows of one matmul, so no key is repeated."""
        sharing = 1 if shared == head_count else head_count // shared
        rows = graph.add(
            MatMul(), reshape(graph, left, (batch, shared, sharing * count, left.shape[3])), right
        )
        return reshape(graph, rows, (batch, head_count, count, right.shape[3]))

    scaled = capped = apply(
        graph, "multiply", product(queries, transpose(graph, keys, (0, 1, 3, 2))), op.scale
    )
    if op.softcap:
        capped = apply(graph, "tanh", apply(graph, "multiply", scaled, 1 / op.softcap))
        capped = apply(graph, "multiply", capped, op.softcap)
    masked, biases = capped, named("bias")
    for keep in named("keep"):
        masked = where(keep, masked, 0)
    for bias in biases:
        masked = apply(graph, "add", masked, bias)
    if is_visible := _is_visible(graph, op, count, length, named("starts"), named("lengths")):
        masked, biases = where(is_visible, masked, -math.inf), [*biases, where(is_visible, 0, -math.inf)]
        if named("lengths"):
            # The rest of a cache may hold anything, and a weight of zero does not undo a NaN.
            is_seen = graph.add(Reduce("maximum", (2,)), biases[-1])
            values = where(transpose(graph, apply(graph, "equal", is_seen, 0), (0, 1, 3, 2)), values, 0)
    scores = masked
    for sinks in named("sinks"):
        column = graph.add(
            Broadcast(replaced(masked.shape, 3, 1)), reshape(graph, sinks, (sinks.type.size, 1, 1))
        )
        scores = graph.add(Concat(3), scores, column)
    probabilities = graph.add(Softmax(3), scores)
    if named("sinks"):
        probabilities = slice_axis(graph, probabilities, 3, 0, length)
    elif op.empty_is_zero and (named("bias") or named("starts") or named("lengths") or op.before is not None):
        # The masks tell which rows are empty. They are smaller than the scores, and layers share them.
        total = functools.reduce(functools.partial(apply, graph, "add"), biases or [graph.constant(0, dtype)])
        peaks = graph.add(Reduce("maximum", (total.rank - 1,)), total) if total.rank else total
        probabilities = where(apply(graph, "equal", peaks, -math.inf), 0, probabilities)
    steps = scaled, capped, masked, probabilities, product(probabilities, values)
    return Steps(*(as_type(graph, each, heads[0].dtype) for each in steps))


def _is_visible(
    graph: Graph, op: Attention, queries: Dim, keys: Dim, starts: list[Tensor], lengths: list[Tensor]
) -> Tensor | None:
    """Which keys each query sees, as [B or 1, 1, S or 1, T]. None if it sees all."""

    def by_image(tensor: Tensor) -> Tensor:
        return reshape(graph, as_type(graph, tensor, INT64), (tensor.type.size, 1, 1, 1))

    key = reshape(graph, counting(graph, keys), (1, 1, 1, keys))
    position = reshape(graph, counting(graph, queries), (queries, 1))
    for start in starts:
        position = apply(graph, "add", position, by_image(start))
    tests = [apply(graph, "less", key, by_image(each)) for each in lengths]
    if op.after is not None:
        tests.append(apply(graph, "less_equal", key, apply(graph, "add", position, op.after)))
    if op.before is not None:
        tests.append(apply(graph, "greater_equal", key, apply(graph, "subtract", position, op.before)))
    return functools.reduce(functools.partial(apply, graph, "and"), tests) if tests else None

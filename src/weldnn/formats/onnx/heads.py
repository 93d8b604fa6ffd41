"""What the converters of attention share: cutting rows into heads, the past, and the operator itself."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.expr import FLOAT32, Dim, equal
from weldnn.formats.onnx.node import OnnxNode
from weldnn.graph import Tensor, broadcast_shapes, cases, require, same_shape
from weldnn.ops.attention import Attention, attend
from weldnn.ops.broadcasting import fitted_to
from weldnn.ops.movement import Concat


def in_heads(node: OnnxNode, rows: Tensor, count: Dim) -> Tensor:
    """[batch, sequence, heads * size] as [batch, sequence, heads, size]."""
    message = f"{rows.type} cannot be cut into {count} heads"
    require(rows.rank == 3 and count > 0 and equal(rows.shape[2] % count, 0), message)
    return node.reshape(rows, (*rows.shape[:2], count, rows.shape[2] // count))


def swapped(node: OnnxNode, heads: Tensor) -> Tensor:
    """From [batch, sequence, heads, size] to [batch, heads, sequence, size], or back."""
    return node.transpose(heads, (0, 2, 1, 3))


def as_rows(node: OnnxNode, heads: Tensor) -> Tensor:
    """[batch, heads, sequence, size] as [batch, sequence, heads * size]."""
    batch, count, length, size = heads.shape
    return node.reshape(swapped(node, heads), (batch, length, count * size))


def check_past(past: Tensor, new: Tensor) -> None:
    require(past.rank == 4, f"the past has shape {list(past.shape)}, wanted rank 4")
    # Files leave the size of a head free, so that a quantised cache would fit too.
    cases.settle_size(past.shape[3], new.shape[3])


def after_past(node: OnnxNode, past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    check_past(past, new)
    return node.add(Concat(2), past, node.cast(new, past.dtype))


def scale_for(node: OnnxNode, queries: Tensor) -> float:
    """ONNX Runtime's operators take a scale of 0 for the usual one."""
    return node.number("scale", 0.0) or 1 / math.sqrt(max(int(queries.shape[3]), 1))


def attended(
    node: OnnxNode,
    layer: Attention,
    heads: Sequence[Tensor],
    others: Sequence[tuple[str, Tensor | None]],
    step: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the scores after the `step` with this name in `attention_steps.Steps`, if any."""
    require(all(each.rank == 4 for each in heads), "the queries, keys and values do not have the same rank")
    queries, keys, values = heads
    scores = (*queries.shape[:3], keys.shape[2])
    given = [
        (name, fitted_to(node.graph, tensor, scores) if name == "bias" else tensor)
        for name, tensor in others
        if tensor is not None
    ]
    sizes = (size for each in heads for size in each.shape[1::2])
    if step is None and queries.dtype.computed is FLOAT32 and all(isinstance(size, int) for size in sizes):
        return attend(node.graph, layer, queries, keys, values, given), None
    from weldnn.ops.attention_steps import written_out

    for bias in (tensor for name, tensor in given if name == "bias"):
        message = f"a mask or bias of shape {list(bias.shape)} does not fit the scores {list(scores)}"
        same_shape(broadcast_shapes(bias.shape, scores), scores, message)
    steps = written_out(node.graph, layer, heads, given)
    return steps.result, None if step is None else getattr(steps, step)

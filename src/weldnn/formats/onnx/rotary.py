"""Rotary position embeddings."""

from __future__ import annotations

from weldnn.expr import FLOAT32, INT64, Dim
from weldnn.formats.onnx.heads import in_heads
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, require
from weldnn.ops.indexing import counting, gather
from weldnn.ops.movement import Concat, insert_axis, reverse_axis, slice_axis


def rotated(
    node: OnnxNode, heads: Tensor, tables: list[Tensor], is_interleaved: bool, head_axis: int = 2
) -> Tensor:
    """Turn each pair of a head's leading elements by an angle.

    `heads` is [batch, sequence, heads, size], or has its heads on `head_axis`. `tables` are the angles'
    cosines and sines, [batch, sequence, pairs]. A pair's two elements are neighbours, or else `pairs` apart.
    """
    graph, (*front, size), pairs = node.graph, heads.shape, tables[0].shape[-1]
    message = f"cannot rotate heads of {heads.type} by {tables[0].type} and {tables[1].type}"
    require(all(table.rank == 3 for table in tables), message)
    require(2 * pairs <= size, message)
    # With an axis for a pair's two elements, an element's partner is found by reversing that axis.
    axis = 4 if is_interleaved else 3
    source = slice_axis(graph, node.widened(heads), 3, 0, 2 * pairs)
    source = node.reshape(source, (*front, pairs, 2) if is_interleaved else (*front, 2, pairs))
    cosines, sines = (
        insert_axis(graph, insert_axis(graph, node.widened(table), head_axis), axis) for table in tables
    )
    signs = graph.constant([-1, 1] if is_interleaved else [[-1], [1]], FLOAT32)
    across = node.apply("multiply", reverse_axis(graph, source, axis), node.apply("multiply", sines, signs))
    result = node.reshape(node.apply("multiply_add", source, cosines, across), (*front, 2 * pairs))
    result = node.cast(result, heads.dtype)
    if 2 * pairs == size:
        return result
    return node.add(Concat(3), result, slice_axis(graph, heads, 3, 2 * pairs, size - 2 * pairs))


def angles_at(node: OnnxNode, first_table: int, positions: Tensor) -> list[Tensor]:
    """The rows for these positions of two inputs, which are the tables of cosines and of sines."""
    return [gather(node.graph, node[first_table + step], positions, 0) for step in range(2)]


def consecutive(node: OnnxNode, starts: Tensor, count: Dim) -> Tensor:
    """Positions [batch, count], from the first of each sequence."""
    column = node.reshape(node.cast(starts, INT64), (starts.type.size, 1))
    return node.apply("add", column, counting(node.graph, count))


def _rotated_input(node: OnnxNode, tables: list[Tensor]) -> Tensor:
    """Input 0, which is [batch, heads, sequence, size] or [batch, sequence, heads * size]."""
    source, width, count = node[0], node.integer("rotary_embedding_dim", 0), node.integer("num_heads", 0)
    require(width >= 0 and width % 2 == 0, f"rotary_embedding_dim is {width}, wanted an even number")
    if width:
        tables = [slice_axis(node.graph, table, -1, 0, width // 2) for table in tables]
    if source.rank == 4:
        return rotated(node, source, tables, node.flag("interleaved"), head_axis=1)
    require(source.rank == 3, f"the input has shape {list(source.shape)}, wanted rank 3 or 4")
    # Without a count of heads, each is as wide as the tables make it.
    heads = in_heads(node, source, count or source.shape[2] // max(2 * int(tables[0].shape[-1]), 1))
    return node.reshape(rotated(node, heads, tables, node.flag("interleaved")), source.shape)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding_with_offset(node: OnnxNode) -> Tensor:
    """One position stands for that of the first token."""
    node.enumerated("is_packed_batching", 0)
    source, positions = node[0], node[1]
    require(source.rank > 2, f"the input has shape {list(source.shape)}, wanted rank 3 or 4")
    if positions.rank < 2:
        positions = consecutive(node, node.as_scalar(positions), source.shape[-2])
    return _rotated_input(node, angles_at(node, 2, positions))


@converts("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Tensor:
    positions = node.optional(3)
    return _rotated_input(node, angles_at(node, 1, positions) if positions else [node[1], node[2]])

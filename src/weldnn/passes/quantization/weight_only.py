"""Keeps quantised weights narrow where the activations are floats, for a backend that wants them so.

    matmul(x, dequantize(w))   ->   WeightOnlyMatMul(x, w)
    gather(dequantize(w), i)   ->   dequantize(gather(w, i))

Readers give weights in blocks, and those narrower than a byte, as `BlockDequantize`. `settle_packed` deals
with those before the other passes. Weights that are left as `Dequantize` wait until the integer operators
have taken theirs, and then come to `keep_narrow`.
"""

from __future__ import annotations

import numpy as np

from weldnn.expr import FLOAT32, UINT8
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import Cast, as_type
from weldnn.ops.indexing import Gather
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Reshape, Transpose, transpose
from weldnn.ops.quantization import Dequantize
from weldnn.ops.weight_only import BlockDequantize, WeightOnlyMatMul, packed_by_channel
from weldnn.passes.quantization.encodings import quantized_source
from weldnn.passes.rewriting import has_operator, operands, rewrite, rule


def settle_packed(graph: Graph, keeps_packed: bool) -> None:
    has_quantized_activations = has_operator(graph, Dequantize, lambda node: node.inputs[0].value is None)
    given = {"may_be_integer": has_quantized_activations}
    rewrite(graph, _packed_matmul.given(**given) if keeps_packed else plain_matmul)
    rewrite(graph, _unpack.given(**given))


def keep_narrow(graph: Graph, keeps_packed: bool) -> None:
    rewrite(graph, _gather_first, *([_pack_for_matmul] if keeps_packed else []))


def _before_cast(weights: Tensor) -> Tensor:
    """Only a cast's rounding is lost by looking past it."""
    is_cast = isinstance(weights.op, Cast) and weights.dtype.computed is FLOAT32
    return operands(weights)[0] if is_cast else weights


def _matrix(weights: Tensor) -> tuple[Tensor, bool]:
    """A matrix as it was before any casts and transposes, and whether that is its transpose."""
    weights, is_transposed = _before_cast(weights), False
    while isinstance(weights.op, Transpose):
        is_transposed ^= weights.op.permutation == (1, 0)
        weights = _before_cast(operands(weights)[0])
    return weights, is_transposed


def _is_by_channel(weights: Tensor) -> bool:
    """Whether a `BlockDequantize` is what integer operators can take too."""
    form = weights.op.format
    return form.blocks == 1 and not form.codebook and operands(weights)[2].dtype is UINT8


@rule(MatMul)
def _packed_matmul(graph: Graph, op: MatMul, node: Node, may_be_integer: bool) -> Tensor | None:
    source, weights, *bias = node.inputs
    rows, is_transposed = _matrix(weights)
    if not isinstance(rows.op, BlockDequantize) or not is_transposed:
        return None
    if may_be_integer and _is_by_channel(rows):
        return None
    return graph.add(WeightOnlyMatMul(rows.op.format), source, *operands(rows), *bias)


@rule(WeightOnlyMatMul)
def plain_matmul(graph: Graph, op: WeightOnlyMatMul, node: Node) -> Tensor:
    """Rounding the activations would only cost time here."""
    source, *weights = node.inputs[:4]
    matrix = transpose(graph, graph.add(BlockDequantize(op.format), *weights), (1, 0))
    if source.rank > 1:
        return graph.add(MatMul(), source, matrix, *node.inputs[4:])
    row = graph.add(Reshape((1, *source.shape)), source)
    return graph.add(Reshape(node.output.shape), graph.add(MatMul(), row, matrix, *node.inputs[4:]))


def _is_only_gathered(graph: Graph, tensor: Tensor) -> bool:
    return graph.use_count(tensor) == len(tensor.consumers) and all(
        isinstance(user.op, Gather)
        or (isinstance(user.op, Reshape | Transpose) and _is_only_gathered(graph, user.output))
        for user in tensor.consumers
    )


@rule(BlockDequantize)
def _unpack(graph: Graph, op: BlockDequantize, node: Node, may_be_integer: bool) -> Tensor | None:
    if any(tensor.value is None for tensor in node.inputs):
        return None
    is_by_channel = _is_by_channel(node.output)
    if _is_only_gathered(graph, node.output) and not (may_be_integer and is_by_channel):
        return None
    form, (codes, scales, zero_points) = op.format, (np.asarray(tensor.value) for tensor in node.inputs)
    if not is_by_channel:
        return graph.constant(form.dequantized(codes, scales, zero_points))
    signed = ((each - np.uint8(form.middle)).view(np.int8) for each in (form.unpack(codes), zero_points))
    stored, offsets = map(graph.constant, signed)
    real = graph.add(Dequantize(), stored, graph.constant(scales, FLOAT32), offsets)
    return as_type(graph, real, node.output.dtype)


@rule(MatMul)
def _pack_for_matmul(graph: Graph, op: MatMul, node: Node) -> Tensor | None:
    source, weights, *bias = node.inputs
    real, is_transposed = _matrix(weights)
    stored = quantized_source(real)
    if stored is None or stored.tensor.value is None or stored.tensor.dtype.size > 1 or real.rank != 2:
        return None
    # A quantised layer that integers cannot hold stays as it is, and so keeps its bits.
    if isinstance(source.op, Dequantize):
        return None
    arrays = [np.atleast_2d(each) for each in (stored.tensor.value, stored.scales, stored.zero_points)]
    values, scales, zero_points = arrays if is_transposed else (each.T for each in arrays)
    if scales.shape[1] > 1 or zero_points.shape[1] > 1:
        return None
    rows = packed_by_channel(graph, values, scales, zero_points, _bits_needed(values, zero_points))
    return graph.add(WeightOnlyMatMul(rows.op.format), source, *operands(rows), *bias)


def _bits_needed(*arrays: np.ndarray) -> int:
    low, high = min(int(each.min()) for each in arrays), max(int(each.max()) for each in arrays)
    needed = max(high, -low - 1).bit_length() + (1 if arrays[0].dtype.kind == "i" else 0)
    return next(bits for bits in (2, 4, 8) if needed <= bits)


@rule(Gather)
def _gather_first(graph: Graph, op: Gather, node: Node) -> Tensor | None:
    table, indices = node.inputs
    stored = quantized_source(_before_cast(table))
    if stored is None or stored.tensor.value is None or op.batch_axes:
        return None

    def gathered(parameter: np.ndarray) -> Tensor:
        shape = (1,) * (table.rank - parameter.ndim) + parameter.shape
        if shape[op.axis] > 1:
            return graph.add(op, graph.constant(parameter.reshape(shape)), indices)
        return graph.constant(
            parameter.reshape(shape[: op.axis] + (1,) * indices.rank + shape[op.axis + 1 :])
        )

    rows = graph.add(op, stored.tensor, indices)
    real = graph.add(Dequantize(), rows, gathered(stored.scales), gathered(stored.zero_points))
    return as_type(graph, real, table.dtype)

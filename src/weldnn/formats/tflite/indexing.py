"""Gathers, scatters, ranges, selections and the Fourier transform."""

from __future__ import annotations

from weldnn.expr import BOOL, INT32
from weldnn.formats.tflite.hybrid import stored_weights
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.formats.tflite.tensors import element_type
from weldnn.graph import Tensor, require
from weldnn.ops.elementwise import Cast, apply
from weldnn.ops.indexing import Gather, GatherND, Range, ScatterND, gather, one_hot
from weldnn.ops.movement import Broadcast, reshape
from weldnn.ops.quantization import Dequantize, quantization_constants
from weldnn.ops.selection import NonZero, PaddedNonMaxSuppression, TopK
from weldnn.ops.spectral import real_fourier_transform


@converts("GATHER")
def _gather(operation: Operation) -> Tensor:
    indices, shared = operation.stored(1), operation.option("batch_dims")
    shared += indices.rank if shared < 0 else 0
    return gather(operation.graph, operation.stored(0), indices, operation.option("axis"), shared)


@converts("GATHER_ND")
def _gather_nd(operation: Operation) -> Tensor:
    return operation.graph.add(GatherND(), operation.stored(0), operation.stored(1))


@converts("EMBEDDING_LOOKUP")
def _embedding_lookup(operation: Operation) -> Tensor:
    graph, indices, quantization = operation.graph, operation.stored(0), operation.quantization(1)
    if quantization is None or not element_type(operation.output()).is_float:
        return graph.add(Gather(0), operation.stored(1), indices)
    table = stored_weights(operation, 1)
    rows = graph.add(Gather(0), table, indices)
    # Only the rows that are looked up are dequantised, each with its own scale if it has one.
    parameters = quantization_constants(graph, table, quantization, table.dtype)
    if len(quantization.scales) > 1 and quantization.axis == 0:
        require(len(quantization.scales) == table.shape[0], "the table does not have a scale for each row")
        return graph.add(Dequantize(), rows, *(graph.add(Gather(0), part, indices) for part in parameters))
    return graph.add(Dequantize(), rows, *parameters)


@converts("SCATTER_ND")
def _scatter_nd(operation: Operation) -> Tensor:
    graph, updates = operation.graph, operation.stored(1)
    zeros = graph.add(Broadcast(operation.sizes(2)), graph.constant(0, updates.dtype))
    op = ScatterND(combine="or" if updates.dtype is BOOL else "add")
    return graph.add(op, zeros, operation.stored(0), updates)


@converts("SPARSE_TO_DENSE")
def _sparse_to_dense(operation: Operation) -> Tensor:
    graph, shape = operation.graph, operation.sizes(1)
    indices = reshape(graph, operation.stored(0), (-1, len(shape)))
    values = graph.add(Broadcast(indices.shape[:1]), operation.stored(2))
    blank = graph.add(Broadcast(shape), reshape(graph, operation.stored(3), ()))
    return graph.add(ScatterND(), blank, indices, values)


@converts("ONE_HOT")
def _one_hot(operation: Operation) -> Tensor:
    (depth,), on, off = operation.sizes(1, 1), operation.stored(2), operation.stored(3)
    return one_hot(operation.graph, operation.stored(0), depth, on, off, operation.option("axis"))


@converts("RANGE")
def _range(operation: Operation) -> Tensor:
    graph = operation.graph
    start, limit, step = (reshape(graph, operation.real(position), ()) for position in range(3))
    # The count is ceil((limit - start) / step).
    behind = apply(graph, "floor_divide", apply(graph, "subtract", start, limit), step)
    count = graph.add(Cast(INT32), apply(graph, "negative", behind))
    require(step.value is None or bool(step.value != 0), "the step is 0")
    return graph.add(Range(*operation.scope.model.shape_inputs.sizes(graph, count, 0)), start, step)


@converts("TOPK_V2")
def _top_k(operation: Operation) -> list[Tensor]:
    source, dtype = operation.stored(0), element_type(operation.output(1))
    require(dtype.is_integer, f"the indices have type {dtype}, wanted integers")
    return operation.graph.add_all(TopK(source.rank - 1, index_dtype=dtype), source, operation.stored(1))


@converts("WHERE")
def _where(operation: Operation) -> Tensor:
    return operation.graph.add(NonZero(), operation.stored(0))


@converts("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(operation: Operation) -> list[Tensor]:
    is_soft = operation.name.endswith("5")
    inputs = map(operation.stored, range(6 if is_soft else 5))
    positions, scores, count = operation.graph.add_all(PaddedNonMaxSuppression(), *inputs)
    return [positions, scores, count] if is_soft else [positions, count]


@converts("RFFT2D")
def _real_fourier_transform(operation: Operation) -> Tensor:
    return real_fourier_transform(operation.graph, operation.real(0), operation.integers(1, 2))

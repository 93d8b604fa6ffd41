"""Reductions, softmax, normalisations and attention."""

from __future__ import annotations

import dataclasses

import numpy as np

from weldnn.exporter.elementwise import arithmetic_type
from weldnn.exporter.writer import Inexpressible, Result, Stored, Writer, plain_order, writes
from weldnn.expr import INT64, element_count
from weldnn.graph import Node, Tensor
from weldnn.ops.attention import Attention
from weldnn.ops.attention_steps import written_out
from weldnn.ops.determinant import Determinant
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.movement import Broadcast, reshape
from weldnn.ops.normalization import EuclideanNorm, LocalResponseNorm, LpNormalize
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import ArgReduce, CumulativeProduct, CumulativeSum, Normalize, Reduce, Softmax

_REDUCTIONS = {
    "sum": "ReduceSum",
    "product": "ReduceProd",
    "mean": "ReduceMean",
    "minimum": "ReduceMin",
    "maximum": "ReduceMax",
}


@writes(Reduce)
def _reduce(writer: Writer, op: Reduce, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    if not op.axes:
        return source
    if (wide := arithmetic_type(source.dtype)) is not source.dtype:
        return as_type(graph, graph.add(op, as_type(graph, source, wide)), source.dtype)
    if op.kind == "mean" and source.rank == 4 and op.axes == (2, 3):
        return writer.emit("GlobalAveragePool", source)
    return writer.emit(_REDUCTIONS[op.kind], source, writer.constant(op.axes))


@writes(EuclideanNorm)
def _euclidean_norm(writer: Writer, op: EuclideanNorm, node: Node) -> Result:
    if not op.axes:
        return apply(writer.graph, "absolute", node.inputs[0])
    return writer.emit("ReduceL2", node.inputs[0], writer.constant(op.axes))


@writes(ArgReduce)
def _arg_reduce(writer: Writer, op: ArgReduce, node: Node) -> str:
    (source,), kind = node.inputs, "ArgMax" if op.kind == "maximum" else "ArgMin"
    values = writer.cast(source, arithmetic_type(source.dtype))
    found = writer.emit(kind, values, axis=op.axis, select_last_index=int(op.last))
    return found if op.dtype is INT64 else writer.cast(found, op.dtype)


@writes(CumulativeSum, CumulativeProduct)
def _cumulative(writer: Writer, op: CumulativeSum, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    if (wide := arithmetic_type(source.dtype)) is not source.dtype:
        return as_type(graph, graph.add(op, as_type(graph, source, wide)), source.dtype)
    if is_product := isinstance(op, CumulativeProduct):
        writer.needs_opset(26)
    flags = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    return writer.emit("CumProd" if is_product else "CumSum", source, writer.constant(op.axis), **flags)


@writes(Softmax)
def _softmax(writer: Writer, op: Softmax, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    if op.beta == 1:
        return writer.emit("LogSoftmax" if op.logarithm else "Softmax", source, axis=op.axis)
    if source.producer and isinstance(source.op, Dequantize) and op.beta > 0:
        # As a part of the scale, beta leaves the softmax between its two conversions, and so on integers.
        stored, scale, zero_point = source.producer.inputs
        scaled = graph.add(source.op, stored, apply(graph, "multiply", scale, op.beta), zero_point)
    else:
        scaled = apply(graph, "multiply", as_type(graph, source, source.dtype.computed), op.beta)
    return as_type(graph, graph.add(dataclasses.replace(op, beta=1.0), scaled), source.dtype)


@writes(Normalize)
def _normalize(writer: Writer, op: Normalize, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    kept = tuple(axis for axis in range(source.rank) if axis not in op.axes)
    order, epsilon = (*kept, *op.axes), float(op.epsilon)

    def filled(value: int, axes: tuple[int, ...]) -> Tensor:
        return graph.add(
            Broadcast(tuple(source.shape[axis] for axis in axes)), graph.constant(value, source.dtype)
        )

    if not op.axes:
        column = reshape(graph, source, (*source.shape, 1))
        return reshape(graph, graph.add(dataclasses.replace(op, axes=(source.rank,)), column), source.shape)
    is_of_last_axis = op.axes == (source.rank - 1,)
    if op.centre and len(kept) == 2 and kept[0] == 0 and not is_of_last_axis:
        affine = filled(1, kept[1:]), filled(0, kept[1:])
        result = writer.emit("InstanceNormalization", writer.name(source, order), *affine, epsilon=epsilon)
        return Stored(result, order)
    if not op.centre:
        writer.needs_opset(23)
    kind = "LayerNormalization" if op.centre else "RMSNormalization"
    result = writer.emit(
        kind, writer.name(source, order), filled(1, op.axes), axis=len(kept), epsilon=epsilon
    )
    return Stored(result, order)


@writes(LpNormalize)
def _lp_normalize(writer: Writer, op: LpNormalize, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    if op.epsilon == 0 and len(op.axes) == 1:
        return writer.emit("LpNormalization", source, axis=op.axes[0], p=op.power)
    if op.power == 1:
        return op.as_arithmetic(graph, source)
    norm = apply(
        graph,
        "maximum",
        graph.add(EuclideanNorm(op.axes), source),
        max(op.epsilon, source.dtype.smallest_normal),
    )
    return apply(graph, "divide", source, norm)


@writes(LocalResponseNorm)
def _local_response_norm(writer: Writer, op: LocalResponseNorm, node: Node) -> Result:
    graph, (source,) = writer.graph, node.inputs
    size = op.before + op.after + 1
    if op.before != (size - 1) // 2:
        raise Inexpressible("ONNX's window is centred on its channel")
    if source.rank != 4 or op.axis == 0:
        # Engines take only images.
        shape = source.shape
        image = element_count(shape[: op.axis]), shape[op.axis], element_count(shape[op.axis + 1 :]), 1
        return reshape(
            graph, graph.add(dataclasses.replace(op, axis=1), reshape(graph, source, image)), shape
        )
    order = (0, op.axis, *(axis for axis in plain_order(4)[1:] if axis != op.axis))
    numbers = {"bias": float(op.bias), "alpha": float(np.float32(op.alpha)) * size, "beta": float(op.beta)}
    return Stored(writer.emit("LRN", writer.name(source, order), size=size, **numbers), order)


@writes(Attention)
def _attention(writer: Writer, op: Attention, node: Node) -> Tensor:
    return written_out(writer.graph, op, node.inputs[:3], list(zip(op.operands, node.inputs[3:]))).result


@writes(Determinant)
def _determinant(writer: Writer, op: Determinant, node: Node) -> str:
    return writer.emit("Det", node.inputs[0])

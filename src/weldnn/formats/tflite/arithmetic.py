"""Elementwise operators, casts and reductions."""

from __future__ import annotations

import functools
import math

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT8, INT16, INT32, INT64, float_type
from weldnn.formats.tflite.file import TensorRecord
from weldnn.formats.tflite.operation import ACTIVATIONS, Operation, converts
from weldnn.formats.tflite.tensors import element_type, is_packed, value_range
from weldnn.graph import Graph, Literal, Tensor, normal_axis, require
from weldnn.ops.elementwise import FUNCTIONS, BitCast, Elementwise, Where, apply, as_type, clip
from weldnn.ops.movement import Broadcast, drop_axes, insert_axis, reshape, stack, unstack
from weldnn.ops.reduction import ArgReduce, CumulativeSum, Reduce, Softmax, integer_mean

# Operators whose elementwise function has the same name, and then the others.
_SAME_NAMES = """
    ADD ATAN2 CEIL COS ELU EXP FLOOR GREATER GREATER_EQUAL HARD_SWISH LESS LESS_EQUAL LOG MAXIMUM
    MINIMUM PRELU ROUND RSQRT SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE
    """
_FUNCTIONS = {name: name.lower() for name in _SAME_NAMES.split()} | {
    "ABS": "absolute",
    "BITWISE_XOR": "xor",
    "DIV": "divide",
    "FLOOR_MOD": "floor_modulo",
    "LOGICAL_AND": "and",
    "LOGICAL_NOT": "not",
    "LOGICAL_OR": "or",
    "LOGISTIC": "sigmoid",
    "MUL": "multiply",
    "NEG": "negative",
    "POW": "power",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_AND": "and",
    "STABLEHLO_MAXIMUM": "maximum",
    "STABLEHLO_MINIMUM": "minimum",
    "STABLEHLO_MULTIPLY": "multiply",
    "STABLEHLO_SHIFT_LEFT": "shift_left",
    "SUB": "subtract",
}
_ELEMENTWISE = {name: Elementwise(function) for name, function in _FUNCTIONS.items()} | ACTIVATIONS
_ELEMENTWISE["RELU_0_TO_1"] = Elementwise("clip", (0.0, 1.0))
_INTEGERS = {dtype.bits: dtype for dtype in (INT8, INT16, INT32, INT64)}
_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "maximum",
    "REDUCE_MIN": "minimum",
    "REDUCE_ANY": "maximum",
    "REDUCE_ALL": "minimum",
}


@converts(*_ELEMENTWISE)
def _elementwise(operation: Operation) -> Tensor:
    op = _ELEMENTWISE[operation.name]
    inputs = map(operation.real, range(FUNCTIONS[op.function].inputs))
    return operation.activated(operation.graph.add(op, *inputs))


@converts("EQUAL", "NOT_EQUAL")
def _equal(operation: Operation) -> Tensor:
    def operand(position: int) -> Tensor:
        # In a test for infinity, ai-edge-quantizer gives the constant an infinite scale, and loses its sign.
        # No quantised value equals it either way.
        if operation.input(position).data.size and operation.input(position).scales.tolist() == [math.inf]:
            return operation.graph.add(
                Broadcast(operation.stored(position).shape), operation.graph.constant(math.inf, FLOAT32)
            )
        return operation.real(position)

    return apply(operation.graph, operation.name.lower(), operand(0), operand(1))


@converts("FLOOR_DIV")
def _floor_divide(operation: Operation) -> Tensor:
    graph, left, right = operation.graph, operation.real(0), operation.real(1)
    result = apply(graph, "floor_divide", left, right)
    if result.dtype.computed is not FLOAT32:
        return result
    # LiteRT divides in float64, so 1 // 0.1 is 9. In float32 such a quotient rounds up to a whole number,
    # which shows in a remainder that is nearly the whole divisor.
    is_whole = apply(graph, "equal", apply(graph, "divide", left, right), result)
    share = apply(graph, "divide", apply(graph, "floor_modulo", left, right), right)
    rounded_up = apply(graph, "and", is_whole, apply(graph, "greater", share, 0.5))
    return apply(graph, "subtract", result, as_type(graph, rounded_up, result.dtype))


@converts("RIGHT_SHIFT")
def _right_shift(operation: Operation) -> Tensor:
    """A count outside the type's bits is taken as the nearest one inside."""
    graph, source = operation.graph, operation.real(0)
    return apply(graph, "shift_right", source, clip(graph, operation.real(1), 0, source.dtype.bits - 1))


@converts("LEAKY_RELU")
def _leaky_relu(operation: Operation) -> Tensor:
    return operation.graph.add(Elementwise("leaky_relu", (operation.option("alpha"),)), operation.real(0))


@converts("GELU")
def _gelu(operation: Operation) -> Tensor:
    function = "gelu_tanh" if operation.option("approximate") else "gelu"
    return apply(operation.graph, function, operation.real(0))


@converts("ADD_N")
def _add_n(operation: Operation) -> Tensor:
    add = functools.partial(apply, operation.graph, "add")
    return functools.reduce(add, map(operation.real, operation.positions[1:]), operation.real(0))


@converts("SELECT", "SELECT_V2")
def _select(operation: Operation) -> Tensor:
    graph, condition = operation.graph, operation.stored(0)
    chosen, otherwise = operation.stored_like_output(1), operation.stored_like_output(2)
    if operation.name == "SELECT" and condition.rank == 1:
        # Unlike SELECT_V2, it matches a vector against the first axis.
        condition = reshape(graph, condition, condition.shape + (1,) * (chosen.rank - 1))
    return graph.add(Where(), condition, chosen, otherwise)


@converts("QUANTIZE", "DEQUANTIZE")
def _change_quantization(operation: Operation) -> Tensor:
    source = (operation.packed(0) if operation.name == "DEQUANTIZE" else None) or operation.real(0)
    if source.value is not None and source.dtype.is_float:
        return operation.graph.constant(source.value, FLOAT32, source.name)
    return source


@converts("FAKE_QUANT")
def _fake_quantize(operation: Operation) -> Tensor:
    """Rounds to one of 2 ** num_bits levels. The range is nudged so that zero is a level."""
    graph, bits = operation.graph, operation.option("num_bits")
    low, high = (np.float32(operation.option(field)) for field in ("min", "max"))
    require(
        1 < bits <= 16 and bool(-math.inf < low < high < math.inf),
        f"cannot fit {low} to {high} in {bits} bits",
    )
    steps = 2**bits - 1
    scale = (high - low) / np.float32(steps)
    below_zero = float(np.clip(np.floor(-low / scale + 0.5), 0, steps))
    level = clip(
        graph, apply(graph, "divide", operation.real(0), float(scale)), -below_zero, steps - below_zero
    )
    return apply(graph, "multiply", apply(graph, "floor", apply(graph, "add", level, 0.5)), float(scale))


@converts("BUCKETIZE")
def _bucketize(operation: Operation) -> Tensor:
    """How many boundaries each value is not below."""
    graph, real = operation.graph, float_type(operation.stored(0).dtype)
    source = as_type(graph, operation.stored(0), real)
    boundaries = graph.constant(operation.option("boundaries").reshape(-1, *(1,) * source.rank), real)
    is_passed = apply(graph, "not", apply(graph, "less", source, boundaries))
    return drop_axes(graph, graph.add(Reduce("sum", (0,)), as_type(graph, is_passed, INT32)), (0,))


@converts("BITCAST")
def _bitcast(operation: Operation) -> Tensor:
    """The parts of the wider type lie along a last axis of the narrower one, lowest bits first."""
    graph, source, dtype = operation.graph, operation.stored(0), element_type(operation.output())
    if is_packed(operation.input(0)) or is_packed(operation.output()):
        raise UnsupportedModelError(f"BITCAST from {operation.input(0).type} to {operation.output().type}")
    narrow, wide = sorted((source.dtype.bits, dtype.bits))
    shifts = graph.constant(range(0, wide, narrow), _INTEGERS[wide])
    bits = as_type(graph, graph.add(BitCast(_INTEGERS[source.dtype.bits]), source), shifts.dtype)
    if source.dtype.bits > narrow:
        bits = apply(graph, "shift_right", insert_axis(graph, bits, bits.rank), shifts)
    elif wide > narrow:
        message = f"the input is {source.type}, wanted a last axis of {wide // narrow}"
        require(source.rank > 0 and int(source.shape[-1]) == wide // narrow, message)
        parts = apply(graph, "shift_left", apply(graph, "and", bits, 2**narrow - 1), shifts)
        bits = functools.reduce(functools.partial(apply, graph, "or"), unstack(graph, parts, -1))
    return graph.add(BitCast(dtype), as_type(graph, bits, _INTEGERS[dtype.bits]))


@converts("DENSIFY")
def _densify(operation: Operation) -> Tensor:
    # Sparse constants are made dense wherever they are used.
    return operation.stored(0)


@converts("CAST", takes_complex=True)
def _cast(operation: Operation) -> Tensor:
    graph, source, dtype = operation.graph, operation.stored(0), element_type(operation.output())
    from_complex, to_complex = (
        record.type == "complex64" for record in (operation.input(0), operation.output())
    )
    if from_complex and not to_complex:
        source = unstack(graph, source, -1)[0]
    # Arithmetic on sizes never saturates, and a plain cast lets the simplifier see through it.
    if source.dtype.is_float and dtype.is_integer and not isinstance(source.op, Literal):
        return _saturating_cast(graph, as_type(graph, source, source.dtype.computed), operation.output())
    if is_packed(operation.output()):
        raise UnsupportedModelError(f"CAST from {operation.input(0).type} to {operation.output().type}")
    result = as_type(graph, source, dtype)
    if to_complex and not from_complex:
        return stack(graph, [result, graph.add(Broadcast(result.shape), operation.zero())], -1)
    return result


def _saturating_cast(graph: Graph, source: Tensor, target: TensorRecord) -> Tensor:
    """As in LiteRT, a float outside the target's range gives its nearest end, and NaN the upper one."""
    dtype, (low, high) = element_type(target), value_range(target)
    # The upper end of a wide type is no float, so clipping to it would not do.
    fits = apply(graph, "less", source, float(high))
    truncated = as_type(graph, clip(graph, source, low, math.inf), dtype)
    return graph.add(Where(), fits, truncated, graph.constant(high, dtype))


@converts("REAL", "IMAG", "COMPLEX_ABS", takes_complex=True)
def _complex_part(operation: Operation) -> Tensor:
    graph, source = operation.graph, operation.stored(0)
    require(operation.input(0).type == "complex64", f"the input has type {source.dtype}, wanted complex64")
    parts = unstack(graph, source, -1)
    if operation.name != "COMPLEX_ABS":
        return parts[1 if operation.name == "IMAG" else 0]
    return apply(graph, "hypotenuse", *parts)


@converts(*_REDUCTIONS)
def _reduce(operation: Operation) -> Tensor:
    graph, source, kind = operation.graph, operation.real(0), _REDUCTIONS[operation.name]
    axes = tuple(sorted({normal_axis(axis, source.rank) for axis in operation.integers(1) if source.rank}))
    if kind == "mean" and source.dtype.is_integer:
        result = integer_mean(graph, source, axes)
    else:
        result = graph.add(Reduce(kind, axes), source)
    return result if operation.option("keep_dims") else drop_axes(graph, result, axes)


@converts("ARG_MAX", "ARG_MIN")
def _arg_reduce(operation: Operation) -> Tensor:
    # Quantisation keeps the order of values.
    source, dtype = operation.stored(0), element_type(operation.output())
    require(dtype.is_integer, f"the output has type {dtype}, wanted an integer")
    operation.check_option("output_type", operation.output().type.upper())
    axis = normal_axis(operation.integer(1), source.rank)
    op = ArgReduce("maximum" if operation.name == "ARG_MAX" else "minimum", axis, dtype)
    return drop_axes(operation.graph, operation.graph.add(op, source), (axis,))


@converts("CUMSUM")
def _cumulative_sum(operation: Operation) -> Tensor:
    source = operation.real(0)
    axis = normal_axis(operation.integer(1), source.rank)
    op = CumulativeSum(axis, operation.option("exclusive"), operation.option("reverse"))
    return operation.graph.add(op, source)


@converts("SOFTMAX", "LOG_SOFTMAX")
def _softmax(operation: Operation) -> Tensor:
    source = operation.real(0)
    op = Softmax(source.rank - 1, operation.option("beta", 1.0), logarithm=operation.name == "LOG_SOFTMAX")
    return operation.graph.add(op, source)

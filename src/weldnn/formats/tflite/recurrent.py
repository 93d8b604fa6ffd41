"""Recurrent layers. Their states are variable tensors, which last from run to run."""

from __future__ import annotations

import functools
import math

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT8, INT16, INT32, Dim, DType
from weldnn.formats.tflite.hybrid import fake_quantized_rows, float_weights, layer_weights
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.formats.tflite.tensors import element_type, quantization_of
from weldnn.graph import Tensor, require
from weldnn.interface import QuantizationInfo
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.integer_lstm import GateScales, IntegerLSTM, integer_lstm
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, insert_axis, reshape, slice_axis, split, transpose
from weldnn.ops.quantization import dequantize, quantize
from weldnn.ops.recurrent import LSTM, Activation, SimpleRecurrence, recurrent
from weldnn.ops.reduction import Reduce

# Positions among an LSTM's inputs, for the gates output, forget, cell (which has no peephole) and input.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS = (4, 2, 3, 1), (8, 6, 7, 5)
_PEEPHOLES, _BIASES, _NORM_SCALES = (11, 10, -1, 9), (15, 13, 14, 12), (23, 21, 22, 20)
_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL = 16, 17, 18, 19
# The same gates, and the hidden value, among the intermediate tensors.
_GATE_SUMS, _UNPROJECTED = (3, 1, 2, 0), 4
# A bidirectional layer's inputs: the weights and states of each direction, and the auxiliary input.
_BIDIRECTIONAL_RNN = (1, 2, 3, 4), (5, 6, 7, 8), 9
_BIDIRECTIONAL_LSTM = (*range(1, 18), 35, 36), (*range(18, 35), 37, 38), 39


def _activation(operation: Operation) -> Activation:
    function = operation.activation()
    return (function,) if function else ()


def _require_tanh(operation: Operation, layer: str) -> None:
    """For the layers that have no other activation. Writers may leave the field out."""
    if (name := operation.option("fused_activation_function")) not in ("NONE", "TANH"):
        raise UnsupportedModelError(f"{layer} with the activation {name}")


def _is_batch_major(operation: Operation) -> bool:
    return not operation.option("time_major", True) and operation.stored(0).rank == 3


def _sequence(operation: Operation) -> Tensor:
    """The input as [time, batch, depth]."""
    source = operation.stored(0)
    require(source.rank in (2, 3), f"the input has shape {list(source.shape)}, wanted rank 2 or 3")
    # Every kind of layer has weights at this position.
    if source.dtype.is_float and operation.stored(2).dtype.is_integer:
        source = fake_quantized_rows(operation, source)
    if _is_batch_major(operation):
        return transpose(operation.graph, source, (1, 0, 2))
    return reshape(operation.graph, source, (1, *source.shape)[-3:])


def _like_input(operation: Operation, sequence: Tensor) -> Tensor:
    if _is_batch_major(operation):
        return transpose(operation.graph, sequence, (1, 0, 2))
    return reshape(operation.graph, sequence, sequence.shape[-operation.stored(0).rank :])


def _state(
    operation: Operation, position: int, batch: Dim, weights: Tensor, axis: int, gates: int = 1
) -> Tensor:
    """A state as [batch, units], whatever shape the file declares, so that the batch may be resized."""
    require(weights.rank == 2, f"weights have shape {list(weights.shape)}, wanted a matrix")
    shape = (batch, weights.shape[axis] // gates)
    if operation.input(position).is_variable:
        return operation.scope.variable(operation.number(position), shape)
    return reshape(operation.graph, operation.stored(position), shape)


def _update_state(operation: Operation, position: int, state: Tensor) -> None:
    if operation.input(position).is_variable:
        operation.scope.assign(operation.number(position), state)


@converts("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _simple_recurrence(operation: Operation, reverse: bool = False) -> Tensor:
    source, weights = _sequence(operation), [float_weights(operation, position) for position in (1, 2, 3)]
    first = _state(operation, 4, source.shape[1], weights[1], 1)
    layer = SimpleRecurrence(_activation(operation), reverse=reverse)
    sequence, last = recurrent(operation.graph, layer, source, *weights, first_hidden=first)
    _update_state(operation, 4, last)
    return _like_input(operation, sequence)


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(operation: Operation) -> Tensor | list[Tensor]:
    # Converters list these for every LSTM, but only an integer one has a use for their scales.
    operation.intermediates()
    is_basic = operation.option("kernel_type", "FULL") == "BASIC"
    return _basic_lstm(operation) if is_basic else _full_lstm(operation)


@converts("BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional(operation: Operation) -> list[Tensor]:
    """Two layers of the one-way kind. The backward one reads the auxiliary input, if there is one."""
    is_lstm = operation.name.endswith("LSTM")
    forward, backward, auxiliary = _BIDIRECTIONAL_LSTM if is_lstm else _BIDIRECTIONAL_RNN
    layer = _full_lstm if is_lstm else _simple_recurrence
    require(operation.stored(0).dtype.is_float, f"the input is {operation.stored(0).type}, wanted floats")
    results = [
        layer(operation.with_inputs(0, *forward)),
        layer(operation.with_inputs(auxiliary if operation.has(auxiliary) else 0, *backward), reverse=True),
    ]
    if operation.option("merge_outputs"):
        return [operation.graph.add(Concat(results[0].rank - 1), *results)]
    return results


def _full_lstm(operation: Operation, reverse: bool = False) -> Tensor:
    if operation.option("diagonal_recurrent_tensors", False):
        raise UnsupportedModelError("an LSTM with diagonal recurrent weights")
    graph, source = operation.graph, _sequence(operation)
    gates = 4 if operation.has(_INPUT_WEIGHTS[3]) else 3
    read = functools.partial(float_weights, operation) if source.dtype.is_float else operation.stored

    def joined(positions: tuple[int, ...]) -> Tensor:
        # The cell gate's place among the peepholes is never read.
        parts = [read(positions[0] if position < 0 else position) for position in positions[:gates]]
        require(len({part.type for part in parts}) == 1, "the gates differ in type or shape")
        if all(part.value is not None and part.rank for part in parts):
            return graph.constant(np.concatenate([np.asarray(part.value) for part in parts]))
        return graph.add(Concat(0), *parts)

    weights, bias = [joined(_INPUT_WEIGHTS), joined(_RECURRENT_WEIGHTS)], joined(_BIASES)
    others = {
        "first_hidden": _state(operation, _HIDDEN, source.shape[1], weights[1], 1),
        "first_cell": _state(operation, _CELL, source.shape[1], weights[1], 0, gates),
    }
    if operation.has(_PEEPHOLES[0]):
        others["peepholes"] = joined(_PEEPHOLES)
    if is_normalized := operation.has(_NORM_SCALES[0]):
        others |= {"norm_scale": joined(_NORM_SCALES), "norm_bias": bias}
    if operation.has(_PROJECTION):
        others["projection"] = operation.transposed(read(_PROJECTION), (1, 0))
        if operation.has(_PROJECTION_BIAS):
            others["projection_bias"] = read(_PROJECTION_BIAS)
    clips = [limit if limit > 0 else math.inf for limit in map(operation.option, ("cell_clip", "proj_clip"))]
    arguments = source, weights[0], weights[1], None if is_normalized else bias
    if source.dtype.is_float:
        activation = _activation(operation)
        layer = LSTM(
            reverse=reverse,
            coupled=gates == 3,
            cell_activation=activation,
            output_activation=activation,
            cell_clip=clips[0],
            projection_clip=clips[1],
        )
        sequence, hidden, cell = recurrent(graph, layer, *arguments, **others)
    else:
        integer_layer = _integer_layer(operation, gates, *clips)
        sequence, hidden, cell = integer_lstm(
            graph, integer_layer, _input_quantization(operation, 0)[1], *arguments, **others
        )
    _update_state(operation, _HIDDEN, hidden)
    _update_state(operation, _CELL, cell)
    return _like_input(operation, sequence)


@converts("SVDF")
def _svdf(operation: Operation) -> Tensor:
    """Each filter projects the input, and weighs its last few results. A unit sums `rank` filters."""
    graph, source, rank = operation.graph, operation.real(0), operation.option("rank")
    is_integer = operation.stored(0).dtype.is_integer
    by_time = operation.stored(2) if is_integer else float_weights(operation, 2)
    valid = source.rank == by_time.rank == 2 and rank > 0 and by_time.shape[0] % rank == 0
    require(valid, f"cannot apply filters {by_time.type} of rank {rank} to {source.type}")
    if not is_integer and operation.stored(1).dtype.is_integer:
        source = fake_quantized_rows(operation, source)
    batch, (filters, memory) = source.shape[0], by_time.shape
    newest = graph.add(MatMul(), source, layer_weights(operation, (1, 0)))
    if is_integer:
        (state_scale, _), (time_scale, _) = (_input_quantization(operation, position) for position in (4, 2))
        newest = quantize(
            graph, newest, QuantizationInfo((state_scale,), (0,)), element_type(operation.input(4))
        )
    require(operation.input(4).is_variable, "the state is not a variable tensor")
    state = operation.scope.variable(operation.number(4), (batch, filters * memory))
    older = slice_axis(graph, reshape(graph, state, (batch, filters, memory)), 2, 1, memory - 1)
    history = graph.add(Concat(2), older, insert_axis(graph, newest, 2))
    _update_state(operation, 4, reshape(graph, history, state.shape))
    dtype = INT32 if is_integer else history.dtype
    products = apply(graph, "multiply", as_type(graph, history, dtype), as_type(graph, by_time, dtype))
    sums = graph.add(Reduce("sum", (2,)), reshape(graph, products, (batch, filters // rank, rank * memory)))
    sums = reshape(graph, sums, sums.shape[:2])
    if operation.has(3):
        sums = apply(graph, "add", sums, operation.stored(3))
    if is_integer:
        sums = dequantize(graph, sums, QuantizationInfo((state_scale * time_scale,), (0,)))
    return operation.activated(sums)


def _per_tensor(quantization: QuantizationInfo | None, dtype: DType = INT8) -> tuple[float, int]:
    if quantization is None or len(quantization.scales) != 1:
        raise UnsupportedModelError("an integer recurrent layer without one scale for each tensor")
    scale, zero_point = quantization.scales[0], quantization.zero_points[0]
    valid = 0 < scale < math.inf and dtype.low <= zero_point <= dtype.high
    require(valid, f"a tensor has the scale {scale} and the zero point {zero_point}")
    return scale, zero_point


def _input_quantization(operation: Operation, position: int) -> tuple[float, int]:
    return _per_tensor(operation.quantization(position))


def _integer_layer(
    operation: Operation,
    gates: int,
    cell_clip: float,
    projection_clip: float,
) -> IntegerLSTM:
    _require_tanh(operation, "an integer LSTM")
    intermediates = operation.intermediates()
    if operation.stored(0).dtype is not INT8 or len(intermediates) != 5:
        raise UnsupportedModelError("an integer LSTM that does not have int8 data and int16 gates")

    def scale(position: int) -> np.float32:
        return np.float32(_input_quantization(operation, position)[0] if operation.has(position) else 0)

    def gate_scales(gate: int) -> GateScales:
        is_normalized = operation.has(_NORM_SCALES[0])
        gate_scale = np.float32(
            _per_tensor(quantization_of(intermediates[_GATE_SUMS[gate]]))[0] if is_normalized else 2**-12
        )
        return GateScales(
            input=float(scale(_INPUT_WEIGHTS[gate]) * scale(0) / gate_scale),
            recurrent=float(scale(_RECURRENT_WEIGHTS[gate]) * scale(_HIDDEN) / gate_scale),
            peephole=float(scale(_PEEPHOLES[gate]) * scale(_CELL) / gate_scale),
            norm=float(scale(_NORM_SCALES[gate])),
        )

    hidden_scale, hidden_zero_point = _per_tensor(quantization_of(intermediates[_UNPROJECTED]))
    exponent = math.log2(_input_quantization(operation, _CELL)[0])
    require(
        abs(exponent - round(exponent)) < 1e-3, f"the cell's scale is {scale(_CELL)}, wanted a power of two"
    )
    with np.errstate(all="ignore"):
        return IntegerLSTM(
            gates=tuple(map(gate_scales, range(gates))),
            cell_whole_bits=15 + round(exponent),
            cell_clip=int(min(np.float32(cell_clip) / scale(_CELL), INT16.high)) or INT16.high + 1,
            hidden_scale=float(np.float32(2**-30 / hidden_scale)),
            hidden_zero_point=hidden_zero_point,
            state_zero_point=_input_quantization(operation, _HIDDEN)[1],
            projection_scale=float(scale(_PROJECTION) * np.float32(hidden_scale) / scale(_HIDDEN)),
            projection_clip=int(min(np.float32(projection_clip) / scale(_HIDDEN), INT8.high + 1))
            or INT8.high + 1,
        )


def _basic_lstm(operation: Operation) -> list[Tensor]:
    """One step, with one matrix for the gates input, cell, forget and output."""
    _require_tanh(operation, "a basic LSTM")
    graph, source = operation.graph, operation.real(0)
    joined = graph.add(Concat(source.rank - 1), source, operation.real(1))
    sums = graph.add(MatMul(), joined, operation.real(2, (1, 0)), operation.real(3))
    input_gate, candidate, forget, output = split(graph, sums, -1, (sums.shape[-1] // 4,) * 4)

    def gated(gate: Tensor, value: Tensor) -> Tensor:
        return apply(graph, "multiply", apply(graph, "sigmoid", gate), value)

    cell = apply(
        graph, "add", gated(forget, operation.real(4)), gated(input_gate, apply(graph, "tanh", candidate))
    )
    hidden = gated(output, apply(graph, "tanh", cell))
    results = [operation.as_declared(hidden, 0), operation.as_declared(cell, 1)]
    for position, result in zip((1, 4), results):
        _update_state(operation, position, result)
    # The last two outputs are scratch buffers of LiteRT's kernel.
    return [*results, joined, sums]

"""The LSTM with int8 data and weights and int16 gates and cell, as TFLite defines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from weldnn import expr
from weldnn.expr import FLOAT32, INDEX, INT8, INT16, INT32, INT64, DType, Expr, cast, clamp, reduce, select
from weldnn.graph import Assign, Graph, Operand, Procedure, Repeat, Step, Tensor, TensorType, require
from weldnn.ops.fixed_point import fixed_multiplier, rescale
from weldnn.ops.gate_tables import sigmoid_table, tanh_table
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import copy_step, transpose

_OUTPUT, _FORGET, _CANDIDATE, _INPUT = range(4)


@dataclass(frozen=True)
class GateScales:
    """The multipliers that requantise each term of a gate's sum, and the scale of its layer norm weights."""

    input: float
    recurrent: float
    peephole: float
    norm: float


def _saturated(value: Expr, dtype: DType = INT16) -> Expr:
    return clamp(value, dtype.low, dtype.high)


def _shifted(value: Expr, bits: int) -> Expr:
    """A right shift that rounds ties away from zero. No caller's value is near the limit of int32."""
    return value + (1 << bits - 1) - cast(value < 0, INT32) >> bits


def _scaled(value: Expr, factor: float) -> Expr:
    multiplier, shift = (expr.constant(part, INT64) for part in fixed_multiplier(factor))
    return cast(rescale(value, multiplier, shift), INT32)


def _looked_up(table: Operand, value: Expr) -> Expr:
    return cast(table[cast(cast(value, INT32) - INT16.low, INDEX)], INT32)


def _square_root(value: Expr) -> Expr:
    """The exact floor of the root of a positive int64, however the device rounds its floats."""
    root = cast(expr.sqrt(cast(value, FLOAT32)), INT64)
    root = root + value // root >> 1
    return root - cast(root * root > value, INT64)


@dataclass(frozen=True)
class IntegerLSTM(Procedure):
    """Has the gates and named operands of `LSTM`, with int32 sums for `input_gates`, and activation tables.

    Three `gates` mean that the input gate is 1 - forget. The clips are in stored units.
    """

    gates: tuple[GateScales, ...]
    cell_whole_bits: int
    cell_clip: int
    hidden_scale: float
    hidden_zero_point: int
    state_zero_point: int
    projection_scale: float
    projection_clip: int
    operands: tuple[str, ...] = ()

    def infer(self, *inputs: Tensor) -> tuple[TensorType, ...]:
        given = dict(zip(self.operands, inputs, strict=True))
        (duration, batch, columns), width = given["input_gates"].shape, given["weights"].shape[0]
        units = columns // len(self.gates)
        wanted = {
            "input_gates": TensorType((duration, batch, units * len(self.gates)), INT32),
            "weights": TensorType((width if "projection" in given else units, columns), INT8),
            "first_hidden": TensorType((batch, width), INT8),
            "first_cell": TensorType((batch, units), INT16),
            "peepholes": TensorType((columns,), INT16),
            "norm_scale": TensorType((columns,), INT16),
            "norm_bias": TensorType((columns,), INT32),
            "projection": TensorType((units, width), INT8),
            "projection_bias": TensorType((width,), INT32),
        }
        for name, tensor in given.items():
            kind = wanted.get(name, TensorType((1 << 16,), INT16))
            message = f"the LSTM's {name.replace('_', ' ')} is {tensor.type}, wanted {kind}"
            require(tensor.type == kind, message)
        require(units > 0, "the LSTM has no units")
        factors = [self.hidden_scale, self.projection_scale]
        factors += [factor for gate in self.gates for factor in vars(gate).values()]
        require(all(0 <= factor < 2**16 for factor in factors), "the LSTM's scales are too far apart")
        sequence = TensorType((duration, batch, width), INT8)
        working = TensorType((batch, columns), INT16), TensorType((batch, units), INT8)
        return sequence, wanted["first_hidden"], wanted["first_cell"], *working

    def steps(self, outputs: Sequence[Operand], *inputs: Operand) -> Sequence[Step]:
        names = (*self.operands, "sequence", "hidden", "cell", "sums", "unprojected")
        named = dict(zip(names, (*inputs, *outputs)))
        start = [copy_step(named[state], named[f"first_{state}"]) for state in ("hidden", "cell")]
        time = expr.variable(named["sequence"].shape[0])
        return [*start, Repeat(time, _IntegerTimeStep(self, named, time).steps())]


class _IntegerTimeStep:
    """One step of time. Values are int32 until they are stored."""

    def __init__(self, layer: IntegerLSTM, named: Mapping[str, Operand], time: Expr) -> None:
        self.layer, self.named, self.time = layer, named, time
        self.units = int(named["cell"].shape[1])
        self.row, self.unit = expr.positions(named["cell"].shape)
        self.cell = self.read("cell", self.row, self.unit)

    def read(self, name: str, *index: Expr) -> Expr:
        return cast(self.named[name][index], INT32)

    def write(self, name: str, value: Expr, axis: Expr, start: int = 0) -> Assign:
        return Assign(self.named[name], (self.row, axis), (self.row, axis + start), value)

    def product(self, rows: str, zero_point: int, weights: str, column: Expr) -> Expr:
        def term(at: Expr) -> Expr:
            return (self.read(rows, self.row, at) - zero_point) * self.read(weights, at, column)

        return reduce("sum", self.named[weights].shape[:1], term)

    def sum_step(self, gate: int) -> Assign:
        scales, column = self.layer.gates[gate], self.unit + gate * self.units
        sums = _saturated(_scaled(self.read("input_gates", self.time, self.row, column), scales.input))
        recurrent_term = self.product("hidden", self.layer.state_zero_point, "weights", column)
        sums = _saturated(sums + _scaled(recurrent_term, scales.recurrent))
        if "peepholes" in self.named and gate != _CANDIDATE:
            sums = _saturated(sums + _scaled(self.read("peepholes", column) * self.cell, scales.peephole))
        return self.write("sums", sums, self.unit, gate * self.units)

    def normalized(self, gate: int) -> Expr:
        """Layer normalisation, with ten fractional bits in the mean and in the normalised value."""
        column, scale = self.unit + gate * self.units, self.layer.gates[gate].norm

        def value(at: Expr) -> Expr:
            return cast(self.read("sums", self.row, at + gate * self.units), INT64)

        sums = reduce("sum", (self.units,), value) << 10
        mean = (sums + select(sums < 0, expr.constant(self.units - 1, INT64), 0)) // self.units
        squares = reduce("sum", (self.units,), lambda at: value(at) * value(at))
        variance = squares * ((1 << 20) // self.units) - mean * mean >> 20
        deviation = _square_root(select(variance < 1, max(1, int(10000 * scale)), variance) << 30)
        normal = cast((((value(self.unit) << 10) - mean << 15) + (deviation >> 1)) // deviation, INT32)
        affine = normal * self.read("norm_scale", column) + self.read("norm_bias", column)
        return _saturated(_scaled(_shifted(affine, 10), scale * 4096))

    def gate(self, gate: int) -> Expr:
        if gate == len(self.layer.gates):
            return INT16.high - self.gate(_FORGET)
        stored = self.read("sums", self.row, self.unit + gate * self.units)
        value = self.normalized(gate) if "norm_scale" in self.named else stored
        return _looked_up(self.named["tanh" if gate == _CANDIDATE else "sigmoid"], value)

    def steps(self) -> list[Step]:
        layer, unit = self.layer, self.unit
        (place,) = expr.positions(self.named["hidden"].shape[1:])
        admitted = _shifted(self.gate(_INPUT) * self.gate(_CANDIDATE), 15 + layer.cell_whole_bits)
        cell = _saturated(_shifted(self.gate(_FORGET) * self.cell, 15) + admitted)
        steps: list[Step] = [self.sum_step(gate) for gate in range(_FORGET, len(layer.gates))]
        # The output gate's peephole sees the new cell.
        cell = clamp(cell, -layer.cell_clip, layer.cell_clip)
        steps += [self.write("cell", cell, unit), self.sum_step(_OUTPUT)]
        hidden = self.gate(_OUTPUT) * _looked_up(self.named["cell_tanh"], self.cell)
        hidden = _saturated(_scaled(hidden, layer.hidden_scale) + layer.hidden_zero_point, INT8)
        if "projection" in self.named:
            sums = self.product("unprojected", layer.hidden_zero_point, "projection", place)
            sums += self.read("projection_bias", place) if "projection_bias" in self.named else 0
            projected = _saturated(_scaled(sums, layer.projection_scale) + layer.state_zero_point, INT8)
            projected = clamp(projected, -layer.projection_clip, layer.projection_clip)
            steps += [self.write("unprojected", hidden, unit), self.write("hidden", projected, place)]
        else:
            steps.append(self.write("hidden", hidden, unit))
        index = (self.row, place)
        record = Assign(self.named["sequence"], index, (self.time, *index), self.named["hidden"][index])
        return [*steps, record]


def integer_lstm(
    graph: Graph,
    layer: IntegerLSTM,
    zero_point: int,
    source: Tensor,
    input_weights: Tensor,
    recurrent_weights: Tensor,
    bias: Tensor | None,
    **others: Tensor,
) -> list[Tensor]:
    """Like `recurrent`, for a `source` with this zero point. Gives the sequence and the last states."""
    bits = layer.cell_whole_bits
    require(0 <= bits <= 6, f"the cell's scale is 2**{bits - 15}, wanted 2**-15 to 2**-9")
    weights = transpose(graph, input_weights, (1, 0))
    inputs = {
        "input_gates": graph.add(MatMul(zero_point), source, weights, *filter(None, [bias])),
        "weights": transpose(graph, recurrent_weights, (1, 0)),
        "sigmoid": graph.constant(sigmoid_table()),
        "tanh": graph.constant(tanh_table(3)),
        "cell_tanh": graph.constant(tanh_table(bits)),
        **others,
    }
    return graph.add_all(replace(layer, operands=tuple(inputs)), *inputs.values())[:3]

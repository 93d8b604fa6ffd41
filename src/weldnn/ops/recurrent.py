"""Recurrent layers. The input's part of the gates is one matmul for all time steps, ahead of the loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeAlias

from weldnn import expr
from weldnn.expr import Dim, Expr, cast, checked, clamp, reduce, select
from weldnn.graph import (
    Assign,
    Graph,
    Operand,
    Procedure,
    Repeat,
    Shape,
    Step,
    Tensor,
    TensorType,
    flatten,
    require,
    same_shape,
)
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, copy_step, reshape, transpose

# Functions applied in turn; none is the identity.
Activation: TypeAlias = "tuple[Pointwise, ...]"
SIGMOID: Activation = (Elementwise("sigmoid"),)
TANH: Activation = (Elementwise("tanh"),)
# The recurrent weights are cut into panels this wide, if that divides a gate. Long rows thrash the cache.
_PANEL_COLUMNS = 64
_NORM_EPSILON = 1e-8


def _activate(activation: Activation, value: Expr) -> Expr:
    return functools.reduce(lambda result, function: function.formula(result), activation, value)


def _clipped(value: Expr, limit: float) -> Expr:
    return clamp(value, -limit, limit) if limit < math.inf else value


class _TimeStep:
    """The operands of a recurrence by name, at one step of its loop."""

    def __init__(self, operands: Mapping[str, Operand], reverse: bool) -> None:
        self.operands = operands
        duration, batch, _ = operands["input_gates"].shape
        self.counter, (self.row,) = expr.variable(duration), expr.positions((batch,))
        length = checked(self["lengths"][self.row], duration + 1) if "lengths" in operands else duration
        self.is_running = self.counter < length
        self.time = select(self.is_running & reverse, length - 1 - self.counter, self.counter)

    def __getitem__(self, name: str) -> Operand:
        return self.operands[name]

    def input_gates(self, column: Dim) -> Expr:
        return self["input_gates"][self.time, self.row, column]

    def product(self, left: str, right: str, column: Dim) -> Expr:
        """A row times a column."""
        rows, weights, has_panels = self[left], self[right], len(self[right].shape) == 3

        def term(at: Expr) -> Expr:
            place = (column // _PANEL_COLUMNS, at, column % _PANEL_COLUMNS) if has_panels else (at, column)
            return rows[self.row, at] * weights[place]

        return reduce("sum", rows.shape[1:], term)

    def recurrent_product(self, column: Expr, start: Expr | None = None) -> Assign:
        """Set the gates to the hidden state times the weights, plus any `start`."""
        accumulator = self.product("hidden", "weights", column)
        return self.assign("gates", column, accumulator if start is None else start + accumulator)

    def assign(self, name: str, axis: Expr, value: Expr, start: Dim = 0, front: Shape = ()) -> Assign:
        # The loop over the batch goes inside the loop over panels, so each panel is loaded once.
        *panel, lane = sorted(axis.variables, key=lambda variable: variable.serial) or [axis]
        return Assign(self[name], (*panel, self.row, lane), (*front, self.row, axis + start), value)

    def advance(self, name: str, axis: Expr, value: Expr) -> Assign:
        """Set a state, which keeps its value in the rows whose sequence has ended."""
        return self.assign(name, axis, select(self.is_running, value, self[name][self.row, axis]))

    def axis(self, size: Dim) -> Expr:
        """A position from 0 to `size`. With panels it has two variables: the panel and the column in it."""
        has_panels = len(self["weights"].shape) == 3 and size % _PANEL_COLUMNS == 0
        shape = (size // _PANEL_COLUMNS, _PANEL_COLUMNS) if has_panels else (size,)
        return flatten(expr.positions(shape), shape)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Procedure):
    """Base of the recurrent layers, which `recurrent` below adds to a graph. `operands` names the inputs.

    With T time steps, a batch of B, H units and R outputs, all have `input_gates` [T, B, gates * H], the
    input's part of the gates; the recurrent `weights` [R, gates * H], or [panels, R, columns]; and
    `first_hidden` [B, R]. With `lengths` [B], each row stops early and then gives zeros.

    The outputs are the sequence [T, B, R], the last value of each state, and working memory.
    """

    is_inexact = True
    gates: ClassVar[int]
    states: ClassVar[tuple[str, ...]] = ("hidden",)
    operands: tuple[str, ...] = ()
    reverse: bool = False

    @property
    def gate_count(self) -> int:
        return self.gates

    def other_shapes(self, batch: Dim, units: int, width: int) -> dict[str, Shape]:
        """The shape of each input that only this kind of layer takes."""
        return {}

    def time_step(self, now: _TimeStep, units: int) -> list[Step]:
        """One step of time: from `now["hidden"]` and the other states to their next values."""
        raise NotImplementedError

    def infer(self, *inputs: Tensor) -> tuple[TensorType, ...]:
        given = dict(zip(self.operands, inputs, strict=True))
        input_gates, weights = given["input_gates"], given["weights"]
        require(input_gates.rank == 3 and weights.rank in (2, 3), f"{self.name} has inputs of the wrong rank")
        (duration, batch, _), units = input_gates.shape, int(input_gates.shape[2]) // self.gate_count
        width = int(weights.shape[-2]) if "projection" in given else units
        columns = self.gate_count * units
        shapes: dict[str, Shape] = {
            "input_gates": (duration, batch, columns),
            "weights": (width, columns)
            if weights.rank == 2
            else (columns // _PANEL_COLUMNS, width, _PANEL_COLUMNS),
            "first_hidden": (batch, width),
            "lengths": (batch,),
        }
        shapes |= self.other_shapes(batch, units, width)
        for name, tensor in given.items():
            message = f"{self.name}'s {name.replace('_', ' ')} is {tensor.type}, wanted {list(shapes[name])}"
            fits = tensor.dtype.is_integer if name == "lengths" else tensor.dtype.is_float
            require(fits, message)
            same_shape(tensor.shape, shapes[name], message)
        results = [(duration, batch, width), *(shapes[f"first_{name}"] for name in self.states)]
        results += [(batch, columns), (batch, units)]
        return tuple(TensorType(shape, input_gates.dtype.computed) for shape in results)

    def steps(self, outputs: Sequence[Operand], *inputs: Operand) -> Sequence[Step]:
        names = (*self.operands, "sequence", *self.states, "gates", "scratch")
        now = _TimeStep(dict(zip(names, (*inputs, *outputs))), self.reverse)
        start = [copy_step(now[name], now[f"first_{name}"]) for name in self.states]
        unit = now.axis(now["hidden"].shape[1])
        value = select(now.is_running, now["hidden"][now.row, unit], 0.0)
        record = now.assign("sequence", unit, value, front=(now.time,))
        return [*start, Repeat(now.counter, [*self.time_step(now, int(now["scratch"].shape[1])), record])]


@dataclass(frozen=True)
class SimpleRecurrence(Recurrence):
    gates = 1
    activation: Activation = TANH

    def time_step(self, now: _TimeStep, units: int) -> list[Step]:
        unit = now.axis(units)
        return [
            now.recurrent_product(unit, now.input_gates(unit)),
            now.advance("hidden", unit, _activate(self.activation, now["gates"][now.row, unit])),
        ]


@dataclass(frozen=True)
class GRU(Recurrence):
    """The gates are update, reset and candidate.

    With `reset_after`, the reset gate is applied after the recurrent matmul and its `candidate_bias` [H].
    """

    gates = 3
    reset_after: bool = False
    gate_activation: Activation = SIGMOID
    candidate_activation: Activation = TANH

    def other_shapes(self, batch: Dim, units: int, width: int) -> dict[str, Shape]:
        return {"candidate_bias": (units,)}

    def time_step(self, now: _TimeStep, units: int) -> list[Step]:
        unit, column = now.axis(units), now.axis(units * (3 if self.reset_after else 2))
        update, reset = (
            _activate(self.gate_activation, now.input_gates(at) + now["gates"][now.row, at])
            for at in (unit, unit + units)
        )
        hidden, last = now["hidden"][now.row, unit], unit + 2 * units
        steps: list[Step] = [now.recurrent_product(column)]
        if self.reset_after:
            bias = now["candidate_bias"][unit] if "candidate_bias" in now.operands else 0.0
            recurrent_term = reset * (now["gates"][now.row, last] + bias)
        else:
            steps.append(now.assign("scratch", unit, reset * hidden))
            recurrent_term = now.product("scratch", "weights", last)
        candidate = _activate(self.candidate_activation, now.input_gates(last) + recurrent_term)
        return [*steps, now.advance("hidden", unit, (1.0 - update) * candidate + update * hidden)]


@dataclass(frozen=True)
class LSTM(Recurrence):
    """The gates are output, forget, cell and input.

    A `coupled` layer has no weights for the input gate, which is 1 - forget.
    With `couples_forget` too, the second gate is the input gate, and forget is 1 - input.

    Also takes `first_cell` [B, H], and optionally `peepholes` [gates * H] (the cell gate's are unused),
    `projection` [H, R] with `projection_bias` [R], and for layer normalisation of each gate `norm_scale`
    and `norm_bias` [gates * H].
    """

    gates = 4
    states = ("hidden", "cell")
    coupled: bool = False
    couples_forget: bool = field(default=False, kw_only=True)
    gate_activation: Activation = SIGMOID
    cell_activation: Activation = TANH
    output_activation: Activation = TANH
    cell_clip: float = math.inf
    projection_clip: float = math.inf

    @property
    def gate_count(self) -> int:
        return 3 if self.coupled else 4

    def other_shapes(self, batch: Dim, units: int, width: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"first_cell": (batch, units)}
        shapes |= {"projection": (units, width), "projection_bias": (width,)}
        return shapes | dict.fromkeys(("peepholes", "norm_scale", "norm_bias"), (self.gate_count * units,))

    def time_step(self, now: _TimeStep, units: int) -> list[Step]:
        unit, column = now.axis(units), now.axis(self.gate_count * units)
        output, forget, candidate, input_gate = (gate * units for gate in range(4))
        cell = now["cell"][now.row, unit]

        def peepholes(*starts: int) -> list[Step]:
            if "peepholes" not in now.operands:
                return []
            gates, weights = now["gates"], now["peepholes"]
            return [
                now.assign("gates", unit, gates[now.row, unit + at] + weights[unit + at] * cell, at)
                for at in starts
                if at < self.gate_count * units
            ]

        def gate(start: int, activation: Activation = self.gate_activation) -> Expr:
            return _activate(activation, self._normalized(now, start, unit, units))

        kept = gate(forget)
        admitted = 1.0 - kept if self.coupled else gate(input_gate)
        if self.couples_forget:
            kept, admitted = admitted, kept
        next_cell = kept * cell + admitted * gate(candidate, self.cell_activation)
        steps: list[Step] = [
            now.recurrent_product(column, now.input_gates(column)),
            *peepholes(forget, input_gate),
            now.advance("cell", unit, _clipped(next_cell, self.cell_clip)),
            *peepholes(output),
        ]
        hidden = gate(output) * _activate(self.output_activation, cell)
        if "projection" not in now.operands:
            return [*steps, now.advance("hidden", unit, hidden)]
        place = now.axis(now["hidden"].shape[1])
        bias = now["projection_bias"][place] if "projection_bias" in now.operands else 0.0
        projected = _clipped(now.product("scratch", "projection", place) + bias, self.projection_clip)
        return [*steps, now.assign("scratch", unit, hidden), now.advance("hidden", place, projected)]

    def _normalized(self, now: _TimeStep, start: int, unit: Expr, units: int) -> Expr:
        def value(at: Expr) -> Expr:
            return now["gates"][now.row, at + start]

        if "norm_scale" not in now.operands:
            return value(unit)
        count = cast(units, now["gates"].dtype)
        mean = reduce("sum", (units,), value) / count
        variance = reduce("sum", (units,), lambda at: (value(at) - mean) * (value(at) - mean)) / count
        scaled = (value(unit) - mean) / expr.sqrt(variance + _NORM_EPSILON) * now["norm_scale"][unit + start]
        return scaled + now["norm_bias"][unit + start] if "norm_bias" in now.operands else scaled


def recurrent(
    graph: Graph,
    layer: Recurrence,
    source: Tensor,
    input_weights: Tensor,
    recurrent_weights: Tensor,
    bias: Tensor | None = None,
    **others: Tensor | None,
) -> list[Tensor]:
    """Run a layer over `source` [T, B, I]. Gives the sequence [T, B, R] and each last state.

    The weights are [gates * H, I] and [gates * H, R], the bias [gates * H]. `others` are the layer's further
    inputs by name; a first state that is left out is zeros.
    """
    require(source.rank == 3, f"{layer.name}'s input has shape {list(source.shape)}, wanted rank 3")
    require(input_weights.rank == recurrent_weights.rank == 2, f"{layer.name}'s weights are not matrices")
    input_gates = graph.add(MatMul(), source, transpose(graph, input_weights, (1, 0)), *filter(None, [bias]))
    rows, width = recurrent_weights.shape
    sizes = {"hidden": width, "cell": int(rows) // layer.gate_count}
    if sizes["cell"] and sizes["cell"] % _PANEL_COLUMNS == 0:
        weights = transpose(graph, reshape(graph, recurrent_weights, (-1, _PANEL_COLUMNS, width)), (0, 2, 1))
    else:
        weights = transpose(graph, recurrent_weights, (1, 0))
    inputs = {"input_gates": input_gates, "weights": weights}
    for name in layer.states:
        if others.get(f"first_{name}") is None:
            zero = graph.constant(0, input_gates.dtype.computed)
            inputs[f"first_{name}"] = graph.add(Broadcast((source.shape[1], sizes[name])), zero)
    inputs |= {name: tensor for name, tensor in others.items() if tensor is not None}
    results = graph.add_all(replace(layer, operands=tuple(inputs)), *inputs.values())
    return results[: 1 + len(layer.states)]

"""Recurrent layers. The input's share of the gates is one matrix product, ahead of the loop over time."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeAlias

from weldnn import expr
from weldnn.expr import FLOAT32, Dim, Expr, cast, checked, clamp, reduce, select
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
# Weights are read in panels of this many columns, if those divide a gate. Long rows would thrash the cache.
_PANEL = 64
# So many rows of a panel stay in the first cache while every row of the batch meets them.
_PANEL_ROWS = 64
_NORM_EPSILON = 1e-8


def _activate(activation: Activation, value: Expr) -> Expr:
    return functools.reduce(lambda result, function: function.formula(result), activation, value)


def _clipped(value: Expr, limit: float) -> Expr:
    return clamp(value, -limit, limit) if limit < math.inf else value


class _Moment:
    """The operands of a recurrence by name, at one step of its loop."""

    def __init__(self, operands: Mapping[str, Operand], reverse: bool) -> None:
        self.operands = operands
        duration, batch, _ = operands["driven"].shape
        self.counter, (self.row,) = expr.variable(duration), expr.positions((batch,))
        length = checked(self["lengths"][self.row], duration + 1) if "lengths" in operands else duration
        self.is_running = self.counter < length
        self.time = select(self.is_running & reverse, length - 1 - self.counter, self.counter)

    def __getitem__(self, name: str) -> Operand:
        return self.operands[name]

    def driven(self, column: Dim) -> Expr:
        return self["driven"][self.time, self.row, column]

    def product(self, left: str, right: str, column: Dim, block: Expr | None = None) -> Expr:
        """A row times a column, or only its terms in one `block` of a panel's rows."""
        rows, weights = self[left], self[right]

        def term(at: Expr) -> Expr:
            at = at if block is None else block * _PANEL_ROWS + at
            place = (at, column) if len(weights.shape) == 2 else (column // _PANEL, at, column % _PANEL)
            return rows[self.row, at] * weights[place]

        return reduce("sum", rows.shape[1:] if block is None else (_PANEL_ROWS,), term)

    def recall(self, column: Expr, start: Expr | None = None) -> list[Step]:
        """Set the gates to the hidden state times the weights, plus any `start`."""
        batch, width = self["hidden"].shape
        blocks, rest = divmod(int(width), _PANEL_ROWS)
        if len(self["weights"].shape) == 2 or batch == 1 or blocks <= 2 or rest:
            total = self.product("hidden", "weights", column)
            return [self.assign("gates", column, total if start is None else start + total)]
        block = expr.variable(blocks)
        total = self["gates"][self.row, column] + self.product("hidden", "weights", column, block)
        first = self.assign("gates", column, expr.constant(0, FLOAT32) if start is None else start)
        return [first, Repeat(block, [self.assign("gates", column, total)])]

    def assign(self, name: str, axis: Expr, value: Expr, start: Dim = 0, front: Shape = ()) -> Assign:
        # The rows go inside the panels, so that they all meet one panel while it is in the cache.
        *panel, lane = sorted(axis.variables, key=lambda variable: variable.serial) or [axis]
        return Assign(self[name], (*panel, self.row, lane), (*front, self.row, axis + start), value)

    def advance(self, name: str, axis: Expr, value: Expr) -> Assign:
        """Set a state, which keeps its value in the rows whose sequence has ended."""
        return self.assign(name, axis, select(self.is_running, value, self[name][self.row, axis]))

    def axis(self, size: Dim) -> Expr:
        shape = (
            (size // _PANEL, _PANEL) if len(self["weights"].shape) == 3 and size % _PANEL == 0 else (size,)
        )
        return flatten(expr.positions(shape), shape)


@dataclass(frozen=True, kw_only=True)
class Recurrence(Procedure):
    """Base of the recurrent layers, which `recurrent` below adds to a graph. `operands` names the inputs.

    All have `driven` [T, B, gates * H], the input's share of the gates; `weights` [R, gates * H], which
    multiply the output; and `first_hidden` [B, R]. With `lengths` [B], each row stops early and then gives
    zeros. The weights may be cut into panels, [panels, R, columns].

    The outputs are the sequence [T, B, R], the last value of each state, and working memory.
    """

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

    def moment_steps(self, now: _Moment, units: int) -> list[Step]:
        """One step of time: from `now["hidden"]` and the other states to their next values."""
        raise NotImplementedError

    def infer(self, *inputs: Tensor) -> tuple[TensorType, ...]:
        given = dict(zip(self.operands, inputs, strict=True))
        driven, weights = given["driven"], given["weights"]
        require(driven.rank == 3 and weights.rank in (2, 3), f"{self.name} has inputs of the wrong rank")
        (duration, batch, _), units = driven.shape, int(driven.shape[2]) // self.gate_count
        width = int(weights.shape[-2]) if "projection" in given else units
        columns = self.gate_count * units
        shapes: dict[str, Shape] = {
            "driven": (duration, batch, columns),
            "weights": (width, columns) if weights.rank == 2 else (columns // _PANEL, width, _PANEL),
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
        return tuple(TensorType(shape, FLOAT32) for shape in results)

    def steps(self, outputs: Sequence[Operand], *inputs: Operand) -> Sequence[Step]:
        names = (*self.operands, "sequence", *self.states, "gates", "scratch")
        now = _Moment(dict(zip(names, (*inputs, *outputs))), self.reverse)
        start = [copy_step(now[name], now[f"first_{name}"]) for name in self.states]
        unit = now.axis(now["hidden"].shape[1])
        value = select(now.is_running, now["hidden"][now.row, unit], 0.0)
        record = now.assign("sequence", unit, value, front=(now.time,))
        return [*start, Repeat(now.counter, [*self.moment_steps(now, int(now["scratch"].shape[1])), record])]


@dataclass(frozen=True)
class SimpleRecurrence(Recurrence):
    gates = 1
    activation: Activation = TANH

    def moment_steps(self, now: _Moment, units: int) -> list[Step]:
        unit = now.axis(units)
        return [
            *now.recall(unit, now.driven(unit)),
            now.advance("hidden", unit, _activate(self.activation, now["gates"][now.row, unit])),
        ]


@dataclass(frozen=True)
class GRU(Recurrence):
    """The gates are update, reset and candidate.

    With `reset_after`, the reset gate scales not the state but its product plus `candidate_bias` [H].
    """

    gates = 3
    reset_after: bool = False
    gate_activation: Activation = SIGMOID
    candidate_activation: Activation = TANH

    def other_shapes(self, batch: Dim, units: int, width: int) -> dict[str, Shape]:
        return {"candidate_bias": (units,)}

    def moment_steps(self, now: _Moment, units: int) -> list[Step]:
        unit, column = now.axis(units), now.axis(units * (3 if self.reset_after else 2))
        update, reset = (
            _activate(self.gate_activation, now.driven(at) + now["gates"][now.row, at])
            for at in (unit, unit + units)
        )
        hidden, last = now["hidden"][now.row, unit], unit + 2 * units
        steps = now.recall(column)
        if self.reset_after:
            bias = now["candidate_bias"][unit] if "candidate_bias" in now.operands else 0.0
            recalled = reset * (now["gates"][now.row, last] + bias)
        else:
            steps.append(now.assign("scratch", unit, reset * hidden))
            recalled = now.product("scratch", "weights", last)
        candidate = _activate(self.candidate_activation, now.driven(last) + recalled)
        return [*steps, now.advance("hidden", unit, (1.0 - update) * candidate + update * hidden)]


@dataclass(frozen=True)
class LSTM(Recurrence):
    """The gates are output, forget, cell and input. A `coupled` layer has no input gate: it is 1 - forget.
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
        return self.gates - self.coupled

    def other_shapes(self, batch: Dim, units: int, width: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"first_cell": (batch, units)}
        shapes |= {"projection": (units, width), "projection_bias": (width,)}
        return shapes | dict.fromkeys(("peepholes", "norm_scale", "norm_bias"), (self.gate_count * units,))

    def moment_steps(self, now: _Moment, units: int) -> list[Step]:
        unit, column = now.axis(units), now.axis(self.gate_count * units)
        output, forget, candidate, admit = (gate * units for gate in range(4))
        cell = now["cell"][now.row, unit]

        def peep(*starts: int) -> list[Step]:
            return [
                now.assign(
                    "gates", unit, now["gates"][now.row, unit + at] + now["peepholes"][unit + at] * cell, at
                )
                for at in starts
                if "peepholes" in now.operands and at < self.gate_count * units
            ]

        def gate(start: int, activation: Activation = self.gate_activation) -> Expr:
            return _activate(activation, self._normalized(now, start, unit, units))

        kept = gate(forget)
        admitted = 1.0 - kept if self.coupled else gate(admit)
        if self.couples_forget:
            kept, admitted = admitted, kept
        next_cell = kept * cell + admitted * gate(candidate, self.cell_activation)
        steps: list[Step] = [
            *now.recall(column, now.driven(column)),
            *peep(forget, admit),
            now.advance("cell", unit, _clipped(next_cell, self.cell_clip)),
            *peep(output),
        ]
        hidden = gate(output) * _activate(self.output_activation, cell)
        if "projection" not in now.operands:
            return [*steps, now.advance("hidden", unit, hidden)]
        place = now.axis(now["hidden"].shape[1])
        bias = now["projection_bias"][place] if "projection_bias" in now.operands else 0.0
        projected = _clipped(now.product("scratch", "projection", place) + bias, self.projection_clip)
        return [*steps, now.assign("scratch", unit, hidden), now.advance("hidden", place, projected)]

    def _normalized(self, now: _Moment, start: int, unit: Expr, units: int) -> Expr:
        def value(at: Expr) -> Expr:
            return now["gates"][now.row, at + start]

        if "norm_scale" not in now.operands:
            return value(unit)
        count = cast(units, FLOAT32)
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
    """Run a layer over `source` [T, B, I]. Gives the sequence [T, B, R] and each last state, in float32.

    The weights are [gates * H, I] and [gates * H, R], the bias [gates * H]. `others` are the layer's further
    inputs by name; a first state that is left out is zeros.
    """
    require(source.rank == 3, f"{layer.name}'s input has shape {list(source.shape)}, wanted rank 3")
    require(input_weights.rank == recurrent_weights.rank == 2, f"{layer.name}'s weights are not matrices")
    driven = graph.add(MatMul(), source, transpose(graph, input_weights, (1, 0)), *filter(None, [bias]))
    sizes = {
        "hidden": recurrent_weights.shape[1],
        "cell": int(recurrent_weights.shape[0]) // layer.gate_count,
    }
    if sizes["cell"] and sizes["cell"] % _PANEL == 0:
        weights = transpose(
            graph, reshape(graph, recurrent_weights, (-1, _PANEL, sizes["hidden"])), (0, 2, 1)
        )
    else:
        weights = transpose(graph, recurrent_weights, (1, 0))
    inputs = {"driven": driven, "weights": weights}
    for name in layer.states:
        if others.get(f"first_{name}") is None:
            zero = graph.constant(0, FLOAT32)
            inputs[f"first_{name}"] = graph.add(Broadcast((source.shape[1], sizes[name])), zero)
    inputs |= {name: tensor for name, tensor in others.items() if tensor is not None}
    results = graph.add_all(replace(layer, operands=tuple(inputs)), *inputs.values())
    return results[: 1 + len(layer.states)]

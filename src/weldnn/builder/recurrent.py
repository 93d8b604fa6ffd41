"""The builder's recurrent layers. Weights have PyTorch's layout and order of gates."""

from __future__ import annotations

from weldnn.builder.arguments import refuse
from weldnn.builder.core import NetworkBase, layer
from weldnn.builder.values import Data, Value
from weldnn.expr import FLOAT32
from weldnn.graph import Shape, Tensor, require, same_shape
from weldnn.ops import recurrent
from weldnn.ops.elementwise import apply
from weldnn.ops.movement import Concat, Pad, slice_axis, split


class RecurrentLayers(NetworkBase):
    @layer
    def lstm(
        self,
        x: Value,
        input_weights: Data,
        recurrent_weights: Data,
        bias: Data | None = None,
        *,
        hidden: Data | None = None,
        cell: Data | None = None,
        reverse: bool = False,
    ) -> tuple[Value, Value, Value]:
        """An LSTM over float32 x [T, B, I]. Gives the sequence [T, B, H], then the last hidden and cell.

        The weights are [4H, I] and [4H, H] and the bias [4H], each for the input, forget, cell and output
        gates in turn. `hidden` and `cell` [B, H] are the first state, by default zeros.
        """
        order = (3, 1, 2, 0)
        source, weights, size = self._sequence(x, input_weights, recurrent_weights, order)
        offsets = None if bias is None else self._gates(self._operand("bias", bias, (4 * size,)), order)
        states = {
            f"first_{name}": self._operand(name, state, (source.shape[1], size))
            for name, state in (("hidden", hidden), ("cell", cell))
            if state is not None
        }
        op = recurrent.LSTM(reverse=bool(reverse))
        sequence, *last = recurrent.recurrent(self._graph, op, source, *weights, offsets, **states)
        return self._wrap(sequence), self._wrap(last[0]), self._wrap(last[1])

    @layer
    def gru(
        self,
        x: Value,
        input_weights: Data,
        recurrent_weights: Data,
        input_bias: Data,
        recurrent_bias: Data,
        *,
        hidden: Data | None = None,
        reverse: bool = False,
    ) -> tuple[Value, Value]:
        """A GRU over float32 x [T, B, I]. Gives the sequence [T, B, H] and the last hidden state.

        The weights are [3H, I] and [3H, H] and the biases [3H], each for the reset, update and candidate
        gates in turn. `hidden` [B, H] is the first state, by default zeros.
        """
        graph, order = self._graph, (1, 0, 2)
        source, weights, size = self._sequence(x, input_weights, recurrent_weights, order)
        later = self._operand("recurrent_bias", recurrent_bias, (3 * size,))
        # The reset gate scales the candidate's recurrent bias, so only the other two join the input's.
        shared = graph.add(Pad(((0, size),)), slice_axis(graph, later, 0, 0, 2 * size))
        bias = apply(graph, "add", self._operand("input_bias", input_bias, (3 * size,)), shared)
        sequence, last = recurrent.recurrent(
            graph,
            recurrent.GRU(reverse=bool(reverse), reset_after=True),
            source,
            *weights,
            self._gates(bias, order),
            candidate_bias=slice_axis(graph, later, 0, 2 * size, size),
            first_hidden=None if hidden is None else self._operand("hidden", hidden, (source.shape[1], size)),
        )
        return self._wrap(sequence), self._wrap(last)

    def _sequence(
        self, x: Value, input_weights: Data, recurrent_weights: Data, order: tuple[int, ...]
    ) -> tuple[Tensor, tuple[Tensor, Tensor], int]:
        """The input, both weights with their gates in the operator's order, and the size of the state."""
        x, feedback = self._value("x", x), self._value("recurrent_weights", recurrent_weights)
        require(x.tensor.rank == 3, f"x has shape {list(x.shape)}, wanted [T, B, I]")
        require(feedback.tensor.rank == 2, f"recurrent_weights has shape {[*feedback.shape]}, wanted rank 2")
        size = int(feedback.shape[1])
        forward = self._operand("input_weights", input_weights, (len(order) * size, x.shape[2]))
        backward = self._operand("recurrent_weights", feedback, (len(order) * size, size))
        weights = self._gates(forward, order), self._gates(backward, order)
        return self._operand("x", x, x.shape), weights, size

    def _operand(self, name: str, data: Data, shape: Shape) -> Tensor:
        real = self._real(self._value(name, data))
        if real.dtype is not FLOAT32:
            refuse(f"the type of {name}", real.dtype.name, "float32")
        same_shape(real.shape, shape, f"{name} has shape {list(real.shape)}, wanted {list(shape)}")
        return real

    def _gates(self, stacked: Tensor, order: tuple[int, ...]) -> Tensor:
        """Weights or a bias with their gates in another order."""
        gates = split(self._graph, stacked, 0, (stacked.shape[0] // len(order),) * len(order))
        return self._graph.add(Concat(0), *(gates[gate] for gate in order))

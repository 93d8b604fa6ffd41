"""Recurrent layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from weldnn.exporter.elementwise import OPERATORS
from weldnn.exporter.writer import Inexpressible, Result, Writer, writes
from weldnn.expr import INT32
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, as_type
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, insert_axis, reshape, split, transpose
from weldnn.ops.recurrent import GRU, LSTM, Activation, Recurrence, SimpleRecurrence

_ACTIVATIONS = ("sigmoid", "tanh", "softsign", "softplus", "elu", "leaky_relu", "thresholded_relu")
_LSTM_EXTRAS = ("projection", "norm_scale")
_NO_LIMIT = Elementwise("clip", (-math.inf, math.inf))


def _activation_attributes(gates: list[Activation], output: list[Activation]) -> dict[str, Any]:
    """ONNX may clip the sums of all `gates` alike, before their activations."""
    clips = {chain[0] if len(chain) == 2 else _NO_LIMIT for chain in gates}
    clip = clips.pop()
    limit = clip.parameters[-1] if isinstance(clip, Elementwise) and clip.parameters else math.nan
    if clips or clip != Elementwise("clip", (-limit, limit)) or any(len(each) > 2 for each in gates):
        raise Inexpressible("ONNX has one activation for each gate")
    names, parameters = [], []
    for chain in (*gates, *output):
        function: Any = chain[-1] if chain else Elementwise("affine", (1.0, 0.0))
        if function == Elementwise("clip", (0.0, math.inf)):
            names.append("Relu")
            continue
        if function.name in _ACTIVATIONS or function.name == "hard_sigmoid":
            kind, defaults = OPERATORS[function.name]
            parameters.append(function.parameters or tuple(defaults.values()))
        elif kind := {"affine": "Affine", "scaled_tanh": "ScaledTanh"}.get(function.name, ""):
            parameters.append(function.parameters)
        else:
            raise Inexpressible(f"ONNX's recurrent layers lack the activation {function.name}")
        names.append(kind)
    alphas, betas = ([float(each[place]) for each in parameters if len(each) > place] for place in (0, 1))
    return {
        "activations": names,
        "activation_alpha": alphas or None,
        "activation_beta": betas or None,
        "clip": float(limit) if limit < math.inf else None,
    }


def _kind(op: Recurrence) -> tuple[str, tuple[int, ...], dict[str, Any]]:
    """ONNX's operator, which of our gates each of its own is, and its attributes."""
    if isinstance(op, SimpleRecurrence):
        return "RNN", (0,), _activation_attributes([op.activation], [])
    if isinstance(op, GRU):
        attributes = _activation_attributes([op.gate_activation, op.candidate_activation], [])
        return "GRU", (0, 1, 2), attributes | {"linear_before_reset": int(op.reset_after)}
    assert isinstance(op, LSTM)
    if op.cell_clip < math.inf or any(name in op.operands for name in _LSTM_EXTRAS):
        raise Inexpressible("ONNX's LSTM has no projection, layer normalisation or limit on its cell")
    if op.coupled and not op.couples_forget:
        raise Inexpressible("ONNX's LSTM cannot take its input gate from its forget gate")
    attributes = _activation_attributes([op.gate_activation, op.cell_activation], [op.output_activation])
    # A coupled layer ignores the forget gate's weights.
    return (
        "LSTM",
        (1, 0, 1, 2) if op.coupled else (3, 0, 1, 2),
        attributes | {"input_forget": int(op.coupled)},
    )


def _input_layer(graph: Graph, gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sequence, the weights [I, G] and the bias that give the input's part of the gates."""
    columns = int(gates.shape[2])
    zeros = graph.constant(np.zeros(columns), gates.dtype)
    if gates.producer and isinstance(gates.op, MatMul) and gates.producer.inputs[1].rank == 2:
        source, weights, bias = [*gates.producer.inputs, zeros][:3]
        return source, weights, bias
    return gates, graph.constant(np.eye(columns), gates.dtype), zeros


@writes(SimpleRecurrence, GRU, LSTM)
def _recurrence(writer: Writer, op: Recurrence, node: Node) -> list[Result]:
    graph, dtype, given = writer.graph, node.output.dtype, dict(zip(op.operands, node.inputs))
    kind, order, attributes = _kind(op)
    units = int(node.output.shape[2])

    def real(tensor: Tensor) -> Tensor:
        return as_type(graph, tensor, dtype)

    def gates(stacked: Tensor, chosen: tuple[int, ...] = order) -> Tensor:
        parts = split(graph, real(stacked), 0, (units,) * op.gate_count)
        return graph.add(Concat(0), *(parts[gate] for gate in chosen))

    source, input_weights, bias = _input_layer(graph, given["input_gates"])
    # Either a matrix or its panels.
    columns = given["weights"]
    rows = reshape(graph, transpose(graph, columns, (0, 2, 1) if columns.rank == 3 else (1, 0)), (-1, units))
    later = [real(given["candidate_bias"])] if "candidate_bias" in given else []
    zeros = graph.constant(np.zeros((len(order) - len(later)) * units), dtype)
    weights = (
        gates(transpose(graph, input_weights, (1, 0))),
        gates(rows),
        graph.add(Concat(0), gates(bias), zeros, *later),
    )
    states = [real(given[f"first_{name}"]) for name in op.states]
    peepholes = [gates(given["peepholes"], order[:3])] if "peepholes" in given else []
    sequence, *last = writer.emit_all(
        kind,
        1 + len(states),
        real(source),
        *(insert_axis(graph, each, 0) for each in weights),
        as_type(graph, given["lengths"], INT32) if "lengths" in given else None,
        *(insert_axis(graph, each, 0) for each in (*states, *peepholes)),
        hidden_size=units,
        direction="reverse" if op.reverse else "forward",
        **attributes,
    )
    # ONNX's results have an axis for the direction.
    results = [(sequence, 1), *((state, 0) for state in last)]
    return [writer.emit("Squeeze", name, writer.constant([axis])) for name, axis in results]

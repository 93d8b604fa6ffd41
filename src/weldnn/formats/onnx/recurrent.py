"""Recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.errors import UnsupportedModelError
from weldnn.formats.onnx.elementwise import ACTIVATIONS
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.standard import AttributeProto
from weldnn.graph import Tensor, require, same_size
from weldnn.ops import recurrent
from weldnn.ops.elementwise import Elementwise, Where
from weldnn.ops.movement import Concat, split, stack, unstack

_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_ACTIVATIONS = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
_ACTIVATIONS |= {name: (name, {}) for name in ("sigmoid", "tanh", "softsign", "softplus", "relu")}
_ACTIVATIONS |= {
    "affine": ("affine", {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": ("scaled_tanh", {"alpha": 1.0, "beta": 1.0}),
}


def _activations(node: OnnxNode, directions: int) -> list[list[Elementwise]]:
    """The functions of each direction. Those that have parameters take them in turn from the node's lists."""
    defaults = _DEFAULT_ACTIVATIONS[node.kind]
    names = node.attribute("activations", AttributeProto.STRINGS, None) or defaults * directions
    wanted = len(defaults) * directions
    # The standard's default for an RNN names two, whatever the direction.
    fits = len(names) == wanted or (node.kind == "RNN" and len(names) == 2)
    require(fits, f"there are {len(names)} activations, wanted {wanted}")
    given = {
        key: iter(node.attribute(f"activation_{key}", AttributeProto.FLOATS, ())) for key in ("alpha", "beta")
    }
    functions = []
    for name in names:
        entry = _ACTIVATIONS.get(name.lower())
        if entry is None:
            raise UnsupportedModelError(f"the activation {name!r}")
        parameters = tuple(next(given[key], default) for key, default in entry[1].items())
        functions.append(
            Elementwise("clip", (0.0, math.inf)) if entry[0] == "relu" else Elementwise(entry[0], parameters)
        )
    return [functions[len(defaults) * direction :][: len(defaults)] for direction in range(directions)]


def _parts(node: OnnxNode, source: Tensor, count: int) -> list[Tensor]:
    return split(node.graph, source, 0, (int(source.shape[0]) // count,) * count)


def _lstm_order(node: OnnxNode, gates: Sequence[Tensor]) -> Tensor:
    """Reorder ONNX's gates for `recurrent.LSTM`. A layer with coupled gates has no forget gate of its own."""
    input_gate, output, forget, cell = gates
    if node.flag("input_forget"):
        return node.add(Concat(0), output, input_gate, cell)
    return node.add(Concat(0), output, forget, cell, input_gate)


def _one_direction(
    node: OnnxNode, source: Tensor, given: dict[str, Tensor], functions: list[Elementwise], reverse: bool
) -> list[Tensor]:
    limit = node.number("clip", math.inf)
    require(limit > 0, f"clip is {limit}, wanted a positive number")
    gate, *others = ((Elementwise("clip", (-limit, limit)), function) for function in functions)
    weights = [given.pop("input"), given.pop("recurrent")]
    biases = _parts(node, given.pop("bias"), 2) if "bias" in given else []
    layer: recurrent.Recurrence
    if node.kind == "RNN":
        layer = recurrent.SimpleRecurrence(gate, reverse=reverse)
    elif node.kind == "GRU":
        layer = recurrent.GRU(node.integer("linear_before_reset", 0) != 0, gate, others[0], reverse=reverse)
        if biases and layer.reset_after:
            update, reset, given["candidate_bias"] = _parts(node, biases[1], 3)
            biases[1] = node.add(Concat(0), update, reset, node.apply("subtract", reset, reset))
    else:
        coupled = node.flag("input_forget")
        layer = recurrent.LSTM(
            coupled, gate, others[0], (functions[2],), couples_forget=coupled, reverse=reverse
        )
        weights, biases = (
            [_lstm_order(node, _parts(node, part, 4)) for part in group] for group in (weights, biases)
        )
        if "peepholes" in given:
            peepholes = _parts(node, given["peepholes"], 3)
            given["peepholes"] = _lstm_order(node, [*peepholes, peepholes[0]])
    bias = node.apply("add", *biases) if biases else None
    return recurrent.recurrent(node.graph, layer, source, weights[0], weights[1], bias, **given)


@converts("RNN", "GRU", "LSTM")
def recurrent_layer(node: OnnxNode) -> list[Tensor]:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    batch_first = node.flag("layout")

    def time_first(tensor: Tensor) -> Tensor:
        return node.transpose(tensor, (1, 0, 2)) if batch_first else tensor

    stacked = {"input": (node[1], 3), "recurrent": (node[2], 3), "bias": (node.optional(3), 2)}
    stacked |= {"peepholes": (node.optional(7), 2)}
    for name, position in (("first_hidden", 5), ("first_cell", 6)):
        stacked[name] = (node.optional(position) and time_first(node[position]), 3)
    operands: list[dict[str, Tensor]] = [{"lengths": node[4]} if node.optional(4) else {} for _ in reversals]
    for name, (tensor, rank) in stacked.items():
        if tensor:
            message = f"the {name.replace('_', ' ')} operand {tensor.type} does not fit a {direction} layer"
            require(tensor.rank == rank and int(tensor.shape[0]) == len(reversals), message)
            for given, part in zip(operands, unstack(node.graph, node.widened(tensor), 0)):
                given[name] = part
    if "hidden_size" in node.attributes:
        units = node.integer("hidden_size")
        same_size(node[2].shape[2], units, f"hidden_size is {units}, but the weights are {node[2].type}")
    source = node.widened(time_first(node[0]))
    results = [
        _one_direction(node, source, *arguments)
        for arguments in zip(operands, _activations(node, len(reversals)), reversals)
    ]
    sequences, *states = (list(parts) for parts in zip(*results))
    if lengths := node.optional(4):
        # The standard does not say what an empty sequence ends in. ONNX Runtime gives zeros.
        is_empty = node.reshape(node.apply("equal", lengths, 0), (-1, 1))
        zero = node.graph.constant(0, source.dtype)
        states = [[node.add(Where(), is_empty, zero, part) for part in parts] for parts in states]
    sequence = stack(node.graph, sequences, 1)
    outputs = [node.transpose(sequence, (2, 0, 1, 3)) if batch_first else sequence]
    outputs += [stack(node.graph, parts, 1 if batch_first else 0) for parts in states]
    return [node.cast(output, node[0].dtype) for output in outputs]

"""The custom operators that litert-torch and ai-edge-quantizer put in language models."""

from __future__ import annotations

import math

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT32
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.graph import Tensor, require, same_size
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.indexing import Gather, counting, one_hot
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import reshape, transpose
from weldnn.ops.reduction import Reduce

# A larger Hadamard matrix is applied as the Kronecker product of several, which takes fewer products.
_LARGEST_HADAMARD = 64
_EXPERT_ACTIVATIONS = ("gelu", "gelu_tanh")


def _hadamard_matrix(size: int) -> np.ndarray:
    """Sylvester's, scaled to be orthonormal."""
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return matrix / math.sqrt(size)


@converts("aeq.hadamard_rotation")
def _hadamard_rotation(operation: Operation) -> Tensor:
    """Rotates each run of `hadamard_size` elements."""
    graph, source = operation.graph, operation.real(0)
    size = operation.custom_options(hadamard_size=int)["hadamard_size"]
    message = f"hadamard_size is {size}, wanted a power of two that divides the rows of {source.type}"
    require(size > 0 and size.bit_count() == 1 and source.rank > 0, message)
    same_size(source.shape[-1] % size, 0, message)
    result, done = source, 1
    while done < size:
        factor = min(size // done, _LARGEST_HADAMARD)
        matrix = graph.constant(_hadamard_matrix(factor), FLOAT32)
        if done == 1:
            result = graph.add(MatMul(), reshape(graph, result, (-1, factor)), matrix)
        else:
            result = graph.add(MatMul(), matrix, reshape(graph, result, (-1, factor, done)))
        done *= factor
    return reshape(graph, result, source.shape)


@converts("moe")
def _mixture_of_experts(operation: Operation) -> Tensor:
    """A gated feed-forward layer for each expert, of which each token takes a weighted few.

    The inputs are the tokens, their weights and their experts; the gate, up and down matrices, each as
    [outputs, experts, 1, inputs] and followed by its scales if it is int8; and a factor for each expert.
    """
    names = "num_experts", "num_active_experts", "model_dim", "hidden_dim"
    options = operation.custom_options(**dict.fromkeys(names, int), activation=str, weight_type=str)
    graph, (experts, active, depth, units) = operation.graph, map(options.__getitem__, names)
    if options["activation"] not in _EXPERT_ACTIVATIONS or options["weight_type"] not in ("fp32", "int8"):
        raise UnsupportedModelError(f"moe with {options['activation']!r} on {options['weight_type']!r}")
    require(min(experts, active, depth, units) > 0, f"{', '.join(names)} must be positive")
    has_scales = options["weight_type"] == "int8"
    tokens = reshape(graph, operation.real(0), (-1, depth))
    count = tokens.shape[0]
    weights, chosen = (reshape(graph, operation.stored(position), (count, active)) for position in (1, 2))
    factors = reshape(graph, operation.real(9 if has_scales else 6), (experts,))
    weights = apply(graph, "multiply", weights, graph.add(Gather(0), factors, chosen))
    # All tokens go through one list of experts, and weigh those that they did not choose by 0. A few tokens
    # list just their own choices.
    lists_choices = isinstance(count, int) and count * active < experts
    listed = count * active if lists_choices else experts
    places = reshape(graph, counting(graph, listed, INT32), chosen.shape) if lists_choices else chosen
    marks = one_hot(graph, places, listed, graph.constant(1, FLOAT32), graph.constant(0, FLOAT32))
    shares = graph.add(
        Reduce("sum", (1,)), apply(graph, "multiply", marks, reshape(graph, weights, (count, active, 1)))
    )

    def of_listed(position: int, outputs: int, inputs: int) -> Tensor:
        table = reshape(graph, operation.stored(position), (outputs, experts, inputs))
        return graph.add(Gather(1), table, reshape(graph, chosen, (listed,))) if lists_choices else table

    def matrix(number: int, outputs: int, inputs: int) -> Tensor:
        position = 3 + number * (2 if has_scales else 1)
        values = as_type(graph, of_listed(position, outputs, inputs), FLOAT32)
        return apply(graph, "multiply", values, of_listed(position + 1, outputs, 1)) if has_scales else values

    def product(rows: Tensor, matrices: Tensor) -> Tensor:
        columns = transpose(graph, reshape(graph, matrices, (-1, rows.shape[1])), (1, 0))
        return graph.add(MatMul(), rows, columns)

    gate, up = (product(tokens, matrix(number, units, depth)) for number in (0, 1))
    hidden = apply(graph, "multiply", apply(graph, options["activation"], gate), up)
    hidden = apply(graph, "multiply", reshape(graph, hidden, (count, units, listed)), shares)
    hidden = reshape(graph, transpose(graph, hidden, (0, 2, 1)), (count, listed * units))
    return reshape(graph, product(hidden, matrix(2, depth, units)), operation.stored(0).shape)

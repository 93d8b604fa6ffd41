"""Random numbers."""

from __future__ import annotations

from weldnn.expr import FLOAT32
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.formats.tflite.tensors import element_type
from weldnn.formats.tflite.variables import GENERATOR
from weldnn.graph import Tensor
from weldnn.ops import random


def _key(operation: Operation) -> Tensor:
    scope, seeds = operation.scope, (operation.option("seed"), operation.option("seed2"))
    # A subgraph may be read many times, and each reading is a node of its own.
    place = scope.model.operators_read, scope.number, operation.record.outputs
    generator = scope.variables.read(GENERATOR, random.GENERATOR)
    return random.node_key(operation.graph, generator, place, seeds if any(seeds) else None)


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _draw(operation: Operation) -> Tensor:
    kind = random.RandomUniform if operation.name == "RANDOM_UNIFORM" else random.RandomNormal
    return operation.graph.add(kind(operation.sizes(0), FLOAT32), _key(operation))


@converts("MULTINOMIAL")
def _multinomial(operation: Operation) -> Tensor:
    (count,), dtype = operation.sizes(1, 1), element_type(operation.output())
    return random.multinomial(operation.graph, _key(operation), operation.real(0), count, dtype)

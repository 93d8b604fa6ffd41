"""Runs one node on NumPy arrays. The reference backend and constant folding are both this."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from weldnn.expr import Expr, cast, constant, positions, substitute, transform, walk
from weldnn.expr.arithmetic import REDUCERS, binary, neutral
from weldnn.expr.evaluate import Evaluator
from weldnn.graph.operator import Assign, HostOperator, Literal, Operand, Operator, Procedure, Step
from weldnn.graph.shapes import flatten, unflatten
from weldnn.graph.tensor import Node, Tensor

# Shape arithmetic is small; anything larger is data.
_LARGEST_LITERAL = 64


def evaluate_node(
    node: Node, arrays: Sequence[np.ndarray], sizes: Mapping[str, int] | None = None
) -> list[np.ndarray]:
    """The node's outputs, given an array for each input and the size of each free dimension."""
    op = node.op
    if isinstance(op, HostOperator):
        return [np.asarray(result) for result in op.run(*arrays)]
    memory = {tensor: np.ascontiguousarray(array).reshape(-1) for tensor, array in zip(node.inputs, arrays)}
    evaluator = Evaluator(memory.__getitem__, sizes)
    inputs = [Operand(tensor) for tensor in node.inputs]
    shapes = [[evaluator.size(size) for size in tensor.shape] for tensor in node.outputs]
    if isinstance(op, Operator):
        if 0 in shapes[0]:
            return [np.empty(shapes[0], node.output.dtype.numpy)]
        index = positions(node.output.shape)
        return [
            np.array(evaluator.grid(cast(op.compute(index, *inputs), node.output.dtype), index), order="C")
        ]
    assert isinstance(op, Procedure)
    outputs = [np.zeros(shape, tensor.dtype.numpy) for tensor, shape in zip(node.outputs, shapes)]
    memory |= {tensor: array.reshape(-1) for tensor, array in zip(node.outputs, outputs)}
    _run_steps(op.steps([Operand(tensor) for tensor in node.outputs], *inputs), memory, sizes, {})
    return outputs


def _run_steps(
    steps: Sequence[Step],
    memory: dict[Tensor, np.ndarray],
    sizes: Mapping[str, int] | None,
    counters: dict[Expr, int],
) -> None:
    for step in steps:
        # A new evaluator each time, as it remembers loads and the step before changed memory.
        evaluator = Evaluator(memory.__getitem__, sizes)
        for counter, position in counters.items():
            evaluator = evaluator.fixing(counter, position)
        if isinstance(step, Assign):
            offsets = evaluator.grid(flatten(step.index, step.target.shape), step.axes)
            memory[step.target.tensor][offsets] = evaluator.grid(
                cast(step.value, step.target.dtype), step.axes
            )
        else:
            for position in range(evaluator.size(step.counter.data.extent)):
                _run_steps(step.steps, memory, sizes, counters | {step.counter: position})


def evaluate_literal(node: Node) -> tuple[Expr, ...] | None:
    """The elements of a small result that depends on constants and free dimensions alone."""
    op, size = node.op, node.output.type.size
    if not isinstance(op, Operator) or not isinstance(size, int) or not 0 < size <= _LARGEST_LITERAL:
        return None
    if not all(tensor.value is not None or isinstance(tensor.op, Literal) for tensor in node.inputs):
        return None
    inputs = [Operand(tensor, tensor.op.compute if tensor.producer else None) for tensor in node.inputs]
    elements = (op.compute(unflatten(offset, node.output.shape), *inputs) for offset in range(size))
    values = tuple(cast(transform(element, _unroll), node.output.dtype) for element in elements)
    return None if any(part.op in ("load", "reduce", "checked") for part in walk(*values)) else values


def _unroll(node: Expr) -> Expr:
    if node.op != "reduce":
        return node
    body, *axes = node.args
    if np.prod([axis.high + 1.0 for axis in axes]) > _LARGEST_LITERAL:
        return node
    result = neutral(node.data, node.dtype)
    for position in itertools.product(*(range(axis.high + 1) for axis in axes)):
        result = binary(
            REDUCERS[node.data], result, substitute(body, dict(zip(axes, map(constant, position))))
        )
    return result

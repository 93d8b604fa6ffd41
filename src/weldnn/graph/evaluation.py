"""Evaluates one node on NumPy arrays, for the reference backend and for constant folding."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from weldnn.expr import Expr, cast, constant, load, substitute, transform, variable, walk
from weldnn.expr.arithmetic import REDUCERS, binary, neutral
from weldnn.expr.evaluate import Evaluator
from weldnn.graph.blocks import blocks
from weldnn.graph.operator import Assign, HostOperator, Literal, Operand, Operator, Pattern, Procedure, Step
from weldnn.graph.shapes import flatten, unflatten
from weldnn.graph.tensor import Node, Tensor

# In elements. Shape arithmetic is small; anything larger is data.
_LARGEST_LITERAL = 64
# In elements. An operator may fold the values of a constant up to this size into its expression.
_LARGEST_VISIBLE_CONSTANT = 4096


def evaluate_node(
    node: Node, arrays: Sequence[np.ndarray], sizes: Mapping[str, int] | None = None
) -> list[np.ndarray]:
    """The node's outputs, given an array for each input and the size of each free dimension."""
    op = node.op
    if isinstance(op, HostOperator):
        return [np.asarray(result) for result in op.run(*arrays)]
    memory: dict[Tensor, np.ndarray] = {}
    operands = {tensor: _bind(tensor, array, memory) for tensor, array in zip(node.inputs, arrays)}
    inputs = [operands[tensor] for tensor in node.inputs]
    evaluator = Evaluator(memory.__getitem__, sizes)
    outputs = [np.zeros([*map(evaluator.size, t.shape)], t.dtype.numpy) for t in node.outputs]
    if isinstance(op, Procedure):
        targets = [_bind(tensor, array, memory) for tensor, array in zip(node.outputs, outputs)]
        _run_steps(op.steps(targets, *inputs), memory, sizes, {})
    elif isinstance(op, Operator) and (result := outputs[0]).size:
        # Blocks of a reduction's output would each repeat the work that they share.
        whole = [tuple(slice(0, size) for size in result.shape)]
        for block in whole if op.pattern is Pattern.REDUCTION else blocks(result.shape):
            cuts = zip(block, node.output.shape)
            axes = [constant(0) if size == 1 else variable(cut.stop - cut.start) for cut, size in cuts]
            index = tuple(axis + cut.start if cut.start else axis for axis, cut in zip(axes, block))
            result[block] = evaluator.grid(cast(op.compute(index, *inputs), node.output.dtype), axes)
    return outputs


def _bind(tensor: Tensor, array: np.ndarray, memory: dict[Tensor, np.ndarray]) -> Operand:
    """Put an array into `memory`, and give the operand that reads it.

    Expressions outlive this evaluation in caches. They load from a stand-in, so as to keep no weights alive.
    """
    is_small = array.size <= _LARGEST_VISIBLE_CONSTANT
    stand_in = Tensor(tensor.type, value=array.copy() if is_small and tensor.value is not None else None)
    if is_small or tensor.value is None or array.flags.c_contiguous:
        memory[stand_in] = array.ravel()
        return Operand(stand_in)
    # Transposed weights are read in the order that they lie in memory, which needs no copy.
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    stored = array.transpose(order)
    memory[stand_in], shape = stored.ravel(), stored.shape
    return Operand(stand_in, lambda index: load(stand_in, flatten([index[axis] for axis in order], shape)))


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
            values = evaluator.grid(cast(step.value, step.target.dtype), step.axes)
            memory[step.target.tensor][offsets] = values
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
    """A short reduction written out term by term, such as the product of a shape's sizes."""
    if node.op != "reduce":
        return node
    body, *axes = node.args
    if np.prod([axis.high + 1.0 for axis in axes]) > _LARGEST_LITERAL:
        return node
    result = neutral(node.data, node.dtype)
    for position in itertools.product(*(range(axis.high + 1) for axis in axes)):
        term = substitute(body, dict(zip(axes, map(constant, position))))
        result = binary(REDUCERS[node.data], result, term)
    return result

"""Functions that exporters write out as arithmetic, put together again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from weldnn.expr import as_dim
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, apply
from weldnn.ops.movement import Reshape, reshape
from weldnn.ops.reduction import Normalize, Reduce, Softmax
from weldnn.passes.rewriting import arguments, is_function, operands, rewrite, rule, scalar
from weldnn.passes.sensitivity import is_large_constant

# Models write these constants with five or six digits.
_TOLERANCE = 2e-5
# How many nodes deep the argument of a gate is followed.
_DEEPEST_POLYNOMIAL = 6
# For each activation x * gate(x), where gate(x) = slope * f(argument(x)) + offset: the function f, the
# coefficients of its argument, the slope and the offset.
_GATES = (
    ("silu", "sigmoid", (0, 1), 1, 0),
    ("gelu", "erf", (0, math.sqrt(0.5)), 0.5, 0.5),
    ("gelu_tanh", "tanh", (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)), 0.5, 0.5),
    ("hard_swish", "unit_clip", (0.5, 1 / 6), 1, 0),
)


def restore_idioms(graph: Graph) -> None:
    rewrite(graph, _gated_activation, _normalization, _spread_normalization, _softmax, _group_normalization)


def _either_way(tensor: Tensor, function: str) -> list[list[Tensor]]:
    pair = arguments(tensor, function)
    return [pair, pair[::-1]] if pair else []


def _is_close(values: Any, wanted: Any) -> bool:
    return len(values) == len(wanted) and all(
        math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(values, wanted)
    )


def _linear_forms(tensor: Tensor) -> Iterator[tuple[Tensor, float, float]]:
    """Each (source, slope, offset) that gives this tensor through scalar arithmetic, nearest first."""
    slope, offset = 1.0, 0.0
    for _ in range(_DEEPEST_POLYNOMIAL):
        yield tensor, slope, offset
        if not is_function(tensor, "add", "multiply", "divide"):
            return
        source, other = operands(tensor)
        if not scalar(other) or source.shape != tensor.shape:
            return
        if tensor.op.function == "add":
            # Adding a large number and taking it off again is a way to round.
            if is_large_constant(other):
                return
            offset += slope * scalar(other)
        else:
            slope *= scalar(other) if tensor.op.function == "multiply" else 1 / scalar(other)
        tensor = source


def _coefficients(tensor: Tensor, variable: Tensor, depth: int = _DEEPEST_POLYNOMIAL) -> Any:
    """A tensor as a polynomial in another, lowest power first, or None."""
    if tensor is variable:
        return np.array([0.0, 1.0])
    if scalar(tensor) is not None:
        return np.array([scalar(tensor)], float)
    if not depth or not is_function(tensor, "add", "multiply", "divide", "square", "power"):
        return None
    terms = [_coefficients(each, variable, depth - 1) for each in operands(tensor)]
    if any(term is None for term in terms):
        return None
    left, right = terms[0], terms[-1]
    match tensor.op.function:
        case "add":
            return polynomial.polyadd(left, right)
        case "divide":
            return left / right if len(right) == 1 and right[0] else None
        case "power":
            return polynomial.polypow(left, 3) if list(right) == [3] else None
    return np.convolve(left, right)


def _gate(tensor: Tensor, variable: Tensor) -> tuple[str, Any, float] | None:
    """A function's name in `_GATES`, its argument's coefficients, and a factor on its result."""
    if not is_function(tensor, "sigmoid", "erf", "tanh", "hard_sigmoid", "clip"):
        return None
    terms, op = _coefficients(operands(tensor)[0], variable), tensor.op
    if terms is None:
        return None
    if op.function == "hard_sigmoid":
        slope, offset = op.parameters or (1 / 6, 0.5)
        return "unit_clip", polynomial.polyadd(terms * slope, [offset]), 1
    if op.function == "clip":
        low, high = op.parameters
        return ("unit_clip", terms / high, high) if low == 0 < high < math.inf else None
    return op.function, terms, 1


@rule(Elementwise)
def _gated_activation(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    if not node.output.dtype.is_float:
        return None
    for value, gate in _either_way(node.output, "multiply"):
        *_, (inner, slope, offset) = _linear_forms(gate)
        for source, factor, shift in _linear_forms(value):
            if shift or source.shape != node.output.shape or (found := _gate(inner, source)) is None:
                continue
            function, terms, height = found
            for name, wanted_function, wanted_terms, wanted_slope, wanted_offset in _GATES:
                multiple = slope * height / wanted_slope
                if function == wanted_function and _is_close(
                    [*terms, offset], [*wanted_terms, multiple * wanted_offset]
                ):
                    result = apply(graph, name, source)
                    if math.isclose(factor * multiple, 1, rel_tol=1e-6):
                        return result
                    return apply(graph, "multiply", result, factor * multiple)
    return None


def _reduced(tensor: Tensor, kind: str) -> Tensor | None:
    return operands(tensor)[0] if isinstance(tensor.op, Reduce) and tensor.op.kind == kind else None


def _less_its(tensor: Tensor, kind: str, axes: tuple[int, ...], function: str = "subtract") -> Tensor | None:
    """x, if a tensor is x less its mean or its maximum over these axes."""
    pair = arguments(tensor, function)
    return pair[0] if pair and _reduced(pair[1], kind) is pair[0] and pair[1].op.axes == axes else None


def _deviation(tensor: Tensor) -> tuple[Tensor, Normalize] | None:
    """The source and the operator, if a tensor is the mean of squares plus a constant."""
    mean, epsilon = arguments(tensor, "add") or (tensor, None)
    squares, value = _reduced(mean, "mean"), 0.0 if epsilon is None else scalar(epsilon)
    if squares is None or value is None or tensor.shape != mean.shape:
        return None
    axes, spread = mean.op.axes, arguments(squares, "square")
    centred = (
        _less_its(spread[0], "mean", axes)
        if spread
        else _less_its(squares, "mean", axes, "squared_difference")
    )
    if centred:
        return centred, Normalize(axes, value)
    return (spread[0], Normalize(axes, value, centre=False)) if spread else None


@rule(Elementwise)
def _normalization(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """Layer or RMS normalisation, without its scale and bias."""
    if op.function == "divide":
        pairs = [(node.inputs[0], arguments(node.inputs[1], "sqrt"))]
    else:
        pairs = [(value, arguments(root, "rsqrt")) for value, root in _either_way(node.output, "multiply")]
    for value, variance in pairs:
        if variance and (found := _deviation(*variance)):
            source, normalize = found
            if source is (_less_its(value, "mean", normalize.axes) if normalize.centre else value):
                return graph.add(normalize, source)
    return None


@rule(Elementwise)
def _spread_normalization(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """TensorFlow's x * factor + (bias - mean * factor), where factor = rsqrt(variance + epsilon) * scale."""
    for product, rest in _either_way(node.output, "add"):
        if not (difference := arguments(rest, "subtract")):
            continue
        bias, shift = difference
        for source, factor in _either_way(product, "multiply"):
            root, *scale = arguments(factor, "multiply") or [factor]
            variance = arguments(root, "rsqrt")
            found = _deviation(*variance) if variance else None
            if not found or found[0] is not source or not found[1].centre:
                continue
            for mean, other in _either_way(shift, "multiply"):
                if other is factor and _reduced(mean, "mean") is source and mean.op.axes == found[1].axes:
                    result = graph.add(found[1], source)
                    return apply(
                        graph, "add", apply(graph, "multiply", result, *scale) if scale else result, bias
                    )
    return None


@rule(Elementwise)
def _softmax(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """exp(x) / sum(exp(x)), or x - log(sum(exp(x))), where x has had its maximum taken off.

    Without that step a row that is all masked gives 0 / 0, which a model may go on to test for.
    """
    if op.function not in ("divide", "subtract"):
        return None
    left, right = node.inputs
    is_logarithm = op.function == "subtract"
    total = next(iter(arguments(right, "log")), None) if is_logarithm else right
    powers = total and _reduced(total, "sum")
    if total is None or powers is None or not is_function(powers, "exp") or len(total.op.axes) != 1:
        return None
    (logits,) = operands(powers)
    if left is not (logits if is_logarithm else powers):
        return None
    (axis,) = total.op.axes
    source = _less_its(logits, "maximum", (axis,))
    return source and graph.add(Softmax(axis, logarithm=is_logarithm), source)


@rule(Reshape)
def _group_normalization(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    """PyTorch flattens each group to a row, which would tie the image to channels first."""
    (normal,) = node.inputs
    if not isinstance(normal.op, Normalize) or normal.rank != 3 or normal.op.axes != (2,):
        return None
    (rows,) = operands(normal)
    if not isinstance(rows.op, Reshape) or (source := operands(rows)[0]).shape != node.output.shape:
        return None
    batch, groups, _ = rows.shape
    if (
        not 3 <= source.rank < 7
        or source.shape[0] != batch
        or not groups
        or as_dim(source.shape[1] % groups) != 0
    ):
        return None
    grouped = reshape(graph, source, (batch, groups, source.shape[1] // groups, *source.shape[2:]))
    normalize = Normalize(tuple(range(2, grouped.rank)), normal.op.epsilon, normal.op.centre)
    return reshape(graph, graph.add(normalize, grouped), source.shape)

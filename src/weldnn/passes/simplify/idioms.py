"""Recognises functions that exporters write out as arithmetic, and puts one operator in their place.

    x * sigmoid(x)                                       ->   silu(x)
    x * (erf(x / sqrt(2)) + 1) * 0.5                     ->   gelu(x), and likewise its tanh form
    x * clip(x + 3, 0, 6) / 6                            ->   hard_swish(x)
    (x - mean(x)) / sqrt(variance(x) + epsilon)          ->   Normalize(x), and likewise RMS norm
    e / sum(e), where e = exp(x - max(x))                ->   Softmax(x), and likewise log softmax
    x / maximum(euclidean_norm(x), epsilon)              ->   LpNormalize(x)

Exporters order the activations' constants in many ways. So each is read as x * (slope * f(p(x)) + offset),
where p is a polynomial, and the numbers are compared with those in `_GATES`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weldnn.expr import FLOAT16, FLOAT32, DType, as_dim
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, apply
from weldnn.ops.movement import Reshape, reshape
from weldnn.ops.reduction import Normalize, Reduce, Softmax
from weldnn.passes.rewriting import arguments, is_function, operands, rewrite, rule, scalar
from weldnn.passes.sensitivity import is_large_constant

# Models write these constants with five or six digits, of which float16 keeps three.
_TOLERANCE, _FLOAT16_TOLERANCE = 2e-5, 1e-3
# How many nodes deep the argument of a gate is followed.
_DEEPEST_POLYNOMIAL = 6
# Each activation's name, its f, the coefficients of p from the highest power down, the slope and the offset.
_GATES = (
    ("silu", "sigmoid", (1, 0), 1, 0),
    ("gelu", "erf", (math.sqrt(0.5), 0), 0.5, 0.5),
    ("gelu_tanh", "tanh", (0.044715 * math.sqrt(2 / math.pi), 0, math.sqrt(2 / math.pi), 0), 0.5, 0.5),
    ("hard_swish", "unit_clip", (1 / 6, 0.5), 1, 0),
)


def restore_idioms(graph: Graph) -> None:
    rewrite(
        graph,
        _gated_activation,
        _normalization,
        _distributed_norm,
        _softmax,
        _group_normalization,
        _unit_length,
    )


def _both_orders(tensor: Tensor, function: str) -> list[list[Tensor]]:
    pair = arguments(tensor, function)
    return [pair, pair[::-1]] if pair else []


def _is_close(values: Any, wanted: Any, dtype: DType) -> bool:
    pairs, tolerance = zip(values, wanted), _FLOAT16_TOLERANCE if dtype is FLOAT16 else _TOLERANCE
    return len(values) == len(wanted) and all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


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
    """A tensor as a polynomial in another, highest power first, or None."""
    if tensor is variable:
        return np.array([1.0, 0.0])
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
            return np.polyadd(left, right)
        case "divide":
            return left / right if len(right) == 1 and right[0] else None
        case "power":
            return np.convolve(np.convolve(left, left), left) if list(right) == [3] else None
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
        return "unit_clip", np.polyadd(terms * slope, [offset]), 1
    if op.function == "clip":
        low, high = op.parameters
        return ("unit_clip", terms / high, high) if low == 0 < high < math.inf else None
    return op.function, terms, 1


@rule(Elementwise)
def _gated_activation(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    # In float64, constants that only come near those of an activation make a different function.
    if node.output.dtype.computed is not FLOAT32:
        return None
    for value, gate in _both_orders(node.output, "multiply"):
        *_, (inner, slope, offset) = _linear_forms(gate)
        for source, factor, shift in _linear_forms(value):
            if shift or source.shape != node.output.shape or (found := _gate(inner, source)) is None:
                continue
            function, terms, gain = found
            for name, wanted_function, wanted_terms, wanted_slope, wanted_offset in _GATES:
                multiple = slope * gain / wanted_slope
                wanted = [*wanted_terms, multiple * wanted_offset]
                if function == wanted_function and _is_close([*terms, offset], wanted, source.dtype):
                    result = apply(graph, name, source)
                    if math.isclose(factor * multiple, 1, rel_tol=1e-6):
                        return result
                    return apply(graph, "multiply", result, factor * multiple)
    return None


def _reduced(tensor: Tensor, kind: str) -> Tensor | None:
    return operands(tensor)[0] if isinstance(tensor.op, Reduce) and tensor.op.kind == kind else None


def _minus_its(tensor: Tensor, kind: str, axes: tuple[int, ...], function: str = "subtract") -> Tensor | None:
    """x, if a tensor is x less its mean or its maximum over these axes."""
    pair = arguments(tensor, function)
    return pair[0] if pair and _reduced(pair[1], kind) is pair[0] and pair[1].op.axes == axes else None


def _variance_of(tensor: Tensor) -> tuple[Tensor, Normalize] | None:
    """x and its `Normalize`, if a tensor is the variance or the mean square of x, plus any epsilon."""
    mean, epsilon = arguments(tensor, "add") or (tensor, None)
    squares, value = _reduced(mean, "mean"), 0.0 if epsilon is None else scalar(epsilon)
    if squares is None or value is None or tensor.shape != mean.shape:
        return None
    axes, squared = mean.op.axes, arguments(squares, "square")
    difference, function = (squared[0], "subtract") if squared else (squares, "squared_difference")
    centred = _minus_its(difference, "mean", axes, function)
    if centred:
        return centred, Normalize(axes, value)
    return (squared[0], Normalize(axes, value, centre=False)) if squared else None


@rule(Elementwise)
def _normalization(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """Layer or RMS normalisation, without its scale and bias."""
    if op.function == "divide":
        pairs = [(node.inputs[0], arguments(node.inputs[1], "sqrt"))]
    else:
        pairs = [(value, arguments(root, "rsqrt")) for value, root in _both_orders(node.output, "multiply")]
    for value, variance in pairs:
        if variance and (found := _variance_of(*variance)):
            source, normalize = found
            if source is (_minus_its(value, "mean", normalize.axes) if normalize.centre else value):
                return graph.add(normalize, source)
    return None


@rule(Elementwise)
def _distributed_norm(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    """TensorFlow's x * factor + (bias - mean * factor), where factor = rsqrt(variance + epsilon) * scale."""
    for product, rest in _both_orders(node.output, "add"):
        if not (difference := arguments(rest, "subtract")):
            continue
        bias, shift = difference
        for source, factor in _both_orders(product, "multiply"):
            root, *scale = arguments(factor, "multiply") or [factor]
            variance = arguments(root, "rsqrt")
            found = _variance_of(*variance) if variance else None
            if not found or found[0] is not source or not found[1].centre:
                continue
            for mean, other in _both_orders(shift, "multiply"):
                if other is factor and _reduced(mean, "mean") is source and mean.op.axes == found[1].axes:
                    result = graph.add(found[1], source)
                    result = apply(graph, "multiply", result, *scale) if scale else result
                    return apply(graph, "add", result, bias)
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
    row_sum = next(iter(arguments(right, "log")), None) if is_logarithm else right
    powers = row_sum and _reduced(row_sum, "sum")
    if row_sum is None or powers is None or not is_function(powers, "exp") or len(row_sum.op.axes) != 1:
        return None
    (logits,) = operands(powers)
    if left is not (logits if is_logarithm else powers):
        return None
    (axis,) = row_sum.op.axes
    source = _minus_its(logits, "maximum", (axis,))
    return source and graph.add(Softmax(axis, logarithm=is_logarithm), source)


@rule(Elementwise)
def _unit_length(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    source, divisor = node.inputs[0], node.inputs[-1]
    if op.function != "divide" or not (clipped := arguments(divisor, "clip")):
        return None
    norm, (epsilon, limit) = clipped[0], divisor.op.parameters
    if not norm.op or norm.op.name != "EuclideanNorm" or operands(norm)[0] is not source:
        return None
    if epsilon < source.dtype.smallest_normal or limit < math.inf:
        return None
    from weldnn.ops.normalization import LpNormalize

    return graph.add(LpNormalize(norm.op.axes, 2, epsilon), source)


@rule(Reshape)
def _group_normalization(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    """PyTorch flattens each group to one axis. With its own axes back, the norm can run channels last."""
    (normal,) = node.inputs
    if not isinstance(normal.op, Normalize) or normal.rank != 3 or normal.op.axes != (2,):
        return None
    (rows,) = operands(normal)
    if not isinstance(rows.op, Reshape) or (source := operands(rows)[0]).shape != node.output.shape:
        return None
    batch, groups, _ = rows.shape
    fits = 3 <= source.rank < 7 and source.shape[0] == batch
    if not fits or not groups or as_dim(source.shape[1] % groups) != 0:
        return None
    grouped = reshape(graph, source, (batch, groups, source.shape[1] // groups, *source.shape[2:]))
    normalize = Normalize(tuple(range(2, grouped.rank)), normal.op.epsilon, normal.op.centre)
    return reshape(graph, graph.add(normalize, grouped), source.shape)

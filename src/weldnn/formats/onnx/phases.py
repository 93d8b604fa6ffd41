"""Finds the atan2 that PyTorch's exporters write out, where it gives the phase of a Fourier transform.

    where(x < 0, where(y > 0, atan(y / x) + pi, atan(y / x) - pi), atan(y / x))   ->   atan2(y, x)

As written, that is -pi where y is 0 and x is negative, and NaN where both are 0. The true function, which the
model was trained with, gives pi and 0. It matters for a spectrum, since the first and the middle frequency of
a real signal have an imaginary part of exactly 0. tf2onnx's formula is right at zeros, so it stays.

This changes what the graph means, which no pass may do, so it is a part of reading.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from weldnn.graph import Graph, Tensor
from weldnn.ops.elementwise import Cast, Elementwise, Where, apply, as_type
from weldnn.ops.movement import Selector


def as_true_phase(graph: Graph, result: Tensor, spectra: Collection[Tensor]) -> Tensor:
    """The result of a `Where`, or the atan2 that it stands for if it reads one of `spectra`."""
    match _operands(result, Where()):
        case [is_left, turned, angle] if len(turns := _operands(turned, Where())) == 3:
            is_above, raised, lowered = turns
        case _:
            return result
    match [
        part
        for slope in _operands(angle, Elementwise("atan"))
        for part in _operands(slope, Elementwise("divide"))
    ]:
        case [y, x] if (
            _is_applied(is_left, "less", x, 0)
            and _is_applied(is_above, "greater", y, 0)
            and _is_applied(raised, "add", angle, math.pi)
            and (
                _is_applied(lowered, "subtract", angle, math.pi)
                or _is_applied(lowered, "add", angle, -math.pi)
            )
            and _reads(y, spectra)
        ):
            phase = apply(graph, "atan2", *(_without_negative_zero(graph, part) for part in (y, x)))
            return as_type(graph, phase, result.dtype) if phase.shape == result.shape else result
    return result


def _operands(tensor: Tensor, op: object) -> list[Tensor]:
    """The inputs of `op`, if that makes the tensor. Converters to float16 put casts between any two nodes."""
    node = _before_casts(tensor).producer
    return [*map(_before_casts, node.inputs)] if node and node.op == op else []


def _before_casts(tensor: Tensor) -> Tensor:
    while tensor.producer and isinstance(tensor.op, Cast) and tensor.producer.inputs[0].dtype.is_float:
        tensor = tensor.producer.inputs[0]
    return tensor


def _is_applied(tensor: Tensor, function: str, source: Tensor, number: float) -> bool:
    """Whether a tensor is this function of `source` and of a number that rounds like `number`."""
    match _operands(tensor, Elementwise(function)):
        case [left, right] if left is source and right.value is not None and right.value.size == 1:
            return math.isclose(right.value.item(), number, rel_tol=1e-3)
    return False


def _reads(tensor: Tensor, spectra: Collection[Tensor]) -> bool:
    """Whether the tensor comes from one of `spectra` by moving and scaling, which keep zeros exact."""
    pending, seen = [tensor], {tensor}
    while pending:
        tensor = pending.pop()
        if tensor in spectra:
            return True
        op = tensor.op
        is_scaled = isinstance(op, Elementwise) and op.function in ("multiply", "divide", "negative")
        if tensor.producer and tensor.dtype.is_float and (is_scaled or isinstance(op, Selector | Cast)):
            pending += set(tensor.producer.inputs) - seen
            seen.update(tensor.producer.inputs)
    return False


def _without_negative_zero(graph: Graph, source: Tensor) -> Tensor:
    """The sign of a sum of zeros depends on the order of its terms, and so on the backend."""
    source = as_type(graph, source, source.dtype.computed)
    return graph.add(Where(), apply(graph, "equal", source, 0.0), graph.constant(0, source.dtype), source)

"""Rewrites that never change a result: identities go, constants fold, and repeated work is done once.

    x + 0,  x * 1,  a pad by 0,  where(True, x, y)     ->   x
    reshape(reshape(x)),  transpose(transpose(x))      ->   one of them, or none
    concat(a, b, c)[the range of b]                    ->   b
    2 * x,  x * x,  maximum(x, 0),  1 / sqrt(x)        ->   x * 2,  square(x),  clip(x),  rsqrt(x)
    two nodes with the same operator and inputs        ->   the first

The fourth line gives each function one spelling, so that later passes have only that to match.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable

from weldnn.expr.arithmetic import is_widening
from weldnn.graph import BaseOperator, Graph, HostOperator, Node, Tensor, replaced
from weldnn.graph.blocks import all_elements
from weldnn.ops import movement
from weldnn.ops.elementwise import Cast, Elementwise, Where, apply, clip
from weldnn.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Tile, Transpose, reshape, slice_axis
from weldnn.ops.reduction import Reduce
from weldnn.passes.rewriting import arguments, folded, is_non_negative, operands, rewrite, rule, scalar

# In elements. Larger constants are weights, which count as equal only when they are one tensor.
_LARGEST_COMPARED = 4096
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def simplify(graph: Graph) -> None:
    moves = _drop_movement, _slice_parts, merge_reshapes, _merge_transposes
    rewrite(graph, _fold_constants, *moves, drop_cast, _where, _arithmetic)
    _merge_common_subexpressions(graph)


@rule(BaseOperator)
def _fold_constants(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    # Quantised weights stay as they are until the integer operators have taken them.
    return folded(graph, node) if op.folds_when_added else None


@rule(Slice, Pad, Broadcast, Tile, Concat, Reduce)
def _drop_movement(graph: Graph, op: BaseOperator, node: Node) -> Tensor | None:
    source = node.inputs[0]
    if isinstance(op, Concat):
        filled = [part for part in node.inputs if part.shape[op.axis] != 0]
        if 1 < len(filled) < len(node.inputs):
            return graph.add(op, *filled)
        return filled[0] if len(filled) == 1 else None
    if isinstance(op, Slice) and (set(op.steps) - {1} or any(start != 0 for start in op.starts)):
        return None
    if isinstance(op, Pad) and any(widths != (0, 0) for widths in op.widths):
        return None
    return source if source.shape == node.output.shape else None


@rule(Slice)
def _slice_parts(graph: Graph, op: Slice, node: Node) -> Tensor | None:
    """An unrolled loop slices and joins its list of results in each iteration, which this undoes."""
    whole = node.inputs[0]
    if not isinstance(whole.op, Concat) or not all(isinstance(user.op, Slice) for user in whole.consumers):
        return None
    axis, parts = whole.op.axis, operands(whole)
    first, count, sizes = op.starts[axis], op.shape[axis], [part.shape[axis] for part in parts]
    if set(op.steps) != {1} or op.shape != replaced(whole.shape, axis, count) or count == 0:
        return None
    if not all(isinstance(size, int) for size in (first, count, *sizes)):
        return None
    pieces = []
    for part, start in zip(parts, itertools.accumulate(sizes, initial=0)):
        low, high = max(first - start, 0), min(first + count - start, part.shape[axis])
        if low < high:
            is_whole = high - low == part.shape[axis]
            pieces.append(part if is_whole else slice_axis(graph, part, axis, low, high - low))
    return pieces[0] if len(pieces) == 1 else graph.add(whole.op, *pieces)


@rule(Reshape)
def merge_reshapes(graph: Graph, op: Reshape, node: Node) -> Tensor | None:
    (source,) = node.inputs
    if isinstance(source.op, Reshape):
        return reshape(graph, operands(source)[0], op.shape)
    return source if source.shape == node.output.shape else None


@rule(Transpose)
def _merge_transposes(graph: Graph, op: Transpose, node: Node) -> Tensor | None:
    (source,) = node.inputs
    if isinstance(source.op, Transpose):
        permutation = tuple(source.op.permutation[axis] for axis in op.permutation)
        return movement.transpose(graph, operands(source)[0], permutation)
    return source if op.permutation == tuple(range(source.rank)) else None


@rule(Cast)
def drop_cast(graph: Graph, op: Cast, node: Node) -> Tensor | None:
    (source,) = node.inputs
    if is_widening(op.dtype, source.dtype) and isinstance(source.op, Cast):
        source = operands(source)[0] if operands(source)[0].dtype is op.dtype else source
    return source if source.dtype is op.dtype else None


@rule(Where)
def _where(graph: Graph, op: Where, node: Node) -> Tensor | None:
    condition, chosen, otherwise = node.inputs
    if condition.value is None or condition.value.any() != condition.value.all():
        return None
    result = chosen if condition.value.all() else otherwise
    return result if result.shape == node.output.shape else None


@rule(Elementwise)
def _arithmetic(graph: Graph, op: Elementwise, node: Node) -> Tensor | None:
    left, right, function = node.inputs[0], node.inputs[-1], op.function
    if function in _COMMUTATIVE and left.value is not None and right.value is None:
        return graph.add(op, right, left)
    keeps_shape, neutral = left.shape == node.output.shape, _NEUTRAL.get(function)
    is_candidate = keeps_shape and neutral is not None
    if is_candidate and right.value is not None and all_elements(right.value, lambda x: x == neutral):
        return left
    if function == "multiply" and left is right:
        return apply(graph, "square", left)
    if function == "clip":
        return _clip(graph, op, left)
    if not left.dtype.is_float:
        return None
    if function == "power" and keeps_shape and scalar(right) in _POWERS:
        # A power and a square root differ at -0 and -inf.
        is_same = abs(scalar(right)) != 0.5 or is_non_negative(left)
        return apply(graph, _POWERS[scalar(right)], left) if is_same else None
    if function in ("maximum", "minimum") and keeps_shape and math.isfinite(scalar(right) or 0.0):
        bounds = (scalar(right), math.inf) if function == "maximum" else (-math.inf, scalar(right))
        return None if None in bounds else clip(graph, left, *bounds)
    if function == "divide" and scalar(left) == 1 and right.shape == node.output.shape:
        return apply(graph, "reciprocal", right)
    if function == "reciprocal" and (inner := arguments(left, "sqrt")):
        return apply(graph, "rsqrt", *inner)
    return None


def _clip(graph: Graph, op: Elementwise, source: Tensor) -> Tensor | None:
    low, high = op.parameters
    if low <= source.dtype.low and high >= source.dtype.high:
        return source
    if inner := arguments(source, "clip"):
        return clip(graph, inner[0], *(min(max(bound, low), high) for bound in source.op.parameters))
    return None


def _identity(tensor: Tensor) -> Hashable:
    value = tensor.value
    return tensor if value is None or value.size > _LARGEST_COMPARED else (tensor.type, value.tobytes())


def _merge_common_subexpressions(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    for node in graph.live_nodes():
        # A host operator may hold a whole graph, or give a size of its own.
        if isinstance(node.op, HostOperator):
            continue
        earlier = first.setdefault((node.op, *map(_identity, node.inputs)), node)
        if earlier is not node:
            for old, new in zip(node.outputs, earlier.outputs):
                graph.replace(old, new)
            # Several nodes of the file may each have dequantised one input. Their names stay with the
            # consumers only, or the last consumer to absorb the shared node would inherit them all.
            named = {name for user in earlier.output.consumers for name in user.origins}
            earlier.origins = tuple(name for name in earlier.origins if name not in named)

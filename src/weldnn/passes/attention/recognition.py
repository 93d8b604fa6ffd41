"""Finds attention that an exporter has written out, and puts one operator in its place.

    matmul(softmax(masks(cap(scale(matmul(q, k))))), v)   ->   Attention(q, k, v, masks)

The search runs backwards from the second matmul. Scores that anything else reads stay as they are, and so
do quantised layers. Exporters fold the heads into the batch and out again as they go, so the operands are
brought to one shape at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from weldnn.expr import BOOL, FLOAT32, Dim, as_dim, as_expr, element_count, polynomial, positions, variable
from weldnn.graph import Graph, Node, Pattern, Shape, Tensor
from weldnn.graph.blocks import all_elements
from weldnn.ops.attention import Attention, attend
from weldnn.ops.elementwise import Cast, Where, apply, as_type
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Reshape, Selector, Tile, Transpose, reshape, slice_axis, transpose
from weldnn.ops.quantization import Dequantize
from weldnn.ops.reduction import Softmax
from weldnn.passes.attention.masks import limits_of
from weldnn.passes.attention.tracing import traced
from weldnn.passes.rewriting import arguments, has_one_use, is_function, operands, rewrite, rule, scalar
from weldnn.passes.simplify.identities import simplify

# A kernel holds blocks of whole queries in its cache. Longer ones are better served by plain matmuls.
_LONGEST_HEAD = 512
_FEW_QUERIES = 8
# Bounds the search, which has a choice at each sum.
_MOST_STEPS = 16


@dataclass(frozen=True)
class _Mask:
    """One step that takes `tensor` into scores of this `shape`, which are later multiplied by `factor`.

    Without a `condition` the tensor is added. With one, it or else zero replaces the scores where the
    condition is not `keeps`.
    """

    shape: Shape
    factor: float
    tensor: Tensor | None
    condition: Tensor | None = None
    keeps: bool = True


@dataclass(frozen=True)
class _Scores:
    """What lies between a tensor and the softmax, with the masks in the order in which they apply."""

    factor: float
    softcap: float = 0.0
    masks: tuple[_Mask, ...] = ()
    shapes: tuple[Shape, ...] = ()


def recognise_attention(graph: Graph) -> None:
    rewrite(graph, _attention)
    # Each layer has made its own copy of a mask that they share.
    simplify(graph)


@rule(MatMul)
def _attention(graph: Graph, op: MatMul, node: Node) -> Tensor | None:
    if len(node.inputs) > 2 or node.output.dtype.computed is not FLOAT32:
        return None
    softmax, empty_is_zero = _softmax_before(graph, node.inputs[0])
    if softmax is None or _is_stretched(node.inputs[0].shape[:-1], node.output.shape[:-1]):
        return None
    start = _Scores(softmax.op.beta, shapes=(node.output.shape,))
    product, scores = next(_products(graph, operands(softmax)[0], start), (None, start))
    if product is None or product.shape[-2:] != node.inputs[0].shape[-2:]:
        return None
    if not _suits_the_kernel([*operands(product), node.inputs[1]]):
        return None
    lead = _batch_and_heads([shape for shape in scores.shapes if shape[-2] == product.shape[-2]])
    (queries, query_scale), (keys, key_scale) = (_unscaled(graph, each) for each in operands(product))
    queries, keys = (_regrouped(graph, each, product.shape, lead) for each in (queries, keys))
    keys, values = (
        transpose(graph, keys, (0, 1, 3, 2)),
        _regrouped(graph, node.inputs[1], node.output.shape, lead),
    )
    keys, values = _without_repeats(graph, keys, values)
    shape = (*lead, *product.shape[-2:])
    limits = limits_of(graph, _mask_inputs(graph, scores.masks, shape), shape)
    layer = Attention(scores.factor * query_scale * key_scale, scores.softcap, empty_is_zero=empty_is_zero)
    layer, others = limits.applied(graph, layer)
    queries = as_type(graph, queries, FLOAT32) if queries.dtype is not node.output.dtype else queries
    result = attend(graph, layer, queries, keys, values, others)
    if not empty_is_zero and shape[3] != shape[2] and as_expr(shape[3]).low == 0:
        # A matmul over no keys gives zeros, where the operator gives NaN.
        has_keys = apply(graph, "greater", graph.literal(shape[3:]), 0)
        result = graph.add(Where(), has_keys, result, graph.constant(0, result.dtype))
    return reshape(graph, as_type(graph, result, node.output.dtype), node.output.shape)


def _is_stretched(shape: Shape, result: Shape) -> bool:
    """Whether broadcasting repeats a tensor of this shape."""
    padded = (1,) * (len(result) - len(shape)) + shape
    return any(size == 1 != other for size, other in zip(padded, result))


def _is_transparent(tensor: Tensor) -> bool:
    """Whether this is a cast between floats, or a reshape that leaves each row as it is."""
    if isinstance(tensor.op, Cast):
        return operands(tensor)[0].dtype.computed is FLOAT32
    return isinstance(tensor.op, Reshape) and operands(tensor)[0].shape[-1:] == tensor.shape[-1:]


def _softmax_before(graph: Graph, weights: Tensor) -> tuple[Tensor | None, bool]:
    """The softmax of rows that gives these weights, and whether its NaNs become zeros on the way."""
    is_guarded, uses = False, 1
    while graph.use_count(weights) == uses:
        if isinstance(op := weights.op, Softmax):
            is_plain = op.axis == weights.rank - 1 and not op.logarithm and 0 < op.beta < math.inf
            return weights if is_plain else None, is_guarded
        if _is_transparent(weights):
            weights, uses = operands(weights)[0], 1
        elif isinstance(op, Where):
            condition, zero, weights = operands(weights)
            if (
                arguments(condition, "is_nan") != [weights]
                or scalar(zero) != 0
                or not has_one_use(graph, condition)
            ):
                break
            is_guarded, uses = True, 2
        else:
            break
    return None, False


def _factor_of(tensor: Tensor) -> float | None:
    """The positive number by which this tensor is a multiple of its producer's first input, if it is one."""
    value = scalar(operands(tensor)[1]) if is_function(tensor, "multiply", "divide") else None
    if value is None or not 0 < value < math.inf:
        return None
    return value if tensor.op.function == "multiply" else 1 / value


def _products(graph: Graph, tensor: Tensor, later: _Scores) -> Iterator[tuple[Tensor, _Scores]]:
    """Each matmul that this tensor's scores may stem from, with all that happens to them after it."""
    if not has_one_use(graph, tensor) or tensor.rank < 2 or len(later.shapes) > _MOST_STEPS:
        return
    later, inputs = replace(later, shapes=(*later.shapes, tensor.shape)), operands(tensor)
    if isinstance(tensor.op, MatMul):
        if len(inputs) == 2:
            yield tensor, later
    elif _is_transparent(tensor):
        yield from _products(graph, inputs[0], later)
    elif factor := _factor_of(tensor):
        yield from _products(graph, inputs[0], replace(later, factor=later.factor * factor))
    elif later.softcap:
        return
    elif is_function(tensor, "tanh"):
        # The operator divides by the cap before the tanh, so the scale keeps that factor.
        yield from _products(graph, inputs[0], replace(later, softcap=later.factor))
    else:
        for source, mask in _maskings(tensor, later.factor):
            if not _is_stretched(source.shape, tensor.shape):
                yield from _products(graph, source, replace(later, masks=(mask, *later.masks)))


def _maskings(tensor: Tensor, factor: float) -> Iterator[tuple[Tensor, _Mask]]:
    """The ways to see a tensor as masked scores."""
    inputs, shape = operands(tensor), tensor.shape
    if is_function(tensor, "subtract"):
        yield inputs[0], _Mask(shape, -factor, inputs[1])
    for source, other in (inputs[-2:], inputs[:-3:-1]) if len(inputs) > 1 else ():
        if isinstance(tensor.op, Where):
            yield source, _Mask(shape, factor, other, inputs[0], keeps=source is inputs[1])
        elif is_function(tensor, "add"):
            yield source, _Mask(shape, factor, other)
        elif is_function(tensor, "multiply") and _is_zero_or_one(other):
            yield source, _Mask(shape, factor, None, other)


def _is_zero_or_one(tensor: Tensor) -> bool:
    if tensor.value is not None:
        return all_elements(tensor.value, lambda block: (block == 0) | (block == 1))
    return isinstance(tensor.op, Cast) and operands(tensor)[0].dtype is BOOL


def _before_moves(tensor: Tensor) -> Iterator[Tensor]:
    """This tensor, and in turn those that it only rearranges, repeats or casts."""
    yield tensor
    if isinstance(tensor.op, Selector | Cast):
        yield from _before_moves(operands(tensor)[0])


def _is_stored_by_column(values: Tensor) -> bool:
    """Whether this is the transpose of a cache that has the keys' positions on its last axis."""
    return isinstance(values.op, Transpose) and values.op.permutation[-2] == values.rank - 1


def _suits_the_kernel(heads: list[Tensor]) -> bool:
    queries, keys, values = heads
    sizes = queries.shape[-1], keys.shape[-2], values.shape[-1]
    if not all(isinstance(size, int) and 0 < size <= _LONGEST_HEAD for size in sizes):
        return False
    # Constant keys and values are weights, which a matmul packs ahead of time.
    if keys.value is not None or values.value is not None or queries.dtype.computed is not FLOAT32:
        return False
    # The kernel for a few queries reads each value where it lies, which must then be in one piece.
    has_few = isinstance(queries.shape[-2], int) and queries.shape[-2] <= _FEW_QUERIES
    if has_few and _is_stored_by_column(values):
        return False
    sources = (source for each in heads for source in _before_moves(each))
    return not any(isinstance(source.op, Dequantize) for source in sources)


def _batch_and_heads(shapes: list[Shape]) -> tuple[Dim, int]:
    """The leading axes of the scores as two, of which the second is a constant."""
    for shape in shapes:
        if len(shape) == 4 and isinstance(shape[1], int) and shape[1] > 0:
            return shape[0], shape[1]
    count = element_count(shapes[-1][:-2])
    offset, terms = polynomial.split(as_expr(count))
    heads = math.gcd(offset, *terms.values()) or 1
    return as_dim(count // heads), heads


def _regrouped(graph: Graph, tensor: Tensor, within: Shape, lead: Shape) -> Tensor:
    """An operand whose leading axes broadcast to those of `within`, with the two of `lead` instead."""
    shape = (1,) * (len(within) - tensor.rank) + tensor.shape
    if _is_stretched(shape[:-2], within[:-2]):
        tensor = graph.add(Broadcast((*within[:-2], *shape[-2:])), tensor)
    return reshape(graph, tensor, (*lead, *shape[-2:]))


def _fitted_mask(graph: Graph, mask: Tensor, within: Shape, scores: Shape) -> Tensor:
    """A mask that broadcasts to `within`, as one that broadcasts to the same elements shaped as `scores`."""
    shape = (1,) * (len(within) - mask.rank) + mask.shape
    if within[-2] != scores[2] and not set(shape[:-1]) <= {1}:
        # The heads that share their keys are folded into the queries, and come apart only for the mask.
        return reshape(graph, graph.add(Broadcast(within), mask), scores)
    if set(shape[:-2]) <= {1}:
        return reshape(graph, mask, (1, 1, *shape[-2:]))
    if len(within) == 4 and within[1] == scores[1]:
        return reshape(graph, mask, shape)
    return _regrouped(graph, mask, within, scores[:2])


def _unscaled(graph: Graph, tensor: Tensor) -> tuple[Tensor, float]:
    """A tensor without a factor on it, and that factor. Scaling the keys would copy the whole cache."""
    if (factor := _factor_of(tensor)) and operands(tensor)[0].shape == tensor.shape:
        source, earlier = _unscaled(graph, operands(tensor)[0])
        return source, factor * earlier
    if isinstance(tensor.op, Reshape | Transpose | Broadcast | Tile):
        source, factor = _unscaled(graph, operands(tensor)[0])
        return tensor if source is operands(tensor)[0] else graph.add(tensor.op, source), factor
    return tensor, 1.0


def _without_repeats(graph: Graph, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """One of each run of heads that are copies. That slice and the repeats cancel as index arithmetic."""
    batch, heads, length, _ = keys.shape

    def is_repeated(tensor: Tensor, run: int) -> bool:
        image, group, key, column = positions((batch, heads // run, length, tensor.shape[3]))
        member = variable(run)
        index = image, group * run + member, key, column
        return member not in traced(tensor, index, (Pattern.RESHAPE, Pattern.MOVEMENT)).variables

    if any(isinstance(source.op, Broadcast | Tile) for source in _before_moves(keys)):
        for run in range(int(heads), 1, -1):
            if heads % run == 0 and is_repeated(keys, run) and is_repeated(values, run):
                return slice_axis(graph, keys, 1, 0, heads // run, run), slice_axis(
                    graph, values, 1, 0, heads // run, run
                )
    return keys, values


def _mask_inputs(graph: Graph, masks: tuple[_Mask, ...], scores: Shape) -> list[tuple[str, Tensor]]:
    """The operator keeps or drops the products first, and then adds all its biases."""
    keeps: list[Tensor] = []
    biases: list[Tensor] = []
    zero = graph.constant(0, FLOAT32)
    for mask in masks:
        bias = mask.tensor and _fitted_mask(graph, mask.tensor, mask.shape, scores)
        if bias and mask.factor != 1:
            bias = apply(graph, "multiply", as_type(graph, bias, FLOAT32), mask.factor)
        if mask.condition:
            keep = _fitted_mask(graph, as_type(graph, mask.condition, BOOL), mask.shape, scores)
            keeps.append(keep if mask.keeps else apply(graph, "not", keep))
            biases = [graph.add(Where(), keeps[-1], as_type(graph, each, FLOAT32), zero) for each in biases]
            bias = bias and graph.add(Where(), keeps[-1], zero, as_type(graph, bias, FLOAT32))
        biases += [bias] if bias else []
    return [*(("keep", each) for each in keeps), *(("bias", each) for each in biases)]

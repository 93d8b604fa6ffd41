"""Reductions, softmax and cumulative sums."""

from __future__ import annotations

from weldnn.expr import INT64, element_count, float_type
from weldnn.formats.onnx.node import OnnxNode, converts, distinct_axes
from weldnn.graph import Tensor, normal_axis, require
from weldnn.ops.elementwise import Where
from weldnn.ops.movement import drop_axes
from weldnn.ops.normalization import EuclideanNorm
from weldnn.ops.reduction import (
    ArgReduce,
    CumulativeProduct,
    CumulativeSum,
    IntegerLogSumExp,
    Reduce,
    Softmax,
    integer_mean,
)

# For each: a function to apply to every element first, the reduction, and a function to apply to its result.
_REDUCTIONS = {
    "ReduceL1": ("absolute", "sum", None),
    "ReduceLogSum": (None, "sum", "log"),
    "ReduceLogSumExp": ("exp", "sum", "log"),
    "ReduceMax": (None, "maximum", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMin": (None, "minimum", None),
    "ReduceProd": (None, "product", None),
    "ReduceSum": (None, "sum", None),
    "ReduceSumSquare": ("square", "sum", None),
}


def _apply_keepdims(node: OnnxNode, result: Tensor, axes: tuple[int, ...]) -> Tensor:
    return result if node.flag("keepdims", True) else drop_axes(node.graph, result, axes)


def _integer_norm(node: OnnxNode, source: Tensor, axes: tuple[int, ...], estimate: Tensor) -> Tensor:
    """The L2 norm of integers, rounded down, from a float estimate that lacks the low digits."""
    squares = node.apply("square", node.cast(source, INT64))
    sums = node.add(Reduce("sum", axes), squares) if axes else squares

    def excess(root: Tensor) -> Tensor:
        # Both squares may wrap around, but their difference is small, so it comes out right.
        return node.apply("subtract", sums, node.apply("square", root))

    # One step of Newton's method lands on the root, or one above it.
    root = node.cast(estimate, INT64)
    slope = node.apply("maximum", node.apply("add", root, root), 1)
    root = node.apply("add", root, node.apply("floor_divide", excess(root), slope))
    root = node.apply("subtract", root, node.cast(node.apply("less", excess(root), 0), INT64))
    # From here on the difference wraps around too, and the estimate is the better answer.
    is_huge = node.apply("greater", estimate, 2.0**56)
    return node.add(Where(), is_huge, node.cast(estimate, source.dtype), node.cast(root, source.dtype))


def _reduced_axes(node: OnnxNode) -> tuple[int, ...]:
    default = range(0 if node.flag("noop_with_empty_axes") else node[0].rank)
    listed = node.integer_list("axes", 1) or default
    return tuple(sorted({normal_axis(axis, node[0].rank) for axis in listed}))


@converts("ReduceL2")
def euclidean_norm(node: OnnxNode) -> Tensor:
    axes = _reduced_axes(node)
    result = node.add(EuclideanNorm(axes), node.cast(node[0], float_type(node[0].dtype)))
    if node[0].dtype.is_integer:
        result = _integer_norm(node, node[0], axes, result)
    return _apply_keepdims(node, node.cast(result, node[0].dtype), axes)


@converts(*_REDUCTIONS)
def reduce(node: OnnxNode) -> Tensor:
    source, (before, kind, after) = node[0], _REDUCTIONS[node.kind]
    axes = _reduced_axes(node)
    if before == "exp" and source.dtype.is_integer:
        return _apply_keepdims(node, node.add(IntegerLogSumExp(axes), source), axes)
    result = (
        node.cast(source, float_type(source.dtype)) if after else node.widened(source) if before else source
    )
    shift = None
    if before == "exp":
        # Subtracting the maximum keeps the exponentials finite, unless the maximum itself is infinite.
        peak = node.add(Reduce("maximum", axes), result)
        is_finite = node.apply("less", node.apply("absolute", peak), float("inf"))
        shift = node.add(Where(), is_finite, peak, node.graph.constant(0, peak.dtype))
        result = node.apply("subtract", result, shift)
    result = node.apply(before, result) if before else result
    if kind == "mean" and not result.dtype.is_float:
        result = integer_mean(node.graph, result, axes)
    elif axes:
        result = node.add(Reduce(kind, axes), result)
    result = node.apply(after, result) if after else result
    result = node.apply("add", result, shift) if shift else result
    return _apply_keepdims(node, node.cast(result, source.dtype), axes)


@converts("ArgMax", "ArgMin")
def arg_reduce(node: OnnxNode) -> Tensor:
    kind, axis = "maximum" if node.kind == "ArgMax" else "minimum", node.axis(0)
    return _apply_keepdims(
        node, node.add(ArgReduce(kind, axis, last=node.flag("select_last_index")), node[0]), (axis,)
    )


def _softmax_rows(node: OnnxNode, source: Tensor, axis: int, opset: int) -> tuple[Tensor, int]:
    """The input and its one axis. Before opset 13 a softmax is over all the axes from `axis` on."""
    axis = normal_axis(axis, source.rank)
    shape = source.shape if opset >= 13 else (*source.shape[:axis], element_count(source.shape[axis:]))
    return node.reshape(source, shape), axis


def softmax_from(node: OnnxNode, source: Tensor, axis: int, opset: int, logarithm: bool = False) -> Tensor:
    rows, axis = _softmax_rows(node, source, axis, opset)
    return node.reshape(node.add(Softmax(axis, logarithm=logarithm), rows), source.shape)


@converts("Hardmax")
def hardmax(node: OnnxNode) -> Tensor:
    from weldnn.ops.indexing import one_hot

    rows, axis = _softmax_rows(node, node[0], node.integer("axis", -1 if node.opset >= 13 else 1), node.opset)
    if rows.type.size == 0:
        return node[0]
    best = drop_axes(node.graph, node.add(ArgReduce("maximum", axis), rows), (axis,))
    on, off = (node.graph.constant(value, rows.dtype) for value in (1, 0))
    return node.reshape(one_hot(node.graph, best, rows.shape[axis], on, off, axis), node[0].shape)


@converts("Softmax", "LogSoftmax")
def softmax(node: OnnxNode) -> Tensor:
    axis = node.integer("axis", -1 if node.opset >= 13 else 1)
    return softmax_from(node, node[0], axis, node.opset, node.kind == "LogSoftmax")


@converts("CumSum", "CumProd")
def cumulative_sum(node: OnnxNode) -> Tensor:
    axes = distinct_axes(node.integer_list("axis", 1) or (), node[0].rank)
    require(len(axes) == 1, f"there are {len(axes)} axes, wanted one")
    kind = CumulativeSum if node.kind == "CumSum" else CumulativeProduct
    result = node.add(kind(axes[0], node.flag("exclusive"), node.flag("reverse")), node.widened(node[0]))
    return node.cast(result, node[0].dtype)

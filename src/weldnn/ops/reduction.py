"""Reductions over axes, and the operators built on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import (
    BOOL,
    FLOAT32,
    INDEX,
    INT64,
    Dim,
    DType,
    Expr,
    cast,
    element_count,
    equal,
    guard,
    reduce,
    select,
)
from weldnn.graph import (
    Assign,
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Procedure,
    Repeat,
    Shape,
    Step,
    Tensor,
    TensorType,
    replaced,
    require,
)
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.magnitudes import Standardizer, inverse_deviation, scaled_sum, standardizer
from weldnn.ops.movement import Selector, reshape


def check_axes(axes: tuple[int, ...], source: Tensor) -> None:
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < source.rank for axis in axes)
    require(valid, f"axes are {list(axes)}, wanted distinct axes of rank {source.rank} in rising order")


def check_float(source: Tensor) -> None:
    require(source.dtype.is_float, f"normalisation has an input of type {source.dtype}, wanted a float")


def reduce_axes(
    kind: str,
    source: Operand,
    index: Sequence[Dim],
    axes: tuple[int, ...],
    term: Callable[[Expr], Expr] | None = None,
) -> Expr:
    """Combine `term` of the elements that differ from `index` only on `axes`."""

    def body(*at: Expr) -> Expr:
        moved = dict(zip(axes, at))
        value = source[[moved.get(axis, position) for axis, position in enumerate(index)]]
        return term(value) if term else value

    return reduce(kind, (source.shape[axis] for axis in axes), body)


def count_over(shape: Shape, axes: tuple[int, ...]) -> Dim:
    """How many elements each result of a reduction combines."""
    return element_count(tuple(shape[axis] for axis in axes))


def _mean(
    source: Operand, index: Index, axes: tuple[int, ...], term: Callable[[Expr], Expr] | None = None
) -> Expr:
    total = reduce_axes("sum", source, index, axes, term)
    return total / cast(count_over(source.shape, axes), total.dtype)


@dataclass(frozen=True)
class Reduce(Selector):
    """Reduced axes stay, with size 1. `kind` is sum, product, minimum, maximum or mean (floats only).

    On bool, minimum is "all" and maximum is "any".
    """

    pattern = Pattern.REDUCTION
    per_axis_fields = ()
    reads_once = True
    kind: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"reduce_{self.kind}"

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs if self.kind in ("maximum", "minimum") else ()

    def infer(self, source: Tensor) -> TensorType:
        check_axes(self.axes, source)
        kinds = ["minimum", "maximum"] if source.dtype is BOOL else ["minimum", "maximum", "sum", "product"]
        kinds += ["mean"] if source.dtype.is_float else []
        message = f"the reduction is {self.kind!r}, wanted one of {', '.join(kinds)} on {source.dtype}"
        require(self.kind in kinds, message)
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(source.shape))
        return TensorType(shape, source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        if self.kind == "mean":
            return _mean(source, index, self.axes)
        return reduce_axes(self.kind, source, index, self.axes)


@dataclass(frozen=True)
class ArgReduce(Operator):
    """The position of the first, or the `last`, minimum or maximum. The axis stays, with size 1."""

    per_axis_fields = ()
    kind: str
    axis: int
    dtype: DType = INT64
    last: bool = False

    def infer(self, source: Tensor) -> TensorType:
        check_axes((self.axis,), source)
        require(source.shape[self.axis] > 0, f"axis {self.axis} is empty, so it has no {self.kind}")
        return TensorType(replaced(source.shape, self.axis, 1), self.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        best = reduce_axes(self.kind, source, index, (self.axis,))

        def candidate(at: Expr) -> Expr:
            value = source[replaced(index, self.axis, at)]
            # A NaN wins, as in NumPy.
            found = equal(value, best) | ~equal(value, value)
            return select(found, cast(at, expr.INT32), 0 if self.last else expr.INT32.high)

        kind = "maximum" if self.last else "minimum"
        return cast(reduce(kind, (source.shape[self.axis],), candidate), INDEX)


@dataclass(frozen=True)
class Softmax(Operator):
    """exp(beta * x) over its sum along `axis`, or the logarithm of that."""

    per_axis_fields = ()
    axis: int
    beta: float = 1.0
    logarithm: bool = False

    def infer(self, source: Tensor) -> TensorType:
        check_axes((self.axis,), source)
        require(source.dtype.is_float, f"softmax has an input of type {source.dtype}, wanted a float")
        return source.type

    def compute(self, index: Index, source: Operand) -> Expr:
        peak = reduce_axes("maximum" if self.beta >= 0 else "minimum", source, index, (self.axis,))

        def total(term: Callable[[Expr], Expr]) -> Expr:
            return reduce_axes("sum", source, index, (self.axis,), lambda x: term((x - peak) * self.beta))

        shifted = (source[index] - peak) * self.beta
        if not self.logarithm:
            return expr.exp(shifted) * (1.0 / total(expr.exp))
        # The maximum's own exp(0) = 1 is left to log1p. In the sum it would round away much smaller terms.
        others = total(lambda value: select(equal(value, 0.0), 0.0, expr.exp(value)))
        return shifted - expr.log1p(others + (total(lambda value: cast(equal(value, 0.0), peak.dtype)) - 1.0))


@dataclass(frozen=True)
class IntegerLogSumExp(Operator):
    """log(sum(exp(x))) of integers, rounded towards zero. Reduced axes stay, with size 1.

    It is the maximum plus a small float, so no digit of the maximum is lost.
    """

    per_axis_fields = ()
    axes: tuple[int, ...]

    def infer(self, source: Tensor) -> TensorType:
        return Reduce("sum", self.axes).infer(source)

    def compute(self, index: Index, source: Operand) -> Expr:
        total = functools.partial(reduce_axes, "sum", source, index, self.axes)
        peak = reduce_axes("maximum", source, index, self.axes)

        def term(value: Expr) -> Expr:
            # A gap that is too wide for an int64 wraps to a negative one.
            gap = cast(peak, INT64) - cast(value, INT64)
            return select(gap > 0, expr.exp(-cast(gap, FLOAT32)), 0.0)

        ties = total(lambda value: cast(equal(value, peak), FLOAT32))
        others = total(term) + expr.maximum(ties - 1.0, 0.0)
        below = peak + cast(expr.log1p(others), peak.dtype)
        # ONNX defines this in float64, where terms below the last bit leave a negative maximum as it is.
        return below + cast((below < 0) & (others * 2.0**53 > -cast(below, FLOAT32)), peak.dtype)


class VectorNorm(Operator):
    """Base of the L1 and L2 norms, whose `compute` guards against overflow and underflow."""

    per_axis_fields = ()

    def as_arithmetic(self, graph: Graph, source: Tensor) -> Tensor:
        """The plain formula as nodes, for values whose squares are known to be in range."""
        raise NotImplementedError


@dataclass(frozen=True)
class Normalize(Operator):
    """(x - mean) / sqrt(variance + epsilon) over `axes`. Without `centre` the mean is 0, as in RMS norm."""

    per_axis_fields = ()
    is_inexact = True
    axes: tuple[int, ...]
    epsilon: float
    centre: bool = True

    def infer(self, source: Tensor) -> TensorType:
        check_axes(self.axes, source)
        check_float(source)
        return source.type

    def compute(self, index: Index, source: Operand) -> Expr:
        average = functools.partial(_mean, source, index, self.axes)
        if not self.centre:
            scale, factor = scaled_sum(
                average,
                lambda scale, squares: (scale, inverse_deviation(squares, self.epsilon, scale)),
                least=self.epsilon,
            )
            return source[index] * scale * factor
        mean = average(None)
        variance = average(lambda value: (value - mean) * (value - mean))
        return self.standardizer(index, source, mean, variance)(source[index])

    def standardizer(self, index: Index, source: Operand, mean: Expr, variance: Expr) -> Standardizer:
        """For the elements that are normalised together with `index`, given their plain mean and variance."""
        first = [0 if axis in self.axes else position for axis, position in enumerate(index)]
        sample = guard(count_over(source.shape, self.axes) > 0, source[first], 0.0)
        average = functools.partial(_mean, source, index, self.axes)
        return standardizer(average, mean, variance, self.epsilon, sample)


@dataclass(frozen=True)
class CumulativeSum(Procedure):
    combine, start = staticmethod(Expr.__add__), 0
    per_axis_fields = ()
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, source: Tensor) -> tuple[TensorType, ...]:
        check_axes((self.axis,), source)
        require(source.dtype is not BOOL, "a cumulative sum has an input of type bool, wanted a number")
        return (TensorType(source.shape, source.dtype),)

    def steps(self, outputs: Sequence[Operand], source: Operand) -> Sequence[Step]:
        (result,) = outputs
        length = source.shape[self.axis]
        step = expr.variable(length)
        axes = expr.positions(replaced(source.shape, self.axis, 1))
        at, back = (length - 1 - step, 1) if self.reverse else (step, -1)
        here, before = replaced(axes, self.axis, at), replaced(axes, self.axis, at + back)
        if self.exclusive:
            value = guard(step > 0, self.combine(result[before], source[before]), self.start)
        else:
            value = self.combine(guard(step > 0, result[before], self.start), source[here])
        return [Repeat(step, [Assign(result, axes, here, value)])]


class CumulativeProduct(CumulativeSum):
    combine, start = staticmethod(Expr.__mul__), 1


def integer_mean(graph: Graph, source: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The mean in the type of `source`, rounded towards zero. Reduced axes stay, with size 1."""
    total = graph.add(Reduce("sum", axes), as_type(graph, source, expr.integer_type(source.dtype)))
    count = reshape(graph, graph.literal([count_over(source.shape, axes)], total.dtype), ())
    return as_type(graph, apply(graph, "divide", total, count), source.dtype)

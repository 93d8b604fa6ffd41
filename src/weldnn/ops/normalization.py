"""Normalisations. The 16-bit floats become float32 between the steps, since squares soon overflow them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import Expr, as_dim, equal, float_type
from weldnn.graph import (
    Graph,
    Index,
    Operand,
    Operator,
    Tensor,
    TensorType,
    normal_axis,
    replaced,
    require,
    same_shape,
)
from weldnn.ops.elementwise import apply, as_type
from weldnn.ops.magnitudes import Standardizer, root_of_squares, scaled_epsilon, scaled_sum
from weldnn.ops.movement import reshape
from weldnn.ops.reduction import Normalize, Reduce, VectorNorm, check_axes, check_float, reduce_axes


@dataclass(frozen=True)
class LocalResponseNorm(Operator):
    """x / (bias + alpha * s) ** beta, where s sums the squares from `before` places back to `after` on.

    ONNX divides its alpha by the size of the window first; TFLite does not.
    """

    per_axis_fields = ()
    axis: int
    before: int
    after: int
    bias: float
    alpha: float
    beta: float

    def infer(self, source: Tensor) -> TensorType:
        check_axes((self.axis,), source)
        check_float(source)
        message = f"the window reaches {self.before} back and {self.after} on, wanted neither negative"
        require(min(self.before, self.after) >= 0, message)
        return source.type

    def compute(self, index: Index, source: Operand) -> Expr:
        length = source.shape[self.axis]
        before, after = (min(reach, expr.as_expr(length).high - 1) for reach in (self.before, self.after))

        def total(term: Callable[[Expr], Expr]) -> Expr:
            def tap(step: Expr) -> Expr:
                at = index[self.axis] + step - before
                is_inside = (at >= 0) & (at < length)
                return term(expr.guard(is_inside, source[replaced(index, self.axis, at)], 0.0))

            return expr.reduce("sum", (before + after + 1,), tap)

        least = abs(self.bias / self.alpha) if self.alpha else math.inf
        scale, squares = scaled_sum(total, lambda *both: both, least=least)
        base = squares * self.alpha + scaled_epsilon(self.bias, scale)
        if self.beta == 0.75:
            # The usual exponent, by two roots in place of a logarithm and an exponential.
            divisor = expr.sqrt(base) * expr.sqrt(expr.sqrt(base))
        else:
            divisor = expr.power(base, expr.constant(self.beta, base.dtype))
        # If the sum was rescaled or the divisor left the float range, divide twice by the divisor's root.
        is_extreme = ~equal(scale, 1.0) | equal(divisor, 0.0) | equal(divisor, math.inf)
        fourth_root = expr.sqrt(expr.sqrt(base)) / expr.sqrt(scale)
        root = expr.power(fourth_root, expr.constant(2 * self.beta, base.dtype))
        return expr.rarely(is_extreme, source[index] / root / root, source[index] / divisor)


@dataclass(frozen=True)
class EuclideanNorm(VectorNorm):
    """The square root of the sum of squares over `axes`, which stay, with size 1."""

    reads_once = True
    axes: tuple[int, ...]

    def infer(self, source: Tensor) -> TensorType:
        check_float(source)
        return Reduce("sum", self.axes).infer(source)

    def compute(self, index: Index, source: Operand) -> Expr:
        return root_of_squares(functools.partial(reduce_axes, "sum", source, index, self.axes))

    def as_arithmetic(self, graph: Graph, source: Tensor) -> Tensor:
        return apply(graph, "sqrt", graph.add(Reduce("sum", self.axes), apply(graph, "square", source)))


@dataclass(frozen=True)
class LpNormalize(VectorNorm):
    """x over its L1 or L2 norm along `axes`, or over `epsilon` if that is larger. Zeros stay zeros."""

    axes: tuple[int, ...]
    power: int
    epsilon: float

    def infer(self, source: Tensor) -> TensorType:
        check_axes(self.axes, source)
        check_float(source)
        require(self.power in (1, 2), f"the power of the norm is {self.power}, wanted 1 or 2")
        return source.type

    def compute(self, index: Index, source: Operand) -> Expr:
        def finish(scale: Expr, powers: Expr) -> tuple[Expr, Expr]:
            least = expr.maximum(scale * self.epsilon, scale.dtype.smallest_normal)
            return scale, expr.maximum(expr.sqrt(powers) if self.power == 2 else powers, least)

        total = functools.partial(reduce_axes, "sum", source, index, self.axes)
        scale, norm = scaled_sum(total, finish, self.power, min(self.epsilon, 1.0) ** self.power)
        return source[index] * scale / norm

    def as_arithmetic(self, graph: Graph, source: Tensor) -> Tensor:
        if self.power == 2:
            norm = EuclideanNorm(self.axes).as_arithmetic(graph, source)
        else:
            norm = graph.add(Reduce("sum", self.axes), apply(graph, "absolute", source))
        divisor = apply(graph, "maximum", norm, max(self.epsilon, norm.dtype.smallest_normal))
        return apply(graph, "divide", source, divisor)


@dataclass(frozen=True)
class GroupStandardizer(Operator):
    """The constants of a group norm: for each channel, the four terms of its group's `Standardizer`.

    Inputs: data that ends in the axes [groups, channels of a group], and each channel's mean and variance.
    The four terms lie along the first axis that `normalize` reduces.
    """

    is_inexact = True
    normalize: Normalize

    def infer(self, source: Tensor, means: Tensor, variances: Tensor) -> TensorType:
        shape = replaced(means.shape, self.normalize.axes[0], len(Standardizer._fields))
        return TensorType(shape, means.dtype)

    def compute(self, index: Index, source: Operand, means: Operand, variances: Operand) -> Expr:
        members = source.shape[-1]

        def pooled(term: Callable[[Expr, Expr], Expr]) -> Expr:
            def channel(member: Expr) -> Expr:
                return term(*(each.broadcast((*index[:-1], member)) for each in (means, variances)))

            return expr.reduce("sum", (members,), channel) / expr.cast(members, means.dtype)

        mean = pooled(lambda own, _: own)
        variance = pooled(lambda own, spread: spread + (own - mean) * (own - mean))
        result, *others = self.normalize.standardizer(index, source, mean, variance)
        for place, term in enumerate(others, 1):
            result = expr.select(equal(index[self.normalize.axes[0]], place), term, result)
        return result


def _as_float(graph: Graph, source: Tensor, *others: Tensor | None) -> Tensor:
    """`source` in the type for arithmetic between it and the `others`."""
    check_float(source)
    return as_type(graph, source, float_type(*(each.dtype for each in (source, *others) if each)))


def _affine(graph: Graph, value: Tensor, scale: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor:
    for function, name, operand in (("multiply", "scale", scale), ("add", "bias", bias)):
        if operand is not None:
            value = apply(graph, function, _as_float(graph, value, operand), _as_float(graph, operand, value))
            message = f"the {name} has shape {list(operand.shape)}, wanted one that fits {list(like.shape)}"
            same_shape(value.shape, like.shape, message)
    return as_type(graph, value, like.dtype)


def _along(graph: Graph, name: str, vector: Tensor, source: Tensor, axis: int) -> Tensor:
    """A vector with one value for each channel, shaped to broadcast against `source`."""
    message = f"the {name} has shape {list(vector.shape)}, wanted [{source.shape[axis]}]"
    same_shape(vector.shape, (source.shape[axis],), message)
    return reshape(graph, vector, (*vector.shape, *(1,) * (source.rank - 1 - axis)))


def _channel_affine(
    graph: Graph, value: Tensor, scale: Tensor | None, bias: Tensor | None, like: Tensor, axis: int
) -> Tensor:
    scale = scale and _along(graph, "scale", scale, like, axis)
    return _affine(graph, value, scale, bias and _along(graph, "bias", bias, like, axis), like)


def batch_norm(
    graph: Graph,
    source: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    axis: int,
) -> Tensor:
    """Normalise by stored statistics, each a vector along `axis`: one multiply and one add, once folded."""
    axis = normal_axis(axis, source.rank)

    def along(name: str, vector: Tensor) -> Tensor:
        return _as_float(
            graph, _along(graph, name, vector, source, axis), source, scale, bias, mean, variance
        )

    deviation = apply(graph, "sqrt", apply(graph, "add", along("variance", variance), epsilon))
    factor = apply(graph, "divide", along("scale", scale) if scale else 1.0, deviation)
    shift = apply(graph, "multiply", along("mean", mean), factor)
    offset = apply(graph, "subtract", along("bias", bias) if bias else 0.0, shift)
    return _affine(graph, _as_float(graph, source), factor, offset, source)


def layer_norm(
    graph: Graph,
    source: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    axes: tuple[int, ...],
    centre: bool = True,
) -> Tensor:
    """Normalise over `axes`; `scale` and `bias` broadcast. Without `centre` this is RMS normalisation."""
    normal = graph.add(Normalize(axes, epsilon, centre), _as_float(graph, source))
    return _affine(graph, normal, scale, bias, source)


def instance_norm(
    graph: Graph, source: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float, axis: int
) -> Tensor:
    """Normalise each channel of each image. The channels, `scale` and `bias` lie along `axis`."""
    axis = _channel_axis(source, axis)
    axes = tuple(other for other in range(1, source.rank) if other != axis)
    normal = graph.add(Normalize(axes, epsilon), _as_float(graph, source))
    return _channel_affine(graph, normal, scale, bias, source, axis)


def group_norm(
    graph: Graph,
    source: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    axis: int,
    groups: int,
) -> Tensor:
    """Like `instance_norm`, but neighbouring channels share their statistics, in `groups` groups."""
    axis = _channel_axis(source, axis)
    channels = source.shape[axis]
    message = f"groups is {groups}, wanted a divisor of the {channels} channels"
    require(groups > 0 and equal(channels % groups, 0), message)
    shape = (*source.shape[:axis], groups, as_dim(channels // groups), *source.shape[axis + 1 :])
    normal = instance_norm(graph, reshape(graph, _as_float(graph, source), shape), None, None, epsilon, axis)
    return _channel_affine(graph, reshape(graph, normal, source.shape), scale, bias, source, axis)


def _channel_axis(source: Tensor, axis: int) -> int:
    axis = normal_axis(axis, source.rank)
    require(axis > 0, f"the channels of {list(source.shape)} are on axis 0, wanted a batch before them")
    return axis


def lp_norm(
    graph: Graph, source: Tensor, axes: tuple[int, ...], power: int = 2, epsilon: float = 0.0
) -> Tensor:
    """Divide by the L1 or L2 norm over `axes`, or by `epsilon` if larger. Zeros stay zeros."""
    normal = graph.add(LpNormalize(axes, power, epsilon), _as_float(graph, source))
    return as_type(graph, normal, source.dtype)

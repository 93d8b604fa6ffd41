"""Normalisations. Each works in float32 between its steps, since squares soon overflow the 16-bit floats."""

from __future__ import annotations

from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import FLOAT32, DType, Expr, as_dim, equal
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
from weldnn.ops.movement import reshape
from weldnn.ops.reduction import Normalize, Reduce, check_axes


@dataclass(frozen=True)
class LocalResponseNorm(Operator):
    """x / (bias + alpha * s) ** beta, where s sums the squares from `before` places back to `after` on.

    ONNX divides its alpha by the size of the window first; TFLite does not.
    """

    axis: int
    before: int
    after: int
    bias: float
    alpha: float
    beta: float

    def infer(self, source: Tensor) -> TensorType:
        check_axes((self.axis,), source)
        _check_float(source)
        require(
            min(self.before, self.after) >= 0,
            f"the window reaches {self.before} back and {self.after} on, wanted neither negative",
        )
        return source.type

    def compute(self, index: Index, source: Operand) -> Expr:
        length = source.shape[self.axis]
        before, after = (min(reach, expr.as_expr(length).high - 1) for reach in (self.before, self.after))

        def square(tap: Expr) -> Expr:
            at = index[self.axis] + tap - before
            value = expr.guard((at >= 0) & (at < length), source[replaced(index, self.axis, at)], 0.0)
            return value * value

        base = expr.reduce("sum", (before + after + 1,), square) * self.alpha + self.bias
        if self.beta == 0.75:
            # The usual exponent, by two roots in place of a logarithm and an exponential.
            return source[index] / (expr.sqrt(base) * expr.sqrt(expr.sqrt(base)))
        return source[index] / expr.power(base, expr.constant(self.beta, FLOAT32))


def _check_float(source: Tensor) -> None:
    require(source.dtype.is_float, f"normalisation has an input of type {source.dtype}, wanted a float")


def _as_float(graph: Graph, source: Tensor, dtype: DType = FLOAT32) -> Tensor:
    _check_float(source)
    return as_type(graph, source, dtype)


def _affine(graph: Graph, value: Tensor, scale: Tensor | None, bias: Tensor | None, like: Tensor) -> Tensor:
    for function, name, operand in (("multiply", "scale", scale), ("add", "bias", bias)):
        if operand is not None:
            value = apply(graph, function, value, _as_float(graph, operand))
            message = f"the {name} has shape {list(operand.shape)}, wanted one that fits {list(like.shape)}"
            same_shape(value.shape, like.shape, message)
    return _as_float(graph, value, like.dtype)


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
        return _as_float(graph, _along(graph, name, vector, source, axis))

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
    return _affine(
        graph, graph.add(Normalize(axes, epsilon, centre), _as_float(graph, source)), scale, bias, source
    )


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
    graph: Graph, source: Tensor, axes: tuple[int, ...], power: int = 2, epsilon: float = 1e-30
) -> Tensor:
    """Divide by the L1 or L2 norm over `axes`, or by `epsilon` if larger, so that zeros stay zeros."""
    require(power in (1, 2), f"the power of the norm is {power}, wanted 1 or 2")
    wide = _as_float(graph, source)
    norm = graph.add(Reduce("sum", axes), apply(graph, "square" if power == 2 else "absolute", wide))
    norm = apply(graph, "maximum", apply(graph, "sqrt", norm) if power == 2 else norm, epsilon)
    return _as_float(graph, apply(graph, "divide", wide, norm), source.dtype)

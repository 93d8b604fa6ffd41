"""Pooling, with channels last. Global pooling is a `Reduce` over the spatial axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import INDEX, INT32, INT64, Dim, DType, Expr, as_dim, cast, equal, guard, maximum, minimum
from weldnn.expr.arithmetic import neutral
from weldnn.graph import (
    Index,
    Operand,
    Operator,
    Pattern,
    Shape,
    Tensor,
    TensorType,
    ceil_divide,
    flatten,
    require,
    unflatten,
)
from weldnn.ops.magnitudes import root_of_squares
from weldnn.ops.movement import Selector
from weldnn.ops.window import Window


def _sum_type(dtype: DType) -> DType:
    return dtype if dtype.is_float or dtype.size == 8 else INT32


@dataclass(frozen=True)
class Pool(Selector):
    """Input: data [N, *spatial, C]. Padding takes no part in any `kind`:

    - maximum and minimum, of any type, and product, of numbers;
    - average, of floats: the sum over `divisor`, which counts the padding only if `count_padding`;
    - lp, of floats: the sum of |x| ** `power`, to the power 1 / `power`;
    - root_mean_square, of floats, which is what TFLite calls L2 pooling;
    - sum. Integers add up in int32 or int64, each less `zero_point`, as the start of a quantised average.

    With `ceil`, a last window may hang over the end, as long as it starts before the padding there.
    """

    pattern = Pattern.REDUCTION
    kind: str
    window: Window
    ceil: bool = False
    count_padding: bool = False
    power: float = 2.0
    zero_point: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}_pool"

    def selects_from(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs if self.kind in ("maximum", "minimum") else ()

    @property
    def covering(self) -> Window:
        """The window with `ceil` written as more padding, so that the usual formula gives the output size."""
        window = self.window
        if not self.ceil:
            return window
        padding = tuple(
            (before, as_dim(minimum(after, span - stride) + stride - 1))
            for (before, after), span, stride in zip(window.padding, window.spans, window.strides)
        )
        return dataclasses.replace(window, padding=padding)

    def infer(self, source: Tensor) -> TensorType:
        kinds = ["maximum", "minimum", "sum", "product"]
        kinds += ["average", "lp", "root_mean_square"] if source.dtype.is_float else []
        message = f"the pooling is {self.kind!r}, wanted one of {', '.join(kinds)} on {source.dtype}"
        require(self.kind in kinds, message)
        rank = len(self.window.size) + 2
        require(source.rank == rank, f"the input has shape {list(source.shape)}, wanted rank {rank}")
        require(self.power > 0, f"the power is {self.power}, wanted a positive number")
        for _, after in self.window.padding:
            require(after >= 0, f"padding is {list(self.window.padding)}, wanted no negative width")
        dtype = _sum_type(source.dtype) if self.kind == "sum" else source.dtype
        extent = self.covering.output_shape(source.shape[1:-1])
        return TensorType((source.shape[0], *extent, source.shape[-1]), dtype)

    def divisor(self, position: Sequence[Expr], extent: Shape) -> Expr:
        """How many pixels the average at an output position is taken over: an index, and at least 1."""
        window, count = self.window, expr.constant(1)
        for axis, (before, after) in enumerate(window.padding):
            low, high = (-before, extent[axis] + after) if self.count_padding else (0, extent[axis])
            size, dilation = window.size[axis], window.dilations[axis]
            start = position[axis] * window.strides[axis] - before
            overhangs = self.ceil or (after != 0 and not self.count_padding)
            first = maximum(ceil_divide(low - start, dilation), 0)
            stop = minimum(ceil_divide(high - start, dilation), size) if overhangs else size
            count *= maximum(stop - first, 1)
        return count

    def over_window(
        self, kind: str, index: Index, source: Operand, term: Callable[[Expr, list[Expr]], Expr]
    ) -> Expr:
        """Combine `term(value, pixel)` over the input pixels under the window at `index`."""
        batch, *position, channel = index

        def body(*tap: Expr) -> Expr:
            pixel, inside = self.covering.source(position, tap, source.shape[1:-1])
            value = term(source[batch, *pixel, channel], pixel)
            return guard(inside, value, neutral(kind, value.dtype))

        return expr.reduce(kind, self.window.size, body)

    def compute(self, index: Index, source: Operand) -> Expr:
        real = source.dtype.computed

        def total(term: Callable[[Expr], Expr], kind: str = "sum") -> Expr:
            return self.over_window(kind, index, source, lambda value, _: term(value))

        def mean(term: Callable[[Expr], Expr]) -> Expr:
            return total(term) / cast(self.divisor(index[1:-1], source.shape[1:-1]), real)

        match self.kind:
            case "maximum" | "minimum" | "product":
                return total(lambda value: value, self.kind)
            case "sum":
                dtype = _sum_type(source.dtype)
                return total(lambda x: x if dtype.is_float else cast(x, dtype) - self.zero_point)
            case "average":
                return mean(lambda value: value)
            case "root_mean_square":
                return root_of_squares(mean)
        return _lp_norm(total, self.power, source.dtype.computed)


def _lp_norm(total: Callable[..., Expr], power: float, real: DType) -> Expr:
    """`total(term)` sums a function of the elements, and `total(term, "maximum")` finds its largest value."""
    if power in (1, 2):
        return root_of_squares(total) if power == 2 else total(expr.absolute)
    # Dividing by the largest value keeps the powers from overflowing, and from all underflowing.
    peak = expr.clamp(total(expr.absolute, "maximum"), real.smallest_normal, 2.0**real.largest_exponent)
    powers = total(lambda x: expr.power(expr.absolute(x) / peak, expr.constant(power, real)))
    return expr.power(powers, expr.constant(1 / power, real)) * peak


@dataclass(frozen=True)
class GlobalLpPool(Operator):
    """The norm of each channel of data [N, *spatial, C]. The spatial axes stay, with size 1."""

    power: float

    def infer(self, source: Tensor) -> TensorType:
        require(self.power > 0, f"the power is {self.power}, wanted a positive number")
        return TensorType((source.shape[0], *[1] * (source.rank - 2), source.shape[-1]), source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        def total(term: Callable[[Expr], Expr], kind: str = "sum") -> Expr:
            return expr.reduce(kind, source.shape[1:-1], lambda *at: term(source[index[0], *at, index[-1]]))

        return _lp_norm(total, self.power, source.dtype.computed)


@dataclass(frozen=True)
class MaxPoolIndices(Operator):
    """Where `pool` finds each maximum, the first among equals, as ONNX gives it.

    The data has channels last, but the result counts elements as in [N, C, *spatial], with the spatial axes
    reversed if `column_major`.
    """

    pool: Pool
    column_major: bool = False

    def infer(self, source: Tensor) -> TensorType:
        return TensorType(self.pool.infer(source).shape, INT64)

    def compute(self, index: Index, source: Operand) -> Expr:
        extent = source.shape[1:-1]
        best = self.pool.compute(index, source)

        def candidate(value: Expr, pixel: list[Expr]) -> Expr:
            found = equal(value, best) | ~equal(value, value)
            return expr.select(found, cast(flatten(pixel, extent), INT32), INT32.high)

        offset: Dim = cast(self.pool.over_window("minimum", index, source, candidate), INDEX)
        if self.column_major:
            offset = flatten(unflatten(offset, extent)[::-1], extent[::-1])
        return (index[0] * source.shape[-1] + index[-1]) * math.prod(extent) + offset

"""Operators that work on each element alone, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weldnn import expr
from weldnn.errors import UnsupportedModelError
from weldnn.expr import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    DType,
    Expr,
    cast,
    clamp,
    equal,
    maximum,
    minimum,
    multiply_add,
    select,
)
from weldnn.graph import (
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Tensor,
    TensorType,
    broadcast_shapes,
    require,
)
from weldnn.ops.broadcasting import fitted
from weldnn.ops.magnitudes import root_of_squares

_KINDS: dict[str, Callable[[DType], bool]] = {
    "float": lambda dtype: dtype.is_float,
    "number": lambda dtype: dtype is not BOOL,
    "bool": lambda dtype: dtype is BOOL,
    "integer or bool": lambda dtype: not dtype.is_float,
    "any": lambda dtype: True,
}


class Formula(NamedTuple):
    """`formula` takes an expression for each input, then the parameters. `kind` is a key of `_KINDS`."""

    inputs: int
    kind: str
    formula: Callable[..., Expr]
    is_test: bool = False


def _truncating_divide(left: Expr, right: Expr) -> Expr:
    if left.dtype.is_float:
        return left / right
    return left // right + cast(~equal(left % right, 0) & ((left < 0) ^ (right < 0)), left.dtype)


def _truncating_modulo(left: Expr, right: Expr) -> Expr:
    if not left.dtype.is_float:
        return select(equal(right, 0), 0, left - _truncating_divide(left, right) * right)
    size, step = expr.absolute(left), expr.absolute(right)
    (digits, exponent), (divisor, step_exponent) = expr.float_parts(left), expr.float_parts(right)
    # In integers, since a float quotient loses the remainder.
    dtype, point = left.dtype, left.dtype.fraction_bits
    if dtype is FLOAT64:
        digits = _shifted_modulo(digits, maximum(exponent - step_exponent, 0), divisor)
    else:
        # Long division. An int64 has room for 39 more bits at a time.
        for done in range(0, 254, 39):
            digits = (digits << cast(clamp(exponent - step_exponent - done, 0, 39), INT64)) % divisor
    rest = cast(cast(digits, dtype.signed), dtype) * 2.0**-point * expr.bitcast(step_exponent << point, dtype)
    rest = select((size < math.inf) & (step > 0.0), select(size < step, size, rest), math.nan)
    return expr.copy_sign(rest, left)


def _shifted_modulo(digits: Expr, shift: Expr, divisor: Expr) -> Expr:
    """digits * 2**shift % divisor for numbers of 53 bits and a shift of 11, by repeated squaring."""

    def product(left: Expr, right: Expr) -> Expr:
        quotient = cast(cast(left, FLOAT64) * cast(right, FLOAT64) / cast(divisor, FLOAT64), INT64)
        # Both products wrap around, but the quotient is so nearly right that their difference fits.
        return (left * right - quotient * divisor) % divisor

    power = (expr.constant(1, INT64) << (shift >> 6)) % divisor
    for bit in reversed(range(6)):
        power = product(power, power << (shift >> bit & 1))
    return product(digits, power)


def _floor_modulo(left: Expr, right: Expr) -> Expr:
    if not left.dtype.is_float:
        return left % right
    rest = _truncating_modulo(left, right)
    return select(~equal(rest, 0.0) & ((rest < 0.0) ^ (right < 0.0)), rest + right, rest)


def _power(base: Expr, exponent: Expr) -> Expr:
    return expr.power(base, exponent) if base.dtype.is_float else integer_power(base, exponent)


def integer_power(base: Expr, exponent: Expr) -> Expr:
    """The power by repeated squaring, rounded towards zero. Zero to a negative power gives 0."""
    result, square = expr.constant(1, base.dtype), base
    # Past 63 only the parity of an exponent matters to a result that fits.
    for bit in range(6):
        result, square = select(equal(exponent >> bit & 1, 1), result * square, result), square * square
    return select(((exponent < 0) | (exponent > 63)) & ~equal(expr.absolute(base), 1), 0, result)


def _is_shift(count: Expr) -> Expr:
    return (count >= 0) & (count < count.dtype.bits)


def _shift(count: Expr) -> Expr:
    """A shift count within the type's width. Devices differ on any other."""
    return select(_is_shift(count), count, count.dtype.bits - 1)


def _shift_right(value: Expr, count: Expr) -> Expr:
    return select(_is_shift(count) | value.dtype.is_signed, value >> _shift(count), 0)


def _sign(value: Expr) -> Expr:
    return select(value > 0, 1, select(value < 0, expr.constant(-1, value.dtype), value))


def _angle(y: Expr, x: Expr) -> Expr:
    rise, run = expr.absolute(y), expr.absolute(x)
    # Two zeros or two infinities have no ratio, but they have an angle.
    angle = expr.atan(select(equal(rise, run), cast(rise > 0.0, y.dtype), rise / run))
    return expr.copy_sign(select(expr.bits_of(x) < 0, math.pi - angle, angle), y)


def _inverse_sinh(value: Expr) -> Expr:
    size = expr.absolute(value)
    excess = size + size * size / (expr.sqrt(size * size + 1.0) + 1.0)
    return expr.copy_sign(_hyperbolic_log(size, excess), value)


def _inverse_cosh(value: Expr) -> Expr:
    return _hyperbolic_log(value, value - 1.0 + expr.sqrt(value - 1.0) * expr.sqrt(value + 1.0))


def _hyperbolic_log(value: Expr, excess: Expr) -> Expr:
    """log(1 + excess), or log(2 * value) for a value so large that `excess` may have overflowed."""
    is_large = value > 2.0**28
    logarithm = expr.log1p(select(is_large, value - 1.0, excess))
    return select(is_large, logarithm + math.log(2), logarithm)


def _inverse_tanh(value: Expr) -> Expr:
    size = expr.absolute(value)
    return expr.copy_sign(expr.log1p(size * 2.0 / (1.0 - size)) * 0.5, value)


def _softplus(value: Expr) -> Expr:
    return maximum(value, 0.0) + expr.log1p(expr.gradual_exp(-expr.absolute(value)))


def _gelu_tanh(value: Expr) -> Expr:
    return value * expr.sigmoid(value * multiply_add(value * value, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def _hard_sigmoid(value: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return clamp(multiply_add(value, slope, offset), 0.0, 1.0)


def _clip(value: Expr, low: float, high: float) -> Expr:
    value = maximum(value, expr.constant(low, value.dtype)) if low > value.dtype.low else value
    return minimum(value, expr.constant(high, value.dtype)) if high < value.dtype.high else value


FUNCTIONS: dict[str, Formula] = {
    "add": Formula(2, "number", lambda a, b: a + b),
    "subtract": Formula(2, "number", lambda a, b: a - b),
    "multiply": Formula(2, "number", lambda a, b: a * b),
    "divide": Formula(2, "number", _truncating_divide),
    "floor_divide": Formula(2, "number", lambda a, b: a // b),
    "floor_modulo": Formula(2, "number", _floor_modulo),
    "truncating_modulo": Formula(2, "number", _truncating_modulo),
    "power": Formula(2, "number", _power),
    "minimum": Formula(2, "number", minimum),
    "maximum": Formula(2, "number", maximum),
    "squared_difference": Formula(2, "number", lambda a, b: (a - b) * (a - b)),
    "prelu": Formula(2, "number", lambda x, slope: select(x < 0, x * slope, x)),
    "multiply_add": Formula(3, "number", multiply_add),
    "and": Formula(2, "integer or bool", lambda a, b: a & b),
    "or": Formula(2, "integer or bool", lambda a, b: a | b),
    "xor": Formula(2, "integer or bool", lambda a, b: a ^ b),
    "shift_left": Formula(2, "integer or bool", lambda a, b: select(_is_shift(b), a << _shift(b), 0)),
    "shift_right": Formula(2, "integer or bool", _shift_right),
    "not": Formula(1, "integer or bool", lambda x: ~x),
    "equal": Formula(2, "any", equal, is_test=True),
    "not_equal": Formula(2, "any", lambda a, b: ~equal(a, b), is_test=True),
    "less": Formula(2, "number", lambda a, b: a < b, is_test=True),
    "less_equal": Formula(2, "number", lambda a, b: a <= b, is_test=True),
    "greater": Formula(2, "number", lambda a, b: a > b, is_test=True),
    "greater_equal": Formula(2, "number", lambda a, b: a >= b, is_test=True),
    "is_nan": Formula(1, "float", lambda x: ~equal(x, x), is_test=True),
    "absolute": Formula(1, "number", expr.absolute),
    "negative": Formula(1, "number", lambda x: -x),
    "sign": Formula(1, "number", _sign),
    "square": Formula(1, "number", lambda x: x * x),
    "clip": Formula(1, "number", _clip),
    "floor": Formula(1, "float", expr.floor),
    "ceil": Formula(1, "float", lambda x: -expr.floor(-x)),
    "round": Formula(1, "float", expr.round_even),
    "reciprocal": Formula(1, "float", lambda x: 1.0 / x),
    "sqrt": Formula(1, "float", expr.sqrt),
    "rsqrt": Formula(1, "float", lambda x: 1.0 / expr.sqrt(x)),
    "exp": Formula(1, "float", expr.gradual_exp),
    "log": Formula(1, "float", expr.log),
    "expm1": Formula(1, "float", expr.expm1),
    "log1p": Formula(1, "float", expr.log1p),
    "sinh": Formula(1, "float", expr.sinh),
    "cosh": Formula(1, "float", expr.cosh),
    "asinh": Formula(1, "float", _inverse_sinh),
    "acosh": Formula(1, "float", _inverse_cosh),
    "atanh": Formula(1, "float", _inverse_tanh),
    "asin": Formula(1, "float", lambda x: expr.atan(x / expr.sqrt((1.0 - x) * (1.0 + x)))),
    "acos": Formula(1, "float", lambda x: expr.atan(expr.sqrt((1.0 - x) / (1.0 + x))) * 2.0),
    "sin": Formula(1, "float", expr.sin),
    "cos": Formula(1, "float", expr.cos),
    "tan": Formula(1, "float", lambda x: expr.sin(x) / expr.cos(x)),
    "atan2": Formula(2, "float", _angle),
    "hypotenuse": Formula(2, "float", lambda a, b: root_of_squares(lambda term: term(a) + term(b))),
    "atan": Formula(1, "float", expr.atan),
    "tanh": Formula(1, "float", expr.tanh),
    "erf": Formula(1, "float", expr.erf),
    "sigmoid": Formula(1, "float", expr.sigmoid),
    "silu": Formula(1, "float", lambda x: x / (expr.exp(-x) + 1.0)),
    "hard_sigmoid": Formula(1, "float", _hard_sigmoid),
    "hard_swish": Formula(1, "float", lambda x: x * _hard_sigmoid(x)),
    "leaky_relu": Formula(1, "float", lambda x, slope: select(x < 0.0, x * slope, x)),
    "elu": Formula(1, "float", lambda x, alpha=1.0: select(x < 0.0, expr.expm1(x) * alpha, x)),
    "thresholded_relu": Formula(1, "float", lambda x, threshold: select(x > threshold, x, 0.0)),
    "affine": Formula(1, "float", multiply_add),
    "scaled_tanh": Formula(1, "float", lambda x, height, slope: expr.tanh(x * slope) * height),
    "softplus": Formula(1, "float", _softplus),
    "softsign": Formula(1, "float", lambda x: x / (expr.absolute(x) + 1.0)),
    "mish": Formula(1, "float", lambda x: x * expr.tanh(_softplus(x))),
    "gelu": Formula(1, "float", expr.gelu),
    "gelu_tanh": Formula(1, "float", _gelu_tanh),
}


class Pointwise(Operator):
    """Base of operators whose element is a function of the inputs' elements at the same position."""

    pattern = Pattern.ELEMENTWISE

    def result_type(self, *dtypes: DType) -> DType:
        raise NotImplementedError

    def formula(self, *values: Expr) -> Expr:
        raise NotImplementedError

    def fitted_inputs(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return fitted(graph, inputs)

    def infer(self, *inputs: Tensor) -> TensorType:
        dtype = self.result_type(*(tensor.dtype for tensor in inputs))
        return TensorType(broadcast_shapes(*(tensor.shape for tensor in inputs)), dtype)

    def compute(self, index: Index, *inputs: Operand) -> Expr:
        return self.formula(*(operand.broadcast(index) for operand in inputs))


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FUNCTIONS`. ReLU and its kin are `Elementwise("clip", (low, high))`."""

    function: str
    parameters: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return self.function

    def result_type(self, *dtypes: DType) -> DType:
        name, function = self.function, FUNCTIONS[self.function]
        require(len(dtypes) == function.inputs, f"{name} has {len(dtypes)} inputs, wanted {function.inputs}")
        require(len(set(dtypes)) == 1, f"{name} has inputs of types {list(dtypes)}, wanted one type")
        if not _KINDS[function.kind](dtypes[0]):
            raise UnsupportedModelError(f"{name} has an input of type {dtypes[0]}, wanted {function.kind}")
        return BOOL if function.is_test else dtypes[0]

    def formula(self, *values: Expr) -> Expr:
        return FUNCTIONS[self.function].formula(*values, *self.parameters)


class Where(Pointwise):
    """Inputs: a condition, the values where it holds, and the values elsewhere."""

    def result_type(self, *dtypes: DType) -> DType:
        condition, chosen, otherwise = dtypes
        require(condition is BOOL, f"the condition has type {condition}, wanted bool")
        require(chosen is otherwise, f"the choices have types {chosen} and {otherwise}, wanted one type")
        return chosen

    def formula(self, *values: Expr) -> Expr:
        return select(*values)


@dataclass(frozen=True)
class Cast(Pointwise):
    """Floats truncate towards zero; integers wrap."""

    dtype: DType

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype

    def formula(self, *values: Expr) -> Expr:
        if values[0].dtype.is_float and self.dtype.is_integer and self.dtype.size < 4:
            # Through int32, so that a value out of range wraps alike on every device.
            return cast(values[0], INT32)
        return values[0]


@dataclass(frozen=True)
class BitCast(Pointwise):
    """The same bits as another type of the same size."""

    dtype: DType

    def result_type(self, *dtypes: DType) -> DType:
        require(dtypes[0].size == self.dtype.size, f"{dtypes[0]} and {self.dtype} differ in size")
        return self.dtype

    def compute(self, index: Index, *inputs: Operand) -> Expr:
        # This undoes the widening of a 16-bit float.
        value = cast(inputs[0][index], inputs[0].dtype)
        return value if BOOL in (value.dtype, self.dtype) else expr.bitcast(value, self.dtype)


def apply(graph: Graph, function: str, *inputs: Tensor | float) -> Tensor:
    """Add one of `FUNCTIONS` to a graph. Numbers take the type of the first tensor."""
    dtype = next(value.dtype for value in inputs if isinstance(value, Tensor))
    tensors = (value if isinstance(value, Tensor) else graph.constant(value, dtype) for value in inputs)
    return graph.add(Elementwise(function), *tensors)


def clip(graph: Graph, source: Tensor, low: float, high: float) -> Tensor:
    return graph.add(Elementwise("clip", (low, high)), source)


def as_type(graph: Graph, source: Tensor, dtype: DType) -> Tensor:
    """A `Cast`, if the type differs."""
    return source if source.dtype is dtype else graph.add(Cast(dtype), source)

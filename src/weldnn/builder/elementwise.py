"""The builder's layers that work on each element alone. Operands broadcast as in NumPy."""

from __future__ import annotations

import math
from typing import Protocol

from numpy.typing import DTypeLike

from weldnn.builder import arguments
from weldnn.builder.arguments import Activation, refuse
from weldnn.builder.core import NetworkBase, layer, named_layer
from weldnn.builder.values import Data, Quantization, Value
from weldnn.ops.elementwise import Cast, Elementwise, Where, clip


class Unary(Protocol):
    def __call__(self, x: Data, *, quantization: Quantization | None = None) -> Value: ...


class Binary(Protocol):
    def __call__(
        self, x: Data, y: Data, *, activation: Activation = None, quantization: Quantization | None = None
    ) -> Value: ...


class Comparison(Protocol):
    def __call__(self, x: Data, y: Data) -> Value: ...


def _unary(function: str, summary: str) -> Unary:
    def method(self: ElementwiseLayers, x: Data, *, quantization: Quantization | None = None) -> Value:
        return self._apply(Elementwise(function), self._values(x=x), quantization)

    return named_layer(method, function, summary)


def _binary(function: str, summary: str) -> Binary:
    def method(
        self: ElementwiseLayers,
        x: Data,
        y: Data,
        *,
        activation: Activation = None,
        quantization: Quantization | None = None,
    ) -> Value:
        return self._apply(Elementwise(function), self._values(x=x, y=y), quantization, activation)

    return named_layer(method, function, summary)


def _comparison(function: str, summary: str, name: str = "") -> Comparison:
    def method(self: ElementwiseLayers, x: Data, y: Data) -> Value:
        return self._wrap(self._add(Elementwise(function), *self._values(x=x, y=y)))

    return named_layer(method, name or function, summary)


class ElementwiseLayers(NetworkBase):
    add = _binary("add", "x + y.")
    subtract = _binary("subtract", "x - y.")
    multiply = _binary("multiply", "x * y.")
    divide = _binary("divide", "x / y. Integers round towards zero.")
    floor_divide = _binary("floor_divide", "x / y, rounded down.")
    floor_modulo = _binary("floor_modulo", "The remainder of `floor_divide`, which has the sign of y.")
    power = _binary("power", "x to the power y.")
    minimum = _binary("minimum", "The smaller of x and y.")
    maximum = _binary("maximum", "The larger of x and y.")
    squared_difference = _binary("squared_difference", "(x - y) squared.")
    prelu = _binary("prelu", "x where it is positive, and x * y elsewhere.")

    equal = _comparison("equal", "Whether x equals y.")
    not_equal = _comparison("not_equal", "Whether x differs from y.")
    less = _comparison("less", "Whether x < y.")
    less_equal = _comparison("less_equal", "Whether x <= y.")
    greater = _comparison("greater", "Whether x > y.")
    greater_equal = _comparison("greater_equal", "Whether x >= y.")
    logical_and = _comparison("and", "Whether both hold. On integers, for each bit.", "logical_and")
    logical_or = _comparison("or", "Whether either holds. On integers, for each bit.", "logical_or")
    logical_xor = _comparison("xor", "Whether exactly one holds. On integers, for each bit.", "logical_xor")

    absolute = _unary("absolute", "The magnitude of x.")
    negative = _unary("negative", "-x.")
    sign = _unary("sign", "-1, 0 or 1.")
    square = _unary("square", "x * x.")
    floor = _unary("floor", "Round down.")
    ceil = _unary("ceil", "Round up.")
    round = _unary("round", "Round to the nearest whole number, ties to even.")
    reciprocal = _unary("reciprocal", "1 / x.")
    sqrt = _unary("sqrt", "The square root.")
    rsqrt = _unary("rsqrt", "1 / sqrt(x).")
    exp = _unary("exp", "e to the power x.")
    log = _unary("log", "The natural logarithm.")
    sin = _unary("sin", "The sine of an angle in radians.")
    cos = _unary("cos", "The cosine of an angle in radians.")
    tan = _unary("tan", "The tangent of an angle in radians.")
    atan = _unary("atan", "The inverse tangent, in radians.")
    erf = _unary("erf", "The error function.")
    tanh = _unary("tanh", "The hyperbolic tangent.")
    sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
    silu = _unary("silu", "x * sigmoid(x), also called swish.")
    hard_sigmoid = _unary("hard_sigmoid", "x / 6 + 1 / 2, clipped to [0, 1].")
    hard_swish = _unary("hard_swish", "x * hard_sigmoid(x).")
    softplus = _unary("softplus", "log(1 + exp(x)).")
    softsign = _unary("softsign", "x / (1 + |x|).")
    mish = _unary("mish", "x * tanh(softplus(x)).")
    gelu = _unary("gelu", "x times the normal distribution function of x.")
    gelu_tanh = _unary("gelu_tanh", "The approximation of `gelu` by tanh.")

    @layer
    def relu(self, x: Data, *, quantization: Quantization | None = None) -> Value:
        """The larger of x and 0."""
        return self._clip(x, "relu", quantization)

    @layer
    def relu6(self, x: Data, *, quantization: Quantization | None = None) -> Value:
        """x, clipped to [0, 6]."""
        return self._clip(x, "relu6", quantization)

    @layer
    def clip(
        self,
        x: Data,
        low: float = -math.inf,
        high: float = math.inf,
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        """x, held between `low` and `high`."""
        return self._clip(x, (low, high), quantization)

    @layer
    def leaky_relu(self, x: Data, slope: float = 0.01, *, quantization: Quantization | None = None) -> Value:
        """x where it is positive, and x * slope elsewhere."""
        op = Elementwise("leaky_relu", (arguments.number("slope", slope),))
        return self._apply(op, self._values(x=x), quantization)

    @layer
    def elu(self, x: Data, alpha: float = 1.0, *, quantization: Quantization | None = None) -> Value:
        """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
        op = Elementwise("elu", (arguments.number("alpha", alpha),))
        return self._apply(op, self._values(x=x), quantization)

    @layer
    def logical_not(self, x: Data) -> Value:
        """Whether x is false. On integers, for each bit."""
        return self._apply(Elementwise("not"), self._values(x=x), None)

    @layer
    def where(self, condition: Data, x: Data, y: Data, *, quantization: Quantization | None = None) -> Value:
        """x where the condition holds, and y elsewhere."""
        choices = self._values(x=x, y=y)
        mask = self._value("condition", condition).tensor
        chosen = self._graph.add(Where(), mask, *map(self._real, choices))
        return self._kept(chosen, choices, quantization)

    @layer
    def cast(self, x: Data, dtype: DTypeLike) -> Value:
        """x as another type. Floats round towards zero and integers wrap."""
        x = self._value("x", x)
        if x.quantization:
            refuse("x", x, "a value that is not quantised: use `dequantize` or `quantize`")
        return self._wrap(self._graph.add(Cast(arguments.element_type(dtype)), x.tensor))

    def _apply(
        self,
        op: Elementwise,
        values: list[Value],
        quantization: Quantization | None,
        activation: Activation = None,
    ) -> Value:
        return self._result(self._add(op, *values), values, quantization, activation)

    def _clip(self, x: Data, activation: Activation, quantization: Quantization | None) -> Value:
        x = self._value("x", x)
        clipped = clip(self._graph, self._real(x), *arguments.bounds(activation))
        return self._kept(clipped, [x], quantization)

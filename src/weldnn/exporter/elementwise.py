"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from weldnn.exporter.writer import Inexpressible, Result, Writer, type_code, writes
from weldnn.expr import BOOL, INT32, DType
from weldnn.expr.dtypes import BY_NAME
from weldnn.formats.onnx.elementwise import ACTIVATIONS, SAME_FUNCTIONS
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import BitCast, Cast, Elementwise, Where, apply, as_type
from weldnn.ops.powers import MixedPower

# For each function that is one ONNX node: its operator, and its attributes. Parameters replace those in turn.
# The reader also knows two operators that are not in the standard.
OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    **{function: (kind, {}) for kind, function in SAME_FUNCTIONS.items() if kind not in ("Expm1", "Log1p")},
    **{function: (kind, defaults) for kind, (function, defaults) in ACTIVATIONS.items()},
    "hard_sigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
    "divide": ("Div", {}),
    "power": ("Pow", {}),
    "minimum": ("Min", {}),
    "maximum": ("Max", {}),
    "truncating_modulo": ("Mod", {"fmod": 1}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}


class _Terms:
    """Writes formulas briefly: `terms.add(x, 1)` adds the function of that name to the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getattr__(self, function: str) -> Callable[..., Tensor]:
        return functools.partial(apply, self.graph, function.rstrip("_"))

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return self.graph.add(Where(), condition, chosen, otherwise)


def _floor_divide(terms: _Terms, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype.is_float:
        return terms.floor(terms.divide(left, right))
    return terms.divide(terms.subtract(left, terms.floor_modulo(left, right)), right)


def _floor_modulo(terms: _Terms, left: Tensor, right: Tensor) -> Tensor:
    """ONNX has this remainder only for integers."""
    rest = terms.truncating_modulo(left, right)
    has_other_sign = terms.less(terms.multiply(terms.sign(rest), terms.sign(right)), 0)
    return terms.where(has_other_sign, terms.add(rest, right), rest)


def _expm1(terms: _Terms, x: Tensor) -> Tensor:
    """exp(x) - 1 would lose the digits of a small x."""
    return terms.multiply(terms.tanh(terms.multiply(x, 0.5)), terms.add(terms.exp(x), 1))


def _log1p(terms: _Terms, x: Tensor) -> Tensor:
    """The ratio makes up for the rounding of 1 + x."""
    total = terms.add(x, 1)
    corrected = terms.multiply(terms.log(total), terms.divide(x, terms.subtract(total, 1)))
    return terms.where(terms.or_(terms.equal(total, 1), terms.equal(x, math.inf)), x, corrected)


def _angle(terms: _Terms, y: Tensor, x: Tensor) -> Tensor:
    def is_negative(value: Tensor) -> Tensor:
        # The reciprocal tells the sign of a zero.
        return terms.less(terms.add(value, terms.reciprocal(value)), 0)

    rise, run = terms.absolute(y), terms.absolute(x)
    angle = terms.atan(terms.where(terms.equal(rise, run), terms.sign(rise), terms.divide(rise, run)))
    angle = terms.where(is_negative(x), terms.subtract(math.pi, angle), angle)
    return terms.multiply(
        angle, terms.subtract(1, terms.multiply(as_type(terms.graph, is_negative(y), y.dtype), 2))
    )


# The functions that ONNX lacks, from those that it has. Each takes the inputs and then the parameters.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "floor_divide": _floor_divide,
    "floor_modulo": _floor_modulo,
    "expm1": _expm1,
    "log1p": _log1p,
    "atan2": _angle,
    "square": lambda terms, x: terms.multiply(x, x),
    "squared_difference": lambda terms, a, b: terms.square(terms.subtract(a, b)),
    "multiply_add": lambda terms, a, b, c: terms.add(terms.multiply(a, b), c),
    "affine": lambda terms, x, slope, offset: terms.multiply_add(x, slope, offset),
    "not_equal": lambda terms, a, b: terms.not_(terms.equal(a, b)),
    "rsqrt": lambda terms, x: terms.reciprocal(terms.sqrt(x)),
    "hypotenuse": lambda terms, a, b: terms.sqrt(terms.add(terms.square(a), terms.square(b))),
    "silu": lambda terms, x: terms.multiply(x, terms.sigmoid(x)),
    "scaled_tanh": lambda terms, x, height, slope: terms.multiply(
        terms.tanh(terms.multiply(x, slope)), height
    ),
    "prelu": lambda terms, x, slope: terms.where(terms.less(x, 0), terms.multiply(x, slope), x),
}


def arithmetic_type(dtype: DType) -> DType:
    """Few ONNX operators take integers of under 32 bits, and engines implement fewer still."""
    return INT32 if dtype.is_integer and dtype.size < 4 else dtype


@writes(Elementwise)
def _function(writer: Writer, op: Elementwise, node: Node) -> Result:
    graph, function, dtype = writer.graph, op.function, node.inputs[0].dtype
    if function in SHIFTS:
        return _shift(writer, SHIFTS[function], *node.inputs)
    if arithmetic_type(dtype) is not dtype:
        wide = graph.add(op, *(as_type(graph, each, INT32) for each in node.inputs))
        return as_type(graph, wide, node.output.dtype)
    if function == "clip":
        return _clip(writer, node.inputs[0], *op.parameters)
    if function == "floor_modulo" and dtype.is_integer:
        return writer.emit("Mod", *node.inputs)
    # Only the slope of ONNX's PRelu broadcasts.
    is_direct = function != "prelu" or (dtype.is_float and node.inputs[0].shape == node.output.shape)
    if function in OPERATORS and is_direct:
        kind, defaults = OPERATORS[function]
        kind = kind.removeprefix("Bitwise") if dtype is BOOL else kind
        attributes = defaults | dict(zip(defaults, map(float, op.parameters)))
        return writer.emit(kind, *node.inputs, **attributes)
    # A 16-bit float is rounded once, at the end.
    inputs = (as_type(graph, each, dtype.computed) for each in node.inputs)
    return as_type(graph, FORMULAS[function](_Terms(graph), *inputs, *op.parameters), node.output.dtype)


def _clip(writer: Writer, source: Tensor, low: float, high: float) -> str:
    dtype = source.dtype
    if dtype.is_float and (low, high) == (0, math.inf):
        return writer.emit("Relu", source)
    # Both bounds are written, as one that is left out would clip an infinity.
    bounds = (min(max(bound, dtype.low), dtype.high) for bound in (low, high))
    return writer.emit("Clip", source, *(writer.constant(bound, dtype.numpy) for bound in bounds))


SHIFTS = {"shift_left": "LEFT", "shift_right": "RIGHT"}


def _shift(writer: Writer, direction: str, value: Tensor, count: Tensor) -> str:
    dtype = value.dtype
    if dtype is BOOL or (dtype.is_signed and direction == "RIGHT"):
        raise Inexpressible(f"ONNX's shift does not take {dtype}")
    unsigned = BY_NAME[f"uint{dtype.bits}"]
    operands = (writer.cast(each, unsigned) for each in (value, count))
    result = writer.emit("BitShift", *operands, direction=direction)
    return result if dtype is unsigned else writer.cast(result, dtype)


@writes(Where)
def _where(writer: Writer, op: Where, node: Node) -> Result:
    condition, *choices = node.inputs
    dtype = node.output.dtype
    wide = INT32 if dtype is BOOL else arithmetic_type(dtype)
    result = writer.emit("Where", condition, *(writer.cast(each, wide) for each in choices))
    return result if wide is dtype else writer.cast(result, dtype)


@writes(Cast)
def _cast(writer: Writer, op: Cast, node: Node) -> str:
    (source,) = node.inputs
    if source.dtype.is_float and arithmetic_type(op.dtype) is not op.dtype:
        # ONNX defines that integers wrap, but not what becomes of a float that is out of range.
        return writer.cast(writer.cast(source, INT32), op.dtype)
    return writer.cast(source, op.dtype)


@writes(BitCast)
def _bit_cast(writer: Writer, op: BitCast, node: Node) -> str:
    (source,) = node.inputs
    if source.dtype.is_integer and op.dtype.is_integer:
        return writer.cast(source, op.dtype)
    writer.needs_opset(26)
    return writer.emit("BitCast", source, to=type_code(op.dtype))


@writes(MixedPower)
def _mixed_power(writer: Writer, op: MixedPower, node: Node) -> str:
    return writer.emit("Pow", *node.inputs)

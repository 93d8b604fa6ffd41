"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from weldnn.expr import BOOL, FLOAT32, Dim, DType, as_expr, float_type
from weldnn.formats.onnx.node import OnnxNode, Value, converts
from weldnn.formats.onnx.tensors import element_type
from weldnn.formats.shape_inputs import known_value
from weldnn.graph import Literal, Tensor, can_decide, decide, known_sizes
from weldnn.ops import powers
from weldnn.ops.elementwise import BitCast, Where
from weldnn.ops.movement import Broadcast

# Operators whose elementwise function has the same name, and then the others.
_SAME_NAMES = """
    Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater Less Log Log1p
    Mish Not Or PRelu Reciprocal Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh Xor
    """
SAME_FUNCTIONS = {name: name.lower() for name in _SAME_NAMES.split()} | {
    "Abs": "absolute",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "GreaterOrEqual": "greater_equal",
    "HardSwish": "hard_swish",
    "IsNaN": "is_nan",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Sub": "subtract",
}
# Functions with parameters: each attribute that gives one, and its default.
ACTIVATIONS = {
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "ThresholdedRelu": ("thresholded_relu", {"alpha": 1.0}),
}


@converts(*SAME_FUNCTIONS)
def function(node: OnnxNode) -> Tensor:
    return node.apply(SAME_FUNCTIONS[node.kind], *node.inputs)


@converts("Div")
def divide(node: OnnxNode) -> Tensor:
    """Integers round towards zero. For sizes that is to round down, which later sizes can simplify."""
    operands = node.inputs
    if any(isinstance(operand.op, Literal) for operand in operands) and operands[0].dtype.is_integer:
        known = [known_sizes(operand) for operand in operands]
        if None not in known and all(_is_never_negative(size) for sizes in known for size in sizes or ()):
            return node.apply("floor_divide", *operands)
    return node.apply("divide", *operands)


def _is_never_negative(size: Dim) -> bool:
    size = as_expr(size)
    # One such as n - 3 is negative only for sizes that are too small for the model.
    return size.low >= 0 or (size.high > -size.low and can_decide(size) and decide(size >= 0, usual=True))


@converts(*ACTIVATIONS)
def activation(node: OnnxNode) -> Tensor:
    name, defaults = ACTIVATIONS[node.kind]
    return node.apply(name, node[0], parameters=tuple(node.number(*item) for item in defaults.items()))


@converts("Relu")
def relu(node: OnnxNode) -> Tensor:
    return node.apply("clip", node[0], parameters=(0.0, math.inf))


@converts("Gelu")
def gelu(node: OnnxNode) -> Tensor:
    is_exact = node.choice("approximate", "none", "tanh") == "none"
    return node.apply("gelu" if is_exact else "gelu_tanh", node[0])


@converts("Selu")
def selu(node: OnnxNode) -> Tensor:
    alpha = node.number("alpha", 1.67326319217681884765625)
    gamma = node.number("gamma", 1.05070102214813232421875)
    curve = node.apply("elu", node.widened(node[0]), parameters=(alpha,))
    return node.cast(node.apply("multiply", curve, gamma), node[0].dtype)


@converts("Celu")
def celu(node: OnnxNode) -> Tensor:
    source, alpha = node.widened(node[0]), node.number("alpha", 1.0)
    curve = node.apply("expm1", node.apply("divide", source, alpha))
    result = node.add(Where(), node.apply("less", source, 0.0), node.apply("multiply", curve, alpha), source)
    return node.cast(result, node[0].dtype)


@converts("Shrink")
def shrink(node: OnnxNode) -> Tensor:
    """The standard's function rounds the attributes to the input's type, and negates one even if unsigned."""
    source = node.cast(node[0], float_type(node[0].dtype))
    bias, reach = node.number("bias", 0.0), node.number("lambd", 0.5)
    result = node.graph.constant(0, source.dtype)
    for test, sign in (("greater", 1), ("less", -1)):
        result = node.add(
            Where(),
            node.apply(test, source, sign * reach),
            node.apply("subtract", source, sign * bias),
            result,
        )
    return node.cast(result, node[0].dtype)


def _largest_finite(dtype: DType) -> float:
    # `np.finfo` does not know bfloat16.
    return float(np.nextafter(dtype.numpy.type(math.inf), dtype.numpy.type(0)))


@converts("Clip")
def clip(node: OnnxNode) -> Tensor:
    source = node[0]
    # A bound that is left out is the largest finite number, so it still clips an infinity.
    largest = _largest_finite(source.dtype) if source.dtype.is_float else math.inf
    defaults, varying = {"min": -largest, "max": largest}, {}
    bounds = [node.number(name) if name in node.attributes else bound for name, bound in defaults.items()]
    for side in range(2):
        if given := node.optional(side + 1):
            bound, value = node.as_scalar(given), known_value(given)
            if value is None:
                varying[side] = bound
            else:
                bounds[side] = value.item()
    if not varying:
        return node.apply("clip", source, parameters=tuple(bounds))
    # The lower bound goes first, so that the upper one wins where they cross.
    for side, fixed in enumerate([(bounds[0], math.inf), (-math.inf, bounds[1])]):
        if side in varying:
            source = node.apply(("maximum", "minimum")[side], source, varying[side])
        else:
            source = node.apply("clip", source, parameters=fixed)
    return source


@converts("Max", "Min", "Sum", "Mean")
def variadic(node: OnnxNode) -> Tensor:
    name = {"Max": "maximum", "Min": "minimum"}.get(node.kind, "add")
    result = functools.reduce(functools.partial(node.apply, name), map(node.widened, node.inputs))
    if node.kind == "Mean":
        result = node.apply("divide", result, len(node.inputs))
    return node.cast(result, node[0].dtype)


@converts("Mod")
def modulo(node: OnnxNode) -> Tensor:
    return node.apply("truncating_modulo" if node.flag("fmod") else "floor_modulo", node[0], node[1])


@converts("BitShift")
def shift(node: OnnxNode) -> Tensor:
    return node.apply(f"shift_{node.choice('direction', 'LEFT', 'RIGHT').lower()}", node[0], node[1])


@converts("Pow")
def power(node: OnnxNode) -> Tensor:
    return powers.power(node.graph, node[0], node[1])


@converts("IsInf")
def is_infinite(node: OnnxNode) -> Tensor:
    # Nothing equals NaN, so it stands for a side that is not looked for.
    sides = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = (
        node.apply("equal", node[0], end if node.flag(name, True) else math.nan)
        for name, end in sides.items()
    )
    return node.apply("or", *tests)


@converts("Where")
def where(node: OnnxNode) -> Tensor:
    result = node.add(Where(), node[0], node[1], node[2])
    if spectra := node.scope.model.spectra:
        from weldnn.formats.onnx.phases import as_true_phase

        return as_true_phase(node.graph, result, spectra)
    return result


def _converted(node: OnnxNode, position: int, dtype: DType) -> Tensor:
    """An input cast to `dtype`. A constant of a type that weldnn lacks is narrow, so float32 holds it."""
    value = node.value(position)
    if isinstance(value, np.ndarray) and value.dtype.kind != "c":
        return node.cast(node.graph.constant(value, FLOAT32), dtype)
    return node.cast(node[position], dtype)


@converts("Cast")
def cast(node: OnnxNode) -> Tensor:
    return _converted(node, 0, element_type(node.integer("to")))


@converts("CastLike")
def cast_like(node: OnnxNode) -> Tensor:
    return _converted(node, 0, node[1].dtype)


@converts("BitCast")
def bit_cast(node: OnnxNode) -> Tensor:
    return node.add(BitCast(element_type(node.integer("to"))), node[0])


@converts("Identity")
def identity(node: OnnxNode) -> Value:
    value = node.value(0)
    return node[0] if value is None else value


@converts("Dropout")
def dropout(node: OnnxNode) -> list[Tensor]:
    if node.optional(2) and node.constant_scalar(2) and (not node.optional(1) or known_value(node[1]) != 0):
        from weldnn.formats.onnx.random import training_dropout

        return training_dropout(node)
    # The mask has the data's type until opset 10.
    kept = node.cast(node.graph.constant(True), node[0].dtype if node.opset < 10 else BOOL)
    return [node[0], node.add(Broadcast(node[0].shape), kept)] if node.has_output(1) else [node[0]]

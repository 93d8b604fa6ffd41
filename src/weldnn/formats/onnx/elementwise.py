"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, DType
from weldnn.formats.onnx.node import Node, Value, converts
from weldnn.formats.onnx.tensors import element_type
from weldnn.formats.shape_inputs import known_value
from weldnn.graph import Tensor
from weldnn.ops import powers
from weldnn.ops.elementwise import Where
from weldnn.ops.movement import Broadcast

_FUNCTIONS = {
    "Abs": "absolute",
    "Acos": "acos",
    "Add": "add",
    "And": "and",
    "Asin": "asin",
    "Atan": "atan",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Div": "divide",
    "Equal": "equal",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "HardSwish": "hard_swish",
    "IsNaN": "is_nan",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Log1p": "log1p",
    "Mish": "mish",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "not",
    "Or": "or",
    "PRelu": "prelu",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Xor": "xor",
}
# Functions with parameters: each attribute that gives one, and its default.
ACTIVATIONS = {
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "ThresholdedRelu": ("thresholded_relu", {"alpha": 1.0}),
}


@converts(*_FUNCTIONS)
def function(node: Node) -> Tensor:
    return node.apply(_FUNCTIONS[node.kind], *node.inputs)


@converts(*ACTIVATIONS)
def activation(node: Node) -> Tensor:
    name, defaults = ACTIVATIONS[node.kind]
    return node.apply(name, node[0], parameters=tuple(node.number(*item) for item in defaults.items()))


@converts("Relu")
def relu(node: Node) -> Tensor:
    return node.apply("clip", node[0], parameters=(0.0, math.inf))


@converts("Gelu")
def gelu(node: Node) -> Tensor:
    return node.apply(
        "gelu" if node.choice("approximate", "none", "tanh") == "none" else "gelu_tanh", node[0]
    )


@converts("Selu")
def selu(node: Node) -> Tensor:
    curve = node.apply(
        "elu", node.widened(node[0]), parameters=(node.number("alpha", 1.67326319217681884765625),)
    )
    return node.cast(
        node.apply("multiply", curve, node.number("gamma", 1.05070102214813232421875)), node[0].dtype
    )


@converts("Celu")
def celu(node: Node) -> Tensor:
    source, alpha = node.widened(node[0]), node.number("alpha", 1.0)
    curve = node.apply("expm1", node.apply("divide", source, alpha))
    result = node.add(Where(), node.apply("less", source, 0.0), node.apply("multiply", curve, alpha), source)
    return node.cast(result, node[0].dtype)


def _largest_finite(dtype: DType) -> float:
    # `np.finfo` does not know bfloat16.
    return float(np.nextafter(dtype.numpy.type(math.inf), dtype.numpy.type(0)))


@converts("Clip")
def clip(node: Node) -> Tensor:
    source = node[0]
    # A bound that is left out is the largest finite number, so it still clips an infinity.
    largest = _largest_finite(source.dtype) if source.dtype.is_float else math.inf
    bounds, varying = [node.number("min", -largest), node.number("max", largest)], {}
    for side in range(2):
        if given := node.optional(side + 1):
            bound, value = node.single(given), known_value(given)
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
def variadic(node: Node) -> Tensor:
    name = {"Max": "maximum", "Min": "minimum"}.get(node.kind, "add")
    result = functools.reduce(functools.partial(node.apply, name), map(node.widened, node.inputs))
    if node.kind == "Mean":
        result = node.apply("divide", result, len(node.inputs))
    return node.cast(result, node[0].dtype)


@converts("Mod")
def modulo(node: Node) -> Tensor:
    return node.apply("truncating_modulo" if node.flag("fmod") else "floor_modulo", node[0], node[1])


@converts("BitShift")
def shift(node: Node) -> Tensor:
    return node.apply(f"shift_{node.choice('direction', 'LEFT', 'RIGHT').lower()}", node[0], node[1])


@converts("Pow")
def power(node: Node) -> Tensor:
    exponent = _converted(node, 1, FLOAT32) if isinstance(node.value(1), np.ndarray) else node[1]
    return powers.power(node.graph, node[0], exponent)


@converts("IsInf")
def is_infinite(node: Node) -> Tensor:
    # Nothing equals NaN, so it stands for a side that is not looked for.
    sides = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = (
        node.apply("equal", node[0], end if node.flag(name, True) else math.nan)
        for name, end in sides.items()
    )
    return node.apply("or", *tests)


@converts("Where")
def where(node: Node) -> Tensor:
    return node.add(Where(), *node.inputs)


def _converted(node: Node, position: int, dtype: DType) -> Tensor:
    value = node.value(position)
    if isinstance(value, np.ndarray) and value.dtype.kind != "c":
        with np.errstate(all="ignore"):
            plain = value if value.dtype in (np.float64, np.uint64) else value.astype(np.float32)
            return node.graph.constant(plain.astype(dtype.numpy))
    return node.cast(node[position], dtype)


@converts("Cast")
def cast(node: Node) -> Tensor:
    return _converted(node, 0, element_type(node.integer("to")))


@converts("CastLike")
def cast_like(node: Node) -> Tensor:
    return _converted(node, 0, node[1].dtype)


@converts("Identity")
def identity(node: Node) -> Value:
    value = node.value(0)
    return node[0] if value is None else value


@converts("Dropout")
def dropout(node: Node) -> list[Tensor]:
    if node.optional(2) and node.scalar(2) and (node.value(1) is None or node.scalar(1)):
        raise UnsupportedModelError("training mode")
    # The mask has the data's type until opset 10.
    kept = (
        node.cast(node.graph.constant(True), node[0].dtype) if node.opset < 10 else node.graph.constant(True)
    )
    return [node[0], node.add(Broadcast(node[0].shape), kept)] if node.wants(1) else [node[0]]

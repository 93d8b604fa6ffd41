"""Finds the nodes that must compute with denormal numbers, on a device that otherwise takes them for zero.

A model that holds a tiny constant, such as the epsilon in `x / (y + 1e-40)`, relies on it to stay above zero.
That concerns the nodes that the sum may reach, and those that compute the tiny values that it is set against.
Work in float64 is there for its precision, so it always keeps denormals.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from weldnn.expr import FLOAT64, SMALLEST_NORMAL
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.matmul import MatMul
from weldnn.ops.reduction import Normalize

# A constant below this has a denormal square, so ordinary arithmetic on it soon gives denormals.
_TINY = SMALLEST_NORMAL**0.5
# Larger constants are weights, and not worth reading through, unless they take part in elementwise work.
_LARGEST_SEARCHED = 4096
# Functions whose result is of an ordinary size, or huge, for a tiny argument.
_ABSORBING = ("log", "exp", "sigmoid", "reciprocal", "rsqrt", "sign")
# Functions whose constants are learned factors. Training leaves denormals among those of dead channels.
_SCALING = ("multiply", "multiply_add", "prelu")


def nodes_needing_denormals(graph: Graph) -> set[Node]:
    nodes = graph.nodes()
    needing: set[Node] = set()
    tiny: set[Tensor] = set()
    for node in nodes:
        if _has_tiny_constant(node) or not tiny.isdisjoint(node.inputs):
            needing.add(node)
            if not _absorbs(node, tiny):
                tiny.update(tensor for tensor in node.outputs if tensor.dtype.is_float)
    # Back as far as the layers with weights, which are where denormals cost most.
    for node in reversed(nodes):
        if node in needing and not isinstance(node.op, Convolution | MatMul):
            needing.update(
                tensor.producer for tensor in node.inputs if tensor.producer and tensor.dtype.is_float
            )
    return needing | {node for node in nodes if any(t.dtype is FLOAT64 for t in node.inputs + node.outputs)}


def _absorbs(node: Node, tiny: set[Tensor]) -> bool:
    """Whether a node's result is no longer tiny, though it reads a tiny value."""
    if not isinstance(node.op, Elementwise):
        return isinstance(node.op, Normalize)
    if node.op.function == "divide":
        return node.inputs[0] not in tiny and node.inputs[0].value is None
    return node.op.function in _ABSORBING


def _has_tiny_constant(node: Node) -> bool:
    # Attributes are bounds and the epsilons of norms, which work as they are unless they are denormal.
    if any(0 < abs(number) < SMALLEST_NORMAL for number in _floats_in(node.op)):
        return True
    is_pointwise = isinstance(node.op, Pointwise)
    may_mix = is_pointwise and node.op.name not in _SCALING
    for tensor in node.inputs:
        value = tensor.value
        if value is not None and tensor.dtype.is_float and (is_pointwise or value.size <= _LARGEST_SEARCHED):
            sizes = np.abs(value[value != 0].astype(tensor.dtype.computed.numpy))
            if sizes.size and sizes.min() == sizes.max() < _TINY:
                return True
            if may_mix and np.any(sizes < SMALLEST_NORMAL):
                return True
    return False


def _floats_in(attribute: Any) -> Iterator[float]:
    """The floats among an operator's attributes, which may be tuples or other operators."""
    if dataclasses.is_dataclass(attribute):
        attribute = tuple(getattr(attribute, field.name) for field in dataclasses.fields(attribute))
    if isinstance(attribute, tuple):
        for part in attribute:
            yield from _floats_in(part)
    elif isinstance(attribute, float | np.floating):
        yield float(attribute)

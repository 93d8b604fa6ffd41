"""Finds the float tensors in which a change of rounding could become a change of meaning.

Most activations tolerate noise in their last bits. The argument of `sqrt(1 - x / 255)` does not: where the
graph as written gives exactly 0, noise gives NaN. So the root asks that zeros stay zeros, and the subtraction
then needs `x / 255` rounded exactly as written. Rewrites that change rounding ask here first.

The one rewrite in this file marks the convolutions that must not use Winograd's algorithm, which is noisy:

    conv(mask, ones) > 0   ->   conv(mask, ones, is_direct=True) > 0
"""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterator

import numpy as np

from weldnn.graph import Graph, HostOperator, Node, Tensor
from weldnn.graph.blocks import all_elements
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Elementwise
from weldnn.ops.matmul import MatMul
from weldnn.ops.quantization import Quantize
from weldnn.ops.reduction import Reduce, Softmax
from weldnn.passes.rewriting import is_non_negative, rewrite, rule

# A constant beyond this can turn the last bit of another value into an error of 1e-5 or more.
LARGE_CONSTANT = 256.0

# Functions that jump, or whose domain ends at a value other than zero, or that wrap large arguments around.
_NEED_EXACT_ARGUMENTS = {
    *("floor", "ceil", "round", "floor_divide", "floor_modulo", "truncating_modulo", "thresholded_relu"),
    *("asin", "acos", "acosh", "atanh", "log1p", "sin", "cos", "tan"),
}
_SINGULAR_AT_ZERO = {"sqrt", "rsqrt", "log", "reciprocal", "sign", "atan2"}
# Absolute noise in the argument of these is relative noise in the result.
_EXPONENTIALS = {"exp", "sigmoid", "softplus"}
_MAY_CANCEL = {"add", "subtract", "multiply_add", "squared_difference", "hard_sigmoid", "affine"}
# Trained weights have more distinct magnitudes than this among any few thousand of them.
_HAND_MADE_MAGNITUDES = 16
_SAMPLED_WEIGHTS = 4096


class Sensitivity(enum.IntEnum):
    # Noise as large as the last bit of the tensor's typical values is harmless.
    NONE = 0
    # Each value may change in its own last bits, but a zero must stay zero and a tiny value tiny.
    ZEROS = 1
    # Each value must be rounded as the graph is written.
    EXACT = 2


Levels = dict[Tensor, Sensitivity]


def find_sensitivity(graph: Graph, exact_outputs: bool, through_reductions: bool = True) -> Levels:
    """The sensitivity of each computed tensor, found by walking back from the operators that magnify errors.

    `exact_outputs` is for a subgraph, whose outputs may have any use in the graph around it.
    """
    levels: Levels = collections.defaultdict(lambda: Sensitivity.NONE)
    if exact_outputs:
        levels.update(dict.fromkeys(graph.outputs.values(), Sensitivity.EXACT))
    for node in reversed(graph.live_nodes()):
        demands = list(_demands(node))
        needed = [levels[tensor] for tensor in node.outputs if tensor in levels and tensor.dtype.is_float]
        if needed and (through_reductions or not isinstance(node.op, Reduce)):
            inherited = _inherited(node, max(needed))
            demands += ((tensor, inherited) for tensor in node.inputs)
        for tensor, level in demands:
            # Constants are left out, or this table would keep the weights alive that a rewrite replaces.
            if level and tensor.value is None:
                levels[tensor] = max(levels[tensor], level)
    return levels


def mark_direct_convolutions(graph: Graph, exact_outputs: bool) -> None:
    # A sum over a whole axis is seldom exactly zero. Following it would let the L2 norm that ends many
    # networks mark their last convolution.
    levels = find_sensitivity(graph, exact_outputs, through_reductions=False)
    rewrite(graph, _mark_direct.given(levels=levels))


@rule(Convolution)
def _mark_direct(graph: Graph, op: Convolution, node: Node, levels: Levels) -> Tensor | None:
    if op.is_direct or not node.output.dtype.is_float:
        return None
    if levels[node.output] is Sensitivity.NONE and has_trained_weights(node):
        return None
    return graph.add(dataclasses.replace(op, is_direct=True), *node.inputs)


def has_trained_weights(node: Node) -> bool:
    """Whether a convolution or matmul has constant weights that look trained.

    The sums of trained weights are noisy as written. Hand-made weights, such as the ones that count the
    pixels of a mask or an edge filter's, give exact results that the model may rely on.
    """
    weights = node.inputs[1].value
    if weights is None:
        return False
    # The step is odd, so that the samples do not all come from one channel.
    step = weights.size // _SAMPLED_WEIGHTS | 1
    # The first few samples nearly always settle it.
    samples = (weights.flat[:stop:step] for stop in (4 * _HAND_MADE_MAGNITUDES * step, None))
    return any(len(set(np.abs(each.astype(np.float32)).tolist())) > _HAND_MADE_MAGNITUDES for each in samples)


def _inherited(node: Node, needed: Sensitivity) -> Sensitivity:
    """What a node's inputs need so that its result can be as exact as its consumers need."""
    op = node.op
    if op.is_inexact:
        return Sensitivity.NONE
    if isinstance(op, Convolution | MatMul):
        return Sensitivity.NONE if has_trained_weights(node) else needed
    function = op.function if isinstance(op, Elementwise) else None
    if needed is Sensitivity.ZEROS and (function in _EXPONENTIALS or isinstance(op, Softmax)):
        return Sensitivity.NONE
    if function in _MAY_CANCEL and not (function == "add" and is_non_negative(node.output)):
        return Sensitivity.EXACT
    return needed


def _demands(node: Node) -> Iterator[tuple[Tensor, Sensitivity]]:
    """What a node needs of its inputs, whatever consumes its result."""
    op, inputs = node.op, node.inputs
    if _is_discontinuous(node):
        yield from ((tensor, Sensitivity.EXACT) for tensor in inputs)
    elif not isinstance(op, Elementwise):
        yield from ((tensor, Sensitivity.EXACT) for tensor in inputs[op.coordinate_inputs])
    elif op.function in _SINGULAR_AT_ZERO:
        yield from ((tensor, Sensitivity.ZEROS) for tensor in inputs)
    elif op.function == "power":
        yield inputs[0], Sensitivity.ZEROS
        # A negative base has a power only where the exponent is whole.
        yield inputs[1], Sensitivity.EXACT
    elif op.function == "divide":
        yield inputs[1], Sensitivity.ZEROS
        if _has_element(inputs[1], lambda values: abs(values) < 1 / LARGE_CONSTANT):
            yield inputs[0], Sensitivity.ZEROS
    elif op.function in (*_MAY_CANCEL, "multiply") and any(map(is_large_constant, inputs)):
        level = Sensitivity.ZEROS if op.function == "multiply" else Sensitivity.EXACT
        yield from ((tensor, level) for tensor in inputs)


def _is_discontinuous(node: Node) -> bool:
    """Whether the last bit of a float input can make the result jump, as in anything that gives integers."""
    op = node.op
    if isinstance(op, Quantize):
        # A scale that is found at run time differs between devices anyway.
        return node.inputs[1].value is not None
    if isinstance(op, HostOperator) or (isinstance(op, Elementwise) and op.function in _NEED_EXACT_ARGUMENTS):
        return True
    return not node.output.dtype.is_float


def is_large_constant(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and _has_element(tensor, lambda values: abs(values) > LARGE_CONSTANT)


def _has_element(tensor: Tensor, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return tensor.value is not None and not all_elements(tensor.value, lambda block: ~test(block))

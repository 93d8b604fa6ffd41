"""Finds the float tensors in which a change of rounding could become a change of meaning.

Most activations tolerate noise in their last bits. The argument of `sqrt(1 - x / 255)` does not: where the
graph as written gives exactly 0, noise gives NaN. Rewrites that change rounding ask here first.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator

import numpy as np

from weldnn.graph import Graph, HostOperator, Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.detection import GreedySuppression
from weldnn.ops.elementwise import FUNCTIONS, Cast, Elementwise
from weldnn.ops.fixed_point import QuantizeByThresholds
from weldnn.ops.indexing import Range
from weldnn.ops.matmul import MatMul
from weldnn.ops.normalization import GroupStandardizer
from weldnn.ops.pooling import MaxPoolIndices
from weldnn.ops.quantization import Quantize
from weldnn.ops.recurrent import Recurrence
from weldnn.ops.reduction import ArgReduce, Normalize, Reduce, Softmax
from weldnn.ops.sampling import GridSample, RoiAlign
from weldnn.passes.rewriting import is_non_negative

# A constant beyond this can turn the last bit of another value into an error of 1e-5 or more.
LARGE_CONSTANT = 256.0

# Functions that jump, or whose domain ends at a value other than zero, or that wrap large arguments around.
_NEED_EXACT_ARGUMENTS = {
    *("floor", "ceil", "round", "floor_divide", "floor_modulo", "truncating_modulo", "thresholded_relu"),
    *("asin", "acos", "log1p", "sin", "cos", "tan"),
}
_SINGULAR_AT_ZERO = {"sqrt", "rsqrt", "log", "reciprocal", "sign", "atan2"}
# Absolute noise in the argument of these is relative noise in the result.
_EXPONENTIALS = {"exp", "sigmoid", "softplus"}
_MAY_CANCEL = {"add", "subtract", "multiply_add", "squared_difference", "hard_sigmoid", "affine"}
# Trained weights have more distinct magnitudes than this among any few thousand of them.
_HAND_MADE_MAGNITUDES = 16
_SAMPLED_WEIGHTS = 4096


class Sensitivity(enum.IntEnum):
    # Noise of a last bit of the tensor's typical values is harmless.
    NONE = 0
    # Each value may change in its own last bits, but a zero must stay zero and a tiny value tiny.
    ZEROS = 1
    # Each value must be rounded as the graph is written.
    EXACT = 2


def find_sensitivity(
    graph: Graph, exact_outputs: bool, through_reductions: bool = True
) -> dict[Tensor, Sensitivity]:
    """The sensitivity of each tensor, found by walking back from the operators that magnify errors.

    `exact_outputs` is for a subgraph, whose readers are out of sight.
    """
    levels: dict[Tensor, Sensitivity] = collections.defaultdict(lambda: Sensitivity.NONE)
    if exact_outputs:
        levels.update(dict.fromkeys(graph.outputs.values(), Sensitivity.EXACT))
    for node in reversed(graph.nodes()):
        needed = max(levels[tensor] if tensor.dtype.is_float else Sensitivity.NONE for tensor in node.outputs)
        if isinstance(node.op, Reduce) and not through_reductions:
            needed = Sensitivity.NONE
        inherited = _inherited(node, needed) if needed else needed
        for tensor, level in (*_demands(node), *((tensor, inherited) for tensor in node.inputs)):
            levels[tensor] = max(levels[tensor], level)
    return levels


def has_trained_weights(node: Node) -> bool:
    """Whether a convolution or matmul has constant weights that look trained.

    The sums of trained weights are noisy as written. Hand-made weights, such as the ones that count the
    pixels of a mask or an edge filter's, give exact results that the model may rely on.
    """
    weights = node.inputs[1].value
    if weights is None:
        return False
    # An odd step does not fall into line with the channels.
    sample = np.abs(weights.flat[:: weights.size // _SAMPLED_WEIGHTS | 1].astype(np.float32))
    return len(set(sample.tolist())) > _HAND_MADE_MAGNITUDES


def _inherited(node: Node, needed: Sensitivity) -> Sensitivity:
    """What a node's inputs need so that its result can be as exact as its readers need."""
    op = node.op
    if isinstance(op, Normalize | GroupStandardizer | Recurrence):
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
    """What a node needs of its inputs, whoever reads its result."""
    op, inputs = node.op, node.inputs
    if _takes_steps(node):
        yield from ((tensor, Sensitivity.EXACT) for tensor in inputs)
    elif isinstance(op, GridSample | RoiAlign):
        yield inputs[1], Sensitivity.EXACT
    elif isinstance(op, Elementwise):
        if op.function in _SINGULAR_AT_ZERO:
            yield from ((tensor, Sensitivity.ZEROS) for tensor in inputs)
        elif op.function == "power":
            yield inputs[0], Sensitivity.ZEROS
            # A negative base has a power only where the exponent is whole.
            yield inputs[1], Sensitivity.EXACT
        elif op.function == "divide":
            yield inputs[1], Sensitivity.ZEROS
            if inputs[1].value is not None and np.any(abs(inputs[1].value) < 1 / LARGE_CONSTANT):
                yield inputs[0], Sensitivity.ZEROS
        elif op.function in (*_MAY_CANCEL, "multiply") and any(map(is_large_constant, inputs)):
            level = Sensitivity.ZEROS if op.function == "multiply" else Sensitivity.EXACT
            yield from ((tensor, level) for tensor in inputs)


def _takes_steps(node: Node) -> bool:
    """Whether the last bit of an input can move the result by a whole step."""
    op = node.op
    if isinstance(op, Elementwise):
        return op.function in _NEED_EXACT_ARGUMENTS or FUNCTIONS[op.function].is_test
    if isinstance(op, Quantize):
        # A scale that is found at run time differs between devices anyway.
        return node.inputs[1].value is not None
    if isinstance(op, Cast | QuantizeByThresholds):
        return not op.dtype.is_float
    return isinstance(op, HostOperator | ArgReduce | MaxPoolIndices | GreedySuppression | Range)


def is_large_constant(tensor: Tensor) -> bool:
    value = tensor.value
    return value is not None and tensor.dtype.is_float and bool(np.any(abs(value) > LARGE_CONSTANT))

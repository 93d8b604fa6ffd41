"""The loop that applies local rules, and the questions that rules ask of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.graph import Graph, Node, Pattern, Tensor
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.indexing import Gather, GatherElements, GatherND
from weldnn.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, Tile, Transpose
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Lookup
from weldnn.ops.reduction import Reduce
from weldnn.ops.resize import Resize

# The operators for which `carried` can give an answer.
CARRIERS = (
    *(Reshape, Transpose, Slice, Concat, Pad, Broadcast, Tile, Resize),
    *(Gather, GatherElements, GatherND, Pool, Reduce),
)


@dataclass(frozen=True)
class Rule:
    """`apply(graph, op, node)` gives a tensor to replace the node's output, or None and adds nothing."""

    types: tuple[type, ...]
    apply: Callable[..., Tensor | None]

    def given(self, **options: Any) -> Rule:
        return Rule(self.types, functools.partial(self.apply, **options))


def rule(*types: type) -> Callable[[Callable[..., Tensor | None]], Rule]:
    """Make a function the rule for operators of these types."""
    return functools.partial(Rule, types)


def rewrite(graph: Graph, *rules: Rule) -> None:
    """Offer each node to the rules, producers first. The nodes that a rule adds are offered too."""
    pending = graph.prune()[::-1]
    known = set(pending)
    rules_for: Callable[[type], list[Rule]] = functools.cache(
        lambda kind: [each for each in rules if issubclass(kind, each.types)]
    )
    while pending:
        node = pending.pop()
        # A node that an earlier rewrite dropped has no inputs.
        if not node.inputs or len(node.outputs) != 1 or not (offers := rules_for(type(node.op))):
            continue
        with graph.adding_for(*node.origins):
            result = next(filter(None, (each.apply(graph, node.op, node) for each in offers)), None)
        if result is not None:
            added = _added_nodes(result, known)
            own = added[-1].origins if added else ()
            named = {name for other in added[:-1] for name in other.origins}.difference(own)
            graph.replace(node.output, result)
            if named:
                added[-1].origins = tuple(name for name in added[-1].origins if name not in named)
            pending += reversed(added)


def _added_nodes(result: Tensor, known: set[Node]) -> list[Node]:
    node = result.producer
    if node is None or node in known:
        return []
    known.add(node)
    return [*(added for tensor in node.inputs for added in _added_nodes(tensor, known)), node]


def operands(tensor: Tensor) -> list[Tensor]:
    """The inputs of the node that produces a tensor."""
    return tensor.producer.inputs if tensor.producer else []


def origins(tensor: Tensor) -> tuple[str, ...]:
    return tensor.producer.origins if tensor.producer else ()


def is_function(tensor: Tensor, *names: str) -> bool:
    return isinstance(tensor.op, Elementwise) and tensor.op.function in names


def arguments(tensor: Tensor, name: str) -> list[Tensor]:
    """The inputs of the elementwise function `name`, if that is what produces the tensor."""
    return operands(tensor) if is_function(tensor, name) else []


def is_non_negative(tensor: Tensor, depth: int = 8) -> bool:
    """Whether the last `depth` operators before a tensor show that none of its elements has a minus sign."""
    op = tensor.op
    if tensor.value is not None:
        return not np.signbit(tensor.value).any()
    if is_function(tensor, "square", "squared_difference", "absolute", "exp", "sigmoid", "softplus"):
        return True
    keeps_sign = is_function(tensor, "add", "multiply", "divide") or isinstance(
        op, Reduce | Reshape | Transpose
    )
    return keeps_sign and depth > 0 and all(is_non_negative(each, depth - 1) for each in operands(tensor))


def folded(graph: Graph, node: Node) -> Tensor | None:
    """The node's result as a constant, if all its inputs are constants and it is small enough to store."""
    results = graph.folded(node) if all(tensor.value is not None for tensor in node.inputs) else None
    return results[0] if results else None


def is_private(graph: Graph, tensor: Tensor) -> bool:
    """Whether only one node reads a tensor, so that rewriting its producer repeats no work."""
    return graph.use_count(tensor) == 1


def scalar(tensor: Tensor) -> Any:
    """The value of a constant that has one element, or None."""
    return tensor.value.item() if tensor.value is not None and tensor.value.size == 1 else None


def compact(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array[*[slice(None)] * axis, :1]
            array = first if not array.strides[axis] or np.all(array == first) else array
    leading = next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim)
    return array.reshape(array.shape[leading:])


def is_per_channel(array: np.ndarray | None) -> bool:
    """Whether this is a constant that varies along the last axis at most."""
    return array is not None and all(size == 1 for size in array.shape[:-1])


def channelwise_source(node: Node) -> Tensor | None:
    """The first input, if the node maps each of its elements with the help of per-channel constants alone."""
    if isinstance(node.op, Lookup):
        return node.inputs[0]
    if isinstance(node.op, Pointwise) and node.inputs[0].shape == node.output.shape:
        return node.inputs[0] if all(is_per_channel(other.value) for other in node.inputs[1:]) else None
    return None


def carried(graph: Graph, node: Node) -> Sequence[Tensor]:
    """The leading inputs of a node whose output only picks among their values, or nothing for another node.

    A rising function of each element may be applied before such a node as well as after it.
    """
    op = node.op
    if isinstance(op, Gather | GatherElements | GatherND):
        return node.inputs[:1]
    if isinstance(op, Pad) and op.mode == "constant" and len(node.inputs) == 1:
        return [*node.inputs, graph.constant(0, node.output.dtype)]
    if isinstance(op, Pool | Reduce):
        return node.inputs if op.kind in ("maximum", "minimum") else ()
    moves = isinstance(op, CARRIERS) and op.pattern in (Pattern.RESHAPE, Pattern.MOVEMENT)
    return node.inputs if moves else ()


def carry(graph: Graph, node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """The node again, on other values in place of those that it carries."""
    with graph.adding_for(*node.origins):
        return graph.add(node.op, *inputs, *node.inputs[len(inputs) :])


def channelwise_users(graph: Graph, tensor: Tensor) -> list[Node]:
    """The chain of nodes after a tensor in which each is the only reader of its `channelwise_source`."""
    users = []
    while (
        is_private(graph, tensor) and tensor.consumers and channelwise_source(tensor.consumers[0]) is tensor
    ):
        users.append(tensor.consumers[0])
        tensor = users[-1].output
    return users

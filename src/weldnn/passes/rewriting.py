"""The loop that applies local rules, and the questions that rules ask of a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn import limits
from weldnn.graph import Graph, Node, Tensor
from weldnn.graph.blocks import all_elements, blocks
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.movement import Pad, Reshape, Selector, Transpose
from weldnn.ops.quantization import Lookup
from weldnn.ops.reduction import Reduce


class Rule(NamedTuple):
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
    pending = graph.live_nodes()[::-1]
    known = set(pending)
    rules_for: Callable[[type], list[Rule]] = functools.cache(
        lambda kind: [each for each in rules if issubclass(kind, each.types)]
    )
    with graph.adding_for():
        while pending:
            node = pending.pop()
            # A node that an earlier rewrite dropped has no inputs.
            for each in rules_for(type(node.op)) if node.inputs and len(node.outputs) == 1 else ():
                graph.origins = node.origins
                if (result := each.apply(graph, node.op, node)) is not None:
                    added = _added_nodes(result, known)
                    _replace(graph, node, result, added)
                    pending += reversed(added)
                    break


def _replace(graph: Graph, node: Node, result: Tensor, added: list[Node]) -> None:
    """The result inherits the origins of the dropped nodes, except those that other `added` nodes took."""
    taken = {name for other in added[:-1] for name in other.origins if name not in added[-1].origins}
    graph.replace(node.output, result)
    if taken:
        added[-1].origins = tuple(name for name in added[-1].origins if name not in taken)


def _added_nodes(result: Tensor, known: set[Node]) -> list[Node]:
    node = result.producer
    if node is None or node in known:
        return []
    known.add(node)
    return [*(added for tensor in node.inputs for added in _added_nodes(tensor, known)), node]


def has_operator(graph: Graph, kind: Any, test: Callable[[Any], bool] = lambda node: True) -> bool:
    """Whether the graph has a node whose operator is of this type, and which passes `test`."""
    return any(test(node) for node in graph.live_nodes() if isinstance(node.op, kind))


def has_named(graph: Graph, *names: str) -> bool:
    """For operators that few graphs have, whose files need not be imported to look for them."""
    return any(type(node.op).__name__ in names for node in graph.live_nodes())


def has_function(graph: Graph, *names: str) -> bool:
    return has_operator(graph, Elementwise, lambda node: node.op.function in names)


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
    if tensor.value is not None:
        return all_elements(tensor.value, lambda block: ~np.signbit(block))
    if is_function(tensor, "square", "squared_difference", "absolute", "exp", "sigmoid", "softplus"):
        return True
    keeps_sign = isinstance(tensor.op, Reduce | Reshape | Transpose)
    keeps_sign = keeps_sign or is_function(tensor, "add", "multiply", "divide")
    return keeps_sign and depth > 0 and all(is_non_negative(each, depth - 1) for each in operands(tensor))


def folded(graph: Graph, node: Node) -> Tensor | None:
    """The node's result as a constant, if all its inputs are constants and it is small enough to store."""
    results = graph.folded(node) if all(tensor.value is not None for tensor in node.inputs) else None
    return results[0] if results else None


def has_one_use(graph: Graph, tensor: Tensor) -> bool:
    """Whether only one node reads a tensor, so that rewriting its producer repeats no work."""
    return graph.use_count(tensor) == 1


def is_too_large_to_copy(tensor: Tensor) -> bool:
    """Whether an optional rewrite should leave these weights alone, rather than hold them twice."""
    size = tensor.type.size
    return isinstance(size, int) and size * tensor.dtype.size > limits.COPIED_BYTES


def scalar(tensor: Tensor) -> Any:
    """The value of a constant that has one element, or None."""
    return tensor.value.item() if tensor.value is not None and tensor.value.size == 1 else None


def compact(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one: [[1, 2], [1, 2]] gives [1, 2]."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = array[*[slice(None)] * axis, :1]
            if not array.strides[axis] or _all_equal(array, np.broadcast_to(first, array.shape)):
                array = first
    leading = next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim)
    return array.reshape(array.shape[leading:])


def _all_equal(left: np.ndarray, right: np.ndarray) -> bool:
    return all((left[block] == right[block]).all() for block in blocks(left.shape))


def is_per_channel(array: np.ndarray | None) -> bool:
    """Whether this is a constant that varies along the last axis at most."""
    return array is not None and all(size == 1 for size in array.shape[:-1])


def channelwise_source(node: Node) -> Tensor | None:
    """The first input, if the node is elementwise and any other input is a per-channel constant or table."""
    if isinstance(node.op, Lookup):
        return node.inputs[0]
    if isinstance(node.op, Pointwise) and node.inputs[0].shape == node.output.shape:
        return node.inputs[0] if all(is_per_channel(other.value) for other in node.inputs[1:]) else None
    return None


def selected_inputs(graph: Graph, node: Node) -> Sequence[Tensor]:
    """`Selector.selects_from` for any node. The zero that a pad fills in by default is listed too."""
    op = node.op
    if isinstance(op, Pad) and op.mode == "constant" and len(node.inputs) == 1:
        return [*node.inputs, graph.constant(0, node.output.dtype)]
    return op.selects_from(node.inputs) if isinstance(op, Selector) else ()


def with_inputs(graph: Graph, node: Node, inputs: Sequence[Tensor]) -> Tensor:
    """Add a copy of the node that has these as its leading inputs."""
    with graph.adding_for(*node.origins):
        return graph.add(node.op, *inputs, *node.inputs[len(inputs) :])


def channelwise_users(graph: Graph, tensor: Tensor) -> list[Node]:
    """The chain of channelwise nodes after a tensor, for as long as each is the last one's only consumer."""
    users = []
    while has_one_use(graph, tensor) and [channelwise_source(user) for user in tensor.consumers] == [tensor]:
        users.append(tensor.consumers[0])
        tensor = users[-1].output
    return users

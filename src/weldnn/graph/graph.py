"""The graph, and the checked edits that readers, the builder and passes make to it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn import limits
from weldnn.errors import InputError, InvalidModelError
from weldnn.expr import INDEX, INT64, Dim, DType, Expr, as_dim, as_expr, cast, is_dimension, walk
from weldnn.graph.cases import is_reading, note_sizes
from weldnn.graph.evaluation import evaluate_literal, evaluate_node
from weldnn.graph.operator import BaseOperator, HostOperator, Literal
from weldnn.graph.shapes import Shape, collecting, require
from weldnn.graph.tensor import Node, Tensor, TensorType
from weldnn.runtime.background import stop_if_cancelled

# In elements. Readers need small results, such as shapes, as constants, so no budget stops their folding.
_ALWAYS_FOLDED = 256


@dataclass(frozen=True)
class State:
    """An input and an output, by name, that the runtime hides: each run feeds the output to the next."""

    input: str
    output: str
    initial: np.ndarray
    # Programs whose states have the same key share one value. By default it is the name of the input.
    key: tuple[str | int, ...] = ()
    # If another program left a value of another shape, start from `initial` and do not raise an error.
    may_restart: bool = True


class Graph:
    """Named inputs and outputs. Its nodes are those that the outputs need."""

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.states: list[State] = []
        # Conditions on free dimensions that the graph relies on, each with its message.
        self.assumptions: dict[Expr, str] = {}
        # For each data-dependent size, the host operator's result that sets it. These nodes always run first.
        self.measured: dict[Expr, Tensor] = {}
        # Told of each `replace`, so that a checker can follow a tensor through the passes.
        self.on_replace: Callable[[Tensor, Tensor], None] | None = None
        # The names of the file's nodes that new nodes stand for.
        self.origins: tuple[str, ...] = ()
        # The last answer of `live_nodes`, until an edit outdates it, and every node that it could have held.
        self._live: list[Node] | None = None
        self._added: list[Node] = []
        # How many more elements constant folding may create.
        self._folding_budget = limits.FOLDED_IN_ALL

    def input(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        require(name not in self.inputs, f"two inputs are named {name!r}")
        tensor = self.inputs[name] = Tensor(TensorType(shape, dtype), name)
        return tensor

    def constant(self, value: Any, dtype: DType | None = None, name: str = "") -> Tensor:
        array = np.asarray(value, dtype.numpy if dtype else None)
        self._folding_budget += limits.FOLDS_OF_A_CONSTANT * array.size
        return Tensor(TensorType(array.shape, DType.of(array.dtype)), name, array)

    def literal(self, sizes: Sequence[Dim], dtype: DType = INT64) -> Tensor:
        """A vector of sizes, which may be free."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, dtype)
        return self.add(Literal(TensorType((len(sizes),), dtype), tuple(cast(size, dtype) for size in sizes)))

    @contextlib.contextmanager
    def adding_for(self, *origins: str) -> Iterator[None]:
        """Nodes added inside get these `origins`, and `require` records its assumptions in this graph."""
        outer, self.origins = self.origins, tuple(dict.fromkeys(origins))
        try:
            with collecting(self.assumptions):
                yield
        finally:
            self.origins = outer

    def add(self, op: BaseOperator, *inputs: Tensor) -> Tensor:
        """Apply an operator and give its first output. Work on constants and shapes is done at once."""
        return self.add_all(op, *inputs)[0]

    def add_all(self, op: BaseOperator, *inputs: Tensor) -> list[Tensor]:
        stop_if_cancelled()
        with collecting(self.assumptions):
            has_free_sizes = any(isinstance(size, Expr) for tensor in inputs for size in tensor.shape)
            if has_free_sizes and len(inputs) > 1 and is_reading():
                inputs = tuple(op.fitted_inputs(self, inputs))
            types = op.infer(*inputs)
        node = Node(op, list(inputs), [], self.origins)
        types = types if isinstance(types, tuple) else (types,)
        node.outputs = [Tensor(kind, producer=node) for kind in types]
        note_sizes(size for kind in types for size in kind.shape)
        if inputs and op.folds_when_added and (folded := self.folded(node)):
            # A node and its outputs form a reference cycle, which must not keep the old constants alive.
            node.inputs = []
            return folded
        self._live = None
        self._added.append(node)
        for tensor in inputs:
            tensor.consumers.append(node)
        if isinstance(op, HostOperator):
            given = set(walk(*(as_expr(size) for tensor in inputs for size in tensor.shape)))
            for tensor in node.outputs:
                for size in tensor.shape:
                    if op.owns(size) and size not in given:
                        self.measured.setdefault(size, tensor)
        return list(node.outputs)

    def folded(self, node: Node) -> list[Tensor] | None:
        """The node's outputs as constants or literals, if they are known before the run and small enough."""
        if isinstance(node.op, HostOperator | Literal):
            return None
        if any(tensor.value is None and not isinstance(tensor.op, Literal) for tensor in node.inputs):
            return None
        arrays = [tensor.value for tensor in node.inputs if tensor.value is not None]
        sizes = [tensor.type.size for tensor in node.outputs]
        if len(arrays) == len(node.inputs) and all(isinstance(size, int) for size in sizes):
            count = sum(map(int, sizes))
            largest = max(limits.FOLDED_ELEMENTS, sum(array.size for array in arrays))
            if count > min(largest, max(self._folding_budget, _ALWAYS_FOLDED)):
                return None
            try:
                view = node.op.numpy_view(*arrays)
                results = evaluate_node(node, arrays) if view is None else [view]
                self._folding_budget -= count
                return [Tensor(tensor.type, value=array) for tensor, array in zip(node.outputs, results)]
            except InputError as error:
                raise InvalidModelError(str(error)) from None
            except KeyError:
                # The operator's attributes hold a free dimension.
                pass
        values = evaluate_literal(node)
        if values is None:
            return None
        kind = node.output.type
        if all(value.is_constant for value in values):
            return [self.constant(np.reshape([value.low for value in values], kind.shape), kind.dtype)]
        return [self.add(Literal(kind, values))]

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Use `new` wherever `old` was used, and drop the nodes that only `old` needed.

        `new` must not need `old`.
        """
        if old is new:
            return
        same_shape = old.rank == new.rank and all(
            a == b or isinstance(a, Expr) or isinstance(b, Expr) for a, b in zip(old.shape, new.shape)
        )
        if old.dtype is not new.dtype or not same_shape:
            raise AssertionError(f"a rewrite changed {old.type} into {new.type}")
        self._live = None
        if self.on_replace:
            self.on_replace(old, new)
        for node in old.consumers:
            node.inputs[node.inputs.index(old)] = new
        new.consumers += old.consumers
        old.consumers = []
        self.outputs = {name: new if tensor is old else tensor for name, tensor in self.outputs.items()}
        self.measured = {size: new if tensor is old else tensor for size, tensor in self.measured.items()}
        stack, origins = [old], list(new.producer.origins if new.producer else ())
        while stack:
            dead = stack.pop().producer
            if dead and not any(self.use_count(tensor) for tensor in dead.outputs):
                origins += dead.origins
                for tensor in dead.inputs:
                    tensor.consumers.remove(dead)
                stack += dead.inputs
                dead.inputs = []
        if new.producer:
            new.producer.origins = tuple(dict.fromkeys(origins))

    def use_count(self, tensor: Tensor) -> int:
        """How many nodes and outputs take this tensor. Exact after `prune`."""
        roots = (*self.outputs.values(), *self.measured.values())
        return len(tensor.consumers) + sum(root is tensor for root in roots)

    def nodes(self, urgency: Callable[[Tensor], Any] | None = None) -> list[Node]:
        """The nodes that the outputs need, each after its producers.

        Among a node's inputs, those with a higher `urgency` are computed first.
        """
        order: list[Node] = []
        seen: set[Node] = set()
        stack = [(root.producer, False) for root in [*self.measured.values(), *self.outputs.values()][::-1]]
        while stack:
            node, ready = stack.pop()
            if node is not None and ready:
                order.append(node)
            elif node is not None and node not in seen:
                seen.add(node)
                stack.append((node, True))
                inputs = sorted(node.inputs, key=urgency, reverse=True) if urgency else node.inputs
                stack += [(tensor.producer, False) for tensor in inputs[::-1] if tensor.producer]
        return order

    def prune(self) -> list[Node]:
        """Forget consumers that no output needs, and give `nodes()`."""
        nodes = self.nodes()
        for tensor in [*self.inputs.values(), *[t for node in nodes for t in node.inputs + node.outputs]]:
            tensor.consumers = []
        for node in nodes:
            for tensor in node.inputs:
                tensor.consumers.append(node)
        return nodes

    def live_nodes(self, refresh: bool = False) -> list[Node]:
        """`prune()` for the passes: it also empties the dead nodes, which frees their constants.

        The answer is kept until `add` or `replace`. After any other edit, call this with `refresh`.
        """
        if self._live is None or refresh:
            self._live = self.prune()
            for node in set(self._added).difference(self._live):
                node.inputs = []
            self._added = list(self._live)
        return self._live

    def __str__(self) -> str:
        labels: dict[Tensor, str] = {}

        def label(tensor: Tensor) -> str:
            if tensor.value is not None:
                return str(tensor.value.item()) if tensor.value.size == 1 else f"constant {tensor.type}"
            return labels.setdefault(tensor, f"%{len(labels)}")

        lines = [f"{label(tensor)}: {tensor.type} = input {name!r}" for name, tensor in self.inputs.items()]
        for node in self.nodes():
            results = ", ".join(f"{label(tensor)}: {tensor.type}" for tensor in node.outputs)
            lines.append(f"{results} = {node.op} of {', '.join(map(label, node.inputs))}")
        lines += [f"output {name!r} = {label(tensor)}" for name, tensor in self.outputs.items()]
        return "\n".join(lines)


def known_sizes(tensor: Tensor) -> list[Dim] | None:
    """The elements of an integer tensor, if they are integer arithmetic on constants and free dimensions."""
    if tensor.value is not None:
        return [int(value) for value in tensor.value.flat]
    if isinstance(tensor.op, Literal):
        sizes = [cast(value, INDEX) for value in tensor.op.values]
        return list(map(as_dim, sizes)) if all(map(is_dimension, sizes)) else None
    return None

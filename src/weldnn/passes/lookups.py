"""Turns elementwise work on one quantised tensor and scalars into one table lookup."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import BOOL, DType, Expr, cast, constant, placeholder, variable, walk
from weldnn.expr.evaluate import Evaluator
from weldnn.expr.functions import EXPANSIONS
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.elementwise import Elementwise, Pointwise
from weldnn.ops.fixed_point import FixedPointRequantize
from weldnn.ops.integer import FlipSign
from weldnn.ops.quantization import Lookup, Requantize
from weldnn.passes.rewriting import scalar

# The primitives whose last bits differ between devices.
_INEXACT = {*EXPANSIONS, "divide", "sqrt", "multiply_add"} - {"round", "floor", "round_to_integer"}


@dataclass(frozen=True)
class _Chain:
    """A tensor as a function of `source` alone. `cost` counts its nodes, but not a flip or a clamp."""

    source: Tensor
    cost: int


def tabulate(graph: Graph) -> None:
    nodes = graph.prune()
    chains: dict[Tensor, _Chain] = {}
    for node in nodes:
        if chain := _extended(node, chains):
            chains[node.output] = chain
    needed = {
        *graph.outputs.values(),
        *(t for node in nodes if node.output not in chains for t in node.inputs),
    }
    tables = _Tables(chains, nodes)
    for node in reversed(nodes):
        tensor = node.output
        if tensor not in chains or tensor not in needed:
            continue
        if tables.is_worthwhile(tensor):
            with graph.adding_for(*node.origins):
                graph.replace(tensor, _looked_up(graph, chains[tensor].source, tables.entries(tensor)))
        else:
            needed.update(node.inputs)


def _extended(node: Node, chains: dict[Tensor, _Chain]) -> _Chain | None:
    data = dict.fromkeys(tensor for tensor in node.inputs if scalar(tensor) is None)
    if not isinstance(node.op, Pointwise) or not data:
        return None
    parents = [chains.get(tensor) or _Chain(tensor, 0) for tensor in data]
    source = parents[0].source
    if any(parent.source is not source for parent in parents) or source.shape != node.output.shape:
        return None
    if not source.dtype.is_integer or source.dtype.size > 2:
        return None
    op = node.op
    is_trivial = isinstance(op, FlipSign) or (isinstance(op, Elementwise) and op.function == "clip")
    is_cheap = isinstance(op, Requantize | FixedPointRequantize) or (
        isinstance(op, Elementwise) and node.output.dtype.size == 1
    )
    return _Chain(
        source, max(parent.cost for parent in parents) + (0 if is_trivial else 1 if is_cheap else 2)
    )


class _Tables:
    """Evaluates each chain for every value of its source."""

    def __init__(self, chains: dict[Tensor, _Chain], nodes: list[Node]) -> None:
        self.chains = chains
        self.start = functools.cache(self._start)
        self.values: dict[Tensor, Expr] = {}
        self.inexact: set[Tensor] = set()
        for node in nodes:
            if node.output in chains:
                self._add(node)

    @staticmethod
    def _start(dtype: DType) -> tuple[Expr, Evaluator]:
        position = variable(2**dtype.bits)
        return cast(position + dtype.low, dtype), Evaluator(lambda storage: storage.value).spanning(
            [position]
        )

    def _add(self, node: Node) -> None:
        first, evaluator = self.start(self.chains[node.output].source.dtype)
        inputs = [
            self.values.get(tensor, first)
            if scalar(tensor) is None
            else constant(scalar(tensor), tensor.dtype)
            for tensor in node.inputs
        ]
        assert isinstance(node.op, Pointwise)
        value = node.op.formula(*(cast(value, value.dtype.computed) for value in inputs))
        value = self.values[node.output] = cast(value, node.output.dtype)
        if not self.inexact.isdisjoint(node.inputs) or _is_inexact(node):
            self.inexact.add(node.output)
        # The evaluator remembers, so going node by node keeps its recursion shallow.
        evaluator(value)

    def is_worthwhile(self, tensor: Tensor) -> bool:
        """Bytes from bytes are looked up for speed; anything else only so that every device gives the same."""
        chain = self.chains[tensor]
        if tensor.dtype.size == chain.source.dtype.size == 1 and tensor.dtype is not BOOL:
            return chain.cost > 1
        return tensor in self.inexact and (chain.source.dtype.size == 1 or tensor.dtype.is_integer)

    def entries(self, tensor: Tensor) -> np.ndarray:
        dtype = self.chains[tensor].source.dtype
        return np.array(np.broadcast_to(self.start(dtype)[1](self.values[tensor]), 2**dtype.bits))


def _is_inexact(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and _uses_inexact(
        node.op, tuple(t.dtype.computed for t in node.inputs)
    )


@functools.lru_cache(maxsize=256)
def _uses_inexact(op: Elementwise, dtypes: tuple[DType, ...]) -> bool:
    return any(part.op in _INEXACT for part in walk(op.formula(*map(placeholder, dtypes))))


def _looked_up(graph: Graph, source: Tensor, entries: Any) -> Tensor:
    """The lookup, unless the table only flips the sign and clamps."""
    if entries.dtype.kind in "iu" and entries.itemsize == source.dtype.size == 1:
        dtype = DType.of(entries.dtype)
        low, high = int(entries[0]), int(entries[-1])
        if np.array_equal(entries, np.arange(dtype.low, dtype.high + 1).clip(low, high)):
            result = source if source.dtype is dtype else graph.add(FlipSign(), source)
            is_whole = (low, high) == (dtype.low, dtype.high)
            return result if is_whole else graph.add(Elementwise("clip", (low, high)), result)
    return graph.add(Lookup(), source, graph.constant(entries))

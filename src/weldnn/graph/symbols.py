"""The free dimensions that sizes, nodes and graphs use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from weldnn.expr import DType, Expr, symbols_of, walk
from weldnn.graph.graph import Graph
from weldnn.graph.tensor import Node


def symbols_in(value: Any) -> list[Expr]:
    """The symbols in a size, a shape, an operator, a subgraph or a list of these, each once."""
    return symbols_of(*_expressions(value))


def node_symbols(nodes: Iterable[Node]) -> list[Expr]:
    return symbols_in(
        [(node.op, [tensor.shape for tensor in (*node.inputs, *node.outputs)]) for node in nodes]
    )


def node_types(node: Node) -> set[DType]:
    """The types of a node's tensors, and those of the size arithmetic in its operator."""
    tensors = (*node.inputs, *node.outputs)
    return {each.dtype for each in tensors} | {part.dtype for part in walk(*_expressions(node.op))}


def _expressions(value: Any) -> Iterator[Expr]:
    if isinstance(value, Expr):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            if not isinstance(part, int | float):
                yield from _expressions(part)
    elif isinstance(value, Graph):
        yield from node_symbols(value.nodes())
        yield from _expressions([*value.assumptions, *(tensor.shape for tensor in value.inputs.values())])
    elif dataclasses.is_dataclass(value):
        yield from _expressions([getattr(value, field.name) for field in dataclasses.fields(value)])

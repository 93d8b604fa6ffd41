"""The free dimensions that nodes use, and copies of graphs with or without them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from weldnn.errors import NeedsStaticShapes
from weldnn.expr import INDEX, Dim, DType, Expr, as_dim, as_expr, constant, transform, walk
from weldnn.graph import Graph, Node, Tensor, require
from weldnn.module.formulas import FUNCTIONS, Formulas, Term


def symbols_in(value: Any) -> list[Expr]:
    """The symbols in a size, a shape, an operator, a subgraph or a list of these, each once."""
    return [part for part in walk(*_expressions(value)) if part.op == "symbol"]


def node_symbols(nodes: Iterable[Node]) -> list[Expr]:
    return symbols_in(
        [(node.op, [tensor.shape for tensor in (*node.inputs, *node.outputs)]) for node in nodes]
    )


def node_types(node: Node) -> set[DType]:
    """The types of a node's tensors, and those of the size arithmetic in its operator."""
    return {each.dtype for each in (*node.inputs, *node.outputs)} | {
        part.dtype for part in walk(*_expressions(node.op))
    }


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


def pinned_copy(graph: Graph, sizes: Mapping[Expr, int]) -> Graph:
    """A copy that shares only the arrays of constants, in which these symbols have become numbers."""

    def pin(value: Any) -> Any:
        if isinstance(value, Graph):
            return pinned_copy(value, sizes)
        return transform(value, lambda part: constant(sizes[part]) if part in sizes else part)

    copy = Graph()
    copy.states = list(graph.states)
    with copy.adding_for():
        for condition, message in graph.assumptions.items():
            require(pin(condition), message)
    tensors = {
        tensor: copy.input(name, _mapped(tensor.shape, pin), tensor.dtype)
        for name, tensor in graph.inputs.items()
    }

    def find(tensor: Tensor) -> Tensor:
        if tensor not in tensors:
            tensors[tensor] = copy.constant(tensor.value, name=tensor.name)
        return tensors[tensor]

    for node in graph.nodes():
        with copy.adding_for(*node.origins):
            op = _mapped(node.op, pin)
            tensors.update(zip(node.outputs, copy.add_all(op, *map(find, node.inputs))))
    copy.outputs = {name: find(tensor) for name, tensor in graph.outputs.items()}
    return copy


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A shape or an operator with each expression and subgraph in it changed."""
    if isinstance(value, Expr | Graph):
        result = change(value)
        return as_dim(result) if isinstance(result, Expr) and result.dtype is INDEX else result
    if type(value) is tuple:
        return tuple(_mapped(part, change) for part in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: _mapped(getattr(value, field.name), change) for field in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **fields)
    return value


def formulas_of(values: Sequence[Dim], symbols: Sequence[Expr] | None = None) -> Formulas:
    """Sizes and conditions as the runtime evaluates them, from these symbols or else from their own."""
    roots = [as_expr(value) for value in values]
    symbols = symbols_in(roots) if symbols is None else symbols
    places = {symbol: place for place, symbol in enumerate(symbols)}
    terms = []
    for node in walk(*roots):
        if node in places:
            continue
        arguments = tuple(places[arg] for arg in node.args)
        if node.op == "constant":
            terms.append(Term("sum", (), (), int(node.low)))
        elif node.op == "sum":
            terms.append(Term("sum", arguments, node.data[1], node.data[0]))
        elif node.op in FUNCTIONS:
            terms.append(Term(node.op, arguments))
        else:
            raise NeedsStaticShapes(f"{node} is not integer arithmetic on free dimensions")
        places[node] = len(places)
    return Formulas([symbol.data.name for symbol in symbols], terms, [places[root] for root in roots])

"""Conditions and formulas on free dimensions, and copies of graphs without them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weldnn import limits
from weldnn.errors import NeedsStaticShapes
from weldnn.expr import BOOL, INDEX, Dim, Expr, as_dim, as_expr, transform, walk
from weldnn.graph import Graph, Tensor, require
from weldnn.graph.symbols import symbols_in
from weldnn.module.formulas import FUNCTIONS, Formulas, Term


class Conditions:
    """Conditions on free dimensions, each with its message, that wait until their sizes are known."""

    def __init__(self, messages: Mapping[Expr, str]) -> None:
        self._waiting = [(test, text, set(symbols_in(test))) for test, text in messages.items()]

    @staticmethod
    def of(graph: Graph) -> Conditions:
        """The graph's assumptions, and the limit on each tensor of free size."""
        tensors = (*graph.inputs.values(), *(tensor for node in graph.nodes() for tensor in node.outputs))
        too_large = f"a tensor would be over the limit of {limits.TENSOR_ELEMENTS} elements"
        sizes = dict.fromkeys(tensor.type.size for tensor in tensors)
        fits = {as_expr(size <= limits.TENSOR_ELEMENTS, BOOL): too_large for size in sizes}
        return Conditions({test: text for test, text in (graph.assumptions | fits).items() if test.args})

    def take(self, known: set[Expr]) -> dict[Expr, str]:
        """Remove and give those that these free dimensions decide."""
        decided = {test: message for test, message, symbols in self._waiting if symbols <= known}
        self._waiting = [condition for condition in self._waiting if condition[0] not in decided]
        return decided


def pinned_copy(graph: Graph, sizes: Mapping[Expr, Dim]) -> Graph:
    """A copy that shares only the arrays of constants, in which these symbols have become other sizes."""

    def pin(value: Any) -> Any:
        if isinstance(value, Graph):
            return pinned_copy(value, sizes)
        return transform(value, lambda part: as_expr(sizes.get(part, part)))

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
            raise NeedsStaticShapes(f"{node} is not integer arithmetic on free dimensions", node)
        places[node] = len(places)
    return Formulas([symbol.data.name for symbol in symbols], terms, [places[root] for root in roots])

"""Builds the graph of a branch or of a loop's body, which shares no tensor with the graph around it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from weldnn.expr import DType, Expr, as_expr, walk
from weldnn.formats.onnx.values import Composite, PartialShape, mapped
from weldnn.graph import Graph, Literal, Tensor
from weldnn.graph.copying import is_known
from weldnn.ops.control import data_size, new_size_name
from weldnn.ops.elementwise import Pointwise
from weldnn.ops.movement import Reshape

if TYPE_CHECKING:
    from weldnn.formats.onnx.scope import OnnxScope

# A tensor of so few elements, made in so few steps, costs less to compute in vain than a branch does.
_CHEAP_ELEMENTS = 16
_CHEAP_STEPS = 8


def is_tiny(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape) and int(tensor.type.size) <= _CHEAP_ELEMENTS


class Subgraph:
    """`scope` sees every name of the scope around it, and captures a value when a node first uses it.

    `known` has the bools of the outer graph whose value is certain in here, such as a branch's own condition.
    """

    def __init__(self, outer: OnnxScope, known: Mapping[Tensor, bool] | None = None) -> None:
        self.graph, self.outer = Graph(), outer
        self.scope = dataclasses.replace(outer, graph=self.graph, names=ChainMap({}, _OuterNames(self)))
        self._inner = {tensor: self.graph.constant(value) for tensor, value in (known or {}).items()}
        # The other way round: for a tensor of this graph, an equal one of the outer graph.
        self._outer: dict[Tensor, Tensor] = {}
        self._varying_sizes: set[Expr] = set()

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Inside, `require` makes demands that hold only when this subgraph runs."""
        return self.graph.adding_for(*self.outer.graph.origins)

    def parameter(self, shape: PartialShape, dtype: DType) -> Tensor:
        """A new input. A size of None may differ from call to call."""
        sizes = tuple(data_size(new_size_name()) if size is None else size for size in shape)
        self._varying_sizes.update(as_expr(size) for size, given in zip(sizes, shape) if given is None)
        return self.graph.input(f"input {len(self.graph.inputs)}", sizes, dtype)

    @property
    def local_sizes(self) -> set[Expr]:
        """The free dimensions that exist only in here."""
        return self._varying_sizes.union(self.graph.measured)

    def captured(self, value: Any) -> Any:
        """A value of the outer graph, for use in here."""
        return mapped(value, self._capture) if isinstance(value, Tensor | Composite) else value

    def _capture(self, tensor: Tensor) -> Tensor:
        if tensor not in self._inner:
            if tensor.value is not None:
                inner = self.graph.constant(tensor.value)
            else:
                inner = (
                    self.graph.add(tensor.op)
                    if is_known(tensor)
                    else self.parameter(tensor.shape, tensor.dtype)
                )
            self._inner[tensor], self._outer[inner] = inner, tensor
        return self._inner[tensor]

    def lifted(self, tensor: Tensor, steps: int = _CHEAP_STEPS) -> Tensor | None:
        """An equal tensor of the outer graph, if there is one, or if making it is cheap and cannot fail."""
        if tensor in self._outer:
            return self._outer[tensor]
        if tensor.value is not None:
            return tensor
        if isinstance(tensor.op, Literal):
            if not self.local_sizes.isdisjoint(walk(*tensor.op.values)):
                return None
        elif not (steps and isinstance(tensor.op, Pointwise | Reshape)):
            return None
        assert tensor.producer is not None
        sources = []
        for source in tensor.producer.inputs:
            if not is_tiny(source) or not (lifted := self.lifted(source, steps - 1)):
                return None
            sources.append(lifted)
        return self._outer.setdefault(tensor, self.outer.graph.add(tensor.op, *sources))

    def give(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Set the outputs, and tell which tensors of the outer graph they need at run time."""
        self.graph.outputs = {f"output {place}": tensor for place, tensor in enumerate(results)}
        used = {*results, *(tensor for node in self.graph.nodes() for tensor in node.inputs)}
        return [outer for outer, inner in self._inner.items() if inner in used and not is_known(inner)]

    def finish(self, parameters: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        """Set the inputs: these of its own, and then one for each of the outer graph's `operands`."""
        inputs = [*parameters, *map(self._capture, operands)]
        self.graph.inputs = {f"input {place}": tensor for place, tensor in enumerate(inputs)}


class _OuterNames(dict[str, Any]):
    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph

    def __contains__(self, name: object) -> bool:
        return name in self._subgraph.outer.names

    def __missing__(self, name: str) -> Any:
        return self._subgraph.captured(self._subgraph.outer.value(name))

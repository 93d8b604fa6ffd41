"""Tensors whose values decide the form of the graph, such as the shape of a reshape or the axes of a sum.

An element of such a tensor is one of these, the first that it can be:

- a constant, or integer arithmetic on free dimensions;
- integer arithmetic on small inputs of the model, whose elements then become free dimensions too;
- for a size, a number from data, which is measured at each run;
- for any other setting, a function of small inputs. The reader then raises `NeedsInputValue`, and the runtime
  compiles for each value that it meets.
"""

from __future__ import annotations

import numpy as np

from weldnn import limits
from weldnn.errors import NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import BOOL, INDEX, Dim, Expr, as_dim, as_expr, cast, is_dimension, placeholder, substitute
from weldnn.graph import (
    Graph,
    HostOperator,
    Literal,
    Node,
    Operator,
    Tensor,
    can_decide,
    cases,
    decide,
    require,
)
from weldnn.ops.control import ControlFlow, Measure
from weldnn.ops.quantization import Dequantize

# Enough for the widths of a pad. A larger tensor is data, and compiling for each value would never end.
_MOST_ELEMENTS = 2 * limits.RANK


def known_value(tensor: Tensor) -> np.ndarray | None:
    """The value of a constant, or of a dequantised one."""
    if tensor.producer and isinstance(tensor.op, Dequantize) and (folded := Graph().folded(tensor.producer)):
        return folded[0].value
    return tensor.value


def _is_small(tensor: Tensor) -> bool:
    size = tensor.type.size
    return isinstance(size, int) and size <= _MOST_ELEMENTS


def _is_known(tensor: Tensor) -> bool:
    return tensor.value is not None or isinstance(tensor.op, Literal)


def _is_shape_arithmetic(tensor: Tensor) -> bool:
    return _is_known(tensor) or (_is_small(tensor) and not tensor.dtype.is_float)


class ShapeInputs:
    """Follows the settings of one model's nodes back to where they come from."""

    def __init__(self, decides_flags: bool = False) -> None:
        self._decides_flags = decides_flags
        self._inputs: set[Tensor] = set()
        # For a small tensor, a constant or a `Literal` with the same elements. Unknown ones are placeholders.
        self._traced: dict[Tensor, Tensor] = {}
        # For a placeholder that stands for an element of a small input: its name, and the element's offset.
        self._input_elements: dict[Expr, tuple[str, int]] = {}
        self._measured: dict[tuple[Graph, Expr, int], Dim] = {}

    def add(self, model_input: Tensor) -> Tensor:
        if _is_small(model_input):
            self._inputs.add(model_input)
        return model_input

    def ask_for(self, tensor: Tensor) -> None:
        """Raise `NeedsInputValue` if small inputs alone decide the tensor."""
        found, seen, stack = [], {tensor}, [tensor]
        while stack:
            tensor = stack.pop()
            # Host operators are not folded, but a branch or a loop is inlined once its condition is known.
            if isinstance(tensor.op, HostOperator) and not isinstance(tensor.op, ControlFlow):
                return
            if tensor.producer:
                stack += [source for source in tensor.producer.inputs if source not in seen]
                seen.update(tensor.producer.inputs)
            elif tensor.value is None:
                if tensor not in self._inputs:
                    return
                found.append(tensor)
        if found:
            raise NeedsInputValue(found[0].name)

    def value(self, tensor: Tensor) -> np.ndarray:
        """The value of a tensor that the graph cannot be built without."""
        if (value := known_value(tensor)) is not None:
            return value
        self.ask_for(tensor)
        if isinstance(tensor.op, Literal):
            raise NeedsStaticShapes("a setting depends on free dimensions", *tensor.op.values)
        if not isinstance(tensor.type.size, int):
            raise NeedsStaticShapes("a setting has a free length", tensor.type.size)
        raise UnsupportedModelError("a setting that is computed from data")

    def sizes(self, graph: Graph, tensor: Tensor, minimum: int) -> tuple[Dim, ...]:
        """The elements of an integer tensor. One from data must be at least `minimum`."""
        if tensor.value is not None:
            return tuple(map(int, tensor.value.flat))
        count = int(tensor.type.size)
        require(count <= _MOST_ELEMENTS or _is_known(tensor), f"a tensor of {tensor.type} is used as a shape")
        sizes = []
        for position, element in enumerate(self._elements(tensor)):
            if not is_dimension(size := cast(element, INDEX)):
                least = max(minimum, min(element.low, 0))
                if (graph, element, least) not in self._measured:
                    measured = graph.add(Measure(position, -least), tensor).shape[1]
                    self._measured[graph, element, least] = measured + least
                size = as_expr(self._measured[graph, element, least])
            sizes.append(as_dim(size))
        return tuple(sizes)

    def truth(self, condition: Tensor) -> bool | None:
        """Whether a branch is taken in the case at hand, or None if each run must find out."""
        require(condition.type.size == 1, f"the condition is {condition.type}, wanted one bool")
        (element,) = self._elements(condition)
        element = cast(element, BOOL)
        if not can_decide(element):
            return None
        # A flag among the inputs, such as whether a decoder has a past yet, changes from run to run.
        is_flag = any(part.dtype is BOOL for part in self._traced_elements(condition)[0].variables)
        if is_flag and not element.is_constant:
            # The first run is usually the one without a past.
            return decide(element, usual=False) if self._decides_flags else None
        return decide(element)

    def _elements(self, tensor: Tensor) -> list[Expr]:
        """Each element, with free dimensions in place of the small inputs if nothing else decides it."""
        return [
            substitute(element, {part: self._as_dimension(part) for part in self._sorted(element.variables)})
            if element.variables <= self._input_elements.keys()
            else element
            for element in self._traced_elements(tensor)
        ]

    def _sorted(self, parts: frozenset[Expr]) -> list[Expr]:
        return sorted(parts, key=self._input_elements.__getitem__)

    def _as_dimension(self, part: Expr) -> Expr:
        return cast(as_expr(cases.input_element(*self._input_elements[part])), part.dtype)

    def _traced_elements(self, tensor: Tensor) -> list[Expr]:
        stack = [tensor]
        while stack:
            node = None if _is_known(stack[-1]) or stack[-1] in self._traced else stack[-1].producer
            if node and not (isinstance(node.op, Operator) and all(map(_is_shape_arithmetic, node.inputs))):
                node = None
            if node and (waiting := [source for source in node.inputs if source not in self._traced]):
                stack += waiting
            elif (current := stack.pop()) not in self._traced:
                self._traced[current] = self._trace(current, node)
        result = self._traced[tensor]
        if result.value is None:
            return list(result.op.values)
        return [as_expr(value, result.dtype) for value in result.value.ravel().tolist()]

    def _trace(self, tensor: Tensor, node: Node | None) -> Tensor:
        """Fold the node as if its inputs were known. Failing that, the tensor is a new unknown."""
        if _is_known(tensor):
            return tensor
        scratch = Graph()
        if node and (
            folded := scratch.folded(Node(node.op, [*map(self._traced.__getitem__, node.inputs)], [tensor]))
        ):
            return folded[0]
        elements = tuple(placeholder(tensor.dtype) for _ in range(int(tensor.type.size)))
        if tensor in self._inputs:
            self._input_elements |= {each: (tensor.name, position) for position, each in enumerate(elements)}
        return scratch.add(Literal(tensor.type, elements)) if elements else scratch.constant([], tensor.dtype)

"""Tensors whose values decide the form of the graph, such as the shape of a reshape or the axes of a sum.

Such a value is known while reading, or it depends only on small inputs of the model. Then the reader raises
`NeedsInputValue`, and the runtime compiles for each value that it meets. Any other size is measured on the
host at each run.
"""

from __future__ import annotations

import numpy as np

from weldnn import limits
from weldnn.errors import NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import Dim
from weldnn.graph import Graph, HostOperator, Literal, Tensor, known_sizes, require
from weldnn.ops.control import ControlFlow, sizes_from_data
from weldnn.ops.movement import Concat, Reshape
from weldnn.ops.quantization import Dequantize

# Enough for the widths of a pad. A larger input is data, and compiling for each value would never end.
_LARGEST_INPUT_ELEMENTS = 2 * limits.RANK
# A few concats of a tensor with itself could otherwise ask for millions.
_MOST_COMPUTED_SIZES = 1024


def known_value(tensor: Tensor) -> np.ndarray | None:
    """The value of a constant, or of a dequantised one."""
    if tensor.producer and isinstance(tensor.op, Dequantize) and (folded := Graph().folded(tensor.producer)):
        return folded[0].value
    return tensor.value


class ShapeInputs:
    """The inputs of one model that are small enough to compile for each of their values."""

    def __init__(self) -> None:
        self._inputs: set[Tensor] = set()

    def add(self, model_input: Tensor) -> Tensor:
        size = model_input.type.size
        if isinstance(size, int) and size <= _LARGEST_INPUT_ELEMENTS:
            self._inputs.add(model_input)
        return model_input

    def ask_for(self, tensor: Tensor, is_required: bool = False) -> None:
        """Raise `NeedsInputValue` if these inputs alone decide the tensor.

        Unless the value `is_required`, measuring is cheaper than asking for a float, which seldom repeats, or
        than unrolling a loop for each trip count.
        """
        found, seen, stack = [], {tensor}, [tensor]
        while stack:
            tensor = stack.pop()
            # Host operators are not folded, but a branch or a loop is inlined once its condition is known.
            if isinstance(tensor.op, HostOperator) and not (
                is_required and isinstance(tensor.op, ControlFlow)
            ):
                return
            if tensor.producer:
                stack += [source for source in tensor.producer.inputs if source not in seen]
                seen.update(tensor.producer.inputs)
            elif tensor.value is None:
                if tensor not in self._inputs or (tensor.dtype.is_float and not is_required):
                    return
                found.append(tensor)
        if found:
            raise NeedsInputValue(found[0].name)

    def value(self, tensor: Tensor) -> np.ndarray:
        """The value of a tensor that the graph cannot be built without."""
        if (value := known_value(tensor)) is not None:
            return value
        self.ask_for(tensor, is_required=True)
        if isinstance(tensor.op, Literal) or not isinstance(tensor.type.size, int):
            raise NeedsStaticShapes("a setting depends on free dimensions")
        raise UnsupportedModelError("a setting that is computed from data")

    def sizes(self, graph: Graph, tensor: Tensor, minimum: int) -> tuple[Dim, ...]:
        """The elements of an integer tensor. One that is measured is a free size of at least `minimum`."""
        if (known := known_sizes(tensor)) is not None:
            return tuple(known)
        # Exporters concatenate computed sizes with constant ones, such as a -1, which must stay constant.
        parts, found = [tensor], list[Dim]()
        while parts:
            part = parts.pop()
            if part.type.size == 0:
                continue
            if part.producer and (isinstance(part.op, Reshape) or part.op == Concat(0)):
                parts += reversed(part.producer.inputs)
            else:
                self.ask_for(part)
                found += sizes_from_data(graph, part, minimum)
                require(len(found) <= _MOST_COMPUTED_SIZES, f"a tensor of {tensor.type} is used as a shape")
        return tuple(found)

"""Values that decide a graph's form: found while reading, asked of the caller, or measured at run time."""

from __future__ import annotations

import numpy as np

from weldnn.errors import NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import Dim
from weldnn.graph import Graph, HostOperator, Literal, Tensor, known_sizes
from weldnn.ops.control import sizes_from_data
from weldnn.ops.movement import Concat, Reshape
from weldnn.ops.quantization import Dequantize

# A larger input is data: compiling for each of its values would never end.
_LARGEST_SETTING = 16


def stored_value(tensor: Tensor) -> np.ndarray | None:
    """The value of a constant, quantised or not."""
    if tensor.producer and isinstance(tensor.op, Dequantize) and (folded := Graph().folded(tensor.producer)):
        return folded[0].value
    return tensor.value


def _settings(root: Graph, tensor: Tensor) -> list[Tensor] | None:
    """The small inputs of the model that a tensor is computed from, or None if data has a part in it."""
    found, seen, stack = [], {tensor}, [tensor]
    while stack:
        tensor = stack.pop()
        if isinstance(tensor.op, HostOperator):
            return None
        if tensor.producer:
            stack += [source for source in tensor.producer.inputs if source not in seen]
            seen.update(tensor.producer.inputs)
        elif tensor.value is None:
            size = tensor.type.size
            if (
                root.inputs.get(tensor.name) is not tensor
                or not isinstance(size, int)
                or size > _LARGEST_SETTING
            ):
                return None
            found.append(tensor)
    return found


def ask_for_settings(root: Graph, tensor: Tensor) -> None:
    """Have the model compiled for each value of its small integer inputs, if these alone decide the tensor."""
    settings = _settings(root, tensor)
    if settings and not any(setting.dtype.is_float for setting in settings):
        raise NeedsInputValue(settings[0].name)


def needed_value(root: Graph, tensor: Tensor) -> np.ndarray:
    """The value of a tensor that the graph cannot be built without."""
    value = stored_value(tensor)
    if value is not None:
        return value
    settings = _settings(root, tensor)
    if settings:
        raise NeedsInputValue(settings[0].name)
    if isinstance(tensor.op, Literal):
        raise NeedsStaticShapes("a setting depends on free dimensions")
    raise UnsupportedModelError("a setting that is computed from data")


def sizes(root: Graph, graph: Graph, tensor: Tensor, minimum: int) -> list[Dim]:
    known = known_sizes(tensor)
    if known is not None:
        return known
    # Part by part, so that a shape keeps what is known of it, such as a -1 beside a size from the data.
    parts, found = [tensor], []
    while parts:
        part = parts.pop()
        if part.producer and part.rank <= 1 and isinstance(part.op, Concat | Reshape):
            parts += reversed(part.producer.inputs)
        elif part.type.size != 0:
            ask_for_settings(root, part)
            found += sizes_from_data(graph, part, minimum)
    return found

"""Values that decide a graph's form: found while reading, asked of the caller, or measured at run time."""

from __future__ import annotations

import numpy as np

from weldnn.errors import NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import FLOAT32, INDEX, Dim, Expr, cast, constant, select, transform
from weldnn.expr.arithmetic import binary
from weldnn.graph import Graph, HostOperator, Literal, Tensor, known_sizes
from weldnn.ops.control import sizes_from_data
from weldnn.ops.movement import Concat, Reshape
from weldnn.ops.quantization import Dequantize

# A larger input is data: compiling for each of its values would never end.
_LARGEST_SETTING = 16
# Float arithmetic on sizes is short, and its constants have few bits.
_DEEPEST_RATIO = 12
_FINEST_RATIO = 64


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
    """Ask for the values of the model's small integer inputs, if these alone decide the tensor."""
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
    if isinstance(tensor.op, Literal) or not isinstance(tensor.type.size, int):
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


def whole_sizes(graph: Graph, tensor: Tensor) -> Tensor:
    """Sizes that were computed in floats and cast back, as integer arithmetic where that is the same."""
    if not isinstance(tensor.op, Literal) or not tensor.dtype.is_integer:
        return tensor
    values = tuple(transform(value, _without_floats) for value in tensor.op.values)
    return graph.add(Literal(tensor.type, values))


def _without_floats(value: Expr) -> Expr:
    if value.op == "cast" and value.dtype.is_integer and (ratio := _ratio(value.args[0], _DEEPEST_RATIO)):
        numerator, denominator = ratio
        return cast(
            select(numerator < 0, -(-numerator // denominator), numerator // denominator), value.dtype
        )
    return value


def _ratio(value: Expr, depth: int) -> tuple[Expr, int] | None:
    """A float32 as an index over a positive number, if no rounding could have moved it past an integer."""
    if value.dtype is not FLOAT32 or not depth:
        return None
    if value.is_constant:
        numerator, denominator = value.low.as_integer_ratio() if abs(value.low) < 2**40 else (0, 0)
        return (constant(numerator), denominator) if 0 < denominator <= _FINEST_RATIO else None
    if value.op == "cast":
        return None if value.args[0].dtype.is_float else (cast(value.args[0], INDEX), 1)
    parts = [part for part in (_ratio(arg, depth - 1) for arg in value.args) if part]
    if len(parts) != len(value.args):
        return None
    (left, left_unit), (right, right_unit) = parts[0], parts[-1]
    if value.op == "floor":
        return left // left_unit, 1
    # A quotient by anything but a power of two was rounded, which further sums and products could show.
    is_exact = (left_unit * right_unit).bit_count() == 1 or (value.op == "multiply" and right == -right_unit)
    if value.op in ("minimum", "maximum") or (value.op in ("add", "subtract") and is_exact):
        return binary(value.op, left * right_unit, right * left_unit), left_unit * right_unit
    if value.op == "multiply" and is_exact:
        return left * right, left_unit * right_unit
    if value.op == "divide" and is_exact and right.is_constant and right.low > 0:
        return left * right_unit, left_unit * right.low
    return None

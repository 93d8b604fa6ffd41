"""Arithmetic on free dimensions, as ONNX nodes on the shapes of tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from weldnn.exporter.writer import Inexpressible, Writer, writes
from weldnn.expr import BOOL, INT64, Dim, Expr, as_dim, walk
from weldnn.graph import Literal, Node
from weldnn.ops.control import Measure

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "product": "Mul",
    "divide": "Div",
    "modulo": "Mod",
    "minimum": "Min",
    "maximum": "Max",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "and": "And",
    "or": "Or",
    "xor": "Xor",
}
_FUNCTIONS = {"select": "Where", "guard": "Where", "floor": "Floor", "sqrt": "Sqrt", "absolute": "Abs"}


def vector(writer: Writer, sizes: Sequence[Dim]) -> str:
    """An int64 vector of sizes, which may be free."""
    parts = []
    for is_fixed, run in itertools.groupby(map(as_dim, sizes), lambda size: isinstance(size, int)):
        group = list(run)
        parts += [writer.constant(group)] if is_fixed else [_element(writer, size) for size in group]
    return _joined(writer, parts) if parts else writer.constant([])


def _joined(writer: Writer, parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else writer.emit("Concat", *parts, axis=0)


def _element(writer: Writer, value: Dim) -> str:
    """A vector of one element."""
    assert isinstance(value, Expr)
    for part in walk(value):
        if part not in writer.sizes:
            writer.sizes[part] = _operation(writer, part, [writer.sizes[arg] for arg in part.args])
    return writer.sizes[value]


def _operation(writer: Writer, value: Expr, args: list[str]) -> str:
    op = value.op
    if op == "constant":
        return writer.constant([value.low], value.dtype.numpy)
    if op == "symbol":
        if value not in writer.size_sources:
            raise Inexpressible(f"no tensor's shape gives the size {str(value)!r}")
        name, axis = writer.size_sources[value]
        return writer.emit("Shape", name, start=axis, end=axis + 1)
    if op == "sum":
        offset, factors = value.data
        terms = [
            term if factor == 1 else writer.emit("Mul", term, writer.constant([factor]))
            for term, factor in zip(args, factors)
        ]
        op, args = "add", [*terms, writer.constant([offset])] if offset else terms
    if op == "floor_divide" and not value.dtype.is_float:
        # ONNX's quotient is rounded towards zero, but its remainder has the sign of the divisor.
        if min(arg.low for arg in value.args) < 0:
            args[0] = writer.emit("Sub", args[0], writer.emit("Mod", *args))
        op = "divide"
    if op == "cast":
        return writer.cast(args[0], value.dtype)
    if op in _FUNCTIONS:
        return writer.emit(_FUNCTIONS[op], *args)
    if op not in _OPERATORS or (op in ("and", "or", "xor") and value.dtype is not BOOL):
        raise Inexpressible(f"a size is computed with {op}")
    return functools.reduce(functools.partial(writer.emit, _OPERATORS[op]), args)


@writes(Literal)
def _literal(writer: Writer, op: Literal, node: Node) -> str:
    elements = _joined(writer, [_element(writer, value) for value in op.values])
    return elements if op.type.rank == 1 else writer.emit("Reshape", elements, vector(writer, op.type.shape))


@writes(Measure)
def _measure(writer: Writer, op: Measure, node: Node) -> list[str]:
    """Only the size is ever read of the result."""
    flat = writer.emit("Reshape", node.inputs[0], writer.constant([-1]))
    size = writer.cast(writer.emit("Gather", flat, writer.constant([op.position])), INT64)
    symbol = node.output.shape[1]
    assert isinstance(symbol, Expr)
    writer.sizes[symbol] = writer.emit("Add", size, writer.constant([op.offset])) if op.offset else size
    return []

"""Teaches `pickle` the parts of a network that it cannot take as they are."""

from __future__ import annotations

import copyreg
from types import SimpleNamespace
from typing import Any

from weldnn.expr import INDEX, DType, Expr, constant, symbol
from weldnn.expr.dtypes import BY_NAME
from weldnn.expr.rewrite import rebuild
from weldnn.graph import Tensor


def register() -> None:
    copyreg.pickle(DType, lambda dtype: (_element_type, (dtype.name,)))
    copyreg.pickle(Expr, _reduce_expression)
    copyreg.pickle(Tensor, _reduce_tensor)


def _element_type(name: str) -> DType:
    """Types are compared by identity, so a copy will not do."""
    return INDEX if name == INDEX.name else BY_NAME[name]


def _reduce_expression(value: Expr) -> tuple[Any, ...]:
    """Equal expressions are one object, so the other process builds them anew."""
    if value.is_constant:
        return constant, (value.low, value.dtype)
    if value.op == "symbol":
        return symbol, tuple(value.data)
    return rebuild, (SimpleNamespace(op=value.op, dtype=value.dtype, data=value.data), value.args)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Following a tensor's consumers would recurse through every layer, and a network does not read them.

    The graph lists its nodes in order, so `pickle` has always met a tensor's producer before.
    """
    return Tensor, (tensor.type, tensor.name, tensor.value), {"producer": tensor.producer}

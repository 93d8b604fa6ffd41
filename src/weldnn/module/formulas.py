"""Sizes in terms of free dimensions, stored as JSON and evaluated without loading the compiler."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weldnn.expr import Dim, Expr

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "product": lambda *factors: math.prod(factors),
    "floor_divide": lambda value, divisor: divisor and value // divisor,
    "modulo": lambda value, divisor: divisor and value % divisor,
    "minimum": min,
    "maximum": max,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "cast": int,
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "guard": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


def encode(values: Sequence[Dim], symbols: Sequence[Expr]) -> dict[str, Any]:
    """JSON for sizes and conditions (see `is_dimension`) that use only these symbols."""
    from weldnn.errors import NeedsStaticShapes
    from weldnn.expr import as_expr, walk

    roots = [as_expr(value) for value in values]
    slots = {symbol: slot for slot, symbol in enumerate(symbols)}
    steps = []
    for node in walk(*roots):
        if node.op not in (*_FUNCTIONS, "constant", "sum") and node not in slots:
            raise NeedsStaticShapes(f"{node} is not integer arithmetic on free dimensions")
        if node not in slots:
            steps.append([node.op, [slots[arg] for arg in node.args], node.data])
            slots[node] = len(slots)
    return {"steps": steps, "results": [slots[root] for root in roots]}


def evaluate(formulas: dict[str, Any], sizes: Sequence[int]) -> list[int]:
    """The encoded values, given the size of each symbol."""
    slots = list(sizes)
    for op, places, data in formulas["steps"]:
        args = [slots[place] for place in places]
        if op == "constant":
            slots.append(data)
        elif op == "sum":
            slots.append(functools.reduce(operator.add, map(operator.mul, args, data[1]), data[0]))
        else:
            slots.append(_FUNCTIONS[op](*args))
    return [slots[place] for place in formulas["results"]]

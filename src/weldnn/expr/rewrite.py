"""Substitution, which simplifies again with what the new parts make known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from weldnn.expr import arithmetic, polynomial
from weldnn.expr.node import Expr, Scalar, as_expr, walk

_BUILDERS: dict[str, Callable[..., Expr]] = {
    "select": arithmetic.select,
    "guard": arithmetic.guard,
    "checked": arithmetic.checked,
}


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """The operation of `node` on other arguments."""
    op = node.op
    if op == "sum":
        return polynomial.combine(node.data[0], list(zip(args, node.data[1])))
    if op == "product":
        return functools.reduce(polynomial.multiply, args)
    if op == "load":
        return arithmetic.load(node.data, args[0])
    if op == "cast":
        return arithmetic.cast(args[0], node.dtype)
    if op == "bitcast":
        return arithmetic.bitcast(args[0], node.dtype)
    if op == "reduce":
        return arithmetic.reduction(node.data, args[0], tuple(args[1:]))
    if op == "rarely":
        return arithmetic.rarely_each(args[0], args[1::2], args[2::2])[node.data]
    if op in _BUILDERS:
        return _BUILDERS[op](*args)
    return arithmetic.binary(op, *args) if len(args) == 2 else arithmetic.apply(op, node.dtype, *args)


def substitute(root: Expr, values: Mapping[Expr, Scalar]) -> Expr:
    """`root` with variables replaced.

    Keys that are constants, as `positions` gives for axes of one, are ignored.
    """
    done = {key: as_expr(value, key.dtype) for key, value in values.items() if not key.is_constant}
    variables = frozenset(done)

    def visit(node: Expr) -> Expr:
        if node.variables.isdisjoint(variables):
            return node
        result = done.get(node)
        if result is None:
            result = done[node] = rebuild(node, [visit(arg) for arg in node.args])
        return result

    return visit(root)


def transform(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, arguments first."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        args = [done[arg] for arg in node.args]
        changed = any(new is not old for new, old in zip(args, node.args))
        done[node] = rule(rebuild(node, args) if changed else node)
    return done[root]

"""Broadcasting between free sizes.

Operators and passes take two free sizes on one axis to be equal. So before a reader's node is added, an
operand that may have a 1 there is made to fit:

- For the inputs' free dimensions, the case says whether a size is 1. If so, it becomes a plain 1.
- A size from data may be 1 in any run, so the operand is stretched to the size of the result.
- So is a small operand, such as a mask, on any axis but its last: that costs less than another program.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.expr import (
    INDEX,
    Dim,
    Expr,
    all_of,
    as_dim,
    as_expr,
    cast,
    equal,
    guard,
    polynomial,
    select,
    symbols_of,
)
from weldnn.graph import Graph, Index, Operand, Shape, Tensor, TensorType, can_decide, decide, require
from weldnn.ops.movement import Broadcast, reshape


class Stretch(Broadcast):
    """The input with the shape `shape`, of the same rank. A free size of the input may turn out to be 1."""

    def infer(self, source: Tensor) -> TensorType:
        for size, target in zip(source.shape, self.shape, strict=True):
            require(
                _fits(size, target), f"shape {list(source.shape)} does not broadcast to {list(self.shape)}"
            )
        return TensorType(self.shape, source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        *outer, last = (
            at if size == target else at * cast(~equal(size, 1), INDEX)
            for at, size, target in zip(index, source.shape, self.shape)
        )
        if last is index[-1]:
            return source[*outer, last]
        # A step that is 0 or 1 would make kernels gather. This branch keeps both loads plain.
        return guard(equal(source.shape[-1], 1), source[*outer, 0], source[*outer, index[-1]])


def fitted(graph: Graph, operands: Sequence[Tensor], own_axes: int = 0) -> list[Tensor]:
    """The operands, with sizes that are equal or a plain 1. The last `own_axes` axes do not broadcast."""
    shapes = fitted_shapes(graph, [operand.shape for operand in operands], own_axes)
    return [_with_shape(graph, *pair) for pair in zip(operands, shapes)]


def fitted_to(graph: Graph, source: Tensor, shape: Shape) -> Tensor:
    """The source, with sizes that are those of `shape` or a plain 1."""
    return _with_shape(graph, source, fitted_shapes(graph, [shape, source.shape])[1])


def expand(graph: Graph, source: Tensor, shape: Shape) -> Tensor:
    """The source, broadcast against `shape`."""
    own, shape = fitted_shapes(graph, [source.shape, shape])
    source = _with_shape(graph, source, own)
    result = graph.add(Broadcast(shape), source)
    return source if result.shape == source.shape else result


def fitted_shapes(graph: Graph, shapes: Sequence[Shape], own_axes: int = 0) -> list[Shape]:
    """The shape that each operand must be given."""
    results = [list(shape) for shape in shapes]
    spread = [sum(size != 1 for size in shape) for shape in shapes]
    for axis in range(-max(map(len, shapes)), -own_axes):
        sizes = {
            at: shape[axis] for at, shape in enumerate(shapes) if -axis <= len(shape) and shape[axis] != 1
        }
        distinct = list(dict.fromkeys(sizes[at] for at in sorted(sizes, key=lambda at: -spread[at])))
        if len(distinct) < 2 or not any(map(_may_be_one, distinct)):
            continue
        # A constant comes first, or else the size of the largest operand.
        distinct.sort(key=lambda size: isinstance(size, Expr))
        if all(_are_assumed_equal(graph, distinct[0], size) for size in distinct[1:]):
            continue
        if can_decide(*distinct):
            small = {at for at in sizes if axis < -1 and spread[at] < max(spread)}
            changes = _decided(sizes, distinct[0], small)
        else:
            changes = dict.fromkeys(sizes, _covering_size(graph, distinct))
        for at, size in changes.items():
            listed = " and ".join(str(list(shape)) for shape in shapes)
            require(_fits(sizes[at], size), f"shapes {listed} do not broadcast")
            results[at][axis] = size
    return [tuple(shape) for shape in results]


def _decided(sizes: dict[int, Dim], first: Dim, small: set[int]) -> dict[int, Dim]:
    """The new size of each operand that needs one, among free dimensions of the inputs."""
    # Sizes that stem from the same dimensions differ only in how they are written.
    stretched = {
        at
        for at, size in sizes.items()
        if _may_be_one(size)
        and (as_expr(size).high == 1 or (at in small and {*symbols_of(size)}.isdisjoint(symbols_of(first))))
        and size != first
    }
    fit = all_of(_fits(size, first) if at in stretched else equal(size, first) for at, size in sizes.items())
    if decide(fit, usual=True):
        return dict.fromkeys(stretched, first)
    return {at: 1 for at, size in sizes.items() if decide(equal(size, 1), usual=False)}


def _covering_size(graph: Graph, sizes: Sequence[Dim]) -> Dim:
    """The size of the result, whichever of these turn out to be 1."""
    result = sizes[0]
    for size in sizes[1:]:
        # An earlier node may have settled it. Without this, each layer of a network would nest a choice more.
        if not _may_be_one(result) or _fits(size, result) in graph.assumptions:
            continue
        is_settled = not _may_be_one(size) or _fits(result, size) in graph.assumptions
        result = size if is_settled else as_dim(select(equal(result, 1), size, result))
    return result


def _with_shape(graph: Graph, source: Tensor, shape: Shape) -> Tensor:
    source = reshape(graph, source, tuple(1 if new == 1 else old for old, new in zip(source.shape, shape)))
    return source if source.shape == shape else graph.add(Stretch(shape), source)


def _fits(size: Dim, target: Dim) -> Expr:
    return equal(size, target) | equal(size, 1)


def _are_assumed_equal(graph: Graph, left: Dim, right: Dim) -> bool:
    return equal(left, right) in graph.assumptions or equal(right, left) in graph.assumptions


def _may_be_one(size: Dim) -> bool:
    if isinstance(size, int) or not size.low <= 1 <= size.high:
        return size == 1
    offset, terms = polynomial.split(size)
    return (1 - offset) % math.gcd(*terms.values()) == 0

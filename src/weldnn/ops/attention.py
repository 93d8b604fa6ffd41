"""Scaled dot-product attention, and the update of a cache of keys or values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from weldnn import expr
from weldnn.expr import (
    BOOL,
    FLOAT32,
    INDEX,
    INT32,
    INT64,
    Dim,
    Expr,
    all_of,
    cast,
    equal,
    guard,
    reduce,
    select,
)
from weldnn.graph import (
    Assign,
    Graph,
    Index,
    Operand,
    Operator,
    Tensor,
    TensorType,
    broadcast_shapes,
    replaced,
    require,
    same_shape,
)


def _position(operand: Operand, batch: Dim) -> Expr:
    """An image's entry of an integer tensor of shape [B], [1] or []."""
    return cast(expr.clamp(cast(operand.broadcast((batch,)), INT64), INT32.low, INT32.high), INDEX)


def _check_positions(name: str, tensor: Tensor, batch: Dim) -> None:
    message = f"the {name} are {tensor.type}, wanted an integer for each of the batch's {batch}"
    require(tensor.dtype.is_integer and tensor.rank <= 1, message)
    same_shape(broadcast_shapes(tensor.shape, (batch,)), (batch,), message)


@dataclass(frozen=True)
class Attention(Operator):
    """Inputs: queries [B, H, S, D], keys [B, K, T, D], values [B, K, T, E], then those named in `operands`.

    H / K neighbouring heads share their keys and values. The result is [B, H, S, E]: for each query, the
    values weighted by the softmax of its scores. A score is made in this order:

        query . key * scale
        tanh(score / softcap) * softcap           if `softcap` is not 0
        score if "keep" else 0                    a bool that broadcasts to [B, H, S, T]
        score + "bias" + "bias" ...               floats that broadcast likewise

    A query sees only the first "lengths" [B] keys, and only those from `before` places before its own
    position to `after` places after it; None is no limit. The first query's position is "starts" [B], or else
    0. Keys that no query sees may hold anything. "sinks" [H] has one more score for each head, which has no
    value.

    A query whose scores are all minus infinity gives NaN, as a softmax does, or zeros if `empty_is_zero`.
    """

    is_inexact = True
    scale: float = 1.0
    softcap: float = 0.0
    before: int | None = None
    after: int | None = None
    empty_is_zero: bool = False
    operands: tuple[str, ...] = ()

    def infer(self, queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor) -> TensorType:
        message = f"queries {queries.type}, keys {keys.type} and values {values.type} do not fit"
        require(
            all(each.rank == 4 and each.dtype.computed is FLOAT32 for each in (queries, keys, values)),
            message,
        )
        batch, heads, count, depth = queries.shape
        same_shape(keys.shape[:3], values.shape[:3], message)
        same_shape((keys.shape[0], keys.shape[3]), (batch, depth), message)
        require(int(keys.shape[1]) > 0 and int(heads) % int(keys.shape[1]) == 0, message)
        scores = batch, heads, count, keys.shape[2]
        for name, tensor in zip(self.operands, others, strict=True):
            if name in ("lengths", "starts"):
                _check_positions(name, tensor, batch)
                continue
            shape = (heads,) if name == "sinks" else scores
            message = f"attention's {name} is {tensor.type}, which does not fit {list(shape)}"
            require(tensor.dtype.computed is (BOOL if name == "keep" else FLOAT32), message)
            same_shape(broadcast_shapes(tensor.shape, shape), shape, message)
        return TensorType((batch, heads, count, values.shape[3]), queries.dtype)

    def named(self, others: Sequence[Operand], name: str) -> list[Operand]:
        return [operand for own, operand in zip(self.operands, others) if own == name]

    def visible(self, others: Sequence[Operand], batch: Dim, query: Dim, count: Dim) -> tuple[Expr, Expr]:
        """The first key that a query sees and the first after those, among `count` keys."""
        position = sum((_position(each, batch) for each in self.named(others, "starts")), expr.as_expr(query))
        start, stop = expr.constant(0), expr.as_expr(count)
        for lengths in self.named(others, "lengths"):
            stop = expr.clamp(_position(lengths, batch), 0, stop)
        if self.after is not None:
            stop = expr.clamp(position + self.after + 1, 0, stop)
        if self.before is not None:
            start = expr.clamp(position - self.before, 0, count)
        return start, stop

    def scaled(self, product: Expr) -> Expr:
        score = product * self.scale
        return expr.tanh(score * (1 / self.softcap)) * self.softcap if self.softcap else score

    def masked(self, others: Sequence[Operand], score: Expr, index: Sequence[Dim]) -> Expr:
        for keep in self.named(others, "keep"):
            score = select(keep.broadcast(index), score, 0.0)
        return sum((bias.broadcast(index) for bias in self.named(others, "bias")), score)

    def normalized(self, weighted: Expr, total: Expr) -> Expr:
        """An element of the result, from the sums of the weighted values and of the weights."""
        return select(equal(total, 0.0), 0.0, weighted / total) if self.empty_is_zero else weighted / total

    def compute(
        self, index: Index, queries: Operand, keys: Operand, values: Operand, *others: Operand
    ) -> Expr:
        batch, head, query, column = index
        shared, count = head // (int(queries.shape[1]) // int(keys.shape[1])), keys.shape[2:3]
        start, stop = self.visible(others, batch, query, count[0])

        def score(key: Expr) -> Expr:
            place = batch, head, query, key
            product = reduce(
                "sum", keys.shape[3:], lambda at: queries[*place[:3], at] * keys[batch, shared, key, at]
            )
            result = self.masked(others, self.scaled(product), place)
            return select((key >= start) & (key < stop), result, -math.inf)

        def weighted_value(key: Expr) -> Expr:
            first = self.visible(others, batch, 0, count[0])[0]
            is_ever_seen = (key >= first) & (
                key < self.visible(others, batch, queries.shape[2] - 1, count[0])[1]
            )
            return expr.exp(score(key) - peak) * select(is_ever_seen, values[batch, shared, key, column], 0.0)

        sinks = [each.broadcast((head,)) for each in self.named(others, "sinks")]
        peak = reduce("maximum", count, score)
        peak = finite_peak(expr.maximum(peak, sinks[0]) if sinks else peak)
        total = sum(
            (expr.exp(sink - peak) for sink in sinks),
            reduce("sum", count, lambda at: expr.exp(score(at) - peak)),
        )
        return self.normalized(reduce("sum", count, weighted_value), total)


def finite_peak(peak: Expr) -> Expr:
    """What a softmax takes off its scores.

    Where all are minus infinity, their exponentials must come out 0.
    """
    return select(equal(peak, -math.inf), 0.0, peak)


def attend(
    graph: Graph,
    op: Attention,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    others: Sequence[tuple[str, Tensor | None]] = (),
) -> Tensor:
    """Add an `Attention`.

    `others` are its further inputs with their names; those that are None are left out.
    """
    given = [(name, tensor) for name, tensor in others if tensor is not None]
    named = replace(op, operands=tuple(name for name, _ in given))
    return graph.add(named, queries, keys, values, *(tensor for _, tensor in given))


@dataclass(frozen=True)
class CacheUpdate(Operator):
    """Inputs: a cache, new entries, and "starts" [B]: where on `axis` each image's new entries go.

    The result has `length` entries on that axis, which may be more than the cache has; the added ones start
    as zeros. New entries that fall outside are dropped, or wrap around if it `is_circular`. If it has
    `writable`, a start and a stop, those outside that range are dropped too.

    Where the CPU is given one array for both the cache and the result, it writes only the new entries.
    """

    is_update = True
    axis: int
    length: Dim
    is_circular: bool = False
    writable: tuple[Dim, Dim] | None = None

    def infer(self, cache: Tensor, new: Tensor, starts: Tensor) -> TensorType:
        message = (
            f"the new entries are {new.type}, which does not fit the cache {cache.type} on axis {self.axis}"
        )
        require(0 <= self.axis < cache.rank == new.rank and new.dtype is cache.dtype, message)
        same_shape(replaced(new.shape, self.axis, 0), replaced(cache.shape, self.axis, 0), message)
        require(
            cache.shape[self.axis] <= self.length, f"a cache of {cache.type} cannot shrink to {self.length}"
        )
        _check_positions("starts", starts, cache.shape[0] if self.axis else 1)
        return TensorType(replaced(cache.shape, self.axis, self.length), cache.dtype)

    def start(self, starts: Operand, index: Sequence[Dim]) -> Expr:
        return _position(starts, index[0] if self.axis else 0)

    def compute(self, index: Index, cache: Operand, new: Operand, starts: Operand) -> Expr:
        place = index[self.axis] - self.start(starts, index)
        place = place % self.length if self.is_circular else place
        is_new = all_of((place >= 0, place < new.shape[self.axis]))
        if self.writable:
            is_new &= (index[self.axis] >= self.writable[0]) & (index[self.axis] < self.writable[1])
        kept = guard(index[self.axis] < cache.shape[self.axis], cache[index], _zero(cache))
        return guard(is_new, new[replaced(index, self.axis, place)], kept)

    def steps(
        self, outputs: Sequence[Operand], cache: Operand, new: Operand, starts: Operand
    ) -> list[Assign]:
        (result,), axis = outputs, self.axis
        had, count = cache.shape[axis], expr.as_dim(expr.minimum(new.shape[axis], self.length))
        old, added, window = (
            expr.positions(replaced(result.shape, axis, size))
            for size in (had, expr.as_dim(expr.maximum(self.length - had, 0)), count)
        )
        # The window is moved inside the result. Where it then has no new entry, the result keeps its own.
        start = self.start(starts, window)
        if self.is_circular:
            place = (start + window[axis]) % self.length
        else:
            place = expr.clamp(start, 0, self.length - count) + window[axis]
        index = (*window[:axis], place, *window[axis + 1 :])
        return [
            Assign(result, old, old, cache[old]),
            Assign(result, added, replaced(added, axis, had + added[axis]), _zero(cache)),
            Assign(result, window, index, self.compute(index, result, new, starts)),
        ]


def _zero(like: Operand) -> Expr:
    return expr.constant(0, like.dtype.computed)

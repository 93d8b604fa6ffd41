"""Random numbers from a counter-based generator: each element is a hash of a key and of its own offset.

So a draw is an ordinary expression. It fuses and vectorises, and no backend or thread count changes it.

Keys come from the *generator*, a hidden state of two int64 counters that advance at each run. The first
starts at the model's seed. The second starts at 0, and serves the nodes that have a seed of their own.

    key of a node   = threefry(counter, the node's own seed or else a hash of its place in the file)
    element i       = threefry(key, i)
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from weldnn import expr
from weldnn.expr import FLOAT32, FLOAT64, INDEX, INT32, INT64, UINT32, Dim, DType, Expr, cast, select
from weldnn.expr.approximation import horner
from weldnn.expr.functions import expand
from weldnn.graph import Graph, Index, Operand, Operator, Pattern, Shape, Tensor, TensorType, flatten, require
from weldnn.ops.elementwise import Pointwise, Where, apply, as_type
from weldnn.ops.movement import unstack
from weldnn.ops.reduction import CumulativeSum, Reduce

GENERATOR = TensorType((2,), INT64)
# 2**64 over the golden ratio, as an int64. With a step of 1, seed 1 would repeat seed 0 one run later.
_COUNTER_STEP = 0x9E3779B97F4A7C15 - 2**64
# Threefry's constants.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def threefry(key: Expr, counter: Expr) -> tuple[Expr, Expr]:
    """Two uint32 words from two int64s: Threefry-2x32 with 20 rounds, after Salmon and others (2011).

    It needs only 32-bit additions, rotations and xors, which every vector unit and GPU has.
    """
    keys = [cast(key, UINT32), cast(key >> 32, UINT32)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    low, high = cast(counter, UINT32) + keys[0], cast(counter >> 32, UINT32) + keys[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            low += high
            high = (high << distance | high >> 32 - distance) ^ low
        low, high = low + keys[group % 3], high + (keys[(group + 1) % 3] + group)
    return low, high


def _joined(low: Expr, high: Expr) -> Expr:
    return cast(low, INT64) | cast(high, INT64) << 32


def _words_at(key: Operand, index: Index, shape: Shape) -> tuple[Expr, Expr]:
    return threefry(key[()], cast(flatten(index, shape), INT64))


def _uncontracted(value: Expr) -> Expr:
    """With a rounding inside each `multiply_add`, so that all devices give the same bits."""
    return expr.transform(
        value, lambda part: part.args[0] * part.args[1] + part.args[2] if part.op == "multiply_add" else part
    )


def _fraction(word: Expr, more: Expr, dtype: DType) -> Expr:
    """A float in [0, 1), from as many bits as its type holds. Only a float64 needs `more` than one word."""
    if dtype is FLOAT64:
        return cast(_joined(more, word) >> 11 & 2**53 - 1, FLOAT64) * 2.0**-53
    return cast(cast(word >> 8, INT32), FLOAT32) * 2.0**-24


class Threefry(Pointwise):
    """Inputs: keys and counters. Gives new keys. All are int64."""

    def result_type(self, *dtypes: DType) -> DType:
        return INT64

    def formula(self, *values: Expr) -> Expr:
        return _joined(*threefry(*values))


@dataclass(frozen=True)
class _Draw(Operator):
    """Input: a key. Gives floats."""

    pattern = Pattern.SAMPLING
    shape: Shape
    dtype: DType

    def infer(self, key: Tensor) -> TensorType:
        require(self.dtype.is_float, f"the random numbers have type {self.dtype}, wanted a float")
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True)
class RandomUniform(_Draw):
    """From `low` up to, but without, `high`."""

    low: float = 0.0
    high: float = 1.0

    def compute(self, index: Index, key: Operand) -> Expr:
        fraction = _fraction(*_words_at(key, index, self.shape), self.dtype)
        # The width of the range may be too large for a float32 where its ends are not.
        value = (1.0 - fraction) * self.low + fraction * self.high
        # Rounding, here or to a 16-bit result, must not reach `high`.
        stored = self.dtype.numpy.type
        ends = float(stored(self.low)), float(np.nextafter(stored(self.high), stored(self.low)))
        return expr.clamp(value, min(ends), max(ends))


@dataclass(frozen=True)
class RandomNormal(_Draw):
    """By Box and Muller's transform: a radius from one word, times the sine of an angle from the other."""

    mean: float = 0.0
    deviation: float = 1.0

    def compute(self, index: Index, key: Operand) -> Expr:
        first, second = _words_at(key, index, self.shape)
        real = self.dtype.computed
        # In (0, 1]. Small values keep all 31 bits, so the tails reach 6.6 deviations.
        tail = (cast(cast(first >> 1, INT32), real) + 0.5) * 2.0**-31
        radius = expr.sqrt(expand("log", tail) * -2.0)
        # Half a turn gives every sine, and there the Taylor series is within the type's last bit.
        angle = (_fraction(second, expr.constant(0, UINT32), real) - 0.5) * math.pi
        series = [(-1) ** term / math.factorial(2 * term + 1) for term in range(11 if real is FLOAT64 else 6)]
        return _uncontracted(radius * (angle * horner(angle * angle, series)) * self.deviation + self.mean)


class _ClassWeight(Pointwise):
    """exp(x) for x <= 0, in units of 2**-31. Sums of integers come out the same in any order."""

    def result_type(self, *dtypes: DType) -> DType:
        return INT64

    def formula(self, *values: Expr) -> Expr:
        weight = _uncontracted(expand("exp", values[0])) * 2.0**31
        return cast(select(weight > 0.0, weight, 0.0), INT64)


@dataclass(frozen=True)
class Multinomial(Operator):
    """Inputs: a key, and the running sums of the classes' weights, int64 [batch, classes].

    Gives [batch, `count`] classes. Each is the first whose running sum exceeds a uniform draw.
    """

    pattern = Pattern.SAMPLING
    count: Dim
    dtype: DType

    def infer(self, key: Tensor, sums: Tensor) -> TensorType:
        require(self.dtype in (INT32, INT64), f"the classes have type {self.dtype}, wanted int32 or int64")
        return TensorType((sums.shape[0], self.count), self.dtype)

    def compute(self, index: Index, key: Operand, sums: Operand) -> Expr:
        batch, last = index[0], expr.as_expr(sums.shape[1] - 1)
        drawn = (_joined(*_words_at(key, index, (sums.shape[0], self.count))) & INT64.high) % sums[
            batch, last
        ]
        # A binary search, which sets the result's bits from the highest down.
        found, limit = expr.constant(0, INT32), cast(last, INT32)
        for bit in reversed(range(last.high.bit_length())):
            tried = expr.minimum(found | 1 << bit, limit)
            before = expr.clamp(cast(tried - 1, INDEX), 0, last)
            found = select(sums[batch, before] <= drawn, tried, found)
        return found


def advanced(graph: Graph, generator: Tensor) -> Tensor:
    """The generator for the next run."""
    return apply(graph, "add", generator, _COUNTER_STEP)


def for_trip(graph: Graph, generator: Tensor, trip: Tensor) -> Tensor:
    """The generator for one trip of a loop."""
    return graph.add(Threefry(), generator, trip)


def node_key(graph: Graph, generator: Tensor, place: object, own_seed: object = None) -> Tensor:
    """The key of a node. The `repr` of `place` must differ from that of every other node of the model.

    Nodes with the same `own_seed` draw the same numbers, in every process and whatever the model's seed.
    """
    seeded, unseeded = unstack(graph, generator, 0)
    counter, label = (seeded, place) if own_seed is None else (unseeded, own_seed)
    digest = xxhash.xxh3_64_intdigest(ascii(label).encode())
    return graph.add(Threefry(), counter, graph.constant(digest >> 1, INT64))


def multinomial(graph: Graph, key: Tensor, logits: Tensor, count: Dim, dtype: DType) -> Tensor:
    """`count` classes for each row of logits. As in the peers, one that is not finite is never drawn."""
    message = f"the logits are {logits.type}, wanted floats [batch, classes]"
    require(logits.rank == 2 and logits.dtype.is_float, message)
    require(logits.shape[1] > 0, "there are no classes to draw from")
    logits = as_type(graph, logits, logits.dtype.computed)
    logits = graph.add(
        Where(), apply(graph, "less", logits, math.inf), logits, graph.constant(-math.inf, logits.dtype)
    )
    shifted = apply(graph, "subtract", logits, graph.add(Reduce("maximum", (1,)), logits))
    sums = graph.add(CumulativeSum(1), graph.add(_ClassWeight(), shifted))
    return graph.add(Multinomial(count, dtype), key, sums)

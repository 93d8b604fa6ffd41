"""Attention as exporters write it becomes one operator, and that operator becomes matmuls again."""

import math

import numpy as np
import pytest
from support import assert_close

from passes.drafts import Draft, operators
from weldnn.expr import BOOL, FLOAT16, FLOAT32
from weldnn.ops.attention import Attention, attend
from weldnn.ops.elementwise import Cast, Where
from weldnn.ops.indexing import Range, Triangle, counting
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Broadcast, Tile, slice_axis
from weldnn.ops.reduction import Softmax

FUSED = {"fused_operators": ["Attention"]}
LOWEST = float(np.finfo(np.float32).min)


class Layer(Draft):
    """Five queries on seven keys, in four heads."""

    def __init__(self, free=True, keys="7"):
        super().__init__(free=free)
        self.queries = self.input("2", 4, "5", 8)
        self.keys, self.values = self.input("2", 4, keys, 8), self.input("2", 4, keys, 6)
        self.batch, _, self.count, _ = self.queries.shape
        self.length = self.keys.shape[2]

    def products(self):
        return self.add(MatMul(), self.queries, self.transpose(self.keys, 0, 1, 3, 2))

    def where(self, condition, *choices):
        choices = (self.graph.constant(each, FLOAT32) if np.isscalar(each) else each for each in choices)
        return self.graph.add(Where(), condition, *choices)

    def distances(self, start=0):
        """Each key's position less each query's."""
        first = self.reshape(self.graph.literal([start]))
        query = self.graph.add(Range(self.count), first, self.graph.constant(1))
        return self.subtract(counting(self.graph, self.length), self.reshape(query, self.count, 1))

    def padding(self):
        """The second sequence has only padding in sight of its first queries."""
        mask = np.array([[1, 1, 1, 0, 1, 1, 0], [0, 0, 0, 0, 1, 1, 1]], bool)
        return self.reshape(self.input("2", "7", value=mask), self.batch, 1, 1, self.length)

    def finish(self, scores, is_safe=False):
        weights = self.add(Softmax(3), scores)
        weights = self.where(self.is_nan(weights), 0, weights) if is_safe else weights
        return self.output(self.add(MatMul(), weights, self.values))

    def recognised(self, tolerance=2e-5):
        """The one attention that the passes leave, which gives the written-out results on the CPU too."""
        assert "Softmax" not in self.check(tolerance, **FUSED)
        assert_close(self.run(backends=["cpu"])[0], self.results()[0], tolerance)
        (node,) = operators(self.optimized(**FUSED), Attention)
        return node


def limits(node):
    """How far a query sees each way, and each further input with the count of its rows."""
    others = [(name, *tensor.shape[2:3]) for name, tensor in zip(node.op.operands, node.inputs[3:])]
    return node.op.before, node.op.after, others


def test_scales_and_a_cap():
    d = Layer()
    d.queries, d.keys = d.multiply(d.queries, 0.5), d.divide(d.keys, 3.0)
    capped = d.multiply(d.tanh(d.divide(d.multiply(d.products(), 4.0), 2.0)), 2.0)
    node = d.finish(d.multiply(d.subtract(capped, d.input(4, 1, "7")), 1.5)).recognised()
    assert (node.op.scale, node.op.softcap) == pytest.approx((1, 3))
    assert [each.producer for each in node.inputs[:3]] == [None] * 3


def test_masks_apply_in_their_order():
    d = Layer()
    scores = d.where(d.padding(), d.plus(d.input("5", "7"), d.products()), -2.0)
    scores = d.multiply(scores, d.add(Cast(FLOAT32), d.input(4, "5", 1, dtype=bool)))
    scores = d.where(d.input("5", "7", dtype=bool), d.input("2", 1, "5", "7"), d.plus(scores, 0.5))
    d.finish(d.multiply(scores, 0.7)).recognised()


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("shared", [1, 2])
def test_heads_folded_into_the_batch_with_repeated_keys(free, shared):
    d = Layer(free)

    def repeated(size):
        heads = d.input("2", shared, 1, "7", size)
        op = Broadcast((4 // shared, 1, 1)) if free else Tile((1, 1, 4 // shared, 1, 1))
        return d.reshape(d.multiply(d.add(op, heads), 0.5), -1, d.length, size)

    scores = d.add(MatMul(), d.reshape(d.queries, -1, d.count, 8), d.transpose(repeated(8), 0, 2, 1))
    scores = d.plus(d.reshape(scores, d.batch, 4, d.count, d.length), d.where(d.padding(), 0, LOWEST))
    values = d.reshape(
        d.add(Broadcast((4 // shared, 1, 1)), d.input("2", shared, 1, "7", 6)), -1, d.length, 6
    )
    weights = d.add(Softmax(2), d.reshape(scores, -1, d.count, d.length))
    assert d.output(d.add(MatMul(), weights, values)).recognised().inputs[1].shape[1] == shared


@pytest.mark.parametrize("free", [False, True])
def test_grouped_heads_folded_into_the_queries(free):
    d = Layer(free)
    d.queries = d.reshape(d.queries, d.batch, 2, 2 * d.count, 8)
    d.keys, d.values = d.input("2", 2, "7", 8), d.input("2", 2, "7", 6)
    scores = d.reshape(d.products(), d.batch, 4, d.count, d.length)
    scores = d.plus(d.where(d.less_equal(d.distances(), 0), scores, -math.inf), d.input("7"))
    scores = d.plus(scores, d.input(4, 1, "7"))
    d.finish(d.reshape(scores, d.batch, 2, 2 * d.count, d.length)).recognised()


def test_keys_that_repeat_in_another_order_stay_repeated():
    d = Layer()
    d.keys, d.values = (d.add(Tile((1, 2, 1, 1)), d.input("2", 2, "7", 8)) for _ in range(2))
    assert d.finish(d.products()).recognised().inputs[1].shape[1] == 4


def test_halves_with_a_softmax_in_float32():
    d = Layer()
    d.queries, d.keys, values = (d.input("2", 4, size, 8, dtype=np.float16) for size in "577")
    weights = d.add(Cast(FLOAT16), d.add(Softmax(3), d.add(Cast(FLOAT32), d.multiply(d.products(), 0.3))))
    assert d.output(d.add(MatMul(), weights, values)).recognised(3e-3).output.dtype is FLOAT16


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_a_causal_mask_becomes_a_limit(free, fill):
    d = Layer(free)
    ones = d.graph.add(Broadcast((d.count, d.length)), d.graph.constant(1, BOOL))
    is_seen = d.graph.add(Triangle(upper=False), ones, d.graph.constant(0))
    assert limits(d.finish(d.where(is_seen, d.products(), fill)).recognised()) == (None, 0, [])


def test_a_part_of_a_stored_triangle_becomes_a_limit():
    d = Layer()
    stored = d.graph.constant(np.triu(np.full((16, 16), -np.inf, np.float32), 1))
    rows = slice_axis(d.graph, stored, 0, d.length - d.count, d.count)
    node = d.finish(d.plus(d.products(), slice_axis(d.graph, rows, 1, 0, d.length))).recognised()
    assert limits(node) == (None, 0, [("starts",)])


@pytest.mark.parametrize("free", [False, True])
def test_a_window_with_padding_becomes_limits_and_one_row(free):
    d = Layer(free)
    distances = d.distances(start=d.length - d.count)
    is_near = getattr(d, "and")(d.less_equal(distances, 0), d.greater(distances, -3))
    bias = d.where(getattr(d, "and")(is_near, d.padding()), 0, -math.inf)
    node = d.finish(d.plus(d.products(), bias), is_safe=True).recognised()
    assert limits(node) == (2, 0, [("bias", 1), ("starts",)])
    assert node.op.empty_is_zero


def test_a_mask_of_only_earlier_keys():
    d = Layer()
    node = d.finish(d.where(d.less(d.distances(), -1), -math.inf, d.products())).recognised()
    assert limits(node) == (0, None, [("starts",)])


@pytest.mark.parametrize("case", ["padding", "no key", "weak", "two bands"])
def test_masks_that_are_no_limits(case):
    """A query whose keys all have the lowest bias takes the mean of every value, the later ones too."""
    d = Layer()
    is_seen = d.less_equal(d.distances(), -1 if case == "no key" else 0)
    if case == "padding":
        is_seen = getattr(d, "and")(is_seen, d.padding())
    if case == "two bands":
        is_seen = getattr(d, "or")(is_seen, d.greater(d.distances(), 2))
    node = d.finish(
        d.plus(d.products(), d.where(is_seen, 0, -3.0 if case == "weak" else LOWEST))
    ).recognised()
    assert limits(node) == (None, None, [("bias", d.count)])


def test_a_mask_that_is_spread_over_the_queries_shrinks_to_one_row():
    d = Layer()
    spread = d.graph.add(Broadcast((d.count, 1)), d.padding())
    node = d.finish(d.plus(d.products(), d.where(spread, 0, LOWEST))).recognised()
    assert limits(node) == (None, None, [("bias", 1)])


@pytest.mark.parametrize("case", ["scores", "weights", "quantised", "columns", "values by column"])
def test_what_stays_written_out(case):
    d = Layer(free=case != "values by column")
    if case == "values by column":
        d.values = d.transpose(d.input("2", 4, 6, "7"), 0, 1, 3, 2)
    if case == "quantised":
        d.keys = d.rounded(d.keys, 1 / 32, 0)
    scores = d.products()
    weights = d.add(Softmax(2 if case == "columns" else 3), scores)
    d.output(d.add(MatMul(), weights, d.values), *{"scores": [scores], "weights": [weights]}.get(case, []))
    assert "Attention" not in d.check(**FUSED)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        (Attention(-0.4, softcap=2.0), ("keep", "bias", "sinks")),
        (Attention(0.4, before=1, after=1, empty_is_zero=True), ("lengths", "starts")),
        (Attention(0.4, after=0, empty_is_zero=True), ("bias",)),
    ],
)
def test_attention_as_matmuls(op, names):
    d = Draft(free=True)
    heads = d.input("2", 4, "5", 8), d.input("2", 2, "7", 8), d.input("2", 2, "7", 6)
    others = {
        "keep": d.input("5", "7", dtype=bool),
        "bias": d.input("7", value=np.float32([-np.inf, 1, 2, -np.inf, 0, 1, 3])),
        "sinks": d.input(4),
        "lengths": d.input("2", value=np.int32([7, 3])),
        "starts": d.input("2", value=np.int64([2, -2])),
    }
    if "lengths" in names:
        for unseen in (d.feeds["input1"], d.feeds["input2"]):
            unseen[0, :, 0] = unseen[1, :, 3:] = np.nan
    d.output(attend(d.graph, op, *heads, [(name, others[name]) for name in names]))
    assert "Attention" not in d.check()
    assert np.isfinite(d.results()[0]).all()

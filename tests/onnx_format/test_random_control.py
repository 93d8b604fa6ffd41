"""Random nests of branches, loops and sizes from data, against ONNX Runtime."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_format.sketch import Sketch
from onnx_format.test_control import subgraph

WIDTH = 6


class Program:
    """Every value is a matrix of `WIDTH` columns and at least one row."""

    def __init__(self, random):
        self.random = random

    def grow(self, m, values, depth, steps):
        values = list(values)
        for _ in range(steps):
            kinds = [self.layer, self.join, self.select, self.best, self.head] + [
                self.branch,
                self.loop,
            ] * depth
            values += self.random.choice(kinds)(m, values, depth)
        return values

    def pick(self, values):
        return self.random.choice(values + values[-2:] * 2)

    def weights(self, *shape):
        return np.random.default_rng(self.random.randrange(99)).uniform(-0.6, 0.6, shape).astype(np.float32)

    def summary(self, m, values):
        return m.ReduceMean(self.pick(values), [0])

    def test(self, m, values):
        return m.Greater(m.ReduceMean(self.pick(values), keepdims=0), self.random.uniform(-0.2, 0.2))

    def layer(self, m, values, depth):
        product = m.MatMul(self.pick(values), self.weights(WIDTH, WIDTH))
        return [m.Tanh(m.Add(product, self.summary(m, values)))]

    def join(self, m, values, depth):
        return [m.Slice(m.Concat(m.Neg(self.pick(values)), self.pick(values), axis=0), [0], [9])]

    def select(self, m, values, depth):
        source = self.pick(values)
        rows = m.Reshape(m.NonZero(m.Greater(m.Gather(source, 0, axis=1), 0.05)), [-1])
        return [m.Concat(self.summary(m, values), m.Gather(source, rows), axis=0)]

    def best(self, m, values, depth):
        return [m.TopK(self.pick(values), [1], axis=0, outputs=2)[0]]

    def head(self, m, values, depth):
        stop = m.Add(m.ArgMax(m.Reshape(m.Add(self.summary(m, values), self.weights(WIDTH)), [-1])), [1])
        return [m.Softmax(m.Slice(self.pick(values), [0], stop))]

    def branch(self, m, values, depth):
        def build(b):
            inner = self.grow(b, values, depth - 1, self.random.randrange(3))
            return [self.pick(inner), self.pick(inner)]

        return m.If(self.test(m, values), then_branch=subgraph(build), else_branch=subgraph(build), outputs=2)

    def loop(self, m, values, depth):
        ending, table = (
            self.random.choice(["count", "counter", "data"]),
            m.Add(self.summary(m, values), self.weights(40, WIDTH)),
        )
        trips = self.random.choice([1, 2, 35]) if depth == 1 else 2

        def build(b, trip, condition, counter, *carried):
            row = b.MatMul(b.Gather(table, b.Unsqueeze(counter, [0])), self.weights(WIDTH, WIDTH))
            inner = self.grow(b, [*values, row, *carried], depth - 1, self.random.randrange(1, 3))
            counter = b.Add(counter, 1)
            if ending != "count":
                condition = b.Less(counter, trips) if ending == "counter" else self.test(b, inner)
            rows = [self.summary(b, inner), b.Gather(table, b.Unsqueeze(trip, [0]))][
                : self.random.choice([1, 2])
            ]
            return [condition, counter, self.pick(inner), self.pick(inner), b.Concat(*rows, axis=0)]

        matrix = (np.float32, [None, WIDTH])
        body = subgraph(build, (np.int64, []), (bool, []), (np.int64, []), matrix, matrix)
        most = 2**31 - 1 if ending == "counter" else trips
        _, *results, stacked = m.Loop(
            most, True, 0, self.pick(values), self.pick(values), body=body, outputs=4
        )
        return [*results, m.Reshape(stacked, [-1, WIDTH])]


def check(random, backend):
    m, program = Sketch(free=random.random() < 0.5), Program(random)
    x = m.input("5", WIDTH)
    values = program.grow(m, [x], depth=random.choice([1, 2]), steps=3)
    m.output(*(m.Identity(value) for value in values[-3:]))
    model = m.check(backend, 1e-3, feeds=[{x: m.array(rows if m.free else 5, WIDTH)} for rows in (2, 7)])
    return {(kernel.backend, kernel.segment) for kernel in model.plan}


@given(st.randoms(use_true_random=True))
def test_the_cpu_runs_any_nest_in_one_call(random):
    assert check(random, "cpu") == {("cpu", 0)}


@settings(max_examples=3)
@given(random=st.randoms(use_true_random=True))
def test_any_nest_on_every_backend(backend, random):
    assert check(random, backend)

"""Counted loops, and the work that moves out of a body."""

import numpy as np
import pytest
from onnx_format.sketch import Sketch
from onnx_format.test_control import subgraph

import weldnn


def keras_like(m, x, test, first=None):
    """A recurrent layer as tf2onnx writes it: a counter of its own, and weights that are carried."""
    length = m.Cast(m.Gather(m.Shape(x), 0), to=6)
    scale = m.input(8)

    def step(b, trip, condition, time, limit, hidden, inward, around):
        inner = b.Add(b.MatMul(b.Gather(x, time), inward), b.MatMul(hidden, around))
        hidden, time = b.Tanh(b.Mul(inner, b.Sigmoid(scale))), b.Add(time, np.int32(1))
        return [test(b, time, limit), time, limit, hidden, inward, around, hidden]

    scalars, matrices = [(np.int32, [])] * 2, [(np.float32, None)] * 3
    body = subgraph(step, (np.int64, []), (bool, []), *scalars, *matrices)
    starts = np.int32(0), length, m.array(2, 8), m.array(5, 8), m.array(8, 8) / 4
    *_, rows = m.Loop(2**31 - 1, (first or test)(m, np.int32(0), length), *starts, body=body, outputs=6)
    return m.output(m.Neg(rows))


TESTS = {
    "less": lambda m, time, limit: m.Less(time, limit),
    "as floats": lambda m, time, limit: m.Less(m.Cast(time, to=1), m.Cast(limit, to=1)),
    "shifted": lambda m, time, limit: m.GreaterOrEqual(limit, m.Add(np.int32(3), time)),
    "two limits": lambda m, time, limit: m.And(m.Less(time, limit), m.Less(time, np.int32(37))),
}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("test", TESTS)
def test_a_recurrent_loop_keeps_only_its_recurrent_work(backend, test, free):
    m = Sketch(free=free)
    x = m.input("40", 2, 5)
    model = keras_like(m, x, TESTS[test]).check(backend, 1e-4, feeds=[{x: m.array(3, 2, 5)}] * free)
    if backend != "reference":
        inside = [name for kernel in model.plan if kernel.depth for name in kernel.operators]
        assert inside.count("MatMul") == 1 and not {"less", "sigmoid"} & set(inside)
        assert not any("size#" in output for kernel in model.plan for output in kernel.outputs)


def test_a_counted_loop_makes_its_first_trip_whatever_its_test_says(backend):
    m = Sketch(free=True)
    x = m.input("2", 2, 5)
    keras_like(m, x, TESTS["shifted"], first=lambda m, *_: m.stored(True)).check(backend, 1e-4)


def test_a_count_from_the_data_has_no_limit():
    m = Sketch()
    limit = m.Cast(m.input(value=300_000.0), to=7)

    def step(b, trip, condition, counter):
        counter = b.Add(counter, 2)
        return [b.Less(counter, limit), counter]

    body = subgraph(step, (np.int64, []), (bool, []), (np.int64, []))
    m.output(m.Loop(None, m.Less(1, limit), 1, body=body))
    m.check("cpu", feeds=[{name: np.array(value, "f") for name in m.feeds} for value in (-5, 1, 2, 3, 4)])


def test_a_loop_without_a_trip_reads_no_index(backend):
    m = Sketch()
    x, position, trips = m.input(4), m.input(20, dtype=np.int64, value=[9] * 20), m.input(value=0.0)

    def step(b, trip, condition, total):
        return [condition, b.Add(total, b.Exp(b.Gather(x, position)))]

    body = subgraph(step, (np.int64, []), (bool, []), (np.float32, [20]))
    m.output(m.Loop(m.Cast(trips, to=7), True, m.array(20), body=body))
    with pytest.raises(weldnn.InputError, match="out of range"):
        m.check(backend).run(m.feeds | {trips: np.float32(2)})

"""Values whose rank only a run can tell, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import weldnn
from onnx_format.sketch import Sketch, value_type
from onnx_format.test_control import host_nodes, subgraph
from weldnn.formats.onnx.reader import read_onnx
from weldnn.formats.request import ReadRequest

COUNTERS = (np.int64, []), (bool, [])
ANY_TENSOR = (np.float32, None)
# Two rows, one row and no row are positive.
TWO, ONE, NONE = (np.float32([[1, 2], [3, 4], [-5, 6]]) - shift for shift in (0, 2, 9))


def choose(m, condition, chosen, otherwise, outputs=1):
    return m.If(condition, then_branch=subgraph(chosen), else_branch=subgraph(otherwise), outputs=outputs)


def positive_rows(m, x):
    return m.Compress(x, m.Greater(m.Gather(x, 0, axis=1), 0.0), axis=0)


def guarded_squeeze(m, x):
    """PyTorch's `squeeze(0)`."""
    return choose(m, m.Equal(m.Shape(x, end=1), [1]), lambda b: [b.Squeeze(x, [0])], lambda b: [x])


@pytest.mark.opencl_variation
def test_a_guarded_squeeze_of_a_size_from_data(backend):
    m = Sketch()
    x = m.input(value=TWO)
    y = guarded_squeeze(m, positive_rows(m, x))
    z = m.Add(m.Softmax(m.MatMul(y, m.array(2, 2))), y)
    flat = m.Reshape(z, m.Concat(m.Shape(y, start=-1), [-1], axis=0))
    m.output(z, m.ReduceSum(z, keepdims=0), flat, m.Shape(y), m.Size(m.Shape(y)))
    model = m.check(backend, feeds=[{x: ONE}, {x: NONE}])
    assert [info.shape for info in model.outputs] == [None, (), (2, None), (None,), ()]


def test_a_squeeze_of_all_axes_of_a_size_from_data(backend):
    m = Sketch()
    x = m.input(value=TWO)
    found = m.Squeeze(m.NonZero(m.Greater(m.Gather(x, 0, axis=1), 0.0)))
    m.output(m.Gather(x, found)).check(backend, feeds=[{x: ONE}, {x: NONE}])


def test_a_flag_of_rank_0_or_1_that_ends_a_loop_needs_no_branch(backend):
    """As Paddle writes a `break`, with a placeholder of another rank for a variable that the loop sets."""
    m = Sketch()
    x = m.input(value=[1.0, 2.0])

    def step(b, trip, condition, has_ended, total, last):
        total = b.Mul(total, 2.0)
        stays = lambda b: [b.Cast(b.Add(b.Cast(has_ended, to=TensorProto.INT64), [0]), to=TensorProto.BOOL)]  # noqa: E731
        has_ended = choose(b, b.Greater(b.ReduceMax(total), 99.0), lambda b: [b.stored(True)], stays)
        return [b.Not(has_ended), has_ended, total, b.Unsqueeze(total, [0])]

    body = subgraph(step, *COUNTERS, (bool, None), ANY_TENSOR, ANY_TENSOR)
    _, total, last = m.Loop(40, True, False, x, 0.0, body=body, outputs=3)
    m.output(total, m.MatMul(last, m.array(2, 3)))
    (loop,) = read_nodes(m, "Loop")
    assert host_nodes(m) == ["Loop"] and "If" not in [node.op.name for node in loop.op.body.nodes()]
    m.check(backend, feeds=[{x: np.float32([0, 0])}, {x: np.float32([99, 0])}])


def read_nodes(sketch, name):
    return [node for node in read_onnx(sketch.data(), ReadRequest()).graph.nodes() if node.op.name == name]


def test_an_empty_placeholder_fails_only_the_run_that_misuses_it(backend):
    m = Sketch()
    x = m.input(value=TWO)
    rows = positive_rows(m, x)
    empty = m.stored(np.zeros(0, np.float32))
    y = choose(m, m.Equal(m.Size(rows), 0), lambda b: [empty], lambda b: [b.Neg(rows)])
    m.output(y, m.Abs(y)).check(backend, feeds=[{x: NONE}])
    model = m.output(m.Gather(y, 1, axis=1)).check(backend)
    with pytest.raises(weldnn.InputError, match="axis is 1"):
        model.run(NONE)


@pytest.mark.opencl_variation(trips=[2, 40])
@pytest.mark.parametrize("trips", [2, 40, None])
def test_carried_values_whose_rank_changes_in_the_first_trip(backend, trips):
    m = Sketch()
    x, count = m.input(40, 3), m.input(value=5.0)

    def step(b, trip, condition, total, best):
        row = b.Gather(x, trip)
        best = choose(b, b.Equal(trip, 0), lambda b: [row], lambda b: [b.Max(b.Slice(best, [0], [3]), row)])
        return [condition, b.Add(total, row), best]

    body = subgraph(step, *COUNTERS, *[ANY_TENSOR] * 2)
    m.output(*m.Loop(trips or m.Cast(count, to=TensorProto.INT64), True, 0.0, 0.0, body=body, outputs=2))
    m.check(backend, feeds=[{count: np.array(0, np.float32)}, {count: np.array(1, np.float32)}])


@pytest.mark.opencl_variation(trips=[2, 40])
@pytest.mark.parametrize("trips", [2, 40])
def test_a_loop_stacks_rows_of_either_rank(backend, trips):
    m = Sketch()
    x = m.input(value=TWO)
    y = guarded_squeeze(m, positive_rows(m, x))
    body = subgraph(lambda b, trip, go: [go, b.Mul(y, b.Cast(trip, to=TensorProto.FLOAT))], *COUNTERS)
    m.output(m.Loop(trips, True, body=body)).check(backend, feeds=[{x: ONE}])


def test_a_loop_cannot_stack_rows_whose_rank_changes(backend):
    m = Sketch()
    x = m.input(1)

    def step(b, trip, condition):
        return [condition, choose(b, b.Less(trip, 9), lambda b: [x], lambda b: [b.Squeeze(x)])]

    m.output(m.Loop(40, True, body=subgraph(step, *COUNTERS)))
    with pytest.raises(weldnn.InputError, match="rank changes from trip to trip"):
        weldnn.load(m.data(), backends=[backend]).run(m.feeds)


@pytest.mark.opencl_variation
def test_three_ranks_and_a_branch_on_the_rank(backend):
    m = Sketch()
    x = m.input(value=TWO)
    above = [m.Greater(m.ReduceSum(x, keepdims=0), limit) for limit in (0.0, -9.0)]
    y = choose(
        m,
        above[0],
        lambda b: [x],
        lambda b: [choose(b, above[1], lambda b: [b.Gather(x, 0)], lambda b: [b.ReduceMax(x, keepdims=0)])],
    )
    is_matrix = m.Equal(m.Size(m.Shape(y)), 2)
    z = choose(m, is_matrix, lambda b: [b.Transpose(y, perm=[1, 0])], lambda b: [b.Unsqueeze(y, [0])])
    m.output(m.Mul(y, y), z, m.Expand(1.0, m.Concat([2], m.Shape(y), axis=0))).check(
        backend, feeds=[{x: ONE}, {x: NONE}]
    )


def test_a_branch_may_give_a_size_of_a_tensor_that_it_does_not_take(backend):
    m = Sketch(free=True)
    x = m.input("3", 2)
    shape, peak = m.Shape(x), m.ReduceMax(m.Exp(x), keepdims=0)
    y = choose(m, m.Greater(peak, 9.0), lambda b: [b.Expand(peak, shape)], lambda b: [b.Expand(1.0, shape)])
    m.output(m.Add(y, x)).check(backend, feeds=[{x: m.array(5, 2) + 9}])


def test_a_body_that_declares_its_counter_as_a_vector_gets_one(backend):
    m = Sketch()
    x = m.input(40, 2)
    body = subgraph(lambda b, trip, go: [go, b.Gather(x, trip)], (np.int64, [1]), (bool, []))
    m.output(m.Loop(40, True, body=body)).check(backend)


@pytest.mark.parametrize(
    ("chosen", "otherwise", "message"),
    [
        (lambda b, x: b.Gather(x, 7), lambda b, x: b.Gather(x, 8), "indices run from 7"),
        (lambda b, x: x, lambda b, x: b.ArgMax(x, keepdims=0), "float32 or int64"),
    ],
)
def test_branches_that_both_fail_or_differ_in_type_are_refused(chosen, otherwise, message):
    m = Sketch()
    x = m.input(3)
    m.output(choose(m, m.Greater(m.ReduceSum(x), 0.0), lambda b: [chosen(b, x)], lambda b: [otherwise(b, x)]))
    with pytest.raises(weldnn.InvalidModelError, match=message):
        weldnn.load(m.data(), backends=["reference"])


def test_a_loop_over_no_rows_may_have_a_body_that_needs_one(backend):
    m = Sketch()
    x = m.input(0, 3)
    body = subgraph(
        lambda b, trip, go, total: [go, b.Add(total, b.Gather(x, trip)), total], *COUNTERS, ANY_TENSOR
    )
    body.output[2].type.CopyFrom(value_type(np.float32, [3]))
    m.output(*m.Loop(0, True, m.input(3), body=body, outputs=2)).check(backend)


def test_alternatives_that_multiply_are_refused(monkeypatch):
    monkeypatch.setattr(weldnn.limits, "NODES", 600)
    m = Sketch()
    x = m.input(30, 20)
    flags = [m.Greater(m.ReduceSum(m.Gather(x, row)), 0.0) for row in range(30)]
    m.output(m.Sum(*(choose(m, flag, lambda b: [x], lambda b: [b.Gather(x, 0)]) for flag in flags)))
    with pytest.raises(weldnn.UnsupportedModelError, match="more nodes"):
        weldnn.load(m.data(), backends=["reference"])

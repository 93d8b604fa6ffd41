"""Branches, loops and sizes that data decides."""

import itertools
import tracemalloc

import numpy as np
import pytest

import weldnn
from weldnn import limits
from weldnn.runtime import interruption

from .models import agrees_with_onnx_runtime, counting_compilations, noise, onnx_bytes

BRANCHING = onnx_bytes(
    """g (float[n, 3] x) => (float[?, 3] y) {
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        chosen = If(positive) <
            then_branch = t () => (float[?, 3] doubled) { doubled = Concat<axis = 0>(x, x) },
            else_branch = e () => (float[?, 3] scaled) { scaled = Mul(x, w) }>
        y = Tanh(chosen)
    }""",
    zero=np.float32(0),
    w=noise(3),
)
LOOPING = onnx_bytes(
    """g (int64 trips, bool go, float[2] x) => (float[?] grown, float[?, 2] steps) {
        grown, steps = Loop(trips, go, x) <body = b (int64 i, bool again, float[?] v)
                => (bool on, float[?] longer, float[2] step) {
            on = Identity(again)
            number = Cast<to = 1>(i)
            step = Mul(x, number)
            longer = Concat<axis = 0>(v, step)
        }>
    }"""
)


def test_branches_of_different_shapes_on_a_cold_and_a_warm_start(backend, cache_folder):
    for _ in range(2):
        model = weldnn.load(BRANCHING, [backend])
        with counting_compilations() as compiled:
            for x in (np.abs(noise(2, 3)), -np.abs(noise(5, 3))):
                agrees_with_onnx_runtime(model, BRANCHING, {"x": x})
        assert compiled.call_count == 0
    on_host = set() if backend == "cpu" else {("host", 0)}
    assert {(kernel.backend, kernel.depth) for kernel in model.plan} == {(backend, 0), (backend, 1), *on_host}


def test_a_loop_that_grows_a_value_and_collects_another(backend):
    model = weldnn.load(LOOPING, [backend])
    for trips in (3, 1):
        agrees_with_onnx_runtime(
            model, LOOPING, {"trips": np.array(trips), "go": np.array(True), "x": noise(2)}
        )
    grown, steps = model.run({"trips": 4, "go": False, "x": noise(2)}).values()
    assert (grown.tolist(), steps.shape) == (noise(2).tolist(), (0, 2))
    profile = model.profile({"trips": 4, "go": True, "x": noise(2)}, runs=1)
    assert {timed.calls for timed in profile if timed.kernel.depth} == {4}


UNTIL = onnx_bytes(
    """g (int64 most, float[1] x) => (float[1] y) {
        y = Loop(most, yes, x) <body = b (int64 i, bool on, float[1] v) => (bool again, float[1] less) {
            less = Sub(v, one) again = Greater(less, zero) }> }""",
    yes=True,
    one=np.float32(1),
    zero=np.float32(0),
)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_only_a_loop_without_a_count_has_a_limit(monkeypatch, cache_folder, backend):
    monkeypatch.setattr(limits, "LOOP_TRIPS", 20)
    model = weldnn.load(UNTIL, [backend])
    for most, start in ((2**63 - 1, 20), (2**31 - 1, 20), (100, 50)):
        assert model.run({"most": most, "x": np.float32([start])})["y"] == 0
    with pytest.raises(weldnn.InputError, match="not ended after 20 trips"):
        model.run({"most": 2**31 - 1, "x": np.float32([21])})
    assert model.run({"most": 3, "x": np.float32([21])})["y"] == 18


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_caller_can_stop_a_loop(backend):
    model, calls = weldnn.load(UNTIL, [backend]), itertools.count()

    def stop_soon():
        if next(calls) > 5:
            raise TimeoutError

    with pytest.raises(TimeoutError), interruption.checking(stop_soon):
        model.run({"most": 2**31 - 2, "x": np.float32([np.inf])})
    assert model.run({"most": 3, "x": np.float32([21])})["y"] == 18


def test_the_memory_of_one_huge_result_is_given_back():
    data = onnx_bytes(
        """g (float[2] x) => (float y) {
            size = Cast<to = 7>(x) all = Expand(one, size) sums = CumSum(all, axis) y = ReduceMax<keepdims =
            0>(sums) }""",
        one=np.float32(1),
        axis=np.int64(1),
    )
    model = weldnn.load(data)
    tracemalloc.start()
    try:
        assert [model.run(np.float32([rows, 1000]))["y"] for rows in (20_000, 2, 2)] == [1000] * 3
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1 << 20 < 80e6 < peak
    with pytest.raises(weldnn.InputError, match="over the limit"):
        model.run(np.float32([2**30, 2**30]))
    with pytest.raises(weldnn.InputError, match="the size -3, which is out of range"):
        model.run(np.float32([-3, 2]))


def test_a_size_that_only_a_host_operator_knows(backend):
    data = onnx_bytes(
        """g (float[6] x) => (float[?, ?] ones, int64[2] shape) {
            places = NonZero(x)
            shape = Shape(places)
            ones = ConstantOfShape<value = float[1] {1}>(shape)
        }"""
    )
    model = weldnn.load(data, [backend])
    for x in ([0, 1, 0, 2, 3, 0], [0] * 6, [1] * 6):
        agrees_with_onnx_runtime(model, data, {"x": np.float32(x)})


def test_a_shape_computed_from_data(backend):
    data = onnx_bytes(
        """g (float[5] x) => (int64[?] y) {
            largest = ArgMax<keepdims = 0>(x) y = Range(zero, largest, one) }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    model = weldnn.load(data, [backend])
    for place in (3, 0, 4):
        agrees_with_onnx_runtime(model, data, {"x": np.eye(5, dtype=np.float32)[place]})

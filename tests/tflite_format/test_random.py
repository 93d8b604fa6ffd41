"""Random operators. `tests/onnx_format/test_random.py` has the finer tests of the same generator."""

import numpy as np
from onnx_format.test_random import assert_independent, assert_share
from tflite_writer import FLOAT, Type, invoke, litert

import weldnn
from tflite_format.cases import BOOL, INT64, Cases
from tflite_format.test_state_and_control import counted_loop


def runs(cases, backend, count=2, **options):
    model = weldnn.load(cases.to_bytes(), [backend], **options)
    feeds = {info.name: array for info, array in zip(model.inputs, cases.arrays)}
    return [np.stack(arrays) for arrays in zip(*(model.run(feeds).values() for _ in range(count)))]


def test_distributions_and_seeds_are_like_litert(backend):
    cases, shape = Cases(), np.int32([50, 100])
    cases.output(cases.add("RANDOM_UNIFORM", [shape], FLOAT, seed=1, seed2=2))
    cases.output(cases.add("RANDOM_STANDARD_NORMAL", [cases.given(shape)], FLOAT))
    logits = cases.given(np.log([[0.1, 0.6, 0.3]]), FLOAT)
    cases.output(cases.add("MULTINOMIAL", [logits, np.int32(5000)], INT64, seed2=3))
    ours, others = (runs(cases, backend, seed=seed) for seed in (1, 2))
    for actual, expected in zip(ours, invoke(litert(cases.to_bytes()), cases.arrays), strict=True):
        assert (actual.shape[1:], actual.dtype) == (expected.shape, expected.dtype)
        assert_independent(actual.reshape(2, -1))
    for level, share in ((0.1, 0.1), (0.7, 0.7), (1, 1)):
        assert_share(ours[0] < level, share)
    assert_share(ours[1] < -1, 0.1587)
    assert_share(ours[2] == 1, 0.6)
    assert [np.array_equal(*pair) for pair in zip(ours, others)] == [True, False, True]


def test_each_trip_of_a_loop_draws_anew(backend):
    def step(body, _, rows):
        drawn = [body.add("RANDOM_UNIFORM", [np.int32([1, 500])], FLOAT, seed=seed) for seed in (0, 0, 9)]
        return [body.add("CONCATENATION", [rows, *drawn], axis=0)]

    cases = Cases()
    for trips in (np.int32(3), cases.given(np.int32(3))):
        cases.output(*counted_loop(cases, trips, [cases.data((1, 500))], [Type(shape=(1, 500))], step))
    for rows in runs(cases, backend, seed=1):
        assert rows.shape == (2, 10, 500)
        assert_independent(rows[:, 1:].reshape(-1, 500))


def test_a_loop_that_ends_by_chance(backend):
    cases = Cases()
    test, body = cases.subgraph(), cases.subgraph()
    test.input((1,))
    test.output(
        test.add("LESS", [test.add("RANDOM_UNIFORM", [np.int32([1])], FLOAT), np.float32(0.75)], BOOL)
    )
    body.output(body.add("ADD", [body.input((1,)), np.float32(1)]))
    options = {"cond_subgraph_index": test.number, "body_subgraph_index": body.number}
    cases.output(cases.add("WHILE", [cases.given([0], FLOAT)], **options))
    (trips,) = runs(cases, backend, count=80, seed=1)
    assert_share(trips >= 3, 0.75**3)

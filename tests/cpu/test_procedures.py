"""Recurrent layers and other procedures that threads share."""

import numpy as np
import pytest
from onnx_format.sketch import Sketch, session
from support import assert_close

import weldnn


def agrees(m):
    """Gives the schedules of the procedures."""
    models = [weldnn.load(m.data(), threads=threads) for threads in (1, 3)]
    results = [list(model.run(m.feeds).values()) for model in models]
    for alone, shared, expected in zip(*results, session(m.data()).run(None, m.feeds), strict=True):
        np.testing.assert_array_equal(alone, shared)
        assert_close(shared, expected, 1e-4)
    assert {timed.calls for timed in models[1].profile(m.feeds, runs=1)} == {1}
    return [(kernel.schedule, kernel.operators) for kernel in models[0].plan]


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize(
    ("units", "batch", "free"), [(384, 1, True), (256, 13, False), (40, 1, False), (64, 2, True)]
)
def test_a_bidirectional_layer(kind, gates, units, batch, free):
    m = Sketch(free=free)
    weights = (m.array(2, gates * units, width) / np.float32(units**0.5) for width in (7, units))
    x = m.input("30", batch, 7)
    sequence, last = getattr(m, kind)(x, *weights, hidden_size=units, direction="bidirectional", outputs=2)
    layers = [(name, operators.count(kind)) for name, operators in agrees(m.output(sequence, last))]
    expected = [("generic, step by step", 1)] * 2 if units > 100 else [("generic", 2)]
    assert [layer for layer in layers if layer[1]] == expected


def test_a_layer_never_runs_beside_one_that_it_needs():
    m = Sketch()
    x = m.input(50, 1, 40)
    for _ in range(2):
        weights = (m.array(1, 160, 40) / np.float32(6) for _ in range(2))
        x = m.Squeeze(m.LSTM(x, *weights, hidden_size=40), [1])
    assert all(operators.count("LSTM") < 2 for _, operators in agrees(m.output(x)))


def test_wide_sums_and_scatters_of_a_size_from_data():
    m = Sketch()
    x = m.input(6, 200_000)
    rows = m.Gather(x, m.Reshape(m.NonZero(m.Greater(m.Gather(x, 0, axis=1), -0.5)), [-1]))
    # A scatter that gives an output has a schedule of its own.
    scattered = m.ScatterND(x, [[4], [1]], m.Neg(m.Slice(x, [0], [2])))
    m.output(m.CumSum(rows, 0), m.ScatterND(scattered, [[2], [1]], m.Slice(x, [3], [5])))
    assert [name for name, _ in agrees(m)].count("generic, step by step") == 2

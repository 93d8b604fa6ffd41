"""Random operators: their distributions, their seeds, and the same bits on every target."""

import itertools
import math
import pickle

import numpy as np
import pytest
from expr.running import run_formulas
from onnx import TensorProto, helper
from support import compile_options

import weldnn
from onnx_format.sketch import Sketch, session
from onnx_format.test_control import subgraph
from weldnn.compiler import build
from weldnn.ops.random import Threefry

COUNT = 20_000


@pytest.fixture(autouse=True)
def _same_names(monkeypatch):
    """A node's numbers follow from its name, which would otherwise depend on the tests that ran before."""
    monkeypatch.setattr("onnx_format.sketch._serials", itertools.count())


def draws(model, sketch, runs=1):
    """Each output, stacked over some runs."""
    return [np.stack(arrays) for arrays in zip(*(model.run(sketch.feeds).values() for _ in range(runs)))]


def assert_distributed(values, distribution):
    """Kolmogorov's test, at a level of 0.1%."""
    levels = np.vectorize(distribution)(np.sort(values.astype(float), axis=None))
    assert np.abs(levels - np.linspace(0, 1, values.size)).max() < 1.95 / math.sqrt(values.size)


def assert_share(hits, probability):
    assert abs(hits.mean() - probability) <= 4 * math.sqrt(probability * (1 - probability) / hits.size)


def assert_independent(rows):
    correlations = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(correlations).max() < 5 / math.sqrt(rows.shape[1])


def test_threefry_gives_the_answers_that_its_authors_list(target):
    keys, counters, expected = (
        np.array(column, np.uint64).view(np.int64)
        for column in (
            [0, 2**64 - 1, 0x03707344_13198A2E],
            [0, 2**64 - 1, 0x85A308D3_243F6A88],
            [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C],
        )
    )
    found = run_formulas(target, {"words": (Threefry().formula, keys, counters)})
    np.testing.assert_array_equal(found["words"], expected)


def every_operator():
    m = Sketch(free=True)
    x = m.input(str(COUNT // 5), 5)
    logits = m.input(value=[[0, -np.inf, 1, np.nan, -1], [1e6, 1e6, np.inf, -1e6, 1e6 - 1]])
    m.output(m.RandomUniform(shape=[COUNT], low=-2.0, high=6.0), m.RandomUniformLike(x))
    m.output(m.RandomNormal(shape=[2, COUNT // 2], mean=3.0, scale=0.5), m.RandomNormalLike(x))
    m.output(m.Multinomial(logits, sample_size=COUNT), m.RandomUniformLike(x, dtype=TensorProto.FLOAT16))
    m.output(m.Bernoulli(m.input(value=np.tile([0, 0.2, 1], (COUNT, 1))), dtype=TensorProto.BOOL))
    return m.output(*m.Dropout(x, 0.75, True, outputs=2)), m.feeds[x]


def test_distributions():
    m, x = every_operator()
    wide, unit, shifted, normal, classes, halves, hits, dropped, mask = (
        weldnn.load(m.data(), seed=1).run(m.feeds).values()
    )
    assert_distributed(wide, lambda value: (value + 2) / 8)
    assert_distributed(unit, lambda value: value)
    for standard in (normal, (shifted - 3) * 2):
        assert_distributed(standard, lambda value: math.erfc(-value / math.sqrt(2)) / 2)
    assert_independent(np.stack([array.ravel() for array in (wide, unit, shifted, normal, np.roll(unit, 1))]))
    assert (halves.dtype, halves.max(), classes.dtype) == (np.float16, 1 - 2**-11, np.int32)
    for row, weights in zip(classes, np.array([[1, 0, math.e, 0, 1 / math.e], [1, 1, 0, 0, 1 / math.e]])):
        for number, weight in enumerate(weights):
            assert_share(row == number, weight / weights.sum())
    for column, probability in zip(hits.T, (0, 0.2, 1)):
        assert_share(column, probability)
    assert_share(mask, 0.25)
    np.testing.assert_array_equal(dropped, np.where(mask, x * 4, 0))


def test_every_target_draws_the_same_bits(target):
    m, _ = every_operator()
    with compile_options(target) as options:
        model = weldnn.load(m.data(), seed=2**64 - 1, **options)
    judge = weldnn.load(m.data(), "reference", seed=2**64 - 1)
    for actual, expected in zip(draws(model, m, 2), draws(judge, m, 2), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_a_draw_fuses_into_its_reader():
    m = Sketch()
    x = m.input(8, 64)
    m.output(m.Add(x, m.Mul(m.RandomNormalLike(x), m.Exp(x))))
    (kernel,) = (kernel for kernel in weldnn.load(m.data()).plan if "RandomNormal" in kernel.operators)
    assert "multiply_add" in kernel.operators


def test_seeds(monkeypatch):
    m = Sketch()
    m.output(
        m.RandomUniform(shape=[500]), *(m.RandomUniform(shape=[500], seed=seed) for seed in (3.0, 3.0, 4.0))
    )
    model = weldnn.load(m.data(), seed=0)
    first = draws(model, m, 2)
    monkeypatch.setattr(build, "build_module", lambda *_: pytest.fail("another seed has compiled"))
    model.reset()
    for same in (model, weldnn.load(m.data(), seed=np.int8(0)), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(draws(same, m, 2), first)
    unseeded = weldnn.load(m.data())
    others = [
        draws(other, m, 2) for other in (weldnn.load(m.data(), seed=1), weldnn.load(m.data()), unseeded)
    ]
    unseeded.reset()
    others.append(draws(unseeded, m, 2))
    assert_independent(np.concatenate([first[1], first[3], first[0], *(other[0] for other in others)]))
    for other in others:
        np.testing.assert_array_equal(other[1:], [first[1], first[1], first[3]])
    # ONNX Runtime treats a node's own seed likewise.
    judge = session(m.data())
    once, twice, afresh = (each.run(None, {}) for each in (judge, judge, session(m.data())))
    np.testing.assert_array_equal(afresh[1:3], [once[1], once[1]])
    assert_independent(np.stack([once[1], once[3], twice[1]]))


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "7"])
def test_a_bad_seed_is_refused(seed):
    m = Sketch()
    with pytest.raises(weldnn.InputError, match="seed is"):
        weldnn.load(m.output(m.RandomUniform(shape=[1])).data(), seed=seed)


def test_loops_branches_and_functions_draw_anew(backend):
    """The last node has a seed, so it draws the same whether the loops are unrolled or not."""

    def sketch(is_counted):
        m = Sketch()
        body = [helper.make_node("RandomNormal", [], ["noise"], shape=[500])]
        m.functions.append(
            helper.make_function("local", "Noise", [], ["noise"], body, [helper.make_opsetid("", 21)])
        )
        x = m.input(20, value=np.full(20, 2))
        trips = 2 if is_counted else m.Cast(m.ReduceMax(x, keepdims=0), to=TensorProto.INT64)
        types = (np.int64, []), (np.bool_, [])

        def inner(b, trip, condition):
            noise = subgraph(lambda c: [c.Noise(domain="local")])
            chosen = b.If(
                b.Equal(b.ReduceMin(x, keepdims=0), b.Cast(b.Add(trip, 1), to=1)),
                then_branch=noise,
                else_branch=noise,
            )
            return [
                condition,
                b.Concat(chosen, b.Noise(domain="local"), b.RandomNormal(shape=[500], seed=1.0), axis=0),
            ]

        outer = subgraph(lambda b, _, more: [more, b.Loop(trips, None, body=subgraph(inner, *types))], *types)
        return m.output(m.Loop(trips, None, body=outer))

    counted, driven = (
        draws(weldnn.load(m.data(), [backend], seed=5), m, 2)[0] for m in map(sketch, (True, False))
    )
    for result in (counted, driven):
        assert result.shape == (2, 2, 2, 1500)
        assert_independent(result.reshape(-1, 500))
    np.testing.assert_array_equal(counted[..., 1000:], driven[..., 1000:])


def test_a_model_that_draws_nothing_has_no_state():
    m = Sketch()
    x = m.input(4)
    m.RandomNormalLike(x)
    m.output(m.Dropout(x, 0.5, False), m.Dropout(x, 0.0, True))
    assert not m.check("reference").state[0]

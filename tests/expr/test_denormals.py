"""A denormal constant in a model does what it does in ONNX Runtime, which keeps denormals."""

import dataclasses

import numpy as np
import pytest
from gpu.cases import require
from onnx_format.sketch import Sketch, session
from support import compile_options

import weldnn
from weldnn.backends.gpu import opencl

EPSILON = 1e-40
_ROWS = np.float32([[0] * 20, [0, 1, 2, 3] * 5, [1e-20, 0, 2e-20, 1e-19] * 5])


def _guards(s, x):
    """Results that are finite, or true, only thanks to an epsilon."""
    total = s.ReduceSum(x, [1])
    return [
        s.Div(x, s.Add(x, EPSILON)),
        s.Log(s.Add(x, 1e-45)),
        s.Log(s.Max(x, 1e-42)),
        s.Div(x, s.Clip(x, 1e-38)),
        s.Reciprocal(s.Sqrt(s.Add(x, EPSILON))),
        s.Div(x, s.Where(s.Equal(x, 0.0), EPSILON, x)),
        s.Pow(s.Add(x, EPSILON), -0.3),
        s.Less(s.Neg(x), EPSILON),
        # The guarded sum is stored by one kernel, and read by another.
        s.Div(x, s.Add(total, EPSILON)),
        s.Div(x, s.Sub(total, -EPSILON)),
        s.LayerNormalization(x, np.ones(20, np.float32), epsilon=EPSILON),
        s.RMSNormalization(x, np.ones(20, np.float32), epsilon=EPSILON),
    ]


def _tiny_values(s, x):
    """Results that need the arithmetic around the epsilon to keep denormals too."""
    squares = s.Mul(x, x)
    root = s.Sqrt(s.Add(s.ReduceSum(squares, [1]), EPSILON))
    logits = s.input(value=np.arange(60).reshape(3, 20) * -5.0)
    weights = np.abs(s.array(20, 20))
    return [
        s.Max(x, 1e-42),
        s.Greater(squares, 2e-40),
        s.Div(squares, s.Mul(root, root)),
        s.Div(x, s.Add(x, np.geomspace(1e-44, 1e-3, 20, dtype=np.float32))),
        s.Log(s.Add(s.Softmax(logits), EPSILON)),
        s.Div(x, s.Add(s.MatMul(x, weights), EPSILON)),
        s.Div(x, s.MatMul(s.Add(x, EPSILON), weights)),
        s.Div(x, s.Add(s.MatMul(x, weights), 1e-30)),
        s.Log(s.Pad(x, [0, 1, 0, 1], EPSILON)),
        s.Div(x, s.Mul(s.Add(x, 1e-30), 1e-10)),
    ]


def _sketch(*kinds):
    """Each result has an input of its own, so that no other result's epsilon turns denormals on for it."""
    sketch = Sketch(23)
    for kind in kinds:
        for number in range(len(kind(Sketch(), "x"))):
            sketch.output(kind(sketch, sketch.input(value=_ROWS))[number])
    return sketch


def test_epsilons_guard(target):
    if target == "opencl" and opencl.open_driver(0).target.flushes_denormals:
        pytest.skip("the device flushes denormals")
    sketch = _sketch(_guards, _tiny_values)
    with compile_options(target) as options:
        results = weldnn.load(sketch.data(), **options).run(sketch.feeds)
    for number, expected in enumerate(session(sketch.data()).run(None, sketch.feeds)):
        # Denormals near the epsilon have 16 bits.
        np.testing.assert_allclose(results[sketch.outputs[number]], expected, 1e-4, err_msg=str(number))


def test_other_kernels_of_the_model_still_flush():
    sketch = Sketch()
    x = sketch.input(value=_ROWS)
    logarithm = sketch.Log(sketch.Add(sketch.MatMul(x, np.abs(sketch.array(20, 20))), EPSILON))
    tiny = sketch.MatMul(logarithm, np.full((20, 20), 1e-3, np.float32))
    sketch.output(logarithm, sketch.Mul(tiny, sketch.input(value=[1e-39])))
    guarded, flushed = weldnn.load(sketch.data(), backends=["cpu"]).run(sketch.feeds).values()
    assert np.isfinite(guarded).all() and not flushed.any()


def test_epsilons_guard_on_a_device_without_denormals(monkeypatch, tmp_path):
    require("opencl")
    driver = opencl.open_driver(0)
    monkeypatch.setattr(driver, "target", dataclasses.replace(driver.target, flushes_denormals=True))
    monkeypatch.setattr(driver, "_options", driver._options + b" -cl-denorms-are-zero")
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path))
    sketch = _sketch(_guards)
    sketch.output(sketch.Mul(sketch.input(value=[1e-30]), 1e-10))
    *results, product = weldnn.load(sketch.data(), backends=["opencl"]).run(sketch.feeds).values()
    if product.any():
        pytest.skip("the device keeps denormals even when asked not to")
    for actual, expected in zip(results, session(sketch.data()).run(None, sketch.feeds)):
        assert np.isfinite(actual).all()
        is_ordinary = np.abs(expected) < 10
        np.testing.assert_allclose(actual[:2][is_ordinary[:2]], expected[:2][is_ordinary[:2]], 1e-5)

"""The atan2 that exporters write out, on a spectrum, against NumPy's angle."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import weldnn
from onnx_format.sketch import Sketch


def torchscript(m, y, x):
    angle = m.Atan(m.Div(y, x))
    return m.Where(
        m.Less(x, 0.0), m.Where(m.Greater(y, 0.0), m.Add(angle, math.pi), m.Sub(angle, math.pi)), angle
    )


def dynamo(m, y, x):
    result = torchscript(m, y, x)
    return m.Where(m.IsNaN(result), 0.0, result)


def tf2onnx(m, y, x):
    y_sign, x_sign = m.Sign(y), m.Sign(x)
    turns = m.Mul(m.Add(y_sign, m.Mul(x_sign, m.Sub(m.Mul(y_sign, y_sign), 1.0))), m.Sub(x_sign, 1.0))
    has_run = m.Mul(x_sign, x_sign)
    return m.Add(m.Mul(has_run, m.Atan(m.Div(y, m.Add(x, m.Sub(has_run, 1.0))))), m.Mul(turns, -math.pi / 2))


def with_halves(m, y, x):
    """As a converter to float16 leaves it, with the arctangent kept in float32."""
    zero, pi = np.float16(0), np.float16(math.pi)
    y, x = (m.Cast(part, to=TensorProto.FLOAT16) for part in (y, x))
    angle = m.Cast(m.Atan(m.Cast(m.Div(y, x), to=TensorProto.FLOAT)), to=TensorProto.FLOAT16)
    return m.Where(m.Less(x, zero), m.Where(m.Greater(y, zero), m.Add(angle, pi), m.Add(angle, -pi)), angle)


@pytest.mark.opencl_variation(length=[20, 90])
@pytest.mark.parametrize("length", [20, 90, 128])
def test_the_phase_of_a_spectrum_is_the_true_one(backend, length):
    m = Sketch(17)
    frames = m.array(12, length)
    frames[0], frames[1] = 0.0, -0.0
    signal = m.input(value=frames.reshape(1, -1))
    spectrum = m.Div(m.Transpose(m.STFT(signal, length, None, length), perm=[0, 2, 1, 3]), 2.0)
    y, x = (m.Gather(spectrum, part, axis=3) for part in (1, 0))
    m.output(*(form(m, y, x) for form in (torchscript, dynamo, tf2onnx, with_halves)))
    expected = np.angle(np.fft.rfft(frames.astype(float)) + 0.0).T[None]
    assert {0, np.pi} == {*expected[0, 0]} == {*expected[0, -1]}
    for actual in weldnn.load(m.data(), [backend]).run(m.feeds).values():
        np.testing.assert_allclose(actual, expected, atol=2e-3 if actual.dtype == np.float16 else 1e-4)


def test_elsewhere_the_formula_stays_as_written(backend):
    m = Sketch(17)
    spectrum = m.DFT(m.input(1, 8, 1))
    y, x = m.input(value=[0, 0, 1, -1]), m.input(value=[-1, 0, -1, -1])
    m.output(spectrum, torchscript(m, y, x), dynamo(m, y, x)).check(backend)

"""Rare attributes and types, which are easily misread. Judged by ONNX Runtime, or else by the definition."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import weldnn
from onnx_format.sketch import Sketch

MICROSOFT = {"domain": "com.microsoft"}
# In float32 each quotient is a whole number, and in float64 just above it.
RANGES = [(0.0, 1.0, 0.04), (0.0, 10.5, 0.7), (0.0, -0.6, -0.1), (-1e-9, 1.0, 0.5)]


def results(sketch, backend):
    return list(weldnn.load(sketch.data(), backends=[backend]).run(sketch.feeds).values())


def test_the_length_of_a_range(backend):
    m = Sketch(free=True)
    bounds = [m.input(value=bound) for bound in RANGES[0]]
    size = m.Cast(m.Squeeze(m.Shape(m.input("7"))), to=TensorProto.FLOAT)
    # A maximum of so many elements is data, which is measured at each run.
    limit = m.Cast(m.ReduceMax(m.input(value=[30000] * 20, dtype=np.int32), keepdims=0), to=TensorProto.INT16)
    m.output(
        m.Range(*bounds),
        m.Range(0.0, size, 0.7),
        m.Range(np.int16(-30000), limit, np.int16(7000)),
        *(m.Range(*stored) for stored in RANGES),
    )
    feeds = [dict(zip(bounds, (np.array(bound, np.float32) for bound in given))) for given in RANGES[1:]]
    model = m.check(backend, feeds=feeds)
    with pytest.raises(weldnn.InputError, match="too long"):
        model.run(m.feeds | {bounds[2]: np.array(0, np.float32)})


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32])
def test_gemm_of_integers(backend, dtype):
    m, sign = Sketch(), 1 if dtype is np.uint32 else -1
    left, right = np.array([[20001, 3], [7 * sign, 1]]), np.array([[30001, 5], [1, 11 * sign]])
    addend, factors = np.array([3, 5 * sign]), [(0.5, 1.0), (0.1, 2.5), (1.0, 0.25), (3.0, 2.0), (1.0, 1.0)]
    x = m.input(value=left, dtype=dtype)
    for alpha, beta in factors:
        m.output(m.Gemm(x, right.astype(dtype), addend.astype(dtype), alpha=alpha, beta=beta))
    for result, pair in zip(results(m, backend), factors, strict=True):
        alpha, beta = (Fraction(float(np.float32(factor))) for factor in pair)
        exact = (left @ right).astype(object) * alpha + addend.astype(object) * beta
        assert result.dtype == dtype
        assert result.tolist() == [[math.trunc(value) for value in row] for row in exact]


def test_a_factor_brings_a_product_of_halves_back_into_range(backend):
    m = Sketch()
    x, weights = m.input(value=[[300, 400]], dtype=np.float16), np.float16([[300, 1], [200, 2]])
    m.output(
        m.Gemm(x, weights, alpha=1e-3),
        m.FusedMatMul(x, weights, alpha=1e-3, **MICROSOFT),
        m.Einsum(x, weights, np.float16([[1e-3, 0], [0, 1e-3]]), equation="ij,jk,kl->il"),
    )
    for result in results(m, backend):
        np.testing.assert_allclose(result, np.float16([[170, 1.1]]), rtol=2e-3, strict=True)


def test_a_quantisation_divides_in_its_stated_precision(backend):
    m = Sketch(23)
    values, zero = np.linspace(-3000, 3000, 101), np.int16(0)
    halves, singles = m.input(value=values, dtype=np.float16), m.input(value=values + 0.3)
    m.output(
        m.QuantizeLinear(halves, np.float16(0.3), zero),
        m.QuantizeLinear(halves, m.input(value=0.7, dtype=np.float16), zero),
        m.QuantizeLinear(singles, np.float16(0.3), zero),
        m.QuantizeLinear(singles, 0.3, zero, precision=TensorProto.FLOAT16),
        m.QuantizeLinear(halves, np.float16(0.25), zero, precision=TensorProto.FLOAT),
    )
    m.check(backend)
    m = Sketch(23)
    m.output(m.QuantizeLinear(m.input(value=values), 0.3, zero, precision=TensorProto.BFLOAT16))
    expected = np.rint(values.astype(ml_dtypes.bfloat16) / ml_dtypes.bfloat16(0.3))
    np.testing.assert_array_equal(*results(m, backend), expected.astype(np.int16))


def test_a_quantised_average_divides_by_its_whole_window(backend):
    m = Sketch()
    scaling = 0.1, np.uint8(3)
    x = m.input(1, 6, 6, 6, dtype=np.uint8)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1, **MICROSOFT}
    for counted, last in [(1, 0), (1, 1), (0, 0)]:
        m.output(
            m.QLinearAveragePool(
                x, *scaling, *scaling, count_include_pad=counted, channels_last=last, **window
            )
        )
    m.check(backend, steps=1)


@pytest.mark.parametrize("free", [False, True])
def test_a_pool_with_negative_automatic_padding(backend, free):
    m = Sketch(free=free)
    x = m.input(1, 2, "10", "9")
    for padding in ("SAME_UPPER", "SAME_LOWER"):
        m.output(m.AveragePool(x, kernel_shape=[1, 2], strides=[5, 5], auto_pad=padding))
    m.check(backend, feeds=[{x: m.array(1, 2, 13, 6)}] * free)


@pytest.mark.parametrize(
    "gate",
    [
        {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.3], "activation_beta": [0.2]},
        {"activations": ["Softsign", "Tanh", "Tanh"], "clip": 0.7},
    ],
)
def test_a_coupled_forget_gate_is_one_less_the_input_gate(backend, gate):
    m = Sketch()
    weights = m.array(1, 12, 4), m.array(1, 12, 3), m.array(1, 24)
    # The second sequence is empty.
    lengths, states = m.input(value=[5, 0], dtype=np.int32), [m.input(1, 2, 3), m.input(1, 2, 3)]
    inputs = m.input(5, 2, 4), *weights, lengths, *states, m.array(1, 9)
    m.output(*m.LSTM(*inputs, hidden_size=3, input_forget=1, outputs=3, **gate)).check(backend)


def test_an_old_batch_norm_with_outputs_for_statistics_trains(backend):
    m = Sketch(9)
    vectors = (abs(m.array(3)) for _ in range(4))
    m.output(*m.BatchNormalization(m.input(4, 3, 2), *vectors, momentum=0.7, outputs=5)[:3]).check(backend)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_missing_bound_of_a_clip_is_finite(backend, dtype):
    m = Sketch()
    x, bound = m.input(value=[-np.inf, -1, 2, np.inf], dtype=dtype), m.input(value=1, dtype=dtype)
    m.output(m.Clip(x, dtype(0)), m.Clip(x, None, dtype(0)), m.Clip(x, bound), m.Clip(x, dtype(2), bound))
    m.check(backend, tolerance=0)


def test_a_clip_with_one_bound_between_quantisations(backend):
    m = Sketch()
    real = m.DequantizeLinear(m.input(1, 2, 4, 4, dtype=np.int8), 0.02, np.int8(3))
    weights = m.DequantizeLinear(m.array(3, 2, 1, 1, dtype=np.int8), 0.01, np.int8(0))
    m.output(m.QuantizeLinear(m.Clip(m.Conv(real, weights), 0.0), 0.03, np.int8(-9))).check(backend, steps=1)


def test_lists_that_are_empty_or_open_ended(backend):
    m = Sketch()
    x, nothing = m.input(3, 4), np.int64([])
    m.output(m.Pad(x, nothing, None, nothing), m.Slice(x, [-1, 2], [2**63 - 1, 2**31 - 1], [0, 1], [-1, -2]))
    m.check(backend)


def test_selections_among_nan_and_inverted_boxes(backend):
    m = Sketch()
    x = m.input(value=[[1, np.nan, -np.inf, 0.0, -0.0, np.inf, -2, 0.0]])
    boxes = m.input(value=[[[0, 0, 4, 4], [0, 0, -4, -4], [0, 1, 4, 4]]])
    m.output(*m.TopK(x, [8], outputs=2), *m.TopK(x, [8], largest=0, outputs=2))
    m.output(m.NonMaxSuppression(boxes, [[[0.9, 0.8, 0.7]]], [3], [0.5], center_point_box=1)).check(backend)


def test_the_norm_of_large_integers(backend):
    m = Sketch()
    rows = [[0, 0], [3, -4], [1, 1], [300000003, 400000004], [300000003, 400000003], [2**38 + 1, -(2**20)]]
    m.output(m.ReduceL2(m.input(value=rows, dtype=np.int64), [1], keepdims=0))
    assert results(m, backend)[0].tolist() == [math.isqrt(a * a + b * b) for a, b in rows]


def test_a_crop_of_an_image_of_free_size(backend):
    m = Sketch(free=True)
    x, region = m.input(1, 2, "5", "7"), [0, 0, 0.25, 0.5, 1, 1, 0.75, 1.0]
    crop = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    m.output(m.Resize(x, region, None, [1, 2, 4, 3], **crop)).check(backend)


def test_scales_and_biases_that_broadcast(backend):
    m = Sketch()
    rows, columns = (m.input(2, 8, dtype=np.uint8), 0.02, np.uint8(99)), m.array(8, 3, dtype=np.int8) // 2
    scales, zeros = np.float32([0.01, 0.02, 0.03]), np.zeros(3, np.int8)
    m.output(
        m.QGemm(*rows, columns, scales, zeros, np.int32(3000), **MICROSOFT),
        m.QGemm(*rows, columns, scales, zeros, np.int32([[3000], [-900]]), **MICROSOFT),
        m.DynamicQuantizeMatMul(m.input(8), columns, scales[None], **MICROSOFT),
    )
    m.check(backend)

"""Elementwise operators and reductions, against LiteRT."""

import numpy as np
import pytest
from tflite_writer import FLOAT, RELU, RELU6, RELU_N1_TO_1, Type

import weldnn
from tflite_format.cases import BOOL, INT8, INT16, INT32, INT64, UINT8, Cases, rescaled, type_name

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
RELUS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")


def unit_range(kind, low=0):
    """The quantisation that TFLite prescribes for results from `low` (0 or -1) to 1."""
    if kind.dtype == np.int16:
        return Type(np.int16, 2**-15)
    middle = 128 * (kind.dtype == np.uint8)
    return Type(kind.dtype, 1 / 128, middle) if low else Type(kind.dtype, 1 / 256, middle - 128)


def test_float_functions(backend):
    cases = Cases()
    x, positive = cases.data((3, 19), low=-7, high=7), cases.data((3, 19), low=0.01)
    for name in ("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "SIGN", "SIN"):
        cases.check(name, [x])
    for name in ("SQUARE", "TANH", "GELU", "LOG_SOFTMAX", *RELUS):
        cases.check(name, [x])
    for name in ("LOG", "SQRT", "RSQRT"):
        cases.check(name, [positive])
    cases.check("ROUND", [cases.given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6], FLOAT)])
    cases.check("GELU", [x], approximate=True)
    cases.check("LEAKY_RELU", [x], alpha=1.3)
    cases.check("SOFTMAX", [x], beta=0.7)
    cases.check("PRELU", [x, cases.values((19,))])
    cases.check("POW", [positive, x])
    cases.check(
        "ATAN2", [cases.given([0, 0, 0, 1, -1, 2, -3], FLOAT), cases.given([0, 1, -1, 0, -2, 3, 1], FLOAT)]
    )
    cases.check("ADD_N", [x, positive, x])
    cases.run(backend)


@pytest.mark.parametrize("kind", [FLOAT, INT32, INT64], ids=type_name)
def test_binary_operators(backend, kind):
    cases = Cases()
    column, row = cases.data((5, 1), kind), cases.given([[3, -2, 7, -5, 1, 9]], kind)
    for name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "FLOOR_MOD"):
        cases.check(name, [column, row])
    for name in COMPARISONS:
        cases.check(name, [cases.given([[3], [-5], [0]], kind), row], BOOL)
    if kind is not INT64:
        for name in ("DIV", "FLOOR_DIV", "SQUARED_DIFFERENCE"):
            cases.check(name, [column, row])
        cases.check("POW", [row, cases.given([[0], [1], [3]], kind)])
    cases.check("SUB", [row, column], fused_activation_function=RELU6)
    cases.check("NEG", [row])
    cases.run(backend)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_float64_and_uint64(backend):
    """LiteRT has few kernels for these. NumPy judges some that it lacks."""
    cases, double, unsigned = Cases(), Type(np.float64), Type(np.uint64)
    x, y = cases.data((3, 19), double), cases.values((3, 19), double)
    for name, inputs in (("SIGN", [x]), ("ATAN2", [x, y]), ("RESHAPE", [x, np.int32([57])])):
        cases.check(name, inputs, double, tolerance=1e-15)
    for source, kind in (
        (x, FLOAT),
        (cases.given([2**53 - 1, -7], INT64), double),
        (cases.data((5,)), double),
    ):
        cases.check("CAST", [source], kind, tolerance=0)
    cases.check("CAST", [cases.given([2**40 + 1.5, -(2**31) + 0.5], double)], INT64)
    cases.check("BUCKETIZE", [cases.given([1 - 1e-12, 1, 1e300], double)], INT32, boundaries=[0.5, 1.0])
    cases.check("RESHAPE", [cases.given([2**64 - 1, 3], unsigned), np.int32([2, 1])], unsigned)
    cases.run(backend)

    cases = Cases()
    x, weights = cases.data((3, 19), double), cases.values((5, 19), double)
    cases.output(
        cases.add("SOFTMAX", [cases.add("FULLY_CONNECTED", [x, weights, None], double)], double, beta=1.0)
    )
    cases.output(cases.add("CAST", [cases.given([-1, 2.0**63 + 2048, 1e30], double)], unsigned))
    model = weldnn.load(cases.to_bytes(), backends=[backend])
    shares, saturated = model.run(
        {info.name: array for info, array in zip(model.inputs, cases.arrays)}
    ).values()
    powers = np.exp(cases.arrays[0] @ weights.T)
    np.testing.assert_allclose(shares, powers / powers.sum(1, keepdims=True), 1e-13)
    assert saturated.tolist() == [0, 2**63 + 2048, 2**64 - 1]


def test_broadcasts_in_both_orders(backend):
    cases = Cases()
    image = cases.data((1, 3, 3, 6), low=1)
    for other in (cases.data((3, 1), low=1), cases.data((), low=1), cases.data((2, 1, 2, 1, 3, 1), low=1)):
        cases.check("SUB", [image, other], fused_activation_function=RELU_N1_TO_1)
        cases.check("SUB", [other, image], fused_activation_function=RELU)
    for other in (cases.data((3, 1), low=1), cases.data((), low=1)):
        cases.check("DIV", [image, other])
        cases.check("DIV", [other, image])
    cases.run(backend)


def test_logic_and_casts(backend):
    cases = Cases()
    mask, other, x, y = (
        cases.data((4, 5), BOOL),
        cases.data((5,), BOOL),
        cases.data((4, 5)),
        cases.data((4, 5)),
    )
    cases.check("LOGICAL_AND", [mask, other])
    cases.check("LOGICAL_OR", [other, mask])
    cases.check("LOGICAL_NOT", [mask])
    cases.check("BITWISE_XOR", [cases.data((7,), INT32), cases.data((7,), INT32)])
    cases.check("RIGHT_SHIFT", [cases.data((3,), INT32), [0, 2, 40]])
    cases.check("SELECT", [mask, x, y], FLOAT)
    cases.check("SELECT", [cases.given([True, False, False, True]), x, y], FLOAT)
    cases.check("SELECT_V2", [other, x, cases.data((4, 1))], FLOAT)
    cases.check("SELECT_V2", [other, cases.data((4, 5), INT8), cases.data((), INT8)], INT8, steps=0)
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        cases.check(name, [cases.data((9, 2), BOOL), [1]])
    for dtype in (np.int32, np.int64, np.int8, np.int16, np.bool_, np.float16):
        there = cases.check("CAST", [cases.data((11,), low=-90, high=90)], Type(dtype))
        cases.check("CAST", [there], FLOAT)
    # A cast takes the stored values, whatever they stand for.
    cases.check("CAST", [cases.data((11,), UINT8)], FLOAT)
    cases.check("CAST", [cases.data((11,), INT32)], Type(np.uint8))
    cases.run(backend)


@pytest.mark.parametrize("kind", [INT8, UINT8, INT16], ids=type_name)
def test_quantised_operators(backend, kind):
    cases = Cases()
    x, y, wider = cases.data((3, 40), kind), cases.data((40,), rescaled(kind, 0.7)), rescaled(kind, 1.9, -9)
    same = cases.data((40,), kind)
    for name in ("ADD", "SUB"):
        cases.check(name, [x, y], wider, pot_scale_int16=False)
    cases.check("ADD", [x, y], wider, fused_activation_function=RELU6, pot_scale_int16=False)
    cases.check("MUL", [x, y], rescaled(kind, 3))
    for name in ("MAXIMUM", "MINIMUM"):
        cases.check(name, [x, same], steps=0)
    for name in ("RELU", "RELU6"):
        cases.check(name, [x], kind if name == "RELU6" else wider)
    cases.check("LEAKY_RELU", [x], wider, alpha=0.2)
    # LiteRT's 16-bit functions interpolate in tables of 256 or 512 entries.
    coarse = 8 if kind is INT16 else 1
    cases.check("LOGISTIC", [x], unit_range(kind), steps=coarse)
    cases.check("TANH", [x], unit_range(kind, -1), steps=coarse)
    cases.check("SOFTMAX", [x], unit_range(kind), steps=coarse, beta=1.0)
    cases.check("DEQUANTIZE", [x], FLOAT)
    cases.check("QUANTIZE", [x], wider)
    cases.check("QUANTIZE", [cases.data((90,), low=-5, high=5)], kind)
    if kind is not INT16:
        cases.check("QUANTIZE", [x], UINT8 if kind is INT8 else INT8)
        cases.check("HARD_SWISH", [x], wider)
        cases.check("PRELU", [x, y], rescaled(kind, 3))
        cases.check("LOG_SOFTMAX", [x], Type(kind.dtype, 1 / 16, np.iinfo(kind.dtype).max))
        # LiteRT overflows on a numerator of one step.
        cases.check("DIV", [cases.data((40,), kind, -3, -0.1), cases.data((40,), kind, 1, 3)], wider)
        for name in (*RELUS[2:], "GELU"):
            cases.check(name, [x], rescaled(kind, 0.6))
        for name in COMPARISONS:
            cases.check(name, [x, same], BOOL)
    if kind is not UINT8:
        cases.check("ABS", [x], wider)
        cases.check("EXP", [cases.data((40,), kind, low=-3, high=1)], kind, steps=coarse)
    if kind is INT8:
        positive = cases.data((40,), kind, low=0.2)
        for name in ("RSQRT", "SQRT", "LOG"):
            cases.check(name, [positive])
        cases.check("ELU", [x])
        cases.check("SQUARED_DIFFERENCE", [x, y], rescaled(kind, 9, -100))
    cases.run(backend)


@pytest.mark.parametrize("kind", [FLOAT, INT32, INT8, UINT8, INT16], ids=type_name)
def test_reductions(backend, kind):
    cases = Cases()
    x = cases.data((2, 3, 4, 5), kind)
    cases.check("MEAN", [x, [1, 2]], rescaled(kind, 0.6), keep_dims=True)
    cases.check("MEAN", [x, [-1, 0, 3]])
    cases.check("SUM", [x, np.int32(1)], rescaled(kind, 3))
    cases.check("REDUCE_MAX", [x, [0, 2]], steps=0)
    cases.check("REDUCE_MIN", [x, [0, 1, 2, 3]], steps=0, keep_dims=True)
    if kind is not UINT8:
        cases.check("REDUCE_PROD", [x, [0]], rescaled(kind, 4), steps=2 if kind.scale else 0)
    if kind is not INT16:
        cases.check("ARG_MAX", [x, [2]], INT32, output_type=2)
        cases.check("ARG_MIN", [x, np.int64(-1)], INT64, output_type=4)
    if kind.scale is None:
        cases.check("SUM", [x, np.zeros(0, np.int32)])
        cases.check("CUMSUM", [x, np.int32(-2)])
        cases.check("CUMSUM", [x, np.int32(3)], exclusive=True, reverse=True)
    cases.run(backend)


def test_complex_numbers(backend):
    cases, complex64 = Cases(), Type(np.complex64)
    spectrum = cases.check("RFFT2D", [cases.data((2, 5, 20)), [4, 32]], complex64)
    cases.check("RFFT2D", [cases.data((3, 1, 200)), [1, 128]], complex64)
    moved = cases.add("TRANSPOSE", [cases.add("RESHAPE", [spectrum, [8, -1]]), [1, 0]], complex64)
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        cases.check(name, [cases.add("RESHAPE", [spectrum, [8, -1]])], FLOAT)
    cases.check("COMPLEX_ABS", [moved], FLOAT)
    given = cases.given(np.array([1 + 2j, -3 + 0.5j], np.complex64))
    cases.check("CAST", [given], FLOAT)
    cases.check("CAST", [cases.data((3,))], complex64)
    cases.run(backend)


def test_fake_quantization(backend):
    cases = Cases()
    x = cases.data((200,))
    for low, high, bits in ((-1.3, 2.0, 8), (0.2, 1.0, 4), (-2.0, -0.5, 16)):
        cases.check("FAKE_QUANT", [x], min=low, max=high, num_bits=bits)
    cases.run(backend, reference=False)


def test_bucketize(backend):
    cases = Cases()
    for x in (cases.given([[-5, -1, 0.5], [2, np.nan, np.inf]], FLOAT), cases.data((20,), INT64, -4, 4)):
        cases.check("BUCKETIZE", [x], INT32, boundaries=[-1.0, 0.5, 0.5, 2.0])
    cases.run(backend, reference=False)


def test_bitcast(backend):
    cases = Cases()
    words = cases.values((3, 2))
    for source, target in (
        (words, np.int32),
        (words, np.uint8),
        (words, np.int64),
        (words.astype(np.float16), np.int32),
        (words.view(np.uint32), np.float32),
        (words.view(np.int8).reshape(6, 4), np.float32),
        (words.view(np.int16).reshape(6, 2), np.uint32),
        (words.view(np.int64), np.int16),
        (words.view(np.int8), np.uint8),
    ):
        cases.check("BITCAST", [cases.given(source)], Type(target), tolerance=0)
    cases.run(backend, reference=False)


def test_no_quantised_value_equals_a_quantised_infinity(backend):
    """ai-edge-quantizer writes `isinf` and `logsumexp` so. LiteRT takes the constant for 0."""
    cases = Cases()
    x, infinity = cases.given([-128, -7, 0, 127], INT8), cases.constant(np.int8(0), np.inf)
    cases.output(*(cases.add(name, [x, infinity], BOOL) for name in ("EQUAL", "NOT_EQUAL")))
    assert [result.tolist() for result in cases.outputs(backend)] == [[False] * 4, [True] * 4]

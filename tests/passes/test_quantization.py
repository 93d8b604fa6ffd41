"""Quantised layers become integer operators that round as their judges do, alike on every backend."""

import functools
import math

import numpy as np
import pytest
from onnx_format.sketch import Sketch, session
from support import BACKENDS, TARGETS, compile_options, largest_step, missing_reason, random_array
from tflite_writer import RELU6, SAME, ModelWriter, Type, run_litert

import weldnn
from passes.drafts import Draft, operators, window
from weldnn.expr import FLOAT32, INT8, INT16, UINT8, DType
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Concat, Pad
from weldnn.ops.normalization import lp_norm
from weldnn.ops.pooling import Pool
from weldnn.ops.quantization import Dequantize, Requantize
from weldnn.ops.reduction import Reduce, Softmax
from weldnn.ops.resize import Resize


@pytest.fixture(params=[False, True], ids=["static", "free"])
def draft(request):
    return Draft(free=request.param)


def image(draft, scale=1 / 16, dtype=np.int8):
    return draft.real(draft.input(2, "7", "6", 4, dtype=dtype), scale, 17)


@pytest.mark.parametrize("signed", [False, True])
def test_a_block_runs_on_one_sign_with_a_flip_at_most_at_the_input(draft, signed):
    x = image(draft)
    y = draft.add(Pad(((0, 0), (1, 1), (1, 1), (0, 0))), x)
    y = draft.rounded(draft.clip(draft.convolve(y, 4, window(3), 4, unit=1 / 16), 0, 6), 1 / 32, -100)
    y = draft.rounded(draft.add(Pool("maximum", window(3, padding=1)), y), 1 / 32, -100)
    y = draft.rounded(
        draft.plus(draft.rounded(draft.convolve(y, 4, unit=1 / 32), 1 / 8, 130, UINT8), x), 1 / 8, 0
    )
    left = draft.output(draft.stored(draft.reshape(y, 2, -1), 1 / 8, 0)).check(signed_activations=signed)
    wanted = {"Convolution": 2, "Requantize": 2, "maximum_pool": 1, "QuantizedAdd": 1, "Reshape": 1}
    assert left == wanted | ({} if signed else {"FlipSign": 1})
    graph = draft.optimized(signed_activations=signed)
    assert {node.inputs[0].dtype for node in operators(graph, Convolution | Pool)} == {
        INT8 if signed else UINT8
    }
    clipped = operators(graph, Requantize)[0].op
    assert (clipped.low - clipped.zero_point, clipped.high - clipped.zero_point, clipped.bounded) == (
        0,
        192,
        True,
    )


def test_concat_requantises_only_the_parts_that_differ(draft):
    parts = [image(draft, scale, np.uint8) for scale in (1 / 16, 0.03, 1 / 16)]
    draft.output(draft.stored(draft.add(Concat(3), *parts), 1 / 16, 17, UINT8))
    assert draft.check(steps=1) == {"Requantize": 1, "Concat": 1}


def test_a_diamond_is_one_lookup_that_keeps_each_rounding(draft):
    x = image(draft)
    gate = draft.rounded(draft.sigmoid(draft.rounded(draft.plus(x, 0.7), 0.1, 4)), 1 / 256, -128)
    assert draft.output(draft.stored(draft.multiply(x, gate), 1 / 32, -90)).check() == {"Lookup": 1}


def test_a_clamp_is_no_lookup(draft):
    assert draft.output(draft.stored(draft.clip(image(draft), 0, 6), 1 / 16, 17)).check() == {"clip": 1}


def test_a_separate_relu_joins_the_layer_before_it(draft):
    x = draft.clip(draft.rounded(draft.dense(image(draft), 5, unit=1 / 16), 1 / 8, 140, UINT8))
    assert draft.output(draft.stored(x, 1 / 8, 140, UINT8)).check(signed_activations=True) == {
        "MatMul": 1,
        "Requantize": 1,
    }


def test_raw_pixels_are_scaled_without_a_table(draft):
    x = draft.add(Cast(FLOAT32), draft.input("5", 3, dtype=np.uint8))
    assert draft.output(draft.divide(x, 255)).check() == {"Cast": 1, "multiply": 1}


@pytest.mark.parametrize("zero_points", [[128], [117], [100, 140, 128, 3]])
def test_unsigned_weights_keep_their_zero_points(draft, zero_points):
    weights = draft.constant(4, 3, 3, 4, dtype=np.uint8)
    parameters = (
        np.full((len(zero_points), 1, 1, 1), 2**-8, np.float32),
        np.uint8(zero_points).reshape(-1, 1, 1, 1),
    )
    real = draft.graph.add(Dequantize(), weights, *map(draft.graph.constant, parameters))
    for kind in (Convolution, TransposedConvolution):
        draft.output(draft.stored(draft.add(kind(window(3, 2, padding=1)), image(draft), real), 0.25, 0))
    draft.check()
    for node in operators(draft.optimized(), Convolution):
        assert node.inputs[1].dtype is weights.dtype
        assert set(node.op.weight_zero_points) == set(zero_points)


@pytest.mark.parametrize("step", [None, 1.0, 2**-12])
def test_a_float_bias_or_result_leaves_the_sums_in_integers(draft, step):
    weights = draft.real(draft.constant(4, 5, dtype=np.int8), 2**-7, 0)
    result = draft.add(MatMul(), image(draft), weights, draft.constant(5))
    draft.output(draft.stored(result, step, 0, INT16) if step else result).check(steps=1)
    assert operators(draft.optimized(), MatMul)[0].output.dtype.is_integer


def test_a_huge_multiplier_saturates(backend):
    draft = Draft()
    draft.output(draft.stored(draft.dense(image(draft), 8, unit=1 / 16), 1e-11, 0))
    assert not operators(draft.optimized(), Requantize)[0].op.bounded
    np.testing.assert_array_equal(*draft.run(backends=[backend]), *draft.results())


@functools.cache
def every_formula(dtype, free):
    """Each integer operator, with scales that are not round, on enough values to meet near ties."""
    draft, kind = Draft(1, free), DType.of(dtype)
    fine = 2.0 ** (8 - kind.bits)
    x, y = (
        draft.real(draft.input(2, "24", "20", 16, dtype=dtype), scale * fine, 17) for scale in (0.031, 0.047)
    )
    results = [
        (draft.plus(x, y), 0.062),
        (draft.subtract(x, y), 0.094),
        (draft.multiply(x, y), 0.11),
        (draft.divide(x, y), 0.05),
        (draft.squared_difference(x, y), 0.5),
        (draft.prelu(x, draft.real(draft.constant(16, dtype=np.int8), 0.004, 0)), 0.031),
        (draft.tanh(x), 1 / 128),
        (x, 0.062),
        (draft.add(Reduce("mean", (1,)), x), 0.0031),
        (draft.add(Reduce("sum", (2, 3)), x), 3.1),
        (draft.add(Pool("average", window(3, 2, padding=1), ceil=True), x), 0.031),
        (draft.add(Resize((1, 2), (31, 45), "linear"), x), 0.031),
        (draft.add(Softmax(3), x), 1 / 256),
        (draft.add(Softmax(1, 0.5), x), 1 / 512),
        (draft.add(Softmax(3, logarithm=True), x), 1 / 16),
        (lp_norm(draft.graph, x, (3,)), 1 / 128),
        (draft.convolve(x, 16, window(3, 2, padding=1), unit=0.031 * fine), 0.07),
        (draft.add(MatMul(), x, draft.transpose(y, 0, 1, 3, 2)), 1.3),
    ]
    return draft.output(*(draft.stored(result, scale * fine, 9, kind) for result, scale in results))


@pytest.mark.parametrize(("dtype", "free"), [(np.int8, False), (np.uint8, True), (np.int16, False)])
def test_each_formula_is_within_a_step_of_real_arithmetic_with_either_sign(dtype, free):
    draft = every_formula(dtype, free)
    assert not {"Softmax", "reduce_mean", "average_pool", "tanh"} & set(draft.check(steps=1))
    unsigned, signed = (draft.results(draft.optimized(signed_activations=signed)) for signed in (False, True))
    assert list(map(largest_step, unsigned, signed)) == [0] * len(signed)


@pytest.mark.parametrize(
    ("target", "dtype", "free"),
    [(target, np.int8, False) for target in TARGETS[1:]]
    + [(target, *case) for target in BACKENDS[1:] for case in ((np.uint8, True), (np.int16, False))],
)
def test_each_formula_gives_the_same_bits_everywhere(target, dtype, free):
    if reason := missing_reason(target.partition("-")[0]):
        pytest.skip(reason)
    draft = every_formula(dtype, free)
    with compile_options(target) as options:
        outputs = draft.run(**options)
    assert list(map(largest_step, outputs, draft.results(draft.optimized()))) == [0] * len(outputs)


@functools.cache
def exhaustive_file(dtype):
    """Layers that meet every pair of bytes, every small sum, and the floats on both sides of every tie."""
    writer, inputs, names = ModelWriter(), [], []
    limits = np.iinfo(dtype)
    values = (
        np.linspace(limits.min + 1, limits.max, 256).astype(dtype)
        if dtype is np.int16
        else np.arange(limits.min, limits.max + 1, dtype=dtype)
    )
    fine = 2.0 ** (8 - limits.bits)

    def kind(scale, zero_point):
        return Type(
            dtype, float(np.float32(scale * fine)), 0 if dtype is np.int16 else limits.min + zero_point
        )

    def given(array, kind):
        inputs.append(np.ascontiguousarray(array))
        return writer.input(array.shape, kind)

    def add(name, *arguments, **options):
        names.append(name)
        writer.output(writer.add(name, *arguments, **options))

    rows, columns = (grid.reshape(1, 16, 256, 16) for grid in np.meshgrid(values, values))
    # The first scales give exact ties; the second give none.
    for left, right, result in ((0.03, 0.06, 0.12), (0.0313, 0.0471, 0.0529)):
        x, y = given(rows, kind(left, 100)), given(columns, kind(right, 131))
        for name in ("ADD", "SUB", "MUL"):
            add(name, [x, y], kind(result, 120))
        add("QUANTIZE", [x], kind(result, 7))
        noise = given(random_array(np.random.default_rng(3), (2, 9, 12, 64), dtype), kind(left, 100))
        add("MEAN", [noise, [2]], kind(left / 3, 120))
        options = {"padding": SAME, "stride_h": 1, "stride_w": 1}
        add("AVERAGE_POOL_2D", [noise], filter_height=2, filter_width=3, **options)
        scale = np.float32(result / left / 64)
        weights = random_array(np.random.default_rng(4), (16, 1, 1, 16), np.int8) // 16
        weights, zero_point = ((weights + 120).view(np.uint8), 120) if dtype is np.uint8 else (weights, 0)
        bias = np.arange(-8, 8, dtype=np.int64 if dtype is np.int16 else np.int32)
        bias = writer.constant(bias, scale * np.float32(left * fine))
        for name, array, extra in (
            ("CONV_2D", weights, options | {"fused_activation_function": RELU6}),
            ("DEPTHWISE_CONV_2D", weights.reshape(1, 4, 4, 16), options | {"depth_multiplier": 1}),
            ("FULLY_CONNECTED", weights.reshape(16, 16), {}),
        ):
            add(name, [x, writer.constant(array, scale, zero_point), bias], kind(result, 120), **extra)
        ties = ((np.arange(-300, 300) + 0.5) * np.float32(result * fine)).astype(np.float32)
        near = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(np.float32)
        add("QUANTIZE", [given(near, Type())], kind(result, 120))
    data = writer.to_bytes()
    return data, inputs, names, run_litert(data, inputs, reference=True)


def steps_from_litert(dtype, **options):
    data, inputs, names, expected = exhaustive_file(dtype)
    model = weldnn.load(data, **options)
    outputs = model.run({info.name: array for info, array in zip(model.inputs, inputs)}).values()
    return [(name, largest_step(*pair)) for name, *pair in zip(names, outputs, expected, strict=True)]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_fixed_point_equals_the_reference_kernels(backend, dtype):
    steps = steps_from_litert(dtype, backends=[backend], rounding="fixed_point")
    assert [pair for pair in steps if pair[1]] == []


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_float_rounding_is_within_a_step_of_the_reference_kernels(dtype):
    assert max(count for _, count in steps_from_litert(dtype, backends=["reference"])) == 1


def test_convolution_and_matmul_equal_onnx_runtime_bit_for_bit(backend):
    sketch = Sketch()
    x, scales = (
        sketch.input(1, 8, 40, 40, dtype=np.uint8),
        sketch.random.uniform(0.002, 0.02, 32).astype(np.float32),
    )
    given, wanted = (x, 0.031, np.uint8(100)), (0.17, np.uint8(120))
    # Seven-bit weights, as ONNX Runtime's sums saturate on x86 without VNNI.
    weights, bias = sketch.array(32, 8, 3, 3, dtype=np.int8) // 2, sketch.array(32, dtype=np.int32) // 8
    sketch.output(
        sketch.QLinearConv(*given, weights, scales, np.zeros(32, np.int8), *wanted, bias, pads=[1] * 4)
    )
    matrix = sketch.array(40, 32, dtype=np.int8) // 2
    sketch.output(sketch.QLinearMatMul(*given, matrix, 0.011, np.int8(0), *wanted))
    outputs = weldnn.load(sketch.data(), backends=[backend]).run(sketch.feeds).values()
    assert list(map(largest_step, outputs, session(sketch.data()).run(None, sketch.feeds))) == [0, 0]


def test_a_long_softmax_keeps_its_small_terms():
    draft = Draft()
    row = np.full((1, 60000), -100, np.int8)
    row[0, 0] = 10
    result = draft.add(Softmax(1), draft.real(draft.input(value=row), 0.1, 0))
    (actual,) = draft.output(draft.stored(result, 1 / 256, -128)).results(draft.optimized())
    assert int(actual[0, 0]) + 128 == round(256 / (1 + 59999 * math.exp(-11)))

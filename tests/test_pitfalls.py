"""Wrong results that users have met in other engines, each as the smallest case that shows it."""

import itertools

import numpy as np
import pytest
from layers.definitions import Definitions
from support import assert_close, compile_options, largest_step, random_array, run_guarded
from tflite_writer import SAME, ModelWriter, Type, run_litert

import weldnn
from weldnn import Quantization

DEFINED = Definitions()


@pytest.fixture
def random():
    return np.random.default_rng(0)


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def run(backend, build, *arrays, layout="NHWC"):
    """The outputs of `build(net, *inputs)`, which gives a list. They are written over NaN, between guards."""
    net = weldnn.Network(layout)
    feed = {f"x{number}": array for number, array in enumerate(arrays)}
    results = build(net, *(net.input(name, array.shape, array.dtype) for name, array in feed.items()))
    for number, result in enumerate(results):
        net.output(f"y{number}", result)
    like = {f"y{number}": np.empty(result.shape, result.dtype) for number, result in enumerate(results)}
    return list(run_guarded(net.compile(backends=[backend]), feed, like).values())


def check(backend, build, *arrays):
    """`build` gives the same on the backend as on the layers' definitions."""
    for actual, expected in zip(run(backend, build, *arrays), build(DEFINED, *arrays), strict=True):
        assert_close(actual, expected)


def run_tflite(backend, writer, *arrays):
    model = weldnn.load(writer.to_bytes(), backends=[backend])
    return list(model.run({info.name: array for info, array in zip(model.inputs, arrays)}).values())


@pytest.mark.parametrize(("channels", "multiplier"), [(3, 2), (1, 8)])
def test_depth_multiplier(backend, random, channels, multiplier):
    x, weights = (
        random_array(random, (1, 7, 6, channels)),
        random_array(random, (1, 3, 3, channels * multiplier)),
    )
    (actual,) = run(backend, lambda net, x: [net.depthwise_conv2d(x, weights)], x)
    for row, column, output in np.ndindex(5, 4, channels * multiplier):
        patch = x[0, row : row + 3, column : column + 3, output // multiplier]
        assert actual[0, row, column, output] == pytest.approx(
            (patch * weights[0, :, :, output]).sum(), abs=1e-5
        )


def test_dilation_spreads_an_impulse_and_every_output_is_written(backend):
    x, weights = np.zeros((1, 11, 11, 5), np.float32), counting(1, 3, 3, 5)
    x[0, 5, 5] = 1
    (actual,) = run(
        backend, lambda net, x: [net.depthwise_conv2d(x, weights, dilation=(2, 3), padding="same")], x
    )
    expected = np.zeros_like(x)
    expected[:, 3:8:2, 2:9:3] = weights[:, ::-1, ::-1]
    np.testing.assert_array_equal(actual, expected)


def test_per_channel_scales_lie_on_the_output_channels(backend, random):
    writer = ModelWriter()
    scales, depthwise_scales = np.array([1e-4, 1e-2, 1e-3, 4e-3]), np.geomspace(1e-2, 1e-4, 8)
    options = {"padding": SAME, "stride_h": 1, "stride_w": 1}
    x = writer.input((1, 6, 5, 4), Type(np.int8, 0.05, 17))
    weights = writer.constant(random_array(random, (4, 3, 3, 4), np.int8), scales, axis=0)
    bias = writer.constant(random_array(random, 4, np.int32), scales * 0.05)
    middle = writer.add("CONV_2D", [x, weights, bias], Type(np.int8, 0.3, -9), **options)
    weights = writer.constant(random_array(random, (1, 3, 3, 8), np.int8), depthwise_scales, axis=3)
    bias = writer.constant(random_array(random, 8, np.int16).astype(np.int32) // 8, depthwise_scales * 0.3)
    result = writer.add(
        "DEPTHWISE_CONV_2D", [middle, weights, bias], Type(np.int8, 0.4, 5), depth_multiplier=2, **options
    )
    writer.output(middle, result)
    image = random_array(random, (1, 6, 5, 4), np.int8)
    for actual, expected in zip(
        run_tflite(backend, writer, image), run_litert(writer.to_bytes(), [image], reference=True)
    ):
        assert len(np.unique(expected)) > 20
        assert largest_step(actual, expected) <= 1


def test_odd_padding_goes_after(backend):
    def build(net, x):
        ones = np.ones((1, 3, 3, 1), np.float32)
        return [layer(x, ones, stride=2, padding="same") for layer in (net.conv2d, net.depthwise_conv2d)]

    for actual in run(backend, build, np.ones((1, 6, 7, 1), np.float32)):
        assert actual[0, :, :, 0].tolist() == [[6, 9, 9, 6], [6, 9, 9, 6], [4, 6, 6, 4]]


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_channel_tails(backend, random, channels):
    kernels = [random_array(random, (outputs, 3, 3, channels)) for outputs in (1, 7, 17)]

    def build(net, x):
        return [
            net.conv2d(x, kernel, stride=stride, padding="same") for kernel in kernels for stride in (1, 2)
        ]

    check(backend, build, random_array(random, (1, 9, 11, channels)))


def test_int8_sums_do_not_saturate(target):
    """The bias takes all but 40 from the sum of 2,072,640, so an error of one shows."""
    net = weldnn.Network()
    x = net.input("x", (1, 3, 5, 64), "uint8", Quantization(1.0))
    weights = np.full((32, 64), 127, np.int8)
    bias, unit = np.full(32, 40 - 2_072_640, np.int32), Quantization(1.0)
    net.output(
        "dense", net.fully_connected(x, net.constant(weights, quantization=unit), bias, quantization=unit)
    )
    kernel = net.constant(weights.reshape(32, 1, 1, 64), quantization=unit)
    net.output("convolved", net.conv2d(x, kernel, bias, quantization=unit))
    with compile_options(target) as options:
        outputs = net.compile(**options).run(np.full(x.shape, 255, np.uint8))
    assert [np.unique(output).tolist() for output in outputs.values()] == [[40], [40]]


def test_average_pool_divisor(backend):
    def build(net, x):
        return [net.average_pool(x, 3, stride=1, padding=1, count_padding=counts) for counts in (True, False)]

    counted, uncounted = run(backend, build, np.ones((1, 4, 1), np.float32))
    assert_close(counted.ravel(), [2 / 3, 1, 1, 2 / 3], 1e-6)
    assert_close(uncounted.ravel(), [1, 1, 1, 1], 1e-6)


@pytest.mark.parametrize("kind", [Type(np.float32), Type(np.int8, 0.5, -3)], ids=["float32", "int8"])
def test_resize_conventions(backend, kind):
    writer = ModelWriter()
    x = writer.input((1, 2, 3, 1), kind)
    for name, size, (corners, centres) in itertools.product(
        ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"],
        [[5, 7], [1, 1]],
        [(False, False), (True, False), (False, True)],
    ):
        writer.output(writer.add(name, [x, size], align_corners=corners, half_pixel_centers=centres))
    image = np.array([[-100, 3, 50], [20, 120, -61]], kind.dtype).reshape(1, 2, 3, 1)
    for actual, expected in zip(
        run_tflite(backend, writer, image), run_litert(writer.to_bytes(), [image], reference=True)
    ):
        np.testing.assert_allclose(actual.astype(float), expected, atol=1 if kind.scale else 1e-4)


def test_nearest_tie_rules(backend):
    rules = {
        "round_prefer_floor": [1, 1, 2, 2, 3, 3],
        "round_prefer_ceil": [1, 2, 2, 3, 3, 3],
        "floor": [1, 1, 2, 2, 3, 3],
        "ceil": [1, 2, 2, 3, 3, 3],
    }
    quarters = {
        "round_prefer_floor": [1, 1, 1, 2, 2],
        "round_prefer_ceil": [1, 1, 2, 2, 2],
        "floor": [1, 1, 1, 1, 2],
        "ceil": [1, 2, 2, 2, 2],
    }

    def build(net, x):
        options = {"mode": "nearest", "coordinates": "asymmetric"}
        return [net.resize(x, scale=scale, rounding=rule, **options) for scale in (2, 4) for rule in rules]

    outputs = [output.ravel().tolist() for output in run(backend, build, counting(1, 3, 1))]
    assert outputs[:4] == list(rules.values())
    assert [output[:5] for output in outputs[4:]] == list(quarters.values())


@pytest.mark.parametrize("shapes", [[(5, 1), (1, 6)], [(1, 3, 3, 6), (3, 1)], [(1, 3, 3, 6), ()]], ids=str)
def test_broadcasting_fills_every_lane(backend, shapes):
    left, right = (np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape) for shape in shapes)
    check(backend, lambda net, x, y: [x - y, y - x, x / y, y / x], left, np.asarray(right * 1.5 + 7))


@pytest.mark.parametrize(("count", "shape"), [(3, (2, 4)), (2, (2, 2))])
def test_stack_on_a_negative_axis(backend, count, shape):
    parts = list(counting(count, *shape))
    (actual,) = run(backend, lambda net, *parts: [net.stack(parts, -1)], *parts)
    np.testing.assert_array_equal(actual, np.stack(parts, -1), strict=True)


def test_slice_size_of_minus_one(backend):
    writer, x = ModelWriter(), counting(2, 5, 3)
    writer.output(writer.add("SLICE", [writer.input(x.shape), [0, 2, 0], [-1, -1, 2]]))
    built = run(backend, lambda net, x: [net.slice(x, [0, 2, 0], [-1, -1, 2])], x)
    for actual in (*built, *run_tflite(backend, writer, x)):
        np.testing.assert_array_equal(actual, x[:, 2:, :2], strict=True)


def test_batch_to_space_crops(backend):
    writer, x, crops = ModelWriter(), counting(4, 3, 3, 2), [[0, 1], [0, 1]]
    writer.output(writer.add("BATCH_TO_SPACE_ND", [writer.input(x.shape), [2, 2], crops]))
    (expected,) = run_litert(writer.to_bytes(), [x], reference=True)
    assert expected.shape == (1, 5, 5, 2)
    for actual in (
        *run(backend, lambda net, x: [net.batch_to_space(x, 2, crops)], x),
        *run_tflite(backend, writer, x),
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_only_a_pad_of_zeros_becomes_a_convolution_s_padding(backend, random):
    weights = random_array(random, (4, 3, 3, 2))

    def build(net, x):
        pads = [("reflect",), ("symmetric",), ("constant", 2.5), ("constant", 0)]
        return [net.conv2d(net.pad(x, [0, 1, 1, 0], *how), weights) for how in pads]

    check(backend, build, counting(1, 5, 4, 2))


def test_float16_sums_do_not_overflow(backend, random):
    signs = random.choice(np.float16([-2, 2]), (1, 2, 300, 300))
    hundreds = np.full(signs.shape, 100, np.float16)

    def build(net, x, y):
        return [
            net.instance_norm(x),
            net.global_average_pool(y),
            net.average_pool(y, 50),
            net.l2_normalize(y),
        ]

    expected = build(Definitions("NCHW"), signs.astype(float), hundreds.astype(float))
    for actual, wanted in zip(run(backend, build, signs, hundreds, layout="NCHW"), expected):
        assert actual.dtype == np.float16
        assert_close(actual, wanted, 2e-3)


def _strided_copies(array):
    """Arrays with the elements of `array`, each laid out in memory in another way."""
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    return {
        "transposed": np.asfortranarray(array),
        "reversed": array[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1],
        "every other": array.repeat(2, 2)[:, :, ::2],
        "unaligned": unaligned,
        "big-endian": array.astype(array.dtype.newbyteorder(">")),
    }


def test_array_strides_are_heeded(backend, random):
    weights, x = random_array(random, (5, 2, 2, 3)), counting(1, 4, 6, 3).repeat(2, 0)
    net = weldnn.Network()
    net.output("y", net.conv2d(net.input("x", x.shape), weights))
    model, expected = net.compile(backends=[backend]), DEFINED.conv2d(x, weights)
    read_only = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    inputs = _strided_copies(x) | {"broadcast": np.broadcast_to(x[:1], x.shape), "read-only": read_only}
    for name, array in inputs.items():
        assert_close(model.run(array)["y"], expected, what=f"a {name} input")
    for name, array in _strided_copies(np.zeros(expected.shape, np.float32)).items():
        model.run(x, out={"y": array})
        assert_close(array, expected, what=f"a {name} output")

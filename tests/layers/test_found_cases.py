"""Faults that the random search found, each as its smallest case, and corners that it cannot reach."""

import numpy as np
import pytest
from support import assert_close, random_array, run_guarded

import weldnn
from layers.definitions import Definitions

DEFINED = Definitions()


def check(backend, build, declared, *shapes):
    """`build(net, x)` meets the layers' definitions at each of these shapes, in one compiled model."""
    net = weldnn.Network()
    for number, value in enumerate(build(net, net.input("x", declared))):
        net.output(f"y{number}", value)
    model = net.compile(backends=[backend])
    for shape in shapes:
        x = random_array(np.random.default_rng(0), shape)
        expected = {
            f"y{number}": y.astype(np.float32) for number, y in enumerate(build(DEFINED, x.astype(float)))
        }
        for name, actual in run_guarded(model, {"x": x}, expected).items():
            assert_close(actual, expected[name], what=f"{name} at {shape}")


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "wrap", "edge"])
def test_padding_a_free_axis_that_is_shorter_than_the_pad(backend, mode):
    check(backend, lambda net, x: [net.pad(x, [(3, 4), 0], mode)], ("rows", 5), (1, 5), (2, 5), (6, 5))


def test_a_matrix_product_on_either_side_of_a_depthwise_layer(backend):
    random = np.random.default_rng(0)
    matrix, taps = random_array(random, (16, 16)), random_array(random, (1, 3, 3, 16))

    def build(net, x):
        return [net.fully_connected(net.depthwise_conv2d(net.fully_connected(x, matrix), taps), matrix)]

    check(backend, build, (1, "height", 9, 16), (1, 8, 9, 16))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_per_channel_weights_given_at_run_time_sum_in_integers(layout):
    """In floats the result is off by a step about once in a million values, so the plan is what shows it."""
    net = weldnn.Network(layout)
    x = net.input("x", (1, 6, 6, 6), "int8", weldnn.Quantization(0.02, 3))
    is_last = layout == "NHWC"
    layers = [
        (net.conv2d, (4, 1, 1, 6) if is_last else (4, 6, 1, 1), 0),
        (net.conv2d, (4, 3, 3, 6) if is_last else (4, 6, 3, 3), 0),
        (net.depthwise_conv2d, (1, 3, 3, 6) if is_last else (6, 1, 3, 3), 3 * is_last),
        (net.conv2d_transpose, (4, 2, 2, 6) if is_last else (6, 4, 2, 2), 1 - is_last),
        (net.fully_connected, (4, 6), 0),
    ]
    for number, (layer, shape, axis) in enumerate(layers):
        scales = weldnn.Quantization(np.linspace(0.001, 0.002, shape[axis]), axis=axis)
        weights = net.input(f"w{number}", shape, "int8", scales)
        net.output(f"y{number}", layer(x, weights, quantization=weldnn.Quantization(0.05)))
    plan = net.compile(backends=["reference"]).plan
    assert not any("Dequantize" in kernel.operators for kernel in plan), plan


def test_resizing_a_long_axis_does_not_overflow_32_bit_indices(backend):
    """Position times length passes 2**32 here, as it does for a few seconds of sound."""
    net = weldnn.Network()
    x = net.input("x", (1, "samples", 1))
    net.output("y", net.resize(x, [100_003], coordinates="align_corners"))
    samples = random_array(np.random.default_rng(0), 70_001)
    expected = np.interp(np.linspace(0, 70_000, 100_003), np.arange(70_001), samples)
    assert_close(net.compile(backends=[backend]).run(samples.reshape(1, -1, 1))["y"].ravel(), expected)


def test_a_scale_that_is_no_simple_ratio(backend):
    check(backend, lambda net, x: [net.resize(x, scale=1.0001)], (1, 300, 2), (1, 300, 2))


def test_empty_tensors(backend):
    weights = np.ones((4, 3, 3, 2), np.float32)

    def build(net, x):
        nothing = net.crop(x, [0, (5, 0), 0, 0])
        return [
            nothing,
            net.concat([nothing, x, nothing], 1),
            net.sum(nothing, 1),
            net.conv2d(net.crop(x, [(1, 0), 0, 0, 0]), weights),
        ]

    check(backend, build, (1, 5, 4, 2), (1, 5, 4, 2))


def test_windows_wider_than_the_image(backend):
    random = np.random.default_rng(1)
    taps, weights = random_array(random, (1, 5, 5, 20)), random_array(random, (18, 7, 7, 20))

    def build(net, x):
        return [
            net.depthwise_conv2d(x, taps, padding="same", dilation=4),
            net.depthwise_conv2d(x, taps, padding=9, stride=2),
            net.conv2d(x, weights, padding="same", stride=9),
            net.average_pool(x, 6, padding="same"),
        ]

    check(backend, build, (1, "height", "width", 20), (1, 1, 1, 20), (1, 2, 3, 20), (1, 40, 1, 20))


def test_infinities_stay_where_they_are(backend):
    """Zero weights in spare lanes, or masks applied by multiplying, would spread an infinity as NaN."""
    random = np.random.default_rng(0)
    x = random_array(random, (1, 12, 13, 19))
    x[0, 6, 5, 18] = x[0, 0, 12, 0] = np.inf
    taps, weights, points = (
        random.uniform(0.5, 1, shape) for shape in [(1, 3, 3, 19), (21, 3, 3, 19), (5, 1, 1, 19)]
    )

    def build(net, x):
        return [
            net.depthwise_conv2d(x, taps, padding="same"),
            net.conv2d(x, weights, padding="same", stride=2),
            net.conv2d(x, points),
            net.max_pool(x, 3, padding="same"),
            net.average_pool(x, 2),
        ]

    net = weldnn.Network()
    for number, value in enumerate(build(net, net.input("x", x.shape))):
        net.output(f"y{number}", value)
    for (name, actual), expected in zip(net.compile(backends=[backend]).run(x).items(), build(DEFINED, x)):
        assert_close(actual, expected, what=name)


def test_thousands_of_layers_and_hundreds_of_parts():
    def build(net, x):
        parts = net.unstack(x, 0)
        for _ in range(1200):
            x = net.add(net.negative(x), 1)
        return [net.stack(parts[::-1], -1), x]

    check("reference", build, (300, 3), (300, 3))


@pytest.mark.parametrize(("dtype", "zero_point", "weight_zero_point"), [("int8", -128, 0), ("uint8", 7, 151)])
def test_a_padded_8_bit_convolution_of_three_channels(backend, dtype, zero_point, weight_zero_point):
    """Its pixels are loaded byte by byte, with the zero point in place of those outside the image."""
    random, net = np.random.default_rng(0), weldnn.Network()
    x, weights = random_array(random, (1, 6, 6, 3), dtype), random_array(random, (4, 3, 3, 3), dtype)
    source = net.input("x", x.shape, dtype, weldnn.Quantization(1.0, zero_point))
    stored = net.constant(weights, quantization=weldnn.Quantization(1.0, weight_zero_point))
    options = {"weight_layout": "NHWC", "padding": "same"}
    net.output("y", net.conv2d(source, stored, quantization=weldnn.Quantization(2048.0, 64), **options))
    sums = DEFINED.conv2d(x.astype(float) - zero_point, weights.astype(float) - weight_zero_point, **options)
    expected = np.clip(np.rint(sums / 2048) + 64, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    assert_close(net.compile(backends=[backend]).run(x)["y"], expected)

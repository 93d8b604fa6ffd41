"""What fuses into one kernel. The property tests show that the results stay right."""

import numpy as np
import pytest
from support import BACKENDS, assert_close, missing_reason, random_array

import weldnn
from weldnn import Quantization


class Layers:
    """A network of float32 or int8 layers, with random weights."""

    def __init__(self, dtype, layout="NHWC"):
        self.net = weldnn.Network(layout)
        self.dtype = dtype
        self.random = np.random.default_rng(0)
        self.feed = {}

    def scaled(self, scale=0.03):
        return {"quantization": Quantization(scale, -5)} if self.dtype == "int8" else {}

    def input(self, *shape):
        name = f"x{len(self.feed)}"
        self.feed[name] = random_array(self.random, shape or (1, 14, 14, 32), self.dtype)
        return self.net.input(name, self.feed[name].shape, self.dtype, **self.scaled(0.02))

    def weights(self, *shape):
        array = random_array(self.random, shape, self.dtype)
        return (
            self.net.constant(array, quantization=Quantization(0.001)) if self.dtype == "int8" else array / 8
        )

    def conv(self, x, size=3, channels=32, **options):
        options = {"padding": "same", "weight_layout": "NHWC"} | self.scaled() | options
        return self.net.conv2d(x, self.weights(channels, size, size, 32), **options)

    def depthwise(self, x, channels=32):
        options = {"padding": "same", "weight_layout": "NHWC", "activation": "relu6"} | self.scaled()
        return self.net.depthwise_conv2d(x, self.weights(1, 3, 3, channels), **options)

    def apply(self, layer, *args):
        return getattr(self.net, layer)(*args, **self.scaled())

    def kernels(self, backend, *outputs):
        """The plan, after a check of the results against the reference backend."""
        for number, value in enumerate(outputs):
            self.net.output(f"y{number}", value)
        model = self.net.compile(backends=[backend], threads=1)
        expected = self.net.compile(backends=["reference"]).run(self.feed)
        for name, actual in model.run(self.feed).items():
            assert_close(actual, expected[name])
        return model.plan


@pytest.fixture(params=["float32", "int8"])
def layers(request):
    return Layers(request.param)


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def fusing(request):
    if reason := missing_reason(request.param):
        pytest.skip(reason)
    return request.param


def test_convolution_batch_norm_silu_and_residual_add(layers, fusing):
    x = layers.input()
    y = layers.apply("batch_norm", layers.conv(x), *layers.random.uniform(0.5, 1.5, (4, 32)))
    y = layers.apply("multiply", y, layers.apply("sigmoid", y))
    plan = layers.kernels(fusing, layers.apply("add", y, x))
    assert len(plan) == 1, plan


def test_written_out_gelu(fusing):
    layers = Layers("float32")
    y = layers.net.fully_connected(layers.input(9, 40), layers.weights(48, 40))
    plan = layers.kernels(fusing, y * 0.5 * (layers.net.erf(y / 2**0.5) + 1))
    assert len(plan) == 1, plan


def test_depthwise_and_pointwise_on_the_cpu(layers):
    plan = layers.kernels("cpu", layers.conv(layers.depthwise(layers.input()), 1))
    assert len(plan) == 1, plan


def test_inverted_residual_on_the_cpu(layers):
    """The image is large, since the cost model may cut a block in two when its tensors stay in cache."""
    x = layers.input(1, 112, 112, 32)
    y = layers.depthwise(layers.conv(x, 1, 96, activation="relu6"), 96)
    y = layers.net.conv2d(y, layers.weights(32, 1, 1, 96), **layers.scaled())
    plan = layers.kernels("cpu", layers.apply("add", x, y))
    assert len(plan) == 1, plan


def test_padding_and_activation_need_no_kernel(layers, fusing):
    y = layers.conv(layers.net.pad(layers.input(), [0, (0, 1), (2, 1), 0]), padding="valid", stride=2)
    plan = layers.kernels(fusing, layers.net.relu(y))
    assert len(plan) == 1, plan


def test_work_before_the_anchor(layers, fusing):
    x = layers.apply("multiply", layers.input(), layers.input())
    plan = layers.kernels(fusing, layers.net.mean(x, (1, 2)))
    assert len(plan) == 1, plan


def test_a_gate_before_a_pointwise_convolution(layers, fusing):
    x = layers.apply("multiply", layers.input(), layers.input(1, 1, 1, 32))
    plan = layers.kernels(fusing, layers.conv(x, 1))
    assert len(plan) == 1, plan


def test_reshapes_slices_and_transposes_are_index_arithmetic(layers, fusing):
    net = layers.net
    x = net.transpose(net.reshape(layers.input(4, 60), (4, 6, 10)), (1, 0, 2))
    y = layers.apply("add", net.slice(x, (1, 0, 2), (4, -1, 7)), layers.input(4, 4, 7))
    plan = layers.kernels(fusing, net.flatten(y))
    assert len(plan) == 1, plan


def test_several_outputs(layers, fusing):
    y = layers.conv(layers.input())
    plan = layers.kernels(fusing, y, layers.apply("tanh", y), layers.apply("add", y, layers.input()))
    assert len(plan) == 1, plan


@pytest.mark.parametrize(("layer", "axis"), [("stack", 0), ("stack", -1), ("concat", 1), ("concat", -1)])
def test_joining_inputs_is_one_kernel(layers, fusing, layer, axis):
    plan = layers.kernels(fusing, layers.apply(layer, [layers.input(3, 5, 6) for _ in range(9)], axis))
    assert len(plan) == 1, plan


@pytest.mark.parametrize(("layer", "axis"), [("stack", 0), ("stack", -2), ("concat", 1), ("concat", -1)])
def test_producers_write_a_join_in_place(layers, fusing, layer, axis):
    parts = [layers.conv(layers.input(), size) for size in (1, 3)]
    plan = layers.kernels(fusing, getattr(layers.net, layer)(parts, axis))
    assert len(plan) == 2, plan


@pytest.mark.parametrize("axis", [0, -1])
def test_unstacking_into_outputs_is_one_kernel(layers, fusing, axis):
    plan = layers.kernels(fusing, *layers.net.unstack(layers.input(4, 9, 4), axis))
    assert len(plan) == 1, plan


def test_splitting_into_outputs_is_one_kernel(layers, fusing):
    plan = layers.kernels(fusing, *layers.net.split(layers.input(), [3, 8, 21], -1))
    assert len(plan) == 1, plan


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_layouts_change_only_at_the_edges(fusing, dtype):
    counts = {}
    for layout, shape in (("NHWC", (1, 14, 14, 32)), ("NCHW", (1, 32, 14, 14))):
        layers = Layers(dtype, layout)
        x = layers.input(*shape)
        for _ in range(3):
            y = layers.conv(x)
            x = layers.net.max_pool(layers.apply("add", y, layers.conv(y)), 2, padding="same")
        counts[layout] = len(layers.kernels(fusing, layers.net.resize(x, scale=2)))
    assert counts["NCHW"] <= counts["NHWC"] + 2

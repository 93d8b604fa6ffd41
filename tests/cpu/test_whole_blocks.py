"""Shapes of networks that the CPU backend treats as a whole."""

import numpy as np
import pytest
from support import assert_close, random_array

import weldnn
from cpu.forcing import INSTRUCTION_SETS, forcing


def attention(queries, keys, values, mask):
    scores = queries.astype(np.float64) @ keys.swapaxes(-1, -2) * 0.25 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_free", [False, True])
def test_attention_is_one_kernel(is_free, threads):
    net, random = weldnn.Network(), np.random.default_rng(1)
    batch, rows, columns = ("batch", "rows", "columns") if is_free else (2, 37, 53)
    shapes = {
        "q": (batch, 3, rows, 20),
        "k": (batch, 3, columns, 20),
        "v": (batch, 3, columns, 9),
        "mask": (batch, 1, 1, columns),
    }
    q, k, v, mask = (net.input(name, shape) for name, shape in shapes.items())
    scores = net.matmul(q, net.transpose(k, (0, 1, 3, 2))) * 0.25 + mask
    net.output("y", net.matmul(net.softmax(scores), v))
    model = net.compile(backends=["cpu"], threads=threads)
    assert [kernel.schedule for kernel in model.plan] == ["attention"]
    for sizes in [(2, 37, 53), *[(1, 1, 1), (1, 2, 512), (3, 130, 3)] * is_free]:
        known = dict(zip(("batch", "rows", "columns"), sizes))
        feed = {
            name: random_array(random, [known.get(size, size) for size in shape])
            for name, shape in shapes.items()
        }
        assert_close(model.run(feed)["y"], attention(*feed.values()).astype(np.float32))


def test_growing_concats_copy_nothing():
    net, random = weldnn.Network(), np.random.default_rng(2)
    image = random_array(random, (1, 9, 11, 8))
    weights = [random_array(random, (8, 1, 1, depth)) / depth for depth in (8, 8, 16, 24, 32)]
    features, expected = [net.conv2d(net.input("x", image.shape), weights[0])], image @ weights[0][:, 0, 0].T
    for kernel in weights[1:]:
        features.append(net.conv2d(net.relu(net.concat(features, -1)), kernel))
        expected = np.concatenate([expected, np.maximum(expected, 0) @ kernel[:, 0, 0].T], -1)
    net.output("y", net.concat(features, -1))
    model = net.compile(backends=["cpu"])
    assert len(model.plan) == len(weights), model.plan
    assert_close(model.run(image)["y"], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
@pytest.mark.parametrize("shape", [(2, 35, 67), (1, 64, 128), (3, 5, 19), (2, "rows", "columns")])
def test_transposes_by_tiles(shape, dtype):
    net = weldnn.Network()
    net.output("y", net.transpose(net.input("x", shape, dtype), (0, 2, 1)))
    array = random_array(
        np.random.default_rng(3), [{"rows": 22, "columns": 37}.get(size, size) for size in shape], dtype
    )
    np.testing.assert_array_equal(net.compile(backends=["cpu"]).run(array)["y"], array.swapaxes(1, 2))


def test_an_image_of_one_column_runs_as_a_row():
    net, random = weldnn.Network(), np.random.default_rng(4)
    signal, kernel = random_array(random, (2, 41, 1, 6)), random_array(random, (5, 3, 1, 6))
    net.output("y", net.conv2d(net.input("x", signal.shape), kernel, stride=2))
    windows = np.lib.stride_tricks.sliding_window_view(signal, 3, axis=1)[:, ::2]
    assert_close(
        net.compile(backends=["cpu"]).run(signal)["y"], np.einsum("nhwct,otc->nhwo", windows, kernel[:, :, 0])
    )


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("shape", [(2, 13, 10, 9), (2, "height", "width", 9)])
def test_winograd_keeps_nan_and_infinity_to_their_own_windows(shape, size):
    net, random = weldnn.Network(), np.random.default_rng(5)
    net.output(
        "y",
        net.conv2d(
            net.input("x", shape),
            random_array(random, (70, 3, 3, 9)),
            random_array(random, (70,)),
            padding="same",
        ),
    )
    with forcing(lambda candidate: getattr(candidate, "size", None) == size, INSTRUCTION_SETS[0], True):
        model = net.compile(backends=["cpu"], threads=2)
    assert [kernel.schedule for kernel in model.plan] == [f"winograd {size}x{size}"]
    reference = net.compile(backends=["reference"])
    for number, place in enumerate([(0, 0), (12, 9), (3, 3), (4, 4), (5, 8), (7, 0), (8, 6)]):
        image = random_array(random, (2, 13, 10, 9))
        image[1, *place, number] = (np.nan, np.inf, -np.inf)[number % 3]
        np.testing.assert_allclose(model.run(image)["y"], reference.run(image)["y"], atol=1e-4)

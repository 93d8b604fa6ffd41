"""`weldnn.Network` as an interface. tests/layers checks what its layers compute."""

import dataclasses
import inspect
import logging
import re

import numpy as np
import pytest
from support import assert_close, random_array

import weldnn
from weldnn import InputError, InvalidModelError, Network, Quantization
from weldnn.backends.reference import ReferenceBackend


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def small_network(weight=2.0, shape=("batch", 3)):
    net = Network()
    net.output("y", net.input("x", shape) * np.float32([1, weight, 3]))
    return net


def test_every_public_method_is_typed_and_documented():
    methods = [method for name, method in inspect.getmembers(Network, callable) if not name.startswith("_")]
    assert len(methods) > 100
    for method in methods:
        signature = inspect.signature(method)
        assert method.__doc__, method
        assert signature.return_annotation is not signature.empty, method
        assert all(
            entry.annotation is not entry.empty for entry in list(signature.parameters.values())[1:]
        ), method


REFUSALS = [
    ("conv2d: the input has 3 channels, wanted 5", lambda n, x, q: n.conv2d(x, ones(4, 3, 3, 5))),
    ("the weights have shape [4, 3, 3], wanted rank 4", lambda n, x, q: n.conv2d(x, ones(4, 3, 3))),
    ("the bias has shape [5], wanted [4]", lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 3), ones(5))),
    ("stride is 0, wanted an integer of at least 1", lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 3), stride=0)),
    ("stride is 1.5, wanted an integer", lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 3), stride=1.5)),
    (
        "dilation is (1, 2, 3), wanted 2 entries",
        lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 3), dilation=(1, 2, 3)),
    ),
    ("padding is 'full', wanted one of 'valid', 'same'", lambda n, x, q: n.max_pool(x, 2, padding="full")),
    (
        "padding is -1, wanted an integer of at least 0",
        lambda n, x, q: n.max_pool(x, 2, padding=[(0, -1), 0]),
    ),
    ("activation is 'swish', wanted one of 'relu'", lambda n, x, q: n.add(x, x, activation="swish")),
    (
        "groups is 3, wanted a divisor of the 4 output",
        lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 1), groups=3),
    ),
    ("the window spans [9, 9], wanted at most", lambda n, x, q: n.average_pool(x, 9)),
    ("shape [3, 1, 3, 3], wanted [1, H, W, 3 * M]", lambda n, x, q: n.depthwise_conv2d(x, ones(3, 1, 3, 3))),
    ("shape [1, 3, 3, 4], wanted [1, H, W, 3 * M]", lambda n, x, q: n.depthwise_conv2d(x, ones(1, 3, 3, 4))),
    (
        "the weights have type int8, wanted a float",
        lambda n, x, q: n.conv2d(x, ones(4, 1, 1, 3, dtype="int8")),
    ),
    ("wanted a value with a quantisation", lambda n, x, q: n.conv2d(q, ones(4, 1, 1, 3))),
    (
        "x has shape [1, 6, 8, 3] and the weights [4, 5], wanted",
        lambda n, x, q: n.fully_connected(x, ones(4, 5)),
    ),
    ("quantization is None, wanted that of the result", lambda n, x, q: q + q),
    ("wanted None, as the input is not quantised", lambda n, x, q: n.relu(x, quantization=Quantization(1))),
    ("quantization is 0.5, wanted a weldnn.Quantization", lambda n, x, q: n.quantize(x, 0.5)),
    ("scales are [0.0], wanted positive", lambda n, x, q: n.quantize(x, Quantization(0.0))),
    ("zero points are [200], wanted", lambda n, x, q: n.quantize(x, Quantization(1, 200))),
    ("there are 2 scales, wanted 1 or 3", lambda n, x, q: n.quantize(x, Quantization([1, 2], 0, axis=3))),
    (
        "dtype is 'float32', wanted an integer type",
        lambda n, x, q: n.input("z", [2], quantization=Quantization(1)),
    ),
    ("as the inputs' differ", lambda n, x, q: n.stack([q, n.quantize(x, Quantization(2))])),
    ("axis is 5, wanted -5 to 4", lambda n, x, q: n.stack([x, x], 5)),
    ("a part has shape [2], wanted [1, 6, 8, 3]", lambda n, x, q: n.stack([x, ones(2)])),
    ("parts is [], wanted at least one", lambda n, x, q: n.concat([], 0)),
    ("sizes is 4, wanted a divisor of the axis's size 6", lambda n, x, q: n.split(x, 4, 1)),
    ("order is [0, 1, 1, 2], wanted each of 4 axes once", lambda n, x, q: n.transpose(x, [0, 1, 1, 2])),
    ("cannot reshape [1, 6, 8, 3] to [5, 5]", lambda n, x, q: n.reshape(x, (5, 5))),
    ("a size in shape is 'rows', wanted", lambda n, x, q: n.reshape(x, ("rows", -1))),
    ("axes is (1, -3), wanted each axis at most once", lambda n, x, q: n.mean(x, (1, -3))),
    ("the mean has shape [4], wanted [3]", lambda n, x, q: n.batch_norm(x, None, None, ones(4), ones(3))),
    ("mode is 'area', wanted one of", lambda n, x, q: n.resize(x, scale=2, mode="area")),
    ("wanted exactly one of them", lambda n, x, q: n.resize(x)),
    ("the height is 6, wanted a multiple of 4", lambda n, x, q: n.space_to_depth(x, 4)),
    ("y is 0.5, wanted values that int32 holds", lambda n, x, q: n.cast(x, "int32") * 0.5),
    ("y is 'a', wanted a Value or an array", lambda n, x, q: x + "a"),
    ("another network", lambda n, x, q: x + Network().input("x", [1])),
    ("dtype is 'float33', wanted a NumPy type", lambda n, x, q: n.cast(x, "float33")),
    ("the name is 'x', wanted a text that is not yet in use", lambda n, x, q: n.input("x", [1])),
    ("a size is -1, wanted an integer of at least 0", lambda n, x, q: n.input("z", [-1])),
    ("layout is 'CHW', wanted one of", lambda n, x, q: Network("CHW")),
    ("the network has no outputs", lambda n, x, q: n.compile()),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_bad_argument_is_refused_at_its_call(message, call):
    net = Network()
    x = net.input("x", (1, 6, 8, 3))
    with pytest.raises(InvalidModelError, match=re.escape(message)) as caught:
        call(net, x, net.quantize(x, Quantization(0.5)))
    assert "\n" not in str(caught.value)


def test_a_refused_call_leaves_no_trace():
    net = Network()
    x = net.input("x", ("rows", "columns"))
    with pytest.raises(InvalidModelError):
        net.add(x, ones(5, 5), activation="unknown")
    with pytest.raises(InvalidModelError):
        net.input("z", [1], "int8", Quantization(-1.0))
    net.output("y", -x)
    assert net.compile("reference").run(ones(2, 3))["y"].tolist() == [[-1] * 3] * 2


def test_shapes_are_inferred_with_free_sizes(backend):
    net = Network("NCHW")
    x = net.input("x", ("batch", 3, "height", 8))
    y = net.conv2d(x, ones(5, 3, 3, 3), stride=2, padding=1)
    assert y.shape == (x.shape[0], 5, (x.shape[2] + 1) // 2, 4)
    net.output("y", net.reshape(y, ("batch", y.shape[2] * 5, -1)))
    model = net.compile(backend)
    assert [info.shape for info in (*model.inputs, *model.outputs)] == [
        ("batch", 3, "height", 8),
        ("batch", None, 4),
    ]
    assert [model.run(ones(*shape))["y"].shape for shape in [(2, 3, 5, 8), (1, 3, 8, 8)]] == [
        (2, 15, 4),
        (1, 20, 4),
    ]


def test_sizes_of_one_name_must_be_equal():
    net = Network()
    net.output("z", net.input("x", ["length"]) + net.input("y", ["length"]))
    with pytest.raises(InputError):
        net.compile("reference").run({"x": ones(3), "y": ones(4)})


def test_a_layer_that_needs_a_fixed_size_says_so():
    net = Network()
    with pytest.raises(weldnn.UnsupportedModelError, match=r"unstack: .*rows"):
        net.unstack(net.input("x", ["rows", 2]))


def test_compile_takes_the_options_of_load():
    model = small_network().compile(backends=["reference"], shapes={"x": (2, 3)}, threads=1)
    assert model.run(ones(2, 3))["y"].tolist() == [[1, 2, 3]] * 2
    with pytest.raises(InputError):
        model.run(ones(4, 3))


def test_compiling_again_and_building_on(backend):
    net = Network()
    y = net.relu(net.input("x", [3]) - 1)
    net.output("y", y)
    first, again = net.compile(backend), net.compile(backend)
    net.output("z", y * net.input("gain", []))
    x = np.float32([0, 2, 5])
    assert net.compile(backend).run({"x": x, "gain": np.float32(3)})["z"].tolist() == [0, 3, 12]
    for model in (first, again):
        assert {name: array.tolist() for name, array in model.run(x).items()} == {"y": [0, 1, 4]}


def test_constants_are_copied():
    net, offsets = Network(), ones(3)
    net.output("y", net.input("x", [3]) + offsets)
    offsets[:] = 7
    assert net.compile("reference").run(ones(3))["y"].tolist() == [2, 2, 2]


def test_the_cache_knows_a_network_by_its_content(caplog):
    def is_compiled(net, weight):
        caplog.clear()
        with caplog.at_level(logging.INFO, "weldnn"):
            assert net.compile("cpu").run(ones(1, 3))["y"].tolist() == [[1, weight, 3]]
        return any(message.startswith("compiling") for message in caplog.messages)

    assert [is_compiled(small_network(weight), weight) for weight in (41, 41, 42)] == [True, False, True]
    assert is_compiled(small_network(41, (1, 3)), 41)


def test_the_model_describes_quantised_edges():
    net = Network()
    x = net.input("x", [2], "uint8", Quantization(0.5, 128))
    net.output("y", net.quantize(x, Quantization([0.25, 1], [0, 3]), "int8"))
    model = net.compile("reference")
    described = [dataclasses.astuple(info.quantization) for info in (*model.inputs, *model.outputs)]
    assert described == [((0.5,), (128,), 0), ((0.25, 1.0), (0, 3), 0)]
    assert model.run(np.uint8([130, 120]))["y"].tolist() == [4, -1]


@pytest.mark.parametrize("form", ["steps", "real", "run-time steps", "run-time real"])
def test_each_form_of_a_quantised_bias(backend, form):
    net = Network()
    x = net.input("x", (1, 2), "int8", Quantization(0.5, 1))
    weights = net.constant(np.int8([[1, 2], [3, 4]]), quantization=Quantization([0.5, 2.0]))
    bias = np.int32([8, -3]) if form.endswith("steps") else np.float32([2, -3])
    feed = {"x": np.int8([[3, 5]])} | ({"bias": bias} if form.startswith("run-time") else {})
    given = net.input("bias", [2], bias.dtype) if "bias" in feed else bias
    net.output("y", net.fully_connected(x, weights, given, quantization=Quantization(0.25)))
    assert net.compile(backend).run(feed)["y"].tolist() == [[18, 76]]


def test_validate_gives_each_refusal_without_compiling(monkeypatch):
    monkeypatch.setattr(
        ReferenceBackend, "refusal", lambda _, node: "no pooling" if "pool" in node.op.name else None
    )
    monkeypatch.setattr(ReferenceBackend, "compile", lambda *_: pytest.fail("it compiled"))
    net = Network()
    with net.scope("stem"):
        y = net.max_pool(net.conv2d(net.input("x", (1, 4, 4, 3)), ones(2, 1, 1, 3)), 2)
    net.output("y", net.top_k(y, 1)[0])
    verdicts = [(verdict.layer, verdict.accepted, verdict.reason) for verdict in net.validate("reference")]
    assert verdicts == [
        ("stem/conv2d_0", True, None),
        ("stem/max_pool_0", False, "no pooling"),
        ("top_k_0", True, None),
    ]


def test_the_remaining_layers_agree_with_numpy(backend):
    array, rows = random_array(np.random.default_rng(0), (3, 5)), np.array([2, -3])
    net = Network()
    x = net.input("x", array.shape)
    size, exponentials = np.abs(array), np.exp(array)
    magnitude, is_positive = net.absolute(x), net.greater(x, 0)
    scattered = array.copy()
    scattered[rows] = 7
    pairs = [
        (getattr(net, name)(x), getattr(np, name)(array))
        for name in ("sign", "floor", "ceil", "round", "sin", "cos", "tan", "exp", "square", "reciprocal")
    ]
    pairs += [
        (getattr(net, name)(x, 0.3), getattr(np, name)(array, np.float32(0.3)))
        for name in ("equal", "not_equal", "less", "less_equal", "greater_equal", "floor_divide")
    ]
    pairs += [
        (
            getattr(net, f"logical_{name}")(is_positive, net.less(x, 1)),
            getattr(np, f"logical_{name}")(array > 0, array < 1),
        )
        for name in ("and", "or", "xor")
    ]
    pairs += [
        (net.logical_not(is_positive), array <= 0),
        (net.where(is_positive, x, 9), np.where(array > 0, array, 9)),
        (
            net.sqrt(magnitude) + net.rsqrt(magnitude) * net.log(magnitude),
            size**0.5 + size**-0.5 * np.log(size),
        ),
        (net.power(magnitude, 1.7) + net.floor_modulo(x, 0.4), size**1.7 + array % 0.4),
        (net.atan(x) + net.softsign(x), np.arctan(array) + array / (1 + size)),
        (net.softplus(x) + net.mish(x), np.log1p(exponentials) + array * np.tanh(np.log1p(exponentials))),
        (net.gelu_tanh(x), array / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (array + 0.044715 * array**3)))),
        (net.prelu(x, [1, 2, 3, 4, 5]), np.where(array < 0, array * np.arange(1, 6), array)),
        (net.squared_difference(net.clip(x, -0.5, 0.25), 2), (array.clip(-0.5, 0.25) - 2) ** 2),
        (2 / (1 - x) + ones(5) * x @ ones(5, 1), 2 / (1 - array) + array @ ones(5, 1)),
        (net.cast(x * 3, "int32"), (array * 3).astype(np.int32)),
        (net.log_softmax(x, 0), array - np.log(exponentials.sum(0))),
        (net.product(x, 1), array.prod(1)),
        (net.stack([net.argmax(x), net.argmin(x)]), [array.argmax(-1), array.argmin(-1)]),
        (net.cumulative_sum(x, reverse=True), array[:, ::-1].cumsum(1)[:, ::-1]),
        (net.squeeze(net.expand_dims(net.tile(x, (2, 1)), -1), 2), np.tile(array, (2, 1))),
        (net.broadcast_to(x, (2, 3, 5)), [array, array]),
        (net.gather(x, rows, axis=1), array[:, rows]),
        (net.gather_nd(x, rows[:, None]), array[rows]),
        (net.scatter_nd(x, rows[:, None], ones(2, 5) * 7), scattered),
        (net.one_hot(net.argmax(x), 5), np.eye(5)[array.argmax(-1)]),
        *zip(net.top_k(x, 2), [-np.sort(-array)[:, :2], np.argsort(-array)[:, :2]]),
    ]
    for number, (value, _) in enumerate(pairs):
        net.output(f"y{number}", value)
    for (name, actual), (_, expected) in zip(net.compile(backend).run(array).items(), pairs, strict=True):
        assert_close(actual, expected, what=name)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_lstm_has_the_gates_of_pytorch(backend):
    random = np.random.default_rng(0)
    x, forward, backward, bias, hidden = (
        random_array(random, shape) for shape in [(4, 2, 3), (20, 3), (20, 5), 20, (2, 5)]
    )
    net = Network()
    for name, value in zip(
        "yhc", net.lstm(net.input("x", ("steps", 2, 3)), forward, backward, bias, hidden=hidden)
    ):
        net.output(name, value)
    outputs, cell = net.compile(backend).run(x), 0
    for step, row in enumerate(x):
        admit, forget, candidate, emit = np.split(row @ forward.T + hidden @ backward.T + bias, 4, -1)
        cell = _sigmoid(forget) * cell + _sigmoid(admit) * np.tanh(candidate)
        hidden = _sigmoid(emit) * np.tanh(cell)
        assert_close(outputs["y"][step], hidden)
    assert_close([outputs["h"], outputs["c"]], [hidden, cell])


def test_gru_has_the_gates_of_pytorch(backend):
    random = np.random.default_rng(0)
    x, forward, backward, first, second = (
        random_array(random, shape) for shape in [(4, 2, 3), (15, 3), (15, 5), 15, 15]
    )
    net = Network()
    net.output("h", net.gru(net.input("x", x.shape), forward, backward, first, second)[1])
    hidden = np.zeros((2, 5))
    for row in x:
        driven, fed = np.split(row @ forward.T + first, 3, -1), np.split(hidden @ backward.T + second, 3, -1)
        reset, update = _sigmoid(driven[0] + fed[0]), _sigmoid(driven[1] + fed[1])
        hidden = (1 - update) * np.tanh(driven[2] + reset * fed[2]) + update * hidden
    assert_close(net.compile(backend).run(x)["h"], hidden)

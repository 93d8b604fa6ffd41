"""Each tuned schedule and its tails, whether or not the cost model would choose it, against the reference.

To search further than these seeds: WELDNN_TEST_SEEDS=100:120 pytest tests/cpu/test_schedules.py
"""

import ml_dtypes
import numpy as np
import pytest
from layers.generators import binary, convolution, dense, depthwise, pool
from layers.networks import NETWORKS
from support import seeds

import weldnn
from cpu.forcing import INSTRUCTION_SETS, Case, forcing
from weldnn.backends.cpu.isa import instruction_set
from weldnn.backends.cpu.processor import host_processor
from weldnn.backends.cpu.schedules.folded_panels import FoldedPanels
from weldnn.backends.cpu.schedules.matmul import BlockedMatmul
from weldnn.backends.cpu.schedules.pipeline import Pipeline
from weldnn.backends.cpu.schedules.winograd import Winograd

pytestmark = pytest.mark.parametrize("seed", seeds(1))
fixed_and_free = pytest.mark.parametrize("has_free_sizes", [False, True], ids=["fixed", "free"])

_CHANNELS = (2, 3, 5, 8, 9, 16, 17, 24, 33, 40, 67)


def by_rows(candidate):
    return isinstance(candidate, Pipeline) and not candidate.is_chunked


def by_channels(candidate):
    return isinstance(candidate, Pipeline) and (candidate.is_chunked or candidate.units > 1)


def as_matrices(candidate):
    return isinstance(candidate, BlockedMatmul)


def in_squares(size):
    return lambda candidate: isinstance(candidate, Winograd) and candidate.size == size


def _image(case, channels=None):
    """Three different sizes, so that each is free on its own."""
    batch, extent = case.random.randint(1, 3), case.random.sample(range(4, 24), 2)
    channels = channels or case.random.choice(_CHANNELS)
    if case.layout == "NCHW":
        return case.input([batch, channels, *extent], (0, 2, 3))
    return case.input([batch, *extent, channels], (0, 1, 2))


def _window(case):
    """A size and options under which every window has a pixel of the image, however small that is."""
    random = case.random
    size = [random.choice([3, 3, 5, 2]) for _ in range(2)] if case.chance(0.5) else [3, 3]
    stride, dilation = random.choice([1, 1, 2, [1, 3], [3, 2]]), random.choice([1, 1, 1, 2])
    spans = [(taps - 1) * dilation + 1 for taps in size]
    widths = [[before := random.randrange(span), span - 1 - before] for span in spans]
    # With a stride, the "same" padding of a free size is free too, which the integer stages refuse.
    padding = widths if case.chance(0.5) or (case.has_free_sizes and case.is_quantised) else "same"
    return {"size": size, "stride": stride, "dilation": dilation, "padding": padding}


def _block(case, sharing=by_rows):
    """Dense and depthwise layers in turn, as many as one pipeline can hold. Gives their count."""
    x, first = _image(case), case.random.choice([0, 0, 1])
    stop = case.random.choice([3, 3, 3, 4, 5]) if sharing is by_rows else 2
    for number in range(first, stop):
        if number % 2:
            x = depthwise(case, x, multiplier=1 if number > first else None, **_window(case))
        else:
            window = _window(case) if case.chance(0.3) else {"size": (1, 1)}
            x = convolution(case, x, channels=case.random.choice(_CHANNELS), **window)
    case.output(x)
    return stop - first


def _longest_chain(schedules):
    return max(schedule.count(" + ") + 1 for schedule in schedules)


def _three_by_three(case, dilation=1):
    x = _image(case, case.random.choice(_CHANNELS[3:]))
    padding = case.random.choice(["same", "valid", [[2, 0], [1, 3]], [[0, 1], [0, 2]]])
    channels, padding = case.channels(x) if case.chance(0.3) else None, padding if dilation == 1 else "same"
    y = convolution(case, x, (3, 3), channels, padding=padding, dilation=dilation)
    case.output(binary(case, x, y) if x.shape == y.shape else y)


def _run_time_product(case):
    rows, depth, columns = case.random.sample([4, 5, 7, 16, 17, 31, 33, 48, 70], 3)
    batches = case.random.choice(
        [([], []), ([2], []), ([3], [3]), ([], [2]), ([2, 1], [3]), ([2, 3], [2, 1])]
    )
    free = {size for size in (2, 3, rows, depth, columns) if case.chance(0.7)}

    def operand(shape):
        is_transposed = case.chance(0.3)
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        shape = [shape[axis] for axis in order] if is_transposed else shape
        x = case.input(shape, [axis for axis, size in enumerate(shape) if size in free])
        return case.call("transpose", x, order) if is_transposed else x

    left, right = operand([*batches[0], rows, depth]), operand([*batches[1], depth, columns])
    case.output(case.call("matmul", left, right))


@fixed_and_free
@pytest.mark.parametrize("size", [2, 4])
def test_winograd(size, has_free_sizes, seed):
    case = Case(f"winograd {size} {seed}", "float32", has_free_sizes)
    for dilation in (1, 1, case.random.choice([2, [2, 1], [1, 3], 5])):
        _three_by_three(case, dilation)
    assert case.force(in_squares(size))[1].count(f"winograd {size}x{size}") == 3


@fixed_and_free
def test_winograd_along_rows(has_free_sizes, seed):
    case = Case(f"winograd rows {seed}", "float32", has_free_sizes)
    for size in case.random.sample([(1, 3), (1, 4), (5, 5), (2, 7), (1, 11), (7, 3)], 2):
        x, dilation = _image(case, case.random.choice(_CHANNELS[3:])), case.random.choice([1, [2, 1], [1, 3]])
        padding = [[2 * size[0] - 2, 1], [size[1], 2 * size[1]]] if case.chance(0.5) else "same"
        case.output(convolution(case, x, size, padding=padding, dilation=dilation))
    assert any(name.startswith("winograd") for name in case.force(in_squares(4))[1])


@pytest.mark.parametrize("taps", [4, 5, 7])
@pytest.mark.parametrize("outlier", [np.nan, 1e30, 0])
def test_winograd_along_rows_keeps_a_value_within_its_windows(taps, outlier, seed):
    random, network = np.random.default_rng(seed), weldnn.Network()
    x, weights = random.normal(size=(4, 1, 40, 16)), random.normal(size=(16, 1, taps, 16))
    for image in range(4):
        x[image, 0, 16 + image :][: 1 if outlier else taps] = outlier
    x, weights = x.astype(np.float32), weights.astype(np.float32)
    network.output("y", network.conv2d(network.input("x", x.shape), weights, padding="valid"))
    with forcing(in_squares(4), INSTRUCTION_SETS[0], False):
        model = network.compile(["cpu"])
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), taps, axis=2)
    expected, scale = (np.einsum("nhwct,otc->nhwo", f(windows), f(weights[:, 0])) for f in (np.positive, abs))
    assert model.plan.kernels[0].schedule == "winograd 1x4"
    assert ((abs(model.run(x)["y"] - expected) <= 1e-5 * scale) | np.isnan(expected)).all()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("sharing", [by_rows, by_channels])
def test_pipelines_give_the_same_bits_on_any_number_of_threads(sharing, dtype, seed):
    case = Case(
        f"{sharing.__name__} {seed}", dtype, (seed + (dtype == "int8") + (sharing is by_rows)) % 2 == 1
    )
    layers, results = _block(case, sharing), []
    for threads in (1, 2, 3, 7):
        model, schedules = case.force(sharing, threads)
        assert _longest_chain(schedules) == layers
        results.append(
            [array.tobytes() for feed, _ in case.expectations for array in model.run(feed).values()]
        )
    assert results[1:] == results[:-1]


@fixed_and_free
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_matrix_products(dtype, has_free_sizes, seed):
    case = Case(f"matrices {seed}", dtype, has_free_sizes)
    _run_time_product(case)
    _run_time_product(case)
    case.output(dense(case, case.input([case.random.randint(1, 70), case.random.choice(_CHANNELS)], [0])))
    assert case.force(as_matrices)[1].count("matmul") == 3


@fixed_and_free
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16"])
def test_convolutions_with_run_time_weights(dtype, has_free_sizes, seed):
    case = Case(f"run-time weights {seed}", dtype, has_free_sizes)
    case.weights = lambda shape, *_: (case.input(list(shape), []), None)
    groups = case.random.choice([1, 1, 2, 3])
    case.output(
        convolution(
            case, _image(case, groups * case.random.choice(_CHANNELS[:7])), groups=groups, **_window(case)
        )
    )
    case.output(depthwise(case, _image(case), **_window(case)))
    schedules = case.force(by_rows)[1]
    assert {"patches", "depthwise"} <= {schedule.split()[0] for schedule in schedules}


@fixed_and_free
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_pool_ends_a_pipeline(dtype, has_free_sizes, seed):
    case = Case(f"pool {seed}", dtype, has_free_sizes)
    for layer in (convolution, depthwise, convolution):
        x = layer(case, _image(case), size=(3, 3), padding=[[4, 4], [4, 4]])
        case.output(pool(case, x))
    assert any(schedule.endswith(" + pool") for schedule in case.force(by_rows)[1])


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_wide_depthwise_windows(dtype, seed):
    case = Case(f"wide {seed}", dtype, seed % 2 == 1)
    taps, dilation = case.random.choice([17, 32, 75]), case.random.choice([1, 2])
    options = {"stride": [1, case.random.choice([1, 2, 3])], "dilation": [1, dilation]}
    padding = [[0, 0], [taps * dilation // 2 + 1] * 2]
    shape = [2, 20, 3, 90] if case.layout == "NCHW" else [2, 3, 90, 20]
    case.output(
        depthwise(case, case.input(shape, [shape.index(90)]), size=(1, taps), padding=padding, **options)
    )
    assert f"depthwise 1x{taps}" in case.force(by_rows)[1]


@pytest.mark.parametrize(
    ("dtype", "zero_points"), [("float32", None), ("int8", None), ("uint8", (0, 255, 128))]
)
def test_few_channels_fold_the_reduction_into_their_lanes(dtype, zero_points, seed, monkeypatch):
    folded, pack = [], FoldedPanels.weights.func
    monkeypatch.setattr(FoldedPanels.weights, "func", lambda panels: folded.append(panels) or pack(panels))
    case = Case(f"folded {seed}", dtype, seed % 2 == 1, zero_points)
    for channels, groups in ((1, 1), (case.random.choice([3, 6, 10, 20]), 1), (6, 3)):
        x = _image(case, groups * case.random.choice(_CHANNELS[-3:]))
        case.output(convolution(case, x, channels=channels, groups=groups, **_window(case)))
    case.output(case.call("fully_connected", case.input([37, 131], [0]), *case.weights((2, 131), 0)))
    case.force(lambda candidate: as_matrices(candidate) or by_rows(candidate))
    assert folded or instruction_set(host_processor()).multiplies_by_lane


def test_a_folded_reduction_keeps_an_infinity_within_its_windows(seed):
    network, x = weldnn.Network(), np.ones((1, 1, 40, 37), np.float32)
    x[0, 0, 20] = np.inf
    weights = np.random.default_rng(seed).uniform(1, 2, (2, 1, 3, 37)).astype(np.float32)
    network.output("y", network.conv2d(network.input("x", x.shape), weights, padding="valid"))
    expected = np.where(abs(np.arange(38) - 19)[:, None] <= 1, np.inf, weights.sum((1, 2, 3)))
    np.testing.assert_allclose(network.compile(["cpu"]).run(x)["y"][0, 0], expected, rtol=1e-5)


@fixed_and_free
def test_attention_and_its_near_misses(has_free_sizes, seed):
    """Heads, rows and columns are equally many, so that work between the three layers can mix them up."""
    case = Case(f"attention {seed}", "float32", has_free_sizes)
    random, size = case.random, case.random.choice([3, 5, 17])

    def cube():
        return case.input([size] * 3, range(3))

    def disturbed(x):
        changes = [
            lambda: case.call("transpose", x, random.choice([(1, 0, 2), (0, 2, 1), (2, 1, 0)])),
            lambda: case.call("reverse", x, random.randrange(3)),
            lambda: binary(case, x, cube()),
            lambda: case.output(x) or x,
        ]
        return random.choice(changes)() if case.chance(0.5) else x

    scores = case.call("matmul", cube(), cube())
    weights = disturbed(case.call("softmax", disturbed(scores)))
    mixed = case.call("matmul", *random.choice([(weights, cube()), (cube(), weights), (weights, weights)]))
    case.output(
        binary(case, mixed, random.choice([scores, weights])) if case.chance(0.3) else disturbed(mixed)
    )
    case.output(case.call("matmul", case.call("softmax", case.call("matmul", cube(), cube())), cube()))
    assert "attention" in case.force(as_matrices, 1 if has_free_sizes else 3)[1]


@fixed_and_free
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_thin_outputs(dtype, has_free_sizes, seed):
    """Several pixels share a vector on their way out."""
    case = Case(f"thin {seed}", dtype, has_free_sizes)
    x, (first, second, third) = _image(case), case.random.sample(range(1, 9), 3)
    case.output(convolution(case, x, channels=first, **_window(case)), convolution(case, x, (1, 1), second))
    case.output(depthwise(case, _image(case, max(third, 2)), multiplier=1, **_window(case)))
    schedules = case.force(lambda candidate: as_matrices(candidate) or by_rows(candidate))[1]
    assert {"direct", "pointwise", "depthwise"} <= {schedule.split()[0] for schedule in schedules}


def _widely_padded(case):
    """Even an empty image gives results."""
    case.output(convolution(case, _image(case, 16), (3, 3), 16, padding=[[2, 1], [1, 3]]))


def _attention(case):
    queries, keys = (case.input([3, length, 8], [0, 1]) for length in (5, 19))
    scores = case.call("matmul", queries, case.call("transpose", keys, (0, 2, 1)))
    case.output(case.call("matmul", case.call("softmax", scores), keys))


@pytest.mark.parametrize(
    ("network", "is_wanted", "schedule", "dtype"),
    [
        (_widely_padded, in_squares(4), "winograd", "float32"),
        (_widely_padded, by_rows, "direct", "float32"),
        (_widely_padded, by_rows, "direct", "int8"),
        (_block, by_rows, "depthwise", "int8"),
        (_run_time_product, as_matrices, "matmul", "float32"),
        (_run_time_product, as_matrices, "matmul", "int8"),
        (_attention, as_matrices, "attention", "float32"),
    ],
)
def test_empty_axes(network, is_wanted, schedule, dtype, seed):
    case = Case(f"empty {seed}", dtype, has_free_sizes=True)
    case.has_empty_axes = True
    network(case)
    assert schedule in " ".join(case.force(is_wanted)[1])
    assert any(not array.size for feed, _ in case.expectations for array in feed.values())


@pytest.mark.parametrize("zero_points", [(0,), (255,), (0, 255, 128)], ids=str)
def test_unsigned_weights_that_need_nine_bits(zero_points, seed):
    case = Case(seed, "uint8", seed % 2 == 1, zero_points)
    layers = _block(case)
    case.output(dense(case, case.input([5, 67], [0])))
    case.output(case.call("fully_connected", case.input([29, 67], [0]), *case.weights((130, 67), 0)))
    schedules = case.force(by_rows)[1]
    assert _longest_chain(schedules) == layers and "matmul" in schedules


@pytest.mark.parametrize("dtype", [np.int16, ml_dtypes.bfloat16, np.float16])
def test_16_bit_types(dtype, seed):
    case = Case(seed, dtype, seed % 2 == 1)
    _block(case)
    case.output(dense(case, case.input([9, case.random.choice(_CHANNELS)], [0])))
    schedules = case.force(by_rows)[1]
    assert _longest_chain(schedules) > 1 and "matmul" in schedules


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("instructions", INSTRUCTION_SETS[1:])
def test_lower_instruction_sets(instructions, dtype, seed):
    case = Case(f"{instructions} {seed}", dtype, (seed + INSTRUCTION_SETS.index(instructions)) % 2 == 1)
    sharing, size = case.random.choice([by_rows, by_channels]), case.random.choice([2, 4])
    layers = _block(case, sharing)
    _run_time_product(case)
    _three_by_three(case)
    model, schedules = case.force(lambda each: sharing(each) or in_squares(size)(each), None, instructions)
    assert model.devices["cpu"].endswith(f"({instructions})")
    assert _longest_chain(schedules) == layers and "matmul" in schedules
    assert case.dtype != np.float32 or any(name.startswith(("winograd", "direct")) for name in schedules)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("family", ["inverted_residual", "chain", "attention"])
def test_networks_with_free_sizes_under_any_choice_of_schedules(family, dtype, seed):
    """Here tiles read and write the workspace, with other layers fused before and after them."""
    case = Case(f"{family} {seed}", dtype, has_free_sizes=True)
    NETWORKS[family](case)
    with forcing(lambda _: case.chance(0.4), case.random.choice(INSTRUCTION_SETS), case.has_small_caches):
        case.check(backends=["cpu"], threads=case.random.choice([2, 3, 7]))

"""Norms of tiny values, huge values and values with a large mean, against their definitions in float64."""

import numpy as np
import pytest
from gpu.cases import any_candidate, require
from numpy.lib.stride_tricks import sliding_window_view
from onnx_format.sketch import Sketch
from support import compile_options, seeds

import weldnn
from expr.running import run_formulas
from weldnn.ops.elementwise import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The mean and the spread of each item of a batch, so that ordinary and extreme items share vectors.
_SPREADS = [1, 3e-38, 1e-30, 1e-22, 1e-19, 1e-14, 1e12, 1e15, 1e19, 1e25, 1e37, 1.7e38]
_MEANS = [(20, 1), (50, 1), (1e4, 1), (-1e6, 1), (1e20, 1e14), (3e38, 1e33), (1e-30, 1e-35)]
_ITEMS = [(0, spread) for spread in _SPREADS] + _MEANS + [(mean, 0) for mean in (0, 0.7, 1e10, -3e38)]


def _batch(*shape):
    random = np.random.default_rng(0)
    # No element is so much smaller than its neighbours as to be denormal.
    noise = random.uniform(0.5, 2, (len(_ITEMS), *shape)) * random.choice([-1, 1], (len(_ITEMS), *shape))
    return np.float32([mean + spread * item for (mean, spread), item in zip(_ITEMS, noise)])


def _standardized(x, axes, epsilon):
    # Taking one element off first keeps equal elements exactly equal to their mean.
    x = x - x.max(axes, keepdims=True)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def _norm(x, axis, power=2):
    return np.sum(np.abs(x) ** power, axis, keepdims=True) ** (1 / power)


def _check(target, sketch, cases):
    """Each case is an output's name, its value, and the absolute error that it may have."""
    sketch.output(*(name for name, *_ in cases))
    with compile_options(target) as options:
        results = weldnn.load(sketch.data(), **options).run(sketch.feeds)
    for number, (name, expected, absolute) in enumerate(cases):
        for item, actual, wanted in zip(_ITEMS, results[name], expected.astype(np.float32), strict=True):
            np.testing.assert_allclose(actual, wanted, 2e-6, absolute, err_msg=f"{number}, {name}: {item}")


def _start(*shape, free=False):
    sketch, values = Sketch(23, free), _batch(*map(int, shape))
    return sketch, sketch.input(str(len(values)), *shape, value=values), values.astype(np.float64)


@pytest.mark.parametrize(("length", "free"), [("3", False), ("200", False), ("37", True)])
def test_norms_of_rows(target, length, free):
    sketch, name, x = _start(length, free=free)
    one, cases = np.ones(1, np.float32), []
    for epsilon in (1e-5, 0.0):
        root_mean_square = np.sqrt(np.mean(x * x, 1, keepdims=True) + epsilon)
        cases += [
            (sketch.LayerNormalization(name, one, epsilon=epsilon), _standardized(x, 1, epsilon), 1e-5),
            (sketch.RMSNormalization(name, one, epsilon=epsilon), x / root_mean_square, 2.0**-126),
        ]
    for power in (1, 2):
        cases.append((sketch.LpNormalization(name, p=power), np.nan_to_num(x / _norm(x, 1, power)), 0))
    cases.append((sketch.ReduceL2(name, [1]), _norm(x, 1), 0))
    cases.append((sketch.ReduceLogSumExp(name, [1]), np.logaddexp.reduce(x, 1, keepdims=True), 0))
    _check(target, sketch, cases)


def test_norms_of_images(target):
    sketch, name, x = _start(8, 5, 6)
    ones, zeros = np.ones(8, np.float32), np.zeros(8, np.float32)
    grouped = _standardized(x.reshape(len(x), 2, -1), 2, 1e-5).reshape(x.shape)
    # A pool of one pixel puts the channels last.
    moved = sketch.MaxPool(name, kernel_shape=[1, 1], pads=[0, 0, 0, 0])
    cases = []
    for image in (name, moved):
        cases += [
            (sketch.InstanceNormalization(image, ones, zeros), _standardized(x, (2, 3), 1e-5), 1e-5),
            (sketch.GroupNormalization(image, ones, zeros, num_groups=2), grouped, 1e-5),
            (sketch.LpNormalization(image, axis=1), np.nan_to_num(x / _norm(x, 1)), 0),
        ]
    _check(target, sketch, cases)


@pytest.mark.parametrize("device", ["opencl:desktop", "cuda"])
@pytest.mark.parametrize("seed", seeds(1))
def test_threads_that_share_a_row(device, seed):
    require(device)
    with any_candidate(seed) as choices:
        test_norms_of_rows(device, "200", False)
        test_norms_of_images(device)
    assert any(getattr(choice.parameters, "members", 1) > 1 for choice in choices)


def test_norms_of_windows(target):
    sketch, name, x = _start(6, 5, 5)
    cases = []
    for size, power in ((2, 2), (4, 2), (2, 3)):
        windows = sliding_window_view(x, (size, size), (2, 3))
        cases.append(
            (
                sketch.LpPool(name, kernel_shape=[size] * 2, p=power),
                _norm(windows, (4, 5), power)[..., 0, 0],
                0,
            )
        )
    squares = sliding_window_view(np.pad(x * x, [(0, 0), (1, 1), (0, 0), (0, 0)]), 3, 1).mean(-1)
    for bias, alpha, beta in ((1.0, 1e-4, 0.75), (0.0, 3.0, 0.5), (0.0, 1.0, 1.25)):
        response = sketch.LRN(name, size=3, bias=bias, alpha=alpha, beta=beta)
        cases.append((response, x / (bias + alpha * squares) ** beta, 2.0**-126))
    _check(target, sketch, cases)


def test_the_size_of_a_complex_number(target):
    parts = _batch(2, 4).swapaxes(0, 1).copy()
    actual = run_formulas(target, {"size": (FUNCTIONS["hypotenuse"].formula, *parts)})["size"]
    np.testing.assert_allclose(actual, np.hypot(*parts.astype(np.float64)).astype(np.float32), 1e-6)


def test_nan_and_infinity_stay_in_their_own_rows(backend):
    sketch = Sketch(23)
    values = sketch.array(6, 40)
    values[1, 7], values[4, 0] = np.nan, np.inf
    x, ones = sketch.input(value=values), np.ones(40, np.float32)
    sketch.output(
        sketch.LayerNormalization(x, ones), sketch.RMSNormalization(x, ones), sketch.ReduceL2(x, [1])
    )
    sketch.check(backend)

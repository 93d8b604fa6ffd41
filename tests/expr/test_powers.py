"""Powers, against float64 and Python's integers."""

import math

import numpy as np
import pytest
from onnx_format.sketch import Sketch

import weldnn
from expr.running import run_formulas
from expr.test_floats import ARGUMENTS, CLOSE, PAIRS
from weldnn import expr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def _exact_cases():
    """Bases and exponents whose power is a normal float32."""
    roots = np.outer([*range(1, 130), 255, 4095], [2.0**-7, 0.5, 1, 32]).reshape(-1, 1, 1)
    denominators, numerators = np.array([1, 2, 4, 8])[:, None], np.arange(-3, 16)
    of_two = np.arange(-126, 128.0)
    grids = [
        (roots**denominators, numerators / denominators),
        ([[2.0], [-2], [4], [0.5], [10], [-3]], of_two),
    ]
    bases, exponents = np.hstack([np.reshape(np.broadcast_arrays(*grid), (2, -1)) for grid in grids])
    powers = bases**exponents
    is_exact = (bases == bases.astype(np.float32)) & (powers == powers.astype(np.float32))
    is_exact &= np.abs(powers) >= 2.0**-126
    return bases[is_exact].astype(np.float32), exponents[is_exact].astype(np.float32)


def _spread_cases():
    """Results over the whole range, from bases near 1, where the exponent is large, and far from it."""
    random = np.random.default_rng(0)
    logarithms = np.concatenate([random.uniform(-reach, reach, 2000) for reach in (1e-5, 1, 126)])
    bases = np.exp2(logarithms).astype(np.float32)
    return bases, (random.uniform(-130, 130, bases.size) / logarithms).astype(np.float32)


def _assert_is_power(actual, bases, exponents, tolerance=CLOSE):
    expected = np.float_power(bases, exponents).astype(np.float32)
    is_wrong = ~np.isclose(actual, expected, *tolerance, equal_nan=True)
    is_wrong |= (np.signbit(actual) != np.signbit(expected)) & ~np.isnan(expected)
    assert not is_wrong.any(), np.stack(np.broadcast_arrays(bases, exponents, actual, expected), 1)[is_wrong]


def test_powers_are_exact_where_they_can_be_and_close_elsewhere(target):
    cases = {"exact": _exact_cases(), "spread": _spread_cases(), "special": PAIRS}
    results = run_formulas(target, {name: (expr.power, *pair) for name, pair in cases.items()})
    for name, pair in cases.items():
        _assert_is_power(results[name], *pair, (0, 0) if name == "exact" else CLOSE)


def _run(sketch, backend):
    return list(weldnn.load(sketch.data(), backends=[backend]).run(sketch.feeds).values())


def test_constant_exponents_and_bases(backend):
    sketch = Sketch()
    values = np.append(ARGUMENTS, np.float32([-0.0, 8, 10, 1e-19]))
    x = sketch.input(value=values)
    exponents, bases = np.float32([0.5, -0.5, 1 / 3, 0, -1, -2, 2, 3, 5]), np.float32([2, -10, 0, 1])
    sketch.output(*(sketch.Pow(x, each) for each in exponents), *(sketch.Pow(each, x) for each in bases))
    pairs = [*((values, each) for each in exponents), *((each, values) for each in bases)]
    for actual, pair in zip(_run(sketch, backend), pairs, strict=True):
        _assert_is_power(actual, *pair)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_whole_powers_of_integers_are_exact(backend, dtype):
    largest = np.iinfo(dtype).max
    candidates = [*range(-12, 13), 1289, 4097, 46340, -50001, 2097151, math.isqrt(largest), largest]
    pairs = [(a, b) for a in candidates for b in range(64) if abs(a**b) <= largest and a <= largest]
    expected = [a**b for a, b in pairs] + [-1, 1, 0, 0, 1, -1]
    bases, exponents = zip(*pairs, (-1, -3), (1, -5), (2, -1), (largest, -1), (-1, 1000), (-1, 1001))
    sketch = Sketch()
    x = sketch.input(value=bases, dtype=dtype)
    for kind in (np.int32, np.int64, np.float32):
        sketch.output(sketch.Pow(x, sketch.input(value=exponents, dtype=kind)))
    sketch.output(sketch.Pow(x, np.float32(exponents)))
    for actual in _run(sketch, backend):
        assert (actual.dtype, actual.tolist()) == (dtype, expected)


def test_fractional_powers_of_integers(backend):
    roots = [1, 2, 3, 4097, 50001, 2**24 + 1, 3_000_000_019, math.isqrt(2**63 - 1)]
    near_squares = [root**2 + step for root in roots for step in (-1, 0, 1)] + [2**63 - 1]
    sketch = Sketch()
    sketch.output(sketch.Pow(sketch.input(value=near_squares, dtype=np.int64), 0.5))
    bases = sketch.input(value=[50001**2, 201**4, 3**32, 10, 27, 4], dtype=np.int64)
    sketch.output(sketch.Pow(bases, sketch.input(value=[1.5, 1.75, 33 / 32, 2.5, 1 / 3, -0.5])))
    square_roots, others = _run(sketch, backend)
    assert square_roots.tolist() == list(map(math.isqrt, near_squares))
    assert others.tolist() == [50001**3, 201**7, 3**33, 316, 3, 0]


def test_an_integer_exponent_keeps_its_parity(backend):
    sketch, exponents = Sketch(), np.array([2**24 + 1, 2**40 + 1, 2**40, -(2**31) - 1, 3, 0])
    x = sketch.input(value=[-1, -2, -1, -0.5, -10, np.nan])
    sketch.output(sketch.Pow(x, exponents), sketch.Pow(x, sketch.input(value=exponents, dtype=np.int64)))
    for actual in _run(sketch, backend):
        assert actual.tolist() == [-1, -np.inf, 1, -np.inf, -1000, 1]

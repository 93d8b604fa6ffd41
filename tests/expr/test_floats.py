"""Elementary functions against float64, and conversions of 16-bit floats, on every target."""

import math

import ml_dtypes
import numpy as np
import pytest

from expr.running import run_formulas
from weldnn.expr import FLOAT32, DType, cast, maximum, minimum
from weldnn.ops.elementwise import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def _both_signs(*parts):
    values = np.concatenate(parts).astype(np.float32)
    return np.concatenate([values, -values])


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softplus(x):
    return np.logaddexp(0, x)


# Denormal numbers are left out, since compiled kernels flush them to zero.
ARGUMENTS = _both_signs(
    np.geomspace(1.2e-38, 3.4e38, 3000),
    np.linspace(0, 110, 2201),
    np.linspace(0, 2, 1001),
    # Where exp underflows and overflows, and then sinh and cosh.
    np.linspace(86.5, 89.5, 301),
    [np.finfo(np.float32).max, np.inf, np.nan],
)
_SIZES = [0, 1e-30, 1e-10, 0.1, 0.5, 1, 2, 3, 7.3, 49, 1e4, 123456.7, 1e10, 1e30, 3e38, np.inf, np.nan]
PAIRS = [grid.ravel() for grid in np.meshgrid(*[_both_signs(_SIZES)] * 2)]
# Floats next to a quarter turn, where a sine or cosine is tiny. The listed ones come closest of all.
_QUARTER_TURNS = _both_signs(np.arange(0, 70_000, 37) * np.pi / 2, [252.89821, 52516.434, 16367173 * 2.0**72])
_ANGLES = np.append(ARGUMENTS, _QUARTER_TURNS)

# Each function with its definition, its arguments, and the relative and absolute error that it may have.
CLOSE, EXACT = (1e-6, 2.0**-126), (0, 0)
# x times a gate gives 0 once the gate underflows.
GATED = (1e-6, 1e-35)
DEFINITIONS = {
    "exp": (np.exp, [ARGUMENTS], CLOSE),
    "expm1": (np.expm1, [ARGUMENTS], CLOSE),
    "log": (np.log, [ARGUMENTS], CLOSE),
    "log1p": (np.log1p, [ARGUMENTS], CLOSE),
    "sinh": (np.sinh, [ARGUMENTS], CLOSE),
    "cosh": (np.cosh, [ARGUMENTS], CLOSE),
    "tanh": (np.tanh, [ARGUMENTS], CLOSE),
    "sin": (np.sin, [_ANGLES], CLOSE),
    "cos": (np.cos, [_ANGLES], CLOSE),
    "tan": (np.tan, [_ANGLES], CLOSE),
    "asinh": (np.arcsinh, [ARGUMENTS], CLOSE),
    "acosh": (np.arccosh, [ARGUMENTS], CLOSE),
    "atanh": (np.arctanh, [ARGUMENTS], CLOSE),
    "asin": (np.arcsin, [ARGUMENTS], CLOSE),
    "acos": (np.arccos, [ARGUMENTS], CLOSE),
    "atan": (np.arctan, [ARGUMENTS], CLOSE),
    "erf": (np.vectorize(math.erf), [ARGUMENTS], CLOSE),
    "sigmoid": (_sigmoid, [ARGUMENTS], CLOSE),
    "silu": (lambda x: x * _sigmoid(x), [ARGUMENTS], GATED),
    "softplus": (_softplus, [ARGUMENTS], CLOSE),
    "mish": (lambda x: x * np.tanh(_softplus(x)), [ARGUMENTS], GATED),
    "elu": (lambda x: np.where(x < 0, np.expm1(x), x), [ARGUMENTS], CLOSE),
    "gelu": (
        np.vectorize(lambda x: max(x, -1e300) * math.erfc(-x / math.sqrt(2)) / 2),
        [ARGUMENTS],
        (1e-6, 2e-7),
    ),
    "gelu_tanh": (
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
        [ARGUMENTS],
        (1e-6, 2e-7),
    ),
    "softsign": (lambda x: x / (1 + np.abs(x)), [ARGUMENTS], CLOSE),
    "hard_swish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), [ARGUMENTS], (1e-6, 2e-7)),
    "reciprocal": (np.reciprocal, [ARGUMENTS], CLOSE),
    "sqrt": (np.sqrt, [ARGUMENTS], CLOSE),
    "rsqrt": (lambda x: 1 / np.sqrt(x), [ARGUMENTS], CLOSE),
    "floor": (np.floor, [ARGUMENTS], EXACT),
    "ceil": (np.ceil, [ARGUMENTS], EXACT),
    "round": (np.rint, [np.append(ARGUMENTS, _both_signs(2**23 + np.arange(-4, 4, 0.5)))], EXACT),
    "atan2": (np.arctan2, PAIRS, CLOSE),
    "truncating_modulo": (np.fmod, PAIRS, (0, 1e-37)),
    "floor_modulo": (np.mod, PAIRS, (0, 1e-37)),
    "minimum": (np.minimum, PAIRS, EXACT),
    "maximum": (np.maximum, PAIRS, EXACT),
}


def test_functions_meet_their_definitions(target):
    cases = {name: (FUNCTIONS[name].formula, *entry[1]) for name, entry in DEFINITIONS.items()}
    for name, actual in run_formulas(target, cases).items():
        definition, arguments, (relative, absolute) = DEFINITIONS[name]
        expected = definition(*(array.astype(np.float64) for array in arguments)).astype(np.float32)
        is_wrong = ~np.isclose(actual, expected, relative, absolute, equal_nan=True)
        assert not is_wrong.any(), (name, np.stack([*arguments, actual, expected], 1)[is_wrong])


def test_exact_values_and_bounds(target):
    angles = _ANGLES[np.isfinite(_ANGLES)]
    zeros, negative = _both_signs([0]), -np.geomspace(6, 3e38, 50, dtype=np.float32)
    cases = {name: (FUNCTIONS[name].formula, angles) for name in ("sin", "cos")}
    cases |= {name: (FUNCTIONS[name].formula, zeros) for name in ("tan", "sinh", "cosh", "exp")}
    results = run_formulas(target, cases | {"gelu": (FUNCTIONS["gelu"].formula, negative)})
    assert np.abs(results["sin"]).max() == np.abs(results["cos"]).max() == 1
    assert np.all(results["cosh"] == 1) and np.all(results["exp"] == 1)
    assert_same_bits(results["tan"], zeros)
    assert_same_bits(results["sinh"], zeros)
    assert not results["gelu"].any()


def test_the_logarithm_of_a_denormal_is_finite(target):
    tiny = np.geomspace(1.5e-45, 1.1e-38, 100).astype(np.float32)
    actual = run_formulas(target, {"log": (FUNCTIONS["log"].formula, tiny)})["log"]
    np.testing.assert_allclose(actual, np.log(tiny.astype(np.float64)), rtol=1e-6)


def assert_same_bits(actual, expected):
    """Any NaN will do for a NaN."""
    is_number, bits = ~np.isnan(expected), f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.isnan(actual), ~is_number)
    np.testing.assert_array_equal(actual[is_number].view(bits), expected[is_number].view(bits))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_and_every_tie_between_two(target, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = halves.astype(np.float32)
    finite = np.unique(np.abs(wide[np.isfinite(wide)])).astype(np.float64)
    # The last tie is between the largest value and the one that would follow it, and rounds to infinity.
    ties = (finite + np.append(np.diff(finite), finite[-1] - finite[-2]) / 2).astype(np.float32)
    payloads = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)
    floats = _both_signs(wide[: 1 << 15], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), payloads)
    results = run_formulas(
        target,
        {
            "widened": (lambda x: cast(x, FLOAT32), halves),
            "narrowed": (lambda x: cast(x, DType.of(dtype)), floats),
        },
    )
    assert_same_bits(results["widened"], wide)
    assert_same_bits(results["narrowed"], floats.astype(dtype))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_a_clamp_between_two_roundings(half, target):
    """The first rounding is left out, which must not show even where the limits are no halves."""
    dtype, (low, high) = DType.of(np.dtype(half)), np.float32([-0.1, 6.003])

    def formula(x):
        return cast(minimum(maximum(cast(cast(x, dtype), FLOAT32), low), high), dtype)

    values = _both_signs(np.linspace(0.099, 0.101, 99), np.linspace(5.9, 6.1, 199), [1e30, np.inf])
    expected = np.clip(values.astype(half).astype(np.float32), low, high).astype(half)
    assert run_formulas(target, {"y": (formula, values)})["y"].tobytes() == expected.tobytes()

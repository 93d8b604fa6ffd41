"""Elementary functions against float64, and conversions of 16-bit floats, on every target."""

import math

import ml_dtypes
import numpy as np
import pytest

from expr.running import run_formulas
from weldnn.expr import FLOAT32, DType, cast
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
    np.geomspace(1e-30, 3e38, 1500), np.linspace(0, 100, 2001), np.linspace(0, 2, 1001), [np.inf, np.nan]
)
_SIZES = [0, 1e-30, 1e-10, 0.1, 0.5, 1, 2, 3, 7.3, 49, 1e4, 123456.7, 1e10, 1e30, 3e38, np.inf, np.nan]
PAIRS = [grid.ravel() for grid in np.meshgrid(*[_both_signs(_SIZES)] * 2)]
_ANGLES = ARGUMENTS[(np.abs(ARGUMENTS) < 5e4) | ~np.isfinite(ARGUMENTS)]
# These go through exp, which overflows a little before they do.
_HYPERBOLIC = ARGUMENTS[~(np.abs(np.abs(ARGUMENTS) - 89.1) < 0.4)]

# Each function with its definition, its arguments, and the relative and absolute error that it may have.
CLOSE, EXACT = (2e-6, 1e-35), (0, 0)
DEFINITIONS = {
    "exp": (np.exp, [ARGUMENTS], CLOSE),
    "expm1": (np.expm1, [ARGUMENTS], CLOSE),
    "log": (np.log, [ARGUMENTS], CLOSE),
    "log1p": (np.log1p, [ARGUMENTS], CLOSE),
    "sinh": (np.sinh, [_HYPERBOLIC], CLOSE),
    "cosh": (np.cosh, [_HYPERBOLIC], CLOSE),
    "tanh": (np.tanh, [ARGUMENTS], CLOSE),
    "sin": (np.sin, [_ANGLES], (2e-6, 1e-7)),
    "cos": (np.cos, [_ANGLES], (2e-6, 1e-7)),
    "asin": (np.arcsin, [ARGUMENTS], CLOSE),
    "acos": (np.arccos, [ARGUMENTS], CLOSE),
    "atan": (np.arctan, [ARGUMENTS], CLOSE),
    "erf": (np.vectorize(math.erf), [ARGUMENTS], CLOSE),
    "sigmoid": (_sigmoid, [ARGUMENTS], CLOSE),
    "silu": (lambda x: x * _sigmoid(x), [ARGUMENTS], CLOSE),
    "softplus": (_softplus, [ARGUMENTS], CLOSE),
    "mish": (lambda x: x * np.tanh(_softplus(x)), [ARGUMENTS], CLOSE),
    "elu": (lambda x: np.where(x < 0, np.expm1(x), x), [ARGUMENTS], (2e-6, 1e-7)),
    "gelu": (
        np.vectorize(lambda x: max(x, -1e300) * math.erfc(-x / math.sqrt(2)) / 2),
        [ARGUMENTS],
        (2e-6, 2e-7),
    ),
    "rsqrt": (lambda x: 1 / np.sqrt(x), [ARGUMENTS], CLOSE),
    "floor": (np.floor, [ARGUMENTS], EXACT),
    "ceil": (np.ceil, [ARGUMENTS], EXACT),
    "round": (np.rint, [np.append(ARGUMENTS, _both_signs(2**23 + np.arange(-4, 4, 0.5)))], EXACT),
    # The error of the logarithm grows with the exponent.
    "power": (np.power, PAIRS, (1e-5, 1e-35)),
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


def test_large_angles_stay_within_one(target):
    angles = ARGUMENTS[np.isfinite(ARGUMENTS)]
    results = run_formulas(target, {name: (FUNCTIONS[name].formula, angles) for name in ("sin", "cos")})
    assert all(np.all(np.abs(result) <= 1) for result in results.values())


def _assert_same_bits(actual, expected):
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
    _assert_same_bits(results["widened"], wide)
    _assert_same_bits(results["narrowed"], floats.astype(dtype))

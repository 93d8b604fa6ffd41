"""Helpers that many tests share."""

import functools
import importlib.util

import numpy as np

BACKENDS = ("reference", "cpu", "opencl")


@functools.cache
def missing_reason(backend):
    """Why this machine cannot run a backend, or None if it can."""
    module = {"cpu": "weldnn.backends.cpu", "opencl": "weldnn.backends.gpu"}.get(backend)
    if module and importlib.util.find_spec(module) is None:
        return f"there is no {backend} backend"
    return None


def relative_error(actual, expected):
    """The L2 norm of the difference, over that of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm((actual - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-30))


def largest_step(actual, expected):
    """The largest difference between two integer arrays."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return int(np.abs(actual.astype(np.int64) - expected).max(initial=0))


def assert_close(actual, expected, tolerance=1e-5):
    """Floats agree everywhere, to `tolerance` times the largest expected value. Other types are equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
    else:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-30)


def random_array(random, shape, dtype=np.float32):
    """Normal floats, or integers over the whole range of an 8-bit or 16-bit type, from a NumPy generator."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        low, high = max(np.iinfo(dtype).min, -32768), min(np.iinfo(dtype).max, 32767)
        return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))
    return np.asarray(random.standard_normal(shape), dtype)

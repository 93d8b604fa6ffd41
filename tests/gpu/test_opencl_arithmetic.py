"""Results are the same on a device with the poorest arithmetic that OpenCL's specification allows."""

import re

import numpy as np
import pyopencl as cl
import pytest
from expr.running import run_formulas
from expr.test_integers import edge_pairs

import weldnn
from gpu.mocks import PLAIN_FLOATS, mock_device
from weldnn import expr
from weldnn.backends.base import Options
from weldnn.backends.gpu import devices
from weldnn.backends.registry import open_backend
from weldnn.expr import FLOAT32, INT32, INT64, UINT32, cast

# Each result is moved by up to 3 ulp, which is the most that the embedded profile allows a division.
_INEXACT = """
static float inexact(float x) {
  return isnormal(x) && fabs(x) > 2e-38f && fabs(x) < 3e38f ? as_float(as_int(x) + as_uint(x) % 7 - 3) : x;
}
"""


def _with_inexact_division(source):
    return _INEXACT + re.sub(r"(float v\d+ = )(.* / .*|sqrt.*);", r"\1inexact(\2);", source)


def test_division_and_square_root_are_correctly_rounded(monkeypatch):
    driver = mock_device(monkeypatch, _with_inexact_division, single_fp_config=PLAIN_FLOATS)
    random = np.random.default_rng(0)
    a, b = random.integers(0x00800000, 0x7F800000, (2, 100_001), np.int32).view(np.float32)
    a[:6], b[:6], b[6::2] = [0, 1, np.inf, np.nan, 4, 3e38], [1, 0, 2, 1, -np.inf, 3e38], -b[6::2]
    whole = np.arange(100_001, dtype=np.float32)
    cases = {
        "quotient": (lambda a, b: a / b, a, b),
        "root": (expr.sqrt, b),
        "bucket": (lambda x: expr.floor(x / 41.0), whole),
        "whole root": (expr.sqrt, whole),
    }
    results = run_formulas("opencl", cases)
    assert "inexact(v" in _with_inexact_division(driver.sources[-1])
    with np.errstate(all="ignore"):
        # A device may flush denormal results.
        is_kept = ~(np.abs(a / b) < np.finfo(np.float32).tiny) | (a == 0)
        np.testing.assert_array_equal(results["quotient"][is_kept], (a / b)[is_kept])
        np.testing.assert_array_equal(results["root"], np.sqrt(b))
    np.testing.assert_array_equal(results["bucket"], whole // 41)
    np.testing.assert_array_equal(results["whole root"], np.sqrt(whole))


@pytest.fixture
def _without_int64(monkeypatch):
    def refuse_int64(source):
        assert not re.search(r"long|\dL\b", re.sub("//.*", "", source))
        return source

    mock_device(monkeypatch, refuse_int64, profile="EMBEDDED_PROFILE")


@pytest.mark.usefixtures("_without_int64")
def test_int64_without_64_bit_integers():
    random = np.random.default_rng(0)
    spread = random.integers(-(2**63), 2**63, (2, 1001)) >> random.integers(0, 64, (2, 1001))
    a, b = np.concatenate([edge_pairs(np.dtype("int64")), spread], axis=1)
    floats = (a >> 1).astype(np.float32) * np.float32(0.75)
    alike = {
        "arithmetic": lambda a, b: a * b + a - b,
        "division": lambda a, b: a // b ^ a % b,
        "shifts": lambda a, b: a << (b & 63) ^ a >> (b & 63),
        "less": lambda a, b: a < b,
        "at most": lambda a, b: a <= b,
    }
    with np.errstate(all="ignore"):
        cases = {name: ((function, a, b), function(a, b)) for name, function in alike.items()}
    cases |= {
        "range": (
            (lambda a, b: expr.maximum(a, b) - expr.minimum(a, b), a, b),
            np.maximum(a, b) - np.minimum(a, b),
        ),
        "to float": ((lambda a: cast(a, FLOAT32), a), a.astype(np.float32)),
        "from float": ((lambda x: cast(x, INT64), floats), floats.astype(np.int64)),
        "signed word": ((lambda a: cast(cast(a, INT32), INT64), a), a.astype(np.int32)),
        "unsigned word": ((lambda a: cast(cast(a, UINT32), INT64), a), a.astype(np.uint32)),
    }
    for name, actual in run_formulas("opencl", {name: case for name, (case, _) in cases.items()}).items():
        np.testing.assert_array_equal(actual, cases[name][1], name)


@pytest.mark.usefixtures("_without_int64")
def test_indices_and_fixed_point_rounding_without_64_bit_integers():
    net, weights = weldnn.Network(), np.arange(-60, 60, dtype=np.int8).reshape(15, 8)
    x = net.gather(net.input("x", [5, 8], "int8", weldnn.Quantization(0.1)), net.input("at", [3], "int64"))
    stored = net.constant(weights, quantization=weldnn.Quantization(0.013))
    net.output("y", net.fully_connected(x, stored, quantization=weldnn.Quantization(0.7)))
    model, judge = (net.compile(backends=[name], rounding="fixed_point") for name in ("opencl", "reference"))
    inputs = {"x": weights[::3], "at": np.array([4, 0, 2])}
    np.testing.assert_array_equal(model.run(inputs)["y"], judge.run(inputs)["y"])
    with pytest.raises(weldnn.InputError, match="out of range"):
        model.run(inputs | {"at": np.array([0, 1, 2**32 + 1])})


@pytest.mark.parametrize(
    ("profile", "has_fma", "wanted"),
    [
        ("FULL_PROFILE", False, {"mad"}),
        ("EMBEDDED_PROFILE", True, {"fma"}),
        ("EMBEDDED_PROFILE", False, set()),
    ],
)
def test_multiply_add_is_neither_emulated_nor_inexact(profile, has_fma, wanted, monkeypatch):
    floats = PLAIN_FLOATS | (cl.device_fp_config.FMA if has_fma else 0)
    driver, x = mock_device(monkeypatch, profile=profile, single_fp_config=floats), np.float32([1, 2, 3])
    assert run_formulas("opencl", {"y": (expr.multiply_add, x, x, x)})["y"].tolist() == [2, 6, 12]
    assert set(re.findall(r"\b(fma|mad)\(", driver.sources[-1])) == wanted


def test_a_device_that_cannot_round_to_nearest_is_refused(monkeypatch):
    mock_device(monkeypatch, single_fp_config=cl.device_fp_config.ROUND_TO_ZERO)
    reason = "rounds floats towards zero and has no infinities or NaN"
    with pytest.raises(weldnn.DeviceError, match=reason):
        open_backend("opencl", Options())
    assert devices.list_devices()[0].details.endswith(reason)

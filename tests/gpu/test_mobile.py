"""Mali and Adreno, as the machine's OpenCL device under their makers' names."""

import re

import numpy as np
import pyopencl as cl
import pytest
from layers.definitions import Definitions
from support import random_array, relative_error

import weldnn
from gpu.cases import load_nothing
from gpu.mocks import PLAIN_FLOATS, mock_device
from weldnn.backends.gpu import opencl

_HALF_PAIRS = """
static int mad_halves(int a, int b, int c) {
  float2 exact = vload_half2(0, (half *)&a) * vload_half2(0, (half *)&b) + vload_half2(0, (half *)&c);
  vstore_half2_rte(exact, 0, (half *)&c);
  return c;
}
"""


def _without_half_type(source):
    """The same arithmetic for a compiler that lacks cl_khr_fp16."""
    source = re.sub(
        r"as_int\(mad\(as_half2\((.*)\), as_half2\((.*)\), as_half2\((.*)\)\)\)",
        r"mad_halves(\1, \2, \3)",
        source,
    )
    source = re.sub(r"as_ushort\(convert_half_rte\((.*)\)\)", r"narrow_half(\1)", source)
    return _HALF_PAIRS + source.replace("(float)as_half(", "widen_half(")


def _mobile_gpu(monkeypatch, vendor):
    answers = {"type": cl.device_type.GPU, "extensions": "cl_khr_fp16", "half_fp_config": PLAIN_FLOATS}
    return mock_device(monkeypatch, _without_half_type, vendor=vendor, max_compute_units=2, **answers)


def test_float16_multiplies_halves_and_long_sums_stay_accurate(monkeypatch):
    driver, random = _mobile_gpu(monkeypatch, "ARM"), np.random.default_rng(0)
    # A short unrolled sum, a window with an odd depth, and a sum in which one half would stall.
    kernels = [random_array(random, shape) for shape in ((12, 1, 1, 3), (7, 1, 1, 12), (8, 3, 3, 7))]
    matrix, x = np.ones((4, 5000), np.float32), random_array(random, (1, 25, 25, 3))

    def build(net, x):
        for weights in kernels:
            x = net.relu(net.conv2d(x, weights, weight_layout="NHWC", padding="same"))
        return x, net.fully_connected(net.reshape(x, (1, 5000)), matrix)

    net = weldnn.Network()
    for number, value in enumerate(build(net, net.input("x", x.shape, "float32"))):
        net.output(f"y{number}", value)
    results = net.compile(backends=["opencl"], precision="float16").run(x)
    assert sum("as_half2" in kernel for kernel in driver.sources[-1].split("kernel ")) == 3
    image, sums = build(Definitions(), x.astype(float))
    assert relative_error(results["y0"], image) < 2e-3 and relative_error(results["y1"], sums) < 2e-3


@pytest.mark.parametrize(("vendor", "most"), [("ARM", 16), ("QUALCOMM", 32)])
def test_tiles_fit_the_registers_and_float32_stays_float32(vendor, most, monkeypatch):
    driver, net = _mobile_gpu(monkeypatch, vendor), weldnn.Network()
    monkeypatch.setattr(type(driver), "build", lambda self, source: self.sources.append(source) or b"")
    load_nothing(monkeypatch, opencl.OpenclBackend)
    net.output(
        "y", net.fully_connected(net.input("x", [4096, 64], "float16"), np.ones((256, 64), np.float16))
    )
    (kernel,) = net.compile(backends=["opencl"]).plan
    rows, vectors = map(int, re.findall(r"\d+", kernel.schedule)[:2])
    assert 4 * rows * vectors == most
    assert "as_half2" not in driver.sources[-1]

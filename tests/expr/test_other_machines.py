"""The rare paths of functions and norms, and the mode that keeps denormals, on Arm and in CUDA's compiler."""

import numpy as np
from cpu.test_standalone import run_standalone
from gpu.cases import pretend_cuda_device
from onnx_format.sketch import Sketch

import weldnn


def _extremes():
    sketch = Sketch(23)
    sizes = np.float32([[0], [1e-30], [1], [1e6], [1e30]])
    x = sketch.input(value=np.abs(sketch.array(5, 70)) * sizes)
    return sketch.output(
        sketch.Sin(x),
        sketch.Cos(sketch.MatMul(x, np.eye(70, dtype=np.float32))),
        sketch.Pow(x, 1.1),
        sketch.Cosh(x),
        sketch.LayerNormalization(x, np.ones(70, np.float32)),
        sketch.LpNormalization(x),
        sketch.Div(x, sketch.Add(x, 1e-40)),
    )


def test_arm_agrees_with_the_reference(tmp_path):
    sketch, path = _extremes(), tmp_path / "extremes.onnx"
    path.write_bytes(sketch.data())
    expected = list(weldnn.load(path, backends=["reference"]).run(sketch.feeds).values())
    results = run_standalone(path, "cortex-a55", list(sketch.feeds.values()), expected, tmp_path)
    for name, actual, wanted in zip(sketch.outputs, results, expected):
        np.testing.assert_allclose(actual, wanted, 2e-6, 1e-6 * name.startswith("Layer"), err_msg=name)


def test_cuda_compiles_them_without_its_inexact_power(monkeypatch):
    sources = pretend_cuda_device(monkeypatch, 90, "desktop")
    weldnn.load(_extremes().data(), backends=["cuda"])
    text = "".join(sources)
    assert "sinf(" in text and "powf(" not in text

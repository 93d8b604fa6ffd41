"""Two versions of Python share one cache, as they do by default on one user's machine.

WELDNN_TEST_OTHER_PYTHON names the second interpreter. It needs weldnn's dependencies, and runs this source.
"""

import json
import os
import sys

import numpy as np
import pytest
from support import assert_close, missing_reason

from .models import in_new_process, noise, onnx_bytes

_RUN = """
    import json, sys, numpy as np, weldnn
    model = weldnn.load(sys.argv[1], [sys.argv[2]], threads=2)
    inputs = dict(np.load(sys.argv[3]))
    # The first run for a shape prepares the shorter path that later runs take.
    runs = [{name: array.tolist() for name, array in model.run(inputs).items()} for _ in range(3)]
    print(json.dumps({"version": sys.version_info[:2], "runs": runs}))
"""


@pytest.mark.parametrize("order", [1, -1], ids=["this_one_first", "the_other_first"])
@pytest.mark.parametrize("batch", [64, "batch"])
@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_one_python_runs_what_another_compiled(backend, batch, order, cache_folder, tmp_path):
    if not (other := os.environ.get("WELDNN_TEST_OTHER_PYTHON")):
        pytest.skip("WELDNN_TEST_OTHER_PYTHON names no second Python")
    if reason := missing_reason(backend):
        pytest.skip(reason)
    # Enough work for two threads, and two arrays in each direction.
    weights, x, bias = noise(256, 256), noise(64, 256, seed=1), noise(256, seed=2)
    graph = f"""g (float[{batch}, 256] x, float[256] bias) => (float[?, 256] product, float[?, 256] sum) {{
        product = MatMul(x, weights)
        sum = Add(product, bias)
    }}"""
    (tmp_path / "model.onnx").write_bytes(onnx_bytes(graph, weights=weights))
    np.savez(tmp_path / "inputs.npz", x=x, bias=bias)

    def run(python):
        said = in_new_process(_RUN, tmp_path / "model.onnx", backend, tmp_path / "inputs.npz", python=python)
        # A process that compiles writes a new file, even if it does so under the same name.
        return json.loads(said) | {
            "entries": {path.name: path.stat().st_ino for path in cache_folder.iterdir()}
        }

    first, second = map(run, (sys.executable, other)[::order])
    assert first["version"] != second["version"]
    assert first["entries"] and second["entries"] == first["entries"], "the second Python compiled again"
    assert first["runs"] == second["runs"]
    for outputs in second["runs"]:
        assert_close(outputs["product"], x @ weights)
        assert_close(outputs["sum"], x @ weights + bias)

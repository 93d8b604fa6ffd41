"""Random graphs agree with ONNX Runtime without its optimiser, element by element.

`benchmarks/differential.py` tries many more.
"""

import pytest
from support import seeds

from differential.graphs import RandomGraph


@pytest.mark.parametrize("seed", seeds(40))
def test_cpu(seed):
    assert RandomGraph(seed).mismatch(backends=["cpu"]) is None


@pytest.mark.parametrize("seed", seeds(4))
def test_each_backend(backend, seed):
    assert RandomGraph(1000 + seed).mismatch(backends=[backend]) is None

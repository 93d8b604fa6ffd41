"""Fourier transforms against NumPy's."""

import math

import numpy as np
import pytest
from support import assert_close

from weldnn.expr import FLOAT32
from weldnn.graph import Graph
from weldnn.ops import spectral
from weldnn.ops.matmul import MatMul


def _parts(values):
    return np.stack([values.real, values.imag], axis=-1).astype(np.float32)


@pytest.mark.parametrize(
    ("length", "given"), [(1, 1), (8, 8), (67, 67), (75, 75), (100, 120), (134, 100), (512, 400)]
)
def test_transforms(length, given):
    graph = Graph()
    real, imaginary = np.random.default_rng(length).standard_normal((2, 3, given), np.float32)
    half, signal = np.fft.rfft(real, length), (real + 1j * imaginary).T
    pairs = [
        (spectral.real_fourier_transform(graph, graph.constant(real), (length,)), _parts(half)),
        (
            spectral.real_fourier_transform(graph, graph.constant(real), (4, length)),
            _parts(np.fft.rfft2(real, (4, length))),
        ),
        (
            spectral.fourier_transform(graph, graph.constant(_parts(signal)), 0, length),
            _parts(np.fft.fft(signal, length, 0)),
        ),
        (
            spectral.inverse_real_fourier_transform(graph, graph.constant(_parts(half)), 1, length),
            np.fft.irfft(half, length)[..., None],
        ),
    ]
    for actual, expected in pairs:
        assert_close(actual.value, expected)


def test_a_long_transform_costs_a_fraction_of_the_direct_one():
    graph = Graph()
    graph.outputs["y"] = spectral.real_fourier_transform(graph, graph.input("x", (1, 512), FLOAT32), (512,))
    products = [node for node in graph.nodes() if isinstance(node.op, MatMul)]
    assert sum(math.prod(node.output.shape) * node.inputs[0].shape[-1] for node in products) < 512 * 514 / 7

"""The passes leave 8-bit weights as the file has them, and every backend takes off their zero points."""

import numpy as np
import pytest
from support import random_array

from passes.drafts import Draft, operators, window
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul

CHANNELS = 20


@pytest.mark.parametrize("activations", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(
    ("dtype", "zero_points"),
    [(np.uint8, (128,)), (np.uint8, (37,)), (np.uint8, tuple(range(118, 138))), (np.int8, (-9,))],
)
def test_sums_are_exact(backend, activations, dtype, zero_points):
    draft, zero = Draft(), 0 if activations is np.int16 else 5
    x = draft.input(1, 5, 6, CHANNELS, dtype=activations)
    dense, depthwise, matrix = (
        random_array(draft.arrays, shape, dtype)
        for shape in ((CHANNELS, 3, 3, CHANNELS), (CHANNELS, 3, 3, 1), (CHANNELS, CHANNELS))
    )
    for op, weights in (
        (Convolution(window(3), 1, zero, zero_points), dense),
        (Convolution(window(3), CHANNELS, zero, zero_points), depthwise),
        (MatMul(zero, zero_points), matrix.T),
    ):
        draft.output(draft.graph.add(op, x, draft.graph.constant(weights)))
    layers = operators(draft.optimized(), Convolution | MatMul)
    assert all(map(np.shares_memory, (node.inputs[1].value for node in layers), (dense, depthwise, matrix)))

    pixels = draft.feeds["input0"].astype(np.int64) - zero
    patches = np.lib.stride_tricks.sliding_window_view(pixels, (3, 3), (1, 2))
    dense, depthwise, matrix = ((each.T - np.array(zero_points)).T for each in (dense, depthwise, matrix))
    expected = (
        np.einsum("nyxcij,oijc->nyxo", patches, dense),
        np.einsum("nyxcij,cij->nyxc", patches, depthwise[..., 0]),
        pixels @ matrix.T,
    )
    for actual, wanted in zip(draft.run(backends=[backend]), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)

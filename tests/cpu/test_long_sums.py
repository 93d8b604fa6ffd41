"""Layers on 16-bit integers give NumPy's 64-bit sums, also for the values that overflow 32 bits first."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from passes.drafts import Draft, window
from support import compile_options, run_guarded

from cpu.forcing import INSTRUCTION_SETS, forcing
from weldnn.compiler.graph_source import GraphSource
from weldnn.expr import FLOAT32
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.runtime.loading import load_source
from weldnn.runtime.options import LoadOptions

# The type and the zero point of the activations, and the type and the zero points of the weights.
FORMS = {
    "int16 by int8": ("int16", 0, "int8", (0,)),
    "uint16 by nine bits": ("uint16", 65535, "uint8", (0, 255, 128)),
    "uint16 by int16": ("uint16", 19825, "int16", (0,)),
    "int16 by seventeen bits": ("int16", -32768, "uint16", (65535, 0, 31000)),
    "uint8 by int16": ("uint8", 3, "int16", (0,)),
}


class Layers:
    """Integer layers in one graph, each with the sums that it should give."""

    def __init__(self, form, free=False):
        self.dtype, self.zero_point, self.weight_type, self.weight_zero_points = FORMS[form]
        self.draft, self.expected = Draft(free=free), []

    def _values(self, shape, dtype, axis):
        """Random, except that along `axis` the first part is all the least value and the last the largest."""
        limits = np.iinfo(dtype)
        array = self.draft.arrays.integers(limits.min, limits.max, tuple(map(int, shape)), dtype, True)
        parts = np.moveaxis(array, axis, 0)
        parts[:1], parts[-1:] = limits.min, limits.max
        return array

    def _input(self, shape, dtype, axis):
        array = self._values(shape, dtype, axis)
        return self.draft.input(*shape, value=array), array.astype(np.int64)

    def _zero_points(self, channels):
        return np.resize(self.weight_zero_points, channels if len(self.weight_zero_points) > 1 else 1)

    def _add(self, op, inputs, sums, largest_bias):
        bias = self.draft.arrays.integers(-largest_bias, largest_bias, sums.shape[-1] if largest_bias else 0)
        result = self.draft.graph.add(op, *inputs, *([self.draft.graph.constant(bias)] if bias.size else []))
        self.draft.output(result, self.draft.add(Cast(FLOAT32), result))
        sums = sums + bias if bias.size else sums
        self.expected += [sums, sums.astype(np.float32)]

    def matmul(self, left_shape, right_shape, is_constant, largest_bias=0):
        left, left_values = self._input(left_shape, self.dtype, -2)
        if is_constant:
            right_values = self._values(right_shape, self.weight_type, -1)
            right = self.draft.graph.constant(right_values)
        else:
            right, right_values = self._input(right_shape, self.weight_type, -1)
        zero_points = self._zero_points(int(right_shape[-1]))
        op = MatMul(self.zero_point, tuple(zero_points.tolist()))
        self._add(
            op, (left, right), (left_values - self.zero_point) @ (right_values - zero_points), largest_bias
        )

    def convolution(self, depth, channels, size, groups=1, dilation=1):
        source, values = self._input(("3", "5", "9", depth * groups), self.dtype, 0)
        weights = self._values((channels, size, size, depth), self.weight_type, 0)
        zero_points, padding = self._zero_points(channels), size // 2 * dilation
        padded = np.pad(values - self.zero_point, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
        patches = sliding_window_view(padded, (2 * padding + 1,) * 2, (1, 2))[..., ::dilation, ::dilation]
        centred = (weights - zero_points[:, None, None, None]).reshape(groups, -1, size, size, depth)
        sums = np.einsum("nyxgcij,goijc->nyxgo", patches.reshape(3, 5, 9, groups, depth, size, size), centred)
        op = Convolution(
            window(size, 1, dilation, padding), groups, self.zero_point, tuple(zero_points.tolist())
        )
        self._add(op, (source, self.draft.graph.constant(weights)), sums.reshape(3, 5, 9, -1), 2**20)

    def check(self, **options):
        """Gives the schedules of the kernels."""
        model = load_source(GraphSource(self.draft.graph), LoadOptions(**options))
        expected = dict(zip(self.draft.graph.outputs, self.expected))
        for name, actual in run_guarded(model, self.draft.feeds, expected).items():
            np.testing.assert_array_equal(actual, expected[name], name)
        return [kernel.schedule for kernel in model.plan.kernels]


def _forcing(form, offset):
    """Each form takes another of the instruction sets."""
    number = list(FORMS).index(form) + offset
    return forcing(lambda _: True, INSTRUCTION_SETS[-number % len(INSTRUCTION_SETS)], number % 2 == 0)


@pytest.mark.parametrize("form", FORMS)
def test_matmuls(form):
    layers = Layers(form, free=len(form) % 2 == 0)
    layers.matmul(("9", 1101), (1101, 19), is_constant=True, largest_bias=2**60)
    layers.matmul(("9", 24), (24, 35), is_constant=True, largest_bias=2**10)
    layers.matmul(("9", 24), (24, 5), is_constant=True, largest_bias=2**31)
    layers.matmul((2, "7", "1037"), (2, "1037", 19), is_constant=False)
    layers.matmul((2, "7", 32), (2, 32, 19), is_constant=False, largest_bias=2**40)
    with _forcing(form, 0):
        assert layers.check(backends=["cpu"], threads=3) == ["matmul"] * 5


@pytest.mark.parametrize("form", FORMS)
def test_convolutions(form):
    layers = Layers(form, free=len(form) % 2 == 1)
    layers.convolution(201, 11, size=3)
    layers.convolution(5, 12, size=3, groups=2, dilation=2)
    layers.convolution(1, 19, size=3, groups=19)
    layers.convolution(1, 5, size=23, groups=5)
    with _forcing(form, 2):
        schedules = layers.check(backends=["cpu"], threads=2)
    assert sorted(name.split()[0] for name in schedules) == ["depthwise", "depthwise", "direct", "direct"]


def test_every_backend_gives_the_same_sums(target):
    layers = Layers("int16 by seventeen bits", free=True)
    layers.matmul(("7", 600), (600, 9), is_constant=True, largest_bias=2**30)
    layers.matmul(("7", "300"), ("300", 9), is_constant=False)
    with compile_options(target) as options:
        layers.check(**options)


def test_a_depth_of_zero_leaves_the_bias():
    layers = Layers("uint16 by int16", free=True)
    layers.matmul(("7", "0"), ("0", 9), is_constant=False, largest_bias=2**40)
    layers.check(backends=["cpu"])

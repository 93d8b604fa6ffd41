"""Random core layers in ONNX files, judged by ONNX Runtime with its rewrites turned off."""

import functools
import math
import random

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import assert_close, largest_step, random_array, run_guarded, seeds

import weldnn

_CHANNELS = (1, 3, 5, 8, 16, 17, 32, 35, 64, 67)


class Layers:
    """A file of independent layers, each with inputs of its own. Integer types give the QDQ form."""

    def __init__(self, dtype, seed):
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(self.random.randrange(1 << 16))
        self.dtype = np.dtype(dtype)
        self.is_quantised = self.dtype.kind in "iu"
        self.nodes, self.constants, self.inputs, self.layers = [], [], [], {}
        self.feed, self.scales = {}, {}

    def constant(self, value, dtype=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _convert(self, op, source):
        scale = np.float32(self.random.uniform(0.012, 0.03))
        zero_point = int(np.iinfo(self.dtype).min) + self.random.randint(70, 180)
        result = self.node(op, [source, self.constant(scale), self.constant(zero_point, self.dtype)])
        self.scales[result] = scale
        return result

    def input(self, shape, free=()):
        name = f"x{len(self.feed)}"
        self.feed[name] = random_array(self.arrays, shape, self.dtype)
        declared = [f"{name}_{axis}" if axis in free else size for axis, size in enumerate(shape)]
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), declared)
        )
        return self._convert("DequantizeLinear", name) if self.is_quantised else name

    def image(self, channels, extent):
        free = [axis for axis in (0, *range(2, len(extent) + 2)) if self.random.random() < 0.25]
        return self.input((self.random.randint(1, 2), channels, *extent), free)

    def weights(self, x, shape, axis, channels):
        size = math.sqrt(channels / math.prod(shape))
        if not self.is_quantised:
            arrays = (random_array(self.arrays, shape) * size, random_array(self.arrays, channels))
            return [self.constant(array, self.dtype) for array in arrays]
        is_per_channel = shape[axis] == channels and self.random.random() < 0.7
        scales = (self.arrays.uniform(0.3, 1.2, [channels] * is_per_channel) * size / 74).astype(np.float32)
        weights = [random_array(self.arrays, shape, np.int8), scales, np.zeros_like(scales, np.int8)]
        bias = [self.arrays.integers(-2000, 2000, channels, np.int32), scales * self.scales[x]]
        return [
            self.node("DequantizeLinear", list(map(self.constant, parts)), axis=along)
            for parts, along in ((weights, axis), (bias, 0))
        ]

    def add(self, op, inputs, **attributes):
        result = self.node(op, inputs, **attributes)
        result = self._convert("QuantizeLinear", result) if self.is_quantised else result
        self.layers[result] = (op, [array.shape for array in self.feed.values()][-1], attributes)

    def window(self, is_pool=False):
        """A spatial shape, and the attributes of a window that fits it."""
        choose, between = self.random.choice, self.random.randint
        axes = range(choose([2, 2, 2, 1, 3]))
        size, dilations = (
            [choose([1, 2, 3, 3, 5][: 7 - len(axes)]) for _ in axes],
            [choose([1, 1, 2]) for _ in axes],
        )
        extent = [(taps - 1) * step + between(1, 30 // len(axes) - 5) for taps, step in zip(size, dilations)]
        attributes = {"kernel_shape": size, "strides": [choose([1, 1, 2, 3]) for _ in axes]}
        if self.random.random() < 0.3 and all(map(int.__ge__, size, attributes["strides"])):
            return extent, attributes | {"auto_pad": choose(["SAME_UPPER", "SAME_LOWER", "VALID"])}
        attributes |= {"pads": [between(0, taps - 1) for taps in size * 2], "dilations": dilations}
        return extent, attributes | ({"ceil_mode": between(0, 1)} if is_pool else {})

    def to_bytes(self):
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.layers]
        graph = helper.make_graph(self.nodes, "layers", self.inputs, outputs, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10
        ).SerializeToString()


def _weighted(file):
    choose = file.random.choice
    for groups, depth, outputs in [
        (choose(_CHANNELS), 1, 1),
        (choose(_CHANNELS), 1, choose([2, 3])),
        (1, choose(_CHANNELS), choose(_CHANNELS)),
        (choose([2, 3]), choose(_CHANNELS[:6]), choose(_CHANNELS[:6])),
    ]:
        extent, attributes = file.window()
        x = file.image(groups * depth, extent)
        weights = file.weights(x, (groups * outputs, depth, *attributes["kernel_shape"]), 0, groups * outputs)
        file.add("Conv", [x, *weights], group=groups, **attributes)
    groups, depth, outputs, size = choose([1, 1, 2]), choose(_CHANNELS), choose(_CHANNELS), choose([2, 3, 4])
    x = file.image(groups * depth, (choose([3, 8]), choose([4, 11])))
    weights = file.weights(x, (groups * depth, outputs, size, size), 1, groups * outputs)
    attributes = {"pads": [choose([0, 1]) for _ in range(4)], "output_padding": [choose([0, 1]), 0]}
    file.add("ConvTranspose", [x, *weights], group=groups, strides=[2, choose([1, 2])], **attributes)
    x = file.input((choose([1, 2, 19]), depth), [0])
    file.add("Gemm", [x, *file.weights(x, (outputs, depth), 0, outputs)], transB=1)


def _unweighted(file):
    choose, between = file.random.choice, file.random.randint
    for op, extra in [
        ("MaxPool", {}),
        ("AveragePool", {"count_include_pad": between(0, 1)}),
        ("LpPool", {"p": 2}),
    ]:
        extent, attributes = file.window(is_pool=True)
        file.add(op, [file.image(choose(_CHANNELS), extent)], **attributes, **extra)

    def image():
        return file.image(choose(_CHANNELS), (between(4, 12), between(4, 12)))

    file.add(choose(["GlobalAveragePool", "GlobalMaxPool"]), [image()])
    file.add("LRN", [image()], size=choose([3, 5]), alpha=0.5)
    axes = file.constant(file.random.sample(range(-4, 0), between(1, 3)))
    file.add(choose(["ReduceMean", "ReduceMax", "ReduceMin"]), [image(), axes], keepdims=between(0, 1))
    widths = file.constant([0, 0, between(0, 3), between(0, 3)] + [0, 0, between(0, 3), between(0, 3)])
    file.add("Pad", [image(), widths], mode=choose(["constant", "reflect", "edge"]))
    file.add("Transpose", [image()], perm=file.random.sample(range(4), 4))
    shape = [between(1, 9) for _ in range(between(1, 4))]
    file.add(
        "Concat", [file.input(shape) for _ in range(between(1, 4))], axis=between(-len(shape), len(shape) - 1)
    )
    scales = file.constant([1, 1, choose([2, 0.5, 1.5]), choose([2, 4, 0.75])], np.float32)
    coordinates = choose(["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
    file.add(
        "Resize",
        [image(), "", scales],
        mode=choose(["linear", "cubic"]),
        coordinate_transformation_mode=coordinates,
    )


@functools.cache
def _case(family, dtype, seed):
    file = Layers(dtype, f"{family.__name__} {dtype} {seed}")
    family(file)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    expected = onnxruntime.InferenceSession(file.to_bytes(), options).run(None, file.feed)
    return file, dict(zip(file.layers, expected))


@functools.cache
def _outputs(family, dtype, seed, backend):
    file, expected = _case(family, dtype, seed)
    return run_guarded(weldnn.load(file.to_bytes(), backends=[backend]), file.feed, expected)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
@pytest.mark.parametrize("family", [_weighted, _unweighted])
@pytest.mark.opencl_variation(dtype=["float16", "uint8"])
def test_layers_agree_with_onnx_runtime(backend, family, dtype, seed):
    file, expected = _case(family, dtype, seed)
    actual, alike = (_outputs(family, dtype, seed, name) for name in (backend, "reference"))
    for name, layer in file.layers.items():
        if not file.is_quantised:
            assert_close(actual[name], expected[name], 2e-5 if dtype == "float32" else 2e-3, str(layer))
            continue
        assert largest_step(actual[name], expected[name]) <= 1, layer
        # These add floats, in an order that each device chooses.
        is_inexact = layer[0] in ("LpPool", "LRN") or layer[2].get("mode") == "cubic"
        assert largest_step(actual[name], alike[name]) <= is_inexact, layer

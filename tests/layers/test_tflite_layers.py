"""Random core layers in TFLite files, judged by LiteRT: when quantised, by its reference kernels."""

import functools
import math
import random

import numpy as np
import pytest
from support import assert_close, largest_step, random_array, run_guarded, seeds
from tflite_writer import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, VALID, ModelWriter, Type, run_litert

import weldnn

_CHANNELS = (1, 3, 5, 8, 16, 17, 32, 35, 64, 67)
# With fixed-point rounding these equal the reference kernels bit for bit.
_EXACT = {
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "ADD",
    "MUL",
    "MEAN",
    "AVERAGE_POOL_2D",
    "QUANTIZE",
}


class Layers:
    """A file of independent layers, each with inputs of its own. With float16, only weights have it."""

    def __init__(self, dtype, seed):
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(self.random.randrange(1 << 16))
        self.stored = np.dtype(dtype)
        self.is_quantised = self.stored.kind in "iu"
        self.dtype = self.stored if self.is_quantised else np.dtype(np.float32)
        self.writer = ModelWriter()
        self.inputs, self.layers = [], []

    def kind(self, scale=0.02):
        if not self.is_quantised:
            return Type()
        zero_point = int(np.iinfo(self.dtype).min) + self.random.randint(70, 180)
        return Type(self.dtype, float(np.float32(scale * self.random.uniform(0.6, 1.6))), zero_point)

    def input(self, shape, kind=None):
        self.inputs.append(random_array(self.arrays, shape, self.dtype))
        return self.writer.input(shape, kind or self.kind())

    def image_shape(self, smallest=1):
        extent = (self.random.randint(smallest, 20) for _ in range(2))
        return (self.random.randint(1, 2), *extent, self.random.choice(_CHANNELS))

    def weights(self, x, shape, axis):
        """Weights and a bias that keep the output about as large as the input."""
        size = math.sqrt(shape[axis] / math.prod(shape))
        if not self.is_quantised:
            arrays = (random_array(self.arrays, shape) * size, random_array(self.arrays, shape[axis]))
            constants = [self.writer.constant(array.astype(self.stored)) for array in arrays]
            if self.stored == np.float32:
                return constants
            return [self.writer.add("DEQUANTIZE", [constant], Type()) for constant in constants]
        is_signed = self.dtype == np.int8
        count = shape[axis] if is_signed and self.random.random() < 0.7 else 1
        scales = (self.arrays.uniform(0.3, 1.2, count) * size / 74).astype(np.float32)
        values = np.maximum(random_array(self.arrays, shape, self.dtype), -127 * is_signed)
        weights = self.writer.constant(
            values, scales, 0 if is_signed else self.random.randint(100, 150), axis
        )
        bias = self.arrays.integers(-2000, 2000, shape[axis], np.int32)
        return [weights, self.writer.constant(bias, scales * np.float32(self.writer.types[x].scale))]

    def add(self, name, inputs, outputs=None, **options):
        results = self.writer.add(name, inputs, outputs, **options)
        for result in results if isinstance(results, list) else [results]:
            self.writer.output(result)
            self.layers.append((name, [self.writer.table.tensors[inputs[0]].shape, options]))

    def activation(self):
        return {"fused_activation_function": self.random.choice([NONE, RELU, RELU6, RELU_N1_TO_1])}

    def window(self, shape, size, dilation=(1, 1)):
        fits = all((taps - 1) * step < length for taps, step, length in zip(size, dilation, shape[1:]))
        strides = {name: self.random.choice([1, 1, 2, 3]) for name in ("stride_h", "stride_w")}
        return {"padding": self.random.choice([SAME, VALID]) if fits else SAME, **strides}


def _weighted(file):
    choose = file.random.choice
    for name in ("DEPTHWISE_CONV_2D", "CONV_2D") * 2:
        shape, multiplier = file.image_shape(), choose([1, 1, 2, 3])
        size = choose([(3, 3), (5, 5), (1, 1), (choose([1, 2, 7]), choose([2, 3, 4]))])
        dilation = choose([(1, 1), (1, 1), (2, 3)])
        options = file.window(shape, size, dilation) | file.activation()
        options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
        x = file.input(shape)
        if name == "CONV_2D":
            weights = file.weights(x, (choose(_CHANNELS), *size, shape[-1]), 0)
        else:
            weights = file.weights(x, (1, *size, shape[-1] * multiplier), 3)
            options["depth_multiplier"] = multiplier
        file.add(name, [x, *weights], file.kind(), **options)
    depth = choose([*_CHANNELS, 300])
    x = file.input((choose([1, 2, 19]), depth))
    file.add(
        "FULLY_CONNECTED",
        [x, *file.weights(x, (choose(_CHANNELS), depth), 0)],
        file.kind(),
        **file.activation(),
    )
    shape, size, stride, padding = (
        file.image_shape(),
        choose([2, 3, 4]),
        choose([1, 2]),
        choose([SAME, VALID]),
    )
    extent = [length * stride + (size - stride) * (padding == VALID) for length in shape[1:3]]
    x, outputs = file.input(shape), choose(_CHANNELS)
    weights, bias = file.weights(x, (outputs, size, size, shape[-1]), 0)
    result = file.writer.constant([shape[0], *extent, outputs])
    file.add(
        "TRANSPOSE_CONV",
        [result, weights, x, bias],
        file.kind(),
        padding=padding,
        stride_h=stride,
        stride_w=stride,
    )


def _arithmetic(file):
    choose = file.random.choice
    for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D", *["L2_POOL_2D"] * (not file.is_quantised)):
        shape, size = file.image_shape(), (choose([1, 2, 3, 7]), choose([2, 3, 4]))
        options = file.window(shape, size) | file.activation()
        file.add(name, [file.input(shape)], filter_height=size[0], filter_width=size[1], **options)
    for name in ("ADD", "MUL", "SUB"):
        shape = file.image_shape()
        other = choose([shape, shape, shape[-1:], (shape[0], 1, 1, shape[-1])])
        file.add(name, [file.input(shape), file.input(other)], file.kind(0.04), **file.activation())
    for axes in ([1, 2], file.random.sample(range(4), choose([1, 2, 3]))):
        file.add(
            "MEAN", [file.input(file.image_shape()), axes], file.kind(0.008), keep_dims=choose([False, True])
        )
    file.add("REDUCE_MAX", [file.input(file.image_shape()), [choose([1, -1])]])
    x = file.input(file.image_shape())
    if file.is_quantised:
        file.add("QUANTIZE", [x], file.kind())
    else:
        file.add(
            "LOCAL_RESPONSE_NORMALIZATION", [x], radius=choose([1, 2, 5]), bias=1.5, alpha=0.2, beta=0.75
        )


def _movement(file):
    choose, between = file.random.choice, file.random.randint
    shape, kind, count = [between(1, 5) for _ in range(between(1, 3))], file.kind(), between(1, 5)
    axis = between(-len(shape) - 1, len(shape))
    file.add("PACK", [file.input(shape, kind) for _ in range(count)], values_count=count, axis=axis)
    shape, axis = list(file.image_shape()), between(-4, 3)
    # LiteRT joins different quantisations only for uint8.
    kinds = [file.kind() if file.dtype == np.uint8 else kind for _ in range(3)]
    file.add("CONCATENATION", [file.input(shape, part) for part in kinds], kind, axis=axis)
    axis = between(-3, 2)
    shape = [between(1, 4) for _ in range(3)]
    file.add("UNPACK", [file.input(shape, kind)], [kind] * shape[axis], num=shape[axis], axis=axis)
    file.add("TRANSPOSE", [file.input(file.image_shape()), file.random.sample(range(4), 4)])
    widths = [[0, 0], *([between(0, 3), between(0, 3)] for _ in range(2)), [0, 0]]
    file.add("PAD", [file.input(file.image_shape()), widths])
    file.add("MIRROR_PAD", [file.input(file.image_shape(4)), widths], mode=between(0, 1))
    shape, block = file.image_shape(), [between(1, 3), between(2, 3)]
    widths = [[1, -(length + 1) % size] for length, size in zip(shape[1:], block)]
    file.add("SPACE_TO_BATCH_ND", [file.input(shape), block, widths])
    file.add(
        "BATCH_TO_SPACE_ND",
        [file.input((2 * math.prod(block), 4, 3, choose(_CHANNELS))), block, [[1, 2], [0, 1]]],
    )


@functools.cache
def _case(family, dtype, seed):
    file = Layers(dtype, f"{family.__name__} {dtype} {seed}")
    family(file)
    data = file.writer.to_bytes()
    # The reference kernel of local response normalisation leaves out the last channel of its window.
    return file, data, run_litert(data, file.inputs, reference=file.is_quantised, delegate=False)


@functools.cache
def _outputs(family, dtype, seed, backend, rounding):
    file, data, expected = _case(family, dtype, seed)
    model = weldnn.load(data, backends=[backend], rounding=rounding)
    feed = {info.name: array for info, array in zip(model.inputs, file.inputs)}
    return list(
        run_guarded(model, feed, {info.name: array for info, array in zip(model.outputs, expected)}).values()
    )


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("family", "dtype"),
    [(_weighted, "float32"), (_weighted, "float16"), (_arithmetic, "float32"), (_movement, "float32")],
)
@pytest.mark.opencl_variation(dtype=["float16", "uint8"])
def test_float_layers(backend, family, dtype, seed):
    file, _, expected = _case(family, dtype, seed)
    for layer, actual, wanted in zip(file.layers, _outputs(family, dtype, seed, backend, "float"), expected):
        assert_close(actual, wanted, what=str(layer))


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("family", [_weighted, _arithmetic, _movement])
@pytest.mark.opencl_variation(dtype=["float16", "uint8"])
def test_quantised_layers_are_within_a_step_and_alike_on_every_backend(backend, family, dtype, seed):
    file, _, expected = _case(family, dtype, seed)
    outputs, alike = (_outputs(family, dtype, seed, name, "float") for name in (backend, "reference"))
    for layer, actual, wanted, same in zip(file.layers, outputs, expected, alike, strict=True):
        assert largest_step(actual, wanted) <= 1, layer
        assert largest_step(actual, same) == 0, layer


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("family", [_weighted, _arithmetic])
@pytest.mark.opencl_variation(dtype=["float16", "uint8"])
def test_fixed_point_rounding_equals_litert(backend, family, dtype, seed):
    file, _, expected = _case(family, dtype, seed)
    outputs = _outputs(family, dtype, seed, backend, "fixed_point")
    for layer, actual, wanted in zip(file.layers, outputs, expected, strict=True):
        assert largest_step(actual, wanted) <= (layer[0] not in _EXACT), layer

"""The builder's layers, written again from their definitions in float64 NumPy. Nothing here uses weldnn."""

import functools
import itertools
import math
from fractions import Fraction

import numpy as np

_CLIPS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}


def _each(value, count):
    return list(value) if isinstance(value, list | tuple) else [value] * count


def _pairs(widths, count):
    return [_each(entry, 2) for entry in _each(widths, count)]


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _windows(x, size, stride, dilation, padding, ceil=False, fill=0.0, overhang=0.0):
    """For each tap, the pixels of channels-last `x` that it meets."""
    count = x.ndim - 2
    size, stride, dilation = (_each(value, count) for value in (size, stride, dilation))
    widths, outputs = [], []
    for axis, length in enumerate(x.shape[1:-1]):
        span = (size[axis] - 1) * dilation[axis] + 1
        if padding == "same":
            total = max((math.ceil(length / stride[axis]) - 1) * stride[axis] + span - length, 0)
            widths.append((total // 2, total - total // 2))
        else:
            widths.append((0, 0) if padding == "valid" else _pairs(padding, count)[axis])
        steps = (length + sum(widths[-1]) - span) / stride[axis]
        outputs.append((math.ceil(steps) if ceil else math.floor(steps)) + 1)
        if ceil and (outputs[-1] - 1) * stride[axis] >= length + widths[-1][0]:
            outputs[-1] -= 1
    x = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
    x = np.pad(x, [(0, 0), *((0, step) for step in stride), (0, 0)], constant_values=overhang)
    for tap in itertools.product(*map(range, size)):
        cuts = (slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilation, outputs, stride))
        yield tap, x[:, *cuts]


def _on_images(method):
    """Lets a method see channels last, whatever the layout."""

    @functools.wraps(method)
    def call(self, x, *args, **options):
        result = method(self, np.moveaxis(x, self.channel_axis, -1), *args, **options)
        return np.moveaxis(result, -1, self.channel_axis)

    return call


def _source_position(coordinates, x, length, size, scale):
    half = Fraction(1, 2)
    if coordinates == "align_corners":
        return Fraction(x * (length - 1), max(size - 1, 1))
    if coordinates == "asymmetric" or (scale == 1 and size == length):
        return x / scale
    if coordinates == "tf_half_pixel_for_nn":
        return (x + half) / scale
    if coordinates == "pytorch_half_pixel" and size == 1:
        return Fraction(0)
    centring = length * half * (1 - size / (scale * length)) if coordinates == "half_pixel_symmetric" else 0
    return centring + (x + half) / scale - half


def _filter(mode, distance):
    if mode == "linear":
        return max(1 - distance, 0)
    if distance <= 1:
        return 1.25 * distance**3 - 2.25 * distance**2 + 1
    return -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4) if distance < 2 else 0


def resize_matrix(length, size, scale, mode, coordinates, rounding, antialias):
    """The weight of each input pixel in each output pixel."""
    matrix = np.zeros((size, length))
    squeeze = min(scale, 1) if antialias else 1
    for x in range(size):
        at = _source_position(coordinates, x, length, size, scale)
        if mode == "nearest":
            rounded = {
                "floor": math.floor(at),
                "ceil": math.ceil(at),
                "round_prefer_floor": math.ceil(at - Fraction(1, 2)),
                "round_prefer_ceil": math.floor(at + Fraction(1, 2)),
            }
            matrix[x, np.clip(rounded[rounding], 0, length - 1)] = 1
            continue
        for pixel in range(math.floor(at - 2 / squeeze), math.ceil(at + 2 / squeeze) + 1):
            matrix[x, min(max(pixel, 0), length - 1)] += _filter(mode, float(abs(pixel - at) * squeeze))
    return matrix / matrix.sum(1, keepdims=True)


class Definitions:
    """Has the methods of `weldnn.Network`, on arrays of real values."""

    def __init__(self, layout="NHWC"):
        self.layout = layout
        self.channel_axis = 1 if layout == "NCHW" else -1

    def apply(self, name, *args, activation=None, **options):
        result = getattr(self, name)(*args, **options)
        return result if activation is None else np.clip(result, *_CLIPS.get(activation, activation))

    @_on_images
    def conv(
        self, x, weights, bias=None, stride=1, padding="valid", dilation=1, groups=1, weight_layout=None
    ):
        weights = np.moveaxis(weights, 1, -1) if (weight_layout or self.layout) == "NCHW" else weights
        total = 0
        for tap, pixels in _windows(x, weights.shape[1:-1], stride, dilation, padding):
            parts = zip(np.split(pixels, groups, -1), np.split(weights[:, *tap], groups))
            total = total + np.concatenate([part @ matrix.T for part, matrix in parts], -1)
        return total + (0 if bias is None else bias)

    conv2d = conv

    @_on_images
    def depthwise_conv2d(
        self, x, weights, bias=None, stride=1, padding="valid", dilation=1, weight_layout=None
    ):
        taps = np.moveaxis(weights[:, 0], 0, -1) if (weight_layout or self.layout) == "NCHW" else weights[0]
        x = x.repeat(taps.shape[-1] // x.shape[-1], -1)
        total = sum(
            pixels * taps[tap] for tap, pixels in _windows(x, taps.shape[:2], stride, dilation, padding)
        )
        return total + (0 if bias is None else bias)

    @_on_images
    def conv2d_transpose(
        self,
        x,
        weights,
        bias=None,
        stride=1,
        padding=0,
        output_padding=0,
        dilation=1,
        groups=1,
        weight_layout=None,
    ):
        is_first = (weight_layout or self.layout) == "NCHW"
        filters = [part.transpose(1, 2, 3, 0) if is_first else part for part in np.split(weights, groups)]
        size, stride, dilation = np.array(filters[0].shape[1:3]), _each(stride, 2), _each(dilation, 2)
        spans = (size - 1) * dilation + 1
        full = (np.array(x.shape[1:3]) - 1) * stride + spans
        canvas = np.zeros((len(x), *(full + stride + output_padding), len(filters[0]) * groups))
        for tap in np.ndindex(*size):
            cuts = (slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilation, x.shape[1:], stride))
            parts = zip(np.split(x, groups, -1), filters)
            canvas[:, *cuts] += np.concatenate([part @ kernel[:, *tap].T for part, kernel in parts], -1)
        if padding == "same":
            first, kept = np.maximum(spans - stride, 0) // 2, np.array(x.shape[1:3]) * stride
        else:
            widths = np.array(_pairs(0 if padding == "valid" else padding, 2))
            first, kept = widths[:, 0], full - widths.sum(1)
        return canvas[:, *map(slice, first, first + kept + output_padding)] + (0 if bias is None else bias)

    def fully_connected(self, x, weights, bias=None):
        return x @ weights.T + (0 if bias is None else bias)

    @_on_images
    def max_pool(self, x, size, stride=None, padding="valid", dilation=1, ceil=False):
        windows = _windows(x, size, stride or size, dilation, padding, ceil, -np.inf, -np.inf)
        return np.max([pixels for _, pixels in windows], 0)

    @_on_images
    def average_pool(
        self, x, size, stride=None, padding="valid", dilation=1, ceil=False, count_padding=False
    ):
        window = (size, stride or size, dilation, padding, ceil)
        count = sum(pixels for _, pixels in _windows(np.ones_like(x), *window, fill=float(count_padding)))
        return sum(pixels for _, pixels in _windows(x, *window)) / np.maximum(count, 1)

    def l2_pool(self, x, size, **options):
        return np.sqrt(self.average_pool(x * x, size, **options))

    def _spatial_axes(self, x):
        return tuple(axis for axis in range(1, x.ndim) if axis != self.channel_axis % x.ndim)

    def global_average_pool(self, x, keep_axes=False):
        return x.mean(self._spatial_axes(x), keepdims=keep_axes)

    def global_max_pool(self, x, keep_axes=False):
        return x.max(self._spatial_axes(x), keepdims=keep_axes)

    @_on_images
    def resize(
        self,
        x,
        size=None,
        scale=None,
        mode="linear",
        coordinates="half_pixel",
        rounding="round_prefer_ceil",
        antialias=False,
    ):
        for axis, length in enumerate(x.shape[1:-1], 1):
            ratio = (
                Fraction(size[axis - 1], length) if size else Fraction(str(_each(scale, x.ndim)[axis - 1]))
            )
            matrix = resize_matrix(length, int(length * ratio), ratio, mode, coordinates, rounding, antialias)
            x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
        return x

    @_on_images
    def space_to_depth(self, x, block, channel_major=False):
        parts = [x[:, row::block, column::block] for row, column in np.ndindex(block, block)]
        return np.stack(parts, -1 if channel_major else -2).reshape(*parts[0].shape[:3], -1)

    @_on_images
    def depth_to_space(self, x, block, channel_major=False):
        depth = x.shape[-1] // block**2
        result = np.zeros((len(x), x.shape[1] * block, x.shape[2] * block, depth))
        for part, (row, column) in enumerate(np.ndindex(block, block)):
            channels = (
                slice(part, None, block**2) if channel_major else slice(part * depth, (part + 1) * depth)
            )
            result[:, row::block, column::block] = x[..., channels]
        return result

    @_on_images
    def space_to_batch(self, x, block, padding=0):
        x = np.pad(x, [(0, 0), *_pairs(padding, len(block)), (0, 0)])
        return np.concatenate([x[:, *map(slice, at, x.shape[1:], block)] for at in np.ndindex(*block)])

    @_on_images
    def batch_to_space(self, x, block, crops=0):
        parts = np.split(x, math.prod(block))
        result = np.zeros((len(parts[0]), *np.multiply(x.shape[1:-1], block), x.shape[-1]))
        for part, at in zip(parts, np.ndindex(*block)):
            result[:, *map(slice, at, result.shape[1:], block)] = part
        return self.crop(result, [0, *_pairs(crops, len(block)), 0])

    @_on_images
    def local_response_norm(self, x, radius, bias=1.0, alpha=1.0, beta=0.5):
        sums = [(x[..., max(at - radius, 0) : at + radius + 1] ** 2).sum(-1) for at in range(x.shape[-1])]
        return x / (bias + alpha * np.stack(sums, -1)) ** beta

    @_on_images
    def batch_norm(self, x, scale, bias, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    @_on_images
    def group_norm(self, x, groups, scale=1, bias=0):
        parts = [self.layer_norm(part, axes=tuple(range(1, x.ndim))) for part in np.split(x, groups, -1)]
        return np.concatenate(parts, -1) * scale + bias

    def instance_norm(self, x, scale=1, bias=0):
        return self.group_norm(x, x.shape[self.channel_axis], scale, bias)

    def layer_norm(self, x, scale=1, bias=0, axes=-1):
        return self.rms_norm(x - x.mean(axes, keepdims=True), scale, axes) + bias

    def rms_norm(self, x, scale=1, axes=-1):
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale

    def l2_normalize(self, x, axes=-1):
        return x / np.maximum(np.sqrt((x * x).sum(axes, keepdims=True)), 1e-12)

    def log_softmax(self, x, axis=-1):
        return x - np.logaddexp.reduce(x, axis, keepdims=True)

    def softmax(self, x, axis=-1):
        return np.exp(self.log_softmax(x, axis))

    def permute(self, x, destinations):
        return np.moveaxis(x, range(x.ndim), destinations)

    def slice(self, x, start, size, step=1):
        x = x[*map(slice, start, x.shape, _each(step, x.ndim))]
        return x[*(slice(None if count == -1 else count) for count in size)]

    def crop(self, x, widths):
        return x[
            *(slice(before, size - after) for size, (before, after) in zip(x.shape, _pairs(widths, x.ndim)))
        ]

    def pad(self, x, widths, mode="constant", value=0):
        return np.pad(
            x, _pairs(widths, x.ndim), mode, **({"constant_values": value} if mode == "constant" else {})
        )

    def split(self, x, sizes, axis):
        return np.split(x, sizes if isinstance(sizes, int) else np.cumsum(sizes)[:-1], axis)

    def __getattr__(self, name):
        if name in _REDUCTIONS:
            return lambda x, axes=None, keep_axes=False: _REDUCTIONS[name](x, axes, keepdims=keep_axes)
        return FUNCTIONS[name]


_REDUCTIONS = {"sum": np.sum, "product": np.prod, "mean": np.mean, "max": np.max, "min": np.min}
_erf = np.vectorize(math.erf, otypes=[float])
FUNCTIONS = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "minimum", "maximum")},
    **{
        name: getattr(np, name)
        for name in ("absolute", "negative", "square", "tanh", "exp", "clip", "matmul")
    },
    **{
        name: getattr(np, name)
        for name in ("reshape", "transpose", "stack", "tile", "expand_dims", "broadcast_to")
    },
    "concat": np.concatenate,
    "reverse": np.flip,
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "flatten": lambda x, axis=1: x.reshape(*x.shape[:axis], -1),
    "unflatten": lambda x, sizes, axis=-1: x.reshape(*x.shape[:axis], *sizes, *x.shape[axis:][1:]),
    "quantize": lambda x, dtype: x,
    "squared_difference": lambda x, y: (x - y) ** 2,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}

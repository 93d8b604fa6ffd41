"""Fourier transforms, their windows, and mel filters."""

from __future__ import annotations

import math

import numpy as np

from weldnn import limits
from weldnn.errors import UnsupportedModelError
from weldnn.expr import float_type
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.tensors import element_type
from weldnn.graph import Tensor, normal_axis, require, same_size
from weldnn.ops import spectral
from weldnn.ops.indexing import counting

# Each window is a sum of cosines. These are their weights, from that of the constant term on.
_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


@converts("DFT")
def fourier_transform(node: OnnxNode) -> Tensor:
    signal, inverse, one_sided = node[0], node.flag("inverse"), node.flag("onesided")
    axis = node.integer("axis", 1) if node.opset < 20 else node.constant_scalar(2) if node.optional(2) else -2
    axis = normal_axis(axis, signal.rank)
    length = node.constant_scalar(1) if node.optional(1) else None
    if inverse and one_sided:
        length = 2 * int(signal.shape[axis]) - 2 if length is None else length
        return spectral.inverse_real_fourier_transform(node.graph, signal, axis, length)
    length = int(signal.shape[axis]) if length is None else length
    spectrum = spectral.fourier_transform(node.graph, signal, axis, length, inverse, one_sided)
    node.scope.model.spectra.add(spectrum)
    return spectrum


@converts("STFT")
def short_time_fourier_transform(node: OnnxNode) -> Tensor:
    signal, window = node.widened(node[0]), node.optional(2)
    # PyTorch leaves out the last axis of a real signal.
    signal = node.reshape(signal, (*signal.shape, 1)) if signal.rank == 2 else signal
    require(signal.rank == 3, f"the signal has shape {list(signal.shape)}, wanted rank 3")
    length = (
        node.constant_scalar(3) if node.optional(3) else int(window.type.size if window else signal.shape[1])
    )
    frames = node.add(spectral.Frames(1, length, node.constant_scalar(1)), signal)
    if window:
        same_size(window.type.size, length, f"the window is {window.type}, wanted {length} values")
        frames = node.apply("multiply", frames, node.reshape(node.widened(window), (length, 1)))
    spectrum = spectral.fourier_transform(
        node.graph, frames, 2, length, one_sided=node.flag("onesided", True)
    )
    node.scope.model.spectra.add(spectrum)
    return node.cast(spectrum, node[0].dtype)


@converts(*_WINDOWS)
def cosine_window(node: OnnxNode) -> Tensor:
    """The standard's functions for these hold pi as a float32, which would not do for a float64 window."""
    dtype = element_type(node.integer("output_datatype", 1))
    real, (offset, *weights) = float_type(dtype), _WINDOWS[node.kind]
    if node.kind == "HammingWindow" and node.opset >= 29:
        offset, weights = node.number("alpha", 0.54), [-node.number("beta", 0.46)]
    period = node.apply(
        "subtract", node.cast(node.as_scalar(node[0]), real), 0 if node.flag("periodic", True) else 1
    )
    turns = node.apply("divide", counting(node.graph, node.size(node[0]), real), period)
    total = node.graph.constant(offset, real)
    for multiple, weight in enumerate(weights, 1):
        cosine = node.apply("cos", node.apply("multiply", turns, 2 * math.pi * multiple))
        total = node.apply("multiply_add", cosine, weight, total)
    return node.cast(total, dtype)


@converts("MelWeightMatrix")
def mel_filters(node: OnnxNode) -> Tensor:
    """A triangle for each band, whose corners are rounded down to whole frequency bins."""
    bands, length, rate, low, high = (node.constant_scalar(position) for position in range(5))
    message = f"{bands} bands from {low} to {high} Hz do not fit {length} samples at {rate} Hz"
    require(min(bands, length) >= 0 and 0 <= low <= high < rate, message)
    count = length // 2 + 1
    if max(bands, 1) * count > limits.FOLDED_ELEMENTS:
        raise UnsupportedModelError(f"{bands} bands of {count} frequencies need too many weights")
    # The standard spaces the corners so that the last falls one step short of `high`.
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    require(corners[-1] <= count, message)
    bins, left, centre, right = np.arange(count)[:, None], corners[:-2], corners[1:-1], corners[2:]
    widths = np.where(bins < centre, centre - left, right - centre)
    weights = np.maximum(1 - abs(bins - centre) / np.maximum(widths, 1), 0)
    return node.graph.constant(weights, element_type(node.integer("output_datatype", 1)))

"""Fourier transforms as matmuls with constant matrices. A complex number is a last axis (real, imaginary).

A transform of length n = outer * inner takes two matmuls, after Cooley and Tukey: one of length `outer` over
samples `inner` apart, then one of length `inner` for each of its results, with the twiddles in the weights.
Both read runs of `inner` neighbours, so only the result has to be shuffled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from weldnn import limits
from weldnn.errors import UnsupportedModelError
from weldnn.expr import INT32, Expr, element_count
from weldnn.graph import Graph, Index, Operand, Operator, Pattern, Tensor, TensorType, normal_axis, require
from weldnn.ops.elementwise import Cast, apply
from weldnn.ops.indexing import gather
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Pad, reshape, slice_axis, transpose

# Up to this length one matmul is faster than two.
_LONGEST_DIRECT = 64


@dataclass(frozen=True)
class Frames(Operator):
    """Replaces `axis` with two: frames that start `step` apart, and the `length` elements of each."""

    pattern = Pattern.MOVEMENT
    axis: int
    length: int
    step: int

    def infer(self, source: Tensor) -> TensorType:
        size = source.shape[self.axis]
        message = f"cannot cut frames of {self.length}, {self.step} apart, from {list(source.shape)}"
        is_valid = self.length > 0 and 0 < self.step <= limits.TENSOR_ELEMENTS
        require(is_valid & (size >= self.length), message)
        count = (size - self.length) // self.step + 1
        shape = (*source.shape[: self.axis], count, self.length, *source.shape[self.axis + 1 :])
        return TensorType(shape, source.dtype)

    def compute(self, index: Index, source: Operand) -> Expr:
        frame, offset, *rest = index[self.axis :]
        return source[*index[: self.axis], frame * self.step + offset, *rest]


def fourier_transform(
    graph: Graph, signal: Tensor, axis: int, length: int, inverse: bool = False, one_sided: bool = False
) -> Tensor:
    """The transform along `axis` of a signal whose last axis has 1 (real) or 2 (complex) parts.

    The signal is cut or padded with zeros to `length`. `one_sided` keeps length // 2 + 1 frequencies.
    """
    valid = signal.rank >= 2 and signal.dtype.is_float and int(signal.shape[-1]) in (1, 2)
    require(valid, f"the signal is {signal.type}, wanted floats with a last axis of 1 or 2")
    axis = normal_axis(axis, signal.rank)
    require(axis < signal.rank - 1, "the transform's axis is the one that holds the complex parts")
    require(length > 0, f"the transform has length {length}, wanted a positive one")
    inner = _inner_length(length)
    parts, others = int(signal.shape[-1]), [other for other in range(signal.rank - 1) if other != axis]
    batch = tuple(signal.shape[other] for other in others)
    count, frequencies = element_count(batch), np.arange(length // 2 + 1 if one_sided else length)

    real = signal.dtype.computed
    samples = transpose(graph, graph.add(Cast(real), signal), (*others, axis, signal.rank - 1))
    given = signal.shape[axis]
    # Whole rows of padding add nothing to the first matmul.
    rows = -(-(min(given, length) if isinstance(given, int) else length) // inner)
    if given != rows * inner:
        samples = graph.add(Pad((*[(0, 0)] * len(batch), (0, rows * inner - given), (0, 0))), samples)

    turn, scale = (1j, 1 / length) if inverse else (-1j, 1.0)
    if inner == 1:
        weights = _real_form(_roots(frequencies, rows, length, turn) * scale, parts)
        samples = reshape(graph, samples, (count, rows * parts))
        spectrum = graph.add(MatMul(), samples, graph.constant(weights.T, real))
    else:
        outer = length // inner
        # A real signal's first transform is symmetric, so its upper half is read from the lower, conjugated.
        mirrored = (frequencies % outer > outer // 2) & (parts == 1)
        groups = np.where(mirrored, -frequencies, frequencies) % outer
        first = _real_form(_roots(np.arange(groups.max() + 1), rows, outer, turn) * scale, parts)
        second, places = _second_weights(_roots(frequencies, inner, length, turn), groups, mirrored)
        samples = transpose(graph, reshape(graph, samples, (count, rows, inner, parts)), (0, 1, 3, 2))
        samples = reshape(graph, samples, (count, rows * parts, inner))
        partial = graph.add(MatMul(), graph.constant(first, real), samples)
        partial = transpose(graph, reshape(graph, partial, (count, len(second), 2 * inner)), (1, 0, 2))
        shuffled = transpose(graph, graph.add(MatMul(), partial, graph.constant(second, real)), (1, 0, 2))
        shuffled = reshape(graph, shuffled, (count, len(second) * second.shape[2] // 2, 2))
        spectrum = gather(graph, shuffled, graph.constant(places, INT32), 1)
    spectrum = reshape(graph, spectrum, (*batch, len(frequencies), 2))
    order = tuple(int(place) for place in np.argsort([*others, axis, signal.rank - 1]))
    return graph.add(Cast(signal.dtype), transpose(graph, spectrum, order))


def real_fourier_transform(graph: Graph, signal: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """NumPy's `rfftn` over the last axes, one for each length. The result gains the complex axis."""
    require(0 < len(lengths) <= signal.rank, f"there are {len(lengths)} lengths for {signal.type}")
    signals = reshape(graph, signal, (*signal.shape, 1))
    spectrum = fourier_transform(graph, signals, -2, lengths[-1], one_sided=True)
    for axis, length in enumerate(lengths[:-1], signal.rank - len(lengths)):
        if (length, spectrum.shape[axis]) != (1, 1):
            spectrum = fourier_transform(graph, spectrum, axis, length)
    return spectrum


def inverse_real_fourier_transform(graph: Graph, spectrum: Tensor, axis: int, length: int) -> Tensor:
    """NumPy's `irfft` along `axis`. The result's last axis has size 1."""
    axis = normal_axis(axis, spectrum.rank)
    require(length > 0, f"the transform has length {length}, wanted a positive one")
    _inner_length(length)
    # Each frequency also stands for its mirror image, unless it is its own.
    frequencies = np.arange(min(int(spectrum.shape[axis]), length // 2 + 1))
    copies = np.where(2 * frequencies % length, 2, 1).reshape(-1, *[1] * (spectrum.rank - 1 - axis))
    half = slice_axis(graph, spectrum, axis, 0, len(frequencies))
    doubled = apply(graph, "multiply", half, graph.constant(copies, spectrum.dtype))
    return slice_axis(graph, fourier_transform(graph, doubled, axis, length, inverse=True), -1, 0, 1)


def _inner_length(length: int) -> int:
    inner = 1
    if _LONGEST_DIRECT < length <= limits.FOLDED_ELEMENTS:
        inner = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if (length // inner) ** 2 + length * inner > limits.FOLDED_ELEMENTS:
        raise UnsupportedModelError(f"a Fourier transform of length {length} needs too many weights")
    return inner


def _roots(frequencies: np.ndarray, samples: int, length: int, turn: complex) -> np.ndarray:
    steps = np.outer(frequencies, np.arange(samples)) % length
    roots = np.exp(2 * np.pi * turn / length * steps)
    # Exact at quarter turns, or a real signal's middle frequency would have an imaginary part of either sign.
    return np.where(4 * steps % length, roots, roots.round())


def _real_form(weights: np.ndarray, parts: int) -> np.ndarray:
    """Complex weights [K, J] as real ones [K * 2, J * parts]."""
    by_part = np.stack([weights, 1j * weights][:parts], axis=-1)
    return np.stack([by_part.real, by_part.imag], axis=1).reshape(2 * len(weights), -1)


def _second_weights(
    roots: np.ndarray, groups: np.ndarray, mirrored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix for each result of the first matmul, and the place among their results of each frequency."""
    counts = np.bincount(groups)
    places = np.empty_like(groups)
    for group, count in enumerate(counts):
        places[groups == group] = group * counts.max() + np.arange(count)
    weights = np.zeros((len(counts) * counts.max(), 2 * roots.shape[1]), complex)
    weights[places] = np.concatenate([roots, np.where(mirrored, -1j, 1j)[:, None] * roots], axis=1)
    return _real_form(weights, 1).reshape(len(counts), -1, weights.shape[1]).swapaxes(1, 2).copy(), places

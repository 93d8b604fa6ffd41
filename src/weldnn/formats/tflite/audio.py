"""The custom operators of TensorFlow's speech front end."""

from __future__ import annotations

import numpy as np

from weldnn import limits
from weldnn.expr import FLOAT32
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.graph import Tensor, require
from weldnn.ops.elementwise import apply
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import unstack
from weldnn.ops.spectral import Frames, real_fourier_transform

# The least value of a mel band, which keeps its logarithm finite.
_BAND_FLOOR = 1e-12


@converts("AudioSpectrogram")
def _spectrogram(operation: Operation) -> Tensor:
    """From [samples, channels] to [channels, frames, frequencies], through a periodic Hann window."""
    options = operation.custom_options(window_size=int, stride=int, magnitude_squared=False)
    graph, length = operation.graph, options["window_size"]
    require(
        1 < length <= limits.FOLDED_ELEMENTS, f"window_size is {length}, wanted 2 to {limits.FOLDED_ELEMENTS}"
    )
    frames = graph.add(Frames(1, length, options["stride"]), operation.real(0, (1, 0)))
    frames = apply(graph, "multiply", frames, graph.constant(np.hanning(length + 1)[:-1], FLOAT32))
    parts = unstack(graph, real_fourier_transform(graph, frames, (1 << (length - 1).bit_length(),)), -1)
    if not options["magnitude_squared"]:
        return apply(graph, "hypotenuse", *parts)
    return apply(graph, "add", *(apply(graph, "square", part) for part in parts))


def _mel_filters(bins: int, rate: int, lowest: float, highest: float, bands: int) -> np.ndarray:
    """Triangles [bins, bands], evenly spaced in mel from `lowest` to `highest` hertz."""
    valid = bins > 1 and 0 <= lowest < highest <= rate / 2
    require(valid, f"cannot take {lowest} to {highest} Hz from {bins} frequencies at a rate of {rate}")
    hertz = np.linspace(0, rate / 2, bins)
    low, high = np.log1p(lowest / 700), np.log1p(highest / 700)
    places = (np.log1p(hertz / 700) - low) / (high - low) * (bands + 1)
    filters = np.maximum(1 - np.abs(places[:, None] - np.arange(1, bands + 1)), 0)
    # As in HTK, the bin nearest to the lower limit is left out.
    filters[: int(1.5 + lowest / hertz[1])] = 0
    return filters


@converts("Mfcc")
def _cepstrum(operation: Operation) -> Tensor:
    """The input is a spectrogram of squared magnitudes. LiteRT cuts the frequency limits to whole numbers."""
    options = operation.custom_options(
        lower_frequency_limit=float,
        upper_frequency_limit=float,
        filterbank_channel_count=int,
        dct_coefficient_count=int,
    )
    lowest, highest = np.trunc([options["lower_frequency_limit"], options["upper_frequency_limit"]]).tolist()
    bands, count = options["filterbank_channel_count"], options["dct_coefficient_count"]
    graph, source = operation.graph, operation.real(0)
    require(source.rank == 3, f"the input has shape {list(source.shape)}, wanted rank 3")
    bins = int(source.shape[-1])
    valid = 0 < count <= bands <= limits.FOLDED_ELEMENTS // max(bins, count)
    require(valid, f"cannot take {count} coefficients from {bands} bands of {bins} frequencies")
    filters = graph.constant(_mel_filters(bins, operation.integer(1), lowest, highest, bands), FLOAT32)
    energies = apply(
        graph, "maximum", graph.add(MatMul(), apply(graph, "sqrt", source), filters), _BAND_FLOOR
    )
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count))) * np.sqrt(2 / bands)
    return graph.add(MatMul(), apply(graph, "log", energies), graph.constant(cosines, FLOAT32))

"""Images of more than 8 bits a sample. Pillow scales those in colour, but would clip grey ones to 255."""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    COMPRESSION,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
    TiffImageFile,
)

from weldnn.errors import InputError
from weldnn.log import logger

# Values of TIFF's tags.
_UNSIGNED, _SIGNED, _WHITE_IS_ZERO, _UNCOMPRESSED, _SEPARATE_PLANES = 1, 2, 0, 1, 2
# Sharpening and resampling leave values beyond black and white, by up to this share of the range.
_OVERSHOOT = 0.1
# An image whose brightest pixel is below this share of the range looks black.
_DARK = 1 / 16


def misread_layout(stored: Image.Image) -> str | None:
    """A description of a TIFF's sample layout, if it is one that Pillow opens but decodes wrongly."""
    if not isinstance(stored, TiffImageFile):
        return None
    tags = stored.tag_v2
    bits = tags.get(BITSPERSAMPLE, [1])[0]
    is_compressed = tags.get(COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED
    if stored.mode in ("I", "F") and is_compressed and tags.prefix == b"MM":
        return f"compressed big-endian {bits}-bit samples"
    is_planar = tags.get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES
    if bits > 8 and is_planar and not is_deep(stored) and not is_compressed:
        return f"{bits}-bit colours in separate planes"
    if bits == 8 and _SIGNED in tags.get(SAMPLEFORMAT, ()):
        return "signed 8-bit samples"
    return None


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def scaled_to_255(upright: Image.Image, stored: Image.Image) -> Image.Image:
    """A float image from 0 to 255. `stored` is the image as it was opened, with the file's tags."""
    tags = getattr(stored, "tag_v2", {})
    values = np.asarray(upright)
    # Some versions of Pillow widen the 16 bits of a PNG or a PGM to 32.
    bits = 16 if stored.format in ("PNG", "PPM") else tags.get(BITSPERSAMPLE, [8 * values.itemsize])[0]
    is_signed = tags.get(SAMPLEFORMAT, [_UNSIGNED])[0] == _SIGNED if tags else bits == 32
    if values.dtype.kind == "f":
        white = _usual_white(values, (1, 255, 65535))
    elif bits == 32:
        # Pillow reads all 32-bit integers as signed.
        values = values if is_signed else values.view(np.uint32)
        white = _usual_white(values, (255, 65535, int(np.iinfo(values.dtype).max)))
    else:
        white = 2 ** (bits - 1 if is_signed else bits) - 1
        _check_range(values, white, f"0 to {white}")
        if 0 < values.max() < _DARK * white:
            _warn_once(f"a {bits}-bit image is read as almost black, since its white is {white}")
    pixels = np.clip(values / white, 0, 1) * 255
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        pixels = 255 - pixels
    if "transparency" in stored.info:
        pixels[values == stored.info["transparency"]] = 255
    return Image.fromarray(pixels.astype(np.float32))


def _usual_white(values: np.ndarray, whites: tuple[int, ...]) -> int:
    """The first of `whites` that covers the values. Files of floats or 32-bit integers give no range."""
    brightest = values.max()
    white = next((white for white in whites if brightest <= white * (1 + _OVERSHOOT)), whites[-1])
    # Values that are far from filling a wider range are measurements, or of a depth that we cannot tell.
    least = _DARK * white if white != whites[0] else -np.inf
    _check_range(values, white, f"0 to one of {', '.join(map(str, whites))}", least)
    _warn_once(f"a {values.dtype.name} image does not say what is white; by its values, {white} is taken")
    return white


def _check_range(values: np.ndarray, white: int, wanted: str, least_brightest: float = -np.inf) -> None:
    darkest, brightest = values.min().item(), values.max().item()
    margin = white * _OVERSHOOT if values.dtype.kind == "f" else 0
    if not (darkest >= -margin and least_brightest <= brightest <= white * (1 + _OVERSHOOT)):
        found = "include NaN" if np.isnan(darkest) else f"run from {darkest:.6g} to {brightest:.6g}"
        raise InputError(
            f"its pixels {found}, wanted {wanted}; scale them, or give the model's input as a .npy file"
        )


@functools.cache
def _warn_once(message: str) -> None:
    logger(__name__).warning(message)

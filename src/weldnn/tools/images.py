"""Photos as model inputs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from weldnn.errors import InputError
from weldnn.interface import TensorInfo
from weldnn.log import logger

if TYPE_CHECKING:
    from PIL import Image

_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
_SAVE_AGAIN = "save it as a PNG, or give the model's input as a .npy file"


@dataclass(frozen=True)
class Normalization:
    """real = (pixel - mean) / deviation, for pixels from 0 to 255."""

    mean: np.ndarray
    deviation: np.ndarray

    @staticmethod
    def parse(mean_text: str | None, deviation_text: str | None) -> Normalization | None:
        if mean_text is None and deviation_text is None:
            return None
        mean, deviation = _numbers("--mean", mean_text or "0"), _numbers("--std", deviation_text or "1")
        if not deviation.all():
            raise InputError(f"--std is {deviation_text!r}, but an image cannot be divided by zero")
        unit = 1 if max(*mean, *deviation) > 1 else 255
        return Normalization(mean * unit, deviation * unit)


def _numbers(option: str, text: str) -> np.ndarray:
    from fractions import Fraction

    try:
        numbers = [float(Fraction(word)) for word in text.strip("[]()").replace(",", " ").split()]
    except (ValueError, ArithmeticError):
        numbers = []
    if len(numbers) not in (1, 3):
        raise InputError(f"{option} is {text!r}, wanted one number or three, such as 0.485,0.456,0.406")
    return np.array(numbers)


def image_layout(info: TensorInfo) -> str | None:
    """The order of the axes, such as "NHWC", or None if the input cannot be an image."""
    shape = info.shape or ()
    for layout in {4: ("NHWC", "NCHW"), 3: ("HWC", "CHW", "NHW"), 2: ("HW",)}.get(len(shape), ()):
        sizes = dict(zip(layout, shape))
        is_single = not isinstance(sizes.get("N"), int) or sizes["N"] == 1
        if is_single and sizes.get("C", 1) in _MODES and 1 not in (sizes["H"], sizes["W"]):
            return layout
    return None


def read_image(path: Path, info: TensorInfo, normalization: Normalization | None) -> np.ndarray:
    """The whole picture, stretched to the input's size. Where that size is free, it keeps its own."""
    from PIL import Image

    image, layout = _open_upright(path), image_layout(info)
    if layout is None:
        raise InputError(
            f"{str(path)!r} is an image, but input {info.name!r} has shape {list(info.shape or ())}"
        )
    fixed = {axis: size for axis, size in zip(layout, info.shape or ()) if isinstance(size, int)}
    channels = fixed.get("C", 1)
    if image.has_transparency_data and channels != 4:
        # What is under a transparent pixel is arbitrary, and viewers show white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = fixed.get("W", image.width), fixed.get("H", image.height)
    if image.mode == "F":
        # Pillow has colour only in 8 bits, and a model may need the finer steps of a deep image.
        grey = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        pixels = np.dstack([grey, grey, grey, np.full_like(grey, 255)][:channels])
    else:
        image = image.convert(_MODES[channels]).resize(size, Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image))
    values = _as_stored(pixels, info, normalization)
    if "C" not in layout:
        values = values[..., 0]
    elif not layout.endswith("C"):
        values = values.transpose(2, 0, 1)
    return values[None] if "N" in layout else values


def _open_upright(path: Path) -> Image.Image:
    from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

    from weldnn.tools import deep_images

    try:
        with Image.open(path) as stored:
            if layout := deep_images.misread_layout(stored):
                raise InputError(f"it has {layout}; {_SAVE_AGAIN}")
            image = ImageOps.exif_transpose(stored)
            if deep_images.is_deep(image):
                return deep_images.scaled_to_255(image, stored)
            # Pillow converts Lab to nothing else.
            return image.convert("RGB") if image.mode == "LAB" else image
    except UnidentifiedImageError:
        with path.open("rb") as file:
            is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
        if is_tiff:
            raise InputError(
                f"cannot read the image {str(path)!r}: it is a damaged TIFF, or one with unusual samples, "
                f"such as 32-bit colours or 64-bit floats; {_SAVE_AGAIN}"
            ) from None
        raise InputError(
            f"{str(path)!r} is not a .npy file, a .npz file or an image of a known kind"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, InputError) as error:
        raise InputError(f"cannot read the image {str(path)!r}: {error}") from None


def _as_stored(pixels: np.ndarray, info: TensorInfo, normalization: Normalization | None) -> np.ndarray:
    is_integer = info.dtype.kind in "iu"
    if normalization is None:
        if not is_integer:
            _warn_of_scaling()
            return (pixels / 255).astype(info.dtype)
        if info.quantization is None and info.dtype != np.int8:
            return pixels.round().astype(info.dtype)
        # A quantised input was calibrated on images, so black to white spans its type.
        limits = np.iinfo(info.dtype)
        steps = pixels.astype(np.float64) * ((limits.max - limits.min) / 255)
        return np.rint(steps + limits.min).astype(info.dtype)
    if {normalization.mean.size, normalization.deviation.size} - {1, pixels.shape[-1]}:
        raise InputError(f"--mean and --std take one number, as input {info.name!r} is not RGB")
    real = (pixels - normalization.mean) / normalization.deviation
    if not is_integer:
        return real.astype(info.dtype)
    if info.quantization is None:
        raise InputError(f"input {info.name!r} takes raw {info.dtype} pixels, so leave out --mean and --std")
    limits = np.iinfo(info.dtype)
    stored = np.rint(real / info.quantization.scales) + info.quantization.zero_points
    return stored.clip(limits.min, limits.max).astype(info.dtype)


@functools.cache
def _warn_of_scaling() -> None:
    logger(__name__).warning(
        "pixels are scaled from 0 to 1; if the model was trained otherwise, give --mean and --std"
    )

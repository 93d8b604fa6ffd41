"""Image files of many kinds, as a model's input."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from weldnn.errors import InputError
from weldnn.interface import QuantizationInfo, TensorInfo
from weldnn.tools.images import Normalization, read_image

ORANGE = (255, 102, 0)
RAW = TensorInfo("image", (1, None, None, 3), np.dtype(np.uint8))


@pytest.mark.parametrize(
    ("shape", "dtype", "quantization", "normalization", "expected"),
    [
        ((1, 3, 2, 5), "float32", None, ("0.5,0.4,0", "0.5 1 0.2"), np.reshape([1, 0, 0], (3, 1, 1))),
        ((3, 2, 5), "float32", None, ("0", "1/255"), np.reshape(ORANGE, (3, 1, 1))),
        ((1, 2, 5, 3), "uint8", QuantizationInfo((0.5,), (9,)), (None, None), ORANGE),
        ((1, 2, 5, 3), "int8", QuantizationInfo((0.5,), (9,)), (None, None), (127, -26, -128)),
        ((1, 2, 5, 3), "int16", QuantizationInfo((0.5,), (0,)), (None, None), (32767, -6554, -32768)),
        ((2, 5, 3), "int32", None, (None, None), ORANGE),
        ((1, 28, 5), "uint8", None, (None, None), 136),
    ],
)
def test_images_fit_the_input(tmp_path, shape, dtype, quantization, normalization, expected):
    info = TensorInfo("image", shape, np.dtype(dtype), quantization)
    Image.new("RGB", (40, 30), ORANGE).save(tmp_path / "orange.png")
    array = read_image(tmp_path / "orange.png", info, Normalization.parse(*normalization))
    assert array.dtype == dtype
    np.testing.assert_allclose(array, np.broadcast_to(expected, shape), atol=1e-4)


def test_photos_are_turned_upright(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png", RAW, None)[0], upright)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 90, "grey.jpg", (90, 90, 90)),
        ("I;16", 90 * 257, "deep.png", (90, 90, 90)),
        ("RGBA", (*ORANGE, 255), "opaque.png", ORANGE),
        ("RGBA", (0, 0, 0, 0), "clear.png", (255, 255, 255)),
        ("LA", (0, 128), "half.png", (127, 127, 127)),
        ("P", ORANGE, "palette.gif", ORANGE),
        ("LAB", (255, 128, 128), "white.tif", (255, 255, 255)),
        ("CMYK", (0, 153, 255, 0), "print.jpg", ORANGE),
    ],
)
def test_colour_modes(tmp_path, mode, colour, name, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name, RAW, None)[0, 3, 3], expected, atol=2)


RAMP = np.linspace(0, 1, 48).reshape(6, 8)
FLOATS = TensorInfo("image", (1, None, None, 3), np.dtype(np.float32))


def write_tiff(path, values, photometric=1, planar=False, compressed=False, orientation=1):
    """A TIFF of one strip a plane, in the array's type and byte order. Pillow writes only a few of these."""
    order, (height, width, samples) = values.dtype.str[0].replace("|", "<"), np.atleast_3d(values).shape
    strips = [plane.tobytes() for plane in (np.moveaxis(values, 2, 0) if planar else [values])]
    strips = [zlib.compress(strip) if compressed else strip for strip in strips]
    sizes, body = list(map(len, strips)), b"".join(strips)
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * samples,
        259: [8 if compressed else 1],
        262: [photometric],
        273: np.cumsum([8, *sizes[:-1]]),
        274: [orientation],
        277: [samples],
        279: sizes,
        284: [2 if planar else 1],
        339: [{"u": 1, "i": 2, "f": 3}[values.dtype.kind]] * samples,
    }
    entries = struct.pack(f"{order}H", len(tags))
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), packed)
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    path.write_bytes(header + body + entries + bytes(4))
    return path


def assert_is_the_ramp(path, tolerance):
    pixels = read_image(path, FLOATS, None)[0]
    np.testing.assert_allclose(pixels, np.dstack([RAMP] * 3), rtol=0, atol=tolerance + 1e-6)
    np.testing.assert_allclose(read_image(path, RAW, None)[0, ..., 2], RAMP * 255, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        ("<f4", 1),
        (">f4", 1),
        ("<f4", 255),
        ("<f4", 65535),
        ("<i4", 255),
        (">i4", 65535),
        ("<i4", 2**31 - 1),
        ("<u4", 255),
        ("<u4", 2**32 - 1),
        ("<u2", 65535),
        (">u2", 65535),
        ("<i2", 32767),
    ],
)
def test_deep_tiffs_keep_their_brightness_and_their_fine_steps(tmp_path, dtype, white):
    path = write_tiff(tmp_path / "deep.tif", (RAMP * white).astype(dtype))
    assert_is_the_ramp(path, 0 if "f" in dtype else 1 / white)


@pytest.mark.parametrize("name", ["deep.png", "deep.pgm"])
def test_other_16_bit_files(tmp_path, name):
    values = (RAMP * 65535).astype(np.uint16)
    Image.fromarray(values).save(tmp_path / "deep.png")
    (tmp_path / "deep.pgm").write_bytes(b"P5 8 6 65535\n" + values.astype(">u2").tobytes())
    assert_is_the_ramp(tmp_path / name, 1 / 65535)


def test_a_deep_tiff_s_tags_are_heeded(tmp_path):
    path, ramp = tmp_path / "deep.tif", RAMP.astype("<f4")
    assert_is_the_ramp(write_tiff(path, ramp, compressed=True), 0)
    assert_is_the_ramp(write_tiff(path, 1 - ramp, photometric=0), 0)
    assert_is_the_ramp(write_tiff(path, ramp[::-1, ::-1], orientation=3), 0)
    assert_is_the_ramp(write_tiff(path, np.dstack([RAMP * 65535] * 3).astype("<u2"), photometric=2), 1 / 255)


@pytest.mark.parametrize(("channels", "expected"), [(1, [102]), (3, [102] * 3), (4, [102, 102, 102, 255])])
def test_a_deep_image_is_resized_for_any_input(tmp_path, channels, expected):
    path = write_tiff(tmp_path / "grey.tif", np.full((9, 7), 0.4, "<f4"))
    pixels = read_image(path, TensorInfo("image", (1, 5, 6, channels), np.dtype(np.uint8)), None)
    np.testing.assert_array_equal(pixels, np.broadcast_to(expected, (1, 5, 6, channels)))


def test_floats_that_overshoot_a_little_are_clipped(tmp_path):
    path = write_tiff(tmp_path / "sharpened.tif", np.array([[-0.03, 0.4], [1, 1.04]], "<f4"))
    assert read_image(path, RAW, None)[0, ..., 0].tolist() == [[0, 102], [255, 255]]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        ((RAMP * 2 - 1).astype("<f4"), {}, "run from -1 to 1, wanted 0 to one of 1, 255, 65535"),
        ((RAMP * 4).astype("<f4"), {}, "run from 0 to 4"),
        ((RAMP * 1e6).astype("<f4"), {}, "run from 0 to 1e.06"),
        (np.where(RAMP > 0.5, np.nan, RAMP).astype("<f4"), {}, "include NaN"),
        ((RAMP * 1e6).astype("<i4"), {}, "run from 0 to 1e.06"),
        ((RAMP * 2000 - 1000).astype("<i2"), {}, "run from -1000 to 1000, wanted 0 to 32767"),
        (RAMP.astype("<f8"), {}, "64-bit floats"),
        (np.dstack([RAMP] * 3).astype("<f4"), {"photometric": 2}, "32-bit colours"),
        (RAMP.round().astype(">f4"), {"compressed": True}, "compressed big-endian"),
        (np.dstack([RAMP * 65535] * 3).astype("<u2"), {"photometric": 2, "planar": True}, "separate planes"),
        ((RAMP * 127).astype("i1"), {}, "signed 8-bit"),
    ],
)
def test_an_image_that_would_be_misread_is_refused(tmp_path, values, settings, message):
    with pytest.raises(InputError, match=f"cannot read the image .*odd.tif.*{message}"):
        read_image(write_tiff(tmp_path / "odd.tif", values, **settings), RAW, None)

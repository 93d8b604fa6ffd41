import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tflite_writer import ModelWriter, Type

from weldnn.cli.images import Normalization, read_image
from weldnn.cli.labels import Labels
from weldnn.errors import InputError
from weldnn.interface import QuantizationInfo, TensorInfo

ORANGE = (255, 102, 0)
RAW = TensorInfo("image", (1, None, None, 3), np.dtype(np.uint8))


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (40, 30), ORANGE).save(tmp_path / "orange.png")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    return tmp_path / "orange.png"


def test_a_real_network_sees_espresso(shared):
    samples, model = shared / "samples", shared / "models/mobilenet_v2_224_int8.tflite"
    arguments = ["run", model, "--input", samples / "coffee.png", "--labels", samples / "imagenet_1001.txt"]
    lines = subprocess.check_output([sys.executable, "-m", "weldnn", *arguments], text=True).splitlines()
    assert len(lines) == 5
    assert lines[0].endswith("espresso")


def test_labels_and_saved_outputs(weldnn, colours, photo):
    shown = weldnn("run", colours, "-i", photo, "--labels", "labels.txt", "--output", "out.npz").stdout
    assert shown.split() == ["100.0%", "0", "red", "40.0%", "1", "green", "0.0%", "2", "blue"]
    np.testing.assert_allclose(*np.load("out.npz").values(), [[1, 0.4, 0]], atol=1e-6)


def test_logits_are_shown_as_probabilities(weldnn, colours, photo):
    top = weldnn.json(
        "run", colours, "-i", photo, "--labels", "labels.txt", "--mean", "0.5", "--std", "0.25"
    )["top"]
    logits = np.array([2, -0.4, -2])
    np.testing.assert_allclose([entry["score"] for entry in top], logits, rtol=1e-5)
    np.testing.assert_allclose(
        [entry["probability"] for entry in top], np.exp(logits) / np.exp(logits).sum(), rtol=1e-5
    )


def test_several_inputs_by_name_by_archive_and_by_number(weldnn):
    writer = ModelWriter()
    writer.output(writer.add("SUB", [writer.input((2,), name="a=b"), writer.input((2,), name="file")]))
    Path("sub.tflite").write_bytes(writer.to_bytes())
    first, second = np.float32([5, np.inf]), np.float32([2, 2])
    np.save("x=1.npy", first)
    np.save("second.npy", second)
    np.savez("unnamed.npz", first, second)
    np.savez("named.npz", **{"a=b": first})
    for inputs in (
        ["file=second.npy", "a=b=x=1.npy"],
        ["unnamed.npz"],
        ["named.npz", "file=2"],
        ["x=1.npy", "file=2"],
    ):
        (output,) = weldnn.json("run", "sub.tflite", *(f"--input={text}" for text in inputs))[
            "outputs"
        ].values()
        assert output["values"] == [3, None]
    assert "NAME=FILE" in weldnn.error("run", "sub.tflite", "-i", "second.npy")
    assert "'file' is missing" in weldnn.error("run", "sub.tflite", "-i", "named.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --input"),
        (["-i", "absent.npy"], "'absent.npy': No such file"),
        (["-i", "picture=orange.png"], "no input 'picture'; it has ['image']"),
        (["-i", "small.npy"], "has shape [1, 2, 2, 3]"),
        (["-i", "doubles.npy"], "has type float64, wanted float32"),
        (["-i", "cut.npy"], "cannot read the input 'cut.npy'"),
        (["-i", "objects.npy"], "cannot read the input 'objects.npy'"),
        (["-i", "cut.png"], "cannot read the image 'cut.png'"),
        (["-i", "labels.txt"], "not a .npy file"),
        (["-i", "orange.png", "-i", "orange.png", "--std=1"], "given twice"),
        (["-i", "orange.png", "--mean", "1,2"], "--mean is '1,2'"),
        (["-i", "orange.png", "--std", "0"], "divided by zero"),
        (["-i", "orange.png", "--labels", "orange.png"], "not UTF-8 text"),
        (["-i", "orange.png", "--shape", "big"], "--shape is 'big'"),
        (["-i", "orange.png", "--backends", "tpu"], "no backend 'tpu'"),
        (["-i", "orange.png", "-o", "absent/out.npz"], "no folder 'absent'"),
    ],
)
def test_bad_inputs_get_one_line(weldnn, colours, photo, arguments, message):
    np.save("small.npy", np.zeros((1, 2, 2, 3), np.float32))
    np.save("doubles.npy", np.zeros((1, 6, 8, 3)))
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("doubles.npy").read_bytes()[:200])
    Path("cut.png").write_bytes(photo.read_bytes()[:60])
    assert message in weldnn.error("run", colours, *arguments)


def test_bad_models_get_one_line(weldnn, colours, photo):
    Path("cut.tflite").write_bytes(colours.read_bytes()[:100])
    writer = ModelWriter()
    writer.output(writer.add("Second", [writer.add("First", [writer.input((2,))], custom=b"")], custom=b""))
    Path("custom.tflite").write_bytes(writer.to_bytes())
    assert "No such file" in weldnn.error("run", "absent.onnx", "-i", photo)
    assert "truncated" in weldnn.error("run", "cut.tflite", "-i", photo)
    assert "it is an image" in weldnn.json("run", photo, "-i", photo, status=1)["error"]
    lacking = weldnn.error("run", "custom.tflite", "-i", photo)
    assert "First" in lacking and "Second" in lacking


def test_a_failed_run_keeps_the_older_output(weldnn, colours, tmp_path):
    Path("out.npz").write_text("older")
    weldnn.error("run", colours, "-i", "absent.png", "-o", "out.npz")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.npz": "older"}


def test_a_bad_file_in_a_folder_is_reported_and_the_rest_are_kept(weldnn, colours):
    Path("in/deeper").mkdir(parents=True)
    Image.new("RGB", (9, 9), "red").save("in/a.png")
    Image.new("RGB", (9, 9), "blue").save("in/deeper/z.bmp")
    for name in ("in/broken.jpg", "in/.DS_Store"):
        Path(name).write_bytes(b"\xff\xd8\xff")
    for _ in range(2):
        report = weldnn.json("run", colours, "-i", "in", "-o", "in/out.npz", status=1)
        assert (list(report["results"]), list(report["failures"])) == (
            ["a.png", "deeper/z.bmp"],
            ["broken.jpg"],
        )
    saved = {name.rpartition("/")[0]: array.argmax() for name, array in np.load("in/out.npz").items()}
    assert saved == {"a.png": 0, "deeper/z.bmp": 2}


def test_a_quantised_model_takes_an_image(weldnn, photo):
    writer = ModelWriter()
    writer.output(writer.add("DEQUANTIZE", [writer.input((1, 2, 2, 3), Type(np.int8, 0.01, 3))], Type()))
    Path("model.tflite").write_bytes(writer.to_bytes())
    (output,) = weldnn.json("run", "model.tflite", "-i", photo, "--mean=127.5", "--std=127.5")[
        "outputs"
    ].values()
    np.testing.assert_allclose(output["values"][0][1][1], [1, -0.2, -1], atol=1e-6)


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
def test_images_fit_the_input(photo, shape, dtype, quantization, normalization, expected):
    info = TensorInfo("image", shape, np.dtype(dtype), quantization)
    array = read_image(photo, info, Normalization.parse(*normalization))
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
        ("CMYK", (0, 153, 255, 0), "print.jpg", ORANGE),
    ],
)
def test_colour_modes(tmp_path, mode, colour, name, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name, RAW, None)[0, 3, 3], expected, atol=2)


def best_labels(tmp_path, text, name="labels.txt"):
    (tmp_path / name).write_bytes(text.encode())
    info = TensorInfo("scores", (1, 3), np.dtype(np.float32))
    top = Labels(tmp_path / name).best({"scores": np.float32([[0.5, 0.3, 0.2]])}, [info], 3)
    return [entry["label"] for entry in top]


@pytest.mark.parametrize(
    "text",
    [
        "café\n7 up\nice tea",
        "\ufeffcafé\r\n7 up\r\nice tea\r\n\r\n",
        "café \r\r7 up\rice tea\r",
        "0 café\n1 7 up\n2 ice tea\n",
        "1. café\n2. 7 up\n3. ice tea\n",
        "2:ice tea\n0:café\n1:7 up\n",
        'index,name\n0,café\n1,"7 up"\n2,ice tea\n',
        "background\ncafé\n7 up\nice tea\n",
        "0\tbackground\n1\tcafé\n2\t7 up\n3\tice tea\n",
    ],
)
def test_label_files_as_people_save_them(tmp_path, text):
    assert best_labels(tmp_path, text) == ["café", "7 up", "ice tea"]


@pytest.mark.parametrize(
    "text",
    [
        'index,mid,display_name\n0,/m/a,café\n1,/m/b,7 up\n2,/m/c,"tea, iced"\n',
        '"Label";"ID";\r\n"7 up";"1.0";\r\n;;\r\n"café";"0.0";\r\n"tea, iced";"2.0";\r\n',
        "Drinks\nname\tprice\ncafé\t3\n7 up\t2\ntea, iced\t2\n",
    ],
)
def test_label_tables(tmp_path, text):
    assert best_labels(tmp_path, text, "labels.csv") == ["café", "7 up", "tea, iced"]


def test_labels_keep_their_places(tmp_path):
    assert best_labels(tmp_path, "0 tea\n2 milk\n") == ["tea", "class 1", "milk"]
    assert best_labels(tmp_path, "tea\n\nmilk\n") == ["tea", "class 1", "milk"]
    assert best_labels(tmp_path, "1 euro\n2 euros\n5 euros\n") == ["1 euro", "2 euros", "5 euros"]
    for text in ("tea\nmilk\n", "drinks\ntea\nmilk\nwater\n", ""):
        with pytest.raises(InputError, match="wanted one line for each class"):
            best_labels(tmp_path, text)

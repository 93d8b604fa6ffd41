import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_format.sketch import Sketch
from PIL import Image
from tflite_writer import ModelWriter, Type

ORANGE = (255, 102, 0)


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


def test_a_seed_makes_random_numbers_repeatable(weldnn, tmp_path):
    sketch = Sketch()
    (tmp_path / "noise.onnx").write_bytes(sketch.output(sketch.RandomNormal(shape=[9])).data())
    first, again, other = (weldnn.json("run", "noise.onnx", "--seed", seed)["outputs"] for seed in (1, 1, 2))
    assert first == again != other
    assert weldnn.json("check", "noise.onnx")["agrees"]

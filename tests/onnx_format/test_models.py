"""Real models agree with ONNX Runtime."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import relative_error

import weldnn
from onnx_format.sketch import session


def _assert_agrees(path, images):
    model, judge = weldnn.load(path), session(str(path))
    for image in images:
        (actual,), (expected,) = model.run(image).values(), judge.run(None, {model.inputs[0].name: image})
        assert relative_error(actual, expected) <= 1e-4


@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_b0", "resnet18"])
def test_classifiers(shared, name):
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    _assert_agrees(shared / "models" / f"{name}.onnx", [image])


def test_text_detector_at_two_sizes(shared):
    pages = [Image.new("RGB", size, "white") for size in ((96, 64), (160, 32))]
    for page in pages:
        ImageDraw.Draw(page).text((6, 4), "Welded", "black", font_size=20)
    images = [np.float32(page).transpose(2, 0, 1)[None] / 127.5 - 1 for page in pages]
    _assert_agrees(shared / "models" / "ppocr_v4_det.onnx", images)


@pytest.mark.parametrize(("rate", "length"), [(16000, 576), (8000, 288)])
def test_voice_detector_with_its_branch_and_state(shared, backend, rate, length):
    path = str(shared / "models" / "silero_vad.onnx")
    model, judge = weldnn.load(path, backends=[backend]), session(path)
    state = np.zeros((2, 1, 128), np.float32)
    for audio in np.random.default_rng(0).standard_normal((3, 1, length), np.float32):
        feeds = {"input": audio / 4, "state": state, "sr": np.array(rate)}
        expected = judge.run(None, feeds)
        assert max(map(relative_error, model.run(feeds).values(), expected)) <= 1e-4
        state = expected[1]

"""Real models agree with ONNX Runtime."""

import numpy as np
import pytest
from support import relative_error

import weldnn
from onnx_format.sketch import session

_SHAPES = {
    "mobilenetv2_100": [(1, 3, 224, 224)],
    "efficientnet_b0": [(1, 3, 224, 224)],
    "resnet18": [(1, 3, 224, 224)],
    "ppocr_v4_det": [(1, 3, 64, 96), (2, 3, 128, 32)],
}


@pytest.mark.parametrize("name", _SHAPES)
def test_image_models(shared, name):
    path = str(shared / "models" / f"{name}.onnx")
    model, judge = weldnn.load(path), session(path)
    for shape in _SHAPES[name]:
        feeds = {model.inputs[0].name: np.random.default_rng(0).standard_normal(shape, np.float32)}
        (actual,), (expected,) = model.run(feeds).values(), judge.run(None, feeds)
        assert relative_error(actual, expected) <= 1e-4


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

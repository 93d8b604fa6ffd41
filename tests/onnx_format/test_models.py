"""Real models agree with ONNX Runtime."""

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw
from support import assert_near_a_peer, relative_error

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


def test_statically_quantised_classifier(shared):
    path = str(shared / "models" / "mobilenetv2_100_qdq.onnx")
    photo = np.float32(Image.open(shared / "samples" / "chelsea.png").convert("RGB").resize((224, 224))) / 255
    feeds = {
        "input": np.float32((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None]
    }
    (ours,) = weldnn.load(path).run(feeds).values()
    plain, fused = (
        judge.run(None, feeds)[0] for judge in (session(path), onnxruntime.InferenceSession(path))
    )
    assert_near_a_peer(ours, fused, plain)
    assert ours.argmax() in (281, 282, 285)


@pytest.mark.parametrize(("file", "tolerance"), [("model.onnx", 1e-4), ("model_quantized.onnx", 0.02)])
def test_sentence_encoder_at_two_sizes(file, tolerance):
    try:
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    model, judge = weldnn.load(path), session(path)
    sentences = np.array(
        [[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 7592, 2088, 102, 0, 0, 0, 0]]
    )
    for tokens in (sentences, sentences[1:, :4]):
        feeds = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": tokens * 0}
        assert relative_error(*model.run(feeds).values(), *judge.run(None, feeds)) <= tolerance

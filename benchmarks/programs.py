"""Programs from PyPI, each used as its own documentation says, for `applications.py` to run on two engines.

Each function sets a program up, and gives a function that runs it once. That returns answers, which must be
equal on both engines, and scores, which must be close.
"""

import importlib.util
import json
import subprocess
import tempfile
import wave
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = [
    "Harbour notice 4711",
    "The ferry leaves pier 3 at 08:45 every weekday.",
    "Tickets cost 12.50 and are sold on board.",
    "Bicycles travel free of charge.",
    "In fog or high wind the crossing may be cancelled,",
    "and a bus then runs by the coast road.",
    "Dogs must stay on the lower deck.",
    "Thank you",
]
RATE, CHUNK, CONTEXT = 16000, 512, 64


def rendered_page():
    page = Image.new("RGB", (960, 736), "white")
    for place, line in enumerate(LINES):
        ImageDraw.Draw(page).text((60, 60 + 76 * place), line, "black", ImageFont.load_default(32))
    return page


def page_tensor():
    """As the text detector takes it. On anything without text, its output is all but zero."""
    return np.asarray(rendered_page(), np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def shipped(package, file):
    return Path(importlib.util.find_spec(package).origin).parent / file


def downloaded(repository, *files):
    """A folder with these files of a repository on huggingface.co."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(repository, file)) for file in files]
    return paths[0].parents[files[0].count("/")]


def session_options(threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads, options.intra_op_num_threads = 1, threads
    return options


def read_page(chosen):
    """RapidOCR reads a rendered page."""
    from rapidocr_onnxruntime import RapidOCR

    reader, pixels = RapidOCR(intra_op_num_threads=chosen.threads), np.asarray(rendered_page())

    def read():
        found, _ = reader(pixels)
        return [(text, box) for box, text, _ in found], [score for _, _, score in found]

    return read


def speech(path):
    spoken = (
        path.read_bytes() if path else subprocess.check_output(["espeak-ng", "--stdout", ". ".join(LINES)])
    )
    with wave.open(BytesIO(spoken)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
        places = np.arange(0, len(samples), sound.getframerate() / RATE)
    return np.pad(np.interp(places, np.arange(len(samples)), samples), RATE).astype(np.float32)


def follow_stream(chosen):
    """silero-vad's model follows a stream, with the calls that its own wrapper makes."""
    import onnxruntime

    model, options = shipped("silero_vad", "data/silero_vad.onnx"), session_options(1)
    session = onnxruntime.InferenceSession(
        str(model), providers=["CPUExecutionProvider"], sess_options=options
    )
    samples = speech(chosen.speech)

    def follow():
        state, probabilities = np.zeros((2, 1, 128), np.float32), []
        for start in range(CONTEXT, len(samples) - CHUNK, CHUNK):
            chunk = samples[None, start - CONTEXT : start + CHUNK]
            found, state = session.run(
                None, {"input": chunk, "state": state, "sr": np.array(RATE, dtype="int64")}
            )
            probabilities.append(found.item())
        return [probability > 0.5 for probability in probabilities], probabilities

    return follow


def speak(chosen):
    """Piper speaks. The engines draw different noise, so the samples are compared with the noise at 0."""
    from piper import PiperVoice, SynthesisConfig

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(downloaded("rhasspy/piper-voices", file, f"{file}.json") / file)

    def samples(settings):
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(LINES[1], settings)])

    def say():
        plain, noisy = samples(SynthesisConfig(noise_scale=0, noise_w_scale=0)), samples(None)
        is_alike = 0.7 < len(noisy) / len(plain) < 1.4 and 0.5 < noisy.std() / plain.std() < 2
        return [len(plain), is_alike], plain

    return say


def with_true_phases(path):
    """Kokoro with PyTorch's atan2, for the judge. Rounding noise otherwise gives it pi or -pi at random."""
    import onnx

    model = onnx.load(path)
    nodes = model.graph.node
    greater = next(node for node in nodes if node.name == "/decoder/decoder/generator/Greater")
    place = next(place for place, node in enumerate(nodes) if greater.input[0] in node.output)
    # The first and the last of the 11 bins have no imaginary part.
    mask = np.float32([0, *[1] * 9, 0])[:, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(mask, "mask"))
    greater.op_type, nodes[place].output[0] = "GreaterOrEqual", "noisy"
    nodes.insert(place + 1, onnx.helper.make_node("Mul", ["noisy", "mask"], greater.input[:1]))
    return model.SerializeToString()


def speak_phonemes(chosen):
    """Kokoro speaks. Phases drift apart, so the scores are the loudness over time."""
    import onnxruntime

    repository, voice = "onnx-community/Kokoro-82M-v1.0-ONNX", "voices/af_heart.bin"
    folder = downloaded(repository, "onnx/model.onnx", "tokenizer.json")
    # A voice has a style for each length of text. With a made-up one, the sound is loud and chaotic.
    styles = np.fromfile(chosen.voice or downloaded(repository, voice) / voice, np.float32).reshape(
        -1, 1, 256
    )
    numbers = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    phonemes = subprocess.check_output(["espeak-ng", "-q", "--ipa", LINES[3]], text=True).strip()
    feed = {
        "input_ids": np.array([[0, *(numbers[each] for each in phonemes if each in numbers), 0]]),
        "style": styles[len(phonemes)],
        "speed": np.float32([1]),
    }
    path, is_judge = folder / "onnx/model.onnx", "weldnn" not in onnxruntime.InferenceSession.__module__
    session = onnxruntime.InferenceSession(
        with_true_phases(path) if is_judge else path, session_options(chosen.threads)
    )

    def say():
        (samples,) = session.run(None, feed)[0]
        return [len(samples)], [part.std() for part in np.array_split(samples, 10)]

    return say


def transcribe(chosen):
    """onnx-asr runs Whisper, with its key-value cache in `OrtValue`s."""
    import onnx_asr

    models = ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    folder = downloaded("Xenova/whisper-tiny", "config.json", "vocab.json", "added_tokens.json", *models)
    model = onnx_asr.load_model("whisper", folder, sess_options=session_options(chosen.threads))
    samples = speech(chosen.speech)[: 10 * RATE]
    return lambda: (model.recognize(samples, language="en").split(), [])


def embed(chosen):
    """Optimum embeds sentences, with PyTorch's tensors bound to the session and without."""
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import PreTrainedTokenizerFast

    folder = downloaded("Xenova/all-MiniLM-L6-v2", "config.json", "tokenizer.json", "onnx/model.onnx")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")
    tokens = tokenizer(LINES, padding=True, return_tensors="pt")
    settings = {
        "subfolder": "onnx",
        "file_name": "model.onnx",
        "session_options": session_options(chosen.threads),
    }
    models = [
        ORTModelForFeatureExtraction.from_pretrained(folder, use_io_binding=is_bound, **settings)
        for is_bound in (True, False)
    ]

    def run():
        states = np.array([model(**tokens).last_hidden_state.numpy() for model in models])
        return list(states.shape), states

    return run


def portrait():
    """A face from one of Ultralytics' sample photos, in OpenCV's order of colours."""
    return np.array(Image.open(shipped("ultralytics", "assets/zidane.jpg")).crop((820, 20, 1140, 340)))[
        ..., ::-1
    ].copy()


def find_faces(chosen):
    """NudeNet finds a face."""
    from nudenet import NudeDetector

    detector, photo = NudeDetector(), portrait()

    def find():
        found = detector.detect(photo)
        return [(each["class"], each["box"]) for each in found], [each["score"] for each in found]

    return find


def detect(chosen):
    """Ultralytics runs NudeNet's model, which is one of its own, and one that it has just exported."""
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        YOLO("yolo11n.yaml").save(f"{folder}/untrained.pt")
        untrained = YOLO(YOLO(f"{folder}/untrained.pt").export(format="onnx", imgsz=160), "detect")
        untrained.predict(photo := portrait(), verbose=False)
    trained = YOLO(shipped("nudenet", "320n.onnx"), "detect")

    def find():
        boxes = trained.predict(photo, imgsz=320, verbose=False)[0].boxes
        raw = np.asarray(untrained.predictor.model(torch.ones(1, 3, 160, 160))) / 160
        return boxes.cls.tolist(), [*boxes.conf, *boxes.xyxyn.flatten(), *raw.flat]

    return find


def read_table(chosen):
    """RapidTable turns a rendered table into HTML."""
    from rapid_table import RapidTable, RapidTableInput

    page = Image.new("RGB", (640, 280), "white")
    pen = ImageDraw.Draw(page)
    for row, cells in enumerate(
        ["Pier Leaves Fare", "North 08:45 12.50", "South 09:15 14.00", "East 10:30 9.75"]
    ):
        for column, cell in enumerate(cells.split()):
            left, top = 20 + 200 * column, 20 + 60 * row
            pen.rectangle((left, top, left + 200, top + 60), outline="black")
            pen.text((left + 20, top + 14), cell, "black", ImageFont.load_default(28))
    reader = RapidTable(RapidTableInput(model_path=shipped("rapid_table", "models/slanet-plus.onnx")))

    def read():
        table = reader(np.asarray(page))
        return table.pred_html.split("<td>"), table.cell_bboxes / page.width

    return read


# Each program, and how far its scores may be from its own engine's, as a share of the largest.
PROGRAMS = {
    "rapidocr": (read_page, 1e-3),
    "silero-vad": (follow_stream, 1e-3),
    "piper": (speak, 1e-3),
    "kokoro": (speak_phonemes, 0.05),
    "onnx-asr": (transcribe, 0),
    "optimum": (embed, 1e-4),
    "nudenet": (find_faces, 1e-4),
    "ultralytics": (detect, 1e-4),
    "rapid-table": (read_table, 1e-4),
}

"""Runs two programs from PyPI, unchanged, on ONNX Runtime and on weldnn, and compares answers and times.

    pip install rapidocr-onnxruntime && pip install --no-deps silero-vad
    python benchmarks/applications.py [ocr] [vad] [--threads 1] [--speech FILE.wav]

`ocr` has RapidOCR read a rendered page. `vad` feeds silero-vad's model a stream, 32 ms at a time, with the
calls that its own wrapper makes (the wrapper needs PyTorch). Without --speech, a 16-bit mono file, espeak-ng
speaks the stream. The one difference between the two runs is `weldnn.compat.install()`. Each has a process,
and they take turns.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import subprocess
import sys
import time
import wave
from concurrent.futures import ProcessPoolExecutor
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


def read_page(chosen):
    """A function that gives the text of each line, and its box and score."""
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
    """A function that gives whether each chunk is speech, and the probability of that."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    model = Path(importlib.util.find_spec("silero_vad").origin).with_name("data") / "silero_vad.onnx"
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


PROGRAMS = {"ocr": read_page, "vad": follow_stream}


def start(name, on_weldnn, chosen):
    global program
    began = time.perf_counter()
    if on_weldnn:
        import weldnn.compat

        weldnn.compat.install()
    program = PROGRAMS[name](chosen)
    return *program(), time.perf_counter() - began


def take_turn():
    began = time.perf_counter()
    program()
    seconds = time.perf_counter() - began
    # Idle threads spin for a while.
    time.sleep(0.2)
    return seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--threads", type=int, default=1, help="for ocr; silero-vad always asks for one")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--speech", type=Path)
    chosen = parser.parse_args()
    spawn, all_agree = multiprocessing.get_context("spawn"), True
    for name in chosen.programs:
        with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
            expected, expected_scores, their_start = theirs.submit(start, name, False, chosen).result()
            answers, scores, our_start = ours.submit(start, name, True, chosen).result()
            turns = [
                [side.submit(take_turn).result() for side in (theirs, ours)] for _ in range(chosen.turns)
            ]
        their_time, our_time = map(statistics.median, zip(*turns))
        gap = np.abs(np.subtract(scores, expected_scores)).max() if answers == expected else np.inf
        all_agree &= gap < 1e-3
        print(
            f"{name}: {len(expected)} answers, {'the same' if answers == expected else 'DIFFERENT'};"
            f" scores within {gap:.1g}"
        )
        print(f"  to the first answer: ONNX Runtime {their_start:.2f} s, weldnn {our_start:.2f} s")
        print(
            f"  warm: ONNX Runtime {their_time * 1e3:.1f} ms, weldnn {our_time * 1e3:.1f} ms,"
            f" {their_time / our_time:.2f}x"
        )
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()

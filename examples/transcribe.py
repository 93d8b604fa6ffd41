"""Writes down the English speech in a WAV file, with whisper-tiny.

    python examples/transcribe.py SPEECH.wav

The file must have 16-bit samples. It needs the extra `examples`. The first run downloads 150 MB from
huggingface.co.
"""

import argparse
import wave

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import weldnn

REPOSITORY = "Xenova/whisper-tiny"
RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 80
# Whisper hears 30 seconds at a time, and says at most this many tokens about them.
CLIP, MOST_TOKENS = 30 * RATE, 224
# Start a transcript, in English, without translating and without timestamps. Text tokens lie below the end.
PROMPT, END = [50258, 50259, 50359, 50363], 50257


def read_wav(path):
    """The file's samples in one channel at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} has {8 * file.getsampwidth()}-bit samples, not 16-bit ones")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
        count = len(frames) * RATE // file.getframerate()
    if not count:
        return np.zeros(0)
    return np.fft.irfft(np.fft.rfft(frames.mean(axis=1) / 32768), count) * count / len(frames)


def mel_filters():
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz and then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def log_mel_spectrogram(samples):
    """The encoder's input for the first 30 seconds."""
    padded = np.pad(np.pad(samples, (0, CLIP))[:CLIP], WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:CLIP:HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters() @ power.T, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)[None]


def decode(decoder, encoded):
    """The likeliest token at each step. The decoder keeps its keys and values between the steps."""
    decoder.reset()
    text = []
    while len(text) < MOST_TOKENS:
        inputs = {"input_ids": [text[-1:] or PROMPT], "use_cache_branch": [bool(text)]}
        logits = decoder.run(inputs | {"encoder_hidden_states": encoded})["logits"][0, -1]
        if (token := int(logits[: END + 1].argmax())) == END:
            break
        text.append(token)
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wav")
    samples = read_wav(parser.parse_args().wav)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    # Naming the outputs leaves out the maps of attention weights that these files also give.
    encoder = weldnn.load(f"hf://{REPOSITORY}/onnx/encoder_model.onnx", outputs=["last_hidden_state"])
    decoder = weldnn.load(
        f"hf://{REPOSITORY}/onnx/decoder_model_merged.onnx",
        outputs=["logits"],
        feedback={"present.*": "past_key_values.*"},
    )
    for start in range(0, len(samples), CLIP):
        encoded = encoder.run(log_mel_spectrogram(samples[start : start + CLIP]))["last_hidden_state"]
        print(tokenizer.decode(decode(decoder, encoded)).strip())


if __name__ == "__main__":
    main()

"""The examples that chat and transcribe."""

import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from support import assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIG = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
}


class RandomWeights(dict):
    def __missing__(self, name):
        rows = 8 if "k_proj" in name or "v_proj" in name else 16
        shape = (16,) if "norm" in name else (rows, 16)
        return self.setdefault(name, np.random.default_rng(len(self)).standard_normal(shape, np.float32) / 2)


def last_logits(weights, tokens):
    """One layer of a Llama, with its rotations as complex numbers."""
    own = {name.split(".")[-2]: array.T for name, array in weights.items()}
    turns = np.exp(1j * np.outer(np.arange(len(tokens)), [1, 0.1]))[:, None]

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * own[name]

    x = own["embed_tokens"].T[tokens]
    q, k, v = ((norm(x, "input_layernorm") @ own[f"{each}_proj"]).reshape(len(x), -1, 4) for each in "qkv")
    q, k = ((each[..., :2] + 1j * each[..., 2:]) * turns for each in (q, k))
    shares = np.exp(np.sum(q[-1] * k.repeat(2, 1).conj(), -1, keepdims=True).real / 2)
    x = x[-1] + (np.sum(shares * v.repeat(2, 1), 0) / shares.sum(0)).ravel() @ own["o_proj"]
    gate, up = (norm(x, "post_attention_layernorm") @ own[f"{each}_proj"] for each in ("gate", "up"))
    return norm(x + gate / (1 + np.exp(-gate)) * up @ own["down_proj"], "norm") @ own["embed_tokens"]


def test_the_chat_remembers_its_earlier_turns():
    chat, weights, history = runpy.run_path(str(EXAMPLES / "chat.py")), RandomWeights(), []
    model, random = (
        chat["llama"](CONFIG, weights).compile(feedback=chat["FEEDBACK"]),
        np.random.default_rng(0),
    )
    answer = list(chat["reply"](model, history, [5, 9, 3], random))
    assert history[:3] == [5, 9, 3] and history[3:] == answer[: len(history) - 3]
    inputs = {"input_ids": [[7, 1]], "attention_mask": np.ones((1, len(history) + 2), np.int64)}
    assert_close(model.run(inputs)["logits"][0, -1], np.float32(last_logits(weights, [*history, 7, 1])), 1e-4)


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes(np.int16(samples * 32767).repeat(2).tobytes())
    return str(path)


def test_a_tone_lands_in_its_mel_band(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "transcribe.py"))
    samples = example["read_wav"](write_wav(tmp_path / "a.wav", np.sin(np.arange(44100) / 44.1 * 2 * np.pi)))
    assert_close(samples, np.sin(np.arange(16000) / 16 * 2 * np.pi), 1e-3)
    features = example["log_mel_spectrogram"](samples)
    # 1 kHz is 15 of the 45.2 mels, which 81 steps divide. The first band peaks after one step.
    assert features.shape == (1, 80, 3000) and features[0, :, 50].argmax() == 26


@pytest.mark.slow
def test_whisper_says_what_it_always_says_to_silence(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["transcribe.py", write_wav(tmp_path / "a.wav", np.zeros(44100))])
    try:
        runpy.run_path(str(EXAMPLES / "transcribe.py"), run_name="__main__")
    except LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    assert capsys.readouterr().out == "you\n"

"""Ranks sentences by their closeness to the first, with the sentence encoder all-MiniLM-L6-v2.

    python examples/embed.py ["a question" "a sentence" ...]

It needs the extra `examples`. The first run downloads 90 MB from huggingface.co.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import weldnn

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MODEL = f"hf://{REPOSITORY}/onnx/model.onnx"
SENTENCES = [
    "How do I make good coffee?",
    "The train leaves at noon.",
    "Grind the beans just before you brew an espresso.",
    "A cat sleeps for most of the day.",
]


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(256), Padding()
    return tokenizer.compile()


def embed(model, tokenizer, texts):
    """A unit vector for each text. Every batch size and length runs on the same compiled code."""
    encoded = tokenizer.encode_batch(list(texts))
    tokens = np.array([text.ids for text in encoded], np.int64)
    mask = np.array([text.attention_mask for text in encoded], np.int64)
    outputs = model.run(
        {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    )
    sums = (outputs["last_hidden_state"] * mask[..., None].astype(np.float32)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    sentences = sys.argv[1:] or SENTENCES
    vectors = embed(weldnn.load(MODEL), load_tokenizer(), sentences)
    for similarity, sentence in sorted(zip(vectors @ vectors[0], sentences), reverse=True):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()

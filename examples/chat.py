"""Chats with SmolLM2-135M-Instruct, which keeps its keys and values as state from token to token.

    python examples/chat.py [MODEL.onnx]

It needs the extra `examples`. Without a file, the first run downloads 270 MB of weights from huggingface.co,
and `weldnn.Network` puts the model together. docs/language-models.md tells how to make a faster 4-bit file.
"""

import json
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy the bfloat16 that the weights are stored in
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import weldnn

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEEDBACK = {"present.*": "past_key_values.*"}
SYSTEM = "<|im_start|>system\nYou are a helpful assistant."
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END, CONTEXT, LONGEST_REPLY, TEMPERATURE = 2, 8192, 256, 0.3


def llama(config, weights):
    """A decoder with the inputs and outputs of an exported file. It gives only the last token's logits."""
    net, heads, shared = weldnn.Network(), config["num_attention_heads"], config["num_key_value_heads"]
    size = config["hidden_size"] // heads
    tokens, mask = (
        net.input("input_ids", (1, "new"), "int64"),
        net.input("attention_mask", (1, "all"), "int64"),
    )

    def dense(x, name):
        return net.fully_connected(x, weights[f"model.{name}.weight"])

    def norm(x, name):
        return net.rms_norm(x, weights[f"model.{name}.weight"], epsilon=config["rms_norm_eps"])

    def in_heads(x, count):
        return net.transpose(net.reshape(x, (1, "new", count, size)), (0, 2, 1, 3))

    def rotated(x):
        first, second = net.split(x, 2, axis=3)
        return net.concat([first * cos - second * sin, second * cos + first * sin], axis=3)

    def with_past(x, name):
        x = net.concat([net.input(f"past_key_values.{name}", (1, shared, "past", size)), x], axis=2)
        net.output(f"present.{name}", x)
        x = net.tile(net.expand_dims(x, 2), (1, 1, heads // shared, 1, 1))
        return net.reshape(x, (1, heads, -1, size))

    places = net.cast(net.cumulative_sum(mask, axis=1), "float32") - 1
    new_places = net.reshape(net.slice(places, (0, mask.shape[1] - tokens.shape[1]), (1, "new")), ("new", 1))
    angles = new_places * config["rope_theta"] ** -np.arange(0, 1, 2 / size)
    cos, sin, bias = (
        net.cos(angles),
        net.sin(angles),
        net.where(net.less_equal(places, new_places), 0.0, -np.inf),
    )
    x = net.gather(net.constant(weights["model.embed_tokens.weight"]), tokens)
    for number in range(config["num_hidden_layers"]):
        layer = f"layers.{number}"
        y = norm(x, f"{layer}.input_layernorm")
        queries = rotated(in_heads(dense(y, f"{layer}.self_attn.q_proj"), heads))
        keys = with_past(rotated(in_heads(dense(y, f"{layer}.self_attn.k_proj"), shared)), f"{number}.key")
        values = with_past(in_heads(dense(y, f"{layer}.self_attn.v_proj"), shared), f"{number}.value")
        y = net.softmax(queries @ net.transpose(keys, (0, 1, 3, 2)) * size**-0.5 + bias) @ values
        x += dense(net.reshape(net.transpose(y, (0, 2, 1, 3)), x.shape), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = net.silu(dense(y, f"{layer}.mlp.gate_proj")) * dense(y, f"{layer}.mlp.up_proj")
        x += dense(y, f"{layer}.mlp.down_proj")
    last = net.slice(x, (0, x.shape[1] - 1, 0), (1, 1, x.shape[2]))
    net.output("logits", dense(norm(last, "norm"), "embed_tokens"))
    return net


def reply(model, history, prompt, random):
    """Samples an answer. `history` has the tokens that the model has taken, and grows with them."""
    for _ in range(LONGEST_REPLY):
        history += prompt
        if len(history) > CONTEXT:
            raise SystemExit(f"the conversation is over the model's {CONTEXT} tokens")
        inputs = {"input_ids": [prompt], "attention_mask": np.ones((1, len(history)), np.int64)}
        logits = model.run(inputs)["logits"][0, -1]
        # The largest logit after Gumbel noise is a draw from the softmax.
        prompt = [int(np.argmax(logits / TEMPERATURE + random.gumbel(size=logits.shape)))]
        if prompt == [END]:
            return
        yield prompt[0]


def load_model():
    if len(sys.argv) > 1:
        return weldnn.load(sys.argv[1], feedback=FEEDBACK)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return llama(config, {name: np.float32(each) for name, each in weights.items()}).compile(
        feedback=FEEDBACK
    )


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    model, history, random = load_model(), [], np.random.default_rng()
    print("> ", end="", flush=True)
    for line in sys.stdin:
        prompt = tokenizer.encode(("" if history else SYSTEM) + TURN.format(line.strip())).ids
        answer, shown = [], ""
        for token in reply(model, history, list(prompt), random):
            answer.append(token)
            # A character may take several tokens, and is the replacement character until it is whole.
            text = tokenizer.decode(answer).rstrip("\ufffd")
            print(text[len(shown) :], end="", flush=True)
            shown = text
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main()

"""Runs two models with free dimensions at 40 sizes, each for the first time, beside ONNX Runtime.

    python benchmarks/shapes.py [--only ppocr minilm] [--threads 1] [--more 460]
    python benchmarks/shapes.py --stalls [--only smollm2 wav2vec2] [--threads 1] [--models DIR]

Each engine loads the model in a new process and then runs every size once. With --more, weldnn goes on
through that many further sizes, and its peak memory and its cache are shown before and after.

--stalls asks of decoders and audio models whether any new size takes over twice as long as a repeat.
stalls.py says where their files come from.
"""

import argparse
import itertools
import sys
import time

import numpy as np
import stalls
from applications import in_new_process
from programs import page_tensor
from suite import add_models_option, model_path

import weldnn
from weldnn.module import cache
from weldnn.runtime import platform

COMPARED = 40


def pages(random):
    page = page_tensor()
    for height, width in random.permutation([(h, w) for h in range(32, 737, 32) for w in range(32, 737, 32)]):
        yield {"x": np.ascontiguousarray(page[:, :, :height, :width])}


def sentences(random):
    for batch, length in random.permutation([(b, n) for b in range(1, 5) for n in range(4, 131)]):
        tokens = random.integers(1000, 30000, (batch, length))
        yield {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }


MODELS = {"ppocr_v4_det.onnx": pages, "minilm_l6.onnx": sentences}


def on_weldnn(path, threads):
    model = weldnn.load(path, threads=threads)
    return lambda feed: next(iter(model.run(feed).values()))


def on_onnxruntime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def holdings():
    return f"{platform.peak_memory() / 2**20:.0f} MB at peak and {cache.info().entries} cache entries"


def measure(engine, name, path, threads, more):
    """The seconds of all the compared runs, their results, and what the process holds then and at the end."""
    run, feeds, seconds, results = engine(path, threads), MODELS[name](np.random.default_rng(0)), 0.0, []
    for feed in itertools.islice(feeds, COMPARED):
        began = time.perf_counter()
        result = run(feed)
        seconds += time.perf_counter() - began
        results.append(result.flat[::7])
    before = holdings()
    for feed in itertools.islice(feeds, more):
        run(feed)
    return seconds, np.concatenate(results), before, holdings()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_models_option(parser)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of models' names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--more", type=int, default=0)
    parser.add_argument("--stalls", action="store_true")
    chosen = parser.parse_args()
    if chosen.stalls:
        sys.exit(not stalls.report(chosen.models, chosen.only, chosen.threads))
    holds = True
    for name in (name for name in MODELS if any(word in name for word in chosen.only)):
        path = model_path(chosen.models, name)
        # Compiling here leaves the measured process with the memory of a warm start.
        weldnn.load(path, threads=chosen.threads).close()
        theirs, expected, _, _ = in_new_process(measure, on_onnxruntime, name, path, chosen.threads, 0)
        ours, actual, before, after = in_new_process(
            measure, on_weldnn, name, path, chosen.threads, chosen.more
        )
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        print(
            f"{name}: ONNX Runtime {theirs:.2f} s, weldnn {ours:.2f} s, {theirs / ours:.2f}x;"
            f" relative error {error:.1g}"
        )
        print(
            f"  after {COMPARED} sizes: {before}"
            + f"; after {COMPARED + chosen.more}: {after}" * bool(chosen.more)
        )
        holds &= ours <= theirs and error <= 1e-4
    sys.exit(not holds)


if __name__ == "__main__":
    main()

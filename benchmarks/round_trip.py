"""Exports models and the builder's random networks, and checks each file. It times nothing.

    python benchmarks/round_trip.py models ../shared/models/*.tflite ../shared/models/*.onnx
    python benchmarks/round_trip.py layers --seeds 0:5

A file must pass `onnx.checker` and agree on ONNX Runtime. Loaded again, it must have the kernels of its
source and, if it is quantised, give the same bits. The exit status is 1 if any does not.
"""

import argparse
import collections
import itertools
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import weldnn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from layers.generators import LAYERS
from layers.networks import NETWORKS
from layers.trial import Trial
from round_trip import assert_standard, kernels, peer_session, run_peer
from support import QUANTIZED_CAP, largest_step, random_array, relative_error

FAMILIES = LAYERS | NETWORKS
# The largest relative L2 error of a float model, by the type that it stores.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
FREE_SIZE = 64


def result_faults(expected, actual, is_quantised, tolerance):
    for name, wanted in expected.items():
        if (actual[name].shape, actual[name].dtype) != (wanted.shape, wanted.dtype):
            yield f"{name} has another shape or type"
        elif is_quantised and not np.array_equal(actual[name], wanted):
            yield f"{name} has other bits in {np.mean(actual[name] != wanted):.2%} of its elements"
        elif not (error := relative_error(actual[name], wanted)) <= tolerance:
            yield f"{name} differs by {error:.2g}"


def peer_faults(path, feed, expected, is_quantised, tolerance):
    """Rounding differences grow through a quantised model, so either set of kernels will do."""
    try:
        runs = [run_peer(peer_session(path, optimised), feed) for optimised in (False, True)]
    except Exception as error:
        yield f"ONNX Runtime fails: {str(error)[:200]}"
        return
    for name, wanted in expected.items():
        results = [run[name] for run in runs]
        if any(result.shape != wanted.shape for result in results):
            yield f"{name} has another shape on ONNX Runtime"
        elif wanted.dtype.kind not in "iu" or largest_step(results[0], wanted) > 1:
            # The optimiser may round activations beside quantised weights, so floats go by the plain run.
            error = min(relative_error(result, wanted) for result in results[: 2 if is_quantised else 1])
            if not error <= (QUANTIZED_CAP if is_quantised else tolerance):
                spread = relative_error(*results)
                yield f"{name} differs by {error:.2g} on ONNX Runtime, which is {spread:.2g} from itself"


def kernel_faults(source, again):
    before, after = (collections.Counter(kernels(model)) for model in (source, again))
    if after - before:
        yield f"the kernels {[*(before - after).elements()][:4]} became {[*(after - before).elements()][:4]}"


def image_input(path, shape, dtype):
    """A photo, over the range of an integer type or from -1 to 1. On noise, many models' results are ties."""
    is_last = shape[3] == 3
    height, width = shape[1:3] if is_last else shape[2:]
    pixels = np.asarray(Image.open(path).convert("RGB").resize((width, height))) / 255
    low, high = (-1, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.broadcast_to(
        low + (high - low) * (pixels if is_last else pixels.transpose(2, 0, 1)), shape
    ).astype(dtype)


def check_model(model, path, arguments):
    weldnn.export(model, path)
    assert_standard(path)
    source, generator, feed = weldnn.load(model, arguments.backend), np.random.default_rng(0), {}
    for info in source.inputs:
        shape = [
            size if isinstance(size, int) else FREE_SIZE if axis else 1
            for axis, size in enumerate(info.shape)
        ]
        if not all(isinstance(size, int) for size in info.shape):
            shape = arguments.shapes.get(info.name, shape)
        is_index = info.dtype.kind != "f" and info.dtype.itemsize != 1 and not info.quantization
        feed[info.name] = (
            np.ones(shape, info.dtype) if is_index else random_array(generator, shape, info.dtype)
        )
        if arguments.image and len(shape) == 4 and 3 in (shape[1], shape[3]):
            feed[info.name] = image_input(arguments.image, shape, info.dtype)
    is_quantised, is_tflite = (
        b"quantizeLinear" in path.read_bytes().replace(b"Q", b"q"),
        model.suffix == ".tflite",
    )
    tolerance = TOLERANCES["float16" if "f16" in model.name or "fp16" in model.name else "float32"]
    # weldnn compiles a TFLite file for the sizes that it declares, so the ONNX file gets those too.
    shapes = {name: array.shape for name, array in feed.items()} if is_tflite else None
    again = weldnn.load(path, arguments.backend, shapes=shapes)
    expected = source.run(feed)
    yield from result_faults(expected, again.run(feed), is_quantised, tolerance)
    judge = expected if is_tflite else run_peer(peer_session(model), feed)
    yield from peer_faults(path, feed, judge, is_quantised, tolerance)
    if arguments.backend != "reference":
        yield from kernel_faults(source, again)


def check_layers(family, dtype, seed, path, arguments):
    trial = Trial(random.Random(f"{family} {dtype} {seed}"), dtype)
    FAMILIES[family](trial)
    feeds = [feed for feed, _ in trial.expectations if all(array.size for array in feed.values())]
    weldnn.export(trial.fused, path)
    assert_standard(path)
    source, again = trial.fused.compile(arguments.backend), weldnn.load(path, arguments.backend)
    for feed in feeds:
        expected, limits = source.run(feed), (trial.is_quantised, TOLERANCES.get(dtype, 0))
        yield from result_faults(expected, again.run(feed), *limits)
        # ONNX Runtime has no kernels for bfloat16.
        if dtype != "bfloat16":
            yield from peer_faults(path, feed, expected, *limits)
    if arguments.backend != "reference":
        yield from kernel_faults(source, again)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["models", "layers"])
    parser.add_argument("names", nargs="*", help="model files, or families of layers")
    parser.add_argument("--seeds", default="0:1", metavar="START:STOP")
    parser.add_argument("--dtypes", default="float32,int8,uint8,int16,float16")
    parser.add_argument(
        "--backend", default="cpu", help="reference is quicker, and has no kernels to compare"
    )
    parser.add_argument(
        "--image", type=Path, help="a photo for the inputs that are images, in place of noise"
    )
    parser.add_argument(
        "--shape", action="append", default=[], metavar="INPUT=1x512", help="for an input with free sizes"
    )
    arguments = parser.parse_args()
    named = (text.rpartition("=") for text in arguments.shape)
    arguments.shapes = {name: list(map(int, sizes.split("x"))) for name, _, sizes in named}
    if arguments.what == "models":
        cases = [(check_model, Path(name)) for name in arguments.names]
    else:
        seeds = range(*map(int, arguments.seeds.split(":")))
        choices = itertools.product(seeds, arguments.names or FAMILIES, arguments.dtypes.split(","))
        cases = [(check_layers, family, dtype, seed) for seed, family, dtype in choices]
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for check, *case in cases:
            try:
                found = list(dict.fromkeys(check(*case, Path(folder, "model.onnx"), arguments)))
                verdict = "wrong" if found else "right"
            except weldnn.UnsupportedModelError as error:
                verdict, found = "refused", [str(error)]
            except Exception as error:
                verdict, found = "wrong", [repr(error)[:300]]
            counts[verdict] += 1
            if found or arguments.what == "models":
                print(*case, verdict, "; ".join(found), flush=True)
    print(dict(counts))
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())

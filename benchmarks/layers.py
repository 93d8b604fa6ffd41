"""Times single depthwise and direct convolutions beside LiteRT's default (XNNPACK) kernels, on one thread.

    python benchmarks/layers.py [--backend cpu] [--dtypes int8 float32] [--kinds depthwise direct]

Both engines load the same one-layer .tflite file. A time is the median of whole Python calls, arrays in and
out, and the engines take turns in short rounds so that a change in the machine's speed reaches both.
"""

import argparse
import dataclasses
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import weldnn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import largest_step, random_array, relative_error
from tflite_writer import RELU6, SAME, ModelWriter, Type, litert

# Height, width, input channels, output channels, kernel size, stride, dilation.
SHAPES = {
    "depthwise": [
        (112, 112, 32, 32, 3, 1, 1),
        (112, 112, 96, 96, 3, 2, 1),
        (56, 56, 144, 144, 3, 1, 1),
        (14, 14, 384, 384, 3, 1, 1),
        (7, 7, 960, 960, 3, 1, 1),
        (56, 56, 72, 72, 5, 2, 1),
        (14, 14, 672, 672, 5, 1, 1),
        (28, 28, 96, 96, 7, 1, 1),
        (33, 33, 240, 240, 3, 1, 2),
        (37, 53, 19, 19, 3, 1, 1),
        (23, 17, 131, 131, 5, 1, 1),
        (75, 75, 8, 8, 3, 2, 1),
        (40, 40, 24, 48, 3, 1, 1),
    ],
    "direct": [
        (224, 224, 3, 32, 3, 2, 1),
        (224, 224, 3, 64, 7, 2, 1),
        (56, 56, 64, 64, 3, 1, 1),
        (28, 28, 128, 256, 3, 2, 1),
        (7, 7, 512, 512, 3, 1, 1),
        (112, 112, 16, 96, 1, 1, 1),
        (56, 56, 144, 24, 1, 1, 1),
        (7, 7, 320, 1280, 1, 1, 1),
        (33, 33, 48, 48, 3, 1, 2),
        (37, 53, 19, 21, 3, 1, 1),
        (23, 17, 131, 67, 1, 1, 1),
        (45, 45, 5, 7, 5, 1, 1),
        (64, 64, 32, 1, 3, 1, 1),
    ],
}
ROUNDS, SECONDS_A_ROUND = 6, 0.01


def one_layer(kind, dtype, shape, random):
    """A file and an input for it. uint8 weights have one scale and a zero point, int8 a scale a channel."""
    height, width, depth, outputs, size, stride, dilation = shape
    axis = 3 if kind == "depthwise" else 0
    weights = random_array(random, (1, size, size, outputs) if axis else (outputs, size, size, depth), dtype)
    spread = math.sqrt(outputs / weights.size)
    writer = ModelWriter()
    if dtype == "float32":
        edge = Type()
        operands = [weights * np.float32(spread), random_array(random, outputs)]
    else:
        offset = 128 * (dtype == "uint8")
        edge = Type(dtype, 0.025, offset - 20)
        scales = random.uniform(0.5, 1, 1 if offset else outputs).astype(np.float32) * np.float32(spread / 74)
        operands = [
            writer.constant(np.maximum(weights, 0 if offset else -127), scales, offset and 131, axis),
            writer.constant(random.integers(-999, 999, outputs, np.int32), scales * np.float32(edge.scale)),
        ]
    options = {
        "stride_h": stride,
        "stride_w": stride,
        "dilation_h_factor": dilation,
        "dilation_w_factor": dilation,
    }
    options |= {"depth_multiplier": outputs // depth} if axis else {}
    x = writer.input((1, height, width, depth), edge)
    name = "DEPTHWISE_CONV_2D" if axis else "CONV_2D"
    # XNNPACK takes a layer only if the file declares the shape of its result.
    result = dataclasses.replace(edge, shape=(1, -(-height // stride), -(-width // stride), outputs))
    writer.output(
        writer.add(name, [x, *operands], result, padding=SAME, fused_activation_function=RELU6, **options)
    )
    return writer.to_bytes(), random_array(random, (1, height, width, depth), dtype)


def median_seconds(calls):
    samples = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples):
            call()
            end = time.perf_counter() + SECONDS_A_ROUND
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def compare(data, image, backend):
    """weldnn's seconds, LiteRT's seconds and weldnn's schedules, once the results agree."""
    model, peer = weldnn.load(data, backends=[backend], threads=1), litert(data)
    given, taken = peer.get_input_details()[0]["index"], peer.get_output_details()[0]["index"]
    if not any(node["op_name"] == "DELEGATE" for node in peer._get_ops_details()):
        sys.exit("LiteRT did not give the layer to XNNPACK, so the comparison would not be fair")

    def run_peer():
        peer.set_tensor(given, image)
        peer.invoke()
        return peer.get_tensor(taken)

    (ours,), theirs = model.run(image).values(), run_peer()
    if relative_error(ours, theirs) > 1e-4 if image.dtype.kind == "f" else largest_step(ours, theirs) > 1:
        sys.exit("the results differ")
    return *median_seconds([lambda: model.run(image), run_peer]), [kernel.schedule for kernel in model.plan]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="cpu")
    parser.add_argument(
        "--dtypes", nargs="+", choices=["int8", "uint8", "float32"], default=["int8", "float32"]
    )
    parser.add_argument("--kinds", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    chosen = parser.parse_args()
    random, summary = np.random.default_rng(0), []
    for kind in chosen.kinds:
        for dtype in chosen.dtypes:
            print(f"\n{kind + ' ' + dtype:42} weldnn us  LiteRT us  speed-up  schedule")
            ratios = {}
            for shape in SHAPES[kind]:
                ours, theirs, schedules = compare(*one_layer(kind, dtype, shape, random), chosen.backend)
                label = "{0}x{1}x{2} to {3}, {4}x{4}, stride {5}".format(*shape) + ", dilated" * (
                    shape[6] > 1
                )
                ratios[label] = theirs / ours
                print(
                    f"{label:42} {ours * 1e6:9.1f}  {theirs * 1e6:9.1f}  {theirs / ours:7.2f}x ", *schedules
                )
            mean, median = statistics.geometric_mean(ratios.values()), statistics.median(ratios.values())
            worst = min(ratios, key=ratios.get)
            summary.append(
                f"{kind} {dtype}: geometric mean {mean:.2f}x, median {median:.2f}x,"
                f" worst {ratios[worst]:.2f}x ({worst})"
            )
    print("", *summary, sep="\n")


if __name__ == "__main__":
    main()

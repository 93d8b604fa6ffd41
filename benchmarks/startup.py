"""Times a new process from its start to its first result, with an empty cache and with a filled one.

    python benchmarks/startup.py [MODEL ...] [--repeats 7]

The yardstick is `python -c "import numpy, llvmlite.binding"`. Times are medians, but for the cold one.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from suite import add_models_option, model_path

YARDSTICK = "import numpy, llvmlite.binding"
FIRST_RESULT = """
import sys, numpy, weldnn, weldnn.runtime.platform
model = weldnn.load(sys.argv[1])
inputs = {}
for info in model.inputs:
    shape = [size if type(size) is int else 32 if axis else 1 for axis, size in enumerate(info.shape)]
    inputs[info.name] = numpy.ones(shape, info.dtype)
model.run(inputs)
print(weldnn.runtime.platform.peak_memory())
"""


def timed(code, *arguments):
    """The seconds that a new process takes, and what it prints."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - began, done.stdout


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["mobilenet_v2_224_int8.tflite", "mobilenetv2_100.onnx"])
    parser.add_argument("--repeats", type=int, default=7)
    add_models_option(parser)
    chosen = parser.parse_args()
    print("| model | yardstick | cold | warm | warm peak memory |\n|---|--:|--:|--:|--:|")
    for name in chosen.names:
        path = model_path(chosen.models, name)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["WELDNN_CACHE_DIR"] = cache
            cold, _ = timed(FIRST_RESULT, path)
            turns = [(timed(YARDSTICK)[0], *timed(FIRST_RESULT, path)) for _ in range(chosen.repeats)]
        yardsticks, warm_starts, peaks = zip(*turns)
        yardstick, warm = statistics.median(yardsticks), statistics.median(warm_starts)
        print(
            f"| {path.stem} | {yardstick:.3f} s | {cold:.2f} s ({cold / yardstick:.1f}x)"
            f" | {warm:.3f} s ({warm / yardstick:.2f}x) | {max(map(int, peaks)) / 2**20:.0f} MB |"
        )


if __name__ == "__main__":
    main()

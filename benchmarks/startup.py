"""Times a new process from `import weldnn` to its first result, with an empty cache and with a filled one.

    python benchmarks/startup.py [MODEL ...] [--beside COMMIT] [--repeats 3]

With no names it takes every model in the folder. `--beside` runs that commit's source in turn with this one,
and gives this one's time as a share of it. Times are medians, with Python's bytecode already compiled, as
pip leaves it. Starting Python, importing NumPy and exiting come on top; the last line gives their time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from suite import add_models_option, model_path

ROOT = Path(__file__).parents[1]
FIRST_RESULT = """
import sys, time, numpy
began = time.perf_counter()
import weldnn
model = weldnn.load(sys.argv[1])
inputs = {}
for info in model.inputs:
    shape = [size if type(size) is int else 32 if axis else 1 for axis, size in enumerate(info.shape)]
    inputs[info.name] = numpy.ones(shape, info.dtype)
if "sr" in inputs:
    inputs["sr"] *= 16000
    inputs |= {"input": numpy.ones((1, 512), "f"), "state": numpy.ones((2, 1, 128), "f")}
model.run(inputs)
print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
model.close()
"""


def first_result(environment, path):
    """The seconds, and the peak memory in kilobytes."""
    printed = subprocess.check_output([sys.executable, "-c", FIRST_RESULT, path], env=environment)
    return tuple(map(float, printed.split()))


def starts(environment, path):
    """The cold start's seconds and peak kilobytes, then the warm one's."""
    with tempfile.TemporaryDirectory() as cache:
        environment = environment | {"WELDNN_CACHE_DIR": "", "XDG_CACHE_HOME": cache}
        cold = first_result(environment, path)
        return *cold, *sorted(first_result(environment, path) for _ in range(3))[1]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--repeats", type=int, default=3)
    add_models_option(parser)
    chosen = parser.parse_args()
    paths = [model_path(chosen.models, name) for name in chosen.names]
    paths = paths or sorted(path for path in chosen.models.iterdir() if path.suffix in (".tflite", ".onnx"))
    with tempfile.TemporaryDirectory() as scratch:
        sources = [ROOT / "src"]
        if chosen.beside:
            archive = subprocess.check_output(["git", "archive", chosen.beside, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            sources.append(Path(scratch, "src"))
        common = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode"}
        environments = [common | {"PYTHONPATH": str(source)} for source in sources]
        compare(paths, environments, chosen.repeats)


def compare(paths, environments, repeats):
    print("| model | cold | its peak | warm | its peak |\n|---|--:|--:|--:|--:|")
    shares = []
    for path in paths:
        # The first turn also compiles whatever bytecode this model needs.
        turns = [[starts(environment, path) for environment in environments] for _ in range(repeats + 1)][1:]
        ours, *others = ([statistics.median(column) for column in zip(*side)] for side in zip(*turns))
        cells = [
            f"{ours[0]:.2f} s",
            f"{ours[1] / 1024:.0f} MB",
            f"{ours[2]:.3f} s",
            f"{ours[3] / 1024:.0f} MB",
        ]
        for theirs in others:
            shares.append([one / other for one, other in zip(ours, theirs)])
            cells = [f"{cell} ({share:.2f})" for cell, share in zip(cells, shares[-1])]
        print("|", " | ".join([path.stem, *cells]), "|", flush=True)
    if shares:
        print("| geometric mean |", *(f"{statistics.geometric_mean(each):.2f} |" for each in zip(*shares)))
    bare = [sys.executable, "-c", "import numpy"]
    print(f"Python and NumPy: {min(timeit.repeat(lambda: subprocess.run(bare, check=True), number=1)):.3f} s")


if __name__ == "__main__":
    main()

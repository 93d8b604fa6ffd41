"""Fills a cache here, and runs it in an arm64 Python under qemu that has no compiler, beside LiteRT.

    python benchmarks/deploying.py ../shared/models/mobilenet_v2_224_int8.tflite [--time]

It prints the size of each installation and checks the results. `--time` adds the time from starting Python to
the first result, which under emulation says little about a real board.
It needs Debian and qemu-user, as `scripts/test-on-arm` does.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import weldnn
from weldnn.runtime import platform
from weldnn.tools.inputs import invented_input

ROOT = Path(__file__).parents[1]
TARGET = "cortex-a76"
MOST_MEGABYTES, TIMED_RUNS = 100, 5
# Each takes the model, a file with its input, and a file for its first output.
PROGRAMS = {
    "weldnn": """
import sys, numpy as np, weldnn
np.save(sys.argv[3], next(iter(weldnn.load(sys.argv[1]).run(np.load(sys.argv[2])).values())))
""",
    "LiteRT": """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(sys.argv[1])
model.allocate_tensors()
model.set_tensor(model.get_input_details()[0]["index"], np.load(sys.argv[2]))
model.invoke()
np.save(sys.argv[3], model.get_tensor(model.get_output_details()[0]["index"]))
""",
}


def arm_python(folder):
    """The script unpacks it on its first run."""
    command = [ROOT / "scripts/test-on-arm", TARGET, "--version"]
    subprocess.run(
        command, env=os.environ | {"WELDNN_ARM_FOLDER": str(folder)}, check=True, stdout=sys.stderr
    )
    return folder / "root/usr/bin/python"


def install(python, arguments, folder):
    """As pip on the board would, with bytecode."""
    version = python.with_name("python3").readlink().name.removeprefix("python")
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37))]
    wheels = [f"--python-version={version}", *(f"--platform={each}_aarch64" for each in systems)]
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--only-binary=:all:", "--target", folder]
    subprocess.run([*pip, *wheels, *arguments], cwd=ROOT, check=True)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def seconds_of(command, environment):
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return time.perf_counter() - start


def compare(model, python, scratch, timed):
    cache, given = scratch / "cache", scratch / "input.npy"
    environment = os.environ | {"WELDNN_CACHE_DIR": str(cache)}
    fill = [sys.executable, "-m", "weldnn", "cache", "fill", model, "--target", TARGET]
    subprocess.run(fill, env=environment, check=True)
    here = weldnn.load(model)
    np.save(given, invented_input(here.inputs[0], np.random.default_rng(0)))
    expected = next(iter(here.run(np.load(given)).values()))
    line = re.search(r"pip install (--no-deps .*)", (ROOT / "docs/deploying.md").read_text())[1]
    for engine, arguments in {"weldnn": line.split(), "LiteRT": ["ai-edge-litert"]}.items():
        packages, taken = scratch / engine, scratch / f"{engine}.npy"
        install(python, arguments, packages)
        # With -S, Python finds no packages but these.
        command = [python, "-S", "-P", "-c", PROGRAMS[engine], model, given, taken]
        board = environment | {"PYTHONPATH": str(packages), "QEMU_CPU": TARGET}
        size = megabytes(packages)
        seconds = [seconds_of(command, board) for _ in range(1 + (TIMED_RUNS if timed else 0))][1:]
        difference = np.abs(np.load(taken).astype(float) - expected).max()
        names = ", ".join(sorted(path.name.partition("-")[0] for path in packages.glob("*.dist-info")))
        print(f"{engine}: {size:.1f} MB ({names}); differs from weldnn on this machine by {difference:g}")
        if timed:
            print(f"{engine}: first result after {statistics.median(seconds):.2f} s")
        if engine == "weldnn":
            np.testing.assert_allclose(np.load(taken), expected, atol=1e-4 * np.abs(expected).max())
            assert size + megabytes(cache) < MOST_MEGABYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a .tflite file with one input")
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    folder = Path(os.environ.get("WELDNN_ARM_FOLDER") or platform.user_cache_folder() / "weldnn-arm64")
    python = arm_python(folder.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.model.absolute(), python, Path(scratch), options.time)


if __name__ == "__main__":
    main()

"""The long form of tests/differential: random graphs with awkward values, beside ONNX Runtime unoptimised.

python benchmarks/differential.py [--seeds 0 2000] [--backend cpu] [--save FOLDER]
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from differential.graphs import RandomGraph

import weldnn


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 2000], metavar=("START", "STOP"))
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep each failing model and its inputs")
    chosen = parser.parse_args()
    os.environ["WELDNN_CACHE_MB"] = "0"
    failures = 0
    for seed in range(*chosen.seeds):
        graph = RandomGraph(seed)
        try:
            found = graph.mismatch(backends=[chosen.backend])
        except weldnn.WeldError as error:
            found = str(error)
        if found:
            failures += 1
            print(f"seed {seed}: {found}", flush=True)
            if chosen.save:
                chosen.save.mkdir(parents=True, exist_ok=True)
                (chosen.save / f"{seed}.onnx").write_bytes(graph.sketch.data())
                np.savez(chosen.save / f"{seed}.npz", **graph.sketch.feeds)
    print(f"{failures} of {len(range(*chosen.seeds))} graphs differ on {chosen.backend}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

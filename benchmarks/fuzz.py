"""Loads and runs damaged models, and fails on a signal, a hang, or any exception but a WeldError.

python benchmarks/fuzz.py --cases 100000
python benchmarks/fuzz.py --first 4711 --save broken.model   # one case, to look at
"""

import argparse
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from runtime.mutation import damaged, survey


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop early after this long")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument(
        "--all", action="store_true", help="also compile cases whose graph has been seen before"
    )
    parser.add_argument("--save", type=Path, help="only write the first case to this file")
    arguments = parser.parse_args()
    if arguments.save:
        arguments.save.write_bytes(damaged(arguments.first))
        return 0
    found = survey(
        range(arguments.first, arguments.first + arguments.cases),
        arguments.backend,
        not arguments.all,
        arguments.minutes,
    )
    faults = [outcome for outcome in found if outcome.startswith("FAULT")]
    for outcome, cases in sorted(found.items()):
        print(f"{len(cases):7} {outcome}", cases[:5] if outcome in faults else "")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

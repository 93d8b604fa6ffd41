"""Runs all of ONNX's node tests: python benchmarks/onnx_node_tests.py [--backend cpu] [--match REGEX]

Fails on a wrong answer, and unless the refused cases are those of tests/onnx_format/refused_cases.txt.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from onnx_format.node_cases import INEXACT, is_expected, is_listed, node_cases, verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--match", default="", help="run only the cases whose name has this pattern")
    arguments = parser.parse_args()
    listed, others, surprises = Counter(), Counter(), 0
    for case in node_cases():
        if re.search(arguments.match, case.name):
            outcome, reason = verdict(case, arguments.backend)
            if not is_expected(case, outcome, reason):
                surprises += 1
                print(f"{outcome:8}{case.name}: {reason[:300]}", flush=True)
            outcome = "inexact" if outcome == "wrong" and case.name in INEXACT else outcome
            (listed if is_listed(case) else others)[outcome] += 1
    print(f"listed operators and types: {dict(listed)}\nothers: {dict(others)}")
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())

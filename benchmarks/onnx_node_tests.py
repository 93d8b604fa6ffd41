"""Runs all of ONNX's node tests: python benchmarks/onnx_node_tests.py [--backend cpu] [--match REGEX]

Fails if any gives a wrong answer, or if under 97% of those for the listed operators and types pass.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from onnx_format.node_cases import INEXACT, is_listed, node_cases, verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--match", default="", help="run only the cases whose name has this pattern")
    arguments = parser.parse_args()
    listed, others = Counter(), Counter()
    for case in node_cases():
        if re.search(arguments.match, case.name):
            outcome, reason = verdict(case, arguments.backend)
            outcome = "inexact" if outcome == "wrong" and case.name in INEXACT else outcome
            (listed if is_listed(case) else others)[outcome] += 1
            if outcome == "wrong" or (outcome != "passed" and is_listed(case)):
                print(f"{outcome:8}{case.name}: {reason[:300]}", flush=True)
    print(f"listed operators and types: {dict(listed)}\nothers: {dict(others)}")
    return int(listed["wrong"] + others["wrong"] > 0 or listed["passed"] < 0.97 * listed.total())


if __name__ == "__main__":
    sys.exit(main())

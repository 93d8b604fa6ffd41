"""Counts what the innermost loops of a model's kernels are made of, for any target, without running them.

python benchmarks/inner_loops.py MODEL cortex-a76 [--show 1]
"""

import argparse
import collections
import os
import re
import tempfile
from pathlib import Path

from weldnn.compiler.object_file import compile_ahead

KINDS = {
    "products": r"v?(fmadd|pdp|pmaddwd|dpbf16|fmla|smlal|sdot|smmla|mulps)",
    "spills": r".*(\[sp|\(%rsp\))",
    "moves": r"(mov\s+v\d|v?mov[ad]\w+\s+%\wmm\d+, %|dup|ext|zip|uzp|trn|v?perm|v?pshuf|v?shuf)",
}


def product_loops(assembly):
    """Each loop of one block that multiplies, as its instructions."""
    for label, body in re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+)", assembly, re.MULTILINE):
        lines = [line.strip() for line in body.splitlines() if not line.strip().startswith((".", "#", "//"))]
        end = next((at for at, line in enumerate(lines) if line.endswith(label)), None)
        if end and any(re.match(KINDS["products"], line) for line in lines[:end]):
            yield lines[: end + 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("target")
    parser.add_argument("--show", type=int, help="print the loop of this row")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WELDNN_DUMP"] = folder
        compile_ahead(arguments.model, arguments.target, Path(folder))
        loops = [
            loop for path in sorted(Path(folder).glob("*.s")) for loop in product_loops(path.read_text())
        ]
    alike = collections.defaultdict(list)
    for lines in loops:
        counts = [sum(bool(re.match(pattern, line)) for line in lines) for pattern in KINDS.values()]
        alike[len(lines), *counts].append(lines)
    print(" row  loops  instructions  products  spills  moves")
    for row, (counts, examples) in enumerate(sorted(alike.items(), key=lambda item: -len(item[1]))):
        print("{:4} {:6} {:13} {:9} {:7} {:6}".format(row, len(examples), *counts))
        if row == arguments.show:
            print("\n".join(examples[0]))


if __name__ == "__main__":
    main()

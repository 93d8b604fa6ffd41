"""Models the speed of Arm cores with llvm-mca. Nothing here is measured, and all memory counts as L1.

    python benchmarks/arm.py [MODEL ...] [--cores cortex-a76] [--list 10] [--show 0]

Each model runs once under qemu, which gives the trips of every loop. llvm-mca gives the cycles of a trip. The
percentages are of the peak, which is the rate of the multiply-add instructions alone. Hot loops are the
innermost loops that multiply, and reduction loops those of them that store no result. It needs Debian's
llvm-19, qemu-user and gcc-aarch64-linux-gnu.
"""

import argparse
import functools
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from suite import add_models_option
from tracing import trace_model

from weldnn.backends.cpu.processor import PROCESSORS

MODELS = [
    "mobilenet_v2_224_int8.tflite",
    "movenet_lightning_int8.tflite",
    "mobilenetv2_100.onnx",
    "resnet18.onnx",
    "mp_hand_landmark_f16.tflite",
]
CORES = ["cortex-a53", "cortex-a55", "cortex-a72", "cortex-a76"]
PRODUCT = re.compile(r"(fml[as]|fmlal2?|smlal2?|smull2?|sdot|smmla) v")
SPILL = re.compile(r"(ld|st)\w+ .*\[sp")
STORE = re.compile(r"st\w+ [^[]*\[x")
# Code is repeated until it is so many instructions long, so that filling the pipeline hardly counts.
_STEADY_INSTRUCTIONS = 4000
# The rarest paths, with this share of the instructions, count at the others' cycles for each instruction.
_UNMODELLED_SHARE = 0.01


class Piece(NamedTuple):
    """An innermost loop, or a path between two."""

    lines: list[str]
    trips: int
    is_loop: bool
    # Of one trip: as modelled, and if only its multiply-adds took time.
    cycles: float = 0
    peak_cycles: float = 0

    @property
    def spills(self):
        return sum(bool(SPILL.match(line)) for line in self.lines)


def steady_cycles(blocks, pipeline):
    """The cycles of each block of instructions, when it runs over and over."""
    repeats = [_STEADY_INSTRUCTIONS // len(lines) + 2 for lines in blocks]
    # llvm-mca takes a call to last 100 cycles, but here the callee's instructions follow.
    regions = (
        "\n".join(
            ["# LLVM-MCA-BEGIN", *(re.sub(r"^blr? .*", "nop", x) for x in lines * count), "# LLVM-MCA-END"]
        )
        for lines, count in zip(blocks, repeats)
    )
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={pipeline}", "-mattr=+dotprod,+i8mm,+fp16fml"]
    command += ["-iterations=1", "-all-views=false", "-summary-view"]
    text = subprocess.run(
        command, input="\n".join(regions), text=True, capture_output=True, check=True
    ).stdout
    totals = re.findall(r"Total Cycles: +(\d+)", text)
    return [int(total) / count for total, count in zip(totals, repeats, strict=True)]


@functools.cache
def product_cycles(form, pipeline):
    """For one of many independent multiply-adds. `form` has {} in place of the accumulator."""
    return round(steady_cycles([[form.format(register) for register in range(1, 25)]], pipeline)[0] / 24, 2)


def peak_cycles(lines, pipeline):
    forms = (re.sub(r"\[\d\]", "[0]", re.sub(r"v\d+", "v0", line)) for line in lines if PRODUCT.match(line))
    return sum(product_cycles(form.replace("v0", "v{}", 1), pipeline) for form in forms)


def model_pieces(trace, pipeline):
    """The loops and paths, with the costliest first."""
    pieces = [Piece(trace.lines(loop), trips, True) for loop, trips in trace.loops.items()]
    pieces += [Piece(trace.lines(*path), trips, False) for path, trips in trace.paths.items()]
    pieces.sort(key=lambda piece: (piece.is_loop, piece.trips * len(piece.lines)))
    allowance, rare = _UNMODELLED_SHARE * sum(piece.trips * len(piece.lines) for piece in pieces), []
    while not pieces[0].is_loop and (allowance := allowance - pieces[0].trips * len(pieces[0].lines)) > 0:
        rare.append(pieces.pop(0))
    cycles = steady_cycles([piece.lines for piece in pieces], pipeline)
    rate = sum(x.trips * each for x, each in zip(pieces, cycles)) / sum(
        x.trips * len(x.lines) for x in pieces
    )
    cycles += [rate * len(piece.lines) for piece in rare]
    modelled = (
        piece._replace(cycles=each, peak_cycles=peak_cycles(piece.lines, pipeline))
        for piece, each in zip([*pieces, *rare], cycles)
    )
    return sorted(modelled, key=lambda piece: -piece.trips * piece.cycles)


def total(pieces, field):
    return sum(piece.trips * getattr(piece, field) for piece in pieces)


def summary(pieces):
    hot = [piece for piece in pieces if piece.is_loop and piece.peak_cycles]
    reductions = [piece for piece in hot if not any(STORE.match(line) for line in piece.lines)]
    return [
        *(
            f"{total(x, 'peak_cycles') / total(x, 'cycles'):.0%}" if x else ""
            for x in (reductions, hot, pieces)
        ),
        *(f"{sum(piece.spills > 0 for piece in loops)} of {len(loops)}" for loops in (reductions, hot)),
        f"{total(pieces, 'cycles') / 1e6:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=MODELS, metavar="MODEL")
    add_models_option(parser)
    parser.add_argument("--cores", nargs="+", default=CORES)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--shapes", type=json.loads, help='for free dimensions, as {"input": [1, 128]}')
    parser.add_argument("--list", type=int, default=0, help="list so many of the costliest loops and paths")
    parser.add_argument("--show", type=int, nargs="+", default=[], help="print these rows of that list")
    arguments = parser.parse_args()
    print("| core | model | reduction loops | hot loops | whole run | reduction loops that spill |", end="")
    print(" hot loops that spill | million cycles |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for core in arguments.cores:
        together = []
        for name in arguments.names:
            options = {"precision": arguments.precision, "shapes": arguments.shapes}
            trace = trace_model(arguments.models / name, core, **options)
            pieces = model_pieces(trace, PROCESSORS[core].tuning.pipeline)
            together += pieces
            print("|", " | ".join([core, Path(name).stem, *summary(pieces)]), "|", flush=True)
            for row, piece in enumerate(pieces[: arguments.list]):
                print(
                    f"{row:3} {'loop' if piece.is_loop else 'path'}"
                    f" {piece.trips * piece.cycles / total(pieces, 'cycles'):6.1%} of the time:"
                    f" {piece.trips:7} trips of {len(piece.lines):4} instructions, {piece.spills:3} spills,"
                    f" {piece.cycles:6.1f} cycles, {piece.peak_cycles:5.1f} at the peak"
                )
            for row in arguments.show:
                print("", *pieces[row].lines, sep="\n")
        print("|", " | ".join([core, "together", *summary(together)]), "|")


if __name__ == "__main__":
    main()

"""Which instructions a model runs on Arm, and how often: its object file, unchanged, traced under qemu."""

import collections
import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from weldnn.compiler.object_file import compile_ahead

# The kernels are linked to this address, so that qemu can log them alone.
_KERNELS = 0x10000000
# Code between loops is cut after so many taken branches.
_LONGEST_PATH = 8


class Trace(NamedTuple):
    """A span is the start and the stop address of instructions that run one after another."""

    instructions: dict[int, str]
    # The trips of each innermost loop, by its span.
    loops: collections.Counter
    # How often each path from one such loop to the next was taken, by its spans.
    paths: collections.Counter

    def lines(self, *spans):
        return [self.instructions[address] for span in spans for address in range(*span, 4)]


def trace_model(model, target, **options):
    with tempfile.TemporaryDirectory() as folder:
        encodings, spans = _run(_link(*compile_ahead(model, target, Path(folder), **options)))
    return Trace(_disassemble(encodings), *_loops_and_paths(spans))


def _link(code, header):
    """A program that runs the model once, on noise."""
    arrays = dict.fromkeys(re.findall(r"(\w+) \*((?:in|out)put_\d+)", header.read_text()))
    lines = [f'#include "{header}"', "#include <stdlib.h>", "int main(void) {"]
    for kind, name in arrays:
        size = f"{code.stem}_{name}_ELEMENTS".upper()
        lines.append(f"static {kind} {name}[{size}];")
        lines.append(f"for (long at = 0; at < {size}; at++) {name}[at] = rand() % 1000 / 500.0;")
    arguments = "".join(f"{name}, " for _, name in arrays)
    lines.append(f"return {code.stem}_run({arguments}malloc({code.stem}_workspace_bytes())); }}")
    renaming = ["--rename-section", ".text.weldnn=.kernels,alloc,load,contents,code,readonly"]
    subprocess.run(["aarch64-linux-gnu-objcopy", *renaming, code], check=True)
    program, place = code.with_name("program"), f"-Wl,--section-start=.kernels={_KERNELS:#x}"
    command = ["aarch64-linux-gnu-gcc", "-O2", "-static", place, code, "-x", "c", "-", "-o", program]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return program


def _run(program):
    """The bytes of each instruction, and in order the spans between taken branches, each with its repeats.

    qemu logs the instructions of a block when it translates it, and the block's address whenever it runs it.
    """
    logging = ["-d", "in_asm,exec,nochain", "-dfilter", f"{_KERNELS:#x}+0x1000000", "-D", "/dev/stdout"]
    encodings, blocks, spans = {}, {}, []
    start = stop = address = 0
    with subprocess.Popen(["qemu-aarch64", *logging, program], stdout=subprocess.PIPE) as qemu:
        for line, repeats in itertools.groupby(qemu.stdout):
            if line.startswith(b"0x"):
                place, word, *_ = line.split()
                address = int(place[:-1], 16)
                encodings[address] = int(word, 16).to_bytes(4, "little")
            elif line.startswith(b"Trace"):
                block = blocks.get(line) or blocks.setdefault(
                    line, (int(line.split(b"/")[1], 16), address + 4)
                )
                if block[0] != stop:
                    spans.append(((start, stop), 1))
                    start = block[0]
                stop = block[1]
                if (count := len(list(repeats))) > 1:
                    spans += [((start, stop), 1), *([(block, count - 2)] if count > 2 else [])]
                    start = block[0]
    if qemu.returncode:
        raise subprocess.CalledProcessError(qemu.returncode, qemu.args)
    return encodings, [*spans[1:], ((start, stop), 1)]


def _disassemble(encodings):
    listing = "\n".join(" ".join(map(hex, word)) for word in encodings.values())
    command = ["llvm-mc-19", "--disassemble", "-triple=aarch64", "-mattr=+all"]
    text = subprocess.run(command, input=listing, text=True, stdout=subprocess.PIPE, check=True).stdout
    lines = [" ".join(line.partition("//")[0].split()) for line in text.splitlines()]
    return dict(zip(encodings, (line for line in lines if line and line != ".text"), strict=True))


def _loops_and_paths(spans):
    """A span that ends in a branch back into itself has found an innermost loop."""
    found = {
        (target, stop)
        for ((start, stop), repeats), ((following, _), _) in set(itertools.pairwise(spans))
        for target in ([start] if repeats > 1 else [following])
        if start <= target < stop
    }
    innermost = sorted(a for a in found if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in found))
    inside = {
        span: [loop for loop in innermost if span[0] <= loop[0] and loop[1] <= span[1]]
        for span in dict(spans)
    }
    loops, paths, path = collections.Counter(), collections.Counter(), []
    for (start, stop), repeats in spans:
        for loop in inside[start, stop]:
            loops[loop] += repeats
            path += [(start, loop[0])] if start < loop[0] else []
            paths[tuple(path)] += 1
            path, start = [], loop[1]
        path += [(start, stop)] * repeats if start < stop else []
        if len(path) >= _LONGEST_PATH:
            paths[tuple(path)] += 1
            path = []
    paths[tuple(path)] += 1
    del paths[()]
    return loops, paths

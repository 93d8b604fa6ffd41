"""From a graph to an artifact: fuse, choose schedules, write the program, compile and link it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.cpu.frame import MOST_THREADS
from weldnn.backends.cpu.isa import instruction_set
from weldnn.backends.cpu.jit import compile_object
from weldnn.backends.cpu.link import link
from weldnn.backends.cpu.program import Program
from weldnn.backends.cpu.schedules import choose_kernels
from weldnn.backends.cpu.schedules.base import Kernel
from weldnn.backends.cpu.target import Target
from weldnn.expr import Expr
from weldnn.graph import Graph, Node
from weldnn.module import formulas
from weldnn.plan.denormals import nodes_needing_denormals


def write_program(
    graph: Graph, symbols: Sequence[Expr], target: Target, threads: int
) -> tuple[Program, list[Kernel]]:
    isa, threads = instruction_set(target), min(threads, MOST_THREADS)
    needing = nodes_needing_denormals(graph)
    kernels = [_with_denormals(kernel, needing) for kernel in choose_kernels(graph, isa, threads)]
    return Program(kernels, isa, threads, len(graph.inputs) + len(graph.outputs), symbols), kernels


def _with_denormals(kernel: Kernel, needing: set[Node]) -> Kernel:
    """The kernel, which turns denormals on for its own run if one of its nodes needs them."""
    if needing.isdisjoint(node for group in kernel.groups for node in group.nodes):
        return kernel
    return dataclasses.replace(kernel, emit=lambda writer, *share: writer.with_denormals(kernel.emit, *share))


def compile_artifact(
    graph: Graph, symbols: Sequence[Expr], target: Target, threads: int
) -> tuple[Artifact, list[KernelReport]]:
    program, kernels = write_program(graph, symbols, target, threads)
    program.write_python_entry()
    code, entries = link(compile_object(str(program.module), target))
    description = {
        "entries": entries,
        "arguments": program.arguments,
        "kernels": len(kernels),
        "sizes": formulas.encode([*program.sizes, program.workspace_bytes], symbols),
    }
    artifact = Artifact(description, {"code": memoryview(code), "constants": program.constants()})
    return artifact, [_report(kernel) for kernel in kernels]


def _report(kernel: Kernel) -> KernelReport:
    last = kernel.groups[-1]
    return KernelReport(
        kernel.schedule, [node for group in kernel.groups for node in group.nodes], last.outputs, last.stopped
    )

"""Chooses a schedule for each fused group."""

from __future__ import annotations

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules.base import Kernel
from weldnn.backends.cpu.schedules.generic import generic_kernel
from weldnn.graph import Graph
from weldnn.plan.fusion import fuse


def choose_kernels(graph: Graph, isa: InstructionSet, threads: int) -> list[Kernel]:
    return [generic_kernel(group, isa) for group in fuse(graph)]

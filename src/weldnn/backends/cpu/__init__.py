"""The `cpu` backend: vector kernels through LLVM, and the whole graph in one native call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from weldnn.backends.base import Artifact, Backend, Executable, KernelReport, Options
from weldnn.backends.cpu.executable import CpuExecutable
from weldnn.backends.cpu.target import host_target
from weldnn.runtime import platform

if TYPE_CHECKING:
    from weldnn.expr import Expr
    from weldnn.graph import Graph


class CpuBackend(Backend):
    def __init__(self, options: Options, variant: str = "") -> None:
        super().__init__(options, variant)
        self.target = host_target()
        self.signed_activations = self.target.signed_activations

    @property
    def device(self) -> str:
        return f"{platform.cpu_name()} ({self.target.name})"

    @property
    def identity(self) -> str:
        return repr(self.target)

    def compile(self, graph: Graph, symbols: Sequence[Expr]) -> tuple[Artifact, list[KernelReport]]:
        from weldnn.backends.cpu.compiler import compile_artifact

        return compile_artifact(graph, symbols, self.target, self.options.threads)

    def load(self, artifact: Artifact) -> Executable:
        return CpuExecutable(artifact)

"""The `cpu` backend: vector kernels through LLVM, and the whole graph in one native call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from weldnn.backends.base import Artifact, Backend, Executable, KernelReport, Options
from weldnn.backends.cpu.executable import CpuExecutable
from weldnn.backends.cpu.library.loading import add_library
from weldnn.backends.cpu.processor import Processor, host_processor, runnable_processors
from weldnn.errors import MissingPackageError
from weldnn.runtime import platform

if TYPE_CHECKING:
    from weldnn.expr import Expr
    from weldnn.graph import Graph, Node


class CpuBackend(Backend):
    compiles_for_threads = False
    runs_loops = True
    appends_in_place = True
    fused_operators = ("Attention", "WeightOnlyMatMul")

    def __init__(self, options: Options, variant: str = "", processor: Processor | None = None) -> None:
        super().__init__(options, variant)
        self.processor = processor or host_processor()
        self.signed_activations = self.processor.signed_activations
        self.stores_halves = self.processor.multiplies_halves

    @property
    def device(self) -> str:
        return f"{platform.cpu_name()} ({self.processor.name})"

    @property
    def identity(self) -> str:
        return self.processor.identity

    def runnable_identities(self) -> list[str]:
        return list(dict.fromkeys(each.identity for each in runnable_processors(self.processor)))

    def takes_host_operator(self, node: Node) -> bool:
        from weldnn.backends.cpu.schedules.measuring import is_native

        return is_native(node)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        from importlib.util import find_spec

        # Only the workers may ever import llvmlite, and they keep silent about a failure.
        if find_spec("llvmlite") is None:
            raise MissingPackageError.of("llvmlite")
        from weldnn.compiler.builds import head_start

        with head_start() as builds:
            add_library(builds, self.processor.machine)
            yield

    def compile(self, graph: Graph, symbols: Sequence[Expr]) -> tuple[Artifact, list[KernelReport]]:
        from weldnn.backends.cpu.compiler import CpuCompiler

        return CpuCompiler(graph, symbols, self.processor).compile()

    def load(self, artifact: Artifact) -> Executable:
        return CpuExecutable(artifact, self.options.threads)

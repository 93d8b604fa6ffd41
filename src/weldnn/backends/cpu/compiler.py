"""From a graph to an artifact: choose schedules, build the kernels, and plan memory and launches."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import msgspec

from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.cpu.isa import instruction_set
from weldnn.backends.cpu.library.loading import add_library, keep_library
from weldnn.backends.cpu.library.structs import StructView, as_pointer
from weldnn.backends.cpu.link import link
from weldnn.backends.cpu.planner import Planner
from weldnn.backends.cpu.processor import Processor
from weldnn.backends.cpu.schedules import choose_kernels
from weldnn.backends.cpu.schedules.base import Repeated, ScheduledKernel
from weldnn.backends.cpu.steps import Counted, Nested, Scope, Step, WrittenKernel, kernels_in
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER
from weldnn.compiler import progress
from weldnn.compiler.builds import Builds, new_builds
from weldnn.expr import INDEX, UINT8, Dim, Expr, as_expr, constant
from weldnn.expr.node import short_lived
from weldnn.graph import Graph
from weldnn.ops.control import ControlFlow, Loop
from weldnn.plan.denormals import nodes_needing_denormals
from weldnn.plan.groups import Group
from weldnn.plan.memory import Buffer, Role


class CpuCompiler:
    def __init__(self, graph: Graph, symbols: Sequence[Expr], processor: Processor) -> None:
        self._graph, self._symbols, self._isa = graph, symbols, instruction_set(processor)
        self._reports: list[KernelReport] = []
        # For one thread, once `compile` has run.
        self.workspace_bytes: Dim = 0

    def compile(self) -> tuple[Artifact, list[KernelReport]]:
        machine = self._isa.processor.machine
        with new_builds() as builds:
            number = add_library(builds, machine)
            scope = self._scope(self._graph, builds, depth=0)
            objects = builds.objects()
        library = keep_library(None if number is None else objects[number], machine)
        used = list(dict.fromkeys(kernel.build for kernel in kernels_in(scope.steps)))
        code, symbols = link([objects[build] for build in used])
        offsets = {build: exported["kernel"] for build, exported in zip(used, symbols)}
        planner = Planner(scope, self._symbols, offsets)
        self.workspace_bytes = planner.memory.workspace_bytes
        instructions = planner.plan.encode().data
        blobs = {"code": memoryview(code), "instructions": instructions, "library": memoryview(library)}
        description = msgspec.to_builtins(planner.description(len(self._reports)))
        return Artifact(description, blobs | planner.constants.blobs()), self._reports

    def _scope(self, graph: Graph, builds: Builds, depth: int) -> Scope:
        scheduled, needing = choose_kernels(graph, self._isa), nodes_needing_denormals(graph)
        steps: list[Step] = []

        def written(item: ScheduledKernel | Repeated, is_first: bool) -> Step:
            if isinstance(item, Repeated):
                return Counted(item.counter, item.trips, [written(each, False) for each in item.body])
            parameters, source = self._write(item, keeps_denormals=not needing.isdisjoint(item.nodes))
            return WrittenKernel(item, parameters, builds.add(source), len(self._reports) - 1, is_first)

        for item in scheduled if depth else progress.track(scheduled, "Writing kernels", len(scheduled)):
            if isinstance(item, Group):
                self._reports.append(KernelReport("control flow", item.nodes, item.outputs, "", depth))
                steps.append(
                    Nested(item, [self._scope(each, builds, depth + 1) for each in _subgraphs(item)])
                )
                continue
            last = item.groups[-1]
            self._reports.append(KernelReport(item.schedule, item.nodes, last.outputs, last.stopped, depth))
            steps += [
                written(item, is_first=True),
                *(written(each, is_first=False) for each in item.followers),
            ]
        return Scope(graph, steps)

    @short_lived()
    def _write(self, kernel: ScheduledKernel, keeps_denormals: bool) -> tuple[tuple[Any, ...], str]:
        """The operands and the IR of `kernel(registers, operands, scratch, *bounds of rows and columns)`.

        Its text holds no address or offset, so equal layers give equal kernels in any model.
        """
        module = self._isa.new_module()
        writer = KernelWriter(module, self._isa, (POINTER,) * 3 + (INDEX,) * 4)
        rows, columns = as_expr(kernel.workload.rows), as_expr(kernel.workload.columns)
        bounds = [constant(0), rows, constant(0), columns]
        for first, extent in ((0, rows), (2, columns)):
            if kernel.workload.is_ever_shared and extent != 1:
                bounds[first] = writer.bind(writer.arguments[3 + first], (0, extent.high - 1))
                bounds[first + 1] = writer.bind(writer.arguments[4 + first], (1, extent.high))

        def emit(writer: KernelWriter, *bounds: Expr) -> None:
            kernel.emit(writer, (bounds[0], bounds[1]), (bounds[2], bounds[3]))

        def find(place: int, parameter: Any) -> Value:
            registers, operands = (StructView(writer, pointer) for pointer in writer.arguments[:2])
            value = operands.operand(place, registers)
            if isinstance(parameter, Buffer) and parameter.role is Role.SCRATCH:
                return writer.advance(writer.arguments[2], writer(value), UINT8)
            return writer(value) if isinstance(parameter, Expr) else as_pointer(writer, value)

        if keeps_denormals:
            writer.with_denormals(emit, *bounds)
        else:
            emit(writer, *bounds)
        parameters = writer.define_captured(find)
        writer.finish("kernel", exported=True)
        return parameters, str(module)


def _subgraphs(group: Group) -> list[Graph]:
    """The body of a counted loop goes without its condition, which it would only copy in every trip."""
    op = group.anchor.op
    assert isinstance(op, ControlFlow)
    if not isinstance(op, Loop) or op.may_end_early:
        return op.subgraphs
    body = copy.copy(op.body)
    body.outputs = dict(list(body.outputs.items())[1:])
    return [body]

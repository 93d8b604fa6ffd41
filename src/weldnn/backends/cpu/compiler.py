"""From a graph to an artifact: choose schedules, build the kernels, and plan memory and launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from weldnn.backends.base import Artifact, KernelReport
from weldnn.backends.cpu.assembler import Assembler, Instruction, Operand, number
from weldnn.backends.cpu.constants import ConstantPool, is_constant
from weldnn.backends.cpu.isa import instruction_set
from weldnn.backends.cpu.library.loading import add_library, keep_library
from weldnn.backends.cpu.library.structs import StructView, as_pointer
from weldnn.backends.cpu.link import link
from weldnn.backends.cpu.processor import Processor
from weldnn.backends.cpu.schedules import choose_kernels
from weldnn.backends.cpu.schedules.base import ScheduledKernel
from weldnn.backends.cpu.writer import BAD_INDEX_FLAG, KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER
from weldnn.compiler import progress
from weldnn.compiler.builds import Builds, new_builds
from weldnn.expr import INDEX, UINT8, Dim, Expr, as_expr, constant, maximum
from weldnn.expr.node import short_lived
from weldnn.graph import Graph, round_up
from weldnn.module.artifact import ALIGNMENT, SLACK
from weldnn.module.bytecode import NativePlan, Opcode, Register, Status
from weldnn.plan.denormals import nodes_needing_denormals
from weldnn.plan.memory import Buffer, Role, plan_arena

# Two cache lines, so that no two threads' scratch memory shares a pair that is fetched together.
_SCRATCH_ALIGNMENT = 128


class _WrittenKernel(NamedTuple):
    """`parameters` are the free dimensions and the storages that it takes.

    `build` is its number in `Builds`.
    """

    scheduled: ScheduledKernel
    parameters: tuple[Any, ...]
    build: int

    def buffers(self, role: Role) -> list[Buffer]:
        return [each for each in self.parameters if isinstance(each, Buffer) and each.role is role]


class CpuCompiler:
    def __init__(self, graph: Graph, symbols: Sequence[Expr], processor: Processor) -> None:
        self._graph, self._isa = graph, instruction_set(processor)
        self._arguments = len(graph.inputs) + len(graph.outputs)
        self._plan = Assembler(self._arguments, symbols)
        self._constants = ConstantPool()
        self._constant_registers: dict[str, int] = {}
        self._addresses: dict[Buffer, Operand] = {}
        # For one thread, once `compile` has run.
        self.workspace_bytes: Dim = 0

    def compile(self) -> tuple[Artifact, list[KernelReport]]:
        with new_builds() as builds:
            library = add_library(builds)
            scheduled = choose_kernels(self._graph, self._isa)
            needing = nodes_needing_denormals(self._graph)
            kernels = [
                self._write(kernel, builds, keeps_denormals=not needing.isdisjoint(kernel.nodes))
                for kernel in progress.track(scheduled, "Writing kernels", len(scheduled))
            ]
            objects = builds.objects()
        keep_library(None if library is None else objects[library])
        used = list(dict.fromkeys(kernel.build for kernel in kernels))
        code, symbols = link([objects[build] for build in used])
        offsets = {build: exported["kernel"] for build, exported in zip(used, symbols)}
        self._plan_memory(kernels)
        for place, kernel in enumerate(kernels):
            self._launch(place, kernel, offsets[kernel.build])
        plan = NativePlan(self._plan.registers, self._arguments, len(kernels), self._constant_registers)
        blobs = {
            "code": memoryview(code),
            "instructions": self._plan.encode().data,
            **self._constants.blobs(),
        }
        return Artifact(msgspec.to_builtins(plan), blobs), [_report(kernel) for kernel in scheduled]

    @short_lived()
    def _write(self, kernel: ScheduledKernel, builds: Builds, keeps_denormals: bool) -> _WrittenKernel:
        """`kernel(registers, operands, scratch, first row, row stop, first column, column stop)`.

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
            if parameter is BAD_INDEX_FLAG:
                return registers.address(Register.BAD_INDEX)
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
        return _WrittenKernel(kernel, parameters, builds.add(str(module)))

    def _plan_memory(self, kernels: Sequence[_WrittenKernel]) -> None:
        """The workspace holds the arena, then each thread's scratch memory."""
        plan = self._plan
        offsets, arena = plan_arena([kernel.buffers(Role.ARENA) for kernel in kernels])
        sizes = dict.fromkeys(as_expr(self._place_scratch(kernel)) for kernel in kernels)
        scratch_start = round_up(arena + SLACK, _SCRATCH_ALIGNMENT)
        scratch_bytes = round_up(functools.reduce(maximum, sizes, constant(0)) + SLACK, _SCRATCH_ALIGNMENT)
        self.workspace_bytes = scratch_start + scratch_bytes
        each = plan.compute(Opcode.ADD, plan.size(scratch_bytes), number(0), result=Register.SCRATCH_BYTES)
        all_scratch = plan.multiply(each, Operand(Register.THREADS))
        plan.compute(Opcode.ADD, plan.size(scratch_start), all_scratch, result=Register.WORKSPACE_BYTES)
        plan.ask_python(Status.NEEDS_WORKSPACE)
        workspace = Operand(Register.WORKSPACE)
        plan.compute(Opcode.ADD, workspace, plan.size(scratch_start), result=Register.SCRATCH)
        slots = {offset: plan.add(workspace, plan.size(offset)) for offset in dict.fromkeys(offsets.values())}
        self._addresses |= {buffer: slots[offset] for buffer, offset in offsets.items()}

    def _place_scratch(self, kernel: _WrittenKernel) -> Dim:
        total: Dim = 0
        for buffer in kernel.buffers(Role.SCRATCH):
            self._addresses[buffer] = self._plan.size(total)
            total += round_up(buffer.size * buffer.dtype.size, ALIGNMENT)
        return total

    def _launch(self, place: int, kernel: _WrittenKernel, offset: int) -> None:
        plan, workload = self._plan, kernel.scheduled.workload
        split = (
            plan.compute(Opcode.SPLIT, *map(plan.size, workload)) if workload.is_ever_shared else number(0)
        )
        operands = [
            Operand(Register.CODE, offset),
            split,
            plan.size(workload.rows),
            plan.size(workload.columns),
        ]
        plan.body.append(
            Instruction(Opcode.LAUNCH, place, [*operands, *map(self._operand, kernel.parameters)])
        )

    def _operand(self, parameter: Any) -> Operand:
        if isinstance(parameter, Expr):
            return self._plan.size(parameter)
        if is_constant(parameter):
            blob, offset = self._constants.place(parameter)
            if blob not in self._constant_registers:
                self._constant_registers[blob] = self._plan.new_register()
            return Operand(self._constant_registers[blob], offset)
        if parameter.role is Role.ARGUMENT:
            return Operand(Register.ARGUMENTS + parameter.slot)
        return self._addresses[parameter]


def _report(kernel: ScheduledKernel) -> KernelReport:
    last = kernel.groups[-1]
    return KernelReport(kernel.schedule, kernel.nodes, last.outputs, last.stopped)

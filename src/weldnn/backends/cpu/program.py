"""Puts kernels together as one native program, with its constants and its memory plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from weldnn.backends.cpu.dispatch import Words, write_dispatcher, write_worker
from weldnn.backends.cpu.frame import Context, Pool
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules.base import Kernel
from weldnn.backends.cpu.writer import SLACK, STATUS, KernelWriter, constants_of
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER, Function, Module
from weldnn.expr import (
    INDEX,
    INT32,
    UINT8,
    Dim,
    Expr,
    as_expr,
    cast,
    clamp,
    constant,
    maximum,
    select,
)
from weldnn.graph import round_up
from weldnn.plan.memory import Buffer, Role, plan_arena
from weldnn.runtime import platform

# A thread needs this many cycles of work to pay for handing it over and for moving data between cores.
CYCLES_FOR_A_THREAD = 6000


def _aligned(size: Dim, alignment: int = 64) -> Dim:
    return round_up(size, alignment)


def _buffers(function: Function, role: Role) -> list[Buffer]:
    return [
        thing for thing in function.captured if getattr(thing, "role", None) is role and thing is not STATUS
    ]


class Program:
    """`run(context)` calls a task for each kernel, and a task finds its kernel's memory through the
    context.
    """

    def __init__(
        self,
        kernels: list[Kernel],
        isa: InstructionSet,
        threads: int,
        arguments: int,
        symbols: Sequence[Expr],
    ) -> None:
        self.module = Module()
        self.isa = isa
        self.threads = threads
        self.arguments = arguments
        # The sizes that the context holds: free dimensions, then values that Python works out from them.
        self.sizes: dict[Expr, int] = {symbol: at for at, symbol in enumerate(symbols)}
        self._constants: dict[bytes, tuple[int, np.ndarray]] = {}
        self._constant_bytes = 0
        parts = [self._parts(kernel) for kernel in kernels]
        functions = [self._write_kernel(kernel, count) for kernel, count in zip(kernels, parts)]
        self._offsets, arena = plan_arena([_buffers(function, Role.ARENA) for function in functions])
        self._scratch_start = _aligned(arena + SLACK)
        self._scratch_stride = _aligned(
            functools.reduce(maximum, map(self._place_scratch, functions), constant(0)) + SLACK, 128
        )
        self.is_threaded = any(count != 1 for count in parts)
        self.workspace_bytes = self._scratch_start + self._scratch_stride * (
            threads if self.is_threaded else 1
        )
        self._run = self._write_run([self._write_task(function) for function in functions], parts)

    def _parts(self, kernel: Kernel) -> Expr:
        return (
            clamp(kernel.cycles // CYCLES_FOR_A_THREAD, 1, self.threads)
            if kernel.is_parallel
            else constant(1)
        )

    def _write_kernel(self, kernel: Kernel, count: Expr) -> Function:
        writer = KernelWriter(self.module, self.isa, (INDEX, INDEX))
        if count == 1:
            kernel.emit(writer, constant(0), count)
        else:
            part, parts = writer.arguments
            kernel.emit(writer, writer.bind(part, (0, count.high - 1)), writer.bind(parts, (1, count.high)))
        return writer.finish("kernel")

    def _place_scratch(self, function: Function) -> Dim:
        total: Dim = 0
        for buffer in _buffers(function, Role.SCRATCH):
            self._offsets[buffer] = total
            total += _aligned(buffer.size * buffer.dtype.size)
        return total

    def _place_constants(self, values: np.ndarray) -> int:
        """Equal constants are stored once: each trip of an unrolled loop packs the same weights again."""
        digest = xxhash.xxh3_128_digest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        if digest not in self._constants:
            self._constants[digest] = self._constant_bytes, values
            self._constant_bytes += int(_aligned(values.nbytes))
        return self._constants[digest][0]

    def _size(self, context: Words, size: Dim) -> Expr:
        size = as_expr(size)
        if size.is_constant:
            return size
        return context.number(
            Context.ARGUMENTS + self.arguments + self.sizes.setdefault(size, len(self.sizes))
        )

    def _write_task(self, function: Function) -> Function:
        writer = KernelWriter(self.module, self.isa, (POINTER, INDEX, INDEX))
        context, part = Words(writer, writer.arguments[0]), writer.bind(writer.arguments[1])

        def find(thing: Any) -> Value:
            if isinstance(thing, Expr):
                return writer(self._size(context, thing))
            if thing is STATUS:
                return context.address(Context.STATUS)
            if (values := constants_of(thing)) is not None:
                start = constant(self._place_constants(values))
                return writer.advance(context.pointer(Context.CONSTANTS), writer(start), UINT8)
            if thing.role is Role.ARGUMENT:
                return context.pointer(Context.ARGUMENTS + thing.slot)
            offset = self._size(context, self._offsets[thing])
            if thing.role is Role.SCRATCH:
                offset += self._size(context, self._scratch_start) + part * self._size(
                    context, self._scratch_stride
                )
            return writer.advance(context.pointer(Context.WORKSPACE), writer(offset), UINT8)

        writer.call_address(
            f"@{function.name}", None, 1, *writer.arguments[1:], *map(find, function.captured)
        )
        return writer.finish("task")

    def _write_run(self, tasks: list[Function], parts: list[Expr]) -> Function:
        writer = KernelWriter(self.module, self.isa, (POINTER,))
        context = Words(writer, writer.arguments[0])
        context.set(Context.STATUS, 0)
        first, last = context.number(Context.FIRST), context.number(Context.LAST)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.isa.default_float_mode(writer))
            if self.is_threaded:
                dispatch = write_dispatcher(self.module, self.isa)
                write_worker(self.module, self.isa)
                pool = Words(writer, context.pointer(Context.POOL))
                # While another run has the pool, this one does without.
                has_pool = pool.exchange(Pool.BUSY, 0, 1)
            for number, (task, count) in enumerate(zip(tasks, parts)):
                with writer.when((first <= number) & (last > number)):
                    if count == 1:
                        writer.call(task, context.start, writer(constant(0)), writer(count))
                    else:
                        usable = select(has_pool, self._size(context, count), 1)
                        writer.call(dispatch, Value(f"@{task.name}", POINTER), context.start, writer(usable))
            if self.is_threaded:
                with writer.when(has_pool):
                    pool.release(Pool.BUSY, 0)
        return writer.finish("run")

    def write_python_entry(self) -> None:
        """`call(context, arrays)` reads the addresses out of a tuple of arrays, far faster than Python
        could.
        """
        writer = KernelWriter(self.module, self.isa, (POINTER, POINTER))
        context, arrays = (Words(writer, argument) for argument in writer.arguments)
        for slot in range(self.arguments):
            context.set(
                Context.ARGUMENTS + slot,
                Words(writer, arrays.pointer(context.number(Context.TUPLE_ITEMS) + slot)).pointer(
                    context.number(Context.ARRAY_DATA)
                ),
            )
        self.finish_entry(writer, context, "call")

    def finish_entry(self, writer: KernelWriter, context: Words, name: str) -> None:
        writer.call(self._run, context.start)
        writer.finish(name, exported=True, result=writer(cast(context.number(Context.STATUS), INT32)))

    def constants(self) -> memoryview:
        """All constants in the order of first use, so that prefetching runs on into the next layer's."""
        block = platform.allocate(self._constant_bytes + SLACK)
        for start, values in self._constants.values():
            np.frombuffer(block, values.dtype, values.size, start).reshape(values.shape)[...] = values
        return block

"""Writes a graph's native plan: the launches of its kernels, its branches and its loops.

A subgraph's inputs and outputs are only other names for memory. A branch writes where its `If` is to leave
the result. A loop has two blocks for each value that it carries, and swaps them after each trip:

    copy the first values into the current blocks
    while the condition holds and trips are left:
        run the body: from the current blocks, into the next ones and into a row of each stacked result
        swap the current blocks with the next
    copy the current blocks and the stacked results out

A value that the body updates in place needs only its current block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weldnn import limits
from weldnn.backends.cpu.assembler import Assembler, Label, Operand, number
from weldnn.backends.cpu.constants import ConstantPool, Packed, is_constant
from weldnn.backends.cpu.homes import Home, Memory, new_block, scratch_layout
from weldnn.backends.cpu.steps import Counted, Nested, Scope, Step, WrittenKernel, in_place_pairs, kernels_in
from weldnn.backends.cpu.writer import BAD_INDEX_FLAG
from weldnn.expr import Dim, Expr
from weldnn.graph import Shape, Tensor, known_sizes
from weldnn.graph.symbols import symbols_in
from weldnn.module.bytecode import Failure, NativePlan, Opcode, Register
from weldnn.ops import control
from weldnn.plan.memory import Buffer, Role
from weldnn.plan.symbols import Conditions


def _bytes(tensor: Tensor) -> Dim:
    return tensor.type.size * tensor.dtype.size


def _address_of(register: int) -> Operand:
    return Operand(Register.REGISTERS, 8 * register)


class Planner:
    """`offsets` has the place in the code of each of the builds."""

    def __init__(self, scope: Scope, symbols: Sequence[Expr], offsets: Mapping[int, int]) -> None:
        graph = scope.graph
        tensors = [*graph.inputs.values(), *graph.outputs.values()]
        self.plan = plan = Assembler(len(tensors), symbols)
        self.memory, self.constants = Memory(plan, scope, symbols), ConstantPool()
        self.offsets = offsets
        self._constant_registers: dict[str, int] = {}
        measured = {
            slot: new_block(plan) for slot, t in enumerate(tensors) if not self.memory.is_fixed(t.shape)
        }
        homes = [measured.get(slot, Home(Operand(Register.ARGUMENTS + slot))) for slot in range(len(tensors))]
        conditions = Conditions(graph.assumptions)
        # The runtime has checked those that the inputs decide.
        conditions.take(set(symbols))
        _ScopePlanner(self, scope, homes, set(symbols), conditions, None).emit()
        self._arguments = len(tensors)
        self._in_place = [
            (output - len(graph.inputs), source)
            for output, source in in_place_pairs(scope).items()
            if output not in measured
        ]
        self._measured_outputs = [
            (home.address.register, plan.read(Opcode.OR, plan.size(_bytes(tensors[slot]))).register)
            for slot, home in measured.items()
        ]

    def description(self, kernels: int) -> NativePlan:
        plan = self.plan
        symbols = {symbol.data.name: register for symbol, register in plan.symbols.items()}
        return NativePlan(
            plan.registers,
            self._arguments,
            kernels,
            self._constant_registers,
            list(plan.failures),
            symbols,
            self._measured_outputs,
            self._in_place,
        )

    def constant(self, storage: Any) -> Operand:
        blob, offset = self.constants.place(storage)
        if blob not in self._constant_registers:
            self._constant_registers[blob] = self.plan.new_register()
        return Operand(self._constant_registers[blob], offset)


class _ScopePlanner:
    """Plans one graph, whose inputs and then outputs are at `homes`.

    `known` has the free dimensions that have values. `uncounted_trips` is the register that counts towards
    the limit on trips, inside a loop that may be endless.
    """

    def __init__(
        self,
        planner: Planner,
        scope: Scope,
        homes: Sequence[Home],
        known: set[Expr],
        conditions: Conditions,
        uncounted_trips: int | None,
    ) -> None:
        self._planner, self._plan, self._memory = planner, planner.plan, planner.memory
        self._scope, self._homes, self._known = scope, homes, known
        self._conditions, self._uncounted_trips = conditions, uncounted_trips
        # The buffers that have their room. Those of arguments are named by their slots.
        self._written: set[Buffer | int] = set(range(len(scope.graph.inputs)))

    def emit(self) -> None:
        self._define({})
        self._emit_steps(self._scope.steps)
        graph = self._scope.graph
        for slot, tensor in enumerate(graph.outputs.values(), len(graph.inputs)):
            # No kernel writes an output without elements.
            self._address(Buffer(tensor.dtype, tensor.type.size, Role.ARGUMENT, slot))

    def _emit_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, WrittenKernel):
                self._launch(step)
            elif isinstance(step, Counted):
                self._count(step)
            elif isinstance(step.group.anchor.op, control.If):
                self._branch(step)
            else:
                self._loop(step)

    def _count(self, step: Counted) -> None:
        plan, head, end = self._plan, Label(), Label()
        for kernel in kernels_in(step.steps):
            # Later kernels find these written, even if the loop makes no trip.
            for buffer in (*kernel.buffers(Role.ARENA), *kernel.buffers(Role.ARGUMENT)):
                self._address(buffer)
        plan.define({step.counter: number(0)})
        plan.place(head)
        plan.jump(end, unless=plan.compute(Opcode.LESS, plan.size(step.counter), plan.size(step.trips)))
        self._emit_steps(step.steps)
        plan.define({step.counter: plan.size(step.counter).plus(1)})
        plan.emit(Opcode.POLL, 0)
        plan.jump(head)
        plan.place(end)

    def _define(self, sizes: Mapping[Expr, Operand]) -> None:
        self._plan.define(sizes)
        self._known.update(sizes)
        for test, message in self._conditions.take(self._known).items():
            names = tuple(symbol.data.name for symbol in symbols_in(test))
            self._plan.check(self._plan.size(test), Failure(message, names))

    def _home(self, buffer: Buffer) -> Home:
        """If the buffer is new, the caller must make its room."""
        key = buffer.slot if buffer.role is Role.ARGUMENT else buffer
        home = self._homes[key] if isinstance(key, int) else self._memory.homes[key]
        if key in self._written:
            return Home(home.address)
        self._written.add(key)
        return home

    def _address(self, buffer: Buffer) -> Operand:
        if buffer is BAD_INDEX_FLAG:
            return _address_of(Register.BAD_INDEX)
        address, make_room = self._home(buffer)
        if make_room:
            make_room(self._plan.size(buffer.size * buffer.dtype.size))
        return address

    def _tensor_address(self, step: Nested, tensor: Tensor) -> Operand:
        if tensor.value is not None:
            return self._planner.constant(tensor)
        return self._address(step.group.accessors.views[tensor].buffer)

    def _launch(self, kernel: WrittenKernel) -> None:
        plan, workload = self._plan, kernel.scheduled.workload
        scratch, scratch_bytes = scratch_layout(kernel)

        def operand(parameter: Any) -> Operand:
            if isinstance(parameter, Expr) or parameter in scratch:
                return plan.size(scratch.get(parameter, parameter))
            return self._planner.constant(parameter) if is_constant(parameter) else self._address(parameter)

        split = (
            plan.compute(Opcode.SPLIT, *map(plan.size, workload)) if workload.is_ever_shared else number(0)
        )
        code = Operand(Register.CODE, self._planner.offsets[kernel.build])
        operands = [code, split, *map(plan.size, workload[:2]), *map(operand, kernel.parameters)]
        if pair := kernel.scheduled.copies:
            # With no split and no rows, a launch does nothing.
            is_needed = plan.compute(Opcode.EQUAL, self._are_same(*pair), number(0))
            operands[1:3] = (plan.multiply(is_needed, each) for each in operands[1:3])
        if is_measured := not self._memory.is_fixed(scratch_bytes):
            self._memory.use_scratch(scratch_bytes)
        plan.emit(Opcode.LAUNCH, 2 * kernel.report + (1 if kernel.counts_as_call else 0), *operands)
        if is_measured:
            self._memory.use_scratch(None)
        if measured := kernel.scheduled.measures:
            value = plan.read(Opcode.LOAD, self._address(measured.buffer))
            bounds = (number(-1 - measured.offset), value), (value, number(2**31 - measured.offset))
            is_within = plan.compute(Opcode.AND, *(plan.compute(Opcode.LESS, *pair) for pair in bounds))
            plan.check(is_within, Failure(measured.bad_size, value=value.register))
            self._define({measured.symbol: value.plus(measured.offset)})

    def _are_same(self, first: Buffer, second: Buffer) -> Operand:
        """An empty buffer may have the address of another, so the sizes count too."""
        plan = self._plan
        is_same_size = plan.compute(Opcode.EQUAL, plan.size(first.size), plan.size(second.size))
        is_same_place = plan.compute(Opcode.EQUAL, self._address(first), self._address(second))
        return plan.compute(Opcode.AND, is_same_size, is_same_place)

    def _enter(self, scope: Scope, homes: Sequence[Home], local: Sequence[Expr], trips: int | None) -> None:
        conditions = Conditions.of(scope.graph)
        _ScopePlanner(self._planner, scope, homes, self._known.union(local), conditions, trips).emit()

    def _sizes(self, wanted: Sequence[Shape], given: Sequence[Shape], is_set: Any) -> dict[Expr, Operand]:
        """For each symbol in the `wanted` shapes that `is_set` here, the given size in its place."""
        pairs = (pair for shapes in zip(wanted, given) for pair in zip(*shapes))
        return {
            size: self._plan.size(other) for size, other in pairs if isinstance(size, Expr) and is_set(size)
        }

    def _bind_inputs(self, inputs: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Expr]:
        """Set the free dimensions that only a subgraph's inputs have, and give them."""
        sizes = self._sizes(
            [tensor.shape for tensor in inputs],
            [tensor.shape for tensor in operands],
            lambda size: size.op == "symbol" and size not in self._known,
        )
        self._plan.define(sizes)
        return list(sizes)

    def _branch(self, step: Nested) -> None:
        plan, node = self._plan, step.group.anchor
        assert isinstance(node.op, control.If)
        condition, *operands = (self._tensor_address(step, tensor) for tensor in node.inputs)
        results = [self._home(step.group.accessors.views[tensor].buffer) for tensor in node.outputs]
        otherwise, end = Label(), Label()
        plan.jump(otherwise, unless=plan.read(Opcode.LOAD_BYTE, condition))
        for scope, label in zip(step.scopes, (otherwise, end)):
            local = self._bind_inputs(list(scope.graph.inputs.values()), node.inputs[1:])
            self._enter(scope, [*map(Home, operands), *results], local, self._uncounted_trips)
            given = [tensor.shape for tensor in scope.graph.outputs.values()]
            sizes = self._sizes([tensor.shape for tensor in node.outputs], given, node.op.owns)
            plan.define(sizes)
            if label is otherwise:
                plan.jump(end)
            plan.place(label)
        self._known.update(sizes)
        self._define({})

    def _loop(self, step: Nested) -> None:
        plan, node, (body,) = self._plan, step.group.anchor, step.scopes
        op = node.op
        assert isinstance(op, control.Loop)
        inputs, results = list(body.graph.inputs.values()), list(body.graph.outputs.values())
        trips_address, condition, *operands = (self._tensor_address(step, tensor) for tensor in node.inputs)
        known_trips = known_sizes(node.inputs[0])
        trips = plan.size(known_trips[0]) if known_trips else plan.read(Opcode.LOAD, trips_address)
        trip, goes_on = plan.read(Opcode.OR, number(0)), plan.read(Opcode.LOAD_BYTE, condition)
        local = self._bind_inputs(inputs[2:], node.inputs[2:])
        # The compiler leaves out a condition that the body only passes on.
        conditions = [Home(_address_of(goes_on.register))] if len(results) > len(node.outputs) else []
        carried, rows = inputs[2 : 2 + op.carried], results[len(conditions) + op.carried :]
        current, following = ([new_block(plan) for _ in carried] for _ in range(2))
        for home, source, tensor in zip(current, operands, carried):
            plan.emit(Opcode.RESERVE, home.address.register, plan.size(_bytes(tensor)))
            plan.emit(Opcode.COPY, 0, home.address, source, plan.size(_bytes(tensor)))
        pairs = in_place_pairs(body)
        for place, tensor in enumerate(carried):
            result = len(conditions) + place
            if pairs.get(len(inputs) + result) == 2 + place and results[result].shape == tensor.shape:
                following[place] = Home(current[place].address)
        stacks = [
            _Stack(plan, row, result, trip, op) for row, result in zip(rows, node.outputs[op.carried :])
        ]
        uncounted = self._uncounted_trips
        may_be_endless = not known_trips or (known_trips[0] >= control.UNCOUNTED_TRIPS) == 1
        if may_be_endless and uncounted is None:
            uncounted = plan.read(Opcode.OR, number(0)).register

        head, end = Label(), Label()
        plan.place(head)
        plan.jump(end, unless=goes_on)
        plan.jump(end, unless=plan.compute(Opcode.LESS, trip, trips))
        if may_be_endless and uncounted is not None:
            is_uncounted = plan.compute(Opcode.LESS, number(control.UNCOUNTED_TRIPS - 1), trips)
            plan.emit(Opcode.ADD, uncounted, Operand(uncounted), is_uncounted)
            is_within = plan.compute(Opcode.LESS, Operand(uncounted, -1), number(limits.LOOP_TRIPS))
            plan.check(is_within, Failure(control.endless_message()))
        always = self._planner.constant(Packed.of(np.array(True)))
        homes = [Home(_address_of(trip.register)), Home(always), *current, *map(Home, operands[op.carried :])]
        self._enter(body, [*homes, *conditions, *following, *(each.row for each in stacks)], local, uncounted)
        for stack in stacks:
            stack.check_row()
        shapes = [tensor.shape for tensor in carried]
        plan.define(self._sizes(shapes, [t.shape for t in results[len(conditions) :]], local.__contains__))
        for home, other in zip(current, following):
            if home.address != other.address:
                plan.emit(Opcode.SWAP, home.address.register, number(other.address.register))
        plan.move(trip.register, trip.plus(1))
        plan.emit(Opcode.POLL, 0)
        plan.jump(head)
        plan.place(end)

        sizes = self._sizes([tensor.shape for tensor in node.outputs], shapes, op.owns)
        self._known.update(symbol for stack in stacks for symbol in stack.sizes)
        self._define(sizes | {t.shape[0]: trip for t in node.outputs[op.carried :] if op.owns(t.shape[0])})
        for home, tensor in zip([*current, *(stack.block for stack in stacks)], node.outputs):
            plan.emit(
                Opcode.COPY, 0, self._tensor_address(step, tensor), home.address, plan.size(_bytes(tensor))
            )


class _Stack:
    """A loop's result that has a row for each trip. The body writes straight into the row."""

    def __init__(self, plan: Assembler, row: Tensor, result: Tensor, trip: Operand, op: control.Loop) -> None:
        self._plan, self._trip, self._item_bytes = plan, trip, row.dtype.size
        self.block = new_block(plan)
        self.row = Home(Operand(plan.new_register()), self._make_room)
        # The row's sizes that the body decides. Without a trip they are 0.
        self.sizes = {own: size for own, size in zip(result.shape[1:], row.shape) if op.owns(own)}
        plan.define(dict.fromkeys(self.sizes, number(0)))

    def _make_room(self, row_bytes: Operand) -> None:
        plan = self._plan
        start = plan.multiply(self._trip, row_bytes)
        stop = plan.add(start, row_bytes)
        is_within = plan.compute(Opcode.LESS, stop, number(limits.TENSOR_ELEMENTS * self._item_bytes + 1))
        plan.check(is_within, Failure(control.TOO_MANY_ROWS))
        plan.emit(Opcode.RESERVE, self.block.address.register, stop)
        plan.emit(Opcode.ADD, self.row.address.register, self.block.address, start)

    def check_row(self) -> None:
        plan = self._plan
        for own, size in self.sizes.items():
            pairs = (self._trip, number(0)), (plan.size(own), plan.size(size))
            is_first, is_same = (plan.compute(Opcode.EQUAL, *pair) for pair in pairs)
            plan.check(plan.compute(Opcode.OR, is_first, is_same), Failure(control.CHANGING_ROWS))
            plan.define({own: plan.size(size)})

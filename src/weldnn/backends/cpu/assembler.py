"""Writes the instructions of a native plan, which `module/bytecode.py` describes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from weldnn.errors import NeedsStaticShapes
from weldnn.expr import Dim, Expr, as_expr
from weldnn.module.bytecode import HEADER_WORDS, OPERAND_WORDS, Failure, Opcode, Register, Status

_OPCODES = {
    "floor_divide": Opcode.FLOOR_DIVIDE,
    "modulo": Opcode.MODULO,
    "minimum": Opcode.MINIMUM,
    "maximum": Opcode.MAXIMUM,
    "less": Opcode.LESS,
    "equal": Opcode.EQUAL,
    "and": Opcode.AND,
    "or": Opcode.OR,
    "xor": Opcode.XOR,
}


class Operand(NamedTuple):
    """A register's value plus a number."""

    register: int
    number: int = 0

    def plus(self, number: int) -> Operand:
        return Operand(self.register, self.number + number)


class Label:
    """A place in the plan, for jumps."""


class Instruction(NamedTuple):
    opcode: int
    result: int | Label
    operands: list[Operand]


_Code: TypeAlias = "list[Instruction | Label]"


def number(value: int) -> Operand:
    return Operand(Register.ZERO, value)


class Assembler:
    """The setup has the instructions that run once for each set of sizes, and the body those of every run."""

    def __init__(self, arguments: int, symbols: Sequence[Expr]) -> None:
        self.registers = Register.ARGUMENTS + arguments
        self.symbols = {symbol: self.new_register() for symbol in symbols}
        self.failures: dict[Failure, int] = {}
        self._setup: _Code = []
        self._body: _Code = []
        # The registers that keep their values from the end of the setup on.
        self._fixed = {Register.ZERO, Register.THREADS, Register.WORKSPACE, *self.symbols.values()}
        # Sizes that the setup computes, and those that the body has computed since its last label.
        self._fixed_sizes: dict[Expr, Operand] = {}
        self._recent_sizes: dict[Expr, Operand] = {}

    def new_register(self, count: int = 1) -> int:
        self.registers += count
        return self.registers - count

    def emit(self, opcode: int, result: int | Label, *operands: Operand) -> None:
        self._body.append(Instruction(opcode, result, list(operands)))

    def place(self, label: Label) -> None:
        self._body.append(label)
        self._recent_sizes.clear()

    def jump(self, label: Label, unless: Operand = Operand(Register.ZERO)) -> None:  # noqa: B008
        self.emit(Opcode.JUMP_IF_ZERO, label, unless)

    def move(self, register: int, value: Operand) -> None:
        self.emit(Opcode.OR, register, value)

    def check(self, condition: Operand, failure: Failure) -> None:
        self.emit(
            Opcode.CHECK, Status.FAILED + self.failures.setdefault(failure, len(self.failures)), condition
        )

    def read(self, opcode: int, *operands: Operand) -> Operand:
        """The result of an instruction that must run at this point of the body."""
        self.emit(opcode, result := self.new_register(), *operands)
        return Operand(result)

    def compute(self, opcode: int, *operands: Operand, result: int | None = None) -> Operand:
        """The result of arithmetic, which goes into the setup if its operands allow that."""
        result = self.new_register() if result is None else result
        is_fixed = self._fixed.issuperset(operand.register for operand in operands)
        (self._setup if is_fixed else self._body).append(Instruction(opcode, result, list(operands)))
        if is_fixed:
            self._fixed.add(result)
        return Operand(result)

    def define(self, sizes: Mapping[Expr, Operand]) -> None:
        """Give values to free dimensions that data decides, all at once."""
        copies = (
            [self.read(Opcode.OR, value) for value in sizes.values()] if len(sizes) > 1 else sizes.values()
        )
        for symbol, value in zip(sizes, copies):
            if symbol not in self.symbols:
                self.symbols[symbol] = self.new_register()
            self.move(self.symbols[symbol], value)
        self._recent_sizes.clear()

    def add(self, left: Operand, right: Operand) -> Operand:
        if Register.ZERO in (left.register, right.register):
            return Operand(left.register + right.register, left.number + right.number)
        return self.compute(Opcode.ADD, left, right)

    def multiply(self, left: Operand, right: Operand) -> Operand:
        return left if right == number(1) else self.compute(Opcode.MULTIPLY, left, right)

    def size(self, size: Dim) -> Operand:
        """Integer arithmetic on the free dimensions."""
        node = as_expr(size)
        if node.is_constant:
            return number(int(node.low))
        if node in self.symbols:
            return Operand(self.symbols[node])
        found = self._fixed_sizes.get(node) or self._recent_sizes.get(node)
        if found is None:
            found = self._evaluate(node, [self.size(arg) for arg in node.args])
            (self._fixed_sizes if found.register in self._fixed else self._recent_sizes)[node] = found
        return found

    def _evaluate(self, node: Expr, args: list[Operand]) -> Operand:
        match node.op:
            case "sum":
                terms = map(self.multiply, args, map(number, node.data[1]))
                return functools.reduce(self.add, terms).plus(node.data[0])
            case "product":
                return functools.reduce(self.multiply, args)
            case "cast":
                return args[0]
            case "less_equal":
                return self.compute(Opcode.LESS, args[0], args[1].plus(1))
            case "select" | "guard":
                condition, chosen, otherwise = args
                opposite = self.compute(Opcode.EQUAL, condition, number(0))
                return self.add(self.multiply(chosen, condition), self.multiply(otherwise, opposite))
        if node.op not in _OPCODES:
            raise NeedsStaticShapes(f"{node} is not integer arithmetic on free dimensions")
        return self.compute(_OPCODES[node.op], *args)

    def ask_python(self, status: int) -> None:
        """Stop the setup with a status, and go on from here at the next call."""
        self._setup += [Instruction(Opcode.STOP, after := Label(), [number(status)]), after]

    def encode(self) -> np.ndarray:
        start = Label()
        code = [*self._setup, start, *self._body, Instruction(Opcode.STOP, start, [number(Status.DONE)])]
        places, length = {}, 0
        for item in code:
            if isinstance(item, Label):
                places[item] = length
            else:
                length += HEADER_WORDS + OPERAND_WORDS * max(len(item.operands), 2)
        words: list[int] = []
        for item in code:
            if isinstance(item, Instruction):
                # The interpreter fetches two operands before it looks at the opcode.
                operands = [*item.operands, number(0), number(0)][: max(len(item.operands), 2)]
                result = places[item.result] if isinstance(item.result, Label) else item.result
                words += [item.opcode, HEADER_WORDS + OPERAND_WORDS * len(operands), result]
                words += [word for operand in operands for word in operand]
        return np.array(words, np.int64)

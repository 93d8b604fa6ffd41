"""Writes the instructions of a native plan, which `module/bytecode.py` describes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from weldnn.errors import NeedsStaticShapes
from weldnn.expr import Dim, Expr, as_expr
from weldnn.module.bytecode import HEADER_WORDS, OPERAND_WORDS, Opcode, Register, Status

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
    """`setup` has the instructions that run once for each set of sizes, and `body` those of every run."""

    def __init__(self, arguments: int, symbols: Sequence[Expr]) -> None:
        self.registers = Register.ARGUMENTS + arguments
        self.setup: _Code = []
        self.body: _Code = []
        self._sizes = {symbol: Operand(self.new_register()) for symbol in symbols}

    def new_register(self) -> int:
        self.registers += 1
        return self.registers - 1

    def compute(self, opcode: int, *operands: Operand, result: int | None = None) -> Operand:
        """Add an instruction to the setup, and give its result."""
        result = self.new_register() if result is None else result
        self.setup.append(Instruction(opcode, result, list(operands)))
        return Operand(result)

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
        if node not in self._sizes:
            self._sizes[node] = self._evaluate(node, [self.size(arg) for arg in node.args])
        return self._sizes[node]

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
        self.setup += [Instruction(Opcode.STOP, after := Label(), [number(status)]), after]

    def encode(self) -> np.ndarray:
        start = Label()
        code = [*self.setup, start, *self.body, Instruction(Opcode.STOP, start, [number(Status.DONE)])]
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

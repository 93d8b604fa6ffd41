"""Generated code's view of the blocks of 64-bit words that it shares with Python and with other threads."""

from __future__ import annotations

from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER, LlvmWriter, typed
from weldnn.expr import BOOL, INDEX, Dim, Expr, as_expr
from weldnn.module.bytecode import OPERAND_WORDS


class StructView:
    def __init__(self, writer: LlvmWriter, pointer: Value) -> None:
        self.writer = writer
        self.start = pointer

    def address(self, word: Dim) -> Value:
        return self.writer.advance(self.start, self.writer(as_expr(word)), INDEX)

    def part(self, word: Dim) -> StructView:
        return StructView(self.writer, self.address(word))

    def pointer(self, word: Dim) -> Value:
        return self.writer.read(self.address(word), POINTER)

    def follow(self, word: Dim) -> StructView:
        return StructView(self.writer, self.pointer(word))

    def number(self, word: Dim, bounds: tuple[int, int] | None = None) -> Expr:
        return self.writer.bind(self.writer.read(self.address(word), INDEX), bounds)

    def operand(self, place: int, registers: StructView, bounds: tuple[int, int] | None = None) -> Expr:
        """The value of one of an instruction's operands, which start here."""
        word = place * OPERAND_WORDS
        return self.writer.bind(
            self.writer(registers.number(self.number(word)) + self.number(word + 1)), bounds
        )

    def set(self, word: Dim, value: Value | Dim) -> None:
        self.writer.write(
            self.address(word), value if isinstance(value, Value) else self.writer(as_expr(value))
        )

    # Atomic accesses. What a thread wrote before it released a word is visible to one that then acquires it.

    def acquire(self, word: Dim) -> Expr:
        text = f"load atomic i64, {typed(self.address(word))} acquire, align 8"
        return self.writer.bind(self.writer.instruction(text, INDEX))

    def release(self, word: Dim, value: Dim) -> None:
        self.writer.line(f"store atomic {self._typed(value)}, {typed(self.address(word))} release, align 8")

    def update(self, word: Dim, operation: str, value: Dim) -> None:
        """`operation` is "add" or "max"."""
        text = f"atomicrmw {operation} {typed(self.address(word))}, {self._typed(value)} acq_rel"
        self.writer.instruction(text, INDEX)

    def exchange(self, word: Dim, old: Dim, new: Dim) -> Expr:
        """Whether the word held `old`, in which case it now holds `new`."""
        text = f"cmpxchg {typed(self.address(word))}, {self._typed(old)}, {self._typed(new)} acq_rel acquire"
        pair = self.writer.instruction(text, BOOL)
        return self.writer.bind(self.writer.instruction(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL))

    def _typed(self, value: Dim) -> str:
        return typed(self.writer(as_expr(value)))


def as_pointer(writer: LlvmWriter, address: Expr) -> Value:
    return writer.instruction(f"inttoptr {typed(writer(address))} to ptr", POINTER)


def as_number(writer: LlvmWriter, pointer: Value) -> Expr:
    return writer.bind(writer.instruction(f"ptrtoint {typed(pointer)} to i64", INDEX))

"""The native half of the thread pool: handing out a kernel's parts, and the workers' loop.

The caller never waits for a worker to start: it takes back any part that is still in its mailbox. So a worker
that is asleep, descheduled or lost in a fork costs speed, and nothing else.
"""

from __future__ import annotations

from weldnn.backends.cpu.frame import Context, Life, Mailbox, Pool, State
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER, Function, Module, typed
from weldnn.expr import BOOL, INDEX, INT32, Dim, Expr, as_expr, constant, equal

# A few tenths of a millisecond: longer than the gap between calls in a loop, and far from a busy core at 5
# Hz.
_SPINS_BEFORE_SLEEP = 8192
_SPINS_BEFORE_YIELD = 2048


class Words:
    """Access to a block of 64-bit words."""

    def __init__(self, writer: KernelWriter, pointer: Value) -> None:
        self.writer = writer
        self.start = pointer

    def address(self, word: Dim) -> Value:
        return self.writer.advance(self.start, self.writer(as_expr(word)), INDEX)

    def pointer(self, word: Dim) -> Value:
        return self.writer.read(self.address(word), POINTER)

    def number(self, word: Dim, bounds: tuple[int, int] | None = None) -> Expr:
        return self.writer.bind(self.writer.read(self.address(word), INDEX), bounds)

    def set(self, word: Dim, value: Value | Dim) -> None:
        self.writer.write(
            self.address(word), value if isinstance(value, Value) else self.writer(as_expr(value))
        )

    def acquire(self, word: Dim) -> Expr:
        text = f"load atomic i64, {typed(self.address(word))} acquire, align 8"
        return self.writer.bind(self.writer.instruction(text, INDEX))

    def release(self, word: Dim, value: int) -> None:
        self.writer.line(f"store atomic i64 {value:d}, {typed(self.address(word))} release, align 8")

    def exchange(self, word: Dim, old: int, new: int) -> Expr:
        """Whether the word held `old`, in which case it now holds `new`."""
        pair = self.writer.instruction(
            f"cmpxchg {typed(self.address(word))}, i64 {old:d}, i64 {new:d} acq_rel acquire", BOOL
        )
        return self.writer.bind(self.writer.instruction(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL))


def write_dispatcher(module: Module, isa: InstructionSet) -> Function:
    """`dispatch(task, context, parts)` runs `task(context, part, parts)` for every part, and returns
    when all have.
    """
    writer = KernelWriter(module, isa, (POINTER, POINTER, INDEX))
    task, context, count = writer.arguments
    parts = writer.bind(count, (1, 2**16))
    pool = Words(writer, Words(writer, context).pointer(Context.POOL))

    def mailbox(part: Expr) -> Words:
        return Words(writer, pool.address(part * int(Mailbox.WORDS)))

    with writer.loop(parts, 1) as part:
        box = mailbox(part)
        for word, value in ((Mailbox.TASK, task), (Mailbox.CONTEXT, context), (Mailbox.PARTS, count)):
            box.set(word, value)
        box.release(Mailbox.STATE, State.POSTED)
    with writer.loop(parts, 1) as part:
        box = mailbox(part)
        with writer.when(~equal(box.acquire(Mailbox.LIFE), Life.AWAKE)):
            with writer.when(box.exchange(Mailbox.LIFE, Life.ASLEEP, Life.AWAKE)):
                writer.call_address(pool.pointer(Pool.POST).text, INT32, 1, box.address(Mailbox.SEMAPHORE))
            with writer.when(box.exchange(Mailbox.LIFE, Life.UNBORN, Life.AWAKE)):
                box.set(Mailbox.PART, part)
                arguments = (
                    box.address(Mailbox.THREAD),
                    Value("null", POINTER),
                    pool.pointer(Pool.WORKER),
                    box.start,
                )
                failure = writer.call_address(pool.pointer(Pool.CREATE_THREAD).text, INT32, 1, *arguments)
                with writer.when(~equal(writer.bind(failure), 0)):
                    box.set(Mailbox.THREAD, 0)
    writer.call_address(task.text, None, 1, context, writer(constant(0)), count)
    with writer.loop(parts, 1) as part:
        _take(writer, mailbox(part), part)
    with writer.loop(parts, 1) as part:
        box, spins = mailbox(part), writer.new_local(constant(0))
        with writer.repeat() as again:
            is_working = ~equal(box.acquire(Mailbox.STATE), State.IDLE)
            with writer.when(is_working), writer.when(_spin(writer, spins) > _SPINS_BEFORE_YIELD):
                writer.call_address(pool.pointer(Pool.YIELD).text, INT32, 1)
            again.append(writer(is_working))
    return writer.finish("dispatch")


def write_worker(module: Module, isa: InstructionSet) -> None:
    """`worker(mailbox)`, the body of each thread."""
    writer = KernelWriter(module, isa, (POINTER,))
    box = Words(writer, writer.arguments[0])
    part = box.number(Mailbox.PART)
    pool = Words(writer, box.address(part * -int(Mailbox.WORDS)))
    spins = writer.new_local(constant(0))
    with isa.default_float_mode(writer), writer.repeat() as again:
        state = box.acquire(Mailbox.STATE)
        with writer.when(equal(state, State.POSTED)):
            _take(writer, box, part)
            writer.put(spins, writer(constant(0)))
        count = _spin(writer, spins)
        with writer.when(equal(count % _SPINS_BEFORE_YIELD, 0)):
            writer.call_address(pool.pointer(Pool.YIELD).text, INT32, 1)
        with writer.when(count > _SPINS_BEFORE_SLEEP):
            box.release(Mailbox.LIFE, Life.ASLEEP)
            writer.call_address(pool.pointer(Pool.WAIT).text, INT32, 1, box.address(Mailbox.SEMAPHORE))
            writer.put(spins, writer(constant(0)))
        again.append(writer(~equal(state, State.STOP)))
    writer.finish("worker", exported=True, result=Value("null", POINTER))


def _take(writer: KernelWriter, box: Words, part: Expr) -> None:
    with (
        writer.when(equal(box.acquire(Mailbox.STATE), State.POSTED)),
        writer.when(box.exchange(Mailbox.STATE, State.POSTED, State.TAKEN)),
    ):
        arguments = box.pointer(Mailbox.CONTEXT), writer(part), writer(box.number(Mailbox.PARTS))
        writer.call_address(box.pointer(Mailbox.TASK).text, None, 1, *arguments)
        box.release(Mailbox.STATE, State.IDLE)


def _spin(writer: KernelWriter, spins: Value) -> Expr:
    writer.isa.relax(writer)
    count = writer.bind(writer.get(spins), (0, 2**62)) + 1
    writer.put(spins, writer(count))
    return count

"""The kernel writer: turns expressions into statements, whatever the language.

A schedule opens loops and branches and hands over expressions. The writer emits each expression once for each
scope, so schedules need not share work by hand. A subclass renders a few primitives in its language.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from weldnn.codegen.halves import convert_half
from weldnn.expr import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    INDEX,
    INT32,
    INT64,
    Dim,
    DType,
    Expr,
    Scalar,
    all_of,
    as_expr,
    cast,
    constant,
    equal,
    minimum,
    placeholder,
    rarely_each,
    select,
    substitute,
    variable,
)
from weldnn.expr.arithmetic import REDUCERS, Storage, apply, binary, neutral
from weldnn.expr.functions import EXPANSIONS, expand

# How many terms a float sum adds up in one accumulator, which keeps its error below 1e-5.
SUM_BLOCK = 128
# The same for the accumulators of a matmul, which fill the registers and so are costly to spill.
MATMUL_SUM_BLOCK = 4096


class Value(msgspec.Struct, frozen=True, gc=False):
    """A result in the kernel: its name or literal in the target language, and its type."""

    text: str
    dtype: DType
    lanes: int = 1


class Writer(abc.ABC):
    # The keys of `EXPANSIONS` that the target has an instruction for, and "float16" if it converts those.
    native: frozenset[str] = frozenset()
    # A reduction with no more terms than this is fully unrolled.
    unrolled_terms = 9

    def __init__(self) -> None:
        self._values: dict[Any, Value] = {}
        self._scopes: list[list[Any]] = [[]]
        self._bound: set[Expr] = set()
        # For each float accumulator: how many times the open loops add to it, at most.
        self._term_counts: dict[Value, int] = {}
        # The vector lanes that may touch memory, if not all.
        self.mask: Expr | None = None

    # What a language supplies.

    @abc.abstractmethod
    def literal(self, value: Any, dtype: DType) -> Value: ...

    @abc.abstractmethod
    def symbol(self, symbol: Expr) -> Value:
        """The size of a free dimension."""

    @abc.abstractmethod
    def primitive(self, op: str, dtype: DType, args: Sequence[Value]) -> Value:
        """One of `PRIMITIVES`, or cast, bitcast, or the truncating quotient or remainder.

        `dtype` is the result's. Integers wrap, a divisor is never 0 or -1, and minimum and maximum keep NaN.
        """

    @abc.abstractmethod
    def load(self, storage: Storage, offset: Expr) -> Value:
        """`storage` is a `Buffer`, or has the constants in its `value`."""

    @abc.abstractmethod
    def store(self, storage: Storage, offset: Expr, value: Expr) -> None: ...

    @abc.abstractmethod
    def flag_bad_index(self, condition: Expr) -> None:
        """Make the run end in an `InputError` if `condition` holds."""

    @abc.abstractmethod
    def local(self, dtype: DType, lanes: int = 1) -> Value:
        """A new mutable variable, for `get` and `put`."""

    @abc.abstractmethod
    def get(self, local: Value) -> Value: ...

    @abc.abstractmethod
    def put(self, local: Value, value: Value) -> None: ...

    @abc.abstractmethod
    def render_loop(
        self, start: Expr, stop: Expr, step: Expr, unroll: int
    ) -> contextlib.AbstractContextManager[Value]:
        """Open a loop and give its counter."""

    @abc.abstractmethod
    def render_branch(self, condition: Value) -> contextlib.AbstractContextManager[None]: ...

    # What schedules use.

    def __call__(self, node: Expr) -> Value:
        """Emit an expression, unless this scope or one around it already has."""
        value = self._values.get(node)
        if value is None:
            value = self._values[node] = self._emit(node)
            self._scopes[-1].append(node)
        return value

    def remember(self, key: Any, value: Value) -> None:
        """Keep a value until the scope ends."""
        self._values[key] = value
        self._scopes[-1].append(key)

    def forget_values(self) -> None:
        """Call this before inserting code at the kernel's start, where no emitted value exists yet."""
        self._values.clear()

    def recall(self, key: Any) -> Value | None:
        return self._values.get(key)

    def define(self, name: Expr, value: Value) -> Expr:
        """Give a variable its value until the scope ends."""
        self.remember(name, value)
        self._bound.add(name)
        return name

    def bind(self, value: Value, bounds: tuple[Any, Any] | None = None) -> Expr:
        """An expression that stands for an emitted value."""
        return self.define(placeholder(value.dtype, value.lanes, bounds), value)

    def opaque(self, size: Dim) -> Expr:
        """An index computed once here. The simplifier sees only its bounds, so it cannot expand it again."""
        size = as_expr(size)
        return self.bind(self(size), (size.low, size.high)) if size.args else size

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is emitted inside is forgotten afterwards, so later loads see later stores."""
        self._scopes.append([])
        try:
            yield
        finally:
            for key in self._scopes.pop():
                self._values.pop(key, None)
                self._bound.discard(key)

    @contextlib.contextmanager
    def loop(
        self, stop: Dim, start: Dim = 0, step: Dim = 1, counter: Expr | None = None, unroll: int = 0
    ) -> Iterator[Expr]:
        """Count from `start`, which is not negative, to below `stop`.

        `counter` is a variable to use for that. `unroll` is a hint to a GPU's compiler.
        """
        first, last = as_expr(start), as_expr(stop)
        if counter is None and (first + step >= last) == 1 and (first < last) == 1:
            with self.scope():
                yield first
            return
        with self.render_loop(first, last, as_expr(step), unroll) as value, self.scope():
            yield self.define(variable(last) if counter is None else counter, value)

    def loop_over(self, counter: Expr) -> contextlib.AbstractContextManager[Expr]:
        return self.loop(counter.data.extent, counter=counter)

    @contextlib.contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        with self.render_branch(self(as_expr(condition, BOOL))), self.scope():
            yield

    def when_any(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        """A branch that is seldom taken, and then by all lanes, if `condition` holds in any."""
        return self.when(condition)

    @contextlib.contextmanager
    def masked(self, condition: Expr) -> Iterator[None]:
        """Inside, vector lanes where `condition` is false touch no memory."""
        outer = self.mask
        if condition != 1:
            self.mask = condition if outer is None else outer & condition
        try:
            with self.scope():
                yield
        finally:
            self.mask = outer

    def new_local(self, initial: Expr, lanes: int = 1) -> Value:
        local = self.local(initial.dtype, max(lanes, initial.lanes))
        self.put(local, self(initial))
        return local

    def value_of(self, local: Value) -> Expr:
        """What a local variable holds at this point."""
        return self.bind(self.get(local))

    def assign(self, local: Value, value: Expr) -> None:
        self.put(local, self(value))

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Loop-invariant code motion: emit the parts of `roots` that the loops about to open don't change."""
        visited: set[Expr] = set()
        stack = list(roots)
        while stack:
            node = stack.pop()
            if node in visited or not node.args or node in self._values:
                continue
            visited.add(node)
            if all(name in self._bound or name.data.name == "lane" for name in node.variables):
                self(node)
            else:
                stack += node.args[:1] if node.op == "guard" else node.usual_args

    # Lowering.

    def _emit(self, node: Expr) -> Value:
        op, args = node.op, node.args
        if op == "constant":
            return self.literal(node.low, node.dtype)
        if op == "symbol":
            return self.symbol(node)
        if op == "load":
            return self.load(node.data, args[0])
        if op == "sum":
            return self._sum(node)
        if op == "product":
            return functools.reduce(lambda a, b: self.primitive("multiply", INDEX, (a, b)), map(self, args))
        if op == "guard":
            return self._guard(node)
        if op == "rarely":
            return self._rarely(node)
        if op == "reduce":
            return self.reduce(node)
        lowered = self.lower(node)
        if lowered is not None:
            return self(lowered)
        assert op != "variable", f"{node} is used outside its loop"
        return self.primitive(op, node.dtype, [self(arg) for arg in args])

    def lower(self, node: Expr) -> Expr | None:
        """The same value in simpler operations, or None for a primitive."""
        op, args = node.op, node.args
        if op in EXPANSIONS and op not in self.native:
            return expand(op, *args)
        if op == "cast":
            halves = {node.dtype, args[0].dtype} & {FLOAT16, BFLOAT16}
            if halves and halves.pop().name not in self.native:
                return convert_half(args[0], node.dtype)
        elif op in ("floor_divide", "modulo"):
            return _floor_division(op, *args)
        elif op == "checked":
            valid = (args[0] >= 0) & (args[0] < cast(args[1], INT64))
            self.flag_bad_index(~valid if self.mask is None or valid.lanes == 1 else ~valid & self.mask)
            return cast(select(valid, args[0], 0), INDEX)
        return None

    def _sum(self, node: Expr) -> Value:
        offset, factors = node.data
        terms = sorted(zip(node.args, factors), key=lambda term: term[0].lanes)
        if offset:
            parts = self(node - offset), self.literal(offset, INDEX)
        elif len(terms) == 1:
            return self.primitive("multiply", INDEX, (self(node.args[0]), self.literal(factors[0], INDEX)))
        else:
            # Older terms first: those of outer loops, whose partial sums other offsets share.
            last = terms[-1][0] * terms[-1][1]
            parts = self(node - last), self(last)
        return self.primitive("add", INDEX, parts)

    def _guard(self, node: Expr) -> Value:
        condition, chosen, otherwise = node.args
        parts = _conjuncts(condition)
        uniform = all_of(part for part in parts if part.lanes == 1)
        varying = all_of(part for part in parts if part.lanes > 1)
        result = self.local(node.dtype, node.lanes)
        if otherwise.is_constant:
            self.put(result, self(otherwise))
        with self.when(uniform):
            # Emit the condition before it becomes the mask: a bounds check inside it needs the outer mask.
            self(varying)
            with self.masked(varying):
                value = self(chosen)
            if varying != 1:
                with self.masked(~varying):
                    other = self(otherwise)
                value = self.primitive("select", node.dtype, (self(varying), value, other))
            self.put(result, value)
        if not otherwise.is_constant and uniform != 1:
            with self.when(~uniform):
                self.put(result, self(otherwise))
        return self.get(result)

    def _rarely(self, node: Expr) -> Value:
        condition, rare, usual = node.args[0], node.args[1::2], node.args[2::2]
        variables = [self.new_local(value, node.lanes) for value in usual]
        with self.when_any(condition):
            for local, *choices in zip(variables, rare, usual):
                self.put(local, self(select(condition, *choices)))
        for result, local in zip(rarely_each(condition, rare, usual), variables):
            self.remember(result, self.get(local))
        return self(node)

    def reduce(self, node: Expr) -> Value:
        """Emit a reduction as plain loops. Backends override this to spread it over lanes or threads."""
        body, *axes = node.args
        combine = functools.partial(combine_terms, node.data)
        extents = [axis.data.extent for axis in axes]
        if (
            all(extent.is_constant for extent in extents)
            and math.prod(map(int, extents)) <= self.unrolled_terms
        ):
            points = itertools.product(*(range(extent) for extent in extents))
            return self(functools.reduce(combine, (substitute(body, dict(zip(axes, at))) for at in points)))
        accumulator = self.new_local(neutral(node.data, node.dtype), node.lanes)
        with self.reduction_loops([node], [accumulator], axes, lambda: self.hoist([body])) as (partial,):
            self.put(partial, self(combine(self.value_of(partial), body)))
        return self.get(accumulator)

    @contextlib.contextmanager
    def reduction_loops(
        self,
        nodes: Sequence[Expr],
        accumulators: Sequence[Value],
        axes: Sequence[Expr],
        before_loop: Callable[[], None] = lambda: None,
        unrolling: Callable[[Expr], int] = lambda _: 0,
    ) -> Iterator[Sequence[Value]]:
        """Loops over `axes` for reductions into `accumulators`. Gives those that the innermost loop updates.

        Those of a long float sum are partial sums, each of a block of terms. See `summing_loop`.
        """
        sums = [place for place, node in enumerate(nodes) if node.data == "sum"]
        partials = list(accumulators)
        with contextlib.ExitStack() as loops:
            for axis in axes:
                before_loop()
                outer = [partials[place] for place in sums]
                loop = self.summing_loop(axis.data.extent, outer, counter=axis, unroll=unrolling(axis))
                for place, partial in zip(sums, loops.enter_context(loop)[1]):
                    partials[place] = partial
            yield partials

    @contextlib.contextmanager
    def summing_loop(
        self,
        trips: Dim,
        accumulators: Sequence[Value],
        block: int = SUM_BLOCK,
        levels: int = 3,
        counter: Expr | None = None,
        unroll: int = 0,
    ) -> Iterator[tuple[Expr, Sequence[Value]]]:
        """A loop that adds to `accumulators`. Gives its counter, and the accumulators to use inside it.

        A float32 sum of a million terms drifts by a percent, as each is rounded to the last bit of a large
        sum. So no float accumulator gets more than about `block` terms, counting those of the summing loops
        around this one. A longer loop is cut into up to `levels` nested loops, each of which has accumulators
        of its own and then adds those to the ones outside it.
        """
        trips = as_expr(trips)
        floats = [each for each in accumulators if each.dtype.is_float]
        steps = [block**level for level in reversed(range(1, levels)) if floats and trips.high > block**level]
        start, stop, length = constant(0), trips, trips.high
        with contextlib.ExitStack() as loops:
            for step in (*steps, 1):
                count = -(-length // step)
                if floats:
                    terms = self._term_counts.get(floats[0], 1)
                    if terms > 1 and terms * count > block:
                        partials = loops.enter_context(self._partial_sums(floats))
                        inner = dict(zip(floats, partials))
                        accumulators, floats, terms = [inner.get(x, x) for x in accumulators], partials, 1
                    self._term_counts[floats[0]] = terms * count
                    loops.callback(self._term_counts.__setitem__, floats[0], terms)
                if step > 1:
                    start = loops.enter_context(self.loop(stop, start, step))
                    stop, length = minimum(start + step, trips), step
            yield loops.enter_context(self.loop(stop, start, counter=counter, unroll=unroll)), accumulators

    @contextlib.contextmanager
    def _partial_sums(self, accumulators: Sequence[Value]) -> Iterator[list[Value]]:
        partials = [self.new_local(constant(0, each.dtype), each.lanes) for each in accumulators]
        yield partials
        for outer, partial in zip(accumulators, partials):
            self.put(outer, self.primitive("add", outer.dtype, (self.get(outer), self.get(partial))))


def combine_terms(kind: str, accumulator: Expr, term: Expr) -> Expr:
    """One step of a reduction. A float sum may be reordered, and may use fused multiply-adds."""
    if kind == "sum" and term.op == "multiply" and term.dtype.is_float:
        return apply("multiply_add", term.dtype, *term.args, accumulator)
    return binary(REDUCERS[kind], accumulator, term)


def _conjuncts(condition: Expr) -> list[Expr]:
    return (
        [part for arg in condition.args for part in _conjuncts(arg)] if condition.op == "and" else [condition]
    )


def _floor_division(op: str, value: Expr, divisor: Expr) -> Expr:
    """Flooring division from the truncating kind, which never meets a divisor that could trap."""
    dtype = value.dtype
    if dtype is INDEX and value.lanes > 1 and max(-value.low, value.high, divisor.high, -divisor.low) < 2**31:
        # Vector units have no 64-bit multiply to divide with.
        return cast(binary(op, cast(value, INT32), cast(divisor, INT32)), INDEX)
    if divisor.is_constant and divisor.low > 0 and divisor.low.bit_count() == 1:
        return value >> divisor.low.bit_length() - 1 if op == "floor_divide" else value & divisor.low - 1
    may_trap = equal(divisor, 0) | (equal(divisor, -1) if dtype.is_signed else False)
    safe = select(may_trap, constant(1, dtype), divisor)
    quotient, remainder = apply("quotient", dtype, value, safe), apply("remainder", dtype, value, safe)
    rounded_up: Scalar = (
        False if value.low >= 0 and divisor.low >= 0 else ~equal(remainder, 0) & ((value < 0) ^ (safe < 0))
    )
    if op == "modulo":
        return select(as_expr(rounded_up, BOOL), remainder + safe, remainder)
    return select(may_trap, value * divisor, quotient - cast(as_expr(rounded_up, BOOL), dtype))

"""The writer of CPU kernels: vector loads and stores, masks, and reductions across lanes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from weldnn.backends.cpu.axes import WIDEST_PATTERN, best_vector_axis, merge_axes, split_lanes
from weldnn.backends.cpu.constants import is_constant
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.codegen.base import Value, combine_terms
from weldnn.codegen.llvm import LlvmModule, LlvmWriter, suffix
from weldnn.expr import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT8,
    INT32,
    INT64,
    UINT8,
    Dim,
    DType,
    Expr,
    as_expr,
    bitcast,
    cast,
    clamp,
    constant,
    gradual_exp,
    lane,
    select,
    substitute,
    walk,
)
from weldnn.expr.arithmetic import REDUCERS, Storage, neutral
from weldnn.expr.evaluate import Evaluator
from weldnn.expr.functions import expand
from weldnn.expr.node import memoised
from weldnn.plan.memory import Buffer, Role

# The register that a kernel sets when an index in the data is out of range.
BAD_INDEX_FLAG = Buffer(INT64, 1, Role.ARGUMENT)


def is_byte_lookup(node: Expr) -> bool:
    if node.op != "load" or node.dtype.size != 1 or node.dtype is BOOL or node.args[0].op != "cast":
        return False
    table = getattr(node.data, "value", None)
    return table is not None and table.size == 256 and node.args[0].low >= 0 and node.args[0].high <= 255


@memoised
def _lane_values(node: Expr) -> list[Any] | None:
    """The lanes of an expression that depends on nothing but the lane's number."""
    if node.variables != {lane(node.lanes)} or any(part.op in ("load", "symbol") for part in walk(node)):
        return None
    return list(Evaluator(lambda storage: storage.value).grid(node, [lane(node.lanes)]).tolist())


class KernelWriter(LlvmWriter):
    def __init__(self, module: LlvmModule, isa: InstructionSet, parameters: Sequence[DType] = ()) -> None:
        super().__init__(module, parameters)
        self.isa = isa
        self.native = isa.native
        self._keeps_denormals = False
        # The mask that `first_lanes` set, and its count.
        self._tail: tuple[Expr, Expr] | None = None

    def subroutine(self, name: str, body: Callable[..., None], *args: Dim) -> None:
        """Call `body(writer, *args)` as a function of its own, which gets all the registers."""
        values = [as_expr(arg) for arg in args]
        passed = [value for value in values if not value.is_constant]
        inner = KernelWriter(self.module, self.isa, [INDEX] * len(passed))
        inner._keeps_denormals = self._keeps_denormals
        arguments = iter(inner.arguments)
        body(inner, *(v if v.is_constant else inner.bind(next(arguments), (v.low, v.high)) for v in values))
        self.call(inner.finish(name), *map(self, passed))

    def with_denormals(self, body: Callable[..., None], *args: Dim) -> None:
        """Call `body(writer, *args)` in the mode in which denormal numbers are not zero."""
        outer, self._keeps_denormals = self._keeps_denormals, True
        with self.isa.default_float_mode(self, keeps_denormals=True):
            # Within one function, LLVM could move arithmetic across the change of mode.
            self.subroutine("with_denormals", body, *args)
        self._keeps_denormals = outer

    @contextlib.contextmanager
    def first_lanes(self, count: Dim, lanes: int) -> Iterator[None]:
        """Inside, only the first `count` lanes, at least one, are active."""
        outer = self.mask, self._tail
        mask = lane(lanes) < count
        if mask != 1:
            self.mask, self._tail = mask, (mask, as_expr(count))
        try:
            yield
        finally:
            self.mask, self._tail = outer

    def vector_loop(
        self, extent: Dim, lanes: int, body: Callable[[Expr, Dim], None], span: tuple[Dim, Dim] | None = None
    ) -> None:
        """Call `body(start, count)` for each vector of `lanes` positions, or for those numbered in `span`."""
        size = as_expr(extent)
        whole = size // lanes
        first, last = span or (0, whole + 1)
        if whole != 0:
            with self.loop(clamp(last, 0, whole), first) as vector:
                body(vector * lanes, lanes)
        if size % lanes != 0:
            with self.when((size % lanes > 0) & (first <= whole) & (whole < last)):
                body(whole * lanes, size % lanes)

    def _emit(self, node: Expr) -> Value:
        if node.lanes > 1:
            if len(node.variables) == 1 and (values := _lane_values(node)) is not None:
                return self.vector_literal(values, node.dtype)
            if node.lanes >= 4 and is_byte_lookup(node):
                found = self.lookup(node.data, self(cast(node.args[0], UINT8)))
                if found is not None:
                    return found
        if node.op == "reduce_angle":
            return self._call_expansion(node)
        return super()._emit(node)

    def _call_expansion(self, node: Expr) -> Value:
        """Expand a primitive in a function of its own, so that a long, rare case is compiled only once."""
        values = [self(arg) for arg in node.args]
        inner = KernelWriter(self.module, self.isa)
        inner.arguments = [Value(f"%a{number}", each.dtype, each.lanes) for number, each in enumerate(values)]
        result = inner(expand(node.op, *map(inner.bind, inner.arguments)))
        function = inner.finish(node.op, result=result)
        captured = map(self.capture, function.captured)
        return self.call_address(f"@{function.name}", result.dtype, result.lanes, *values, *captured)

    def lookup(self, table: Storage, indices: Value) -> Value | None:
        size = 4 * self.isa.lanes
        parts = [self.resize(indices, size, start) for start in range(0, indices.lanes, size)]
        found = [
            value
            for part in parts
            if (value := self.isa.lookup(self, self.capture(table), part, table.dtype))
        ]
        return self.shuffle(found, range(indices.lanes)) if found else None

    def lower(self, node: Expr) -> Expr | None:
        if node.op == "exp" and self._keeps_denormals:
            return gradual_exp(*node.args)
        if node.op in ("less", "less_equal") and node.lanes > 1 and node.args[0].dtype is INDEX:
            # Comparing consecutive 64-bit indices becomes comparing lane numbers, which fit a narrower type.
            margin, varying = split_lanes(node.args[1] - node.args[0] + (node.op == "less_equal"))
            numbers, narrow = lane(node.lanes), INT32 if node.lanes <= self.isa.lanes else INT8
            if varying is -numbers:
                return cast(numbers, narrow) < cast(clamp(margin, 0, node.lanes), narrow)
            if varying is numbers:
                return cast(numbers, narrow) > cast(clamp(-margin, -1, node.lanes), narrow)
        if node.op == "cast" and node.dtype is FLOAT32 and node.lanes > 1 and not self.isa.converts_int64:
            (source,) = node.args
            if source.dtype is INT64 and max(-source.low, source.high) < 2**51:
                # In the last bits of this float64, an integer adds its own value. So it is rounded only once.
                base = constant(1.5 * 2**52, FLOAT64)
                return cast(bitcast(source + bitcast(base, INT64), FLOAT64) - base, FLOAT32)
        return super().lower(node)

    def primitive(self, op: str, dtype: DType, args: Sequence[Value]) -> Value:
        if op in ("round_to_integer", "minimum", "maximum"):
            lanes = max(arg.lanes for arg in args)
            if special := self.isa.primitive(self, op, [self.splat(arg, lanes) for arg in args]):
                return special
        return super().primitive(op, dtype, args)

    def any_lane(self, condition: Expr) -> Expr:
        value = self(condition)
        return (
            self.bind(self.intrinsic(f"vector.reduce.or.{suffix(value)}", BOOL, 1, value))
            if value.lanes > 1
            else condition
        )

    @contextlib.contextmanager
    def when_any(self, condition: Expr) -> Iterator[None]:
        if self.mask is not None and self.mask.lanes == condition.lanes:
            condition &= self.mask
        with self.render_branch(self(self.any_lane(condition)), is_rare=True), self.scope():
            yield

    def flag_bad_index(self, condition: Expr) -> None:
        with self.when(self.any_lane(condition)):
            self.write(self.capture(BAD_INDEX_FLAG), self.literal(1, INT64))

    def _tail_count(self) -> Expr | None:
        """The number of active lanes, if the only mask is that of `first_lanes`."""
        return self._tail[1] if self._tail and self.mask is self._tail[0] else None

    def load(self, storage: Storage, offset: Expr) -> Value:
        if storage.dtype is BOOL:
            return self.primitive("less", BOOL, (self.literal(0, UINT8), self._load(storage, offset, UINT8)))
        return self._load(storage, offset, storage.dtype)

    def _load(self, storage: Storage, offset: Expr, dtype: DType) -> Value:
        lanes, mask, tail = offset.lanes, self.mask, self._tail_count()
        is_invariant = is_constant(storage)
        if lanes == 1:
            if mask is not None and tail is None:
                offset = select(self.any_lane(mask), offset, 0)
            return self.read(self.address(storage, offset), dtype, 1, is_invariant)
        start, varying = split_lanes(offset)
        # Memory that the backend owns has spare bytes after it, so the last vector of a row needs no mask.
        has_slack = getattr(storage, "role", None) is not Role.ARGUMENT
        if varying is lane(lanes):
            if mask is None or (tail is not None and has_slack):
                return self.read(self.address(storage, start), dtype, lanes, is_invariant)
            if tail is not None and tail.is_constant and dtype.size < self.isa.smallest_masked:
                return self.resize(self.read(self.address(storage, start), dtype, int(tail)), lanes)
            return self._masked("load", self.address(storage, start), dtype, lanes)
        pattern = _lane_values(varying)
        if pattern is not None and (mask is None or (tail is not None and tail.is_constant)):
            picked = self._load_pattern(storage, start, pattern[: int(tail or lanes)], dtype, lanes)
            if picked is not None:
                return picked
        return self._masked("gather", self._addresses(storage, start, varying), dtype, lanes)

    def _load_pattern(
        self, storage: Storage, start: Expr, pattern: list[int], dtype: DType, lanes: int
    ) -> Value | None:
        """Gather nearby elements with vector loads and a shuffle. Nothing outside their span is read."""
        low, span = min(pattern), max(pattern) - min(pattern) + 1
        if span > WIDEST_PATTERN * lanes:
            return None
        width = min(lanes, 1 << span.bit_length() - 1)
        starts = [min(at, span - width) for at in range(0, span, width)]
        parts = [self.read(self.address(storage, start + low + at), dtype, width) for at in starts]
        if width == 1:
            return self.splat(parts[0], lanes)
        places = [divmod(at - low, width) for at in pattern]
        order = [part * width + (part * width + within - starts[part]) for part, within in places]
        return self.shuffle(parts, [*order, *[None] * (lanes - len(order))])

    def _addresses(self, storage: Storage, start: Expr, varying: Expr) -> Value:
        # 32-bit offsets halve the number of gathers.
        fits = max(-varying.low, varying.high) < 2**31
        return self.advance(
            self.address(storage, start), self(cast(varying, INT32) if fits else varying), storage.dtype
        )

    def _masked(
        self, kind: str, pointer: Value, dtype: DType, lanes: int, value: Value | None = None
    ) -> Value:
        mask = self.splat(self(constant(True, BOOL) if self.mask is None else self.mask), lanes)
        zeros = Value("zeroinitializer", dtype, lanes)
        name = f"masked.{kind}.{suffix(zeros)}.{suffix(pointer)}"
        if value is None:
            return self.intrinsic(name, dtype, lanes, pointer, mask, zeros)
        return self.intrinsic(name, None, 1, value, pointer, mask)

    def store(self, storage: Storage, offset: Expr, value: Expr) -> None:
        self.store_value(storage, offset, self(cast(value, UINT8) if value.dtype is BOOL else value))

    def store_value(self, storage: Storage, offset: Expr, value: Value) -> None:
        lanes, tail = offset.lanes, self._tail_count()
        start, varying = split_lanes(offset)
        # An axis of size 1 leaves no trace in an offset, and then only the first lane is active.
        value = self.resize(value, lanes)
        if lanes == 1 or (varying is lane(lanes) and self.mask is None):
            self.write(self.address(storage, start), value)
        elif varying is not lane(lanes):
            self._masked("scatter", self._addresses(storage, start, varying), value.dtype, lanes, value)
        elif (
            tail is not None
            and tail.is_constant
            and (self.isa.smallest_masked > 1 or int(tail).bit_count() == 1)
        ):
            self.write(self.address(storage, start), self.resize(value, int(tail)))
        else:
            self._masked("store", self.address(storage, start), value.dtype, lanes, value)

    def resize(self, value: Value, lanes: int, start: int = 0) -> Value:
        is_word = value.dtype in (INT8, UINT8) and lanes == 4 < value.lanes and start % 4 == 0
        if is_word and value.lanes % 4 == 0 and not self.isa.has_byte_subvectors:
            word = self.shuffle([self.reinterpret(value, INT32)], [start // 4])
            return self.reinterpret(word, value.dtype)
        return super().resize(value, lanes, start)

    def sealed(self, value: Value) -> Value:
        """An optimisation barrier: LLVM cannot look through it. Only a value of one register gets one."""
        if value.lanes * value.dtype.size != 4 * self.isa.lanes:
            return value
        return self.call_address(f'asm "", "={self.isa.register_class},0"', value.dtype, value.lanes, value)

    def reduce(self, node: Expr) -> Value:
        """Vectorise a scalar reduction along one of its own axes, and end with a horizontal reduction."""
        if node.lanes > 1 or (self.mask is not None and self._tail_count() is None):
            return super().reduce(node)
        axes, (body,) = merge_axes(node.args[1:], [node.args[0]])
        axis = best_vector_axis(axes, [body], self.isa.lanes)
        if axis is None:
            return super().reduce(node)
        # Up to four registers of accumulators hide the latency of an addition.
        lanes = self.isa.lanes * next(
            count for count in (4, 2, 1) if count == 1 or axis.high + 1 >= 2 * count * self.isa.lanes
        )
        lanes = lanes if axis.data.extent.is_constant else self.isa.lanes
        identity = neutral(node.data, node.dtype)
        accumulator = self.new_local(identity, lanes)

        def add(partial: Value, start: Expr, count: Dim) -> None:
            term = select(lane(lanes) < count, substitute(body, {axis: start + lane(lanes)}), identity)
            with self.first_lanes(count, lanes):
                self.put(partial, self(combine_terms(node.data, self.value_of(partial), term)))

        outer, self.mask = self.mask, None
        others = [other for other in axes if other is not axis]
        whole, rest = axis.data.extent // lanes, axis.data.extent % lanes
        with self.reduction_loops([node], [accumulator], others, lambda: self.hoist([body])) as (partial,):
            self.hoist([body])
            if whole != 0:
                with self.summing_loop(whole, [partial] if node.data == "sum" else []) as (vector, sums):
                    add(sums[0] if sums else partial, vector * lanes, lanes)
            if rest != 0:
                with self.when(rest > 0):
                    add(partial, whole * lanes, rest)
        self.mask = outer
        return self.combine_lanes(REDUCERS[node.data], self.get(accumulator))

    def combine_lanes(self, op: str, value: Value) -> Value:
        """A horizontal reduction: one scalar from all the lanes of a vector."""
        while value.lanes > 1:
            halves = [self.resize(value, value.lanes // 2, start) for start in (0, value.lanes // 2)]
            value = self.primitive(op, value.dtype, halves)
        return value

    def combine_each(self, op: str, vectors: Sequence[Value]) -> Value:
        """A lane for each vector, with its lanes combined. This shares the shuffles among the vectors."""
        count, values = len(vectors), list(vectors)
        while len(values) > 1 or values[0].lanes > count:
            pairs = [values[at : at + 2] for at in range(0, len(values), 2)]
            width = len(pairs[0]) * values[0].lanes
            values = [
                self.primitive(
                    op, pair[0].dtype, [self.shuffle(pair, range(odd, width, 2)) for odd in (0, 1)]
                )
                for pair in pairs
            ]
        return values[0]

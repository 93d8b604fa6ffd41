"""Attention for a few queries, as in a decoder's next token. Memory bounds it.

    for each head of the keys, and each chunk of its keys:            # threads split these
        for each query, a few of the heads that share these keys at a time:
            scores = query . key, with the depth along the lanes; and meanwhile fetch the values
            scores = exp(scores - their largest), and their sum
            part = scores x values; and meanwhile fetch the next chunk's keys

    for each head and query:                                          # a second kernel
        add up the parts, each scaled to the largest score of all; run the epilogue and store

The chunks are the same for any number of threads, and so is the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from weldnn.backends.cpu.isa.microkernel import CACHE_LINE, Activations, Weights
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.attention.operands import Operands
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.tiles import for_channels
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.expr import (
    FLOAT32,
    Dim,
    Expr,
    clamp,
    constant,
    exp,
    guard,
    lane,
    load,
    maximum,
    minimum,
    multiply_add,
    positions,
    reduce,
    select,
    walk,
)
from weldnn.graph import Operand, ceil_divide, flatten, unflatten
from weldnn.ops.attention import finite_peak
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

_CHUNK_KEYS = 128
_MOST_VALUE_VECTORS = 4


def most_queries(operands: Operands) -> int:
    """With more, a vector of queries is full enough for the other schedule to be faster."""
    return operands.isa.lanes * 3 // 8


class FewQueries:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.isa, self.op = operands, operands.isa, operands.op
        lanes, kernel = self.isa.lanes, self.isa.float_kernel
        self.vectors = min(operands.padded_width // lanes, _MOST_VALUE_VECTORS)
        sharing = operands.sharing_heads
        # How many heads go through the keys together.
        self.together = max(
            n for n in range(1, min(kernel.most_pixels(self.vectors), 4) + 1) if sharing % n == 0
        )
        self.chunks = ceil_divide(operands.key_count, _CHUNK_KEYS)
        self.padded_depth = math.ceil(operands.depth / lanes) * lanes
        self.queries = Buffer(FLOAT32, self.together * self.padded_depth, Role.SCRATCH)
        # [head, key of a vector's worth, lane]: products that are still to be added across their lanes.
        self.products = Buffer(FLOAT32, self.together * lanes * lanes, Role.SCRATCH)
        self.scores = Buffer(FLOAT32, self.together * _CHUNK_KEYS, Role.SCRATCH)
        # A part is the weighted values, then the largest score and the sum of the weights.
        self.shape = (
            operands.batches,
            operands.heads,
            minimum(operands.query_count, most_queries(operands)),
            self.chunks,
        )
        self.pitch = operands.padded_width + lanes
        self.parts = Buffer(FLOAT32, math.prod(self.shape) * self.pitch)

    def scheduled(self, is_used: Dim) -> list[ScheduledKernel]:
        """`is_used` is 1 or 0, for the sizes at hand."""
        operands, groups = self.operands, [self.operands.group]
        key_heads, length = operands.batches * operands.key_heads * is_used, operands.depth + operands.width
        rows = operands.batches * operands.heads * self.shape[2] * is_used
        reading = costs.scaled(
            key_heads * operands.key_count * length * operands.keys.dtype.size,
            self.isa.tuning.dram_cycles_per_byte,
        )
        arithmetic = rows * operands.key_count * math.ceil(length / self.isa.lanes)
        joining = rows * self.chunks * (2 * self.pitch // self.isa.lanes + 20)
        return [
            ScheduledKernel(
                "attention", groups, Workload(key_heads * self.chunks, 1, reading + arithmetic), self._emit
            ),
            ScheduledKernel("attention", groups, Workload(rows, 1, joining), self._emit_join),
        ]

    def _part(self, *index: Dim) -> Expr:
        return flatten(index, self.shape) * self.pitch

    def _emit(self, writer: KernelWriter, rows: Span, _: Span) -> None:
        operands = self.operands
        with writer.loop(rows[1], rows[0]) as row, writer.loop(self.shape[2]) as query:
            batch, key_head, chunk = map(
                writer.opaque, unflatten(row, (operands.batches, operands.key_heads, self.chunks))
            )
            ends = chunk * _CHUNK_KEYS, (chunk + 1) * _CHUNK_KEYS
            start, stop = (clamp(limit, *ends) for limit in operands.visible(batch, query))
            count = writer.opaque(clamp(stop - start, 0, _CHUNK_KEYS))
            with writer.when(count > 0), writer.loop(operands.sharing_heads // self.together) as turn:
                head = key_head * operands.sharing_heads + turn * self.together
                part = self._part(batch, head, query, chunk)
                writer.subroutine("weigh", self._weigh, part, batch, key_head, start, count, head, query)
                writer.subroutine("add_values", self._add_values, part, batch, key_head, start, count)

    def _read(self, writer: KernelWriter, operand: Operand, row: Sequence[Dim], start: Dim) -> Expr:
        """A vector of a key or a value, with zeros past its end."""
        lanes, real = self.isa.lanes, operand.shape[3] - start
        with writer.first_lanes(real, lanes):
            return writer.bind(
                writer.splat(
                    writer(select(lane(lanes) < real, operand[(*row, start + lane(lanes))], 0.0)), lanes
                )
            )

    @staticmethod
    def _prefetch(writer: KernelWriter, operand: Operand, row: Sequence[Dim]) -> None:
        loads = [node for node in walk(operand[(*row, 0)]) if node.op == "load"]
        for found in loads if len(loads) == 1 else ():
            for line in range(0, int(operand.shape[3]), CACHE_LINE // found.dtype.size):
                writer.prefetch(found.data, found.args[0] + line)

    def _weigh(self, writer: KernelWriter, part: Expr, batch: Expr, key_head: Expr, *others: Expr) -> None:
        """Leave in `scores` the weight of each of `count` keys for each head."""
        (first, count, first_head, query), operands, lanes = others, self.operands, self.isa.lanes
        heads = range(self.together)
        own, inner = axes = positions((self.together, self.padded_depth))
        value = guard(inner < operands.depth, operands.queries[batch, first_head + own, query, inner], 0.0)
        emit_nest(writer, Nest(axes, [Store(self.queries, own * self.padded_depth + inner, value)]))
        peaks = [writer.new_local(constant(-math.inf, FLOAT32), lanes) for _ in heads]
        with writer.loop(count, 0, lanes) as start:
            real = writer.opaque(clamp(count - start, 1, lanes))
            with writer.loop(real) as key:
                row = batch, key_head, first + start + key
                self._prefetch(writer, operands.values, row)
                sums = [constant(0, FLOAT32)] * self.together
                for at in range(0, operands.depth, lanes):
                    vector = self._read(writer, operands.keys, row, at)
                    own_parts = (
                        load(self.queries, head * self.padded_depth + at + lane(lanes)) for head in heads
                    )
                    sums = [
                        writer.bind(writer(multiply_add(vector, x, total)))
                        for x, total in zip(own_parts, sums)
                    ]
                for head, product in enumerate(sums):
                    writer.store(self.products, (head * lanes + key) * lanes + lane(lanes), product)
            for head, peak in enumerate(peaks):
                products = [
                    writer(load(self.products, (head * lanes + key) * lanes + lane(lanes)))
                    for key in range(lanes)
                ]
                index = batch, first_head + head, query, first + start + lane(lanes)
                score = operands.masked(
                    self.op.scaled(writer.bind(writer.combine_each("add", products))), index
                )
                with writer.first_lanes(real, lanes):
                    score = writer.bind(writer(select(lane(lanes) < real, score, -math.inf)))
                writer.store(self.scores, head * _CHUNK_KEYS + start + lane(lanes), score)
                writer.assign(peak, select(score > (before := writer.value_of(peak)), score, before))
        for head, peak in enumerate(peaks):
            largest = writer.bind(writer.combine_lanes("maximum", writer.get(peak)))
            shift, total = (
                writer.bind(writer(finite_peak(largest))),
                writer.new_local(constant(0, FLOAT32), lanes),
            )
            with writer.loop(count, 0, lanes) as start:
                offset = head * _CHUNK_KEYS + start + lane(lanes)
                writer.store(self.scores, offset, weight := exp(load(self.scores, offset) - shift))
                writer.assign(total, writer.value_of(total) + weight)
            end = part + self._part(0, head, 0, 0) + operands.padded_width
            writer.store(self.parts, end, largest)
            writer.store_value(self.parts, end + 1, writer.combine_lanes("add", writer.get(total)))

    def _add_values(
        self, writer: KernelWriter, part: Expr, batch: Expr, key_head: Expr, first: Expr, count: Expr
    ) -> None:
        operands, lanes = self.operands, self.isa.lanes

        def emit_vectors(_: Expr, column: Expr, counts: list[Dim]) -> None:
            def read(key: Expr, vector: int) -> Value:
                if not vector:
                    self._prefetch(writer, operands.keys, (batch, key_head, first + key + _CHUNK_KEYS))
                return writer(
                    self._read(
                        writer, operands.values, (batch, key_head, first + key), column + vector * lanes
                    )
                )

            zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * self.together
            activations = Activations(
                self.scores,
                lambda: [constant(head * _CHUNK_KEYS) for head in range(self.together)],
                (),
                count,
            )
            sums = self.isa.float_kernel.multiply(
                writer, zeros, activations, Weights(self.scores, 0, 0, 0, read=read)
            )
            for head, row in enumerate(sums):
                for vector, value in enumerate(row):
                    offset = part + self._part(0, head, 0, 0) + column + vector * lanes + lane(lanes)
                    writer.store_value(self.parts, offset, value)

        for_channels(writer, operands.width, self.vectors, emit_vectors)

    def _emit_join(self, writer: KernelWriter, rows: Span, _: Span) -> None:
        operands, end = self.operands, self.operands.padded_width
        with writer.loop(rows[1], rows[0]) as row:
            batch, head, query = map(writer.opaque, unflatten(row, self.shape[:3]))
            start, stop = operands.visible(batch, query)
            first = writer.opaque(start // _CHUNK_KEYS)
            chunks = [
                writer.opaque(select(start < stop, maximum(ceil_divide(stop, _CHUNK_KEYS) - first, 0), 0))
            ]

            def stored(chunk: Expr, offset: Dim) -> Expr:
                return load(self.parts, self._part(batch, head, query, first + chunk) + offset)

            def scaled_sum(offset: Dim) -> Expr:
                return reduce(
                    "sum", chunks, lambda chunk: exp(stored(chunk, end) - shift) * stored(chunk, offset)
                )

            peak = maximum(reduce("maximum", chunks, lambda chunk: stored(chunk, end)), operands.sink(head))
            shift = writer.bind(writer(finite_peak(peak)))
            total = writer.bind(writer(scaled_sum(end + 1) + exp(operands.sink(head) - shift)))
            (column,) = axes = positions((operands.width,))
            value = self.op.normalized(scaled_sum(column), total)
            emit_nest(writer, Nest(axes, operands.group.stores((batch, head, query, column), value)))

"""Attention for many queries, as in an encoder or a prompt: in tiles, with a running softmax.

    for each head, and each block of its queries:                     # threads split these
        copy the queries, transposed
        for each block of the keys that they see, unless the mask hides it all:
            copy its keys and values
            for each panel of the queries:
                scores[key, query] = keys x queries, and each query's largest so far
                scores = exp(scores - largest), and their sum
                result[query] = result[query] * exp(former largest - largest) + scores x values
        divide by the sum, run the epilogue and store

Queries lie along the lanes of the scores. So the softmax needs no work across lanes, and no key is
transposed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from weldnn.backends.cpu.isa.microkernel import Activations, Weights
from weldnn.backends.cpu.schedules.attention.operands import Operands
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.panels import choose_tile
from weldnn.backends.cpu.schedules.tiles import each_batch, for_channels
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    BOOL,
    FLOAT32,
    INT32,
    Dim,
    DType,
    Expr,
    cast,
    clamp,
    constant,
    exp,
    guard,
    lane,
    load,
    maximum,
    minimum,
    positions,
    reduce,
    select,
)
from weldnn.graph import Operand, ceil_divide, round_up, unflatten
from weldnn.ops.attention import finite_peak
from weldnn.plan.groups import Nest, Store
from weldnn.plan.memory import Buffer, Role

# A panel's scores, its queries and a block of values then about fill L1. Copying a block of keys and values
# is paid for by all the block's queries, of which there are up to this many.
_BLOCK_KEYS, _BLOCK_QUERIES, _PANEL_VECTORS = 96, 288, 3
# A bias below this hides its key from a query that has met a score above a tenth of it.
_HIDING_BIAS = -1e30
# Masking and exponentiating a vector of scores.
_SOFTMAX_CYCLES = 8
# Copying a vector of keys or values.
_COPY_CYCLES = 4


class _Place(NamedTuple):
    """`size` queries of one head, from the `first`."""

    batch: Expr
    head: Expr
    first: Expr
    size: Expr


def _varies_by_query(operand: Operand) -> bool:
    return len(operand.shape) > 1 and operand.shape[-2] != 1


class ManyQueries:
    def __init__(self, operands: Operands) -> None:
        self.operands, self.isa, self.op = operands, operands.isa, operands.op
        self.kernel, self.panel = self.isa.float_kernel, _PANEL_VECTORS * self.isa.lanes
        self.panel_count = ceil_divide(operands.query_count, self.panel)
        self.key_tile = self._tile_dividing(_BLOCK_KEYS, _PANEL_VECTORS)
        self.value_vectors = choose_tile(self.kernel, self.panel, operands.width, _BLOCK_KEYS).vectors
        self.query_tile = self._tile_dividing(self.panel, self.value_vectors)

        def scratch(size: int, dtype: DType = FLOAT32) -> Buffer:
            return Buffer(dtype, size, Role.SCRATCH)

        # [panel, depth, query], [key, depth], [key, width] and [query, width].
        self.queries, self.keys = (
            scratch(_BLOCK_QUERIES * operands.depth),
            scratch(_BLOCK_KEYS * operands.depth),
        )
        self.values, self.results = (
            scratch(n * operands.padded_width) for n in (_BLOCK_KEYS, _BLOCK_QUERIES)
        )
        # [key, query of a panel]. The scores start as the part of the bias that varies by query.
        self.scores, self.kept = (scratch(_BLOCK_KEYS * self.panel) for _ in range(2))
        # For each query: its largest score, its sum of exponentials, and what the latest block shrinks both
        # by.
        self.peaks, self.totals, self.shrinkage = (scratch(_BLOCK_QUERIES) for _ in range(3))
        # For each query: the first key that it sees, and the first after those.
        self.limits = [scratch(_BLOCK_QUERIES, INT32) for _ in range(2)]

    def _tile_dividing(self, size: int, vectors: int) -> int:
        return max(
            rows for rows in range(1, min(self.kernel.most_pixels(vectors), 12) + 1) if size % rows == 0
        )

    def scheduled(self, is_used: Dim) -> ScheduledKernel:
        """`is_used` is 1 or 0, for the sizes at hand."""
        operands = self.operands
        heads = operands.batches * operands.heads * is_used
        vectors = heads * ceil_divide(operands.query_count, self.isa.lanes) * operands.key_count
        cycles = vectors * ((operands.depth + operands.width) // self.kernel.dots_per_cycle + _SOFTMAX_CYCLES)
        # Threads that share a head each copy its keys and values.
        copying = operands.key_count * ((operands.depth + operands.width) // self.isa.lanes * _COPY_CYCLES)
        workload = Workload(heads * self.panel_count, 1, cycles, row_cut_cycles=copying)
        return ScheduledKernel("attention", [operands.group], workload, self._emit)

    def _emit(self, writer: KernelWriter, rows: Span, _: Span) -> None:
        operands = self.operands
        heads = operands.batches, operands.heads
        with each_batch(writer, heads[0] * heads[1], self.panel_count, rows) as (number, (start, stop)):
            batch, head = map(writer.opaque, unflatten(number, heads))
            # Blocks of equal size, since a last one of a few queries would copy the keys for little.
            count = writer.opaque(maximum(stop - start, 1))
            blocks = writer.opaque(ceil_divide(count, _BLOCK_QUERIES // self.panel))
            step = writer.opaque(clamp(ceil_divide(count, blocks), 1, _BLOCK_QUERIES // self.panel))
            with writer.loop(stop, start, step) as panel:
                first, end = panel * self.panel, minimum(panel + step, stop) * self.panel
                size = writer.opaque(clamp(minimum(end, operands.query_count) - first, 0, _BLOCK_QUERIES))
                self._emit_block(writer, _Place(batch, head, first, size))

    def _emit_block(self, writer: KernelWriter, place: _Place) -> None:
        start = self.operands.visible(place.batch, place.first)[0]
        stop = writer.opaque(self.operands.visible(place.batch, place.first + place.size - 1)[1])
        self._call(writer, self._start, place)
        with writer.loop(stop, start, _BLOCK_KEYS) as key:
            count = writer.opaque(minimum(stop - key, _BLOCK_KEYS))
            with writer.when(~self._is_hidden(place, key, count)):
                self._call(writer, self._copy_keys, place, key, count)
                self._emit_panels(writer, place, key, count)
        self._call(writer, self._finish, place)

    @staticmethod
    def _call(writer: KernelWriter, body: Callable[..., None], place: _Place, *others: Dim) -> None:
        """As a function of its own, which gets all the registers."""
        name = body.__name__.strip("_")
        writer.subroutine(
            name, lambda inner, *given: body(inner, _Place(*given[:4]), *given[4:]), *place, *others
        )

    def _panels(self, writer: KernelWriter, place: _Place) -> Iterator[tuple[Expr, _Place]]:
        """A loop over the panels. Gives the number in the block of a panel's first query, and its place."""
        with writer.loop(ceil_divide(place.size, self.panel)) as number:
            top = number * self.panel
            yield (
                top,
                place._replace(
                    first=place.first + top, size=writer.opaque(minimum(place.size - top, self.panel))
                ),
            )

    def _start(self, writer: KernelWriter, place: _Place) -> None:
        operands, depth = self.operands, self.operands.depth
        for top, panel in self._panels(writer, place):
            inner, query = axes = positions((depth, panel.size))
            value = operands.queries[place.batch, place.head, panel.first + query, inner]
            emit_nest(
                writer, Nest(axes, [Store(self.queries, top * depth + inner * self.panel + query, value)])
            )
        (query,) = axes = positions((place.size,))
        sink, limits = operands.sink(place.head), operands.visible(place.batch, place.first + query)
        stores = [Store(self.peaks, query, sink), Store(self.totals, query, cast(sink > -math.inf, FLOAT32))]
        emit_nest(
            writer,
            Nest(axes, stores + [Store(to, query, cast(x, INT32)) for to, x in zip(self.limits, limits)]),
        )
        (offset,) = axes = positions((place.size * operands.padded_width,))
        emit_nest(writer, Nest(axes, [Store(self.results, offset, constant(0, FLOAT32))]))

    def _is_hidden(self, place: _Place, key: Expr, count: Expr) -> Expr:
        """Whether the biases make the exponentials of all these scores exactly zero."""
        biases = self.operands.named("bias")

        def bias(query: Expr, at: Expr) -> Expr:
            index = place.batch, place.head, place.first + query, key + at
            return functools.reduce(Expr.__add__, (each.broadcast(index) for each in biases))

        if not biases:
            return constant(False, BOOL)
        largest = reduce("maximum", (place.size if any(map(_varies_by_query, biases)) else 1, count), bias)
        least_peak = reduce("minimum", (place.size,), functools.partial(load, self.peaks))
        return guard(
            bias(place.size - 1, constant(0)) < _HIDING_BIAS,
            (largest < _HIDING_BIAS) & (least_peak > _HIDING_BIAS / 10),
            False,
        )

    def _copy_keys(self, writer: KernelWriter, place: _Place, first: Expr, count: Expr) -> None:
        operands = self.operands
        for source, target, pitch in (
            (operands.keys, self.keys, operands.depth),
            (operands.values, self.values, operands.padded_width),
        ):
            key, inner = axes = positions((count, source.shape[3]))
            value = source[place.batch, place.head // operands.sharing_heads, first + key, inner]
            emit_nest(writer, Nest(axes, [Store(target, key * pitch + inner, value)]))

    def _emit_panels(self, writer: KernelWriter, place: _Place, key: Expr, count: Expr) -> None:
        for top, panel in self._panels(writer, place):
            start = self.operands.visible(place.batch, panel.first)[0]
            stop = self.operands.visible(place.batch, panel.first + panel.size - 1)[1]
            seen = writer.opaque(clamp(stop - key, 0, count))
            with writer.when((seen > 0) & (start < key + count)):
                self._call(writer, self._weigh, panel, top, key, seen)
                self._call(writer, self._add_values, panel, top, seen)

    def _copy_masks(self, writer: KernelWriter, panel: _Place, first: Expr, count: Expr) -> None:
        """Transpose the masks that vary by query."""
        key, query = axes = positions((count, panel.size))
        index = panel.batch, panel.head, panel.first + query, first + key
        for name, target, combine in (("bias", self.scores, Expr.__add__), ("keep", self.kept, Expr.__and__)):
            if terms := [
                each.broadcast(index) for each in self.operands.named(name) if _varies_by_query(each)
            ]:
                value = cast(functools.reduce(combine, terms), FLOAT32)
                emit_nest(writer, Nest(axes, [Store(target, key * self.panel + query, value)]))

    def _score(self, panel: _Place, product: Expr, key: Expr, offset: Expr) -> Expr:
        """`key` may lie past the last one. `offset` is the score's in `scores`."""
        operands, score = self.operands, self.op.scaled(product)
        index = panel.batch, panel.head, constant(0), minimum(key, operands.key_count - 1)
        for keep in operands.named("keep"):
            score = select(
                load(self.kept, offset) > 0 if _varies_by_query(keep) else keep.broadcast(index), score, 0.0
            )
        biases = operands.named("bias")
        if any(map(_varies_by_query, biases)):
            score += load(self.scores, offset)
        return sum((each.broadcast(index) for each in biases if not _varies_by_query(each)), score)

    def _weigh(self, writer: KernelWriter, panel: _Place, top: Expr, first: Expr, count: Expr) -> None:
        """Leave in `scores` the weight of each of `count` keys for each of a panel's queries."""
        lanes, depth = self.isa.lanes, self.operands.depth
        self._copy_masks(writer, panel, first, count)

        def emit_vectors(_: Expr, column: Expr, counts: list[Dim]) -> None:
            columns = [column + at * lanes + lane(lanes) for at in range(len(counts))]
            peaks = [writer.new_local(load(self.peaks, top + at)) for at in columns]
            with writer.loop(ceil_divide(count, self.key_tile)) as tile:
                keys = [tile * self.key_tile + at for at in range(self.key_tile)]
                zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * len(keys)
                activations = Activations(self.keys, lambda: [key * depth for key in keys], (), depth)
                weights = Weights(self.queries, top * depth + column, lanes, self.panel)
                for key, products in zip(keys, self.kernel.multiply(writer, zeros, activations, weights)):
                    position = cast(first + key, INT32)
                    for at, peak, product in zip(columns, peaks, products):
                        start, stop = (load(limit, top + at) for limit in self.limits)
                        is_seen = (position < stop) & (self.op.before is None or position >= start)
                        score = self._score(panel, writer.bind(product), first + key, key * self.panel + at)
                        score = writer.bind(writer(select(is_seen, score, -math.inf)))
                        writer.store(self.scores, key * self.panel + at, score)
                        # A NaN need not be the peak, as it spoils the sum anyway.
                        writer.assign(peak, select(score > (before := writer.value_of(peak)), score, before))
            largest = [writer.value_of(peak) for peak in peaks]
            shifts = [writer.bind(writer(finite_peak(each))) for each in largest]
            totals = [writer.new_local(constant(0, FLOAT32), lanes) for _ in columns]
            with writer.loop(count) as key:
                for at, shift, total in zip(columns, shifts, totals):
                    weight = exp(load(self.scores, key * self.panel + at) - shift)
                    writer.store(self.scores, key * self.panel + at, weight)
                    writer.assign(total, writer.value_of(total) + weight)
            for at, latest, shift, total in zip(columns, largest, shifts, totals):
                shrinkage = exp(load(self.peaks, top + at) - shift)
                writer.store(self.shrinkage, top + at, shrinkage)
                writer.store(
                    self.totals, top + at, load(self.totals, top + at) * shrinkage + writer.value_of(total)
                )
                writer.store(self.peaks, top + at, latest)

        for_channels(writer, round_up(panel.size, lanes), _PANEL_VECTORS, emit_vectors)

    def _add_values(self, writer: KernelWriter, panel: _Place, top: Expr, count: Expr) -> None:
        lanes, pitch = self.isa.lanes, self.operands.padded_width

        def emit_vectors(_: Expr, column: Expr, counts: list[Dim]) -> None:
            with writer.loop(ceil_divide(panel.size, self.query_tile)) as tile:
                queries = [tile * self.query_tile + at for at in range(self.query_tile)]
                offsets = [
                    [(top + query) * pitch + column + at * lanes + lane(lanes) for at in range(len(counts))]
                    for query in queries
                ]
                initial = [
                    [writer(load(self.results, offset) * load(self.shrinkage, top + query)) for offset in row]
                    for query, row in zip(queries, offsets)
                ]
                activations = Activations(self.scores, lambda: queries, (), count, stride=self.panel)
                sums = self.kernel.multiply(
                    writer, initial, activations, Weights(self.values, column, lanes, pitch)
                )
                for offset, value in zip(itertools.chain(*offsets), itertools.chain(*sums)):
                    writer.store_value(self.results, offset, value)

        for_channels(writer, pitch, self.value_vectors, emit_vectors)

    def _finish(self, writer: KernelWriter, place: _Place) -> None:
        operands = self.operands
        query, column = axes = positions((place.size, operands.width))
        value = self.op.normalized(
            load(self.results, query * operands.padded_width + column), load(self.totals, query)
        )
        emit_nest(
            writer,
            Nest(axes, operands.group.stores((place.batch, place.head, place.first + query, column), value)),
        )

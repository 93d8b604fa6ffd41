"""Writes one work-group's tile of a product: each thread sums a few rows and columns in registers.

Operands come straight from memory, through the cache. Where a layer has too few outputs to fill the device,
several threads split each sum and add their parts up through local memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weldnn.backends.gpu.schedules.base import Clamped, clamped, run_of, store_inside
from weldnn.backends.gpu.schedules.costs import KernelUsage
from weldnn.backends.gpu.schedules.gemm import ImplicitGemm, WeightLayout
from weldnn.codegen.base import MATMUL_SUM_BLOCK, Value
from weldnn.codegen.wide import WideWriter
from weldnn.expr import BFLOAT16, FLOAT16, FLOAT32, INT32, Expr, constant, element_count, load, placeholder
from weldnn.graph import Index, ceil_divide, unflatten
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer, Role

_MATRIX_SHAPES = {
    FLOAT32: "m16n8k8.row.col.f32.tf32.tf32.f32",
    FLOAT16: "m16n8k16.row.col.f32.f16.f16.f32",
    BFLOAT16: "m16n8k16.row.col.f32.bf16.bf16.f32",
}
_BYTE_MATRIX_SHAPE = "m16n8k32.row.col.s32.s8.s8.s32"
# How many 16-byte loads a thread has in flight, at most.
_LOADS_IN_FLIGHT = 24
_ONES = 0x01010101


@dataclass(frozen=True)
class GemmTile:
    """A thread owns `rows` rows by `runs` runs of four columns, and one in `split` parts of their sums.

    With `matrix`, each warp is 8 row threads by 4 column threads, which feed NVIDIA's matrix units together.
    """

    rows: int
    runs: int
    row_threads: int
    column_threads: int
    split: int
    matrix: bool = False

    @property
    def threads(self) -> int:
        return self.row_threads * self.column_threads * self.split

    @property
    def height(self) -> int:
        return self.rows * self.row_threads

    @property
    def width(self) -> int:
        return 4 * self.runs * self.column_threads

    @property
    def lanes(self) -> int:
        """How many chunks the work-group takes at once."""
        return self.split * (4 if self.matrix else 1)

    @property
    def pitch(self) -> int:
        """The distance between the parts of one sum in local memory, which puts neighbours in other banks."""
        size = self.height * self.width
        return size + (4 * self.column_threads - size) % 32

    def local_bytes(self, gemm: ImplicitGemm) -> int:
        return self.split * self.pitch * gemm.dtype.size if self.split > 1 else 0

    def step(self, gemm: ImplicitGemm) -> int:
        return gemm.step(8 if self.matrix and gemm.uses_bytes else 4)

    def span(self, gemm: ImplicitGemm) -> int:
        """How many of a thread's columns are neighbours: enough for a store of 16 bytes, if it has them."""
        return 4 * min(self.runs, 4 // gemm.source.dtype.size) if self.matrix else 4

    def layout(self, gemm: ImplicitGemm) -> WeightLayout:
        if self.matrix:
            return WeightLayout(self.step(gemm), True, 4, self.span(gemm) // 2, 2, 4)
        return WeightLayout(self.step(gemm), gemm.uses_bytes, self.column_threads)

    def loads(self) -> int:
        """The chunks that a thread loads on each trip."""
        return self.rows + self.runs * (2 if self.matrix else 4)

    def unrolling(self, trips: int) -> int:
        most = max(_LOADS_IN_FLIGHT // self.loads(), 2 if self.rows * self.runs <= 8 else 1)
        return math.ceil(trips / math.ceil(trips / most))


class TileRow(NamedTuple):
    """The output's index for a row of the tile, without its last axis, and whether to store the row."""

    position: Index
    is_inside: Expr


class TileSite(NamedTuple):
    """Where a tile lies, and where its results go.

    `stores` takes the row and the column within the tile, the output's index, and the anchor's value there.
    """

    batch: Expr
    column_block: Expr
    locate: Callable[[Expr], TileRow]
    stores: Callable[[Expr, Expr, Index, Expr], list[Store]]


class TileWriter:
    def __init__(self, writer: WideWriter, gemm: ImplicitGemm, tile: GemmTile, region: TileSite) -> None:
        self.writer, self.gemm, self.tile, self.region = writer, gemm, tile, region
        self.layout, self.span = tile.layout(gemm), tile.span(gemm)
        self.chunks = element_count(gemm.chunk_shape(self.layout.step))
        # Runs of `span` columns: how many a thread has, and the first of the tile.
        count, first = 4 * tile.runs // self.span, region.column_block * (tile.width // self.span)
        if tile.matrix:
            warps = (tile.row_threads // 8, tile.split, tile.column_threads // 4, 8, 4)
            row_warp, part, column_warp, eighth, quarter = map(writer.opaque, unflatten(writer.thread, warps))
            self.row_thread, self.column_thread = row_warp * 8 + eighth, column_warp * 4 + quarter
            self.part, self.lane = part, part * 4 + quarter
            # Each product of the unit gives a thread two columns, which two neighbouring eighths have loaded.
            runs = [first + run * tile.column_threads + column_warp * 4 + eighth // 2 for run in range(count)]
            self.loaded_columns = [
                clamped(writer, run * self.span + offset + eighth % 2, gemm.columns).position
                for run in runs
                for offset in range(0, self.span, 2)
            ]
        else:
            threads = (tile.row_threads, tile.split, tile.column_threads)
            self.row_thread, self.part, self.column_thread = map(
                writer.opaque, unflatten(writer.thread, threads)
            )
            self.lane = self.part
        self.rows = [row * tile.row_threads + self.row_thread for row in range(tile.rows)]
        self.runs = [run * tile.column_threads + self.column_thread for run in range(count)]
        self.columns = [
            place.position
            for run in self.runs
            for place in run_of(writer, first + run, self.span, gemm.columns)
        ]
        if not tile.matrix:
            self.loaded_columns = self.columns
        self._locate = functools.cache(region.locate)

    def write(self, prepare: Callable[[], None] = lambda: None) -> None:
        """`prepare` writes whatever makes the left operand, while the weights are on their way."""
        writer, tile, gemm = self.writer, self.tile, self.gemm
        trips = ceil_divide(self.chunks, tile.lanes)
        positions = [self._locate(row).position for row in self.rows]
        is_short = isinstance(trips, int) and tile.unrolling(trips) == trips and not gemm.task.target.is_cpu
        # Whatever does not depend on the last kernel comes first, so that it overlaps with that kernel's end.
        chunks = [self._chunk(trip * tile.lanes) for trip in range(trips)] if is_short else []
        if gemm.is_packed:
            writer.together(value for chunk in chunks for column in self._right(chunk) for value in column)
        outputs = self._outputs()
        values = [store.value for _, stores in outputs.stores for store in stores]
        writer.fetch_constants(values)
        if len(outputs.totals) <= 8:
            writer.together(values)
        prepare()

        zero = constant(0, gemm.dtype)
        sums = [[writer.new_local(zero) for _ in self.columns] for _ in self.rows]
        row_sums = [
            [writer.new_local(zero) for _ in range(1 + tile.matrix)] * gemm.needs_row_sums for _ in self.rows
        ]
        if is_short:
            self._accumulate(positions, chunks, sums, row_sums)
        else:
            with self._chunk_loop(sums) as (chunk, partial_sums):
                self._accumulate(positions, [chunk], partial_sums, row_sums)
        parts = [[writer.bind(local) for local in row] for row in sums]
        if gemm.needs_row_sums:
            residuals = [
                gemm.residual_zero_point(gemm.channel(self.region.batch, column)) for column in self.columns
            ]
            parts = [
                [part - residual * writer.bind(total[0]) for part, residual in zip(row, residuals)]
                for row, total in zip(parts, row_sums)
            ]
        totals = (
            self._exchange(parts, outputs.offsets)
            if tile.split > 1
            else [part for row in parts for part in row]
        )
        for name, value in zip(outputs.totals, writer.values(totals)):
            writer.define(name, value)
        store_inside(writer, outputs.stores)

    # The sum.

    def _chunk(self, first: Expr | int) -> Clamped:
        return clamped(self.writer, first + self.lane, self.chunks)

    @contextlib.contextmanager
    def _chunk_loop(self, sums: list[list[Value]]) -> Iterator[tuple[Clamped, list[list[Value]]]]:
        """Where each tap takes whole trips, taps get their own loop, and their bounds are tested once."""
        writer, tile, gemm = self.writer, self.tile, self.gemm
        per_tap = gemm.chunk_shape(self.layout.step)[-1]
        taps = gemm.tap_count if per_tap % tile.lanes == 0 else 1
        trips = ceil_divide(self.chunks // taps, tile.lanes)
        expected = max(gemm.task.typical(trips), 1)
        times = tile.unrolling(expected)
        tap_times = max(tile.unrolling(expected * taps) // expected, 1)
        block, width = MATMUL_SUM_BLOCK // self.layout.step, len(self.columns)
        with (
            writer.summing_loop(taps, [*itertools.chain(*sums)], block, 1, unroll=tap_times) as (tap, outer),
            writer.summing_loop(trips, outer, block, 2, unroll=times) as (trip, inner),
        ):
            rows = [list(inner[start : start + width]) for start in range(0, len(inner), width)]
            yield self._chunk(tap * per_tap + trip * tile.lanes), rows

    def _right(self, chunk: Clamped) -> list[list[Expr]]:
        return [
            self.gemm.right(self.region.batch, column, chunk, self.layout) for column in self.loaded_columns
        ]

    def _accumulate(
        self,
        positions: Sequence[Index],
        chunks: Sequence[Clamped],
        sums: list[list[Value]],
        row_sums: list[list[Value]],
    ) -> None:
        writer, gemm = self.writer, self.gemm
        operands = [
            (
                [gemm.left(self.region.batch, at, chunk, self.layout) for at in positions],
                self._right(chunk),
            )
            for chunk in chunks
        ]
        writer.together(value for pair in operands for side in pair for line in side for value in line)
        for left, right in operands:
            if gemm.needs_row_sums:
                right = [*right, [constant(_ONES, INT32)] * len(right[0])]
            variables = [row + extra for row, extra in zip(sums, row_sums)]
            (self._multiply_matrices if self.tile.matrix else self._multiply)(left, right, variables)

    def _multiply(
        self, left: list[list[Expr]], right: list[list[Expr]], variables: list[list[Value]]
    ) -> None:
        writer, dtype = self.writer, self.gemm.dtype
        for depth in range(len(left[0])):
            for row, totals in zip(left, variables):
                # A chunk that is longer than the depth ends in zeros.
                for column, total in zip(right if row[depth] != 0 else (), totals):
                    pair = writer(row[depth]), writer(column[depth])
                    if self.layout.as_words or dtype.is_float:
                        result = writer.operation(
                            "dot" if self.layout.as_words else "multiply_add", dtype, *pair, total
                        )
                    else:
                        result = writer.primitive(
                            "add", dtype, (total, writer.primitive("multiply", dtype, pair))
                        )
                    writer.put(total, result)

    def _multiply_matrices(
        self, left: list[list[Expr]], right: list[list[Expr]], variables: list[list[Value]]
    ) -> None:
        """Both operands take their words in the same order, so it does not matter which depths those are."""
        writer = self.writer
        shape = _MATRIX_SHAPES.get(self.gemm.source.dtype, _BYTE_MATRIX_SHAPE)
        text = (
            f"mma.sync.aligned.{shape} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}"
        )
        for low in range(0, len(left[0]), 2):
            for upper in range(0, len(left), 2):
                rows = [left[upper + below][low + high] for high in range(2) for below in range(2)]
                for number, column in enumerate(right):
                    results = [
                        variables[upper + below][2 * number + beside]
                        for below in range(2)
                        for beside in range(2)
                    ]
                    writer.assemble(
                        text, results, [*map(writer, (*rows, *column[low : low + 2]))], updates=True
                    )

    # The results.

    def _outputs(self) -> _Outputs:
        """What this thread stores. After a split, the tile is dealt out again among all the threads."""
        writer, tile, gemm, region = self.writer, self.tile, self.gemm, self.region
        outputs = _Outputs([], [], [])
        if tile.split == 1:
            width, owned = self.span, [(row, run, True) for row in self.rows for run in self.runs]
        else:
            width = 4 if 2 * tile.height * tile.width >= 4 * tile.threads else 1
            shape = tile.height, tile.width // width
            starts = range(0, math.prod(shape), tile.threads)
            numbers = [clamped(writer, start + writer.thread, math.prod(shape)) for start in starts]
            owned = [(*unflatten(number, shape), is_mine) for number, is_mine in numbers]  # type: ignore[misc]
        for row, run, is_mine in owned:
            position, is_inside = self._locate(row)
            columns = run_of(writer, region.column_block * (tile.width // width) + run, width, gemm.columns)
            for offset, (column, is_column) in enumerate(columns):
                channel, total = gemm.channel(region.batch, column), placeholder(gemm.dtype)
                stores = region.stores(
                    row, run * width + offset, (*position, channel), gemm.finish(total, channel)
                )
                outputs.totals.append(total)
                outputs.offsets.append(row * tile.width + run * width + offset)
                outputs.stores.append((is_inside & is_column & is_mine, stores))
        return outputs

    def _exchange(self, parts: list[list[Expr]], offsets: list[Expr]) -> list[Expr]:
        """The whole sums at these offsets within the tile."""
        writer, tile = self.writer, self.tile
        shared = Buffer(self.gemm.dtype, tile.split * tile.pitch, Role.SCRATCH)
        writer.store_all(
            [
                Store(
                    shared,
                    self.part * tile.pitch
                    + row * tile.width
                    + self.runs[column // self.span] * self.span
                    + column % self.span,
                    part,
                )
                for row, line in zip(self.rows, parts)
                for column, part in enumerate(line)
            ]
        )
        writer.barrier()
        totals = [writer.new_local(constant(0, shared.dtype)) for _ in offsets]
        with writer.loop(tile.split, unroll=tile.split) as part:
            terms = [
                writer.bind(total) + load(shared, part * tile.pitch + at)
                for total, at in zip(totals, offsets)
            ]
            for total, value in zip(totals, writer.values(terms)):
                writer.put(total, value)
        return [writer.bind(total) for total in totals]


class _Outputs(NamedTuple):
    """For each element: the variable that will hold its sum, its offset in the tile, and its stores."""

    totals: list[Expr]
    offsets: list[Expr]
    stores: list[tuple[Expr, list[Store]]]


def tile_usage(gemm: ImplicitGemm, tile: GemmTile, work_groups: int) -> KernelUsage:
    step = tile.step(gemm)
    chunks = gemm.tap_count * math.ceil(gemm.typical_depth / step)
    trips = math.ceil(chunks / tile.lanes)
    sums = tile.rows * tile.runs * 4
    size = gemm.source.dtype.size
    if tile.matrix:
        multiplies = sums * step * size / 8
    else:
        multiplies = sums * min(step, gemm.typical_depth) / (2 if gemm.uses_bytes else 1)
    addressing = 4 + tile.loads() + tile.rows * (5 if gemm.tap_count > 1 else 0)
    finished = math.ceil(sums / tile.split)
    exchange = (sums / 4 + finished * tile.split / (4 if finished >= 2 else 1)) * (tile.split > 1)
    unrolling = tile.unrolling(trips)
    # A warp's load takes longer for each cache line that it touches, and each row of the tile has its own.
    sharing = 4 if tile.matrix else min(tile.column_threads * tile.split, 32)
    lines = min(32 / sharing, tile.row_threads) * min(gemm.typical_depth * size / 128, 1)
    return KernelUsage(
        work_groups=work_groups,
        threads=tile.threads,
        instructions=40
        + 8 * tile.rows
        + trips * (multiplies + addressing)
        + 3 * exchange
        + finished * gemm.epilogue_cost,
        loads=trips * tile.loads() * max(step * size / 16, 0.5) + exchange + finished / 2,
        lines=trips * tile.rows * lines
        + finished / 4 * 32 / min(tile.width / 4 if tile.split > 1 else tile.column_threads, 8),
        round_trips=math.ceil(trips / unrolling),
        registers=min(20 + sums + unrolling * tile.loads() * step * size // 4, 255, 65536 // tile.threads),
        barriers=tile.split > 1,
        local_bytes=tile.local_bytes(gemm),
        footprint=(min(tile.height, gemm.typical_rows) + tile.width * gemm.tap_count)
        * gemm.typical_depth
        * size,
    )

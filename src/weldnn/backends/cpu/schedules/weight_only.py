"""The schedule for a matmul whose weights stay packed. With one row, memory bounds it.

    for each block of rows:                                     # threads split these
        copy the rows through the work fused before the layer, and round them to bytes if they may be
        for each panel of output channels:                      # and these
            for each register tile of rows:
                for each chunk of the depth, which has one scale of weights and one of activations:
                    sum the products with the codes, unpacked in registers
                    add the sum, times the scales, to the tile's floats
                run the epilogue and store

Where the activations are floats and there are several rows, a panel is unpacked only once, into floats.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from weldnn.backends.cpu.constants import is_constant
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import CACHE_LINE, Activations, Weights
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.packed_codes import PackedCodes
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.expr import (
    FLOAT32,
    INT32,
    Dim,
    Expr,
    absolute,
    bitcast,
    cast,
    constant,
    element_count,
    lane,
    load,
    maximum,
    minimum,
    multiply_add,
    placeholder,
    positions,
    walk,
)
from weldnn.graph import ceil_divide, unflatten
from weldnn.ops.weight_only import WeightOnlyMatMul, step_factor, step_size, steps_of
from weldnn.plan.groups import Group, Nest, Store
from weldnn.plan.memory import Buffer, Role

# With this many rows of floats, unpacking a panel into memory pays.
_ROWS_TO_UNPACK = 4
# A block has room for this many rows of floats, even if they leave L2, since each block unpacks every panel.
_ROWS_FOR_AN_UNPACKING = 192
# Copying and rounding one vector of activations.
_STAGING_CYCLES = 4


class WeightOnly:
    def __init__(self, group: Group, isa: InstructionSet) -> None:
        node = group.anchor
        assert isinstance(node.op, WeightOnlyMatMul)
        self.group, self.isa, self.op = group, isa, node.op
        self.codes = codes = PackedCodes(node, isa)
        self.row_shape, self.channels = node.output.shape[:-1], int(node.output.shape[-1])
        self.rows, self.depth, dot = element_count(self.row_shape), codes.depth, codes.kernel.dot
        most = isa.code_rows if codes.is_integer else codes.kernel.most_pixels(codes.vectors)
        self.tile = min(most, self.rows) if isinstance(self.rows, int) else most
        tile_bytes = self.tile * self.depth * dot.activation.size
        least = 2 if codes.is_integer else math.ceil(_ROWS_FOR_AN_UNPACKING / self.tile)
        self.block = max(isa.processor.l2_bytes // 3 // tile_bytes, least)
        # A spare tile, as a last one may be shifted back, and spare blocks, which are rounded `lanes` at a
        # time.
        spare = isa.lanes * max(self.op.activation_block, 1)
        self.pitch = self.depth if codes.is_integer else int(costs.padded_pitch(self.depth, FLOAT32))
        room = (self.block + 1) * self.tile * self.pitch + spare
        self.staged = Buffer(dot.activation, room, Role.SCRATCH)
        # For one tile, before it is rounded: its floats, and what to multiply each block of those by.
        self.floats = Buffer(FLOAT32, self.tile * self.depth + spare, Role.SCRATCH)
        self.factors = Buffer(FLOAT32, self.tile * self.depth // codes.chunk + isa.lanes, Role.SCRATCH)
        # For each block of activations its scale, and for each chunk what the zero point takes off its sum.
        self.scales = Buffer(FLOAT32, room // codes.chunk, Role.SCRATCH)
        self.has_one_zero = codes.uniform_zero is not None and codes.uniform_zero.is_integer()
        self.corrections = Buffer(INT32 if self.has_one_zero else FLOAT32, room // codes.chunk, Role.SCRATCH)
        self.panel = Buffer(FLOAT32, self.depth * codes.width, Role.SCRATCH)

    def kernel(self) -> ScheduledKernel:
        codes, dot = self.codes, self.codes.kernel.dot
        steps = self.depth / dot.depth * dot.instructions + 2 * self.depth / codes.chunk
        staging = self.rows * (self.depth // self.isa.lanes * _STAGING_CYCLES)
        arithmetic = self.rows * math.ceil(steps * codes.panels * codes.vectors / codes.kernel.dots_per_cycle)
        workload = Workload(
            rows=ceil_divide(self.rows, self.tile),
            columns=codes.panels,
            cycles=arithmetic + staging + int(codes.bytes * self.isa.tuning.dram_cycles_per_byte),
            row_cut_cycles=int(codes.bytes * self.isa.tuning.l3_cycles_per_byte),
            column_cut_cycles=staging
            + costs.scaled(self.rows * self.depth * 4, self.isa.tuning.remote_cycles_per_byte / 2),
        )
        return ScheduledKernel(f"{self.op.format.bits}-bit matmul", [self.group], workload, self._emit)

    def _emit(self, writer: KernelWriter, tiles: Span, panels: Span) -> None:
        with writer.loop(tiles[1], tiles[0], self.block) as first:
            end = minimum(first + self.block, tiles[1])
            top = maximum(minimum(first * self.tile, self.rows - self.tile), 0)
            writer.subroutine("stage", self._emit_staging, top, minimum(end * self.tile, self.rows))
            writer.subroutine("block", self._emit_block, top, first, end, *panels)

    # The activations.

    def _emit_staging(self, writer: KernelWriter, top: Expr, stop: Expr) -> None:
        if not self.op.activation_block:
            self._copy(writer, self.staged, self.pitch, top, writer.opaque(stop - top))
            return
        with writer.loop(stop, top, self.tile) as first:
            count = writer.opaque(minimum(stop - first, self.tile))
            self._copy(writer, self.floats, self.depth, first, count)
            self._measure(writer, first - top, count)
            (self._round_to_bytes if self.codes.is_integer else self._round_floats)(
                writer, first - top, count
            )

    def _copy(self, writer: KernelWriter, buffer: Buffer, pitch: int, first: Expr, count: Expr) -> None:
        source, depth = self.group.accessors.operand(self.group.anchor.inputs[0]), self.op.format.depth
        row, inner = axes = positions((count, depth))
        value = source[(*unflatten(first + row, self.row_shape), inner)]
        emit_nest(writer, Nest(axes, [Store(buffer, row * pitch + inner, value)]))
        if self.depth > depth:
            row, inner = axes = positions((count, self.depth - depth))
            emit_nest(writer, Nest(axes, [Store(buffer, row * pitch + depth + inner, constant(0, FLOAT32))]))

    def _vectors(self, start: Expr, length: int) -> list[Expr]:
        return [
            load(self.floats, start + at + lane(self.isa.lanes)) for at in range(0, length, self.isa.lanes)
        ]

    def _measure(self, writer: KernelWriter, first: Expr, count: Expr) -> None:
        """The largest magnitude of each block, with a block in each lane."""
        size, lanes = self.op.activation_block, self.isa.lanes
        with writer.loop(count * (self.depth // size), 0, lanes) as start:
            # As integers, magnitudes have the same order, and NaN is the largest.
            peaks = [
                writer(
                    functools.reduce(
                        maximum,
                        (bitcast(absolute(x), INT32) for x in self._vectors((start + at) * size, size)),
                    )
                )
                for at in range(lanes)
            ]
            peak = bitcast(writer.bind(writer.combine_each("maximum", peaks)), FLOAT32)
            writer.store(self.factors, start + lane(lanes), step_factor(peak))
            writer.store(self.scales, first * (self.depth // size) + start + lane(lanes), step_size(peak))

    def _round_to_bytes(self, writer: KernelWriter, first: Expr, count: Expr) -> None:
        chunk, size, lanes = self.codes.chunk, self.op.activation_block, self.isa.lanes
        with writer.loop(ceil_divide(count * (self.depth // chunk), lanes)) as trip:
            start = trip * lanes
            steps = [
                [
                    steps_of(x, load(self.factors, (start + at) * chunk // size))
                    for x in self._vectors((start + at) * chunk, chunk)
                ]
                for at in range(lanes)
            ]
            vectors = list(itertools.chain(*steps))
            for at in range(0, len(vectors), 4):
                narrow, places = self.isa.narrow(
                    writer, list(map(writer, vectors[at : at + 4])), self.staged.dtype
                )
                offset = first * self.depth + start * chunk + at * lanes
                writer.write(writer.address(self.staged, offset), writer.shuffle([narrow], places))
            sums = writer.bind(writer.combine_each("add", [writer(sum(each[1:], each[0])) for each in steps]))
            place = first * (self.depth // chunk) + start + lane(lanes)
            zero = self.codes.uniform_zero or 0
            writer.store(
                self.corrections, place, sums * -int(zero) if self.has_one_zero else -cast(sums, FLOAT32)
            )

    def _round_floats(self, writer: KernelWriter, first: Expr, count: Expr) -> None:
        """The same values for a processor without a suitable dot product."""
        size = self.op.activation_block
        row, block, inner = axes = positions((count, self.depth // size, size))
        number = row * (self.depth // size) + block
        steps = steps_of(load(self.floats, number * size + inner), load(self.factors, number))
        value = cast(steps, FLOAT32) * load(self.scales, first * (self.depth // size) + number)
        emit_nest(
            writer, Nest(axes, [Store(self.staged, (first + row) * self.pitch + block * size + inner, value)])
        )

    # The products.

    def _emit_block(self, writer: KernelWriter, top: Expr, first: Expr, end: Expr, *span: Expr) -> None:
        bias = [self.group.accessors.operand(tensor) for tensor in self.group.anchor.inputs[4:]]

        def stores_at(row: Expr, channels: Expr, value: Expr) -> list[Store]:
            value = value + bias[0][channels] if bias else value
            return self.group.stores((*unflatten(row, self.row_shape), channels), value)

        def emit_panel(panel: Expr, channel: Expr, counts: list[Dim]) -> None:
            def emit_tile(pixels: Pixels, is_unpacked: bool = False) -> None:
                rows = [row - top for row in pixels.positions]
                multiply = self._multiply_panel if is_unpacked else self._multiply_codes
                self._prefetch_operands(writer, pixels, channel)
                totals = multiply(writer, panel, rows, len(counts))
                write_results(
                    writer,
                    pixels,
                    channel,
                    counts,
                    [list(map(writer.bind, row)) for row in totals],
                    stores_at,
                )

            if self.codes.is_integer:
                for_pixels(writer, self.rows, self.tile, emit_tile, span=(first, end))
                return
            enough = max(_ROWS_TO_UNPACK, self.tile)
            has_many = self.rows >= enough
            if has_many != 0:
                with writer.when(has_many):
                    # In this function, its constants would keep registers that the tile needs.
                    writer.subroutine("unpack", functools.partial(self._unpack, vectors=len(counts)), panel)
                    for_pixels(
                        writer,
                        self.rows,
                        self.tile,
                        functools.partial(emit_tile, is_unpacked=True),
                        span=(first, end),
                    )
            if has_many != 1:
                with (
                    writer.when(self.rows < enough),
                    writer.loop(minimum(end * self.tile, self.rows), first * self.tile) as row,
                ):
                    emit_tile(Pixels(row, row, 1))

        for_channels(writer, self.channels, self.codes.vectors, emit_panel, (span[0], span[1]))

    def _prefetch_operands(self, writer: KernelWriter, pixels: Pixels, channel: Expr) -> None:
        """Ask for what a tile's epilogue will read, such as a residual, so that it arrives meanwhile.

        A panel reads so short a piece of each row that the core's own prefetcher does not follow it.
        """
        result = placeholder(FLOAT32)
        for row in pixels.positions if pixels.count > 1 else ():
            stores = self.group.stores((*unflatten(row, self.row_shape), channel), result)
            for node in walk(*(store.value for store in stores)):
                if node.op != "load" or is_constant(node.data):
                    continue
                if all(part is not result and part.op != "load" for part in walk(node.args[0])):
                    for at in range(0, self.codes.width, CACHE_LINE // node.data.dtype.size):
                        writer.prefetch(node.data, node.args[0] + at)

    def _multiply_codes(
        self, writer: KernelWriter, panel: Expr, rows: Sequence[Expr], vectors: int
    ) -> list[list[Value]]:
        codes, kernel = self.codes, self.codes.kernel
        chunks, steps = self.depth // codes.chunk, codes.chunk // kernel.dot.depth
        totals = [
            [writer.new_local(constant(0, FLOAT32), self.isa.lanes) for _ in range(vectors)] for _ in rows
        ]
        with writer.loop(chunks) as chunk:
            start = chunk * codes.chunk

            def read(step: Expr, vector: int) -> Value:
                position = start + step * kernel.dot.depth
                codes.prefetch(writer, panel, position, vector)
                if codes.is_integer:
                    return codes.bytes_at(writer, panel, position, vector)
                return writer(codes.centred(writer, panel, position, vector, start))

            corrections = [load(self.corrections, row * chunks + chunk) for row in rows]
            starts_corrected = codes.is_integer and self.has_one_zero
            initial = [
                [writer(each if starts_corrected else constant(0, kernel.dot.accumulator))] * vectors
                for each in corrections
            ]
            activations = Activations(
                self.staged, lambda: [row * self.pitch + start for row in rows], (), steps
            )
            unroll = max(codes.span // kernel.dot.depth, min(steps, 8))
            sums = kernel.multiply(
                writer, initial, activations, Weights(self.panel, 0, 0, 0, read=read, unroll=unroll)
            )
            for row, correction, own_totals, own_sums in zip(rows, corrections, totals, sums):
                for vector, (total, value) in enumerate(zip(own_totals, own_sums)):
                    term = cast(writer.bind(value), FLOAT32)
                    if codes.is_integer:
                        if not starts_corrected:
                            term = multiply_add(codes.zero_point(panel, start, vector), correction, term)
                        term *= load(self.scales, (row * self.depth + start) // self.op.activation_block)
                    writer.assign(
                        total, multiply_add(term, codes.scale(panel, start, vector), writer.value_of(total))
                    )
        return [list(map(writer.get, row)) for row in totals]

    def _unpack(self, writer: KernelWriter, panel: Expr, vectors: int) -> None:
        codes, lanes = self.codes, self.isa.lanes
        with writer.loop(self.depth // codes.span) as span:
            start = span * codes.span
            for position, vector in itertools.product(
                (start + at for at in range(codes.span)), range(vectors)
            ):
                codes.prefetch(writer, panel, position, vector)
                value = codes.centred(writer, panel, position, vector, start) * codes.scale(
                    panel, start, vector
                )
                writer.store(self.panel, position * codes.width + vector * lanes + lane(lanes), value)

    def _multiply_panel(
        self, writer: KernelWriter, panel: Expr, rows: Sequence[Expr], vectors: int
    ) -> Sequence[Sequence[Value]]:
        zeros = [[writer(constant(0, FLOAT32))] * vectors] * len(rows)
        activations = Activations(self.staged, lambda: [row * self.pitch for row in rows], (), self.depth)
        return self.codes.kernel.multiply(
            writer, zeros, activations, Weights(self.panel, 0, self.isa.lanes, self.codes.width)
        )

"""The register tile of dense layers: a few pixels times a panel of weights, a few vectors wide."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from weldnn.backends.cpu.isa import Dot, InstructionSet
from weldnn.backends.cpu.schedules.products import Product
from weldnn.backends.cpu.writer import KernelWriter, Packed
from weldnn.codegen.base import MATMUL_SUM_BLOCK, Value
from weldnn.expr import (
    INT32,
    INT64,
    UINT8,
    Dim,
    Expr,
    as_expr,
    constant,
    element_count,
    lane,
    load,
    minimum,
    polynomial,
)
from weldnn.expr.arithmetic import Storage
from weldnn.expr.node import memoised
from weldnn.graph import flatten, typical

# The cost model's machine: two dot steps and two loads in a cycle, and four cycles before a total is ready
# again.
_LATENCY = 4
_TILE_OVERHEAD = 16


@dataclass(frozen=True)
class Tile:
    pixels: int
    vectors: int
    # For each pixel, over all channels.
    cycles: float


@memoised
def choose_tile(
    isa: InstructionSet, dot: Dot, width: Dim, channels: Dim, steps: Dim, extra: int = 0, multiple: int = 1
) -> Tile:
    """The cheapest tile that fits the registers.

    Its pixels are a multiple of `multiple`, or the whole width.
    """
    vectors, depth = math.ceil(typical(channels) / isa.lanes), typical(steps)
    # A free width may be far larger than is typical, and leaves half a tile over on average.
    pixels = width if isinstance(width, int) else max(typical(width), 16)

    def cycles(rows: int, columns: int) -> float:
        if not rows or not columns:
            return 0
        loaded = columns + extra
        rows += rows % 2 * dot.is_paired
        loads = loaded * (1 + dot.is_paired) + (rows / 4 if isa.multiplies_by_lane else rows)
        # A panel that outgrows the first cache arrives at a third of the rate.
        streamed = 1.5 * loaded if depth * loaded * isa.lanes * 4 > isa.target.first_cache * 0.6 else 0
        step = (
            max(rows * loaded * dot.instructions / 2, loads / 2, _LATENCY, streamed)
            + 0.12 * loads
            + 0.15 * streamed
        )
        return depth * step + rows * columns + _TILE_OVERHEAD

    tiles = []
    for columns in range(1, min(vectors, 8) + 1):
        spare = (
            isa.registers - (columns + extra) * (1 + dot.is_paired) - (dot.instructions - 1) - dot.is_paired
        )
        most = spare // (columns + extra + 1) if isa.multiplies_by_lane else (spare - 1) // (columns + extra)
        most -= most % 2 * dot.is_paired
        for rows in range(1, min(most, pixels, 16 if isinstance(width, int) else 8) + 1):
            if rows % multiple == 0 or rows == width:
                across = (vectors // columns, columns), (1, vectors % columns)
                down = (
                    [(pixels // rows, rows), (1, pixels % rows)]
                    if isinstance(width, int)
                    else [(pixels / rows + 0.4, rows)]
                )
                total = sum(
                    times * other * cycles(high, wide) for times, wide in across for other, high in down
                )
                # Each tail is one more copy of the tile to compile.
                tails = bool(vectors % columns) + bool(pixels % rows and isinstance(width, int))
                tiles.append(Tile(rows, columns, total / pixels * (1 + 0.01 * tails)))
    return min(tiles, key=lambda tile: tile.cycles)


def pack_panels(
    weights: np.ndarray, dot: Dot, lanes: int, vectors: int, with_ones: bool = False
) -> np.ndarray:
    """[..., channel, segment, run] as panels of [segment, step, channel, depth]; the last panel may be
    narrower.

    `with_ones` adds a vector to each panel whose totals are the sums of the activations.
    """
    *outer, channels, segments, run = weights.shape
    steps, width = math.ceil(run / dot.depth), lanes * vectors
    if channels % lanes or run % dot.depth:
        weights = np.pad(
            weights, [(0, 0)] * len(outer) + [(0, -channels % lanes), (0, 0), (0, -run % dot.depth)]
        )
    ones = (np.arange(steps * dot.depth) < run).reshape(steps, 1, dot.depth)
    panels = math.ceil(channels / width)
    result = np.zeros(
        (*outer, panels, segments * steps * (width + lanes * with_ones) * dot.depth), dot.weight.numpy
    )
    for number in range(panels):
        part = weights[..., number * width : (number + 1) * width, :, :]
        count = part.shape[-3]
        shape = (segments, steps, count + lanes * with_ones, dot.depth)
        panel = result[..., number, : math.prod(shape)].reshape(*outer, *shape)
        panel[..., :count, :] = np.moveaxis(part.reshape(*outer, count, segments, steps, dot.depth), -4, -2)
        panel[..., count:, :] = ones
    return result


def accumulate(
    writer: KernelWriter,
    dot: Dot,
    totals: Sequence[Sequence[Value]],
    source: Storage,
    pixels: Callable[..., list[Expr]],
    segments: tuple[int, ...],
    steps: Dim,
    weights: Storage,
    start: Dim,
    ahead: tuple[Expr, int] | None = None,
) -> list[list[Value]]:
    """Add a panel's products to `totals`, which has a row for each pixel.

    `pixels(*segment)` gives where each pixel's run of activations starts. `ahead` is a place in the weights
    and a stride, for prefetching a little of the next panel with each step.
    """
    lanes, columns = writer.isa.lanes, len(totals[0])
    size = lanes * dot.depth
    height, by_lane = len(totals), writer.isa.multiplies_by_lane
    if dot.is_paired:
        totals = _exchange_halves(writer, [*totals, *[totals[-1]] * (height % 2)])
    results = [writer.local(dot.total, lanes) for row in totals for _ in row]

    def keep(variables: Sequence[Value], values: Sequence[Sequence[Value]]) -> None:
        for local, value in zip(variables, itertools.chain(*values)):
            writer.put(local, value)

    def read(variables: Sequence[Value]) -> list[list[Value]]:
        return [
            list(map(writer.get, variables[at : at + columns])) for at in range(0, len(variables), columns)
        ]

    def run(variables: Sequence[Value], offsets: list[Expr], before: Expr, first: Expr, count: int) -> None:
        sums = read(variables)

        @functools.cache
        def words(pixel: int, skipped: int = 0) -> Value:
            word = INT64 if dot.is_paired else INT32 if dot.depth > 1 else dot.activation
            offset = offsets[min(pixel, height - 1)] + (first + skipped) * dot.depth
            return writer.read(writer.address(source, offset), word, count if by_lane else 1)

        def activations(pixel: int, number: int) -> Value:
            if dot.is_paired:
                pair = [writer.splat(words(pixel // 2 * 2 + at), 2) for at in (0, 1)]
                return writer.shuffle(pair, [number, 2 + number])
            if by_lane and count > 1:
                return writer.shuffle([words(pixel)], [number] * lanes)
            return writer.splat(words(pixel, number), lanes)

        for number in range(count):
            place = (before + first + number) * (columns * size) + start
            piece = size // (1 + dot.is_paired)
            pieces = [
                writer.read(writer.address(weights, place + at), dot.weight, piece)
                for at in range(0, columns * size, piece)
            ]
            for pixel, row in enumerate(sums):
                spread = writer.reinterpret(activations(pixel, number), dot.activation)
                vectors = pieces[pixel % 2 :: 2] if dot.is_paired else pieces
                row[:] = [dot.step(writer, total, spread, vector) for total, vector in zip(row, vectors)]
        if ahead:
            line = 64 // dot.weight.size
            for at in range(0, ahead[1] * count, line):
                writer.prefetch(weights, ahead[0] + (before + first) * ahead[1] + at)
        keep(variables, sums)

    keep(results, totals)
    # With few registers a step is short, and the loop's own instructions would be a fifth of it.
    is_short = writer.isa.registers < 32 and typical(steps) >= 16
    together = 16 // (dot.depth * dot.activation.size) if by_lane else 4 if is_short else 1
    whole, block = as_expr(steps) // together, MATMUL_SUM_BLOCK // together
    with contextlib.ExitStack() as loops:
        segment: list[Expr] = []
        outer: Sequence[Value] = results
        for extent in segments:
            position, outer = loops.enter_context(writer.summing_loop(extent, outer, block, levels=1))
            segment.append(position)
        offsets, before = pixels(*segment), flatten(segment, segments) * steps
        writer.hoist(offset - polynomial.split(offset)[0] for offset in offsets)
        if whole != 0:
            with writer.summing_loop(whole, outer, block, levels=2) as (step, inner):
                run(inner, offsets, before, step * together, together)
        if whole * together != steps:
            with writer.loop(steps, whole * together) as step:
                run(outer, offsets, before, step, 1)
    return _exchange_halves(writer, read(results))[:height] if dot.is_paired else read(results)


def _exchange_halves(writer: KernelWriter, rows: Sequence[Sequence[Value]]) -> list[list[Value]]:
    """Between two pixels' vectors of four channels and two vectors of 2x2 totals, in either direction."""
    return [
        [
            writer.shuffle([writer.splat(total, 4) for total in pair], order)
            for pair in zip(*rows[at : at + 2])
        ]
        for at in range(0, len(rows), 2)
        for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


class Panels:
    """A dense layer's constant weights in panels, and the tile that multiplies by them.

    The sum runs over `segments`, each a contiguous run of `run` activations.
    """

    def __init__(
        self,
        product: Product,
        segments: tuple[int, ...],
        run: int,
        width: Dim,
        groups: int = 1,
        multiple: int = 1,
    ) -> None:
        self.product = product
        self.segments, self.run, self.groups = segments, run, groups
        self.channels = int(product.channels) // groups
        self.steps = int(product.steps(run))
        # Weights that need 9 bits are stored about 128, and the difference times the activations' sum is
        # added.
        self.extra = int(not product.weights_fit)
        isa, dot = product.isa, product.dot
        self.depth = self.steps * math.prod(segments)
        self.tile = choose_tile(isa, dot, width, self.channels, self.depth, self.extra, multiple)
        self.count = math.ceil(self.channels / (self.tile.vectors * isa.lanes))
        self.size = self.depth * (self.tile.vectors + self.extra) * isa.lanes * dot.depth
        self.bytes = self.size * self.count * groups * dot.weight.size

    @functools.cached_property
    def _excess(self) -> np.ndarray:
        """What each channel's weights have over the ones that are stored."""
        middle = 128 if self.product.node.inputs[1].dtype is UINT8 else 0
        return np.broadcast_to(
            middle - np.array(self.product.op.weight_zero_points), int(self.product.channels)
        )

    @functools.cached_property
    def _packed_excess(self) -> Packed:
        return self.product.per_channel(self._excess)

    @functools.cached_property
    def _packed(self) -> Packed:
        product = self.product
        weights = product.weights.reshape(self.groups, self.channels, element_count(self.segments), self.run)
        if self.extra:
            weights = weights - self._excess.reshape(self.groups, -1, 1, 1).astype(np.int16)
        return Packed(
            pack_panels(weights, product.dot, product.isa.lanes, self.tile.vectors, bool(self.extra))
        )

    def multiply(
        self,
        writer: KernelWriter,
        source: Storage,
        pixels: Callable[..., list[Expr]],
        shape: tuple[int, int],
        panel: Expr,
        channel: Expr,
        visit: tuple[Expr, int],
    ) -> list[list[Expr]]:
        """The anchor's values for a tile of `shape` pixels by vectors, from `channel` on.

        `visit` is this tile's number among those that use the panel in a row, and about how many do.
        """
        product, lanes = self.product, writer.isa.lanes
        channels = [channel + at * lanes + lane(lanes) for at in range(shape[1])]
        zero = constant(0, product.dot.total)
        initial = [writer(load(product.initial, at) if product.initial else zero) for at in channels]
        totals = [initial + [writer(zero)] * self.extra] * shape[0]
        ahead = prefetch_plan(writer.isa, (panel + 1) * self.size, self.size, self.depth, self.bytes, visit)
        results = accumulate(
            writer,
            product.dot,
            totals,
            source,
            pixels,
            self.segments,
            self.steps,
            self._packed,
            panel * self.size,
            ahead,
        )
        values = []
        for row in results:
            sums = [writer.bind(total) for total in row]
            if self.extra:
                ones, is_uniform = sums.pop(), len(set(self._excess)) == 1
                excess = [
                    int(self._excess[0]) if is_uniform else load(self._packed_excess, at) for at in channels
                ]
                sums = [total + ones * factor for total, factor in zip(sums, excess)]
            values.append([product.finish(total, at) for total, at in zip(sums, channels)])
        return values


def prefetch_plan(
    isa: InstructionSet, start: Expr, size: int, depth: int, total_bytes: int, visit: tuple[Expr, int]
) -> tuple[Expr, int] | None:
    """Spread fetching the next panel over the tiles that use this one, so that memory never sits idle."""
    number, count = visit
    if count < 2 or total_bytes < isa.target.first_cache // 2:
        return None
    stride = math.ceil(size / (depth * count))
    return start + minimum(number, count) * (depth * stride), stride

"""Loops over tiles of pixels and of channels, with their tails, and the stores that end a tile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from weldnn.backends.cpu.axes import split_lanes
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.lines import Lines
from weldnn.backends.cpu.stores import write_stores
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import (
    INDEX,
    Dim,
    Expr,
    as_expr,
    cast,
    clamp,
    constant,
    lane,
    maximum,
    minimum,
    placeholder,
    select,
    walk,
)
from weldnn.graph import ceil_divide, round_up
from weldnn.plan.groups import Store

# A partial last tile is shifted back to overlap its neighbour, and so needs no code of its own, if that
# repeats at most this share of the row.
_MOST_OVERLAP = 0.025

_Row = list[tuple[Store, Dim]]


@dataclass(frozen=True)
class Pixels:
    """`count` pixels from `start`, in tile `number`. With a `limit`, some may lie at or past it."""

    number: Expr
    start: Expr
    count: int
    limit: Dim | None = None

    @property
    def positions(self) -> list[Expr]:
        """Where each pixel reads: those past the limit repeat the last."""
        places = [self.start + at for at in range(self.count)]
        return places if self.limit is None else [minimum(place, self.limit - 1) for place in places]


@contextlib.contextmanager
def each_batch(writer: KernelWriter, batches: Dim, height: Dim, span: Span) -> Iterator[tuple[Expr, Span]]:
    """The items of a batch that a span of the grid reaches, each with its own part of its `height` rows."""
    if batches == 1:
        yield constant(0), span
        return
    with writer.loop(minimum(ceil_divide(span[1], height), batches), span[0] // height) as batch:
        yield batch, (clamp(span[0] - batch * height, 0, height), clamp(span[1] - batch * height, 0, height))


def for_pixels(
    writer: KernelWriter,
    width: Dim,
    size: int,
    body: Callable[[Pixels], None],
    alignment: int = 1,
    span: tuple[Dim, Dim] | None = None,
) -> None:
    """Cover a row with tiles of `size` that start on multiples of `alignment`. `span` picks some tiles."""
    length = as_expr(width)
    whole, rest = length // size, length % size
    first, last = span or (0, ceil_divide(length, size))
    # 1 if the partial tile is shifted back, and so is one more trip of the main loop, or else 0.
    if alignment > 1:
        overlaps = constant(0)
    elif rest.is_constant:
        is_cheap = rest > 0 and whole.low > 0 and size - int(rest) <= _MOST_OVERLAP * length.low
        overlaps = constant(1 if is_cheap else 0)
    else:
        overlaps = cast((rest > 2) & (whole > 0), INDEX)
    if whole != 0:
        with writer.loop(minimum(last, whole + overlaps), first) as number:
            start = number * size if overlaps == 0 else maximum(minimum(number * size, length - size), 0)
            body(Pixels(number, start, size))
    if rest == 0 or overlaps == 1:
        return
    with writer.when((first <= whole) & (whole < last) & (overlaps < 1)):
        if rest.is_constant:
            body(Pixels(whole, whole * size, int(rest)))
        else:
            with writer.loop(ceil_divide(length, alignment), whole * (size // alignment)) as number:
                body(Pixels(whole, number * alignment, alignment, width if alignment > 1 else None))


def for_channels(
    writer: KernelWriter,
    channels: Dim,
    vectors: int,
    body: Callable[[Expr, Expr, list[Dim]], None],
    span: tuple[Dim, Dim] | None = None,
) -> None:
    """Call `body(panel, first channel, active lanes of each vector)` for panels of `vectors` vectors."""
    lanes = writer.isa.lanes
    size = lanes * vectors

    def panel(start: Expr, count: Dim) -> None:
        if isinstance(count, int) or count.is_constant:
            body(start // size, start, [min(int(count) - at, lanes) for at in range(0, int(count), lanes)])
        else:
            with writer.loop(ceil_divide(count, lanes)) as vector:
                body(start // size, start + vector * lanes, [minimum(count - vector * lanes, lanes)])

    writer.vector_loop(channels, size, panel, span)


def write_results(
    writer: KernelWriter,
    pixels: Pixels,
    channel: Expr,
    counts: Sequence[Dim],
    values: list[list[Expr]],
    stores_at: Callable[[Expr, Expr, Expr], list[Store]],
    sink: Lines | None = None,
) -> None:
    """Run the epilogue on a tile of accumulators. `stores_at(x, channels, value)` gives a vector's stores."""

    def vector_stores(x: Expr, channels: Expr, pixel: int, vector: int) -> list[Store]:
        return stores_at(x, channels, values[pixel][vector])

    is_thin = channel == 0 and len(counts) == 1 and (2 * counts[0] <= writer.isa.lanes) == 1
    if not (is_thin and sink is None and _write_thin(writer, pixels, int(counts[0]), values, stores_at)):
        write_tile(writer, pixels, channel, counts, vector_stores, sink)


def _write_thin(
    writer: KernelWriter,
    pixels: Pixels,
    channels: int,
    values: list[list[Expr]],
    stores_at: Callable[[Expr, Expr, Expr], list[Store]],
) -> bool:
    """With few channels, pack several pixels into each vector. Gives False if that would need gathers."""
    lanes = writer.isa.lanes
    together, numbers = lanes // channels, lane(lanes)
    x, channel = pixels.start + numbers // channels, numbers % channels
    trial = stores_at(x, channel, placeholder(values[0][0].dtype, lanes))
    loads = [node.args[0] for node in walk(*(store.value for store in trial)) if node.op == "load"]
    if (
        pixels.limit is not None
        or any(split_lanes(store.offset)[1] is not numbers for store in trial)
        or any(len(split_lanes(offset)[1].variables) > 1 for offset in loads)
    ):
        return False
    stores = []
    for first in range(0, pixels.count, together):
        with writer.first_lanes(channels, lanes):
            parts = [writer.splat(writer(row[0]), lanes) for row in values[first : first + together]]
        count = len(parts) * channels
        order = [at // channels * lanes + at % channels if at < count else None for at in range(lanes)]
        merged = writer.bind(writer.shuffle(parts, order))
        stores += [(store, count) for store in stores_at(x + first, channel, merged)]
    write_stores(writer, stores, lanes)
    return True


def write_tile(
    writer: KernelWriter,
    pixels: Pixels,
    channel: Expr,
    counts: Sequence[Dim],
    stores_at: Callable[[Expr, Expr, int, int], list[Store]],
    sink: Lines | None,
) -> None:
    """Store a tile. `stores_at(x, channels, pixel, vector)` gives the stores of one vector."""
    lanes = writer.isa.lanes
    channels = [channel + at * lanes + lane(lanes) for at in range(len(counts))]
    rows = [
        [
            (store, count)
            for vector, count in enumerate(counts)
            for store in stores_at(x, channels[vector], pixel, vector)
        ]
        for pixel, x in enumerate(pixels.positions)
    ]
    if sink is not None:
        rows = [
            [(store._replace(value=sink.convert(store.value)), count) for store, count in row] for row in rows
        ]
    if sink is not None and sink.interleave > 1:
        rows = _pad_last_word(rows, pixels, channels, sink)
    elif pixels.limit is not None:
        for pixel, row in enumerate(rows):
            with writer.when(pixels.start + pixel < pixels.limit):
                write_stores(writer, row, lanes)
        return
    write_stores(writer, [item for row in rows for item in row], lanes)


def _pad_last_word(rows: list[_Row], pixels: Pixels, channels: list[Expr], sink: Lines) -> list[_Row]:
    """Interleaved pixels share a 32-bit word, so those past the row's end are written too, as padding."""
    result = []
    for pixel in range(round_up(pixels.count, sink.interleave)):
        x = pixels.start + pixel
        is_real = pixel < pixels.count and (pixels.limit is None or x < pixels.limit)
        source = min(pixel, pixels.count - 1)
        moves = [sink.column(x, at) - sink.column(pixels.positions[source], at) for at in channels]
        result.append(
            [
                (Store(store.buffer, store.offset + move, select(is_real, store.value, sink.padding)), count)
                for (store, count), move in zip(rows[source], moves)
            ]
        )
    return result

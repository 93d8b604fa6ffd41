"""A dense layer's packed weights, and its register tile: a few pixels by a panel (a few channel vectors)."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weldnn.backends.cpu.constants import PIECE_BYTES, Packed
from weldnn.backends.cpu.isa.microkernel import (
    CACHE_LINE,
    Accumulators,
    Activations,
    Microkernel,
    Prefetch,
    Weights,
)
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import INT32, Dim, DType, Expr, constant, lane, load, maximum, minimum
from weldnn.expr.arithmetic import Storage
from weldnn.expr.node import memoised
from weldnn.graph import ceil_divide, typical

# Setting a tile up and leaving it, besides one cycle for each accumulator.
_TILE_CYCLES = 16
# A panel that is over this share of L1 comes from L2.
_L1_SHARE = 0.6
# What a load and a cycle's wait for L2 still cost when other work hides them.
_HIDDEN_LOAD_CYCLES, _HIDDEN_WAIT_SHARE = 0.12, 0.15
# Each tail is one more copy of the tile to compile, which counts as this share of the time.
_TAIL_PENALTY = 0.01
MOST_VECTORS = 8


class RegisterTile(NamedTuple):
    pixels: int
    vectors: int
    # For one pixel, over all channels.
    cycles: float


@memoised
def choose_tile(
    microkernel: Microkernel,
    width: Dim,
    channels: Dim,
    steps: Dim,
    extra: int = 0,
    alignment: int = 1,
    is_one_panel: bool = False,
) -> RegisterTile:
    """The cheapest tile that fits the registers, with `extra` more vectors of weights than of channels.

    Its pixels are a multiple of `alignment`, or the whole `width`.
    """
    isa, is_fixed = microkernel.isa, isinstance(width, int)
    vectors, length = math.ceil(typical(channels) / isa.lanes), typical(steps)
    pixels = width if isinstance(width, int) else max(typical(width), 16)

    def cycles(rows: int, columns: int) -> float:
        if not rows or not columns:
            return 0
        loaded = columns + extra
        step, loads = microkernel.step_cycles(rows, loaded)
        panel_bytes = length * loaded * microkernel.step_size * microkernel.dot.weight.size
        waiting = (
            isa.tuning.l2_vector_cycles * loaded if panel_bytes > isa.processor.l1_bytes * _L1_SHARE else 0
        )
        step = max(step, waiting) + _HIDDEN_LOAD_CYCLES * loads + _HIDDEN_WAIT_SHARE * waiting
        return length * step + rows * columns + _TILE_CYCLES

    tiles = []
    for columns in range(vectors if is_one_panel else 1, min(vectors, MOST_VECTORS) + 1):
        most_rows = min(microkernel.most_pixels(columns + extra), pixels, 16 if is_fixed else 8)
        for rows in (rows for rows in range(1, most_rows + 1) if rows % alignment == 0 or rows == width):
            # Pairs of a count and a size: whole tiles, then the tail. A free width's averages 0.4 tiles.
            across = [(vectors // columns, columns), (1, vectors % columns)]
            down = [(pixels // rows, rows), (1, pixels % rows)] if is_fixed else [(pixels / rows + 0.4, rows)]
            total = sum(times * other * cycles(high, wide) for times, wide in across for other, high in down)
            tails = (1 if vectors % columns else 0) + (1 if is_fixed and pixels % rows else 0)
            tiles.append(RegisterTile(rows, columns, total / pixels * (1 + _TAIL_PENALTY * tails)))
    return min(tiles, key=lambda tile: tile.cycles)


def packed_weights(layer: Layer, segments: int, groups: int = 1, kernel: Microkernel | None = None) -> Packed:
    """A layer's constant weights as its microkernel or another packs them, group after group."""
    kernel, channels = kernel or layer.microkernel, int(layer.channels) // groups
    length = layer.taps * int(layer.depth) // segments
    vector_size = segments * int(kernel.steps(length)) * kernel.step_size
    vectors = math.ceil(channels / layer.isa.lanes)
    at_once = max(PIECE_BYTES // (vector_size * kernel.dot.weight.size), 1)
    shape = groups, channels, segments, length
    pieces = functools.partial(_pieces, kernel, layer.weight_rows(), shape, at_once)
    return Packed(kernel.dot.weight, groups * vectors * vector_size, pieces)


def _pieces(
    kernel: Microkernel, rows: Callable[[slice], np.ndarray], shape: tuple[int, ...], vectors: int
) -> Iterator[np.ndarray]:
    """About `vectors` vectors of channels at a time: several whole groups, or a part of one."""
    groups, channels, *rest = shape
    together = vectors // math.ceil(channels / kernel.isa.lanes)
    if together:
        for start in range(0, groups * channels, together * channels):
            yield kernel.pack(rows(slice(start, start + together * channels)).reshape(-1, channels, *rest))
        return
    for group in range(groups):
        stop, step = (group + 1) * channels, vectors * kernel.isa.lanes
        for start in range(group * channels, stop, step):
            yield kernel.pack(rows(slice(start, min(start + step, stop))).reshape(-1, *rest))


class Prefetcher:
    """Spreads fetching the next panel over the tiles that use this one, so that memory never sits idle.

    A panel has `size` weights of `dtype`, and takes `steps` steps. `tiles` tiles use it, or `usual_tiles` on
    one thread.
    """

    def __init__(
        self,
        writer: KernelWriter,
        layer: Layer,
        dtype: DType,
        size: int,
        steps: int,
        tiles: Dim,
        usual_tiles: int,
    ) -> None:
        self._steps, self.tiles = steps, tiles
        # Small weights stay in L1, and a lone tile has no time to hide a fetch in.
        weight_bytes = layer.matrix.size * dtype.size
        self._is_on = usual_tiles > 1 and weight_bytes >= writer.isa.processor.l1_bytes // 2
        line = CACHE_LINE // dtype.size
        # Where a step reads much less than a line, several steps share a prefetch.
        sharing = 4 if writer.isa.multiplies_by_lane else 1
        self._lines = math.ceil(sharing * size / (steps * max(usual_tiles // 2, 2)) / line) / sharing
        if self._is_on:
            weights_per_step = ceil_divide(size, steps * maximum(tiles, 1))
            self._stride = writer.opaque(minimum(weights_per_step, int(self._lines * line)))

    def for_tile(self, start: Expr, tile: Expr) -> Prefetch | None:
        """The part of the panel at `start` that the `tile`th tile prefetches."""
        if not self._is_on:
            return None
        offset = minimum(tile, self.tiles) * self._stride * self._steps
        return Prefetch(start + offset, self._stride, self._lines)


class Panels:
    """A dense layer's constant weights, and the tile that multiplies by them.

    The reduction runs over a grid of `segments`, each of `length` contiguous activations. Where the layer
    needs the sums of those, each tile makes them with one more vector, unless it `is_given_sums`.
    """

    def __init__(
        self,
        layer: Layer,
        segments: tuple[int, ...],
        length: int,
        width: Dim,
        groups: int = 1,
        alignment: int = 1,
        is_given_sums: bool = False,
    ) -> None:
        self.layer, self.segments, self.length, self.groups = layer, segments, length, groups
        kernel, lanes = layer.microkernel, layer.isa.lanes
        self.channels = int(layer.channels) // groups
        self.segment_steps = int(kernel.steps(length))
        self.steps = self.segment_steps * math.prod(segments)
        self.is_given_sums = is_given_sums
        extra_vectors = 1 if layer.needs_row_sums and not is_given_sums else 0
        self.tile = choose_tile(kernel, width, self.channels, self.steps, extra_vectors, alignment)
        self.vectors, self.vector_size = math.ceil(self.channels / lanes), self.steps * kernel.step_size
        self.dtype = layer.dot.weight

    @property
    def bytes(self) -> int:
        return self.groups * self.vectors * self.vector_size * self.dtype.size

    @functools.cached_property
    def weights(self) -> Packed:
        return packed_weights(self.layer, math.prod(self.segments), self.groups)

    @functools.cached_property
    def ones(self) -> Packed:
        ones = np.ones((self.layer.isa.lanes, 1, self.length), np.int8)
        return Packed.of(self.layer.microkernel.pack(ones))

    @functools.cached_property
    def residual(self) -> Callable[[Expr], Expr]:
        residuals = self.layer.residuals.astype(np.int32)
        if np.all(residuals == residuals[0]):
            return lambda _: constant(residuals[0], INT32)
        return functools.partial(load, Packed.of(residuals))

    def prefetcher(self, writer: KernelWriter, tiles: Dim, usual_tiles: int) -> Prefetcher:
        panel_size = self.tile.vectors * self.vector_size
        return Prefetcher(writer, self.layer, self.dtype, panel_size, self.steps, tiles, usual_tiles)

    def multiply(
        self,
        writer: KernelWriter,
        source: Storage,
        offsets: Callable[..., list[Expr]],
        shape: tuple[int, int],
        place: tuple[Dim, Expr],
        prefetcher: Prefetcher,
        tile: Expr,
        row_sums: Sequence[Expr] = (),
    ) -> list[list[Expr]]:
        """The layer's results for a tile of `shape` pixels by vectors.

        `place` is the group, and the first channel within it. `tile` tiles used the panel before.
        """
        layer, kernel, lanes = self.layer, self.layer.microkernel, writer.isa.lanes
        (group, first), (pixels, vectors) = place, shape
        channels = [group * self.channels + first + at * lanes + lane(lanes) for at in range(vectors)]
        initial = [writer(layer.initial(at)) for at in channels]
        ones = self.ones if layer.needs_row_sums and not row_sums else None
        initial += [writer(constant(0, INT32))] if ones else []
        start = (group * self.vectors + first // lanes) * self.vector_size
        ahead = prefetcher.for_tile(start + self.tile.vectors * self.vector_size, tile)
        weights = Weights(self.weights, start, self.vector_size, kernel.step_size, ones, ahead)
        activations = Activations(source, offsets, self.segments, self.segment_steps)
        results = []
        rows = self._accumulate(writer, [initial] * pixels, activations, weights, tile, prefetcher.tiles)
        for pixel, row in enumerate(rows):
            accumulators = [layer.bind(writer, value) for value in row]
            if layer.needs_row_sums:
                row_sum = accumulators.pop() if ones else row_sums[pixel]
                accumulators = [x - row_sum * self.residual(at) for x, at in zip(accumulators, channels)]
            results.append(list(map(layer.finish, accumulators, channels)))
        return results

    def _accumulate(
        self,
        writer: KernelWriter,
        initial: Accumulators,
        activations: Activations,
        weights: Weights,
        tile: Expr,
        tiles: Dim,
    ) -> Accumulators:
        """Add the products of a panel, for number `tile` of the `tiles` that use it in a row."""
        return self.layer.microkernel.multiply(writer, initial, activations, weights)

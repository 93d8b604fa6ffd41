"""A convolution and the depthwise one that it feeds, as one kernel, through local memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from weldnn.backends.gpu.schedules import dense
from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task, clamped, store_inside
from weldnn.backends.gpu.schedules.costs import cycles
from weldnn.backends.gpu.schedules.depthwise import (
    depthwise_stores,
    loads_shared,
    refuse_depthwise,
    taps_first,
    window_of,
)
from weldnn.backends.gpu.schedules.gemm import ImplicitGemm
from weldnn.backends.gpu.schedules.nests import stores_at
from weldnn.backends.gpu.schedules.tiles import GemmTile, TileRow, TileSite, TileWriter, tile_usage
from weldnn.expr import Expr, all_of, constant, element_count, load, maximum, positions
from weldnn.graph import Index, Operand, Shape, ceil_divide, flatten, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer, Role

# Pixels at a patch's edge are computed again by its neighbours, which pays only while they are cheap.
_DEEPEST_PRODUCER = 384
_MOST_TAPS = 49


@dataclass(frozen=True)
class Patch:
    """A work-group gives `height` by `width` pixels of a slice of channels.

    It first computes the input under them, as `tile`, into local memory. Then each thread takes `channels`
    channels of `pixels` neighbouring pixels at a time.
    """

    height: int
    width: int
    channels: int
    pixels: int
    tile: GemmTile


def refuse_pair(task: Task) -> str | None:
    if len(task.groups) < 2 or not task.target.is_desktop:
        return "it needs two groups and local memory"
    first, second = task.groups[:2]
    if reason := dense.refuse_product(first.anchor) or refuse_depthwise(task):
        return reason
    middle, result = second.anchor.inputs[0], second.anchor.output
    if first.outputs != [middle] or not task.is_private(middle, first):
        return "the first convolution's result has other readers"
    if (
        type(first.anchor.op) is not Convolution
        or type(second.anchor.op) is not Convolution
        or middle.rank != 4
    ):
        return "they are not both plain convolutions of images"
    if (
        middle.shape != first.anchor.output.shape
        or middle.shape[-1] != result.shape[-1]
        or middle.shape[-1] % 4 != 0
    ):
        return "they do not have the same channels, in runs of four"
    gemm = task.derived(ImplicitGemm)
    if gemm.batches != 1 or gemm.tap_count * gemm.typical_depth > _DEEPEST_PRODUCER:
        return "the first convolution costs too much to repeat at the edges of patches"
    return "the window is too large" if math.prod(window_of(task).size) > _MOST_TAPS else None


def _input_extent(task: Task, height: int, width: int) -> tuple[int, ...]:
    """The pixels under a patch. Padding is not among them."""
    window, extent = window_of(task), task.groups[1].anchor.inputs[0].shape[1:3]
    spans = [
        (size - 1) * stride + span
        for size, stride, span in zip((height, width), window.strides, window.spans)
    ]
    return tuple(min(span, size) if isinstance(size, int) else span for span, size in zip(spans, extent))


def typical_output(task: Task) -> tuple[int, ...]:
    return tuple(max(task.typical(size), 1) for size in task.groups[1].anchor.output.shape)


def _patch_bytes(task: Task, pixels: int, tile: GemmTile) -> int:
    source, weights = task.groups[1].anchor.inputs[:2]
    return tile.width * (pixels * source.dtype.size + math.prod(window_of(task).size) * weights.dtype.size)


def _second_stage(task: Task, patch: Patch) -> tuple[float, float]:
    """The instructions and the loads of a thread."""
    tile, window = patch.tile, window_of(task)
    elements = patch.channels * patch.pixels
    trips = math.ceil(patch.height * patch.width * tile.width / elements / tile.threads)
    accesses = math.prod(window.size) * patch.pixels * loads_shared(window, patch.pixels)
    instructions = (
        20 + 2.5 * accesses + elements * (math.prod(window.size) + 4 + 6 * len(task.groups[1].epilogue))
    )
    return trips * instructions, trips * accesses * patch.channels / 4


def _patches(task: Task) -> Iterator[Patch]:
    gemm = task.derived(ImplicitGemm)
    sides = [
        sorted({side for side in (2, 4, 7, 8, 14, 16, 28) if side < size} | {size} & set(range(29)))
        for size in task.derived(typical_output)[1:3]
    ]
    shapes = [shape for shape in dense.thread_shapes(gemm) if shape.width <= 64 and shape.split <= 16]
    whole_width = task.groups[1].anchor.output.shape[2]
    for height, width in itertools.product(*sides):
        if not (height <= width <= 4 * height or len(sides[0]) == 1 or len(sides[1]) == 1):
            continue
        pixels = math.prod(_input_extent(task, height, width))
        ways = [
            (channels, run)
            for channels, run in ((1, 1), (4, 1), (1, 2), (4, 2), (1, 4), (1, 7))
            if width % run == 0 and whole_width % run == 0
        ]
        for shape in shapes:
            count = math.ceil(pixels / shape.height)
            if 32 <= count * shape.threads <= 512:
                tile = dataclasses.replace(shape, row_threads=count * shape.row_threads)
                if dense.fits_device(gemm, tile, _patch_bytes(task, pixels, tile)):
                    patches = (Patch(height, width, *way, tile) for way in ways)
                    yield min(patches, key=lambda patch: np.dot(_second_stage(task, patch), (1, 8)))


def patch_grid(shape: Shape, patch: Patch) -> Shape:
    return tuple(map(ceil_divide, shape, (1, patch.height, patch.width, patch.tile.width)))


def local_bytes(task: Task, patch: Patch) -> int:
    pixels = math.prod(_input_extent(task, patch.height, patch.width))
    return patch.tile.local_bytes(task.derived(ImplicitGemm)) + _patch_bytes(task, pixels, patch.tile)


def patch_cost(task: Task, patch: Patch) -> float:
    work_groups = math.prod(map(int, patch_grid(task.derived(typical_output), patch)))
    usage = tile_usage(task.derived(ImplicitGemm), patch.tile, work_groups)
    instructions, loads = _second_stage(task, patch)
    usage.instructions += instructions
    usage.loads += loads
    usage.barriers += 1
    usage.local_bytes = local_bytes(task, patch)
    return cycles(task.target, usage)


class PatchWriter:
    """Writes the kernel. `write` takes a function that sees the results of each of a thread's items."""

    def __init__(self, task: Task, patch: Patch) -> None:
        self.task, self.patch = task, patch
        self.middle, self.weights = task.groups[1].anchor.inputs[:2]
        self.shape = task.groups[1].anchor.output.shape
        self.window, self.width = window_of(task), patch.tile.width
        self.extent = _input_extent(task, patch.height, patch.width)
        self.grid = patch_grid(self.shape, patch)
        self.writer = writer = task.writer(patch.tile.threads)
        self.work_group = writer.work_group(element_count(self.grid))
        self.image, row, column, self.block = map(writer.opaque, unflatten(self.work_group, self.grid))
        self.corner = row * patch.height, column * patch.width
        self.origin = [
            writer.opaque(maximum(at * stride - before, 0))
            for at, stride, (before, _) in zip(self.corner, self.window.strides, self.window.padding)
        ]
        self.pixels = Buffer(self.middle.dtype, math.prod(self.extent) * self.width, Role.SCRATCH)
        self.taps = Buffer(self.weights.dtype, math.prod(self.window.size) * self.width, Role.SCRATCH)
        self.items = patch.height, patch.width // patch.pixels, self.width // patch.channels

    def write(self, also: Callable[[Expr, Expr, list[list[Store]]], None] = lambda *_: None) -> GpuKernel:
        writer, count = self.writer, math.prod(self.items)
        tap_stores = self._fetch_taps()
        trips = math.ceil(count / writer.threads)
        if trips == 1:
            only = self._item(writer.thread)
            writer.fetch_constants(store.value for stores in only[1] for store in stores)
        region = TileSite(constant(0), self.block, self._locate, self._keep)
        TileWriter(writer, self.task.derived(ImplicitGemm), self.patch.tile, region).write()
        store_inside(writer, [(store.offset < self.taps.size, [store]) for store in tap_stores])
        writer.barrier()
        with writer.loop(trips, unroll=1) as trip:
            number = trip * writer.threads + writer.thread
            is_inside, elements = only if trips == 1 else self._item(number)
            store_inside(writer, [(is_inside, stores) for stores in elements])
            also(number, is_inside, elements)
        return GpuKernel(writer, element_count(self.grid))

    def _fetch_taps(self) -> list[Store]:
        """Start loading the depthwise weights, and give the stores that put them in local memory."""
        writer, packed, size = self.writer, taps_first(self.task), int(self.taps.size)
        channels, stores = packed.value.shape[-1], []
        for start in range(0, size, writer.threads):
            offset = writer.opaque(start + writer.thread)
            tap, column = unflatten(clamped(writer, offset, size).position, (size // self.width, self.width))
            channel = clamped(writer, self.block * self.width + column, channels).position
            stores.append(Store(self.taps, offset, load(packed, tap * channels + channel)))
        writer.fetch_constants(store.value for store in stores)
        return stores

    def _locate(self, row: Expr) -> TileRow:
        writer = self.writer
        row, is_inside = clamped(writer, writer.opaque(row), math.prod(self.extent))
        offsets = zip(self.origin, unflatten(row, self.extent), self.middle.shape[1:])
        pixel = [writer.opaque(clamped(writer, start + at, size).position) for start, at, size in offsets]
        return TileRow((self.image, *pixel), is_inside)

    def _keep(self, row: Expr, column: Expr, index: Index, value: Expr) -> list[Store]:
        return [
            Store(self.pixels, row * self.width + column, self.task.groups[0].stores(index, value)[0].value)
        ]

    def _read_pixel(self, at: Index) -> Expr:
        local = at[1] - self.origin[0], at[2] - self.origin[1], at[3] - self.block * self.width
        return load(self.pixels, flatten(local, (*self.extent, self.width)))

    def _read_tap(self, at: Index) -> Expr:
        local = at[1], at[2], at[0] - self.block * self.width
        return load(self.taps, flatten(local, (*self.window.size, self.width)))

    def _item(self, number: Expr) -> tuple[Expr, list[list[Store]]]:
        """Whether an item lies inside the output, and the stores of its elements, pixel by pixel."""
        writer, patch, shape = self.writer, self.patch, self.shape
        number, is_mine = clamped(writer, writer.opaque(number), math.prod(self.items))
        starts = self.corner[0], self.corner[1] // patch.pixels, self.block * self.items[2]
        limits = shape[1], shape[2] // patch.pixels, shape[3] // patch.channels
        offsets = zip(starts, unflatten(number, self.items), limits)
        y, x, run = places = [clamped(writer, start + at, limit) for start, at, limit in offsets]
        pixel, channel = positions((patch.pixels, patch.channels))
        index = (
            self.image,
            y.position,
            x.position * patch.pixels + pixel,
            run.position * patch.channels + channel,
        )
        operands = Operand(self.middle, self._read_pixel), Operand(self.weights, self._read_tap)
        stores = depthwise_stores(self.task, index, *operands)
        return all_of([is_mine, *(place.is_inside for place in places)]), [
            stores_at(stores, {pixel: across, channel: within})
            for across, within in itertools.product(range(patch.pixels), range(patch.channels))
        ]


def all_patches(task: Task) -> list[Patch]:
    return list(_patches(task))


EXPAND_DEPTHWISE = Schedule(
    "dense+depthwise",
    lambda task: refuse_pair(task) if len(task.groups) == 2 else "it is not two groups",
    lambda task: task.derived(all_patches),
    patch_cost,
    lambda task, patch: [PatchWriter(task, patch).write()],
)

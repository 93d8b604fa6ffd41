"""Depthwise convolution: alone, or in one kernel with the convolution that feeds it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weldnn.backends.gpu.schedules import dense, generic
from weldnn.backends.gpu.schedules.base import Kernel, Schedule, Task, clamped, store_inside
from weldnn.backends.gpu.schedules.costs import cycles
from weldnn.backends.gpu.schedules.product import Product
from weldnn.backends.gpu.schedules.tiles import Region, Row, Tile, TileWriter, tile_usage
from weldnn.expr import Dim, Expr, all_of, element_count, load, maximum, positions
from weldnn.graph import Index, Operand, Shape, ceil_divide, flatten, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.window import Window
from weldnn.plan.groups import Nest, Store, compute
from weldnn.plan.memory import Buffer, Role
from weldnn.writer.wide import Packed, WideWriter

# Pixels at a patch's edge are computed again by its neighbours, which pays only while they are cheap.
_DEEPEST_PRODUCER = 384
_MOST_TAPS = 49


def _taps_first(task: Task) -> Packed:
    """The weights as [*window, channel], so that neighbouring threads read neighbours."""
    weights = task.groups[-1].anchor.inputs[1]
    value = weights.value
    assert value is not None
    return task.packed((weights, "depthwise"), weights.dtype, lambda: np.moveaxis(value[..., 0], 0, -1))


def _stores(task: Task, index: Index, source: Operand, weights: Operand) -> list[Store]:
    group = task.groups[-1]
    bias = map(group.accessors.operand, group.anchor.inputs[2:])
    return group.stores(index, compute(group.anchor, index, [source, weights, *bias]))


def _refuse_depthwise(task: Task) -> str | None:
    anchor = task.groups[-1].anchor
    if not dense.is_depthwise(anchor):
        return "it is not a depthwise convolution"
    return "its weights are not constant" if anchor.inputs[1].value is None else None


def _nest(task: Task) -> Nest:
    group, packed = task.groups[0], _taps_first(task)
    source, weights = group.anchor.inputs[:2]
    index = positions(group.anchor.output.shape)
    taps = Operand(weights, lambda at: load(packed, flatten((*at[1:-1], at[0]), packed.value.shape)))
    return Nest(index, _stores(task, index, group.accessors.operand(source), taps))


def _loads_shared(window: Window, pixels: int) -> float:
    """The share of their loads that neighbouring pixels still make, once they share the weights and the overlap."""
    size = window.size[-1]
    return (size + min((pixels - 1) * window.strides[-1] + window.spans[-1], pixels * size)) / (size * pixels)


def _window(task: Task) -> Window:
    op = task.groups[-1].anchor.op
    assert isinstance(op, Convolution)
    return op.window


DEPTHWISE = Schedule(
    "depthwise",
    lambda task: "it is two groups" if len(task.groups) > 1 else _refuse_depthwise(task),
    lambda task: generic.block_candidates(task, task.derived(_nest), (1, 2, 4)),
    lambda task, block: generic.block_cost(
        task, task.derived(_nest), block, _loads_shared(_window(task), block.height)
    ),
    lambda task, block: [generic.element_kernel(task, task.derived(_nest), block)],
)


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
    tile: Tile


def _refuse_pair(task: Task) -> str | None:
    if len(task.groups) != 2 or not task.target.is_desktop:
        return "it needs two groups and local memory"
    first, second = task.groups
    if reason := dense.refuse_product(first.anchor) or _refuse_depthwise(task):
        return reason
    middle, result = second.anchor.inputs[0], second.anchor.output
    if first.outputs != [middle] or middle.consumers != [second.anchor]:
        return "the first convolution's result has other readers"
    if first.accessors.views[middle].buffer.role is Role.ARGUMENT:
        return "the first convolution's result is an output"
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
    product = task.derived(Product)
    if product.batches != 1 or product.tap_count * product.typical_depth > _DEEPEST_PRODUCER:
        return "the first convolution costs too much to repeat at the edges of patches"
    return "the window is too large" if math.prod(_window(task).size) > _MOST_TAPS else None


def _input_extent(task: Task, height: int, width: int) -> tuple[int, ...]:
    """The pixels under a patch. Padding is not among them."""
    window, extent = _window(task), task.groups[1].anchor.inputs[0].shape[1:3]
    spans = [
        (size - 1) * stride + span
        for size, stride, span in zip((height, width), window.strides, window.spans)
    ]
    return tuple(min(span, size) if isinstance(size, int) else span for span, size in zip(spans, extent))


def _typical_output(task: Task) -> tuple[int, ...]:
    return tuple(max(task.typical(size), 1) for size in task.groups[1].anchor.output.shape)


def _patch_bytes(task: Task, pixels: int, tile: Tile) -> int:
    source, weights = task.groups[1].anchor.inputs[:2]
    return tile.width * (pixels * source.dtype.size + math.prod(_window(task).size) * weights.dtype.size)


def _second_stage(task: Task, patch: Patch) -> tuple[float, float]:
    """The instructions and the loads of a thread."""
    tile, window = patch.tile, _window(task)
    elements = patch.channels * patch.pixels
    trips = math.ceil(patch.height * patch.width * tile.width / elements / tile.threads)
    accesses = math.prod(window.size) * patch.pixels * _loads_shared(window, patch.pixels)
    instructions = (
        20 + 2.5 * accesses + elements * (math.prod(window.size) + 4 + 6 * len(task.groups[1].epilogue))
    )
    return trips * instructions, trips * accesses * patch.channels / 4


def _patches(task: Task) -> Iterator[Patch]:
    product = task.derived(Product)
    sides = [
        sorted({side for side in (2, 4, 7, 8, 14, 16, 28) if side < size} | {size} & set(range(29)))
        for size in task.derived(_typical_output)[1:3]
    ]
    shapes = [shape for shape in dense.thread_shapes(product) if shape.width <= 64 and shape.split <= 16]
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
                if dense.fits_device(product, tile, _patch_bytes(task, pixels, tile)):
                    patches = (Patch(height, width, *way, tile) for way in ways)
                    yield min(patches, key=lambda patch: np.dot(_second_stage(task, patch), (1, 8)))


def _grid(shape: Shape, patch: Patch) -> Shape:
    return tuple(map(ceil_divide, shape, (1, patch.height, patch.width, patch.tile.width)))


def _patch_cost(task: Task, patch: Patch) -> float:
    work_groups = math.prod(map(int, _grid(task.derived(_typical_output), patch)))
    usage = tile_usage(task.derived(Product), patch.tile, work_groups)
    instructions, loads = _second_stage(task, patch)
    usage.instructions += instructions
    usage.loads += loads
    usage.barriers += 1
    usage.local_bytes += _patch_bytes(task, patch.tile.height, patch.tile)
    return cycles(task.target, usage)


def _fetch_taps(
    writer: WideWriter, task: Task, shared: Buffer, first_channel: Expr, width: int
) -> list[Store]:
    """Start loading this work-group's depthwise weights, and give the stores that put them in local memory."""
    packed = _taps_first(task)
    channels, stores = packed.value.shape[-1], []
    for start in range(0, int(shared.size), writer.threads):
        offset = writer.opaque(start + writer.thread)
        tap, column = unflatten(
            clamped(writer, offset, shared.size).position, (int(shared.size) // width, width)
        )
        channel = clamped(writer, first_channel + column, channels).position
        stores.append(Store(shared, offset, load(packed, tap * channels + channel)))
    writer.fetch_constants(store.value for store in stores)
    return stores


def _patch_kernel(task: Task, patch: Patch) -> list[Kernel]:
    product, tile, window = task.derived(Product), patch.tile, _window(task)
    middle, weights = task.groups[1].anchor.inputs[:2]
    shape, extent = task.groups[1].anchor.output.shape, _input_extent(task, patch.height, patch.width)
    writer, grid = task.writer(tile.threads), _grid(shape, patch)
    work_group = writer.work_group(element_count(grid))
    image, *corner, block = map(writer.opaque, unflatten(work_group, grid))
    corner = [corner[0] * patch.height, corner[1] * patch.width]
    origin = [
        writer.opaque(maximum(at * stride - before, 0))
        for at, stride, (before, _) in zip(corner, window.strides, window.padding)
    ]
    pixels = Buffer(middle.dtype, math.prod(extent) * tile.width, Role.SCRATCH)
    taps = Buffer(weights.dtype, math.prod(window.size) * tile.width, Role.SCRATCH)
    tap_stores = _fetch_taps(writer, task, taps, block * tile.width, tile.width)

    def locate(row: Expr) -> Row:
        row, is_inside = clamped(writer, writer.opaque(row), math.prod(extent))
        places = [
            clamped(writer, start + at, size)
            for start, at, size in zip(origin, unflatten(row, extent), middle.shape[1:])
        ]
        return Row((image, *(writer.opaque(place.position) for place in places)), is_inside)

    def keep(row: Expr, column: Expr, index: Index, value: Expr) -> list[Store]:
        return [Store(pixels, row * tile.width + column, product.group.stores(index, value)[0].value)]

    def read_pixel(at: Index) -> Expr:
        local = (at[1] - origin[0], at[2] - origin[1], at[3] - block * tile.width)
        return load(pixels, flatten(local, (*extent, tile.width)))

    def read_tap(at: Index) -> Expr:
        return load(taps, flatten((at[1], at[2], at[0] - block * tile.width), (*window.size, tile.width)))

    def outputs(number: Expr) -> list[tuple[Expr, list[Store]]]:
        number, is_mine = clamped(writer, writer.opaque(number), math.prod(items))
        starts: list[Dim] = [corner[0], corner[1] // patch.pixels, block * items[2]]
        limits = shape[1], shape[2] // patch.pixels, shape[3] // patch.channels
        y, x, run = places = [
            clamped(writer, start + at, limit)
            for start, at, limit in zip(starts, unflatten(number, items), limits)
        ]
        is_inside = all_of([is_mine, *(place.is_inside for place in places)])
        operands = Operand(middle, read_pixel), Operand(weights, read_tap)
        first = (image, y.position, x.position * patch.pixels, run.position * patch.channels)
        nest = positions((1, 1, patch.pixels, patch.channels))
        stores = _stores(task, tuple(map(Expr.__add__, first, nest)), *operands)
        return [
            (is_inside, generic.stores_at(stores, dict(zip(nest[2:], at))))
            for at in itertools.product(range(patch.pixels), range(patch.channels))
        ]

    items = (patch.height, patch.width // patch.pixels, tile.width // patch.channels)
    trips = math.ceil(math.prod(items) / tile.threads)
    if trips == 1:
        last = outputs(writer.thread)
        writer.fetch_constants(store.value for _, stores in last for store in stores)
    TileWriter(writer, product, tile, Region(image * 0, block, locate, keep)).write()
    store_inside(writer, [(store.offset < taps.size, [store]) for store in tap_stores])
    writer.barrier()
    with writer.unrolled_loop(trips, 1) as trip:
        store_inside(writer, last if trips == 1 else outputs(trip * tile.threads + writer.thread))
    return [Kernel.of(writer, element_count(grid))]


EXPAND_DEPTHWISE = Schedule(
    "dense+depthwise", _refuse_pair, lambda task: task.derived(_all_patches), _patch_cost, _patch_kernel
)


def _all_patches(task: Task) -> list[Patch]:
    return list(_patches(task))

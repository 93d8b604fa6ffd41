"""Squeeze-and-excitation after a depthwise convolution: five groups in two kernels.

The mean over the image and the product after it are both linear, so each patch's work-group sums its own
pixels and multiplies them by its own rows of the weights. The second kernel adds those up and does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from weldnn.backends.gpu.schedules import patches
from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task, clamped, store_inside
from weldnn.backends.gpu.schedules.gemm import ImplicitGemm
from weldnn.backends.gpu.schedules.patches import Patch, PatchWriter
from weldnn.backends.gpu.schedules.tiles import GemmTile, TileRow, TileSite, TileWriter
from weldnn.codegen.wide import WideWriter
from weldnn.expr import FLOAT32, Dim, Expr, cast, constant, element_count, guard, load, multiply_add, select
from weldnn.graph import ceil_divide, unflatten
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Reshape
from weldnn.ops.reduction import Reduce
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer, Role

_MOST_HIDDEN = 512
# How many rows a thread adds up in one round of `_sum_rows`.
_ROWS_A_ROUND = 8


def _refuse(task: Task) -> str | None:
    if len(task.groups) != 5:
        return "it is not five groups"
    _, depthwise, mean, squeeze, excite = task.groups
    if (
        mean.anchor.op != Reduce("mean", (1, 2))
        or len(depthwise.outputs) != 1
        or mean.inputs != depthwise.outputs
    ):
        return "the third is not the mean of the second's result"
    same_shape = depthwise.anchor.output.shape == mean.anchor.inputs[0].shape == depthwise.outputs[0].shape
    if not same_shape or not all(
        node is mean.anchor or isinstance(node.op, Cast | Reshape) for node in mean.nodes
    ):
        return "the mean has other work with it"
    for before, group in ((mean, squeeze), (squeeze, excite)):
        source, *others = group.anchor.inputs
        if not isinstance(group.anchor.op, MatMul) or others[0].value is None or others[0].rank != 2:
            return "the last two are not products by constant weights"
        if before.outputs != [source] or not task.is_private(source, before):
            return "a value in between has other readers"
        if element_count(source.shape[:-1]) != mean.anchor.output.shape[0] or 0 in others[0].shape:
            return "the products do not have one row for each image"
    if not all(
        tensor.dtype.is_float
        for group in task.groups[1:]
        for tensor in (*group.outputs, *(node.output for node in group.nodes))
    ):
        return "it is quantised, so the mean must be rounded"
    if any(tensor in depthwise.outputs for tensor in (*squeeze.inputs, *excite.inputs)):
        return "the products read the image too"
    return (
        "the squeezed vector is too long"
        if squeeze.anchor.output.shape[-1] > _MOST_HIDDEN
        else patches.refuse_pair(task)
    )


def _hidden(task: Task) -> int:
    """The length of the squeezed vector, in whole runs of four."""
    return math.ceil(int(task.groups[3].anchor.output.shape[-1]) / 4) * 4


def _sum_rows(
    writer: WideWriter, read: Callable[[Expr], Expr], rows: Dim, expected: int, result: Buffer
) -> None:
    """Add up a matrix's rows into local memory, with all the threads. `read` takes a row-major offset."""
    columns = int(result.size)
    runs = columns // 4
    members = max(min(writer.threads // runs, math.ceil(expected / _ROWS_A_ROUND)), 1)
    target = result if members == 1 else Buffer(FLOAT32, members * columns, Role.SCRATCH)
    with writer.loop(members * runs, writer.thread, writer.threads) as number:
        totals = [writer.new_local(constant(0, FLOAT32)) for _ in range(4)]
        unroll = min(math.ceil(expected / members), 16)
        with writer.summing_loop(ceil_divide(rows, members), totals, unroll=unroll) as (trip, partials):
            run = trip * (members * runs) + number
            terms = [guard(run < rows * runs, read(run * 4 + lane), 0.0) for lane in range(4)]
            values = writer.values([writer.bind(partial) + term for partial, term in zip(partials, terms)])
            for partial, value in zip(partials, values):
                writer.put(partial, value)
        writer.store_all(
            [Store(target, number * 4 + lane, writer.bind(total)) for lane, total in enumerate(totals)]
        )
    writer.barrier()
    if members > 1:
        _sum_rows(writer, lambda offset: load(target, offset), members, members, result)


def _first_kernel(task: Task, patch: Patch) -> tuple[GpuKernel, Buffer, Dim]:
    """With the shares that it writes, and how many of them each image has."""
    body, hidden, squeeze = PatchWriter(task, patch), _hidden(task), ImplicitGemm(task, 3)
    writer, width = body.writer, body.width
    shares = Buffer(FLOAT32, element_count(body.grid) * hidden)

    def pack() -> np.ndarray:
        matrix = squeeze.matrix()[:, 0].T
        return np.pad(matrix, [(0, -len(matrix) % width), (0, hidden - matrix.shape[1])])

    weights = task.packed((squeeze.weights, "squeeze", width), squeeze.weights.dtype, pack)
    outputs = [clamped(writer, start + writer.thread, hidden) for start in range(0, hidden, writer.threads)]
    factors = [
        [load(weights, (body.block * width + row) * hidden + at) for row in range(width)] for at, _ in outputs
    ]
    if len(outputs) * width <= 16:
        writer.fetch_constants(factor for column in factors for factor in column)
    rows = body.items[0] * body.items[1]
    partial, sums = Buffer(FLOAT32, rows * width, Role.SCRATCH), Buffer(FLOAT32, width, Role.SCRATCH)

    def keep_sums(number: Expr, is_inside: Expr, elements: list[list[Store]]) -> None:
        values = [cast(store.value, FLOAT32) for (store,) in elements]
        totals = [sum(values[lane :: patch.channels], constant(0, FLOAT32)) for lane in range(patch.channels)]
        stores = [
            Store(partial, number * patch.channels + lane, select(is_inside, total, 0.0))
            for lane, total in enumerate(totals)
        ]
        writer.store_all(stores, number < math.prod(body.items))

    kernel = body.write(keep_sums)
    writer.barrier()
    _sum_rows(writer, lambda offset: load(partial, offset), rows, rows, sums)
    stores = []
    for (at, is_inside), column in zip(outputs, factors):
        total = constant(0, FLOAT32)
        for row, factor in enumerate(column):
            total = multiply_add(load(sums, row), cast(factor, FLOAT32), total)
        stores.append((is_inside, [Store(shares, body.work_group * hidden + at, total)]))
    store_inside(writer, stores)
    return kernel, shares, element_count(body.grid[1:])


def _second_kernel(task: Task, shares: Buffer, count: Dim) -> GpuKernel:
    squeeze, excite, hidden = ImplicitGemm(task, 3), ImplicitGemm(task, 4), _hidden(task)
    images, *extent, _ = task.groups[1].anchor.output.shape
    split = min(math.ceil(int(excite.depth) / excite.step()), 32)
    threads = min(512 if hidden > 64 else 256, task.target.max_threads)
    tile = GemmTile(1, 1, 1, threads // split, split)
    writer, grid = task.writer(tile.threads), (images, ceil_divide(excite.columns, tile.width))
    image, block = map(writer.opaque, unflatten(writer.work_group(element_count(grid)), grid))
    sums, vector = Buffer(FLOAT32, hidden, Role.SCRATCH), Buffer(excite.source.dtype, hidden, Role.SCRATCH)
    zero, pixels = constant(0), cast(math.prod(extent), FLOAT32)
    stores = []
    for start in range(0, int(squeeze.columns), tile.threads):
        at, is_inside = clamped(writer, start + writer.thread, squeeze.columns)
        value = squeeze.finish(load(sums, at) / pixels, at)
        (store,) = squeeze.group.stores((*squeeze.position(zero, image), at), value)
        stores.append((is_inside, [Store(vector, at, store.value)]))
    writer.fetch_constants(store.value for _, (store,) in stores)

    def squeeze_image() -> None:
        first = writer.opaque(image * count) * hidden
        _sum_rows(
            writer, lambda offset: load(shares, first + offset), count, max(task.typical(count), 1), sums
        )
        store_inside(writer, stores)
        writer.barrier()

    excite.read_source = lambda index: load(vector, index[-1])
    only_row = TileRow(excite.position(zero, image), zero < 1)
    region = TileSite(
        zero, block, lambda _: only_row, lambda row, column, index, value: excite.group.stores(index, value)
    )
    TileWriter(writer, excite, tile, region).write(squeeze_image)
    return GpuKernel(writer, element_count(grid), first_group=3)


def _emit(task: Task, patch: Patch) -> list[GpuKernel]:
    first, shares, count = _first_kernel(task, patch)
    return [first, _second_kernel(task, shares, count)]


def _candidates(task: Task) -> list[Patch]:
    def fits(patch: Patch) -> bool:
        # The sums by item, and at most a quarter as much again for the rounds that add them up.
        sums = 5 * patch.height * patch.width // patch.pixels * patch.tile.width + 16 * patch.tile.width
        return patches.local_bytes(task, patch) + sums <= task.target.local_bytes

    return list(filter(fits, task.derived(patches.all_patches)))


def _cost(task: Task, patch: Patch) -> float:
    shares = math.prod(map(int, patches.patch_grid(task.derived(patches.typical_output), patch)[1:]))
    return patches.patch_cost(task, patch) + shares * _hidden(task) * 4 / 40


EXCITATION = Schedule("dense+depthwise+excitation", _refuse, _candidates, _cost, _emit)

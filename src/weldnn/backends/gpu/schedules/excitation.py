"""A dense and a depthwise convolution, then squeeze-and-excitation (mean, matmul, matmul), in two kernels.

    kernel 1, for each work-group (image, patch, block of channels):
        compute and store the patch, as the `dense+depthwise` schedule does
        sums[channel] = the sum over the patch's pixels
        partials[work-group][hidden] = the sum over these channels of sums[channel] * squeeze[channel][hidden]
    kernel 2, for each work-group (image, block of the gate's channels):
        vector[hidden] = epilogue(the sum of the image's partials / pixels + bias)     # in local memory
        gate[channels] = epilogue(vector @ excite + bias)                              # one GEMM tile

The mean and the first matmul are both linear, which is why each patch can do its own part of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from weldnn import expr
from weldnn.backends.gpu.schedules.base import GpuKernel, Task, clamped, store_inside, zero_padded
from weldnn.backends.gpu.schedules.gemm import ImplicitGemm
from weldnn.backends.gpu.schedules.patches import ConvolutionPair, Patch, PatchWriter, patch_grid, refuse_pair
from weldnn.backends.gpu.schedules.tiles import GemmTile, TileSite, TileWriter
from weldnn.codegen.wide import WideWriter
from weldnn.expr import FLOAT32, Dim, Expr, cast, constant, element_count, guard, load, multiply_add, select
from weldnn.graph import ceil_divide, round_up, typical, unflatten
from weldnn.ops.elementwise import Cast
from weldnn.ops.matmul import MatMul
from weldnn.ops.movement import Reshape
from weldnn.ops.reduction import Reduce
from weldnn.plan.groups import Store
from weldnn.plan.memory import Buffer, Role
from weldnn.plan.schedule import Schedule

# The numbers of the two matmuls among the task's five groups.
_SQUEEZE, _EXCITE = 3, 4
_MAX_HIDDEN = 512
# How many rows a thread adds up in one round of `_sum_rows`.
_ROWS_PER_ROUND = 8


def _refuse(task: Task) -> str | None:
    if len(task.groups) != 5:
        return "it is not five groups"
    _, depthwise, mean, squeeze, excite = task.groups
    images = depthwise.outputs
    if mean.anchor.op != Reduce("mean", (1, 2)) or len(images) != 1 or mean.inputs != images:
        return "the third is not the mean of the second's result"
    same_shape = depthwise.anchor.output.shape == mean.anchor.inputs[0].shape == images[0].shape
    if not same_shape or not all(n is mean.anchor or isinstance(n.op, Cast | Reshape) for n in mean.nodes):
        return "the mean has other work with it"
    for before, group in ((mean, squeeze), (squeeze, excite)):
        inputs = group.anchor.inputs
        if not isinstance(group.anchor.op, MatMul) or inputs[1].value is None or inputs[1].rank != 2:
            return "the last two are not matmuls by constant weights"
        if not before.feeds_only(group, may_reshape=True):
            return "a value in between has other readers"
        if element_count(inputs[0].shape[:-1]) != mean.anchor.output.shape[0] or 0 in inputs[1].shape:
            return "the matmuls do not have one row for each image"
    if not all(node.output.dtype.is_float for group in task.groups[1:] for node in group.nodes):
        return "it is quantised, so the mean must be rounded"
    if images[0] in (*squeeze.inputs, *excite.inputs):
        return "the matmuls read the image too"
    return "the squeezed vector is too long" if _hidden(task) > _MAX_HIDDEN else refuse_pair(task)


def _hidden(task: Task) -> int:
    """The length of the squeezed vector, rounded up to whole vectors of four."""
    return int(round_up(task.groups[_SQUEEZE].anchor.output.shape[-1], 4))


def _sum_rows(writer: WideWriter, read: Callable[[Expr], Expr], rows: Dim, result: Buffer) -> None:
    """Add up a matrix's rows into local memory, with all the threads. `read` takes a row-major offset.

    Several threads share each vector of four columns. Their sums are the rows of the next round's matrix.
    """
    vectors, expected = int(result.size) // 4, max(typical(rows), 1)
    sharing = max(min(writer.threads // vectors, math.ceil(expected / _ROWS_PER_ROUND)), 1)
    target = result if sharing == 1 else Buffer(FLOAT32, sharing * result.size, Role.SCRATCH)
    with writer.loop(sharing * vectors, writer.thread, writer.threads) as number:
        sums = [writer.new_local(constant(0, FLOAT32)) for _ in range(4)]
        unroll = min(math.ceil(expected / sharing), 16)
        with writer.summing_loop(ceil_divide(rows, sharing), sums, unroll=unroll) as (trip, partials):
            at = trip * (sharing * vectors) + number
            terms = [guard(at < rows * vectors, read(at * 4 + lane), 0.0) for lane in range(4)]
            writer.add_to(partials, terms)
        writer.store_all([Store(target, number * 4 + lane, writer.bind(sums[lane])) for lane in range(4)])
    writer.barrier()
    if sharing > 1:
        _sum_rows(writer, lambda offset: load(target, offset), sharing, result)


def _squeeze_kernel(task: Task, body: PatchWriter, partials: Buffer) -> GpuKernel:
    hidden, squeeze = _hidden(task), ImplicitGemm(task, _SQUEEZE)
    writer, width, lanes = body.writer, body.channels, body.patch.channels
    key, shape = (squeeze.weights, "squeeze", width), (int(round_up(squeeze.depth, width)), hidden)
    weights = task.constant(
        key, squeeze.weights.dtype, shape, lambda: zero_padded(squeeze.matrix[:, 0].T, (width, 4))
    )
    outputs = [clamped(writer, start + writer.thread, hidden) for start in range(0, hidden, writer.threads)]
    columns = [
        [load(weights, (body.block * width + row) * hidden + at) for row in range(width)] for at, _ in outputs
    ]
    if len(outputs) * width <= 16:
        writer.preload_constants(weight for column in columns for weight in column)
    rows = body.items[0] * body.items[1]
    item_sums, sums = Buffer(FLOAT32, rows * width, Role.SCRATCH), Buffer(FLOAT32, width, Role.SCRATCH)

    def sum_item(number: Expr, is_inside: Expr, elements: list[list[Store]]) -> None:
        values = [cast(store.value, FLOAT32) for (store,) in elements]
        by_lane = [sum(values[lane::lanes], constant(0, FLOAT32)) for lane in range(lanes)]
        by_lane = [select(is_inside, value, 0.0) for value in by_lane]
        stores = [Store(item_sums, number * lanes + lane, value) for lane, value in enumerate(by_lane)]
        writer.store_all(stores, number < math.prod(body.items))

    kernel = body.write(sum_item)
    writer.barrier()
    _sum_rows(writer, lambda offset: load(item_sums, offset), rows, sums)
    stores = []
    for (at, is_inside), column in zip(outputs, columns):
        accumulator = constant(0, FLOAT32)
        for row, weight in enumerate(column):
            accumulator = multiply_add(load(sums, row), cast(weight, FLOAT32), accumulator)
        stores.append((is_inside, [Store(partials, body.work_group * hidden + at, accumulator)]))
    store_inside(writer, stores)
    return kernel


def _excite_kernel(task: Task, partials: Buffer, rows_per_image: Dim) -> GpuKernel:
    squeeze, excite, hidden = ImplicitGemm(task, _SQUEEZE), ImplicitGemm(task, _EXCITE), _hidden(task)
    images, *extent, _ = task.derived(ConvolutionPair).shape
    split_k = min(math.ceil(int(excite.depth) / excite.chunk_size()), 32)
    threads = min(512 if hidden > 64 else 256, task.target.max_threads)
    tile = GemmTile(rows=1, vectors=1, row_threads=1, column_threads=threads // split_k, split_k=split_k)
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
    writer.preload_constants(store.value for _, (store,) in stores)

    def compute_vector() -> None:
        first = writer.opaque(image * rows_per_image) * hidden
        _sum_rows(writer, lambda offset: load(partials, first + offset), rows_per_image, sums)
        store_inside(writer, stores)
        writer.barrier()

    excite.read_source = lambda index: load(vector, index[-1])
    only_row = excite.position(zero, image), constant(True, expr.BOOL)
    TileWriter(writer, excite, tile, TileSite(zero, block, lambda _: only_row)).write(compute_vector)
    return GpuKernel(writer, element_count(grid), first_group=_SQUEEZE)


def _emit(task: Task, patch: Patch) -> list[GpuKernel]:
    body = PatchWriter(task, patch)
    partials = Buffer(FLOAT32, element_count(body.grid) * _hidden(task))
    rows_per_image = element_count(body.grid[1:])
    return [_squeeze_kernel(task, body, partials), _excite_kernel(task, partials, rows_per_image)]


def _candidates(task: Task) -> Iterator[Patch]:
    pair = task.derived(ConvolutionPair)
    for patch in pair.patches:
        # Four bytes for each item's sums, and up to a quarter more for the rounds that add them up.
        sum_bytes = (5 * patch.height * patch.width // patch.pixels + 16) * patch.tile.width
        local_bytes = patch.tile.local_bytes(pair.gemm) + pair.staged_bytes(patch) + sum_bytes
        if local_bytes <= task.target.local_bytes:
            yield patch


def _cost(task: Task, patch: Patch) -> float:
    pair = task.derived(ConvolutionPair)
    rows_per_image = math.prod(map(int, patch_grid(pair.typical_shape, patch)[1:]))
    return pair.cost(patch) + rows_per_image * _hidden(task) * FLOAT32.size / task.hardware.l2_bytes_per_cycle


EXCITATION = Schedule("dense+depthwise+excitation", _refuse, _candidates, _cost, _emit)

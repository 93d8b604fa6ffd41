"""Convolutions with several input channels to a group, and matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from weldnn.backends.gpu.schedules.base import GpuKernel, Schedule, Task, clamped
from weldnn.backends.gpu.schedules.costs import cycles
from weldnn.backends.gpu.schedules.gemm import ImplicitGemm
from weldnn.backends.gpu.schedules.tiles import GemmTile, TileRow, TileSite, TileWriter, tile_usage
from weldnn.codegen.wide import WideWriter
from weldnn.expr import Expr, element_count
from weldnn.graph import Node, ceil_divide, unflatten
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul

_CACHE_LINE = 128


def is_depthwise(node: Node) -> bool:
    return isinstance(node.op, Convolution) and node.op.groups > 1 and node.inputs[1].shape[-1] == 1


def refuse_product(node: Node) -> str | None:
    if not isinstance(node.op, Convolution | MatMul) or is_depthwise(node):
        return "it is not a dense convolution or a matrix product"
    return "it has no terms" if any(0 in tensor.shape for tensor in node.inputs) else None


def thread_shapes(gemm: ImplicitGemm) -> Iterator[GemmTile]:
    """The tiles worth trying, all but for their count of row threads, which here is the smallest allowed."""
    target = gemm.task.target
    can_use_matrices = target.has_matrix_units and (gemm.uses_bytes or gemm.uses_halves or gemm.uses_tf32)
    runs_in_all = math.ceil(gemm.typical_columns / 4)
    for matrix in (True, False) if can_use_matrices else (False,):
        step = GemmTile(1, 1, 1, 1, 1, matrix).step(gemm)
        chunks = math.ceil(gemm.tap_count * math.ceil(gemm.typical_depth / step) / (4 if matrix else 1))
        # Powers of two, and the splits that leave no thread idle on the last trip.
        splits = [
            split
            for split in range(1, min(chunks, 64 if target.is_desktop else 1) + 1)
            if split.bit_count() == 1 or (chunks % split == 0 and (chunks // split <= 4 or split <= 12))
        ]
        for rows, runs, column_threads, split in itertools.product(
            (2, 4, 8) if matrix else (1, 2) if target.is_cpu else (1, 2, 4, 8),
            (1, 2, 4) if matrix else (1,) if target.is_cpu else (1, 2),
            (4, 8, 16) if matrix else (1, 2, 4, 8, 16),
            splits,
        ):
            is_narrowest = runs == 1 and column_threads == (4 if matrix else 1)
            fits_rows = rows <= max(gemm.typical_rows // (8 if matrix else 1), 2 * matrix)
            if (
                fits_rows
                and (is_narrowest or runs * column_threads < 1.5 * runs_in_all)
                and rows * runs <= (32 if matrix else 16)
            ):
                yield GemmTile(rows, runs, 8 if matrix else 1, column_threads, split, matrix)


def fits_device(gemm: ImplicitGemm, tile: GemmTile, extra_bytes: int = 0) -> bool:
    target = gemm.task.target
    most = min(target.max_threads, 256 if tile.rows * tile.runs > 8 else 512)
    return tile.threads <= most and tile.local_bytes(gemm) + extra_bytes <= target.local_bytes


def _candidates(task: Task) -> list[GemmTile]:
    gemm = task.derived(ImplicitGemm)
    tiles = []
    for shape in thread_shapes(gemm):
        unit = shape.row_threads
        needed = math.ceil(gemm.typical_rows / shape.height)
        # Powers of two, and the counts that cover all the rows in a few equal tiles.
        counts = {2**power for power in range(8) if 2**power < needed} | {
            math.ceil(needed / parts) for parts in (1, 2, 4)
        }
        for count in sorted(counts):
            if count * shape.threads <= 512 and (count * shape.threads >= 48 or count == needed):
                tiles.append(
                    GemmTile(
                        shape.rows, shape.runs, count * unit, shape.column_threads, shape.split, shape.matrix
                    )
                )
    return [tile for tile in tiles if fits_device(gemm, tile)]


def _cost(task: Task, tile: GemmTile) -> float:
    gemm = task.derived(ImplicitGemm)
    tiles = math.ceil(gemm.typical_rows / tile.height) * math.ceil(gemm.typical_columns / tile.width)
    return cycles(task.target, tile_usage(gemm, tile, gemm.typical_batches * tiles))


def prefetch_weights(
    writer: WideWriter, gemm: ImplicitGemm, tile: GemmTile, work_group: Expr, work_groups: int
) -> None:
    """While the last kernel ends, the threads together pull the weights into the device's shared cache."""
    if gemm.is_packed and gemm.task.target.overlaps_launches:
        weights = gemm.packed_weights(tile.layout(gemm))
        line = _CACHE_LINE // weights.dtype.size
        first = (work_group * writer.threads + writer.thread) * line
        with writer.loop(weights.value.size, first, work_groups * writer.threads * line) as offset:
            writer.prefetch(weights, offset)


def _emit(task: Task, tile: GemmTile) -> list[GpuKernel]:
    gemm, writer = task.derived(ImplicitGemm), task.writer(tile.threads)
    grid = gemm.batches, ceil_divide(gemm.rows, tile.height), ceil_divide(gemm.columns, tile.width)
    work_groups = element_count(grid)
    work_group = writer.work_group(work_groups)
    batch, row_block, column_block = map(writer.opaque, unflatten(work_group, grid))

    def locate(row: Expr) -> TileRow:
        row, is_inside = clamped(writer, row_block * tile.height + row, gemm.rows)
        return TileRow(gemm.position(batch, writer.opaque(row)), is_inside)

    if isinstance(work_groups, int):
        prefetch_weights(writer, gemm, tile, work_group, work_groups)
    region = TileSite(
        batch, column_block, locate, lambda row, column, index, value: gemm.group.stores(index, value)
    )
    TileWriter(writer, gemm, tile, region).write()
    return [GpuKernel(writer, work_groups)]


DENSE = Schedule(
    "dense",
    lambda task: "it is several groups" if len(task.groups) > 1 else refuse_product(task.groups[0].anchor),
    _candidates,
    _cost,
    _emit,
)

"""Blocks of pixels moved to and from the channels, which are last, or the batch: reshapes and transposes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from weldnn.expr import Dim, as_dim, equal
from weldnn.graph import Graph, Shape, Tensor, require
from weldnn.ops.movement import Pad, Slice, reshape, transpose


def interleaved(first: Sequence[Dim], second: Sequence[Dim]) -> Shape:
    return tuple(itertools.chain.from_iterable(zip(first, second)))


def space_to_batch_order(count: int) -> tuple[int, ...]:
    """From [N, size, block, size, block, ..., C] to [*blocks, N, *sizes, C], for `count` spatial axes."""
    return (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))


def batch_to_space_order(count: int) -> tuple[int, ...]:
    return tuple(map(space_to_batch_order(count).index, range(2 * count + 2)))


def _rearranged(graph: Graph, source: Tensor, parts: Shape, order: tuple[int, ...], shape: Shape) -> Tensor:
    return reshape(graph, transpose(graph, reshape(graph, source, parts), order), shape)


def _divided(size: Dim, block: int, what: str) -> Dim:
    require(equal(size % block, 0), f"{what} is {size}, wanted a multiple of {block}")
    return as_dim(size // block)


def _check_blocks(source: Tensor, blocks: Sequence[int], widths: Sequence[tuple[Dim, Dim]]) -> None:
    require(
        0 < len(blocks) < source.rank and min(blocks) > 0,
        f"the block is {list(blocks)}, wanted positive sizes for the spatial axes of {list(source.shape)}",
    )
    message = f"the widths are {list(widths)}, wanted {len(blocks)} pairs and none negative"
    require(len(widths) == len(blocks), message)
    for before, after in widths:
        require((before >= 0) & (after >= 0), message)


def _check_image(source: Tensor, block: int) -> None:
    require(source.rank == 4, f"the input has shape {list(source.shape)}, wanted rank 4")
    require(block > 0, f"the block size is {block}, wanted a positive number")


def space_to_depth(graph: Graph, source: Tensor, block: int, channel_major: bool = False) -> Tensor:
    """[N, H, W, C] to [N, H / block, W / block, block * block * C]: the inverse of `depth_to_space`."""
    _check_image(source, block)
    batch, height, width, channels = source.shape
    rows, columns = _divided(height, block, "the height"), _divided(width, block, "the width")
    order = (0, 1, 3, 5, 2, 4) if channel_major else (0, 1, 3, 2, 4, 5)
    parts = (batch, rows, block, columns, block, channels)
    return _rearranged(graph, source, parts, order, (batch, rows, columns, block * block * channels))


def depth_to_space(graph: Graph, source: Tensor, block: int, channel_major: bool = False) -> Tensor:
    """[N, H, W, C] to [N, H * block, W * block, C / block**2].

    The channels are read as [block, block, depth], or as [depth, block, block] if `channel_major`, which is
    ONNX's CRD mode and PyTorch's pixel shuffle.
    """
    _check_image(source, block)
    batch, height, width, channels = source.shape
    depth = _divided(channels, block * block, "the channel count")
    parts = (depth, block, block) if channel_major else (block, block, depth)
    order = (0, 1, 4, 2, 5, 3) if channel_major else (0, 1, 3, 2, 4, 5)
    shape = (batch, height * block, width * block, depth)
    return _rearranged(graph, source, (batch, height, width, *parts), order, shape)


def space_to_batch(
    graph: Graph,
    source: Tensor,
    blocks: Sequence[int],
    padding: Sequence[tuple[Dim, Dim]],
    value: Tensor | None = None,
) -> Tensor:
    """Pad the axes after the batch with `value`, then make an image of each position within a block."""
    _check_blocks(source, blocks, padding)
    count = len(blocks)
    batch, rest = source.shape[0], source.shape[count + 1 :]
    if any(tuple(widths) != (0, 0) for widths in padding):
        widths = ((0, 0), *((before, after) for before, after in padding), *((0, 0),) * len(rest))
        source = graph.add(Pad(widths), source, *([value] if value else []))
    extent = [_divided(size, block, "a padded size") for size, block in zip(source.shape[1:], blocks)]
    parts = (batch, *interleaved(extent, blocks), math.prod(rest))
    order = space_to_batch_order(count)
    return _rearranged(graph, source, parts, order, (batch * math.prod(blocks), *extent, *rest))


def batch_to_space(
    graph: Graph, source: Tensor, blocks: Sequence[int], crops: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    """The inverse of `space_to_batch`, with `crops` cut from the result."""
    _check_blocks(source, blocks, crops)
    count = len(blocks)
    batch = _divided(source.shape[0], math.prod(blocks), "the batch size")
    extent, rest = source.shape[1 : count + 1], source.shape[count + 1 :]
    order = batch_to_space_order(count)
    full = [size * block for size, block in zip(extent, blocks)]
    parts = (*blocks, batch, *extent, math.prod(rest))
    result = _rearranged(graph, source, parts, order, (batch, *full, *rest))
    if all(tuple(widths) == (0, 0) for widths in crops):
        return result
    kept = [as_dim(size - before - after) for size, (before, after) in zip(full, crops)]
    for size in kept:
        require(size >= 0, f"the crops are {list(crops)}, wanted at most the sizes {full}")
    starts = (0, *(before for before, _ in crops), *(0,) * len(rest))
    return graph.add(Slice(starts, (batch, *kept, *rest), (1,) * result.rank), result)

"""The types, quantisation and constant values of a file's tensors."""

from __future__ import annotations

import math

import numpy as np

from weldnn import limits
from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT8, UINT8, DType, dtypes
from weldnn.formats.tflite.file import Blocks, Sparsity, TensorRecord
from weldnn.formats.weights import reshape
from weldnn.graph import Graph, Shape, Tensor, TensorType, require
from weldnn.interface import QuantizationInfo
from weldnn.ops.quantization import quantization_constants

# Types that hold several values in a byte, lowest bits first: the type that they widen to, and their bits.
_PACKED = {"int4": (INT8, 4), "uint4": (UINT8, 4), "int2": (INT8, 2)}
ELEMENT_TYPES: dict[str, DType] = {
    **dtypes.BY_NAME,
    **{name: dtype for name, (dtype, _) in _PACKED.items()},
    # The real and imaginary parts make a last axis of two.
    "complex64": FLOAT32,
}
# Converters give a channel of zeros the scale 0, which cannot be divided by.
_SCALE_FOR_ZERO = 2.0**-60


def element_type(record: TensorRecord) -> DType:
    if record.type not in ELEMENT_TYPES:
        raise UnsupportedModelError(f"element type {record.type}")
    return ELEMENT_TYPES[record.type]


def value_range(record: TensorRecord) -> tuple[int, int]:
    """The least and the greatest value of an integer tensor. A packed type has fewer than it widens to."""
    dtype = element_type(record)
    _, bits = _PACKED.get(record.type, (dtype, dtype.bits))
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.is_signed else (0, 2**bits - 1)


def is_packed(record: TensorRecord) -> bool:
    return record.type in _PACKED


def tensor_type(record: TensorRecord, shape: Shape | None = None) -> TensorType:
    shape = record.shape if shape is None else shape
    return TensorType((*shape, 2) if record.type == "complex64" else shape, element_type(record))


def quantization_of(record: TensorRecord) -> QuantizationInfo | None:
    if not record.scales.size or not element_type(record).is_integer:
        return None
    scales = record.scales
    if record.data.size:
        scales = np.where(scales == 0, _SCALE_FOR_ZERO, scales)
    elif scales.size == 1 and scales[0] == 0:
        return None
    # Some files give a bias the axis of its weights.
    axis = record.quantized_axis if scales.size > 1 and len(record.shape) > 1 else 0
    require(0 <= axis < max(len(record.shape), 1), f"tensor {record.name!r} is quantised on axis {axis}")
    return QuantizationInfo(tuple(scales.tolist()), tuple(record.zero_points.tolist()) or (0,), axis)


def constant_value(record: TensorRecord) -> np.ndarray:
    """The tensor's elements, in the memory that they were read into unless they are packed or sparse."""
    kind = tensor_type(record)
    shape = tuple(map(int, kind.shape))
    if record.sparsity is None:
        return _elements(record, math.prod(shape)).reshape(shape)
    # The zeros are not stored, so a tiny file could otherwise ask for any amount of memory.
    if math.prod(shape) > max(limits.FOLDED_ELEMENTS, 1024 * record.data.size):
        raise UnsupportedModelError(f"a sparse tensor of shape {list(shape)} in {record.data.size} bytes")
    index = _sparse_positions(record.sparsity, shape, record.data.size * 4, record.name)
    dense = np.zeros(shape, kind.dtype.numpy)
    dense[index] = _elements(record, len(index[0]))
    return dense


def dequantize_blocks(
    graph: Graph, record: TensorRecord, blocks: Blocks, records: list[TensorRecord]
) -> Tensor:
    """The real values of a constant that is quantised in blocks. `records` are its subgraph's tensors."""
    from weldnn.ops.weight_only import packed

    stored = graph.constant(constant_value(record))
    valid = stored.rank > 0 and blocks.size > 0 and stored.shape[-1] % blocks.size == 0
    require(valid, f"blocks of {blocks.size} do not divide the last axis of {stored.type}")
    counts = (*stored.shape[:-1], stored.shape[-1] // blocks.size)

    def by_block(number: int, dtype: DType) -> np.ndarray:
        return np.asarray(
            reshape(graph, graph.constant(constant_value(records[number]), dtype), counts).value
        )

    dtype, has_zero_points = stored.dtype, blocks.zero_points != -1
    if dtype not in (INT8, UINT8):
        raise UnsupportedModelError(f"blocks of {record.type}")
    zero_points = by_block(blocks.zero_points, dtype) if has_zero_points else np.zeros((), dtype.numpy)
    arrays = np.asarray(stored.value), by_block(blocks.scales, FLOAT32), zero_points
    return packed(graph, *arrays, _PACKED.get(record.type, (dtype, 8))[1], stored.rank - 1, blocks.size)


def dequantize_rows(graph: Graph, record: TensorRecord) -> Tensor | None:
    """The real values of a constant matrix that is narrower than bytes, if its scales go by rows."""
    if not (is_packed(record) and len(record.shape) == 2 and record.data.size) or 0 in record.shape:
        return None
    quantization = quantization_of(record)
    if quantization is None or quantization.axis != 0:
        return None
    from weldnn.ops.weight_only import packed_by_channel

    stored = graph.constant(constant_value(record))
    scales, zero_points = quantization_constants(graph, stored, quantization, stored.dtype)
    low, high = value_range(record)
    if not low <= min(quantization.zero_points) <= max(quantization.zero_points) <= high:
        return None
    arrays = np.asarray(stored.value), np.asarray(scales.value), np.asarray(zero_points.value)
    return packed_by_channel(graph, *arrays, _PACKED[record.type][1])


def _elements(record: TensorRecord, count: int) -> np.ndarray:
    dtype, bits = _PACKED.get(record.type) or (element_type(record), element_type(record).bits)
    length = (count * bits + 7) // 8
    require(
        length <= record.data.size, f"tensor {record.name!r} has {record.data.size} bytes, wanted {length}"
    )
    data = record.data.read()[:length]
    if bits < 8:
        highest = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (highest.view(dtype.numpy) >> 8 - bits).reshape(-1)[:count]
    return data != 0 if record.type == "bool" else data.view(dtype.numpy)


def _sparse_positions(
    sparsity: Sparsity, shape: tuple[int, ...], most: int, name: str
) -> tuple[np.ndarray, ...]:
    """Where each stored value belongs. Levels nest as in TACO; axes past the rank run inside a block."""
    rank, order = len(shape), sparsity.traversal_order
    damaged = f"tensor {name!r} has damaged sparsity parameters"
    require(rank > 0 and len(order) == len(sparsity.levels) == rank + len(sparsity.block_map), damaged)
    require(sorted(order) == list(range(len(order))), damaged)
    require(len(set(sparsity.block_map) & set(range(rank))) == len(sparsity.block_map), damaged)
    count, positions = 1, dict[int, np.ndarray]()
    for axis, level in zip(order, sparsity.levels):
        if level.segments is None or level.indices is None:
            require(0 < count * level.size <= max(most, math.prod(shape)), damaged)
            parents, here = np.divmod(np.arange(count * level.size), level.size)
        else:
            lengths: np.ndarray = np.diff(level.segments.astype(np.int64))
            require(level.segments.size == count + 1 and level.segments[0] == 0, damaged)
            require(bool((lengths >= 0).all() and level.segments[-1] == level.indices.size), damaged)
            parents, here = np.repeat(np.arange(count), lengths), level.indices.astype(np.int64)
        count = len(here)
        positions = {outer: at[parents] for outer, at in positions.items()} | {axis: here}
    for inner, axis in enumerate(sparsity.block_map, rank):
        positions[axis] = positions[axis] * sparsity.levels[order.index(inner)].size + positions[inner]
    index = tuple(positions[axis] for axis in range(rank))
    require(all(((at >= 0) & (at < size)).all() for at, size in zip(index, shape)), damaged)
    return index

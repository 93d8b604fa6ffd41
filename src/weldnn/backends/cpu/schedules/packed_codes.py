"""How the CPU lays out weights of 2, 4 or 8 bits, and how a kernel reads them.

    codes    [panel, span, vector, lane, byte]       a byte holds several steps: the first in its lowest bits
    scales   [panel, block, vector, lane]            and the zero points likewise, unless all are equal

So a panel is one stream of memory, and a shift and a mask give the weights of a step. The layout depends on
the instruction set alone, so that the programs for all of a model's shapes share it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from weldnn.backends.cpu.constants import PIECE_BYTES, Packed
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import CACHE_LINE, Microkernel
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.expr import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    UINT16,
    Dim,
    DType,
    Expr,
    bitcast,
    cast,
    constant,
    lane,
    load,
    minimum,
)
from weldnn.graph import Node
from weldnn.ops.weight_only import BlockFormat, WeightOnlyMatMul

# The most weights that are summed before their scale is applied.
_LONGEST_CHUNK = 128
# How far ahead of its use a line of codes is fetched. Memory answers within the time that so many bytes take.
_PREFETCH_BYTES = 4096


def _chunk(op: WeightOnlyMatMul, longest: int) -> int:
    """The longest stretch of a row with one scale of weights and one of activations."""
    return math.gcd(longest, op.activation_block, op.format.block if op.format.blocks > 1 else 0)


def _span(op: WeightOnlyMatMul, kernel: Microkernel) -> int:
    """How many weights of a channel one load gives. For floats, a lane has four bytes."""
    return max(kernel.dot.depth, 4) * 8 // op.format.bits


def refusal(node: Node, isa: InstructionSet) -> str | None:
    op = node.op
    if not isinstance(op, WeightOnlyMatMul) or any(each.value is None for each in node.inputs[1:4]):
        return "it has no constant packed weights"
    if 0 in node.output.shape:
        return "it is empty"
    chunk = _chunk(op, _LONGEST_CHUNK)
    is_whole = chunk % _span(op, isa.float_kernel) == 0 and (
        not op.activation_block or chunk % isa.lanes == 0
    )
    return None if is_whole else "its blocks do not fill whole words"


class PackedCodes:
    def __init__(self, node: Node, isa: InstructionSet) -> None:
        assert isinstance(node.op, WeightOnlyMatMul)
        op, self.format, self.isa = node.op, node.op.format, isa
        codes, scales, zero_points = (np.asarray(tensor.value) for tensor in node.inputs[1:4])
        self.kernel = next(
            kernel
            for kernel in (
                *(isa.code_kernels if op.activation_block and not op.format.codebook else ()),
                isa.float_kernel,
            )
            if op.format.bits <= kernel.code_bits and _chunk(op, kernel.longest_sum) % _span(op, kernel) == 0
        )
        self.is_integer = self.kernel is not isa.float_kernel
        self.chunk, self.span = (
            _chunk(op, min(self.kernel.longest_sum, _LONGEST_CHUNK)),
            _span(op, self.kernel),
        )
        # Rows are padded with activations of zero to whole chunks and blocks of activations.
        unit = max(self.chunk, op.activation_block)
        self.depth = math.ceil(op.format.depth / unit) * unit
        # The integer tile needs two accumulators for each of its places.
        self.vectors = 2 if self.is_integer or isa.registers < 32 else 4
        self.width = self.vectors * isa.lanes
        self.panels = math.ceil(len(codes) / self.width)
        # Where the instruction takes signed bytes, codes of 8 bits are stored less 128.
        self._offset = 128 if op.format.bits == 8 and self.kernel.dot.weight is INT8 else 0
        self._row_bytes = self.depth * op.format.bits // 8
        arrange = functools.partial(_arranged, self.format, self.depth, self.span, self._offset, self.width)
        self._codes = self._packed(codes, UINT8, self._row_bytes, arrange)
        self._scales = self._by_block(_narrowest(scales))
        is_uniform = zero_points.min() == zero_points.max()
        # The zero point, if all are equal.
        self.uniform_zero = float(zero_points.flat[0]) - self._offset if is_uniform else None
        self._zero_points = None if is_uniform else self._by_block(zero_points)
        parts = self._codes, self._scales, self._zero_points
        self.bytes = sum(part.size * part.dtype.size for part in parts if part)

    def _packed(
        self, rows: np.ndarray, dtype: DType, length: int, arrange: Callable[[np.ndarray], np.ndarray]
    ) -> Packed:
        step = max(PIECE_BYTES // (length * self.width), 1) * self.width
        return Packed(
            dtype,
            self.panels * self.width * length,
            functools.partial(_pieces, rows, step, self.width, arrange),
        )

    def _by_block(self, values: np.ndarray) -> Packed:
        arrange = functools.partial(_transposed_panels, self.width)
        return self._packed(values, DType.of(values.dtype), self.format.blocks, arrange)

    def _of_block(self, storage: Packed, panel: Expr, position: Dim, vector: int) -> Expr:
        blocks, lanes = self.format.blocks, self.isa.lanes
        block = 0 if blocks == 1 else minimum(position // self.format.block, blocks - 1)
        return load(storage, (panel * blocks + block) * self.width + vector * lanes + lane(lanes))

    def scale(self, panel: Expr, position: Dim, vector: int) -> Expr:
        """Of the weights at a position along the depth."""
        stored = self._of_block(self._scales, panel, position, vector)
        return (
            bitcast(cast(stored, INT32) << 16, FLOAT32) if stored.dtype is UINT16 else cast(stored, FLOAT32)
        )

    def zero_point(self, panel: Expr, position: Dim, vector: int) -> Expr:
        if self._zero_points is None:
            return constant(self.uniform_zero, FLOAT32)
        return cast(self._of_block(self._zero_points, panel, position, vector), FLOAT32) - float(self._offset)

    def _start(self, panel: Expr, position: Dim, vector: int = 0) -> Expr:
        """The first byte of the span that holds a position."""
        lane_bytes = self.span * self.format.bits // 8
        return (
            panel * self.width * self._row_bytes
            + (position // self.span * self.width + vector * self.isa.lanes) * lane_bytes
        )

    def bytes_at(self, writer: KernelWriter, panel: Expr, position: Expr, vector: int) -> Value:
        """The codes of the dot-product instruction's step that starts at a position, a byte for each."""
        bits, depth = self.format.bits, self.kernel.dot.depth
        packed = load(self._codes, self._start(panel, position, vector) + lane(self.kernel.step_size))
        shift = int(position % self.span // depth) * bits
        codes = packed >> shift if shift + bits == 8 else packed >> shift & 2**bits - 1
        return writer.reinterpret(writer(codes), self.kernel.dot.weight)

    def centred(self, writer: KernelWriter, panel: Expr, position: Expr, vector: int, start: Expr) -> Expr:
        """The weights at a position as floats, but for their scales.

        `start` is a position in the same block.
        """
        bits, within = self.format.bits, int(position % self.span)
        packed = writer(load(self._codes, self._start(panel, position, vector) + lane(4 * self.isa.lanes)))
        shifted = writer.bind(writer.reinterpret(packed, INT32)) >> within % 4 * 8 + within // 4 * bits
        codes, zero = shifted & 2**bits - 1, self.zero_point(panel, start, vector)
        if 2**bits <= self.isa.permuted_entries:
            # One permutation looks at the low bits alone, converts them, and may take the zero point off too.
            levels = np.resize(self.format.codebook or range(2**bits), self.isa.permuted_entries).astype(
                np.float32
            )
            table = writer.vector_literal((levels - np.float32(self.uniform_zero or 0)).tolist(), FLOAT32)
            level = writer.bind(self.isa.permute(writer, table, writer(shifted)))
            return level - zero if self.uniform_zero is None else level
        return self.format.level(codes) - zero

    def prefetch(self, writer: KernelWriter, panel: Expr, position: Expr, vector: int) -> None:
        """Where a step starts on a cache line of codes, ask for a later one.

        A burst of requests would stall.
        """
        start = self._start(panel, position, vector)
        within = start % CACHE_LINE
        if position % self.span == 0 and (within == 0 if within.is_constant else vector == 0):
            writer.prefetch(self._codes, start + _PREFETCH_BYTES)


def _narrowest(scales: np.ndarray) -> np.ndarray:
    """Scales are a fifth of the memory traffic. Most came from 16-bit weights, and lose nothing in 16 bits.

    A uint16 is the upper half of a float32.
    """
    if scales.dtype == FLOAT16.numpy:
        return scales
    bits = np.ascontiguousarray(scales, np.float32).view(np.uint32)
    if not (bits & 0xFFFF).any():
        return (bits >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return halves if np.array_equal(halves, scales) else scales


def _pieces(
    rows: np.ndarray, step: int, width: int, arrange: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        yield arrange(np.pad(piece, ((0, -len(piece) % width), (0, 0))) if len(piece) % width else piece)


def _transposed_panels(width: int, rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, width, rows.shape[1]).transpose(0, 2, 1)


def _arranged(
    form: BlockFormat, depth: int, span: int, offset: int, width: int, rows: np.ndarray
) -> np.ndarray:
    codes = form.unpack(rows)
    codes = np.pad(codes, ((0, 0), (0, depth - form.depth))) if depth > form.depth else codes
    # A lane's bytes as one integer, so that NumPy works on whole words.
    fields = (
        np.ascontiguousarray(codes).view(f"u{span * form.bits // 8}").reshape(len(rows), depth // span, -1)
    )
    words = functools.reduce(
        np.bitwise_or, (fields[..., at] << at * form.bits for at in range(8 // form.bits))
    )
    return np.ascontiguousarray(_transposed_panels(width, words)).view(np.uint8) ^ np.uint8(offset)

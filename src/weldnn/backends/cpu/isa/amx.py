"""Intel's Advanced Matrix Extensions: eight tile registers, and an instruction that multiplies two of them.

A row of a tile of weights is one vector of the AVX-512 dot-product instruction, so both read one packing.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence

from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER, LlvmWriter
from weldnn.expr import INT8, UINT8, Dim, DType, as_expr

MOST_ROWS, ROW_BYTES = 16, 64


class MatrixUnit:
    """Tiles are named by their numbers. An address comes with the bytes from one row to the next."""

    @contextlib.contextmanager
    def configured(self, writer: LlvmWriter, shapes: Sequence[tuple[int, int]]) -> Iterator[None]:
        """Inside, the eight tiles have these rows and bytes in a row. Other code may have left any others."""
        rows, widths = zip(*shapes)
        table = writer.local(UINT8, ROW_BYTES)
        # The palette, then the widths and the rows of up to sixteen tiles.
        writer.put(
            table, writer.vector_literal(list(struct.pack("<B15x8H16x8B8x", 1, *widths, *rows)), UINT8)
        )
        self._emit(writer, "ldtilecfg", (), Value(table.text, POINTER))
        yield
        # The system would otherwise save 8 KB of tiles at each switch of threads.
        self._emit(writer, "tilerelease", ())

    def zero(self, writer: LlvmWriter, tile: int) -> None:
        self._emit(writer, "tilezero", (tile,))

    def load(self, writer: LlvmWriter, tile: int, start: Value, stride: Dim) -> None:
        self._emit(writer, "tileloadd64", (tile,), start, writer(as_expr(stride)))

    def store(self, writer: LlvmWriter, tile: int, start: Value, stride: Dim) -> None:
        self._emit(writer, "tilestored64", (tile,), start, writer(as_expr(stride)))

    def multiply(self, writer: LlvmWriter, dtype: DType, sums: int, activations: int, weights: int) -> None:
        """`dtype` is that of the activations: unsigned bytes, for signed weights, or bfloat16."""
        self._emit(writer, "tdpbf16ps" if dtype.is_float else "tdpbusd", (sums, activations, weights))

    def _emit(self, writer: LlvmWriter, name: str, tiles: Sequence[int], *operands: Value) -> None:
        writer.intrinsic(f"x86.{name}", None, 1, *(writer.literal(tile, INT8) for tile in tiles), *operands)

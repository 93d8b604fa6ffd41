"""Arm's `smmla`, which multiplies two pixels by two channels, eight bytes deep, into a 2x2 block of sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from weldnn.backends.cpu.isa.lanes import LaneMicrokernel
from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, DotProduct, Weights
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import LlvmWriter
from weldnn.expr import INT8, INT32, INT64, Expr
from weldnn.expr.arithmetic import Storage

if TYPE_CHECKING:
    from weldnn.backends.cpu.isa.base import InstructionSet


def _smmla(writer: LlvmWriter, accumulator: Value, activations: Value, weights: Value) -> Value:
    return writer.intrinsic("aarch64.neon.smmla.v4i32.v16i8", INT32, 4, accumulator, activations, weights)


class PairedMicrokernel(LaneMicrokernel):
    """Inside the loop, each accumulator is a 2x2 block: two pixels by half of a vector's four channels."""

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa, DotProduct(INT8, INT8, INT32, 8, _smmla))

    def takes(self, depth: int) -> bool:
        return depth % self.dot.depth == 0

    def most_pixels(self, vectors: int) -> int:
        # Each vector of channels takes two registers of weights, and pairing the activations one more.
        return (self.isa.registers - 2 * vectors - 1) // (vectors + 1) // 2 * 2

    def step_cycles(self, pixels: int, vectors: int) -> tuple[float, float]:
        cycles, loads = super().step_cycles(pixels + pixels % 2, vectors)
        return max(cycles, (loads + vectors) / self.isa.tuning.loads_per_cycle), loads + vectors

    def multiply(
        self, writer: LlvmWriter, initial: Accumulators, activations: Activations, weights: Weights
    ) -> Accumulators:
        paired = _exchange_halves(writer, [*initial, initial[-1]] if len(initial) % 2 else initial)
        blocks = super().multiply(writer, paired, activations, weights)
        return _exchange_halves(writer, blocks)[: len(initial)]

    def _broadcaster(
        self, writer: LlvmWriter, storage: Storage, offsets: Sequence[Expr], count: int, stride: int
    ) -> Callable[[int, int], Value]:
        @functools.cache
        def load(pixel: int, first: int) -> Value:
            """An odd last pixel is paired with itself."""
            address = writer.address(storage, offsets[min(pixel, len(offsets) - 1)] + first * stride)
            return writer.splat(writer.read(address, INT64, min(count, 2)), 2)

        def broadcast(step: int, pixel: int) -> Value:
            pair = [load(pixel // 2 * 2 + at, step // 2 * 2) for at in (0, 1)]
            return writer.reinterpret(writer.shuffle(pair, [step % 2, 2 + step % 2]), INT8)

        return broadcast

    def _step(
        self,
        writer: LlvmWriter,
        rows: list[list[Value]],
        broadcast: Callable[[int], Value],
        vectors: Sequence[Value],
    ) -> None:
        halves = [[writer.resize(vector, 16, half) for vector in vectors] for half in (0, 16)]
        for pixel, row in enumerate(rows):
            pair = broadcast(pixel)
            row[:] = [_smmla(writer, block, pair, vector) for block, vector in zip(row, halves[pixel % 2])]


def _exchange_halves(writer: LlvmWriter, rows: Accumulators) -> list[list[Value]]:
    """Between two pixels' vectors of four channels and two 2x2 blocks, in either direction."""
    return [
        [writer.shuffle([writer.splat(x, 4) for x in pair], order) for pair in zip(*rows[at : at + 2])]
        for at in range(0, len(rows), 2)
        for order in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]

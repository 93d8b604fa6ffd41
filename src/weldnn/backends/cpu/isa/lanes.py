"""NEON's microkernel, whose instructions multiply a vector of weights by one lane of a register.

    load 16 bytes of each pixel's activations, which serve several steps
    for each group of those steps:
        load its weights
        multiply
        fence

The tile fills the registers. Left alone, LLVM moves later loads up to hide their latency, and spills
accumulators to make room for them. So each group ends in a fence, which is no instruction.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, Microkernel, Weights
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import HALF, LlvmWriter
from weldnn.expr import FLOAT16, INT16, Dim, Expr
from weldnn.expr.arithmetic import Storage


class LaneMicrokernel(Microkernel):
    @property
    def _steps_per_load(self) -> int:
        return 16 // (self.dot.depth * self.dot.activation.size)

    def most_pixels(self, vectors: int) -> int:
        most = (self.isa.registers - vectors - 1) // (vectors + 1)
        # A lane of 16 bits can only come from the first 16 registers, and LLVM puts accumulators there too.
        return min(most, 8) if self.dot.activation.size == 2 else most

    def multiply(
        self, writer: LlvmWriter, initial: Accumulators, activations: Activations, weights: Weights
    ) -> Accumulators:
        # LLVM would work out in each trip where to prefetch from.
        writer.hoist([weights.prefetch.start] if weights.prefetch else [])
        is_contiguous = weights.step_stride == self.step_size and weights.read is None
        is_even = isinstance(activations.steps, int) and activations.steps % 2 == 0
        if self.dot.weight is INT16 and is_contiguous and is_even:
            weights = weights._replace(read=self._pair_reader(writer, weights))
        return super().multiply(writer, initial, activations, weights)

    def _pair_reader(self, writer: LlvmWriter, weights: Weights) -> Callable[[Expr, int], Value]:
        """16-bit weights fill half a register, and smlal2 takes the upper half. So two steps share a load."""
        size = self.step_size

        @functools.cache
        def pair(start: Expr) -> Value:
            return writer.read(writer.address(weights.storage, start), INT16, 2 * size)

        def read(step: Expr, vector: int) -> Value:
            odd = int(step % 2)
            start = (step - odd) * size + weights.start + vector * weights.vector_stride
            return writer.resize(pair(start), size, odd * size)

        return read

    def step_cycles(self, pixels: int, vectors: int) -> tuple[float, float]:
        cycles, loads = super().step_cycles(pixels, vectors)
        if self.isa.tuning.is_in_order:
            # A load of 16 bytes takes the place of a product, and each group starts with a stall.
            cycles += loads + self.isa.tuning.latency_cycles / self._group_size(pixels, vectors)
        return cycles, loads

    def _group_size(self, pixels: int, vectors: int) -> int:
        """A core that runs in order stalls between loads and products, so it loads all that has room."""
        room = (self.isa.registers - pixels * (vectors + 1)) // vectors
        sizes = [size for size in (2, 4, 8) if size <= min(room, self._steps_per_load)]
        return max(sizes) if sizes and self.isa.tuning.is_in_order else 1

    def _unrolling(self, steps: Dim) -> int:
        return self._steps_per_load

    def _broadcaster(
        self, writer: LlvmWriter, storage: Storage, offsets: Sequence[Expr], count: int, stride: int
    ) -> Callable[[int, int], Value]:
        most = self._steps_per_load if stride == self.dot.depth else 1
        # LLVM finds the form of fmlal that takes a lane only from a whole register of real halves.
        word, lanes = (HALF, 8) if self.dot.activation is FLOAT16 else (self.dot.word, self.isa.lanes)

        @functools.cache
        def words_at(pixel: int, first: int, steps: int) -> Value:
            return writer.read(writer.address(storage, offsets[pixel] + first * stride), word, steps)

        def broadcast(step: int, pixel: int) -> Value:
            # Nothing past the last step may be read, so the last few take loads of half the size and less.
            steps = most
            while step - step % steps + steps > count:
                steps //= 2
            words = words_at(pixel, step - step % steps, steps)
            vector = (
                writer.shuffle([words], [step % steps] * lanes) if steps > 1 else writer.splat(words, lanes)
            )
            return writer.reinterpret(vector, self.dot.activation)

        return broadcast

    def _steps(
        self,
        writer: LlvmWriter,
        rows: list[list[Value]],
        count: int,
        broadcast: Callable[[int, int], Value],
        read: Callable[[int], list[Value]],
    ) -> None:
        size = self._group_size(len(rows), len(rows[0]))
        for first in range(0, count, size):
            group = {number: read(number) for number in range(first, min(first + size, count))}
            if self.isa.tuning.is_in_order:
                # This loads the activations too, if no earlier group has.
                for pixel in range(len(rows)):
                    broadcast(first, pixel)
                rows[:] = [[writer.held_back(value) for value in row] for row in rows]
            for number, vectors in group.items():
                self._step(writer, rows, functools.partial(broadcast, number), vectors)
            writer.fence(list(itertools.chain(*rows)), self.isa.register_class)

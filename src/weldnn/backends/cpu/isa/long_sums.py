"""Exact sums of 64 bits, from a dot-product instruction on 16-bit words that sums in 32.

    for each plane of the weights:
        for each stretch of the reduction that is too short to overflow 32 bits:
            totals += (the instruction's sums over that stretch) << (8 * plane)

Weights of 8 or 9 bits are one plane. Two products of 16 bits by 16 could already overflow, so wider weights
are split into a plane of low bytes and a plane of the rest.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, Microkernel, Weights
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import LlvmWriter
from weldnn.expr import INT16, INT32, INT64, Dim, Expr, as_dim, cast, constant, minimum
from weldnn.graph import flatten, round_up

# With fewer products in a stretch, a second plane costs less. A row of a depthwise window has no more.
_FEWEST_TERMS = 64
# Stretches are multiples of this many steps, so that no unrolled loop has a remainder before the last.
_UNROLLED_STEPS = 8

Integers = TypeVar("Integers", Expr, np.ndarray)


class LongSums(Microkernel):
    """In each segment of its packed weights, the steps of one plane follow those of the other."""

    def __init__(self, words: Microkernel, planes: int, most_terms: int) -> None:
        """`words` can sum `most_terms` products with any one plane."""
        super().__init__(words.isa, words.dot._replace(accumulator=INT64))
        self.words, self.planes, self.most_terms = words, planes, most_terms

    @staticmethod
    def for_magnitudes(words: Microkernel, activation: int, weight: int) -> LongSums:
        """For activations and weights that are no further than this from zero."""
        is_whole = weight <= INT16.high and activation * weight * _FEWEST_TERMS <= INT32.high
        in_a_plane = max(weight, 1) if is_whole else max(weight + 128 >> 8, 128)
        return LongSums(words, 1 if is_whole else 2, INT32.high // (activation * in_a_plane))

    def split(self, weights: Integers) -> list[Integers]:
        """The planes of int32 weights, the lowest first. The low byte is signed, which halves its size."""
        if self.planes == 1:
            return [weights]
        high = weights + 128 >> 8
        return [weights - (high << 8), high]

    def most_pixels(self, vectors: int) -> int:
        return self.words.most_pixels(vectors)

    def steps(self, length: Dim) -> Dim:
        return self.planes * self.words.steps(length)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        if self.planes == 1:
            return self.words.pack(weights)
        planes = [self.words.pack(plane) for plane in self.split(weights.astype(np.int32))]
        return np.concatenate(planes, axis=-3)

    def multiply(
        self, writer: LlvmWriter, initial: Accumulators, activations: Activations, weights: Weights
    ) -> Accumulators:
        return self._multiply(writer, initial, activations, weights, self.dot.depth)

    def zero_point_terms(
        self, writer: LlvmWriter, zero_point: int, vectors: int, steps: Dim, weights: Weights
    ) -> list[Value]:
        """What takes the activations' zero point off a panel's sums: minus its product with the weights."""
        # Every stretch reads this one row.
        row = Packed.of(np.full(self.most_terms, zero_point, np.int16))
        activations, zero = Activations(row, lambda: [constant(0)], (), steps), writer.literal(0, INT64)
        (products,) = self._multiply(writer, [[zero] * vectors], activations, weights, step_stride=0)
        return [writer.primitive("subtract", INT64, (zero, each)) for each in products]

    def _multiply(
        self,
        writer: LlvmWriter,
        initial: Accumulators,
        activations: Activations,
        weights: Weights,
        step_stride: int,
    ) -> Accumulators:
        segments, steps = activations.segments, as_dim(activations.steps // self.planes)
        zeros = [[writer.literal(0, INT32)] * len(row) for row in initial]
        most = self.most_terms // self.dot.depth
        if self.planes == 1 and (steps * math.prod(segments) <= most) == 1:
            return self.add_up(
                writer, initial, (), lambda _: self.words.multiply(writer, zeros, activations, weights)
            )
        most -= most % _UNROLLED_STEPS
        stretches = as_dim((steps + most - 1) // most)
        if isinstance(steps, int):
            most = int(round_up(math.ceil(steps / int(stretches)), _UNROLLED_STEPS))

        def sum_stretch(plane: Expr, *place: Expr) -> Accumulators:
            position, first = place[:-1], place[-1] * most
            count = most if steps % most == 0 else as_dim(writer.opaque(minimum(steps - first, most)))
            offsets = [offset + first * step_stride for offset in activations.offsets(*position)]
            before = (flatten(position, segments) * self.planes + plane) * steps + first
            own = weights._replace(start=weights.start + before * weights.step_stride)
            if ahead := weights.prefetch:
                own = own._replace(prefetch=ahead._replace(start=ahead.start + before * ahead.stride))
            return self.words.multiply(
                writer, zeros, Activations(activations.storage, lambda: offsets, (), count), own
            )

        return self.add_up(writer, initial, (*segments, stretches), sum_stretch)

    def add_up(
        self,
        writer: LlvmWriter,
        initial: Accumulators,
        stretches: tuple[Dim, ...],
        sum_stretch: Callable[..., Accumulators],
    ) -> Accumulators:
        """Add the int32 results of `sum_stretch(plane, *place)` to a tile, over a grid of `stretches`."""
        totals = [[writer.local(INT64, self.isa.lanes) for _ in row] for row in initial]
        for row, starts in zip(totals, initial):
            for total, start in zip(row, starts):
                writer.put(total, start)
        with contextlib.ExitStack() as loops:
            plane, *place = (loops.enter_context(writer.loop(size)) for size in (self.planes, *stretches))
            for row, sums in zip(totals, sum_stretch(plane, *place)):
                for total, part in zip(row, sums):
                    term = cast(writer.bind(part), INT64) << cast(8 * plane, INT64)
                    writer.assign(total, writer.value_of(total) + term)
        return [list(map(writer.get, row)) for row in totals]

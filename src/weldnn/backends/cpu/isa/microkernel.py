"""The innermost loop of matmuls and dense convolutions, and the layout of the weights that it reads.

    accumulators[pixel][vector] = initial values
    for each segment, such as a row of a window:
        for each step along the segment:
            load one vector of weights for each vector of output channels
            for each pixel:
                broadcast its next few activations, and add their products with each vector of weights

An instruction set whose matrix instructions work differently overrides parts of `Microkernel`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from weldnn.codegen.base import MATMUL_SUM_BLOCK, Value
from weldnn.expr import INT16, INT32, Dim, DType, Expr, as_expr, polynomial
from weldnn.expr.arithmetic import Storage
from weldnn.graph import flatten, typical

if TYPE_CHECKING:
    from weldnn.backends.cpu.isa.base import InstructionSet
    from weldnn.codegen.llvm import LlvmWriter

# A row of vectors for each pixel.
Accumulators: TypeAlias = Sequence[Sequence[Value]]
CACHE_LINE = 64


class DotProduct(NamedTuple):
    """An instruction that adds `depth` activations times as many weights to each lane of an accumulator.

    `emit(writer, accumulator, activations, weights)` gives the new accumulator.
    """

    activation: DType
    weight: DType
    accumulator: DType
    depth: int
    emit: Callable[[LlvmWriter, Value, Value, Value], Value]
    # How many machine instructions it takes. Each after the first needs a temporary register.
    instructions: int = 1

    @property
    def word(self) -> DType:
        """The type that holds one step's activations."""
        return INT32 if self.depth > 1 else self.activation


class Activations(NamedTuple):
    """Each pixel has a contiguous segment of `steps` steps for each position in `segments`.

    `offsets(*position)` gives where that segment starts for each pixel.
    """

    storage: Storage
    offsets: Callable[..., list[Expr]]
    segments: tuple[int, ...]
    steps: Dim
    # How far apart the steps lie, if they are not contiguous.
    stride: int | None = None


class Prefetch(NamedTuple):
    """With each step, fetch `lines` cache lines of the weights, and move on by `stride` elements."""

    start: Expr
    stride: Dim
    lines: float


class Weights(NamedTuple):
    """Where a panel's weights are, and how far apart its vectors of channels and its steps lie.

    `ones` adds a last vector, the same for each segment, whose accumulators get the sums of the activations.
    `read(step, vector)` makes a vector of weights where a plain load will not do. The steps that it is given
    are a multiple of `unroll` plus a constant, if the segment's length allows that.
    """

    storage: Storage
    start: Dim
    vector_stride: Dim
    step_stride: int
    ones: Storage | None = None
    prefetch: Prefetch | None = None
    read: Callable[[Expr, int], Value] | None = None
    unroll: int = 1


class Microkernel:
    # For weights that stay packed: their most bits, and how many of them one call of `multiply` may sum.
    code_bits, longest_sum = 8, 1 << 16

    def __init__(self, isa: InstructionSet, dot: DotProduct) -> None:
        self.isa, self.dot = isa, dot
        # The weights that one vector of channels takes in one step.
        self.step_size = isa.lanes * dot.depth
        self.dots_per_cycle = (
            isa.tuning.word_dots_per_cycle if dot.weight is INT16 else isa.tuning.dots_per_cycle
        )

    def takes(self, depth: int) -> bool:
        """Whether it can sum over this many input channels."""
        # A last step that is not full multiplies what follows by zero, and a float there may be infinite.
        return depth % self.dot.depth == 0 or not self.dot.activation.is_float

    def most_pixels(self, vectors: int) -> int:
        """How many pixels have room in the registers, beside these vectors of weights."""
        spare = self.isa.registers - vectors - (self.dot.instructions - 1)
        return (spare - 1) // vectors

    def step_cycles(self, pixels: int, vectors: int) -> tuple[float, float]:
        """The cycles of one step when all is in L1, and its count of loads."""
        loads = vectors + (pixels / 4 if self.isa.multiplies_by_lane else pixels)
        dots, tuning = pixels * vectors * self.dot.instructions, self.isa.tuning
        return max(dots / self.dots_per_cycle, loads / tuning.loads_per_cycle, tuning.latency_cycles), loads

    def steps(self, length: Dim) -> Dim:
        """How many dot-product instructions an accumulator needs for a reduction of this length."""
        return (length + self.dot.depth - 1) // self.dot.depth

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """From [..., channel, segment, position] to [..., vector, segment, step, lane, position in the step].

        Each vector of channels is a strip of its own. So the layout is the same for tiles of any width, and
        the programs for all of a model's shapes can share it.
        """
        *outer, channels, segments, length = weights.shape
        lanes, depth = self.isa.lanes, self.dot.depth
        if channels % lanes or length % depth:
            padding = [(0, -channels % lanes), (0, 0), (0, -length % depth)]
            weights = np.pad(weights, [(0, 0)] * len(outer) + padding)
        parts = weights.reshape(*outer, -1, lanes, segments, math.ceil(length / depth), depth)
        return np.ascontiguousarray(np.moveaxis(parts, -4, -2), self.dot.weight.numpy)

    def multiply(
        self, writer: LlvmWriter, initial: Accumulators, activations: Activations, weights: Weights
    ) -> Accumulators:
        """Add a panel's products to a tile of accumulators."""
        dot, width, steps = self.dot, len(initial[0]), activations.steps
        results = [writer.local(dot.accumulator, self.isa.lanes) for row in initial for _ in row]

        def put(variables: Sequence[Value], rows: Accumulators) -> None:
            for variable, value in zip(variables, itertools.chain(*rows)):
                writer.put(variable, value)

        def get(variables: Sequence[Value]) -> list[list[Value]]:
            values = list(map(writer.get, variables))
            return [values[at : at + width] for at in range(0, len(values), width)]

        def emit_steps(
            variables: Sequence[Value], offsets: list[Expr], before: Expr, first: Expr, count: int
        ) -> None:
            """`count` steps from step `first` of a segment, which has `before` steps of others before it."""
            rows, stride = get(variables), activations.stride or dot.depth
            starts = [at + first * stride for at in offsets]
            broadcast = self._broadcaster(writer, activations.storage, starts, count, stride)

            def read(number: int) -> list[Value]:
                step = first + number
                vectors = [
                    self._read(writer, weights, before + step, at)
                    for at in range(width - 1 if weights.ones else width)
                ]
                if weights.ones:
                    vectors.append(
                        writer.read(
                            writer.address(weights.ones, step * self.step_size), dot.weight, self.step_size
                        )
                    )
                return vectors

            self._steps(writer, rows, count, broadcast, read)
            if prefetch := weights.prefetch:
                ahead = prefetch.start + (before + first) * prefetch.stride
                for line in range(math.ceil(prefetch.lines * count)):
                    writer.prefetch(weights.storage, ahead + line * CACHE_LINE // weights.storage.dtype.size)
            put(variables, rows)

        put(results, initial)
        unroll = max(self._unrolling(steps), weights.unroll)
        whole, block = as_expr(steps) // unroll, MATMUL_SUM_BLOCK // unroll
        with contextlib.ExitStack() as loops:
            position: list[Expr] = []
            outer: Sequence[Value] = results
            for extent in activations.segments:
                counter, outer = loops.enter_context(writer.summing_loop(extent, outer, block, levels=1))
                position.append(counter)
            offsets, before = activations.offsets(*position), flatten(position, activations.segments) * steps
            writer.hoist(offset - polynomial.split(offset)[0] for offset in offsets)
            if whole != 0:
                with writer.summing_loop(whole, outer, block, levels=2) as (trip, inner):
                    emit_steps(inner, offsets, before, trip * unroll, unroll)
            rest = as_expr(steps) - whole * unroll
            if rest != 0 and rest.is_constant and self.isa.multiplies_by_lane:
                emit_steps(outer, offsets, before, whole * unroll, int(rest))
            elif rest != 0:
                with writer.loop(steps, whole * unroll) as step:
                    emit_steps(outer, offsets, before, step, 1)
        return get(results)

    def _read(self, writer: LlvmWriter, weights: Weights, step: Expr, vector: int) -> Value:
        if weights.read:
            return weights.read(step, vector)
        offset = step * weights.step_stride + weights.start + vector * weights.vector_stride
        return writer.read(writer.address(weights.storage, offset), self.dot.weight, self.step_size)

    def _unrolling(self, steps: Dim) -> int:
        # With few registers a step is short, and the loop's own instructions would be a fifth of it.
        return 4 if self.isa.registers < 32 and typical(steps) >= 16 else 1

    def _broadcaster(
        self, writer: LlvmWriter, storage: Storage, offsets: Sequence[Expr], count: int, stride: int
    ) -> Callable[[int, int], Value]:
        """A function of a step, out of `count`, and a pixel, which gives its activations in every lane."""
        dot = self.dot

        def broadcast(step: int, pixel: int) -> Value:
            word = writer.read(writer.address(storage, offsets[pixel] + step * stride), dot.word)
            return writer.reinterpret(writer.splat(word, self.isa.lanes), dot.activation)

        return broadcast

    def _steps(
        self,
        writer: LlvmWriter,
        rows: list[list[Value]],
        count: int,
        broadcast: Callable[[int, int], Value],
        read: Callable[[int], list[Value]],
    ) -> None:
        """Add `count` steps to `rows`. `read(step)` gives a step's vectors of weights."""
        for number in range(count):
            self._step(writer, rows, functools.partial(broadcast, number), read(number))

    def _step(
        self,
        writer: LlvmWriter,
        rows: list[list[Value]],
        broadcast: Callable[[int], Value],
        vectors: Sequence[Value],
    ) -> None:
        for pixel, row in enumerate(rows):
            activations = broadcast(pixel)
            for at, vector in enumerate(vectors):
                row[at] = self.dot.emit(writer, row[at], activations, vector)
            if self.isa.registers < 32:
                # LLVM would mix the unrolled steps, run out of registers, and spill accumulators.
                writer.fence(row, self.isa.register_class)

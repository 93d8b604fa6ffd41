"""A dense layer whose few output channels would leave lanes of its vectors empty.

Each channel gets `fold` neighbouring lanes, which take turns along the reduction. With a fold of 2, 24
channels fill three vectors of 16 lanes in half as many steps, where they would have filled one and a half of
two:

    for each step of `fold` words of activations:
        for each pixel: repeat those words across a vector, and add its products with each vector of weights
    add up each channel's lanes

The sum of the activations, which weights with a zero point need, is one more channel, of ones.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, Microkernel, Weights
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import MOST_VECTORS, Panels, choose_tile
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import LlvmWriter
from weldnn.expr import Dim, Expr, constant
from weldnn.expr.arithmetic import Storage

# Two shuffles and an addition halve the lanes of each channel in two vectors.
_HALVING_CYCLES = 1.5


def cheapest_panels(
    layer: Layer, segments: tuple[int, ...], length: int, width: Dim, groups: int = 1, alignment: int = 1
) -> Panels:
    """Plain panels, or folded ones where those take fewer cycles."""
    plain, isa = Panels(layer, segments, length, width, groups, alignment), layer.isa
    channels = plain.channels + (1 if layer.needs_row_sums else 0)
    if type(layer.microkernel) is not Microkernel or channels % isa.lanes == 0:
        return plain
    folds = (1 << power for power in range(0 if layer.needs_row_sums else 1, isa.lanes.bit_length()))
    folded = (
        FoldedPanels(layer, segments, length, width, groups, alignment, fold)
        for fold in folds
        if fold * layer.dot.depth <= length
        and (vectors := math.ceil(channels * fold / isa.lanes)) <= MOST_VECTORS
        and layer.microkernel.most_pixels(vectors) >= max(alignment, 2)
    )
    return min((plain, *folded), key=lambda panels: panels.tile.cycles)


class _Repeating(Microkernel):
    """Repeats `fold` words of activations across a vector, with zeros in place of the first `hidden`."""

    def __init__(self, plain: Microkernel, fold: int, hidden: int = 0) -> None:
        super().__init__(plain.isa, plain.dot)
        self._fold, self._hidden = fold, hidden

    def _broadcaster(
        self, writer: LlvmWriter, storage: Storage, offsets: Sequence[Expr], count: int, stride: int
    ) -> Callable[[int, int], Value]:
        dot, fold, lanes = self.dot, self._fold, self.isa.lanes

        def broadcast(step: int, pixel: int) -> Value:
            words = writer.read(writer.address(storage, offsets[pixel] + step * stride), dot.word, fold)
            if fold == 1:
                return writer.reinterpret(writer.splat(words, lanes), dot.activation)
            words = writer.shuffle([words], [at % fold for at in range(lanes)])
            if self._hidden:
                order = [at + lanes if at % fold < self._hidden else at for at in range(lanes)]
                words = writer.shuffle([words, writer.splat(writer.literal(0, dot.word), lanes)], order)
            return writer.reinterpret(words, dot.activation)

        return broadcast


class FoldedPanels(Panels):
    """One panel holds all the channels of a group. Its weights are [step, channel, position in the step].

    Where steps do not divide a segment, its last step is moved back to end with it, and has zeros for the
    weights that the one before has taken. Those last steps come after the whole steps of all the segments.
    """

    def __init__(
        self,
        layer: Layer,
        segments: tuple[int, ...],
        length: int,
        width: Dim,
        groups: int,
        alignment: int,
        fold: int,
    ) -> None:
        super().__init__(layer, segments, length, width, groups, alignment)
        lanes = layer.isa.lanes
        self._fold, self._stride = fold, fold * layer.dot.depth
        self.segment_steps = math.ceil(self.length / self._stride)
        self.steps = self.segment_steps * math.prod(self.segments)
        self._parts = math.ceil((self.channels + (1 if layer.needs_row_sums else 0)) * fold / lanes)
        tile = choose_tile(layer.microkernel, width, self._parts * lanes, self.steps, 0, alignment, True)
        halvings = sum(math.ceil(self._parts / (2 << level)) for level in range(fold.bit_length() - 1))
        self.tile = tile._replace(vectors=self.vectors, cycles=tile.cycles + halvings * _HALVING_CYCLES)
        self.vector_size = math.ceil(self._parts / self.vectors) * self.steps * layer.microkernel.step_size

    @functools.cached_property
    def weights(self) -> Packed:
        layer, size = self.layer, self.vectors * self.vector_size
        shape = self.groups, self.channels, math.prod(self.segments), self.length
        width = self._parts * layer.isa.lanes // self._fold
        layout = width, self._stride, size, layer.needs_row_sums, self.dtype.numpy
        return Packed(
            self.dtype, self.groups * size, functools.partial(_pieces, layer.weight_rows(), shape, *layout)
        )

    def _accumulate(
        self,
        writer: KernelWriter,
        initial: Accumulators,
        activations: Activations,
        weights: Weights,
        tile: Expr,
        tiles: Dim,
    ) -> Accumulators:
        plain, dot, lanes = self.layer.microkernel, self.layer.dot, writer.isa.lanes
        whole, rest = divmod(self.length, self._stride)
        step_size = self._parts * plain.step_size
        weights = Weights(self.weights, weights.start, plain.step_size, step_size)
        activations = activations._replace(steps=whole, stride=self._stride)
        sums: Accumulators = [[writer(constant(0, dot.accumulator))] * self._parts] * len(initial)
        sums = _Repeating(plain, self._fold).multiply(writer, sums, activations, weights)
        if rest:
            starts, moved = activations.offsets, self.length - self._stride
            last = activations._replace(offsets=lambda *at: [each + moved for each in starts(*at)], steps=1)
            weights = weights._replace(start=weights.start + math.prod(self.segments) * whole * step_size)
            # Zero times an infinite activation would not be zero.
            hidden = (self._stride - rest) // dot.depth if dot.activation.is_float else 0
            sums = _Repeating(plain, self._fold, hidden).multiply(writer, sums, last, weights)
        results = []
        for first, row in zip(initial, sums):
            totals = self._add_lanes(writer, list(row))
            if self.layer.needs_row_sums:
                row_sum = writer.shuffle([totals[-1]], [self.channels % lanes] * lanes)
                totals = [*totals[: self.vectors], row_sum]
            results.append([writer(writer.bind(a) + writer.bind(b)) for a, b in zip(first, totals)])
        return results

    def _add_lanes(self, writer: KernelWriter, parts: list[Value]) -> list[Value]:
        lanes = writer.isa.lanes

        def halved(pair: list[Value]) -> Value:
            even, odd = (
                writer.shuffle(pair, [at % (len(pair) * lanes) for at in range(start, 2 * lanes, 2)])
                for start in (0, 1)
            )
            return writer(writer.bind(even) + writer.bind(odd))

        for _ in range(self._fold.bit_length() - 1):
            parts = [halved(parts[at : at + 2]) for at in range(0, len(parts), 2)]
        return parts


def _pieces(
    rows: Callable[[slice], np.ndarray],
    shape: tuple[int, int, int, int],
    width: int,
    stride: int,
    size: int,
    has_ones: bool,
    dtype: np.dtype,
) -> Iterator[np.ndarray]:
    """The weights of each group, with its channels padded to `width` and its elements to `size`."""
    groups, channels, segments, length = shape
    rest = length % stride
    for group in range(groups):
        own = np.zeros((width, segments, length), dtype)
        own[:channels] = rows(slice(group * channels, (group + 1) * channels)).reshape(shape[1:])
        own[channels : channels + 1] = 1 if has_ones else 0
        whole, last = np.split(own, [length - rest], axis=2)
        last = np.pad(last, ((0, 0), (0, 0), (-rest % stride, 0)))
        steps = np.concatenate(
            [part.reshape(width, part.size // width // stride, stride) for part in (whole, last)], 1
        )
        yield np.pad(steps.transpose(1, 0, 2).ravel(), (0, size - steps.size))

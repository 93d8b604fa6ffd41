"""Rewrites a transposed convolution as ordinary convolutions, which have tuned schedules, and depth-to-space.

Along one axis, write an output position as `block * stride + phase`. Each phase meets only some taps of the
window, so it is an ordinary convolution of the input with those taps. For a stride of 2 and three taps:

    y[2 * block]       =   w[0] * x[block] + w[2] * x[block - 1]      # phase 0, with lags 0 and 1
    y[2 * block + 1]   =   w[1] * x[block]                            # phase 1, with lag 0

The phases' results are interleaved, then cropped. Neighbouring phases with the same lags share a convolution,
as more output channels. Filling shorter windows up with zeros would let all share one, but 0 * infinity would
then give NaN in outputs that the infinity does not reach.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from weldnn import limits
from weldnn.expr import Dim, as_dim
from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.movement import Broadcast, Concat, Slice, reshape, transpose
from weldnn.ops.quantization import Lookup
from weldnn.ops.window import Window
from weldnn.passes.rewriting import channelwise_users

# Past these the layer stays as it is, and runs on the generic schedule.
_MOST_CONVOLUTIONS = 64
_LARGEST_STRIDE = 4096


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, in each of which a block reads the input at `block - lag`."""

    lags: tuple[int, ...]
    # For each phase, the tap of the window that goes with each lag. The largest lag comes first.
    taps: np.ndarray


class _Axis(NamedTuple):
    """One spatial axis. Its convolutions compute the blocks in range(first, the input's length + extra)."""

    phases: list[_Phases]
    first: int
    extra: int
    dilation: int

    @staticmethod
    def of(window: Window, axis: int) -> _Axis:
        stride, dilation, (before, after) = window.strides[axis], window.dilations[axis], window.padding[axis]
        lags: list[dict[int, int]] = [{} for _ in range(stride)]
        for tap in reversed(range(window.size[axis])):
            lag, phase = divmod(tap * dilation, stride)
            lags[phase][lag] = tap
        phases = [
            _Phases(same, np.array([list(taps.values()) for taps in neighbours], int))
            for same, neighbours in itertools.groupby(lags, key=tuple)
        ]
        # Enough blocks to cover the output, and for no convolution to need a negative padding.
        first = min(int(before) // stride, *(each.lags[0] for each in phases if each.lags))
        last = (window.spans[axis] - int(after) - 1) // stride
        extra = max(last, *(each.lags[-1] for each in phases if each.lags))
        return _Axis(phases, first, extra, dilation // math.gcd(dilation, stride))


def expand_transposed_convolutions(graph: Graph) -> None:
    for node in graph.live_nodes():
        if isinstance(node.op, TransposedConvolution) and _is_expandable(node.op, node):
            axes = [_Axis.of(node.op.window, axis) for axis in range(len(node.op.window.size))]
            if math.prod(len(axis.phases) for axis in axes) <= _MOST_CONVOLUTIONS:
                with graph.adding_for(*node.origins):
                    _Expansion(graph, node.op, node, axes).replace()


def _is_expandable(op: TransposedConvolution, node: Node) -> bool:
    window = op.window
    # That of `_Expansion`'s joined results.
    rank = 2 * len(window.size) + (3 if op.groups > 1 else 2)
    return (
        all(tensor.value is not None and tensor.value.size for tensor in node.inputs[1:])
        and all(isinstance(width, int) for widths in window.padding for width in widths)
        and all(before >= 0 for before, _ in window.padding)
        and rank <= limits.RANK
        and max(window.strides) <= _LARGEST_STRIDE
        and 0 not in node.output.shape
    )


class _Expansion:
    """Expands one node. The joined results have the axes [batch, *blocks, group, *phases, channel].

    `channel` counts within a group. The `group` axis is left out if there is only one group.
    """

    def __init__(self, graph: Graph, op: TransposedConvolution, node: Node, axes: Sequence[_Axis]) -> None:
        self.graph, self.op, self.node, self.axes = graph, op, node, axes
        batch, *extent, _ = node.inputs[0].shape
        blocks = (as_dim(size + axis.extra - axis.first) for size, axis in zip(extent, axes))
        self.pixels: tuple[Dim, ...] = (batch, *blocks)
        self.group_axis = (op.groups,) if op.groups > 1 else ()
        self.channels = int(node.output.shape[-1])
        # Elementwise work that follows moves before the depth-to-space, where it fuses with the convolutions.
        self.epilogue = channelwise_users(graph, node.output)

    def replace(self) -> None:
        graph, window, count = self.graph, self.op.window, len(self.axes)
        whole = self._concatenated(())
        first_phase = 1 + count + len(self.group_axis)
        spatial = (axis for at in range(count) for axis in (1 + at, first_phase + at))
        moved = transpose(graph, whole, (0, *spatial, *range(1 + count, first_phase), whole.rank - 1))
        extent = (blocks * stride for blocks, stride in zip(self.pixels[1:], window.strides))
        result = reshape(graph, moved, (self.pixels[0], *extent, self.channels))
        old = (self.epilogue or [self.node])[-1].output
        if result.shape != old.shape:
            axes = zip(self.axes, window.strides, window.padding)
            starts = (before - axis.first * stride for axis, stride, (before, _) in axes)
            result = graph.add(Slice((0, *starts, 0), old.shape, (1,) * old.rank), result)
        graph.replace(old, result)

    def _concatenated(self, chosen: tuple[_Phases, ...]) -> Tensor:
        """The results for these phases of the first axes, and all the phases of the others."""
        if len(chosen) == len(self.axes):
            phases = (len(each.taps) for each in chosen)
            shape = (*self.pixels, *self.group_axis, *phases, self.channels // self.op.groups)
            return reshape(self.graph, self._convolution(chosen), shape)
        parts = [self._concatenated((*chosen, each)) for each in self.axes[len(chosen)].phases]
        axis = len(self.pixels) + len(self.group_axis) + len(chosen)
        return parts[0] if len(parts) == 1 else self.graph.add(Concat(axis), *parts)

    def _convolution(self, chosen: tuple[_Phases, ...]) -> Tensor:
        """One convolution and its epilogue. Its channels are [group, *phases, channel of the group]."""
        graph, op = self.graph, self.op
        source, weights, *bias = self.node.inputs
        phases = math.prod(len(each.taps) for each in chosen)

        def for_each_phase(values: Any) -> np.ndarray:
            values = np.reshape(values, -1)
            return values if values.size == 1 else values.reshape(op.groups, 1, -1).repeat(phases, 1).ravel()

        biases = [graph.constant(np.resize(for_each_phase(t.value), self.channels * phases)) for t in bias]
        if all(each.lags for each in chosen):
            window = Window(
                size=tuple(len(each.lags) for each in chosen),
                strides=(1,) * len(chosen),
                dilations=tuple(axis.dilation for axis in self.axes),
                padding=tuple(
                    (each.lags[0] - axis.first, axis.extra - each.lags[-1])
                    for each, axis in zip(chosen, self.axes)
                ),
            )
            zero_points = tuple(for_each_phase(op.weight_zero_points).tolist())
            layer = Convolution(window, op.groups, op.input_zero_point, zero_points)
            result = graph.add(layer, source, graph.constant(self._weights(weights, chosen)), *biases)
        else:
            # No tap reaches these phases, as the stride is longer than the window or the window has gaps.
            value = graph.constant(biases[0].value if biases else 0, self.node.output.dtype)
            result = graph.add(Broadcast((*self.pixels, self.channels * phases)), value)
        for user in self.epilogue:
            constants = user.inputs[1:]
            if not isinstance(user.op, Lookup):
                constants = [graph.constant(for_each_phase(tensor.value)) for tensor in constants]
            with graph.adding_for(*user.origins):
                result = graph.add(user.op, result, *constants)
        return result

    def _weights(self, weights: Tensor, chosen: tuple[_Phases, ...]) -> np.ndarray:
        """The taps of these phases, as [group * phase * channel of the group, *lags, input channel]."""
        grouped: Any = np.asarray(weights.value).reshape(self.op.groups, -1, *map(int, weights.shape[1:]))
        phases = list(itertools.product(*(each.taps for each in chosen)))
        shape = (*(len(each.lags) for each in chosen), grouped.shape[-1])
        result: Any = np.empty((len(grouped), len(phases), grouped.shape[1], *shape), grouped.dtype)
        for phase, taps in enumerate(phases):
            for place, tap in zip(np.ndindex(shape[:-1]), itertools.product(*taps)):
                result[:, phase, :, *place] = grouped[:, :, *tap]
        return result.reshape(-1, *shape)

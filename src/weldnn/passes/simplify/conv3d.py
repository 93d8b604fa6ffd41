"""Rewrites a 3-D convolution as a sum of 2-D ones, which have tuned schedules.

There is one for each tap of the window's depth. It takes the planes under that tap as a batch of images:

    conv3d(x[N, D, H, W, C], w)   ->   conv2d(x[:, 0:-1], w[:, 0]) + conv2d(x[:, 1:], w[:, 1])     # depth 2
"""

from __future__ import annotations

import functools
from dataclasses import replace

from weldnn.graph import Graph, Node, Tensor
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import apply
from weldnn.ops.movement import Pad, reshape, slice_axis
from weldnn.ops.window import Window
from weldnn.passes.rewriting import rewrite, rule
from weldnn.passes.simplify.epilogues import before_reshape
from weldnn.passes.simplify.identities import merge_reshapes

# Each tap becomes a kernel of its own, so a deeper window stays on the generic schedule.
_MOST_TAPS = 16


def split_3d_convolutions(graph: Graph) -> None:
    rewrite(graph, _split_depth, merge_reshapes, before_reshape)


@rule(Convolution)
def _split_depth(graph: Graph, op: Convolution, node: Node) -> Tensor | None:
    source, weights, *bias = node.inputs
    window = op.window
    if type(op) is not Convolution or len(window.size) != 3 or window.size[0] > _MOST_TAPS:
        return None
    # Partial sums would be rounded to a 16-bit type.
    if weights.value is None or node.output.dtype.size < 4 or 0 in source.shape:
        return None
    if window.padding[0] != (0, 0):
        widths = ((0, 0), window.padding[0], (0, 0), (0, 0), (0, 0))
        source = graph.add(Pad(widths), source, graph.constant(op.input_zero_point, source.dtype))
    flat = Window(window.size[1:], window.strides[1:], window.dilations[1:], window.padding[1:])
    plane = replace(op, window=flat)
    batch, depth = node.output.shape[:2]
    terms = []
    for tap in range(window.size[0]):
        planes = slice_axis(graph, source, 1, tap * window.dilations[0], depth, window.strides[0])
        images = reshape(graph, planes, (batch * depth, *source.shape[2:]))
        own_bias = bias if tap == 0 else []
        terms.append(graph.add(plane, images, graph.constant(weights.value[:, tap]), *own_bias))
    return reshape(graph, functools.reduce(functools.partial(apply, graph, "add"), terms), node.output.shape)

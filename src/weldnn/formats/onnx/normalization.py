"""Normalisation."""

from __future__ import annotations

from weldnn.expr import FLOAT32, float_type
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.formats.onnx.standard import TensorProto
from weldnn.graph import Tensor, require
from weldnn.ops import normalization
from weldnn.ops.movement import Broadcast
from weldnn.ops.reduction import Reduce


def _epsilon(node: OnnxNode) -> float:
    return node.number("epsilon", 1e-5)


def _moments(node: OnnxNode, source: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    source = node.widened(source)
    mean = node.add(Reduce("mean", axes), source)
    return mean, node.add(Reduce("mean", axes), node.apply("squared_difference", source, mean))


@converts("BatchNormalization")
def batch_norm(node: OnnxNode) -> list[Tensor]:
    source, scale, bias, *statistics = (node[position] for position in range(5))
    if not node.flag("spatial", True) or source.rank == 1:
        # Each position then has statistics of its own, and not only each channel.
        source = node.reshape(source, (*source.shape[:1], -1))
        scale, bias, *statistics = (node.reshape(vector, (-1,)) for vector in (scale, bias, *statistics))
    running = []
    # Until opset 14, a node trains if it has outputs for the statistics.
    if node.flag("training_mode") if node.opset >= 14 else any(node.outputs[1:]):
        momentum, stored = node.number("momentum", 0.9), statistics
        real = float_type(source.dtype, scale.dtype, stored[0].dtype)
        moments = _moments(node, node.cast(source, real), (0, *range(2, source.rank)))
        statistics = [node.reshape(moment, (-1,)) for moment in moments]
        for old, new in zip(stored, statistics):
            share = node.apply("multiply", new, 1 - momentum)
            running.append(
                node.cast(node.apply("multiply_add", node.cast(old, real), momentum, share), old.dtype)
            )
    mean, variance = statistics
    result = normalization.batch_norm(node.graph, source, scale, bias, mean, variance, _epsilon(node), 1)
    return [node.reshape(result, node[0].shape), *running]


@converts("InstanceNormalization")
def instance_norm(node: OnnxNode) -> Tensor:
    return normalization.instance_norm(node.graph, node[0], node[1], node[2], _epsilon(node), 1)


@converts("GroupNormalization")
def group_norm(node: OnnxNode) -> Tensor:
    node.check_stash_type()
    source, groups, vectors = node[0], node.integer("num_groups"), [node[1], node[2]]
    if node.opset < 21 and groups > 0 and source.rank > 1 and vectors[0].shape == (groups,):
        # Until then there is one scale and one bias for each group.
        spread = Broadcast((groups, source.shape[1] // groups))
        vectors = [
            node.reshape(node.add(spread, node.reshape(vector, (groups, 1))), (-1,)) for vector in vectors
        ]
    return normalization.group_norm(node.graph, source, vectors[0], vectors[1], _epsilon(node), 1, groups)


@converts("LayerNormalization")
def layer_norm(node: OnnxNode) -> list[Tensor]:
    node.check_stash_type()
    source, axes = node[0], tuple(range(node.axis(-1), node[0].rank))
    result = normalization.layer_norm(node.graph, source, node[1], node.optional(2), _epsilon(node), axes)
    # The statistics have the stash type.
    if not (node.has_output(1) or node.has_output(2)) or node.integer("stash_type", 1) != TensorProto.FLOAT:
        return [result]
    return [result, *norm_statistics(node, source, axes, _epsilon(node))]


def norm_statistics(
    node: OnnxNode, source: Tensor, axes: tuple[int, ...], epsilon: float, centres: bool = True
) -> list[Tensor]:
    """The mean that a norm takes off, and the inverse of the deviation that it divides by."""
    if centres:
        mean, variance = _moments(node, source, axes)
    else:
        variance = node.add(Reduce("mean", axes), node.apply("square", node.widened(source)))
        mean = node.add(Broadcast(variance.shape), node.graph.constant(0, FLOAT32))
    inverse_deviation = node.apply("rsqrt", node.apply("add", variance, epsilon))
    return [node.cast(mean, FLOAT32), node.cast(inverse_deviation, FLOAT32)]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(node: OnnxNode) -> Tensor:
    node.check_stash_type()
    source = node.cast(node[0], float_type(node[0].dtype, node[1].dtype))
    axes = tuple(range(node.axis(-1), source.rank))
    result = normalization.layer_norm(node.graph, source, node[1], None, _epsilon(node), axes, centre=False)
    return node.cast(result, node[1].dtype)


@converts("LpNormalization")
def lp_norm(node: OnnxNode) -> Tensor:
    return normalization.lp_norm(node.graph, node[0], (node.axis(-1),), node.integer("p", 2))


@converts("LRN")
def local_response_norm(node: OnnxNode) -> Tensor:
    size = node.integer("size")
    require(size > 0, f"size is {size}, wanted a positive number")
    parameters = node.number("bias", 1.0), node.number("alpha", 1e-4) / size, node.number("beta", 0.75)
    return node.add(normalization.LocalResponseNorm(1, (size - 1) // 2, size // 2, *parameters), node[0])

"""Multiplications and additions by constants: they merge, fold into weights, or become one `multiply_add`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.expr import FLOAT32
from weldnn.graph import Graph, Node, Operator, Pattern, Tensor
from weldnn.ops.convolution import Convolution, TransposedConvolution
from weldnn.ops.elementwise import FUNCTIONS, Cast, Elementwise, apply
from weldnn.ops.fixed_point import QuantizeByThresholds
from weldnn.ops.matmul import MatMul
from weldnn.ops.quantization import Quantize
from weldnn.passes.rewriting import (
    arguments,
    compact,
    is_per_channel,
    is_private,
    operands,
    rewrite,
    rule,
)

# An offset is multiplied out only up to this size, past which the sum would cancel too many bits.
_LARGEST_OFFSET = 256.0
_STEP_FUNCTIONS = ("floor", "ceil", "round", "sign", "floor_divide", "floor_modulo", "truncating_modulo")


@dataclass(frozen=True)
class Affine:
    """source * scale + offset, with float64 constants."""

    source: Tensor
    scale: np.ndarray
    offset: np.ndarray

    @staticmethod
    def of(tensor: Tensor) -> Affine | None:
        if not isinstance(tensor.op, Elementwise) or not tensor.dtype.is_float:
            return None
        inputs, function = operands(tensor), tensor.op.function
        data = [position for position, each in enumerate(inputs) if each.value is None]
        if len(data) != 1 or inputs[data[0]].shape != tensor.shape or 0 in tensor.shape:
            return None
        values = (compact(each.value).astype(np.float64) for each in inputs if each.value is not None)
        terms: tuple[Any, Any]
        match function, data[0]:
            case "add", _:
                terms = 1, next(values)
            case "subtract", position:
                terms = (-1, next(values)) if position else (1, -next(values))
            case "multiply", _:
                terms = next(values), 0
            case "divide", 0:
                terms = 1 / next(values), 0
            case "negative", _:
                terms = -1, 0
            case "multiply_add", 0 | 1:
                terms = next(values), next(values)
            case _:
                return None
        affine = Affine(inputs[data[0]], *(np.asarray(term, np.float64) for term in terms))
        return affine if _fits(affine.scale, affine.offset) else None

    @property
    def has_small_offset(self) -> bool:
        return bool(
            np.all(abs(self.offset) <= _LARGEST_OFFSET * abs(self.scale)) or np.all(abs(self.offset) <= 1)
        )

    @property
    def is_per_channel(self) -> bool:
        return is_per_channel(self.scale) and is_per_channel(self.offset)

    def build(self, graph: Graph) -> Tensor:
        scale, offset = (np.asarray(array, np.float32) for array in (self.scale, self.offset))
        if np.all(scale == 1):
            return apply(graph, "add", self.source, graph.constant(offset)) if offset.any() else self.source
        if not offset.any():
            return apply(graph, "multiply", self.source, graph.constant(scale))
        return apply(graph, "multiply_add", self.source, graph.constant(scale), graph.constant(offset))


def _fits(*arrays: Any) -> bool:
    """Whether float32 holds these as normal numbers or zeros."""
    sizes = map(np.abs, arrays)
    return all(
        np.all((size == 0) | ((size > 2.0**-126) & (size <= np.finfo(np.float32).max))) for size in sizes
    )


def fold_affine(graph: Graph) -> None:
    rewrite(graph, _merge.given(exact=_exact_tensors(graph)), _fold_before)
    rewrite(graph, _contract.given(exact=_exact_tensors(graph)))


def _exact_tensors(graph: Graph) -> set[Tensor]:
    """The floats that lead to a rounding or a comparison, where the last bit can be worth a whole step."""
    exact: set[Tensor] = set()
    for node in reversed(graph.nodes()):
        op = node.op
        if isinstance(op, Elementwise):
            has_steps = op.function in _STEP_FUNCTIONS or FUNCTIONS[op.function].is_test
        elif isinstance(op, Quantize):
            has_steps = node.inputs[1].value is not None
        else:
            has_steps = isinstance(op, Cast | QuantizeByThresholds) and not op.dtype.is_float
        is_local = isinstance(op, Operator) and op.pattern is not Pattern.REDUCTION
        if has_steps or (is_local and node.output in exact):
            exact.update(tensor for tensor in node.inputs if tensor.dtype.is_float)
    return exact


def _has_weights(tensor: Tensor) -> bool:
    """Whether a tensor comes from a float layer with constant weights."""
    is_layer = isinstance(tensor.op, Convolution | MatMul) and tensor.dtype is FLOAT32
    return is_layer and all(each.value is not None and each.value.size for each in operands(tensor)[1:])


@rule(Elementwise)
def _merge(graph: Graph, op: Elementwise, node: Node, exact: set[Tensor]) -> Tensor | None:
    outer = Affine.of(node.output) if node.output.dtype is FLOAT32 else None
    if outer is None or not is_private(graph, outer.source):
        return None
    if outer.is_per_channel and _has_weights(outer.source):
        return _fold_after(graph, outer)
    if node.output in exact:
        return None
    if (inner := Affine.of(outer.source)) and inner.has_small_offset:
        merged = Affine(inner.source, inner.scale * outer.scale, inner.offset * outer.scale + outer.offset)
        is_small = max(merged.scale.size, merged.offset.size) <= max(
            array.size for array in (inner.scale, inner.offset, outer.scale, outer.offset)
        )
        return merged.build(graph) if is_small and _fits(merged.scale, merged.offset) else None
    return None


def _fold_after(graph: Graph, affine: Affine) -> Tensor | None:
    layer = affine.source
    source, weights, *bias = operands(layer)
    scale = affine.scale.astype(np.float32)
    total = affine.offset + (bias[0].value * affine.scale if bias else 0)
    offset = np.broadcast_to(total, int(layer.shape[-1]))
    if np.any(scale != 1):
        spread = scale if isinstance(layer.op, MatMul) else scale.reshape((-1,) + (1,) * (weights.rank - 1))
        scaled = np.asarray(weights.value) * spread
        if not np.isfinite(scaled).all():
            return None
        weights = graph.constant(scaled, FLOAT32)
    offsets = [graph.constant(offset, FLOAT32)] if bias or offset.any() else []
    return graph.add(layer.op, source, weights, *offsets)


@rule(Convolution, MatMul)
def _fold_before(graph: Graph, op: Convolution | MatMul, node: Node) -> Tensor | None:
    source, weights, *bias = node.inputs
    affine = Affine.of(source) if _has_weights(node.output) and is_private(graph, source) else None
    if affine is None or not affine.is_per_channel or not affine.has_small_offset:
        return None
    values: Any = weights.value
    depth = values.shape[-2] if isinstance(op, MatMul) else values.shape[-1] * op.groups
    scale, offset = (np.broadcast_to(array, depth) for array in (affine.scale, affine.offset))
    if isinstance(op, MatMul):
        if weights.rank != 2:
            return None
        scaled, added = values * scale[:, None].astype(np.float32), offset.astype(np.float32) @ values
    else:
        # Padding would have to read as the offset.
        is_padded = isinstance(op, TransposedConvolution) or op.window.is_padded
        if is_padded and offset.any():
            return None
        grouped = values.reshape(op.groups, len(values) // op.groups, -1, values.shape[-1])
        scaled = (grouped * scale.astype(np.float32).reshape(op.groups, 1, 1, -1)).reshape(values.shape)
        added = np.einsum("gotc,gc->go", grouped, offset.reshape(op.groups, -1)).reshape(-1)
    total = added + (bias[0].value if bias else 0)
    if not np.isfinite(scaled).all() or not np.isfinite(total).all():
        return None
    offsets = [graph.constant(total, FLOAT32)] if bias or total.any() else []
    return graph.add(op, affine.source, graph.constant(scaled, FLOAT32), *offsets)


@rule(Elementwise)
def _contract(graph: Graph, op: Elementwise, node: Node, exact: set[Tensor]) -> Tensor | None:
    if node.output.dtype is not FLOAT32 or node.output in exact:
        return None
    if op.function == "divide" and (affine := Affine.of(node.output)):
        return affine.build(graph)
    if op.function == "add":
        for product, addend in (node.inputs, node.inputs[::-1]):
            if (factors := arguments(product, "multiply")) and is_private(graph, product):
                return apply(graph, "multiply_add", *factors, addend)
    return None

"""Einstein sums, as transposes, reductions and matmuls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeAlias

from weldnn.expr import Dim, element_count
from weldnn.formats.onnx.matmul import multiply_matrices
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, broadcast_shapes, require, same_size
from weldnn.ops.broadcasting import expand, fitted_shapes
from weldnn.ops.movement import drop_axes, slice_axis
from weldnn.ops.reduction import Reduce

# A tensor with a label for each axis: a letter, or a number for the axes that "..." stands for.
_Term: TypeAlias = tuple[Tensor, list[str]]
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(subscripts: str, rank: int | None, widest: int = 0) -> list[str]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    require(match is not None, f"the subscripts {subscripts!r} are malformed")
    assert match
    front, dots, back = match.groups()
    count = (widest if rank is None else rank - len(front + back)) if dots else 0
    labels = [*front, *(str(place) for place in range(count, 0, -1)), *back]
    require(rank in (None, len(labels)), f"the subscripts {subscripts!r} do not fit rank {rank}")
    return labels


def _arranged(node: OnnxNode, term: _Term, *groups: Sequence[str]) -> Tensor:
    """The axes in the order of the groups, with each group as one axis."""
    tensor, labels = term
    sizes = dict(zip(labels, tensor.shape))
    tensor = node.transpose(tensor, [labels.index(label) for group in groups for label in group])
    return node.reshape(tensor, [element_count(tuple(sizes[label] for label in group)) for group in groups])


def _reduced(node: OnnxNode, term: _Term, needed: set[str]) -> _Term:
    """Take the diagonal of each repeated label, and sum over the labels that nothing else needs."""
    tensor, labels = term
    for label in labels:
        while labels.count(label) > 1:
            first = labels.index(label)
            pair = first, labels.index(label, first + 1)
            message = f"the axes labelled {label} differ in size"
            size = same_size(tensor.shape[first], tensor.shape[pair[1]], message)
            others = [axis for axis in range(tensor.rank) if axis not in pair]
            tensor = node.transpose(tensor, [*others, *pair])
            tensor = node.reshape(tensor, (*tensor.shape[:-2], size * size))
            tensor = slice_axis(node.graph, tensor, -1, 0, size, int(size) + 1)
            labels = [*(labels[axis] for axis in others), label]
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    if axes:
        tensor = drop_axes(node.graph, node.add(Reduce("sum", axes), tensor), axes)
    return tensor, [label for label in labels if label in needed]


def _contracted(node: OnnxNode, left: _Term, right: _Term, needed: set[str]) -> _Term:
    left, right = _reduced(node, left, needed | set(right[1])), _reduced(node, right, needed | set(left[1]))
    sizes: dict[str, Dim] = {}
    for tensor, labels in (left, right):
        for label, size in zip(labels, tensor.shape):
            (sizes[label],) = broadcast_shapes(*fitted_shapes(node.graph, [(sizes.get(label, 1),), (size,)]))
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))

    def matrices(term: _Term, *groups: Sequence[str]) -> Tensor:
        tensor, labels = term
        shape = tuple(sizes[label] if label in inner else size for label, size in zip(labels, tensor.shape))
        tensor = tensor if shape == tensor.shape else expand(node.graph, tensor, shape)
        return _arranged(node, (tensor, labels), *([label] for label in batch), *groups)

    operands = matrices(left, rows, inner), matrices(right, inner, columns)
    product = multiply_matrices(node, *operands) if inner else node.apply("multiply", *operands)
    labels = batch + rows + columns
    return node.reshape(product, [sizes[label] for label in labels]), labels


@converts("Einsum")
def einsum(node: OnnxNode) -> Tensor:
    equation = node.text("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    require(given.count(",") + 1 == len(node.inputs), f"{equation!r} does not fit {len(node.inputs)} inputs")
    # With more than one matmul, the results between them must not be rounded to 16 bits.
    tensors = [node.widened(tensor) for tensor in node.inputs] if len(node.inputs) > 2 else node.inputs
    terms = [(tensor, _labels(part, tensor.rank)) for tensor, part in zip(tensors, given.split(","))]
    every = [label for _, labels in terms for label in labels]
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label in set(every) if label.isalpha() and every.count(label) == 1)
        )
    result = _labels(wanted, None, max((int(label) for label in every if label.isdigit()), default=0))
    require(len(set(result) & set(every)) == len(result), f"the result of {equation!r} has labels of its own")
    term = terms[0]
    for position in range(1, len(terms)):
        later = {label for _, labels in terms[position + 1 :] for label in labels}
        term = _contracted(node, term, terms[position], later.union(result))
    arranged = _arranged(node, _reduced(node, term, set(result)), *([label] for label in result))
    return node.cast(arranged, node[0].dtype)

"""Matrix products and Einstein sums."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from weldnn.expr import INT64, UINT32, Dim, element_count
from weldnn.formats.onnx.node import Node, converts
from weldnn.graph import Tensor, broadcast_shapes, require, same_shape, same_size
from weldnn.ops.matmul import MatMul, ScaledIntegerSum
from weldnn.ops.movement import Broadcast, drop_axes, slice_axis
from weldnn.ops.reduction import Reduce

# A tensor with a label for each axis: a letter, or a number for the axes that "..." stands for.
_Term: TypeAlias = tuple[Tensor, list[str]]
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def as_matrices(
    node: Node, left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """NumPy's rule: a vector is a row on the left and a column on the right, and loses that axis again."""
    rows = node.reshape(left, (1, *left.shape)) if left.rank == 1 else left
    product = multiply(rows, node.reshape(right, (*right.shape, 1)) if right.rank == 1 else right)
    *batch, height, width = product.shape
    return node.reshape(product, [*batch, *[height][: left.rank - 1], *[width][: right.rank - 1]])


def matrix_product(node: Node, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype is right.dtype, f"cannot multiply {left.type} by {right.type}")
    return node.cast(as_matrices(node, left, right, lambda *pair: node.add(MatMul(), *pair)), left.dtype)


@converts("MatMul")
def matmul(node: Node) -> Tensor:
    return matrix_product(node, node[0], node[1])


def transposed_if(node: Node, flag: str, matrices: Tensor) -> Tensor:
    last = matrices.rank - 1
    return (
        node.transpose(matrices, (*range(last - 1), last, last - 1))
        if node.integer(flag, 0) and last > 0
        else matrices
    )


def scaled_product(
    node: Node, left: Tensor, right: Tensor, alpha: float, addend: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    """alpha * left @ right + beta * addend, rounded to the type of `left` only once."""
    dtype = left.dtype
    if alpha == 1 and addend is None:
        return matrix_product(node, left, right)
    for operand in filter(None, (right, addend)):
        require(operand.dtype is dtype, f"cannot combine {left.type} and {operand.type}")
    factors: list[float] = [alpha, beta]
    is_fractional = False
    if dtype.is_integer:
        is_fractional = not all(factor.is_integer() and abs(factor) < 2**31 for factor in factors)
        factors = factors if is_fractional else [int(factor) for factor in factors]
    # A factor below 1 may bring back into range a product that the operands' type cannot hold.
    wide = INT64 if is_fractional else dtype.computed
    terms = [matrix_product(node, node.cast(left, wide), node.cast(right, wide))]
    if addend:
        message = f"the addend {addend.type} does not fit {terms[0].type}"
        same_shape(broadcast_shapes(terms[0].shape, addend.shape), terms[0].shape, message)
        terms.append(node.cast(addend, wide))
    if is_fractional:
        return node.cast(node.add(ScaledIntegerSum(tuple(factors[: len(terms)])), *terms), dtype)
    terms = [
        term if factor == 1 else node.apply("multiply", term, factor) for term, factor in zip(terms, factors)
    ]
    return node.cast(node.apply("add", *terms) if addend else terms[0], dtype)


def general_product(node: Node, left: Tensor, right: Tensor, addend: Tensor | None, beta: float) -> Tensor:
    require(left.rank > 0 and right.rank == 2, f"cannot multiply {left.type} by {right.type}")
    left, right = transposed_if(node, "transA", left), transposed_if(node, "transB", right)
    alpha, width = node.number("alpha", 1.0), right.shape[1]
    if addend is None or beta == 0:
        return scaled_product(node, left, right, alpha)
    # A sum of unsigned integers is signed, so it takes no bias of their type.
    if alpha == beta == 1 and addend.shape in ((width,), (1, width)) and left.dtype is not UINT32:
        bias = node.reshape(addend, (width,))
        return as_matrices(node, left, right, lambda *pair: node.add(MatMul(), *pair, bias))
    return scaled_product(node, left, right, alpha, addend, beta)


@converts("Gemm")
def gemm(node: Node) -> Tensor:
    return general_product(node, node[0], node[1], node.optional(2), node.number("beta", 1.0))


def _labels(subscripts: str, rank: int | None, widest: int = 0) -> list[str]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    require(match is not None, f"the subscripts {subscripts!r} are malformed")
    assert match
    front, dots, back = match.groups()
    count = (widest if rank is None else rank - len(front + back)) if dots else 0
    labels = [*front, *(str(place) for place in range(count, 0, -1)), *back]
    require(rank in (None, len(labels)), f"the subscripts {subscripts!r} do not fit rank {rank}")
    return labels


def _arranged(node: Node, term: _Term, *groups: Sequence[str]) -> Tensor:
    """The axes in the order of the groups, with each group as one axis."""
    tensor, labels = term
    sizes = dict(zip(labels, tensor.shape))
    tensor = node.transpose(tensor, [labels.index(label) for group in groups for label in group])
    return node.reshape(tensor, [element_count(tuple(sizes[label] for label in group)) for group in groups])


def _reduced(node: Node, term: _Term, needed: set[str]) -> _Term:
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


def _contracted(node: Node, left: _Term, right: _Term, needed: set[str]) -> _Term:
    left, right = _reduced(node, left, needed | set(right[1])), _reduced(node, right, needed | set(left[1]))
    sizes: dict[str, Dim] = {}
    for tensor, labels in (left, right):
        for label, size in zip(labels, tensor.shape):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))

    def matrices(term: _Term, *groups: Sequence[str]) -> Tensor:
        tensor, labels = term
        shape = tuple(sizes[label] if label in inner else size for label, size in zip(labels, tensor.shape))
        tensor = tensor if shape == tensor.shape else node.add(Broadcast(shape), tensor)
        return _arranged(node, (tensor, labels), *([label] for label in batch), *groups)

    operands = matrices(left, rows, inner), matrices(right, inner, columns)
    product = matrix_product(node, *operands) if inner else node.apply("multiply", *operands)
    labels = batch + rows + columns
    return node.reshape(product, [sizes[label] for label in labels]), labels


@converts("Einsum")
def einsum(node: Node) -> Tensor:
    equation = node.text("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    require(given.count(",") + 1 == len(node.inputs), f"{equation!r} does not fit {len(node.inputs)} inputs")
    # With more than one product, the results between them must not be rounded to 16 bits.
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

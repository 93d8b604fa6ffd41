"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Callable

from weldnn.expr import UINT32, UINT64, integer_type
from weldnn.formats.onnx.node import OnnxNode, converts
from weldnn.graph import Tensor, broadcast_shapes, require, same_shape
from weldnn.ops.broadcasting import fitted
from weldnn.ops.matmul import MatMul, ScaledIntegerSum


def as_matrices(
    node: OnnxNode, left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """NumPy's rule: a vector is a row on the left and a column on the right, and loses that axis again."""
    rows = node.reshape(left, (1, *left.shape)) if left.rank == 1 else left
    product = multiply(rows, node.reshape(right, (*right.shape, 1)) if right.rank == 1 else right)
    *batch, height, width = product.shape
    return node.reshape(product, [*batch, *[height][: left.rank - 1], *[width][: right.rank - 1]])


def multiply_matrices(node: OnnxNode, left: Tensor, right: Tensor) -> Tensor:
    require(left.dtype is right.dtype, f"cannot multiply {left.type} by {right.type}")
    return node.cast(as_matrices(node, left, right, lambda *pair: node.add(MatMul(), *pair)), left.dtype)


@converts("MatMul")
def matmul(node: OnnxNode) -> Tensor:
    return multiply_matrices(node, node[0], node[1])


def transposed_if(node: OnnxNode, flag: str, matrices: Tensor) -> Tensor:
    last = matrices.rank - 1
    is_transposed = node.integer(flag, 0) and last > 0
    return node.transpose(matrices, (*range(last - 1), last, last - 1)) if is_transposed else matrices


def scaled_matmul(
    node: OnnxNode, left: Tensor, right: Tensor, alpha: float, addend: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    """alpha * left @ right + beta * addend, rounded to the type of `left` only once."""
    dtype = left.dtype
    if alpha == 1 and addend is None:
        return multiply_matrices(node, left, right)
    for operand in filter(None, (right, addend)):
        require(operand.dtype is dtype, f"cannot combine {left.type} and {operand.type}")
    factors: list[float] = [alpha, beta]
    is_fractional = False
    if dtype.is_integer:
        is_fractional = not all(factor.is_integer() and abs(factor) < 2**31 for factor in factors)
        factors = factors if is_fractional else [int(factor) for factor in factors]
    # A factor below 1 may bring back into range a product that the operands' type cannot hold.
    wide = integer_type(dtype) if is_fractional else dtype.computed
    terms = [multiply_matrices(node, node.cast(left, wide), node.cast(right, wide))]
    if addend:
        message = f"the addend {addend.type} does not fit {terms[0].type}"
        addend = fitted(node.graph, [terms[0], addend])[1]
        same_shape(broadcast_shapes(terms[0].shape, addend.shape), terms[0].shape, message)
        terms.append(node.cast(addend, wide))
    if is_fractional:
        return node.cast(node.add(ScaledIntegerSum(tuple(factors[: len(terms)])), *terms), dtype)
    terms = [
        term if factor == 1 else node.apply("multiply", term, factor) for term, factor in zip(terms, factors)
    ]
    return node.cast(node.apply("add", *terms) if addend else terms[0], dtype)


def general_matmul(node: OnnxNode, left: Tensor, right: Tensor, addend: Tensor | None, beta: float) -> Tensor:
    """What Gemm computes."""
    require(left.rank > 0 and right.rank == 2, f"cannot multiply {left.type} by {right.type}")
    left, right = transposed_if(node, "transA", left), transposed_if(node, "transB", right)
    alpha, width = node.number("alpha", 1.0), right.shape[1]
    if addend is None or beta == 0:
        return scaled_matmul(node, left, right, alpha)
    # `MatMul`'s accumulator is signed, so it cannot take an unsigned bias.
    if alpha == beta == 1 and addend.shape in ((width,), (1, width)) and left.dtype not in (UINT32, UINT64):
        bias = node.reshape(addend, (width,))
        return as_matrices(node, left, right, lambda *pair: node.add(MatMul(), *pair, bias))
    return scaled_matmul(node, left, right, alpha, addend, beta)


@converts("Gemm")
def gemm(node: OnnxNode) -> Tensor:
    return general_matmul(node, node[0], node[1], node.optional(2), node.number("beta", 1.0))


@converts("Det")
def determinant(node: OnnxNode) -> Tensor:
    from weldnn.ops.determinant import Determinant

    return node.cast(node.add(Determinant(), node.widened(node[0])), node[0].dtype)

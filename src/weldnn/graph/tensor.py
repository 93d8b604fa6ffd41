"""Tensors, their types and the nodes between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn import limits
from weldnn.errors import NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import Dim, DType, as_dim, element_count, is_dimension
from weldnn.graph.shapes import Shape, require

if TYPE_CHECKING:
    from weldnn.graph.operator import BaseOperator


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        shape = tuple(map(as_dim, self.shape))
        object.__setattr__(self, "shape", shape)
        if len(shape) > limits.RANK:
            raise UnsupportedModelError(f"a tensor has rank {len(shape)}; the limit is {limits.RANK}")
        volume = 1
        for size in shape:
            if isinstance(size, int):
                volume *= max(size, 1)
            elif not is_dimension(size):
                raise NeedsStaticShapes(f"size {size} is not integer arithmetic on free dimensions", size)
            # Formatting the message is slow, so it is done only for a size that may be negative.
            if (size if isinstance(size, int) else size.low) < 0:
                require(size >= 0, f"shape {list(shape)} has a negative size")
        if volume > limits.TENSOR_ELEMENTS:
            raise UnsupportedModelError(
                f"a tensor has shape {list(shape)}; the limit is {limits.TENSOR_ELEMENTS} elements"
            )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return element_count(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a graph: an input, a constant (it has a `value`) or the result of its `producer`."""

    type: TensorType
    name: str = ""
    value: np.ndarray | None = None
    producer: Node | None = None
    # A node is listed once for each time it takes this tensor.
    consumers: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def op(self) -> Any:
        """The operator that produces this tensor, if one does."""
        return self.producer.op if self.producer else None

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.type})"


@dataclass(eq=False, repr=False)
class Node:
    op: BaseOperator
    inputs: list[Tensor]
    outputs: list[Tensor]
    # The names of the file's nodes that this one stands for.
    origins: tuple[str, ...] = ()

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.origins})"

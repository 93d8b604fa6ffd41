"""What the builder's methods take and give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from weldnn.errors import InvalidModelError
from weldnn.graph import Shape, Tensor
from weldnn.interface import QuantizationInfo

if TYPE_CHECKING:
    from weldnn.builder.network import Network

Data: TypeAlias = "Value | ArrayLike"


@dataclass(frozen=True)
class Quantization:
    """real = (stored - zero_point) * scale: one scale for the tensor, or one for each position on `axis`."""

    scale: float | Sequence[float] | np.ndarray
    zero_point: int | Sequence[int] | np.ndarray = 0
    axis: int = 0

    def normalized(self) -> QuantizationInfo:
        scales, zero_points = np.ravel(self.scale), np.ravel(self.zero_point)
        valid = scales.dtype.kind in "iuf" and zero_points.dtype.kind in "iu" and isinstance(self.axis, int)
        if not valid:
            wanted = "a number as scale and integers as zero point and axis"
            raise InvalidModelError(f"got {self}, wanted {wanted}")
        if zero_points.size == 1:
            zero_points = zero_points.repeat(scales.size)
        axis = self.axis if scales.size > 1 else 0
        return QuantizationInfo(tuple(scales.astype(np.float32).tolist()), tuple(zero_points.tolist()), axis)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor in a `Network`. `+`, `-`, `*`, `/` and `@` add the layer of that name."""

    network: Network
    tensor: Tensor
    quantization: QuantizationInfo | None = None

    # Makes an array on the left defer to our reflected operators.
    __array_ufunc__ = None

    @property
    def shape(self) -> Shape:
        """An `int` for each fixed size. A free size is an expression, which takes `+`, `-`, `*` and `//`."""
        return self.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype.numpy

    def __repr__(self) -> str:
        return f"Value({self.tensor.type}{', quantised' if self.quantization else ''})"

    def __array__(self, *unused: Any, **options: Any) -> np.ndarray:
        raise TypeError(f"{self} has no elements until the network runs")

    def __add__(self, other: Data) -> Value:
        return self.network.add(self, other)

    def __radd__(self, other: Data) -> Value:
        return self.network.add(other, self)

    def __sub__(self, other: Data) -> Value:
        return self.network.subtract(self, other)

    def __rsub__(self, other: Data) -> Value:
        return self.network.subtract(other, self)

    def __mul__(self, other: Data) -> Value:
        return self.network.multiply(self, other)

    def __rmul__(self, other: Data) -> Value:
        return self.network.multiply(other, self)

    def __truediv__(self, other: Data) -> Value:
        return self.network.divide(self, other)

    def __rtruediv__(self, other: Data) -> Value:
        return self.network.divide(other, self)

    def __matmul__(self, other: Data) -> Value:
        return self.network.matmul(self, other)

    def __neg__(self) -> Value:
        return self.network.negative(self)

"""The three forms of an operator: an expression, a procedure, or NumPy code on the host."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from weldnn.expr import Dim, DType, Expr, as_expr, cast, constant, equal, load, select
from weldnn.graph.shapes import Index, Shape, flatten
from weldnn.graph.tensor import Tensor, TensorType


class Pattern(enum.Enum):
    """How an operator reads its inputs, which decides how it fuses."""

    ELEMENTWISE = "reads each input at the output's position, after broadcasting"
    RESHAPE = "keeps every element at its row-major offset"
    MOVEMENT = "copies one element, found by index arithmetic"
    SAMPLING = "combines a few elements, or finds them through data"
    REDUCTION = "loops over its input"


class Operand:
    """An input as `compute` sees it. Indexing gives an element, with 16-bit floats widened to float32."""

    def __init__(self, tensor: Tensor, read: Callable[[Index], Expr] | None = None) -> None:
        self.tensor = tensor
        self.shape: Shape = tensor.shape
        self.dtype: DType = tensor.dtype
        self._read = read or self._load

    def _load(self, index: Index) -> Expr:
        value = self.tensor.value
        offset = flatten(index, self.shape)
        if value is not None and (value.size == 1 or (offset.is_constant and 0 <= offset.low < value.size)):
            return constant(value.flat[offset.low if value.size > 1 else 0], self.dtype)
        return load(self.tensor, offset)

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Expr:
        index = index if isinstance(index, Sequence) else (index,)
        return cast(self._read(tuple(map(as_expr, index))), self.dtype.computed)

    def broadcast(self, index: Sequence[Dim]) -> Expr:
        """The element that NumPy's broadcasting puts at `index`."""
        trailing = index[len(index) - len(self.shape) :]
        return self[[0 if size == 1 else position for size, position in zip(self.shape, trailing)]]


@dataclass(frozen=True)
class BaseOperator:
    """Operators are frozen dataclasses. Their fields are attributes; weights and scales are inputs.

    Each names its own inputs. The open signatures here are the form that lets type checkers accept that.
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, *inputs: Any, **unused: Any) -> TensorType | tuple[TensorType, ...]:
        """Check the inputs, which are `Tensor`s, with `require`, and give the type of each output."""
        raise NotImplementedError


@dataclass(frozen=True)
class Operator(BaseOperator):
    """An operator with one output, given as the expression for one of its elements."""

    pattern: ClassVar[Pattern] = Pattern.REDUCTION
    # False keeps the node on constant inputs, for passes that must still see it.
    folds_when_added: ClassVar[bool] = True

    def compute(self, index: Index, *inputs: Any, **unused: Any) -> Expr:
        """The element at `index`, from one `Operand` for each input.

        The caller casts it to the output's type.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Assign:
    """`target[index] = value` for every position of `axes`, in any order, so no position may read
    another's.
    """

    target: Operand
    axes: Index
    index: Sequence[Dim]
    value: Expr


@dataclass(frozen=True)
class Repeat:
    """Run `steps` for each value of the variable `counter`, in order."""

    counter: Expr
    steps: Sequence[Step]


Step: TypeAlias = "Assign | Repeat"


@dataclass(frozen=True)
class Procedure(BaseOperator):
    """An operator whose elements depend on each other: a scan, a scatter, a recurrence.

    Memory that it needs between steps is one more output, which nobody else reads.
    """

    def steps(self, outputs: Sequence[Operand], *inputs: Any, **unused: Any) -> Sequence[Step]:
        raise NotImplementedError


@dataclass(frozen=True)
class HostOperator(BaseOperator):
    """Sorting, control flow or work of data-dependent size, which runs in NumPy between backends.

    An output size that depends on data is a `symbol` that no input has; the runtime reads it off the result.
    Fields are stored in the cache, so they hold only numbers, text, `DType`s, `Graph`s and tuples of these.
    """

    def run(self, *inputs: Any, **unused: Any) -> Sequence[Any]:
        """The output arrays, from one array for each input."""
        raise NotImplementedError


@dataclass(frozen=True)
class Literal(Operator):
    """A small tensor of expressions in the free dimensions, such as a shape."""

    pattern = Pattern.MOVEMENT
    type: TensorType
    values: tuple[Expr, ...]

    def infer(self) -> TensorType:
        return self.type

    def compute(self, index: Index) -> Expr:
        offset = flatten(index, self.type.shape)
        result = self.values[-1]
        for position, value in enumerate(self.values[:-1]):
            result = select(equal(offset, position), value, result)
        return result

"""The three forms of an operator: an expression, a procedure, or NumPy code on the host."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, TypeGuard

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

    A subclass that adds no field needs no decorator, and imports faster without. Methods take `*inputs` and
    `**unused` here only so that type checkers let each subclass name its own inputs.
    """

    # Optional hints, by which the passes treat an operator well without importing its file.
    # False keeps a node with constant inputs in the graph, for the passes that must still see it.
    folds_when_added: ClassVar[bool] = True
    # For an operator that works in any layout: its fields that have an entry for each axis.
    per_axis_fields: ClassVar[tuple[str, ...] | None] = None
    # The inputs that are coordinates, whose last bit can decide which elements are read or how many.
    coordinate_inputs: ClassVar[slice] = slice(0)
    # Whether the result has rounding noise even for exact inputs, so that no model relies on its last bits.
    is_inexact: ClassVar[bool] = False
    # Whether a reduction reads each input element once, so that arithmetic on its input may fuse into it.
    reads_once: ClassVar[bool] = False
    # Whether the result is the first input with some elements replaced, so that it can be made in place. Such
    # an operator has a procedure's `steps`. The last writes the new elements, and the others only copy.
    is_update: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, *inputs: Any, **unused: Any) -> TensorType | tuple[TensorType, ...]:
        """Check the inputs, which are `Tensor`s, with `require`, and give the type of each output."""
        raise NotImplementedError

    def fitted_inputs(self, graph: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """An operator that broadcasts gives `broadcasting.fitted` of a reader's inputs, before `infer`."""
        return inputs

    def numpy_view(self, *arrays: Any, **unused: Any) -> Any:
        """The result for constant inputs as a NumPy view, or None. Constant folding then copies nothing."""
        return None


class Operator(BaseOperator):
    """An operator with one output, given as the expression for one of its elements."""

    pattern: ClassVar[Pattern] = Pattern.REDUCTION

    def compute(self, index: Index, *inputs: Any, **unused: Any) -> Expr:
        """The element at `index`, from an `Operand` for each input. It is then cast to the output's type."""
        raise NotImplementedError


@dataclass(frozen=True)
class Assign:
    """`target[index] = value` for all positions of `axes` at once. None may read what another writes."""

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


class Procedure(BaseOperator):
    """An operator whose elements depend on each other: a scan, a scatter, a recurrence.

    Memory that it needs between steps is one more output, which nobody else reads.
    """

    def steps(self, outputs: Sequence[Operand], *inputs: Any, **unused: Any) -> Sequence[Step]:
        raise NotImplementedError


class HostOperator(BaseOperator):
    """Sorting, control flow or work of data-dependent size, which runs in NumPy between backends.

    An output size that depends on data is a `symbol` that no input has; the runtime reads it off the result.
    Fields are stored in the cache, so they hold only numbers, text, `DType`s, `Graph`s and tuples of these.
    """

    def run(self, *inputs: Any, **unused: Any) -> Sequence[Any]:
        """The output arrays, from one array for each input."""
        raise NotImplementedError

    def owns(self, size: Dim) -> TypeGuard[Expr]:
        """Whether this size of a result, which no input has, is a free dimension that this decides."""
        return isinstance(size, Expr) and size.op == "symbol"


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

"""One node of the file as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.expr import Dim, DType
from weldnn.formats.onnx.fields import attribute_value
from weldnn.formats.onnx.float_sizes import as_integer_arithmetic
from weldnn.formats.onnx.standard import AttributeProto, TensorProto
from weldnn.formats.onnx.tensors import supported_type, type_code
from weldnn.formats.onnx.values import Composite
from weldnn.formats.weights import reshape, transpose
from weldnn.graph import BaseOperator, Graph, Shape, Tensor, normal_axis, require
from weldnn.ops.elementwise import Cast, Elementwise
from weldnn.ops.movement import channels_first_order

if TYPE_CHECKING:
    from weldnn.formats.onnx.scope import OnnxScope

# A constant of a type that weldnn lacks stays an array: a cast or a dequantisation can still take it.
Value: TypeAlias = "Tensor | np.ndarray | Composite"
# None stands for an output that the converter cannot make, which matters only if the model uses it.
Converter: TypeAlias = "Callable[[OnnxNode], Value | Sequence[Value | None]]"
_Converter = TypeVar("_Converter", bound=Converter)
_Choice = TypeVar("_Choice", int, str)
_REQUIRED: Any = object()

# Operators of other domains than ONNX's own have the domain and a dot before their name.
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


@dataclass
class OnnxNode:
    """`node[i]` is an input that must be there. The attribute getters check the type, and take a default.

    The getters note what they have given. An attribute or input that the converter never asks for is refused.
    """

    scope: OnnxScope
    # The operator, as in `CONVERTERS`.
    kind: str
    values: Sequence[Value | None]
    attributes: Mapping[str, AttributeProto]
    outputs: Sequence[str]
    # The attributes, by name, and the inputs, by position, that the converter has asked for.
    read: set[str | int] = field(default_factory=set)

    @property
    def graph(self) -> Graph:
        return self.scope.graph

    @property
    def opset(self) -> int:
        return self.scope.opsets.get("", 0)

    def value(self, position: int) -> Value | None:
        if position >= len(self.values):
            return None
        self.read.add(position)
        return self.values[position]

    def optional(self, position: int) -> Tensor | None:
        value = self.value(position)
        if isinstance(value, np.ndarray):
            return self.graph.constant(value, supported_type(value.dtype))
        if isinstance(value, Composite):
            raise InvalidModelError(f"input {position} is {value.description}, wanted a tensor")
        return value

    def any_value(self, position: int) -> Tensor | Composite:
        """An input that must be there, and may be a sequence or an optional."""
        value = self.value(position)
        return value if isinstance(value, Composite) else self[position]

    def __getitem__(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise InvalidModelError(f"input {position} is missing")
        return tensor

    @property
    def inputs(self) -> list[Tensor]:
        return [self[position] for position in range(max(len(self.values), 1))]

    def has_output(self, position: int) -> bool:
        """Whether the node names this optional output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def attribute(self, name: str, kind: int, default: Any = _REQUIRED) -> Any:
        attribute = self.attributes.get(name)
        if attribute is None:
            if default is _REQUIRED:
                raise InvalidModelError(f"attribute {name} is missing")
            return default
        check_type(attribute, kind)
        self.read.add(name)
        return attribute_value(attribute)

    def integer(self, name: str, default: Any = _REQUIRED) -> int:
        return self.attribute(name, AttributeProto.INT, default)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.enumerated(name, int(default), int(not default)))

    def enumerated(self, name: str, *choices: int) -> int:
        """An integer attribute that stands for one of a few things. The first choice is its default."""
        return _chosen(name, self.integer(name, choices[0]), choices)

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        """Attributes are float32. So is a default, which then gives float64 data what stating it would."""
        value = self.attribute(name, AttributeProto.FLOAT, default)
        return value and float(np.float32(value))

    def integers(self, name: str, default: Any = _REQUIRED) -> tuple[int, ...]:
        return tuple(self.attribute(name, AttributeProto.INTS, default))

    def text(self, name: str, default: str = "") -> str:
        return self.attribute(name, AttributeProto.STRING, default)

    def choice(self, name: str, *choices: str) -> str:
        """A text attribute. The first choice is its default."""
        return _chosen(name, self.text(name) or choices[0], choices)

    def check_stash_type(self) -> None:
        """Intermediate results are float32 at least. Refuse a node that wants them below its own type."""
        own = type_code(self[0].dtype)
        self.enumerated("stash_type", *dict.fromkeys((TensorProto.FLOAT, TensorProto.DOUBLE, own)))

    def axis(self, default: Any = _REQUIRED) -> int:
        """The attribute `axis` of the first input, counted from the front."""
        return normal_axis(self.integer("axis", default), self[0].rank)

    def constant(self, position: int) -> np.ndarray:
        """The value of an input that must be known while reading, such as a list of axes."""
        value = self.value(position)
        return value if isinstance(value, np.ndarray) else self.scope.shape_inputs.value(self[position])

    def constant_scalar(self, position: int) -> Any:
        array = self.constant(position)
        require(array.size == 1, f"input {position} has shape {list(array.shape)}, wanted one element")
        return array.item()

    def sizes(self, source: Tensor, minimum: int = 0) -> Shape:
        """The elements of an integer tensor as sizes. Those from data must be at least `minimum`."""
        if not source.dtype.is_integer or source.rank > 1:
            raise InvalidModelError(f"sizes are {source.type}, wanted a list of integers")
        return self.scope.shape_inputs.sizes(self.graph, source, minimum)

    def size(self, source: Tensor) -> Dim:
        return self.sizes(self.as_scalar(source))[0]

    def integer_list(self, name: str, position: int) -> tuple[int, ...] | None:
        """Integers that older opsets give as an attribute and newer ones as an input."""
        if name in self.attributes:
            return self.integers(name)
        if self.value(position) is None:
            return None
        require(self[position].dtype.is_integer, f"{name} has type {self[position].dtype}, wanted integers")
        return () if self[position].type.size == 0 else tuple(self.constant(position).ravel().tolist())

    def add(self, op: BaseOperator, *inputs: Tensor | None) -> Tensor:
        return self.graph.add(op, *filter(None, inputs))

    def apply(self, function: str, *operands: Tensor | float, parameters: tuple[float, ...] = ()) -> Tensor:
        """An elementwise function. Plain numbers take the type of the first tensor."""
        dtype = next(operand.dtype for operand in operands if isinstance(operand, Tensor))
        given = dtype.computed if dtype.is_float else None
        tensors = (
            operand if isinstance(operand, Tensor) else self.cast(self.graph.constant(operand, given), dtype)
            for operand in operands
        )
        return self.add(Elementwise(function, parameters), *tensors)

    def cast(self, source: Tensor, dtype: DType) -> Tensor:
        if source.dtype is dtype:
            return source
        return as_integer_arithmetic(self.graph, self.add(Cast(dtype), source))

    def widened(self, source: Tensor) -> Tensor:
        """In the type that arithmetic uses, so that an operator's steps do not each round to 16 bits."""
        return self.cast(source, source.dtype.computed)

    def reshape(self, source: Tensor, shape: Sequence[Dim]) -> Tensor:
        return reshape(self.graph, source, tuple(shape))

    def as_scalar(self, source: Tensor) -> Tensor:
        return self.reshape(source, ())

    def transpose(self, source: Tensor, permutation: Sequence[int]) -> Tensor:
        return transpose(self.graph, source, tuple(permutation))

    def channels_last(self, source: Tensor) -> Tensor:
        require(source.rank >= 3, f"a tensor has shape {list(source.shape)}, wanted rank 3 or more")
        return self.transpose(source, (0, *range(2, source.rank), 1))

    def channels_first(self, source: Tensor) -> Tensor:
        return self.transpose(source, channels_first_order(source.rank))


def check_type(attribute: AttributeProto, kind: int) -> None:
    if attribute.type != kind:
        wanted = AttributeProto.AttributeType.Name(kind).lower()
        raise InvalidModelError(f"attribute {attribute.name} is no {wanted}")


def _chosen(name: str, value: _Choice, choices: Sequence[_Choice]) -> _Choice:
    # A later release of the format may have added it, so the model is not called invalid.
    if value not in choices:
        raise UnsupportedModelError(
            f"the value {value!r} of the attribute {name!r}, which is none of {', '.join(map(str, choices))}"
        )
    return value


def distinct_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes counted from the front, in the order given."""
    normal = tuple(normal_axis(axis, rank) for axis in axes[: rank + 1])
    require(len(set(normal)) == len(axes), f"axes are {list(axes[: rank + 1])}, wanted each at most once")
    return normal

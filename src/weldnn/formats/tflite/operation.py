"""One operator of the file as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.expr import FLOAT32, Dim
from weldnn.formats.tflite.file import OperatorRecord, TensorRecord
from weldnn.formats.tflite.harmless import is_harmless
from weldnn.formats.tflite.tables import decoding, fields_of
from weldnn.formats.tflite.tensors import element_type, is_packed, quantization_of, value_range
from weldnn.formats.tflite.variables import Handle
from weldnn.formats.weights import transpose
from weldnn.graph import Tensor, require
from weldnn.interface import QuantizationInfo
from weldnn.ops.elementwise import Cast, Elementwise, as_type, clip
from weldnn.ops.quantization import dequantize, quantize

if TYPE_CHECKING:
    from weldnn.formats.tflite.scope import TfliteScope

Value: TypeAlias = "Tensor | Handle"
Converter: TypeAlias = "Callable[[Operation], Value | Sequence[Value]]"
_Converter = TypeVar("_Converter", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
# The operators whose converters know that a complex tensor has one more axis than the file says.
TAKES_COMPLEX: set[str] = set()

ACTIVATIONS = {
    "RELU": Elementwise("clip", (0.0, np.inf)),
    "RELU_N1_TO_1": Elementwise("clip", (-1.0, 1.0)),
    "RELU6": Elementwise("clip", (0.0, 6.0)),
    "TANH": Elementwise("tanh"),
}
_MOST_CUSTOM_OPTIONS = 64
LOWEST_OFFSET = -(2**30)
_LONGEST_CUSTOM_LIST = 4096
# How to get a value of each type out of a FlexBuffers entry.
_FLEXBUFFER_GETTERS: dict[type, Callable[[Any], Any]] = {
    bool: lambda entry: entry.AsBool,
    int: lambda entry: entry.AsInt,
    float: lambda entry: entry.AsFloat,
    str: lambda entry: entry.AsString,
    list: lambda entry: _integer_list(entry),
}


def _integer_list(entry: Any) -> list[int]:
    vector = entry.AsTypedVector if entry.IsTypedVector else entry.AsVector
    require(len(vector) <= _LONGEST_CUSTOM_LIST, f"an option has {len(vector)} entries")
    return [element.AsInt for element in vector]


def converts(*names: str, takes_complex: bool = False) -> Callable[[_Converter], _Converter]:
    """Register a function as the converter of these operators.

    It gives a value for each output. A float is quantised afterwards if the file declares that output so.
    """

    def register(function: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(names, function))
        TAKES_COMPLEX.update(names if takes_complex else ())
        return function

    return register


class Operation:
    """Inputs and outputs are named by their position in the operator's lists."""

    def __init__(self, scope: TfliteScope, record: OperatorRecord) -> None:
        self.scope = scope
        self.graph = scope.graph
        self.record = record
        self.name = record.name
        self.positions = range(len(record.inputs))
        # The inputs and fields that the converter has not read yet, each with its name for an error message.
        self._unread: dict[int | str, str] = {
            position: f"input {position} of {self.name}" for position in self.positions if self.has(position)
        }
        if record.intermediates:
            self._unread["intermediates"] = f"Operator.intermediates of {self.name}"
        if record.custom_options.size:
            self._unread["custom_options"] = f"Operator.custom_options of {self.name}"

    def has(self, position: int) -> bool:
        return position in self.positions and self.record.inputs[position] != -1

    def number(self, position: int) -> int:
        require(self.has(position), f"input {position} is missing")
        self._unread.pop(position, None)
        return self.record.inputs[position]

    def with_inputs(self, *positions: int) -> Operation:
        """The operator as if it had only these inputs, for a converter that is made of other converters."""
        inputs = tuple(self.number(position) if self.has(position) else -1 for position in positions)
        return Operation(self.scope, self.record._replace(inputs=inputs))

    def input(self, position: int) -> TensorRecord:
        return self.scope.subgraph.tensors[self.number(position)]

    def output(self, position: int = 0) -> TensorRecord:
        require(position < len(self.record.outputs), f"output {position} is missing")
        return self.scope.subgraph.tensors[self.record.outputs[position]]

    def quantization(self, position: int) -> QuantizationInfo | None:
        return quantization_of(self.input(position))

    def value(self, position: int) -> Value:
        return self.scope.value(self.number(position))

    def stored(self, position: int) -> Tensor:
        """An input in the type that the file gives it."""
        return self.scope.tensor(self.number(position))

    def packed(self, position: int) -> Tensor | None:
        """An input's real values, if it is a matrix of weights that can stay packed."""
        return self.scope.packed(self.number(position))

    def real(
        self, position: int, permutation: tuple[int, ...] | None = None, stored: Tensor | None = None
    ) -> Tensor:
        """An input, dequantised if it is quantised, and with its axes reordered before that.

        `stored` takes the place of the input's own stored values.
        """
        tensor, quantization = stored or self.stored(position), self.quantization(position)
        if tensor.dtype.size >= 4 and self.output().type in (self.input(position).type, "bool"):
            # Arithmetic on wide integers, and comparisons of them, ignore their scales.
            quantization = None
        if permutation:
            tensor = self.transposed(tensor, permutation)
            if quantization and len(quantization.scales) > 1:
                quantization = replace(quantization, axis=permutation.index(quantization.axis))
        return dequantize(self.graph, tensor, quantization) if quantization else tensor

    def stored_like_output(self, position: int) -> Tensor:
        """An input, requantised if the output is quantised otherwise."""
        source, wanted = self.quantization(position), quantization_of(self.output())
        if source is None or wanted is None or source == wanted:
            return self.stored(position)
        return self._quantized(self.real(position), self.output(), wanted)

    def zero(self) -> Tensor:
        """The stored value that means 0 in the output: its zero point, if it is quantised."""
        quantization, dtype = quantization_of(self.output()), element_type(self.output())
        zero_point = quantization.zero_points[0] if quantization else 0
        require(
            dtype.low <= zero_point <= dtype.high, f"the zero point is {zero_point}, wanted one in {dtype}"
        )
        return self.graph.constant(zero_point, dtype)

    def transposed(self, tensor: Tensor, permutation: tuple[int, ...]) -> Tensor:
        require(
            tensor.rank == len(permutation),
            f"an input has shape {list(tensor.shape)}, wanted rank {len(permutation)}",
        )
        return transpose(self.graph, tensor, permutation)

    def sizes(self, position: int, count: int | None = None, minimum: int = 0) -> tuple[Dim, ...]:
        """The elements of an input that decides a shape. Those from data must be at least `minimum`."""
        tensor = self.stored(position)
        require(tensor.dtype.is_integer, f"input {position} has type {tensor.dtype}, wanted integers")
        values = self.scope.model.shape_inputs.sizes(self.graph, tensor, minimum)
        require(count in (None, len(values)), f"input {position} has {len(values)} elements, wanted {count}")
        return values

    def integers(self, position: int, count: int | None = None) -> tuple[int, ...]:
        """The elements of an input that must be known while reading, such as a list of axes."""
        if self.stored(position).dtype.is_integer:
            self.scope.model.shape_inputs.ask_for(self.stored(position))
        return tuple(map(int, self.sizes(position, count, LOWEST_OFFSET)))

    def integer(self, position: int) -> int:
        return self.integers(position, 1)[0]

    def pairs(self, position: int, count: int) -> tuple[tuple[Dim, Dim], ...]:
        """Widths before and after each of `count` axes."""
        values = self.sizes(position, 2 * count)
        for value in values:
            require(value >= 0, f"input {position} is {list(values)}, wanted no negative width")
        return tuple(zip(values[::2], values[1::2]))

    def option(self, field: str, otherwise: Any = None) -> Any:
        """A field of the options, by the schema's name. An enum's value is its name too.

        A converter of several kinds of operator gives `otherwise` for the kinds that have no such field.
        """
        options = self.record.options
        return options[field] if otherwise is None or field in fields_of(options.name) else otherwise

    def option_integers(self, field: str) -> tuple[int, ...]:
        return tuple(self.option(field).tolist())

    def check_option(self, field: str, wanted: int | str) -> None:
        """A field that is redundant with the operator's tensors must agree with them, if it is set."""
        if field in self.record.options.values:
            require(self.option(field) == wanted, f"{field} is {self.option(field)}, wanted {wanted}")

    def intermediates(self) -> list[TensorRecord]:
        self._unread.pop("intermediates", None)
        return [self.scope.subgraph.tensors[number] for number in self.record.intermediates]

    def custom_bytes(self) -> bytes:
        self._unread.pop("custom_options", None)
        return self.record.custom_options.read().tobytes()

    def custom_options(self, **kinds: Any) -> dict[str, Any]:
        """Entries of a custom operator's FlexBuffers map. Each is asked for by its type or its default."""
        from flatbuffers import flexbuffers

        found = {}
        with decoding("the options"):
            entries = flexbuffers.GetRoot(self.custom_bytes()).AsMap
            require(len(entries) <= _MOST_CUSTOM_OPTIONS, f"there are {len(entries)} options")
            for position, entry in enumerate(entries.Keys):
                key = entry.AsKey
                if (kind := kinds.get(key)) is not None:
                    wanted = kind if isinstance(kind, type) else type(kind)
                    found[key] = _FLEXBUFFER_GETTERS[wanted](entries[position])
                elif not is_harmless(self.name, key):
                    self._unread[f"option {key}"] = f"{self.name}.{key}"
        for name, kind in kinds.items():
            require(name in found or not isinstance(kind, type), f"the option {name} is missing")
        return kinds | found

    def unread(self) -> list[str]:
        """Names for all that the operator sets and its converter did not read."""
        return [*self._unread.values(), *self.record.table.unread()]

    def activation(self) -> Elementwise | None:
        name = self.option("fused_activation_function", "NONE")
        if name != "NONE" and name not in ACTIVATIONS:
            raise UnsupportedModelError(f"fused activation {name}")
        return ACTIVATIONS.get(name)

    def activated(self, tensor: Tensor) -> Tensor:
        """The result after the operator's fused activation."""
        activation = self.activation()
        return self.graph.add(activation, tensor) if activation else tensor

    def as_declared(self, value: Tensor, position: int = 0) -> Tensor:
        """A converter's result in the type of an output."""
        record = self.output(position)
        dtype = element_type(record)
        if record.type == "complex64" and value.shape[-1:] != (2,):
            raise InvalidModelError(f"output {position} is complex64, wanted {value.dtype}")
        if value.dtype is dtype:
            return value
        if value.dtype.is_float and dtype.is_float:
            return self.graph.add(Cast(dtype), value)
        quantization = quantization_of(record)
        if not value.dtype.is_float or quantization is None:
            raise InvalidModelError(f"output {position} has type {dtype}, wanted {value.dtype}")
        return self._quantized(as_type(self.graph, value, FLOAT32), record, quantization)

    def _quantized(self, value: Tensor, record: TensorRecord, quantization: QuantizationInfo) -> Tensor:
        result = quantize(self.graph, value, quantization, element_type(record))
        return clip(self.graph, result, *value_range(record)) if is_packed(record) else result

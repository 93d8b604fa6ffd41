"""The state of a network under construction, and the steps that all its layers share."""

from __future__ import annotations

import collections
import contextlib
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from weldnn.builder import arguments
from weldnn.builder.arguments import Activation, Layout, refuse
from weldnn.builder.values import Data, Quantization, Value
from weldnn.errors import InvalidModelError, NeedsStaticShapes, UnsupportedModelError, WeldError
from weldnn.expr import FLOAT32, Dim, DType, Expr, symbol, walk
from weldnn.graph import BaseOperator, Graph, Shape, Tensor, require
from weldnn.interface import QuantizationInfo
from weldnn.ops.elementwise import clip
from weldnn.ops.movement import channels_first, channels_last
from weldnn.ops.quantization import dequantize, quantize

if TYPE_CHECKING:
    from weldnn.builder.network import Network

# A fixed size, the name of a free one, or arithmetic on entries of `Value.shape`.
Size: TypeAlias = "int | str | Expr"

_Builder = TypeVar("_Builder", bound="NetworkBase")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def layer(
    method: Callable[Concatenate[_Builder, _Arguments], _Result],
) -> Callable[Concatenate[_Builder, _Arguments], _Result]:
    """Marks a public method: its nodes and errors get its name, and a refused call changes nothing."""

    @functools.wraps(method)
    def call(self: _Builder, /, *args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        name = self._prefix + method.__name__
        assumed = len(self._graph.assumptions)
        try:
            with self._graph.adding_for(f"{name}_{self._counts[name]}"):
                result = method(self, *args, **options)
        except WeldError as error:
            while len(self._graph.assumptions) > assumed:
                self._graph.assumptions.popitem()
            kind = UnsupportedModelError if isinstance(error, NeedsStaticShapes) else type(error)
            raise kind(f"{name}: {error}") from None
        self._counts[name] += 1
        return result

    return call


def named_layer(method: Callable[..., Value], name: str, summary: str) -> Any:
    """`layer`, for a method that a factory has made and that has no name or docstring yet."""
    method.__name__, method.__qualname__, method.__doc__ = name, f"Network.{name}", summary
    return layer(method)


class NetworkBase:
    def __init__(self, layout: Layout = "NHWC") -> None:
        self._layout = arguments.choice("layout", layout, arguments.LAYOUTS)
        self._graph = Graph()
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._symbols: dict[str, Expr] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._prefix = ""

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Put `name/` before the names of the layers added inside, as errors and `model.plan` show them."""
        outer, self._prefix = self._prefix, f"{self._prefix}{name}/"
        try:
            yield
        finally:
            self._prefix = outer

    @layer
    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        dtype: DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> Value:
        """An array that each run supplies. A text in `shape` names a free size, equal wherever it recurs."""
        _check_name(name, self._inputs)
        sizes = [
            symbol(size) if isinstance(size, str) else arguments.integer("a size", size, 0)
            for size in arguments.sequence("shape", shape)
        ]
        # In a graph of its own first, so that this one gains no input if the quantisation is refused.
        tensor = Graph().input(name, tuple(sizes), arguments.element_type(dtype))
        value = self._quantized(tensor, quantization)
        self._graph.inputs[name], self._inputs[name] = value.tensor, value
        self._symbols |= {str(size): size for size in sizes if isinstance(size, Expr)}
        return value

    @layer
    def constant(
        self, array: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
    ) -> Value:
        """A copy of an array. Layers take plain arrays too, so this is needed only to give a quantisation."""
        wanted = None if dtype is None else arguments.element_type(dtype)
        return self._quantized(self._constant("the array", array, wanted), quantization)

    @layer
    def output(self, name: str, value: Value) -> None:
        """Make `value` a result of each run."""
        _check_name(name, self._outputs)
        self._outputs = {**self._outputs, name: self._value("the value", value)}

    @layer
    def quantize(self, x: Data, quantization: Quantization, dtype: DTypeLike = "int8") -> Value:
        """Round to the nearest step, ties to even, and saturate. A quantised `x` is requantised."""
        real = self._real(self._value("x", x))
        return self._stored(real, _normalized(quantization), arguments.element_type(dtype))

    @layer
    def dequantize(self, x: Value) -> Value:
        """The float32 values that a quantised tensor stands for."""
        if not self._value("x", x).quantization:
            refuse("x", x, "a quantised value")
        return self._wrap(self._real(x))

    def _add(self, op: BaseOperator, *sources: Value) -> Tensor:
        """Apply an operator to the real values of `sources`."""
        return self._graph.add(op, *map(self._real, sources))

    def _wrap(self, tensor: Tensor, quantization: QuantizationInfo | None = None) -> Value:
        return Value(typing.cast("Network", self), tensor, quantization)

    def _constant(self, name: str, data: Any, dtype: DType | None) -> Tensor:
        try:
            array = np.asarray(data)
        except (TypeError, ValueError):
            refuse(name, data, "a Value or an array of numbers")
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            refuse(name, data, "a Value or an array of numbers")
        dtype = dtype or arguments.element_type(array.dtype)
        with np.errstate(all="ignore"):
            copy = np.array(array, dtype.numpy, order="C")
        if not dtype.is_float and not np.array_equal(copy, array):
            refuse(name, data, f"values that {dtype} holds")
        copy.flags.writeable = False
        return self._graph.constant(copy)

    def _quantized(self, tensor: Tensor, quantization: Quantization | None) -> Value:
        if quantization is None:
            return self._wrap(tensor)
        if not tensor.dtype.is_integer:
            refuse("dtype", tensor.dtype.name, "an integer type, as there is a quantisation")
        value = self._wrap(tensor, _normalized(quantization))
        # Dequantising checks the scales and zero points against the tensor. Nothing reads the result.
        self._real(value)
        return value

    def _value(self, name: str, data: Data, like: Value | None = None) -> Value:
        """`data` as a value of this network. A plain array takes the type of the real values of `like`."""
        if not isinstance(data, Value):
            dtype = None if like is None else FLOAT32 if like.quantization else like.tensor.dtype
            return self._wrap(self._constant(name, data, dtype))
        if data.network is not self:
            raise InvalidModelError(f"{name} is a value of another network, wanted one of this network")
        return data

    def _values(self, **named: Data) -> list[Value]:
        """Operands that share a type, which the first `Value` among them sets."""
        given = [data for data in named.values() if isinstance(data, Value)]
        like = given[0] if given else self._value(*next(iter(named.items())))
        return [self._value(name, data, like) for name, data in named.items()]

    def _sizes(self, name: str, sizes: Any, count: int | None = None) -> Shape:
        return tuple(self._size(name, size) for size in arguments.sequence(name, sizes, count))

    def _size(self, name: str, size: Any) -> Dim:
        if isinstance(size, str) and size in self._symbols:
            return self._symbols[size]
        if isinstance(size, str | Expr):
            known = {*self._symbols.values(), *self._graph.measured}
            if isinstance(size, str) or any(part.op == "symbol" and part not in known for part in walk(size)):
                wanted = f"an integer or a free size of the inputs {list(self._symbols)}"
                refuse(f"a size in {name}", size, wanted)
            return int(size) if size.is_constant else size
        return arguments.integer(f"a size in {name}", size)

    def _real(self, value: Value) -> Tensor:
        """`value`, dequantised if need be. A quantised layer is a float operator between two conversions."""
        if value.quantization is None:
            return value.tensor
        return dequantize(self._graph, value.tensor, value.quantization)

    def _stored(self, real: Tensor, quantization: QuantizationInfo, dtype: DType) -> Value:
        return self._wrap(quantize(self._graph, real, quantization, dtype), quantization)

    def _result(
        self,
        real: Tensor,
        sources: Sequence[Value],
        quantization: Quantization | None,
        activation: Activation = None,
    ) -> Value:
        """The result of a layer that computes new values, and so needs a quantisation if a source has one."""
        if activation is not None:
            real = clip(self._graph, real, *arguments.bounds(activation))
        quantised = [source for source in sources if source.quantization]
        if not quantised:
            if quantization is not None:
                refuse("quantization", quantization, "None, as the input is not quantised")
            return self._wrap(real)
        if quantization is None:
            refuse("quantization", None, "that of the result, as the input is quantised")
        return self._stored(real, _normalized(quantization), quantised[0].tensor.dtype)

    def _kept(
        self, real: Tensor, sources: Sequence[Value], quantization: Quantization | None = None
    ) -> Value:
        """The result of a layer that stays in its sources' range, and by default keeps their quantisation."""
        shared = sources[0].quantization
        if quantization is not None or not any(source.quantization for source in sources):
            return self._result(real, sources, quantization)
        if shared is None or any(source.quantization != shared for source in sources):
            refuse("quantization", None, "that of the result, as the inputs' differ")
        count = len(shared.scales)
        require(count == 1, f"the input has {count} scales, wanted one for the tensor")
        return self._stored(real, shared, sources[0].tensor.dtype)

    @property
    def _channel_axis(self) -> int:
        return 1 if self._layout == "NCHW" else -1

    def _image(self, x: Value, spatial_axes: int | None = None) -> Tensor:
        """The real values of `x` with channels last, as the operators take them."""
        rank = x.tensor.rank
        wanted = "3 or more" if spatial_axes is None else spatial_axes + 2
        is_valid = rank >= 3 if spatial_axes is None else rank == wanted
        require(is_valid, f"x has shape {list(x.shape)}, wanted rank {wanted}")
        real = self._real(x)
        return channels_last(self._graph, real) if self._layout == "NCHW" else real

    def _laid_out(self, image: Tensor) -> Tensor:
        """The inverse of `_image`. The layout pass cancels the transposes between layers."""
        return channels_first(self._graph, image) if self._layout == "NCHW" else image


def _normalized(quantization: Any) -> QuantizationInfo:
    if not isinstance(quantization, Quantization | QuantizationInfo):
        refuse("quantization", quantization, "a weldnn.Quantization")
    return quantization.normalized() if isinstance(quantization, Quantization) else quantization


def _check_name(name: Any, taken: dict[str, Value]) -> None:
    if not isinstance(name, str) or not name or name in taken:
        refuse("the name", name, "a text that is not yet in use")

"""Walks the nodes of a graph, a subgraph or a function, and converts each.

A node that cannot be converted does not stop the walk. Its results hold the reason, which spreads to the
nodes that use them. So one error names all that the model's outputs lack, and unused nodes do no harm.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn import limits
from weldnn.errors import InvalidModelError, NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.expr import FLOAT32, FLOAT64, DType
from weldnn.formats.onnx import fields, opsets, unread
from weldnn.formats.onnx.node import CONVERTERS, OnnxNode, Value
from weldnn.formats.onnx.standard import AttributeProto, SparseTensorProto, TensorProto
from weldnn.formats.onnx.tensors import TensorStore, element_type
from weldnn.formats.onnx.values import Alternatives, AnyValue, Composite
from weldnn.formats.shape_inputs import ShapeInputs
from weldnn.graph import Graph, Tensor, require
from weldnn.ops.elementwise import as_type

if TYPE_CHECKING:
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto

# The name of the random generator among a scope's values, if the model may draw. No file can spell it.
GENERATOR: Any = ("random",)
# Any other operator is converted once for each option of an input that has alternatives.
_PASS_ON_ALTERNATIVES = ("Identity", "If", "Loop", "Optional")


class Unsupported(UnsupportedModelError):
    """Takes the place of a value that could not be made.

    `features` names what weldnn lacks. `request` asks the runtime for static shapes or for an input's value.
    """

    def __init__(self, features: Iterable[str] = (), request: UnsupportedModelError | None = None) -> None:
        self.features = dict.fromkeys(features)
        self.request = request

    @staticmethod
    def of(error: UnsupportedModelError, prefix: str = "") -> Unsupported:
        if isinstance(error, Unsupported):
            return error
        if isinstance(error, NeedsInputValue | NeedsStaticShapes):
            return Unsupported(request=error)
        return Unsupported([str(error) if str(error).startswith("element type") else prefix + str(error)])

    @staticmethod
    def raise_any(values: Iterable[Any]) -> None:
        causes = [value for value in values if isinstance(value, Unsupported)]
        if causes:
            features = (feature for cause in causes for feature in cause.features)
            raise Unsupported(features, next(filter(None, (cause.request for cause in causes)), None))


class LimitExceeded(UnsupportedModelError):
    """Unlike an `Unsupported` node, this ends the walk at once."""


@dataclass
class OnnxModel:
    """What all the scopes of one model share."""

    store: TensorStore
    functions: Mapping[tuple[str, str, str], FunctionProto]
    keeps_loops: bool = False
    # Inlining and unrolling multiply a file's nodes, so they are counted as they are met.
    node_count: int = 0
    # The outputs of the node that is being converted, after those of each call, branch or loop around it.
    path: tuple[list[str], ...] = ()
    # The results of Fourier transforms.
    spectra: set[Tensor] = field(default_factory=set)

    def count_nodes(self, count: int) -> None:
        self.node_count += count
        _check_count(self.node_count)

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((domain_of(node), node.op_type, node.overload))

    def check_size(self, nodes: Iterable[NodeProto]) -> None:
        """Refuse, before any work, nodes that would be too many once the file's functions are inlined."""
        sizes: dict[int, int] = {}

        def size(nodes: Iterable[NodeProto], depth: int) -> int:
            _check_depth(depth)
            total = 0
            for node in all_nodes(nodes):
                function = self.local_function(node)
                if function and id(function) not in sizes:
                    sizes[id(function)] = size(function.node, depth + 1)
                total += sizes[id(function)] if function else 1
                _check_count(total)
            return total

        size(nodes, 0)


def _check_count(count: int) -> None:
    if count > limits.NODES:
        raise LimitExceeded(f"the model has more nodes than the limit of {limits.NODES}")


def _check_depth(depth: int) -> None:
    if depth > limits.SUBGRAPH_DEPTH:
        raise LimitExceeded(f"subgraphs and functions nest deeper than the limit of {limits.SUBGRAPH_DEPTH}")


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def operator_name(node: NodeProto) -> str:
    return opsets.qualified_name(node.op_type, domain_of(node))


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry): min(max(entry.version, 0), 2**16) for entry in proto.opset_import}


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs."""
    stack = list(nodes)[::-1]
    while stack:
        node = stack.pop()
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                stack += reversed(attribute.g.node)


def stored_tensors(proto: GraphProto) -> dict[str, Any]:
    sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
    return {tensor.name: tensor for tensor in proto.initializer} | sparse


@dataclass
class OnnxScope:
    """The values that a graph or a function sees, by name. An initializer is decoded when first used."""

    model: OnnxModel
    graph: Graph
    opsets: Mapping[str, int]
    shape_inputs: ShapeInputs = field(default_factory=ShapeInputs)
    names: ChainMap[str, Any] = field(default_factory=ChainMap)
    # Inside a function: the attributes of the call, and the label of the outermost calling node.
    call_attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    origin: str | None = None
    depth: int = 0
    # Inside a standard function of float64 data. Its body may compute scales and the like in float32.
    widens_floats: bool = False

    def value(self, name: str) -> Value | Unsupported:
        owner = next((names for names in self.names.maps if name in names), None)
        if owner is None:
            raise InvalidModelError(f"tensor {name!r} is used, but nothing before makes it")
        if isinstance(owner[name], TensorProto | SparseTensorProto):
            try:
                value = self.constant(self.model.store.array(owner[name]), name)
                # Weights of 4 bits are decoded to a byte each. Their reader packs them, and this copy can go.
                if isinstance(value, np.ndarray):
                    return value
                owner[name] = value
            except UnsupportedModelError as error:
                owner[name] = Unsupported.of(error)
        return owner[name]

    def constant(self, array: np.ndarray, name: str = "") -> Value:
        try:
            return self.graph.constant(array, name=name)
        except UnsupportedModelError:
            return array

    def nested(self, names: ChainMap[str, Any], **changes: Any) -> OnnxScope:
        _check_depth(self.depth + 1)
        return dataclasses.replace(self, names=names, depth=self.depth + 1, **changes)

    def inline(self, proto: GraphProto, inputs: Sequence[AnyValue]) -> list[AnyValue]:
        """Add a subgraph's nodes to this scope's graph, and give its outputs."""
        require(
            len(proto.input) == len(inputs), f"a subgraph takes {len(proto.input)} inputs, not {len(inputs)}"
        )
        fields.check(proto)
        names = stored_tensors(proto) | {info.name: tensor for info, tensor in zip(proto.input, inputs)}
        inner = self.nested(self.names.new_child(names))
        inner.convert(proto.node)
        return inner.results([info.name for info in proto.output])

    def check_operators(self, proto: GraphProto) -> None:
        """Refuse a subgraph for what it lacks whatever its inputs are, without reading it."""
        if features := [feature for node in proto.node for feature in self._missing_features(node)]:
            raise Unsupported(features)

    def results(self, names: Sequence[str]) -> list[AnyValue]:
        values: list[Any] = [self.value(name) for name in names]
        Unsupported.raise_any(
            Unsupported([f"element type {value.dtype.name}"]) if isinstance(value, np.ndarray) else value
            for value in values
        )
        return values

    def convert(self, nodes: Sequence[NodeProto]) -> None:
        self.model.count_nodes(len(nodes) + 1)
        around = self.model.path
        for proto in nodes:
            kind, outputs = operator_name(proto), list(proto.output)
            self.model.path = (*around, outputs)
            label = str(proto.name or (outputs[0] if outputs else kind))
            results: Sequence[Value | Unsupported | None]
            try:
                with self.graph.adding_for(self.origin or label):
                    results = self._results(proto, kind, outputs, label)
            except LimitExceeded:
                raise
            except UnsupportedModelError as error:
                results = [Unsupported.of(error, f"{kind}: ")] * len(outputs)
            except InvalidModelError as error:
                raise InvalidModelError(f"{kind} node {label!r}: {error}") from None
            for position, name in enumerate(outputs):
                if name:
                    require(name not in self.names.maps[0], f"tensor {name!r} is made twice")
                    result = results[position] if position < len(results) else None
                    self.names[name] = (
                        Unsupported([f"{kind}: output {position}"]) if result is None else result
                    )
        self.model.path = around

    def _results(
        self, proto: NodeProto, kind: str, outputs: list[str], label: str
    ) -> Sequence[Value | Unsupported | None]:
        values: list[Any] = [self.value(name) if name else None for name in proto.input]
        if any(isinstance(value, Unsupported) for value in values) or self._missing_feature(proto):
            Unsupported.raise_any([*values, Unsupported(self._missing_features(proto))])
        fields.check(proto)
        if self.widens_floats:
            values = [as_type(self.graph, v, FLOAT64) if _has_type(v, FLOAT32) else v for v in values]
        node = OnnxNode(self, kind, values, self._attributes(proto), outputs)
        if local := self.model.local_function(proto):
            unread.check_local_call(node, local)
            return self._call(local, node, label)
        if kind not in _PASS_ON_ALTERNATIVES and any(isinstance(value, Alternatives) for value in values):
            return self._results_for_each_option(proto, node, label)
        operator = proto.op_type, domain_of(proto), self.opsets.get(domain_of(proto), 0)
        schema = opsets.schema_of(*operator)
        if schema:
            unread.check_schema(node, schema)
        if kind not in CONVERTERS:
            from weldnn.formats.onnx import installed

            unread.check_standard_call(node, schema)
            wide = installed.with_types_for_body(node)
            caller = dataclasses.replace(self, widens_floats=_has_type(wide.value(0), FLOAT64))
            return installed.as_declared(node, caller._call(installed.body(wide, *operator), wide, label))
        results = CONVERTERS[kind](node)
        unread.check_converted(node, schema)
        return [results] if isinstance(results, Tensor | np.ndarray | Composite) else results

    def _results_for_each_option(self, proto: NodeProto, node: OnnxNode, label: str) -> list[Any]:
        from weldnn.formats.onnx.branches import for_each_option

        def convert(scope: OnnxScope, *values: Value | None) -> list[Any]:
            scope = dataclasses.replace(scope, names=scope.names.new_child(dict(zip(proto.input, values))))
            results = scope._results(proto, node.kind, list(node.outputs), label)
            return [result if name else None for name, result in zip(node.outputs, results)]

        return for_each_option(self, convert, *node.values)

    def _attributes(self, proto: NodeProto) -> dict[str, AttributeProto]:
        attributes: dict[str, AttributeProto] = {}
        for attribute in proto.attribute:
            name, reference = attribute.name, attribute.ref_attr_name
            if not isinstance(name, str):
                raise InvalidModelError("an attribute's name is not text")
            fields.check_attribute(attribute)
            # The standard leaves these names to tools, for notes that do not change the operator.
            if name.startswith("__") and not reference and not self.model.local_function(proto):
                continue
            if name in attributes:
                require(attributes[name] == attribute, f"attribute {name} has two values")
            if not reference:
                attributes[name] = attribute
                continue
            require(self.origin is not None, f"attribute {name} refers to a function's, outside any function")
            if reference in self.call_attributes:
                own = attributes[name] = AttributeProto()
                own.CopyFrom(self.call_attributes[reference])
                own.name = name
        return attributes

    def _missing_feature(self, proto: NodeProto) -> str | None:
        if self.model.local_function(proto):
            return None
        if proto.overload:
            return f"the overload {proto.overload!r} of {operator_name(proto)}"
        return opsets.missing_feature(proto.op_type, domain_of(proto), self.opsets.get(domain_of(proto), 0))

    def _missing_features(self, proto: NodeProto) -> Iterator[str]:
        """What a node lacks whatever its inputs are."""
        for node in all_nodes([proto]):
            if missing := self._missing_feature(node):
                yield missing
            for attribute in node.attribute:
                if (node.op_type, attribute.name) == ("Cast", "to") and attribute.i:
                    try:
                        element_type(attribute.i)
                    except UnsupportedModelError as error:
                        yield str(error)

    def _call(self, function: FunctionProto, node: OnnxNode, label: str) -> list[Value | Unsupported]:
        require(len(node.values) <= len(function.input), f"the function takes {len(function.input)} inputs")
        for message in (function, *function.opset_import):
            fields.check(message)
        for default in function.attribute_proto:
            fields.check_attribute(default)
        arguments = {name: node.value(position) for position, name in enumerate(function.input)}
        inner = self.nested(
            ChainMap(arguments, {GENERATOR: self.names[GENERATOR]} if GENERATOR in self.names else {}),
            opsets={**self.opsets, **opsets_of(function)},
            call_attributes={default.name: default for default in function.attribute_proto}
            | dict(node.attributes),
            origin=self.origin or label,
        )
        inner.convert(function.node)
        results = [
            inner.value(name) if node.has_output(at) else Unsupported()
            for at, name in enumerate(function.output)
        ]
        require(
            all(result is not None for result in results), "the function gives an input that it did not get"
        )
        return results


def _has_type(value: Value | None, dtype: DType) -> bool:
    return isinstance(value, Tensor) and value.dtype is dtype

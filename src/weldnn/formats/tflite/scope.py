"""Reads the operators of one subgraph into a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from weldnn import limits
from weldnn.errors import InvalidModelError, NeedsInputValue, NeedsStaticShapes, UnsupportedModelError
from weldnn.formats.shape_inputs import ShapeInputs
from weldnn.formats.tflite.file import OperatorRecord, TfliteFile
from weldnn.formats.tflite.operation import CONVERTERS, TAKES_COMPLEX, Operation, Value
from weldnn.formats.tflite.schema import NEWEST_VERSIONS
from weldnn.formats.tflite.sharing import VariableSharing
from weldnn.formats.tflite.tensors import (
    ELEMENT_TYPES,
    constant_value,
    dequantize_blocks,
    dequantize_rows,
    quantization_of,
    tensor_type,
)
from weldnn.formats.tflite.variables import GENERATOR, Handle, TrackedVariables, filled
from weldnn.graph import Graph, Shape, Tensor, require


@dataclass
class TfliteModel:
    """What the subgraphs of one model share while it is read."""

    file: TfliteFile
    sharing: VariableSharing
    shape_inputs: ShapeInputs = field(default_factory=ShapeInputs)
    # What the model needs and weldnn lacks. Reading goes on past these, to report them all at once.
    missing: dict[str, None] = field(default_factory=dict)
    operators_read: int = 0
    keeps_loops: bool = False
    keeps_packed: bool = True

    def note_missing(self, names: Iterable[str]) -> None:
        self.missing.update(dict.fromkeys(names))


class TfliteScope:
    """A subgraph's tensors, by number, as values in `graph`."""

    def __init__(
        self, model: TfliteModel, number: int, graph: Graph, variables: TrackedVariables, depth: int = 0
    ) -> None:
        require(
            depth <= limits.SUBGRAPH_DEPTH, f"subgraphs nest deeper than the limit of {limits.SUBGRAPH_DEPTH}"
        )
        self.model = model
        self.number = number
        self.subgraph = model.file.subgraph(number)
        self.graph = graph
        self.variables = variables
        self.depth = depth
        self.values: dict[int, Value] = {}
        self._packed: dict[int, Tensor | None] = {}
        # LiteRT resets a subgraph's variable tensors whenever an operator calls it, so these are not kept.
        self.local_variables: dict[int, Tensor] = {}

    def value(self, number: int) -> Value:
        if number in self.values:
            return self.values[number]
        record = self.subgraph.tensors[number]
        if record.is_variable:
            return self.variable(number)
        require(
            record.data.size > 0 or 0 in tensor_type(record).shape or record.sparsity is not None,
            f"tensor {record.name!r} is used before anything computes it",
        )
        if record.blocks:
            value = dequantize_blocks(self.graph, record, record.blocks, self.subgraph.tensors)
        else:
            value = self.graph.constant(constant_value(record), name=record.name)
        # DEQUANTIZE replaces float16 weights by wider copies, so remembering them would hold them twice.
        if record.type != "float16":
            self.values[number] = value
        return value

    def packed(self, number: int) -> Tensor | None:
        """A constant matrix as a `BlockDequantize`, if it is quantised in blocks or narrower than bytes."""
        record = self.subgraph.tensors[number]
        if record.blocks:
            return real if (real := self.tensor(number)).op and real.op.name == "BlockDequantize" else None
        if number not in self._packed:
            self._packed[number] = None if record.is_variable else dequantize_rows(self.graph, record)
        return self._packed[number]

    def tensor(self, number: int) -> Tensor:
        value = self.value(number)
        if isinstance(value, Handle):
            name = self.subgraph.tensors[number].name
            raise InvalidModelError(f"tensor {name!r} is a resource, wanted data")
        return value

    def variable(self, number: int, shape: Shape | None = None) -> Tensor:
        """The current value of a variable tensor, which operators change in place."""
        record = self.subgraph.tensors[number]
        kind, quantization = tensor_type(record, shape), quantization_of(record)
        zero = quantization.zero_points[0] if quantization and record.type == "int8" else 0
        if not self.depth:
            return self.variables.read(Handle.of_tensor(self.number, number), kind, zero)
        return self.local_variables.get(number) or self.graph.constant(filled(kind, zero))

    def assign(self, number: int, value: Value) -> None:
        if isinstance(value, Handle) or not self.subgraph.tensors[number].is_variable:
            self.values[number] = value
        elif self.depth:
            self.local_variables[number] = value
        else:
            self.variables.current[Handle.of_tensor(self.number, number)] = value

    def nested(
        self, number: int, graph: Graph | None = None, variables: TrackedVariables | None = None
    ) -> TfliteScope:
        return TfliteScope(
            self.model, number, graph or self.graph, variables or self.variables, self.depth + 1
        )

    def call(self, arguments: Sequence[Value]) -> list[Value]:
        """The subgraph's outputs for these inputs."""
        inputs = self.subgraph.inputs
        require(
            len(arguments) == len(inputs),
            f"subgraph {self.number} is given {len(arguments)} inputs, wanted {len(inputs)}",
        )
        self.values.update(zip(inputs, arguments))
        self.convert()
        return [self.value(number) for number in self.subgraph.outputs]

    def initial_values(self, subgraph: int) -> dict[Handle, np.ndarray]:
        """What the subgraph of a CALL_ONCE assigns to variables."""
        graph = Graph()
        variables = TrackedVariables(graph, is_main=False)
        self.nested(subgraph, graph, variables).call([])
        values = {handle: now.value for handle, now in variables.current.items() if now.value is not None}
        if len(values) < len(variables.current):
            raise UnsupportedModelError("a variable whose first value is not a constant")
        return values

    def convert(self) -> None:
        model = self.model
        model.note_missing(self.subgraph.unread)
        model.operators_read += len(self.subgraph.operators)
        require(
            model.operators_read <= limits.NODES,
            f"with its calls written out, the model has more operators than the limit of {limits.NODES}",
        )
        for position, record in enumerate(self.subgraph.operators):
            label = f"{record.name} {position}" + (f" of subgraph {self.number}" if self.depth else "")
            try:
                with self.graph.adding_for(label):
                    self._convert_operator(record)
            except (NeedsInputValue, NeedsStaticShapes):
                if not model.missing:
                    raise
                self._add_placeholders(record)
            except UnsupportedModelError as error:
                model.note_missing([str(error)])
                self._add_placeholders(record)
            except InvalidModelError as error:
                # A placeholder may have caused the error, and not the file.
                if not model.missing:
                    raise InvalidModelError(f"{label}: {error}") from None
                self._add_placeholders(record)
        if generator := self.variables.current.get(GENERATOR):
            from weldnn.ops.random import advanced

            # The next run, or the next trip of a loop, draws other numbers.
            self.variables.current[GENERATOR] = advanced(self.graph, generator)

    def _convert_operator(self, record: OperatorRecord) -> None:
        if record.name not in CONVERTERS:
            name = record.name if record.name.isprintable() else ascii(record.name)
            raise UnsupportedModelError(f"operator {name}")
        if record.version > NEWEST_VERSIONS.get(record.name, 1):
            raise UnsupportedModelError(f"version {record.version} of {record.name}")
        # Note unknown fields before converting, so that an error that they cause is not blamed on the file.
        self.model.note_missing([*record.table.unknown, *record.options.unknown])
        types = {self.subgraph.tensors[number].type for number in record.inputs if number != -1}
        if "complex64" in types and record.name not in TAKES_COMPLEX:
            raise UnsupportedModelError(f"{record.name} on complex64")
        operation = Operation(self, record)
        results = CONVERTERS[record.name](operation)
        self.model.note_missing(operation.unread())
        results = results if isinstance(results, Sequence) else [results]
        require(
            len(results) == len(record.outputs),
            f"there are {len(record.outputs)} outputs, wanted {len(results)}",
        )
        for position, (number, result) in enumerate(zip(record.outputs, results)):
            self.assign(
                number, result if isinstance(result, Handle) else operation.as_declared(result, position)
            )

    def _add_placeholders(self, record: OperatorRecord) -> None:
        """Give an unsupported operator outputs of their declared types, so that reading can go on."""
        for number in record.outputs:
            output = self.subgraph.tensors[number]
            if output.type in ELEMENT_TYPES:
                self.values[number] = Tensor(tensor_type(output))

"""Variables, branches, loops and composites."""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.expr import BOOL, INT64
from weldnn.formats.request import SHORT_LOOP_TRIPS
from weldnn.formats.tflite.operation import Operation, Value, converts
from weldnn.formats.tflite.scope import TfliteScope
from weldnn.formats.tflite.sharing import MAY_USE_VARIABLES
from weldnn.formats.tflite.tensors import tensor_type
from weldnn.formats.tflite.variables import Handle, TrackedVariables
from weldnn.graph import Graph, Tensor, TensorType, require
from weldnn.ops.control import UNCOUNTED_TRIPS, If, settle_body
from weldnn.ops.elementwise import Where, apply
from weldnn.ops.loops import add_loop
from weldnn.ops.movement import reshape

# Driving a loop from the host costs far more than one step of a recurrent layer, but each unrolled trip adds
# to the time that compiling takes. The limit on operators is for the whole model.
_MOST_UNROLLED_TRIPS = 128
_MOST_UNROLLED_OPERATORS = 6000


@converts("VAR_HANDLE")
def _variable_handle(operation: Operation) -> Handle:
    return Handle.of_resource(operation.record)


def _handle(operation: Operation) -> Handle:
    handle = operation.value(0)
    if not isinstance(handle, Handle):
        raise InvalidModelError(f"input 0 is {handle.type}, wanted a resource")
    return handle


@converts("READ_VARIABLE")
def _read_variable(operation: Operation) -> Tensor:
    handle, declared = _handle(operation), operation.output()
    if not declared.shape:
        # Converters also write an unknown shape as that of a scalar, so use the shape that is assigned.
        declared = operation.scope.model.sharing.assigned.get(handle, declared)
    return operation.scope.variables.read(handle, tensor_type(operation.output(), declared.shape))


@converts("ASSIGN_VARIABLE")
def _assign_variable(operation: Operation) -> list[Tensor]:
    operation.scope.variables.current[_handle(operation)] = operation.stored(1)
    return []


@converts("CALL_ONCE")
def _call_once(operation: Operation) -> list[Tensor]:
    graph, scope, subgraph = operation.graph, operation.scope, operation.option("init_subgraph_index")
    values, variables = scope.initial_values(subgraph), scope.variables
    if subgraph in scope.model.sharing.common_initialisers:
        # It runs before any use of a variable, so it gives the values at the start and after a reset.
        variables.initial.update(values)
        return []
    flag = Handle.of_initialiser(subgraph)
    has_run = variables.read(flag, TensorType((), BOOL))
    for handle, value in values.items():
        first = graph.constant(value)
        if (kept := variables.read(handle, first.type)).type != first.type:
            raise UnsupportedModelError(f"a variable that changes from {kept.type} to {first.type}")
        variables.current[handle] = graph.add(Where(), has_run, kept, first)
    variables.current[flag] = graph.constant(True)
    return []


@converts("STABLEHLO_COMPOSITE", takes_complex=True)
def _composite(operation: Operation) -> list[Value]:
    return _inline(operation, operation.option("decomposition_subgraph_index"), operation.positions)


def _inline(operation: Operation, subgraph: int, positions: range) -> list[Value]:
    return operation.scope.nested(subgraph).call([operation.value(position) for position in positions])


class _SubgraphBoundary:
    """The values that pass between an IF or a WHILE and its subgraphs.

    The `fixed` operands, which are resources and constants, are bound while reading. The others pass at run
    time, followed by the variables.
    """

    def __init__(
        self, scope: TfliteScope, operands: list[Value], fixed: set[int], subgraphs: Sequence[int]
    ) -> None:
        self._scope, self._operands, self._fixed = scope, operands, fixed
        names = {op.name for number in subgraphs for op in scope.model.file.subgraph(number).operators}
        variables = scope.variables.every_value() if names & MAY_USE_VARIABLES else {}
        self._handles = list(variables)
        self.inputs = _tensors(operands, fixed) + list(variables.values())

    def build(
        self, types: Sequence[TensorType], number: int, test: int | None = None, unused: int = 0
    ) -> Graph:
        """A subgraph as a graph of its own, which ignores its first `unused` inputs.

        With a `test`, it is the body of a `Loop`, and ends with that.
        """
        graph = Graph()
        if test is not None:
            graph.input("trip", (), INT64)
            graph.input("condition", (), BOOL)
        inputs = iter(
            [graph.input(str(at), kind.shape, kind.dtype) for at, kind in enumerate(types)][unused:]
        )
        arguments = [
            _copied_into(graph, operand) if at in self._fixed else next(inputs)
            for at, operand in enumerate(self._operands)
        ]
        variables = TrackedVariables(graph, is_main=False)
        variables.current.update(zip(self._handles, inputs))
        values = self._scope.nested(number, graph, variables).call(arguments)
        results = _tensors(values, set() if test is None else self._fixed)
        if test is not None:
            require(
                len(values) == len(arguments),
                f"the body gives {len(values)} results, wanted {len(arguments)}",
            )
            results.insert(0, _condition(self._scope.nested(test, graph, variables), values))
        if len(variables.current) > len(self._handles):
            raise UnsupportedModelError("a variable that is first set inside a branch or a loop")
        graph.outputs = {str(at): result for at, result in enumerate([*results, *variables.current.values()])}
        return graph

    def results(self, outputs: list[Tensor]) -> list[Tensor]:
        """The node's outputs without the variables, which take their new values."""
        count = len(outputs) - len(self._handles)
        self._scope.variables.current.update(zip(self._handles, outputs[count:]))
        return outputs[:count]


def _condition(test: TfliteScope, operands: list[Value]) -> Tensor:
    results = _tensors(test.call(operands), set())
    require(len(results) == 1, f"the test gives {len(results)} results, wanted 1")
    require(results[0].type.size == 1, f"the condition is {results[0].type}, wanted one bool")
    return reshape(test.graph, results[0], ())


def _is_known(value: Value) -> bool:
    return isinstance(value, Handle) or value.value is not None


def _copied_into(graph: Graph, value: Value) -> Value:
    return value if isinstance(value, Handle) else graph.constant(value.value, name=value.name)


def _tensors(values: Sequence[Value], dropped: set[int]) -> list[Tensor]:
    kept = [value for at, value in enumerate(values) if at not in dropped]
    tensors = [value for value in kept if isinstance(value, Tensor)]
    if len(tensors) < len(kept):
        raise UnsupportedModelError("a resource that is chosen at run time")
    return tensors


@converts("IF", takes_complex=True)
def _if(operation: Operation) -> Sequence[Value]:
    condition = operation.stored(0)
    require(condition.type.size == 1, f"the condition is {condition.type}, wanted one bool")
    branches = [operation.option(f"{branch}_subgraph_index") for branch in ("then", "else")]
    return _first_that_holds(operation, [condition], branches)


@converts("STABLEHLO_CASE", takes_complex=True)
def _case(operation: Operation) -> Sequence[Value]:
    """An index that is out of range picks the last branch."""
    graph, index = operation.graph, operation.stored(0)
    branches = [int(number) for number in operation.option("branch_subgraph_indices")]
    require(index.type.size == 1 and index.dtype.is_integer, f"the index is {index.type}, wanted one integer")
    require(len(branches) > 0, "it has no branches")
    tests = [apply(graph, "equal", index, graph.constant(at, index.dtype)) for at in range(len(branches) - 1)]
    return _first_that_holds(operation, tests, branches)


def _first_that_holds(operation: Operation, tests: list[Tensor], branches: list[int]) -> Sequence[Value]:
    """Call the branch of the first test that holds, or else the last branch, with the other operands."""
    positions = operation.positions[1:]
    if all(test.value is not None for test in tests):
        taken = next((at for at, test in enumerate(tests) if test.value), -1)
        return _inline(operation, branches[taken], positions)
    operands = [operation.value(position) for position in positions]
    fixed = {at for at, operand in enumerate(operands) if _is_known(operand)}
    boundary = _SubgraphBoundary(operation.scope, operands, fixed, branches)

    def add_branches(graph: Graph, inputs: list[Tensor], branches: list[int]) -> list[Tensor]:
        """`inputs` are a test for each branch but the last, and then the operands."""
        later_tests = len(branches) - 2
        chosen = boundary.build([each.type for each in inputs[1:]], branches[0], unused=later_tests)
        if later_tests:
            otherwise = Graph()
            passed = [otherwise.input(str(at), each.shape, each.dtype) for at, each in enumerate(inputs[1:])]
            results = add_branches(otherwise, passed, branches[1:])
            otherwise.outputs = {str(at): result for at, result in enumerate(results)}
        else:
            otherwise = boundary.build([each.type for each in inputs[1:]], branches[1])
        return graph.add_all(If(chosen, otherwise), *inputs)

    return boundary.results(add_branches(operation.graph, [*tests, *boundary.inputs], branches))


def _unrolled(scope: TfliteScope, test: int, body: int, operands: list[Value]) -> list[Value] | None:
    """The results of a loop whose counter is a constant, if it ends soon enough."""
    before = dict(scope.variables.current)
    # The variable tensors of the two subgraphs last from trip to trip.
    local_variables: dict[int, dict[int, Tensor]] = {test: {}, body: {}}

    def call(subgraph: int, arguments: list[Value]) -> list[Value]:
        inner = scope.nested(subgraph)
        inner.local_variables = local_variables[subgraph]
        return inner.call(arguments)

    for _ in range((SHORT_LOOP_TRIPS if scope.model.keeps_loops else _MOST_UNROLLED_TRIPS) + 1):
        conditions = _tensors(call(test, operands), set())
        if len(conditions) != 1 or conditions[0].value is None or conditions[0].type.size != 1:
            break
        if not conditions[0].value.item():
            return operands
        if scope.model.operators_read > _MOST_UNROLLED_OPERATORS:
            break
        operands = call(body, operands)
    scope.variables.restore(before)
    return None


@converts("WHILE", takes_complex=True)
def _while(operation: Operation) -> Sequence[Value]:
    test, body = (operation.option(f"{part}_subgraph_index") for part in ("cond", "body"))
    operands = [operation.value(position) for position in operation.positions]
    record = operation.scope.model.file.subgraph(body)
    if (unrolled := _unrolled(operation.scope, test, body, operands)) is not None:
        return unrolled
    file = operation.scope.model.file
    if any(tensor.is_variable for number in (test, body) for tensor in file.subgraph(number).tensors):
        raise UnsupportedModelError("a variable tensor inside a loop that is not unrolled")
    fixed = {
        at
        for at, (operand, before, after) in enumerate(zip(operands, record.inputs, record.outputs))
        if before == after and _is_known(operand)
    }
    graph, first = operation.graph, _condition(operation.scope.nested(test), operands)
    boundary = _SubgraphBoundary(operation.scope, operands, fixed, (test, body))
    types = [tensor.type for tensor in boundary.inputs]
    body_graph, _ = settle_body(types, lambda carried: boundary.build(carried, body, test))
    trips = graph.constant(UNCOUNTED_TRIPS, INT64)
    results = iter(boundary.results(add_loop(graph, body_graph, len(types), trips, first, *boundary.inputs)))
    return [operand if at in fixed else next(results) for at, operand in enumerate(operands)]

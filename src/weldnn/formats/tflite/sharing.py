"""Which resource variables pass between the programs of one file.

A file becomes a program for each entry point and input shape, and each program holds only the branches that
it can take. So one may only read a variable that another changes, and must not take it for a constant.
"""

from __future__ import annotations

import itertools

from weldnn.formats.tflite.file import Subgraph, TensorRecord, TfliteFile
from weldnn.formats.tflite.operation import CONVERTERS
from weldnn.formats.tflite.variables import RANDOM_OPERATORS, Handle

MAY_USE_VARIABLES = {
    "READ_VARIABLE",
    "ASSIGN_VARIABLE",
    "IF",
    "WHILE",
    "STABLEHLO_CASE",
    "STABLEHLO_COMPOSITE",
}
MAY_USE_VARIABLES |= RANDOM_OPERATORS


class VariableSharing:
    def __init__(self, file: TfliteFile) -> None:
        entries = {0, *(signature.subgraph for signature in file.signatures.values())}
        leading = {_initialisers(file.subgraphs[entry], at_start=True) for entry in entries}
        # The subgraphs that CALL_ONCE runs before any entry point uses a variable: the usual kind.
        self.common_initialisers = leading.pop() if len(leading) == 1 else ()
        # Those that some entry points leave out or run later.
        self.other_initialisers = sorted(
            {number for entry in entries for number in _initialisers(file.subgraphs[entry])}
            - set(self.common_initialisers)
        )
        # For each variable that a run may assign, a tensor that it is given.
        self.assigned: dict[Handle, TensorRecord] = {}
        self._used: dict[str, set[Handle]] = {"READ_VARIABLE": set(), "ASSIGN_VARIABLE": set()}
        # Handles that pass between subgraphs, and the operators that use a handle from another subgraph.
        self._passed: set[Handle] = set()
        self._on_passed: set[str] = set()
        # A subgraph with an unsupported operator never runs, so it changes nothing. That keeps the weights
        # constant in a model that also has a signature for training.
        runnable = [
            subgraph
            for number, subgraph in enumerate(file.subgraphs)
            if number not in self.common_initialisers
            and all(operator.name in CONVERTERS for operator in subgraph.operators)
        ]
        for subgraph in runnable:
            self._scan(subgraph)
        read, assigned = (
            handles | self._passed if name in self._on_passed else handles
            for name, handles in self._used.items()
        )
        # With a single subgraph, every program does the same to the variables.
        self.shared = read & assigned if len(runnable) > 1 else set()

    def _scan(self, subgraph: Subgraph) -> None:
        handles: dict[int, Handle] = {}
        for operator in subgraph.operators:
            given = [handles[number] for number in operator.inputs if number in handles]
            if operator.name == "VAR_HANDLE":
                handles.update(dict.fromkeys(operator.outputs, Handle.of_resource(operator)))
            elif operator.name not in self._used:
                self._passed.update(given)
            elif not given:
                self._on_passed.add(operator.name)
            else:
                self._used[operator.name].update(given)
                if len(operator.inputs) == 2:
                    self.assigned[given[0]] = subgraph.tensors[operator.inputs[1]]
        self._passed.update(handles[number] for number in subgraph.outputs if number in handles)


def _initialisers(subgraph: Subgraph, at_start: bool = False) -> tuple[int, ...]:
    """The subgraphs that this one's CALL_ONCE operators run: all, or those before it may use a variable."""
    operators = itertools.takewhile(
        lambda operator: not (at_start and operator.name in MAY_USE_VARIABLES), subgraph.operators
    )
    return tuple(
        operator.options["init_subgraph_index"] for operator in operators if operator.name == "CALL_ONCE"
    )

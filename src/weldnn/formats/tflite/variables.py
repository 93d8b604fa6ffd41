"""Values that last from run to run: resource variables, and the variable tensors of recurrent layers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.formats.tflite.description import unused_name
from weldnn.formats.tflite.file import OperatorRecord
from weldnn.graph import Graph, State, Tensor, TensorType
from weldnn.runtime.state import GENERATOR_KEY


@dataclass(frozen=True)
class Handle:
    """Names a variable, and is what a resource tensor holds. `compat.tflite` tells kinds apart by `key`."""

    key: tuple[str | int, ...]
    # For the names of the graph's hidden inputs and outputs.
    label: str

    @staticmethod
    def of_resource(operator: OperatorRecord) -> Handle:
        """What a VAR_HANDLE gives."""
        parts = [
            operator.options[field].decode(errors="backslashreplace")
            for field in ("container", "shared_name")
        ]
        return Handle(("resource", *parts), ":".join(parts))

    @staticmethod
    def of_tensor(subgraph: int, number: int) -> Handle:
        return Handle(("tensor", subgraph, number), f"{subgraph}/{number}")

    @staticmethod
    def of_initialiser(subgraph: int) -> Handle:
        """A flag that says whether a CALL_ONCE has run this subgraph."""
        return Handle(("initialised", subgraph), f"initialised {subgraph}")


# Random numbers are drawn from a hidden variable, so it passes through branches and loops as any other does.
GENERATOR = Handle(GENERATOR_KEY, "random")
RANDOM_OPERATORS = frozenset({"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"})


def filled(kind: TensorType, fill: int = 0) -> np.ndarray:
    """A broadcast view, which takes no memory however large a damaged file declares it."""
    return np.broadcast_to(np.array(fill).astype(kind.dtype.numpy), tuple(map(int, kind.shape)))


class TrackedVariables:
    """The value that each variable has at the point which the reader has reached."""

    def __init__(self, graph: Graph, is_main: bool = True) -> None:
        self._graph = graph
        self._is_main = is_main
        self.initial: dict[Handle, np.ndarray] = {}
        self.current: dict[Handle, Tensor] = {}
        # The graph inputs that bring in what the last run left.
        self._carried: dict[Handle, Tensor] = {}

    def read(self, handle: Handle, kind: TensorType, fill: int = 0) -> Tensor:
        """A variable that nothing has set starts as `kind`, full of `fill`."""
        if handle not in self.current:
            if not self._is_main:
                raise UnsupportedModelError("a variable that is first read inside a subgraph")
            start = self._graph.constant(self.initial.setdefault(handle, filled(kind, fill)))
            self.current[handle] = self._carried[handle] = self._input(handle, start.type)
        return self.current[handle]

    def _input(self, handle: Handle, kind: TensorType) -> Tensor:
        name = unused_name(f"state:{handle.label}", self._graph.inputs)
        return self._graph.input(name, kind.shape, kind.dtype)

    def every_value(self) -> dict[Handle, Tensor]:
        for handle, value in self.initial.items():
            self.read(handle, self._graph.constant(value).type)
        return dict(self.current)

    def restore(self, earlier: dict[Handle, Tensor]) -> None:
        """Go back to an earlier `current`. Variables first read since then start again from their input."""
        self.current = self._carried | earlier

    def finish(self, shared: Collection[Handle]) -> None:
        """Make a state of each variable that is read and then changed, and of each that is `shared`.

        Any other that is read becomes a constant.
        """
        graph, constants = self._graph, []
        for handle, after in self.current.items():
            before = self._carried.get(handle)
            if before is None:
                if handle in shared:
                    # The run replaces the variable without reading it, so whatever it held will do.
                    before = self._input(handle, after.type)
                    self._add_state(handle, before, filled(after.type), may_restart=True)
            elif after is not before or handle in shared:
                if after.type != before.type:
                    raise UnsupportedModelError(f"a variable that changes from {before.type} to {after.type}")
                # A recurrent layer's state has the batch as an axis, so it restarts when the batch changes.
                self._add_state(handle, before, self.initial[handle], may_restart=handle.key[0] == "tensor")
            else:
                constants.append(handle)
        for handle in constants:
            graph.replace(graph.inputs.pop(self._carried[handle].name), graph.constant(self.initial[handle]))

    def _add_state(self, handle: Handle, before: Tensor, initial: np.ndarray, may_restart: bool) -> None:
        name = unused_name(f"next:{handle.label}", self._graph.outputs)
        self._graph.outputs[name] = self.current[handle]
        self._graph.states.append(State(before.name, name, initial, handle.key, may_restart))

"""Values that last from one run to the next: resource variables, and the state of recurrent layers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.formats.tflite.description import unused_name
from weldnn.graph import Graph, State, Tensor, TensorType


@dataclass(frozen=True)
class Handle:
    """What a resource tensor holds: the name of a variable."""

    name: str


class Variables:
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
            # A view, as a damaged file may declare any size.
            blank = np.broadcast_to(np.array(fill).astype(kind.dtype.numpy), tuple(map(int, kind.shape)))
            start = self._graph.constant(self.initial.setdefault(handle, blank))
            name = unused_name(f"state:{handle.name}", self._graph.inputs)
            self.current[handle] = self._carried[handle] = self._graph.input(name, start.shape, start.dtype)
        return self.current[handle]

    def every_value(self) -> dict[Handle, Tensor]:
        for handle, value in self.initial.items():
            self.read(handle, self._graph.constant(value).type)
        return dict(self.current)

    def restore(self, earlier: dict[Handle, Tensor]) -> None:
        """Go back to an earlier `current`.

        Variables that were first read since then start again from their input.
        """
        self.current = self._carried | earlier

    def carries(self, tensor: Tensor) -> bool:
        return tensor in self._carried.values()

    def finish(self) -> None:
        """A variable that is read and then changed becomes a state, and one that is only read a constant."""
        graph = self._graph
        changed = {handle for handle, before in self._carried.items() if self.current[handle] is not before}
        for handle, before in self._carried.items():
            if handle in changed:
                after = self.current[handle]
                if after.type != before.type:
                    raise UnsupportedModelError(f"a variable that changes from {before.type} to {after.type}")
                name = unused_name(f"next:{handle.name}", graph.outputs)
                graph.outputs[name] = after
                graph.states.append(State(before.name, name, self.initial[handle]))
        for handle, before in self._carried.items():
            if handle not in changed:
                graph.replace(graph.inputs.pop(before.name), graph.constant(self.initial[handle]))

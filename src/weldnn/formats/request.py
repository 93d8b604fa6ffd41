"""What the runtime asks of a reader, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from weldnn.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from weldnn.graph import Graph
    from weldnn.interface import Interface
    from weldnn.runtime.file_bytes import FileBytes

# The content of a file. Readers only take its length and slices of it, so it need not be in memory.
ModelBytes: TypeAlias = "bytes | memoryview | FileBytes"
# Where loops are kept, one of at most this many trips is unrolled all the same.
SHORT_LOOP_TRIPS = 4


@dataclass(frozen=True)
class ReadRequest:
    """Names are those of `Interface.inputs`; the runtime has checked that they exist."""

    # Inputs whose shape is pinned. An axis of None is free.
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    # Inputs whose value is known. They stay in `graph.inputs`, but nodes use a constant. An ONNX initializer
    # that is named here has this value in place of the file's.
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Opens a file of external data, by its path from the model's folder. A model given as bytes has none.
    open_external: Callable[[str], ModelBytes] | None = None
    # The TFLite entry point to read, whose names the inputs and outputs then have.
    signature: str | None = None
    # Tensors to give after the file's own outputs: names, or TFLite tensor numbers.
    extra_outputs: tuple[str | int, ...] = ()
    # Those of the file's own outputs that are wanted, or None for all.
    outputs: tuple[str, ...] | None = None
    # Whether the backend runs loops itself, so that only the shortest are worth the compile time of
    # unrolling.
    keeps_loops: bool = False
    # Whether the backend multiplies by weights that stay packed.
    keeps_packed: bool = True
    # Whether an `If` on a bool among the inputs gets a program for each side, rather than one with a branch.
    decides_flags: bool = False

    def chosen_outputs(self, names: Collection[str]) -> list[str]:
        """The wanted ones among the names of the file's outputs, in the order in which to give them."""
        for name in self.outputs or ():
            if name not in names:
                raise InputError(f"the model has no output {name!r}; it has {list(names)}")
        return list(names if self.outputs is None else self.outputs)


@dataclass(frozen=True)
class ModelFile:
    """The graph has the interface's inputs and outputs, by name and in order, plus those of its states.

    A free dimension of an input is a plain `symbol`.
    """

    graph: Graph
    interface: Interface
    # The external data that was read, as paths from the model's folder.
    external_files: tuple[str, ...] = ()

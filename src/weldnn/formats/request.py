"""What the runtime asks of a reader, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from weldnn.graph import Graph
from weldnn.interface import Interface


@dataclass(frozen=True)
class ReadRequest:
    """Names are those of `Interface.inputs`; the runtime has checked that they exist."""

    # Inputs whose shape is pinned. An axis of None is free.
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    # Inputs whose value is known. They stay in `graph.inputs`, but nodes use a constant.
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Where external data lies. A model given as bytes has none.
    folder: Path | None = None
    # If the model's path is a link, the folder that it leads into. External data may be links into it too.
    linked_folder: Path | None = None
    # For a model that is downloaded: puts the external data at a location into `folder`.
    fetch: Callable[[str], object] | None = None
    # The TFLite entry point to read, whose names the inputs and outputs then have.
    signature: str | None = None
    # Tensors to give after the file's own outputs: names, or TFLite tensor numbers.
    extra_outputs: tuple[str | int, ...] = ()


@dataclass(frozen=True)
class ModelFile:
    """The graph has the interface's inputs and outputs, by name and in order, plus those of its states.

    A free dimension of an input is a plain `symbol`.
    """

    graph: Graph
    interface: Interface
    # The external data that was read, as locations relative to the request's folder.
    external_files: tuple[str, ...] = ()

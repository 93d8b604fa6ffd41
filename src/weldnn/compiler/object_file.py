"""Compiles a model file into an object file and a header, for this processor or another."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from weldnn import passes
from weldnn.backends.cpu import CpuBackend
from weldnn.backends.cpu.processor import OBJECT_TARGETS, PROCESSORS
from weldnn.backends.cpu.standalone import compile_standalone, write_header
from weldnn.compiler.build import check_pinned_shapes, request_for
from weldnn.errors import InputError, UnsupportedModelError, as_weld_errors
from weldnn.formats.request import ModelFile
from weldnn.graph import Graph, HostOperator
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.sources import open_source


def compile_ahead(
    model: str | Path,
    target: str,
    folder: Path,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    rounding: str = "float",
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
) -> list[Path]:
    """Write NAME.o and NAME.h, where NAME is the file's name as a C identifier, and give their paths."""
    if target not in OBJECT_TARGETS:
        raise InputError(f"the target is {target!r}, wanted one of {', '.join(OBJECT_TARGETS)}")
    # This refuses a bad option as `load` does.
    options = LoadOptions(
        shapes=shapes, precision=precision, rounding=rounding, signature=signature, outputs=outputs
    )
    pinned = options.pinned_shapes()
    source = open_source(model)
    name = re.sub(r"^(?=[\d_]|$)", "model_", re.sub(r"\W", "_", Path(model).stem, flags=re.ASCII))
    with as_weld_errors():
        check_pinned_shapes(source.interface(signature), pinned)
        file = source.read(request_for(options, pinned, {}))
        passes.optimize(
            file.graph,
            rounding=rounding,
            precision=precision,
            signed_activations=PROCESSORS[target].signed_activations,
            stores_halves=PROCESSORS[target].multiplies_halves,
            fused_operators=CpuBackend.fused_operators,
        )
        _check_standalone(file.graph)
        header = write_header(file.graph, PROCESSORS[target], name, _notes(file))
        contents = {
            f"{name}.o": compile_standalone(file.graph, PROCESSORS[target], name),
            f"{name}.h": header.encode(),
        }
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, content in contents.items():
        (folder / file_name).write_bytes(content)
    return [folder / file_name for file_name in contents]


def _check_standalone(graph: Graph) -> None:
    for name, tensor in graph.inputs.items():
        if not all(isinstance(size, int) for size in tensor.shape):
            raise InputError(f"input {name!r} has the free shape {list(tensor.shape)}; give it a fixed one")
    if names := sorted({node.op.name for node in graph.nodes() if isinstance(node.op, HostOperator)}):
        raise UnsupportedModelError(
            f"these operators run in Python, so no object file can hold them: {', '.join(names)}"
        )


def _notes(file: ModelFile) -> dict[str, str]:
    """What the caller must know beyond types: quantisation, and the state that it carries from run to run."""
    notes = {
        info.name: f", quantised as {info.quantization}"
        for info in (*file.interface.inputs, *file.interface.outputs)
        if info.quantization
    }
    for state in file.graph.states:
        first = (
            state.initial.flat[0] if np.unique(state.initial).size == 1 else state.initial.ravel().tolist()
        )
        notes[state.input] = f", state: {first} at first, then the last run's {json.dumps(state.output)}"
    return notes

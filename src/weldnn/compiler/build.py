"""Reads a model for given shapes and input values, and compiles it into a module."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Mapping

import numpy as np

from weldnn.backends.base import Backend
from weldnn.compiler.driver import Compiler
from weldnn.compiler.specialization import Deferred, guards_of, pinned_sizes, specialize
from weldnn.errors import InputError, UnsupportedModelError, as_weld_errors
from weldnn.expr.node import forget
from weldnn.formats.request import ModelFile, ReadRequest
from weldnn.graph import Graph, typical_for
from weldnn.graph.cases import Case
from weldnn.interface import Interface
from weldnn.log import logger
from weldnn.module import cache, records
from weldnn.module.artifact import place_in_memory
from weldnn.runtime import platform
from weldnn.runtime.arrays import check_shape
from weldnn.runtime.options import LoadOptions, Shapes
from weldnn.runtime.sources import Source

# Graphs are full of cycles. Weights of this size are worth a collection's time.
_COLLECTED_BYTES = 1 << 20


def build_module(
    source: Source,
    options: LoadOptions,
    backends: Mapping[str, Backend],
    request: ReadRequest,
    hints: Mapping[str, np.ndarray] | None,
    entry_name: str | None,
) -> records.Module:
    """A module that is ready to load. It is kept in the cache under `entry_name`, if it has one.

    `hints` are the inputs of the run that needs it, which decide its case.
    """
    logger(__name__).info("compiling for %s with shapes %s", ", ".join(backends), dict(request.shapes))
    with as_weld_errors():
        first = next(iter(backends.values()))
        keeps_packed = "WeightOnlyMatMul" in first.fused_operators
        request = dataclasses.replace(request, keeps_loops=first.runs_loops, keeps_packed=keeps_packed)
        module = _compile(source, options, backends, request, Case(hints))
        is_large = (
            sum(blob.nbytes for each in module.artifacts for blob in each.blobs.values()) > _COLLECTED_BYTES
        )
        # Now each layer's own weights are held only by the blob that is made from them.
        if is_large:
            _free_graphs()
        if entry_name and (stored := cache.store(entry_name, module)):
            module = stored
        else:
            place_in_memory(module.artifacts)
        if is_large:
            platform.return_freed_memory()
        return module


def request_for(options: LoadOptions, shapes: Shapes, values: Mapping[str, np.ndarray]) -> ReadRequest:
    return ReadRequest(
        shapes,
        values,
        signature=options.signature,
        extra_outputs=tuple(options.extra_outputs),
        outputs=None if options.outputs is None else tuple(options.outputs),
    )


def check_file(source: Source, options: LoadOptions) -> None:
    """Raise the error that the file gives with no shape pinned, if it is invalid."""
    with as_weld_errors(), contextlib.suppress(UnsupportedModelError):
        source.read(request_for(options, {}, {}))


def _compile(
    source: Source, options: LoadOptions, backends: Mapping[str, Backend], request: ReadRequest, case: Case
) -> records.Module:
    if options.shapes:
        check_pinned_shapes(source.describe(request_for(options, {}, {})), options.pinned_shapes())
    pairs: dict[str, str] = {}
    if options.feedback:
        from weldnn.compiler.feedback import feedback_records, matching_pairs

        pairs = matching_pairs(source.describe(dataclasses.replace(request, outputs=None)), options.feedback)
        # A cache can be appended to in place only outside a branch.
        request = dataclasses.replace(request, decides_flags=next(iter(backends.values())).appends_in_place)
        if request.outputs is not None:
            own = [name for name in pairs if name not in (*request.outputs, *map(str, request.extra_outputs))]
            request = dataclasses.replace(request, outputs=(*request.outputs, *own))

    def feedback_for(interface: Interface, graph: Graph | None) -> list[records.Feedback]:
        return feedback_records(pairs, interface, options.pinned_shapes(), graph, case) if pairs else []

    def compile_file(file: ModelFile) -> records.Module:
        compiler, graph = Compiler(backends), file.graph
        external = {location: source.external_digest(location) for location in file.external_files}
        check_states(graph)
        feedback = feedback_for(file.interface, graph)
        variables = [
            records.Variable(
                tuple(state.key or [state.input]), state.may_restart, compiler.constant(state.initial)
            )
            for state in graph.states
        ]
        # The runtime holds a complex number as one element, and the graph as two.
        real = {info.name for info in file.interface.inputs if info.dtype.kind != "c"}
        with typical_for([tensor.shape for tensor in graph.inputs.values()]):
            program = compiler.program(graph, case.sizes, {a: b for a, b in pairs.items() if b in real})
        return records.Module(
            file.interface,
            options.tune,
            external,
            program,
            variables,
            compiler.artifacts,
            guards_of(case),
            deferred=pinned_sizes(case),
            feedback=feedback,
            appends=compiler.appends,
        )

    try:
        return specialize(source, request, case, compile_file)
    except Deferred as reason:
        logger(__name__).info("compiling must wait for the inputs, since %s", reason)
        interface = source.describe(request)
        return records.Module(
            interface,
            options.tune,
            {},
            needed_value=reason.needed_value,
            deferred=str(reason),
            feedback=feedback_for(interface, None),
        )


def check_states(graph: Graph) -> None:
    for state in graph.states:
        before, after = graph.inputs[state.input], graph.outputs[state.output]
        shapes = {tuple(map(int, shape)) for shape in (before.shape, after.shape, state.initial.shape)}
        if before.dtype is not after.dtype or len(shapes) > 1:
            raise UnsupportedModelError(
                f"a run changes state {state.input!r} from {before.type} to {after.type}"
            )


def _free_graphs() -> None:
    forget()
    # The table of expressions lets go of tensors only once the first collection has freed the expressions.
    gc.collect()
    gc.collect()


def check_pinned_shapes(interface: Interface, shapes: Shapes) -> None:
    inputs = {info.name: info for info in interface.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(inputs)}")
        if not interface.any_shape_may_be_pinned:
            check_shape(name, shape, inputs[name].shape)

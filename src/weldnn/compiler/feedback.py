"""The option `feedback`: which outputs feed which inputs, and what those inputs start from."""

from __future__ import annotations

import re
from collections.abc import Mapping

from weldnn.errors import InputError
from weldnn.expr import INDEX, Dim, Expr, as_dim, symbols_of, walk
from weldnn.graph import Graph
from weldnn.graph.cases import Case
from weldnn.interface import Interface, TensorInfo
from weldnn.module.guards import Aspect, Probe
from weldnn.module.records import Feedback
from weldnn.runtime.options import Shapes


def matching_pairs(interface: Interface, patterns: Mapping[str, str]) -> dict[str, str]:
    """The input that each output feeds. A "*" stands for the same text on both sides."""
    inputs, outputs = ({info.name: info for info in side} for side in (interface.inputs, interface.outputs))
    pairs: dict[str, str] = {}
    for source, target in patterns.items():
        found = {source: target} if source in outputs else _expanded(source, target, outputs)
        if not found:
            raise InputError(f"feedback names the output {source!r}, but the model has {list(outputs)}")
        if not (found := {output: name for output, name in found.items() if name in inputs}):
            raise InputError(f"feedback names the input {target!r}, but the model has {list(inputs)}")
        for output, name in found.items():
            if pairs.setdefault(output, name) != name:
                raise InputError(f"feedback gives output {output!r} to both {pairs[output]!r} and {name!r}")
            if [*pairs.values()].count(name) > 1:
                raise InputError(f"feedback gives more than one output to input {name!r}")
    return pairs


def _expanded(source: str, target: str, outputs: Mapping[str, TensorInfo]) -> dict[str, str]:
    if source.count("*") != target.count("*"):
        raise InputError(f"feedback has {source!r} and {target!r}, wanted as many '*' in one as in the other")
    pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
    return {
        match.string: "".join(piece + text for piece, text in zip(target.split("*"), (*match.groups(), "")))
        for match in filter(None, map(pattern.fullmatch, outputs))
    }


def feedback_records(
    pairs: Mapping[str, str], interface: Interface, pinned: Shapes, graph: Graph | None, case: Case
) -> list[Feedback]:
    """`graph` is as it was read, or None if reading must wait for a run."""
    inputs = {info.name: info for info in interface.inputs}
    shapes = {name: pinned.get(name, info.shape) for name, info in inputs.items()}
    # The free axes of the inputs that the caller gives, each with its name in the file or None.
    given = {
        Probe(name, Aspect.SIZE, axis): size
        for name, shape in shapes.items()
        for axis, size in enumerate(shape or ())
        if not isinstance(size, int) and name not in pairs.values() and not inputs[name].is_sequence
    }
    by_name: dict[object, Probe] = {size: probe for probe, size in reversed(given.items()) if size}
    batch = next((probe for probe in given if probe.position == 0), 0)
    settled = _settled_sizes(graph, case, given) if graph else {}

    def first_shape(output: str, name: str) -> list[int | Probe] | None:
        if (declared := shapes[name]) is None:
            return None
        first_free = next((axis for axis, size in enumerate(declared) if not isinstance(size, int)), None)
        result: list[int | Probe] = []
        for axis, size in enumerate(declared):
            own = graph.inputs[name].shape[axis] if graph else size
            after = graph.outputs[output].shape[axis] if graph and output in graph.outputs else 0
            # A branch may hide what an unnamed axis must equal. The first such axis is usually the batch.
            grows = after != own and own in symbols_of(after)
            guess = batch if size is None and axis == first_free and not grows else 0
            result.append(own if isinstance(own, int) else by_name.get(size, settled.get(own, guess)))
        return result

    if graph:
        outputs = {info.name: info for info in interface.outputs}
        for output, name in pairs.items():
            _check_pair(outputs[output], inputs[name], shapes[name])
    return [Feedback(output, name, first_shape(output, name)) for output, name in pairs.items()]


def _check_pair(output: TensorInfo, target: TensorInfo, shape: tuple[int | str | None, ...] | None) -> None:
    for info in (output, target):
        if info.is_sequence or info.is_optional:
            raise InputError(f"feedback takes only tensors, but {info.name!r} is a sequence or an optional")
    have, wanted = output.shape, shape
    fits = output.dtype == target.dtype
    if have is not None and wanted is not None:
        fixed = (
            a == b or axis in target.resizable_axes
            for axis, (a, b) in enumerate(zip(have, wanted))
            if isinstance(a, int) and isinstance(b, int)
        )
        fits = fits and len(have) == len(wanted) and all(fixed)
    if not fits:
        raise InputError(
            f"output {output.name!r} is {output.dtype}{list(have or ())}, so it cannot feed"
            f" input {target.name!r}, which is {target.dtype}{list(wanted or ())}"
        )


def _settled_sizes(graph: Graph, case: Case, given: Mapping[Probe, object]) -> dict[object, int | Probe]:
    """For each free dimension that the graph takes to equal a number, or an axis in `given`: that one."""
    settled: dict[object, int | Probe] = {
        size: probe
        for size in case.sizes
        for probe, binding in case.bindings.items()
        if probe in given and binding.symbol == size.data.name
    }
    conditions = [*graph.assumptions, *(test for test, holds in case.decisions.items() if holds)]
    equal: list[tuple[Expr, Dim]] = []
    for test in walk(*conditions):
        if test.op == "equal" and test.args[0].dtype is INDEX:
            gap = test.args[0] - test.args[1]
            for size in symbols_of(gap):
                for value in map(as_dim, (size - gap, size + gap)):
                    # Within a larger condition, a number is only one choice, as the 1 that broadcasts is.
                    if test in conditions if isinstance(value, int) else value.op == "symbol":
                        equal.append((size, value))
    while found := {
        size: settled.get(value, value)
        for size, value in equal
        if size not in settled and (isinstance(value, int) or value in settled)
    }:
        settled |= found  # type: ignore[arg-type]
    return settled

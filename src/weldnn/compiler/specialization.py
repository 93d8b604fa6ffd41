"""Finds the widest case that a model can be compiled for, or why it must wait for a run."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from weldnn.errors import (
    InvalidModelError,
    NeedsInputValue,
    NeedsStaticShapes,
    UnsupportedModelError,
    WeldError,
)
from weldnn.formats.request import ModelFile, ReadRequest
from weldnn.graph.cases import Case, CaseNarrowed
from weldnn.log import logger
from weldnn.module.guards import Aspect, Guards, Probe
from weldnn.plan.symbols import formulas_of, symbols_in
from weldnn.runtime.sources import Source

_Result = TypeVar("_Result")
_MOST_NAMED = 3
# In characters. The formula of a size deep in a network may have thousands.
_LONGEST_REASON = 120
_DEPENDS_ON_DATA = "a size that depends on data is needed to compile"


class _Guess(NamedTuple):
    """Made-up inputs: a size for each kind of free axis, and a value for the elements that matter."""

    batch: int
    image_side: int
    length: int
    value: int

    def size(self, axis: int, rank: int) -> int:
        return self.batch if axis == 0 and rank > 1 else self.image_side if rank == 4 else self.length


_GUESSES = (_Guess(1, 384, 128, 1), _Guess(1, 256, 64, 0), _Guess(1, 512, 4096, 1), _Guess(2, 640, 16000, 0))


class Deferred(Exception):
    """There can be no program before a run. The text says why, in a short clause."""

    def __init__(self, reason: str, needed_value: str | None = None) -> None:
        super().__init__(reason)
        self.needed_value = needed_value


def specialize(
    source: Source, request: ReadRequest, case: Case, compile_file: Callable[[ModelFile], _Result]
) -> _Result:
    """Read and compile the model, and narrow the case until that works. It may raise `Deferred`."""
    while True:
        is_read, further = False, None
        try:
            with case.reading():
                file = source.read(request)
            is_read = True
            if case.hints is not None:
                _check_hints(file, case)
            return compile_file(file)
        except CaseNarrowed:
            continue
        except NeedsStaticShapes as error:
            logger(__name__).info("a free dimension is in the way: %s", error)
            if case.narrow(error):
                continue
            if case.hints is not None or not (case.sizes or case.waits_for):
                reason = textwrap.shorten(str(error), _LONGEST_REASON, placeholder=" ...")
                raise UnsupportedModelError(f"{_DEPENDS_ON_DATA}: {reason}") from None
            # If a pass or a backend needs a size from data, only compiling tells whether fixed shapes help.
            if is_read and not case.is_about_inputs(error):
                further = compile_file
            sizes = _listed([case.probe_of(size) for size in case.involved(error)])
            deferred = Deferred(case.waits_for or f"it needs code for each {sizes}")
        except NeedsInputValue as error:
            deferred = Deferred(f"it needs code for each value of {error.name!r}", error.name)
        except InvalidModelError:
            if not case.has_guessed:
                raise
            deferred = Deferred("typical inputs do not fit it, so it waits for real ones")
        if case.hints is None:
            _check_support(source, request, further)
        raise deferred


def guards_of(case: Case) -> Guards:
    expected = [*case.constants.values(), *map(int, case.decisions.values())]
    return Guards([*case.bindings.values()], [*case.constants], formulas_of([*case.decisions]), expected)


def pinned_sizes(case: Case) -> str:
    """Why the program of this case serves only some sizes, if that is so."""
    return f"it needs code for each {_listed([*case.pinned.values()])}" if case.pinned else ""


def _listed(probes: list[Probe]) -> str:
    names = [
        f"size of axis {probe.position} of {probe.input!r}"
        if probe.aspect is Aspect.SIZE
        else f"value of {probe.input!r}"
        for probe in probes
    ]
    names = list(dict.fromkeys(names))
    return " and each ".join(names) if len(names) <= _MOST_NAMED else "shape of its inputs"


def _check_hints(file: ModelFile, case: Case) -> None:
    """Inputs that the model cannot take are not worth a compilation."""
    for condition, message in file.graph.assumptions.items():
        if case.sizes.keys() >= set(symbols_in(condition)) and not case.holds(condition):
            raise InvalidModelError(message)


def _check_support(
    source: Source, request: ReadRequest, further: Callable[[ModelFile], object] | None
) -> None:
    """Refuse now a model that its first run would refuse.

    It is read for made-up inputs, and handed to `further`. Those inputs may be at fault themselves, so only a
    refusal that repeats counts.
    """
    refusals = []
    for guess in _GUESSES:
        try:
            file = _read_with(source, request, guess)
            if file and further:
                further(file)
            return
        except NeedsStaticShapes:
            refusals.append(_DEPENDS_ON_DATA)
        except UnsupportedModelError as error:
            refusals.append(str(error))
        except WeldError:
            continue
        if refusals[-1] in refusals[:-1]:
            raise UnsupportedModelError(refusals[-1])


def _read_with(source: Source, request: ReadRequest, guess: _Guess) -> ModelFile | None:
    inputs = {info.name: info for info in source.describe(request).inputs}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, info in inputs.items():
        # Without a rank there is nothing to go by.
        if (shape := request.shapes.get(name, info.shape_signature or info.shape)) is None:
            return None
        shapes[name] = tuple(
            size if isinstance(size, int) and size >= 0 else guess.size(axis, len(shape))
            for axis, size in enumerate(shape)
        )
    while True:
        try:
            return source.read(dataclasses.replace(request, shapes=shapes))
        except NeedsInputValue as error:
            value = np.full(shapes[error.name], guess.value, inputs[error.name].dtype)
            request = dataclasses.replace(request, values={**request.values, error.name: value})

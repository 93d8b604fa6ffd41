"""The compiled forms of a session's model, which compute only the outputs that its runs ask for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from weldnn.compat.onnxruntime.options import SessionOptions
from weldnn.compat.onnxruntime.source import SessionSource, merged
from weldnn.errors import InputError, MissingPackageError
from weldnn.interface import Interface, TensorInfo
from weldnn.runtime import platform
from weldnn.runtime.loading import load_source, open_backends
from weldnn.runtime.model import Model
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.sources import ModelSource
from weldnn.runtime.state import KeptState

# So many sets of names get a model of their own, each with its own copy of the weights that it needs. Any
# other set is served by one of those or else by the whole model, so a session compiles once more at most.
_MOST_SETS = 2

_seed: int | None = None


def set_seed(seed: int) -> None:
    """Make the random numbers of the sessions that are made from now on repeatable."""
    global _seed
    _seed = seed % 2**64


class SessionModels(dict[tuple[str, ...], Model]):
    """The model that gives these outputs, and perhaps more. No names stand for all.

    A model of one output is compiled at once. One of several waits for a run to say which are wanted.
    """

    def __init__(self, model: ModelSource, backends: list[str], settings: SessionOptions) -> None:
        self.source = source = SessionSource(model, settings)
        self._arguments = source.file.address, backends, settings
        threads = settings.intra_op_num_threads if settings.intra_op_num_threads > 0 else None
        sizes = settings.free_dimensions
        shapes = _pinned_shapes(source.declared_interface(), sizes) if sizes else None
        self._options = LoadOptions(backends, threads, shapes, seed=_seed)
        # All the models draw from one stream of random numbers.
        self._state = KeptState()
        self._lock = platform.Lock()
        self._by_set: dict[frozenset[str], Model] = {}
        self.interface = source.checked_interface(self._options)
        # "auto" chooses its device by running the model.
        if len(self.interface.outputs) == 1 or "auto" in backends:
            self.interface, self.devices = merged(self.interface, self[()].interface), list(self[()].devices)
        else:
            self.devices = list(open_backends(backends, self._options)[0])

    def __missing__(self, names: tuple[str, ...]) -> Model:
        known = [info.name for info in self.interface.outputs]
        for name in names:
            if name not in known:
                raise InputError(f"the model has no output {name!r}; it has {known}")
        wanted = frozenset(names or known)
        with self._lock:
            if wanted not in self._by_set and len(self._by_set) >= _MOST_SETS:
                wanted = min(filter(wanted.issubset, self._by_set), key=len, default=frozenset(known))
            if wanted not in self._by_set:
                try:
                    self._load(wanted, known)
                except MissingPackageError:
                    # A filled cache has the whole model, unless it was filled for just these outputs.
                    self._load(wanted := frozenset(known), known)
            model = self[names] = self._by_set[wanted]
        return model

    def _load(self, wanted: frozenset[str], known: list[str]) -> None:
        if wanted not in self._by_set:
            outputs = None if wanted.issuperset(known) else [name for name in known if name in wanted]
            options = dataclasses.replace(self._options, outputs=outputs)
            self._by_set[wanted] = load_source(self.source, options, state=self._state)

    def newest(self) -> Model:
        """The model for the latest new list of names, or else the whole one."""
        return next(reversed(self.values()), None) or self[()]

    def __reduce__(self) -> tuple[Any, ...]:
        return SessionModels, self._arguments


def shape_with(info: TensorInfo, sizes: Mapping[str, int]) -> list[int | str | None]:
    return [sizes.get(size, size) if isinstance(size, str) else size for size in info.shape or ()]


def _pinned_shapes(interface: Interface, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The shapes of the inputs in which `sizes` leaves no dimension free."""
    shapes = {info.name: shape_with(info, sizes) for info in interface.inputs if info.shape}
    return {name: shape for name, shape in shapes.items() if all(isinstance(size, int) for size in shape)}

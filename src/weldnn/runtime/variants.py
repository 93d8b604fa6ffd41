"""Finds the compiled form of a model for given inputs: in memory, in the disk cache, or by compiling it.

Most models have one, whose free dimensions are run-time arguments. Others get one for each shape or value.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xxhash

from weldnn import limits
from weldnn.backends.base import Backend, Options
from weldnn.errors import (
    DeviceError,
    InputError,
    InvalidModelError,
    NeedsInputValue,
    NeedsStaticShapes,
    UnsupportedModelError,
    WeldError,
)
from weldnn.interface import Interface
from weldnn.module import cache
from weldnn.runtime import platform
from weldnn.runtime.arrays import check_shape
from weldnn.runtime.background import call_in_background
from weldnn.runtime.executor import Program, Resources
from weldnn.runtime.options import TUNING_LEVELS, LoadOptions
from weldnn.runtime.sources import Source
from weldnn.runtime.state import Variable

if TYPE_CHECKING:
    from weldnn.formats.request import ReadRequest
    from weldnn.graph import Graph

Shapes: TypeAlias = Mapping[str, tuple[int | None, ...]]
Arrays: TypeAlias = Mapping[str, np.ndarray]

_log = logging.getLogger(__name__)
# Graphs are full of cycles. Weights of this size are worth a collection's time.
_COLLECTED_BYTES = 1 << 20
# A TFLite model gets code of its own for this many new shapes. After that, the axes that change become free.
_RESIZES = 2


class Variant:
    """A program, or else what must be known before there can be one."""

    def __init__(self, entry: cache.Entry, backends: Mapping[str, Backend], values: Arrays) -> None:
        # The input values that it was compiled for.
        self.values = values
        stored, resources = entry.description, Resources(entry.artifacts, backends)
        self.interface = Interface.from_json(stored["interface"])
        self.needed_value: str | None = stored.get("needed_value")
        self.reason: str = stored.get("reason", "")
        self.program = Program(stored["program"], resources) if "program" in stored else None
        self.states = [
            Variable(tuple(key), may_restart, resources.array(initial))
            for key, may_restart, initial in stored.get("states", ())
        ]


class Variants:
    def __init__(
        self, source: Source, options: LoadOptions, backends: Mapping[str, Backend], backend_options: Options
    ) -> None:
        self.source: Source | None = source
        self.backends = backends
        self._options = options
        self._backend_options = backend_options
        self._shapes = options.pinned_shapes()
        self._external: dict[str, str | None] = {}
        self._lock = platform.Lock()
        # The most recently used last.
        self._loaded: dict[object, Variant] = {}
        self._deciding_inputs: tuple[str, ...] = ()
        self._needs_shapes = False
        self.general = self._obtain_general(source)
        interface = self.general.interface
        self._declared = {info.name: self._shapes.get(info.name, info.shape) for info in interface.inputs}
        self._is_fixed = all(
            shape is not None and all(type(size) is int for size in shape)
            for shape in self._declared.values()
        )
        # The inputs' shapes with None where they have been seen to change. It is empty if that is of no use.
        self._pattern = {
            name: shape or () for name, shape in self._declared.items() if interface.format == "tflite"
        }
        if self.general.program is None:
            # A TFLite input may declare a shape that only stands in for its free sizes.
            may_change = any(-1 in (info.shape_signature or ()) for info in interface.inputs)
            self._learn_from(self.general, self._is_fixed and (bool(self._shapes) or not may_change))
        elif self._is_fixed and source.address is None:
            # Nothing will read this graph again, so its original weights can go.
            self.source = None

    def candidates(self, arrays: Arrays) -> Iterator[Variant]:
        """Variants with a program that may take these inputs, each more specialised than the one before."""
        if not self._needs_shapes:
            yield self._select(arrays)
            if self._needs_shapes or all(
                arrays[name].shape == shape for name, shape in self._declared.items()
            ):
                return
        if freed := self._with_freed_axes(arrays):
            yield freed
        yield self._select(arrays, pin_shapes=True)

    def _with_freed_axes(self, arrays: Arrays) -> Variant | None:
        shapes = {name: array.shape for name, array in arrays.items()}
        if self._deciding_inputs or len(self._loaded) < _RESIZES or tuple(shapes.items()) in self._loaded:
            return None
        pattern = {
            name: tuple(given if size == given else None for size, given in zip(shape, shapes[name]))
            for name, shape in self._pattern.items()
        }
        try:
            variant = self._specialised(pattern, {}) if pattern else None
        except InputError:
            variant = None
        is_usable = variant is not None and variant.program is not None
        self._pattern = dict(pattern) if is_usable else {}
        return variant if is_usable else None

    def _select(self, arrays: Arrays, pin_shapes: bool = False) -> Variant:
        """The variant for these inputs, which has a program. `pin_shapes` asks for one made for them."""
        optional = [info.name for info in self.general.interface.optional_inputs if info.name in arrays]
        while True:
            pin_shapes = pin_shapes or self._needs_shapes
            values = {name: arrays[name] for name in (*self._deciding_inputs, *optional) if name in arrays}
            if not pin_shapes and not values:
                return self.general
            shapes = {name: array.shape for name, array in arrays.items()} if pin_shapes else self._shapes
            variant = self._specialised(shapes, values)
            if variant.program is not None:
                return variant
            if variant.needed_value in values:
                raise UnsupportedModelError(variant.reason)
            self._learn_from(variant, pin_shapes or self._is_fixed)

    def _learn_from(self, variant: Variant, shapes_are_known: bool) -> None:
        if variant.needed_value is not None:
            self._deciding_inputs = tuple(dict.fromkeys((*self._deciding_inputs, variant.needed_value)))
        elif shapes_are_known:
            raise UnsupportedModelError(f"a size that depends on data is needed to compile: {variant.reason}")
        else:
            self._needs_shapes = True

    def _specialised(self, shapes: Shapes, values: Arrays) -> Variant:
        key = (*shapes.items(), *_value_digests(values))
        # Looking up takes no lock, so that known shapes still run while another thread compiles.
        variant = self._loaded.get(key)
        if variant is None:
            with self._lock:
                variant = self._loaded.get(key) or self._obtain_for_run(shapes, values)
                self._loaded[key] = variant
                for oldest in list(self._loaded)[: -limits.LOADED_VARIANTS]:
                    self._loaded.pop(oldest, None)
        self._loaded[key] = self._loaded.pop(key, variant)
        return variant

    def _obtain_general(self, source: Source) -> Variant:
        try:
            return self._obtain(self._shapes, {})
        except InvalidModelError as error:
            if not self._shapes:
                raise
            # If the file is at fault, and not the shapes, this says so.
            with as_weld_errors(), contextlib.suppress(UnsupportedModelError):
                source.read(self._request({}, {}))
            raise _refusal(self._shapes, {}, error) from None

    def _obtain_for_run(self, shapes: Shapes, values: Arrays) -> Variant:
        # If the model has compiled before, then it is these inputs that it cannot take.
        blamed = (InvalidModelError, UnsupportedModelError) if self.general.program else (InvalidModelError,)
        try:
            return self._obtain(shapes, {name: array.copy() for name, array in values.items()})
        except blamed as error:
            raise _refusal(shapes, values, error) from None

    def _obtain(self, shapes: Shapes, values: Arrays) -> Variant:
        return call_in_background(lambda: self._read_or_compile(shapes, values))

    def _read_or_compile(self, shapes: Shapes, values: Arrays) -> Variant:
        source = self.source
        if source is None:
            raise InputError("the network was built for other shapes")
        name = self._entry_name(source, shapes, values)
        entry = cache.read(name) if name else None
        with as_weld_errors():
            if entry is None or not self._is_current(source, entry):
                _log.info("compiling for %s with shapes %s", ", ".join(self.backends), dict(shapes))
                entry = self._compile(source, shapes, values)
                if name:
                    cache.write(name, entry)
                size = sum(len(blob) for part in entry.artifacts for blob in part.blobs.values())
                if size > _COLLECTED_BYTES:
                    _free_graphs()
            return Variant(entry, self.backends, values)

    def _entry_name(self, source: Source, shapes: Shapes, values: Arrays) -> str | None:
        if source.digest is None or not all(backend.cached for backend in self.backends.values()):
            return None
        options = self._backend_options
        return cache.entry_name(
            source.digest,
            [[name, backend.identity] for name, backend in self.backends.items()],
            [options.threads, options.precision, options.rounding],
            [self._options.signature, self._options.extra_outputs],
            sorted(shapes.items()),
            _value_digests(values),
        )

    def _is_current(self, source: Source, entry: cache.Entry) -> bool:
        """Tuning is not in the entry's name, so that tuned code also serves loads that ask for less."""
        if TUNING_LEVELS.index(entry.description["tune"]) < TUNING_LEVELS.index(self._options.tune):
            return False
        stored = entry.description["external"]
        return all(self._external_digest(source, location) == digest for location, digest in stored.items())

    def _external_digest(self, source: Source, location: str) -> str | None:
        """As it was when this model first used the file."""
        if self._external.get(location) is None:
            self._external[location] = source.external_digest(location) if source.folder else None
        return self._external[location]

    def _request(self, shapes: Shapes, values: Arrays) -> ReadRequest:
        from weldnn.formats.request import ReadRequest

        extras = tuple(self._options.extra_outputs)
        return ReadRequest(shapes, values, signature=self._options.signature, extra_outputs=extras)

    def _compile(self, source: Source, shapes: Shapes, values: Arrays) -> cache.Entry:
        from weldnn.compiler.driver import Compiler
        from weldnn.graph import typical_for

        request = self._request(shapes, values)
        if self._shapes:
            check_pinned_shapes(source.describe(self._request({}, {})), self._shapes)
        stored: dict[str, Any] = {"tune": self._options.tune, "external": {}}
        compiler = Compiler(self.backends, self._backend_options)
        try:
            file = source.read(request)
            for location in file.external_files:
                stored["external"][location] = digest = source.external_digest(location)
                if self._external.setdefault(location, digest) != digest:
                    raise WeldError(f"{location!r} has changed since the model was loaded; load it again")
            graph = file.graph
            _put_states_last(graph)
            stored["states"] = [
                [state.key or [state.input], state.may_restart, compiler.array(state.initial)]
                for state in graph.states
            ]
            with typical_for([tensor.shape for tensor in graph.inputs.values()]):
                stored["program"] = compiler.program(graph)
            return cache.Entry(stored | {"interface": file.interface.to_json()}, compiler.artifacts)
        except (NeedsStaticShapes, NeedsInputValue) as error:
            _log.info("compiling must wait for the inputs: %s", error)
            needs: dict[str, Any] = {
                "states": [],
                "reason": str(error),
                "needed_value": getattr(error, "name", None),
            }
        return cache.Entry(stored | needs | {"interface": source.describe(request).to_json()})


def _put_states_last(graph: Graph) -> None:
    for state in graph.states:
        before, after = graph.inputs.pop(state.input), graph.outputs.pop(state.output)
        graph.inputs[state.input], graph.outputs[state.output] = before, after
        shapes = {tuple(map(int, shape)) for shape in (before.shape, after.shape, state.initial.shape)}
        if before.dtype is not after.dtype or len(shapes) > 1:
            raise UnsupportedModelError(
                f"a run changes state {state.input!r} from {before.type} to {after.type}"
            )


def _free_graphs() -> None:
    from weldnn.expr.node import forget

    forget()
    # The table of expressions lets go of tensors only once the first collection has freed the expressions.
    gc.collect()
    gc.collect()
    platform.return_freed_memory()


def _refusal(shapes: Shapes, values: Arrays, error: WeldError) -> InputError:
    given = [f"{name!r} of shape {list(shape)}" for name, shape in shapes.items()]
    given += [f"this value of {name!r}" for name in values]
    return InputError(f"the model cannot take {' and '.join(given)}: {error}")


def _value_digests(values: Arrays) -> list[tuple[str, tuple[int, ...], str]]:
    return [(name, array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())) for name, array in values.items()]


def check_pinned_shapes(interface: Interface, shapes: Shapes) -> None:
    inputs = {info.name: info for info in interface.inputs}
    for name, shape in shapes.items():
        if name not in inputs:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(inputs)}")
        if interface.format != "tflite":
            check_shape(name, shape, inputs[name].shape)


@contextlib.contextmanager
def as_weld_errors() -> Iterator[None]:
    """A host process can then guard against any model with one `except`."""
    try:
        yield
    except WeldError:
        raise
    except RecursionError:
        raise UnsupportedModelError("the model is nested too deeply to compile") from None
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise DeviceError(f"out of memory while loading the model: {error}") from None
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        raise WeldError(f"a fault in weldnn stopped it from compiling this model ({summary})") from error

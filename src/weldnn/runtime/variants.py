"""Finds the compiled form of a model for given inputs: in memory, in the disk cache, or by compiling it.

Most models have one, whose free dimensions are run-time arguments. Others get one for each shape or value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import xxhash

from weldnn import limits
from weldnn.backends.base import Backend
from weldnn.errors import InputError, InvalidModelError, UnsupportedModelError, WeldError, as_weld_errors
from weldnn.module import cache
from weldnn.module.records import Module
from weldnn.runtime import platform
from weldnn.runtime.background import call_in_background
from weldnn.runtime.executor import Program
from weldnn.runtime.options import TUNING_LEVELS, LoadOptions, Shapes
from weldnn.runtime.sources import Source
from weldnn.runtime.state import Variable

Arrays: TypeAlias = Mapping[str, np.ndarray]

# A model with resizable axes gets code of its own for this many new shapes. Then those that change become
# free.
_RESIZES = 2


class Variant:
    """A loaded module: a program, or else what must be known before there can be one."""

    def __init__(self, module: Module, backends: Mapping[str, Backend], values: Arrays) -> None:
        # The input values that it was compiled for.
        self.values = values
        self.interface = module.interface
        self.needed_value = module.deferral.needed_value if module.deferral else None
        self.reason = module.deferral.reason if module.deferral else ""
        self.program = Program(module.program, module, backends) if module.program else None
        self.states = [
            Variable(each.key, each.may_restart, module.array(each.initial)) for each in module.variables
        ]


class Variants:
    def __init__(self, source: Source, options: LoadOptions, backends: Mapping[str, Backend]) -> None:
        self.source: Source | None = source
        self.backends = backends
        self._options = options
        self._shapes = options.pinned_shapes()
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
            name: shape or () for name, shape in self._declared.items() if interface.any_shape_may_be_pinned
        }
        if self.general.program is None:
            may_change = any(info.has_placeholder_shape for info in interface.inputs)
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
            from weldnn.compiler.build import check_file

            # If the file is at fault, and not the shapes, this says so.
            call_in_background(lambda: check_file(source, self._options))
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
        module = cache.read(name) if name else None
        if module is None or not self._is_current(source, module):
            with contextlib.ExitStack() as prepared:
                for backend in self.backends.values():
                    prepared.enter_context(backend.preparing())
                from weldnn.compiler.build import build_module

                module = build_module(source, self._options, self.backends, shapes, values, name)
        with as_weld_errors():
            return Variant(module, self.backends, values)

    def _entry_name(self, source: Source, shapes: Shapes, values: Arrays) -> str | None:
        if source.digest is None or not all(backend.cached for backend in self.backends.values()):
            return None
        options = self._options
        return cache.entry_name(
            source.digest,
            [
                [name, backend.identity, backend.compiles_for_threads and backend.options.threads]
                for name, backend in self.backends.items()
            ],
            [options.precision, options.rounding, options.signature, options.outputs, options.extra_outputs],
            sorted(shapes.items()),
            _value_digests(values),
        )

    def _is_current(self, source: Source, module: Module) -> bool:
        """Tuning is not in the entry's name, so that tuned code also serves loads that ask for less."""
        if TUNING_LEVELS.index(module.tune) < TUNING_LEVELS.index(self._options.tune):
            return False
        return all(source.external_digest(place) == digest for place, digest in module.external.items())


def _refusal(shapes: Shapes, values: Arrays, error: WeldError) -> InputError:
    given = [f"{name!r} of shape {list(shape)}" for name, shape in shapes.items()]
    given += [f"this value of {name!r}" for name in values]
    return InputError(f"the model cannot take {' and '.join(given)}: {error}")


def _value_digests(values: Arrays) -> list[tuple[str, tuple[int, ...], str]]:
    return [(name, array.shape, xxhash.xxh3_128_hexdigest(array.tobytes())) for name, array in values.items()]

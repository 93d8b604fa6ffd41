"""A session's model file, with the initialisers and the external data that its options supply."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from weldnn import formats
from weldnn.compat.onnxruntime.options import SessionOptions
from weldnn.errors import MissingPackageError, NeedsInputValue, NeedsStaticShapes, as_weld_errors
from weldnn.interface import Interface
from weldnn.module import cache, records
from weldnn.runtime.background import call_in_background
from weldnn.runtime.file_bytes import digest_of
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.sources import ModelSource, Source, open_source
from weldnn.runtime.variants import cache_miss

if TYPE_CHECKING:
    from weldnn.formats.request import ModelBytes, ModelFile, ReadRequest


class SessionSource(Source):
    def __init__(self, model: ModelSource, options: SessionOptions) -> None:
        self.file = file = open_source(model)
        self._initializers = dict(options.initializers)
        self._external = {os.path.normpath(name): data for name, data in options.external_files.items()}
        self.digest, self.address, self.folder = file.digest, file.address, file.folder
        supplied = self._initializers | {
            name: np.frombuffer(data, np.uint8) for name, data in self._external.items()
        }
        if supplied:
            parts = [
                (name, array.dtype.name, array.shape, digest_of(array.reshape(-1).view(np.uint8).data))
                for name, array in supplied.items()
            ]
            self.digest, self.address = digest_of(memoryview(repr([file.digest, parts]).encode())), None

    def read(self, request: ReadRequest) -> ModelFile:
        request = dataclasses.replace(request, values={**self._initializers, **request.values})
        if not self._external:
            return self.file.read(request)
        return formats.read_model(
            self.file.data(), dataclasses.replace(request, open_external=self._open_external)
        )

    def _open_external(self, location: str) -> ModelBytes:
        if location not in self._external:
            raise OSError(0, "It is not among the files that the session's options hold")
        return memoryview(self._external[location])

    def describe(self, request: ReadRequest) -> Interface:
        return self.file.describe(request)

    def external_digest(self, location: str) -> str | None:
        # Files in memory are part of the model's own digest.
        return None if self._external else self.file.external_digest(location)

    def checked_interface(self, options: LoadOptions) -> Interface:
        """The model's interface, with no compiling. The cache keeps it, so that a warm start parses nothing.

        A model of several outputs is read, so it raises the errors that loading it would, and its outputs
        have the shapes that they would have then. One of a single output is only described.
        """
        key = ["checked", sorted(options.pinned_shapes().items())]
        return self._cached_interface(key, lambda: self._module_without_code(options))

    def declared_interface(self) -> Interface:
        """`interface`, from the cache if it is there."""
        return self._cached_interface("declared", lambda: records.Module(self.interface(), "none", {}))

    def _cached_interface(self, key: object, describe: Callable[[], records.Module]) -> Interface:
        name = cache.object_name(repr([self.digest, "interface", key]))
        stored = cache.read_object(name)
        module = records.decode(stored) if stored else None
        if module is None or any(
            self.external_digest(place) != old for place, old in module.external.items()
        ):
            try:
                module = call_in_background(as_weld_errors()(describe))
            except MissingPackageError as error:
                raise cache_miss(error, "description of this model") from None
            cache.write_object(name, records.encode(module))
        return module.interface

    def _module_without_code(self, options: LoadOptions) -> records.Module:
        with as_weld_errors():
            described = records.Module(self.interface(), options.tune, {})
            if len(described.interface.outputs) == 1:
                return described
            from weldnn.compiler.build import request_for

            try:
                file = self.read(request_for(options, options.pinned_shapes(), {}))
            except (NeedsStaticShapes, NeedsInputValue):
                return described
            external = {location: self.external_digest(location) for location in file.external_files}
            return records.Module(merged(described.interface, file.interface), options.tune, external)

    def save(self, path: str) -> None:
        """Write the model, with the supplied initialisers in it, unless it needs files of external data."""
        import onnx

        model = onnx.load_model_from_string(bytes(self.file.data()[:]))
        for tensor in model.graph.initializer:
            if tensor.name in self._initializers:
                tensor.CopyFrom(onnx.numpy_helper.from_array(self._initializers[tensor.name], tensor.name))
        if not any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            onnx.save(model, path, "protobuf")


def merged(declared: Interface, inferred: Interface) -> Interface:
    """The inferred interface, with the sizes that the file declares for outputs where inference finds none.

    The model's own interface distrusts those, but ONNX Runtime reports them, and applications read them.
    """
    outputs = []
    for stated, info in zip(declared.outputs, inferred.outputs):
        if stated.shape and info.shape and len(stated.shape) == len(info.shape):
            shape = tuple(other if size is None else size for size, other in zip(info.shape, stated.shape))
            info = dataclasses.replace(info, shape=shape)
        outputs.append(info)
    return dataclasses.replace(inferred, outputs=tuple(outputs))

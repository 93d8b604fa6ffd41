"""Where a model comes from. It is read again whenever another shape or input value needs its own code."""

from __future__ import annotations

import abc
import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from weldnn import formats
from weldnn.errors import InputError, InvalidModelError
from weldnn.runtime.file_bytes import FileBytes, HashedFile, digest_of

if TYPE_CHECKING:
    from weldnn.formats.request import ModelBytes, ModelFile, ReadRequest
    from weldnn.interface import Interface

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

# A model may have a file of external data for each tensor, more than a process can keep open.
_OPEN_EXTERNAL_FILES = 4


class Source(abc.ABC):
    # The hash of the content, which keys the cache. A source without one is not cached.
    digest: str | None = None
    # What `load` takes to find this model again, if anything.
    address: str | bytes | None = None
    # Where external data lies.
    folder: Path | None = None

    @abc.abstractmethod
    def read(self, request: ReadRequest) -> ModelFile: ...

    @abc.abstractmethod
    def describe(self, request: ReadRequest) -> Interface: ...

    def interface(self, signature: str | None = None) -> Interface:
        """What the model says of itself, even if it cannot be compiled."""
        from weldnn.formats.request import ReadRequest

        return self.describe(ReadRequest(signature=signature))

    def external_digest(self, location: str) -> str | None:
        """The digest of a file of external data as this source first found it. None if it is unreadable."""
        return None


class EncodedSource(Source):
    """A .tflite or .onnx file, wherever its bytes are."""

    @abc.abstractmethod
    def data(self) -> ModelBytes: ...

    def read(self, request: ReadRequest) -> ModelFile:
        return formats.read_model(self.data(), request)

    def describe(self, request: ReadRequest) -> Interface:
        return formats.describe_model(self.data(), request)


class BytesSource(EncodedSource):
    def __init__(self, data: bytes) -> None:
        self.address, self._data = data, memoryview(data)
        self.digest = digest_of(self._data)

    def data(self) -> ModelBytes:
        return self._data


class FileSource(EncodedSource):
    """Holds the file open and not in memory, so it may be deleted or replaced while the model is in use."""

    def __init__(self, path: str | Path) -> None:
        try:
            self._file = HashedFile(path, {})
            self.digest = self._file.digest()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidModelError(f"cannot read the model {str(path)!r}: {reason}") from None
        # Links are not resolved: external data lies beside the link, as the Hugging Face cache has it.
        self.path = Path(path).absolute()
        self.address = str(self.path)
        self.folder = self.path.parent
        # That cache links the external data, too, into the folder that the model's own link leads to.
        self._linked_folder = self.path.resolve().parent
        self._external_digests: dict[str, dict[int, bytes]] = {}

    def data(self) -> ModelBytes:
        return FileBytes(self._file)

    def read(self, request: ReadRequest) -> ModelFile:
        open_external = functools.lru_cache(_OPEN_EXTERNAL_FILES)(self._external_bytes)
        try:
            return super().read(dataclasses.replace(request, open_external=open_external))
        finally:
            # The files would otherwise stay open until the garbage collector finds the reader.
            open_external.cache_clear()

    def external_digest(self, location: str) -> str | None:
        try:
            return self._external_file(location).digest()
        except OSError:
            return None

    def _external_bytes(self, location: str) -> FileBytes:
        return FileBytes(self._external_file(location))

    def _external_file(self, location: str) -> HashedFile:
        folder = Path(os.path.realpath(self.path.parent))
        path = Path(os.path.realpath(folder / location))
        if not (path.is_relative_to(folder) or path.is_relative_to(self._linked_folder)):
            raise OSError(0, "It lies outside the model's folder")
        if path.exists() and not path.is_file():
            raise OSError(0, "It is not a file")
        return HashedFile(path, self._external_digests.setdefault(location, {}))


class HubSource(FileSource):
    def __init__(self, address: str) -> None:
        from weldnn.runtime.hub import HubFile

        self._hub_file = HubFile(address)
        super().__init__(self._hub_file.path)
        self.address = address

    def _external_bytes(self, location: str) -> FileBytes:
        self._hub_file.download_beside(location)
        return super()._external_bytes(location)


def open_source(model: ModelSource) -> EncodedSource:
    if isinstance(model, bytes | bytearray | memoryview):
        return BytesSource(bytes(model))
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}, wanted a path, bytes or an hf:// address")
    if isinstance(model, str) and model.startswith("hf://"):
        return HubSource(model)
    return FileSource(os.fsdecode(model))

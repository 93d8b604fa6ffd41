"""Where a model comes from. It is read again whenever another shape or input value needs its own code."""

from __future__ import annotations

import abc
import dataclasses
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import xxhash

from weldnn import formats
from weldnn.errors import InputError, InvalidModelError
from weldnn.runtime import platform

if TYPE_CHECKING:
    from weldnn.formats.request import ModelFile, ReadRequest
    from weldnn.interface import Interface

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

_CHUNK_BYTES = 1 << 18


class Source(abc.ABC):
    # Of the content, for the cache. A source without one is not cached.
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
        """Of a file of external data as it is now, or None if it cannot be read."""
        try:
            descriptor = platform.open_regular_file((self.folder or Path()) / location)
        except OSError:
            return None
        try:
            return _digest_of(descriptor)
        finally:
            os.close(descriptor)


class EncodedSource(Source):
    """A .tflite or .onnx file, wherever its bytes are."""

    @abc.abstractmethod
    def data(self) -> bytes: ...

    def read(self, request: ReadRequest) -> ModelFile:
        return formats.read_model(self.data(), self._located(request))

    def describe(self, request: ReadRequest) -> Interface:
        return formats.describe_model(self.data(), self._located(request))

    def _located(self, request: ReadRequest) -> ReadRequest:
        return request


class BytesSource(EncodedSource):
    def __init__(self, data: bytes) -> None:
        self.address = self._data = data
        self.digest = xxhash.xxh3_128_hexdigest(data)

    def data(self) -> bytes:
        return self._data


class FileSource(EncodedSource):
    """Holds the file open and not in memory, so it may be deleted or replaced while the model is in use."""

    def __init__(self, path: str | Path) -> None:
        try:
            self._descriptor = platform.open_regular_file(path)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            self.digest = _digest_of(self._descriptor)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidModelError(f"cannot read the model {str(path)!r}: {reason}") from None
        self._size = os.fstat(self._descriptor).st_size
        # Links are not resolved: external data lies beside the link, as the Hugging Face cache has it.
        self.path = Path(path).absolute()
        self.address = str(self.path)
        self.folder = self.path.parent
        self._linked_folder = self.path.resolve().parent

    def _located(self, request: ReadRequest) -> ReadRequest:
        return dataclasses.replace(request, folder=self.folder, linked_folder=self._linked_folder)

    def data(self) -> bytes:
        # Reads at an offset, since threads and forked children share the descriptor's position.
        data = b""
        while len(data) < self._size and (
            more := os.pread(self._descriptor, self._size - len(data), len(data))
        ):
            data += more
        if xxhash.xxh3_128_hexdigest(data) != self.digest:
            raise InvalidModelError(
                f"{str(self.path)!r} has been overwritten since it was loaded; load it again"
            )
        return data


def _digest_of(descriptor: int) -> str:
    digest, offset = xxhash.xxh3_128(), 0
    while chunk := os.pread(descriptor, _CHUNK_BYTES, offset):
        digest.update(chunk)
        offset += len(chunk)
    return digest.hexdigest()


def open_source(model: ModelSource) -> EncodedSource:
    if isinstance(model, bytes | bytearray | memoryview):
        return BytesSource(bytes(model))
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}, wanted a path, bytes or an hf:// address")
    if isinstance(model, str) and model.startswith("hf://"):
        from weldnn.runtime.hub import HubSource

        return HubSource(model)
    return FileSource(os.fsdecode(model))

"""The disk cache of compiled models. It holds native code, so it trusts no file that it cannot vouch for.

An entry is one file: the length of a JSON header, the header, the blobs, and a checksum of all that and
of the entry's name. No fault here reaches the caller: a bad entry is a miss, and a failed write is logged.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from weldnn import limits, settings
from weldnn.backends.base import Artifact
from weldnn.runtime import platform

_log = logging.getLogger(__name__)
_ENTRY, _UNFINISHED = ".weldnn", ".weldnn-unfinished"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 16
# A file that is still unfinished after this long was left by a writer that died.
_ABANDONED_SECONDS = 3600
_MOST_ENTRIES = 2000
_PIECE_BYTES = 1 << 18


@dataclass
class Entry:
    description: dict[str, Any]
    artifacts: list[Artifact] = field(default_factory=list)


@dataclass(frozen=True)
class CacheInfo:
    """`folder` is None where there is neither a home nor `WELDNN_CACHE_DIR`."""

    folder: Path | None
    entries: int
    size: int
    size_limit: int


@functools.cache
def _compiler_digest() -> str:
    """Of weldnn's own source, so that no edit or upgrade ever meets code that another version compiled."""
    root = Path(__file__).parents[1]
    digest = xxhash.xxh3_128()
    for place, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        # Some installations keep only compiled modules, beside where the source would be.
        for name in sorted(name for name in names if name.endswith((".py", ".pyc"))):
            with open(os.path.join(place, name), "rb", buffering=0) as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest()


def entry_name(model_digest: str, *details: object) -> str:
    """`details` are JSON values: all else that the compiled code depends on."""
    variant = xxhash.xxh3_128_hexdigest(json.dumps([_compiler_digest(), *details]).encode())
    return f"{model_digest}-{variant}{_ENTRY}"


def read(name: str) -> Entry | None:
    place = settings.cache_path()
    if place is None or not settings.cache_megabytes():
        return None
    try:
        with open(platform.open_regular_file(place / name), "rb") as file:
            entry = _parse(file, name)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        _log.warning("ignoring the cache entry %s: %s", place / name, error)
        return None
    # The time of last use decides what is evicted.
    with contextlib.suppress(OSError):
        os.utime(place / name)
    return entry


def _parse(file: io.BufferedReader, name: str) -> Entry:
    status = os.fstat(file.fileno())
    if not platform.is_trusted(status):
        raise ValueError("another user could have written it")
    start = file.read(_LENGTH_BYTES)
    text = file.read(min(int.from_bytes(start, "little"), status.st_size))
    digest = xxhash.xxh3_128(name.encode() + start + text)
    header = json.loads(text)
    lengths = [length for _, blobs in header["artifacts"] for length in blobs.values()]
    if min(lengths, default=0) < 0 or file.tell() + sum(lengths) + _CHECKSUM_BYTES != status.st_size:
        raise ValueError("it has the wrong length")
    artifacts = []
    for description, blobs in header["artifacts"]:
        artifacts.append(Artifact(description, {key: platform.allocate(size) for key, size in blobs.items()}))
        for blob in artifacts[-1].blobs.values():
            # Piece by piece, so that the checksum reads what is still in the processor's cache.
            for piece in (blob[start : start + _PIECE_BYTES] for start in range(0, len(blob), _PIECE_BYTES)):
                file.readinto(piece)
                digest.update(piece)
    if file.read() != digest.digest():
        raise ValueError("its checksum is wrong")
    return Entry(header["description"], artifacts)


def write(name: str, entry: Entry) -> None:
    import tempfile

    place, room = settings.cache_path(), settings.cache_megabytes() << 20
    artifacts = [
        [artifact.description, {key: len(blob) for key, blob in artifact.blobs.items()}]
        for artifact in entry.artifacts
    ]
    text = json.dumps({"description": entry.description, "artifacts": artifacts}).encode()
    pieces: list[Any] = [len(text).to_bytes(_LENGTH_BYTES, "little"), text]
    pieces += [blob for artifact in entry.artifacts for blob in artifact.blobs.values()]
    room -= sum(map(len, pieces)) + _CHECKSUM_BYTES
    if place is None or room < 0:
        return
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(place, name, room)
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=place)
        try:
            digest = xxhash.xxh3_128(name.encode())
            with open(descriptor, "wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
                file.write(digest.digest())
            os.replace(unfinished, place / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)
    except OSError as error:
        _log.warning("cannot write to the cache in %s, so the next start compiles again: %s", place, error)


def _files(place: Path | None, suffix: str) -> list[tuple[Path, os.stat_result]]:
    """The most recently used first. Files of other names are not ours, and are never touched."""
    found = []
    for path in place.glob(f"*{suffix}") if place else ():
        # Another process may evict it meanwhile.
        with contextlib.suppress(OSError):
            found.append((path, path.lstat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def _evict(place: Path, newcomer: str, room: int) -> None:
    """Make way for an entry. One model's many shapes push out each other, and not the other models."""
    doomed = [
        path
        for path, status in _files(place, _UNFINISHED)
        if time.time() - status.st_mtime > _ABANDONED_SECONDS
    ]
    files = [(path, status) for path, status in _files(place, _ENTRY) if path.name != newcomer]
    model = newcomer.partition("-")[0]
    surplus = {*[path for path, _ in files if path.name.startswith(model)][limits.CACHED_VARIANTS - 1 :]}
    for count, (path, status) in enumerate((file for file in files if file[0] not in surplus), 1):
        room -= status.st_size
        if room < 0 or count >= _MOST_ENTRIES:
            doomed.append(path)
    for path in (*doomed, *surplus):
        with contextlib.suppress(OSError):
            path.unlink()


def info() -> CacheInfo:
    sizes = [status.st_size for _, status in _files(settings.cache_path(), _ENTRY)]
    return CacheInfo(settings.cache_path(), len(sizes), sum(sizes), settings.cache_megabytes() << 20)


def clear() -> None:
    """Remove every entry. Loaded models go on working. A read-only folder raises `OSError`."""
    for path, _ in _files(settings.cache_path(), _ENTRY) + _files(settings.cache_path(), _UNFINISHED):
        path.unlink(missing_ok=True)

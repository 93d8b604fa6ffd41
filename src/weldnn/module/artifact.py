"""What a backend makes of a graph, and the cache stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from weldnn.runtime import platform

# Each blob starts on a cache line. At least `SLACK` readable bytes follow it, so that a kernel can load a
# whole vector at the end of a row without a mask.
ALIGNMENT, SLACK = 64, 512


@dataclass
class Artifact:
    """Compiled code and packed weights.

    `description` is JSON. Each blob is a `memoryview` of bytes or, until it is stored, a `LazyBlob`. Loaded
    blobs start on a 64-byte boundary, and must not be written to.
    """

    description: dict[str, Any]
    blobs: dict[str, Any] = field(default_factory=dict)


class LazyBlob(NamedTuple):
    """A blob that is made piece by piece as it is stored, so that weights are never in memory twice."""

    nbytes: int
    pieces: Callable[[], Iterable[np.ndarray]]


def pieces_of(blob: LazyBlob | memoryview) -> Iterator[np.ndarray]:
    """The bytes of a blob, in order."""
    for piece in blob.pieces() if isinstance(blob, LazyBlob) else [np.asarray(blob)]:
        yield np.ascontiguousarray(piece).reshape(-1).view(np.uint8)


def bytes_of(blob: LazyBlob | memoryview) -> bytes:
    return b"".join(piece.data for piece in pieces_of(blob))


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def place_in_memory(artifacts: Sequence[Artifact]) -> None:
    """Make the blobs ready to load without the cache.

    Each is dropped once it is made, and equal ones are one.
    """
    block = platform.allocate(
        sum(aligned(blob.nbytes) for each in artifacts for blob in each.blobs.values()) + SLACK
    )
    known: dict[bytes, memoryview] = {}
    start = 0
    for blobs in (artifact.blobs for artifact in artifacts):
        for name in blobs:
            stop = start
            for piece in pieces_of(blobs[name]):
                block[stop : stop + len(piece)] = piece.data
                stop += len(piece)
            made = block[start:stop]
            blobs[name] = known.setdefault(xxhash.xxh3_128_digest(made), made)
            start = aligned(stop) if blobs[name] is made else start

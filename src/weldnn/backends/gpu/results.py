"""The tuner's results for one device and driver: a small file for each kernel, so writers never conflict."""

from __future__ import annotations

import contextlib
import os
import tempfile

import msgspec
import xxhash

from weldnn import settings
from weldnn.log import logger


class TunedChoice(msgspec.Struct):
    """The fastest candidate's label, and the tuner's budget at the time. An untuned kernel has neither."""

    choice: str = ""
    tried: int = 0


class TuningResults:
    def __init__(self, device: str) -> None:
        cache = settings.cache_path()
        self._folder = cache and cache / "tuning" / xxhash.xxh3_64_hexdigest(device.encode())
        self._fresh: dict[str, TunedChoice] = {}

    def get(self, key: str) -> TunedChoice:
        if self._folder and key not in self._fresh:
            with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
                return msgspec.json.decode((self._folder / f"{key}.json").read_bytes(), type=TunedChoice)
        return self._fresh.get(key, TunedChoice())

    def put(self, key: str, result: TunedChoice) -> None:
        self._fresh[key] = result
        if self._folder is None:
            return
        try:
            self._folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(msgspec.json.encode(result))
            os.replace(file.name, self._folder / f"{key}.json")
        except OSError as error:
            logger(__name__).warning("cannot store a tuning result in %s: %s", self._folder, error)

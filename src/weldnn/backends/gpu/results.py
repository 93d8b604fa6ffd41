"""The tuner's results for one device and driver: a small file for each kernel, so writers never conflict."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from typing import NamedTuple

import xxhash

from weldnn import settings

_log = logging.getLogger(__name__)


class TunedChoice(NamedTuple):
    """`choice` is only ever compared with the names of candidates. `tried` is the budget that found it."""

    choice: str
    tried: int


class TuningResults:
    def __init__(self, device: str) -> None:
        cache = settings.cache_path()
        self._folder = cache and cache / "tuning" / xxhash.xxh3_64_hexdigest(device.encode())
        self._fresh: dict[str, TunedChoice] = {}

    def get(self, key: str) -> TunedChoice | None:
        if key in self._fresh or self._folder is None:
            return self._fresh.get(key)
        try:
            stored = json.loads((self._folder / f"{key}.json").read_bytes())
            return TunedChoice(str(stored["choice"]), int(stored["tried"]))
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def put(self, key: str, result: TunedChoice) -> None:
        self._fresh[key] = result
        if self._folder is None:
            return
        try:
            self._folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
                json.dump(result._asdict(), file)
            os.replace(file.name, self._folder / f"{key}.json")
        except OSError as error:
            _log.warning("cannot store a tuning result in %s: %s", self._folder, error)

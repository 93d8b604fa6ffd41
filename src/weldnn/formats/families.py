"""Imports only the files of converters, called families, that a model needs."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable, Mapping

from weldnn.runtime import platform

# A family registers its converters while it is imported, and no other thread may call them before it is done.
_lock = platform.Lock()


def import_families(
    package: str, families: Iterable[str], converters: Mapping[str, object], operators: Collection[str] | None
) -> None:
    """Import families in turn, until `converters` has all of `operators`. None imports every family."""
    with _lock:
        for family in families:
            if operators is not None and all(name in converters for name in operators):
                break
            importlib.import_module(f"{package}.{family}")

"""The environment variables that weldnn reads."""

from __future__ import annotations

import os
import re
from pathlib import Path

from weldnn.errors import InputError
from weldnn.runtime import platform


def backends() -> list[str] | None:
    """`WELDNN_BACKENDS`: names with commas between them, in place of the default list."""
    return [name.strip() for name in os.environ.get("WELDNN_BACKENDS", "").split(",") if name.strip()] or None


def cache_path() -> Path | None:
    """`WELDNN_CACHE_DIR`, or else the user's cache folder, if the user has a home."""
    if chosen := os.environ.get("WELDNN_CACHE_DIR"):
        return Path(chosen).absolute()
    folder = platform.user_cache_folder()
    return folder and folder / "weldnn"


def cache_megabytes() -> int:
    """`WELDNN_CACHE_MB`: the most that the cache may hold. 0 turns it off."""
    text = os.environ.get("WELDNN_CACHE_MB") or "2048"
    if not text.isdecimal():
        raise InputError(f"WELDNN_CACHE_MB is {text!r}, wanted a whole number of megabytes")
    return int(text)


def cpu() -> str | None:
    """`WELDNN_CPU`: a lower instruction set than the processor's own."""
    return os.environ.get("WELDNN_CPU") or None


def dump_folder() -> Path | None:
    folder = os.environ.get("WELDNN_DUMP")
    return Path(folder) if folder else None


def dump(name: str, text: str) -> None:
    """Save one stage of compilation, if `WELDNN_DUMP` asks for that."""
    if folder := dump_folder():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / re.sub(r"[^\w.-]", "_", name)).write_text(text, encoding="utf-8")

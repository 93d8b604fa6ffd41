"""Tables and quantities as text, for the terminal and for the HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class TextTable:
    """A column whose title starts with ">" is right-aligned."""

    titles: Sequence[str]
    rows: Sequence[Sequence[object]]


def duration(seconds: float) -> str:
    """At least three digits, in the unit that people use for it."""
    if seconds >= 1:
        value, unit = seconds, "s"
    elif seconds >= 0.01:
        value, unit = seconds * 1e3, "ms"
    else:
        value, unit = seconds * 1e6, "us"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def megabytes(size: int) -> str:
    return f"{size / 2**20:.1f} MB"


def tensor_type(dtype: object, shape: Sequence[object] | None) -> str:
    sizes = "..." if shape is None else ", ".join("?" if size is None else str(size) for size in shape)
    return f"{dtype}[{sizes}]"

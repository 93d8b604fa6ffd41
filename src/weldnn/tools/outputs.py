"""A run's outputs, summarised or saved."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.errors import InputError, printable
from weldnn.tools.inputs import Arrays

# The summary of a larger array leaves out its values.
_MOST_VALUES = 4096


@contextlib.contextmanager
def open_archive(path: Path | None) -> Iterator[Callable[[Arrays], None]]:
    """Gives a function that adds arrays to a .npz file. An older file stays unless something is saved."""
    if path is None:
        yield lambda arrays: None
        return
    import tempfile
    import zipfile

    if not path.parent.is_dir():
        raise InputError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
    with tempfile.TemporaryDirectory(prefix=".weldnn-", dir=path.parent) as scratch:
        unfinished = Path(scratch, path.name)
        with zipfile.ZipFile(unfinished, "w") as archive:

            def save(arrays: Arrays) -> None:
                # numpy.savez would need every result in memory, and mistakes some names for its own options.
                for name, array in arrays.items():
                    with archive.open(f"{printable(name)}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)

            yield save
        if archive.filelist:
            unfinished.replace(path)


def named_arrays(outputs: Mapping[str, Any]) -> Arrays:
    """Those of a sequence are named like "boxes[0]". An empty optional has none."""
    arrays: Arrays = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{place}]": array for place, array in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def summarize(array: np.ndarray) -> dict[str, Any]:
    summary: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
    if array.dtype.kind == "c":
        return summary
    numbers = array if array.dtype.kind in "iub" else array.astype(np.float64)
    if array.size:
        with np.errstate(all="ignore"):
            summary |= {name: getattr(numbers, name)().item() for name in ("min", "max", "mean")}
    return summary | ({"values": numbers.tolist()} if array.size <= _MOST_VALUES else {})

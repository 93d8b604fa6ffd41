"""`weldnn run`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from weldnn.cli import terminal
from weldnn.cli.inputs import Arrays, InputFiles
from weldnn.cli.labels import Labels
from weldnn.cli.options import Feeding, Loading
from weldnn.cli.terminal import Report
from weldnn.errors import InputError

# Outputs with more values than this are summarised.
_MOST_LISTED, _MOST_IN_JSON = 12, 4096


def run(
    loading: Loading,
    feeding: Feeding,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line. Prints the best classes.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many classes to print.")] = 5,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.npz",
            help="Save the outputs by name. With a folder of inputs, the names are FILE/OUTPUT.",
        ),
    ] = None,
) -> Report:
    """Run a model on an input, or on every file in a folder.

    An image is resized, laid out and quantised for the model. In a folder, a bad file is reported and the
    rest are kept.

    `weldnn run mobilenet.tflite --input cat.jpg --labels labels.txt`
    """
    names = labels and Labels(labels)
    if output and output.suffix != ".npz":
        raise InputError(f"--output is {str(output)!r}, wanted a name that ends in .npz")
    with loading.load() as model, _archive(output) as save:

        def run_once(files: InputFiles, prefix: str = "") -> dict[str, Any]:
            model.reset()
            outputs = model.run(files.read())
            result: dict[str, Any] = {"outputs": {name: _summary(array) for name, array in outputs.items()}}
            if names:
                result["top"] = names.best(outputs, model.outputs, top)
            save({prefix + name: array for name, array in outputs.items()})
            return result

        files = feeding.files(model.interface)
        if model.inputs and not files.sources:
            raise InputError(f"give --input; the model's inputs are {[info.name for info in model.inputs]}")
        if any(Path(file).is_dir() for _, file in files.sources):
            return _run_folder(files, run_once, {path.resolve() for path in (labels, output) if path})
        result = run_once(files)
    return Report(result, _lines(result))


def _run_folder(
    files: InputFiles, run_once: Callable[[InputFiles, str], dict[str, Any]], skipped: set[Path]
) -> Report:
    folders = [(name, file) for name, file in files.sources if Path(file).is_dir()]
    if len(folders) > 1:
        raise InputError("only one --input can be a folder; put several inputs in each .npz file in it")
    name, folder = folders[0]
    others = [source for source in files.sources if source not in folders]
    paths = [
        str(path.relative_to(folder))
        for path in sorted(Path(folder).rglob("*"))
        if not path.is_dir() and path.resolve() not in skipped
    ]
    paths = [path for path in paths if "/." not in f"/{path}"]
    if not paths:
        raise InputError(f"the folder {folder!r} has no files")
    results, failures, lines = {}, {}, []
    with terminal.progress("Running") as advance, contextlib.suppress(KeyboardInterrupt):
        for done, path in enumerate(paths):
            advance(done, len(paths))
            sources = [*others, (name, str(Path(folder, path)))]
            try:
                result = results[path] = run_once(dataclasses.replace(files, sources=sources), f"{path}/")
                lines += [path, *(f"  {line}" for line in _lines(result))]
            except InputError as error:
                failures[path] = str(error)
                terminal.note(f"skipped {path}: {error}")
    left = len(paths) - len(results)
    failure = f"{left} of {len(paths)} files gave no result" if left else ""
    return Report({"results": results, "failures": failures}, lines, failure)


@contextlib.contextmanager
def _archive(path: Path | None) -> Iterator[Callable[[Arrays], None]]:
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
                    with archive.open(f"{terminal.printable(name)}.npy", "w", force_zip64=True) as member:
                        np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)

            yield save
        if archive.filelist:
            unfinished.replace(path)


def _summary(array: np.ndarray) -> dict[str, Any]:
    summary: dict[str, Any] = {"dtype": array.dtype.name, "shape": array.shape}
    if array.dtype.kind == "c":
        return summary
    numbers = array if array.dtype.kind in "iub" else array.astype(np.float64)
    if array.size:
        with np.errstate(all="ignore"):
            summary |= {
                "min": numbers.min().item(),
                "max": numbers.max().item(),
                "mean": numbers.mean().item(),
            }
    return summary | ({"values": numbers.tolist()} if array.size <= _MOST_IN_JSON else {})


def _lines(result: dict[str, Any]) -> list[str]:
    if "top" in result:
        has_rows = any(entry["row"] for entry in result["top"])
        return [
            f"row {entry['row']}  " * has_rows
            + f"{entry['probability']:6.1%}  {entry['class']:4}  {entry['label']}"
            for entry in result["top"]
        ]
    lines = []
    for name, summary in result["outputs"].items():
        if "values" in summary and np.prod(summary["shape"]) <= _MOST_LISTED:
            shown = [
                f"{value:.6g}" if type(value) is float else str(value)
                for value in np.ravel(summary["values"]).tolist()
            ]
        else:
            shown = [f"{key} {summary[key]:.6g}" for key in ("min", "mean", "max") if key in summary]
        lines.append(
            f"{name}  {terminal.tensor_type(summary['dtype'], summary['shape'])}  {', '.join(shown)}"
        )
    return lines

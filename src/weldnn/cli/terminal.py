"""What commands print. Results go to standard output; progress, warnings and errors to standard error.

Names come from models and files, so all text is escaped here and none is read as markup.
"""

import contextlib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from weldnn.errors import printable

_UNLIMITED_WIDTH = 10_000


@dataclass
class Table:
    """A column whose title starts with ">" is set to the right."""

    titles: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Report:
    """A command's result for programs, the same for people, and the reason if it failed."""

    data: dict[str, Any]
    text: Sequence[str | Table] = field(default=())
    failure: str = ""


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_finite(report.data | {"error": report.failure or None}), indent=2))
    else:
        for part in report.text:
            _print_table(part) if isinstance(part, Table) else print(printable(part))
    if report.failure:
        sys.stdout.flush()
        note(f"error: {report.failure}")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print_table(table: Table) -> None:
    import rich.console
    import rich.table
    import rich.text

    drawn = rich.table.Table(box=None, pad_edge=False)
    for title in table.titles:
        is_number = title.startswith(">")
        drawn.add_column(
            title.removeprefix(">"),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    for row in table.rows:
        drawn.add_row(*(rich.text.Text(printable(str(cell))) for cell in row))
    # In a pipe a row stays on one line, for grep.
    console = rich.console.Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(drawn)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n")


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[int, int], None]]:
    """A bar, on a terminal only. Inside, call the result with the count that is done and the total."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    import rich.console
    import rich.progress

    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    # No thread redraws it, as that would disturb timings.
    with rich.progress.Progress(
        *columns, console=rich.console.Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task(activity, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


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


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


LOG_HANDLER = _LogHandler()

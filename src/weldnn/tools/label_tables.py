"""Label files that are tables: which column has the classes' names, and which their numbers."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from weldnn.errors import InputError

# Headings are compared in lower case, without spaces or punctuation. The first of these that is there wins.
_NAME_HEADINGS = ("displayname", "name", "label", "classname", "class", "labelname", "categoryname")
_NUMBER_HEADING = re.compile(r"(class|label|category|target|output)?(index|idx|id|number|num|no|nr)?|#")


def _whole_number(cell: str) -> int | None:
    """Spreadsheets, pandas and NumPy may write 3 as 3.0, 3,0 or 3.0e+00."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


@dataclass
class Column:
    """`heading` is None in a table without headings. `cells` are by their line in the file."""

    place: int
    heading: str | None
    cells: dict[int, str]

    def __str__(self) -> str:
        return f"column {self.heading!r}" if self.heading else f"column {self.place + 1}"

    @functools.cached_property
    def numbers(self) -> list[int]:
        return [number for number in map(_whole_number, self.cells.values()) if number is not None]

    @property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers. One mistyped cell must not turn a numeric column into text."""
        return 2 * len(self.numbers) > len(self.cells)

    @property
    def fault(self) -> str | None:
        """Why the cells cannot be class numbers, or None if they can."""
        first_lines: dict[int, int] = {}
        for line, cell in self.cells.items():
            number = _whole_number(cell)
            if number is None or number < 0:
                return f"line {line} has {cell!r} in {self}, wanted a class number"
            if first_lines.setdefault(number, line) != line:
                return f"lines {first_lines[number]} and {line} both have the number {number} in {self}"
        return None


@dataclass
class LabelTable:
    names: list[str]
    # The columns whose heading or content says that they hold class numbers.
    numberings: list[Column]
    # If there are none, those that could: they may as well be ranks, prices or counts.
    doubtful: list[Column]


def read_table(text: str, is_csv: bool) -> LabelTable | None:
    """None if the text is a list. Names may have commas, so a file that is not CSV needs a numeric column."""
    columns = _columns(text)
    numeric = [column for column in columns if column.is_numeric]
    has_headings = any(column.heading for column in columns)
    if not (numeric and len(columns) > 1) and not (is_csv and has_headings):
        return None
    named_by = _name_columns(columns)
    rows = zip(*(column.cells.values() for column in named_by))
    names = [", ".join(filter(None, row)) for row in rows]
    numeric = [column for column in numeric if column not in named_by]
    claimed = [column for column in numeric if _is_number_heading(column.heading or "")]
    claimed = claimed or [column for column in numeric if _looks_like_numbering(column)]
    if not claimed:
        usable = [column for column in numeric if not column.fault]
        return LabelTable(names, [], usable) if has_headings else LabelTable(names, usable, [])
    if all(column.fault for column in claimed):
        raise InputError(claimed[0].fault)
    return LabelTable(names, [column for column in claimed if not column.fault], [])


def _columns(text: str) -> list[Column]:
    """Without the titles and comments above the table, and without empty rows and columns."""
    lines = text.split("\n")
    # Names have commas more often than semicolons or tabs, so the comma loses a tie.
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for cells in reader:
            if any(row := [" ".join(cell.split()) for cell in cells]):
                rows[reader.line_num] = row
    except csv.Error:
        return []
    heading_line = _heading_line(rows)
    headings = rows.get(heading_line, [])
    rows = {line: row for line, row in rows.items() if line > heading_line}
    if len(list(filter(None, headings))) == 1 and not _known_headings(headings):
        # That was a title.
        headings = []
    width = len(headings) or min(map(len, rows.values()), default=0)
    # Surplus cells are parts of a name that was not quoted: "0,tench, Tinca tinca" or "tench, Tinca tinca,0".
    ends_in_numbers = width > 1 and all(_whole_number(row[-1]) is not None for row in rows.values())
    name_place = width - 2 if ends_in_numbers else width - 1
    for row in rows.values():
        row += [""] * (width - len(row))
        parts = slice(name_place, name_place + 1 + len(row) - width)
        row[parts] = [f"{delimiter.strip()} ".join(filter(None, row[parts]))]
    return [
        Column(place, headings[place] if headings else None, dict(zip(rows, cells)))
        for place, cells in enumerate(zip(*rows.values()))
        if any(cells)
    ]


def _heading_line(rows: dict[int, list[str]]) -> int:
    """The row with the most known headings, or else the last before the numbers start. 0 if there is none."""
    wordy = [line for line, row in rows.items() if all(_whole_number(cell) is None for cell in row)]
    # Where no row has a number, "no" or "target" is a class, and only a heading of names counts.
    candidates = [line for line in wordy if len(wordy) < len(rows) or _has_name_heading(rows[line])]
    best = max(candidates, key=lambda line: _known_headings(rows[line]), default=0)
    if best and _known_headings(rows[best]):
        return best
    leading = list(itertools.takewhile(set(wordy).__contains__, rows))
    return leading[-1] if leading and 2 * len(leading) <= len(rows) else 0


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower()) or heading


def _is_number_heading(heading: str) -> bool:
    return bool(heading and _NUMBER_HEADING.fullmatch(_key(heading)))


def _has_name_heading(row: Sequence[str]) -> bool:
    return any(_key(cell) in _NAME_HEADINGS for cell in row)


def _known_headings(row: Sequence[str]) -> int:
    return sum(_key(cell) in _NAME_HEADINGS or _is_number_heading(cell) for cell in row)


def _name_columns(columns: Sequence[Column]) -> list[Column]:
    """The one that is headed as the names, or else all that hold text."""
    textual = [column for column in columns if not column.is_numeric]
    for wanted in _NAME_HEADINGS:
        for column in columns:
            # Numbers under "label" or "class" are names only if nothing else is, as for a reader of digits.
            is_numbering = column.is_numeric and _is_number_heading(wanted) and bool(textual)
            if _key(column.heading or "") == wanted and not is_numbering:
                return [column]
    if not textual and columns[-1].heading:
        raise InputError("no column holds names")
    return textual or [columns[-1]]


def _looks_like_numbering(column: Column) -> bool:
    """Whether it is the first column and counts from 0 or 1, or has each number from 0 up."""
    numbers = column.numbers
    return (column.place == 0 and min(numbers) <= 1) or sorted(numbers) == list(range(len(numbers)))

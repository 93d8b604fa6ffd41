"""Label files, and the best classes of a result."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from weldnn.cli.inputs import real_values
from weldnn.errors import InputError
from weldnn.interface import TensorInfo

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;.)=|]\s*|\s+-\s+|\s+)(.*)")
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")
# What lists call the extra first class of TensorFlow's classifiers.
_BACKGROUND = ("background", "__background__", "dummy")
_NAME_COLUMNS = ("display_name", "name", "label", "class_name", "class")
_NUMBER_COLUMNS = ("index", "id", "number", "class_id")


class Labels:
    """One name a line, in the classes' order or each after its class's number; or a table with headings."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"cannot read the labels {self._path!r}: {error.strerror}") from None
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise InputError(f"the labels {self._path!r} are not UTF-8 text; save them again as UTF-8")
        is_table = path.suffix.lower() in (".csv", ".tsv")
        lines = (is_table and _table_lines(text)) or text.removesuffix("\n").split("\n")
        self._lines = [line.strip() for line in lines]
        self._filled = [line for line in self._lines if line]
        self._numbered = _by_number(self._filled)

    def _names(self, count: int) -> Mapping[int, str] | None:
        """The names for a model with this many classes, or None if they do not fit it."""
        if self._numbered:
            first, last = min(self._numbered), max(self._numbered)
            if last == count - 1:
                return self._numbered
            if last == count and (first or self._numbered[0].lower() in _BACKGROUND):
                return {number - 1: name for number, name in self._numbered.items()}
            # Unless the numbers are part of the names, as in "1 euro", "2 euros" and "5 euros".
            if len(self._numbered) != count or len(self._filled) != count:
                return None
        # An empty line is either noise or a class without a name.
        candidates = [self._filled, self._lines]
        if self._filled and self._filled[0].lower() in _BACKGROUND:
            candidates.append(self._filled[1:])
        return next((dict(enumerate(names)) for names in candidates if len(names) == count), None)

    def best(
        self, outputs: Mapping[str, np.ndarray], infos: Sequence[TensorInfo], count: int
    ) -> list[dict[str, Any]]:
        """The top classes of each row of the first output that has a score for every label."""
        shapes = {info.name: outputs[info.name].shape for info in infos}
        for info in infos:
            batch, *sizes = shapes[info.name] if len(shapes[info.name]) > 1 else (1, *shapes[info.name])
            classes = max(sizes, default=0)
            if classes and classes == np.prod(sizes) and (names := self._names(classes)):
                rows = real_values(outputs[info.name], info).reshape(batch, classes)
                return [
                    {"row": row, **entry}
                    for row, scores in enumerate(rows)
                    for entry in _top(scores, names, count)
                ]
        found = (
            f"labels numbered up to {max(self._numbered)}"
            if self._numbered
            else f"{len(self._filled)} labels"
        )
        given = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
        raise InputError(
            f"{self._path!r} has {found}, wanted one line for each class; the model gives {given}"
        )


def _table_lines(text: str) -> list[str]:
    """A line for each row under the heading of the names. Empty if there is no such heading."""
    try:
        cells = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
        rows = [[" ".join(cell.split()) for cell in row] for row in cells if "".join(row).strip()]
    except csv.Error:
        return []
    for place, row in enumerate(rows):
        headings = [cell.lower() for cell in row]
        numbers, names = (
            [title for title in titles if title in headings] for titles in (_NUMBER_COLUMNS, _NAME_COLUMNS)
        )
        if names:
            records = (dict(zip(headings, row)) for row in rows[place + 1 :])
            return [
                f"{record.get(numbers[0], '').removesuffix('.0') if numbers else number}: "
                + record.get(names[0], "")
                for number, record in enumerate(records)
            ]
    return []


def _by_number(lines: Sequence[str]) -> dict[int, str]:
    """Empty unless every line but a heading starts with a number of its own, from 0 or 1."""
    matches = list(itertools.dropwhile(lambda match: match is None, map(_NUMBERED.fullmatch, lines)))
    names = {int(match[1]): match[2] for match in matches if match}
    is_numbered = len(names) == len(matches) > len(lines) // 2 and min(names) <= 1
    return names if is_numbered else {}


def _top(scores: np.ndarray, names: Mapping[int, str], count: int) -> list[dict[str, Any]]:
    probabilities = scores
    if scores.min() < 0 or scores.max() > 1:
        # These are logits.
        probabilities = np.exp(scores - scores.max())
        probabilities /= probabilities.sum()
    top = []
    for number in np.argsort(-scores, kind="stable")[:count].tolist():
        name = names.get(number) or f"class {number}"
        label = quoted[2] if (quoted := _QUOTED.fullmatch(name)) else name
        top.append(
            {"class": number, "label": label, "probability": probabilities[number], "score": scores[number]}
        )
    return top

"""Label files, and the best classes of a result."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from weldnn.errors import InputError
from weldnn.interface import TensorInfo
from weldnn.tools.inputs import real_values
from weldnn.tools.label_tables import LabelTable, read_table

Names: TypeAlias = Mapping[int, str]

_NUMBER = r"(?P<number>[0-9]{1,9})"
# ImageNet's names are often passed around as a printed Python dict, with braces and quotes.
_NUMBER_FIRST = re.compile(rf"[{{\[(]?{_NUMBER}(?:\s*[:,;.)\]=|]\s*|\s+-\s+|\s+)(?P<name>.*)")
_NUMBER_LAST = re.compile(rf"(?P<name>.*?[^\s:=|])[\s:=|]+{_NUMBER},?")
_QUOTED = re.compile(r"""(["'])(.*)\1[,}]?""")
# What lists call the extra first class of TensorFlow's classifiers.
_BACKGROUND = ("background", "__background__", "dummy")


class Labels:
    """One name a line, in the classes' order or each with its class's number; or a table."""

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
        self._lines = [line.strip() for line in text.removesuffix("\n").split("\n")]
        self._filled = [line for line in self._lines if line]
        self._numbered = _by_number(self._filled)
        try:
            self._table = read_table(text, is_csv=path.suffix.lower() in (".csv", ".tsv"))
        except InputError as error:
            raise InputError(f"in the labels {self._path!r}, {error}") from None

    def _names(self, count: int) -> Names | None:
        """The names for a model with this many classes, or None if they do not fit it."""
        if self._table:
            return self._table_names(self._table, count)
        if self._numbered:
            if names := _numbered_classes(self._numbered, count):
                return names
            # The numbers may be part of the names, as in "1 euro", "2 euros" and "5 euros".
            if len(self._numbered) != len(self._filled):
                return None
        # An empty line is either noise or a class without a name.
        return _listed_classes(self._filled, count) or _listed_classes(self._lines, count)

    def _table_names(self, table: LabelTable, count: int) -> Names | None:
        readings = {
            str(column): names
            for column in (*table.numberings, *table.doubtful)
            if (names := _numbered_classes(dict(zip(column.numbers, table.names)), count))
        }
        # Rising numbers that are not positions keep the rows' order: COCO's 80 classes have ids from 1 to 90.
        numberings = [column.numbers for column in table.numberings]
        has_only_ids = not readings and all(ids == sorted(ids) and ids[0] > 0 for ids in numberings)
        if (has_only_ids or not numberings) and (names := _listed_classes(table.names, count)):
            readings["the order of the rows"] = names
        first, *others = readings or [""]
        for other in others:
            if readings[other] != readings[first]:
                raise InputError(
                    f"in the labels {self._path!r}, {first} and {other} number the classes differently; "
                    "keep only one column of numbers, headed 'index', or none for the order of the rows"
                )
        return readings.get(first)

    def _summary(self) -> str:
        if self._table is None:
            found = f"{len(self._numbered or self._filled)} labels"
            numbers = self._numbered
            return found + (f" numbered from {min(numbers)} to {max(numbers)}" if numbers else "")
        ranges = (
            f", numbered from {min(column.numbers)} to {max(column.numbers)} in {column}"
            for column in self._table.numberings
        )
        return f"{len(self._table.names)} labels{''.join(ranges)}"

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
        given = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
        raise InputError(
            f"{self._path!r} has {self._summary()}, wanted one line for each class; the model gives {given}"
        )


def _numbered_classes(names: Names, count: int) -> Names | None:
    """Numbers may have gaps and count from 0 or 1. The largest tells which, as it must be the last class."""
    if max(names) == count - 1:
        return names
    if max(names) == count and (0 not in names or names[0].lower() in _BACKGROUND):
        return {number - 1: name for number, name in names.items() if number}
    return None


def _listed_classes(names: Sequence[str], count: int) -> Names | None:
    if len(names) == count + 1 and names[0].lower() in _BACKGROUND:
        names = names[1:]
    return dict(enumerate(names)) if len(names) == count else None


def _by_number(lines: Sequence[str]) -> Names:
    """Empty unless every line but a heading starts, or ends, with a number of its own, from 0 or 1."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = list(itertools.dropwhile(lambda match: match is None, map(pattern.fullmatch, lines)))
        names = {int(match["number"]): match["name"] for match in matches if match}
        # In "class 1", "class 10" and "class 2", the number is what tells the names apart. A few names may
        # repeat by chance, as ImageNet's two cranes do.
        is_part_of_name = pattern is _NUMBER_LAST and len(set(names.values())) < 0.9 * len(names)
        if len(names) == len(matches) > len(lines) // 2 and min(names) <= 1 and not is_part_of_name:
            return names
    return {}


def _top(scores: np.ndarray, names: Names, count: int) -> list[dict[str, Any]]:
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

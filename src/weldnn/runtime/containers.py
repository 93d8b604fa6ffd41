"""Lists of arrays and None, as the tensors that a program takes and gives. See `interface.part_names`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weldnn import limits
from weldnn.errors import InputError
from weldnn.interface import Content, TensorInfo, part_names
from weldnn.runtime import arrays


def input_parts(info: TensorInfo, value: Any) -> dict[str, np.ndarray]:
    """For a sequence, or for an optional that is None."""
    data_name, shapes_name, form_name = part_names(info.name)
    if value is None and info.is_optional:
        return {form_name: np.array(Content.NOTHING)}
    if not isinstance(value, list | tuple):
        raise InputError(f"input {info.name!r} is a {type(value).__name__}, wanted a list of arrays")
    elements = [arrays.plain_input(info, element) for element in value]
    shapes = np.full((len(elements), limits.RANK), -1, np.int64)
    for row, element in zip(shapes, elements):
        if element.ndim > limits.RANK:
            raise InputError(
                f"input {info.name!r} has an array of rank {element.ndim}; the limit is {limits.RANK}"
            )
        row[: element.ndim] = element.shape
    parts = {data_name: np.concatenate([np.empty(0, info.dtype), *elements], axis=None), shapes_name: shapes}
    # Files often declare the shape of one example for all elements, and ONNX Runtime does not check it.
    if info.shape is None or not all(arrays.fits(element.shape, info.shape) for element in elements):
        parts[form_name] = np.array(sorted({element.ndim for element in elements}), np.int64)
    return parts


def output_from_parts(name: str, values: Mapping[str, np.ndarray]) -> np.ndarray | list[np.ndarray] | None:
    data, shapes, content = map(values.__getitem__, part_names(name))
    elements, start = [], 0
    for row in shapes.tolist():
        shape = [size for size in row if size >= 0]
        elements.append(data[start : start + math.prod(shape)].reshape(shape))
        start += elements[-1].size
    return elements if content == Content.SEQUENCE else next(iter(elements), None)

"""The lean way into a program of one segment, for plain arrays of the shapes that it last ran on.

Tiny models run in a microsecond or two, so every call and attribute look-up here counts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy import empty, may_share_memory, ndarray

from weldnn.runtime.arrays import PLAIN, PLAIN_WRITEABLE
from weldnn.runtime.layouts import Sizes
from weldnn.runtime.program import Program


class Shortcut:
    __slots__ = ("_arguments", "_execute", "_inputs", "_outputs", "_segment")

    def __init__(self, program: Program, sizes: Sizes) -> None:
        segment = program.lone_segment
        assert segment is not None
        self._segment = segment
        self._execute: Callable[[tuple[ndarray, ...], tuple[int, ...]], None] = segment.executable.run
        self._arguments = segment.arguments(sizes)
        self._inputs = tuple(zip(program.input_names, program.layout.dtypes, program.layout.shapes(sizes)))
        self._outputs = tuple(zip(program.output_names, segment.layout.dtypes, segment.layout.shapes(sizes)))

    def run(self, inputs: Any, out: Any) -> dict[str, ndarray] | None:
        """The outputs, or None if anything about the arguments needs a closer look."""
        is_named = type(inputs) is dict
        if (len(inputs) if is_named else 1) != len(self._inputs):
            return None
        arrays: tuple[ndarray, ...] = ()
        for name, dtype, shape in self._inputs:
            array = inputs.get(name) if is_named else inputs
            if (
                type(array) is not ndarray
                or array.dtype is not dtype
                or array.shape != shape
                or array.flags.num & PLAIN != PLAIN
            ):
                return None
            arrays += (array,)
        results = {}
        if out is None:
            for name, dtype, shape in self._outputs:
                results[name] = array = empty(shape, dtype)
                arrays += (array,)
        elif type(out) is not dict or len(out) != len(self._outputs):
            return None
        else:
            for name, dtype, shape in self._outputs:
                results[name] = array = out.get(name)  # type: ignore[assignment]
                if (
                    type(array) is not ndarray
                    or array.dtype is not dtype
                    or array.shape != shape
                    or array.flags.num & PLAIN_WRITEABLE != PLAIN_WRITEABLE
                ):
                    return None
                for other in arrays:
                    # Two arrays that own their memory cannot overlap.
                    is_view = array.base is not None or other.base is not None
                    if array is other or (is_view and may_share_memory(array, other)):
                        return None
                arrays += (array,)
        self._execute(arrays, self._arguments)
        return results

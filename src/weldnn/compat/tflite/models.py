"""The compiled forms of one file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import weldnn
from weldnn import formats, limits
from weldnn.compat.errors import ArgumentError, RunError
from weldnn.interface import Interface, Signature
from weldnn.runtime.loading import load_source
from weldnn.runtime.options import LoadOptions, Shapes
from weldnn.runtime.resizing import Resizes, first_compiled
from weldnn.runtime.sources import open_source
from weldnn.runtime.state import KeptState

if TYPE_CHECKING:
    from weldnn.formats.tflite.description import TensorDetails


class CompiledModels:
    """A model for each signature, set of input shapes and set of extra outputs. The latest few stay loaded.

    They all keep their variables in `state`.
    """

    def __init__(
        self, file: str | os.PathLike[str] | bytes, options: Mapping[str, Any], state: KeptState
    ) -> None:
        self._source = open_source(file)
        self._state = state
        self._options = vars(LoadOptions(**options))
        self._loaded: dict[object, weldnn.Model] = {}
        self._resizes: dict[str | None, Resizes] = {}

    def get(
        self, signature: str | None, shapes: Mapping[str, tuple[int, ...]], extras: tuple[int, ...] = ()
    ) -> weldnn.Model:
        """`shapes` has only the inputs that differ from the file's."""
        try:
            if shapes:
                return self._resized(signature, shapes, extras)
            return self._load(signature, {}, extras)
        except weldnn.WeldError as error:
            raise RunError(str(error)) from error

    def _resized(self, signature: str | None, shapes: Shapes, extras: tuple[int, ...]) -> weldnn.Model:
        if signature not in self._resizes:
            self._resizes[signature] = Resizes(self.interface(signature).inputs, {})
        resizes = self._resizes[signature]
        pattern, *ahead = resizes.patterns(shapes)
        model = first_compiled(
            lambda each: self._load(signature, each, extras), pattern, lambda: resizes.substitutes(shapes)
        )
        for other in ahead:
            with contextlib.suppress(weldnn.WeldError):
                self._load(signature, other, extras)
        return model

    def _load(self, signature: str | None, shapes: Shapes, extras: tuple[int, ...]) -> weldnn.Model:
        key = (signature, *sorted(shapes.items()), extras)
        model = self._loaded.pop(key, None)
        if model is None:
            chosen: dict[str, Any] = {"signature": signature, "shapes": shapes, "extra_outputs": extras}
            model = load_source(self._source, LoadOptions(**self._options | chosen), state=self._state)
            for oldest in list(self._loaded)[: 1 - limits.LOADED_VARIANTS]:
                del self._loaded[oldest]
        self._loaded[key] = model
        return model

    def interface(self, signature: str | None) -> Interface:
        """From the compiled model if there can be one, since a warm start then parses nothing."""
        try:
            return self.get(signature, {}).interface
        except RunError:
            # It may yet compile once its inputs have been resized.
            return self._source.interface(signature)

    def signatures(self) -> dict[str | None, Signature]:
        """The file's signatures, or else its first subgraph under None. Names are in LiteRT's order."""
        from weldnn.formats.tflite.description import describe_tflite_signatures

        if formats.format_of(self._source.data()) != "tflite":
            raise ArgumentError("the file is not a .tflite model")
        return describe_tflite_signatures(self._source.data())

    def subgraph_count(self) -> int:
        from weldnn.formats.tflite.file import TfliteFile

        return len(TfliteFile(self._source.data()).subgraphs)

    def tensors(self, subgraph: int) -> list[TensorDetails]:
        from weldnn.formats.tflite.description import describe_tflite_tensors

        try:
            return describe_tflite_tensors(self._source.data(), subgraph)
        except weldnn.WeldError as error:
            raise ArgumentError(str(error)) from error

    def readable_tensors(self) -> list[int]:
        """The numbers of the tensors that the first subgraph uses, but for handles, strings and variables."""
        from weldnn.formats.tflite.file import TfliteFile
        from weldnn.formats.tflite.tensors import ELEMENT_TYPES

        main = TfliteFile(self._source.data()).subgraph(0)
        used = {number for operator in main.operators for number in (*operator.inputs, *operator.outputs)}
        return [
            number
            for number, tensor in enumerate(main.tensors)
            if number in used and tensor.type in ELEMENT_TYPES and not tensor.is_variable
        ]

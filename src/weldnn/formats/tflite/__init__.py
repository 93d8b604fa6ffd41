"""The TFLite reader."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weldnn.formats.tflite.description import describe_tflite, describe_tflite_tensors

if TYPE_CHECKING:
    from weldnn.formats.request import ModelBytes, ModelFile, ReadRequest

__all__ = ["describe_tflite", "describe_tflite_tensors", "read_tflite"]


def read_tflite(data: ModelBytes, request: ReadRequest | None = None) -> ModelFile:
    """The graph of a .tflite file."""
    # Describing a file needs none of the operators.
    from weldnn.formats.tflite.reader import read

    return read(data, request)

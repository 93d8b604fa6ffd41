"""`TensorBuffer`, the memory of one input or output of a `CompiledModel`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from weldnn.compat.errors import ArgumentError, RunError


class TensorBuffer:
    """As in LiteRT, reading and writing copy bytes from the start of the buffer, and convert nothing."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._flat = array, array.reshape(-1)

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> TensorBuffer:
        if not _checked(data_array).flags.c_contiguous:
            raise ArgumentError("the array must be C-contiguous, since the buffer shares its memory")
        return cls(data_array.reshape(-1))

    def write(self, data_array: np.ndarray) -> None:
        array = self._array
        if (
            type(data_array) is np.ndarray
            and data_array.dtype == array.dtype
            and data_array.shape == array.shape
        ):
            array[...] = data_array
        else:
            self.view(_checked(data_array).dtype, data_array.shape)[...] = data_array

    def read(self, num_elements: int, output_dtype: Any) -> np.ndarray:
        flat = self._flat
        is_whole = num_elements == len(flat) and flat.dtype == output_dtype
        return (flat if is_whole else self.view(np.dtype(output_dtype), (num_elements,))).copy()

    def view(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """The first bytes, as a tensor of this type."""
        if (self._array.dtype, self._array.shape) == (dtype, shape):
            return self._array
        size = math.prod(shape) * dtype.itemsize
        if size > self._flat.nbytes:
            raise RunError(f"{dtype}{list(shape)} does not fit a buffer of {self._flat.nbytes} bytes")
        return self._flat.view(np.uint8)[:size].view(dtype).reshape(shape)

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self._array.dtype.name, "shape": list(self._array.shape)}

    def destroy(self) -> None:
        self._array = self._flat = np.empty(0, np.uint8)


def _checked(array: Any) -> np.ndarray:
    """LiteRT refuses float64, which is what a caller gets who forgets to name a type."""
    if not isinstance(array, np.ndarray) or array.dtype == np.float64 or array.dtype.kind in "OSU":
        found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise ArgumentError(f"a buffer takes a NumPy array of a tensor's type, and not {found}")
    return array

"""CUDA tensors in and out through DLPack, without a trip to the host."""

from __future__ import annotations

import ctypes
import math
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from weldnn.errors import InputError

_CUDA = 2
# DLPack's name for CUDA's legacy default stream, which is also the driver's handle for it.
DEFAULT_STREAM = 1
# DLPack's codes, by NumPy's kinds. bfloat16 is a kind of void to NumPy.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule named "dltensor" starts."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _content(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype, owner: object) -> np.ndarray:
    """An array over memory that `owner` keeps alive."""
    interface = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A contiguous tensor in a CUDA device's memory. Take it with `torch.from_dlpack` or `cupy.from_dlpack`."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: int
    owner: object

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """A run has ended when it returns, so the consumer's stream has nothing to wait for."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("weldnn shares this tensor where it is, and does not copy it")
        # NumPy makes the capsule, so that its deleter is native code. It never looks at the data.
        capsule = array_at(self.address, self.shape, np.dtype(f"u{self.dtype.itemsize}"), self).__dlpack__()
        content = _content(capsule)
        content.device_type, content.device_number, content.code = (
            _CUDA,
            self.device,
            _TYPE_CODES[self.dtype.kind],
        )
        return capsule


def borrow(tensor: Any, shape: tuple[int, ...], dtype: np.dtype, device: int) -> DeviceTensor:
    """Another library's tensor, checked against what the model wants."""
    try:
        place = tuple(map(int, tensor.__dlpack_device__()))
        capsule = tensor.__dlpack__(stream=DEFAULT_STREAM) if place == (_CUDA, device) else None
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise InputError(
            f"a {type(tensor).__name__} cannot be shared through DLPack: {error}".splitlines()[0]
        ) from None
    if capsule is None:
        raise InputError(
            f"a {type(tensor).__name__} is not on CUDA device {device}, where the run's other tensors are"
        )
    content = _content(capsule)
    given = tuple(content.shape[: content.rank])
    if (content.code, content.bits, content.lanes, given) != (
        _TYPE_CODES[dtype.kind],
        8 * dtype.itemsize,
        1,
        shape,
    ):
        found = f"{_TYPE_NAMES.get(content.code, 'type')}{content.bits}{list(given)}"
        raise InputError(f"a tensor on the device is {found}, wanted {dtype.name}{list(shape)}")
    strides = content.strides[: content.rank] if content.strides and 0 not in shape else ()
    if any(shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)):
        raise InputError(f"a tensor on the device has strides {list(strides)}, wanted a contiguous one")
    # The capsule is never consumed, so dropping it tells the producer that we are done.
    return DeviceTensor(content.data + content.byte_offset, shape, dtype, device, capsule)

"""CUDA tensors in and out through DLPack, without a trip to the host."""

from __future__ import annotations

import ctypes
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weldnn.errors import InputError
from weldnn.interface import numpy_type
from weldnn.runtime.arrays import HOST_MEMORY

# DLPack's numbers for a CUDA device's own memory, and for managed memory, which any of them can use.
_CUDA, _CUDA_MANAGED = 2, 13
# DLPack's name for CUDA's legacy default stream, which is also the driver's handle for it.
DEFAULT_STREAM = 1
# DLPack's codes, by NumPy's kinds. bfloat16 is a kind of void to NumPy.
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CURRENT_STREAM = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class _DLTensor(ctypes.Structure):
    """What a capsule named "dltensor" starts with."""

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


class _DLPackExchangeApi(ctypes.Structure):
    """A library's table of C functions for DLPack, of which only two are called here."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_DLTensor))),
        ("current_stream", _CURRENT_STREAM),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _content(capsule: Any) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype, owner: object) -> np.ndarray:
    """An array over memory that `owner` keeps alive."""
    interface = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


@dataclass(eq=False)
class DeviceTensor:
    """A contiguous tensor in a CUDA device's memory. Take it with `torch.from_dlpack` or `cupy.from_dlpack`.

    Its values are ready in the order of the default stream. `leave_stream` makes them safe for any other.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    device: int
    leave_stream: Callable[[], None] = field(repr=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("weldnn shares this tensor where it is, and does not copy it")
        if stream not in (None, DEFAULT_STREAM):
            self.leave_stream()
        # NumPy makes the capsule, so that its deleter is native code. It never looks at the data.
        capsule = array_at(self.address, self.shape, np.dtype(f"u{self.dtype.itemsize}"), self).__dlpack__()
        content = _content(capsule)
        content.device_type, content.device_number = self.__dlpack_device__()
        content.code = _TYPE_CODES[self.dtype.kind]
        return capsule


class Borrowed(NamedTuple):
    """Another library's tensor. If the library uses the default stream, a run need not wait for its end."""

    address: int
    is_on_default_stream: bool
    holder: object


@functools.cache
def _exchange_of(kind: type) -> _DLPackExchangeApi | None:
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    table = (
        _DLPackExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
        if capsule
        else None
    )
    return table if table and table.major == 1 and table.describe else None


def _is_usable(device_type: int, number: int, device: int) -> bool:
    return device_type == _CUDA_MANAGED or (device_type, number) == (_CUDA, device)


def _describe(tensor: Any, device: int) -> tuple[_DLTensor | None, bool, object]:
    """The tensor if it is on this device, whether its library is on the default stream, and what holds it."""
    # The library's table of C functions, where it has one, is many times as fast as its `__dlpack__`.
    if exchange := _exchange_of(type(tensor)):  # type: ignore[arg-type]
        content, stream = _DLTensor(), ctypes.c_void_p()
        exchange.describe(tensor, content)
        if not _is_usable(content.device_type, content.device_number, device):
            return None, False, None
        exchange.current_stream(_CUDA, device, stream)
        if stream.value in (None, DEFAULT_STREAM):
            return content, True, tensor
    device_type, number = map(int, tensor.__dlpack_device__())
    if not _is_usable(device_type, number, device):
        return None, False, None
    # The capsule is never consumed, so dropping it tells the producer that we are done.
    capsule = tensor.__dlpack__(stream=DEFAULT_STREAM)
    return _content(capsule), False, capsule


def borrow(tensor: Any, shape: tuple[int, ...], dtype: np.dtype, device: int) -> Borrowed:
    """Check a tensor's type, and order the default stream after the work that fills it."""
    try:
        content, is_on_default_stream, holder = _describe(tensor, device)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"a {type(tensor).__name__} cannot be shared through DLPack: {reason}") from None
    if content is None:
        name = type(tensor).__name__
        raise InputError(f"a {name} is not on CUDA device {device}, as all of a run's tensors must be")
    given, element = tuple(content.shape[: content.rank]), (content.code, content.bits, content.lanes)
    if given != shape or element != (_TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1):
        found = f"{_TYPE_NAMES.get(content.code, 'type')}{content.bits}{list(given)}"
        raise InputError(f"a tensor on the device is {found}, wanted {dtype.name}{list(shape)}")
    _check_contiguous(content, shape)
    return Borrowed(content.data + content.byte_offset, is_on_default_stream, holder)


def read_capsule(capsule: Any) -> tuple[int, tuple[int, ...], np.dtype, int | None]:
    """A contiguous tensor's address, shape and type, and its CUDA device's number unless the host has it."""
    content = _content(capsule)
    shape, kind = tuple(content.shape[: content.rank]), _TYPE_NAMES.get(content.code)
    if kind is None or content.lanes != 1 or content.device_type not in (_CUDA, _CUDA_MANAGED, *HOST_MEMORY):
        raise InputError("the tensor is not one of plain numbers on the host or on a CUDA device")
    _check_contiguous(content, shape)
    dtype = numpy_type(kind if kind == "bool" else f"{kind}{content.bits}")
    device = None if content.device_type in HOST_MEMORY else content.device_number
    return content.data + content.byte_offset, shape, dtype, device


def _check_contiguous(content: _DLTensor, shape: tuple[int, ...]) -> None:
    strides, dense = content.strides[: content.rank] if content.strides and 0 not in shape else [], 1
    for size, stride in zip(shape[::-1], strides[::-1]):
        if size > 1 and stride != dense:
            raise InputError(f"a shared tensor has strides {strides}, wanted a contiguous one")
        dense *= size

"""`OrtValue`: a tensor on the host, which is a NumPy array, or on a CUDA device, a `DeviceTensor`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from weldnn.compat.errors import RunError
from weldnn.compat.onnxruntime.devices import OrtMemoryInfo, cuda_number
from weldnn.interface import numpy_type

# NumPy's names for ONNX's element types, in the order of their numbers, which start at 1.
_ELEMENT_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def type_name(dtype: np.dtype) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype.name, dtype.name)})"


def dtype_of(element_type: Any) -> np.dtype:
    """From ONNX's number for a type, or from anything that NumPy takes for one."""
    if isinstance(element_type, int):
        if not 1 <= element_type <= len(_ELEMENT_TYPES):
            raise RunError(f"weldnn has no tensors of ONNX's element type {element_type}")
        element_type = numpy_type(_ELEMENT_TYPES[element_type - 1])
    dtype = np.dtype(element_type)
    if dtype.kind in "OSU":
        raise RunError(f"an OrtValue holds numbers, and not {dtype}")
    return dtype


def cuda_memory() -> ModuleType:
    """Imported when first needed, as the driver's bindings are slow to import and may be absent."""
    try:
        from weldnn.compat.onnxruntime import cuda_memory
    except ImportError as error:
        raise RunError(f"a tensor cannot be put on a CUDA device: {error}") from None
    return cuda_memory


def device_of(tensor: Any) -> int | None:
    """The number of the CUDA device that has the tensor, or None for the host."""
    return tensor.device if hasattr(tensor, "address") else None


def empty(shape: Sequence[int], dtype: np.dtype, device: int | None) -> Any:
    return np.empty(shape, dtype) if device is None else cuda_memory().allocate(tuple(shape), dtype, device)


def tensor_at(
    address: int, shape: Sequence[int], dtype: np.dtype, device: int | None, owner: object = None
) -> Any:
    """A tensor over memory that belongs to someone else."""
    from weldnn.backends.gpu.dlpack import array_at

    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0 or (not address and 0 not in shape):
        raise RunError(f"there can be no tensor of shape {list(shape)} at the address {address}")
    if device is not None:
        return cuda_memory().tensor_at(address, shape, dtype, device, owner)
    return array_at(address, shape, dtype, owner).view(dtype) if address else np.empty(shape, dtype)


def copy_into(target: Any, source: Any) -> None:
    if (math.prod(target.shape), target.dtype) != (math.prod(source.shape), source.dtype):
        raise RunError(
            f"{source.dtype}{list(source.shape)} does not fit a tensor of {target.dtype}{list(target.shape)}"
        )
    if device_of(source) is None and device_of(target) is None:
        target[...] = source.reshape(target.shape)
    else:
        cuda_memory().copy(target, np.ascontiguousarray(source) if device_of(source) is None else source)


def moved(tensor: Any, device: int | None) -> Any:
    """The tensor itself if it is on this device, and else a copy that is."""
    if device_of(tensor) == device:
        return tensor
    copy_into(copy := empty(tensor.shape, tensor.dtype, device), tensor)
    return copy


class OrtValue:
    """One on the host shares the memory of the array that it was made from, if that is contiguous."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise RunError(f"an OrtValue is made from a NumPy array, and not a {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, dtype_of(numpy_obj.dtype).newbyteorder("="), order="C")
        return cls(moved(array, cuda_number(device_type, device_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        return cls.ortvalue_from_numpy(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        device = memory_info.device.cuda_number if memory_info else cuda_number(device_type, device_id)
        return cls(empty(shape, dtype_of(element_type), device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        from weldnn.backends.gpu.dlpack import read_capsule

        capsule = data.__dlpack__() if hasattr(data, "__dlpack__") else data
        return cls(tensor_at(*read_capsule(capsule), owner=capsule))

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self) -> np.ndarray:
        return moved(self.tensor, None)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        copy_into(self.tensor, data.tensor if isinstance(data, OrtValue) else np.asarray(data))

    def data_ptr(self) -> int:
        return self.tensor.ctypes.data if device_of(self.tensor) is None else self.tensor.address

    def device_name(self) -> str:
        return "cpu" if device_of(self.tensor) is None else "cuda"

    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def data_type(self) -> str:
        return type_name(self.tensor.dtype)

    def element_type(self) -> int:
        return _ELEMENT_TYPES.index(self.tensor.dtype.name) + 1

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.tensor.shape) * self.tensor.dtype.itemsize

    def has_value(self) -> bool:
        return self.tensor is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.tensor, list)

    def is_sparse_tensor(self) -> bool:
        return False


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)

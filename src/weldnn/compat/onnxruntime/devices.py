"""How ONNX Runtime describes a place in memory. weldnn has two: the host's, and a CUDA device's."""

from __future__ import annotations

import enum
from typing import NamedTuple

from weldnn.compat.errors import RunError


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(enum.IntEnum):
    """PCI's numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def cuda_number(device_type: str, device_id: int) -> int | None:
    """The number of the CUDA device that is meant, or None for the host."""
    if device_type not in ("cpu", "cuda", "gpu"):
        raise RunError(f"Unsupported device type: {device_type}; weldnn has tensors on 'cpu' and 'cuda'")
    return None if device_type == "cpu" else int(device_id)


class OrtDevice(NamedTuple):
    cuda_number: int | None

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(cuda_number(ort_device_name, device_id))

    def device_id(self) -> int:
        return self.cuda_number or 0

    def device_type(self) -> int:
        return 0 if self.cuda_number is None else 1

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NONE if self.cuda_number is None else OrtDeviceVendorId.NVIDIA

    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType.DEFAULT


class OrtMemoryInfo:
    """`name` is "Cuda" for a device's memory. Any other stands for the host's."""

    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        self.name, self.allocator_type, self.device_id, self.mem_type = (
            name,
            allocator_type,
            device_id,
            mem_type,
        )
        self.device = OrtDevice(device_id if name == "Cuda" else None)
        self.device_vendor_id = self.device.device_vendor_id()
        self.device_mem_type = self.device.device_mem_type()


class OrtArenaCfg:
    """weldnn plans a model's memory when it compiles, so it has no arena to configure."""

    def __init__(self, *settings: object) -> None:
        pass

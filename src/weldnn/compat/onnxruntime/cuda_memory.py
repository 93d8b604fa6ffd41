"""Tensors in a CUDA device's memory. Every copy here has ended when its function returns."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from weldnn.backends.gpu import cuda
from weldnn.backends.gpu.dlpack import DEFAULT_STREAM, DeviceTensor


def synchronize(device: int, owner: object = None) -> None:
    """Wait for all work on the device, whichever library has started it."""
    with cuda.open_driver(device).active():
        cuda.call(cuda.cuda.cuCtxSynchronize)


def tensor_at(
    address: int, shape: tuple[int, ...], dtype: np.dtype, device: int, owner: object
) -> DeviceTensor:
    """A tensor over memory that `owner` keeps alive."""
    return DeviceTensor(address, shape, dtype, device, functools.partial(synchronize, device, owner))


def allocate(shape: tuple[int, ...], dtype: np.dtype, device: int) -> DeviceTensor:
    driver = cuda.open_driver(device)
    with driver.active():
        memory = driver.allocate(max(math.prod(shape) * dtype.itemsize, 1))
    return tensor_at(memory.handle.handle, shape, dtype, device, memory)


def copy(target: Any, source: Any) -> None:
    """Between two contiguous tensors of one size, of which one or both are on a device."""
    if isinstance(source, np.ndarray):
        routine, device, addresses = (
            cuda.cuda.cuMemcpyHtoD,
            target.device,
            (target.address, source.ctypes.data),
        )
    elif isinstance(target, np.ndarray):
        routine, device, addresses = (
            cuda.cuda.cuMemcpyDtoH,
            source.device,
            (target.ctypes.data, source.address),
        )
    else:
        routine, device, addresses = cuda.cuda.cuMemcpyDtoD, target.device, (target.address, source.address)
    if size := math.prod(source.shape) * source.dtype.itemsize:
        with cuda.open_driver(device).active():
            cuda.call(routine, *addresses, size)
            # These copies go on the default stream, and one to a device may return before it has ended.
            cuda.call(cuda.cuda.cuStreamSynchronize, cuda.cuda.CUstream(DEFAULT_STREAM))

"""The GPUs of this machine, for `weldnn devices`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from weldnn.backends.gpu.driver import Driver
from weldnn.errors import DeviceError


class Listing(NamedTuple):
    """`backend` is the name for `backends=`. Where `device` is None, `details` says why."""

    backend: str
    device: str | None
    details: str


def list_devices() -> list[Listing]:
    listings: list[Listing] = []
    for backend, find in (("opencl", _opencl_devices), ("cuda", _cuda_devices)):
        try:
            listings.extend(find())
        except (DeviceError, ImportError) as error:
            listings.append(Listing(backend, None, str(error)))
    return listings


def _listing(backend: str, driver: Driver) -> Listing:
    if driver.refusal:
        return Listing(backend, None, f"{driver.name} {driver.refusal}")
    target = driver.target
    details = f"{target.compute_units} compute units, {target.family} schedules, driver {driver.version}"
    return Listing(backend, driver.name, details)


def _opencl_devices() -> Iterator[Listing]:
    from weldnn.backends.gpu import opencl

    devices = opencl.find_devices()
    for number in range(len(devices)):
        yield _listing(f"opencl:{number}", opencl.open_driver(number))
    if not any(map(opencl.is_gpu, devices)):
        raise DeviceError(f"there is no OpenCL GPU: {opencl.why_no_gpu()}")


def _cuda_devices() -> Iterator[Listing]:
    from weldnn.backends.gpu import cuda

    for number in range(cuda.device_count()):
        yield _listing(f"cuda:{number}", cuda.open_driver(number))

"""Execution providers as backends. NVIDIA's two mean `cuda`, and every other one means `cpu`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from weldnn import settings
from weldnn.backends.base import Options
from weldnn.backends.registry import open_backend
from weldnn.errors import DeviceError
from weldnn.runtime import platform

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

CPU, CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def get_all_providers() -> list[str]:
    return [_TENSORRT, CUDA, CPU]


def get_available_providers() -> list[str]:
    # Importing the driver's bindings is slow, and most machines have no GPU at all.
    if not platform.accelerator_files():
        return [CPU]
    try:
        open_backend("cuda", Options())
    except DeviceError:
        return [CPU]
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def backends_for(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> list[str]:
    """Applications hard-code their providers, so `WELDNN_BACKENDS` wins over them."""
    backends = []
    for place, provider in enumerate(providers or ()):
        separate = options[place] if options and place < len(options) else {}
        name, own_options = (provider, separate) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name in (CUDA, _TENSORRT):
            backends.append(f"cuda:{(own_options or {}).get('device_id', 0)}")
    return settings.backends() or [*backends, "cpu"]


def providers_of(backends: Sequence[str]) -> dict[str, dict[str, str]]:
    """The providers in use, each with its options."""
    numbers = [name.partition(":")[2] or "0" for name in backends if name.partition(":")[0] == "cuda"]
    return {CUDA: {"device_id": numbers[0]}, CPU: {}} if numbers else {CPU: {}}

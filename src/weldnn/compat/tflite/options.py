"""LiteRT's ways to choose kernels, as options of `weldnn.load`."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any

from weldnn import settings

_ARM_NN_BACKENDS = {"GpuAcc": "opencl", "CpuAcc": "cpu", "CpuRef": "cpu"}


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Delegate:
    """The backends that stand for a delegate of Arm NN, of the GPU or of XNNPACK. No library is opened."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        name = os.path.basename(library).lower()
        if "armnn" in name:
            listed = str((options or {}).get("backends", "")).replace(",", " ").split()
            self.backends = [_ARM_NN_BACKENDS[entry] for entry in listed if entry in _ARM_NN_BACKENDS]
        elif "gpu" in name or "xnnpack" in name:
            self.backends = ["opencl" if "gpu" in name else "cpu"]
        else:
            # Applications take this to mean that the accelerator is absent, and turn to their CPU model.
            raise ValueError(f"Failed to load delegate from {library}: weldnn has no backend for its device")


load_delegate = Delegate


def load_options(
    delegates: Sequence[Delegate] | None, threads: int | None, kernels: OpResolverType
) -> dict[str, Any]:
    """Applications hard-code their delegates, so `WELDNN_BACKENDS` wins over them."""
    backends = [backend for delegate in delegates or () for backend in delegate.backends]
    return {
        "backends": settings.backends() or [*backends, "cpu"],
        "threads": None if threads == -1 else threads,
        "rounding": "fixed_point" if kernels is OpResolverType.BUILTIN_REF else "float",
    }

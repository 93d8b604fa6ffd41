"""Which instruction set to compile for.

A warm start needs this for the cache key, so it loads no compiler.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from weldnn import settings
from weldnn.errors import DeviceError, InputError
from weldnn.runtime import platform


class Processor(NamedTuple):
    """`features` are LLVM's names. `tuning` is the core whose pipeline LLVM schedules for."""

    name: str
    machine: str
    features: tuple[str, ...]
    tuning: str = "generic"
    l1_bytes: int = 32 << 10
    l2_bytes: int = 256 << 10

    @property
    def signed_activations(self) -> bool:
        """x86 multiplies unsigned by signed bytes; most Arm cores only signed by signed."""
        return self.machine == "aarch64"


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_VNNI = (*_AVX512, "avx512vnni")
_AVX512_VBMI = (*_AVX512_VNNI, "avx512vbmi", "avx512vbmi2")

# For each machine, the best first.
PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("avx512-bf16", "x86_64", (*_AVX512_VBMI, "avx512bf16"), l2_bytes=1 << 20),
        Processor("avx512-vbmi", "x86_64", _AVX512_VBMI, l2_bytes=1 << 20),
        Processor("avx512-vnni", "x86_64", _AVX512_VNNI, l2_bytes=1 << 20),
        Processor("avx512", "x86_64", _AVX512, l2_bytes=1 << 20),
        Processor("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), l2_bytes=1 << 20),
        Processor("avx2", "x86_64", _AVX2),
        Processor("x86-64", "x86_64", ()),
        Processor("neon-i8mm", "aarch64", ("dotprod", "i8mm")),
        Processor("neon-dot", "aarch64", ("dotprod",)),
        Processor("neon", "aarch64", ()),
        Processor("cortex-a710", "aarch64", ("dotprod", "i8mm"), "cortex-a710"),
        Processor("cortex-a76", "aarch64", ("dotprod",), "cortex-a76", 64 << 10),
        Processor("cortex-a55", "aarch64", ("dotprod",), "cortex-a55", l2_bytes=128 << 10),
        Processor("cortex-a72", "aarch64", (), "cortex-a72"),
        Processor("cortex-a53", "aarch64", (), "cortex-a53", l2_bytes=128 << 10),
    )
}


def baseline_processor() -> Processor:
    """What every processor of this machine's architecture runs."""
    return next(
        each for each in PROCESSORS.values() if each.machine == platform.machine() and not each.features
    )


def host_processor() -> Processor:
    """The best instruction set that this processor runs, or the lower one that `WELDNN_CPU` names."""
    return _host_processor(settings.cpu())


@functools.cache
def _host_processor(wanted: str | None) -> Processor:
    machine, features = platform.machine(), platform.cpu_features()
    usable = [
        processor
        for processor in PROCESSORS.values()
        if processor.machine == machine and features >= set(processor.features)
    ]
    if not usable:
        raise DeviceError(f"the cpu backend runs on x86_64 and aarch64, not on {machine}")
    if wanted is not None:
        names = ", ".join([*(processor.name for processor in usable), "generic"])
        usable = [
            processor
            for processor in usable
            if processor.name == wanted or (wanted == "generic" and not processor.features)
        ]
        if not usable:
            raise InputError(f"WELDNN_CPU is {wanted!r}, but this processor runs only {names}")
    best = usable[0]
    l1_bytes, l2_bytes = platform.cache_sizes()
    return Processor(
        best.name, machine, best.features, best.tuning, l1_bytes or best.l1_bytes, l2_bytes or best.l2_bytes
    )

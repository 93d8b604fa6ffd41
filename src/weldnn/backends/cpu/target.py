"""Which instruction set to compile for.

A warm start needs this for the cache key, so it loads no compiler.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from weldnn import settings
from weldnn.errors import DeviceError, InputError
from weldnn.runtime import platform


@dataclass(frozen=True)
class Target:
    """`features` are LLVM's names. `tuning` is the core whose pipeline LLVM schedules for."""

    name: str
    machine: str
    features: tuple[str, ...]
    tuning: str = "generic"
    first_cache: int = 32 << 10
    second_cache: int = 256 << 10

    @property
    def signed_activations(self) -> bool:
        """x86 multiplies unsigned by signed bytes; most Arm cores only signed by signed."""
        return self.machine == "aarch64"


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_VNNI = (*_AVX512, "avx512vnni")
_AVX512_VBMI = (*_AVX512_VNNI, "avx512vbmi", "avx512vbmi2")

# For each machine, the best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", "x86_64", (*_AVX512_VBMI, "avx512bf16"), second_cache=1 << 20),
        Target("avx512-vbmi", "x86_64", _AVX512_VBMI, second_cache=1 << 20),
        Target("avx512-vnni", "x86_64", _AVX512_VNNI, second_cache=1 << 20),
        Target("avx512", "x86_64", _AVX512, second_cache=1 << 20),
        Target("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), second_cache=1 << 20),
        Target("avx2", "x86_64", _AVX2),
        Target("x86-64", "x86_64", ()),
        Target("neon-i8mm", "aarch64", ("dotprod", "i8mm")),
        Target("neon-dot", "aarch64", ("dotprod",)),
        Target("neon", "aarch64", ()),
        Target("cortex-a710", "aarch64", ("dotprod", "i8mm"), "cortex-a710"),
        Target("cortex-a76", "aarch64", ("dotprod",), "cortex-a76", 64 << 10),
        Target("cortex-a55", "aarch64", ("dotprod",), "cortex-a55", second_cache=128 << 10),
        Target("cortex-a72", "aarch64", (), "cortex-a72"),
        Target("cortex-a53", "aarch64", (), "cortex-a53", second_cache=128 << 10),
    )
}


def host_target() -> Target:
    """The best target that this processor runs, or the lower one that `WELDNN_CPU` names."""
    return _host_target(settings.cpu())


@functools.cache
def _host_target(wanted: str | None) -> Target:
    machine, features = platform.machine(), platform.cpu_features()
    usable = [
        target
        for target in TARGETS.values()
        if target.machine == machine and features >= set(target.features)
    ]
    if not usable:
        raise DeviceError(f"the cpu backend runs on x86_64 and aarch64, not on {machine}")
    if wanted is not None:
        names = ", ".join([*(target.name for target in usable), "generic"])
        usable = [
            target
            for target in usable
            if target.name == wanted or (wanted == "generic" and not target.features)
        ]
        if not usable:
            raise InputError(f"WELDNN_CPU is {wanted!r}, but this processor runs only {names}")
    best = usable[0]
    first, second = platform.cache_sizes()
    return Target(
        best.name, machine, best.features, best.tuning, first or best.first_cache, second or best.second_cache
    )

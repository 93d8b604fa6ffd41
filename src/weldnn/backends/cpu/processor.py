"""Which instruction set to compile for, and which core to tune for.

A warm start needs this for the cache key, so it loads no compiler.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from weldnn import settings
from weldnn.backends.cpu import tunings
from weldnn.backends.cpu.tunings import Tuning
from weldnn.errors import DeviceError, InputError
from weldnn.runtime import platform


class Processor(NamedTuple):
    """`features` are LLVM's names. `l2_bytes` is one core's share."""

    name: str
    machine: str
    features: tuple[str, ...]
    tuning: Tuning = Tuning()
    l1_bytes: int = 32 << 10
    l2_bytes: int = 256 << 10

    @property
    def identity(self) -> str:
        """For the cache's key. Code that was blocked for other sizes of L1 and L2 serves nearly as well."""
        return repr((self.machine, self.features, self.tuning))

    @property
    def signed_activations(self) -> bool:
        """x86 multiplies unsigned by signed bytes; most Arm cores only signed by signed."""
        return self.machine == "aarch64"

    @property
    def multiplies_halves(self) -> bool:
        """Whether an instruction adds products of float16 to sums in float32."""
        return "fp16fml" in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_VNNI = (*_AVX512, "avx512vnni")
_AVX512_VBMI = (*_AVX512_VNNI, "avx512vbmi", "avx512vbmi2")
_AMX = (*_AVX512_VBMI, "avx512bf16", "amx-tile", "amx-int8", "amx-bf16")
_DOT = ("dotprod",)
_FP16 = (*_DOT, "fp16fml")
_I8MM = (*_FP16, "i8mm")

# For each machine, the best instruction set first. Particular cores follow.
PROCESSORS = {
    processor.name: processor
    for processor in (
        Processor("amx", "x86_64", _AMX, tunings.XEON, l1_bytes=48 << 10, l2_bytes=2 << 20),
        Processor("avx512-bf16", "x86_64", (*_AVX512_VBMI, "avx512bf16"), l2_bytes=1 << 20),
        Processor("avx512-vbmi", "x86_64", _AVX512_VBMI, l2_bytes=1 << 20),
        Processor("avx512-vnni", "x86_64", _AVX512_VNNI, l2_bytes=1 << 20),
        Processor("avx512", "x86_64", _AVX512, l2_bytes=1 << 20),
        Processor("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), l2_bytes=1 << 20),
        Processor("avx2", "x86_64", _AVX2),
        Processor("x86-64", "x86_64", ()),
        Processor("neon-i8mm", "aarch64", _I8MM, tunings.CORTEX_A710),
        Processor("neon-fp16", "aarch64", _FP16, tunings.CORTEX_A76),
        Processor("neon-dot", "aarch64", _DOT, tunings.CORTEX_A76),
        Processor("neon", "aarch64", (), tunings.CORTEX_A72),
        Processor("neoverse-v1", "aarch64", _I8MM, tunings.NEOVERSE_V1, 64 << 10, 1 << 20),
        Processor("cortex-a710", "aarch64", _I8MM, tunings.CORTEX_A710),
        Processor("cortex-a76", "aarch64", _DOT, tunings.CORTEX_A76, 64 << 10),
        Processor("cortex-a55", "aarch64", _DOT, tunings.CORTEX_A55, l2_bytes=128 << 10),
        Processor("cortex-a72", "aarch64", (), tunings.CORTEX_A72),
        Processor("cortex-a53", "aarch64", (), tunings.CORTEX_A53, l2_bytes=128 << 10),
    )
}
# AMX needs the system's permission, which an object file that calls no library cannot ask for.
OBJECT_TARGETS = [name for name in PROCESSORS if name != "amx"]

_ARM, _QUALCOMM = 0x41, 0x51
# The implementers and part numbers of the cores that are tuned like each of these. Kryo cores are Arm's too.
_RELATIVES: dict[str, dict[int, tuple[int, ...]]] = {
    # Neoverse V1 and V2; Cortex-X1, X1C, X2, X3 and X4.
    "neoverse-v1": {_ARM: (0xD40, 0xD4F, 0xD44, 0xD4C, 0xD48, 0xD4E, 0xD82)},
    # Cortex-A710 and A715; Neoverse N2.
    "cortex-a710": {_ARM: (0xD47, 0xD4D, 0xD49)},
    # Cortex-A76, A77, A78, A78AE and A78C; Neoverse N1.
    "cortex-a76": {_ARM: (0xD0B, 0xD0D, 0xD41, 0xD42, 0xD4B, 0xD0C), _QUALCOMM: (0x804,)},
    "cortex-a55": {_ARM: (0xD05,), _QUALCOMM: (0x803, 0x805)},
    # Cortex-A72, A57, A73 and A75.
    "cortex-a72": {_ARM: (0xD08, 0xD07, 0xD09, 0xD0A), _QUALCOMM: (0x800, 0x802)},
    # Cortex-A53 and A35.
    "cortex-a53": {_ARM: (0xD03, 0xD04), _QUALCOMM: (0x801,)},
}


def baseline_processor(machine: str) -> Processor:
    """What every processor of an architecture runs."""
    return next(each for each in PROCESSORS.values() if each.machine == machine and not each.features)


def runnable_processors(host: Processor) -> list[Processor]:
    """Each instruction set that this processor runs, under each tuning. The best for it comes first."""
    features = set(host.features) if settings.cpu() else platform.cpu_features()
    family = [each for each in PROCESSORS.values() if each.machine == host.machine]
    ranked = dict.fromkeys([host.tuning, *(each.tuning for each in family)])
    return [
        each._replace(tuning=tuning) for each in family if features >= set(each.features) for tuning in ranked
    ]


def nearest_target(host: Processor) -> str:
    """A processor may have the name of a relative whose instructions it lacks."""
    runs_own = set(host.features) >= set(PROCESSORS[host.name].features)
    return host.name if runs_own else runnable_processors(host)[0].name


def host_processor() -> Processor:
    """The best instruction set that all the cores run, or `WELDNN_CPU`'s, tuned for the biggest core."""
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
    best, core = usable[0], platform.biggest_core()
    for name, parts in _RELATIVES.items():
        # A core that the user named keeps its own tuning.
        if core.part in parts.get(core.implementer, ()) and best.name not in _RELATIVES:
            best = PROCESSORS[name]._replace(name=best.name if wanted else name, features=best.features)
    # The older Cortex cores of a cluster have one L2 among them.
    l2_bytes = core.l2_bytes // max(core.cores_per_l2, 1) if machine == "aarch64" else core.l2_bytes
    return best._replace(l1_bytes=core.l1_bytes or best.l1_bytes, l2_bytes=l2_bytes or best.l2_bytes)

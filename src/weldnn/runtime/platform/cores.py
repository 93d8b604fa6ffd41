"""What Linux says of the processor's cores, which need not be alike."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from weldnn.runtime.platform.control_groups import kernel_text


class Core(NamedTuple):
    """Each field is 0 where the system does not say."""

    # On Arm, who designed the core and which design it is: two fields of the register MIDR_EL1.
    implementer: int
    part: int
    l1_bytes: int
    l2_bytes: int
    # How many cores share that L2, not counting a core's hardware threads twice.
    cores_per_l2: int


def biggest_core(root: Path = Path("/")) -> Core:
    """The fastest core that this process may run on. On big.LITTLE boards the first is usually a slow one."""
    folders = [root / f"sys/devices/system/cpu/cpu{number}" for number in sorted(os.sched_getaffinity(0))]
    folder = max(folders, key=_speed)
    identity = _number(folder / "regs/identification/midr_el1", 16)
    caches = folder / "cache/index0", folder / "cache/index2"
    l1_bytes, l2_bytes = (_number(cache / "size") << 10 for cache in caches)
    l1_threads, l2_threads = (_number(cache / "shared_cpu_map", 16).bit_count() for cache in caches)
    return Core(identity >> 24, identity >> 4 & 0xFFF, l1_bytes, l2_bytes, l2_threads // max(l1_threads, 1))


def _speed(folder: Path) -> tuple[int, int]:
    """The scheduler's rating, then the top clock rate: on Intel's hybrids, often only the second differs."""
    return _number(folder / "cpu_capacity"), _number(folder / "cpufreq/cpuinfo_max_freq")


def _number(path: Path, base: int = 10) -> int:
    """Sizes end in K, and long masks have commas. A driver without a frequency table says "<unknown>"."""
    try:
        return int(kernel_text(path).strip().removesuffix("K").replace(",", ""), base)
    except ValueError:
        return 0

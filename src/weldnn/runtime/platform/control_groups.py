"""How many cores Linux lets this process use."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a control group limits its processor time."""
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_processor_quotas(root)])))


def _processor_quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of this process's control group and of each group above it, for both versions."""
    for line in filter(None, kernel_text(root / "proc/self/cgroup").split("\n")):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            file_system, names = "cgroup2", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            file_system, names = "cgroup", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in _control_group_folders(root, file_system, Path(group)):
            words = [word for name in names for word in kernel_text(folder / name).split()]
            if len(words) == 2 and all(word.isdecimal() for word in words):
                yield int(words[0]) / int(words[1])


def _control_group_folders(root: Path, file_system: str, group: Path) -> Iterator[Path]:
    """The folders of a group and of those above it, wherever the CPU controller is mounted.

    A mount may show only a part of the hierarchy. In a container, its top is often the container's own group.
    """
    for line in kernel_text(root / "proc/self/mountinfo").split("\n"):
        mount, found, source_and_options = line.partition(f" - {file_system} ")
        options = source_and_options.rpartition(" ")[2].split(",")
        if not found or (file_system == "cgroup" and "cpu" not in options):
            continue
        top, mount_point = (_unescaped(field) for field in mount.split(" ")[3:5])
        # A group outside the process's cgroup namespace has ".." in its path.
        if group.is_relative_to(top) and ".." not in (below := group.relative_to(top)).parts:
            yield from (root / mount_point.lstrip("/") / part for part in (below, *below.parents))


def _unescaped(field: str) -> str:
    """mountinfo writes spaces, tabs, newlines and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def kernel_text(path: Path) -> str:
    """Decoded as file names are, since the kernel's files hold paths, which may be any bytes."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

"""A rough model of a kernel's time, which ranks a schedule's candidates."""

from __future__ import annotations

import math
from dataclasses import dataclass

from weldnn.backends.gpu.target import GpuTarget


@dataclass
class KernelUsage:
    """What a kernel asks of the device. Counts are for one thread."""

    work_groups: int
    threads: int
    instructions: float
    # In accesses of 16 bytes.
    loads: float
    # How often it waits for memory with nothing else to do.
    round_trips: float
    registers: int = 32
    barriers: int = 0
    # The cache lines that its warp's accesses touch, where those are scattered.
    lines: float = 0
    local_bytes: int = 0
    # The distinct bytes that one work-group reads, which its own cache cannot supply.
    footprint: float = 0


def cycles(target: GpuTarget, usage: KernelUsage) -> float:
    warps = math.ceil(usage.threads / 32)
    queued = math.ceil(usage.work_groups / target.compute_units)
    resident = max(
        min(65536 // (usage.registers * warps * 32), 64 // warps, 32, 2**17 // (usage.local_bytes + 1)), 1
    )
    waves = math.ceil(queued / resident)
    arithmetic = math.ceil(queued * warps / 4) * usage.instructions
    memory = queued * warps * (usage.loads * 3 + usage.lines)
    traffic = queued * usage.footprint / 40
    waiting = waves * (400 * usage.round_trips + 60 * usage.barriers + usage.instructions)
    busiest = max(arithmetic, memory, traffic)
    return waiting + busiest + 0.25 * (arithmetic + memory + traffic - busiest) + 15 * queued

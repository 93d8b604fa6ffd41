"""A rough model of a kernel's time, which ranks candidates. The hardware's figures are NVIDIA's."""

from __future__ import annotations

import math
from dataclasses import dataclass

from weldnn.backends.gpu.target import GpuTarget
from weldnn.plan.groups import Group

WARP_THREADS, CACHE_LINE_BYTES = 32, 128
# What one compute unit holds at once, and how many of its warps issue an instruction in each cycle.
UNIT_REGISTERS, _UNIT_WARPS, _UNIT_WORK_GROUPS, _UNIT_LOCAL_BYTES, _ISSUING_WARPS = 65536, 64, 32, 2**17, 4
# One compute unit's share of the bandwidth.
L2_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 40, 12
LAUNCH_CYCLES = {"cuda": 2500, "opencl": 6000}
_LOAD_ISSUE_CYCLES, _LOAD_LATENCY_CYCLES, _BARRIER_CYCLES, _WORK_GROUP_START_CYCLES = 3, 400, 60, 15
# Arithmetic, loads and L2 traffic overlap. This share of the two that take less time is not hidden.
_UNHIDDEN_SHARE = 0.25
# To find a thread's position, to store one output, and for each node of the epilogue on one output.
SETUP_INSTRUCTIONS, _STORE_INSTRUCTIONS, _EPILOGUE_NODE_INSTRUCTIONS = 40, 4, 6


@dataclass
class KernelUsage:
    """What a kernel asks of the device. Counts are for one thread."""

    work_groups: int
    threads: int
    instructions: float
    # In accesses of 16 bytes.
    loads: float
    # How often it waits for memory with nothing else to do.
    stalls: float
    registers: int = 32
    barriers: int = 0
    # The cache lines that its warp's accesses touch, where those are not coalesced.
    cache_lines: float = 0
    # These two are for a whole work-group. The second counts the distinct bytes that it reads, all from L2.
    local_bytes: int = 0
    footprint: float = 0


def epilogue_instructions(group: Group) -> int:
    """To finish and store one output."""
    return _STORE_INSTRUCTIONS + _EPILOGUE_NODE_INSTRUCTIONS * len(group.epilogue)


def cycles(target: GpuTarget, usage: KernelUsage) -> float:
    """The time of the busiest compute unit. It runs its queue of work-groups in waves of as many as fit."""
    warps = math.ceil(usage.threads / WARP_THREADS)
    queued = math.ceil(usage.work_groups / target.compute_units)
    resident = UNIT_REGISTERS // (usage.registers * warps * WARP_THREADS)
    resident = min(resident, _UNIT_WARPS // warps, _UNIT_LOCAL_BYTES // (usage.local_bytes + 1))
    waves = math.ceil(queued / max(min(resident, _UNIT_WORK_GROUPS), 1))
    arithmetic = math.ceil(queued * warps / _ISSUING_WARPS) * usage.instructions
    loading = queued * warps * (usage.loads * _LOAD_ISSUE_CYCLES + usage.cache_lines)
    traffic = queued * usage.footprint / L2_BYTES_PER_CYCLE
    latency = _LOAD_LATENCY_CYCLES * usage.stalls + _BARRIER_CYCLES * usage.barriers + usage.instructions
    busiest = max(arithmetic, loading, traffic)
    unhidden = _UNHIDDEN_SHARE * (arithmetic + loading + traffic - busiest)
    return waves * latency + busiest + unhidden + _WORK_GROUP_START_CYCLES * queued

"""What differs between cores that run the same instructions: their pipelines, and the cost model's speeds."""

from __future__ import annotations

from typing import NamedTuple


class Tuning(NamedTuple):
    """The defaults were measured on x86."""

    # The core whose pipeline LLVM schedules for.
    pipeline: str = "generic"
    is_in_order: bool = False
    # Vector instructions: multiply-adds of floats or of bytes, those of 16-bit integers, and loads.
    dots_per_cycle: int = 2
    word_dots_per_cycle: int = 2
    loads_per_cycle: int = 2
    # Until a multiply-add's accumulator can take the next one.
    latency_cycles: int = 4
    # To finish and store, or just to copy, one vector of a depthwise layer.
    finish_cycles: float = 1.2
    # For each vector of a panel of weights that does not fit L1.
    l2_vector_cycles: float = 1.5
    # For activations that come from L2, from beyond it, and from another core's cache.
    l2_cycles_per_byte: float = 0.008
    l3_cycles_per_byte: float = 0.035
    remote_cycles_per_byte: float = 0.06
    # For weights, which are cold on every run: behind a prefetch, and when memory bandwidth is the limit.
    weight_cycles_per_byte: float = 0.015
    dram_cycles_per_byte: float = 0.13
    # Starting a kernel on several threads, and waiting for its end.
    shared_launch_cycles: int = 1200
    # Cutting a thread's part into tasks, which idle threads can take over, may add this share to its time.
    task_overhead: float = 0.01
    # A module serves every thread count, so schedules are compared over these counts, with these weights.
    thread_mix: tuple[tuple[int, float], ...] = ((1, 0.4), (2, 0.35), (4, 0.2), (16, 0.05))


# A server has many cores. Each reaches the others and L3 only slowly, and other tenants make some slower than
# the rest. Measured on a virtual machine with 16 cores.
XEON = Tuning(
    l3_cycles_per_byte=0.16,
    remote_cycles_per_byte=0.18,
    weight_cycles_per_byte=0.03,
    dram_cycles_per_byte=0.18,
    shared_launch_cycles=8000,
    task_overhead=0.08,
    thread_mix=((1, 0.35), (4, 0.35), (16, 0.3)),
)

# For Arm, the rates of instructions are those of LLVM's model of each pipeline. The costs of memory are
# estimates: they grow from x86's as the paths to L2 and to the usual boards' memory narrow.

# LLVM schedules "cortex-a76" as a Cortex-A57. The Neoverse N1 is the same design, and has a model of its own.
CORTEX_A76 = Tuning(
    "neoverse-n1",
    word_dots_per_cycle=1,
    finish_cycles=3,
    l2_vector_cycles=1,
    l2_cycles_per_byte=0.016,
    l3_cycles_per_byte=0.07,
    remote_cycles_per_byte=0.1,
    weight_cycles_per_byte=0.03,
    dram_cycles_per_byte=0.25,
)
CORTEX_A710 = CORTEX_A76._replace(pipeline="neoverse-n2", loads_per_cycle=3)
NEOVERSE_V1 = CORTEX_A710._replace(
    pipeline="neoverse-v1", dots_per_cycle=4, word_dots_per_cycle=2, finish_cycles=1.5
)
CORTEX_A72 = Tuning(
    "cortex-a72",
    dots_per_cycle=1,
    word_dots_per_cycle=1,
    loads_per_cycle=1,
    finish_cycles=5,
    l2_vector_cycles=2,
    l2_cycles_per_byte=0.03,
    l3_cycles_per_byte=0.2,
    remote_cycles_per_byte=0.1,
    weight_cycles_per_byte=0.06,
    dram_cycles_per_byte=0.45,
)
# An in-order core hides little of a wait for memory. LLVM's model lets the A55 start two multiply-adds of
# floats in a cycle, but its two units are 64 bits wide, as that model has it for integers.
CORTEX_A55 = CORTEX_A72._replace(
    pipeline="cortex-a55",
    is_in_order=True,
    finish_cycles=6,
    l2_cycles_per_byte=0.06,
    l3_cycles_per_byte=0.3,
    weight_cycles_per_byte=0.1,
    dram_cycles_per_byte=0.55,
)
CORTEX_A53 = CORTEX_A55._replace(pipeline="cortex-a53", latency_cycles=6)

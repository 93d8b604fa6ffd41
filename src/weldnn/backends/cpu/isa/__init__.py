"""Instruction sets: the few things about a processor that schedules cannot say portably."""

from weldnn.backends.cpu.isa.base import Dot, InstructionSet
from weldnn.backends.cpu.isa.neon import Neon
from weldnn.backends.cpu.isa.x86 import X86
from weldnn.backends.cpu.target import Target

__all__ = ["Dot", "InstructionSet", "instruction_set"]


def instruction_set(target: Target) -> InstructionSet:
    return X86(target) if target.machine == "x86_64" else Neon(target)

"""Instruction sets: the few things about a processor that schedules cannot say portably."""

from weldnn.backends.cpu.isa.base import InstructionSet
from weldnn.backends.cpu.isa.neon import Neon
from weldnn.backends.cpu.isa.x86 import X86
from weldnn.backends.cpu.processor import Processor

__all__ = ["InstructionSet", "instruction_set"]


def instruction_set(processor: Processor) -> InstructionSet:
    return X86(processor) if processor.machine == "x86_64" else Neon(processor)

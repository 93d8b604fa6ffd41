"""What schedules need to know of an instruction set."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from weldnn.backends.cpu.target import Target
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import LlvmWriter
from weldnn.expr import FLOAT32, DType


@dataclass(frozen=True)
class Dot:
    """One step of a sum of products: each lane of a total gains `depth` activations times as many weights."""

    activation: DType
    weight: DType
    total: DType
    depth: int
    step: Callable[[LlvmWriter, Value, Value, Value], Value]
    # The vector instructions in a step. More than one also needs a spare register.
    instructions: int = 1
    # Whether a step is a 2x2 matrix product: two pixels by two channels, in place of one by four.
    is_paired: bool = False


def _float_step(writer: LlvmWriter, total: Value, activations: Value, weights: Value) -> Value:
    return writer.primitive("multiply_add", FLOAT32, (activations, weights, total))


class InstructionSet(abc.ABC):
    # Lanes of 32 bits in a register.
    lanes: int
    registers: int
    # The letter for a vector register in an assembler constraint.
    register_class: str
    native: frozenset[str]
    # The smallest element, in bytes, that loads and stores take a mask for.
    smallest_masked = 16
    # Whether a dot step can take one lane of a register, so that one load serves several steps.
    multiplies_by_lane = False
    has_funnel_shift = False

    float_dot = Dot(FLOAT32, FLOAT32, FLOAT32, 1, _float_step)
    bfloat_dot: Dot | None = None
    # For 8-bit data, and for 16-bit data. Without 8-bit instructions they are the same.
    byte_dot: Dot
    word_dot: Dot
    # For 8-bit data whose runs are a whole number of its steps.
    matrix_dot: Dot | None = None

    def __init__(self, target: Target) -> None:
        self.target = target

    @abc.abstractmethod
    def narrow(self, writer: LlvmWriter, values: Sequence[Value], dtype: DType) -> tuple[Value, list[int]]:
        """Saturate four registers of int32 into one of bytes. Also gives the byte that each lane went to."""

    @abc.abstractmethod
    def primitive(self, writer: LlvmWriter, op: str, args: Sequence[Value]) -> Value | None:
        """The instruction for one of `native` that LLVM would not pick by itself."""

    def lookup(self, writer: LlvmWriter, table: Value, indices: Value, dtype: DType) -> Value | None:
        """Look a register of bytes up in 256 bytes at an address, if that beats one load for each lane."""
        return None

    @abc.abstractmethod
    def relax(self, writer: LlvmWriter) -> None:
        """Wait a few dozen cycles inside a spin loop."""

    @abc.abstractmethod
    def default_float_mode(
        self, writer: LlvmWriter, keeps_denormals: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Inside, floats round to nearest and denormals are zero, unless `keeps_denormals`.

        The caller's mode comes back afterwards.
        """

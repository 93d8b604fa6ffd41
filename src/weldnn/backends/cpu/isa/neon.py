"""AArch64: plain NEON, and its dot product, half-precision and matrix extensions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from weldnn.backends.cpu.isa.base import FLOAT_DOT, InstructionSet
from weldnn.backends.cpu.isa.i8mm import PairedMicrokernel
from weldnn.backends.cpu.isa.lanes import LaneMicrokernel
from weldnn.backends.cpu.isa.microkernel import DotProduct
from weldnn.backends.cpu.processor import Processor
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import HALF, LlvmModule, LlvmWriter, suffix
from weldnn.expr import FLOAT16, FLOAT32, INDEX, INT8, INT16, INT32, INT64, UINT8, DType

# With no other bit set, floats round to nearest.
_FLUSH_TO_ZERO = 1 << 24


def _smlal(writer: LlvmWriter, accumulator: Value, activations: Value, weights: Value) -> Value:
    product = writer.intrinsic("aarch64.neon.smull.v4i32", INT32, 4, weights, activations)
    return writer.primitive("add", INT32, (accumulator, product))


def _sdot(writer: LlvmWriter, accumulator: Value, activations: Value, weights: Value) -> Value:
    return writer.intrinsic("aarch64.neon.sdot.v4i32.v16i8", INT32, 4, accumulator, weights, activations)


def _fmlal(writer: LlvmWriter, accumulator: Value, activations: Value, weights: Value) -> Value:
    """The product of two halves is exact in float32, so this gives the same bits as widening them first."""
    halves = (writer.reinterpret(writer.resize(value, 8), HALF) for value in (weights, activations))
    return writer.intrinsic("aarch64.neon.fmlal.v4f32.v8f16", FLOAT32, 4, accumulator, *halves)


class Neon(InstructionSet):
    lanes = 4
    registers = 32
    register_class = "w"
    native = frozenset({"round", "floor", "round_to_integer", "float16"})
    multiplies_by_lane = True
    has_byte_subvectors = False
    adds_while_narrowing = True

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self.float_kernel = LaneMicrokernel(self, FLOAT_DOT)
        self.word_kernel = LaneMicrokernel(self, DotProduct(INT16, INT16, INT32, 1, _smlal))
        self.byte_kernels = [self.word_kernel]
        if "dotprod" in processor.features:
            self.byte_kernels = [LaneMicrokernel(self, DotProduct(INT8, INT8, INT32, 4, _sdot))]
        if processor.multiplies_halves:
            self.half_kernels = [LaneMicrokernel(self, DotProduct(FLOAT16, FLOAT16, FLOAT32, 1, _fmlal))]
        if "i8mm" in processor.features:
            self.byte_kernels.insert(0, PairedMicrokernel(self))
        self.code_kernels = [kernel for kernel in self.byte_kernels if kernel is not self.word_kernel]

    def new_module(self) -> LlvmModule:
        # A Cortex-A55 takes three times as long over a pair of vectors as over two single loads.
        features = (*self.processor.features, *(["disable-ldp"] if self.tuning.is_in_order else []))
        return LlvmModule(self.processor.machine, features, self.tuning.pipeline)

    def narrow(
        self, writer: LlvmWriter, values: Sequence[Value], dtype: DType, addend: int = 0
    ) -> tuple[Value, list[int]]:
        def halve(name: str, result: DType, pair: Sequence[Value]) -> Value:
            lanes = pair[0].lanes
            name = f"aarch64.neon.{name}.v{lanes}i{result.bits}"
            halves = [writer.intrinsic(name, result, lanes, part) for part in pair]
            return writer.shuffle(halves, range(2 * lanes))

        words = [halve("sqxtn", INT16, values[:2]), halve("sqxtn", INT16, values[2:])]
        if addend:
            addends = writer.splat(writer.literal(addend, INT16), 8)
            words = [writer.intrinsic("sadd.sat.v8i16", INT16, 8, each, addends) for each in words]
        return halve("sqxtn" if dtype.is_signed else "sqxtun", dtype, words), [*range(16)]

    def primitive(self, writer: LlvmWriter, op: str, args: Sequence[Value]) -> Value | None:
        first = args[0]
        if op == "round_to_integer":
            name = "aarch64.neon.fcvtns.v4i32.v4f32"
            return writer.by_register(lambda value: writer.intrinsic(name, INT32, 4, value), 4, args)
        if op in ("minimum", "maximum") and first.dtype.is_float:
            return writer.intrinsic(f"{op}.{suffix(first)}", first.dtype, first.lanes, *args)
        return None

    def lookup(self, writer: LlvmWriter, table: Value, indices: Value, dtype: DType) -> Value | None:
        found: list[Value] = []
        for start in range(0, 256, 64):
            offsets = (writer.literal(at, INDEX) for at in range(start, start + 64, 16))
            rows = [writer.read(writer.advance(table, x, dtype), dtype, 16, invariant=True) for x in offsets]
            moved = writer.primitive("subtract", UINT8, (indices, writer.literal(start, UINT8)))
            # For an index past these 64 entries, tbx leaves the lane as it is.
            name = "tbx4" if found else "tbl4"
            found = [writer.intrinsic(f"aarch64.neon.{name}.v16i8", dtype, 16, *found, *rows, moved)]
        return found[0]

    def relax(self, writer: LlvmWriter) -> None:
        writer.intrinsic("aarch64.isb", None, 1, writer.literal(15, INT32))

    @contextlib.contextmanager
    def default_float_mode(self, writer: LlvmWriter, keeps_denormals: bool = False) -> Iterator[None]:
        saved = writer.intrinsic("aarch64.get.fpcr", INT64, 1)
        mode = 0 if keeps_denormals else _FLUSH_TO_ZERO
        writer.intrinsic("aarch64.set.fpcr", None, 1, writer.literal(mode, INT64))
        yield
        writer.intrinsic("aarch64.set.fpcr", None, 1, saved)

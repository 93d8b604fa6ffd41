"""A fixed-shape graph as an object file that needs no Python and no library, and its C header."""

from __future__ import annotations

import json

import msgspec

from weldnn.backends.cpu.compiler import CpuCompiler
from weldnn.backends.cpu.isa import instruction_set
from weldnn.backends.cpu.library.interpreter import write_interpreter
from weldnn.backends.cpu.library.structs import StructView
from weldnn.backends.cpu.processor import Processor
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER
from weldnn.compiler.llvm import compile_ir
from weldnn.expr import BOOL, FLOAT32, FLOAT64, INDEX, INT32, DType, equal
from weldnn.graph import Graph
from weldnn.module.artifact import ALIGNMENT, SLACK, aligned, bytes_of
from weldnn.module.bytecode import NativePlan, Register, Status

# The kernels are linked already, and on Arm they address their constants by page.
_CODE_PLACE = 'section ".text.weldnn", align 4096'


def compile_standalone(graph: Graph, processor: Processor, name: str) -> bytes:
    """The object exports `NAME_run(inputs..., outputs..., workspace)` and `NAME_workspace_bytes()`.

    It holds the same kernels and plan as the cache would, and an interpreter without the thread pool.
    """
    compiler = CpuCompiler(graph, [], processor)
    artifact, _ = compiler.compile()
    del artifact.blobs["library"]
    plan, isa = msgspec.convert(artifact.description, NativePlan), instruction_set(processor)
    module = isa.new_module()
    addresses = {}
    for number, (blob_name, blob) in enumerate(artifact.blobs.items()):
        content = bytes_of(blob) + bytes(SLACK)
        place = _CODE_PLACE if blob_name == "code" else f"align {ALIGNMENT}"
        escaped = "\\" + content.hex("\\")
        definition = f'@blob{number} = private constant [{len(content)} x i8] c"{escaped}", {place}'
        module.declarations[f"blob{number}"] = definition
        addresses[blob_name] = Value(f"@blob{number}", POINTER)

    # The registers lie at the start of the caller's workspace.
    register_bytes = aligned(8 * plan.registers)
    interpreter = write_interpreter(module, isa, pool=None)
    writer = KernelWriter(module, isa, [POINTER] * (plan.arguments + 1))
    *arrays, workspace = writer.arguments
    registers = StructView(writer, workspace)
    with writer.loop(plan.registers) as register:
        registers.set(register, 0)
    registers.set(Register.THREADS, 1)
    registers.set(Register.REGISTERS, workspace)
    registers.set(Register.WORKSPACE, registers.address(register_bytes // 8))
    for blob_name, place_in_plan in (
        {"code": Register.CODE, "instructions": Register.INSTRUCTIONS} | plan.constants
    ).items():
        registers.set(place_in_plan, addresses[blob_name])
    for slot, array in enumerate(arrays):
        registers.set(Register.ARGUMENTS + slot, array)
    status = writer.local(INT32)
    with writer.repeat() as again:
        writer.put(status, writer.call_address(f"@{interpreter.name}", INT32, 1, workspace))
        again.append(writer(equal(writer.value_of(status), Status.NEEDS_WORKSPACE)))
    writer.finish(f"{name}_run", exported=True, result=writer.get(status))

    sizer = KernelWriter(module, isa)
    size = sizer.literal(register_bytes + int(compiler.workspace_bytes), INDEX)
    sizer.finish(f"{name}_workspace_bytes", exported=True, result=size)
    return compile_ir(str(module))


def _c_type(dtype: DType) -> str:
    """C has no portable 16-bit float, so those are passed as their bits."""
    names = {FLOAT32: "float", FLOAT64: "double", BOOL: "uint8_t"}
    return names.get(dtype, "uint16_t" if dtype.is_float else f"{dtype}_t")


def write_header(graph: Graph, processor: Processor, name: str, notes: dict[str, str]) -> str:
    """`notes` has a remark for some of the inputs and outputs, by name."""
    lines = [
        f"// Compiled by weldnn for {processor.name}.",
        "#pragma once",
        "#include <stddef.h>",
        "#include <stdint.h>",
        "",
    ]
    parameters = []
    for kind, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for number, (label, tensor) in enumerate(tensors.items()):
            # JSON keeps a name from the model on one line of plain ASCII.
            lines.append(
                f"// {kind}_{number}: {json.dumps(label)}, {tensor.type}, row-major{notes.get(label, '')}."
            )
            lines.append(f"#define {name.upper()}_{kind.upper()}_{number}_ELEMENTS {tensor.type.size}")
            parameters.append(f"{'const ' * (kind == 'input')}{_c_type(tensor.dtype)} *{kind}_{number}")
    return "\n".join(
        [
            *lines,
            '\n#ifdef __cplusplus\nextern "C" {\n#endif\n',
            "// The memory that one run at a time needs. It is fastest on a 64-byte boundary.",
            f"size_t {name}_workspace_bytes(void);\n",
            "// Runs on the calling thread. No two arrays may overlap.",
            "// Returns 0, or 1 if an index in the data was out of range.",
            f"int {name}_run({', '.join([*parameters, 'void *workspace'])});",
            "\n#ifdef __cplusplus\n}\n#endif\n",
        ]
    )

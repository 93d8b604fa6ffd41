"""A fixed-shape graph as an object file that needs no Python and no library, and its C header."""

from __future__ import annotations

import json

from weldnn.backends.cpu.compiler import write_program
from weldnn.backends.cpu.dispatch import Words
from weldnn.backends.cpu.frame import Context
from weldnn.backends.cpu.jit import compile_object
from weldnn.backends.cpu.target import Target
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.codegen.llvm import POINTER
from weldnn.expr import BOOL, FLOAT32, INDEX, DType
from weldnn.graph import Graph


def compile_standalone(graph: Graph, target: Target, name: str) -> bytes:
    """The object exports `NAME_run(inputs..., outputs..., workspace)` and `NAME_workspace_bytes()`."""
    program, kernels = write_program(graph, [], target, threads=1)
    writer = KernelWriter(program.module, program.isa, [POINTER] * (program.arguments + 1))
    *arrays, workspace = writer.arguments
    context = Words(writer, Value(writer.local(INDEX, Context.ARGUMENTS + len(arrays)).text, POINTER))
    context.set(Context.CONSTANTS, Value("@constants", POINTER))
    context.set(Context.WORKSPACE, workspace)
    context.set(Context.FIRST, 0)
    context.set(Context.LAST, len(kernels))
    for slot, array in enumerate(arrays):
        context.set(Context.ARGUMENTS + slot, array)
    program.finish_entry(writer, context, f"{name}_run")
    sizer = KernelWriter(program.module, program.isa)
    sizer.finish(
        f"{name}_workspace_bytes", exported=True, result=sizer.literal(int(program.workspace_bytes), INDEX)
    )
    constants = program.constants()
    escaped = "\\" + constants.hex("\\")
    program.module.declarations[
        f'@constants = private constant [{len(constants)} x i8] c"{escaped}", align 64'
    ] = None
    return compile_object(str(program.module), target, name)


def _c_type(dtype: DType) -> str:
    """C has no portable 16-bit float, so those are passed as their bits."""
    return (
        "float"
        if dtype is FLOAT32
        else "uint8_t"
        if dtype is BOOL
        else "uint16_t"
        if dtype.is_float
        else f"{dtype}_t"
    )


def write_header(graph: Graph, target: Target, name: str, notes: dict[str, str]) -> str:
    """`notes` has a remark for some of the inputs and outputs, by name."""
    lines = [
        f"// Compiled by weldnn for {target.name}.",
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

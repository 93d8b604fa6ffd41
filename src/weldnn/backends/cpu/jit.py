"""LLVM IR to an object file."""

from __future__ import annotations

import functools

import llvmlite.binding as llvm

from weldnn import settings
from weldnn.backends.cpu.target import Target


@functools.cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def compile_object(source: str, target: Target, name: str = "cpu") -> bytes:
    """Kernels arrive vectorised and unrolled, so the only pass they need turns their variables into registers."""
    _start_llvm()
    triple = f"{target.machine}-unknown-linux-gnu"
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if target.machine == "x86_64" else "generic",
        features=features,
        opt=2,
        reloc="pic",
        codemodel="small",
    )
    source = source.replace("attributes #0 = {", f'attributes #0 = {{ "tune-cpu"="{target.tuning}"')
    settings.dump(f"{name}.ll", source)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module, machine:
        module.triple, module.data_layout = triple, str(machine.target_data)
        # A fault that reaches instruction selection aborts the process; this raises instead.
        module.verify()
        with (
            llvm.create_pipeline_tuning_options(0) as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        if settings.dump_folder():
            with module.clone() as copy:
                settings.dump(f"{name}.s", machine.emit_assembly(copy))
        return machine.emit_object(module)

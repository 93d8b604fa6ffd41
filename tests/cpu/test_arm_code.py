"""The code for Arm cores: which instructions its loops have, and what half precision gives under qemu."""

import re
from unittest import mock

import numpy as np
import pytest
from passes.drafts import Draft, window
from support import assert_close

from cpu.test_standalone import run_standalone
from weldnn.backends.cpu.compiler import CpuCompiler
from weldnn.backends.cpu.library import interpreter
from weldnn.backends.cpu.processor import PROCESSORS
from weldnn.compiler.builds import Builds
from weldnn.compiler.llvm import compile_ir
from weldnn.ops.matmul import MatMul
from weldnn.ops.weight_only import BlockFormat, WeightOnlyMatMul


def assembly(source):
    return compile_ir(source, as_assembly=True).decode()


def loops_with(instruction, graph, target):
    """The text of each innermost loop of the graph's kernels that has this instruction."""
    with mock.patch.object(Builds, "add", autospec=True, side_effect=Builds.add) as add:
        CpuCompiler(graph, [], PROCESSORS[target]).compile()
    text = re.sub(r"\s*//.*", "", "\n".join(assembly(call.args[1]) for call in add.call_args_list))
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t\S+\t.*\1$", text, re.MULTILINE)
    found = [body for _, body in loops if re.search(rf"\t{instruction}\t", body)]
    assert found, f"no loop has {instruction}"
    return found


def optimized(draft, target, **options):
    processor = PROCESSORS[target]
    return draft.optimized(
        signed_activations=True,
        stores_halves=processor.multiplies_halves,
        fused_operators=["WeightOnlyMatMul"],
        **options,
    )


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cortex-a53", "fmla"),
        ("cortex-a53", "smlal2"),
        ("cortex-a72", "smlal2"),
        ("cortex-a55", "sdot"),
        ("cortex-a76", "fmla"),
        ("cortex-a76", "sdot"),
        ("cortex-a710", "smmla"),
        ("cortex-a710", "fmlal"),
    ],
)
def test_tiles_that_fill_the_registers_do_not_spill(target, instruction):
    draft, is_float = Draft(), instruction.startswith("f")
    x = draft.input(1, 14, 24, 96, dtype=np.float32 if is_float else np.int8)
    x = x if is_float else draft.real(x, 0.25, 3)
    for channels, geometry in (
        (64, window(1)),
        (96, window(3, 2, padding=1)),
        (60, window(1)),
        (4, window(1)),
    ):
        x = draft.clip(draft.convolve(x, channels, geometry, unit=None if is_float else 0.25), 0, 6)
        x = x if is_float else draft.rounded(x, 0.25, 3)
    graph = optimized(draft.output(x), target, precision="float16" if instruction == "fmlal" else "float32")
    for loop in loops_with(instruction, graph, target):
        assert "[sp" not in loop and "\tdup\t" not in loop


@pytest.mark.parametrize(("bits", "rows"), [(4, 1), (4, 12), (8, 12)])
@pytest.mark.parametrize(("target", "instruction"), [("cortex-a76", "sdot"), ("cortex-a710", "smmla")])
def test_packed_weights_take_dot_products_without_spills(target, instruction, bits, rows):
    draft = Draft()
    codes, scales = draft.constant(32, 16 * bits, dtype=np.uint8), draft.constant(32, 4)
    op, zero_point = WeightOnlyMatMul(BlockFormat(bits, 32, 128), 32), draft.graph.constant(np.uint8(8))
    draft.output(draft.add(op, draft.input(rows, 128), codes, scales, zero_point))
    assert not any("[sp" in loop for loop in loops_with(instruction, draft.graph, target))


def test_half_precision_sums_in_float32(tmp_path):
    """The first input is beyond the range of float16, and a sum of ones in float16 would stop at 2048."""
    draft = Draft()
    x = draft.input(value=np.float32(1e5) * draft.arrays.standard_normal((1, 9, 11, 3), np.float32))
    x = draft.clip(draft.convolve(x, 22, window(3, padding=1)), -1e3, 1e3)
    x = draft.convolve(draft.convolve(x, 22, window(3, padding=1), groups=22), 13)
    x = draft.reshape(draft.convolve(x, 7, window(3, 2, padding=1)), 2, 105)
    ones = np.ones((3, 3000), np.float16)
    draft.output(draft.dense(x, 9), draft.add(MatMul(), draft.input(value=ones), ones.T))
    graph = optimized(draft, "neon-i8mm", precision="float16")
    expected, inputs = draft.results(), list(draft.feeds.values())
    network, sums = run_standalone(graph, "neon-i8mm", inputs, expected, tmp_path)
    assert_close(network, draft.results(graph)[0], 1e-3, "against the same roundings")
    assert_close(network, expected[0], 5e-3)
    assert (sums == 3000).all() and loops_with("fmlal", graph, "neon-i8mm")


def test_the_library_reads_only_registers_that_linux_lets_a_process_read():
    """The cycle counter, PMCCNTR_EL0, is not one of them."""
    text = assembly(interpreter.write_library("aarch64"))
    assert set(re.findall(r"mrs\t\w+, (\w+)", text)) == {"CNTVCT_EL0", "FPCR"}

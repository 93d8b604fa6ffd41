"""The passes import only what a graph needs, since importing is much of a cold load."""

import pytest
from runtime.models import in_new_process

OPTIMIZE = """
    import sys
    from passes.drafts import Draft
    draft, unit = Draft(), float(sys.argv[1]) or None
    x = draft.input(1, 4, 6, 6)
    y = draft.clip(draft.convolve_first(draft.rounded(x, unit, 0) if unit else x, 4, unit=unit))
    draft.output(draft.rounded(y, unit, 0) if unit else y).optimized()
    print(*sys.modules)
"""
RARE_FAMILIES = ("detection", "fixed_point", "indexing", "normalization", "recurrent", "resize")


@pytest.mark.parametrize("unit", [0, 0.5])
def test_a_plain_network_imports_no_rare_operator(unit):
    modules = set(in_new_process(OPTIMIZE, unit).split())
    assert modules.isdisjoint(f"weldnn.ops.{family}" for family in RARE_FAMILIES)
    assert ("weldnn.passes.quantization" in modules) == bool(unit)

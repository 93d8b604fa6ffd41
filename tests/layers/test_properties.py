"""Random layers and networks from the builder, on every backend.

To search further than these seeds: WELDNN_TEST_SEEDS=100:200 pytest tests/layers
"""

import functools
import itertools
import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import BACKENDS, TARGETS, compile_options, seeds

from layers.generators import LAYERS
from layers.networks import NETWORKS
from layers.trial import Trial

FAMILIES = LAYERS | NETWORKS
DTYPES = ("float32", "int8", "uint8", "float16")


@functools.lru_cache(maxsize=256)
def _trial(family, dtype, seed):
    trial = Trial(random.Random(f"{family} {dtype} {seed}"), dtype)
    FAMILIES[family](trial)
    return trial


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", LAYERS)
def test_layers_meet_their_definitions(family, dtype, seed, backend):
    _trial(family, dtype, seed).check(backends=[backend], threads=1 + (DTYPES.index(dtype) + seed) % 3)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "family", ["depthwise", "convolution", "transposed_and_dense", "inverted_residual", "residual"]
)
@pytest.mark.parametrize("instructions", [name for name in TARGETS if name not in BACKENDS])
def test_lower_instruction_sets(family, dtype, seed, instructions):
    with compile_options(instructions) as options:
        _trial(family, dtype, seed).check(**options)


@pytest.mark.parametrize("seed", seeds(1))
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *itertools.product(NETWORKS, ["float32", "int8"]),
        *itertools.product(["inverted_residual"], ["uint8", "int16", "bfloat16"]),
        *itertools.product(["chain"], ["uint8", "float16"]),
    ],
)
@pytest.mark.opencl_variation(dtype=["uint8", "int16", "float16", "bfloat16"])
@pytest.mark.opencl_variation(family=["residual", "attention"])
def test_fused_networks_equal_unfused(family, dtype, seed, backend):
    _trial(family, dtype, seed).check(backends=[backend], threads=2 - seed % 2)


# Shrinking compiles for minutes, so only the explore profile does it.
@settings(
    max_examples=settings.default.max_examples // 4,
    phases=[Phase.generate] if settings.default.derandomize else settings.default.phases,
)
@given(st.sampled_from(list(FAMILIES)), st.sampled_from(DTYPES), st.randoms(use_true_random=False))
def test_small_and_degenerate_cases(backend, family, dtype, choices):
    """Hypothesis favours the smallest sizes, which uniform draws rarely combine, and shrinks a failure."""
    trial = Trial(choices, dtype)
    FAMILIES[family](trial)
    trial.check(backends=[backend], threads=2)

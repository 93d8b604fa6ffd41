"""ONNX's own node tests. Compiled backends get a sample; `benchmarks/onnx_node_tests.py` runs them all."""

import random
import re

import numpy as np
import pytest

from onnx_format.node_cases import INEXACT, REFUSED, is_expected, is_listed, node_cases, verdict
from weldnn.compat import onnx_backend

_SAMPLES = {"cpu": 220, "opencl": 35}
# The stored answer is LogSoftmax's, which the written-out graph gives only once it is one operator again. The
# reference runs a graph as it is written.
_NEEDS_FUSING = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded.*")


@pytest.mark.slow
def test_node_cases(backend):
    cases = node_cases()
    if backend in _SAMPLES:
        cases = random.Random(0).sample(list(filter(is_listed, cases)), _SAMPLES[backend])
    else:
        cases = [case for case in cases if not _NEEDS_FUSING.fullmatch(case.name)]
    verdicts = [(case, *verdict(case, backend)) for case in cases]
    assert [
        (case.name, outcome, why) for case, outcome, why in verdicts if not is_expected(case, outcome, why)
    ] == []


def test_each_refused_case_exists():
    assert sorted(REFUSED - {case.name for case in node_cases()}) == []


def _inverse_transform(signal, *axis):
    result = np.fft.ifft(signal[..., 0].astype(float) + 1j * signal[..., 1], axis=1)
    return np.stack([result.real, result.imag], axis=-1)


def _causal_attention(*inputs):
    queries, keys, values = (array.astype(float) for array in inputs)
    weights = np.tril(np.exp(queries @ keys.swapaxes(-1, -2) / np.sqrt(keys.shape[-1])))
    return weights / weights.sum(axis=-1, keepdims=True) @ values


@pytest.mark.parametrize("name", INEXACT)
def test_where_the_stored_answer_is_inexact_ours_is_as_near_to_float64(backend, name):
    (case,) = (case for case in node_cases() if case.name == name)
    ((inputs, (stored,)),) = case.data_sets
    exact = (_inverse_transform if "dft" in name else _causal_attention)(*inputs)
    (ours,) = onnx_backend.run_model(case.model, inputs, backends=[backend])
    rounding = np.finfo(stored.dtype).eps * np.linalg.norm(exact)
    assert np.linalg.norm(ours - exact) <= max(np.linalg.norm(stored - exact), rounding)

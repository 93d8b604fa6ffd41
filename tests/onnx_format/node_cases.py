"""ONNX's own node tests, and a verdict on each."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import weldnn
from weldnn.compat import onnx_backend
from weldnn.formats.onnx.reader import supported_operators
from weldnn.formats.onnx.scope import all_nodes

_TYPES = (
    "DOUBLE",
    "FLOAT",
    "FLOAT16",
    "BFLOAT16",
    "INT8",
    "UINT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT64",
    "BOOL",
)
LISTED_TYPES = {getattr(TensorProto, name) for name in _TYPES}
# These miss ONNX's tolerance, since the stored answers carry the rounding of the NumPy code that made them.
INEXACT = (
    "test_attention_4d_causal_fp16",
    "test_attention_4d_causal_fp16_expanded",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
)
# The stored answers of these are draws from NumPy's generator, so only their shapes and types can agree.
_RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")
REFUSED = frozenset(
    line
    for line in Path(__file__).with_name("refused_cases.txt").read_text().splitlines()
    if line and not line.startswith("#")
)


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        # The cases make their infinities by dividing by zero.
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


@functools.cache
def _listed_operators():
    return {name for names in supported_operators().values() for name in names}


def is_listed(case):
    """Whether a case uses only the operators and element types that weldnn claims."""
    graph = case.model.graph
    types = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    return types <= LISTED_TYPES and all(
        node.op_type in _listed_operators() for node in all_nodes(graph.node)
    )


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _spread(values):
    """Each sequence as its length and its arrays. ONNX's runner misses a short one, and fails on rank 0."""
    parts = ([np.array(len(value)), *value] if isinstance(value, list) else [value] for value in values)
    return [array for part in parts for array in part]


def verdict(case, backend):
    """("passed" | "refused" | "wrong", why), by the comparison and tolerances of ONNX's runner."""
    try:
        model = onnx_backend.prepare(case.model, backends=[backend])
        for inputs, expected in case.data_sets:
            outputs = model.run([_array(value) for value in inputs])
            expected = [_array(value) for value in expected]
            if _RANDOM.fullmatch(case.name):
                expected, outputs = ([*map(np.zeros_like, arrays)] for arrays in (expected, outputs))
            with np.errstate(all="ignore"):
                Runner.assert_similar_outputs(_spread(expected), _spread(outputs), case.rtol, case.atol)
    except weldnn.UnsupportedModelError as error:
        return "refused", str(error)
    except (AssertionError, weldnn.WeldError) as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def is_expected(case, outcome, why):
    if case.name in REFUSED or "GPU kernels have no" in why:
        return outcome == "refused"
    return outcome == "passed" or (outcome == "wrong" and case.name in INEXACT)

"""The reader's own copy of ONNX's messages and schemas, against the installed package."""

import json
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from onnx import TensorProto, helper, numpy_helper
from runtime.models import in_new_process
from support import only_output

import weldnn
from onnx_format.sketch import Sketch
from weldnn.formats.onnx import standard
from weldnn.formats.onnx.reader import read_onnx
from weldnn.formats.request import ReadRequest

GENERATOR = Path(__file__).resolve().parents[2] / "docs" / "generate_operators.py"
NOT_REAL = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128}


def test_the_schemas_are_onnx_s():
    generator = runpy.run_path(str(GENERATOR))
    written, current = map(json.loads, (generator["STANDARD"].read_text(), generator["standard"]()))
    for part in ("newest_opsets", "operators"):
        assert written[part] == current[part], "run: python docs/generate_operators.py"


def _fields(model_class):
    messages = list(FileDescriptorProto.FromString(model_class.DESCRIPTOR.file.serialized_pb).message_type)
    for message in messages:
        messages += message.nested_type
    return {(message.name, field.SerializeToString()) for message in messages for field in message.field}


def test_the_messages_are_onnx_s():
    # A later release may add fields, which the reader then refuses by number.
    assert set() < _fields(standard.ModelProto) <= _fields(onnx.ModelProto)


def test_an_ordinary_model_needs_neither_onnx_nor_ml_dtypes(tmp_path):
    m = Sketch()
    features = m.Clip(m.Conv(m.input(1, 2, 4, 4), m.array(3, 2, 3, 3), auto_pad="SAME_UPPER"), 0.0)
    stored = m.QuantizeLinear(m.LayerNormalization(features, m.array(4)), 0.1, np.int8(3))
    m.output(m.Gelu(m.DequantizeLinear(stored, 0.1), domain="com.microsoft"), m.Cast(features, to=10))
    m.output(m.Constant(value=helper.make_tensor("listed", TensorProto.FLOAT16, [2], [1, 2])))
    (tmp_path / "m.onnx").write_bytes(m.data())
    code = "import sys, weldnn; weldnn.load(sys.argv[1]); print(*sys.modules)"
    modules = set(in_new_process(code, tmp_path / "m.onnx", WELDNN_CACHE_MB=0).split())
    assert "weldnn.formats.onnx.standard" in modules and not {"onnx", "ml_dtypes"} & modules


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes() - NOT_REAL))
def test_each_real_type_is_decoded_as_onnx_decodes_it(code, is_raw):
    values = np.array([1, -2, 0, 100, 3]).astype(helper.tensor_dtype_to_np_dtype(code))
    tensor = numpy_helper.from_array(values) if is_raw else helper.make_tensor("listed", code, [5], values)
    m = Sketch(25)
    m.output(m.Cast(m.Constant(value=tensor), to=TensorProto.FLOAT))
    (result,) = read_onnx(m.data(), ReadRequest()).graph.outputs.values()
    np.testing.assert_array_equal(result.value, numpy_helper.to_array(tensor).astype(np.float32))
    tensor.dims[0] = 9
    m = Sketch(25)
    with pytest.raises(weldnn.InvalidModelError, match="does not fill"):
        read_onnx(m.output(m.Constant(value=tensor)).data(), ReadRequest())


@pytest.mark.parametrize("code", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_a_clip_without_bounds_stops_at_the_largest_finite_number(code):
    dtype, m = helper.tensor_dtype_to_np_dtype(code), Sketch()
    m.output(m.Clip(m.input(value=[np.inf, -np.inf], dtype=dtype)))
    largest = ml_dtypes.finfo(dtype).max
    assert list(only_output(weldnn.load(m.data(), ["reference"]), m.feeds)) == [largest, -largest]

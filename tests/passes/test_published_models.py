"""Trained quantised models become integer work throughout, and each layer rounds as its judge does."""

import numpy as np
import onnx
import pytest
from onnx_format.sketch import session
from support import largest_step
from tflite_format.test_published_models import assert_each_layer_agrees, sample
from tflite_writer import invoke, litert

import weldnn
from passes.drafts import operators
from weldnn.formats.onnx.reader import read_onnx
from weldnn.formats.request import ReadRequest
from weldnn.formats.tflite.reader import read_tflite
from weldnn.ops.convolution import Convolution
from weldnn.ops.matmul import MatMul
from weldnn.passes import optimize

INTEGER_WORK = {"Convolution", "MatMul", "Requantize", "QuantizedAdd", "QuantizedSum", "Reshape"}


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("mobilenet_v2_224_int8.tflite", ["QuantizedSoftmax"]),
        ("mobilenet_v2_224_uint8.tflite", ["QuantizedSoftmax"]),
        ("timm_mobilenet_v2_224_int16x8.tflite", []),
        ("mobilenetv2_100_qdq.onnx", ["Quantize", "Transpose", "Dequantize"]),
    ],
)
def test_every_layer_is_integer_work(shared, name, others):
    read = read_onnx if name.endswith("onnx") else read_tflite
    graph = read((shared / "models" / name).read_bytes(), ReadRequest()).graph
    optimize(graph)
    assert [node.op.name for node in graph.nodes() if node.op.name not in INTEGER_WORK] == others
    weight_types = {node.inputs[1].dtype.name for node in operators(graph, Convolution | MatMul)}
    assert weight_types == {"uint8" if "uint8" in name else "int8"}


def test_fixed_point_mobilenet_equals_the_reference_kernels_up_to_its_softmax(shared):
    path = shared / "models" / "mobilenet_v2_224_int8.tflite"
    judge = litert(path.read_bytes(), reference=True, experimental_preserve_all_tensors=True)
    (logits,) = next(op["inputs"] for op in judge._get_ops_details() if op["op_name"] == "SOFTMAX")
    model = weldnn.load(path, rounding="fixed_point", extra_outputs=[int(logits)])
    image = sample(model.inputs[0], path.stem, shared / "samples" / "coffee.png")
    (expected,) = invoke(judge, [image])
    scores, actual = model.run(image).values()
    np.testing.assert_array_equal(actual, judge.get_tensor(logits))
    assert largest_step(scores, expected) <= 1


@pytest.mark.parametrize("name", ["timm_mobilenet_v3_224_int8", "movenet_lightning_int8"])
def test_each_tflite_layer_is_within_one_step(shared, name):
    path = shared / "models" / f"{name}.tflite"
    assert_each_layer_agrees(path, "reference", shared / "samples" / "chelsea.png")


def test_each_onnx_layer_is_within_one_step(shared):
    """Every `QuantizeLinear` gives an output, and its readers get ONNX Runtime's value in its place."""
    model = onnx.load(shared / "models" / "mobilenetv2_100_qdq.onnx")
    graph = model.graph
    names = [node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"]
    del graph.output[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    feeds = {graph.input[0].name: np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    expected = dict(zip(names, session(model.SerializeToString()).run(None, feeds)))
    for node in graph.node:
        if (array := expected.get(node.input[0])) is not None:
            node.input[0] = name = f"{node.output[0]} given"
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
            feeds[name] = array
    outputs = weldnn.load(model.SerializeToString(), backends=["reference"]).run(feeds)
    assert max(largest_step(outputs[name], expected[name]) for name in names) <= 1

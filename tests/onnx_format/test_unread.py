"""Whatever a file sets and the reader does not understand is refused by name."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, defs, helper

import weldnn
from onnx_format.sketch import Sketch
from weldnn.formats.onnx import fields, opsets
from weldnn.formats.onnx.reader import load_converters, read_onnx
from weldnn.formats.request import ReadRequest

MICROSOFT = {"domain": "com.microsoft"}
# Field 1000, holding the integer 1.
NEW_FIELD = b"\xc0\x3e\x01"


def read(model):
    return read_onnx(model.SerializeToString(), ReadRequest())


def assert_refused(model, name):
    with pytest.raises(weldnn.UnsupportedModelError, match=name):
        read(model)


def model_of(build, opset=23):
    m = Sketch(opset)
    return m.output(build(m, m.input(1, 2, 4, 4))).model()


def _bytes(m):
    return m.input(1, 2, 4, 4, dtype=np.uint8), 0.1, np.uint8(3)


REFUSALS = {
    "Gelu: the attribute 'approximate'": lambda m, x: m.Gelu(x, approximate="tanh", **MICROSOFT),
    "Gelu: input 1": lambda m, x: m.Gelu(x, m.array(4), **MICROSOFT),
    "FastGelu: input 2": lambda m, x: m.FastGelu(x, None, x, **MICROSOFT),
    "FusedMatMul: the attribute 'activation'": lambda m, x: m.FusedMatMul(
        x, x, activation="Relu", **MICROSOFT
    ),
    "QLinearAdd: the attribute 'block_size'": lambda m, x: m.QLinearAdd(
        *_bytes(m), *_bytes(m), 0.1, block_size=2, **MICROSOFT
    ),
    "QLinearAveragePool: the attribute 'p'": lambda m, x: m.QLinearAveragePool(
        *_bytes(m), 0.1, kernel_shape=[2, 2], p=3, **MICROSOFT
    ),
    "SimplifiedLayerNormalization: input 2": lambda m, x: m.SimplifiedLayerNormalization(x, m.array(4), x),
    "SimplifiedLayerNormalization: output 1": lambda m, x: m.SimplifiedLayerNormalization(
        x, m.array(4), outputs=2
    )[1],
    "16 of the attribute 'stash_type'": lambda m, x: m.LayerNormalization(x, m.array(4), stash_type=16),
    "11 of the attribute 'precision'": lambda m, x: m.QuantizeLinear(x, 0.1, precision=TensorProto.DOUBLE),
    "2 of the attribute 'ceil_mode'": lambda m, x: m.MaxPool(x, kernel_shape=[2, 2], ceil_mode=2),
    "'lanczos' of the attribute 'mode'": lambda m, x: m.Resize(x, None, [1.0] * 4, mode="lanczos"),
    "'median' of the attribute 'reduction'": lambda m, x: m.SoftmaxCrossEntropyLoss(
        x, np.zeros((1, 4, 4), np.int64), reduction="median"
    ),
    "4 of the attribute 'qk_matmul_output_mode'": lambda m, x: m.Attention(x, x, x, qk_matmul_output_mode=4),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_no_converter_reads_is_refused(name):
    assert_refused(model_of(REFUSALS[name]), name)


def test_a_converter_cannot_forget_an_attribute_or_an_input(monkeypatch):
    monkeypatch.setitem(load_converters(), "Gemm", lambda node: node[0])
    read(model_of(lambda m, x: m.Gemm(x, None, alpha=1.0, transA=0)))
    assert_refused(model_of(lambda m, x: m.Gemm(x, x, alpha=2.0)), "the attribute 'alpha' and input 1")


def test_harmless_settings_change_nothing():
    m = Sketch(24)
    x, statistics = m.input(1, 2, 4, 4), [abs(m.array(2)) for _ in range(4)]
    m.output(
        m.BatchNormalization(x, *statistics, momentum=0.5),
        m.Dropout(x, 0.3, seed=7),
        m.MaxPool(x, kernel_shape=[2, 2], auto_pad="VALID", pads=[1, 1, 1, 1], storage_order=1),
        m.Pad(x, [0, 0, 1, 1] * 2, 5.0, mode="edge"),
        m.Resize(x, [0.5] * 8, [1.0, 1.0, 2.0, 2.0]),
        m.ReduceSum(x, [1], noop_with_empty_axes=1),
        m.Reshape(x, [8, 4], allowzero=1),
        m.TopK(x, [1], sorted=0, outputs=2)[0],
        m.LayerNormalization(x, m.array(4), stash_type=TensorProto.DOUBLE),
        m.Relu(x, __note="of a tool"),
    )
    m.check("reference")
    # ONNX Runtime refuses this one, which the standard allows.
    cast = model_of(lambda m, x: m.Cast(x, to=TensorProto.INT32, saturate=0, round_mode="down"), 24)
    assert read(cast).interface.outputs[0].dtype == np.int32


def test_unused_nodes_and_outputs_may_hold_anything():
    m = Sketch()
    x = m.input(2, 3, 4)
    m.Gelu(x, x, approximate="tanh", **MICROSOFT)
    result, *_ = m.SkipLayerNormalization(x, x, m.array(4), outputs=4, **MICROSOFT)
    assert read(m.output(result).model()).interface.outputs[0].shape == (2, 3, 4)


CONTRADICTIONS = {
    "kernel_shape": lambda m, x: m.Conv(x, m.array(1, 2, 3, 3), kernel_shape=[2, 2]),
    "'pads'": lambda m, x: m.Conv(x, m.array(1, 2, 3, 3), auto_pad="VALID", pads=[1] * 4),
    "hidden_size": lambda m, x: m.RNN(m.input(1, 1, 1), m.array(1, 2, 1), m.array(1, 2, 2), hidden_size=3),
    "3 activations": lambda m, x: m.RNN(
        m.input(1, 1, 1), m.array(1, 2, 1), m.array(1, 2, 2), activations=["Tanh"] * 3
    ),
    "both scales and sizes": lambda m, x: m.Resize(x, None, [1.0] * 4, [1, 2, 8, 8]),
    "output_dtype": lambda m, x: m.QuantizeLinear(x, 0.1, np.uint8(0), output_dtype=TensorProto.INT8),
    "direction is missing": lambda m, x: m.BitShift(np.uint8(1), np.uint8(1)),
}


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_settings_that_contradict_each_other_are_invalid(name):
    with pytest.raises(weldnn.InvalidModelError, match=name):
        read(model_of(CONTRADICTIONS[name]))


@pytest.mark.parametrize(
    ("padding", "pads", "size"), [("SAME_UPPER", 1, 4), ("SAME_UPPER", 0, 4), ("VALID", 0, 2)]
)
def test_a_convolution_may_restate_its_automatic_padding(padding, pads, size):
    model = model_of(lambda m, x: m.Conv(x, m.array(1, 2, 3, 3), auto_pad=padding, pads=[pads] * 4))
    assert read(model).interface.outputs[0].shape == (1, 1, size, size)


def every_kind_of_message():
    text = """
    <ir_version: 10, opset_import: ["": 21, "local": 1]>
    whole (float[2] x) => (float[2] y) <float[2] weights = {1, 2}, bool yes = {1}> {
        scaled = Mul(x, weights)
        bent = local.Bend(scaled)
        y = If(yes) <
            then_branch = chosen () => (float[2] a) { a = Elu<alpha = 0.5>(bent) },
            else_branch = other () => (float[2] b) { b = Neg(bent) }
        >
    }
    <domain: "local", opset_import: ["": 21]>
    Bend <slope: float = 0.5> (u) => (v) { v = LeakyRelu<alpha: float = @slope>(u) }
    """
    return onnx.parser.parse_model(text)


MESSAGES = {
    "model": lambda model: model,
    "opset": lambda model: model.opset_import[0],
    "graph": lambda model: model.graph,
    "input": lambda model: model.graph.input[0],
    "type": lambda model: model.graph.input[0].type,
    "tensor type": lambda model: model.graph.input[0].type.tensor_type,
    "size": lambda model: model.graph.input[0].type.tensor_type.shape.dim[0],
    "initializer": lambda model: model.graph.initializer[0],
    "node": lambda model: model.graph.node[0],
    "subgraph": lambda model: model.graph.node[2].attribute[0].g,
    "attribute": lambda model: model.graph.node[2].attribute[0].g.node[0].attribute[0],
    "function": lambda model: model.functions[0],
    "function's default": lambda model: model.functions[0].attribute_proto[0],
    "function's node": lambda model: model.functions[0].node[0],
}


@pytest.mark.parametrize("place", MESSAGES)
def test_a_field_newer_than_the_onnx_package_is_refused(place):
    model = every_kind_of_message()
    read(model)
    message = MESSAGES[place](model)
    message.MergeFromString(NEW_FIELD)
    assert_refused(model, f"field 1000 of {message.DESCRIPTOR.full_name}")


def test_fields_that_only_the_onnx_package_knows_are_refused():
    model = every_kind_of_message()
    model.graph.initializer[0].segment.end = 1
    assert_refused(model, "the field 'segment'")
    model = every_kind_of_message()
    model.graph.node[0].overload = "saturating"
    assert_refused(model, "the overload 'saturating' of Mul")
    model = every_kind_of_message()
    model.graph.node[1].attribute.append(helper.make_attribute("offset", 1.0))
    assert_refused(model, "local.Bend: the attribute 'offset'")


def test_notes_and_hints_are_harmless():
    model = every_kind_of_message()
    model.ir_version = onnx.IR_VERSION + 1
    model.training_info.add().algorithm.name = "descent"
    model.configuration.add(name="pair", num_devices=2)
    model.graph.quantization_annotation.add(tensor_name="x")
    model.graph.node[0].device_configurations.add(configuration_id="pair")
    for message in (model, model.graph, model.graph.node[0], model.graph.initializer[0], model.functions[0]):
        message.doc_string = "words"
        message.metadata_props.add(key="origin", value="test")
    assert read(model).interface.outputs[0].shape == (2,)


def test_ambiguous_values_are_invalid():
    def elu(model):
        return model.graph.node[2].attribute[0].g.node[0]

    for problem, change in {
        "two values": lambda model: elu(model).attribute.append(helper.make_attribute("alpha", 2.0)),
        "against its type": lambda model: setattr(elu(model).attribute[0], "i", 3),
        "outside any function": lambda model: setattr(elu(model).attribute[0], "ref_attr_name", "slope"),
        "float_data and raw_data": lambda model: setattr(model.graph.initializer[0], "raw_data", bytes(8)),
    }.items():
        model = every_kind_of_message()
        change(model)
        with pytest.raises(weldnn.InvalidModelError, match=problem):
            read(model)


def test_an_unknown_key_of_external_data_is_refused():
    tensor = TensorProto(data_location="EXTERNAL", external_data=[{"key": "compression", "value": "zstd"}])
    with pytest.raises(weldnn.UnsupportedModelError, match="'compression'"):
        fields.check_tensor(tensor)


def test_an_opset_that_nothing_describes_is_refused():
    newest = max(defs.onnx_opset_version(), opsets.NEWEST_OPSET)
    assert_refused(model_of(lambda m, x: m.Relu(x), newest + 1), f"opset {newest + 1},.*upgrade the onnx")
    for build, is_used in ((lambda m, x: m.Relu(x), False), (lambda m, x: m.Gelu(x, **MICROSOFT), True)):
        model = model_of(build)
        model.opset_import[1].version = 2
        if is_used:
            assert_refused(model, "opset 2 of com.microsoft")
        else:
            read(model)


def test_in_an_opset_newer_than_the_converters_only_changed_operators_are_refused(monkeypatch):
    """As if the converters had been written for opset 12. Opset 13 changed Softmax, and left Elu alone."""
    monkeypatch.setattr(opsets, "NEWEST_OPSET", 12)
    monkeypatch.setattr(opsets, "missing_feature", opsets.missing_feature.__wrapped__)
    read(model_of(lambda m, x: m.Elu(x), 13))
    assert_refused(model_of(lambda m, x: m.Softmax(x), 13), "Softmax as opset 13 defines it")

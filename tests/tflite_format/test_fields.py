"""Whatever a file sets is read, or known to be harmless, or refused by name."""

import inspect
import struct
from unittest import mock

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated
from support import assert_close
from tflite_writer import FLOAT, RELU, TANH, ModelWriter, Type, litert, run_litert

import weldnn
from tflite_format.cases import INT8, INT32, Cases
from tflite_format.test_detection import detector
from weldnn.formats.tflite import harmless, schema
from weldnn.formats.tflite.description import describe_tflite
from weldnn.formats.tflite.reader import load_converters, read_tflite
from weldnn.formats.tflite.tables import fields_of


def test_names_and_numbers_are_litert_s():
    ours = {name: members.split() for name, members in (schema.ENUMS | schema.UNIONS).items()}
    for enumeration, names in (ours | {"BuiltinOperator": schema.OPERATORS}).items():
        theirs = getattr(generated, enumeration)
        assert [getattr(theirs, name) for name in names] == list(range(len(names))), enumeration


def test_fields_are_litert_s():
    for table, field in ((name, field) for name in schema.TABLES for field in fields_of(name).values()):
        stem = field.name.title().replace("_", "")
        if field.name in ("deprecated_tag", "new_height", "new_width"):
            # Generated code leaves deprecated fields out. The slots of their neighbours show their place.
            continue
        adder = getattr(generated, f"{table}Add{stem}{'Type' * (field.type in schema.UNIONS)}")
        if field.type in schema.UNIONS:
            kind, default = "Uint8", 0
        elif field.type in schema.ENUMS:
            kind, default = "Int8", schema.ENUMS[field.type].split().index(field.default)
        elif field.is_vector or field.type in ("string", "bytes") or field.default is None:
            kind, default = "UOffsetTRelative", 0
        else:
            kind, default = field.type.title(), field.default
        builder = mock.Mock()
        adder(builder, 0)
        assert builder.mock_calls == [getattr(mock.call, f"Prepend{kind}Slot")(field.slot, 0, default)]
        if field.is_vector and isinstance(field.default, np.ndarray):
            accessor = inspect.getsource(getattr(getattr(generated, table), stem))
            assert f"{field.type.title()}Flags" in accessor


def test_every_converter_has_its_table_of_options():
    for name in set(load_converters()) & set(schema.OPERATORS):
        model = ModelWriter()
        model.add(name, [], [])
        (operator,) = model.table.operators
        table = operator.builtinOptions or operator.builtinOptions2
        wanted = type(table).__name__.removesuffix("T") if table and vars(table) else None
        assert schema.OPTIONS_TABLES.get(name) == wanted, name


def test_litert_has_the_newest_versions():
    model = ModelWriter()
    model.output(model.input((1,)))
    for name, version in schema.NEWEST_VERSIONS.items():
        if name in schema.OPERATORS:
            model.model.operatorCodes.append(operator_code(name, version=version))
    assert litert(model.to_bytes()).get_input_details()


def test_harmless_fields_exist():
    for name in harmless._HARMLESS:
        table, field = name.rsplit(".", 1)
        assert table in load_converters() or field in fields_of(table)


def operator_code(name, version=1):
    return generated.OperatorCodeT(builtinCode=getattr(generated.BuiltinOperator, name), version=version)


@pytest.mark.parametrize("zeroed", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operator_code_may_be_in_either_field(backend, zeroed):
    cases = Cases()
    weights = cases.add("DEQUANTIZE", [cases.constant(cases.values((3,), INT8), 0.02)], FLOAT)
    cases.check("MUL", [cases.data((3,)), weights])
    for code in cases.model.operatorCodes:
        setattr(code, zeroed, 0)
    cases.run(backend)


def every_table():
    """A model that has each kind of table, and those tables by name."""
    cases = Cases()
    x = cases.data((1, 2), INT8)
    rows = generated.DimensionMetadataT(0, 2)
    segments, indices = generated.Int32VectorT([0, 1, 2]), generated.Uint8VectorT([1, 0])
    sparsity = generated.SparsityParametersT(
        [0, 1], [], [rows, generated.DimensionMetadataT(1, 0, 1, segments, 3, indices)]
    )
    weights = cases.add(
        "DENSIFY", [cases.tensor((2, 2), data=np.float32([2, 3]).tobytes(), sparsity=sparsity)]
    )
    real = cases.add("DEQUANTIZE", [x], FLOAT)
    layer = cases.add("FULLY_CONNECTED", [real, weights, None], fused_activation_function=RELU)
    body = cases.subgraph()
    body.output(body.add("NEG", [body.input((1, 2))]))
    result = cases.check("STABLEHLO_COMPOSITE", [layer], decomposition_subgraph_index=body.number)
    cases.signature("main", {"x": x}, {"y": result})
    cases.metadata("note", b"text")
    model, operators = cases.model, cases.table.operators
    tables = (
        *(model, model.operatorCodes[2], model.buffers[1], model.metadata[0], model.signatureDefs[0]),
        *(model.signatureDefs[0].inputs[0], body.table, cases.table.tensors[x]),
        *(cases.table.tensors[x].quantization, sparsity, rows, segments, operators[2]),
        *(operators[1].builtinOptions, operators[2].builtinOptions, operators[3].builtinOptions2),
    )
    return cases, {type(table).__name__.removesuffix("T"): table for table in tables}


def refusal(data):
    # What a file holds can be listed even when it cannot run.
    assert describe_tflite(data).inputs
    with pytest.raises(weldnn.UnsupportedModelError) as caught:
        read_tflite(data)
    return str(caught.value)


@pytest.mark.parametrize("table", every_table()[1])
def test_a_field_of_a_newer_schema_is_refused(table, monkeypatch):
    def start_with_one_more_field(builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, 7, 0)

    monkeypatch.setattr(generated, f"{table}Start", start_with_one_more_field)
    assert refusal(every_table()[0].to_bytes()).endswith(f"lacks: slot 20 of {table}")


BLOCKS = generated.BlockwiseQuantizationT(blockSize=32)
# What the refusal says, the table that is changed, and its new fields.
UNREAD = {
    "FullyConnectedOptions.quant_spec": ("FullyConnectedOptions", {"quantSpec": [1, 2]}),
    "Tensor.variant_tensors": ("Tensor", {"variantTensors": [generated.VariantSubTypeT()]}),
    "Tensor.is_variable on an input": ("Tensor", {"isVariable": True}),
    # Only a constant may be quantised in blocks.
    "QuantizationParameters.details (BlockwiseQuantization)": (
        "QuantizationParameters",
        {"detailsType": 2, "details": BLOCKS},
    ),
    "version 99 of FULLY_CONNECTED": ("OperatorCode", {"version": 99}),
    "operator number 999": ("OperatorCode", {"builtinCode": 999}),
    "operator MUL (custom)": ("OperatorCode", {"builtinCode": 32, "customCode": "MUL"}),
    "Operator.custom_options of FULLY_CONNECTED": ("Operator", {"customOptions": [1]}),
    "Operator.intermediates of FULLY_CONNECTED": ("Operator", {"intermediates": [0]}),
    "input 3 of FULLY_CONNECTED": ("Operator", {"inputs": [3, 2, -1, 0]}),
    # LiteRT would pass over the options of another operator.
    "MulOptions.fused_activation_function": (
        "Operator",
        {"builtinOptionsType": 21, "builtinOptions": generated.MulOptionsT(RELU)},
    ),
    "Operator.builtin_options number 200": ("Operator", {"builtinOptionsType": 200}),
    "Operator.builtin_options_2 number 200": ("Operator", {"builtinOptions2Type": 200}),
    "Operator.custom_options_format number 1": ("Operator", {"customOptionsFormat": 1}),
    "QuantizationParameters.details number 9": ("QuantizationParameters", {"detailsType": 9}),
    "DimensionMetadata.format number 2": ("DimensionMetadata", {"format": 2}),
    "Tensor.type number 99": ("Tensor", {"type": 99}),
    "FullyConnectedOptions.fused_activation_function number 6": (
        "FullyConnectedOptions",
        {"fusedActivationFunction": 6},
    ),
    "FullyConnectedOptions.quantized_bias_type number 99": (
        "FullyConnectedOptions",
        {"quantizedBiasType": 99},
    ),
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_is_set_and_not_read_is_refused_by_name(name):
    cases, tables = every_table()
    table, fields = UNREAD[name]
    vars(tables[table]).update(fields)
    assert name in refusal(cases.to_bytes())


def test_harmless_fields_and_stored_defaults_change_nothing():
    cases, tables = every_table()
    for table, fields in {
        "Model": {"metadataBuffer": [1]},
        "SubGraph": {"name": "body", "debugMetadataIndex": 0},
        "OperatorCode": {"customCode": "FULLY_CONNECTED"},
        "Tensor": {"hasRank": True},
        "QuantizationParameters": {"min": [-4.0], "max": [4.0]},
        "Operator": {"mutatingVariableInputs": [False] * 3, "debugMetadataIndex": 0, "customOptions": []},
        "FullyConnectedOptions": {"asymmetricQuantizeInputs": True, "quantizedBiasType": 2},
        "StableHLOCompositeOptions": {"name": "test.negate", "compositeAttributes": [0], "version": 3},
    }.items():
        vars(tables[table]).update(fields)
    builder = flatbuffers.Builder()
    builder.ForceDefaults(True)
    data = cases.to_bytes(builder)
    (actual,) = weldnn.load(data, backends=["reference"]).run(cases.arrays[0]).values()
    assert_close(actual, run_litert(data, cases.arrays, delegate=False)[0])


def test_an_entry_point_is_not_refused_for_another_one():
    cases, _ = every_table()
    other = cases.subgraph()
    other.output(other.input((1,), is_variable=True))
    assert read_tflite(cases.to_bytes()).graph.outputs


def test_options_of_custom_operators():
    cases = Cases()
    for output in detector(cases, _output_quantized=True):
        cases.compare(output)
    cases.run("reference")
    detector(cases, soft_nms_sigma=0.5)
    inputs = [cases.data((1, 2, 2, 1)), cases.values((1, 2, 2, 1)), cases.values((1,))]
    cases.add("Convolution2DTransposeBias", inputs, custom=struct.pack("<4i", 1, 2, 2, RELU))
    message = refusal(cases.to_bytes())
    assert "TFLite_Detection_PostProcess.soft_nms_sigma" in message
    assert "options of Convolution2DTransposeBias" in message


def test_options_that_one_kind_of_lstm_has_no_use_for():
    cases = Cases()
    inputs = [
        cases.data((1, 2)),
        cases.data((1, 1)),
        cases.values((4, 3)),
        cases.values((4,)),
        cases.data((1, 1)),
    ]
    cases.add("LSTM", inputs, [FLOAT] * 4, kernel_type=1, fused_activation_function=TANH, cell_clip=0.5)
    cases.add("LSTM", inputs, [FLOAT] * 4, kernel_type=1, fused_activation_function=RELU)
    assert "LSTMOptions.cell_clip, a basic LSTM with the activation RELU" in refusal(cases.to_bytes())


@pytest.mark.parametrize(
    ("name", "options"),
    [("ARG_MAX", {"output_type": 4}), ("SHAPE", {"out_type": 4}), ("PACK", {"values_count": 3})],
)
def test_options_that_contradict_the_tensors(name, options):
    cases = Cases()
    cases.add(name, [cases.data((1,), INT32), [0]], Type(np.int32), **options)
    with pytest.raises(weldnn.InvalidModelError, match=f"{next(iter(options))} is"):
        read_tflite(cases.to_bytes())

"""The file as a whole: its interface, other shapes, what is unsupported, and damage."""

import io
import struct
import time
import zipfile

import numpy as np
import pytest
from support import assert_close, only_output
from tflite_writer import FLOAT, TANH, ModelWriter, Type, litert, run_litert

import weldnn
from tflite_format.cases import INT8, INT32, Cases
from tflite_format.test_detection import detector
from tflite_format.test_layers import parameters
from tflite_format.test_state_and_control import counted_loop, lstm_inputs
from weldnn.formats.request import ReadRequest
from weldnn.formats.tflite.description import describe_tflite, describe_tflite_tensors
from weldnn.formats.tflite.reader import read_tflite
from weldnn.runtime.sources import open_source


def classifier(rows=-1):
    cases = Cases()
    x = cases.data((1, 6, 6, 3), INT8)
    features = cases.add("CONV_2D", [x, *parameters(cases, INT8, (4, 3, 3, 3))], stride_h=2, stride_w=2)
    flat = cases.add("RESHAPE", [features, [rows, 36]])
    cases.check("FULLY_CONNECTED", [flat, *parameters(cases, INT8, (5, 36))])
    return cases, features


def test_tensor_details_are_litert_s():
    data = classifier()[0].to_bytes()
    for ours, theirs in zip(describe_tflite_tensors(data), litert(data).get_tensor_details()):
        info, quantization = ours.info, theirs["quantization_parameters"]
        assert (info.name, info.number, info.dtype) == (theirs["name"], theirs["index"], theirs["dtype"])
        assert list(info.quantization.scales if info.quantization else ()) == quantization["scales"].tolist()


def test_weights_are_views_of_the_caller_s_bytes():
    data = classifier()[0].to_bytes()
    graph = open_source(data).read(ReadRequest()).graph
    arrays = [tensor.value for node in graph.nodes() for tensor in node.inputs]
    weights = [array for array in arrays if array is not None and array.size > 100]
    assert len(weights) == 2
    assert all(np.shares_memory(array, np.frombuffer(data, np.uint8)) for array in weights)


def test_any_tensor_can_be_an_output():
    cases, features = classifier()
    read = read_tflite(cases.to_bytes(), ReadRequest(extra_outputs=(features, "t0", cases.table.outputs[0])))
    assert [(info.number, info.shape) for info in read.interface.outputs[1:3]] == [
        (features, (1, 3, 3, 4)),
        (0, (1, 6, 6, 3)),
    ]
    assert len(read.graph.outputs) == 4
    with pytest.raises(weldnn.InputError, match="no tensor 99"):
        read_tflite(cases.to_bytes(), ReadRequest(extra_outputs=(99,)))


def test_names_that_are_missing_or_repeated():
    model = ModelWriter()
    first, second = model.input((2,), name="x"), model.input((2,), name="x")
    difference = model.add("SUB", [first, second])
    model.table.tensors[difference].name = ""
    model.output(difference, difference, first)
    loaded = weldnn.load(model.to_bytes(), backends=["reference"])
    outputs = loaded.run(
        {info.name: np.float32([5, 7]) * scale for info, scale in zip(loaded.inputs, (3, 1))}
    )
    assert [array.tolist() for array in outputs.values()] == [[10, 14], [10, 14], [15, 21]]


def test_another_batch_size(backend):
    cases, _ = classifier()
    images = cases.values((3, 6, 6, 3), INT8)
    single = weldnn.load(cases.to_bytes(), backends=[backend])
    batched = weldnn.load(cases.to_bytes(), backends=[backend], shapes={"t0": images.shape})
    assert batched.outputs[0].shape == (3, 5)
    assert_close(
        only_output(batched, images), np.vstack([only_output(single, image[None]) for image in images])
    )


def test_a_fixed_reshape_that_no_longer_fits():
    message = (
        r"input 't0' cannot have shape \[3, 6, 6, 3\]: RESHAPE 1: cannot reshape \[3, 3, 3, 4\] to \[1, 36\]"
    )
    with pytest.raises(weldnn.InputError, match=message):
        weldnn.load(classifier(rows=1)[0].to_bytes(), shapes={"t0": (3, 6, 6, 3)})


def test_free_sizes_that_do_not_work_as_declared(backend):
    cases = Cases()
    x = cases.input((1, 1, 1, 2), shape_signature=[1, -1, -1, 2])
    cases.output(
        cases.add("MAX_POOL_2D", [x], stride_h=2, stride_w=2, filter_height=2, filter_width=2, padding=1)
    )
    model, image = weldnn.load(cases.to_bytes(), backends=[backend]), cases.values((1, 4, 6, 2))
    with pytest.raises(weldnn.InputError, match="the window spans"):
        model.run(image[:, :1])
    assert_close(only_output(model, image), image.reshape(1, 2, 2, 3, 2, 2).max(axis=(2, 4)))


@pytest.mark.parametrize(
    ("shape", "signature", "axes"),
    [
        ((4,), None, ()),
        ((1,), [-1], (0,)),
        ((1, 4), None, (0,)),
        ((1, 3, 1), [1, 3, -1], (0, 2)),
    ],
)
def test_which_sizes_may_change(shape, signature, axes):
    model = ModelWriter()
    model.output(model.add("NEG", [model.input(shape, shape_signature=signature)]))
    interface = describe_tflite(model.to_bytes())
    (info,) = interface.inputs
    assert info.resizable_axes == axes
    assert interface.any_shape_may_be_pinned


def test_signatures():
    model = ModelWriter()
    for graph, key, name in ((model, "add", "ADD"), (model.subgraph(), "subtract", "SUB")):
        left, right = graph.input((2,), name=f"{key}_left:0"), graph.input((2,), name=f"{key}_right:0")
        graph.output(graph.add(name, [left, right]))
        model.signature(key, {"b": right, "a": left}, {"result": graph.table.outputs[0]}, graph.number)
    data = model.to_bytes()
    assert describe_tflite(data).signatures["subtract"].inputs == {
        "a": "subtract_left:0",
        "b": "subtract_right:0",
    }
    inputs = {"a": np.float32([5, 1]), "b": np.float32([2, 4])}
    for key in ("add", "subtract"):
        actual = weldnn.load(data, backends=["reference"], signature=key).run(inputs)
        assert_close(actual["result"], litert(data).get_signature_runner(key)(**inputs)["result"])
    with pytest.raises(weldnn.InputError, match=r"no signature 'other'; it has \['add', 'subtract'\]"):
        weldnn.load(data, signature="other")


def test_metadata_and_an_appended_archive():
    cases, _ = classifier()
    cases.metadata("min_runtime_version", b"1.5.0\0\0\0")
    cases.metadata("TFLITE_METADATA", b"\x1c\0\0\0M001\xff")
    file = io.BytesIO(cases.to_bytes())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    assert describe_tflite(file.getvalue()).metadata == {"min_runtime_version": "1.5.0"}
    clean, appended = (
        weldnn.load(data, backends=["reference"]) for data in (cases.to_bytes(), file.getvalue())
    )
    assert_close(only_output(appended, cases.arrays[0]), only_output(clean, cases.arrays[0]))


def test_buffers_past_the_flatbuffer():
    model, weights = ModelWriter(), np.float32([1, -2, 3])
    model.output(model.add("MUL", [model.input((3,)), weights]))
    buffer = model.model.buffers[-1]
    buffer.data, buffer.offset, buffer.size = None, 1024, weights.nbytes
    data = model.to_bytes().ljust(1024, b"\0") + weights.tobytes()
    x = np.float32([4, 5, 6])
    assert_close(only_output(weldnn.load(data, backends=["reference"]), x), run_litert(data, [x])[0])
    with pytest.raises(weldnn.InvalidModelError, match="truncated"):
        weldnn.load(data[:-1])


def test_all_that_is_lacking_is_listed_in_one_line():
    model = ModelWriter()
    x = model.add("HASHTABLE_LOOKUP", [model.input((4,))], [Type(shape=(4,)), INT32])[0]
    x = model.add("ADD", [x, x], fused_activation_function=5)
    inner = model.subgraph()
    inner.output(inner.add("Odd\nName", [inner.input((4,))]))
    x = model.add("STABLEHLO_COMPOSITE", [x], decomposition_subgraph_index=inner.number)
    model.output(
        model.add("CAST", [x], Type(np.complex128)), model.add("FlexErf", [model.input((), Type("string"))])
    )
    model.output(model.add("EXP", [model.input((2,), Type(np.complex64))]))
    with pytest.raises(weldnn.UnsupportedModelError) as caught:
        weldnn.load(model.to_bytes())
    for lack in (
        "HASHTABLE_LOOKUP",
        "activation SIGN_BIT",
        r"'Odd\nName'",
        "complex128",
        "FlexErf",
        "string",
        "EXP on complex64",
    ):
        assert lack in str(caught.value)
    assert "\n" not in str(caught.value)


DAMAGE = {
    "has 4 bytes, wanted 108": lambda cases: setattr(cases.model.buffers[1], "data", np.zeros(4, np.uint8)),
    "refers to buffer 77": lambda cases: setattr(cases.table.tensors[1], "buffer", 77),
    "refers to tensor 50": lambda cases: cases.table.operators[0].inputs.append(50),
    "refers to operator code 9": lambda cases: setattr(cases.table.operators[0], "opcodeIndex", 9),
    "used before anything computes it": lambda cases: cases.table.operators.reverse(),
    r"CONV_2D 0: strides is \[0, 2\]": lambda cases: setattr(
        cases.table.operators[0].builtinOptions, "strideH", 0
    ),
    "positive finite": lambda cases: cases.table.tensors[0].quantization.scale.fill(np.nan),
    "within int8": lambda cases: cases.table.tensors[0].quantization.zeroPoint.fill(300),
    "quantised on axis 4": lambda cases: setattr(
        cases.table.tensors[1].quantization, "quantizedDimension", 4
    ),
    "negative size": lambda cases: setattr(cases.table.tensors[0], "shape", [1, -6, 6, 3]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    cases, _ = classifier()
    DAMAGE[message](cases)
    with pytest.raises(weldnn.InvalidModelError, match=message):
        weldnn.load(cases.to_bytes())


def varied_model():
    cases, _ = classifier()
    cases.output(*detector(cases))
    inputs, result, intermediates = lstm_inputs(cases, "integer", 1, peepholes=True)
    inputs = [cases.data((1, 5), INT8), *inputs]
    cases.check("LSTM", inputs, result, intermediates=intermediates, fused_activation_function=TANH)

    def step(body, counter, x):
        part = body.add("STRIDED_SLICE", [x, [0, 1], [2, 3], [1, 1]])
        return [body.add("PAD", [part, [[0, 0], [1, 0]]])]

    cases.output(*counted_loop(cases, np.int32(2), [cases.data((2, 3))], [FLOAT], step))
    return cases.to_bytes()


def mutations(data, seed, count):
    random = np.random.default_rng(seed)
    for _ in range(count):
        damaged = bytearray(data)
        for place in random.integers(0, len(data) // 4, random.integers(1, 4)) * 4:
            (word,) = struct.unpack_from("<i", damaged, place)
            choices = [
                0,
                1,
                2,
                -1,
                -2,
                2**31 - 1,
                -(2**31),
                2**16,
                word + 1,
                word - 4,
                word ^ 1 << random.integers(32),
            ]
            struct.pack_into("<I", damaged, place, int(random.choice(choices)) % 2**32)
        yield bytes(damaged[: random.integers(len(data))] if random.random() < 0.05 else damaged)


def test_a_damaged_file_is_read_or_refused_quickly():
    refused = 0
    for data in mutations(varied_model(), seed=0, count=200):
        start = time.process_time()
        try:
            read_tflite(data)
        except weldnn.WeldError as error:
            assert "\n" not in str(error)
            refused += 1
        assert time.process_time() - start < 1
    assert 20 < refused < 200

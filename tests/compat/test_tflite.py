"""Each test does to weldnn's interpreter what applications do to LiteRT's, which is the judge."""

import functools

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from runtime.models import counting_compilations
from support import assert_close, missing_reason, random_array
from tflite_writer import ModelWriter, Type, invoke

from weldnn.compat import tflite

from .calls import python_calls

IMAGE, HIDDEN, RESULT = 0, 3, 4


@pytest.fixture(scope="module")
def data():
    writer, random = ModelWriter(), np.random.default_rng(0)
    image = writer.input((1, 5), name="image", shape_signature=[-1, 5])
    hidden = writer.add(
        "FULLY_CONNECTED", [image, *(random_array(random, s) for s in ((4, 5), 4))], Type(shape=(1, 4))
    )
    writer.output(writer.add("QUANTIZE", [hidden], Type(np.int8, 0.05, -7, shape=(1, 4))))
    writer.signature("predict", {"x": image}, {"y": RESULT})
    return writer.to_bytes()


@pytest.fixture
def both(data):
    return tflite.Interpreter(model_content=data), litert.Interpreter(model_content=data)


def images(count, seed=0):
    return random_array(np.random.default_rng(seed), (count, 5))


def test_details_equal_literts_before_allocation(both):
    for method in ("get_input_details", "get_output_details", "get_tensor_details", "get_signature_list"):
        ours, theirs = (repr(getattr(interpreter, method)()) for interpreter in both)
        assert ours == theirs


def test_resizing_before_every_run(both):
    models = []
    for count in (1, 3, 3, 1, 2, 4, 7):
        for interpreter in both:
            interpreter.resize_tensor_input(IMAGE, [count, 5], strict=True)
            interpreter.allocate_tensors()
            assert interpreter.get_output_details()[0]["shape"].tolist() == [count, 4]
        assert_close(*(invoke(interpreter, [images(count)])[0] for interpreter in both))
        models.append(both[0].weldnn_model)
    assert models[1] is models[2] and models[0] is models[3] and models[5] is models[6]


def test_only_the_first_resize_compiles(data, monkeypatch):
    monkeypatch.setenv("WELDNN_CACHE_MB", "0")
    interpreter, counts = tflite.Interpreter(model_content=data), []
    with counting_compilations() as compiled:
        for count in (3, 4, 1, 9, 3, 2):
            interpreter.resize_tensor_input(IMAGE, [count, 5])
            interpreter.allocate_tensors()
            assert invoke(interpreter, [images(count)])[0].shape == (count, 4)
            counts.append(compiled.call_count)
    assert set(counts) == {2}


def test_a_resize_that_fails_can_be_undone(both):
    ours, _ = both
    ours.resize_tensor_input(IMAGE, np.array([1, 7]))
    with pytest.raises(RuntimeError, match="cannot have shape"):
        ours.allocate_tensors()
    ours.resize_tensor_input(IMAGE, (1, 5))
    for interpreter in both:
        interpreter.allocate_tensors()
    assert_close(*(invoke(interpreter, [images(1)])[0] for interpreter in both))


def test_tensors_are_copied_but_views_are_not(both):
    results = []
    for interpreter in both:
        interpreter.allocate_tensors()
        image = images(1)
        interpreter.set_tensor(IMAGE, image)
        image[:] = 0
        interpreter.invoke()
        interpreter.get_tensor(RESULT)[:] = 0
        first = interpreter.get_tensor(RESULT)
        interpreter.tensor(IMAGE)()[0] = images(1, seed=1)[0]
        interpreter.invoke()
        results.append(np.stack([first, interpreter.tensor(RESULT)()]))
    assert_close(*results)


@pytest.mark.parametrize("preserve", [False, True])
def test_an_intermediate_is_that_of_the_latest_run(data, preserve):
    ours = tflite.Interpreter(model_content=data, experimental_preserve_all_tensors=preserve)
    ours.allocate_tensors()
    invoke(ours, [images(1)])
    ours.tensor(IMAGE)()[:] = 9
    ours.set_tensor(IMAGE, images(1, seed=1))
    hidden, weights, bias = (ours.get_tensor(number) for number in (HIDDEN, 1, 2))
    assert_close(hidden, images(1) @ weights.T + bias)
    ours.invoke()
    assert_close(ours.get_tensor(RESULT - 1), images(1, seed=1) @ weights.T + bias)
    assert len(ours.get_output_details()) == 1


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_state_survives_reading_an_intermediate(shared):
    path = str(shared / "models/mnist_lstm_f32.tflite")
    ours, theirs = tflite.Interpreter(path), litert.Interpreter(path, experimental_preserve_all_tensors=True)
    image, before_last = (
        np.random.default_rng(0).random((1, 28, 28), np.float32),
        ours.get_output_details()[0]["index"] - 1,
    )
    results = []
    for interpreter in (ours, theirs):
        interpreter.allocate_tensors()
        results.append(
            [
                *invoke(interpreter, [image]),
                *invoke(interpreter, [image]),
                interpreter.get_tensor(before_last),
            ]
        )
        results[-1] += invoke(interpreter, [image])
        interpreter.reset_all_variables()
        results[-1] += invoke(interpreter, [image])
    for pair in zip(*results):
        assert_close(*pair, 1e-4)


def test_signature_runner(both):
    ours, theirs = (interpreter.get_signature_runner() for interpreter in both)
    for method in ("get_input_details", "get_output_details"):
        assert repr(getattr(ours, method)()) == repr(getattr(theirs, method)())
    for count in (1, 2):
        assert_close(ours(x=images(count))["y"], theirs(x=images(count))["y"])


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda engine, _: engine.Interpreter(), ValueError),
        (lambda engine, _: engine.Interpreter("absent.tflite"), ValueError),
        (lambda engine, _: engine.Interpreter(model_content=b"no model at all"), ValueError),
        (lambda engine, data: engine.Interpreter(model_content=data).invoke(), RuntimeError),
        (
            lambda engine, data: engine.Interpreter(model_content=data).set_tensor(IMAGE, np.zeros((1, 5))),
            ValueError,
        ),
        (
            lambda engine, data: engine.Interpreter(model_content=data).set_tensor(IMAGE, images(2)),
            ValueError,
        ),
        (
            lambda engine, data: engine.Interpreter(model_content=data).resize_tensor_input(
                IMAGE, [1, 6], True
            ),
            RuntimeError,
        ),
        (lambda engine, data: engine.Interpreter(model_content=data).get_tensor(99), ValueError),
        (
            lambda engine, data: engine.Interpreter(model_content=data).get_signature_runner("train"),
            ValueError,
        ),
        (
            lambda engine, data: engine.Interpreter(model_content=data).get_signature_runner()(z=images(1)),
            ValueError,
        ),
    ],
)
def test_errors_have_literts_types(data, action, error):
    for engine in (litert, tflite):
        with pytest.raises(error):
            action(engine, data)


def test_delegates_choose_backends(data, monkeypatch):
    def backends():
        delegate = tflite.load_delegate("/usr/lib/libarmnnDelegate.so", {"backends": "GpuAcc,CpuAcc"})
        interpreter = tflite.Interpreter(model_content=data, experimental_delegates=[delegate])
        interpreter.allocate_tensors()
        return list(interpreter.weldnn_model.devices)

    assert backends() == (["cpu"] if missing_reason("opencl") else ["opencl", "cpu"])
    monkeypatch.setenv("WELDNN_BACKENDS", "reference")
    assert backends() == ["reference"]
    with pytest.raises(ValueError, match="libedgetpu"):
        tflite.load_delegate("libedgetpu.so.1.0")


def test_subgraphs_are_counted():
    writer = ModelWriter()
    for graph in (writer, writer.subgraph(), writer.subgraph()):
        graph.output(graph.add("NEG", [graph.input((2,))]))
    ours, theirs = (each.Interpreter(model_content=writer.to_bytes()) for each in (tflite, litert))
    assert ours.num_subgraphs() == theirs.num_subgraphs() == 3


def test_each_method_of_a_run_adds_one_python_call_to_the_models(both):
    interpreter, x = both[0], images(1)
    interpreter.allocate_tensors()
    own = python_calls(functools.partial(interpreter.weldnn_model.run, {"image": x}))
    assert python_calls(functools.partial(interpreter.set_tensor, IMAGE, x)) == 1
    assert python_calls(interpreter.invoke) == own + 1
    assert python_calls(functools.partial(interpreter.get_tensor, RESULT)) == 1
    assert python_calls(functools.partial(interpreter.get_signature_runner(), x=x)) == own + 1

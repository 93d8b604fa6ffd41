"""`outputs=`: only the named outputs are given, and only what they need is computed."""

import pickle

import numpy as np
import pytest
from support import assert_close
from tflite_writer import ModelWriter, Type

import weldnn

from .models import noise, onnx_bytes

X, WEIGHTS = noise(2, 4), noise(4, 4, seed=1)
EXPECTED = {"negated": -X, "product": X @ WEIGHTS, "growth": np.exp(-X)}


def _onnx(**options):
    graph = """g (float[2, 4] x) => (float[2, 4] negated, float[2, 4] product, float[2, 4] growth) {
        negated = Neg(x) product = MatMul(x, w) growth = Exp(negated)
    }"""
    return weldnn.load(onnx_bytes(graph, w=WEIGHTS), **options)


def _tflite(**options):
    writer = ModelWriter()
    x = writer.input((2, 4))
    outputs = {"negated": writer.add("NEG", [x]), "product": writer.add("BATCH_MATMUL", [x, WEIGHTS])}
    outputs["growth"] = writer.add("EXP", [outputs["negated"]])
    writer.output(*outputs.values())
    writer.signature("main", {"x": x}, outputs)
    return weldnn.load(writer.to_bytes(), signature="main", **options)


def _network(**options):
    net = weldnn.Network()
    x = net.input("x", (2, 4))
    net.output("negated", -x)
    net.output("product", net.fully_connected(x, WEIGHTS.T))
    net.output("growth", net.exp(-x))
    return net.compile(**options)


@pytest.mark.parametrize("load", [_onnx, _tflite, _network])
def test_only_the_named_outputs_are_computed(load, backend):
    for names in (list(EXPECTED), ["growth", "negated"], ["growth"]):
        model = load(backends=[backend], outputs=names)
        results = model.run(X)
        assert list(results) == [info.name for info in model.outputs] == names
        for name in names:
            assert_close(results[name], EXPECTED[name])
        assert any(kernel.multiply_accumulates for kernel in model.plan) == ("product" in names)
    with pytest.raises(weldnn.InputError, match=r"no output 'sum'; it has \['negated', 'product'"):
        load(outputs=["sum"])


def test_the_choice_pickles_and_may_be_of_intermediates_alone():
    assert list(pickle.loads(pickle.dumps(_onnx(outputs="growth"))).run(X)) == ["growth"]
    assert list(_onnx(outputs=[], extra_outputs=["w"]).run(X)) == ["w"]
    for bad in ([], [0], 3):
        with pytest.raises(weldnn.InputError, match="outputs is"):
            _onnx(outputs=bad)


def test_what_other_outputs_need_is_neither_run_nor_refused():
    graph = """g (float[2, 4] x, bool flag) => (float[2, 4] chosen, int64[2, ?] places, float[2, 4] odd) {
        negated = Neg(x)
        places = NonZero(x)
        odd = Unheard(x)
        growth = Exp(x)
        chosen = If(flag) <
            then_branch = a () => (float[2, 4] negated) {},
            else_branch = b () => (float[2, 4] y) { y = Neg(growth) }
        >
    }"""
    model = weldnn.load(onnx_bytes(graph), outputs=["chosen"])
    for flag, expected in ((True, -X), (False, -np.exp(X))):
        assert_close(model.run({"x": X, "flag": flag})["chosen"], expected)
    assert not any("places" in kernel.nodes for kernel in model.plan)


def test_a_variable_still_gets_an_output_that_is_left_out():
    writer = ModelWriter()
    x, handle = writer.input((2, 4)), writer.add("VAR_HANDLE", [], "resource", shared_name="last")
    before, negated = (
        writer.add("READ_VARIABLE", [handle], Type(np.float32, shape=(2, 4))),
        writer.add("NEG", [x]),
    )
    writer.add("ASSIGN_VARIABLE", [handle, negated], [])
    writer.output(before, negated)
    writer.signature("main", {"x": x}, {"before": before, "negated": negated})
    model = weldnn.load(writer.to_bytes(), signature="main", outputs=["before"])
    assert_close([model.run(X)["before"] for _ in range(2)], [0 * X, -X])

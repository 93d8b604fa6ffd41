"""Small ONNX models written as Python calls, and their comparison with ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from support import assert_close, random_array

import weldnn

_serials = itertools.count()


def value_type(dtype, shape, containers=""):
    """`containers` is "sequence", "optional" or "optional sequence"."""
    kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    for container in reversed(containers.split()):
        kind = getattr(helper, f"make_{container}_type_proto")(kind)
    return kind


class Sketch:
    """`sketch.Relu(x)` adds a node and gives its output's name. Inputs that are not names are stored."""

    def __init__(self, opset=21, free=False):
        self.opset, self.free = opset, free
        self.nodes, self.inputs, self.initializers, self.outputs, self.functions = [], [], [], [], []
        self.feeds = {}
        # The element types of any outputs that must state theirs.
        self.types = {}
        self.random = np.random.default_rng(opset)

    def array(self, *shape, dtype=np.float32):
        return random_array(self.random, shape, dtype)

    def input(self, *shape, dtype=np.float32, value=None):
        """A size given as text, such as "5", is free if the sketch is."""
        name = f"input{next(_serials)}"
        value = self.array(*map(int, shape), dtype=dtype) if value is None else np.asarray(value, dtype)
        sizes = [
            f"n{size}" if self.free and isinstance(size, str) else int(size) for size in shape or value.shape
        ]
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), sizes)
        )
        self.feeds[name] = value
        return name

    def given(self, value, *kind):
        """An input of any `value_type`."""
        name = f"input{next(_serials)}"
        self.inputs.append(helper.make_value_info(name, value_type(*kind)))
        self.feeds[name] = value
        return name

    def stored(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        is_plain_float = array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic)
        name = f"stored{next(_serials)}"
        self.initializers.append(
            numpy_helper.from_array(array.astype(np.float32) if is_plain_float else array, name)
        )
        return name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, domain=None, **attributes):
            names = [f"{op_type}{next(_serials)}" for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(op_type, list(map(self.stored, inputs)), names, domain=domain, **attributes)
            )
            return names if outputs > 1 else names[0]

        return add

    def output(self, *names):
        self.outputs += names
        return self

    def graph(self):
        results = [
            helper.make_tensor_value_info(name, self.types[name], None)
            if name in self.types
            else helper.make_empty_tensor_value_info(name)
            for name in self.outputs
        ]
        return helper.make_graph(self.nodes, "sketch", self.inputs, results, self.initializers)

    def model(self):
        opsets = [
            helper.make_opsetid(*pair) for pair in (("", self.opset), ("com.microsoft", 1), ("local", 1))
        ]
        return helper.make_model(self.graph(), opset_imports=opsets, ir_version=10, functions=self.functions)

    def data(self):
        return self.model().SerializeToString()

    def check(self, backend, tolerance=2e-5, steps=0, feeds=()):
        """Compare with ONNX Runtime, on the sketch's inputs and then with each of `feeds` in their place."""
        model, judge = weldnn.load(self.data(), backends=[backend]), session(self.data())
        for changes in ({}, *feeds):
            given = self.feeds | changes
            for (name, actual), expected in zip(
                model.run(given).items(), judge.run(None, given), strict=True
            ):
                try:
                    assert_same(actual, expected, tolerance, steps)
                except AssertionError as error:
                    raise AssertionError(f"output {self.outputs.index(name)} ({name}): {error}") from None
        return model


def assert_same(actual, expected, tolerance=2e-5, steps=0):
    """Of arrays, lists of them, or None."""
    assert type(actual) is type(expected)
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, tolerance, steps)
    elif expected is not None:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if steps and actual.dtype.kind in "iu":
            assert np.abs(actual.astype(int) - expected).max() <= steps
        else:
            assert_close(actual, expected, tolerance)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)

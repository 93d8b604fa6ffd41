"""Variables across input shapes and signatures, with LiteRT's interpreter as the judge."""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from tflite_format.test_state_and_control import counted_loop
from tflite_writer import FLOAT, ModelWriter, Type, invoke

import weldnn
from weldnn.compat import tflite

RESOURCE, VECTOR = Type("resource"), Type(shape=(1,))


@pytest.fixture(autouse=True)
def on_backend(backend, monkeypatch):
    monkeypatch.setenv("WELDNN_BACKENDS", backend)


class Counters(ModelWriter):
    """Entry points that take a sequence `x` and use the resource variable `total`, at first `start`."""

    def __init__(self, start=100):
        super().__init__()
        self.setup = self.subgraph()
        self.setup.add("ASSIGN_VARIABLE", [handle_in(self.setup), np.float32([start])], [])

    def entry(self, key, body, initialises=True):
        graph = self.subgraph() if self.table.inputs else self
        x = graph.input((1, 2, 1), shape_signature=[1, -1, 1])
        if initialises:
            graph.add("CALL_ONCE", [], [], init_subgraph_index=self.setup.number)
        graph.output(*body(graph, x))
        self.signature(key, {"x": x}, {f"y{n}": y for n, y in enumerate(graph.table.outputs)}, graph.number)
        return self


def handle_in(graph):
    return graph.add("VAR_HANDLE", [], RESOURCE, shared_name="total")


def sum_of(graph, x):
    return graph.add("RESHAPE", [graph.add("SUM", [x, [0, 1, 2]], FLOAT), [1]], VECTOR)


def accumulate(graph, x):
    total = graph.add("ADD", [graph.add("READ_VARIABLE", [handle_in(graph)], VECTOR), sum_of(graph, x)])
    graph.add("ASSIGN_VARIABLE", [handle_in(graph), total], [])
    return [total]


def peek(graph, x):
    # The file does not say what shape is read.
    return [graph.add("MUL", [graph.add("READ_VARIABLE", [handle_in(graph)], FLOAT), sum_of(graph, x)])]


def overwrite(graph, x):
    graph.add("ASSIGN_VARIABLE", [handle_in(graph), total := sum_of(graph, x)], [])
    return [total]


def recur(graph, x):
    """A running sum in a variable tensor."""
    state, one = graph.tensor((1, 1), is_variable=True, name="state"), np.float32([[1]])
    return graph.add(
        "UNIDIRECTIONAL_SEQUENCE_RNN", [x, one, one, np.float32([0]), state], Type(shape=(1, 2, 1))
    )


def both_kinds(graph, x):
    return [*accumulate(graph, x), recur(graph, x)]


def ones(length):
    return np.ones((1, int(length), 1), np.float32)


def follow(engine, data, steps):
    """A step is `resize:LENGTH`, `get:NUMBER`, `SIGNATURE:LENGTH`, `allocate`, `invoke` or `reset`."""
    # XNNPACK keeps no intermediates.
    kernels = engine.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = engine.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    results, length = [], 2
    for step in steps.split():
        match step.split(":"):
            case ["resize", length]:
                interpreter.resize_tensor_input(0, ones(length).shape)
            case ["allocate"]:
                interpreter.allocate_tensors()
                interpreter.get_output_details()
            case ["reset"]:
                interpreter.reset_all_variables()
            case ["invoke"]:
                results += invoke(interpreter, [ones(length)])
            case ["get", number]:
                results.append(interpreter.get_tensor(int(number)))
            case [key, size]:
                outputs = interpreter.get_signature_runner(key)(x=ones(size))
                results += [outputs[name] for name in sorted(outputs)]
    return [result.ravel().tolist() for result in results]


def assert_like_litert(model, steps):
    data = model.to_bytes()
    assert follow(tflite, data, steps) == follow(litert, data, steps)


def test_a_running_sum_over_several_lengths():
    data, lengths = Counters(start=0).entry("add", accumulate).to_bytes(), (2, 2, 3, 2, 4, 5, 6, 2)
    expected = [[2], [4], [7], [9], [13], [18], [24], [26]]
    assert follow(tflite, data, " ".join(f"resize:{n} allocate invoke" for n in lengths)) == expected
    assert follow(tflite, data, " ".join(f"add:{n}" for n in lengths)) == expected
    model = weldnn.load(data, signature="add")
    assert [model.run(ones(n))["y0"].tolist() for n in lengths] == expected
    model.reset()
    assert model.run(ones(3))["y0"] == 3


@pytest.mark.parametrize(
    "steps",
    [
        "allocate invoke invoke allocate invoke resize:2 allocate invoke reset invoke",
        "allocate invoke resize:3 allocate invoke invoke resize:4 resize:3 allocate invoke",
        "second:2 first:2 allocate invoke second:2 first:2 reset first:2 second:2",
        "first:3 second:3 first:3 first:2 second:3 second:2 resize:3 allocate second:2 invoke",
        "allocate invoke first:3 resize:2 allocate invoke first:2 first:3 resize:3 allocate invoke",
    ],
)
def test_only_variable_tensors_are_ever_reset(steps):
    model = Counters().entry("first", both_kinds).entry("second", both_kinds)
    # LiteRT cannot reset before it has allocated every subgraph.
    assert_like_litert(model, f"second:4 {steps}")


@pytest.mark.parametrize("initialises", [True, False])
@pytest.mark.parametrize("start", ["add:2", "put:3"])
def test_signatures_that_only_read_or_only_write(initialises, start):
    model = Counters().entry("add", accumulate)
    model.entry("peek", peek, initialises).entry("put", overwrite, initialises)
    assert_like_litert(model, f"{start} peek:2 add:2 peek:2 put:2 peek:3 add:3 add:2 peek:2")


def test_a_variable_without_an_initialiser():
    model = Counters().entry("put", overwrite, initialises=False).entry("peek", peek, initialises=False)
    assert_like_litert(model, "put:2 peek:2 put:3 peek:2")


def test_a_branch_that_the_shape_decides():
    """The program for short inputs only reads the variable, through a handle that it passes on."""
    model = Counters()

    def branch(assigns):
        graph = model.subgraph()
        handle, x = graph.input((), RESOURCE), graph.input((1,))
        if assigns:
            graph.add("ASSIGN_VARIABLE", [handle, x], [])
        graph.output(graph.add("READ_VARIABLE", [handle], VECTOR))
        return graph.number

    def body(graph, x):
        length = graph.add("GATHER", [graph.add("SHAPE", [x], Type(np.int32), out_type=2), [1]])
        is_long = graph.add("GREATER", [length, [2]], Type(np.bool_))
        branches = {"then_subgraph_index": branch(True), "else_subgraph_index": branch(False)}
        return [graph.add("IF", [is_long, handle_in(graph), sum_of(graph, x)], VECTOR, **branches)]

    data = model.entry("run", body).to_bytes()
    loaded = weldnn.load(data, signature="run")
    assert [loaded.run(ones(n))["y0"].item() for n in (2, 3, 2)] == [100, 3, 3]


def test_reading_tensors_leaves_the_variables_alone():
    model = Counters().entry("first", both_kinds)
    state = [tensor.name for tensor in model.table.tensors].index("state")
    total = model.table.outputs[0]
    steps = (
        f"allocate get:{state} invoke invoke get:{state} resize:3 allocate invoke reset get:{state} invoke"
    )
    assert_like_litert(model, steps)
    # The tensor before the total is the sum of the input.
    ours = follow(tflite, model.to_bytes(), f"allocate invoke first:2 get:{total - 1} invoke")
    assert ours == [[102], [1, 2], [104], [3, 4], [2], [106], [5, 6]]


@pytest.mark.parametrize("caller", ["IF", "STABLEHLO_COMPOSITE", "WHILE"])
def test_a_called_subgraph_starts_afresh_at_each_call(caller):
    model, sequence = Counters(), Type(shape=(1, 2, 1))

    def body(graph, x):
        if caller == "WHILE":
            return counted_loop(graph, np.int32(2), [x], [sequence], lambda inner, _, x: [recur(inner, x)])
        inner = model.subgraph()
        inner.output(recur(inner, inner.input(sequence.shape)))
        if caller == "IF":
            holds = graph.add("GREATER", [sum_of(graph, x), [0.0]], Type(np.bool_))
            branches = dict.fromkeys(("then_subgraph_index", "else_subgraph_index"), inner.number)
            return [graph.add("IF", [holds, x], sequence, **branches)]
        options = {"name": "test.sum", "composite_attributes": [0]}
        return [graph.add(caller, [x], decomposition_subgraph_index=inner.number, **options)]

    assert_like_litert(model.entry("run", body), "run:2 run:2")


def test_a_variable_that_changes_its_shape_is_refused():
    def store(graph, x):
        graph.add("ASSIGN_VARIABLE", [handle_in(graph), x], [])
        return [sum_of(graph, x)]

    data = Counters().entry("add", accumulate).entry("store", store).to_bytes()
    with pytest.raises(
        RuntimeError, match=r"'total' was given float32\[1, 3, 1\] and is now read as float32\[1\]"
    ):
        follow(tflite, data, "store:2 store:3 add:2")


def test_weights_that_only_an_unsupported_signature_changes_stay_constant():
    model = Counters().entry("peek", peek)
    model.entry("train", lambda graph, x: overwrite(graph, graph.add("FlexReluGrad", [x])))
    loaded = weldnn.load(model.to_bytes(), signature="peek")
    before = loaded.state
    assert loaded.run(ones(2))["y0"] == 200
    assert loaded.state is before

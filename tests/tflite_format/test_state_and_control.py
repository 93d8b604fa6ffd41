"""Recurrent layers, variables, branches and loops, against LiteRT."""

import numpy as np
import pytest
from support import assert_close
from tflite_writer import FLOAT, RELU, TANH, Type

import weldnn
from tflite_format.cases import BOOL, INT8, INT32, Cases

RESOURCE = Type("resource")
VARIANTS = {
    "plain": {},
    "coupled with peepholes": {"coupled": True, "peepholes": True},
    "projected": {"projection": True, "peepholes": False},
    "normalised": {"norm": True, "peepholes": True},
}


def lstm_inputs(cases, form, batch, coupled=False, peepholes=False, projection=False, norm=False):
    """All but the first input of an LSTM from 5 values to 16 units. `form` is float, hybrid or integer."""
    units, width, is_integer = 16, 6 if projection else 16, form == "integer"

    def weights(shape, dtype=np.int8, size=0.5):
        values = cases.random.uniform(-size, size, shape)
        if form == "float" or (form == "hybrid" and dtype != np.int8):
            return values.astype(np.float32)
        scale = size / {np.int8: 127, np.int16: 32767, np.int32: 5000}[dtype]
        return cases.constant(np.round(values / scale).astype(dtype), scale)

    def each_gate(shape, dtype=np.int8, count=4, size=0.5):
        return [None if coupled and gate == 0 else weights(shape, dtype, size) for gate in range(count)]

    hidden, cell = (Type(np.int8, 0.009, 3), Type(np.int16, 2**-11)) if is_integer else (FLOAT, FLOAT)
    inputs = each_gate((units, 5)) + each_gate((units, width))
    inputs += each_gate((units,), np.int16 if is_integer else np.int8, 3) if peepholes else [None] * 3
    inputs += each_gate((units,), np.int32)
    inputs += [weights((width, units)), weights((width,), np.int32)] if projection else [None] * 2
    inputs += [
        cases.tensor((batch, size), kind, is_variable=True) for size, kind in ((width, hidden), (units, cell))
    ]
    inputs += each_gate((units,), np.int16, size=1.5) if norm else [None] * 4
    sums = [Type(np.int16, 2**-12)] * 4 + [Type(np.int8, 0.008, -2) if projection else hidden]
    return inputs, hidden, [cases.tensor((0,), kind) for kind in sums] if is_integer else []


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("form", ["float", "hybrid", "integer"])
def test_lstm(backend, form, variant):
    cases, kind = Cases(), INT8 if form == "integer" else FLOAT
    # LiteRT's hybrid layer also rounds the output that it feeds back. Its integer norm has a
    # coarser root than ours.
    limits = {
        "tolerance": 0.01 if form == "hybrid" else 1e-5,
        "steps": 3 * (variant == "normalised" and kind is INT8),
    }
    name, shape, options = {
        "plain": ("UNIDIRECTIONAL_SEQUENCE_LSTM", (2, 4, 5), {"time_major": False}),
        "projected": ("UNIDIRECTIONAL_SEQUENCE_LSTM", (4, 2, 5), {"time_major": True, "proj_clip": 0.6}),
    }.get(variant, ("LSTM", (2, 5), {"cell_clip": 0.9}))
    inputs, result, intermediates = lstm_inputs(cases, form, 2, **VARIANTS[variant])
    options |= {"intermediates": intermediates, "fused_activation_function": TANH}
    cases.check(name, [cases.data(shape, kind), *inputs], result, **limits, **options)
    cases.run(backend, reference=False, runs=3)


def test_simple_and_basic_recurrences(backend):
    cases = Cases()
    for name, shape, options in (
        ("RNN", (2, 5), {}),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", (2, 3, 5), {"time_major": False}),
    ):
        weights = [cases.values(shape) / 3 for shape in ((4, 5), (4, 4), (4,))]
        state = cases.tensor((2, 4), is_variable=True)
        cases.check(name, [cases.data(shape), *weights, state], fused_activation_function=RELU, **options)
    hidden, cell = (cases.tensor((2, 4), is_variable=True) for _ in range(2))
    inputs = [cases.data((2, 5)), hidden, cases.values((16, 9)), cases.values((16,)), cell]
    cases.check("LSTM", inputs, [FLOAT] * 4, kernel_type=1, fused_activation_function=TANH)
    cases.run(backend, runs=3)


@pytest.mark.parametrize("form", ["float", "hybrid"])
def test_bidirectional_layers(backend, form):
    cases = Cases()
    # With the batch first, LiteRT's RNN ignores the auxiliary input, and its LSTM misplaces merged states.
    for time_major, merged in ((True, True), (False, False)):
        shape = (3, 2, 5) if time_major else (2, 3, 5)
        # With an auxiliary input and no weights for it, the backward layer reads that input.
        x, auxiliary = cases.data(shape), cases.data(shape) if time_major else None
        kinds, options = [FLOAT] * (1 if merged else 2), {"time_major": time_major, "merge_outputs": merged}
        options |= {"fused_activation_function": TANH, "tolerance": 0.01 if form == "hybrid" else 1e-5}
        forward, backward = (
            lstm_inputs(cases, form, 2, coupled=merged, peepholes=merged)[0] for _ in range(2)
        )
        inputs = [x, *forward[:17], *backward[:17], *forward[17:19], *backward[17:19], auxiliary, *[None] * 8]
        cases.check("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, kinds, cell_clip=0.9, **options)
        if form == "float":
            inputs = [x]
            for units in (4, 3):
                inputs += [cases.values(shape) / 3 for shape in ((units, 5), (units, units), (units,))]
                inputs.append(cases.tensor((2, units), is_variable=True))
            cases.check("BIDIRECTIONAL_SEQUENCE_RNN", [*inputs, auxiliary, None, None], kinds, **options)
    cases.run(backend, reference=False, runs=2)


def test_svdf(backend):
    cases = Cases()

    def weights(shape, dtype, scale):
        return cases.constant(cases.values(shape, Type(dtype)), scale)

    def check(inputs, kind=FLOAT, state=FLOAT, rank=2, **options):
        inputs = [cases.data((2, 9), INT8 if kind.scale else FLOAT), *inputs]
        cases.check(
            "SVDF", [*inputs, cases.tensor((2, 24), state, is_variable=True)], kind, rank=rank, **options
        )

    check([cases.values((6, 9)), cases.values((6, 4)), cases.values((3,))], fused_activation_function=RELU)
    check([cases.values((24, 9)), cases.values((24, 1)), None], rank=1)
    for is_asymmetric in (False, True):
        hybrid = [weights((6, 9), np.int8, 0.01), weights((6, 4), np.int8, 0.02), cases.values((3,))]
        check(hybrid, asymmetric_quantize_inputs=is_asymmetric)
    bias = cases.constant(cases.values((3,), INT32) * 10**5, 0.001 * 2e-5)
    integer = [weights((6, 9), np.int8, 0.005), weights((6, 4), np.int16, 2e-5), bias]
    check(integer, Type(np.int8, 0.03, -128), Type(np.int16, 0.001), fused_activation_function=RELU)
    cases.run(backend, reference=False, runs=6)


def test_quantised_basic_lstm(backend):
    cases, data, cell = Cases(), Type(np.uint8, 1 / 128, 128), Type(np.int16, 2**-11)
    weights = cases.constant(cases.values((16, 9), data), 0.004, 125)
    bias = cases.constant(cases.values((16,), INT32) * 50, 0.004 / 128)
    inputs = [
        cases.data((2, 5), data),
        cases.data((2, 4), data),
        weights,
        bias,
        cases.data((2, 4), cell, -2, 2),
    ]
    kinds = [data, cell, data, Type(np.int16, 2**-12)]
    outputs = cases.add("LSTM", inputs, kinds, kernel_type=1, fused_activation_function=TANH)
    cases.compare(outputs[0])
    # LiteRT's 16-bit gates are a few steps off the true functions.
    cases.compare(outputs[1], steps=4)
    cases.run(backend)


def with_variable(start):
    """A model whose variable starts with this value, and the variable's handle."""
    cases = Cases()
    setup = cases.subgraph()
    setup.add("ASSIGN_VARIABLE", [setup.add("VAR_HANDLE", [], RESOURCE, shared_name="total"), start], [])
    cases.add("CALL_ONCE", [], [], init_subgraph_index=setup.number)
    return cases, cases.add("VAR_HANDLE", [], RESOURCE, shared_name="total")


def test_a_variable_lasts_until_a_reset(backend):
    cases, handle = with_variable([1.0, -2.0, 0.5])
    total = cases.check("ADD", [cases.add("READ_VARIABLE", [handle], FLOAT), cases.given([1, 2, 3], FLOAT)])
    cases.add("ASSIGN_VARIABLE", [handle, total], [])
    cases.check("NEG", [cases.add("READ_VARIABLE", [handle], FLOAT)])
    model = cases.run(backend, runs=3)
    assert len(model.inputs) == 1
    model.reset()
    assert_close(next(iter(model.run(cases.arrays[0]).values())), np.float32([2, 0, 3.5]))


def test_a_variable_that_is_only_read(backend):
    cases, handle = with_variable([1.0, -2.0])
    cases.check("MUL", [cases.add("READ_VARIABLE", [handle], FLOAT), cases.data((2,))])
    cases.run(backend, runs=2)


def branch(cases, name):
    graph = cases.subgraph()
    graph.output(graph.add(name, [graph.input((2, 3)), graph.input((3,))]))
    return graph.number


def test_a_case_takes_the_last_branch_for_an_index_out_of_range(backend):
    cases, wanted = Cases(), []
    x, y = cases.data((2, 3)), cases.data((3,))
    branches = [branch(cases, name) for name in ("ADD", "MUL", "SUB", "MAXIMUM")]
    results = [function(*cases.arrays) for function in (np.add, np.multiply, np.subtract, np.maximum)]
    for make, index in [*((cases.given, index) for index in range(-1, 6)), (cases.constant, 1)]:
        inputs = [make(np.int32([index])), x, y]
        cases.output(cases.add("STABLEHLO_CASE", inputs, FLOAT, branch_subgraph_indices=branches))
        wanted.append(results[min(index, 3)])
    np.testing.assert_array_equal(cases.outputs(backend), wanted)


def test_branches_and_composites(backend):
    cases = Cases()
    x, branches = cases.data((2, 3)), {"then_subgraph_index": branch(cases, "ADD")}
    branches["else_subgraph_index"] = branch(cases, "MUL")
    for condition in (cases.given([True]), cases.given([False]), cases.constant([False])):
        cases.check("IF", [condition, x, cases.values((3,))], FLOAT, **branches)
    options = {"decomposition_subgraph_index": branch(cases, "SUB"), "composite_attributes": [0]}
    cases.check("STABLEHLO_COMPOSITE", [x, cases.data((3,))], Type(shape=(2, 3)), name="test.sub", **options)
    cases.run(backend)


def counted_loop(cases, trips, operands, kinds, step):
    """A loop that applies `step(body, counter, *values)` to its operands, which have `kinds`."""
    test, body = cases.subgraph(), cases.subgraph()
    for graph in (test, body):
        counter, limit, *values = (graph.input(kind.shape, kind) for kind in (INT32, INT32, *kinds))
        if graph is test:
            test.output(test.add("LESS", [counter, limit], BOOL))
    body.output(body.add("ADD", [counter, np.int32(1)]), limit, *step(body, counter, *values))
    options = {"cond_subgraph_index": test.number, "body_subgraph_index": body.number}
    return cases.add("WHILE", [np.int32(0), trips, *operands], [INT32, INT32, *kinds], **options)[2:]


def test_an_axis_and_a_size_that_a_loop_computes_from_an_input(backend):
    cases = Cases()
    trips, x = cases.given(1, INT32), cases.data((2, 3))
    (count,) = counted_loop(
        cases, trips, [np.int32(0)], [INT32], lambda body, _, count: [body.add("ADD", [count, np.int32(1)])]
    )
    cases.check("SUM", [x, count])
    cases.check("RESHAPE", [x, cases.add("PACK", [count, np.int32(-1)], values_count=2)])
    cases.run(backend)


@pytest.mark.parametrize("trips", [0, 3])
def test_loops(backend, trips):
    def step(body, counter, rows, weights, state, grown):
        row = body.add("GATHER", [rows, counter])
        state = body.add(
            "TANH", [body.add("ADD", [body.add("FULLY_CONNECTED", [state, weights, None]), row])]
        )
        return rows, weights, state, body.add("CONCATENATION", [grown, state], axis=0)

    cases = Cases()
    operands = [cases.data((3, 4)), cases.values((4, 4)), cases.data((1, 4)), cases.data((1, 4))]
    kinds = [Type(shape=shape) for shape in ((3, 4), (4, 4), (1, 4), (1, 4))]
    for result in counted_loop(cases, cases.given(trips, INT32), operands, kinds, step):
        cases.compare(result)
    cases.run(backend)


@pytest.mark.parametrize(
    ("form", "trips"), [("slices", 3), ("slices", 9), ("update", 9), ("update", 7), ("late", 9)]
)
def test_a_counted_loop_that_fills_a_list(form, trips):
    """As Keras writes a recurrent layer: each trip rebuilds the list of results around its new row.

    It is unrolled if it is short. Otherwise the list is a stacked result, if the trips fill it in order.
    """
    length = 3 if trips == 3 else 9

    def step(body, counter, rows, weights, state, results):
        row = body.add("GATHER", [rows, counter])
        state = body.add(
            "TANH", [body.add("ADD", [body.add("FULLY_CONNECTED", [state, weights, None]), row])]
        )
        here, following = (
            body.add("PACK", [at, np.int32(0)], INT32, values_count=2)
            for at in (counter, body.add("ADD", [counter, np.int32(1)]))
        )
        if form != "slices":
            start = here if form == "update" else following
            return rows, weights, state, body.add("DYNAMIC_UPDATE_SLICE", [results, state, start])
        sizes = body.add("PACK", [counter, np.int32(-1)], INT32, values_count=2)
        before = body.add("SLICE", [results, np.int32([0, 0]), sizes])
        after = body.add("SLICE", [results, following, np.int32([-1, -1])])
        return rows, weights, state, body.add("CONCATENATION", [before, state, after], axis=0)

    cases = Cases()
    operands = [cases.data((length, 4)), cases.values((4, 4)), cases.data((1, 4)), cases.data((length, 4))]
    kinds = [Type(shape=shape) for shape in ((length, 4), (4, 4), (1, 4), (length, 4))]
    cases.compare(counted_loop(cases, np.int32(trips), operands, kinds, step)[-1])
    model = weldnn.load(cases.to_bytes())
    inside = [output for kernel in model.plan if kernel.depth for output in kernel.outputs]
    assert bool(inside) == (trips > 3) and not any("size#" in output for output in inside)
    assert ("float32[9, 4]" in inside) == (form == "late" or trips == 7)
    (rows, state, expected), given = (array.copy() for array in cases.arrays), cases.arrays
    for trip in range(trips):
        state = np.tanh(state @ operands[1].T + rows[trip])
        expected[min(trip + (form == "late"), length - 1)] = state
    (actual,) = model.run({info.name: array for info, array in zip(model.inputs, given)}).values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_loop_whose_counter_is_an_axis_is_unrolled():
    def step(body, counter, x):
        return [body.add("CUMSUM", [x, body.add("FLOOR_MOD", [counter, np.int32(2)])])]

    cases = Cases()
    cases.compare(*counted_loop(cases, np.int32(7), [cases.data((2, 3))], [Type(shape=(2, 3))], step))
    assert not any(kernel.depth for kernel in cases.run("cpu").plan)


@pytest.mark.parametrize("trips", [3, 140])
def test_a_loop_changes_a_variable(backend, trips):
    """The longer loop is past what is unrolled."""

    def step(body, counter, x):
        handle = body.add("VAR_HANDLE", [], RESOURCE, shared_name="total")
        body.add(
            "ASSIGN_VARIABLE", [handle, body.add("ADD", [body.add("READ_VARIABLE", [handle], FLOAT), x])], []
        )
        return [body.add("MUL", [x, np.float32(2 if trips == 3 else 1.01)])]

    cases, handle = with_variable([1.0, -2.0])
    cases.compare(*counted_loop(cases, np.int32(trips), [cases.data((2,))], [Type(shape=(2,))], step))
    cases.check("READ_VARIABLE", [handle], FLOAT)
    cases.run(backend, runs=2)


def test_a_subgraph_that_calls_itself_is_refused():
    cases = Cases()
    cases.check("STABLEHLO_COMPOSITE", [cases.data((2,))], decomposition_subgraph_index=0)
    with pytest.raises(weldnn.WeldError, match="nest deeper"):
        weldnn.load(cases.to_bytes())

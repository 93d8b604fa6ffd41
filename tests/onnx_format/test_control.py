"""Branches, loops and functions."""

import itertools

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

import weldnn
from onnx_format.sketch import Sketch
from weldnn.formats.onnx.reader import read_onnx
from weldnn.formats.request import ReadRequest
from weldnn.graph import HostOperator


def subgraph(build, *types):
    """`build(sketch, *inputs)` gives the outputs. Each of `types` has the arguments of `value_type`."""
    m = Sketch()
    names = [m.given(None, *kind) for kind in types]
    return m.output(*map(m.Identity, build(m, *names))).graph()


def host_nodes(sketch, **request):
    nodes = read_onnx(sketch.data(), ReadRequest(**request)).graph.nodes()
    return [node.op.name for node in nodes if isinstance(node.op, HostOperator)]


def test_a_branch_on_data_runs_either_way(backend):
    m = Sketch(free=True)
    x, weights = m.input("5", 6), m.stored(m.array(6, 6))
    shape = m.Shape(x)
    inner = {
        "then_branch": subgraph(lambda b: [b.MatMul(x, weights)]),
        "else_branch": subgraph(lambda b: [b.Concat(x, b.ConstantOfShape(shape), axis=0)]),
    }
    chosen = m.If(
        m.Greater(m.ReduceSum(x, keepdims=0), 0.0),
        then_branch=subgraph(lambda b: [b.If(b.Less(b.ReduceMax(x, keepdims=0), 9.0), **inner)]),
        else_branch=subgraph(lambda b: [b.Slice(x, [1], [3])]),
    )
    m.output(m.Neg(chosen))
    assert host_nodes(m) == ["If"]
    m.check(backend, feeds=[{x: m.array(4, 6) + shift} for shift in (2, 20, -2)])


def test_a_branch_does_not_compute_results_that_nobody_asks_for(backend):
    m = Sketch(free=True)
    x, flag = m.input("5", 6), m.input(dtype=bool, value=True)
    _, sized, wanted = m.If(
        flag,
        then_branch=subgraph(lambda b: [b.Sin(x), b.Concat(x, x, axis=0), b.Exp(b.Slice(x, [1], [3]))]),
        else_branch=subgraph(lambda b: [b.Sin(b.Concat(x, x, axis=0)), b.Neg(x), b.Abs(x)]),
        outputs=3,
    )
    model = m.output(wanted, m.Shape(sized)).check(backend, feeds=[{flag: np.array(False)}])
    assert backend != "cpu" or {"exp", "sin"} & {name for each in model.plan for name in each.operators} == {
        "exp"
    }


def test_a_branch_on_a_setting_or_a_shape_is_inlined(backend):
    m = Sketch(free=True)
    x, rate = m.input("3", 4), m.input(dtype=np.int64, value=16000)
    y = m.If(
        m.Equal(rate, 16000),
        then_branch=subgraph(lambda b: [b.Exp(x)]),
        else_branch=subgraph(lambda b: [b.Sin(x)]),
    )
    is_single = m.Equal(m.Shape(x, end=1), [1])
    m.output(
        m.If(
            is_single,
            then_branch=subgraph(lambda b: [b.Squeeze(y, [0])]),
            else_branch=subgraph(lambda b: [y]),
        )
    )
    assert host_nodes(m, values={rate: np.array(8000)}, shapes={x: (1, 4)}) == []
    m.check(backend, feeds=[{rate: np.array(8000)}, {x: m.array(1, 4)}])


@pytest.mark.parametrize(("trips", "on_host"), [(3, False), (50, True)])
def test_a_counted_loop(backend, trips, on_host):
    m = Sketch()
    rows = m.input(50, 4)

    def step(b, trip, condition, total):
        total = b.Add(b.Tanh(total), b.Gather(rows, trip))
        return [condition, total, b.ReduceMax(total)]

    body = subgraph(step, (np.int64, []), (bool, []), (np.float32, [4]))
    m.output(*m.Loop(trips, True, m.array(4), body=body, outputs=2))
    assert bool(host_nodes(m)) == on_host
    m.check(backend)


def test_a_loop_that_data_ends_and_whose_value_grows(backend):
    m = Sketch()
    x = m.input(value=[1.0, 2.0])

    def step(b, trip, condition, values):
        longer = b.Concat(values, b.ReduceSum(values), axis=0)
        return [b.Less(b.ReduceMax(longer, keepdims=0), 100.0), longer, trip]

    body = subgraph(step, (np.int64, []), (bool, []), (np.float32, [None]))
    m.output(*m.Loop(20, m.Less(m.ReduceMax(x, keepdims=0), 100.0), x, body=body, outputs=2))
    m.check(backend, feeds=[{x: np.float32([60, 70])}, {x: np.float32([0, 0])}, {x: np.float32([200, 0])}])


@pytest.mark.parametrize("free", [False, True])
def test_scan(backend, free):
    m = Sketch(free=free)

    def step(b, state, column, row):
        state = b.Add(b.Mul(state, column), row)
        return [state, b.Neg(state)]

    layouts = {"scan_input_axes": [1, 0], "scan_input_directions": [0, 1]}
    layouts |= {"scan_output_axes": [1], "scan_output_directions": [1]}
    body = subgraph(step, *[(np.float32, [3])] * 3)
    m.output(
        *m.Scan(
            m.array(3), m.input(3, "5"), m.input("5", 3), body=body, num_scan_inputs=2, outputs=2, **layouts
        )
    )
    m.check(backend)


@pytest.mark.parametrize("lengths", [None, [5, 2]])
def test_the_batched_scan_of_opset_8(backend, lengths):
    m = Sketch(opset=8, free=True)

    def step(b, state, forwards, backwards):
        return [b.Add(b.Mul(state, forwards), backwards), b.Neg(state)]

    body = subgraph(step, *[(np.float32, [3])] * 3)
    inputs = m.input("2", 3), m.input("2", "5", 3), m.input("2", "5", 3)
    m.output(*m.Scan(lengths, *inputs, body=body, num_scan_inputs=2, directions=[0, 1], outputs=2))
    m.check(backend)


def _function(name, nodes, **fields):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["x", "limit"], ["y"], nodes, opsets, **fields)


def test_local_functions_pass_on_attributes_and_missing_inputs(backend):
    leaky = helper.make_node("LeakyRelu", ["x"], ["t"])
    leaky.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    call = helper.make_node("Inner", ["x", "limit"], ["y"], domain="local", slope=0.75)
    m = Sketch()
    nodes = [leaky, helper.make_node("Clip", ["t", "", "limit"], ["y"])]
    m.functions += [
        _function("Inner", nodes, attribute_protos=[helper.make_attribute("slope", 0.25)]),
        _function("Outer", [call]),
    ]
    x = m.input(3, 5)
    m.output(m.Inner(x, domain="local"), m.Outer(x, 0.5, domain="local"))
    first, second = weldnn.load(m.data(), backends=[backend]).run(m.feeds).values()
    x = m.feeds[x]
    np.testing.assert_array_equal(first, np.where(x < 0, x * 0.25, x))
    np.testing.assert_array_equal(second, np.where(x < 0, x * 0.75, np.minimum(x, 0.5)))


def test_functions_that_recur_or_multiply_are_refused():
    def calls(name, callee, count):
        names = ["x", *(f"t{at}" for at in range(count - 1)), "y"]
        return _function(
            name, [helper.make_node(callee, [a], [b], domain="local") for a, b in itertools.pairwise(names)]
        )

    m = Sketch()
    m.output(m.F0(m.input(2), domain="local"))
    m.functions = [calls("F0", "F0", 1)]
    with pytest.raises(weldnn.UnsupportedModelError, match="nest deeper"):
        weldnn.load(m.data(), backends=["reference"])
    m.functions = [calls(f"F{level}", f"F{level + 1}", 10) for level in range(9)]
    m.functions.append(_function("F9", [helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)]))
    with pytest.raises(weldnn.UnsupportedModelError, match="more nodes"):
        weldnn.load(m.data(), backends=["reference"])


def test_millions_of_computed_sizes_are_refused():
    m = Sketch()
    sizes = m.Cast(m.input(1), to=TensorProto.INT64)
    for _ in range(28):
        sizes = m.Concat(sizes, sizes, axis=0)
    with pytest.raises(weldnn.InvalidModelError, match="is used as a shape"):
        weldnn.load(m.output(m.Expand(m.input(1), sizes)).data(), backends=["reference"])

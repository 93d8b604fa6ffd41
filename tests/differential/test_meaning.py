"""Graphs whose meaning hangs on an exact zero, a small term, a long sum or the reach of a window."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_format.sketch import Sketch, session
from support import long_loops

import weldnn
from weldnn.backends.cpu.planner import _ScopePlanner
from weldnn.ops.elementwise import Elementwise, apply
from weldnn.passes.rewriting import rewrite, rule
from weldnn.passes.simplify import affine


def assert_each_element_agrees(sketch, backend, rtol=1e-4, atol=0.0):
    model = weldnn.load(sketch.data(), [backend])
    expected = session(sketch.data()).run(None, sketch.feeds)
    for actual, wanted in zip(model.run(sketch.feeds).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol, atol)
    return model


def masked_softmax(s):
    hidden = s.Mul(s.Sub(1.0, s.input(value=[1, 1, 1, 0])), -1e9)
    return s.Softmax(s.Add(hidden, [2.0, 1.0, -1.0, 0.0]))


def mask_counts(s):
    mask = np.ones((1, 16, 24, 24))
    mask[..., 7:, 9:] = 0
    return s.Conv(s.input(value=mask), np.ones((16, 16, 3, 3), np.float32), pads=[1] * 4)


def all_masked_row(s):
    powers = s.Exp(s.input(value=[[0, 1], [-1e9, -1e9]]))
    shares = s.Div(powers, s.ReduceSum(powers, np.array([1])))
    return s.Where(s.IsNaN(shares), 0.0, shares)


WRITTEN = {
    "bias beside a mask": masked_softmax,
    "epsilon": lambda s: s.Log(s.Add(s.Sub(1.0, s.input(value=[1, 0.5])), 1e-8)),
    "epsilon in an output": lambda s: s.Add(s.Sub(1.0, s.input(value=[1, 0.5])), 1e-8),
    "root of zero": lambda s: s.Sqrt(s.Sub(1.0, s.Div(s.input(value=[49, 0]), 49.0))),
    "magnified zero": lambda s: s.Mul(s.Add(s.Mul(s.input(value=[10, 3]), 0.1), -1.0), 1e9),
    "mask's reach": lambda s: s.Cast(s.Greater(mask_counts(s), 0.0), to=TensorProto.FLOAT),
    "full windows": lambda s: s.Floor(s.Div(mask_counts(s), 144.0)),
    "partial convolution": lambda s: s.Div(144.0, s.Add(mask_counts(s), 1e-8)),
    "mask through weights": lambda s: s.Add(
        s.Mul(s.MatMul(s.input(value=[[1, 1], [1, 0]]), [[1.0], [-1.0]]), -1e9), 0.5
    ),
    "softmax of nothing": all_masked_row,
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_graph_keeps_its_meaning(backend, name):
    sketch = Sketch()
    assert_each_element_agrees(sketch.output(WRITTEN[name](sketch)), backend)


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("value", [0, 1e3, 1e5, 1e30, np.inf, np.nan])
def test_winograd_keeps_a_value_or_a_region_of_zeros_to_its_windows(value, free):
    sketch = Sketch(free=free)
    image = sketch.random.uniform(1, 2, (1, 24, 30, 29))
    image[(0, 5, 13, 14) if value else np.s_[..., 11:, 6:]] = value
    weights = sketch.random.uniform(1, 2, (40, 24, 3, 3)).astype(np.float32)
    sketch.output(sketch.Conv(sketch.input(1, 24, "30", "29", value=image), weights, pads=[1] * 4))
    model = assert_each_element_agrees(sketch, "cpu", rtol=2e-5)
    assert any("winograd" in kernel.schedule for kernel in model.plan)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (1, 2, 1), (2, 3, 2), (3, 1, 2), (5, 3, 1)]
)
def test_a_transposed_convolution_keeps_infinity_to_its_window(backend, size, stride, dilation):
    sketch = Sketch()
    image = sketch.array(1, 4, 5, 6)
    image[0, 1, 2, 3] = np.inf
    weights, bias = sketch.array(4, 3, size, size), sketch.array(3)
    result = sketch.ConvTranspose(
        sketch.input(value=image), weights, bias, strides=[stride] * 2, dilations=[dilation] * 2
    )
    assert_each_element_agrees(sketch.output(result), backend, atol=1e-5)


LONG_SUMS = {
    "channels first": ((1, 2, "1080", "1920"), lambda s, x: s.GlobalAveragePool(x)),
    "channels last": (("1000000", 16), lambda s, x: s.ReduceMean(x, np.array([0]))),
    "one row": (("9000001",), lambda s, x: s.ReduceMean(x)),
    "window": ((1, 1, "600", 600), lambda s, x: s.AveragePool(x, kernel_shape=[600, 599])),
    "matmul": ((2, "524288"), lambda s, x: s.Mul(s.MatMul(x, s.Transpose(s.Sign(x))), 2.0**-19)),
    "weights": ((3, 262144), lambda s, x: s.MatMul(x, np.full((262144, 2), 2.0**-18, np.float32))),
}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_does_not_drift(backend, name, free):
    shape, written = LONG_SUMS[name]
    sketch = Sketch(free=free)
    sketch.output(written(sketch, sketch.input(*shape, value=np.full([*map(int, shape)], 0.7))))
    with long_loops(backend):
        (result,) = weldnn.load(sketch.data(), [backend]).run(sketch.feeds).values()
        np.testing.assert_allclose(result, 0.7, 5e-5 if name in ("matmul", "weights") else 1e-5)


@pytest.mark.parametrize("rounding", ["float", "fixed_point"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_near_the_limit_of_int32_does_not_wrap(backend, sign, rounding):
    sketch, zero = Sketch(), np.uint8(0)
    x = sketch.DequantizeLinear(sketch.input(value=np.full((1, 8, 3, 3), 200), dtype=np.uint8), 2.0**-8, zero)
    weights = sketch.DequantizeLinear(np.full((2, 8, 3, 3), 100 * sign, np.int8), 2.0**-23)
    bias = sketch.DequantizeLinear(np.int32([2**31 - 1, 2**30]) * sign, 2.0**-31)
    sketch.output(sketch.QuantizeLinear(sketch.Conv(x, weights, bias), 0.02, np.uint8(128)))
    (result,) = weldnn.load(sketch.data(), [backend], rounding=rounding).run(sketch.feeds).values()
    assert result.ravel().tolist() == [128 + 50 * sign, 128 + 25 * sign]


def test_a_quantised_sum_past_int32_does_not_wrap(backend):
    sketch, length = Sketch(), 70_000
    x = sketch.input(value=np.full((1, length), 255), dtype=np.uint8)
    weights = sketch.DequantizeLinear(np.full((length, 2), 127, np.int8), 2.0**-23)
    product = sketch.MatMul(sketch.DequantizeLinear(x, 2.0**-8, np.uint8(0)), weights)
    (result,) = weldnn.load(sketch.output(product).data(), [backend]).run(sketch.feeds).values()
    np.testing.assert_allclose(result, length * 255 * 127 / 2**31, 1e-4)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 3, 3), (2, 4, 4, 4)])
def test_a_softmax_across_rows_as_long_as_it_is(backend, shape):
    sketch = Sketch()
    stored = sketch.QuantizeLinear(sketch.Softmax(sketch.input(*shape), axis=1), 2.0**-8, np.int8(-128))
    sketch.output(sketch.DequantizeLinear(stored, 2.0**-8, np.int8(-128)))
    assert_each_element_agrees(sketch, backend, atol=2.0**-8)


@rule(Elementwise)
def _drop_addend(graph, op, node):
    return apply(graph, "multiply", node.inputs[0], 1.0) if op.function == "add" else None


def in_a_branch(s):
    branch = Sketch()
    branch.output(branch.Log(branch.Add(s.input(value=[0, 0.5]), 1e-8)))
    condition = s.Greater(s.input(value=[1.0]), 0.0)
    return s.If(condition, then_branch=branch.graph(), else_branch=branch.graph())


@pytest.mark.parametrize("written", [masked_softmax, WRITTEN["epsilon"], in_a_branch])
def test_check_names_the_pass_that_changes_a_result(written, monkeypatch):
    sketch = Sketch()
    data = sketch.output(written(sketch)).data()
    assert weldnn.check(data, sketch.feeds).agrees
    monkeypatch.setattr(affine, "fold_affine", lambda graph, **_: rewrite(graph, _drop_addend))
    found = weldnn.check(data, sketch.feeds)
    assert (found.agrees, found.first_changing_pass.name, found.first_difference) == (False, "affine", None)
    assert "'affine' pass" in str(found)
    # The reference runs the graph as it is written.
    assert_each_element_agrees(sketch, "reference")


def test_check_finds_a_fault_in_compiled_control_flow(monkeypatch):
    def swapped(planner, step):
        branch(planner, step._replace(scopes=step.scopes[::-1]))

    branch = _ScopePlanner._branch
    monkeypatch.setattr(_ScopePlanner, "_branch", swapped)
    monkeypatch.setenv("WELDNN_CACHE_MB", "0")
    s, sides = Sketch(), [Sketch(), Sketch()]
    x = s.input(value=[1.0, 2.0])
    sides[0].output(sides[0].Log(x))
    sides[1].output(sides[1].Concat(x, x, axis=0))
    s.output(s.If(s.Greater(s.ReduceSum(x), 0.0), then_branch=sides[0].graph(), else_branch=sides[1].graph()))
    assert weldnn.check(s.data(), s.feeds).first_changing_pass.name == "control flow"


def test_a_kernel_names_only_its_own_nodes(shared):
    for name in ("mobilenet_v2_224_int8", "tiny_resnet8_int8"):
        plan = weldnn.load(shared / "models" / f"{name}.tflite").plan
        nodes = [node for kernel in plan for node in kernel.nodes]
        assert len(nodes) == len(set(nodes))

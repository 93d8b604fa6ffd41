"""What ONNX Runtime's optimiser and quantiser save, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close

import weldnn
from onnx_format.sketch import Sketch, session

MICROSOFT = {"domain": "com.microsoft"}


def optimised(sketch, folder):
    """The file that ONNX Runtime saves, and the names of its operators."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(sketch.data(), options)
    saved = onnx.load(folder / "saved.onnx")
    return saved.SerializeToString(), [node.op_type for node in saved.graph.node]


def kernels(data):
    return sorted((kernel.schedule, kernel.operators) for kernel in weldnn.load(data).plan)


def test_layers_with_activations_become_the_kernels_that_they_were(tmp_path):
    m = Sketch(17)
    image, rows = m.input(1, 4, 6, 6), m.input(3, 5)
    both = {"Relu": {}, "Tanh": {}, "Sigmoid": {}, "LeakyRelu": {"alpha": 0.3}, "HardSigmoid": {"beta": 0.3}}
    for name, attributes in both.items():
        image = getattr(m, name)(m.Conv(image, m.array(4, 4, 1, 1), m.array(4)), **attributes)
    m.output(m.Clip(m.Conv(image, m.array(4, 2, 3, 3), group=2, pads=[1] * 4), -0.5, 0.7))
    only_gemm = {
        "Elu": {"alpha": 0.5},
        "Selu": {"gamma": 2.0},
        "Softplus": {},
        "Softsign": {},
        "ThresholdedRelu": {},
    }
    for name, attributes in (both | only_gemm).items():
        m.output(getattr(m, name)(m.Gemm(rows, m.array(7, 5), m.array(7), transB=1), **attributes))
    data, operators = optimised(m, tmp_path)
    assert sorted(operators) == ["FusedConv"] * 6 + ["FusedGemm"] * 10
    for actual, expected in zip(weldnn.load(data).run(m.feeds).values(), session(data).run(None, m.feeds)):
        assert_close(actual, expected)
    assert kernels(data) == kernels(m.data())


def test_fused_layers(backend):
    m = Sketch(free=True)
    x, left, right = m.input("2", 4, "6", 5), m.input(3, "2", 4, 5), m.input(5, "2", 4, 6)
    m.output(m.FusedConv(x, m.array(4, 4, 3, 3), None, x, pads=[1] * 4, activation="Relu", **MICROSOFT))
    m.output(
        m.FusedMatMul(
            left,
            m.Transpose(right, perm=[3, 1, 2, 0]),
            transBatchA=1,
            transBatchB=1,
            transB=1,
            alpha=0.5,
            **MICROSOFT,
        )
    )
    rows = m.input("2", "3", 8)
    normal, _, _, summed = m.SkipSimplifiedLayerNormalization(
        rows, m.Sin(rows), m.array(8), m.array(8), outputs=4, **MICROSOFT
    )
    m.output(normal, summed).check(backend)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantised_layers(backend, dtype):
    m = Sketch()
    x, y = m.input(2, 6, 5, 4, dtype=dtype), m.input(5, 4, dtype=dtype)
    first, second, third = ((scale, dtype(zero)) for scale, zero in ((0.02, 3), (0.05, 100), (0.04, 50)))
    m.output(m.QLinearWhere(m.input(6, 1, 1, dtype=bool), x, *first, y, *second, *third, **MICROSOFT))
    weights = m.array(3, 4, 3, 3, dtype=np.int8), 0.001, np.int8(0)
    m.output(m.QLinearConv(x, *first, *weights, *third, channels_last=1, strides=[2, 1], **MICROSOFT))
    m.output(m.NhwcMaxPool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 0], **MICROSOFT))
    chances = 1 / 256, dtype(np.iinfo(dtype).min)
    for axis, opset in ((0, 13), (1, 13), (-2, 13), (1, 11)):
        m.output(m.QLinearSoftmax(x, *first, *chances, axis=axis, opset=opset, **MICROSOFT))
    m.check(backend, steps=1)


def _masks(m):
    rows = [[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]]
    return {
        "none": None,
        "ends": m.input("2", dtype=np.int32, value=[5, 2]),
        "keys": m.input("2", "5", dtype=np.int32, value=rows),
        "pairs": m.input(
            "2", "5", "5", dtype=np.int32, value=m.array(2, 5, 5, dtype=bool) | np.eye(5, dtype=bool)
        ),
        "ends and starts": m.input("4", dtype=np.int32, value=[4, 5, 0, 2]),
    }


@pytest.mark.opencl_variation(mask=["none", "ends", "pairs", "ends and starts"])
@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs", "ends and starts"])
def test_attention(backend, mask):
    m = Sketch(free=True)
    x, given, options = m.input("2", "5", 6), _masks(m)[mask], {"num_heads": 2, **MICROSOFT}
    m.output(
        m.Attention(
            x, m.array(6, 24), m.array(24), given, unidirectional=1, mask_filter_value=-3.0, **options
        )
    )
    bias = m.input(1, 2, "5", "5")
    m.output(
        m.Attention(
            x,
            m.array(6, 20),
            m.array(20),
            given,
            None,
            bias,
            qkv_hidden_sizes=[4, 4, 12],
            scale=0.3,
            **options,
        )
    )
    scales, zero_points = np.abs(m.array(24)) / 100, m.array(24, dtype=np.int8) // 16
    stored, weights = m.QuantizeLinear(x, 0.03, np.uint8(120)), m.array(6, 24, dtype=np.int8) // 2
    for scale, zero_point in ((scales, zero_points), (0.01, np.int8(0))):
        m.output(
            m.QAttention(
                stored, weights, m.array(24), 0.03, scale, given, np.uint8(120), zero_point, **options
            )
        )
    m.check(backend)


def test_multi_head_attention(backend):
    m = Sketch(free=True)
    masks, options = _masks(m), {"num_heads": 2, **MICROSOFT}
    queries, keys, values = m.input("2", "3", 8), m.input("2", "5", 8), m.input("2", "5", 12)
    m.output(
        m.MultiHeadAttention(
            queries, keys, values, m.array(28), masks["keys"], m.input("2", 1, "3", "5"), **options
        )
    )
    m.output(m.MultiHeadAttention(keys, keys, values, None, masks["ends"], unidirectional=1, **options))
    heads = m.input("2", 2, "5", 4), m.input("2", 2, "5", 4)
    m.output(m.MultiHeadAttention(queries, *heads, m.array(24), scale=0.2, **options)).check(backend)


@pytest.mark.opencl_variation(fill=[-np.inf])
@pytest.mark.parametrize("fill", [-10000.0, -np.inf])
def test_attention_with_a_past(backend, fill):
    m = Sketch(free=True)
    x, past = m.input("2", "2", 8), m.input(2, "2", 2, "3", 4)
    # The second sequence's first new token sees only padding.
    mask = m.input("2", "5", dtype=np.int32, value=[[1, 1, 0, 1, 1], [0, 0, 0, 0, 1]])
    if fill > -np.inf:
        mask = _masks(m)["keys"]
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 2, **MICROSOFT}
    m.output(*m.Attention(x, m.array(8, 24), m.array(24), mask, past, mask_filter_value=fill, **options))
    m.output(*m.Attention(x, m.array(8, 24), m.array(24), **options))
    stored, weights = m.QuantizeLinear(x, 0.03, np.uint8(120)), m.array(8, 24, dtype=np.int8) // 2
    m.output(
        *m.QAttention(stored, weights, m.array(24), 0.03, 0.01, None, np.uint8(120), None, past, **options)
    )
    apart = m.input("2", 2, "3", 4), m.input("2", 2, "3", 4)
    for outputs in (3, 4):
        inputs = x, m.Sin(x), m.Cos(x), m.array(24), _masks(m)["keys"], None, *apart
        m.output(
            *m.MultiHeadAttention(*inputs, **options | {"outputs": outputs, "unidirectional": 4 - outputs})
        )
    # ONNX Runtime cannot infer the type of the scores.
    m.types[m.outputs[-1]] = onnx.TensorProto.FLOAT
    m.check(backend)


def test_embeddings(backend):
    m = Sketch(free=True)
    words, segments, positions = (
        m.input("2", "5", dtype=np.int32, value=m.random.integers(0, count, (2, 5))) for count in (30, 2, 9)
    )
    mask, shapes = _masks(m)["keys"], ((30, 8), (9, 8), (2, 8), (8,), (8,))
    tables = [m.array(*shape) for shape in shapes]
    m.output(*m.EmbedLayerNormalization(words, segments, *tables, mask, positions, outputs=3, **MICROSOFT))
    m.output(*m.EmbedLayerNormalization(words, None, *tables[:2], None, *tables[3:], outputs=2, **MICROSOFT))
    stored = [m.array(*shape, dtype=np.uint8) for shape in shapes]
    parameters = 0.01, 0.02, 0.03, 0.04, 0.05, *np.uint8([128, 100, 7, 90, 200])
    m.output(*m.QEmbedLayerNormalization(words, segments, *stored, mask, *parameters, outputs=2, **MICROSOFT))
    m.check(backend)

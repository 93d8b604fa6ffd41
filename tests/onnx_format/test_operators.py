"""What ONNX's node tests leave out: old opsets, stored operands, free dimensions and exporters' idioms."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import weldnn
from onnx_format.sketch import Sketch
from weldnn.formats.onnx.reader import read_onnx
from weldnn.formats.request import ReadRequest
from weldnn.ops.matmul import MatMul

END = 2**63 - 1
MICROSOFT = {"domain": "com.microsoft"}


@pytest.fixture(params=[False, True], ids=["fixed", "free"])
def free(request):
    return request.param


def graph_of(sketch):
    """This raises if the model would have to be compiled for each shape."""
    return read_onnx(sketch.data(), ReadRequest()).graph


@pytest.mark.parametrize("opset", [7, 9])
def test_attribute_forms_of_old_opsets(backend, opset):
    m = Sketch(opset)
    x = m.input(2, 4, 5, 6)
    scales = [1.0, 1.0, 2.0, 1.5]
    m.output(
        m.Slice(x, starts=[1, -4], ends=[END, -1], axes=[1, 3]),
        m.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, -1], value=1.5),
        m.Clip(x, min=-0.5),
        m.Softmax(x, axis=2),
        m.Unsqueeze(m.ReduceSum(x, axes=[2, 1], keepdims=0), axes=[0, 3]),
        *m.Split(x, axis=2, split=[2, 3], outputs=2),
        *m.TopK(x, k=2, axis=2, outputs=2),
        m.Dropout(x, ratio=0.3),
        m.Gemm(m.Flatten(x), m.array(3, 120), m.array(2, 1), transB=1, alpha=0.5, beta=2.0),
    )
    for mode in ("nearest", "linear"):
        m.output(m.Upsample(x, scales=scales, mode=mode) if opset == 7 else m.Upsample(x, scales, mode=mode))
    if opset == 7:
        m.output(m.BatchNormalization(x, *(abs(m.array(4, 5, 6)) for _ in range(4)), spatial=0))
    m.check(backend)


def test_slices_and_pads(backend, free):
    m = Sketch(free=free)
    x = m.input("3", "7", 4)
    length = m.Shape(x, start=1, end=2)
    m.output(
        m.Slice(x, [-1], [-END], [1], [-1]),
        m.Slice(x, [5, 1], [-100, END], [1, 0], [-2, 2]),
        m.Slice(x, [-3], [100], [-2]),
        m.Slice(x, [9], [12], [1]),
        m.Slice(m.array(20, 2), [0], length),
        m.Slice(x, m.Div(length, [2]), length, [1]),
        m.Pad(x, m.Concat([0], m.Mod(m.Sub([4], m.Mod(length, [4])), [4]), axis=0), 2.0, [1]),
        m.Pad(x, [0, 2, 1, 0, 0, -1], mode="edge"),
        m.Gather(x, -1, axis=1),
        m.Gather(x, [[2, 0], [-1, 1]], axis=0),
        *m.Split(x, axis=1, num_outputs=2, outputs=2),
    )
    assert not graph_of(m).measured
    m.check(backend, feeds=[{x: m.array(4, 12, 4)}] * free)


def test_shape_arithmetic_of_exporters_stays_symbolic(backend):
    m = Sketch(17, free=True)
    x = m.input("2", 3, "10", "9")
    shape = m.Shape(x)
    batch, height = m.Gather(shape, [0]), m.Gather(shape, 2)
    real = m.Cast(m.Slice(shape, [2], [4]), to=TensorProto.FLOAT)
    sizes = m.Concat(
        m.Slice(shape, [0], [2]), m.Cast(m.Floor(m.Mul(real, 1.5)), to=TensorProto.INT64), axis=0
    )
    wanted = m.Concat(batch, [-1, -1], axis=0)
    steps = m.Range(0, height, 1)
    m.output(
        m.Reshape(x, m.Concat(batch, [0, -1], axis=0)),
        m.Resize(x, None, None, sizes),
        m.Expand(
            m.array(1, 2, 4), m.Where(m.Equal(wanted, -1), m.ConstantOfShape([3], value=_one()), wanted)
        ),
        m.Less(m.Unsqueeze(steps, [1]), steps),
        m.Range(0.0, m.Cast(height, to=TensorProto.FLOAT), 1.0),
        m.ConstantOfShape(m.Cast(m.Ceil(m.Div(real, 7.0)), to=TensorProto.INT64)),
        m.Div(x, m.Sqrt(m.Cast(height, to=TensorProto.FLOAT))),
        m.Tile(m.array(2), batch),
        m.ReduceProd(shape),
    )
    assert not graph_of(m).measured
    m.check(backend, feeds=[{x: m.array(1, 3, 7, 15)}])


def _one():
    return TensorProto(dims=[1], data_type=TensorProto.INT64, int64_data=[1])


def test_gathers_and_scatters(backend, free):
    m = Sketch(free=free)
    x = m.input("5", 4, 19)
    rows = m.input("6", 2, dtype=np.int64, value=[[0, 1], [-1, 3], [2, 0], [0, 1], [4, -4], [0, 1]])
    places = m.input("5", 3, 19, dtype=np.int32, value=m.random.integers(-4, 4, (5, 3, 19)))
    m.output(
        m.Gather(x, rows, axis=2),
        m.Gather(m.Pad(x, [0, 0, 1, 0, 0, 2]), rows, axis=2),
        m.Gather(m.Reshape(m.Pad(x, [0, 0, 1, 0, 0, 2]), [-1]), places),
        m.GatherND(x, rows),
        m.GatherElements(x, places, axis=1),
        m.ScatterND(x, rows, m.input("6", 19), reduction="add"),
        m.ScatterElements(x, places, m.input("5", 3, 19), axis=1, reduction="max"),
        m.OneHot(rows, 4, [0.5, 2.0], axis=1),
        m.Trilu(x, -1, upper=0),
        m.CumSum(x, 0, reverse=1, exclusive=1),
    )
    m.check(backend)


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_is_an_input_error(backend, index):
    for operator in ("Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements"):
        m = Sketch()
        x, rows = m.input(5, 1), m.input(dtype=np.int64, value=[[1], [index]])
        m.output(getattr(m, operator)(x, rows, *[m.array(2, 1)] * operator.startswith("Scatter")))
        model = weldnn.load(m.data(), backends=[backend])
        with pytest.raises(weldnn.InputError, match="out of range"):
            model.run(m.feeds)
        assert np.isfinite(model.run(m.feeds | {rows: np.array([[1], [-5]])})[m.outputs[0]]).all()


def test_sizes_that_data_decides(backend):
    m = Sketch(free=True)
    x, lengths = m.input("40"), m.input("30", dtype=np.int64, value=np.arange(30) % 9)
    found = m.Gather(x, m.Squeeze(m.NonZero(m.Greater(x, 0.5)), [0]))
    longest = m.ReduceMax(lengths)
    m.output(
        m.Mul(found, 2.0),
        *m.TopK(found, m.Min(m.Shape(found), [3]), outputs=2),
        m.Less(m.Range(0, m.Squeeze(longest), 1), m.Unsqueeze(lengths, [1])),
        m.Slice(x, m.Neg(longest), [END]),
        m.Reshape(x, m.Concat([-1], longest, axis=0)),
        m.Compress(x, m.Less(x, 0.0)),
    )
    assert graph_of(m).measured
    m.check(backend, feeds=[{x: -abs(m.array(40)), lengths: np.arange(30) % 6}])


def test_detection_head(backend):
    m = Sketch()
    corners = m.random.random((1, 60, 2), np.float32) * 12
    boxes = m.input(value=np.concatenate([corners, corners + 2 + 9 * corners[..., ::-1] / 12], axis=-1))
    scores = m.input(1, 3, 60)
    chosen = m.Gather(m.NonMaxSuppression(boxes, scores, [4], [0.3], [0.5]), 2, axis=1)
    regions = m.Gather(m.Squeeze(boxes, [0]), chosen)
    image, first = m.input(1, 5, 20, 22), m.Mul(chosen, 0)
    m.output(
        regions,
        m.RoiAlign(image, regions, first, output_height=2, output_width=3),
        m.RoiAlign(image, regions, first, output_height=2, sampling_ratio=2, mode="max", spatial_scale=0.5),
    )
    m.check(backend, feeds=[{scores: np.zeros((1, 3, 60), np.float32)}])


def test_grid_sampling(backend, free):
    m = Sketch(free=free)
    image, grid = m.input(2, 3, "5", "6"), m.input(2, "4", 7, 2)
    for mode, padding, corners in [
        ("linear", "zeros", 0),
        ("linear", "reflection", 1),
        ("nearest", "reflection", 0),
        ("nearest", "border", 1),
        ("cubic", "zeros", 1),
        ("cubic", "reflection", 0),
    ]:
        m.output(m.GridSample(image, grid, mode=mode, padding_mode=padding, align_corners=corners))
    model = m.check(backend)
    wild = np.resize(np.float32([np.nan, np.inf, -1e30, 3e9]), (2, 4, 7, 2))
    assert np.isin(model.run(m.feeds | {grid: wild})[m.outputs[3]], m.feeds[image]).all()


def test_einsum(backend, free):
    m = Sketch(free=free)
    a, b, square = m.input("2", 3, "5", 4), m.input("2", 3, "6", 4), m.input(4, 4, 3)
    m.output(
        m.Einsum(a, b, equation="bhqd,bhkd->bhqk"),
        m.Einsum(a, b, equation="...qd,...kd"),
        m.Einsum(a, square, m.array(3, 2), equation="bhqd,ddh,hz->zq"),
        m.Einsum(m.input("5"), m.array(3), equation="i,j->ji"),
        m.Einsum(a, m.array(1, 4), equation="bhqd,hd->bq"),
        m.MatMul(a, m.array(4)),
    )
    m.check(backend)


@pytest.mark.parametrize(("free", "units"), [(False, 19), (True, 128), (True, 192)])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.opencl_variation(units=[192], kind=["GRU", "LSTM"])
def test_recurrent_layers(backend, free, units, kind):
    """The sizes give plain weights, panels, and panels that are read in blocks."""
    m, gates = Sketch(free=free), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    x, lengths = m.input("4", "3", 5), m.input("3", dtype=np.int32, value=[4, 1, 3])
    extras = {
        "RNN": {"activations": ["ScaledTanh"], "activation_alpha": [0.5], "activation_beta": [2.0]},
        "GRU": {"linear_before_reset": 1},
        "LSTM": {"input_forget": 1, "activations": ["Sigmoid", "Softsign", "Relu"]},
    }[kind]
    for count, settings in [(2, {"direction": "bidirectional", "clip": 1.5}), (1, extras)]:
        weights = [m.array(count, gates * units, 5), m.array(count, gates * units, units) / units]
        inputs = [*weights, m.array(count, 2 * gates * units), lengths, m.input(count, "3", units)]
        if kind == "LSTM":
            inputs += [m.input(count, "3", units), m.array(count, 3 * units)]
        m.output(*getattr(m, kind)(x, *inputs, hidden_size=units, outputs=2 + (kind == "LSTM"), **settings))
    m.check(backend)


def test_short_time_fourier_transform(backend, free):
    m = Sketch(free=free)
    x = m.input("2", "1000", 1)
    m.output(m.STFT(x, 160, m.HannWindow(400), 400), m.STFT(x, 300, None, 32, onesided=0))
    m.check(backend, tolerance=1e-4)


def test_quantised_operators(backend):
    m = Sketch()
    x = (m.input(1, 4, 7, 6, dtype=np.uint8), 0.021, np.uint8(120))
    y = (m.input(1, 4, 1, 6, dtype=np.uint8), 0.013, np.uint8(7))
    rows, result = (m.input(3, 40, dtype=np.uint8), 0.02, np.uint8(99)), (0.051, np.uint8(131))
    # Weights of seven bits, as ONNX Runtime's sums saturate on some CPUs.
    filters, columns = m.array(6, 2, 3, 3, dtype=np.int8) // 2, m.array(40, 6, dtype=np.int8) // 2
    per_channel = (np.linspace(0.001, 0.004, 6, dtype=np.float32), np.zeros(6, np.int8))
    bias = m.array(6, dtype=np.int32)
    m.output(
        m.QLinearConv(*x, filters, *per_channel, *result, bias, group=2, pads=[1, 0, 1, 2]),
        m.QLinearMatMul(*rows, columns, *per_channel, *result),
        m.QGemm(*rows, columns.T.copy(), *per_channel, bias, *result, transB=1, **MICROSOFT),
        m.QGemm(*rows, columns, *per_channel, bias, alpha=0.5, **MICROSOFT),
        m.QLinearAdd(*x, *y, *result, **MICROSOFT),
        m.QLinearMul(*x, *y, *result, **MICROSOFT),
        m.QLinearGlobalAveragePool(*x, *result, **MICROSOFT),
        m.QLinearGlobalAveragePool(*x, *result, channels_last=1, **MICROSOFT),
        m.QLinearAveragePool(*x, *result, kernel_shape=[2, 3], **MICROSOFT),
        m.QLinearSigmoid(*x, 1 / 256, np.uint8(0), **MICROSOFT),
        m.QLinearLeakyRelu(*x, *result, alpha=0.2, **MICROSOFT),
        m.QLinearSoftmax(*x, 1 / 256, np.uint8(0), axis=1, opset=13, **MICROSOFT),
        m.QLinearConcat(*result, *x, *y, axis=2, **MICROSOFT),
    )
    m.check(backend, steps=1)


def test_blocked_and_four_bit_weights(backend):
    m = Sketch()
    narrow = (m.array(37, 6, dtype=np.int8) // 16).astype(ml_dtypes.int4)
    zero_points = (m.array(3, 6, dtype=np.int8) // 32).astype(ml_dtypes.int4)
    weights = m.DequantizeLinear(narrow, abs(m.array(3, 6)), zero_points, axis=0, block_size=16)
    m.output(m.MatMul(m.input(2, 37), weights))
    m.check(backend)


def test_integer_products_with_zero_points_given_at_run_time(backend, free):
    m = Sketch(free=free)
    rows, image = m.input(2, "5", 33, dtype=np.uint8), m.input(1, 4, "6", "7", dtype=np.uint8)
    zero, other_zero = m.input(dtype=np.uint8, value=200), m.input(dtype=np.uint8, value=3)
    filters, window = (
        m.array(6, 2, 3, 2, dtype=np.uint8),
        {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]},
    )
    m.output(
        m.MatMulInteger(rows, m.array(33, 4, dtype=np.uint8), zero, m.array(4, dtype=np.uint8)),
        m.MatMulInteger(rows, m.input(2, 33, "5", dtype=np.uint8), zero, other_zero),
        m.MatMulInteger(rows, m.array(33, 4, dtype=np.uint8), np.uint8(9), m.input(4, dtype=np.uint8)),
        m.ConvInteger(image, filters, zero, np.uint8(131), **window),
        m.ConvInteger(image, filters, zero, other_zero, **window),
    )
    products = [node for node in graph_of(m).nodes() if isinstance(node.op, MatMul)]
    assert [{tensor.dtype.size for tensor in node.inputs} for node in products] == [{1}] * 3
    m.check(backend)


def test_dynamic_quantisation(backend, free):
    m = Sketch(free=free)
    x, columns = m.input("3", 20), m.array(20, 5, dtype=np.int8) // 2
    rows, scale, zero_point = m.DynamicQuantizeLinear(x, outputs=3)
    scales = abs(m.array(5))
    m.output(
        rows,
        scale,
        zero_point,
        m.DynamicQuantizeMatMul(x, columns, scales, None, m.array(5), **MICROSOFT),
        m.MatMulIntegerToFloat(rows, columns, scale, scales, zero_point, **MICROSOFT),
    )
    m.check(backend, feeds=[{x: np.zeros((3, 20), np.float32)}, {x: abs(m.array(3, 20))}])


def test_fused_operators_of_onnx_runtime(backend):
    m = Sketch()
    x = m.input(2, 3, 8)
    m.output(
        m.FastGelu(x, m.array(8), **MICROSOFT),
        m.BiasGelu(x, m.array(8), **MICROSOFT),
        m.QuickGelu(x, alpha=1.5, **MICROSOFT),
        m.SkipLayerNormalization(x, m.input(2, 3, 8), m.array(8), m.array(8), m.array(8), **MICROSOFT),
        m.FusedMatMul(x, x, transB=1, alpha=0.25, **MICROSOFT),
    )
    m.check(backend)


def test_dynamically_quantised_lstm_is_near_onnx_runtime(backend):
    m = Sketch()
    weights = [m.array(2, depth, 24, dtype=np.int8) // 2 for depth in (5, 6)]
    parameters = [
        abs(m.array(2, 24)) / 100,
        np.zeros((2, 24), np.int8),
        np.float32([0.01, 0.005]),
        np.int8([0, 0]),
    ]
    settings = {"direction": "bidirectional", "hidden_size": 6, **MICROSOFT}
    m.output(
        m.DynamicQuantizeLSTM(
            m.input(4, 1, 5), *weights, m.array(2, 48), *[None] * 4, *parameters, **settings
        )
    )
    # ONNX Runtime also rounds the activations to 8 bits.
    m.check(backend, tolerance=0.03)


def test_a_free_size_of_one_still_broadcasts(backend):
    m = Sketch(free=True)
    x, y = m.input("3", 4), m.input("1", 4)
    m.output(m.Add(x, y))
    m.check(backend, feeds=[{y: m.array(3, 4)}])


def test_an_old_resize_rounds_each_axis_by_its_own_scale(backend, free):
    m = Sketch(10, free)
    x = m.input(1, 2, "7", "5")
    m.output(*(m.Resize(x, [1.0, 1.0, *scales]) for scales in [(0.6, 1.7), (2.0, 0.7), (0.6, 0.7)]))
    m.output(m.Resize(x, [1.0, 1.0, 0.6, 1.7], mode="linear")).check(backend)


def test_a_mean_of_large_integers_does_not_overflow(backend):
    m = Sketch()
    x = m.input(value=[[2**30] * 4, [-(2**30), -(2**30), -(2**30), 1]], dtype=np.int32)
    m.output(m.ReduceMean(x, [1])).check(backend)

"""Operators that few models have, against ONNX Runtime, on cases that ONNX's node tests leave out."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_close, only_output

import weldnn
from onnx_format.sketch import Sketch, session

both_ways = pytest.mark.parametrize(
    "free",
    [pytest.param(False, id="fixed", marks=pytest.mark.opencl_variation), pytest.param(True, id="free")],
)


@both_ways
def test_deformable_convolutions(backend, free):
    m = Sketch(22, free)
    x = m.input("2", 12, "9", "7")
    offsets = m.Conv(x, m.array(18, 12, 3, 3), pads=[1] * 4)
    m.output(m.DeformConv(x, m.array(20, 12, 3, 3), offsets, pads=[1] * 4))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 2, 1, 0]}
    offsets, mask = (m.Conv(x, m.array(count, 12, 3, 2) / 4, **window) for count in (36, 18))
    m.output(
        m.DeformConv(x, m.array(8, 6, 3, 2), offsets, m.array(8), mask, group=2, offset_group=3, **window)
    )
    m.check(backend, feeds=[{x: m.array(1, 12, 4, 11)}] * free)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_deformable_convolution_whose_taps_all_move_one_pixel_is_a_shifted_one(rank):
    m = Sketch(22)
    x, weights = m.input(2, 3, *[5] * rank), m.array(4, 3, *[2] * rank)
    m.output(m.DeformConv(x, weights, np.ones((2, 2**rank * rank, *[4] * rank), np.float32)))
    m.output(
        m.Slice(
            m.Conv(x, weights, pads=[0] * rank + [1] * rank), [1] * rank, [5] * rank, [*range(2, 2 + rank)]
        )
    )
    assert_close(*weldnn.load(m.data()).run(m.feeds).values())


@both_ways
def test_folding_and_unpooling(backend, free):
    m = Sketch(21, free)
    x = m.input("2", 3, "9", "8")
    for size, window in (
        ([3, 2], {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 2, 1]}),
        ([3, 2], {"strides": [3, 2]}),
    ):
        columns = m.Reshape(m.Conv(x, m.array(12, 3, *size), **window), [0, 0, -1])
        m.output(m.Col2Im(columns, m.Shape(x, start=2), size, **window))
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    pooled = m.MaxPool(x, outputs=2, **window)
    m.output(m.MaxUnpool(*pooled, **window), m.MaxUnpool(*pooled, m.Shape(x), **window))
    m.check(backend, feeds=[{x: m.array(1, 3, 7, 12)}] * free)


def test_an_index_outside_the_unpooled_image_is_an_error(backend):
    m = Sketch()
    m.output(m.MaxUnpool(m.input(1, 1, 2), m.input(dtype=np.int64, value=[[[0, 4]]]), kernel_shape=[3]))
    with pytest.raises(weldnn.InputError, match="index"):
        weldnn.load(m.data(), [backend]).run(m.feeds)


@both_ways
def test_pooling_over_boxes_and_whole_images(backend, free):
    m = Sketch(21, free)
    x = m.input("2", 5, "12", "9")
    corners = np.concatenate([m.random.integers(-9, 30, (30, 4)), [[-90, -90, 90, 90], [1, 3, 5, 7]]])
    boxes = m.input("32", 5, value=np.column_stack([np.arange(32) % 2, corners]))
    m.output(m.MaxRoiPool(x, boxes, pooled_shape=[3, 2], spatial_scale=0.5))
    m.output(*(m.GlobalLpPool(x, p=power) for power in (1, 2, 3)))
    m.check(backend, feeds=[{x: m.array(2, 5, 3, 20), boxes: m.feeds[boxes][:3]}] * free)


@both_ways
@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax(backend, free, opset):
    m = Sketch(opset, free)
    x = m.Round(m.input("3", 4, "5"))
    m.output(m.Hardmax(x), m.Hardmax(x, axis=0), m.Hardmax(x, axis=-2)).check(backend)


@both_ways
def test_determinants(backend, free):
    m = Sketch(21, free)
    special = [
        np.eye(3)[[2, 0, 1]],
        np.eye(3)[[0, 2, 1]],
        np.zeros((3, 3)),
        [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
    ]
    m.output(m.Det(m.input(value=special)), m.Det(m.input("2", "3", "7", "7")), m.Det(m.input(1, 1)))
    m.check(backend)


@both_ways
def test_unique_values_feed_later_nodes(backend, free):
    m = Sketch(21, free)
    x = m.input("40", 2, dtype=np.int64, value=m.random.integers(-2, 2, (40, 2)))
    for options in ({}, {"sorted": 0}, {"axis": 0}, {"axis": 0, "sorted": 0}, {"axis": -1}):
        values, *rest = m.Unique(x, outputs=4, **options)
        m.output(m.Neg(values), *rest)
    m.check(backend, feeds=[{x: np.zeros((40, 2), np.int64)}])


def test_withdrawn_operators(backend):
    m = Sketch(8)
    x = m.input(2, 3, 6, 7)
    m.output(m.ImageScaler(x, scale=0.5, bias=[1.0, -2.0, 3.0]), m.Scale(x, scale=3.0))
    m.output(
        *(getattr(m, name)(x, alpha=1.5, beta=0.7) for name in ("Affine", "ScaledTanh", "ParametricSoftplus"))
    )
    m.output(m.Crop(x, border=[1, 2, 3, 0]), m.Crop(x, border=[1, 2, 0, 0], scale=[3, 4]))
    m.output(m.DynamicSlice(x, [1, -3], [9, -1], [1, 3])).check(backend)


def test_mel_filters():
    m = Sketch()
    for settings in (
        (80, 400, 16000, 0.0, 8000.0),
        (128, 2048, 44100, 20.0, 20000.0),
        (10, 33, 8000, 300.0, 3000.0),
    ):
        m.output(m.MelWeightMatrix(*settings))
    m.check("reference")


def test_cumulative_products(backend):
    m = Sketch(26, free=True)
    x = m.input("3", "6")
    m.output(m.CumProd(x, 0), m.CumProd(x, -1, exclusive=1, reverse=1)).check(backend)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_bit_cast_keeps_every_16_bit_pattern(backend, dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    code = TensorProto.FLOAT16 if dtype is np.float16 else TensorProto.BFLOAT16
    for given, to in ((bits, code), (bits.view(dtype), TensorProto.UINT16)):
        m = Sketch(26)
        m.output(m.BitCast(m.input(dtype=given.dtype, value=given), to=to))
        np.testing.assert_array_equal(
            only_output(weldnn.load(m.data(), [backend]), m.feeds).view(np.uint16), bits
        )


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_a_pad_of_no_axes(backend, mode):
    m = Sketch()
    x, nothing = m.input(2, 3), np.zeros(0, np.int64)
    m.output(m.Pad(x, nothing, None, nothing, mode=mode)).check(backend)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int16])
def test_shrink_compares_and_shifts_in_floats(backend, dtype):
    m = Sketch()
    x = m.input(dtype=dtype, value=np.arange(0 if dtype is np.uint8 else -5, 6))
    m.output(m.Shrink(x), m.Shrink(x, lambd=2.5, bias=1.5)).check(backend)


def test_scattering_bools(backend):
    m = Sketch()
    x, updates = m.input(8, dtype=bool), m.input(6, dtype=bool)
    rows = [[1], [1], [4], [0], [7], [4]]
    m.output(*(m.ScatterND(x, rows, updates, reduction=kind) for kind in ("add", "mul"))).check(backend)


def _attention(m, half):
    return m.Attention(m.input(1, 2, 3, 4), m.input(1, 2, 5, 4), half(m.input(1, 2, 5, 4)), outputs=3)


@pytest.mark.parametrize(
    ("build", "narrow", "dtypes"),
    [
        (_attention, np.float16, ["float32", "float32", "float16"]),
        (
            lambda m, to: [m.SoftmaxCrossEntropyLoss(to(m.input(3, 5)), [0, 4, 2])],
            ml_dtypes.bfloat16,
            ["bfloat16"],
        ),
        (lambda m, to: [m.CenterCropPad(m.input(3, 6), to(np.int64([5, 4])))], np.int32, ["float32"]),
        (
            lambda m, to: [m.GridSample(to(m.Floor(m.Mul(m.input(1, 2, 4, 4), 900.0))), m.input(1, 3, 3, 2))],
            np.int16,
            ["int16"],
        ),
    ],
    ids=["Attention", "SoftmaxCrossEntropyLoss", "CenterCropPad", "GridSample"],
)
def test_types_that_only_the_schema_has(backend, build, narrow, dtypes):
    """ONNX Runtime has no kernels for these, so it judges the same model in the usual types."""
    ours, usual = Sketch(23), Sketch(23)
    ours.output(*build(ours, lambda x: ours.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(narrow)))))
    usual.output(*build(usual, usual.Identity))
    results = weldnn.load(ours.data(), [backend]).run(ours.feeds).values()
    assert [result.dtype.name for result in results] == dtypes
    for actual, expected in zip(results, session(usual.data()).run(None, usual.feeds)):
        assert_close(actual, expected.astype(actual.dtype), 1e-2 if "bfloat16" in dtypes else 1e-3)

"""Custom operators: against LiteRT where it has them, and else against NumPy written from the definition."""

import struct

import numpy as np
import pytest
from support import assert_close
from tflite_writer import FLOAT, Type

import weldnn
from tflite_format.cases import INT32, Cases


def test_speech_front_end(backend):
    cases = Cases()
    samples = cases.data((1000, 2))
    cases.check("AudioSpectrogram", [samples], custom={"window_size": 64, "stride": 50})
    options = {"window_size": 480, "stride": 160, "magnitude_squared": True}
    power = cases.check("AudioSpectrogram", [samples], custom=options)
    for lowest, highest, bands, count in ((20.0, 4000.0, 40, 13), (0, 8000, 10, 10)):
        options = {"lower_frequency_limit": lowest, "upper_frequency_limit": highest}
        options |= {"filterbank_channel_count": bands, "dct_coefficient_count": count}
        cases.check("Mfcc", [power, [16000]], custom=options)
    cases.run(backend, reference=False)


def test_hadamard_rotation(backend):
    cases = Cases()
    for shape, size in (((3, 32), 8), ((2, 2, 512), 256), ((1, 8192), 8192)):
        options = {"hadamard_size": size, "random_binary_vector": [1] * size}
        cases.check("aeq.hadamard_rotation", [cases.data(shape)], Type(shape=shape), custom=options)
    cases.run(backend, reference=False)


@pytest.mark.parametrize("weight_type", ["fp32", "int8"])
def test_mixture_of_experts(backend, weight_type):
    cases, experts, depth, units = Cases(), 6, 16, 8
    matrices = []
    for outputs, inputs in ((units, depth), (units, depth), (depth, units)):
        shape = (outputs, experts, 1, inputs)
        if weight_type == "fp32":
            matrices.append(cases.constant(cases.values(shape) / 4))
        else:
            matrices.append(cases.constant(cases.values(shape, Type(np.int8))))
            matrices.append(cases.constant(cases.values((outputs, experts, 1, 1), low=0.001, high=0.004)))
    options = {"num_experts": experts, "num_active_experts": 2, "model_dim": depth, "hidden_dim": units}
    options |= {"weight_type": weight_type, "renormalized_top_weights": True}
    # Two tokens choose fewer experts than there are, and both choose expert 4.
    for chosen, activation in (([[4, 1], [0, 4]], "gelu_tanh"), ([[5, 2], [0, 3], [2, 1], [3, 5]], "gelu")):
        shape = (1, len(chosen), depth)
        routing = cases.data((1, len(chosen), 2), low=0, high=1), cases.given([chosen], INT32)
        inputs = [cases.data(shape), *routing, *matrices, cases.values((1, 1, 1, experts))]
        cases.check("moe", inputs, Type(shape=shape), custom=options | {"activation": activation})
    cases.run(backend, reference=False, delegate=True)


def test_pooling_with_taps_and_unpooling(backend):
    cases, options = Cases(), struct.pack("<10i", 1, 3, 2, 3, 2, 0, 0, 0, 0, 0)
    # Whole numbers, so that maxima are tied. The last row of windows hangs over the edge.
    image = np.round(cases.values((2, 5, 6, 3))) - 3
    pooled, taps = cases.add("MaxPoolingWithArgmax2D", [cases.given(image)], [FLOAT, FLOAT], custom=options)
    cases.output(pooled, taps, cases.add("MaxUnpooling2D", [pooled, taps], custom=options))
    maxima, places, restored = np.zeros((2, 3, 2, 3)), np.zeros((2, 3, 2, 3)), np.zeros((2, 6, 6, 3))
    for at in np.ndindex(maxima.shape):
        batch, row, column, channel = at
        window = image[batch, 2 * row : 2 * row + 2, 3 * column : 3 * column + 3, channel]
        maxima[at], places[at] = window.max(), window.argmax() + 0.1
        down, across = divmod(window.argmax(), 3)
        restored[batch, 2 * row + down, 3 * column + across, channel] = window.max()
    for actual, expected in zip(cases.outputs(backend), (maxima, places, restored), strict=True):
        assert_close(actual, expected)


def bilinear(image, points):
    """Each pixel counts by how near it is on both axes."""
    across, down = (
        np.maximum(1 - np.abs(points[..., axis, None] - np.arange(image.shape[1 - axis])), 0)
        for axis in (0, 1)
    )
    return np.einsum("...y,...x,yxc->...c", down, across, image)


def test_resampler(backend):
    cases = Cases()
    cases.output(cases.add("Resampler", [cases.data((2, 4, 6, 3)), cases.data((2, 4, 6, 2), low=-2, high=7)]))
    assert_close(*cases.outputs(backend), list(map(bilinear, *cases.arrays)))


def cropper(version):
    cases, size = Cases(), {"output_height": 4, "output_width": 6}
    landmarks, image = cases.data((1, 12, 3), low=1, high=8), cases.data((1, 9, 11, 2))
    options = {"left_rotation_idx": 2, "right_rotation_idx": 7, "subset_idxs": list(range(1, 12))}
    options |= {"target_rotation_radians": 0.25, "scale_x": 1.5, "scale_y": 1.25}
    matrix = cases.add("Landmarks2TransformMatrix", [landmarks], custom=options | size)
    cases.output(matrix, cases.add("TransformTensorBilinear", [image, matrix], custom=size))
    cases.output(
        *(cases.add("TransformLandmarks", [each, matrix]) for each in (landmarks, cases.data((1, 5, 2))))
    )
    for code in cases.model.operatorCodes:
        code.version = version
    return cases


def test_crops_by_landmarks(backend):
    cases = cropper(version=2)
    (landmarks,), (image,), (flat,) = cases.arrays
    run, rise = landmarks[7, :2] - landmarks[2, :2]
    angle = 0.25 - np.arctan2(rise, run)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    upright = landmarks[1:, :2] @ rotation.T
    linear = rotation.T * np.ptp(upright, axis=0) * [1.5 / 6, 1.25 / 4]
    shift = rotation.T @ (upright.min(axis=0) + upright.max(axis=0)) / 2 - linear @ [3, 2]
    matrix = np.eye(4)
    matrix[:2, :2], matrix[:2, 3] = linear, shift
    points = (np.stack(np.meshgrid(range(6), range(4)), -1) + 0.5) @ linear.T + shift - 0.5
    is_inside = ((points >= 0) & (points <= [10, 8])).all(axis=-1, keepdims=True)
    assert 0 < is_inside.mean() < 1
    moved = np.concatenate([landmarks[:, :2] @ linear.T + shift, landmarks[:, 2:]], axis=1)
    expected = matrix, bilinear(image, points) * is_inside, moved, flat @ linear.T + shift
    for actual, wanted in zip(cases.outputs(backend), expected, strict=True):
        assert_close(actual, wanted[None])


def test_the_first_version_of_a_transform_is_refused():
    with pytest.raises(weldnn.UnsupportedModelError, match="version 1 of TransformLandmarks"):
        weldnn.load(cropper(version=1).to_bytes())

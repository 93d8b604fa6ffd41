"""TFLite_Detection_PostProcess, against LiteRT."""

import numpy as np
import pytest
from support import assert_close
from tflite_writer import FLOAT, Type, run_litert

import weldnn
from tflite_format.cases import Cases, type_name

OPTIONS = {
    "max_detections": 7,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.2,
    "num_classes": 4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def detector(cases, kind=FLOAT, columns=5, values=4, **options):
    """The outputs of a detector over 61 anchors."""
    fraction = Type(np.uint8, 1 / 255) if kind.scale else FLOAT
    anchors = np.hstack([cases.values((61, 2), fraction, 0, 1), cases.values((61, 2), fraction, 0.3, 0.6)])
    inputs = [cases.data((1, 61, values), kind, -3, 3), cases.data((1, 61, columns), fraction, 0, 1)]
    inputs.append(cases.constant(anchors, fraction.scale))
    return cases.add("TFLite_Detection_PostProcess", inputs, [FLOAT] * 4, custom=OPTIONS | options)


@pytest.mark.parametrize("kind", [FLOAT, Type(np.uint8, 0.03, 120)], ids=type_name)
def test_detection(backend, kind):
    cases = Cases()
    for options in (
        {},
        {"columns": 4, "values": 6, "use_regular_nms": True, "detections_per_class": 2},
        {"use_regular_nms": True, "max_detections": 40, "nms_score_threshold": 0.9},
    ):
        for output in detector(cases, kind, **options):
            cases.compare(output, str(options))
    cases.run(backend)


def test_several_classes_for_each_box(backend):
    cases = Cases()
    for output in detector(cases, max_classes_per_detection=3, max_detections=4):
        cases.compare(output)
    cases.run(backend)


def test_an_empty_frame_after_a_busy_one_leaves_no_boxes(backend):
    cases = Cases()
    boxes, classes, scores, count = detector(cases)
    # As TensorFlow 2 lists them.
    cases.output(scores, boxes, count, classes)
    model = weldnn.load(cases.to_bytes(), backends=[backend])
    inputs = {info.name: array for info, array in zip(model.inputs, cases.arrays)}
    busy = model.run(inputs)
    for actual, expected in zip(busy.values(), run_litert(cases.to_bytes(), cases.arrays), strict=True):
        assert_close(actual, expected)
    assert [array.shape for array in busy.values()] == [(1, 7), (1, 7, 4), (1,), (1, 7)]
    assert busy[f"t{count}"] == 7
    inputs[model.inputs[1].name] = cases.arrays[1] / 10
    assert not any(array.any() for array in model.run(inputs, out=busy).values())

"""Detection. This custom operator ends the models of TensorFlow's Object Detection API."""

from __future__ import annotations

from weldnn import limits
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.graph import Tensor, require
from weldnn.ops.detection import DecodeBoxes, GreedySuppression, detect_by_box, detect_by_class
from weldnn.ops.movement import Pad, reshape, slice_axis, transpose

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")


@converts("TFLite_Detection_PostProcess")
def _detection_post_process(operation: Operation) -> list[Tensor]:
    options = operation.custom_options(
        max_detections=int,
        max_classes_per_detection=int,
        detections_per_class=100,
        use_regular_nms=False,
        nms_score_threshold=float,
        nms_iou_threshold=float,
        num_classes=int,
        **dict.fromkeys(_SCALES, float),
    )
    graph, is_by_class = operation.graph, options["use_regular_nms"]
    count, labels, class_count = (
        options[name] for name in ("max_detections", "max_classes_per_detection", "num_classes")
    )
    require(0 < count <= limits.LOOP_TRIPS, f"max_detections is {count}, wanted 1 to {limits.LOOP_TRIPS}")
    require(labels > 0, f"max_classes_per_detection is {labels}, wanted a positive number")
    encodings, scores = operation.real(0), operation.real(1) if is_by_class else operation.stored(1)
    for tensor in (encodings, scores):
        require(
            tensor.rank == 3 and tensor.shape[0] == 1, f"an input is {tensor.type}, wanted [1, boxes, values]"
        )
    background = int(scores.shape[2]) - class_count
    require(background in (0, 1), f"each box has {scores.shape[2]} scores, wanted {class_count} or one more")
    scores = slice_axis(graph, reshape(graph, scores, scores.shape[1:]), 1, background, class_count)
    # Key points may follow the four values of a box.
    encodings = slice_axis(graph, reshape(graph, encodings, encodings.shape[1:]), 1, 0, 4)
    decode = DecodeBoxes(tuple(options[name] for name in _SCALES))
    corners = graph.add(decode, transpose(graph, encodings, (1, 0)), operation.real(2, (1, 0)))

    per_class = min(options["detections_per_class"], count) if is_by_class else count
    op = GreedySuppression(count, per_class, options["nms_iou_threshold"], options["nms_score_threshold"])
    if is_by_class:
        *parts, found = detect_by_class(graph, op, corners, scores)
    else:
        *parts, found = detect_by_box(
            graph, op, corners, scores, operation.quantization(1), min(labels, class_count)
        )

    def as_list(part: Tensor) -> Tensor:
        """Pad to `labels` entries for each box: at the end if suppression is by class, else box by box."""
        rest = part.shape[2:]
        part = reshape(graph, part, (1, count, *rest)) if is_by_class else part
        spare = (count * labels if is_by_class else labels) - part.shape[1]
        if spare:
            part = graph.add(Pad(((0, 0), (0, spare), *((0, 0) for _ in rest))), part)
        return reshape(graph, part, (1, count * labels, *rest))

    return [*map(as_list, parts), found]

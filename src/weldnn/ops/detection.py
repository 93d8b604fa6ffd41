"""The last stage of single-shot detectors: decoding boxes, and choosing the best that do not overlap.

The count of results is fixed and small, so each is found by one vectorised pass over the candidates. That
needs no sorting, and the network stays one native call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import FLOAT32, INT32, Dim, Expr, cast, checked, equal, maximum, minimum, reduce, select
from weldnn.graph import (
    Assign,
    Graph,
    Index,
    Operand,
    Operator,
    Pattern,
    Procedure,
    Repeat,
    Step,
    Tensor,
    TensorType,
    require,
)
from weldnn.interface import QuantizationInfo
from weldnn.ops.elementwise import Cast, Where, apply
from weldnn.ops.indexing import Gather
from weldnn.ops.movement import Broadcast, reshape, transpose
from weldnn.ops.quantization import dequantize
from weldnn.ops.reduction import ArgReduce, Reduce
from weldnn.ops.selection import TopK

# The score of a candidate that is chosen, suppressed or below the threshold.
_GONE = -math.inf


@dataclass(frozen=True)
class DecodeBoxes(Operator):
    """Inputs: encodings and anchors, each [4, N] as y, x, height, width. Gives top, left, bottom, right."""

    pattern = Pattern.SAMPLING
    scales: tuple[float, ...]

    def infer(self, encodings: Tensor, anchors: Tensor) -> TensorType:
        valid = encodings.type == anchors.type == TensorType((4, encodings.shape[-1]), FLOAT32)
        message = f"boxes {encodings.type} and anchors {anchors.type} do not fit: wanted four floats each"
        require(valid, message)
        message = f"box scales are {list(self.scales)}, wanted no zero"
        require(len(self.scales) == 4 and all(self.scales), message)
        return encodings.type

    def compute(self, index: Index, encodings: Operand, anchors: Operand) -> Expr:
        side, box = index
        axis = side % 2
        shift, growth = (encodings[at, box] / expr.table(self.scales, FLOAT32, at) for at in (axis, axis + 2))
        size = anchors[axis + 2, box]
        return shift * size + anchors[axis, box] + expr.exp(growth) * size * select(side < 2, -0.5, 0.5)


@dataclass(frozen=True)
class GreedySuppression(Procedure):
    """Inputs: corners [4, N] and scores [classes, N]. Gives the box, class and score of the `count` best.

    A choice removes the boxes of its own class that it overlaps by more than `overlap`. Among equal scores
    the first class wins, then the first box. Once no score reaches `threshold`, the scores given are -inf.
    """

    count: int
    count_per_class: int
    overlap: float
    threshold: float

    def infer(self, corners: Tensor, scores: Tensor) -> tuple[TensorType, ...]:
        valid = scores.rank == 2 and corners.shape == (4, scores.shape[1]) and scores.dtype is FLOAT32
        require(valid and scores.type.size > 0, f"boxes {corners.type} and scores {scores.type} do not fit")
        require(0 < self.overlap <= 1, f"the overlap threshold is {self.overlap}, wanted over 0 and up to 1")
        require(self.count_per_class > 0, f"each class may have {self.count_per_class} boxes, wanted some")
        results = (TensorType((self.count,), dtype) for dtype in (INT32, INT32, FLOAT32))
        return (*results, scores.type, *(TensorType(scores.shape[:1], dtype) for dtype in (FLOAT32, INT32)))

    def steps(self, outputs: Sequence[Operand], corners: Operand, scores: Operand) -> Sequence[Step]:
        boxes, classes, chosen_scores, remaining, best, taken = outputs
        class_count, box_count = scores.shape
        each_class, each_box = expr.positions(scores.shape)
        turn = expr.variable(self.count)
        category, box = checked(classes[turn], class_count), checked(boxes[turn], box_count)
        category = category if class_count != 1 else expr.constant(0)

        def best_of(row: Expr) -> Expr:
            return reduce("maximum", (box_count,), lambda at: remaining[row, at])

        def first_best(count: Dim, candidates: Operand, *row: Expr) -> Expr:
            def place(at: Expr) -> Expr:
                found = equal(candidates[*row, at], chosen_scores[turn])
                return select(found, cast(at, INT32), cast(count - 1, INT32))

            return reduce("minimum", (count,), place)

        def put(target: Operand, at: Expr, value: Expr) -> Assign:
            return Assign(target, (), (at,), value)

        score, everywhere = scores[each_class, each_box], (each_class, each_box)
        goes = equal(each_box, box) | (_overlap(corners, box, each_box) > self.overlap)
        survivors = select(goes, _GONE, remaining[category, each_box])
        choose = [
            put(chosen_scores, turn, reduce("maximum", (class_count,), lambda at: best[at])),
            put(classes, turn, first_best(class_count, best)),
            put(boxes, turn, first_best(box_count, remaining, category)),
            Assign(remaining, (each_box,), (category, each_box), survivors),
            put(taken, category, taken[category] + 1),
            put(best, category, select(taken[category] < self.count_per_class, best_of(category), _GONE)),
        ]
        return [
            Assign(remaining, everywhere, everywhere, select(score >= self.threshold, score, _GONE)),
            Assign(best, (each_class,), (each_class,), best_of(each_class)),
            Assign(taken, (each_class,), (each_class,), expr.constant(0, INT32)),
            Repeat(turn, choose),
        ]


def _overlap(corners: Operand, first: Expr, second: Expr) -> Expr:
    """Intersection over union. Boxes without area give NaN or 0, so they suppress nothing."""

    def area(top: Expr, left: Expr, bottom: Expr, right: Expr) -> Expr:
        return maximum(bottom - top, 0.0) * maximum(right - left, 0.0)

    one, other = ([corners[side, box] for side in range(4)] for box in (first, second))
    shared = area(*map(maximum, one[:2], other[:2]), *map(minimum, one[2:], other[2:]))
    return shared / (area(*one) + area(*other) - shared)


def detect_by_class(graph: Graph, op: GreedySuppression, corners: Tensor, scores: Tensor) -> list[Tensor]:
    """Suppress within each class of `scores` [N, classes]. Gives boxes, classes, scores and their count."""
    boxes, classes, best = graph.add_all(op, corners, transpose(graph, scores, (1, 0)))[:3]
    columns = (reshape(graph, part, (op.count, 1)) for part in (classes, best))
    return _results(graph, corners, boxes, best, *columns)


def detect_by_box(
    graph: Graph,
    op: GreedySuppression,
    corners: Tensor,
    scores: Tensor,
    quantization: QuantizationInfo | None,
    labels: int,
) -> list[Tensor]:
    """Like `detect_by_class`, but a box competes with its best score, then gives its `labels` best classes.

    Quantised scores are compared as they are stored.
    """

    def real(tensor: Tensor) -> Tensor:
        return dequantize(graph, tensor, quantization) if quantization else tensor

    peaks = real(reshape(graph, graph.add(Reduce("maximum", (1,)), scores), (1, -1)))
    boxes, _, best = graph.add_all(op, corners, peaks)[:3]
    rows = graph.add(Gather(0), scores, boxes)
    if labels == 1:
        classes, values = graph.add(ArgReduce("maximum", 1, INT32), rows), reshape(graph, best, (op.count, 1))
    else:
        values, classes = graph.add_all(TopK(1), real(rows), graph.constant(labels))
    return _results(graph, corners, boxes, best, classes, values)


def _results(
    graph: Graph, corners: Tensor, boxes: Tensor, best: Tensor, classes: Tensor, scores: Tensor
) -> list[Tensor]:
    """Floats of shapes [count, labels, 4], [count, labels] twice, and [1]. Rows without a box are zeros."""
    found = apply(graph, "greater", best, _GONE)
    sides = transpose(graph, graph.add(Gather(1), corners, boxes), (1, 0))
    sides = reshape(graph, sides, (*boxes.shape, 1, 4))

    def kept(part: Tensor) -> Tensor:
        where = reshape(graph, found, (*found.shape, *(1,) * (part.rank - 1)))
        return graph.add(Where(), where, part, graph.constant(0, FLOAT32))

    sides = graph.add(Broadcast((*classes.shape, 4)), sides)
    count = graph.add(Reduce("sum", (0,)), graph.add(Cast(FLOAT32), found))
    return [kept(sides), kept(graph.add(Cast(FLOAT32), classes)), kept(scores), count]

"""Images read at places that the data gives. Channels are last."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import INDEX, INT32, Dim, Expr, cast, checked, clamp, float_type, select
from weldnn.graph import Graph, Index, Operand, Operator, Tensor, TensorType, require, same_size
from weldnn.ops.control import sizes_from_data
from weldnn.ops.elementwise import Cast, Where, apply, as_type
from weldnn.ops.movement import Pad, slice_axis
from weldnn.ops.reduction import Reduce
from weldnn.ops.resize import cubic_weight

# In pixels. Beyond this, float32 cannot tell neighbouring pixels apart.
_FARTHEST = 2.0**24
_MOST_SAMPLES = 4096
_CUBIC_SLOPE = -0.75


def bounded(place: Expr) -> Expr:
    """A coordinate that is safe to turn into an index, even if it was NaN."""
    return select(place > -_FARTHEST, expr.minimum(place, _FARTHEST), -_FARTHEST)


def whole(place: Expr) -> Expr:
    return cast(cast(place, INT32), INDEX)


def check_image(source: Tensor) -> None:
    for length in source.shape[1:-1]:
        require(length > 0, f"cannot sample the empty image {list(source.shape)}")


@dataclass(frozen=True)
class GridSample(Operator):
    """Inputs: data [N, *spatial, C] and a grid [N, *output, rank] of places from -1 to 1, last axis first.

    `mode` is nearest, linear or cubic; `padding` is zeros, border or reflection.
    """

    coordinate_inputs = slice(1, 2)
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False

    def infer(self, source: Tensor, grid: Tensor) -> TensorType:
        message = f"the grid {grid.type} does not fit the image {source.type}"
        require(3 <= source.rank == grid.rank and grid.dtype.is_float, message)
        same_size(grid.shape[-1], source.rank - 2, message)
        check_image(source)
        batch = same_size(source.shape[0], grid.shape[0], message)
        return TensorType((batch, *grid.shape[1:-1], source.shape[-1]), source.dtype)

    def compute(self, index: Index, source: Operand, grid: Operand) -> Expr:
        extent, real = source.shape[1:-1], float_type(source.dtype, grid.dtype)
        coordinates = [cast(grid[*index[:-1], axis], real) for axis in reversed(range(len(extent)))]
        places = list(map(self._place, coordinates, extent))

        def read(pixels: Sequence[Expr]) -> Expr:
            value = source[index[0], *map(self._padded, pixels, extent), index[-1]]
            inside = expr.all_of((pixel >= 0) & (pixel < size) for pixel, size in zip(pixels, extent))
            return select(inside | (self.padding != "zeros"), value, 0)

        if self.mode == "nearest":
            return read([whole(expr.round_even(place)) for place in places])
        radius = 2 if self.mode == "cubic" else 1

        def weighted(*taps: Expr) -> Expr:
            pixels = [expr.floor(place) + cast(tap + 1 - radius, real) for place, tap in zip(places, taps)]
            weights = (self._weight(expr.absolute(place - pixel)) for place, pixel in zip(places, pixels))
            return functools.reduce(Expr.__mul__, weights) * cast(read(list(map(whole, pixels))), real)

        return expr.reduce("sum", (2 * radius,) * len(extent), weighted)

    def _place(self, value: Expr, size: Dim) -> Expr:
        if self.align_corners:
            return bounded((value + 1.0) * 0.5 * cast(size - 1, value.dtype))
        return bounded(((value + 1.0) * cast(size, value.dtype) - 1.0) * 0.5)

    def _padded(self, pixel: Expr, size: Dim) -> Expr:
        if self.padding == "reflection":
            # The mirrors stand on the outer pixels' centres, or on their outer edges.
            period = expr.maximum(2 * size - (2 if self.align_corners else 0), 1)
            pixel = expr.minimum(pixel % period, period - (0 if self.align_corners else 1) - pixel % period)
        return clamp(pixel, 0, size - 1)

    def _weight(self, distance: Expr) -> Expr:
        return 1.0 - distance if self.mode == "linear" else cubic_weight(distance, _CUBIC_SLOPE)


@dataclass(frozen=True)
class RoiAlign(Operator):
    """Inputs: data [N, H, W, C], boxes [R, 4] as (x1, y1, x2, y2), and the image of each box [R].

    Each box is cut into `bins`, and each bin sampled `samples` times along each axis. With 0 that is once a
    pixel, and at most `most_samples` times, which `roi_align` below finds. `maximum` is ONNX's: the largest
    weighted corner of any sample.
    """

    coordinate_inputs = slice(1, 2)
    bins: tuple[int, int]
    maximum: bool = False
    scale: float = 1.0
    samples: int = 0
    half_pixel: bool = True
    most_samples: Dim = 0

    def infer(self, source: Tensor, boxes: Tensor, images: Tensor) -> TensorType:
        message = f"the boxes {boxes.type} and their images {images.type} do not fit {source.type}"
        require((source.rank, boxes.rank, images.rank) == (4, 2, 1), message)
        require(source.dtype.is_float and boxes.dtype.is_float and images.dtype.is_integer, message)
        same_size(boxes.shape[1], 4, message)
        count = same_size(boxes.shape[0], images.shape[0], message)
        require((source.shape[0] > 0) | (count <= 0), message)
        message = f"there are {self.samples} samples, wanted 0 to {_MOST_SAMPLES}"
        require(0 <= self.samples <= _MOST_SAMPLES, message)
        check_image(source)
        return TensorType((count, *self.bins, source.shape[3]), source.dtype)

    def compute(self, index: Index, source: Operand, boxes: Operand, images: Operand) -> Expr:
        box, *position, channel = index
        real = source.dtype.computed
        image, extent = checked(images[box], source.shape[0]), source.shape[1:3]
        starts, widths, counts, shift = [], [], [], 0.5 if self.half_pixel else 0.0
        for axis, bins in enumerate(self.bins):
            start, end = (boxes[box, side - axis] * self.scale - shift for side in (1, 3))
            width = (end - start if self.half_pixel else expr.maximum(end - start, 1.0)) / float(bins)
            starts.append(start + cast(position[axis], real) * width)
            widths.append(width)
            counts.append(expr.constant(self.samples, real) if self.samples else -expr.floor(-width))

        def corner(*at: Expr) -> Expr:
            weight, pixels, taken, inside = expr.constant(1, real), [], [], []
            for axis, size in enumerate(extent):
                sample, side, last = (cast(value, real) for value in (at[axis], at[axis + 2], size - 1))
                place = starts[axis] + (sample + 0.5) * widths[axis] / counts[axis]
                taken.append(sample < counts[axis])
                inside.append((place >= -1.0) & (place <= last + 1.0))
                place = clamp(bounded(place), 0.0, last)
                weight *= 1.0 - expr.absolute(place - (expr.floor(place) + side))
                pixels.append(clamp(whole(expr.floor(place) + side), 0, size - 1))
            value = select(expr.all_of(inside), weight * source[image, *pixels, channel], 0.0)
            return select(expr.all_of(taken), value, real.low if self.maximum else 0.0)

        most = self.samples or self.most_samples
        total = expr.reduce("maximum" if self.maximum else "sum", (most, most, 2, 2), corner)
        is_sampled = (counts[0] > 0.0) & (counts[1] > 0.0)
        return select(is_sampled, total if self.maximum else total / (counts[0] * counts[1]), 0.0)


def roi_align(graph: Graph, layer: RoiAlign, source: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    """Apply `layer`. If the boxes decide the count of samples, each run finds the largest."""
    boxes = as_type(graph, boxes, source.dtype.computed)
    if not layer.samples:
        layer.infer(source, boxes, images)
        sides = apply(graph, "subtract", *(slice_axis(graph, boxes, 1, start, 2) for start in (2, 0)))
        bins = graph.constant(layer.bins[::-1], boxes.dtype)
        widths = apply(graph, "divide", apply(graph, "multiply", sides, layer.scale), bins)
        # The padding gives an empty list of boxes a maximum. The 1.001 rounds up, with a margin for error.
        widest = graph.add(Reduce("maximum", (0, 1)), graph.add(Pad(((0, 1), (0, 0))), widths))
        most = apply(graph, "add", widest, 1.001)
        # A negative size ends the run with an error, where an absurd box would never finish.
        is_modest = apply(graph, "less", most, _MOST_SAMPLES)
        most = graph.add(Where(), is_modest, most, graph.constant(-1, boxes.dtype))
        (most_samples,) = sizes_from_data(graph, graph.add(Cast(INT32), most))
        layer = dataclasses.replace(layer, most_samples=most_samples)
    return graph.add(layer, source, boxes, images)

"""Operators between an image and its windows: folding, unpooling, deformable convolution and box pooling."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from weldnn import expr
from weldnn.expr import INDEX, INT32, Dim, Expr, all_of, cast, checked, clamp, element_count, select
from weldnn.graph import (
    Graph,
    Index,
    Operand,
    Operator,
    Shape,
    Tensor,
    TensorType,
    ceil_divide,
    flatten,
    require,
    same_shape,
    same_size,
    unflatten,
)
from weldnn.ops.control import sizes_from_data
from weldnn.ops.convolution import Convolution
from weldnn.ops.elementwise import Pointwise, apply, as_type
from weldnn.ops.indexing import ScatterND, counting
from weldnn.ops.movement import Broadcast, Pad, reshape, slice_axis, transpose
from weldnn.ops.reduction import Reduce
from weldnn.ops.sampling import bounded, check_image, whole
from weldnn.ops.window import Window


@dataclass(frozen=True)
class Fold(Operator):
    """Puts windows back where they came from, and adds them up where they overlap. Also called col2im.

    Input: columns [N, C * taps, windows]. The result is [N, C, *extent].
    """

    window: Window
    extent: Shape

    def infer(self, columns: Tensor) -> TensorType:
        taps, count = math.prod(self.window.size), element_count(self.window.output_shape(self.extent))
        message = f"the columns are {columns.type}, wanted [batch, channels * {taps}, {count}]"
        require(columns.rank == 3 and expr.equal(columns.shape[1] % taps, 0), message)
        same_size(columns.shape[2], count, message)
        return TensorType((columns.shape[0], columns.shape[1] // taps, *self.extent), columns.dtype)

    def compute(self, index: Index, columns: Operand) -> Expr:
        batch, channel, *pixel = index
        window, counts = self.window, self.window.output_shape(self.extent)

        def term(*windows_back: Expr) -> Expr:
            position, tap, tests = [], [], []
            for axis, back in enumerate(windows_back):
                padded, stride = pixel[axis] + window.padding[axis][0], window.strides[axis]
                position.append(padded // stride - back)
                offset = padded % stride + back * stride
                tap.append(offset // window.dilations[axis])
                tests += [position[-1] >= 0, position[-1] < counts[axis], offset < window.spans[axis]]
                tests.append(expr.equal(offset % window.dilations[axis], 0))
            row = channel * math.prod(window.size) + flatten(tap, window.size)
            return expr.guard(all_of(tests), columns[batch, row, flatten(position, counts)], 0)

        kind = "maximum" if columns.dtype is expr.BOOL else "sum"
        return expr.reduce(kind, map(ceil_divide, window.spans, window.strides), term)


def unpool(graph: Graph, source: Tensor, offsets: Tensor, shape: Shape) -> Tensor:
    """Zeros of this shape, with each element of `source` at its row-major offset."""
    same_shape(offsets.shape, source.shape, f"the indices {offsets.type} do not fit the values {source.type}")
    count, size = source.type.size, TensorType(shape, source.dtype).size
    zeros = graph.add(Broadcast((size,)), graph.constant(0, source.dtype))
    rows, values = reshape(graph, offsets, (count, 1)), reshape(graph, source, (count,))
    return reshape(graph, graph.add(ScatterND(), zeros, rows, values), shape)


@dataclass(frozen=True)
class DeformedWindows(Operator):
    """The pixels under each window, after each tap has moved by its own fraction of pixels.

    Inputs: data [N, *spatial, C], offsets [N, *output, groups * taps * rank], and optionally factors
    [N, *output, groups * taps]. The result is [N, windows, taps, groups, C / groups]. Pixels are interpolated
    linearly, with zeros around the image.
    """

    coordinate_inputs = slice(1, 2)
    window: Window
    groups: int

    def infer(self, source: Tensor, offsets: Tensor, factors: Tensor | None = None) -> TensorType:
        batch, *extent, channels = source.shape
        message = f"there are {self.groups} groups of offsets, wanted a divisor of the {channels} channels"
        require(self.groups > 0 and expr.equal(channels % self.groups, 0), message)
        check_image(source)
        output, taps = self.window.output_shape(tuple(extent)), math.prod(self.window.size)
        for name, given, count in (("offsets", offsets, len(extent)), ("mask", factors, 1)):
            if given is not None:
                depth = self.groups * taps * count
                message = f"the {name} must be {source.dtype}, with {depth} channels of {list(output)} pixels"
                require(given.dtype is source.dtype, message)
                same_shape(given.shape, (batch, *output, depth), message)
        shape = batch, element_count(output), taps, self.groups, channels // self.groups
        return TensorType(shape, source.dtype)

    def compute(
        self, index: Index, source: Operand, offsets: Operand, factors: Operand | None = None
    ) -> Expr:
        batch, window, tap, group, member = index
        extent, position = source.shape[1:-1], unflatten(window, offsets.shape[1:-1])
        channel, row = (
            group * (source.shape[-1] // self.groups) + member,
            group * math.prod(self.window.size) + tap,
        )
        # For each axis: the two pixels around the tap's place, each with its weight.
        neighbours = []
        for axis, pixel in enumerate(
            self.window.source(position, unflatten(tap, self.window.size), extent)[0]
        ):
            offset = offsets[batch, *position, row * len(extent) + axis]
            place = bounded(cast(pixel, offset.dtype) + offset)
            first, fraction = whole(expr.floor(place)), place - expr.floor(place)
            neighbours.append([(first, 1.0 - fraction), (first + 1, fraction)])
        result = expr.constant(0, source.dtype.computed)
        for corner in itertools.product(*neighbours):
            pixels, weights = zip(*corner)
            is_inside = all_of((at >= 0) & (at < size) for at, size in zip(pixels, extent))
            value = source[batch, *(clamp(at, 0, size - 1) for at, size in zip(pixels, extent)), channel]
            result = expr.multiply_add(select(is_inside, value, 0.0), math.prod(weights), result)
        return result * factors[batch, *position, row] if factors else result


def convolve_windows(
    graph: Graph, windows: Tensor, weights: Tensor, bias: Tensor | None, groups: int
) -> Tensor:
    """The result of `DeformedWindows`, times weights [O, *window, C / groups]. Gives [N, windows, 1, O]."""
    batch, count, taps, offset_groups, members = windows.shape
    channels, depth = offset_groups * members, weights.shape[-1]
    same_size(channels, depth * groups, f"the input has {channels} channels, wanted {depth * groups}")
    grouped = transpose(graph, reshape(graph, windows, (batch, count, taps, groups, depth)), (0, 1, 3, 2, 4))
    columns = reshape(graph, grouped, (batch, count, 1, taps * channels))
    filters = reshape(graph, weights, (weights.shape[0], 1, 1, taps * depth))
    layer = Convolution(Window.valid((1, 1), (1, 1), (1, 1)), groups)
    return graph.add(layer, columns, filters, *filter(None, [bias]))


@dataclass(frozen=True)
class _BinEdge(Pointwise):
    """Inputs: a box's first and last coordinate, a bin's number and the image's size, as floats.

    Gives the first pixel of that bin, or with `is_end` the pixel after its last.
    """

    coordinate_inputs = slice(None)
    bins: int
    is_end: bool

    def result_type(self, *dtypes: expr.DType) -> expr.DType:
        return INT32

    def formula(self, *values: Expr) -> Expr:
        *ends, number, size = values
        # Halves round away from zero.
        first, last = (
            expr.copy_sign(expr.floor(expr.absolute(bounded(end)) + 0.5), bounded(end)) for end in ends
        )
        width = expr.maximum(last - first + 1.0, 1.0) / float(self.bins)
        edge = -expr.floor(-(number + 1.0) * width) if self.is_end else expr.floor(number * width)
        return clamp(edge + first, 0.0, size)


@dataclass(frozen=True)
class _BinMaximum(Operator):
    """Inputs: data [N, H, W, C], each box's image [R, 1], and the starts and ends [R, bins] of the bins'
    rows, then of their columns. No bin is larger than `largest`. An empty one gives 0.
    """

    largest: tuple[Dim, Dim]

    def infer(self, source: Tensor, images: Tensor, *edges: Tensor) -> TensorType:
        return TensorType(
            (images.shape[0], edges[0].shape[1], edges[2].shape[1], source.shape[3]), source.dtype
        )

    def compute(self, index: Index, source: Operand, images: Operand, *edges: Operand) -> Expr:
        box, row, column, channel = index
        image = checked(images[box, 0], source.shape[0])
        top, bottom, left, right = (edge[box, at] for edge, at in zip(edges, (row, row, column, column)))

        def pixel(start: Expr, end: Expr, step: Expr, size: Dim) -> Expr:
            # A smaller bin repeats its last pixel.
            return clamp(expr.minimum(cast(start, INDEX) + step, cast(end, INDEX) - 1), 0, size - 1)

        def value(down: Expr, across: Expr) -> Expr:
            _, height, width, _ = source.shape
            return source[image, pixel(top, bottom, down, height), pixel(left, right, across, width), channel]

        return select((top < bottom) & (left < right), expr.reduce("maximum", self.largest, value), 0.0)


def roi_pool(graph: Graph, source: Tensor, boxes: Tensor, bins: tuple[int, ...], scale: float) -> Tensor:
    """Fast R-CNN's pooling of data [N, H, W, C] over boxes [R, 5], which are (image, x1, y1, x2, y2)."""
    message = f"cannot pool {source.type} over the boxes {boxes.type} into {list(bins)} bins"
    require((source.rank, boxes.rank, len(bins)) == (4, 2, 2) and min(bins) > 0, message)
    same_size(boxes.shape[1], 5, message)
    require((source.shape[0] > 0) | (boxes.shape[0] <= 0), message)
    check_image(source)
    real = expr.float_type(boxes.dtype)
    corners = apply(graph, "multiply", as_type(graph, boxes, real), scale)
    edges, largest = list[Tensor](), list[Dim]()
    for axis, count in enumerate(bins):
        ends = [slice_axis(graph, corners, 1, column - axis, 1) for column in (2, 4)]
        inputs = (
            *ends,
            counting(graph, count, real),
            as_type(graph, graph.literal([source.shape[1 + axis]]), real),
        )
        start, end = (graph.add(_BinEdge(count, is_end), *inputs) for is_end in (False, True))
        # The padding gives an empty list of boxes a maximum.
        lengths = graph.add(Pad(((0, 1), (0, 0))), apply(graph, "subtract", end, start))
        largest += sizes_from_data(graph, graph.add(Reduce("maximum", (0, 1)), lengths))
        edges += start, end
    images = as_type(graph, slice_axis(graph, boxes, 1, 0, 1), INT32)
    return graph.add(_BinMaximum((largest[0], largest[1])), source, images, *edges)

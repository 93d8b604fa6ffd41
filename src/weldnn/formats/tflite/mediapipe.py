"""MediaPipe's custom operators. They crop parts of a face by its landmarks, and undo the pools of a mask."""

from __future__ import annotations

import functools
import math
import struct

import numpy as np

from weldnn.errors import UnsupportedModelError
from weldnn.expr import FLOAT32, INT32
from weldnn.formats.tflite.layers import window_of
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.formats.tflite.tables import decoding
from weldnn.graph import Graph, Tensor, require
from weldnn.ops.elementwise import Where, apply, as_type
from weldnn.ops.indexing import Gather, counting
from weldnn.ops.movement import Concat, Pad, Slice, reshape, slice_axis, stack, transpose, unstack
from weldnn.ops.pooling import Pool
from weldnn.ops.reduction import ArgReduce, Reduce
from weldnn.ops.sampling import GridSample
from weldnn.ops.spectral import Frames
from weldnn.ops.window import Window, pad_ahead


def _image(operation: Operation, position: int = 0) -> Tensor:
    image = operation.real(position)
    require(image.rank == 4 and image.dtype is FLOAT32, f"an input is {image.type}, wanted a float32 image")
    return image


def _pool_window(operation: Operation) -> Window:
    """The options are the bytes of a C structure, which counts the kinds of padding from 1."""
    with decoding("the options"):
        padding, across, down, width, height, activation = struct.unpack_from("<6i", operation.custom_bytes())
    if activation:
        raise UnsupportedModelError(f"{operation.name} with a fused activation")
    name = {1: "SAME", 2: "VALID"}.get(padding, str(padding))
    return window_of(name, _image(operation).shape[1:3], (height, width), (down, across))


@converts("MaxPoolingWithArgmax2D")
def _max_pool_with_taps(operation: Operation) -> list[Tensor]:
    """The second output numbers the tap that has each maximum. MediaPipe adds 0.1, as it later truncates."""
    graph, source, window = operation.graph, _image(operation), _pool_window(operation)
    pooled = graph.add(Pool("maximum", window), source)
    patches, _ = pad_ahead(graph, source, window, graph.constant(-math.inf, FLOAT32))
    for axis in (1, 0):
        patches = graph.add(Frames(1 + axis, window.size[axis], window.strides[axis]), patches)
    patches = transpose(graph, patches, (0, 1, 3, 2, 4, 5))
    patches = reshape(graph, patches, (*pooled.shape[:3], math.prod(window.size), pooled.shape[3]))
    taps = reshape(graph, graph.add(ArgReduce("maximum", 3, INT32), patches), pooled.shape)
    return [pooled, apply(graph, "add", as_type(graph, taps, FLOAT32), 0.1)]


@converts("MaxUnpooling2D")
def _max_unpool(operation: Operation) -> Tensor:
    graph, window = operation.graph, _pool_window(operation)
    if window.size != window.strides:
        raise UnsupportedModelError(f"{operation.name} whose strides differ from its window")
    (batch, rows, columns, channels), (height, width) = _image(operation).shape, window.size
    values, taps = (
        reshape(graph, _image(operation, position), (batch, rows, 1, columns, 1, channels))
        for position in (0, 1)
    )
    numbers = reshape(graph, counting(graph, height * width, INT32), (height, 1, width, 1))
    is_chosen = apply(graph, "equal", as_type(graph, taps, INT32), numbers)
    blocks = graph.add(Where(), is_chosen, values, graph.constant(0, FLOAT32))
    return reshape(graph, blocks, (batch, rows * height, columns * width, channels))


def _sampled(graph: Graph, image: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples at `points` (x, y), in pixels from the first one's centre. Outside lie zeros."""
    extent = as_type(graph, graph.literal(image.shape[2:0:-1]), FLOAT32)
    fractions = apply(graph, "divide", apply(graph, "add", points, 0.5), extent)
    return graph.add(GridSample(), image, apply(graph, "multiply_add", fractions, 2, -1))


@converts("Resampler")
def _resample(operation: Operation) -> Tensor:
    return _sampled(operation.graph, _image(operation), _image(operation, 1))


def _require_version_2(operation: Operation) -> None:
    """The first version of the operators that transform has other options and formulas."""
    if operation.record.version != 2:
        raise UnsupportedModelError(f"version {operation.record.version} of {operation.name}")


def _transformed(operation: Operation, points: Tensor) -> Tensor:
    """The x and y that lead the last axis of `points`, mapped by the 4x4 matrix that is input 1."""
    graph, matrix = operation.graph, reshape(operation.graph, operation.real(1), (4, 4))
    by_x, by_y, _, result = unstack(graph, graph.add(Slice((0, 0), (2, 4), (1, 1)), matrix), 1)
    for coordinate, column in enumerate((by_x, by_y)):
        result = apply(graph, "multiply_add", slice_axis(graph, points, -1, coordinate, 1), column, result)
    return result


@converts("TransformLandmarks")
def _transform_landmarks(operation: Operation) -> Tensor:
    _require_version_2(operation)
    graph, landmarks = operation.graph, operation.real(0)
    moved = _transformed(operation, landmarks)
    depth = slice_axis(graph, landmarks, -1, 2, landmarks.shape[-1] - 2)
    return graph.add(Concat(landmarks.rank - 1), moved, depth)


@converts("TransformTensorBilinear")
def _transform_image(operation: Operation) -> Tensor:
    """The matrix maps the output onto the input, in coordinates that start at the corner of an image."""
    _require_version_2(operation)
    graph, image = operation.graph, _image(operation)
    options = operation.custom_options(output_height=int, output_width=int, mode="bilinear")
    if options["mode"] != "bilinear":
        raise UnsupportedModelError(f"{operation.name} in the mode {options['mode']!r}")
    height, width = options["output_height"], options["output_width"]
    x = graph.add(Pad(((0, 0), (0, 1))), reshape(graph, counting(graph, width, FLOAT32), (width, 1)))
    y = reshape(graph, counting(graph, height, FLOAT32), (1, height, 1, 1))
    pixels = apply(graph, "multiply_add", y, graph.constant([0, 1], FLOAT32), x)
    points = apply(graph, "subtract", _transformed(operation, apply(graph, "add", pixels, 0.5)), 0.5)
    # A point beyond the centres of the outer pixels gives 0, with no blending towards it.
    last = as_type(graph, graph.literal([size - 1 for size in image.shape[2:0:-1]]), FLOAT32)
    is_beyond = apply(graph, "or", apply(graph, "less", points, 0), apply(graph, "greater", points, last))
    is_outside = graph.add(Reduce("maximum", (3,)), is_beyond)
    return graph.add(Where(), is_outside, graph.constant(0, FLOAT32), _sampled(graph, image, points))


@converts("Landmarks2TransformMatrix")
def _crop_matrix(operation: Operation) -> Tensor:
    """The matrix that maps an output image onto the box around some landmarks, turned as two of them say."""
    _require_version_2(operation)
    options = operation.custom_options(
        subset_idxs=list,
        **dict.fromkeys(("left_rotation_idx", "right_rotation_idx", "output_height", "output_width"), int),
        **dict.fromkeys(("target_rotation_radians", "scale_x", "scale_y"), float),
    )
    graph, do = operation.graph, functools.partial(apply, operation.graph)
    landmarks = slice_axis(graph, reshape(graph, operation.real(0), (-1, 3)), 1, 0, 2)

    def coordinates(option: str) -> list[Tensor]:
        numbers = graph.constant(np.clip(options[option], INT32.low, INT32.high), INT32)
        return unstack(graph, graph.add(Gather(0), landmarks, numbers), -1)

    run, rise = map(do, ["subtract"] * 2, coordinates("right_rotation_idx"), coordinates("left_rotation_idx"))
    angle = do("subtract", do("atan2", rise, run), options["target_rotation_radians"])
    cosine, sine = do("cos", angle), do("sin", angle)
    x, y = coordinates("subset_idxs")
    # Each side of the box gives a column of the matrix, and its share of the offset.
    columns, offsets = [], []
    sides = (
        ((cosine, sine), "scale_x", "output_width"),
        ((do("negative", sine), cosine), "scale_y", "output_height"),
    )
    for (along_x, along_y), scale, pixels in sides:
        require(options[pixels] > 0, f"{pixels} is {options[pixels]}, wanted a positive number")
        distances = do("multiply_add", x, along_x, do("multiply", y, along_y))
        low, high = (graph.add(Reduce(kind, (0,)), distances) for kind in ("minimum", "maximum"))
        length = do("multiply", do("subtract", high, low), options[scale])
        start = do("multiply", do("subtract", do("add", low, high), length), 0.5)
        direction = stack(graph, [along_x, along_y], 0)
        columns.append(do("multiply", direction, do("divide", length, options[pixels])))
        offsets.append(do("multiply", direction, start))
    upper_rows = stack(graph, [*columns, graph.constant([0, 0], FLOAT32), do("add", *offsets)], 1)
    return reshape(graph, graph.add(Concat(0), upper_rows, graph.constant(np.eye(4)[2:], FLOAT32)), (1, 4, 4))

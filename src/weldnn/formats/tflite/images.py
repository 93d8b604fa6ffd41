"""Pooling, resizing, normalisation and block rearrangements."""

from __future__ import annotations

from weldnn.errors import UnsupportedModelError
from weldnn.expr import as_expr
from weldnn.formats.tflite.layers import window_of
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.graph import Tensor, require
from weldnn.ops import spatial
from weldnn.ops.normalization import LocalResponseNorm, lp_norm
from weldnn.ops.pooling import Pool
from weldnn.ops.resize import Resize

_POOLS = {"AVERAGE_POOL_2D": "average", "MAX_POOL_2D": "maximum", "L2_POOL_2D": "root_mean_square"}
_POOLS_3D = {"AveragePool3D": "average", "MaxPool3D": "maximum"}


def _pooled(
    operation: Operation, kind: str, padding: str, size: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    source = operation.real(0)
    extent = source.shape[1:-1]
    if padding == "SAME" and len(extent) == len(size):
        # A window this large already covers the input from everywhere; a larger one only costs time.
        size = tuple(min(span, 2 * as_expr(length).high + 1) for span, length in zip(size, extent))
    return operation.graph.add(Pool(kind, window_of(padding, extent, size, strides)), source)


@converts(*_POOLS)
def _pool(operation: Operation) -> Tensor:
    size = operation.option("filter_height"), operation.option("filter_width")
    strides = operation.option("stride_h"), operation.option("stride_w")
    padding = operation.option("padding")
    return operation.activated(_pooled(operation, _POOLS[operation.name], padding, size, strides))


@converts(*_POOLS_3D)
def _pool_3d(operation: Operation) -> Tensor:
    options = operation.custom_options(data_format=str, padding=str, ksize=list, strides=list)
    if options["data_format"] != "NDHWC":
        raise UnsupportedModelError(f"{operation.name} with channels first")
    size, strides, padding = tuple(options["ksize"]), tuple(options["strides"]), options["padding"]
    for values in (size, strides):
        require(
            len(values) == 5 and values[::4] == (1, 1),
            f"the window has {list(values)}, wanted [1, D, H, W, 1]",
        )
    return _pooled(operation, _POOLS_3D[operation.name], padding, size[1:4], strides[1:4])


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(operation: Operation) -> Tensor:
    source, sizes = operation.stored(0), operation.sizes(1, 2)
    require(source.rank == 4, f"the input has shape {list(source.shape)}, wanted rank 4")
    corners, centres = operation.option("align_corners"), operation.option("half_pixel_centers")
    if corners and centres:
        raise UnsupportedModelError("a resize with both aligned corners and half-pixel centres")
    if operation.name == "RESIZE_BILINEAR":
        coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
        op = Resize((1, 2), sizes, "linear", coordinates)
    elif corners:
        op = Resize((1, 2), sizes, "nearest", "align_corners", "round_prefer_ceil")
    else:
        op = Resize((1, 2), sizes, "nearest", "tf_half_pixel_for_nn" if centres else "asymmetric", "floor")
    return operation.graph.add(op, source)


@converts("L2_NORMALIZATION")
def _l2_normalization(operation: Operation) -> Tensor:
    source = operation.real(0)
    return operation.activated(lp_norm(operation.graph, source, (source.rank - 1,), epsilon=1e-6))


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(operation: Operation) -> Tensor:
    source, radius = operation.real(0), operation.option("radius")
    op = LocalResponseNorm(source.rank - 1, radius, radius, *map(operation.option, ("bias", "alpha", "beta")))
    return operation.graph.add(op, source)


@converts("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def _move_blocks(operation: Operation) -> Tensor:
    move = spatial.space_to_depth if operation.name == "SPACE_TO_DEPTH" else spatial.depth_to_space
    return move(operation.graph, operation.stored(0), operation.option("block_size"))


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(operation: Operation) -> Tensor:
    blocks = operation.integers(1)
    padding = operation.pairs(2, len(blocks))
    return spatial.space_to_batch(operation.graph, operation.stored(0), blocks, padding, operation.zero())


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(operation: Operation) -> Tensor:
    blocks = operation.integers(1)
    return spatial.batch_to_space(
        operation.graph, operation.stored(0), blocks, operation.pairs(2, len(blocks))
    )

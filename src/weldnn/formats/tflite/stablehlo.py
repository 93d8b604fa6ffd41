"""StableHLO's gather, scatter, pad and windowed reduction. Converters keep those that no builtin matches."""

from __future__ import annotations

from collections.abc import Sequence

from weldnn.errors import UnsupportedModelError
from weldnn.expr import BOOL, element_count
from weldnn.expr.arithmetic import neutral
from weldnn.formats.tflite.operation import Operation, converts
from weldnn.graph import Graph, Shape, Tensor, replaced, require, same_shape
from weldnn.ops.elementwise import Elementwise, apply, as_type
from weldnn.ops.movement import Pad, drop_axes, insert_axis, reshape, slice_axis, transpose
from weldnn.ops.pooling import Pool
from weldnn.ops.slices import GatherSlices, ScatterSlices
from weldnn.ops.window import Window

# The functions that may combine two values, each with the name of its reduction.
_REDUCTIONS = {
    "add": "sum",
    "multiply": "product",
    "maximum": "maximum",
    "minimum": "minimum",
    "or": "maximum",
    "and": "minimum",
}


def _combiner(operation: Operation, option: str) -> str | None:
    """The elementwise function that a subgraph applies to its two inputs. None if it gives the second."""
    graph, dtype = Graph(), operation.stored(0).dtype
    old, new = (graph.input(name, (), dtype) for name in ("old", "new"))
    match operation.scope.nested(operation.option(option), graph).call([old, new]):
        case [result] if result is new:
            return None
        case [Tensor(op=Elementwise(function), producer=node)] if node and set(node.inputs) == {old, new}:
            if function in _REDUCTIONS and (dtype is BOOL or function not in ("and", "or")):
                return function
    raise UnsupportedModelError(f"{operation.name} by other than a sum, product, minimum or maximum")


def _other_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    others = tuple(axis for axis in range(rank) if axis not in axes)
    require(len(others) + len(axes) == rank, f"the axes are {list(axes)}, wanted distinct ones below {rank}")
    return others


def _inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(permutation.index, range(len(permutation))))


def _index_rows(operation: Operation) -> tuple[Tensor, Shape]:
    """The indices as a matrix with a row for each slice, and the shape of the batch that those rows form."""
    graph, indices, axis = operation.graph, operation.stored(1), operation.option("index_vector_dim")
    if axis == indices.rank:
        indices = insert_axis(graph, indices, axis)
    indices = transpose(graph, indices, (*_other_axes([axis], indices.rank), axis))
    batch = indices.shape[:-1]
    return reshape(graph, indices, (element_count(batch), indices.shape[-1])), batch


@converts("STABLEHLO_GATHER")
def _gather(operation: Operation) -> Tensor:
    graph, (starts, batch) = operation.graph, _index_rows(operation)
    shape, offset_axes = operation.option_integers("slice_sizes"), operation.option_integers("offset_dims")
    op = GatherSlices(operation.option_integers("start_index_map"), shape)
    kept = _other_axes(operation.option_integers("collapsed_slice_dims"), len(shape))
    slices = graph.add(op, operation.stored(0), starts)
    slices = reshape(graph, slices, (*batch, *(shape[axis] for axis in kept)))
    return transpose(graph, slices, _inverse((*_other_axes(offset_axes, slices.rank), *offset_axes)))


@converts("STABLEHLO_SCATTER")
def _scatter(operation: Operation) -> Tensor:
    graph, source, updates = operation.graph, operation.stored(0), operation.stored(2)
    (starts, batch), window_axes = _index_rows(operation), operation.option_integers("update_window_dims")
    kept = _other_axes(operation.option_integers("inserted_window_dims"), source.rank)
    updates = transpose(graph, updates, (*_other_axes(window_axes, updates.rank), *window_axes))
    message = f"the updates have shape {list(updates.shape)}, wanted {list(batch)} and {len(kept)} more axes"
    require(len(window_axes) == len(kept), message)
    same_shape(updates.shape[: updates.rank - len(kept)], batch, message)
    sizes = dict(zip(kept, updates.shape[len(batch) :]))
    updates = reshape(graph, updates, (starts.shape[0], *(sizes.get(axis, 1) for axis in range(source.rank))))
    axes = operation.option_integers("scatter_dims_to_operand_dims")
    op = ScatterSlices(axes, _combiner(operation, "update_computation_subgraph_index"))
    return graph.add(op, source, starts, updates)


def _dilated(graph: Graph, source: Tensor, dilations: Sequence[int], fill: Tensor) -> Tensor:
    """`source` with its elements `dilations` apart, and `fill` between them."""
    valid = len(dilations) == source.rank and all(0 < dilation < 2**31 for dilation in dilations)
    require(valid, f"the dilations are {list(dilations)}, wanted {source.rank} positive ones")
    for axis, (size, dilation) in enumerate(zip(source.shape, dilations)):
        if dilation > 1 and size != 0:
            widths = tuple((0, dilation - 1 if at == axis + 1 else 0) for at in range(source.rank + 1))
            spread = graph.add(Pad(widths), insert_axis(graph, source, axis + 1), fill)
            spread = reshape(graph, spread, replaced(source.shape, axis, size * dilation))
            source = slice_axis(graph, spread, axis, 0, (size - 1) * dilation + 1)
    return source


@converts("DILATE")
def _dilate(operation: Operation) -> Tensor:
    return _dilated(operation.graph, operation.stored(0), operation.integers(1), operation.stored(2))


@converts("STABLEHLO_PAD")
def _pad(operation: Operation) -> Tensor:
    graph, fill = operation.graph, operation.stored(1)
    dilations = [gap + 1 for gap in operation.option_integers("interior_padding")]
    widths = tuple(zip(*map(operation.option_integers, ("edge_padding_low", "edge_padding_high"))))
    return graph.add(Pad(widths), _dilated(graph, operation.stored(0), dilations, fill), fill)


@converts("STABLEHLO_REDUCE_WINDOW")
def _reduce_window(operation: Operation) -> Tensor:
    """The initial value starts each reduction, and also fills the padding and the gaps of a dilated input."""
    graph, source = operation.graph, operation.stored(0)
    initial, function = reshape(graph, operation.stored(1), ()), _combiner(operation, "body_subgraph_index")
    if function is None:
        raise UnsupportedModelError(f"{operation.name} that keeps the last value")
    size, strides, dilations, base_dilations = (
        operation.option_integers(field) or (1,) * source.rank
        for field in ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    )
    widths = operation.option_integers("padding") or (0, 0) * source.rank
    window, kind = (
        Window(size, strides, dilations, tuple(zip(widths[::2], widths[1::2]))),
        _REDUCTIONS[function],
    )
    is_neutral = initial.value is not None and initial.value.item() == neutral(kind, source.dtype).low
    source = _dilated(graph, source, base_dilations, initial)
    if not is_neutral or min(widths, default=0) < 0:
        source = graph.add(Pad(window.padding), source, initial)
        window = Window.valid(size, strides, dilations)
    result = as_type(graph, _pooled(graph, kind, window, source), source.dtype)
    return result if is_neutral else apply(graph, function, result, initial)


def _pooled(graph: Graph, kind: str, window: Window, source: Tensor) -> Tensor:
    """A pool by a window that has an entry for every axis.

    Axes that it leaves as they are become the batch and the channels, as in any other pool. So the transposes
    around a channels-first one cancel those of the convolutions beside it.
    """
    require(len(window.size) == source.rank, f"the window has {len(window.size)} axes, wanted {source.rank}")
    entries = list(zip(window.size, window.strides, window.dilations, window.padding))
    untouched = [axis for axis, entry in enumerate(entries) if entry == (1, 1, 1, (0, 0))]
    batch = [0] if 0 in untouched and source.rank > 1 else []
    # The channels are the last axis if it is untouched, or else the first such axis after the batch.
    channels = untouched[-1:] if source.rank - 1 in untouched else untouched[len(batch) :][:1]
    spatial = _other_axes(batch + channels, source.rank)
    if not spatial:
        return source
    order = (*batch, *spatial, *channels)
    image = transpose(graph, source, order)
    added = [axis for axis, found in ((0, batch), (len(spatial) + 1, channels)) if not found]
    for axis in added:
        image = insert_axis(graph, image, axis)
    pooled = graph.add(Pool(kind, Window(*zip(*(entries[axis] for axis in spatial)))), image)
    return transpose(graph, drop_axes(graph, pooled, added), _inverse(order))

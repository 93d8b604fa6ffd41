"""The builder's layers that move elements. A quantised input keeps its quantisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from weldnn.builder import arguments
from weldnn.builder.arguments import PerAxis, Widths, refuse
from weldnn.builder.core import NetworkBase, Size, layer
from weldnn.builder.values import Data, Quantization, Value
from weldnn.expr import INT64, as_dim, element_count, equal
from weldnn.graph import ceil_divide, require, same_shape, same_size
from weldnn.ops import indexing, movement
from weldnn.ops.selection import TopK


class MovementLayers(NetworkBase):
    @layer
    def reshape(self, x: Data, shape: Sequence[Size]) -> Value:
        """The same elements in another shape. One size may be -1, and a free size goes by its name."""
        x = self._value("x", x)
        return self._kept(movement.reshape(self._graph, self._real(x), self._sizes("shape", shape)), [x])

    @layer
    def flatten(self, x: Data, axis: int = 1) -> Value:
        """Merge the axes from `axis` on into one."""
        x = self._value("x", x)
        axis = arguments.axis(axis, x.tensor.rank)
        shape = (*x.shape[:axis], element_count(x.shape[axis:]))
        return self._kept(movement.reshape(self._graph, self._real(x), shape), [x])

    @layer
    def unflatten(self, x: Data, sizes: Sequence[Size], axis: int = -1) -> Value:
        """Split one axis into several, of these sizes. One of them may be -1."""
        x = self._value("x", x)
        axis = arguments.axis(axis, x.tensor.rank)
        shape = (*x.shape[:axis], *self._sizes("sizes", sizes), *x.shape[axis + 1 :])
        return self._kept(movement.reshape(self._graph, self._real(x), shape), [x])

    @layer
    def expand_dims(self, x: Data, axis: int) -> Value:
        """Add an axis of size 1."""
        x = self._value("x", x)
        axis = arguments.axis(axis, x.tensor.rank + 1)
        return self._kept(movement.insert_axis(self._graph, self._real(x), axis), [x])

    @layer
    def squeeze(self, x: Data, axes: PerAxis) -> Value:
        """Remove axes of size 1."""
        x = self._value("x", x)
        chosen = arguments.axes(axes, x.tensor.rank)
        for axis in chosen:
            same_size(x.shape[axis], 1, f"axis {axis} has size {x.shape[axis]}, wanted 1")
        return self._kept(movement.drop_axes(self._graph, self._real(x), chosen), [x])

    @layer
    def transpose(self, x: Data, order: Sequence[int]) -> Value:
        """Axis i of the result is axis `order[i]` of x, as in NumPy."""
        x = self._value("x", x)
        axes = _permutation("order", order, x)
        return self._kept(movement.transpose(self._graph, self._real(x), axes), [x])

    @layer
    def permute(self, x: Data, destinations: Sequence[int]) -> Value:
        """Axis i of x becomes axis `destinations[i]`, as in Arm NN: the inverse of `transpose`."""
        x = self._value("x", x)
        order = tuple(map(_permutation("destinations", destinations, x).index, range(x.tensor.rank)))
        return self._kept(movement.transpose(self._graph, self._real(x), order), [x])

    @layer
    def slice(self, x: Data, start: Sequence[Size], size: Sequence[Size], step: PerAxis = 1) -> Value:
        """On each axis, `size` elements from `start`, `step` apart. A size of -1 reaches to the end."""
        x = self._value("x", x)
        rank = x.tensor.rank
        starts, steps = self._sizes("start", start, rank), arguments.per_axis("step", step, rank)
        shape = tuple(
            ceil_divide(length - first, stride) if count == -1 else count
            for count, length, first, stride in zip(self._sizes("size", size, rank), x.shape, starts, steps)
        )
        return self._kept(self._add(movement.Slice(starts, shape, steps), x), [x])

    @layer
    def crop(self, x: Data, widths: Widths) -> Value:
        """Cut (before, after) elements from each axis."""
        x = self._value("x", x)
        cuts = arguments.widths("widths", widths, x.tensor.rank)
        for size, (before, after) in zip(x.shape, cuts):
            message = f"widths is {list(cuts)}, wanted at most the shape {list(x.shape)}"
            require(size >= before + after, message)
        shape = tuple(size - before - after for size, (before, after) in zip(x.shape, cuts))
        op = movement.Slice(tuple(before for before, _ in cuts), shape, (1,) * len(cuts))
        return self._kept(self._add(op, x), [x])

    @layer
    def reverse(self, x: Data, axes: PerAxis) -> Value:
        """Reverse the order of the elements on `axes`."""
        x = self._value("x", x)
        real = self._real(x)
        for axis in arguments.axes(axes, x.tensor.rank):
            real = movement.reverse_axis(self._graph, real, axis)
        return self._kept(real, [x])

    @layer
    def pad(
        self,
        x: Data,
        widths: Widths,
        mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant",
        value: float = 0,
    ) -> Value:
        """Pad each axis by (before, after), as NumPy does. `value` is real, even for quantised x."""
        x = self._value("x", x)
        op = movement.Pad(arguments.widths("widths", widths, x.tensor.rank), mode)
        filling = [self._real(self._value("value", value, x))] if mode == "constant" else []
        return self._kept(self._graph.add(op, self._real(x), *filling), [x])

    @layer
    def broadcast_to(self, x: Data, shape: Sequence[Size]) -> Value:
        """Repeat x along new axes and those of size 1, to fill `shape`."""
        x, sizes = self._value("x", x), self._sizes("shape", shape)
        real = self._add(movement.Broadcast(sizes), x)
        message = f"x has shape {list(x.shape)}, wanted one that broadcasts to {list(sizes)}"
        require(real.shape == sizes, message)
        return self._kept(real, [x])

    @layer
    def tile(self, x: Data, repeats: Sequence[int]) -> Value:
        """Repeat the whole of x, `repeats[i]` times along axis i."""
        x = self._value("x", x)
        op = movement.Tile(arguments.per_axis("repeats", repeats, x.tensor.rank, 0))
        return self._kept(self._add(op, x), [x])

    @layer
    def concat(self, parts: Sequence[Data], axis: int, *, quantization: Quantization | None = None) -> Value:
        """Join along an axis. Parts whose quantisations differ need that of the result."""
        values = self._parts(parts)
        op = movement.Concat(arguments.axis(axis, values[0].tensor.rank))
        return self._kept(self._add(op, *values), values, quantization)

    @layer
    def stack(
        self, parts: Sequence[Data], axis: int = 0, *, quantization: Quantization | None = None
    ) -> Value:
        """Join equal shapes along a new axis. Parts whose quantisations differ need that of the result."""
        values = self._parts(parts)
        for value in values:
            message = f"a part has shape {list(value.shape)}, wanted {list(values[0].shape)} like the first"
            same_shape(value.shape, values[0].shape, message)
        real = movement.stack(self._graph, list(map(self._real, values)), arguments.integer("axis", axis))
        return self._kept(real, values, quantization)

    @layer
    def split(self, x: Data, sizes: int | Sequence[Size], axis: int) -> list[Value]:
        """Cut along an axis: into parts of these sizes, or into this many equal parts."""
        x = self._value("x", x)
        axis = arguments.axis(axis, x.tensor.rank)
        if not arguments.is_sequence(sizes):
            count, length = arguments.integer("sizes", sizes, 1), x.shape[axis]
            message = f"sizes is {count}, wanted a divisor of the axis's size {length}"
            require(equal(length % count, 0), message)
            sizes = [as_dim(length // count)] * count
        parts = movement.split(self._graph, self._real(x), axis, self._sizes("sizes", sizes))
        return [self._kept(part, [x]) for part in parts]

    @layer
    def unstack(self, x: Data, axis: int = 0) -> list[Value]:
        """One value for each position on `axis`, without that axis."""
        x = self._value("x", x)
        parts = movement.unstack(self._graph, self._real(x), arguments.integer("axis", axis))
        return [self._kept(part, [x]) for part in parts]

    @layer
    def gather(self, x: Data, indices: Data, axis: int = 0) -> Value:
        """NumPy's `take`: the axes of `indices` replace `axis`. An index out of range fails the run."""
        x, positions = self._value("x", x), self._value("indices", indices).tensor
        axis = arguments.integer("axis", axis)
        return self._kept(indexing.gather(self._graph, self._real(x), positions, axis, from_end=True), [x])

    @layer
    def gather_nd(self, x: Data, indices: Data) -> Value:
        """For each row of `indices`, the part of x at that position on its leading axes."""
        x, positions = self._value("x", x), self._value("indices", indices).tensor
        return self._kept(self._graph.add(indexing.GatherND(from_end=True), self._real(x), positions), [x])

    @layer
    def scatter_nd(self, x: Data, indices: Data, updates: Data) -> Value:
        """x, with `updates` written where `gather_nd` would read. Of equal positions the last wins."""
        x, updates = self._values(x=x, updates=updates)
        op, positions = indexing.ScatterND(from_end=True), self._value("indices", indices).tensor
        return self._kept(self._graph.add(op, self._real(x), positions, self._real(updates)), [x])

    @layer
    def one_hot(self, indices: Data, depth: int, axis: int = -1) -> Value:
        """A new float32 axis of size `depth`, with 1 at each index and 0 elsewhere."""
        on, off = self._value("on", 1.0).tensor, self._value("off", 0.0).tensor
        depth, axis = arguments.integer("depth", depth, 1), arguments.integer("axis", axis)
        positions = self._value("indices", indices).tensor
        return self._wrap(indexing.one_hot(self._graph, positions, depth, on, off, axis))

    @layer
    def top_k(self, x: Data, count: int, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
        """The `count` largest or smallest values on `axis`, sorted, and their int64 positions."""
        x = self._value("x", x)
        op = TopK(arguments.axis(axis, x.tensor.rank), bool(largest))
        limit = self._graph.constant([arguments.integer("count", count, 0)], INT64)
        values, positions = self._graph.add_all(op, self._real(x), limit)
        return self._kept(values, [x]), self._wrap(positions)

    def _parts(self, parts: Sequence[Data]) -> list[Value]:
        if not arguments.sequence("parts", parts):
            refuse("parts", parts, "at least one")
        return self._values(**{f"part {number}": part for number, part in enumerate(parts)})


def _permutation(name: str, order: Sequence[int], x: Value) -> tuple[int, ...]:
    rank = x.tensor.rank
    axes = tuple(arguments.axis(axis, rank) for axis in arguments.sequence(name, order, rank))
    if len(set(axes)) < rank:
        refuse(name, order, f"each of {rank} axes once")
    return axes

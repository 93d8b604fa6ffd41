"""Any chain of reshapes and transposes, held as a description until a node needs the tensor.

For x[N, H, W, C], flatten(to_nchw(x)) has the parts (N, H, W, C) and the axes ((0,), (3, 1, 2)).
"""

from __future__ import annotations

from dataclasses import dataclass, field

from weldnn.expr import Dim, as_dim, element_count
from weldnn.graph import Graph, Shape, Tensor
from weldnn.ops.movement import reshape, transpose

Order = tuple[int, ...]


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _quotient(size: Dim, divisor: Dim) -> Dim | None:
    quotient = as_dim(size // divisor)
    return quotient if as_dim(quotient * divisor) == size else None


@dataclass(frozen=True)
class Rearrangement:
    """`base`, read as having the shape `parts`. Each axis runs over some parts, outermost first."""

    base: Tensor
    parts: Shape
    axes: tuple[Order, ...]
    origins: tuple[str, ...] = field(default=(), compare=False)

    @staticmethod
    def of(base: Tensor, shape: Shape | None = None) -> Rearrangement:
        shape = base.shape if shape is None else shape
        return Rearrangement(base, shape, tuple((axis,) for axis in range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(element_count(tuple(self.parts[part] for part in axis)) for axis in self.axes)

    @property
    def sequence(self) -> list[int]:
        """The parts in the order that the view has them, without those of size 1."""
        return [part for axis in self.axes for part in axis if self.parts[part] != 1]

    @property
    def moves_data(self) -> bool:
        sequence = self.sequence
        return sequence != sorted(sequence)

    @property
    def layout(self) -> Order:
        """The view's axes in the order that they lie in memory. One without parts follows its neighbour."""
        places = [-1]
        for axis in self.axes:
            places.append(max(axis, default=places[-1]))
        return tuple(sorted(range(len(self.axes)), key=lambda axis: places[axis + 1]))

    def transposed(self, order: Order) -> Rearrangement:
        """With more axes in `order` than the view has, it first gains leading ones, as in broadcasting."""
        axes = ((),) * (len(order) - len(self.axes)) + self.axes
        return Rearrangement(self.base, self.parts, tuple(axes[axis] for axis in order), self.origins)

    def merged_axes(self) -> tuple[Shape, Order]:
        """The simplest transpose that does this: parts that stay next to each other merge into one run."""
        places = {part: place for place, part in enumerate(sorted(self.sequence))}
        runs: list[list[int]] = []
        for part in self.sequence:
            if runs and places[runs[-1][-1]] + 1 == places[part]:
                runs[-1].append(part)
            else:
                runs.append([part])
        stored = sorted(runs)
        sizes = tuple(element_count(tuple(self.parts[part] for part in run)) for run in stored)
        return sizes, tuple(map(stored.index, runs))

    def reshaped(self, shape: Shape) -> Rearrangement | None:
        """This, followed by a reshape. None if the parts cannot be split to fit the new axes."""
        if not self.moves_data:
            return Rearrangement.of(self.base, shape)
        sizes, order = self.merged_axes()
        # A piece is named by its run and its place in that run, so that sorting gives the order in memory.
        pending = [((run, 0), sizes[run]) for run in reversed(order)]
        pieces: dict[tuple[int, int], Dim] = {}
        axes: list[list[tuple[int, int]]] = []
        for missing in shape:
            axes.append([])
            while missing != 1:
                if not pending:
                    return None
                name, size = pending.pop()
                if (rest := _quotient(missing, size)) is not None:
                    pieces[name], missing = size, rest
                elif (rest := _quotient(size, missing)) is not None:
                    pending.append(((name[0], name[1] + 1), rest))
                    pieces[name], missing = missing, 1
                else:
                    return None
                axes[-1].append(name)
        names = sorted(pieces)
        parts = tuple(pieces[name] for name in names)
        numbered = tuple(tuple(map(names.index, axis)) for axis in axes)
        return None if pending else Rearrangement(self.base, parts, numbered)

    def rearranged(self, graph: Graph) -> Tensor:
        """A tensor with the view's elements in the view's order, but perhaps another shape.

        The transpose has the axes of the view or those of the base if it can, which saves a reshape.
        """
        if not self.moves_data:
            return self.base
        if all(sum(self.parts[part] != 1 for part in axis) <= 1 for axis in self.axes):
            order = self.layout
            stored = self.transposed(order)
            if not stored.moves_data:
                return transpose(graph, reshape(graph, self.base, stored.shape), inverse(order))
        wide = [axis for axis, size in enumerate(self.base.shape) if size != 1]
        if [self.base.shape[axis] for axis in wide] == [size for size in self.parts if size != 1]:
            moved = dict(zip(wide, (wide[sorted(self.sequence).index(part)] for part in self.sequence)))
            return transpose(graph, self.base, tuple(moved.get(axis, axis) for axis in range(self.base.rank)))
        sizes, order = self.merged_axes()
        return transpose(graph, reshape(graph, self.base, sizes), order)

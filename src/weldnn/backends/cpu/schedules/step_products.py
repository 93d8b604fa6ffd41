"""A matmul within a step of a procedure, such as a recurrent layer's, in register tiles.

The generic schedule would load a vector of weights for each product. Here several rows of the batch share it:

    for each panel of columns:                      # threads share these
        for each register tile of rows:
            accumulate over the depth, then compute the rest of the step's value and store it
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from weldnn.backends.cpu.axes import extent_of
from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.isa.microkernel import Activations, Weights
from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.panels import choose_tile
from weldnn.backends.cpu.schedules.tiles import Pixels, for_channels, for_pixels, write_results
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import FLOAT32, Dim, Expr, constant, element_count, substitute, transform, walk
from weldnn.graph import unflatten
from weldnn.plan.groups import Nest, Store

# As the generic schedule counts them: a multiply-add is two instructions.
_INSTRUCTIONS_PER_PRODUCT = 2


class StepProduct(NamedTuple):
    """`total` is the sum in the nest's value, of the loads `left` times `right`."""

    nest: Nest
    total: Expr
    left: Expr
    right: Expr
    isa: InstructionSet

    @property
    def shared_trips(self) -> Dim:
        return element_count(tuple(map(extent_of, self.nest.axes[:-2])))

    @property
    def cycles(self) -> Dim:
        products = element_count(tuple(map(extent_of, (*self.nest.axes, self.total.args[1]))))
        return products * _INSTRUCTIONS_PER_PRODUCT // self.isa.lanes

    def emit(self, writer: KernelWriter, span: Span | None = None) -> None:
        *outer, row, column = self.nest.axes
        depth, kernel, lanes = self.total.args[1], self.isa.float_kernel, self.isa.lanes
        tile = choose_tile(kernel, extent_of(row), extent_of(column), extent_of(depth))
        start, stop = span or (0, self.shared_trips)

        def emit_tile(place: dict[Expr, Expr], first: Expr, counts: list[Dim], pixels: Pixels) -> None:
            def offset(load: Expr, at: Expr) -> Expr:
                return substitute(load.args[0], place | {row: at, column: first, depth: constant(0)})

            def stores_at(at: Expr, columns: Expr, result: Expr) -> list[Store]:
                (buffer, where, value), where_now = self.nest.stores[0], place | {row: at, column: columns}
                value = transform(value, lambda node: result if node is self.total else node)
                return [Store(buffer, substitute(where, where_now), substitute(value, where_now))]

            starts = [offset(self.left, at) for at in pixels.positions]
            activations = Activations(self.left.data, lambda: starts, (), extent_of(depth))
            weights = Weights(
                self.right.data, offset(self.right, pixels.start), lanes, int(_stride(self.right, depth))
            )
            zeros = [[writer(constant(0, FLOAT32))] * len(counts)] * pixels.count
            sums = [
                list(map(writer.bind, each)) for each in kernel.multiply(writer, zeros, activations, weights)
            ]
            write_results(writer, pixels, first, counts, sums, stores_at)

        with writer.loop(stop, start) as trip:
            place = dict(zip(outer, unflatten(trip, tuple(map(extent_of, outer)))))

            def emit_panel(_: Expr, first: Expr, counts: list[Dim]) -> None:
                for_pixels(
                    writer, extent_of(row), tile.pixels, functools.partial(emit_tile, place, first, counts)
                )

            for_channels(writer, extent_of(column), tile.vectors, emit_panel)


def _stride(load: Expr, axis: Expr) -> Expr:
    return substitute(load.args[0], {axis: axis + 1}) - load.args[0]


def step_product(nest: Nest, isa: InstructionSet) -> StepProduct | None:
    """None unless the nest's last two axes are the rows and the whole vectors of columns of one product."""
    totals = [node for node in walk(*(store.value for store in nest.stores)) if node.op == "reduce"]
    if len(nest.stores) != 1 or len(totals) != 1 or len(nest.axes) < 2:
        return None
    (total,), (row, column) = totals, nest.axes[-2:]
    term, *depths = total.args
    if total.data != "sum" or total.dtype is not FLOAT32 or term.op != "multiply" or len(depths) != 1:
        return None
    if any(each.is_constant for each in (*nest.axes, *depths)) or extent_of(column) % isa.lanes != 0:
        return None
    (left, right), (depth,) = term.args, depths
    if left.op != "load" or right.op != "load" or column in left.variables or row in right.variables:
        return None
    is_contiguous = _stride(left, depth) == 1 and _stride(right, column) == 1
    return (
        StepProduct(nest, total, left, right, isa)
        if is_contiguous and _stride(right, depth).is_constant
        else None
    )

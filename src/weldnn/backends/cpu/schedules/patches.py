"""A dense convolution whose weights are given at run time, as one matmul for each group ("im2col").

Its loops are those of `BlockedMatmul`. A row is the patch of input under one window, and is copied only for
the block that needs it.
"""

from __future__ import annotations

from weldnn.backends.cpu.schedules.generic import emit_nest
from weldnn.backends.cpu.schedules.matmul import BlockedMatmul
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, guard, positions
from weldnn.graph import Index, Node, Shape, flatten, unflatten
from weldnn.ops.convolution import Convolution, is_depthwise
from weldnn.plan.groups import Nest, Store


def refusal(node: Node) -> str | None:
    if not isinstance(node.op, Convolution) or node.inputs[1].value is not None:
        return "it is no convolution with weights given at run time"
    if node.op.window.is_pointwise and node.op.groups == 1:
        return "it is a plain matmul"
    return "it is depthwise" if is_depthwise(node) else None


class PatchMatmul(BlockedMatmul):
    name = "patches"

    def _matrices(self) -> tuple[Shape, Shape, Dim, Dim]:
        layer, groups = self.layer, self.layer.convolution.groups
        return (groups,), layer.node.output.shape[:-1], layer.taps * layer.depth, layer.channels // groups

    def _in_place_input(self) -> None:
        return None

    def _emit_staging(self, writer: KernelWriter, batch: Index, top: Expr, rows: Expr) -> None:
        layer, (group,) = self.layer, batch
        with writer.loop(rows) as row:
            image, *position = map(writer.opaque, unflatten(top + row, self.row_shape))
            *tap, inner = axes = positions(layer.weights.shape[1:])
            pixel, inside = layer.convolution.source_pixel(position, tap, layer.source.shape[1:-1])
            value = layer.group.accessors.read(layer.source, (image, *pixel, group * layer.depth + inner))
            place = row * self.pitch + flatten(axes, layer.weights.shape[1:])
            emit_nest(
                writer,
                Nest(axes, [Store(self.staged, place, guard(inside, layer.convert(value), layer.padding))]),
            )

    def _output_channel(self, batch: Index, column: Expr) -> Expr:
        return batch[0] * self.columns + column

    def _stores(self, batch: Index, row: Expr, channels: Expr, value: Expr) -> list[Store]:
        return super()._stores((), row, self._output_channel(batch, channels), value)

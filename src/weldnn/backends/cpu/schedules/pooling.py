"""A pool as the last stage of a row pipeline, so that the large image before it never leaves the cache.

for each row of the output:
    the generic schedule's loops over its pixels and channels, reading from the line buffer
"""

from __future__ import annotations

from weldnn.backends.cpu.isa import InstructionSet
from weldnn.backends.cpu.schedules import costs
from weldnn.backends.cpu.schedules.base import ScheduledKernel, Span
from weldnn.backends.cpu.schedules.generic import emit_nest, generic_kernel
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines, PlainLines
from weldnn.backends.cpu.schedules.stages import Stage, WeightReuse
from weldnn.backends.cpu.workload import Workload
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Expr, constant, positions, variable
from weldnn.graph import Node, ceil_divide, typical
from weldnn.ops.convolution import Convolution
from weldnn.ops.pooling import Pool
from weldnn.ops.window import Window
from weldnn.plan.groups import Group, Nest

# A larger window would need too many lines.
_MOST_ROWS = 5


def refusal(node: Node) -> str | None:
    if not isinstance(node.op, Pool) or len(node.op.window.size) != 2 or 0 in node.output.shape:
        return "it is not a 2-D pool"
    return "its window is too high" if node.op.window.spans[0] > _MOST_ROWS else None


class PoolLayer(Layer):
    """A pool, with as much of a layer as a pipeline looks at. Its lines hold the input as it is."""

    def __init__(self, group: Group, isa: InstructionSet) -> None:
        self.group, self.isa, self.node = group, isa, group.anchor
        self.source, self.channels = self.node.inputs[0], self.node.output.shape[-1]
        self.dot = isa.float_kernel.dot._replace(activation=self.source.dtype)

    @property
    def convolution(self) -> Convolution:
        assert isinstance(self.node.op, Pool)
        return Convolution(self.node.op.covering, int(self.channels))

    def convert(self, value: Expr) -> Expr:
        return value

    @property
    def padding(self) -> Expr:
        return constant(0, self.source.dtype)

    @property
    def pixel_cycles(self) -> int:
        """One for each vector that the window reads."""
        height, width = self.convolution.window.size
        return height * width * int(ceil_divide(self.channels * self.source.dtype.size, 4 * self.isa.lanes))


class LonePool:
    """The candidate that a pipeline with the pool has to beat."""

    def __init__(self, layer: PoolLayer) -> None:
        self._layer, (batches, height, width, _) = layer, layer.node.output.shape
        memory = costs.traffic(layer.isa, costs.tensor_bytes([layer.source, *layer.group.outputs]))
        self.workload = Workload(batches * height, 1, batches * height * width * layer.pixel_cycles + memory)

    def kernel(self) -> ScheduledKernel:
        return generic_kernel(self._layer.group, self._layer.isa)


class PoolStage(Stage):
    name, is_channelwise, weight_bytes = "pool", False, 0

    def __init__(self, layer: PoolLayer) -> None:
        super().__init__(layer)
        self.row_cycles = layer.pixel_cycles * typical(self.width)

    def make_lines(self, rows: int, vectors: int) -> Lines:
        """They have no padding, since a pool tests its borders itself."""
        return PlainLines(self.layer, Window.valid(self.window.size, (1, 1), (1, 1)), rows, self.channels)

    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        raise AssertionError("a pool is never a first stage")

    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: WeightReuse) -> None:
        with writer.loop(rows[1], rows[0], counter=variable(self.height)) as y:
            axes = positions((self.width, self.channels))
            emit_nest(writer, Nest(axes, self.group.stores((batch, y, *axes))))

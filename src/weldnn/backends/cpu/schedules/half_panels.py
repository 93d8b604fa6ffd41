"""Float weights that stay 16 bits wide in memory, which halves the time of a matmul that memory bounds.

On most cores, widening a vector takes the place of a multiplication. So many rows share that work:

    for each panel:
        if the block has few rows: each tile widens the weights as it loads them
        otherwise: the first tile also keeps them in this thread's memory, and the others read those
"""

from __future__ import annotations

import functools
import itertools

from weldnn.backends.cpu.constants import Packed
from weldnn.backends.cpu.isa.microkernel import Accumulators, Activations, Microkernel, Weights
from weldnn.backends.cpu.schedules.costs import FEW_ROWS
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.panels import Panels, packed_weights
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.codegen.base import Value
from weldnn.expr import FLOAT32, Dim, DType, Expr, as_expr, cast
from weldnn.plan.memory import Buffer, Role


class _Storing(Microkernel):
    """With stores between unrolled steps, LLVM runs out of x86's 16 registers and spills an accumulator."""

    def _unrolling(self, steps: Dim) -> int:
        return 1


class HalfPanels(Panels):
    def __init__(self, layer: Layer, rows: Dim, dtype: DType) -> None:
        super().__init__(layer, (), int(layer.depth), rows)
        self.dtype, self._may_be_many = dtype, not isinstance(rows, int)
        self._widened = Buffer(FLOAT32, self.tile.vectors * self.vector_size, Role.SCRATCH)

    @functools.cached_property
    def weights(self) -> Packed:
        kernel = Microkernel(self.layer.isa, self.layer.dot._replace(weight=self.dtype))
        return packed_weights(self.layer, segments=1, kernel=kernel)

    def _accumulate(
        self,
        writer: KernelWriter,
        initial: Accumulators,
        activations: Activations,
        weights: Weights,
        tile: Expr,
        tiles: Dim,
    ) -> Accumulators:
        lanes, vectors = writer.isa.lanes, len(initial[0])

        def widen(step: Expr, vector: int) -> Value:
            offset = weights.start + step * lanes + vector * self.vector_size
            halves = writer.read(writer.address(self.weights, offset), self.dtype, lanes)
            return writer(cast(writer.bind(halves), FLOAT32))

        def kept(step: Expr, vector: int) -> Value:
            return writer.address(self._widened, (step * vectors + vector) * lanes)

        def widen_and_keep(step: Expr, vector: int) -> Value:
            writer.write(kept(step, vector), value := widen(step, vector))
            return value

        def read_kept(step: Expr, vector: int) -> Value:
            return writer.read(kept(step, vector), FLOAT32, lanes)

        kernel = self.layer.microkernel
        # The rows that fill no tile come last, or are all that there is.
        if not self._may_be_many or len(initial) < self.tile.pixels:
            return kernel.multiply(writer, initial, activations, weights._replace(read=widen))
        storing = kernel if kernel.isa.registers >= 32 else _Storing(kernel.isa, kernel.dot)
        is_many = as_expr(tiles) * self.tile.pixels > FEW_ROWS
        results = [[writer.local(FLOAT32, lanes) for _ in row] for row in initial]
        for is_taken, own_kernel, read in (
            (~is_many, kernel, widen),
            (is_many & (tile < 1), storing, widen_and_keep),
            (is_many & (tile >= 1), kernel, read_kept),
        ):
            with writer.when(is_taken):
                sums = own_kernel.multiply(writer, initial, activations, weights._replace(read=read))
                for local, value in zip(itertools.chain(*results), itertools.chain(*sums)):
                    writer.put(local, value)
        return [list(map(writer.get, row)) for row in results]

"""What all stages of a row pipeline have in common."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from weldnn.backends.cpu.schedules.base import Span
from weldnn.backends.cpu.schedules.layer import Layer
from weldnn.backends.cpu.schedules.lines import Lines
from weldnn.backends.cpu.schedules.tiles import Pixels, write_results
from weldnn.backends.cpu.writer import KernelWriter
from weldnn.expr import Dim, Expr, placeholder, variable
from weldnn.plan.groups import Store


class WeightReuse(NamedTuple):
    """The output rows that use one panel of weights. Prefetching the next panel is spread over them.

    `usual_rows` is their count on one thread, or 0 for no prefetch, as the weights are still in the cache.
    """

    start: Expr
    stop: Expr
    usual_rows: int


class Stage(abc.ABC):
    """One convolution of a pipeline. It reads `lines` and writes `sink`, or a tensor where one is None."""

    name: str
    # Whether each output channel needs only the same channel of the input.
    is_channelwise: bool
    # How many vectors of channels it computes at a time, and how many pixels share a lane in its lines.
    vectors = 1
    interleave = 1
    # The cycles to compute one row of output, and to copy one row of input into the line buffer.
    row_cycles: float
    staging_cycles: float
    weight_bytes: int

    def __init__(self, layer: Layer) -> None:
        self.layer, self.group = layer, layer.group
        self.op = layer.convolution
        self.window = self.op.window
        _, self.height, self.width, channels = layer.node.output.shape
        self.channels = int(channels)
        self.lines: Lines | None = None
        self.sink: Lines | None = None

    @property
    def input_lines(self) -> Lines:
        """`lines`, for code that runs only when there are some."""
        assert self.lines is not None
        return self.lines

    @property
    def reads_in_place(self) -> bool:
        """Whether, as a first stage, it reads the input tensor itself and needs no line buffer."""
        return False

    @abc.abstractmethod
    def make_lines(self, rows: int, vectors: int) -> Lines:
        """Lines for this many rows. A channelwise stage gets `vectors` vectors of channels at a time."""

    @abc.abstractmethod
    def emit_staging(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span) -> None:
        """Copy rows of the input into the lines, through whatever work is fused before the anchor."""

    @abc.abstractmethod
    def emit(self, writer: KernelWriter, batch: Expr, rows: Span, vectors: Span, reuse: WeightReuse) -> None:
        """Compute rows of the output."""

    def prepare(self, writer: KernelWriter) -> None:
        """What a thread does once, before its first row."""
        if self.lines is not None:
            self.lines.write_padding(writer)

    def input_rows(self, rows: Dim) -> Dim:
        """How many rows of input so many rows of output need."""
        return (rows - 1) * self.window.strides[0] + self.window.spans[0]

    def input_row(self, y: Expr, tap: Dim) -> Expr:
        return y * self.window.strides[0] + tap * self.window.dilations[0] - self.window.padding[0][0]

    def line(self, y: Expr, tap: Dim) -> Expr:
        """The offset in the line buffer of the input row that output row `y` reads with this tap."""
        return self.input_lines.row(self.input_row(y, 0), tap * self.window.dilations[0])

    @contextlib.contextmanager
    def row_loop(self, writer: KernelWriter, batch: Expr, rows: Span) -> Iterator[Expr]:
        """A loop over rows that hoists what the tiles of a row share, as LLVM will not hoist a division."""
        with writer.loop(rows[1], rows[0]) as y:
            index = batch, y, variable(self.width), variable(self.channels)
            stores = self.group.stores(index, placeholder(self.layer.node.output.dtype))
            writer.hoist(part for store in stores for part in store[1:])
            if self.lines is not None:
                writer.hoist([self.line(y, variable(self.window.size[0]))])
            yield y

    def write(
        self,
        writer: KernelWriter,
        batch: Expr,
        y: Expr,
        pixels: Pixels,
        channel: Expr,
        counts: list[Dim],
        values: list[list[Expr]],
    ) -> None:
        def stores_at(x: Expr, channels: Expr, value: Expr) -> list[Store]:
            return self.group.stores((batch, y, x, channels), value)

        write_results(writer, pixels, channel, counts, values, stores_at, self.sink)

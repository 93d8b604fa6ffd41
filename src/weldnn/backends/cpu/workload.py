"""How threads share a kernel. The compiler compares schedules by this model, and the runtime splits by it.

A kernel computes any rectangle of a grid, whose rows are usually pixels and whose columns output channels. It
knows nothing of threads. For each thread count, the grid is cut into the parts that finish soonest.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from weldnn.expr import Dim
from weldnn.graph import typical

# A thread needs this many cycles of work to pay for handing it over and for moving data between cores.
CYCLES_FOR_A_THREAD = 6000
# Starting a kernel and waiting for its end, on one thread and on several.
_LAUNCH_CYCLES, _SHARED_LAUNCH_CYCLES = 60, 1200
# A module serves every thread count, so schedules are compared over a mix of them, with these weights.
_THREAD_MIX = {1: 0.4, 2: 0.35, 4: 0.2, 16: 0.05}


class Workload(NamedTuple):
    """A grid, and the cycles that computing it takes."""

    rows: Dim
    columns: Dim
    # What divides evenly among the parts.
    cycles: Dim
    # What a part pays for all the columns, however few its rows: fetching weights, and overlapping windows.
    row_cut_cycles: Dim = 0
    # What a part pays for all the rows, however few its columns: fetching and preparing the input.
    column_cut_cycles: Dim = 0

    @property
    def is_ever_shared(self) -> bool:
        is_small = isinstance(self.cycles, int) and self.cycles < 2 * CYCLES_FOR_A_THREAD
        return not is_small and (self.rows, self.columns) != (1, 1)

    def cost(self) -> float:
        """The cycles of all the cores together, idle ones included, at typical sizes and thread counts."""
        rows, columns, cycles, row_cut, column_cut = (max(typical(value), 1) for value in self)

        def cycles_on(threads: int) -> float:
            parts = min(max(cycles // CYCLES_FOR_A_THREAD, 1), threads)
            shares = (
                (math.ceil(rows / (parts // across)) / rows, math.ceil(columns / across) / columns)
                for across in range(1, min(parts, columns) + 1)
            )
            launch = _LAUNCH_CYCLES if parts == 1 else _SHARED_LAUNCH_CYCLES
            return launch + min(part_cycles(cycles, row_cut, column_cut, *pair) for pair in shares)

        return sum(weight * threads * cycles_on(threads) for threads, weight in _THREAD_MIX.items())


def part_cycles(cycles: Any, row_cut: Any, column_cut: Any, row_share: Any, column_share: Any) -> Any:
    """The time of a part with these shares of the grid. All are floats, or expressions of floats."""
    return (cycles * row_share + row_cut) * column_share + column_cut * row_share * (1.0 - column_share)

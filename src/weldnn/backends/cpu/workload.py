"""How threads share a kernel. The compiler compares schedules by this model, and the runtime splits by it.

A kernel computes any rectangle of a grid, whose rows are usually pixels and whose columns output channels. It
knows nothing of threads. For each thread count, the grid is cut into the parts that finish soonest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from weldnn.backends.cpu.tunings import Tuning
from weldnn.expr import Dim
from weldnn.graph import typical

# A kernel needs this many cycles of work to pay for handing some over, and for moving data between cores.
# Once it is shared, another thread pays with much less.
CYCLES_TO_SHARE, CYCLES_FOR_A_THREAD = 12000, 2500
# Starting a kernel on one thread, and returning from it.
_LAUNCH_CYCLES = 60


class Workload(NamedTuple):
    """A grid, and the cycles that computing it takes."""

    rows: Dim
    columns: Dim
    # What divides evenly among the parts.
    cycles: Dim
    # What a part pays for all the columns, however few its rows: setting up, and overlapping windows.
    row_cut_cycles: Dim = 0
    # What a part pays for all the rows, however few its columns: fetching and preparing the input.
    column_cut_cycles: Dim = 0
    # For one core to fetch the weights of all the columns. It does so while it computes, so the longer
    # counts.
    fetch_cycles: Dim = 0

    @property
    def is_ever_shared(self) -> bool:
        work = self.cycles + self.fetch_cycles
        is_small = isinstance(work, int) and work < CYCLES_TO_SHARE
        return not is_small and (self.rows, self.columns) != (1, 1)

    def cost(self, tuning: Tuning) -> float:
        """The cycles of all the cores together, idle ones included, at typical sizes and thread counts."""
        rows, columns, *costs = (max(typical(value), 1) for value in self)

        work = costs[0] + costs[-1]

        def cycles_on(threads: int) -> float:
            parts = 1 if work < CYCLES_TO_SHARE else min(work // CYCLES_FOR_A_THREAD, threads)
            shares = (
                (math.ceil(rows / (parts // across)) / rows, math.ceil(columns / across) / columns)
                for across in range(1, min(parts, columns) + 1)
            )
            launch = _LAUNCH_CYCLES if parts == 1 else tuning.shared_launch_cycles
            return launch + min(part_cycles(costs, *pair, max) for pair in shares)

        return sum(weight * threads * cycles_on(threads) for threads, weight in tuning.thread_mix)


def part_cycles(costs: Sequence[Any], row_share: Any, column_share: Any, longer: Callable[..., Any]) -> Any:
    """The time of a part with these shares of the grid. `costs` are the last four fields of a `Workload`.

    All are floats, or else expressions of floats, and `longer` gives the larger of two.
    """
    cycles, row_cut, column_cut, fetch = costs
    for_all_columns = longer(cycles * row_share, fetch) + row_cut
    return for_all_columns * column_share + column_cut * row_share * (1.0 - column_share)

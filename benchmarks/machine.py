"""Whether the machine was fit for timing: one core's peak, and the time that other work took from it."""

import os
import time
from pathlib import Path

import numpy as np

import weldnn

_ROWS, _DEPTH, _COLUMNS = 192, 128, 64
# An idle machine's peak drifts by less than the first share, and others take less than the second of a core.
_DRIFT, _OTHER_WORK = 0.05, 0.1


def peak_gigamacs():
    """The best rate of a float32 matmul that stays in the cache."""
    network = weldnn.Network()
    x = network.input("x", (_ROWS, _DEPTH))
    network.output("y", network.matmul(x, np.ones((_DEPTH, _COLUMNS), np.float32)))
    model, x, times = network.compile(["cpu"], threads=1), np.ones((_ROWS, _DEPTH), np.float32), []
    out = model.run(x)
    for _ in range(20_000):
        began = time.perf_counter()
        model.run(x, out)
        times.append(time.perf_counter() - began)
    return _ROWS * _DEPTH * _COLUMNS / np.percentile(times, 10) / 1e9


def _seconds_of_others():
    """All the processor time that the machine has spent or its host has stolen, less this program's own."""
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


class Watch:
    """Make one before a benchmark, and ask for its `report` afterwards."""

    def __init__(self):
        self.peak, self.others, self.began = peak_gigamacs(), _seconds_of_others(), time.perf_counter()

    def report(self):
        cores = max(_seconds_of_others() - self.others, 0) / (time.perf_counter() - self.began)
        peak = peak_gigamacs()
        text = f"One core's float32 peak was {self.peak:.0f} GMAC/s before and {peak:.0f} after"
        if cores > _OTHER_WORK:
            return f"{text}. The machine was not idle: other work took {cores:.1f} cores."
        if abs(peak / self.peak - 1) > _DRIFT:
            return f"{text}, so the machine was not idle."
        return f"{text}, and the machine was idle."

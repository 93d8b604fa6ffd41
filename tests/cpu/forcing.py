"""Random layers for one schedule, compiled with the cost model's choice taken away."""

import contextlib
import dataclasses
import os
import random
from unittest import mock

import numpy as np
from layers.trial import Trial
from support import random_array

import weldnn
from weldnn.backends import cpu
from weldnn.backends.cpu import compiler, schedules
from weldnn.backends.cpu.processor import PROCESSORS, host_processor
from weldnn.backends.cpu.workload import Workload

_FREE_SIZES = (1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 15, 16, 17, 23, 33, 50)


def _runs_here(name):
    with mock.patch.dict(os.environ, WELDNN_CPU=name), contextlib.suppress(weldnn.InputError):
        return bool(host_processor())
    return False


# The instruction sets that this processor runs, the best first.
INSTRUCTION_SETS = [name for name in PROCESSORS if _runs_here(name)]


@contextlib.contextmanager
def forcing(is_wanted, instructions, has_small_caches, by_columns=False):
    """Inside, wanted candidates win, in the longest chains, and every kernel uses every thread.

    Small caches cut small tensors into the many blocks that large ones have.
    """

    choices = [
        dataclasses.replace(each, cost=lambda _, candidate: 1 if is_wanted(candidate) else 1000)
        for each in schedules.SCHEDULES
    ]
    caches = {"l1_bytes": 2 << 10, "l2_bytes": 16 << 10} if has_small_caches else {}
    choose_kernels = compiler.choose_kernels

    def with_much_work(*arguments):
        """So much that every thread pays. The grid is cut along the chosen axis first."""
        return [
            kernel._replace(workload=Workload(*kernel.workload[:2], 10**9, *cut_cycles))
            for kernel in choose_kernels(*arguments)
        ]

    cut_cycles = (10**8, 0) if by_columns else (0, 10**8)
    with (
        mock.patch.dict(os.environ, WELDNN_CPU=instructions, WELDNN_CACHE_MB="0"),
        mock.patch.object(cpu, "host_processor", lambda: host_processor()._replace(**caches)),
        mock.patch.object(schedules, "SCHEDULES", choices),
        mock.patch.object(compiler, "choose_kernels", with_much_work),
    ):
        yield


class Case(Trial):
    """A trial whose weights are constants, and whose free sizes each take many small and odd values."""

    def __init__(self, seed, dtype, has_free_sizes, weight_zero_points=None):
        super().__init__(
            random.Random(f"{seed} {np.dtype(dtype)} {has_free_sizes} {weight_zero_points}"), dtype
        )
        self.has_free_sizes, self.weight_zero_points = has_free_sizes, weight_zero_points
        self.has_small_caches = self.chance(0.5)
        self.by_columns = random.Random(seed).random() < 0.5

    def weights(self, shape, axis, channels=None):
        if self.weight_zero_points is None:
            return super().weights(shape, axis, channels, may_vary=False)
        array = random_array(self.arrays, shape, np.uint8)
        array.flat[[0, -1]] = 0, 255
        zero_points = np.resize(self.weight_zero_points, shape[axis])
        quantization = weldnn.Quantization(np.full(shape[axis], 1 / 256), zero_points, axis)
        return self._source(array, quantization), None

    def _feeds(self):
        feeds = [{name: array for name, _, array, _ in self.inputs}]
        labels = sorted({size for *_, shape in self.inputs for size in shape if isinstance(size, str)})
        for _ in range(5 * bool(labels)):
            sizes = {label: self.random.choice(_FREE_SIZES) for label in labels}
            # Several large sizes at once would take the reference backend too long.
            while np.prod(list(sizes.values())) > 1500:
                sizes[max(sizes, key=sizes.get)] //= 4
            feeds.append(
                {
                    name: random_array(self.arrays, [sizes.get(size, size) for size in shape], array.dtype)
                    for name, _, array, shape in self.inputs
                }
            )
        return feeds

    def force(self, is_wanted, threads=None, instructions=INSTRUCTION_SETS[0]):
        """The checked model, and the schedules in its plan."""
        with forcing(is_wanted, instructions, self.has_small_caches, self.by_columns):
            model = self.check(backends=["cpu"], threads=threads or self.random.choice([1, 2, 3, 7]))
        assert not model.plan.deferred
        return model, [kernel.schedule for kernel in model.plan.kernels]

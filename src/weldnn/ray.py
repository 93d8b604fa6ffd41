"""A model as a step of a Ray Data pipeline. It needs the extra `ray`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import ray

import weldnn
from weldnn.errors import InputError
from weldnn.interface import TensorInfo
from weldnn.runtime import platform
from weldnn.runtime.sources import ModelSource


class Predictor:
    """For `Dataset.map_batches`. Each worker loads the model once, with a thread for each of its CPUs.

        dataset.map_batches(Predictor, fn_constructor_args=["model.onnx"], batch_size=32, num_cpus=2)

    A row holds one sample, without the batch axis. It loses its input columns and gains one for each output.
    To prepare inputs or reduce outputs in the same worker, override `__call__`.

    Args:
        model: A `Network`, or what `weldnn.load` takes. A path must exist on every node.
        columns: The column for each input that is not in a column of its own name.
        options: Those of `weldnn.load`.
    """

    def __init__(
        self, model: ModelSource | weldnn.Network, columns: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        self.threads = options.pop("threads", None) or _assigned_cores()
        # Asking for `weldnn.Network` would import the compiler, which a cached model does not need.
        load = getattr(model, "compile", None) or functools.partial(weldnn.load, cast(ModelSource, model))
        self.model = load(threads=self.threads, **options)
        self._columns = {info.name: info.name for info in self.model.inputs} | dict(columns or {})
        batches = [info.shape[0] for info in self.model.inputs if info.shape]
        self._fixed_batch = next((size for size in batches if isinstance(size, int)), None)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        if missing := [column for column in self._columns.values() if column not in batch]:
            raise InputError(f"the batch has no column {missing[0]!r}; it has {list(batch)}")
        inputs = {name: batch[column] for name, column in self._columns.items()}
        count = len(next(iter(inputs.values())))
        # Ray keeps rows of different shapes as an array of arrays.
        is_ragged = any(
            rows.dtype == object and len(set(map(np.shape, rows))) > 1 for rows in inputs.values()
        )
        step = 1 if is_ragged else self._fixed_batch or max(count, 1)
        parts = [
            self._run({name: rows[start : start + step] for name, rows in inputs.items()})
            for start in range(0, count, step)
        ]
        kept = {name: rows for name, rows in batch.items() if name not in self._columns.values()}
        return kept | {info.name: _column([part[info.name] for part in parts]) for info in self.model.outputs}

    def _run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        count = len(next(iter(inputs.values())))
        size = self._fixed_batch or count
        # Rows reach workers in no fixed order, so none may depend on those before it.
        self.model.reset()
        outputs = self.model.run(
            {info.name: _filled(inputs[info.name], info, size) for info in self.model.inputs}
        )
        for name, array in outputs.items():
            if array.shape[:1] != (size,) and size > 1:
                raise InputError(
                    f"output {name!r} has shape {list(array.shape)}, not a row each; use batch_size=1"
                )
        return {
            name: array[:count] if array.shape[:1] == (size,) else array[None]
            for name, array in outputs.items()
        }


def _assigned_cores() -> int:
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.get_task_id() is None:
        return platform.usable_cores()
    return max(1, min(int(context.get_assigned_resources().get("CPU", 1)), platform.usable_cores()))


def _filled(rows: np.ndarray, info: TensorInfo, size: int) -> np.ndarray:
    """One array, with the last row repeated up to the size that the model takes."""
    array = np.stack(list(rows)) if rows.dtype == object else rows
    # Arrow reads Python's numbers as 64 bits wide.
    if array.dtype.kind == "f" == info.dtype.kind or (
        array.dtype == np.int64 and np.array_equal(array.astype(info.dtype), array)
    ):
        array = array.astype(info.dtype, copy=False)
    return array if len(array) == size else np.concatenate([array, array[-1:].repeat(size - len(array), 0)])


def _column(parts: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return [row for part in parts for row in part]

"""ONNX Runtime's options. Those that tune its own executor and allocators are kept, and change nothing."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from weldnn.compat.errors import RunError
from weldnn.compat.onnxruntime import errors

if TYPE_CHECKING:
    from weldnn.compat.onnxruntime.values import OrtValue


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


def ignore(*arguments: object, **options: object) -> None:
    """Stands for a setting of something that weldnn does not have, or looks after by itself."""


@dataclass(eq=False, repr=False)
class _CommonOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RunError(f"the options have no entry {key!r}")
        return self._entries[key]


@dataclass(eq=False, repr=False)
class SessionOptions(_CommonOptions):
    # 0 stands for every core.
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    # The rest is what the methods below have been given.
    free_dimensions: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, np.ndarray] = field(default_factory=dict)
    external_files: dict[str, bytes] = field(default_factory=dict)
    providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)
    is_load_cancelled: bool = False

    add_session_config_entry = _CommonOptions._add_entry
    get_session_config_entry = _CommonOptions._get_entry
    # A dimension that stays free takes the promised size as it takes any other.
    add_free_dimension_override_by_denotation = ignore

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        # A copy, since the cache knows the model by the digest of these values.
        self.initializers[name] = np.array(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.external_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self.providers.append((name, options))

    def has_providers(self) -> bool:
        return bool(self.providers)

    def set_load_cancellation_flag(self, value: bool) -> None:
        self.is_load_cancelled = value


@dataclass(eq=False, repr=False)
class RunOptions(_CommonOptions):
    # Another thread sets this to stop the runs that were given these options.
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _CommonOptions._add_entry
    get_run_config_entry = _CommonOptions._get_entry

    def stop_if_terminated(self) -> None:
        if self.terminate:
            # Applications tell this failure from others by ONNX Runtime's words.
            raise errors.Fail("Exiting due to terminate flag being set to true.")

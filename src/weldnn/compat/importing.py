"""Hooks into Python's import system, so that other engines' modules are found here.

Only the modules that run models are replaced. A stand-in package has the real one's search path, so the rest,
such as `onnxruntime.quantization`, are still found there, and run their models on weldnn.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from weldnn.compat.releases import RELEASES
from weldnn.runtime.background import holding_off_forks

_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_INNER_MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
# For each module of another engine, the one here whose names it gets. None gives it no names.
STAND_INS: dict[str, str | None] = {
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi": None,
    **{f"onnxruntime.capi.{name}": _EXTENSION for name in _INNER_MODULES},
    "tflite_runtime": None,
    "tflite_runtime.interpreter": "tflite",
    "ai_edge_litert": None,
    "ai_edge_litert.interpreter": "tflite",
    "ai_edge_litert.compiled_model": "tflite.compiled_model",
    "ai_edge_litert.tensor_buffer": "tflite.tensor_buffer",
    **{
        f"ai_edge_litert.{name}": "tflite.compiled_options"
        for name in (
            "options",
            "cpu_options",
            "cpu_kernel_mode",
            "gpu_options",
            "hardware_accelerator",
            "environment",
        )
    },
}
_PACKAGES = {*RELEASES, "onnxruntime.capi"}


class StandInFinder:
    """An entry of `sys.meta_path`, which is also the loader of what it finds."""

    @classmethod
    def install(cls) -> None:
        if not any(isinstance(finder, cls) for finder in sys.meta_path):
            sys.meta_path.insert(0, cls())
            for name in STAND_INS:
                sys.modules.pop(name, None)

    def _others(self, method: str) -> list[Any]:
        """This method of each other finder that has it."""
        return [
            getattr(finder, method)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, method)
        ]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in STAND_INS:
            return None
        real = next(filter(None, (find(name, path) for find in self._others("find_spec"))), None)
        spec = ModuleSpec(name, self, origin=(real and real.origin) or __file__)  # type: ignore[arg-type]
        spec.has_location = True
        if name in _PACKAGES:
            spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        name, names = module.__name__, vars(module)
        if own_name := STAND_INS[name]:
            with holding_off_forks():
                own = vars(importlib.import_module(f"weldnn.compat.{own_name}"))
            names |= {
                key: value
                for key, value in own.items()
                if key[0] != "_" and not isinstance(value, ModuleType)
            }
        names["__version__"] = RELEASES[name.partition(".")[0]]
        # Real modules that were imported before `install` are not imported again, so nothing else adds them.
        for other, loaded in [*sys.modules.items()]:
            if other.rpartition(".")[0] == name:
                names[other.rpartition(".")[2]] = loaded
        if own_name == _EXTENSION:
            names["__getattr__"] = _real_quantizer
        if name == "onnxruntime":
            # Applications reach these as attributes, since the real package imports them.
            for inner in _INNER_MODULES:
                importlib.import_module(f"onnxruntime.capi.{inner}")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`: a record of each engine that is not really installed."""
        from importlib import metadata

        context = context or metadata.DistributionFinder.Context()
        wanted = context.name and context.name.lower().replace("_", "-")
        for package, version in RELEASES.items():
            name = package.replace("_", "-")
            if wanted in (None, name) and context.path == sys.path:
                search = metadata.DistributionFinder.Context(name=name)
                if not any(list(find(search)) for find in self._others("find_distributions")):
                    yield _distribution(package, name, version)


def _distribution(package: str, name: str, version: str) -> Any:
    from importlib import metadata
    from pathlib import Path

    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "top_level.txt": package,
    }

    class StandIn(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return texts.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return StandIn()


def _real_quantizer(name: str) -> Any:
    """`onnxruntime.quantization` takes its native quantisers from the extension module, which is replaced."""
    if not name.startswith("quantize_") or _real_extension() is None:
        raise AttributeError(f"weldnn's stand-in for {_EXTENSION} has no attribute {name!r}")
    return getattr(_real_extension(), name)


@functools.cache
def _real_extension() -> ModuleType | None:
    spec = PathFinder.find_spec(_EXTENSION, sys.modules["onnxruntime.capi"].__path__)
    if spec is None or spec.loader is None:
        return None
    stand_in = sys.modules.pop(_EXTENSION)
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    finally:
        sys.modules[_EXTENSION] = stand_in
    return module

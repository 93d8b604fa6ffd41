"""The interfaces of other engines, on top of weldnn."""

import importlib
import importlib.machinery
import sys
import types

# For each module of another engine, the one here that takes its place.
_STAND_INS = {
    "tflite_runtime.interpreter": "tflite",
    "ai_edge_litert.interpreter": "tflite",
    "onnxruntime": "onnxruntime",
    "onnxruntime.capi": "onnxruntime.capi",
    "onnxruntime.capi.onnxruntime_pybind11_state": "onnxruntime.capi.onnxruntime_pybind11_state",
}


def install() -> None:
    """Make `tflite_runtime`, `ai_edge_litert` and `onnxruntime` import as weldnn, installed or not.

    Call it before importing the library that uses them, which would otherwise keep the real engine.
    """
    for name, own_name in _STAND_INS.items():
        sys.modules[name] = module = importlib.import_module(f"{__name__}.{own_name}")
        if own_name == "tflite":
            package = name.partition(".")[0]
            sys.modules[package] = _package_around(package, module)


def _package_around(name: str, interpreter: types.ModuleType) -> types.ModuleType:
    package = types.ModuleType(name)
    # Libraries probe for an engine with `find_spec`, which needs this.
    specification = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(package).update(__spec__=specification, __path__=[], __version__=interpreter.__version__)
    vars(package).update(interpreter=interpreter)
    return package

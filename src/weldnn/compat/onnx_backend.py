"""weldnn behind `onnx.backend.base`. The module itself can be given to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import weldnn

# "CPU" leaves the choice to `weldnn.load`, and so to WELDNN_BACKENDS.
_DEVICES = {"CPU": None, "CUDA": "cuda"}


def _backends(device: str) -> list[str] | None:
    kind, colon, number = device.partition(":")
    if kind not in _DEVICES:
        raise weldnn.InputError(f"the device is {device!r}, wanted one of {', '.join(_DEVICES)}")
    return None if kind == "CPU" else [f"{_DEVICES[kind]}{colon}{number}"]


class BackendRep(base.BackendRep):
    def __init__(self, model: weldnn.Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order, or one alone. The result is indexed by position or name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            names = [info.name for info in self.model.inputs]
            if len(arrays) != len(names):
                raise weldnn.InputError(f"the model takes {len(names)} inputs, but got {len(arrays)}")
            inputs = dict(zip(names, arrays))
        outputs = self.model.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """`options` are those of `weldnn.load`. The tolerances that ONNX's test runner adds are dropped."""
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return BackendRep(
            weldnn.load(model.SerializeToString(), **{"backends": _backends(device), **options})
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        arrays = inputs if isinstance(inputs, Mapping) else dict(zip(names, map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.float32(1)], device)
        except weldnn.WeldError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

"""`IOBinding`: the tensors that a run reads and fills, which may be on a CUDA device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weldnn.compat.errors import RunError
from weldnn.compat.onnxruntime.devices import cuda_number
from weldnn.compat.onnxruntime.values import (
    OrtValue,
    copy_into,
    cuda_memory,
    device_of,
    dtype_of,
    moved,
    tensor_at,
)
from weldnn.errors import InputError

Tensors = dict[str, Any]


class IOBinding:
    """As in ONNX Runtime, an output that is bound with no buffer keeps the one that its first run makes."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self._input_names = {
            each.name for each in (*session._inputs_meta, *session._overridable_initializers)
        }
        self.inputs: Tensors = {}
        # The CUDA device of each bound output, or None for the host, and the buffers of those that have one.
        self.outputs: dict[str, int | None] = {}
        self._buffers: Tensors = {}
        # The CUDA devices that tensors have been bound on.
        self._devices: set[int] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._bind_input(name, np.asarray(arr_on_cpu))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, ortvalue.tensor)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = cuda_number(device_type, device_id)
        self._bind_input(name, tensor_at(buffer_ptr, shape, dtype_of(element_type), device))

    def _bind_input(self, name: str, tensor: Any) -> None:
        if name not in self._input_names:
            raise RunError(f"the model has no input {name!r}; it has {sorted(self._input_names)}")
        self.inputs[name] = tensor
        self._note_device(device_of(tensor))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = cuda_number(device_type, device_id)
        if buffer_ptr is None:
            self._buffers.pop(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer for output {name!r} needs an element_type and a shape")
        else:
            self._buffers[name] = tensor_at(buffer_ptr, shape, dtype_of(element_type), device)
        self.outputs[name] = self._note_device(device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue.tensor
        self.outputs[name] = self._note_device(device_of(ortvalue.tensor))

    def _note_device(self, device: int | None) -> int | None:
        if device is not None:
            self._devices.add(device)
        return device

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.outputs, self._buffers = {}, {}

    def synchronize_inputs(self) -> None:
        for device in self._devices:
            cuda_memory().synchronize(device)

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(self._buffers.get(name)) for name in self.outputs]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [copy.deepcopy(value.numpy()) for value in self.get_outputs()]

    def run(self, run: Callable[[Tensors, Tensors | None], Tensors], device: int | None) -> None:
        """Fill the outputs. `run` is like `Model.run`, and `device` is the model's CUDA device, if any."""
        if not self._devices:
            results = run(self.inputs, self._buffers or None)
            if len(self._buffers) < len(self.outputs):
                self._buffers = {name: results[name] for name in self.outputs}
            return
        if device is not None:
            # A model takes tensors on its device only if it runs wholly there, and otherwise refuses them.
            # If the inputs are at fault, the run on the host says so again.
            with contextlib.suppress(InputError):
                self._run_from(run, device)
                return
        self._run_from(run, None)

    def _run_from(self, run: Callable[[Tensors, Tensors | None], Tensors], device: int | None) -> None:
        """Run with every tensor on this device, and copy those that are bound elsewhere."""
        targets = {name: buffer for name, buffer in self._buffers.items() if self.outputs[name] == device}
        results = run({name: moved(tensor, device) for name, tensor in self.inputs.items()}, targets or None)
        for name, place in self.outputs.items():
            if name not in self._buffers:
                self._buffers[name] = moved(results[name], place)
            elif name not in targets:
                copy_into(self._buffers[name], results[name])

"""`Interpreter` and `SignatureRunner`."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import weldnn
from weldnn.compat.errors import ArgumentError, RunError
from weldnn.compat.tflite.details import check_resize, concrete_shape, details_of
from weldnn.compat.tflite.models import CompiledModels
from weldnn.compat.tflite.options import Delegate, OpResolverType, load_options
from weldnn.compat.tflite.variables import InterpreterVariables, Shapes
from weldnn.interface import TensorInfo

Details = dict[str, Any]

_shape_of = operator.attrgetter("shape")


class Interpreter:
    """Tensors go by the file's numbers. As with LiteRT, only one thread may use an interpreter at a time."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **unused: Any,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise ArgumentError("give either model_path or model_content")
        options = load_options(experimental_delegates, num_threads, experimental_op_resolver_type)
        self._variables = InterpreterVariables()
        try:
            self._models = CompiledModels(model_path or model_content or b"", options, self._variables.state)
            self._interface = interface = self._models.interface(None)
        except weldnn.WeldError as error:
            raise ArgumentError(str(error)) from error
        if interface.format != "tflite":
            raise ArgumentError("the file is an ONNX model; use weldnn.compat.onnxruntime or weldnn.load")
        self._preserves_all = experimental_preserve_all_tensors
        self._inputs = {info.number: info for info in interface.inputs}
        self._feed = {
            info.name: np.zeros(concrete_shape(info.shape), info.dtype) for info in interface.inputs
        }
        self._outputs = {info.number: info for info in interface.outputs}
        # The intermediate tensors that have been asked for, which the model gives as outputs from then on.
        self._extras: tuple[int, ...] = ()
        # None until `allocate_tensors`, and again after a resize.
        self._model: weldnn.Model | None = None
        # The shapes of the inputs when it was allocated.
        self._shapes: Shapes = {}
        self._results: dict[str, np.ndarray] = {}
        # The latest run's inputs and the state before it, from which to compute an intermediate later.
        self._latest: tuple[dict[str, np.ndarray], Any] | None = None

    @property
    def weldnn_model(self) -> weldnn.Model:
        """The model underneath, for its `plan` and `profile`."""
        if self._model is None:
            raise RunError("call allocate_tensors() first, and again after resizing an input")
        return self._model

    def get_input_details(self) -> list[Details]:
        return [details_of(info, self._feed[info.name].shape) for info in self._interface.inputs]

    def get_output_details(self) -> list[Details]:
        return [details_of(info, self._current_shape(info.number)) for info in self._interface.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        return [
            details_of(
                tensor.info,
                None if subgraph_index else self._current_shape(number),
                sparsity_parameters=tensor.sparsity,
            )
            for number, tensor in enumerate(self._models.tensors(subgraph_index))
        ]

    def num_subgraphs(self) -> int:
        return self._models.subgraph_count()

    def experimental_compress_quantization_zero_points(self) -> bool:
        """The details of a tensor always have a zero point for each scale."""
        return False

    def _current_shape(self, number: int | None) -> Sequence[Any] | None:
        if number in self._inputs:
            return self._feed[self._inputs[number].name].shape
        info = self._outputs.get(number)
        if info is None:
            return None
        if self._model and not self._results and info.shape != concrete_shape(info.shape):
            # Only a run can tell a free size.
            self._variables.allocate(0, self._shapes)
            state = self._model.state
            self.invoke()
            self._model.state, self._latest = state, None
        return self._results[info.name].shape if info.name in self._results else info.shape

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        info = self._inputs.get(input_index) or self._refuse_input(input_index)
        # Comparing a NumPy array's elements one by one would take longer than all the rest.
        shape = tuple(tensor_size.tolist() if isinstance(tensor_size, np.ndarray) else tensor_size)
        if shape == self._feed[info.name].shape:
            return
        if strict:
            check_resize(info, shape)
        self._feed[info.name], self._model = np.zeros(shape, info.dtype), None
        self._variables.resize(0, input_index, shape)

    def allocate_tensors(self) -> None:
        if self._model is None:
            self._load_model(self._extras)
            self._results, self._latest = {}, None
            self._shapes = _shapes(self._interface.inputs, self._feed)
            self._variables.allocate(0, self._shapes)

    def _load_model(self, extras: tuple[int, ...]) -> None:
        resized = _resized(self._interface.inputs, self._feed)
        self._model = self._models.get(None, resized, extras)
        self._extras, self._outputs = extras, {info.number: info for info in self._model.outputs}

    # A tiny model runs in a microsecond or two. So the usual way through `set_tensor`, `invoke` and
    # `get_tensor` calls no Python function but `Model.run`.

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        name = (self._inputs.get(tensor_index) or self._refuse_input(tensor_index)).name
        array = value.copy() if type(value) is np.ndarray else np.array(value, order="C")
        wanted = self._feed[name]
        if array.shape != wanted.shape or (
            array.dtype != wanted.dtype and array.dtype.name != wanted.dtype.name
        ):
            raise ArgumentError(
                f"Cannot set tensor: input {name!r} is {array.dtype}{list(array.shape)}, "
                f"wanted {wanted.dtype}{list(wanted.shape)}"
            )
        self._feed[name] = array

    def _refuse_input(self, number: int) -> TensorInfo:
        raise ArgumentError(f"tensor {number} is not an input; the inputs are {list(self._inputs)}")

    def invoke(self) -> None:
        model, variables = self._model or self.weldnn_model, self._variables
        if variables.allocated.get(0) is not self._shapes:
            # A signature runner has used the same subgraph, perhaps with other shapes.
            variables.allocate(0, self._shapes)
        latest, self._latest = (self._feed.copy(), variables.state.current), None
        try:
            self._results = model.run(self._feed)
        except weldnn.WeldError as error:
            raise RunError(str(error)) from error
        self._latest = latest

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        if subgraph_index:
            raise ArgumentError(
                "only the tensors of the first subgraph can be read; use get_signature_runner"
            )
        try:
            return self._results[self._outputs[tensor_index].name].copy()
        except KeyError:
            return self._storage(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives the tensor itself, not a copy. Call it again after each `invoke`."""
        return lambda: self._storage(tensor_index)

    def _storage(self, number: int) -> np.ndarray:
        if number in self._inputs:
            name = self._inputs[number].name
            if self._latest and self._latest[0][name] is self._feed[name]:
                # The caller may write to it, and the latest run's inputs must stay as they were.
                self._latest[0][name] = self._feed[name].copy()
            return self._feed[name]
        if number not in self._outputs:
            if number in self._variable_tensors:
                return self._variables.tensor(self._variable_tensors[number])
            self._add_output(int(number))
        info = self._outputs[number]
        if info.name not in self._results:
            # Nothing has run yet.
            self._results[info.name] = np.zeros(concrete_shape(info.shape), info.dtype)
        return self._results[info.name]

    @functools.cached_property
    def _variable_tensors(self) -> dict[int, TensorInfo]:
        return {
            number: tensor.info for number, tensor in enumerate(self._models.tensors(0)) if tensor.is_variable
        }

    def _add_output(self, number: int) -> None:
        """Fused kernels keep no intermediates, so compile a model that gives this one, and repeat the run."""
        used = self._models.readable_tensors()
        if number not in used:
            raise ArgumentError(f"the model has no tensor {number} that holds numbers")
        state = self.weldnn_model.state
        self._load_model(tuple(used) if self._preserves_all else tuple(sorted({*self._extras, number})))
        model = self.weldnn_model
        if self._latest:
            inputs, model.state = self._latest
            self._results = model.run(inputs)
        model.state = state

    def reset_all_variables(self) -> None:
        """As in LiteRT, this leaves resource variables alone. `weldnn_model.reset()` resets those too."""
        self._variables.reset_tensors()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self._interface.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._interface.signatures)
        if signature_key not in keys and (signature_key is not None or len(keys) != 1):
            raise ArgumentError(f"signature_key is {signature_key!r}, but the model's signatures are {keys}")
        return SignatureRunner(self, signature_key or keys[0])


class InterpreterWithCustomOps(Interpreter):
    """No registerer is called. A custom operator that weldnn lacks is refused by its name."""

    def __init__(self, custom_op_registerers: object = None, **options: Any) -> None:
        super().__init__(**options)


class SignatureRunner:
    """Call it with the inputs as keywords, in any shapes that the model can take."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        self._models, self._key = interpreter._models, signature_key
        self._variables = interpreter._variables
        self._signature = interpreter._interface.signatures[signature_key]
        self._interface = self._models.interface(signature_key)
        self._model: weldnn.Model | None = None
        # The names of the latest call's inputs, and then their shapes.
        self._shapes: tuple[object, ...] = ()
        self._numbered_shapes: Shapes = {}

    def __call__(self, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        shapes = (*inputs, *map(_shape_of, inputs.values()))
        if self._model is None or shapes != self._shapes:
            self._model = self._models.get(self._key, _resized(self._interface.inputs, inputs))
            self._shapes, self._numbered_shapes = shapes, _shapes(self._interface.inputs, inputs)
        if self._variables.allocated.get(self._signature.subgraph) is not self._numbered_shapes:
            self._variables.allocate(self._signature.subgraph, self._numbered_shapes)
        try:
            return self._model.run(inputs)
        except weldnn.WeldError as error:
            raise (ArgumentError if isinstance(error, weldnn.InputError) else RunError)(str(error)) from error

    def get_input_details(self) -> dict[str, Details]:
        infos = self._model.inputs if self._model else self._interface.inputs
        return {info.name: details_of(info, name=self._signature.inputs[info.name]) for info in infos}

    def get_output_details(self) -> dict[str, Details]:
        infos = self._model.outputs if self._model else self._interface.outputs
        return {info.name: details_of(info, name=self._signature.outputs[info.name]) for info in infos}


def _shapes(infos: Sequence[TensorInfo], arrays: dict[str, np.ndarray]) -> Shapes:
    return {info.number: arrays[info.name].shape for info in infos if info.name in arrays}


def _resized(infos: Sequence[TensorInfo], arrays: dict[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    """The shapes that differ from the declared ones."""
    given = (info for info in infos if info.name in arrays)
    return {info.name: arrays[info.name].shape for info in given if arrays[info.name].shape != info.shape}

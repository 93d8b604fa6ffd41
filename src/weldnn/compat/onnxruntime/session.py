"""`InferenceSession`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import weldnn
from weldnn.compat.onnxruntime.capi import onnxruntime_pybind11_state as errors
from weldnn.compat.onnxruntime.options import RunOptions, SessionOptions
from weldnn.compat.onnxruntime.providers import Providers, backends_for, providers_of
from weldnn.errors import NotAModelError
from weldnn.interface import Interface, TensorInfo
from weldnn.runtime.sources import open_source

_TYPE_NAMES = {"float32": "float", "float64": "double"}
_ERRORS: dict[type, type[weldnn.WeldError]] = {
    weldnn.InputError: errors.InvalidArgument,
    NotAModelError: errors.InvalidProtobuf,
    weldnn.InvalidModelError: errors.InvalidGraph,
    weldnn.UnsupportedModelError: errors.NotImplemented,
    weldnn.DeviceError: errors.RuntimeException,
}


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int


class InferenceSession:
    """Any number of threads may run it at once. It pickles as its file and its options."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **unused: Any,
    ) -> None:
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._weldnn_source = path_or_bytes
        self._sess_options = sess_options or SessionOptions()
        self._weldnn_backends: list[str] = []
        # A subclass may have its own method of this name, and is not ready for it yet.
        InferenceSession.set_providers(self, providers, provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        backends = backends_for(providers, provider_options)
        if backends == self._weldnn_backends:
            return
        #: The model underneath, for its `plan` and `profile`.
        self.weldnn_model = model = _load(self._weldnn_source, backends, self._sess_options)
        self._weldnn_backends = backends
        self._provider_options = providers_of(list(model.devices))
        self._providers = list(self._provider_options)
        sizes = self._sess_options.free_dimensions
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            [_node_argument(info, sizes) for info in infos]
            for infos in (model.inputs, model.outputs, model.interface.optional_inputs)
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        try:
            outputs = self.weldnn_model.run(input_feed)
        except (weldnn.WeldError, OSError) as error:
            raise _translated(error) from None
        if not output_names:
            return [*outputs.values()]
        try:
            return [outputs[name] for name in output_names]
        except KeyError as error:
            raise errors.InvalidArgument(f"the model has no output {error}; it has {list(outputs)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return [*self._inputs_meta]

    def get_outputs(self) -> list[NodeArg]:
        return [*self._outputs_meta]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*self._overridable_initializers]

    def get_modelmeta(self) -> ModelMetadata:
        interface = self.weldnn_model.interface
        fields = interface.properties
        return ModelMetadata(
            custom_metadata_map=dict(interface.metadata),
            producer_name=fields["producer"],
            graph_name=fields["graph_name"],
            domain=fields["domain"],
            description=fields["description"],
            version=int(fields["version"]),
        )

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """A run is never tried again on another provider."""


def _translated(error: Exception) -> Exception:
    """ONNX Runtime's error of this kind. Never the system's OSError, which applications blame on the file."""
    if isinstance(error, OSError) and error.errno is None:
        # The application's own, such as the TimeoutError of its signal handler.
        return error
    return next((own for kind, own in _ERRORS.items() if isinstance(error, kind)), errors.Fail)(str(error))


def _load(
    source: str | bytes | os.PathLike[str], backends: list[str], options: SessionOptions
) -> weldnn.Model:
    threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
    try:
        sizes = options.free_dimensions
        shapes = _pinned_shapes(open_source(source).interface(), sizes) if sizes else None
        return weldnn.load(source, backends, threads=threads, shapes=shapes)
    except (weldnn.WeldError, OSError) as error:
        raise errors.NoSuchFile(str(error)) if _is_missing(source) else _translated(error) from None


def _is_missing(source: str | bytes | os.PathLike[str]) -> bool:
    """Whether the model's own file is absent, as against out of reach or a download that failed."""
    if isinstance(source, bytes) or str(source).startswith("hf://"):
        return False
    try:
        os.stat(source)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


def _node_argument(info: TensorInfo, sizes: Mapping[str, int]) -> NodeArg:
    shape = [sizes.get(size, size) if isinstance(size, str) else size for size in info.shape or ()]
    return NodeArg(info.name, f"tensor({_TYPE_NAMES.get(info.dtype.name, info.dtype.name)})", shape)


def _pinned_shapes(interface: Interface, sizes: Mapping[str, int]) -> dict[str, Any]:
    """The shapes of the inputs in which `sizes` leaves no dimension free."""
    shapes = {info.name: _node_argument(info, sizes).shape for info in interface.inputs if info.shape}
    return {name: shape for name, shape in shapes.items() if all(isinstance(size, int) for size in shape)}

"""The ways to make a `Model`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from weldnn.backends.base import Backend
from weldnn.backends.registry import open_backend
from weldnn.errors import DeviceError, InputError
from weldnn.log import logger
from weldnn.runtime.background import holding_off_forks
from weldnn.runtime.model import Model
from weldnn.runtime.options import LoadOptions
from weldnn.runtime.sources import ModelSource, Source, open_source
from weldnn.runtime.state import KeptState
from weldnn.runtime.variants import Variants

if TYPE_CHECKING:
    from weldnn.graph import Graph
    from weldnn.interface import Interface


def load(
    model: ModelSource,
    backends: Sequence[str] | str | None = None,
    *,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    precision: str = "float32",
    rounding: str = "float",
    tune: str = "none",
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    extra_outputs: Sequence[str | int] = (),
    seed: int | None = None,
    feedback: Mapping[str, str] | None = None,
) -> Model:
    """Compile a .tflite or .onnx model, or fetch its compiled form from the cache.

    Args:
        model: A path, the file's bytes, or "hf://owner/repo/path/model.onnx".
        backends: In order of preference: "cpu" (the default), "opencl", "cuda:1", "reference" or "auto".
        threads: By default, the cores that this process may really use.
        shapes: Pins the free dimensions of inputs by name, or resizes those of a TFLite model. None is free.
        precision: "float32", or "float16" or "bfloat16" for faster, less exact arithmetic.
        rounding: "float", or "fixed_point" to requantise as LiteRT's reference kernels do.
        tune: "none", "rapid", "normal" or "exhaustive". Stored results are always used.
        signature: The TFLite entry point to run, whose names the inputs and outputs then have.
        outputs: The outputs to give, in this order. What only the others need is not computed.
        extra_outputs: Intermediate tensors to give as well, by name or by TFLite tensor number.
        seed: Makes the model's random numbers repeatable. By default they differ from load to load.
        feedback: Outputs that the model keeps, each with the input that gets it in the next run. A "*" stands
            for the same text in both names, as in {"present.*": "past_key_values.*"}.
    """
    options = LoadOptions(
        backends,
        threads,
        shapes,
        precision,
        rounding,
        tune,
        signature,
        extra_outputs,
        outputs,
        seed,
        feedback,
    )
    return load_source(open_source(model), options)


def reload(address: str | bytes, options: Mapping[str, Any]) -> Model:
    """What unpickling a model calls."""
    return load(address, **options)


def compile_graph(graph: Graph, interface: Interface | None = None, **options: Any) -> Model:
    """Compile a graph in memory, which stays as it is, with the options of `load`."""
    from weldnn.compiler.graph_source import GraphSource

    return load_source(GraphSource(graph, interface), LoadOptions(**options))


def load_source(
    source: Source,
    options: LoadOptions,
    wrap: Callable[[str, Backend], Backend] = lambda _, backend: backend,
    state: KeptState | None = None,
) -> Model:
    """A listed backend whose device is missing is passed over, unless it is the only one.

    Models that are given the same `state` share their variables.
    """
    names = options.backend_names()
    if names == ["auto"]:
        from weldnn.runtime.auto import fastest_backends

        names = fastest_backends(source, options, load_source)
    elif "auto" in names:
        raise InputError(f"backends is {names}, but 'auto' chooses by itself and takes no others")
    backends, unavailable = open_backends(names, options, wrap)
    kind: Callable[..., Model] = Model
    if options.feedback:
        from weldnn.runtime.feedback import FeedbackModel

        kind = FeedbackModel
    return kind(Variants(source, options, backends), options, unavailable, state or KeptState(), reload)


def open_backends(
    names: Sequence[str],
    options: LoadOptions,
    wrap: Callable[[str, Backend], Backend] = lambda _, backend: backend,
) -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends whose device is there, and why each other one is not."""
    backend_options = options.for_backends()
    backends, unavailable = {}, {}
    for name in names:
        try:
            with holding_off_forks():
                backends[name] = wrap(name, open_backend(name, backend_options))
        except DeviceError as error:
            logger(__name__).warning("backend %s is not available: %s", name, error)
            unavailable[name] = str(error)
    if not backends:
        raise DeviceError("; ".join(unavailable.values()))
    return backends, unavailable

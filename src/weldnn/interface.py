"""What a model looks like from outside. A warm start imports this, so it loads nothing of the compiler."""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np


def numpy_type(name: str) -> np.dtype:
    """The NumPy type of this name."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


@dataclass(frozen=True)
class QuantizationInfo:
    """real = (stored - zero_point) * scale: one pair for the tensor, or one for each position on `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output.

    A free dimension is its name in the file, or None if it has no name. `shape` is None if even the rank is
    free. TFLite also gives the tensor's `number` and its `shape_signature`, with -1 for sizes that may vary.
    """

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype
    quantization: QuantizationInfo | None = None
    number: int | None = field(default=None, repr=False)
    shape_signature: tuple[int, ...] | None = field(default=None, repr=False)
    # The axes on which a run may bring another size than `shape` declares.
    resizable_axes: tuple[int, ...] = field(default=(), repr=False)
    # Whether it is a list of arrays, which `shape` and `dtype` then describe, and whether it may be None.
    is_sequence: bool = field(default=False, repr=False)
    is_optional: bool = field(default=False, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "dtype": np.dtype(self.dtype).name}


class Content(enum.IntEnum):
    """What a value that is made of parts turns out to be."""

    NOTHING = -1
    TENSOR = 0
    SEQUENCE = 1


def part_names(name: str) -> tuple[str, str, str]:
    """The tensors that a program has in place of a sequence, of None, or of an output whose rank varies.

    - The data: all the arrays' elements, in one vector.
    - The shapes: a row of `limits.RANK` sizes for each array, with -1 after its last axis.
    - The form. For an output it is its `Content`. An input has one only if it is not as the file declares it,
      and the model is compiled for each: `Content.NOTHING`, or a vector of the ranks that the arrays have.
    """
    return f"{name} (data)", f"{name} (shapes)", f"{name} (form)"


@dataclass(frozen=True)
class Signature:
    """A TFLite entry point: for each of its own names, the name of the tensor."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    subgraph: int = 0


@dataclass(frozen=True)
class Interface:
    """All that a file says of itself. `format` is "tflite", "onnx" or, for a built network, "network"."""

    format: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    # ONNX inputs that have a stored default. One that the caller gives arrives in `ReadRequest.values`.
    # A model with `feedback` lists the inputs that it feeds here too.
    optional_inputs: tuple[TensorInfo, ...] = ()
    # The key-value pairs that the model's author added.
    metadata: dict[str, str] = field(default_factory=dict)
    # The format's own fields: "producer", "graph_name", "domain", "description", "version", "opset".
    properties: dict[str, str] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    # How often each operator occurs, by the format's name for it.
    operator_counts: dict[str, int] = field(default_factory=dict)
    # Whether `shapes=` may override the fixed sizes and the rank of an input, and not only pin free sizes.
    any_shape_may_be_pinned: bool = False

    def to_json(self) -> dict[str, Any]:
        tensors = {name: [info.to_json() for info in getattr(self, name)] for name in _TENSOR_FIELDS}
        signatures = {name: dataclasses.asdict(signature) for name, signature in self.signatures.items()}
        return {**vars(self), **tensors, "signatures": signatures}


_TENSOR_FIELDS = ("inputs", "outputs", "optional_inputs")

"""Tensors as LiteRT describes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from weldnn.compat.errors import RunError
from weldnn.interface import QuantizationInfo, TensorInfo


def concrete_shape(shape: Sequence[Any] | None) -> tuple[int, ...]:
    """A size that depends on data reads as 1."""
    return tuple(size if isinstance(size, int) else 1 for size in shape or ())


def check_resize(info: TensorInfo, shape: tuple[int, ...]) -> None:
    """A strict resize may change only the sizes that the file marks as free."""
    allowed = info.shape_signature or concrete_shape(info.shape)
    if len(shape) != len(allowed) or any(old not in (-1, new) for old, new in zip(allowed, shape)):
        raise RunError(f"input {info.name!r} has the shape signature {list(allowed)}, not {list(shape)}")


def details_of(info: TensorInfo, shape: Sequence[Any] | None = None, **changes: Any) -> dict[str, Any]:
    """`shape` is the tensor's current shape, if that may differ from the declared one."""
    sizes = concrete_shape(info.shape if shape is None else shape)
    quantization = info.quantization or QuantizationInfo((), ())
    is_per_tensor = len(quantization.scales) == 1
    return {
        "name": info.name,
        "index": info.number,
        "shape": np.array(sizes, np.int32),
        "shape_signature": np.array(info.shape_signature or sizes, np.int32),
        "dtype": info.dtype.type,
        "quantization": (quantization.scales[0], quantization.zero_points[0]) if is_per_tensor else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(quantization.scales, np.float32),
            "zero_points": np.resize(np.array(quantization.zero_points, np.int32), len(quantization.scales)),
            "quantized_dimension": quantization.axis,
            "block_size": 0,
        },
        "sparsity_parameters": {},
    } | changes

"""Element types, and the contents of stored tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from weldnn import limits
from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.expr import INT8, UINT8, DType
from weldnn.formats.external import ExternalFiles
from weldnn.formats.onnx import fields
from weldnn.formats.onnx.standard import SparseTensorProto, TensorProto
from weldnn.formats.request import ReadRequest
from weldnn.formats.weights import ByteRange
from weldnn.graph import require

# The types that NumPy has by itself: its name for each, and the field for values that are not in `raw_data`.
_PLAIN_TYPES = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.UINT32: ("uint32", "uint64_data"),
    TensorProto.UINT64: ("uint64", "uint64_data"),
} | {
    getattr(TensorProto, name.upper()): (name, "int32_data")
    for name in ("bool", "int8", "uint8", "int16", "uint16", "int32", "float16")
}
# Elements of these types are stored without gaps, so several share a byte.
_PACKED_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
}
# The integers among those: the bits of each, and the type that holds its values.
NARROW_INTEGERS = {"int4": (4, INT8), "int2": (2, INT8), "uint4": (4, UINT8), "uint2": (2, UINT8)}


def numpy_type(code: int) -> np.dtype:
    if code in _PLAIN_TYPES:
        return np.dtype(_PLAIN_TYPES[code][0])
    if code == TensorProto.STRING:
        raise UnsupportedModelError("element type string")
    require(code > 0, f"element type {code} does not exist")
    import onnx

    if code not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedModelError(f"element type {code}, which onnx {onnx.__version__} does not know")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def type_code(dtype: DType) -> int:
    return getattr(TensorProto, {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype.name, dtype.name.upper()))


def supported_type(stored: np.dtype) -> DType:
    try:
        return DType.of(stored)
    except UnsupportedModelError:
        raise UnsupportedModelError(f"element type {stored.name}") from None


def element_type(code: int) -> DType:
    return supported_type(numpy_type(code))


class TensorStore:
    """Decodes the tensors of one model. `weights` are those of its `Skeleton`."""

    def __init__(self, request: ReadRequest, weights: Mapping[bytes, ByteRange]) -> None:
        self.external, self._weights = ExternalFiles(request.open_external), weights

    def array(self, tensor: TensorProto | SparseTensorProto) -> np.ndarray:
        shape = tuple(tensor.dims)
        require(all(size >= 0 for size in shape), f"a stored tensor has shape {list(shape[:16])}")
        if len(shape) > limits.RANK or math.prod(filter(None, shape)) > limits.TENSOR_ELEMENTS:
            raise UnsupportedModelError(
                f"a tensor of shape {list(shape[:16])}: the limits are rank {limits.RANK} "
                f"and {limits.TENSOR_ELEMENTS} elements"
            )
        if isinstance(tensor, SparseTensorProto):
            fields.check(tensor)
            return self._densified(tensor, shape)
        fields.check_tensor(tensor)
        stored = numpy_type(tensor.data_type)
        problem = f"the data of tensor {tensor.name!r} does not fill its shape {list(shape)}"
        bits = _PACKED_BITS.get(stored.name, 8) if stored.itemsize == 1 else 8 * stored.itemsize
        length = -(-math.prod(shape) * bits // 8)
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external(tensor, length)
        elif tensor.HasField("raw_data"):
            inline = tensor.raw_data
            raw = self._weights[inline].read() if inline in self._weights else np.frombuffer(inline, np.uint8)
        elif tensor.data_type in _PLAIN_TYPES:
            raw = _listed_values(tensor).view(np.uint8)
        else:
            return _decoded_by_onnx(tensor, problem)
        if bits < 8:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes())
            return _decoded_by_onnx(packed, problem)
        require(len(raw) == length, problem)
        # Kernels rely on a bool being 0 or 1, and a file may hold any byte.
        return (raw != 0 if stored.kind == "b" else raw.view(stored)).reshape(shape)

    def _densified(self, tensor: SparseTensorProto, shape: tuple[int, ...]) -> np.ndarray:
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        problem = f"the indices of sparse tensor {tensor.values.name!r} do not fit its shape {list(shape)}"
        extent = shape if indices.ndim == 2 else (math.prod(shape),)
        fits = indices.shape in ((values.size,), (values.size, len(shape))) and values.ndim == 1
        require(fits and indices.dtype.kind == "i" and len(extent) > 0, problem)
        indices = indices.reshape(values.size, len(extent))
        require(bool(np.all((indices >= 0) & (indices < extent))), problem)
        dense = np.zeros(extent, values.dtype)
        dense[tuple(indices.T)] = values
        return dense.reshape(shape)

    def _external(self, tensor: TensorProto, length: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), entries.get("offset", "0")
        where = f"the external data {location!r} of tensor {tensor.name!r}"
        valid = isinstance(offset, str) and offset.isdecimal() and len(offset) < 19
        require(valid, f"{where} has the offset {offset!r}")
        # A length of 0 stands for none.
        stated = entries.get("length", "0")
        require(stated in ("0", str(length)), f"{where} has the length {stated!r}, wanted {length}")
        return self.external.read(location, int(offset), length, where)


def _listed_values(tensor: TensorProto) -> np.ndarray:
    """From a repeated field. Small integers, and the bits of a float16, take one int32 each."""
    name, field = _PLAIN_TYPES[tensor.data_type]
    values = np.asarray(getattr(tensor, field), field.removesuffix("_data"))
    return values.astype("uint16" if name == "float16" else name)


def _decoded_by_onnx(tensor: TensorProto, problem: str) -> np.ndarray:
    """For the rare types, which are packed or need `ml_dtypes`."""
    import onnx

    try:
        return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(tensor.SerializeToString()))
    except (ValueError, TypeError, OverflowError):
        raise InvalidModelError(problem) from None

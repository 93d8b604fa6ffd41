"""Checks a node against its schema, and refuses the attributes and inputs that its converter did not read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weldnn.errors import InvalidModelError, UnsupportedModelError
from weldnn.formats.onnx.fields import attribute_value
from weldnn.formats.onnx.node import OnnxNode, check_type
from weldnn.formats.onnx.standard import AttributeProto, OperatorSchema
from weldnn.graph import Tensor

if TYPE_CHECKING:
    from onnx import FunctionProto

_FLOAT8_ONLY = "it applies only to float8 results, which are refused"
_PADS: dict[str | int, str] = {"pads": "auto_pad overrides it, as in ONNX Runtime"}
# For each operator: the attributes, by name, and inputs, by position, that may go unread, and why.
_HARMLESS: dict[str, dict[str | int, str]] = {
    "AveragePool": _PADS,
    "BatchNormalization": {"momentum": "it applies only in training mode"},
    "Cast": {"saturate": _FLOAT8_ONLY, "round_mode": _FLOAT8_ONLY},
    "CastLike": {"saturate": _FLOAT8_ONLY, "round_mode": _FLOAT8_ONLY},
    "Dropout": dict.fromkeys(("ratio", "seed", 1), "nothing is dropped outside training mode"),
    "LpPool": _PADS,
    "MaxPool": {**_PADS, "storage_order": "it applies only to the indices"},
    "Pad": dict.fromkeys(("value", 2), "it applies only where constant mode adds a border"),
    "QuantizeLinear": {"saturate": _FLOAT8_ONLY},
    "Resize": {1: "the region applies only to tf_crop_and_resize"},
    "TopK": {"sorted": "it allows any order, and a sorted one is among those"},
    "com.microsoft.GroupQueryAttention": dict.fromkeys((7, 8, 9), "they apply only with do_rotary"),
    "com.microsoft.NhwcMaxPool": _PADS,
    "com.microsoft.QLinearAveragePool": _PADS,
    "com.microsoft.RotaryEmbedding": {"scale": "ONNX Runtime does not apply it either"},
}
# The valid values of these attributes. The standard's function bodies would accept any other in silence.
_REDUCTIONS = ("none", "sum", "mean")
_CHOICES: dict[tuple[str, str], tuple[Any, ...]] = {
    ("AffineGrid", "align_corners"): (0, 1),
    ("BlackmanWindow", "periodic"): (0, 1),
    ("CausalConvWithState", "activation"): ("none", "silu", "swish"),
    ("GeGLU", "approximate"): ("none", "tanh"),
    ("HammingWindow", "periodic"): (0, 1),
    ("HannWindow", "periodic"): (0, 1),
    ("LinearAttention", "update_rule"): ("linear", "gated", "delta", "gated_delta"),
    ("NegativeLogLikelihoodLoss", "reduction"): _REDUCTIONS,
    ("SoftmaxCrossEntropyLoss", "reduction"): _REDUCTIONS,
}


def check_schema(node: OnnxNode, schema: OperatorSchema) -> None:
    # This runs for every node, so it raises by itself where `require` would build each message in vain.
    if not schema.fewest_inputs <= len(node.values) <= schema.most_inputs:
        wanted = f"{schema.fewest_inputs} to {schema.most_inputs}"
        raise InvalidModelError(f"there are {len(node.values)} inputs, wanted {wanted}")
    for name, attribute in node.attributes.items():
        if name not in schema.attribute_types:
            raise UnsupportedModelError(f"the attribute {name!r}")
        check_type(attribute, schema.attribute_types[name])
    for name in schema.required_attributes:
        if name not in node.attributes:
            raise InvalidModelError(f"attribute {name} is missing")
    for position, value in enumerate(node.values):
        allowed = schema.input_types[min(position, len(schema.input_types) - 1)]
        if isinstance(value, Tensor) and value.dtype.name not in allowed:
            raise InvalidModelError(f"input {position} cannot have type {value.dtype}")


def _is_default(schema: OperatorSchema | None, attribute: AttributeProto) -> bool:
    defaults = schema.defaults if schema else {}
    return attribute.name in defaults and defaults[attribute.name] == attribute_value(attribute)


def _refuse(parts: list[str]) -> None:
    if parts:
        raise UnsupportedModelError(" and ".join(parts))


def check_converted(node: OnnxNode, schema: OperatorSchema | None) -> None:
    """To be called once the node's converter has returned."""
    if len(node.read) == len(node.attributes) + len(node.values):
        return
    excused = node.read.union(_HARMLESS.get(node.kind, ()))
    parts = [
        f"the attribute {name!r}"
        for name, attribute in node.attributes.items()
        if name not in excused and not _is_default(schema, attribute)
    ]
    parts += [
        f"input {position}"
        for position, value in enumerate(node.values)
        if value is not None and position not in excused
    ]
    _refuse(parts)


def check_standard_call(node: OnnxNode, schema: OperatorSchema | None) -> None:
    """For an operator that runs as the function that the standard gives it."""
    for name, attribute in node.attributes.items():
        choices = _CHOICES.get((node.kind, name))
        if choices or attribute.type == AttributeProto.STRING:
            value = attribute_value(attribute)
            if value not in (choices or ()) and not _is_default(schema, attribute):
                raise UnsupportedModelError(f"the value {value!r} of the attribute {name!r}")


def check_local_call(node: OnnxNode, function: FunctionProto) -> None:
    """For a call of one of the model's own functions, whose body says what each declared attribute does."""
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    _refuse([f"the attribute {name!r}" for name in node.attributes if name not in declared])
